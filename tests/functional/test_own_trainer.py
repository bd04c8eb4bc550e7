"""The public classes in a user's own `lightning.Trainer`."""

import csv
import math

import datasets
import lightning
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger

import sftlib
from sftlib.distributed.parallel_layout import local
from tests import reference, tiny
from tests.fitting import QUIET, fit, weights
from tests.processes import run_ranks

STEP = reference.awkward_step()
ROWS = reference.as_rows(STEP)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), "gpt2")


def trained(model, strategy, schedule):
    settings = {
        "lr": 1e-2,
        "lr_schedule": schedule,
        "warmup_steps": 2,
        "weight_decay": 0.3,
        "grad_clip": 0.7,
        "eps": 1e-4,
    }
    module, watch = fit(model, ROWS, strategy, settings, {"global_batch_size": 5, "epochs": 2, "shuffle": "none"})
    return weights(module), watch.rows


@pytest.mark.parametrize(
    ("strategy", "ranks", "schedule", "factors"),
    [
        ("single", 1, "linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("ddp", 2, "constant", [0.5, 1, 1, 1, 1, 1]),
        ("fsdp2", 2, "cosine", [0.5, 1, 1, (1 + math.sqrt(0.5)) / 2, 0.5, (1 - math.sqrt(0.5)) / 2]),
    ],
)
def test_two_epochs_equal_a_plain_adamw_loop(model, strategy, ranks, schedule, factors):
    plain = reference.load(model)
    decayed = {name: "ln_" not in name and "bias" not in name for name, _ in plain.named_parameters()}
    groups = [{"params": [p], "weight_decay": 0.3 * decayed[name]} for name, p in plain.named_parameters()]
    optimizer, expected = torch.optim.AdamW(groups, eps=1e-4), []
    for factor, step in zip(factors, [STEP[:5], STEP[5:10], STEP[10:]] * 2, strict=True):
        loss, _ = reference.plain_gradients(plain, step)
        norm = float(torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.7))
        for group in optimizer.param_groups:
            group["lr"] = 1e-2 * factor
        optimizer.step()
        counts = {"examples": len(step), "tokens": sum(len(ids) for ids, _ in step)}
        counts["target_tokens"] = sum(mask.sum() for _, mask in step)
        expected.append({"loss": loss, "grad_norm": norm, "lr": 1e-2 * factor} | counts)

    ours, rows = run_ranks(trained, model, strategy, schedule, ranks=ranks).succeeded().values[0]
    assert any(row["grad_norm"] > 0.7 for row in expected)
    assert [{key: row[key] for key in expected[0]} for row in rows] == [
        pytest.approx(row, rel=1e-4) for row in expected
    ]
    assert reference.relative_error(ours, {name: p.detach() for name, p in plain.named_parameters()}) < 1e-4


def test_stock_callbacks_and_loggers_work_and_training_is_in_train_mode(model, tmp_path):
    data = {"val_data": ROWS, "global_batch_size": 4, "epochs": 2}
    keeper = ModelCheckpoint(tmp_path / "kept", monitor="val_loss", save_last=True)
    callbacks = [keeper, EarlyStopping("val_loss"), LearningRateMonitor()]
    options = {"logger": CSVLogger(tmp_path), "enable_checkpointing": True, "val_check_interval": 2, "max_epochs": None}
    module, watch = fit(model, ROWS, data=data, module={"lr": 1e-2}, callbacks=callbacks, **options)

    assert watch.modes == [True] * 6
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        validations = [(int(row["step"]), float(row["val_loss"])) for row in csv.DictReader(file) if row["val_loss"]]
    assert [step for step, _ in validations] == [0, 2, 4, 6]
    settings = yaml.safe_load((tmp_path / "lightning_logs/version_0/hparams.yaml").read_text())
    assert (settings["lr"], settings["global_batch_size"]) == (1e-2, 4)
    best = reference.load(f"{keeper.best_model_path}/hf_weights")
    assert reference.plain_loss(best, STEP).item() == pytest.approx(min(v for _, v in validations[1:]), rel=1e-5)
    assert len(list((tmp_path / "kept").iterdir())) == 2

    longer = {"max_steps": 8} | data
    _, watch = fit(model, ROWS, data=longer, ckpt_path=tmp_path / "kept/last.ckpt")
    assert [row["step"] for row in watch.rows] == [7, 8]
    assert module.trainer.global_step == 6


def test_a_checkpoint_saved_after_an_early_stop_resumes(model, tmp_path):
    data = {"global_batch_size": 2}
    unbroken, _ = fit(model, ROWS, data=data)
    stopped, _ = fit(model, ROWS, data=data, max_steps=2)
    stopped.trainer.save_checkpoint(tmp_path / "saved")
    resumed, watch = fit(model, ROWS, data=data, ckpt_path=tmp_path / "saved")
    assert [row["step"] for row in watch.rows] == [3, 4, 5, 6]
    assert reference.relative_error(weights(resumed), weights(unbroken)) == 0


