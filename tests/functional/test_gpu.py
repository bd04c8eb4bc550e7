"""What only a CUDA device can show. The references are computed on the CPU in fp32."""

import importlib.util
import warnings

import lightning
import pytest
import torch

from sftlib import CausalLMModule, SFTDataModule, make_strategy
from sftlib.model.linear_layers import has_fp8
from tests import reference, runs, tiny
from tests.fitting import QUIET, fit
from tests.functional.test_fp8 import assert_plain_export
from tests.processes import run_ranks, sftlib

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA device")]

ON_GPU = {"accelerator": "gpu"}
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}  # flex_attention takes no narrower head
TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2}
FLEX, FLASH = "block-sparse flex_attention", "variable-length flash"


def long_step():
    """Branches that cross the kernels' blocks of 128 tokens, beside the awkward cases."""
    return reference.awkward_step() + [reference.sequence([*range(150), *[n] * (20 + n)], 9) for n in range(6)]


def gradient_error(folder, strategy, settings, layout=None):
    step = long_step()
    settings = {"micro_batch_tokens": 384} | settings
    module, watch = fit(folder, reference.as_rows(step), strategy, settings, layout=ON_GPU | (layout or {}))
    error = reference.relative_error(watch.gradients[0], reference.plain_gradients(reference.load(folder), step)[1])
    assert module.trainer.optimizers[0].defaults["fused"] and module.device.type == "cuda"
    return error, {layout: kernel.name for layout, kernel in module.network.kernels.items()}


@pytest.mark.parametrize("name", ["tied", "window"])
@pytest.mark.parametrize(
    ("packing", "precision", "kernels"),
    [
        ("tree", "fp32", {"tree": FLEX}),
        ("tree", "bf16", {"tree": FLEX, "flat": FLASH}),
        ("flat", "bf16", {"flat": FLASH}),
        ("none", "bf16", {}),
    ],
)
def test_each_kernel_passes_the_probe_and_gives_the_plain_gradient(tmp_path, name, packing, precision, kernels):
    folder, settings = tiny.save_model(tmp_path, name, **WIDE), {"packing": packing, "precision": precision}
    ((error, used),) = run_ranks(gradient_error, folder, "single", settings).succeeded().values
    assert used == kernels and error < TOLERANCE[precision]


@pytest.mark.parametrize(
    ("strategy", "ranks", "settings", "layout"),
    [
        ("single", 1, {"compile": True}, {}),
        ("single", 1, {"compile": True, "activation_checkpointing": True}, {}),
        ("fsdp2", 1, {}, {"cpu_offload": True}),
        ("ddp", 2, {}, {}),
        ("fsdp2", 2, {"compile": True}, {}),
        ("fsdp2", 2, {}, {"tensor_parallel": 2}),
    ],
)
def test_compilation_and_the_strategies(tmp_path, strategy, ranks, settings, layout):
    if ranks > GPUS:
        pytest.skip(f"needs {ranks} GPUs")
    folder, settings = tiny.save_model(tmp_path, "tied", **WIDE), settings | {"precision": "bf16"}
    for error, _ in run_ranks(gradient_error, folder, strategy, settings, layout, ranks=ranks).succeeded().values:
        assert error < TOLERANCE["bf16"]


class Syncs(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("warn" if trainer.global_step == 2 else "default")


def syncs_in_the_third_step(folder):
    module = CausalLMModule(folder, precision="bf16", micro_batch_tokens=256)
    trainer = lightning.Trainer(strategy=make_strategy("single", **ON_GPU), callbacks=[Syncs()], **QUIET)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, datamodule=SFTDataModule(tiny.squad_rows(16), global_batch_size=48, max_steps=4))
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def test_a_step_of_many_packs_waits_for_the_device_once(tmp_path):
    assert run_ranks(syncs_in_the_third_step, tiny.save_model(tmp_path, "tied", **WIDE)).succeeded().values == [1]


@pytest.mark.parametrize(
    "flags",
    [[], ["--fp8-autocast"], ["--model-accelerator", "te"], ["--model-accelerator", "te", "--fp8-autocast"]],
    ids=lambda flags: " ".join(flags) or "bf16",
)
def test_a_deterministic_run_learns_resumes_exactly_and_exports_a_plain_model(tmp_path, flags):
    if "te" in flags and importlib.util.find_spec("transformer_engine") is None:
        pytest.skip("needs Transformer Engine")
    if "--fp8-autocast" in flags and not has_fp8(torch.device("cuda")):
        pytest.skip("needs a GPU with FP8")
    flags = ["train", *runs.tiny_run(tmp_path, "tied", **WIDE), *flags, "--accelerator", "gpu", "--precision", "bf16"]
    flags += ["--epochs", 5, "--max-new-tokens", 4, "--deterministic", "--auto-resume", "--ckpt-folder"]
    for folder, stop in (("unbroken", []), ("resumed", ["--stop-at-step", 7]), ("resumed", [])):
        sftlib(*flags, tmp_path / folder, *stop).succeeded()
    first, last = (row["val_loss"] for row in runs.metrics(tmp_path / "unbroken", "val_loss"))
    assert last < 0.7 * first
    runs.assert_identical(tmp_path / "unbroken/final", tmp_path / "resumed/final")
    assert_plain_export(tmp_path / "resumed/final", tmp_path / "model")
