"""The kernels against dense attention. A GPU's are checked here as far as a CPU can, and in test_gpu.py in full."""

import contextlib
import random
from dataclasses import dataclass
from operator import methodcaller

import lightning
import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_mask
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

import sftlib
from sftlib.data.batching import tree
from sftlib.data.batching.packing import Packer, costs
from sftlib.model.attention import gpu, kernels
from sftlib.model.attention.cpu import Fused, Tiled
from sftlib.model.attention.masks import FastMask, Pattern, Reach
from tests import reference, tiny
from tests.fitting import QUIET, fit

REACHES = [Reach(), Reach(window=40), Reach(chunk=64)]


def random_tree(seed, reach, layout="tree"):
    """A micro-batch's pattern, and who sees whom, found by walking each sequence from its root."""
    rng, sequences = random.Random(seed), [[0]]
    for number in range(rng.randint(3, 9)):
        trunk = rng.choice(sequences)
        sequences.append(trunk[: rng.randint(0, len(trunk))] + [number + 1] * rng.randint(2, 190))
    sequences = tree.in_tree_order(reference.sequence([*ids, 0], 1) for ids in sequences[1:])
    microbatch, places = tree.merge(sequences, layout), {}
    sees = torch.zeros(microbatch.size, microbatch.size, dtype=torch.bool)
    for number, (ids, _) in enumerate(sequences):
        owner = number if layout == "flat" else None
        path = [places.setdefault((owner, *ids[: depth + 1]), len(places)) for depth in range(len(ids) - 1)]
        for depth, place in enumerate(path):
            first = depth // reach.chunk * reach.chunk if reach.chunk else max(0, depth + 1 - (reach.window or 10**6))
            sees[place, path[first : depth + 1]] = True
    lengths = [0, *(len(ids) - 1 for ids, _ in sequences)]
    return sees, Pattern(
        subtree_end=torch.as_tensor(microbatch.subtree_end),
        positions=torch.as_tensor(microbatch.positions),
        reach=reach,
        starts=torch.tensor(lengths).cumsum(0) if layout == "flat" else None,
        longest=max(lengths),
    )


def heads(size):
    return torch.randn(3, 1, 2, size, 16, generator=torch.Generator().manual_seed(size)).unbind()


@pytest.mark.parametrize("reach", REACHES)
@pytest.mark.parametrize("seed", range(8))
def test_the_block_mask_equals_the_dense_mask(seed, reach):
    sees, pattern = random_tree(seed, reach)
    mask = gpu.Flex.plan(pattern).block_mask
    size = len(sees) + gpu.BLOCK
    sees = torch.nn.functional.pad(sees, (0, size - len(sees)) * 2)  # the padding sees nothing
    by_rule = create_mask(mask.mask_mod, 1, 1, size, size, "cpu")[0, 0]
    effective = torch.zeros_like(sees)  # as the kernel reads it: all of a full block, and the rule in a partial one
    for counts, indices, within in [
        (mask.kv_num_blocks, mask.kv_indices, by_rule),
        (mask.full_kv_num_blocks, mask.full_kv_indices, torch.ones_like(sees)),
    ]:
        for row, count in enumerate(counts[0, 0]):
            for column in indices[0, 0, row, :count]:
                block = slice(128 * row, 128 * row + 128), slice(128 * column, 128 * column + 128)
                effective[block] = within[block]
    assert torch.equal(effective, sees)
    by_torch = BlockMask.from_kv_blocks(
        mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    )
    for name in ("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices"):  # which the backward pass reads
        assert torch.equal(getattr(mask, name), getattr(by_torch, name))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("reach", REACHES)
def test_flex_attention_equals_sdpa(reach, monkeypatch):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    with torch.compiler.set_stance("force_eager"):
        for seed in range(3):
            sees, pattern = random_tree(seed, reach)
            ours = gpu.Flex.plan(pattern).attend(*heads(len(sees)), 0.3)
            torch.testing.assert_close(ours, scaled_dot_product_attention(*heads(len(sees)), sees, scale=0.3))


