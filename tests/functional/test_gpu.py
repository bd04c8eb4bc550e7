"""What only a CUDA device can show. The references are computed on the CPU in fp32.

`make test-gpu` runs these. With SMALL=1 it runs them on a CPU, to show that a host has all that they need.
"""

import importlib.util
import json
import os
import warnings

import lightning
import pytest
import torch
from torch._dynamo.utils import counters

from sftlib import CausalLMModule, SFTDataModule, make_strategy
from sftlib.model.linear_layers import has_fp8
from tests import reference, runs, tiny
from tests.fitting import QUIET, fit
from tests.functional.test_fp8 import assert_plain_export
from tests.processes import run_ranks, sftlib

GPUS = torch.cuda.device_count()
ASKED = os.environ.get("SFTLIB_TESTS_DEVICE")
ON_CPU = ASKED == "cpu"
if ASKED == "gpu" and not GPUS:
    pytest.fail("torch finds no CUDA GPU; `make test-gpu SMALL=1` tries these tests on a CPU", pytrace=False)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not (GPUS or ON_CPU), reason="needs a CUDA device")]
cuda_only = pytest.mark.skipif(ON_CPU, reason="means nothing on a CPU")

ACCELERATOR = "cpu" if ON_CPU else "gpu"
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}  # flex_attention takes no narrower head
TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 1e-2}
FLEX, FLASH = "block-sparse flex_attention", "variable-length flash"


