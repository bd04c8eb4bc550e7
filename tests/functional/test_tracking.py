"""W&B through its real client, and other loggers through the config."""

import base64
import csv
import json
import os
import shutil
import signal
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sftlib.errors import InputError
from sftlib.settings.run import TrackingSettings
from tests import runs, wandb_files
from tests.processes import free_port, run_ranks, sftlib

AXIS = "trainer/global_step"
KEY, TOKEN = "0123456789abcdef" * 2 + "fedcba98", "hf_notARealToken0123456789"


@pytest.fixture
def flags(tmp_path, monkeypatch):
    """The client sees no login and no settings of this machine's, and no server but a closed port."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    return ["train", *runs.tiny_run(tmp_path), "--max-new-tokens", 0, "--ckpt-folder", tmp_path / "run"]


def points(log, name):
    return [(row[AXIS], row[name]) for row in wandb_files.history(log, name)]


def own_points(run, name):
    return [(row["step"], row[name]) for row in runs.metrics(run, name)]


def assert_no_secret(folder, *outputs):
    texts = [path.read_bytes() for path in folder.rglob("*") if path.is_file()] + [text.encode() for text in outputs]
    assert not any(secret.encode() in text for text in texts for secret in (KEY, KEY[::-1], TOKEN, "hunter2"))


def kill_after(step):
    from sftlib.lightning.progress import Progress

    def die(self, trainer, *_):
        if trainer.global_step == step:
            trainer.strategy.checkpoint_io.wait()
            os.kill(os.getpid(), signal.SIGKILL)

    Progress.on_train_batch_end = die


def test_two_ranks_log_one_run_with_the_config_and_every_row_and_no_secret(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("WANDB_ENTITY", "team")
    flags = [*flags, "--wandb-project", "tuning", "--wandb-answers", "--weight_decay=0.25", "--max-new-tokens", 2]
    outcome = sftlib(*flags, ranks=2, before=partial(sys_argv_has, "api_key: hunter2")).succeeded()
    run = tmp_path / "run"
    (log,) = wandb_files.logs(run)
    started = wandb_files.started(log)
    assert (started.project, started.entity, started.display_name) == ("tuning", "team", "model-2xcpu-ddp")
    config = wandb_files.values(started.config.update)
    assert (config["weight_decay"], config["global_batch_size"], config["chosen"]["steps"]) == (0.25, 5, 3)
    for name in ("loss", "lr", "grad_norm", "val_loss", "f1"):
        assert points(log, name) == own_points(run, name) != []
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert points(log, "tokens_per_second") == [(r["step"], r["tokens"] / r["seconds"]) for r in rows if "loss" in r]
    assert [step for step, _ in points(log, "answers._type")] == [0, 3]
    table = json.loads((log.parent / "files" / points(log, "answers.path")[-1][1]).read_text())
    answers = map(json.loads, (run / "answers/step-000003.jsonl").read_text().splitlines())
    assert [row[:2] for row in table["data"]] == [[answer["id"], answer["prompt"]] for answer in answers]
    assert [metric.step_metric for metric in wandb_files.records(log, "metric") if metric.glob_name == "*"] == [AXIS]
    assert [exit.exit_code for exit in wandb_files.records(log, "exit")] == [0]
    assert f"wandb sync {run}/wandb/offline-run-*-{started.run_id}" in outcome.out
    assert_no_secret(tmp_path, outcome.out, outcome.err)


def sys_argv_has(argument):
    sys.argv.append(argument)


def test_a_killed_run_resumes_as_the_same_run_and_loses_no_point(flags, tmp_path):
    flags = [*flags, "--wandb-project", "tuning", "--max-steps", 8, "--save-every", 4, "--auto-resume"]
    run = tmp_path / "run"
    for step in (2, 6):  # before any checkpoint, and after that of step 4
        assert sftlib(*flags, before=partial(kill_after, step)).statuses == [-signal.SIGKILL]
    ids = {log.stem.removeprefix("run-") for log in wandb_files.logs(run)}
    sftlib(*flags).succeeded()
    last = wandb_files.logs(run)[-1]  # the killed ones' logs may be empty
    assert {wandb_files.started(last).run_id} == ids
    assert points(last, "loss") == own_points(run, "loss") and len(points(last, "loss")) == 8
    assert points(last, "val_loss") == own_points(run, "val_loss")
    assert points(last, "restore_validated") == [(4, True)]


def test_a_checkpoint_carries_the_run_to_a_new_folder_unless_another_id_is_given(flags, tmp_path, monkeypatch):
    flags = [*flags, "--wandb-project", "tuning"]
    sftlib(*flags, "--stop-at-step", 2).succeeded()
    saved = runs.checkpoint(tmp_path / "run", 2)
    moved = shutil.copytree(saved, tmp_path / "else/where/moved")
    sftlib(*flags, "--resume", moved, "--ckpt-folder", tmp_path / "same").succeeded()
    sftlib(*flags, "--auto-resume").succeeded()
    monkeypatch.setenv("WANDB_RUN_ID", "fork")
    monkeypatch.setenv("WANDB_NAME", "a fork")
    sftlib(*flags, "--resume", saved, "--ckpt-folder", tmp_path / "fork").succeeded()
    logs = [log for name in ("run", "same", "fork") for log in wandb_files.logs(tmp_path / name)]
    first, resumed, same, fork = map(wandb_files.started, logs)
    assert first.run_id == resumed.run_id == same.run_id and (fork.run_id, fork.display_name) == ("fork", "a fork")
    assert [[step for step, _ in points(log, "loss")] for log in logs] == [[1, 2], [3], [3], [1, 2, 3]]


@pytest.fixture
def refusing_server(monkeypatch):
    """Lists its requests. It knows only KEY, and is too busy to start a run."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(self.path)
            query = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if base64.b64encode(f"api:{KEY}".encode()).decode() not in self.headers.get("Authorization", ""):
                self.send_error(401)
            elif b"upsertBucket" in query:
                self.send_error(503)
            else:
                viewer = {"id": "1", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps({"data": {"viewer": viewer} if b"viewer" in query else {}}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.mark.parametrize("trouble", ["no login", "no network", "wrong key", "busy server", "--offline"])
def test_without_a_usable_server_the_run_is_logged_offline(trouble, flags, refusing_server, tmp_path, monkeypatch):
    address, requests = refusing_server
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "1")
    if trouble == "busy server":
        monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2")
    if trouble != "no login":
        monkeypatch.setenv("WANDB_API_KEY", KEY[::-1] if trouble == "wrong key" else KEY)
    if trouble != "no network":
        monkeypatch.setenv("WANDB_BASE_URL", address)
    offline = ["--offline"] if trouble == "--offline" else []
    outcome = sftlib(*flags, "--wandb-project", "tuning", *offline).succeeded()
    (log,) = (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")
    assert "wandb sync" in outcome.out and ("503" in outcome.err or trouble != "busy server")
    assert points(log, "loss") == own_points(tmp_path / "run", "loss")
    assert ("so the run is logged offline" in outcome.err) == (not offline)
    assert ("no login" in outcome.err) == (trouble == "no login")
    assert bool(requests) == (trouble in ("wrong key", "busy server"))
    assert_no_secret(tmp_path, outcome.out, outcome.err)


def stall_the_first_service():
    from wandb.sdk.lib.service.service_process import ServiceProcess

    from sftlib.lightning import loggers

    loggers.TEARDOWN_SECONDS = 2
    ServiceProcess.join = lambda _: threading.Event().wait()


def test_a_service_that_never_ends_does_not_hold_up_the_offline_run(flags, refusing_server, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_API_KEY", KEY[::-1])
    monkeypatch.setenv("WANDB_BASE_URL", refusing_server[0])
    outcome = sftlib(*flags, "--wandb-project", "tuning", before=stall_the_first_service).succeeded()
    assert "so the run is logged offline" in outcome.err
    assert points(*wandb_files.logs(tmp_path / "run"), "loss") == own_points(tmp_path / "run", "loss")


def break_the_client():
    import wandb

    def fail(*_, **__):
        raise BrokenPipeError("the service is gone")

    wandb.Run.log = fail


def test_training_outlives_the_client(flags, tmp_path):
    outcome = sftlib(*flags, "--wandb-project", "tuning", before=break_the_client).succeeded()
    assert outcome.err.count("W&B stopped taking rows (the service is gone)") == 1
    assert len(runs.losses(tmp_path / "run")) == 3


def stall_tables():
    import wandb

    from sftlib.lightning import loggers

    loggers.TABLE_SECONDS = 0.1
    wandb.Run.log_artifact = lambda *_, **__: threading.Event().wait()


def test_a_table_that_the_server_never_takes_holds_up_neither_training_nor_rows(flags, tmp_path):
    flags += ["--wandb-project", "tuning", "--wandb-answers", "--max-new-tokens", 2]
    outcome = sftlib(*flags, before=stall_tables).succeeded()
    assert outcome.err.count("W&B did not take the table answers") == 1
    assert points(*wandb_files.logs(tmp_path / "run"), "loss") == own_points(tmp_path / "run", "loss")


def imports_wandb(arguments):
    from sftlib.cli.main import main

    assert main([str(argument) for argument in arguments]) == 0
    return "wandb" in sys.modules


def test_another_logger_gets_every_row_and_wandb_is_not_even_imported(flags, tmp_path):
    loggers = f"loggers=[{{class: lightning.pytorch.loggers.CSVLogger, save_dir: '{tmp_path / 'csv'}'}}]"
    assert run_ranks(imports_wandb, [*flags, "--set", loggers]).succeeded().values == [False]
    rows = list(csv.DictReader(next((tmp_path / "csv").rglob("metrics.csv")).read_text().splitlines()))
    for name in ("loss", "val_loss"):
        assert [(int(row["step"]), float(row[name])) for row in rows if row[name]] == own_points(tmp_path / "run", name)


def test_a_refused_run_starts_no_wandb_run_and_leaves_no_folder(flags, tmp_path):
    sftlib(*flags, "--wandb-project", "tuning", "--attn-implementation", "none-such").refused("none-such")
    assert not (tmp_path / "run").exists()


def test_a_mistaken_variable_is_named(flags, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "ofline")
    sftlib(*flags, "--wandb-project", "tuning").refused("ofline", "WANDB_")


@pytest.mark.parametrize("name", ["", "team/project"])
def test_a_project_name_that_wandb_would_refuse_is_refused_at_once(name):
    with pytest.raises(InputError, match="WANDB_ENTITY"):
        TrackingSettings(wandb_project=name)


def train_in_an_open_run(folder):
    import wandb

    import sftlib

    with wandb.init(dir=folder, config={"seed": 1}) as run:
        settings = {"wandb_project": "tuning", "ckpt_folder": folder / "run", "weight_decay": 0.25}
        sftlib.train(folder / "model", folder / "train.jsonl", **settings)
        assert wandb.run is run
        assert [run.config[key] for key in ("seed", "sftlib_seed", "weight_decay")] == [
            1,
            42,
            0.25,
        ]
        wandb.log({"afterwards": 1})
        return run.id


def test_a_run_that_the_user_has_open_gets_the_config_and_the_rows_and_stays_open(flags, tmp_path):
    (run_id,) = run_ranks(train_in_an_open_run, tmp_path).succeeded().values
    (log,) = wandb_files.logs(tmp_path)
    assert json.loads((tmp_path / "run/wandb-run.json").read_text())["id"] == run_id
    assert points(log, "loss") == own_points(tmp_path / "run", "loss") and wandb_files.history(log, "afterwards")


def terminate_after_a_step():
    from sftlib.lightning.progress import Progress

    Progress.on_train_batch_end = lambda *_: signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(("sweep", "status"), [("", 143), ("abc", -signal.SIGTERM)])
def test_a_stopped_run_is_not_finished_and_a_trial_ends_by_its_signal(flags, tmp_path, monkeypatch, sweep, status):
    if sweep:
        monkeypatch.setenv("WANDB_SWEEP_ID", sweep)
    assert sftlib(*flags, "--wandb-project", "tuning", before=terminate_after_a_step).statuses == [status]
    (log,) = wandb_files.logs(tmp_path / "run")
    assert [record.exit_code for record in wandb_files.records(log, "exit")] == [143]
    assert list(wandb_files.records(log, "preempting")) and runs.saved_steps(tmp_path / "run") == [1]
