import contextlib
import csv
import gzip
import itertools
import json
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import filelock
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sftlib.data.corpus import cache as cache_module
from sftlib.data.corpus import encoded, workers
from sftlib.data.corpus.cache import cache_folder
from sftlib.data.corpus.prepare import prepare
from sftlib.data.encoding import Encoder
from sftlib.data.example import Example
from sftlib.data.readers.sources import Source
from sftlib.errors import InputError, SftlibError
from sftlib.generation.prompting import training_format
from sftlib.settings.data import DataSettings
from tests import tiny
from tests.prepared import encoder, prepared, texts, written
from tests.tiny import save_rows, squad_rows

ROWS = squad_rows(passages=8)
fork = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SFTLIB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    return save_rows(tmp_path / "rows.jsonl", ROWS)


def before_encoding(monkeypatch, action):
    encode = Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, batch: (action(batch), encode(self, batch))[1])


def use_workers(monkeypatch):
    monkeypatch.setattr(encoded, "BATCH_ROWS", 2)
    monkeypatch.setattr(workers, "worker_count", lambda: 2)


def test_a_second_start_encodes_nothing_and_reports_the_same(tmp_path, monkeypatch):
    path = save_rows(tmp_path / "old.jsonl", [*ROWS, {"id": "bad"}])
    first = prepared(path, on_bad_row="skip")
    before_encoding(monkeypatch, lambda batch: pytest.fail("encoded again"))
    second = prepared(shutil.move(path, tmp_path / "new.jsonl"), on_bad_row="skip")
    assert (texts(second.train), second.train.fingerprint) == (written(ROWS), first.train.fingerprint)
    assert second.summary() + second.warnings == [
        line.replace("old.jsonl", "new.jsonl") for line in first.summary() + first.warnings
    ]
    prepared(tmp_path / "new.jsonl", seed=5, on_bad_row="skip", max_train=4, val_fraction=0.5, labels="none")


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(path):
    prepared(path)
    status = Path(path).stat()
    edited = [*ROWS[:-1], ROWS[-1] | {"question": ROWS[-1]["question"].upper()}]
    save_rows(Path(path), edited)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert texts(prepared(path).train) == written(edited)


def test_another_tokenizer_slice_or_column_is_encoded_afresh(tmp_path, path):
    prepared(path)
    settings = DataSettings(path)
    other = prepare(settings, Encoder(tiny.tokenizer(eos_token="<unused>"), settings, 256), 0)
    assert texts(other.train) == [text.replace("</s>", "<unused>") for text in written(ROWS)]
    assert texts(prepared(path, split="train[:2]").train) == written(ROWS[:2])
    pairs = save_rows(tmp_path / "pairs.jsonl", [{"q": "why", "a": "first", "b": "second"}])
    for column, reply in {"a": "first", "b": "second"}.items():
        assert reply in texts(prepared(pairs, prompt_column="q", response_column=column).train)[0]


def test_a_format_function_is_known_by_its_results(path, monkeypatch):
    def replying(reply):
        return lambda row: Example(kind="pairs", prompt=row["question"], response=reply())

    assert "first" in texts(prepared(path, format=replying(lambda: "first")).train)[0]
    assert "second" in texts(prepared(path, format=replying(lambda: "second")).train)[0]
    with pytest.raises(InputError, match="different examples for the same rows"):
        prepared(path, format=replying(map(str, itertools.count()).__next__))
    before_encoding(monkeypatch, lambda batch: pytest.fail("encoded again"))
    assert "first" in texts(prepared(path, format=replying(lambda: "first")).train)[0]


def test_the_readers_notes_are_shown_at_every_start(tmp_path):
    (tmp_path / "pairs.csv").write_bytes("prompt,completion\ncafé,thé\n".encode("cp1252"))
    for _ in ("encoded", "cached"):
        assert "1252" in prepared(tmp_path / "pairs.csv").summary()[1]


