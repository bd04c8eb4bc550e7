"""One answer everywhere: the loss and gradient are the plain loop's, whatever the strategy and the packing."""

from collections import Counter

import lightning
import pytest
import torch

from sftlib.model import precision
from tests import reference, tiny
from tests.fitting import fit
from tests.processes import run_ranks

LAYOUTS = [("single", 1), ("ddp", 2), ("fsdp2", 2), ("fsdp2", 1)]
layouts = pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)
EVERY_PACKING = [
    {"packing": p, "micro_batch_tokens": n} for p in ("tree", "flat", "fork", "none") for n in (8, 48, 512)
]


def errors(folder, strategy, step, variants, layout=None):
    """For each variant of the module's settings: the packing, the loss's error and the gradient's."""
    loss, gradients = reference.plain_gradients(reference.load(folder), step)
    norm = sum(float(gradient.square().sum()) for gradient in gradients.values()) ** 0.5
    found = []
    for variant in variants:
        module, watch = fit(folder, reference.as_rows(step), strategy, variant, layout=layout)
        row = watch.rows[0]
        scalars = max(abs(row["loss"] / loss - 1), abs(row["grad_norm"] / norm - 1))
        found.append((module.plan.packer.name, scalars, reference.relative_error(watch.gradients[0], gradients)))
    return found


def assert_plain(folder, strategy, ranks, step, variants, tolerance=1e-4, layout=None):
    outcome = run_ranks(errors, folder, strategy, step, variants, layout, ranks=ranks).succeeded()
    for found in outcome.values:
        assert all(scalars < tolerance and gradient < tolerance for _, scalars, gradient in found), found
    return [packing for packing, _, _ in outcome.values[0]]


@layouts
@pytest.mark.parametrize("name", ["tied", "window", "scaled"])
def test_every_packing_and_micro_batch_size(tmp_path, name, strategy, ranks):
    used = assert_plain(tiny.save_model(tmp_path, name), strategy, ranks, reference.awkward_step(), EVERY_PACKING)
    assert used == [variant["packing"] for variant in EVERY_PACKING]


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS[:3])
@pytest.mark.parametrize(("name", "packing"), [("conv", "fork"), ("alibi", "fork"), ("mamba", "none")])
def test_a_model_that_must_fall_back(tmp_path, name, packing, strategy, ranks):
    variants = [{"micro_batch_tokens": 48}, {"micro_batch_tokens": 128}]
    assert (
        assert_plain(tiny.save_model(tmp_path, name), strategy, ranks, reference.awkward_step(), variants)
        == [packing] * 2
    )


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("fsdp2", 2)])
@pytest.mark.parametrize("name", ["llama", "softcap", "cohere", "qwen3", "experts", "gpt2", "neox", "bloom", "mamba"])
def test_other_architectures(tmp_path, name, strategy, ranks):
    assert_plain(
        tiny.save_model(tmp_path, name), strategy, ranks, reference.awkward_step(), [{"micro_batch_tokens": 64}]
    )


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_step_with_fewer_examples_than_ranks(tmp_path, strategy):
    assert_plain(tiny.save_model(tmp_path, "tied"), strategy, 3, reference.awkward_step()[:1], EVERY_PACKING[1::3])


@layouts
def test_eager_attention_and_activation_checkpointing(tmp_path, strategy, ranks):
    variants = [{"attn_implementation": "eager"}, {"activation_checkpointing": True, "micro_batch_tokens": 48}]
    assert (
        assert_plain(tiny.save_model(tmp_path, "softcap"), strategy, ranks, reference.awkward_step(), variants)
        == ["tree"] * 2
    )


class CountForwardCalls(lightning.Callback):
    """Counts, in a step, the calls of the embedding, which runs once a micro-batch, and of each block."""

    def on_train_batch_start(self, trainer, module, *_):
        self.calls, body = Counter(), module.model.model
        # A block's own hooks stay outside what transformers checkpoints, so its first layer stands in for it.
        watched = {number: block.input_layernorm for number, block in enumerate(body.layers)}
        for name, layer in {"embedding": body.embed_tokens, **watched}.items():
            layer.register_forward_pre_hook(lambda *_, name=name: self.calls.update([name]))


def forward_calls(folder, strategy, checkpointing):
    counter, settings = CountForwardCalls(), {"activation_checkpointing": checkpointing, "micro_batch_tokens": 48}
    fit(folder, reference.as_rows(reference.awkward_step()), strategy, settings, callbacks=[counter])
    return counter.calls


@layouts
@pytest.mark.parametrize(("checkpointing", "times"), [(False, 1), (True, 2)])
def test_activation_checkpointing_runs_each_block_twice(tmp_path, strategy, ranks, checkpointing, times):
    folder = tiny.save_model(tmp_path, "softcap", num_hidden_layers=3)
    for calls in run_ranks(forward_calls, folder, strategy, checkpointing, ranks=ranks).succeeded().values:
        microbatches = calls.pop("embedding")
        assert calls == dict.fromkeys(range(3), times * microbatches)


@layouts
def test_bf16_differs_only_by_rounding(tmp_path, strategy, ranks):
    variants = [{"precision": "bf16", "micro_batch_tokens": 48}]
    outcome = run_ranks(
        errors, tiny.save_model(tmp_path, "tied"), strategy, reference.awkward_step(), variants, ranks=ranks
    )
    ((packing, scalars, gradient),) = outcome.succeeded().values[0]
    assert packing == "tree" and scalars < 5e-3 and 1e-4 < gradient < 3e-2


def test_a_large_weight_gets_its_bf16_gradient_in_pieces_with_the_same_bits(tmp_path, monkeypatch):
    folder, rows = tiny.save_model(tmp_path, "tied"), reference.as_rows(reference.awkward_step())
    settings = {"precision": "bf16", "micro_batch_tokens": 48}
    whole = fit(folder, rows, module=settings)[1].gradients[0]
    monkeypatch.setattr(precision, "CPU_PIECE", 100)
    torch.testing.assert_close(fit(folder, rows, module=settings)[1].gradients[0], whole, rtol=0, atol=0)


def test_rope_that_changes_with_length_is_never_shared_across_its_threshold(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "factor": 4.0}
    rope |= {"rope_theta": 10000.0, "original_max_position_embeddings": 20}
    folder = tiny.save_model(tmp_path, rope_parameters=rope, initializer_range=0.2)
    assert_plain(folder, "single", 1, reference.awkward_step(), EVERY_PACKING[2::3])
