"""Stop anywhere, lose nothing."""

import json
import shutil
from pathlib import Path

import pytest

from tests import runs, tiny
from tests.processes import sftlib

LAYOUTS = [("single", 1), ("ddp", 2), ("fsdp2", 2)]
FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"


def rows_of(run):
    return [row for row in runs.metrics(run) if "restore_validated" not in row]


@pytest.mark.parametrize(("strategy", "ranks"), [*LAYOUTS, ("ddp", 3)])
def test_resuming_from_every_step_with_dropout_is_bit_identical(tmp_path, strategy, ranks):
    flags = [*runs.tiny_run(tmp_path), "--strategy", strategy, "--epochs", 2, "--warmup-steps", 3, "--eval-every", 2]
    unbroken = tmp_path / "unbroken"
    sftlib("train", *flags, "--ckpt-folder", unbroken, "--save-every", 1, "--keep-last", "all", ranks=ranks).succeeded()
    assert runs.saved_steps(unbroken) == [1, 2, 3, 4, 5, 6]

    for step in range(1, 7) if ranks < 3 else [2]:
        run = tmp_path / f"from-{step}"
        sftlib(
            "train", *flags, "--resume", runs.checkpoint(unbroken, step), "--ckpt-folder", run, ranks=ranks
        ).succeeded()
        runs.assert_identical(run / "final", unbroken / "final")
        assert rows_of(run) == rows_of(unbroken)
        assert runs.metrics(run, "restore_validated") == [
            {"step": step, "restore_validated": True, "tensors_checked": 80}
        ]
        if step < 6:
            runs.assert_identical(runs.checkpoint(run, 6), runs.checkpoint(unbroken, 6))


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)
def test_a_finished_run_reruns_unchanged_and_extends_to_the_longer_run(tmp_path, strategy, ranks):
    flags = [*runs.tiny_run(tmp_path), "--strategy", strategy, "--lr-schedule", "constant", "--precision", "bf16"]
    longer, run = tmp_path / "longer", tmp_path / "run"
    sftlib("train", *flags, "--ckpt-folder", longer, "--max-steps", 5, ranks=ranks).succeeded()
    flags += ["--ckpt-folder", run, "--auto-resume"]
    assert "starts afresh" in sftlib("train", *flags, ranks=ranks).succeeded().out
    shutil.copytree(run, tmp_path / "copy")

    assert "Restore validated at step 3" in sftlib("train", *flags, ranks=ranks).succeeded().out
    runs.assert_identical(run / "final", tmp_path / "copy/final")
    assert rows_of(run) == rows_of(tmp_path / "copy")

    assert "steps was 3 and is now 5" in sftlib("train", *flags, "--max-steps", 5, ranks=ranks).succeeded().out
    runs.assert_identical(run / "final", longer / "final")
    assert runs.metrics(run, "loss") == runs.metrics(longer, "loss")


