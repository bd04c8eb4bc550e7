"""A step that runs out of memory is repeated in smaller passes, or ends every rank with the fix."""

import json
import os
import re
from functools import partial

import pytest
import torch

from sftlib.engine import checks, gradients
from tests import reference, runs, tiny
from tests.fitting import fit
from tests.processes import run_ranks, sftlib


def run_out_above(tokens, rank=0, from_step=0):
    """On one rank, in the middle of the backward pass of any larger micro-batch, when part of its gradient is added."""
    gradients.BUCKET = 1000  # and, under DDP, has been sent
    backward, reduce, steps = gradients.GradientAccumulator._backward, gradients.GradientAccumulator.reduce, []

    def fail(_gradient):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def failing(self, microbatch, *rest):
        if microbatch.size <= tokens or len(steps) < from_step or int(os.environ.get("RANK", 0)) != rank:
            return backward(self, microbatch, *rest)
        block = self.wrapper.model.model.layers[0]
        with block.register_forward_hook(lambda _, __, out: out.register_hook(fail) and None):
            return backward(self, microbatch, *rest)

    gradients.GradientAccumulator._backward = failing
    gradients.GradientAccumulator.reduce = lambda self: (steps.append(None), reduce(self))[1]


def disturbed_step(folder, strategy, settings, rank):
    run_out_above(60, rank)
    step = [*reference.awkward_step(), *reference.awkward_step(1)]
    module, watch = fit(folder, reference.as_rows(step), strategy, {"micro_batch_tokens": 256} | settings)
    loss, plain = reference.plain_gradients(reference.load(folder), step)
    assert watch.rows[0]["loss"] == pytest.approx(loss, rel=1e-3)
    return reference.relative_error(watch.gradients[0], plain), module.plan.micro_batch_tokens


@pytest.mark.parametrize(
    ("strategy", "ranks", "settings", "tolerance"),
    [
        ("single", 1, {}, 1e-4),
        ("single", 1, {"packing": "none", "activation_checkpointing": True}, 1e-4),
        ("single", 1, {"precision": "fp16"}, 5e-3),
        ("ddp", 2, {}, 1e-4),
    ],
    ids=str,
)
def test_the_gradient_is_that_of_an_undisturbed_step(tmp_path, strategy, ranks, settings, tolerance):
    folder = tiny.save_model(tmp_path, "tied")
    outcome = run_ranks(disturbed_step, folder, strategy, settings, ranks - 1, ranks=ranks).succeeded()
    errors, sizes = zip(*outcome.values, strict=True)
    assert max(errors) < tolerance and len(set(sizes)) == 1 and sizes[0] <= 128
    assert outcome.err.count("the step was repeated in smaller passes") == 1


def step_whose_buffer_fails_once(folder):
    make, failures = gradients.Reduction.buffer.func, [torch.OutOfMemoryError()] * int(os.environ["RANK"])

    def failing(self):
        if failures:
            raise failures.pop()
        return make(self)

    gradients.Reduction.buffer.func = failing
    step = reference.awkward_step()
    _, watch = fit(folder, reference.as_rows(step), "ddp")
    return reference.relative_error(watch.gradients[0], reference.plain_gradients(reference.load(folder), step)[1])


def test_ranks_stay_in_step_if_one_runs_out_before_its_first_pass(tmp_path):
    outcome = run_ranks(step_whose_buffer_fails_once, tiny.save_model(tmp_path), ranks=2, timeout=100).succeeded()
    assert max(outcome.values) < 1e-4 and "the step was repeated" in outcome.err


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resume_keeps_the_lower_micro_batch_size_and_is_exact(tmp_path, ranks):
    flags = ["train", *runs.tiny_run(tmp_path), "--micro-batch-tokens", 400, "--global-batch-size", 12, "--epochs", 5]
    flags += ["--auto-resume", "--ckpt-folder"]
    short = partial(run_out_above, 130, ranks - 1, 1)
    sftlib(*flags, tmp_path / "unbroken", before=short, ranks=ranks).succeeded()
    stopped = sftlib(*flags, tmp_path / "resumed", "--stop-at-step", 2, before=short, ranks=ranks).succeeded()
    manifest = json.loads((runs.checkpoint(tmp_path / "resumed", 2) / "manifest.json").read_text())
    assert "out of memory" in stopped.err and manifest["run"]["chosen"]["micro_batch_tokens"] <= 200
    resumed = sftlib(*flags, tmp_path / "resumed", before=short, ranks=ranks).succeeded()
    assert "out of memory" not in resumed.err and "Changed since" not in resumed.out
    runs.assert_identical(tmp_path / "unbroken/final", tmp_path / "resumed/final")


def test_one_sequence_that_is_too_long_ends_every_rank_with_the_fix(tmp_path):
    flags = ["train", *runs.tiny_run(tmp_path), "--save-every", 1, "--ckpt-folder", tmp_path / "run"]
    outcome = sftlib(*flags, before=partial(run_out_above, 10, 1, 1), ranks=2)
    outcome.refused("out of memory on one sequence", "--activation-checkpointing", status=1)
    assert runs.saved_steps(tmp_path / "run") == [1]
    sftlib("verify", tmp_path / "run").succeeded()


def test_under_fsdp2_every_rank_ends_and_the_advice_lets_the_run_go_on(tmp_path):
    flags = ["train", *runs.tiny_run(tmp_path), "--strategy", "fsdp2", "--global-batch-size", 12, "--epochs", 3]
    flags += ["--micro-batch-tokens", 400, "--save-every", 1, "--ckpt-folder", tmp_path / "run"]
    outcome = sftlib(*flags, before=partial(run_out_above, 200, 1, 1), ranks=2)
    assert outcome.statuses == [1, 1] and "Traceback" not in outcome.err and runs.saved_steps(tmp_path / "run") == [1]
    advice = re.search(r"FSDP2 cannot repeat.*run again with (.*?),", outcome.err)[1].split()
    sftlib(*flags, *advice, before=partial(run_out_above, 200, 1), ranks=2).succeeded()
    assert len(runs.losses(tmp_path / "run")) == 3


def run_out_in_the_check_above(tokens, rank):
    packing = checks.ModelChecks.packing

    def checked(self, packer):
        if packer.micro_batch_tokens > tokens and int(os.environ.get("RANK", 0)) == rank:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return packing(self, packer)

    checks.ModelChecks.packing = checked


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_size_too_large_for_the_packing_check_is_halved_and_a_resume_keeps_that(tmp_path, ranks):
    flags = ["train", *runs.tiny_run(tmp_path), "--micro-batch-tokens", 1024, "--auto-resume", "--ckpt-folder"]
    little = partial(run_out_in_the_check_above, 300, ranks - 1)
    first = sftlib(*flags, tmp_path / "run", "--stop-at-step", 1, ranks=ranks, before=little).succeeded()
    assert first.err.count("up to 256 tokens, not 1,024") == 1 and "prefix trees" in first.out
    assert "up to 256 tokens" in sftlib(*flags, tmp_path / "run", ranks=ranks).succeeded().out
    never = partial(run_out_in_the_check_above, 0, ranks - 1)
    sftlib(*flags, tmp_path / "other", ranks=ranks, before=never).refused("out of memory", status=1)
