"""The cache drops what has gone unused the longest, and never what a process is using."""

import os
import subprocess
import sys

import pytest

from sftlib.data.corpus.cache import cached
from sftlib.errors import InputError
from tests.prepared import prepared


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SFTLIB_CACHE", str(tmp_path))
    monkeypatch.setenv("SFTLIB_CACHE_GB", "0.0000035")  # three entries
    return tmp_path


def use(name):
    return cached({"name": name}, lambda folder: (folder / name).write_bytes(b"x" * 1000))


def kept(cache):
    return sorted(path.name for path in cache.glob("*/?"))


def test_the_least_recently_used_entry_goes_first(cache):
    for second, name in enumerate("abc"):
        os.utime(use(name).folder / "manifest.json", (second, second))
    use("a")
    use("d")
    assert kept(cache) == ["a", "c", "d"]


def test_an_entry_stays_while_another_process_uses_it(cache):
    script = (
        "from sftlib.data.corpus.cache import cached\n"
        "entry = cached({'name': 'a'}, lambda folder: (folder / 'a').write_bytes(b'x' * 1000))\n"
        "input('holding\\n')"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"holding\n"
        for name in "bcde":
            use(name)
        assert "a" in kept(cache) and len(kept(cache)) == 3
        holder.kill()
    use("f")
    assert "a" not in kept(cache)


def test_a_run_keeps_all_of_its_own_entries_under_any_limit(cache, monkeypatch):
    monkeypatch.setenv("SFTLIB_CACHE_GB", "0")
    data = prepared([{"text": "One"}], val_data=[{"text": "Two"}])
    assert len(list(cache.glob("*/tokens.bin"))) == 2
    assert len(data.train) == len(data.val) == 1


def test_what_a_killed_writer_left_goes_and_the_users_own_folders_stay(cache):
    for folder in ("0" * 32 + ".partial", "notes"):
        (cache / folder).mkdir()
        (cache / folder / folder[0]).write_bytes(b"x" * 5000)
    use("a")
    assert kept(cache) == ["a", "n"]


@pytest.mark.parametrize("text", ["lots", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused(text, monkeypatch):
    monkeypatch.setenv("SFTLIB_CACHE_GB", text)
    with pytest.raises(InputError, match="SFTLIB_CACHE_GB"):
        use("a")
