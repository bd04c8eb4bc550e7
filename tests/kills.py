"""Kill a training run at seeded random moments, resume it each time, and compare it with an unbroken run.

Half of the kills fall anywhere among the steps, and half are aimed at a checkpoint that is being written. A save takes
milliseconds, so an aimed kill may come too late. Every other one is therefore at a save that is held before its last
step, the rename, which it interrupts however fast or loaded the machine is.
"""

import os
import random
import signal
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

from sftlib.checkpoint import atomic
from tests import runs, tiny
from tests.processes import Launch, command, sftlib

AIMS = ("held save", "anywhere", "save", "anywhere")  # in turn
KINDS = ("full", "lora", "mix")
PATIENCE = 300  # seconds for a run to get to where it is killed


def is_saving(run: Path) -> bool:
    return any((run / "checkpoints").glob(".*.partial"))


def restores(run: Path) -> float:
    """Changes when a new process has started to write its metrics, which it does into a new file."""
    try:
        return (run / "metrics.jsonl").stat().st_ino
    except FileNotFoundError:
        return 0


def hold_save(checkpoint: Path) -> None:
    """In a rank: this checkpoint is written, but never renamed into place."""
    publish = atomic.publish

    def held(staged: Path, target: Path) -> None:
        if target.name == checkpoint.name:
            threading.Event().wait()
        publish(staged, target)

    atomic.publish = held


def kill_once(flags: list, run: Path, ranks: int, aim: str, rng: random.Random) -> bool:
    """Returns whether the kill cut a save short."""
    before, newest = restores(run), max(runs.saved_steps(run), default=0)
    in_save, deadline = aim != "anywhere", time.monotonic() + PATIENCE
    # The next save is let through, so that the run gets on between the kills.
    hold = partial(hold_save, runs.checkpoint(run, newest + 2)) if aim == "held save" else None
    with Launch(command, ([str(flag) for flag in ["train", *flags]], hold), ranks) as launch:

        def wait_until(condition) -> None:
            while not condition():
                if not all(process.is_alive() for process in launch.processes):
                    raise AssertionError(f"the run ended by itself:\n{launch.wait(10).err}")
                assert time.monotonic() < deadline, f"the run never got to where it is killed ({aim})"
                time.sleep(0.001)

        wait_until(lambda: restores(run) != before)
        if in_save:
            wait_until(lambda: max(runs.saved_steps(run), default=0) > newest and is_saving(run))
        time.sleep(rng.uniform(0, 0.015 if in_save else 0.2))
        for process in rng.sample(launch.processes, ranks):
            os.kill(process.pid, signal.SIGKILL)
        launch.wait(60)
    return is_saving(run)


def flags_of(kind: str, folder: Path) -> list:
    """Each of `KINDS` has dropout and validates."""
    if kind == "lora":
        return ["--lora-r", 4, "--lora-dropout", 0.1]
    if kind == "mix":
        pairs = [{"prompt": f"{number} + 1?", "response": str(number + 1)} for number in range(7)]
        more = tiny.save_rows(folder / "sums.jsonl", pairs)
        return ["--data", more, "--val-data", more, "--data-weights", "2,1", "--eval-every", 2, "--max-new-tokens", 2]
    return []


def kill_and_resume(
    kills: int, ranks: int = 2, strategy: str = "fsdp2", seed: int = 0, kind: str = "full"
) -> tuple[int, int]:
    """Returns how many kills cut a save short, and how many steps were compared."""
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as scratch:
        killed, unbroken = Path(scratch, "killed"), Path(scratch, "unbroken")
        flags = [*runs.tiny_run(Path(scratch)), "--strategy", strategy, "--eval-every", 5]
        flags += flags_of(kind, Path(scratch))
        flags += ["--max-steps", 10_000]  # never reached, so that no kill comes too late
        resuming = [*flags, "--ckpt-folder", killed, "--auto-resume", "--save-every", 1]
        in_saves = sum(kill_once(resuming, killed, ranks, AIMS[kill % len(AIMS)], rng) for kill in range(kills))

        last = max(runs.saved_steps(killed), default=0) + 3
        for folder in (resuming, [*flags, "--ckpt-folder", unbroken]):
            outcome = sftlib("train", *folder, "--stop-at-step", last, ranks=ranks).succeeded()
            assert "falling back" not in outcome.err, "a kill left a damaged checkpoint"
        runs.assert_identical(runs.checkpoint(killed, last), runs.checkpoint(unbroken, last))
        for key in ("loss", "val_loss"):
            assert runs.metrics(killed, key) == runs.metrics(unbroken, key), f"the rows with {key} differ"
    return in_saves, last