def needs(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")


def long_step():
    """Branches that cross the kernels' blocks of 128 tokens, beside the awkward cases."""
    return reference.awkward_step() + [reference.sequence([*range(150), *[n] * (20 + n)], 9) for n in range(6)]


def gradient_error(folder, strategy, settings, layout=None, step=None, data=None):
    step, settings = step or long_step(), {"micro_batch_tokens": 384} | settings
    layout = {"accelerator": ACCELERATOR} | (layout or {})
    module, watch = fit(folder, reference.as_rows(step), strategy, settings, data, layout)
    error = reference.relative_error(watch.gradients[0], reference.plain_gradients(reference.load(folder), step)[1])
    assert module.trainer.optimizers[0].defaults["fused"] and module.device.type == ("cpu" if ON_CPU else "cuda")
    kernels = {layout: kernel.name for layout, kernel in module.plan.kernels.items()}
    found = {"error": error, "kernels": kernels, "compiled": counters["stats"]["unique_graphs"]}
    return found | vars(module.plan.choices()) | {"computed_tokens": watch.rows[0]["computed_tokens"]}


def in_a_process(function, *arguments):
    outcome = run_ranks(function, *arguments).succeeded()
    print(outcome.out, outcome.err)
    return outcome.values[0]


@pytest.mark.parametrize("name", ["tied", "window"])
@pytest.mark.parametrize(
    ("packing", "precision", "kernels"),
    [
        ("tree", "fp32", {"tree": FLEX}),
        ("tree", "bf16", {"tree": FLEX, "flat": FLASH}),
        ("tree", "fp16", {"tree": FLEX, "flat": FLASH}),
        ("flat", "bf16", {"flat": FLASH}),
        ("none", "bf16", {}),
    ],
)
def test_each_kernel_passes_the_probe_and_gives_the_plain_gradient(tmp_path, name, packing, precision, kernels):
    folder, settings = tiny.save_model(tmp_path, name, **WIDE), {"packing": packing, "precision": precision}
    found = in_a_process(gradient_error, folder, "single", settings)
    assert found["error"] < TOLERANCE[precision]
    if not ON_CPU:
        assert found["kernels"] == kernels and found["compiled"] == (FLEX in kernels.values())


@pytest.mark.parametrize(
    ("name", "packing"), [("experts", "tree"), ("softcap", "tree"), ("gpt2", "tree"), ("conv", "fork")]
)
def test_other_architectures_with_the_default_budget(tmp_path, name, packing):
    folder = tiny.save_model(tmp_path, name, **({"n_embd": 64} if name == "gpt2" else WIDE))
    found = in_a_process(gradient_error, folder, "single", {"micro_batch_tokens": None})
    assert found["packing"] == packing and found["error"] < TOLERANCE["fp32"]


@pytest.mark.parametrize(
    ("strategy", "ranks", "settings", "layout"),
    [
        pytest.param("single", 1, {"compile": True}, {}, marks=cuda_only),
        pytest.param("single", 1, {"compile": True, "activation_checkpointing": True}, {}, marks=cuda_only),
        ("single", 1, {"activation_checkpointing": True}, {}),
        ("ddp", 1, {}, {}),
        ("fsdp2", 1, {}, {}),
        ("fsdp2", 1, {}, {"cpu_offload": True}),
        ("ddp", 2, {}, {}),
        pytest.param("fsdp2", 2, {"compile": True}, {}, marks=cuda_only),
        ("fsdp2", 2, {}, {"tensor_parallel": 2}),
    ],
    ids=str,
)
def test_compilation_and_the_strategies(tmp_path, strategy, ranks, settings, layout):
    if ranks > GPUS and not ON_CPU:
        pytest.skip(f"needs {ranks} GPUs")
    folder, settings = tiny.save_model(tmp_path, "tied", **WIDE), settings | {"precision": "bf16"}
    for found in run_ranks(gradient_error, folder, strategy, settings, layout, ranks=ranks).succeeded().values:
        assert found["error"] < TOLERANCE["bf16"]


@cuda_only
def test_an_example_that_nearly_fills_the_largest_pack(tmp_path):
    folder = tiny.save_model(tmp_path, "tied", max_position_embeddings=9000, **WIDE)
    step = [reference.sequence([n % 251 for n in range(8179)], 20), *long_step()]
    settings = {"precision": "bf16", "micro_batch_tokens": 8192}
    found = in_a_process(gradient_error, folder, "single", settings, None, step, {"max_length": 9000})
    assert found["kernels"]["tree"] == FLEX and found["error"] < TOLERANCE["bf16"]


@cuda_only
@pytest.mark.parametrize("name", ["tied", "window"])
def test_a_tree_past_the_largest_dense_mask_is_computed_once(tmp_path, name):
    folder = tiny.save_model(tmp_path, name, max_position_embeddings=9500, **WIDE)
    step = [reference.sequence([*(n % 251 for n in range(9000)), *[branch] * 200], 150) for branch in range(4)]
    settings = {"precision": "bf16", "micro_batch_tokens": 512}
    found = in_a_process(gradient_error, folder, "single", settings, None, step, {"max_length": 9500})
    assert found["kernels"]["tree"] == FLEX and found["error"] < TOLERANCE["bf16"]
    assert found["computed_tokens"] < 10_000


def with_tf32(folder):
    torch.set_float32_matmul_precision("high")
    return gradient_error(folder, "single", {}) | {"afterwards": torch.get_float32_matmul_precision()}


@cuda_only
def test_tf32_does_not_cost_the_tree(tmp_path):
    found = in_a_process(with_tf32, tiny.save_model(tmp_path, "tied", **WIDE))
    assert (found["kernels"], found["afterwards"]) == ({"tree": FLEX}, "high") and found["error"] < TOLERANCE["fp16"]


def as_on_a_t4(folder):
    torch.cuda.get_device_capability = lambda *_: (7, 5)
    torch.cuda.is_bf16_supported = lambda **_: False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_math_sdp(False)  # so that a call which needs it raises
    return gradient_error(folder, "single", {"precision": "auto", "micro_batch_tokens": 160})


@cuda_only
def test_without_bf16_or_flash_a_run_takes_fp16_and_never_the_math_kernel(tmp_path):
    found = in_a_process(as_on_a_t4, tiny.save_model(tmp_path, "tied", **WIDE))
    assert (found["precision"], found["packing"], found["kernels"]) == ("fp16", "tree", {})
    assert found["error"] < TOLERANCE["fp16"]


class LittleMemory(lightning.Callback):
    def on_train_start(self, *_):
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + 300 * 2**20
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)