@pytest.mark.parametrize(
    "as_source",
    [
        pytest.param(lambda dataset: dataset, id="Dataset"),
        pytest.param(lambda dataset: dataset.to_pandas(), id="DataFrame"),
        pytest.param(lambda dataset: datasets.DatasetDict(train=dataset), id="DatasetDict"),
        pytest.param(lambda dataset: [datasets.DatasetDict(train=dataset)], id="a list of sources"),
    ],
)
def test_a_python_object_trains_as_its_file_does(model, tmp_path, as_source):
    rows, data = tiny.squad_rows(), {"global_batch_size": 4}
    _, from_object = fit(model, as_source(datasets.Dataset.from_list(rows)), data=data)
    _, from_file = fit(model, tiny.save_rows(tmp_path / "rows.jsonl", rows), data=data)
    assert [row["loss"] for row in from_object.rows] == [row["loss"] for row in from_file.rows]


@pytest.mark.parametrize(
    ("setting", "replacement"),
    [
        ({"max_epochs": 3}, "SFTDataModule(epochs"),
        ({"gradient_clip_val": 1.0}, "CausalLMModule(grad_clip"),
        ({"accumulate_grad_batches": 2}, "SFTDataModule(global_batch_size"),
        ({"precision": "bf16-mixed"}, "CausalLMModule(precision"),
        ({"devices": 2}, "make_strategy(devices"),
    ],
)
def test_a_conflicting_trainer_setting_is_refused_with_its_replacement(model, setting, replacement):
    with pytest.raises(sftlib.InputError) as refusal:
        fit(model, ROWS, **setting)
    assert next(iter(setting)) in str(refusal.value) and replacement in str(refusal.value)


def test_a_stock_strategy_and_a_misspelt_keyword_are_refused(model):
    with pytest.raises(sftlib.InputError, match="make_strategy"):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **QUIET)
        trainer.fit(sftlib.CausalLMModule(model), datamodule=sftlib.SFTDataModule(ROWS))
    with pytest.raises(sftlib.InputError, match="no setting weight_dekay; did you mean weight_decay"):
        sftlib.CausalLMModule(model, weight_dekay=0.1)
    with pytest.raises(sftlib.InputError, match="a GPT2Model has no language-model head"):
        _ = sftlib.CausalLMModule(reference.load(model).transformer).holder.source


def test_stock_callbacks_that_could_not_act_are_named(model, capsys):
    with pytest.raises(sftlib.InputError, match="WeightAveraging keeps a copy"):
        fit(model, ROWS, callbacks=[WeightAveraging()])
    for interval, warns in ((None, True), (1, False)):
        data = {"val_data": ROWS, "max_steps": 2}
        fit(model, ROWS, data=data, callbacks=[EarlyStopping("val_loss")], val_check_interval=interval)
        assert ("EarlyStopping cannot act" in capsys.readouterr().err) == warns


def elements_loaded(model):
    """Of each parameter, as `from_pretrained` returns it: this rank's and all."""
    from transformers import PreTrainedModel

    counts, original = [], PreTrainedModel.from_pretrained.__func__

    def watched(cls, *arguments, **options):
        loaded, report = original(cls, *arguments, **options)
        counts.extend((local(parameter).numel(), parameter.numel()) for parameter in loaded.parameters())
        return loaded, report

    PreTrainedModel.from_pretrained = classmethod(watched)
    module, _ = fit(model, ROWS, "fsdp2")
    return counts, sum(type(part).__name__.startswith("FSDP") for part in module.modules())


def test_fsdp2_loads_only_each_ranks_shard_and_shards_block_by_block(model):
    (first, units), (second, _) = run_ranks(elements_loaded, model, ranks=2).succeeded().values
    assert units == 3 and first
    assert all(0 < own < total == own + other for (own, total), (other, _) in zip(first, second, strict=True))


def validated(folder, strategy):
    trainer = lightning.Trainer(strategy=sftlib.make_strategy(strategy, accelerator="cpu"), **QUIET)
    module = sftlib.CausalLMModule.load_from_checkpoint(folder, precision="fp32")
    return trainer.validate(module, datamodule=sftlib.SFTDataModule(ROWS, val_data=ROWS))


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("fsdp2", 2)])
def test_validate_returns_the_loss_of_a_loaded_checkpoint(model, tmp_path, strategy, ranks):
    fit(model, ROWS, module={"lr": 1e-2}, fast_dev_run=True)[0].trainer.save_checkpoint(tmp_path / "saved")
    expected = reference.plain_loss(reference.load(tmp_path / "saved/hf_weights"), STEP).item()
    found = run_ranks(validated, tmp_path / "saved", strategy, ranks=ranks).succeeded().values[0]
    assert found == [{"val_loss": pytest.approx(expected, rel=1e-5)}]
