"""`sftlib train` and a user's own Trainer both validate in Lightning's loop, with its hooks and callbacks."""

import json
import signal
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from sftlib import CausalLMModule, SFTDataModule, make_strategy
from sftlib.checkpoint.metrics import Validations
from sftlib.lightning.summary import validation_lines
from tests import runs, tiny
from tests.fitting import QUIET, fit
from tests.functional.test_stopping import signal_in_step
from tests.processes import sftlib

# The rate rises without end, so the validation loss falls at first and then climbs.
DIVERGING = {"lr": 1.0, "warmup_steps": 40, "lr_schedule": "constant"}
DIVERGING_FLAGS = ("--lr", 1.0, "--warmup-steps", 40, "--lr-schedule", "constant", "--max-steps", 40)
TRAIN, VAL = tiny.squad_rows(), tiny.squad_rows(2, seed=1)[:5]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return runs.tiny_run(tmp_path_factory.mktemp("inputs"), initializer_range=0.3)


@pytest.fixture(scope="module")
def model(flags):
    return flags[flags.index("--model") + 1]


def callbacks(*given):
    return "--set", f"callbacks={json.dumps(given)}"


def stock(name, **arguments):
    return {"class": f"lightning.pytorch.callbacks.{name}", **arguments}


def step_that_runs_out_of_patience(rows, patience):
    """Worked out from the validation rows, leaving out the one before training."""
    best, waited = float("inf"), 0
    for row in rows[1:]:
        waited = 0 if row["val_loss"] < best else waited + 1
        best = min(best, row["val_loss"])
        if waited == patience:
            return row["step"]
    return None


class Hooks(lightning.Callback):
    """Keeps each validation's outputs, and prints the order of the hooks."""

    def __init__(self):
        self.outputs = []

    def on_validation_start(self, trainer, module):
        print("HOOK start", trainer.global_step, trainer.sanity_checking)

    def on_validation_batch_end(self, trainer, module, outputs, *_):
        self.outputs.append({"step": trainer.global_step} | outputs)

    def on_validation_end(self, trainer, module):
        print("HOOK end", trainer.global_step, "f1" in trainer.callback_metrics)


def test_hooks_fire_under_the_command_and_python_gives_the_same_scores_and_answers(flags, model, tmp_path):
    schedule = ("--max-steps", 5, "--eval-every", 2, "--max-new-tokens", 4, "--ckpt-folder", tmp_path)
    out = sftlib("train", *flags, *schedule, *callbacks({"class": f"{__name__}.Hooks"})).succeeded().out
    expected = [f"HOOK {hook}" for step in (0, 2, 4, 5) for hook in (f"start {step} {step == 0}", f"end {step} True")]
    assert [line for line in out.splitlines() if line.startswith("HOOK")] == expected

    hooks, settings = Hooks(), {"lr": 1e-2, "grad_clip": 1.0, "micro_batch_tokens": 128, "max_new_tokens": 4}
    data = {"val_data": VAL, "global_batch_size": 5, "max_steps": 5}
    fit(model, TRAIN, module=settings, data=data, callbacks=[hooks], val_check_interval=2)
    answers = [outputs.pop("answers") for outputs in hooks.outputs]
    assert hooks.outputs == runs.metrics(tmp_path, "f1")[:3]
    assert answers[2] == [
        json.loads(line) for line in (tmp_path / "answers/step-000004.jsonl").read_text().splitlines()
    ]


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("fsdp2", 2)])
def test_early_stopping_stops_a_diverging_run_at_the_same_step_after_a_resume(flags, tmp_path, strategy, ranks):
    flags = [*flags, *DIVERGING_FLAGS, "--eval-every", 1, "--strategy", strategy, "--save-every", 1, "--keep-last", 3]
    flags += callbacks(stock("EarlyStopping", monitor="val_loss", patience=3))
    run, resumed = tmp_path / "run", tmp_path / "resumed"
    out = sftlib("train", *flags, "--ckpt-folder", run, ranks=ranks).succeeded().out
    rows = runs.metrics(run, "val_loss")
    last = step_that_runs_out_of_patience(rows, 3)
    assert last == rows[-1]["step"] == len(runs.losses(run)) < 40
    assert f"Stopped by EarlyStopping at step {last} of 40" in out and "did not improve in the last 3" in out
    assert f"sftlib export {runs.checkpoint(run, last - 3)} " in out

    # That checkpoint has to hold the callback's count as its own step's validation left it.
    sftlib(
        "train", *flags, "--resume", runs.checkpoint(run, last - 1), "--ckpt-folder", resumed, ranks=ranks
    ).succeeded()
    assert runs.metrics(resumed, "val_loss") == rows
    runs.assert_identical(runs.checkpoint(resumed, last), runs.checkpoint(run, last))


def test_an_early_stop_holds_across_a_resume_until_it_is_given_more_patience(flags, tmp_path):
    def train(patience, **options):
        # No step gains as much as this, which YAML reads as text.
        stop = "class: lightning.pytorch.callbacks.EarlyStopping, monitor: val_loss, min_delta: 1e2"
        more = ["--max-steps", 9, "--eval-every", 1, "--ckpt-folder", tmp_path, "--auto-resume"]
        return sftlib("train", *flags, *more, "--set", f"callbacks=[{{{stop}, patience: {patience}}}]", **options)

    def validated():
        return [row["step"] for row in runs.metrics(tmp_path, "val_loss")]

    # The signal leaves step 3 saved without its validation, which is the one that runs out of patience.
    assert train(2, before=partial(signal_in_step, 3, signal.SIGTERM, [0])).statuses == [128 + signal.SIGTERM]
    for _ in range(2):
        assert "Stopped by EarlyStopping at step 3" in train(2).succeeded().out and validated() == [0, 1, 2, 3]
    for _ in range(2):
        assert "at step 5 of 9" in train(4).succeeded().out and validated() == [0, 1, 2, 3, 4, 5]