def with_little_memory(folder):
    step = [reference.sequence([number, *range(199)], 5) for number in range(40)]
    settings = {"micro_batch_tokens": 8192, "packing": "none"}
    layout = {"accelerator": "gpu"}
    module, watch = fit(folder, reference.as_rows(step), "single", settings, None, layout, callbacks=[LittleMemory()])
    plain = reference.plain_gradients(reference.load(folder), step)[1]
    return reference.relative_error(watch.gradients[0], plain), module.plan.micro_batch_tokens


@cuda_only
def test_a_step_that_really_runs_out_of_memory_gives_the_plain_gradient(tmp_path):
    error, micro_batch_tokens = in_a_process(
        with_little_memory, tiny.save_model(tmp_path, **WIDE | {"intermediate_size": 4096})
    )
    assert error < TOLERANCE["fp32"] and micro_batch_tokens < 4096


class Syncs(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("warn" if trainer.global_step == 2 else "default")


def syncs_in_the_third_step(folder):
    module = CausalLMModule(folder, precision="bf16", micro_batch_tokens=256)
    trainer = lightning.Trainer(strategy=make_strategy("single", accelerator="gpu"), callbacks=[Syncs()], **QUIET)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, datamodule=SFTDataModule(tiny.squad_rows(16), global_batch_size=48, max_steps=4))
    return [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]


@cuda_only
def test_a_step_of_many_packs_waits_for_the_device_once(tmp_path):
    waits = in_a_process(syncs_in_the_third_step, tiny.save_model(tmp_path, "tied", **WIDE))
    assert len(waits) == 1, waits


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--precision fp16",
        "--cpu-offload",
        "--optimizer adafactor --lr 0.2",
        "--lora-r 16 --lora-targets all-linear,lm_head",
        "--lora-r 16 --lora-targets all-linear,lm_head --load-in-4bit --precision fp16",
        "--fp8-autocast",
        "--model-accelerator te",
        "--model-accelerator te --fp8-autocast",
    ],
    ids=lambda flags: flags or "bf16",
)
def test_a_deterministic_run_learns_resumes_exactly_and_exports_what_it_scored(tmp_path, flags):
    flags = flags.split()
    for flag, package in {"te": "transformer_engine", "--load-in-4bit": "bitsandbytes"}.items():
        if flag in flags:
            needs(package)
    if "--fp8-autocast" in flags:
        needs("torchao")
        if not ON_CPU and not has_fp8(torch.device("cuda")):
            pytest.skip("needs a GPU with FP8")
    device = ["--accelerator", ACCELERATOR]
    model = "llama" if "--lora-r" in flags else "tied"
    train = ["train", *runs.tiny_run(tmp_path, model, **WIDE), *device, "--precision", "bf16", *flags]
    train += ["--epochs", 5, "--max-new-tokens", 4, "--deterministic", "--auto-resume", "--ckpt-folder"]
    for folder, stop in (("unbroken", []), ("resumed", ["--stop-at-step", 7]), ("resumed", [])):
        sftlib(*train, tmp_path / folder, *stop).succeeded()
    first, last = (row["val_loss"] for row in runs.metrics(tmp_path / "unbroken", "val_loss"))
    assert last < 0.7 * first
    runs.assert_identical(tmp_path / "unbroken/final", tmp_path / "resumed/final")
    if "--lora-r" not in flags:
        assert_plain_export(tmp_path / "resumed/final", tmp_path / "model")
    scores = sftlib("evaluate", "--model", tmp_path / "resumed", *device, "--max-new-tokens", 4, "--json").succeeded()
    assert json.loads(scores.out)["loss"] == pytest.approx(last, rel=0.02)
