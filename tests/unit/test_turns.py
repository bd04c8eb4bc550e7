"""The speed benchmark's scheduler."""

import os
import sys
import time

import psutil

from benchmarks.speed import turns

STEPS = """
import sys, time
for step in range(3):
    time.sleep(float(sys.argv[1]))
    with open(sys.argv[2], "a") as log:
        log.write(f"{step} ")
    print("STEP", flush=True)
    time.sleep(0.3)
"""
PARENT = (
    "import subprocess, sys; child = subprocess.Popen(['sleep', '600']); print(child.pid, flush=True); child.wait()"
)


def test_a_process_that_is_a_step_ahead_waits_for_the_other(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "TURN", 0.01)
    quick, slow = ([sys.executable, "-c", STEPS, pause, tmp_path / "log"] for pause in ("0", "0.8"))
    with turns.Process(quick, os.environ) as one, turns.Process(slow, os.environ) as other:
        turns.run_in_turns([one, other])
    assert (tmp_path / "log").read_text().split() == list("001122")


def test_descendants_are_paused_and_ended_too():
    with turns.Process([sys.executable, "-c", PARENT], os.environ) as process:
        while not process.output.endswith("\n"):
            process.take_turn(0.05)
        child = psutil.Process(int(process.output))
        statuses = (time.sleep(0.01) or child.status() for _ in range(1000))  # a signal takes a moment to arrive
        assert psutil.STATUS_STOPPED in statuses
    _, alive = psutil.wait_procs([child], timeout=5)
    assert not alive or child.status() == psutil.STATUS_ZOMBIE


def test_only_the_time_in_its_turns_counts():
    with turns.Process(["true"], os.environ) as process:
        process.turns = [(0, 2), (5, 6), (8, 12)]
        assert process.seconds(1, 9) == 1 + 1 + 1
