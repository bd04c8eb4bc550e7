"""Work and memory that a step saves: the head's second product, a long pass's cheap activations, FSDP2's gathers."""

import weakref
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.tensor import DTensor
from torch.nn import functional

from sftlib.distributed import hardware
from sftlib.engine import loss, recompute
from tests import reference, tiny
from tests.fitting import fit
from tests.processes import run_ranks

STEP = reference.awkward_step()


def run_again(module, microbatches):
    engine = module.current_fit.engine
    engine.start()
    engine.gradients.compute(engine.plan, microbatches, 1)


def rows_at_the_head(module):
    """In one more pass over the step."""
    rows, microbatches = [], module.plan.packer.microbatches(STEP)
    with module.model.lm_head.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[1])):
        run_again(module, microbatches)
    return sum(rows), sum(microbatch.targets for microbatch in microbatches), len(microbatches)


@pytest.mark.parametrize("settings", [{}, {"lora_r": 4}, {"precision": "fp16"}])
def test_chunks_take_each_targets_logits_once_and_give_the_same_gradient(tmp_path, monkeypatch, settings):
    folder = tiny.save_model(tmp_path, "tied", vocab_size=260)
    _, whole = fit(folder, reference.as_rows(STEP), module=settings)
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 7 * 260)
    module, chunked = fit(folder, reference.as_rows(STEP), module=settings)
    rows, targets, passes = rows_at_the_head(module)
    assert targets < rows <= targets + passes  # a pass gives the head one row to find its hidden states
    tolerance = 1e-2 if "precision" in settings else 1e-5
    assert reference.relative_error(chunked.gradients[0], whole.gradients[0]) < tolerance


def test_chunks_train_a_head_whose_body_is_frozen(tmp_path, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 7 * 260)
    folder = tiny.save_model(tmp_path, "llama", vocab_size=260)
    model, plain = reference.load(folder), reference.load(folder)
    for one in (model, plain):
        one.model.requires_grad_(False)
    _, watch = fit(model, reference.as_rows(STEP))
    assert reference.relative_error(watch.gradients[0], reference.plain_gradients(plain, STEP)[1]) < 1e-4


@pytest.mark.parametrize(
    ("name", "settings"),
    [("tied", {"precision": "bf16"}), ("softcap", {}), ("conv", {"micro_batch_tokens": 128}), ("tied", {"lora_r": 4})],
)
def test_remade_activations_give_the_same_bits(tmp_path, monkeypatch, name, settings):
    folder, rows = tiny.save_model(tmp_path, name), reference.as_rows(reference.step_with_passage())
    _, kept = fit(folder, rows, module=settings)
    monkeypatch.setattr(recompute, "ABOVE_TOKENS", 0)
    product = mock.Mock(wraps=recompute._REMAKE["MulBackward0"])
    monkeypatch.setitem(recompute._REMAKE, "MulBackward0", product)
    _, remade = fit(folder, rows, module=settings)
    assert product.called
    assert all(torch.equal(gradient, kept.gradients[0][name]) for name, gradient in remade.gradients[0].items())


def test_a_remade_activation_is_freed_in_the_forward_pass():
    gate, up, down = (torch.randn(1, 4, 4, requires_grad=True) for _ in range(3))
    with recompute.cheap_activations():
        activated = functional.silu(gate)
        product = activated * up
        output = functional.linear(product, down[0])
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (activated, product)]
    del activated, product
    assert [storage() for storage in storages] == [None, None]
    plain = functional.linear(functional.silu(gate) * up, down[0])
    ours, theirs = (torch.autograd.grad(result.sum(), (gate, up, down)) for result in (output, plain))
    assert all(map(torch.equal, ours, theirs))


def test_a_change_in_place_is_still_noticed():
    with recompute.cheap_activations():
        hidden = torch.ones(3, requires_grad=True) + 1
        output = hidden.sin()
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()


def gathers_and_gradient(folder, has_room):
    """Of a step of several passes."""
    if not has_room:
        hardware.capacity = lambda *_: 800_000_000  # enough for the run, and not ample
    module, watch = fit(folder, reference.as_rows(STEP), "fsdp2", {"micro_batch_tokens": 72, "packing": "flat"})
    microbatches = module.plan.packer.microbatches(STEP)
    with mock.patch.object(_fsdp_param_group, "foreach_all_gather", wraps=_fsdp_param_group.foreach_all_gather) as call:
        run_again(module, microbatches)
    is_sharded = all(isinstance(parameter, DTensor) for parameter in module.wrapper.parameters())
    return call.call_count, len(microbatches), is_sharded, watch.gradients[0]


def test_fsdp2_gathers_once_a_step_where_there_is_room(tmp_path):
    folder = tiny.save_model(tmp_path, "tied", num_hidden_layers=2)
    kept, freed = (run_ranks(gathers_and_gradient, folder, room, ranks=2).succeeded().values[0] for room in (1, 0))
    passes = kept[1]
    assert passes > 1 and kept[0] == 3 and freed[0] == 5 * passes  # the root once, and each block once or twice
    assert kept[2] and freed[2]
    assert all(torch.equal(gradient, freed[3][name]) for name, gradient in kept[3].items())
    assert reference.relative_error(kept[3], reference.plain_gradients(reference.load(folder), STEP)[1]) < 1e-4
