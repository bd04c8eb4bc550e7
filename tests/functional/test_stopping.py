"""Signals, limits, kills and gradients that are not finite."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from sftlib.lightning.module import CausalLMModule
from tests import runs
from tests.kills import kill_and_resume
from tests.processes import TORCHRUN, sftlib

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The flags of a 6-step run on 2 ranks, and its folder."""
    folder = tmp_path_factory.mktemp("unbroken")
    flags = [*runs.tiny_run(folder), "--epochs", 2, "--strategy", "fsdp2", "--eval-every", 2]
    sftlib("train", *flags, "--ckpt-folder", folder / "run", ranks=2).succeeded()
    return flags, folder / "run"


def signal_in_step(step, number, ranks):
    original = CausalLMModule.training_step

    def training_step(self, batch):
        if batch.number + 1 == step and self.global_rank in ranks:
            os.kill(os.getpid(), number)
        return original(self, batch)

    CausalLMModule.training_step = training_step


@pytest.mark.parametrize(
    ("number", "ranks"),
    [
        (signal.SIGTERM, [1]),
        (signal.SIGTERM, [0, 1]),
        (signal.SIGUSR1, [1]),
        (signal.SIGINT, [0]),
        (signal.SIGHUP, [1]),
    ],
)
def test_a_signal_to_any_rank_saves_that_step_and_ends_all(unbroken, tmp_path, number, ranks):
    flags, expected = [*unbroken[0], "--ckpt-folder", tmp_path, "--auto-resume"], unbroken[1]
    outcome = sftlib("train", *flags, ranks=2, before=partial(signal_in_step, 2, number, ranks))
    assert outcome.statuses == [128 + number] * 2 and f"Stopped by {number.name} at step 2" in outcome.out
    assert outcome.err.count("Stopping when this step is done") == (0 in ranks)
    assert runs.saved_steps(tmp_path) == [2] and not (tmp_path / "final").exists()
    sftlib("train", *flags, ranks=2).succeeded()
    runs.assert_identical(tmp_path / "final", expected / "final")
    assert runs.metrics(tmp_path, "val_loss") == runs.metrics(expected, "val_loss")


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    "launch",
    [
        [*TORCHRUN, "--nproc-per-node=2", "-m", "sftlib", "train"],
        [sys.executable, "-m", "sftlib", "train", "--devices=2"],
    ],
)
def test_a_live_run_holds_its_folder_and_sigterm_to_its_launcher_saves(unbroken, tmp_path, launch):
    flags = [*map(str, unbroken[0]), "--max-steps", "1000000", "--ckpt-folder", str(tmp_path), "--auto-resume"]
    with subprocess.Popen([*launch, *flags], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            wait_for(lambda: runs.has_trained(tmp_path), process)
            sftlib("train", *flags).refused("in use by a live run")
        finally:
            process.terminate()
        out, _ = process.communicate(timeout=120)
    step = max(runs.saved_steps(tmp_path))  # the best so far may be kept too
    assert f"Stopped by SIGTERM at step {step} " in out and step == len(runs.losses(tmp_path))
    assert "--devices=2" not in launch or process.returncode == 128 + signal.SIGTERM
    sftlib("verify", tmp_path).succeeded()


def test_torchrun_restarts_after_a_killed_rank_and_ends_bit_identical(unbroken, tmp_path):
    script = tmp_path / "dies_once.py"
    script.write_text(
        "import os, signal, sys\n"
        "from sftlib.cli.main import main\n"
        "from tests.functional.test_stopping import signal_in_step\n"
        "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n"
        "    signal_in_step(5, signal.SIGKILL, [1])\n"
        "sys.exit(main())\n"
    )
    flags = [*map(str, unbroken[0]), "--ckpt-folder", str(tmp_path / "run"), "--auto-resume", "--save-every", "1"]
    command = [*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", str(script), "train", *flags]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0 and "Restore validated" in done.stdout, done.stderr
    runs.assert_identical(tmp_path / "run/final", unbroken[1] / "final")


def test_a_run_that_is_killed_again_and_again_ends_bit_identical():
    interrupted_saves, _ = kill_and_resume(kills=5)
    assert interrupted_saves >= 2  # the first and the last kill fall in a save that is held; the others may by chance


def test_the_time_limit_stops_and_the_timer_saves(unbroken, tmp_path):
    flags = [*unbroken[0], "--ckpt-folder", tmp_path, "--auto-resume", "--keep-last", "all"]
    sftlib("train", *flags, "--max-time", "0.001s", ranks=2).succeeded()
    assert runs.saved_steps(tmp_path) == [1]
    sftlib("train", *flags, "--set", "save_minutes=1e-9", "--stop-at-step", 4, ranks=2).succeeded()
    sftlib("train", *flags, "--stop-at-step", 4, ranks=2).succeeded()
    assert runs.saved_steps(tmp_path) == [1, 2, 3, 4]
    sftlib("train", *flags, "--set", "save_minutes=30", ranks=2).succeeded()
    assert runs.saved_steps(tmp_path) == [1, 2, 3, 4, 6]
    runs.assert_identical(tmp_path / "final", unbroken[1] / "final")


def poison(steps):
    """Make one rank's logits infinite in these steps. In an epoch's short last step, only rank 0 has any."""
    training_step = CausalLMModule.training_step

    def poisoned(self, batch):
        rank = 0 if batch.number % 3 == 2 else self.trainer.world_size - 1
        factor = torch.inf if batch.number + 1 in steps and self.global_rank == rank else 1
        with self.model.lm_head.register_forward_hook(lambda _, __, logits: logits * factor):
            return training_step(self, batch)

    CausalLMModule.training_step = poisoned


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_step_that_is_not_finite_on_one_rank_is_skipped_on_all(unbroken, tmp_path, strategy):
    flags = [*unbroken[0], "--strategy", strategy, "--ckpt-folder", tmp_path, "--save-every", 1, "--auto-resume"]
    outcome = sftlib("train", *flags, "--stop-at-step", 3, ranks=2, before=partial(poison, [2, 3])).succeeded()
    assert outcome.err.count("was skipped") == 2
    assert [(row["step"], row["loss"]) for row in runs.metrics(tmp_path, "skipped")] == [(2, None), (3, None)]
    runs.assert_identical(runs.checkpoint(tmp_path, 3), runs.checkpoint(tmp_path, 1))
    sftlib("train", *flags, ranks=2, before=partial(poison, [5])).succeeded()
    assert all(tensor.isfinite().all() for tensor in runs.tensors(tmp_path / "final").values())


def test_three_such_steps_in_a_row_stop_the_run_and_keep_the_last_good_checkpoint(unbroken, tmp_path):
    flags = [*unbroken[0], "--ckpt-folder", tmp_path, "--save-every", 1, "--keep-last", 1]
    sftlib("train", *flags, ranks=2, before=partial(poison, [3, 4, 5])).refused("3 steps in a row", status=1)
    assert runs.saved_steps(tmp_path) == [2]
    sftlib("verify", tmp_path).succeeded()


def test_a_run_that_ends_diverged_is_no_success(unbroken, tmp_path):
    flags = [*unbroken[0], "--max-steps", 3, "--weight-decay", 1e32, "--ckpt-folder", tmp_path]
    sftlib("train", *flags).refused("not finite", "lower --lr", status=1)
    assert not (tmp_path / "final").exists()