def test_the_compiled_flex_kernel_which_skips_blocks_equals_sdpa():
    trees = (random_tree(seed, Reach(window=40)) for seed in range(8))
    for sees, pattern in [found for found in trees if len(found[0]) > 2 * gpu.BLOCK][:2]:
        block_mask = gpu.Flex.plan(pattern).block_mask
        padded = [torch.nn.functional.pad(head, (0, 0, 0, gpu.BLOCK)) for head in heads(len(sees))]
        ours = gpu._fused_flex_attention(*padded, block_mask=block_mask, scale=0.3)  # a CPU has no backward
        torch.testing.assert_close(
            ours[:, :, : len(sees)], scaled_dot_product_attention(*heads(len(sees)), sees, scale=0.3)
        )


@pytest.mark.parametrize("reach", REACHES)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kernel", [Tiled, Fused])
@pytest.mark.parametrize("group", [1, 3])
def test_the_cpus_kernels_equal_sdpa_forward_and_backward(group, kernel, seed, reach):
    sees, pattern = random_tree(seed, reach)
    fast, results = FastMask.of(pattern, kernel, torch.float32), []
    for mask in (fast, sees):
        query = torch.randn(1, 2 * group, len(sees), 16, generator=torch.Generator().manual_seed(seed))
        inputs = [head.requires_grad_() for head in (query, *heads(len(sees))[1:])]
        output = scaled_dot_product_attention(*inputs, mask, enable_gqa=group > 1)
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert fast.made is None


def test_a_models_grouped_heads_reach_the_cpus_kernel_unrepeated(tmp_path, monkeypatch):
    attend, seen = Tiled.attend, set()

    def watched(self, query, key, value, scale):
        seen.add((query.shape[1], key.shape[1]))
        return attend(self, query, key, value, scale)

    monkeypatch.setattr(Tiled, "attend", watched)
    folder, step = tiny.save_model(tmp_path, num_attention_heads=4, num_key_value_heads=2), reference.awkward_step()
    _, watch = fit(folder, reference.as_rows(step))
    _, plain = reference.plain_gradients(reference.load(folder), step)
    assert seen == {(4, 2)} and reference.relative_error(watch.gradients[0], plain) < 1e-4


def test_a_fast_mask_makes_its_values_only_for_what_reads_them():
    sees, pattern = random_tree(0, Reach(window=40))
    mask = FastMask.of(pattern, Fused, torch.float32)
    scaled_dot_product_attention(*heads(len(sees)), mask)
    assert mask.shape == (1, 1, *sees.shape) and mask.made is None
    assert torch.equal(mask[0, 0] == 0, sees) and torch.equal(torch.cat([mask, mask])[1, 0] == 0, sees)


def flash_as_documented(query, key, value, starts, key_starts, longest, longest_key, *, scale, window_size, **grouping):
    """What torch says that `varlen_attn` computes. The real one has no CPU kernel."""
    assert starts.dtype == torch.int32 and torch.equal(starts, key_starts) and max(2, starts.diff().max()) == longest
    outputs = []
    for parts in zip(*(heads.split(starts.diff().tolist()) for heads in (query, key, value)), strict=True):
        sees = torch.ones(len(parts[0]), len(parts[0]), dtype=torch.bool).tril(window_size[1])
        sees = sees.triu(-window_size[0]) if window_size[0] >= 0 else sees
        by_head = [part.transpose(0, 1) for part in parts]
        outputs.append(scaled_dot_product_attention(*by_head, sees, scale=scale, **grouping))
    return torch.cat(outputs, 1).transpose(0, 1)


@pytest.fixture
def gpu_kernels(monkeypatch):
    monkeypatch.setattr(gpu.varlen, "varlen_attn", flash_as_documented)
    monkeypatch.setattr(
        kernels, "candidates", lambda _, layout, __: {"tree": [Tiled]}.get(layout, [gpu.VariableLength])
    )


@pytest.mark.parametrize("name", ["tied", "window"])
def test_microbatches_that_share_little_go_to_the_variable_length_kernel(tmp_path, monkeypatch, gpu_kernels, name):
    folder, step, trained_in = tiny.save_model(tmp_path, name), reference.awkward_step(), set()

    class Watch(lightning.Callback):
        def on_train_batch_start(self, *_):
            for kernel in (Tiled, gpu.VariableLength):
                monkeypatch.setattr(kernel, "attend", watched(kernel.attend))

    def watched(attend):
        return lambda kernel, *heads: trained_in.add(type(kernel)) or attend(kernel, *heads)

    _, watch = fit(folder, reference.as_rows(step), module={"micro_batch_tokens": 80}, callbacks=[Watch()])
    _, plain = reference.plain_gradients(reference.load(folder), step)
    assert trained_in == {Tiled, gpu.VariableLength} and reference.relative_error(watch.gradients[0], plain) < 1e-4


