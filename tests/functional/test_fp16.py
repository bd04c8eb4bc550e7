"""`--precision fp16` and its loss scale, on a CPU, which has the same range and rounding as a GPU."""

import json
from functools import partial

import pytest
import torch

from sftlib.engine import gradients
from sftlib.engine.gradients import LossScale
from tests import reference, runs, tiny
from tests.functional.test_gradients import assert_plain
from tests.processes import sftlib

LAYOUTS = [("single", 1), ("ddp", 2), ("fsdp2", 2)]


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)
def test_the_gradient_is_the_plain_loops_within_fp16s_rounding(tmp_path, strategy, ranks):
    variants = [{"precision": "fp16", "micro_batch_tokens": 48}]
    folder = tiny.save_model(tmp_path, "tied")
    assert assert_plain(folder, strategy, ranks, reference.awkward_step(), variants, tolerance=4e-3) == ["tree"]


def test_the_scale_keeps_gradients_that_fp16_would_round_away(tmp_path):
    """Here the head's weights are small, and so is every gradient below it."""
    model = tiny.model()
    model.lm_head.weight.data *= 1e-2
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert_plain(str(tmp_path), "single", 1, reference.awkward_step(), [{"precision": "fp16"}], tolerance=4e-3)


def overflowing(steps, rank):
    """On one rank only, the backward pass of these steps starts from a gradient that fp16 cannot hold."""
    from sftlib.lightning.module import CausalLMModule

    gradients.GROWTH_INTERVAL = 2
    training_step = CausalLMModule.training_step

    def step(module, batch):
        factor = 1e9 if batch.number + 1 in steps and module.global_rank == rank else 1

        def amplify(_head, _inputs, logits):
            logits.register_hook(lambda gradient: gradient * factor)

        with module.model.lm_head.register_forward_hook(amplify):
            training_step(module, batch)

    CausalLMModule.training_step = step


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)
def test_overflows_are_skipped_on_all_ranks_counted_and_resumed_exactly(tmp_path, strategy, ranks):
    flags = ["train", *runs.tiny_run(tmp_path), "--precision", "fp16", "--strategy", strategy, "--max-steps", 8]
    # No sequence is long at this size, so even a step on one passage is split, and the last rank always has work.
    flags += ["--micro-batch-tokens", 256, "--auto-resume", "--ckpt-folder"]
    train = partial(sftlib, before=partial(overflowing, {1, 3, 4, 5}, ranks - 1), ranks=ranks)
    assert "fp16 skipped 4 steps" in train(*flags, tmp_path / "unbroken").succeeded().out
    rows = runs.metrics(tmp_path / "unbroken", "loss")
    assert [row["loss_scale"] for row in rows] == [4096, 2048, 2048, 1024, 512, 256, 256, 512]
    assert [row["skipped_steps"] for row in rows] == [1, 1, 2, 3, 4, 4, 4, 4]
    assert [row["step"] for row in rows if row.get("skipped")] == [1, 3, 4, 5]
    for stop in (1, 4, 6, 8):
        train(*flags, tmp_path / "resumed", "--stop-at-step", stop).succeeded()
    assert runs.metrics(tmp_path / "resumed", "loss") == rows
    runs.assert_identical(runs.checkpoint(tmp_path / "unbroken", 8), runs.checkpoint(tmp_path / "resumed", 8))


def test_overflows_that_no_scale_cures_stop_the_run(tmp_path):
    flags = ["train", *runs.tiny_run(tmp_path), "--precision", "fp16", "--max-steps", 30]
    outcome = sftlib(*flags, "--ckpt-folder", tmp_path / "run", before=partial(overflowing, range(2, 31), 0))
    outcome.refused("in a row", "--precision fp32", status=1)
    assert runs.metrics(tmp_path / "run", "loss")[-1]["loss_scale"] == 1


def test_a_run_whose_every_step_overflowed_exports_nothing(tmp_path):
    flags = ["train", *runs.tiny_run(tmp_path), "--precision", "fp16", "--ckpt-folder", tmp_path / "run"]
    sftlib(*flags, before=partial(overflowing, {1, 2, 3}, 0)).refused("every step", status=1)
    assert not (tmp_path / "run/final").exists()


def test_a_model_whose_activations_outgrow_fp16_is_refused_with_the_fix(tmp_path):
    flags = ["train", *runs.tiny_run(tmp_path, "scaled", embedding_multiplier=1e8), "--ckpt-folder", tmp_path / "run"]
    sftlib(*flags, "--precision", "fp16").refused("in fp16", "--precision fp32")


def test_the_scale_stays_within_its_bounds():
    assert LossScale(2.0**24, 499).after_update() == LossScale(2.0**24, 0)
    assert LossScale(1.0, 7, 3).after_skip() == LossScale(1.0, 0, 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("flags", [[], ["--load-in-4bit"]], ids=["lora", "qlora"])
def test_an_adapter_knows_its_base_at_every_precision(tmp_path, flags, dtype):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "dtype": dtype}
    train = ["train", *runs.tiny_run(tmp_path, "tied", **sizes), "--lora-r", 4, *flags, "--precision", "fp16"]
    sftlib(*train, "--ckpt-folder", tmp_path / "run").succeeded()
    trained = runs.metrics(tmp_path / "run", "val_loss")[-1]["val_loss"]
    evaluate = ["evaluate", "--model", tmp_path / "run", "--max-new-tokens", 0, "--accelerator", "cpu", "--json"]
    for precision in ("fp32", "bf16"):
        scores = json.loads(sftlib(*evaluate, "--precision", precision).succeeded().out)
        assert scores["loss"] == pytest.approx(trained, rel=0.01)
    other = reference.load(tmp_path / "model").to(dtype)
    other.model.layers[1].mlp.up_proj.weight.data[0, 0] += 0.01
    other.save_pretrained(tmp_path / "model")
    sftlib(*evaluate).refused("for another base model")
