"""--ckpt-mirror, on a store of files that can be made to fail. `make mirror` uses a real S3 server."""

import asyncio
import errno
import shutil
import signal
from functools import partial
from pathlib import Path

import fsspec
import pytest
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem

from sftlib.checkpoint import mirror
from sftlib.checkpoint.remote import RemoteFolder
from tests import runs
from tests.processes import sftlib

URL = "flaky://me:hunter2@host"


def flaky_store(root, down_while=None, die_at=None, disk_is_full=False):
    """In a rank. The store is down while `down_while` does not exist, and kills the run as it gets `die_at`."""

    class Flaky(LocalFileSystem):
        protocol = "flaky"

        @classmethod
        def _strip_protocol(cls, path):
            if down_while and not Path(down_while).exists():
                raise ConnectionError(f"cannot reach {URL}")
            return LocalFileSystem._strip_protocol(str(path).replace(URL, str(root)))

        def put_file(self, source, path, **options):
            if die_at and die_at in path:
                signal.raise_signal(signal.SIGKILL)
            return super().put_file(source, path, **options)

        def get_file(self, path, target, **options):
            if disk_is_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().get_file(path, target, **options)

    fsspec.register_implementation("flaky", Flaky, clobber=True)
    mirror.LONGEST_PAUSE = mirror.FIRST_WAIT = 0.1


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    flags = [
        *runs.tiny_run(folder),
        "--epochs",
        2,
        "--eval-every",
        2,
        "--save-every",
        1,
        "--lr",
        0.1,
        "--final",
        "best",
    ]
    sftlib("train", *flags, "--ckpt-folder", folder / "run").succeeded()
    return flags, folder / "run"


def train(unbroken, folder, *more, ranks=1, **faults):
    flags = [*unbroken[0], "--ckpt-folder", folder / "run", "--ckpt-mirror", URL, *more]
    outcome = sftlib("train", *flags, ranks=ranks, before=partial(flaky_store, folder / "store", **faults))
    kept = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in content for content in [*kept, outcome.out.encode(), outcome.err.encode()])
    return outcome


def test_a_run_whose_disk_goes_with_it_ends_bit_identical_and_its_mirror_is_a_run(unbroken, tmp_path):
    run, store = tmp_path / "run", tmp_path / "store"
    train(unbroken, tmp_path, "--stop-at-step", 3).succeeded()
    killed = train(unbroken, tmp_path, "--auto-resume", "--stop-at-step", 4, die_at="step-000004/trainer.pt")
    assert killed.statuses == [-signal.SIGKILL] and not (runs.checkpoint(store, 4) / "manifest.json").exists()
    shutil.rmtree(run)
    train(unbroken, tmp_path).refused("already holds a run")
    assert "resuming from" in train(unbroken, tmp_path, "--auto-resume").succeeded().out
    for folder in (run, store):
        runs.assert_identical(folder / "final", unbroken[1] / "final")
        assert runs.saved_steps(folder) == runs.saved_steps(unbroken[1])
        assert runs.metrics(folder, "loss") == runs.metrics(unbroken[1], "loss")
    sftlib("verify", store).succeeded()

    shutil.rmtree(run)
    (runs.checkpoint(store, 6) / "trainer.pt").write_bytes(b"damaged")
    outcome = train(unbroken, tmp_path, "--auto-resume", ranks=2).succeeded()
    assert "passed over" in outcome.err and "step-000005" in outcome.out
    sftlib("verify", store).succeeded()


def test_a_disk_too_full_for_the_mirrors_newer_checkpoint_stops_the_run(unbroken, tmp_path):
    train(unbroken, tmp_path, "--stop-at-step", 1).succeeded()
    behind = shutil.copytree(tmp_path / "run", tmp_path / "behind")
    train(unbroken, tmp_path, "--auto-resume", "--stop-at-step", 3).succeeded()
    in_mirror = runs.saved_steps(tmp_path / "store")
    shutil.rmtree(tmp_path / "run")
    behind.rename(tmp_path / "run")

    outcome = train(unbroken, tmp_path, "--auto-resume", disk_is_full=True)
    assert outcome.statuses == [1] and "No space left on device" in outcome.err and "free some space" in outcome.err
    assert runs.saved_steps(tmp_path / "run") == [1] and runs.saved_steps(tmp_path / "store") == in_mirror


def test_an_upload_that_was_cut_short_goes_even_if_the_run_then_ends_before_its_step(unbroken, tmp_path):
    train(unbroken, tmp_path, "--stop-at-step", 1).succeeded()
    cut_short = shutil.copytree(runs.checkpoint(tmp_path / "store", 1), runs.checkpoint(tmp_path / "store", 5))
    (cut_short / "manifest.json").rename(cut_short / "manifest.unfinished.json")
    train(unbroken, tmp_path, "--auto-resume", "--stop-at-step", 2).succeeded()
    assert runs.saved_steps(tmp_path / "store") == [1, 2]