@dataclass(frozen=True)
class WrongBackward(Tiled):
    def attend(self, query, key, value, scale):
        return super().attend(query, key.detach() + 0.8 * (key - key.detach()), value, scale)


@dataclass(frozen=True)
class Unavailable(Tiled):
    def attend(self, *_):
        raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("kernel", "reason"), [(WrongBackward, "differs from dense"), (Unavailable, "no kernel image")]
)
def test_a_run_passes_over_a_bad_kernel_and_says_why(tmp_path, monkeypatch, capsys, kernel, reason, precision):
    monkeypatch.setattr(kernels, "candidates", lambda *_: [kernel])
    fit(tiny.save_model(tmp_path), tiny.squad_rows(1), module={"precision": precision})
    out = capsys.readouterr().out
    (line,) = [line for line in out.splitlines() if "Not using" in line]
    assert "Not using fast attention" in line and reason in line
    assert "prefix trees" in out and "; the model's own attention." in out


def test_a_run_says_when_a_model_does_not_reach_the_kernel(tmp_path, capsys):
    fit(tiny.save_model(tmp_path), tiny.squad_rows(1), module={"attn_implementation": "eager"})
    assert "the model computes attention in its own way" in capsys.readouterr().out


def test_a_run_says_that_attention_dropout_keeps_it_from_the_kernel(tmp_path, capsys):
    fit(tiny.save_model(tmp_path, "dropout"), tiny.squad_rows(1))
    out = capsys.readouterr().out
    assert "Not using fast attention in training: the model's attention_dropout is 0.2" in out
    assert "; the model's own attention." in out


class Reads(TorchDispatchMode):
    """Operations whose result the host must have, and would wait for on a GPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
            self.found.append(str(operation))
        return operation(*args, **kwargs or {})


@contextlib.contextmanager
def noting_reads():
    """The names of all that is read back. On a CPU three ways to do so dispatch no operation, so are patched."""
    reads = Reads()

    def recording(name):
        method = getattr(torch.Tensor, name)

        def record(*args, **kwargs):
            reads.found.append(name)
            return method(*args, **kwargs)

        return record

    with pytest.MonkeyPatch.context() as patch, reads:
        for name in ("tolist", "cpu", "numpy"):
            patch.setattr(torch.Tensor, name, recording(name))
        yield reads.found


@pytest.mark.parametrize(
    "read", [float, np.asarray, *map(methodcaller, ["item", "nonzero", "tolist", "cpu", "numpy"])], ids=str
)
def test_each_way_to_read_a_value_is_seen(read):
    with noting_reads() as found:
        read(torch.ones(()))
    assert found


class ReadsOfAStep(lightning.Callback):
    def on_train_batch_start(self, *_):
        self.context = contextlib.ExitStack()
        self.found = self.context.enter_context(noting_reads())

    def on_before_optimizer_step(self, *_):
        self.context.close()


def test_a_step_of_prefix_trees_reads_back_only_its_metrics(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "candidates", lambda *_: [])  # only the CPU's own kernels read their masks
    rows, reads = reference.as_rows(reference.awkward_step()[:6]), ReadsOfAStep()
    module = sftlib.CausalLMModule(tiny.save_model(tmp_path, "window"), precision="bf16", micro_batch_tokens=48)
    strategy = sftlib.make_strategy(accelerator="cpu")
    trainer = lightning.Trainer(strategy=strategy, callbacks=[reads], max_epochs=-1, **QUIET)
    trainer.fit(module, datamodule=sftlib.SFTDataModule(rows, global_batch_size=6))
    assert reads.found == ["tolist"]


def test_a_gpu_gets_few_microbatches():
    step = [reference.sequence(np.full(200, number), 5) for number in range(32)]
    assert len(Packer(packing="tree", micro_batch_tokens=8192, costs=costs(True, False)).microbatches(step)) == 1
