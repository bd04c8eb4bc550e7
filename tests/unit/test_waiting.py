import queue
import threading

import pytest

from sftlib import console
from sftlib.console import waiting_for


def test_long_work_is_named_again_and_again_until_it_ends(monkeypatch):
    monkeypatch.setattr(console, "WAIT", 0.001)
    lines, threads = queue.Queue(), set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), waiting_for("compiling", lines.put):
        assert all(lines.get(timeout=60).startswith("  ... compiling, 0:00:") for _ in range(2))
        raise KeyboardInterrupt
    assert set(threading.enumerate()) <= threads


def test_quick_work_says_nothing_and_is_not_held_up(monkeypatch, capsys):
    monkeypatch.setattr(console, "WAIT", 3600)
    add = waiting_for("adding")(lambda one, other: one + other)
    assert [add(1, 2), add(3, 4)] == [3, 7]
    assert capsys.readouterr().out == ""