@pytest.mark.parametrize("name", ["tied", "experts"])
def test_a_checkpoint_of_two_fsdp2_ranks_resumes_on_any_layout(tmp_path, name):
    flags, unbroken = [*runs.tiny_run(tmp_path, name), "--epochs", 2], tmp_path / "unbroken"
    saving = ["--ckpt-folder", unbroken, "--save-every", 2, "--keep-last", "all"]
    sftlib("train", *flags, "--strategy", "fsdp2", *saving, ranks=2).succeeded()
    for strategy, ranks in [("single", 1), ("ddp", 3), ("fsdp2", 3)]:
        run, resume = tmp_path / f"{strategy}-{ranks}", ["--resume", runs.checkpoint(unbroken, 2)]
        sftlib("train", *flags, "--strategy", strategy, *resume, "--ckpt-folder", run, ranks=ranks).succeeded()
        assert runs.losses(run) == pytest.approx(runs.losses(unbroken), abs=1e-5)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The flags of a 6-step run, and its folder with checkpoints of steps 2 and 3."""
    folder = tmp_path_factory.mktemp("stopped")
    flags = [*runs.tiny_run(folder), "--epochs", 2]
    sftlib("train", *flags, "--ckpt-folder", folder / "run", "--save-every", 1, "--stop-at-step", 3).succeeded()
    assert runs.saved_steps(folder / "run") == [2, 3] and not (folder / "run/final").exists()
    return flags, folder / "run"


@pytest.fixture
def again(stopped, tmp_path):
    """Run the same command on a copy of the stopped run."""
    flags, run = stopped
    shutil.copytree(run, tmp_path / "run")
    return lambda *more, **options: sftlib("train", *flags, "--ckpt-folder", tmp_path / "run", *more, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (["--seed", 7], "--seed was 42 and is now 7"),
        (["--global-batch-size", 4], "--global-batch-size was 5 and is now 4"),
        (["--shuffle", "none"], "--shuffle was groups and is now none"),
        (["--max-train", 11], "the training data was 12 examples"),
        (["--max-steps", 2], "past this run's last step"),
    ],
)
def test_a_change_to_the_steps_is_refused_and_changes_nothing(again, tmp_path, change, phrase):
    before = contents(tmp_path / "run")
    again("--auto-resume", *change).refused(phrase)
    assert contents(tmp_path / "run") == before


def test_another_model_or_tokenizer_is_refused(again, tmp_path):
    other = tiny.save_model(tmp_path / "other", "dropout", rms_norm_eps=0.5)
    again("--auto-resume", "--model", other).refused(f"and is now {other}; ", "rms_norm_eps was 1e-06 and is now 0.5")
    tokenizer = Path(tiny.save_model(tmp_path / "other", "dropout")) / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<unused>", "<other>"))
    again("--auto-resume", "--model", other).refused("the tokenizer's fingerprint was")


def test_data_may_be_moved_and_resaved_but_not_changed(stopped, tmp_path):
    flags, run = stopped
    rows, moved = tiny.squad_rows(), tmp_path / "moved.json"
    flags = [moved if str(flag).endswith("train.jsonl") else flag for flag in flags]
    moved.write_text(json.dumps(rows, indent=3), encoding="utf-8-sig")
    sftlib("train", *flags, "--resume", run, "--ckpt-folder", tmp_path / "same").succeeded()
    rows[7]["question"] += "?"
    moved.write_text(json.dumps(rows))
    sftlib("train", *flags, "--resume", run, "--ckpt-folder", tmp_path / "changed").refused("the training data was")
    assert not (tmp_path / "changed").exists()


def test_a_changed_rate_takes_effect_and_is_announced(again, tmp_path):
    assert "--lr was 0.01 and is now 0.5" in again("--resume", "latest", "--lr", 0.5).succeeded().out
    assert [row["lr"] for row in runs.metrics(tmp_path / "run", "lr")[3:]] == pytest.approx([0.3, 0.2, 0.1])


def test_the_same_layout_reuses_the_recorded_choices(stopped, tmp_path):
    flags, run = stopped
    automatic = ["--precision", "auto", "--set", "micro_batch_tokens=None"]
    out = sftlib("train", *flags, *automatic, "--resume", run, "--ckpt-folder", tmp_path / "run").succeeded().out
    assert "fp32" in out and "up to 128 tokens" in out and "Changed" not in out


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip(folder / "hf_weights/model.safetensors"),
        lambda folder: flip(folder / "manifest.json"),
        lambda folder: (folder / "optimizer/state.safetensors").write_bytes(b"cut short"),
        lambda folder: (folder / "trainer.pt").unlink(),
        lambda folder: (folder / "manifest.json").unlink(),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_with_a_warning_and_kept(again, tmp_path, damage):
    run = tmp_path / "run"
    damage(runs.checkpoint(run, 3))
    sftlib("verify", runs.checkpoint(run, 3)).refused("step-000003")
    again("--resume", runs.checkpoint(run, 3)).refused("step-000003")
    outcome = again("--auto-resume", ranks=2).succeeded()
    assert outcome.err.count("falling back to step-000002") == 1 and "Restore validated at step 2" in outcome.out
    assert [row["step"] for row in runs.metrics(run, "loss")] == [1, 2, 3, 4, 5, 6]
    assert (run / "set-aside/step-000003").is_dir()


def test_if_all_are_damaged_the_run_stops_and_deletes_nothing(again, tmp_path):
    for step in (2, 3):
        flip(runs.checkpoint(tmp_path / "run", step) / "optimizer/state.safetensors")
    before = contents(tmp_path / "run")
    again("--auto-resume").refused("no checkpoint in", "step-000002", "step-000003")
    assert contents(tmp_path / "run") == before


def test_a_newer_format_is_refused_by_name_and_not_passed_over(again, tmp_path):
    manifest = runs.checkpoint(tmp_path / "run", 3) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    again("--auto-resume").refused("format version 99", "upgrade sftlib")


def test_a_run_is_never_overwritten_and_a_resume_never_starts_afresh(again, stopped, tmp_path):
    again().refused("already holds a run", "--auto-resume")
    again("--resume", runs.checkpoint(stopped[1], 2)).refused("holds another run")
    again("--resume", "latest", "--ckpt-folder", tmp_path / "new").refused("has no checkpoint")
    assert not (tmp_path / "new").exists()


def test_going_back_to_an_earlier_step_sets_the_later_work_aside(again, tmp_path):
    run = tmp_path / "run"
    again("--auto-resume", "--keep-last", "all").succeeded()
    finished = shutil.copytree(run / "final", tmp_path / "finished")
    again("--resume", runs.checkpoint(run, 2), "--lr", 0.1, "--stop-at-step", 3).succeeded()
    aside = sorted(path.name for path in (run / "set-aside").iterdir())
    assert aside == ["final", "metrics.jsonl", *(f"step-00000{step}" for step in range(3, 7)), "worst-rows.jsonl"]
    assert runs.saved_steps(run) == [2, 3] and len(runs.losses(run)) == 3
    runs.assert_identical(run / "set-aside/final", finished)


def test_a_checkpoint_of_format_version_1_still_resumes(tmp_path):
    checkpoint = FIXTURE / "step-000002"
    assert json.loads((checkpoint / "manifest.json").read_text())["format_version"] == 1
    sftlib("verify", checkpoint).succeeded()
    flags = ["--config", FIXTURE / "flags.yaml", "--model", checkpoint, "--data", FIXTURE / "train.jsonl"]
    sftlib("train", *flags, "--resume", checkpoint, "--ckpt-folder", tmp_path).succeeded()
    unbroken = json.loads((FIXTURE / "losses.json").read_text())
    assert runs.losses(tmp_path) == pytest.approx(unbroken[2:], abs=1e-5)


def test_what_a_user_has_put_in_final_is_never_lost(again, tmp_path):
    final = tmp_path / "run/final"
    again("--auto-resume").succeeded()
    (final / "README.md").write_text("mine")
    sftlib("verify", final).succeeded()
    again("--auto-resume").succeeded()
    assert (final / "README.md").read_text() == "mine"
    assert "set-aside" in again("--auto-resume", "--max-steps", 7).succeeded().out
    assert (tmp_path / "run/set-aside/final/README.md").read_text() == "mine"
    again("--ckpt-folder", final).refused("holds a model")


def test_other_validation_data_is_announced_and_restarts_the_choice_of_the_best(again, tmp_path):
    again("--auto-resume", "--eval-every", 1, "--stop-at-step", 4).succeeded()
    harder = [{"input_ids": list(range(n, n + 30)), "labels": list(range(n, n + 30))} for n in range(3)]
    out = again("--auto-resume", "--val-data", tiny.save_rows(tmp_path / "harder.jsonl", harder)).succeeded().out
    assert "the validation data was 5 examples" in out and "Best by loss: step 6" in out
