"""One rank fails: the others end, the cause is shown once, and a crash or a hang leaves stacks."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from sftlib.distributed import failures
from tests import runs
from tests.processes import sftlib

# After the first step one rank fails. The other waits as in NCCL, watching no socket, unless rank 1 is the one.
FAILING = """
import os, sys, time
from lightning.pytorch.callbacks import Timer
from sftlib.cli.main import main
from sftlib.lightning.module import CausalLMModule

def after_step(self, *arguments):
    self = self if isinstance(self, CausalLMModule) else arguments[1]
    open(f"{os.environ['PIDS']}/{os.getpid()}", "w").close()
    self.trainer.strategy.barrier()
    if self.global_rank == int(os.environ["FAILS"]):
        os.kill(os.getpid(), 9) if os.environ["HOW"] == "killed" else {}["the first cause"]
    if self.global_rank == 1:
        time.sleep(600)

(Timer if "callback" in os.environ["HOW"] else CausalLMModule).on_train_batch_end = after_step
sys.exit(main())
"""


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="--devices 2 needs two cores")
@pytest.mark.parametrize(("rank", "how"), [(0, "killed"), (0, "raises"), (0, "raises in a callback"), (1, "raises")])
def test_without_torchrun_no_rank_outlives_a_failure(tmp_path, rank, how):
    (tmp_path / "failing.py").write_text(FAILING)
    (tmp_path / "pids").mkdir()
    flags = [*runs.tiny_run(tmp_path), "--devices", 2, "--strategy", "fsdp2", "--ckpt-folder", tmp_path / "run"]
    flags += ["--set", "callbacks=[{'class': 'lightning.pytorch.callbacks.Timer'}]"]
    variables = {"PIDS": str(tmp_path / "pids"), "FAILS": str(rank), "HOW": how, "TMPDIR": str(tmp_path)}
    with (tmp_path / "err").open("w") as err:
        command = [sys.executable, tmp_path / "failing.py", "train", *map(str, flags)]
        done = subprocess.run(command, env=os.environ | variables, stderr=err, timeout=300)
    files = list((tmp_path / "pids").iterdir())
    pids, deadline = [int(path.name) for path in files], max(path.stat().st_mtime for path in files) + 30
    while any(map(is_alive, pids)) and time.time() < deadline:
        time.sleep(0.1)
    left = list(filter(is_alive, pids))
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert len(pids) == 2 and not left and done.returncode != 0 and time.time() < deadline
    assert how == "killed" or "the first cause" in (tmp_path / "err").read_text()
    if how == "raises":
        assert_only_the_cause((tmp_path / "err").read_text())


def assert_only_the_cause(err):
    assert "another rank" not in err
    assert err.count("Traceback") == 1 and err.endswith("KeyError: 'the first cause'\n"), err


def after_first_step(on_rank, act):
    from sftlib.lightning.module import CausalLMModule

    failures.STALL_SECONDS = 0.3
    CausalLMModule.on_train_batch_end = lambda self, *_: act() if self.global_rank in on_rank else None


def raise_the_cause():
    raise KeyError("the first cause")


def crash():
    ctypes.string_at(0)


def hang_until_stacks(run):
    while not all("hang_until_stacks" in Path(run, f"stacks-rank-{rank}.txt").read_text() for rank in (0, 1)):
        time.sleep(0.05)
    raise KeyboardInterrupt


def train(tmp_path, on_rank, act):
    flags = [*runs.tiny_run(tmp_path), "--ckpt-folder", tmp_path / "run", "--auto-resume"]
    return sftlib("train", *flags, ranks=2, before=partial(after_first_step, on_rank, act))


def test_the_rank_that_fails_first_speaks_alone(tmp_path):
    outcome = train(tmp_path, [1], raise_the_cause)
    assert outcome.statuses == [1, 1]
    assert_only_the_cause(outcome.err)


def test_a_crash_leaves_its_stack_which_a_resume_keeps_while_it_adds_none(tmp_path):
    outcome, stacks = train(tmp_path, [1], crash), tmp_path / "run/stacks-rank-1.txt"
    assert outcome.statuses == [1, -signal.SIGSEGV] and outcome.err.count("another rank has died") == 1
    left = {path: path.read_text() for path in stacks.parent.glob("stacks-*")}
    assert "Segmentation fault" in left[stacks] and "in crash" in left[stacks]
    train(tmp_path, [0], partial(time.sleep, 0.7)).succeeded()
    assert {path: path.read_text() for path in stacks.parent.glob("stacks-*")} == left


def test_a_hang_leaves_each_ranks_stack(tmp_path):
    train(tmp_path, [0, 1], partial(hang_until_stacks, tmp_path / "run"))
    for rank in (0, 1):
        assert "after step 1" in (tmp_path / f"run/stacks-rank-{rank}.txt").read_text()
