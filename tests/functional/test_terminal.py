"""What a run shows: a few lines, one live line on a terminal, and the rest in its log."""

import contextlib
import os
import pty
import re
import shlex
import stat
import threading

import pytest

from sftlib.cli.main import main
from tests import runs
from tests.processes import command, run_ranks, sftlib

DETAILS = ("Loading the weights", "Packing: prefix trees", "Scores: greedy answers", "Reference")


@pytest.fixture
def arguments(tmp_path):
    flags = ["--max-new-tokens", 4, "--ckpt-folder", tmp_path / "run", "--auto-resume", "--verbose=False"]
    return ["train", *runs.tiny_run(tmp_path), *flags]


def test_the_details_go_to_the_log_and_the_last_line_is_a_command_that_works(arguments, tmp_path):
    (tmp_path / "train.jsonl").chmod(0o600)
    tmp_path.chmod(0o755)
    stopped = sftlib(*arguments, "--stop-at-step", 1).succeeded().out
    out, log = sftlib(*arguments).succeeded().out, tmp_path / "run" / "sftlib.log"
    assert [words for words in DETAILS if words in out or words not in log.read_text()] == []
    assert all(line in log.read_text() for line in (stopped + out).splitlines() if "loading " not in line)
    assert "\x1b" not in out and "\r" not in out and stat.S_IMODE(log.stat().st_mode) == 0o600
    program, *next_command = shlex.split(out.splitlines()[-1].partition(": ")[2])
    assert program == "sftlib" and "5 examples: loss" in sftlib(*next_command).succeeded().out


def test_verbose_prints_the_details_and_a_linked_log_is_not_followed(arguments, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "sftlib.log").symlink_to(tmp_path / "other")
    outcome = sftlib(*arguments, "--verbose").succeeded()
    assert all(words in outcome.out for words in DETAILS) and not (tmp_path / "other").exists()


def on_a_terminal(arguments, variables):
    """All that the command has written to it."""
    os.environ.update({"TERM": "xterm"} | variables)
    screen, device = pty.openpty()
    written = bytearray()

    def read():
        with contextlib.suppress(OSError):  # once the other end is closed
            while True:
                written.extend(os.read(screen, 4096))

    reader = threading.Thread(target=read)
    reader.start()
    with os.fdopen(device, "w") as terminal, contextlib.redirect_stdout(terminal), pytest.raises(SystemExit, match="0"):
        command(list(map(str, arguments)), None)
    reader.join()
    return written.decode()


def test_a_terminal_gets_one_live_line_that_leaves_nothing_behind(arguments):
    (written,) = run_ranks(on_a_terminal, arguments, {}).succeeded().values
    assert re.search(r"\[=+ +\] Step 1/3  loss \d.* left", written)
    left = [line.rpartition("\x1b[2K")[2] for line in written.replace("\r\n\x1b[?25h\r\x1b[1A", "").split("\r\n")]
    assert not any("Step " in line for line in left) and sum(line.startswith("Validation at") for line in left) == 2


def test_a_slurm_job_gets_plain_lines(arguments):
    (written,) = run_ranks(on_a_terminal, arguments, {"SLURM_JOB_ID": "1"}).succeeded().values
    assert "\x1b" not in written and "\nStep 3/3  loss" in written


@pytest.mark.parametrize("name", ["train", "evaluate", "generate", "data"])
def test_help_shows_the_common_flags_first(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    flags = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert flags[0] == "--model" and "--data" in flags[:4] and len(flags) == len(set(flags))