def halve(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("damage", [halve, flip_a_bit, Path.unlink])
def test_damage_to_any_file_is_noticed_and_repaired(path, cache, capsys, damage):
    summary = prepared(path).summary()
    files = list(cache.glob("*/*"))
    assert len(files) == 5
    for file in files:
        damage(file)
        data = prepared(path)
        assert (texts(data.train), data.summary()) == (written(ROWS), summary)
        assert "is damaged" in capsys.readouterr().err


def test_a_file_that_changes_while_it_is_read_is_not_cached(path, cache, monkeypatch):
    before_encoding(monkeypatch, lambda batch: save_rows(Path(path), ROWS[:3]))
    with pytest.raises(InputError, match="changed while it was in use"):
        prepared(path)
    assert not list(cache.glob("*/*"))


def save_pairs(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    elif path.suffix == ".jsonl":
        save_rows(path, rows)
    else:
        with path.open("w", newline="", encoding="cp1252") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)
    return str(path)


@contextlib.contextmanager
def counting_opens(path, monkeypatch):
    """An audit hook cannot be removed, so this one goes idle. It does not see pyarrow, which opens files in C++."""
    opens, watched, parquet_file = [], [path], pq.ParquetFile
    sys.addaudithook(lambda event, args: event == "open" and watched and str(args[0]) in watched and opens.append(path))
    with monkeypatch.context() as patch:
        patch.setattr(pq, "ParquetFile", lambda *args, **more: opens.append(path) or parquet_file(*args, **more))
        try:
            yield opens
        finally:
            watched.clear()


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.csv", "a.tsv", "a.parquet"])
def test_a_file_is_inspected_once_and_then_opened_once_for_each_pass(tmp_path, monkeypatch, name):
    path = save_pairs(tmp_path / name, [{"prompt": f'"café" {n}', "response": "thé"} for n in range(20)])
    settings = DataSettings(path, val_fraction=0.25, encoding="cp1252")
    # The fingerprint and the inspection; then the tokens and the evaluation prompts, each read in a pass and
    # followed by a check of the fingerprint. With both cached, the fingerprint alone.
    for expected in (2 + 2 * 2, 1):
        with counting_opens(path, monkeypatch) as opens:
            data = prepare(settings, encoder(settings), 0)
            training_format(settings, data)
            assert len(data.val.eval_prompts()) == 5
        assert len(opens) == expected


def test_a_file_that_is_rewritten_after_a_first_look_is_inspected_again(tmp_path, monkeypatch):
    """With several sources, each is searched for the flags' columns before its fingerprint is taken."""
    first, second = save_rows(tmp_path / "a.jsonl", [{"q": "one", "a": "1"}]), tmp_path / "b.csv"
    second.write_text("q,a\ntwo,2\n")
    fingerprint = Source.fingerprint
    monkeypatch.setattr(Source, "fingerprint", lambda self: second.write_text("q;a\nx,y;3\n") and fingerprint(self))
    data = prepared([first, second], prompt_column="q", response_column="a")
    assert texts(data.train) == ["one 1</s>", "x,y 3</s>"]


def test_a_file_that_changes_before_its_prompts_are_read_is_refused(path):
    data = prepared(path, val_fraction=0.25)
    Path(path).write_text("prompt,response\nanother,container\n")
    with pytest.raises(InputError, match="changed while it was in use"):
        data.val.eval_prompts()


def test_of_several_processes_one_encodes_and_all_get_the_data(tmp_path, path, monkeypatch):
    barrier, encoders = fork.Barrier(3), tmp_path / "encoders"
    encoders.mkdir()
    before_encoding(monkeypatch, lambda batch: ((encoders / str(os.getpid())).touch(), time.sleep(0.3)))

    def rank():
        barrier.wait()
        assert texts(prepared(path).train) == written(ROWS)

    ranks = [fork.Process(target=rank) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0, 0]
    assert len(list(encoders.iterdir())) == 1


def test_a_killed_writer_and_its_workers_leave_no_lock_and_nothing_that_is_used(path, cache, monkeypatch):
    use_workers(monkeypatch)

    def writer():
        own = os.getpid()
        before_encoding(monkeypatch, lambda batch: batch[0].id == ROWS[14]["id"] and os.kill(own, signal.SIGKILL))
        prepared(path)

    process = fork.Process(target=writer)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and list(cache.glob("*.partial/tokens.bin"))
    assert texts(prepared(path).train) == written(ROWS)
    assert not list(cache.glob("*.partial"))


def test_a_killed_worker_is_an_error_and_not_a_hang(path, monkeypatch):
    use_workers(monkeypatch)
    own = os.getpid()
    before_encoding(monkeypatch, lambda batch: os.getpid() != own and os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(SftlibError, match="was killed"):
        prepared(path)


def test_a_cache_that_cannot_be_written_names_the_variable(path, cache):
    cache.write_text("a file, where a folder is needed")
    with pytest.raises(InputError, match=r"cannot write.*SFTLIB_CACHE"):
        prepared(path)


def test_a_write_that_finds_no_room_is_named_and_leaves_nothing(path, cache):
    def writer():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with pytest.raises(InputError, match=r"File too large.*SFTLIB_CACHE"):
            prepared(path)

    process = fork.Process(target=writer)
    process.start()
    process.join()
    assert process.exitcode == 0 and not list(cache.glob("*/*"))


def test_the_default_folder_is_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("SFTLIB_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "sftlib"


def test_only_slow_work_shows_progress_and_on_standard_error(path, monkeypatch, capsys):
    monkeypatch.setattr("sftlib.console.WAIT", 1e9)
    prepared(path)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("sftlib.console.WAIT", 0)
    prepared(path, max_length=255)
    output = capsys.readouterr()
    assert output.out == "" and "rows.jsonl: 24 rows" in output.err


def test_a_run_goes_on_if_the_cache_is_deleted(path, cache):
    train = prepared(path).train
    shutil.rmtree(cache)
    assert texts(train) == written(ROWS) and train.place(1) == f"{path}, line 2"


def test_the_notes_on_a_folder_name_its_files_where_they_are_now(tmp_path):
    (tmp_path / "old").mkdir()
    for name in "ab":
        save_rows(tmp_path / f"old/{name}.jsonl", [*ROWS, {"id": name}])
    prepared(tmp_path / "old", on_bad_row="skip")
    moved = prepared(shutil.move(tmp_path / "old", tmp_path / "new"), on_bad_row="skip")
    assert all(f"{tmp_path}/new/{name}.jsonl, line 25" in moved.warnings[0] for name in "ab")


def write_data(folder):
    (folder / "data").write_text("same")


def test_two_machines_whose_locks_do_not_meet_may_prepare_at_once(cache, monkeypatch):
    def write_slowly(folder):
        next(cache.glob("*.lock")).unlink()  # so that the other finds it free
        monkeypatch.setattr("socket.gethostname", lambda: "other")
        cache_module.cached({"a": 1}, write_data)
        write_data(folder)

    entry = cache_module.cached({"a": 1}, write_slowly)
    assert (entry.folder / "data").read_text() == "same" and not list(cache.glob("*.partial"))


def test_a_rank_that_waited_checks_the_entry_without_the_lock(cache, monkeypatch):
    was_locked, checksum = [], cache_module.file_checksum
    waiter = threading.Thread(target=cache_module.cached, args=({"a": 1}, pytest.fail))

    def recording(path):
        if threading.current_thread() is waiter:
            try:
                with filelock.FileLock(next(cache.glob("*.lock")), timeout=0):
                    was_locked.append(False)
            except filelock.Timeout:
                was_locked.append(True)
        return checksum(path)

    def write_while_another_waits(folder):
        waiter.start()
        while not any(thread.name == "waiting" for thread in threading.enumerate()):
            time.sleep(0.01)
        write_data(folder)

    monkeypatch.setattr(cache_module, "file_checksum", recording)
    cache_module.cached({"a": 1}, write_while_another_waits)
    waiter.join()
    assert was_locked == [False]