def test_model_checkpoint_keeps_the_best_under_the_command(flags, tmp_path):
    flags = [*flags, *DIVERGING_FLAGS, "--eval-every", 1, "--stop-at-step", 24, "--ckpt-folder", tmp_path]
    out = sftlib("train", *flags, *callbacks(stock("ModelCheckpoint", monitor="val_loss"))).succeeded().out
    best = min(runs.metrics(tmp_path, "val_loss")[1:], key=lambda row: row["val_loss"])["step"]
    (kept,) = (tmp_path / "model-checkpoint").iterdir()
    assert best < 24 and kept.name == f"epoch=0-step={best}.ckpt" and f"ModelCheckpoint's best is {kept}" in out
    runs.assert_identical(kept, runs.checkpoint(tmp_path, best))
    assert "validation data of the run" in sftlib("evaluate", "--model", kept, "--max-new-tokens", 0).succeeded().err


def test_a_callback_that_could_never_act_is_named_before_training(flags, tmp_path):
    flags = [*flags, "--ckpt-folder", tmp_path / "run"]
    sftlib("train", *flags, *callbacks(stock("EarlyStopping", monitor="val_los"))).refused("did you mean val_loss")
    sftlib("train", *flags, *callbacks(stock("ModelCheckpoint", monitor="f1"))).refused("monitors f1")
    scored = [*flags, "--max-new-tokens", 2]
    sftlib("train", *scored, *callbacks(stock("EarlyStopping", monitor="f1"))).refused("mode max")
    sftlib("train", *scored, *callbacks(stock("EarlyStopping", monitor="no_answer_f1", mode="max"))).refused(
        "not measure"
    )
    sftlib("train", *flags, *callbacks({"class": "EarlyStopping"})).refused("lightning.pytorch.callbacks.EarlyStopping")
    assert not (tmp_path / "run").exists()
    stopped = sftlib("train", *flags, "--stop-at-step", 1, *callbacks(stock("EarlyStopping", monitor="val_loss")))
    assert "add --eval-every" in stopped.succeeded().err


def test_early_stopping_and_model_checkpoint_act_on_an_interval_of_one_step_in_python(model, tmp_path):
    hooks, keeper = Hooks(), ModelCheckpoint(tmp_path, monitor="val_loss")
    given = [hooks, EarlyStopping("val_loss", patience=2), keeper]
    data = {"val_data": VAL, "global_batch_size": 5, "max_steps": 40}
    options = {"val_check_interval": 1, "enable_checkpointing": True}
    module, _ = fit(model, TRAIN, module=DIVERGING | {"max_new_tokens": 0}, data=data, callbacks=given, **options)
    assert step_that_runs_out_of_patience(hooks.outputs, 2) == module.global_step < 40
    assert Path(keeper.best_model_path).name == f"epoch=0-step={module.global_step - 2}.ckpt"


@pytest.mark.filterwarnings("ignore:Using ModelCheckpoint with manual", "ignore:Be aware that when using")
@pytest.mark.parametrize("saved", ["before its validation", "after its validation"])
def test_a_resume_in_python_neither_loses_nor_repeats_a_validation(model, tmp_path, saved):
    def validations(given=(), max_steps=4, **options):
        hooks, data = Hooks(), {"val_data": VAL, "global_batch_size": 5, "max_steps": max_steps}
        module = {"lr": 1e-2, "max_new_tokens": 2}
        fit(model, TRAIN, module=module, data=data, callbacks=[hooks, *given], val_check_interval=2, **options)
        return hooks.outputs

    every = {"every_n_train_steps": 2} if saved == "before its validation" else {}
    unbroken = validations([ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **every)], enable_checkpointing=True)
    assert [row["step"] for row in unbroken] == [0, 2, 4]
    first = 1 if every else 2
    assert validations(ckpt_path=tmp_path / "step=2.ckpt") == unbroken[first:]
    assert validations(ckpt_path=tmp_path / "step=4.ckpt") == unbroken[first + 1 :]
    assert torch.load(tmp_path / "step=4.ckpt/trainer.pt")["validation"]["count"] == 5


def test_validate_returns_what_the_evaluate_command_gives(flags, model):
    trainer = lightning.Trainer(strategy=make_strategy(accelerator="cpu"), **QUIET)
    module = CausalLMModule(model, precision="fp32", max_new_tokens=4)
    (ours,) = trainer.validate(module, datamodule=SFTDataModule(TRAIN, val_data=VAL), verbose=False)
    data = ("--data", flags[flags.index("--val-data") + 1], "--precision", "fp32", "--max-new-tokens", 4)
    theirs = json.loads(sftlib("evaluate", "--model", model, *data, "--json").succeeded().out)
    expected = {"val_loss": theirs["loss"], "exact_match": theirs["exact_match"], "f1": theirs["f1"], "questions": 5}
    assert ours == pytest.approx(expected | {"cut_short": theirs["cut_short"]}, rel=1e-5)


@pytest.mark.parametrize(("loss", "advice"), [(0.697, "more --epochs"), (0.9, "a lower --lr")])
def test_a_lower_rate_is_advised_only_where_training_has_clearly_done_harm(tmp_path, loss, advice):
    rows = [{"step": 0, "val_loss": 0.693}, {"step": 2, "val_loss": loss}]
    assert validation_lines(Validations(rows, "val_loss"), tmp_path)[-1].endswith(advice)
