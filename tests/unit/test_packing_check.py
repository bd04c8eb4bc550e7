import numpy as np
import pytest
import torch

from sftlib.distributed.parallel_layout import ParallelLayout
from sftlib.distributed.ranks import Ranks
from sftlib.engine.planning import PACKINGS, choose_packing
from sftlib.errors import InputError
from sftlib.model import caches
from sftlib.model.attention import masks
from sftlib.model.loading import load_wrapper
from sftlib.model.plan import ExecutionPlan
from sftlib.model.source import open_model
from sftlib.settings.model import ModelSettings
from tests import reference, tiny
from tests.fitting import fit
from tests.shrinking import shrunk_model

TEXT = np.random.default_rng(0).integers(0, 256, 300, np.int32)
both_precisions = pytest.mark.parametrize("precision", ["fp32", "bf16"])


def wrapper(folder, name, precision="fp32", attention=None, **changes):
    settings = ModelSettings(tiny.save_model(folder, name, **changes), attn_implementation=attention)
    return load_wrapper(open_model(settings), ParallelLayout(torch.device("cpu")), precision)


def check_packing(wrapper, candidates=PACKINGS, longest=60):
    return choose_packing(wrapper, ExecutionPlan(micro_batch_tokens=128), candidates, TEXT, longest, Ranks())


@both_precisions
@pytest.mark.parametrize("name", tiny.MODELS)
def test_each_model_gets_the_fastest_packing_that_is_right_for_it(tmp_path, name, precision):
    slower = {"alibi": ("fork", "flat"), "bloom": ("fork", "none"), "conv": ("fork", "none"), "mamba": ("none", "none")}
    expected = slower.get(name, ("tree", "tree"))
    verdict = check_packing(wrapper(tmp_path, name, precision), longest=200)
    assert (
        verdict.plan.packer.name,
        verdict.plan.packer.packing,
    ) == expected and verdict.plan.packer.alone_above is None
    assert verdict.plan.packer.forks == (name != "mamba")
    refused = {way for way in verdict.refused if not way.startswith("fast attention")}
    assert refused == set(PACKINGS[: PACKINGS.index(expected[1])]) - {expected[0]}


@both_precisions
@pytest.mark.parametrize("model_type", ["jamba", "mamba", "falcon_mamba"])
def test_a_model_that_forgets_its_state_is_not_forked(tmp_path, model_type, precision):
    shrunk_model(model_type).save_pretrained(tmp_path)
    model = load_wrapper(open_model(ModelSettings(str(tmp_path))), ParallelLayout(torch.device("cpu")), precision)
    verdict = check_packing(model)
    assert not verdict.plan.packer.forks and "forgets its cached state" in verdict.refused["fork"]


@pytest.mark.parametrize(("precision", "factor"), [("fp32", 0.98), ("bf16", -3.0)])
def test_a_fork_with_the_right_logits_and_a_wrong_gradient_is_caught(tmp_path, monkeypatch, precision, factor):
    right = caches.for_each_row

    def leaky(cache, rows):
        return right(caches.copy_with(lambda state: _with_gradient_times(state, factor), cache), rows)

    monkeypatch.setattr(caches, "for_each_row", leaky)
    verdict = check_packing(wrapper(tmp_path, "conv", precision, initializer_range=0.2))
    assert not verdict.plan.packer.forks and "the gradient would differ" in verdict.refused["fork"]


def test_a_hybrid_with_dropout_is_forked_under_activation_checkpointing(tmp_path):
    folder, rows = tiny.save_model(tmp_path, "conv"), reference.as_rows(reference.step_with_passage())
    settings = {"lora_r": 4, "lora_dropout": 0.3}
    _, plain = fit(folder, rows, module=settings)
    module, checkpointed = fit(folder, rows, module=settings | {"activation_checkpointing": True})
    assert module.plan.packer.name == "fork"
    assert reference.relative_error(checkpointed.gradients[0], plain.gradients[0]) < 1e-6


def _with_gradient_times(state, factor):
    if not state.requires_grad:
        return state
    return state.detach() + factor * (state - state.detach())


