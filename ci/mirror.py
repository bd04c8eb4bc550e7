"""Kill a run that mirrors to a real S3 server on loopback, wipe its folder each time, and compare its result."""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

URL = "s3://runs/one"
KEYS = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up-secret"}
PATIENCE = 300


def wait_until(condition) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class SeaweedFS:
    def __init__(self, program: Path, folder: Path) -> None:
        from tests.processes import free_port

        folder.mkdir()
        names = [f"{part}.port{grpc}" for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")]
        ports = {name: free_port() for name in names}
        self.command = [program, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
        self.command += ["-master.volumeSizeLimitMB=64", "-master.telemetry=false", "-s3.port.iceberg=0"]
        self.command += [f"-{name}={port}" for name, port in ports.items()]
        self.folder = folder
        os.environ.update(
            KEYS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{ports['s3.port']}", AWS_EC2_METADATA_DISABLED="true"
        )

    def start(self) -> None:
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self.command, cwd=self.folder, stdout=log, stderr=log)
        wait_until(self._takes_writes)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def _takes_writes(self) -> bool:
        import s3fs

        assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
        self.fs = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
        try:
            self.fs.makedirs("runs", exist_ok=True)
            self.fs.pipe_file("runs/ready", b"1")
        except Exception:
            return False
        return True

    def steps(self) -> tuple[set[int], set[int]]:
        """Those whose checkpoints are whole, and those that are partly there."""
        names = [name.split("/") for name in self.fs.find(f"{URL}/checkpoints")]
        names = [name for name in names if len(name) > 4]  # this server lists a folder that has just been emptied
        whole = {int(name[3][5:]) for name in names if name[4] == "manifest.json"}
        return whole, {int(name[3][5:]) for name in names} - whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weed", type=Path, required=True, help="SeaweedFS's program")
    parser.add_argument("--kills", type=int, default=20)
    options = parser.parse_args()

    import tests.conftest  # noqa: F401 (keeps the libraries offline; here, as every rank imports this file)

    with tempfile.TemporaryDirectory() as scratch:
        store = SeaweedFS(options.weed.resolve(), Path(scratch, "store"))
        try:
            store.start()
            kill_and_wipe(store, Path(scratch), options.kills)
        finally:
            store.stop()


def kill_and_wipe(store: SeaweedFS, scratch: Path, kills: int) -> None:
    from tests import runs
    from tests.processes import Launch, command, sftlib

    run, unbroken, rng = scratch / "run", scratch / "unbroken", random.Random(0)
    flags = [*runs.tiny_run(scratch), "--eval-every", 5, "--max-steps", 100_000, "--lr-schedule", "constant"]
    flags += ["--warmup-steps", 1]
    mirrored = [*flags, "--ckpt-folder", run, "--ckpt-mirror", URL, "--auto-resume", "--save-every", 1]
    launch = partial(Launch, command, (["train", *map(str, mirrored)], None), 1)

    def newest() -> int:
        return max(store.steps()[0], default=0)

    def is_uploading() -> bool:
        whole, partly = store.steps()
        return max(partly, default=0) > max(whole, default=0)

    in_uploads = 0
    for kill in range(kills):
        before = newest()
        with launch() as running:
            wait_until(lambda before=before: newest() > before)
            if kill == kills // 2:
                store.stop()
                step = max(runs.saved_steps(run))
                time.sleep(30)
                trained = max(runs.saved_steps(run)) - step
                assert trained > 5, "training stood still"
                store.start()
                wait_until(lambda past=step + trained: newest() > past)
            if kill % 2:
                wait_until(is_uploading)
            else:
                time.sleep(rng.uniform(0, 0.5))
            os.kill(running.processes[0].pid, signal.SIGKILL)
            outcome = running.wait(60)
        assert outcome.statuses == [-signal.SIGKILL] and (not kill or "Restore validated" in outcome.out), outcome
        assert KEYS["AWS_SECRET_ACCESS_KEY"] not in outcome.out + outcome.err
        print(outcome.err, end="")
        in_uploads += is_uploading()
        shutil.rmtree(run)

    last = ["--max-steps", newest() + 3]
    sftlib("train", *mirrored, *last).succeeded()
    sftlib("train", *flags, *last, "--ckpt-folder", unbroken).succeeded()
    store.fs.get(URL, str(scratch / "copy"), recursive=True)
    sftlib("verify", scratch / "copy").succeeded()
    for folder in (run, scratch / "copy"):
        runs.assert_identical(runs.checkpoint(folder, last[1]), runs.checkpoint(unbroken, last[1]))
        runs.assert_identical(folder / "final", unbroken / "final")
        assert all(runs.metrics(folder, key) == runs.metrics(unbroken, key) for key in ("loss", "val_loss"))
    print(
        f"{kills} kills and wipes, {in_uploads} of them inside an upload, and an outage of {trained} steps: after "
        f"{last[1]} steps the run and its mirror are bit-identical to an unbroken run."
    )


if __name__ == "__main__":
    main()
