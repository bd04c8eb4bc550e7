"""Memory known beforehand. How near the estimate comes to a real peak is shown by benchmarks/memory_estimate.py."""

import gc
import re
import resource
from functools import partial
from types import SimpleNamespace

import lightning
import pytest
import torch
import transformers
from torch.profiler import ProfilerActivity, profile
from transformers.models.llama import modeling_llama

from sftlib import CausalLMModule
from sftlib.data.batching import tree
from sftlib.data.batching.sampler import StepSource
from sftlib.distributed import hardware
from sftlib.distributed.parallel_layout import ParallelLayout
from sftlib.distributed.ranks import Ranks
from sftlib.engine.memory.estimate import Estimator, Setup
from sftlib.engine.memory.fit import MemoryCheck, inference_micro_batch_tokens
from sftlib.model.loading import load_wrapper
from sftlib.model.source import open_model
from sftlib.settings.data import StepSettings
from sftlib.settings.model import LoraSettings, ModelSettings
from tests import reference, runs, tiny
from tests.fitting import fit
from tests.prepared import prepared
from tests.processes import run_ranks, sftlib

CUDA = torch.device("cuda")
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128_256}
PARAMETERS_8B = 8_030_261_248


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """Folders with nothing but a config.json."""
    folder = tmp_path_factory.mktemp("configs")
    transformers.LlamaConfig(**LLAMA_8B, max_position_embeddings=8192, dtype="bfloat16").save_pretrained(folder / "8b")
    transformers.Gemma2Config(dtype="bfloat16").save_pretrained(folder / "gemma-2b")
    return folder


def estimated(model, *flags):
    out = sftlib("train", "--model", model, "--estimate", *flags).succeeded().out
    sizes = {name.split()[0]: float(size) * 1e9 for name, size in re.findall(r"  (\w.*?) +([\d.]+) GB\n", out)}
    return sizes, out.splitlines()[-1]


def test_the_state_of_an_8b_model_is_counted_and_the_advice_fits(configs):
    sizes, verdict = estimated(configs / "8b", 80, "--devices", 8)
    for part, bytes_each in {"Weights": 4 + 2, "Gradients": 4, "Optimizer": 8}.items():
        assert sizes[part] == pytest.approx(bytes_each * PARAMETERS_8B, rel=0.01)
    assert verdict == "It does not fit. It fits with --strategy fsdp2."
    sizes, verdict = estimated(configs / "8b", 80, "--devices", 8, "--strategy", "fsdp2")
    assert verdict.startswith("It fits") and sizes["Optimizer"] == pytest.approx(PARAMETERS_8B, rel=0.01)


def test_the_estimate_warns_of_a_length_past_the_models_positions(tmp_path):
    done = sftlib("train", "--model", tiny.save_model(tmp_path), "--estimate", 80, "--max-length", 9000).succeeded()
    assert "--max-length 9000 is over the 256 positions" in done.err and "up to 9,000 tokens" in done.out


def test_on_one_card_each_kind_of_training_that_fits_is_named(configs):
    verdict = estimated(configs / "8b", 96)[1]
    assert verdict == (
        "It does not fit. It fits with --strategy fsdp2 on 2 GPUs and --activation-checkpointing; "
        "or with --lora-r 16; or with --optimizer adafactor and --activation-checkpointing."
    )


def test_four_bits_are_named_where_lora_is_too_large(configs):
    assert "or with --lora-r 16 and --load-in-4bit" in estimated(configs / "8b", 15, "--max-length", 256)[1]


def test_the_micro_batch_size_counts_eager_attentions_square_and_fills_the_card(configs):
    for model, fewest, most in (("gemma-2b", 4096, 5632), ("8b", 6144, 8192)):
        sizes, verdict = estimated(configs / model, 80, "--lora-r", 16)
        tokens = int(re.search(r"up to ([\d,]+) tokens", verdict)[1].replace(",", ""))
        assert fewest <= tokens <= most and 0.75 < sizes["Peak"] / (80 * 2**30) <= 0.9


def size_for_training(source):
    settings = CausalLMModule(source.name).settings
    steps = StepSource(prepared(tiny.squad_rows(1)).train, StepSettings())
    check = MemoryCheck.of(settings, Estimator(source), steps, ParallelLayout(CUDA), Ranks(), "bf16")
    return check.micro_batch_tokens(None)


def size_for_inference(source):
    model = load_wrapper(source, ParallelLayout(torch.device("cpu")), "bf16")
    model.parallel = ParallelLayout(CUDA)
    return inference_micro_batch_tokens(model)