def test_a_store_that_is_down_stops_no_training_but_the_run_is_no_success_without_its_copy(unbroken, tmp_path):
    brief = ["--set", "mirror_minutes=0.005"]
    train(unbroken, tmp_path, "--auto-resume", *brief, down_while="/missing").refused("nothing was trained", status=1)
    outcome = train(unbroken, tmp_path, *brief, down_while="/missing").refused("to finish its copy", status=1)
    assert outcome.err.count("training goes on") == 1 and (tmp_path / "run/final").exists()
    shutil.rmtree(tmp_path / "run")
    assert "is back" in train(unbroken, tmp_path, down_while=tmp_path / "run/final").succeeded().out
    runs.assert_identical(tmp_path / "store/final", unbroken[1] / "final")


def test_anothers_files_in_the_store_are_refused(unbroken, tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/metrics.jsonl").write_text("theirs")
    train(unbroken, tmp_path, "--auto-resume").refused("sftlib did not write")
    assert (tmp_path / "store/metrics.jsonl").read_text() == "theirs"


def test_a_mirror_is_repaired_and_repairs_and_keeps_what_is_not_this_runs(unbroken, tmp_path):
    run, store = tmp_path / "run", tmp_path / "store"
    train(unbroken, tmp_path, "--stop-at-step", 1).succeeded()
    (runs.checkpoint(store, 1) / "notes.txt").write_text("mine")
    (runs.checkpoint(run, 1) / "trainer.pt").unlink()
    assert "Fetching" in train(unbroken, tmp_path, "--auto-resume").succeeded().out
    assert [path.name for path in runs.checkpoint(store, 1).iterdir()] == ["notes.txt"]
    (store / "final/model.safetensors").unlink()
    train(unbroken, tmp_path, "--auto-resume").succeeded()
    runs.assert_identical(store / "final", unbroken[1] / "final")

    shutil.rmtree(run)
    train(unbroken, tmp_path, "--resume", unbroken[1]).refused("holds another run")
    train(unbroken, tmp_path, "--stop-at-step", 1, "--ckpt-mirror", tmp_path / "other").succeeded()
    train(unbroken, tmp_path, "--auto-resume").refused("holds another run")
    (store / "report.html.sftlib.partial").symlink_to(tmp_path / "private")
    train(unbroken, tmp_path, "--auto-resume").refused("has a link")


@pytest.mark.parametrize("url", ["s3:/bucket/run", "memory://run", "s3://key:12/hun@ter2@bucket/run"])
def test_a_url_that_cannot_keep_a_run_is_refused(unbroken, tmp_path, url):
    assert "ter2" not in train(unbroken, tmp_path, "--ckpt-mirror", url).refused("--ckpt-mirror").err


def refusing_store(error):
    class Refusing(LocalFileSystem):
        def find(self, *_, **__):
            raise error

    fsspec.register_implementation("flaky", Refusing, clobber=True)


class HttpError(Exception):
    code = 401


@pytest.mark.parametrize("error", [OSError("Forbidden: b/bucket/o"), HttpError("Anonymous caller")])
def test_gcsfss_refusals_are_not_taken_for_an_outage(unbroken, tmp_path, error):
    flags = [*unbroken[0], "--ckpt-folder", tmp_path / "run", "--ckpt-mirror", "flaky://bucket/run"]
    sftlib("train", *flags, before=partial(refusing_store, error)).refused("check the credentials")


def test_an_object_store_gets_whole_files_several_at_once_even_if_they_are_pruned_meanwhile(unbroken, tmp_path):
    folder, sending, most = tmp_path / "step", set(), []
    shutil.copytree(runs.checkpoint(unbroken[1], 6), folder)

    class Objects(AsyncFileSystem):
        protocol, held = "objects", {}

        async def _put_file(self, source, path, **_):
            sending.add(path)
            shutil.rmtree(folder, ignore_errors=True)
            await asyncio.sleep(0.01)
            most.append(len(sending))
            self.held[path] = Path(source).read_bytes()
            sending.remove(path)

        async def _pipe_file(self, path, content, **_):
            self.held[path] = content

        async def _rm_file(self, path, **_):
            del self.held[path]

        async def _find(self, *_, **__):
            return {path: {"type": "file", "size": len(content)} for path, content in self.held.items()}

    fsspec.register_implementation("objects", Objects, clobber=True)
    remote = RemoteFolder("objects://bucket")
    remote.connect()
    remote.upload(folder, "step", remote.refresh)
    source = runs.checkpoint(unbroken[1], 6)
    files = {f"bucket/step/{p.relative_to(source)}": p.read_bytes() for p in source.rglob("*") if p.is_file()}
    assert max(most) > 1 and Objects.held == files
