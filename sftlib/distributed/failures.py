"""When one rank fails: its cause is shown once, no rank outlives the first, and a crash or a hang leaves stacks."""

import atexit
import faulthandler
import fcntl
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sftlib.console import show

# A folder that rank 0 shares with the ranks that it starts itself. It holds a lock in there for as long as it lives.
LAUNCH_FOLDER = "SFTLIB_LAUNCH"
GRACE_SECONDS = 5  # for a rank to end by itself once rank 0 has
STALL_SECONDS = 120.0  # with no step, after which a rank writes its stacks


def announce_launch() -> None:
    """Rank 0 calls this before it starts the others."""
    if LAUNCH_FOLDER in os.environ and "LOCAL_RANK" in os.environ:  # it has, for an earlier fit
        return
    folder = tempfile.TemporaryDirectory(prefix="sftlib-launch-")
    atexit.register(folder.cleanup)
    # The descriptor stays open. Unlike `flock`, this lock does not pass to a forked worker.
    fcntl.lockf(os.open(Path(folder.name, "alive"), os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    os.environ[LAUNCH_FOLDER] = folder.name


def end_with_rank0(is_needless: threading.Event) -> None:
    """In a rank that rank 0 has started. NCCL would not notice that it has gone, and would hold the GPU for long."""

    def watch() -> None:
        with suppress(FileNotFoundError), Path(os.environ[LAUNCH_FOLDER], "alive").open() as lock:
            fcntl.lockf(lock, fcntl.LOCK_SH)
        if not is_needless.wait(GRACE_SECONDS):
            os.kill(os.getpid(), signal.SIGKILL)

    if LAUNCH_FOLDER in os.environ:
        threading.Thread(target=watch, name="watching rank 0", daemon=True).start()


def shared_report() -> Path | None:
    """A file that this machine's ranks share for one attempt, if their launcher gives them a place for it."""
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun's <attempt>/<local rank>/error.json
        return Path(error_file).parents[1] / "sftlib-failure"
    if folder := os.environ.get(LAUNCH_FOLDER):
        return Path(folder, "failure")
    return None


def show_if_first(message: str, report: Path) -> None:
    """Only the first rank to fail speaks. The others wait for that, since a launcher kills all when one exits."""
    try:
        with report.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not report.stat().st_size:
                show(message, sys.stderr)
                file.write(ascii(message))
    except OSError:
        if LAUNCH_FOLDER not in os.environ:  # or else rank 0 has spoken and exited, and taken the folder with it
            show(message, sys.stderr)


@contextmanager
def leaving_stacks(path: Path, progress: Callable[[], int]) -> Iterator[None]:
    """Add every thread's Python stack to `path` on a crash in native code, or when `progress` stands still.

    Stacks of a wait that has ended are taken out again, and an empty file is removed.
    """
    was_enabled, has_ended = faulthandler.is_enabled(), threading.Event()
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o666), "ab", 0) as file:
        earlier = file.seek(0, os.SEEK_END)

        def watch() -> None:
            while not has_ended.is_set():
                before = progress()
                # This fires only if native code keeps Python's lock. It is not safe while Python code runs.
                faulthandler.dump_traceback_later(2 * STALL_SECONDS, file=file)
                if has_ended.wait(STALL_SECONDS):
                    return
                with suppress(OSError):  # such as a full disk, which the run itself reports
                    file.truncate(earlier)
                    if progress() == before:
                        file.write(f"No step has ended for over {STALL_SECONDS:g} s, after step {before}.\n".encode())
                        faulthandler.dump_traceback(file)

        watcher = threading.Thread(target=watch, name="watching for a hang", daemon=True)
        faulthandler.enable(file)
        watcher.start()
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            has_ended.set()
            watcher.join()
            faulthandler.cancel_dump_traceback_later()
            faulthandler.disable()
            if was_enabled and sys.__stderr__:
                faulthandler.enable(sys.__stderr__)
            with suppress(OSError):
                if not has_failed:
                    file.truncate(earlier)
                if not path.stat().st_size:
                    path.unlink()
