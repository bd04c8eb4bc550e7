"""A model from a stand-in for the hub on loopback, whose branch can move."""

import hashlib
import json
import re
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests import runs, tiny
from tests.processes import run_ranks, sftlib

OLD, NEW = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.asked.append(path)
        match = re.fullmatch(r"(?:/api/models)?/org/(\w+)(?:/(revision|tree|resolve)/(\w+)/?(.*))?", path)
        name, kind, revision, file = match.groups()
        commit = self.server.branches.get((name, revision or "main"), revision)
        folder = self.server.folder / name / commit
        if not folder.is_dir():
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = {own.name: own.read_bytes() for own in folder.iterdir()}
        if kind == "tree" and not file:
            listed = [
                {"type": "file", "path": own, "size": len(files[own]), "oid": digest(files[own])} for own in files
            ]
            return self.answer(200, json.dumps(listed).encode(), {})
        if kind in (None, "revision"):
            info = {"id": f"org/{name}", "sha": commit, "siblings": [{"rfilename": own} for own in files]}
            return self.answer(200, json.dumps(info).encode(), {})
        if file not in files:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.answer(200, files[file], {"X-Repo-Commit": commit, "ETag": digest(files[file])})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


def use_hub(address, cache):
    """In a rank, whose libraries have read their variables already."""
    from huggingface_hub import constants, hf_api

    constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE, constants.ENDPOINT = False, str(cache), address
    constants.HUGGINGFACE_CO_URL_TEMPLATE = address + "/{repo_id}/resolve/{revision}/{filename}"
    hf_api.api.endpoint = address


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.asked, server.branches = tmp_path / "hub", [], {("base", "main"): OLD, ("base", "v1"): OLD}
    for seed, commit in enumerate((OLD, NEW)):
        tiny.save_model(server.folder / "base" / commit, seed=seed)
        (server.folder / "base" / commit / "LICENSE").write_text(commit)
    server.use = partial(use_hub, f"http://127.0.0.1:{server.server_port}", tmp_path / "cache")
    server.run = partial(sftlib, before=server.use)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()


def test_a_run_keeps_to_its_bases_commit_and_a_revision_is_the_bases(hub, tmp_path):
    flags, run = [*runs.tiny_run(tmp_path), "--model", "org/base", "--lora-r", 2], tmp_path / "run"
    hub.run("train", *flags, "--ckpt-folder", run, "--stop-at-step", 1).succeeded()
    hub.branches["base", "main"] = NEW
    hub.run("train", *flags, "--ckpt-folder", run, "--auto-resume").succeeded()
    assert json.loads((run / "final/adapter_config.json").read_text())["revision"] == OLD
    assert json.loads((run / "run.json").read_text())["chosen"]["revision"] == OLD
    hub.run("export", run, "--output", tmp_path / "out").succeeded()
    assert (tmp_path / "out/LICENSE").read_text() == OLD

    shutil.copytree(run / "final", hub.folder / "adapter" / NEW)
    hub.branches["adapter", "main"] = NEW
    more = ["--init-adapter", "org/adapter", "--max-steps", 1, "--ckpt-folder", tmp_path / "next"]
    hub.run("train", *flags, *more).refused("for another base model")
    hub.run("train", *flags, *more, "--revision", "v1").succeeded()


def train_from_python(before, settings):
    from sftlib import train

    before()
    train("org/base", lora_r=2, max_steps=2, global_batch_size=2, accelerator="cpu", threads=1, **settings)


def test_a_call_from_python_keeps_to_its_bases_commit_too(hub, tmp_path):
    data, run = tiny.save_rows(tmp_path / "train.jsonl", tiny.squad_rows(4)), tmp_path / "run"
    settings = {"data": data, "ckpt_folder": run}
    run_ranks(train_from_python, hub.use, settings | {"stop_at_step": 1}).succeeded()
    hub.branches["base", "main"] = NEW
    run_ranks(train_from_python, hub.use, settings | {"auto_resume": True}).succeeded()
    assert json.loads((run / "final/adapter_config.json").read_text())["revision"] == OLD


def test_further_ranks_ask_the_hub_nothing(hub, tmp_path):
    flags, counts = [*runs.tiny_run(tmp_path), "--model", "org/base", "--max-steps", 1], []
    for number, ranks in enumerate((1, 1, 2)):  # the first fills the cache
        hub.asked.clear()
        hub.run("train", *flags, "--ckpt-folder", tmp_path / str(number), ranks=ranks).succeeded()
        counts.append(len(hub.asked))
    assert 0 < counts[2] <= counts[1]