@pytest.mark.parametrize("default_size", [size_for_training, size_for_inference])
def test_a_real_runs_micro_batch_size_follows_its_card(tmp_path, monkeypatch, default_size):
    """At 8,192 tokens one fp32 square of this model's 4 heads is 1 GiB, and CUDA itself takes 1.5."""
    card = SimpleNamespace(total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    source = open_model(ModelSettings(tiny.save_model(tmp_path, "softcap"), attn_implementation="eager"))
    assert default_size(source) == 8192
    card.total_memory = 3 * 2**30
    assert 1024 <= default_size(source) <= 4096


@pytest.mark.parametrize("size", ["0", "-8", "nan", "inf", "80GB"])
def test_a_card_size_that_is_none_is_refused(configs, size):
    sftlib("train", "--model", configs / "8b", "--estimate", size).refused("such as 80")


class Allocated(lightning.Callback):
    """The most that the second step's passes allocate at once, by torch's own record. The first makes the gradients."""

    def on_train_batch_start(self, trainer, *_):
        self.profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
        self.profiler.start()

    def on_before_optimizer_step(self, *_):
        self.profiler.stop()
        events = [event for event in self.profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        self.peak = int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.parametrize(("name", "checkpointing"), [("llama", False), ("llama", True), ("softcap", False)])
def test_the_meta_device_counts_what_a_real_pass_allocates(tmp_path, name, checkpointing):
    folder, sequence = tiny.save_model(tmp_path, name, num_hidden_layers=6), reference.sequence(range(250), 100)
    settings, real = {"activation_checkpointing": checkpointing}, Allocated()
    gc.collect()  # or an earlier test's model may be freed within the pass, and count against its peak
    fit(folder, reference.as_rows([sequence]), module=settings, data={"max_steps": 2}, callbacks=[real])
    setup = Setup(on_gpu=True, precision="fp32", **settings)
    counted = Estimator(open_model(ModelSettings(folder))).footprint(setup, [tree.alone(sequence)]).activations
    assert counted == pytest.approx(real.peak, rel=0.1)


def read_a_value():
    modeling_llama.LlamaMLP.forward = lambda _, hidden: hidden * hidden.max().item()


def test_a_model_that_cannot_run_on_the_meta_device_gets_a_modest_size_and_a_note(tmp_path):
    out = sftlib("train", "--model", tiny.save_model(tmp_path), "--estimate", 64, before=read_a_value).succeeded().out
    assert "cannot be measured" in out and "It fits, with up to 2,048 tokens" in out


def with_memory(size):
    hardware.capacity = lambda *_: size


def test_a_run_that_cannot_fit_is_refused_before_its_weights_load(tmp_path):
    flags = ["train", *runs.tiny_run(tmp_path), "--ckpt-folder", tmp_path / "run"]
    transformers.LlamaConfig(**LLAMA_8B, dtype="bfloat16").save_pretrained(tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_bytes(b"not read")
    small = partial(with_memory, 24 * 10**9)
    sftlib(*flags, "--precision", "bf16", before=small, ranks=2).refused("24.0 GB", "not loaded", "--lora-r 16")
    sftlib(*flags, "--set", "check_memory=false", before=small).refused("damaged")
    assert not (tmp_path / "run").exists()


def test_a_micro_batch_size_that_is_too_large_is_named_with_one_that_fits(configs):
    verdict = estimated(configs / "gemma-2b", 80, "--lora-r", 16, "--micro-batch-tokens", 8192)[1]
    tokens = re.fullmatch(r"It does not fit. It fits with --micro-batch-tokens (\d+)\.", verdict)[1]
    assert estimated(configs / "gemma-2b", 80, "--lora-r", 16, "--micro-batch-tokens", tokens)[1].startswith("It fits")


def sizes_in_a_benchmark(flags):
    from sftlib.cli.main import main

    sizes, forward, getrusage = [], modeling_llama.LlamaMLP.forward, resource.getrusage

    def watched(mlp, hidden):
        if mlp.training:
            sizes.append(hidden.shape[1])
        return forward(mlp, hidden)

    modeling_llama.LlamaMLP.forward = watched
    resource.getrusage = lambda who: (sizes.append("measured"), getrusage(who))[1]
    assert main(["train", *map(str, flags), "--benchmark"]) == 0
    return sizes


def test_the_benchmark_runs_the_longest_example_before_it_reads_the_peak(tmp_path):
    step = [reference.sequence(range(number, number + 10), 2) for number in range(99)]
    rows = reference.as_rows([*step, reference.sequence(range(250), 2)])
    flags = ["--model", tiny.save_model(tmp_path / "model"), "--data", tiny.save_rows(tmp_path / "rows.jsonl", rows)]
    flags += ["--global-batch-size", 2, "--shuffle", "none", "--micro-batch-tokens", 64, "--accelerator", "cpu"]
    (sizes,) = run_ranks(sizes_in_a_benchmark, flags).succeeded().values
    assert sizes[-1] == "measured" and 250 in sizes[sizes.index("measured") :]


def test_stacked_experts_are_not_counted_as_4_bits(tmp_path):
    folder = tiny.save_model(tmp_path, "experts", dtype=torch.bfloat16, intermediate_size=512)
    module, _ = fit(folder, tiny.squad_rows(1), module={"lora_r": 2, "load_in_4bit": True, "precision": "bf16"})
    setup = Setup(on_gpu=False, precision="bf16", lora=LoraSettings(lora_r=2, load_in_4bit=True))
    held = sum(parameter.nbytes for parameter in module.model.parameters())
    assert Estimator(open_model(ModelSettings(folder))).footprint(setup, []).weights == pytest.approx(held, rel=0.05)


def test_a_cpu_with_little_memory_gets_smaller_micro_batches(tmp_path):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"text": f"{number} " * 60} for number in range(32)])
    model = tiny.save_model(tmp_path / "model", intermediate_size=4096)
    flags = ["train", "--model", model, "--data", data, "--precision", "fp32", "--accelerator", "cpu", "--ckpt-folder"]
    out = sftlib(*flags, tmp_path / "run", before=partial(with_memory, 850 * 10**6)).succeeded().out
    assert 128 < int(re.search(r"up to ([\d,]+) tokens a micro", out)[1].replace(",", "")) < 2048
