"""Run several processes in turns of under a second, so that all meet a shared machine's changes of speed alike."""

import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

TURN = 0.25  # seconds, at a weight of 1; long enough that refilling the caches does not count
SPARE_MEMORY = 1.5e9  # bytes; a machine with no swap can hang for good before the kernel kills anything
STEP = "STEP"  # what a process prints as it ends one


class Process:
    """A command with its descendants. It runs only in its turns, which last `weight` times the shortest."""

    def __init__(self, command, environment, weight=1.0):
        self.weight, self.turns = weight, []
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        started = time.time()
        with self._log.open("w") as log:
            self.root = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)
        self._family = [self.root]
        self._pause(started)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pause(time.time())  # which finds all the descendants
        self.kill()
        self._folder.cleanup()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def memory(self):
        return self.root.memory_info().rss

    def kill(self):
        self._signal(signal.SIGKILL)
        self.root.wait()

    def seconds(self, start, end):
        """Of those between two readings of `time.time`, the ones in which it ran."""
        return sum(max(0, min(end, last) - max(start, first)) for first, last in self.turns)

    def take_turn(self, seconds):
        """With no `seconds`, to its end."""
        started = time.time()
        self._signal(signal.SIGCONT)
        if seconds:
            time.sleep(seconds)
        else:
            self.root.wait()
        self._pause(started)

    def _pause(self, started):
        self._signal(signal.SIGSTOP)
        self.turns.append((started, time.time()))
        with suppress(psutil.NoSuchProcess):  # only now, as the search takes a core for some milliseconds
            self._family = list({*self._family, *self.root.children(recursive=True)})
        self._family = [process for process in self._family if process.is_running()]
        self._signal(signal.SIGSTOP)

    def _signal(self, number):
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def run_in_turns(processes):
    """To their ends. One that is a step ahead waits for the others. If memory runs short, the largest is killed."""
    if len(processes) == 1:  # as on a GPU, which would go on working for a paused process
        processes[0].take_turn(None)
    while steps := {process: process.output.count(STEP) for process in processes if process.root.poll() is None}:
        behind = [process for process in steps if steps[process] == min(steps.values())]
        for process in behind:
            process.take_turn(TURN * process.weight / min(other.weight for other in behind))
            if psutil.virtual_memory().available < SPARE_MEMORY:
                max((own for own in processes if own.root.poll() is None), key=Process.memory).kill()
