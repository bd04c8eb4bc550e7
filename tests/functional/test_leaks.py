"""What is published is known to belong there, and what quotes rows is no more open than they are."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

from tests import chats, runs, tiny, wandb_files
from tests.processes import run_ranks, sftlib

SECRET = "ada@clinic.test"
CPU = ["--accelerator", "cpu", "--threads", 1, "--precision", "fp32"]


def names(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def holding(folder, text):
    return {name for name in names(folder) if text.encode() in (folder / name).read_bytes()}


def test_an_export_has_only_the_models_own_files_and_names_the_rest(tmp_path):
    model = Path(tiny.save_model(tmp_path / "model"))
    (model / "LICENSE.txt").write_text("terms")
    own = names(model)
    others = [".env", "train.jsonl", "train.py", "vocab.csv", "churn.model", "license_key.txt", "rows.safetensors"]
    for name in others:
        (model / name).write_text(SECRET)
    out = sftlib("export", model, "--output", tmp_path / "out").succeeded().out
    assert names(tmp_path / "out") == own | {"manifest.json"}
    assert [name for name in others if name not in out] == []


def test_a_base_with_code_passes_on_only_the_modules_that_it_names_and_those_that_they_import(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    flags, base, run = runs.tiny_run(tmp_path, "llama"), tmp_path / "model", tmp_path / "run"
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModel": "modeling_own.Own"}}))
    (base / "modeling_own.py").write_text("from .layers import Layer\n")
    (base / "layers.py").write_text("class Layer: ...\n")
    (base / "deploy.py").write_text(f"KEY = '{SECRET}'\n")
    assert "deploy.py" in sftlib("train", *flags, "--ckpt-folder", run).succeeded().out
    sftlib("export", base, "--output", tmp_path / "out").succeeded()
    for folder in (run / "final", runs.checkpoint(run, 3) / "hf_weights", tmp_path / "out"):
        assert {name for name in names(folder) if name.endswith(".py")} == {"modeling_own.py", "layers.py"}


@pytest.mark.parametrize("lora", [[], ["--lora-r", 2]])
def test_no_published_file_has_a_path_and_the_card_quotes_no_row(tmp_path, lora):
    base, run, data = tmp_path / "base", tmp_path / "run", tmp_path / "data"
    tiny.save_model(base, chat_template=chats.CHATML)
    for name, key in {"config.json": "_name_or_path", "tokenizer_config.json": "name_or_path"}.items():
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | {key: str(base)}))
    data.mkdir()
    system = "Answer for the Fen End clinic."
    rows = "".join(f"{system},ask {n},say {n}\n" for n in range(4))
    (data / "patients.csv").write_text(f"Exported by {SECRET}\n\nsystem,prompt,response\n{rows}")
    (data / "salaries.pdf").write_text("unrelated")
    sftlib("train", "--model", base, "--data", data, *CPU, *lora, "--ckpt-folder", run).succeeded()
    sftlib("export", run, "--output", tmp_path / "out").succeeded()

    for folder in (run / "final", tmp_path / "out"):
        for text in (tmp_path.name, SECRET, "patients", "salaries"):
            assert holding(folder, text) == set(), text
        assert holding(folder, system) == {"prompt_format.json", "chat_template.jinja"}
        card = (folder / "README.md").read_text()
        variables = runs.run_snippet(card, folder, base)
        assert "Training: 4 examples" in card and system in variables["tokenizer"].decode(
            variables["inputs"].input_ids[0]
        )


def test_an_adapter_finds_its_local_base_by_its_run_or_its_users_cache_and_else_asks(tmp_path, monkeypatch):
    run = tmp_path / "run"
    sftlib("train", *runs.tiny_run(tmp_path), "--lora-r", 2, "--ckpt-folder", run).succeeded()
    copy = shutil.copytree(run / "final", tmp_path / "copy")
    sftlib("verify", copy).succeeded()
    monkeypatch.setenv("SFTLIB_CACHE", str(tmp_path / "another-users"))
    sftlib("verify", run / "final").succeeded()
    sftlib("verify", copy).refused("--base-model")
    sftlib("verify", copy, "--base-model", tmp_path / "model").succeeded()


def test_an_export_of_a_released_run_leaves_its_old_card_behind(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures/features-1/templated"
    run, alone = shutil.copytree(stored, tmp_path / "run"), shutil.copytree(stored / "final", tmp_path / "alone")
    assert holding(alone, "sums.jsonl") == {"README.md"}
    for number, source in enumerate((run / "final", alone)):
        sftlib("export", source, "--output", tmp_path / f"out-{number}").succeeded()
        assert holding(tmp_path / f"out-{number}", "sums.jsonl") == set()
    assert "Training: 8 examples" in (tmp_path / "out-0/README.md").read_text()


@pytest.fixture
def wandb_offline(tmp_path, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "client"))
    rows = [{"prompt": f"Write to {SECRET}, {n}", "response": "Done"} for n in range(3)]
    return tiny.save_model(tmp_path / "base"), tiny.save_rows(tmp_path / "rows.jsonl", rows)


@pytest.mark.parametrize("asked", [[], ["--wandb-answers"]])
def test_wandb_gets_prompts_and_answers_only_where_it_is_asked_to(tmp_path, wandb_offline, asked):
    base, rows = wandb_offline
    flags = ["--model", base, "--data", rows, "--val-data", rows, *CPU, "--ckpt-folder", tmp_path / "run"]
    assert SECRET in sftlib("train", *flags, "--wandb-project", "p", *asked).succeeded().out
    assert len(wandb_files.history(wandb_files.logs(tmp_path / "run")[0], "val_loss")) == 2
    sent = holding(tmp_path / "run/wandb", SECRET) | holding(tmp_path / "client", SECRET)
    assert any("table" in name for name in sent) if asked else sent == set()


def train_with_an_own_wandb_logger(base, rows, folder):
    import wandb
    from lightning.pytorch.loggers import WandbLogger

    import sftlib

    logger = WandbLogger(project="p", save_dir=folder)
    sftlib.train(base, rows, val_data=rows, loggers=logger, precision="fp32", ckpt_folder=folder / "run")
    wandb.finish()


def test_neither_does_a_wandb_logger_of_the_users(tmp_path, wandb_offline):
    run_ranks(train_with_an_own_wandb_logger, *wandb_offline, tmp_path).succeeded()
    assert wandb_files.history(wandb_files.logs(tmp_path)[0], "val_loss") and not holding(tmp_path / "wandb", SECRET)


def readable_by_others(folder):
    files = [folder / name for name in names(folder)]
    return {path for path in files if stat.S_IMODE(path.stat().st_mode) & 0o044}


@pytest.mark.parametrize("closed", ["file", "folder", None])
def test_a_file_that_quotes_rows_is_no_more_open_than_their_source(tmp_path, monkeypatch, closed):
    monkeypatch.setenv("SFTLIB_CACHE", str(tmp_path / "cache"))
    (data := tmp_path / "data").mkdir()
    (out := tmp_path / "out").mkdir()
    rows = tiny.save_rows(data / "rows.jsonl", [{"prompt": f"{n} {SECRET}", "response": "Done"} for n in range(3)])
    Path(rows).chmod(0o600 if closed == "file" else 0o644), data.chmod(0o700 if closed == "folder" else 0o755)
    flags = ["--model", tiny.save_model(tmp_path / "base"), "--data", rows, "--val-data", rows, *CPU]
    flags += ["--ckpt-mirror", out / "mirror", "--auto-resume", "--max-steps", 2]
    before = os.umask(0o022)
    try:
        sftlib("train", *flags, "--ckpt-folder", out / "run", "--stop-at-step", 1).succeeded()
        sftlib("train", *flags, "--ckpt-folder", out / "fetched").succeeded()
        sftlib("report", out / "run", out / "fetched", "--output", out / "both.html").succeeded()
        sftlib("evaluate", "--model", out / "fetched", "--save-answers", out / "answers.jsonl").succeeded()
    finally:
        os.umask(before)
    quoting = {out / name for name in holding(out, SECRET)} | set(out.glob("*/sample-rows.json"))
    assert {"report.html", "both.html", "answers.jsonl", "step-000000.jsonl"} <= {path.name for path in quoting}
    if closed:
        assert quoting & readable_by_others(out) == set()
    else:
        assert {out / "run/report.html", out / "mirror/report.html", out / "answers.jsonl"} <= readable_by_others(out)
    assert names(tmp_path / "cache") and not any(path.stat().st_size for path in readable_by_others(tmp_path / "cache"))