@both_precisions
def test_a_window_that_only_a_long_sequence_reaches_is_checked(tmp_path, monkeypatch, precision):
    monkeypatch.setattr(masks, "reaches", lambda config: {"full_attention": masks.Reach()})
    verdict = check_packing(wrapper(tmp_path, "window", precision, sliding_window=150), longest=200)
    assert (verdict.plan.packer.packing, verdict.plan.packer.alone_above) == ("tree", 128)
    assert "own attention mask" in verdict.refused["prefix trees for sequences of over 128 tokens"]


@both_precisions
def test_a_mask_that_lacks_the_window_is_caught_even_far_out(tmp_path, monkeypatch, precision):
    monkeypatch.setattr(masks, "reaches", lambda config: {"full_attention": masks.Reach()})
    windowed = wrapper(tmp_path, "window", precision, sliding_window=50)
    assert "attention mask differs" in check_packing(windowed, longest=60).refused["tree"]
    assert check_packing(windowed, longest=40).refused == {}  # no sequence of the run reaches the window


@both_precisions
def test_a_mask_that_eager_attention_ignores_is_caught(tmp_path, monkeypatch, precision):
    monkeypatch.setattr(masks, "additive", lambda sees, _: sees[None, None])
    assert "see each other" in check_packing(wrapper(tmp_path, "llama", precision, "eager")).refused["tree"]


@both_precisions
def test_a_model_that_ignores_position_ids_is_caught(tmp_path, precision):
    llama = wrapper(tmp_path, "llama", precision)
    rotary, forward = llama.model.model.rotary_emb, llama.model.model.rotary_emb.forward
    rotary.forward = lambda hidden, position_ids: forward(hidden, torch.arange(hidden.shape[1])[None])
    assert "ignores position ids" in check_packing(llama).refused["tree"]


def test_a_named_packing_that_fails_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"--packing flat would be wrong .* see each other; use --packing auto"):
        fit(tiny.save_model(tmp_path, "conv"), tiny.squad_rows(1), module={"packing": "flat"})
    with pytest.raises(InputError, match=r"--packing fork would be wrong .* forgets its cached state"):
        fit(tiny.save_model(tmp_path, "mamba"), tiny.squad_rows(1), module={"packing": "fork"})
    taught = {"packing": "fork", "teacher": tiny.save_model(tmp_path / "teacher", "mamba")}
    with pytest.raises(InputError, match=r"--packing fork would be wrong .* in the teacher, the model forgets"):
        fit(tiny.save_model(tmp_path, "conv"), tiny.squad_rows(1), module=taught)


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    with pytest.raises(InputError, match="depend on later tokens"):
        check_packing(wrapper(tmp_path, "llama", is_causal=False))


def test_the_packing_check_leaves_no_gradient_and_the_mode_as_it_was(tmp_path):
    llama = wrapper(tmp_path, "dropout").train()
    check_packing(llama)
    assert llama.model.training and all(parameter.grad is None for parameter in llama.parameters())


def status_lines(folder, name, capsys, **settings):
    """What a run prints from the packing's line on."""
    fit(tiny.save_model(folder, name), tiny.squad_rows(1), module={"micro_batch_tokens": 128} | settings)
    out = capsys.readouterr().out
    return out[out.index("Packing: ") :].splitlines()


def test_a_run_says_in_one_line_that_all_is_well(tmp_path, capsys):
    (line,) = status_lines(tmp_path, "llama", capsys)
    assert line.startswith("Packing: prefix trees") and "up to 128 tokens" in line and "fast attention" in line
    assert line.endswith("The packing check passed.")


def test_a_run_gives_the_cause_of_each_fallback(tmp_path, capsys, monkeypatch):
    assert status_lines(tmp_path, "conv", capsys)[0].startswith("Packing: forks of the model's cache")
    monkeypatch.setattr(caches, "for_one_pass", lambda cache: 1 / 0)
    chosen, tree, flat, fork = status_lines(tmp_path, "conv", capsys)
    assert fork.startswith("  Not using forks of the model's cache: the model raises ZeroDivisionError")
    assert chosen.startswith("Packing: padded batches")
    assert tree.startswith("  Not using prefix trees: the model raises RuntimeError")
    assert flat == "  Not using flat packing: the examples of a micro-batch would see each other"
