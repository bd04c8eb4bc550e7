"""Whole run folders that sftlib 0.1.0 wrote, which every later version must open. They are never regenerated.

In fixtures/runs-1/, each NAME/ was trained with NAME.yaml, and recorded.json has what 0.1.0 itself gave for it. `adamw`
stopped at step 4 of 6, with its best at step 2; its W&B client's own logs, which sftlib never reads, are left out.
"""

import json
import multiprocessing.forkserver
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import xxhash
import yaml

import sftlib as package
from sftlib.checkpoint import record, upgrade
from sftlib.checkpoint.record import DataRecord, RunRecord
from sftlib.data.corpus import prepare
from tests import reference, runs, tiny, wandb_files
from tests.processes import run_ranks, sftlib

STORED = Path(__file__).parents[1] / "fixtures/runs-1"
RECORDED = json.loads((STORED / "recorded.json").read_text())
STEP_TO_RESUME = {"adamw": 4, "lora": 3, "adafactor": 3}
WANDB_ID = json.loads((STORED / "adamw/wandb-run.json").read_text())["id"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """A copy of the stored folder, as the working directory that the runs' relative paths start from."""
    multiprocessing.forkserver.ensure_running()  # which finds its imports from the working directory
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def checkpoint_of(name):
    return runs.checkpoint(Path(name), STEP_TO_RESUME[name])


def resume(name, *flags, **options):
    start = ["--resume", checkpoint_of(name), "--ckpt-folder", name]
    return sftlib("train", "--config", f"{name}.yaml", *start, *flags, **options)


def moved_base(name):
    """An adapter names its base by the full path that it had."""
    return ["--base-model", "base"] if name == "lora" else []


def edit_manifest(checkpoint, edit):
    """Change what the run recorded, and leave a checksum that matches."""
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    del manifest["checksum"]
    edit(manifest["run"])
    manifest["checksum"] = xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


def key_paths(value, prefix=()):
    if not isinstance(value, dict):
        return set()
    return {path for key, item in value.items() for path in [(*prefix, key), *key_paths(item, (*prefix, key))]}


def stored_keys(checkpoint):
    run = checkpoint.parent.parent
    files = [*checkpoint.glob("hf_*/prompt_format.json"), *checkpoint.glob("hf_*/adapter_base.json")]
    files += [checkpoint / "manifest.json", checkpoint / "optimizer/optimizer.json", *run.glob("*.json")]
    contents = {path.name: json.loads(path.read_text()) for path in files}
    contents["manifest.json"].pop("run")  # whose upgrade the tests of the identity check
    contents["model.yaml"] = yaml.safe_load((checkpoint / "context/model.yaml").read_text())
    loop_state = upgrade.loop_state(torch.load(checkpoint / "trainer.pt"))
    contents |= {name: loop_state[name] for name in ("callbacks", "validation", "wandb_id")}
    contents["metrics"] = {key: None for row in runs.metrics(run) for key in row}
    return key_paths(contents)


@pytest.mark.parametrize("name", RECORDED)
def test_a_run_resumes_to_its_recorded_losses_and_still_writes_every_key(name):
    outcome = resume(name).succeeded()
    assert f"Restore validated at step {STEP_TO_RESUME[name]}" in outcome.out and "Changed since" not in outcome.out
    assert runs.losses(Path(name)) == pytest.approx(RECORDED[name]["losses"], abs=1e-4)
    val_losses = [row["val_loss"] for row in runs.metrics(Path(name), "val_loss")]
    assert val_losses == pytest.approx(RECORDED[name]["val_losses"], abs=1e-4)
    written = runs.checkpoint(Path(name), len(RECORDED[name]["losses"]))
    assert stored_keys(STORED / checkpoint_of(name)) - stored_keys(written) == set()


def refusals_with_each_identity_entry_changed(name):
    from sftlib.cli.main import main

    checkpoint, statuses = checkpoint_of(name), {}
    original = (checkpoint / "manifest.json").read_text()
    for key in json.loads(original)["run"]["identity"]:
        edit_manifest(checkpoint, lambda run, key=key: run["identity"].update({key: "<changed>"}))
        statuses[key] = main(["train", "--config", f"{name}.yaml", "--resume", str(checkpoint), "--ckpt-folder", "new"])
        (checkpoint / "manifest.json").write_text(original)
    return statuses


@pytest.mark.parametrize(("name", "entries"), [("adamw", 11), ("lora", 15)])
def test_a_change_to_any_entry_of_the_identity_is_refused(name, entries):
    outcome = run_ranks(refusals_with_each_identity_entry_changed, name).succeeded()
    assert list(outcome.values[0].values()) == [2] * entries, outcome.values
    assert outcome.err.count("was <changed> and is now") == entries


def test_an_identity_that_cannot_be_compared_in_full_is_refused():
    edit_manifest(checkpoint_of("adamw"), lambda run: run["identity"].update({"the mix": [1, 2]}))
    resume("adamw").refused("'the mix'", "Upgrade sftlib")
    edit_manifest(checkpoint_of("lora"), lambda run: run["identity"].pop("the training data"))
    resume("lora").refused("cannot check its 'train_data'")


def reword():
    record.WORDING.update({name: f"reworded {name}" for name in record.WORDING})
    prepare.choice_line = lambda *_: "Reworded"


def test_rewording_the_messages_changes_no_verdict():
    resume("adamw", "--max-train", 11, before=reword).refused("reworded train_data was 12 examples")
    sftlib("evaluate", "--model", "lora", *moved_base("lora"), "--max-new-tokens", 0, before=reword).succeeded()


@pytest.mark.parametrize("is_moved", [False, True])
def test_the_validation_history_the_best_step_and_the_wandb_id_survive(is_moved):
    run, flags = Path("adamw"), ["--lr", 0]  # so that no later step is better
    if is_moved:
        run = Path("new")
        flags += ["--resume", shutil.move(checkpoint_of("adamw"), "alone"), "--ckpt-folder", run]
    out = resume("adamw", *flags).succeeded().out
    first, _, best, *_ = RECORDED["adamw"]["val_losses"]
    assert f"loss went from {first:.4f}" in out and f"Best by loss: step 2, at {best:.4f}" in out
    assert runs.saved_steps(run) == ([6] if is_moved else [2, 6])
    assert [wandb_files.started(log).run_id for log in wandb_files.logs(run)] == [WANDB_ID]


@pytest.mark.parametrize("name", RECORDED)
def test_a_run_opens_in_every_command(name):
    model = ["--model", name, *moved_base(name)]
    answering = [*model, "--precision", "fp32", "--accelerator", "cpu", "--max-new-tokens", 4, "--json"]
    scores = json.loads(sftlib("evaluate", *answering).succeeded().out)
    recorded = RECORDED[name]["evaluate"]
    assert {key: scores[key] for key in recorded} == pytest.approx(recorded, abs=1e-4)
    reply = sftlib("generate", *answering, "--context", "ant bee", "--prompt", "cat?").succeeded().out
    assert json.loads(reply) == RECORDED[name]["generate"] | {"cut_short": True}

    shown = sftlib("data", *model, "--data", "val.jsonl", "--json").succeeded().out
    assert len(shown.splitlines()) == 5
    assert "a whole checkpoint" in sftlib("verify", name, *moved_base(name)).succeeded().out

    sftlib("export", name, *moved_base(name), "--output", "exported").succeeded()
    assert "Validation loss" in Path("exported/README.md").read_text()
    if name != "lora":  # whose validation data is part of train.jsonl
        sequences = [json.loads(line)["sequences"][0] for line in shown.splitlines()]
        step = [reference.sequence(row["input_ids"], sum(row["loss_mask"])) for row in sequences]
        loss = reference.plain_loss(reference.load("exported"), step).item()
        assert loss == pytest.approx(RECORDED[name]["evaluate"]["loss"], abs=1e-3)

    Path(name, "report.html").unlink()
    assert "warning" not in sftlib("report", name).succeeded().err
    assert "Training: " in Path(name, "report.html").read_text()


def test_a_setting_that_is_newer_than_a_run_takes_its_default():
    info = json.loads(Path("adamw/run.json").read_text())
    del info["settings"]["on_bad_row"], info["settings"]["balance_by"]
    Path("adamw/run.json").write_text(json.dumps(info))
    sftlib("evaluate", "--model", "adamw", "--max-new-tokens", 0).succeeded()


def test_changed_validation_data_is_noticed_by_its_counts_and_in_a_newer_run_by_its_tokens():
    evaluate = partial(sftlib, "evaluate", "--max-new-tokens", 0, "--model")
    resume("adamw").succeeded()
    rows = [json.loads(line) for line in Path("val.jsonl").read_text().splitlines()]
    tiny.save_rows(Path("val.jsonl"), [row | {"question": row["question"].upper()} for row in rows])
    evaluate("adamw").refused("have changed")
    tiny.save_rows(Path("val.jsonl"), rows[:4])
    evaluate("adafactor").refused("have changed, from 5 examples of 347 tokens to 4 examples")


@pytest.mark.parametrize(
    ("line", "counts"),
    [
        ("Validation: 1 example, 12 tokens (8.3% targets)", (1, 12, 0)),
        (
            "Validation: 1,190 examples in 240 groups, 2,345,678 tokens (2.0% targets), and 3 overlong",
            (1190, 2345678, 3),
        ),
        ("Validation: none; give --val-data or --val-fraction to measure progress", None),
    ],
)
def test_the_counts_that_the_release_stored_as_a_sentence_are_read(line, counts):
    note = "The bundled sample is a small model-written set in SQuAD's layout. To train on real SQuAD, add --data x"
    info = json.loads(Path("adamw/run.json").read_text())
    Path("adamw/run.json").write_text(json.dumps(info | {"data": [line, note]}))
    read = RunRecord.of_run(Path("adamw"))
    assert read.validation == (counts and DataRecord(examples=counts[0], tokens=counts[1], overlong=counts[2]))
    assert read.data == [line]


def test_an_edit_in_any_folder_of_the_data_package_changes_the_caches_key():
    copy = shutil.copytree(Path(package.__file__).parent, "copy/sftlib", ignore=shutil.ignore_patterns("__pycache__"))
    script = (
        "from pathlib import Path\n"
        "from sftlib.data.corpus import cache\n"
        "for file in [None, *Path('sftlib/data').rglob('__init__.py')]:\n"
        "    if file:\n"
        "        file.write_text(file.read_text() + '# edited')\n"
        "    cache._code_version.cache_clear()\n"
        "    print(cache.cached({}, lambda folder: None).folder.name)\n"
    )
    keys = subprocess.run([sys.executable, "-c", script], cwd="copy", capture_output=True, text=True, check=True)
    folders = {path.parent for path in Path(copy, "data").rglob("*.py")}
    assert len(set(keys.stdout.split())) == len(folders) + 1


def with_other_defaults():
    from sftlib.optim import schedule

    schedule.default_lr = lambda *_, **__: 0.5


def test_a_run_at_the_default_rate_keeps_it_when_the_default_changes(tmp_path):
    flags = ["train", "--model", "base", "--data", "train.jsonl", "--max-steps", 2, "--lora-r", 2, "--auto-resume"]
    sftlib(*flags, "--ckpt-folder", tmp_path / "run", "--stop-at-step", 1).succeeded()
    sftlib(*flags, "--ckpt-folder", tmp_path / "run", before=with_other_defaults).succeeded()
    assert [row["lr"] for row in runs.metrics(tmp_path / "run", "lr")] == [3e-3] * 2
