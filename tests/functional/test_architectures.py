"""Families that differ in what can go wrong. `ci/architectures.py` takes every type through the same run."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import reference, runs, tiny
from tests.architectures import resumes, save_inputs, train_and_reload
from tests.fitting import fit
from tests.processes import run_ranks, sftlib

FAMILIES = {
    "gemma3": "tree",  # with a vision tower
    "llama4": "tree",  # the text model of a multimodal checkpoint, with chunked attention and experts
    "mllama": "tree",  # the same, and known to AutoModelForCausalLM only by its whole config
    "qwen3_moe": "tree",
    "deepseek_v3": "tree",  # latent attention and shared experts
    "gpt_oss": "tree",  # attention sinks, in eager attention
    "phi3": "tree",
    "opt": "tree",
    "gpt_neo": "fork",  # with flat packing for the rest
    "jamba": "none",  # Mamba that forgets its state, attention and experts
    "bamba": "fork",  # Mamba 2, and positions that start again after a cache unless they are given
    "qwen3_next": "fork",  # linear attention and experts
    "roberta": "none",  # positions that do not start at 0
}


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("fsdp2", 2)])
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_trains_resumes_and_reloads(tmp_path, model_type, strategy, ranks):
    run_ranks(save_inputs, tmp_path, model_type).succeeded()
    outcome = run_ranks(train_and_reload, tmp_path, strategy, ranks=ranks).succeeded()
    assert ("loads only the text model" in outcome.out) == (model_type in ("llama4", "mllama"))
    for found in outcome.values:
        assert found.get("packing") == FAMILIES[model_type], found
        assert (found["computed_share"] < 0.75) == (found["packing"] != "none")
        assert found["gradient_error"] < 1e-4 and found["export_error"] < 1e-6
    run_ranks(resumes, tmp_path, strategy, ranks=ranks).succeeded()


@pytest.mark.parametrize("lora", [[], ["--lora-r", 2], ["--lora-r", 2, "--lora-targets", "q_proj,v_proj"]])
def test_only_the_text_model_of_a_multimodal_checkpoint_changes(tmp_path, lora):
    run_ranks(save_inputs, tmp_path, "gemma3").succeeded()
    (tmp_path / "model/preprocessor_config.json").write_text('{"size": 896}')
    flags = ["--model", tmp_path / "model", "--data", tmp_path / "train.jsonl", "--weight-decay", 0.5, "--lr", 1e-2]
    sftlib("train", *flags, *lora, "--ckpt-folder", tmp_path / "run").succeeded()
    sftlib("export", tmp_path / "run", "--output", tmp_path / "out").succeeded()
    before, after = runs.tensors(tmp_path / "model"), runs.tensors(tmp_path / "out")
    assert before.keys() == after.keys() and any("vision_tower" in name for name in before)
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and all("language_model" in name for name in changed)
    assert not lora or not any("vision" in name for name in runs.tensors(tmp_path / "run/final"))
    assert json.loads((tmp_path / "out/preprocessor_config.json").read_text()) == {"size": 896}


def test_parameters_that_get_no_gradient_resume(tmp_path):
    """This model's indexer only chooses keys, so no gradient reaches it."""
    run_ranks(save_inputs, tmp_path, "deepseek_v32").succeeded()
    flags = ["--model", tmp_path / "model", "--data", tmp_path / "train.jsonl", "--max-steps", 3, "--packing", "none"]
    for folder, more in (("unbroken", []), ("resumed", ["--stop-at-step", 1]), ("resumed", [])):
        sftlib("train", *flags, *more, "--ckpt-folder", tmp_path / folder, "--auto-resume", ranks=2).succeeded()
    runs.assert_identical(tmp_path / "unbroken/final", tmp_path / "resumed/final")
    before, after = runs.tensors(tmp_path / "model"), runs.tensors(tmp_path / "resumed/final")
    assert {"indexer" in name for name in before if "_proj" in name and torch.equal(before[name], after[name])} == {
        True
    }


def router_gradients(folder, step, strategy, settings):
    module, watch = fit(folder, reference.as_rows(step), strategy, {"router_aux_loss": 0.5} | settings)
    return module.plan.packer.packing, watch.rows[0], watch.gradients[0]


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [("single", {}), ("single", {"packing": "none", "activation_checkpointing": True}), ("fsdp2", {"packing": "flat"})],
)
def test_the_router_loss_is_the_models_own(tmp_path, strategy, settings):
    """One micro-batch that shares nothing routes the same tokens as a padded batch does."""
    folder = tiny.save_model(tmp_path, "experts", initializer_range=0.2)
    step = [reference.sequence(range(start, start + length), 4) for start, length in ((0, 9), (20, 15), (60, 12))]
    model, ids = reference.load(folder), [torch.tensor(ids[:-1]).long() for ids, _ in step]
    padded = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-1)
    balancing = model(padded.clamp(min=0), attention_mask=(padded >= 0).long(), output_router_logits=True).aux_loss
    loss = reference.plain_loss(model, step)
    (loss + 0.5 * balancing).backward()
    ((packing, row, gradients),) = run_ranks(router_gradients, folder, step, strategy, settings).succeeded().values
    assert packing == settings.get("packing", "tree")
    assert (row["loss"], row["router_loss"]) == pytest.approx((loss.item(), balancing.item()), rel=1e-5)
    assert reference.relative_error(gradients, {name: p.grad for name, p in model.named_parameters()}) < 1e-4


def test_the_router_loss_is_off_even_if_the_config_asks_for_it(tmp_path):
    folder, step = tiny.save_model(tmp_path, "experts", output_router_logits=True), reference.awkward_step()
    module, watch = fit(folder, reference.as_rows(step))
    plain = reference.plain_gradients(AutoModelForCausalLM.from_pretrained(folder), step)[1]
    assert module.plan.packer.packing == "tree" and reference.relative_error(watch.gradients[0], plain) < 1e-4


def test_a_router_loss_for_a_model_with_none_is_refused(tmp_path):
    outcome = sftlib("train", *runs.tiny_run(tmp_path), "--router-aux-loss", 0.01, "--ckpt-folder", tmp_path / "run")
    outcome.refused("has no load-balancing loss", "leave out --router-aux-loss")
    assert not (tmp_path / "run").exists()
