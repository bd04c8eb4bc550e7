"""FP8 through torchao's emulation, and the wiring of Transformer Engine against a stand-in for it."""

import contextlib
import importlib.machinery
import importlib.util
import sys
import types

import pytest
import torch
from lightning.fabric.plugins.precision import transformer_engine as plugin
from transformers import AutoModelForCausalLM

from sftlib import InputError
from sftlib.lightning import module as module_file
from sftlib.lightning.transformer_engine import require_transformer_engine
from tests import reference, runs, tiny
from tests.fitting import fit
from tests.processes import run_ranks, sftlib


def assert_plain_export(final, base):
    model, report = AutoModelForCausalLM.from_pretrained(final, output_loading_info=True)
    assert not any(report.values()) and model.lm_head.weight is model.model.embed_tokens.weight
    assert {n: t.dtype for n, t in runs.tensors(final).items()} == {n: t.dtype for n, t in runs.tensors(base).items()}


@pytest.mark.parametrize(("strategy", "ranks", "precision"), [("single", 1, "bf16"), ("fsdp2", 2, "fp32")])
def test_emulated_fp8_lowers_the_loss_resumes_exactly_and_exports_a_plain_model(tmp_path, strategy, ranks, precision):
    flags = ["train", *runs.tiny_run(tmp_path), "--epochs", 5, "--strategy", strategy, "--precision", precision]
    flags += ["--fp8-autocast", "--auto-resume", "--ckpt-folder"]
    outcome = sftlib(*flags, tmp_path / "unbroken", ranks=ranks).succeeded()
    assert "is emulated" in outcome.err and "14 of the blocks' 14 linear layers in FP8" in outcome.out
    first, last = (row["val_loss"] for row in runs.metrics(tmp_path / "unbroken", "val_loss"))
    assert last < 0.7 * first
    for stop in (["--stop-at-step", 7], []):
        sftlib(*flags, tmp_path / "resumed", *stop, ranks=ranks).succeeded()
    runs.assert_identical(tmp_path / "unbroken/final", tmp_path / "resumed/final")
    assert_plain_export(tmp_path / "resumed/final", tmp_path / "model")


@pytest.mark.parametrize("settings", [{}, {"lora_r": 4, "activation_checkpointing": True}])
def test_the_gradient_differs_by_fp8s_rounding(tmp_path, settings):
    folder, rows = tiny.save_model(tmp_path, "tied"), reference.as_rows(reference.awkward_step())
    plain, rounded = (fit(folder, rows, module=settings | {"fp8_autocast": on})[1].gradients[0] for on in (False, True))
    assert 0.01 < reference.relative_error(rounded, plain) < 0.25


def hide_torchao():
    find = importlib.util.find_spec
    importlib.util.find_spec = lambda name, *rest: None if name == "torchao" else find(name, *rest)


@pytest.mark.parametrize(
    ("flags", "before", "phrase"),
    [
        (["--fp8-autocast"], hide_torchao, "pip install torchao"),
        (["--fp8-autocast", "--qat4"], None, "both take over the linear layers"),
        (["--model-accelerator", "te"], None, "needs an NVIDIA GPU"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, flags, before, phrase):
    sftlib("train", *runs.tiny_run(tmp_path), *flags, "--ckpt-folder", tmp_path / "run", before=before).refused(phrase)
    assert not (tmp_path / "run").exists()


def test_a_missing_transformer_engine_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_engine", None)
    with pytest.raises(InputError, match="needs Transformer Engine; install it"):
        require_transformer_engine(torch.device("cuda"), False)


def through_a_stand_in_engine(folder, strategy, fp8):
    """Its layers compute plainly, but have state of their own and insist on aligned rows in FP8, like the real ones."""
    calls, recipes = [], []

    class Linear(torch.nn.Linear):
        def get_extra_state(self):
            return "scales"

        def forward(self, inputs):
            assert not recipes or len(inputs) % 16 == 0
            calls.append(bool(recipes))
            return super().forward(inputs)

    @contextlib.contextmanager
    def fp8_autocast(enabled, fp8_recipe):
        recipes.append(fp8_recipe)
        yield
        recipes.pop()

    members = {"Linear": Linear, "fp8_autocast": fp8_autocast, "DelayedScaling": None, "Float8CurrentScaling": object}
    for name in ("", ".pytorch", ".common", ".common.recipe"):
        module = sys.modules[f"transformer_engine{name}"] = types.ModuleType(f"transformer_engine{name}")
        vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(module.__name__, None))
    plugin._TRANSFORMER_ENGINE_AVAILABLE, module_file.require_transformer_engine = True, lambda *_: None
    settings = {"model_accelerator": "te", "fp8_autocast": fp8, "micro_batch_tokens": 48}
    module, watch = fit(folder, reference.as_rows(reference.awkward_step()), strategy, settings)
    return set(calls), watch.gradients[0], list(module.wrapper.weights())


@pytest.mark.parametrize(("strategy", "ranks", "fp8"), [("single", 1, False), ("fsdp2", 2, True)])
def test_transformer_engines_layers_train_the_models_own_tied_weights(tmp_path, strategy, ranks, fp8):
    folder = tiny.save_model(tmp_path, "tied")
    calls, gradients, saved = (
        run_ranks(through_a_stand_in_engine, folder, strategy, fp8, ranks=ranks).succeeded().values[0]
    )
    plain = reference.plain_gradients(reference.load(folder), reference.awkward_step())[1]
    assert calls == {fp8} and reference.relative_error(gradients, plain) < 1e-4
    assert set(saved) == set(runs.tensors(tmp_path))
