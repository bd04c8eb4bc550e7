"""DDP reduces its buckets while the last backward pass runs, and the gradient is still the plain loop's."""

from functools import partial

import lightning
import pytest
import torch.distributed as dist
from torch.utils.checkpoint import CheckpointFunction

from sftlib.engine import gradients, loss
from sftlib.errors import RankError
from tests import reference, runs, tiny
from tests.fitting import fit
from tests.processes import run_ranks, sftlib

BUCKET = 1000  # a tiny model then has 20 to 30, some with several weights and some with a part of one


def small_buckets():
    gradients.BUCKET = BUCKET


class CountEarlyBuckets(lightning.Callback):
    """Counts the buckets that have been sent when a step's last backward pass reaches the embedding."""

    def on_train_batch_start(self, trainer, module, *_):
        self.sent = self.early = 0
        self.all_reduce = dist.all_reduce
        dist.all_reduce = self.counting
        module.model.get_input_embeddings().register_forward_hook(
            lambda _, __, out: out.register_hook(self.note) and None
        )

    def counting(self, *arguments, async_op=False, **options):
        self.sent += async_op
        return self.all_reduce(*arguments, async_op=async_op, **options)

    def note(self, _gradient):
        self.early = self.sent

    def on_train_batch_end(self, *_):
        dist.all_reduce = self.all_reduce


def step_in_buckets(folder, settings, chunk_logits):
    small_buckets()
    loss.CHUNK_LOGITS = chunk_logits
    step, counter = reference.awkward_step(), CountEarlyBuckets()
    module, watch = fit(
        folder, reference.as_rows(step), "ddp", {"micro_batch_tokens": 48} | settings, callbacks=[counter]
    )
    _, plain = reference.plain_gradients(reference.load(folder), step)
    in_blocks = sum(weight.numel() for weight in module.model.model.layers.parameters())
    return reference.relative_error(watch.gradients[0], plain), counter.early, in_blocks // BUCKET


@pytest.mark.parametrize(
    ("name", "settings", "chunk_logits", "tolerance"),
    [
        ("tied", {}, 2**26, 1e-4),
        ("llama", {"activation_checkpointing": True}, 2 * tiny.VOCABULARY, 1e-4),
        ("tied", {"precision": "fp16"}, 2 * tiny.VOCABULARY, 5e-3),
    ],
    ids=str,
)
def test_the_blocks_are_sent_before_the_pass_ends(tmp_path, name, settings, chunk_logits, tolerance):
    outcome = run_ranks(step_in_buckets, tiny.save_model(tmp_path, name), settings, chunk_logits, ranks=2).succeeded()
    for error, early, of_blocks in outcome.values:
        assert error < tolerance
        assert early >= of_blocks - 1 > 10  # all but those that are shared with the embedding or the head


def uneven_steps(folder):
    """One rank has a fork, whose buckets all go at its end; one has a tree; and one has nothing."""
    small_buckets()
    step = [*reference.step_with_passage(), reference.sequence(range(30), 5)]
    _, watch = fit(folder, reference.as_rows(step), "ddp", {"micro_batch_tokens": 48, "packing": "fork"})
    return reference.relative_error(watch.gradients[0], reference.plain_gradients(reference.load(folder), step)[1])


def test_ranks_that_send_at_different_times_add_up_the_same_buckets(tmp_path):
    assert max(run_ranks(uneven_steps, tiny.save_model(tmp_path), ranks=3).succeeded().values) < 1e-4


def test_a_resume_on_three_ranks_is_exact(tmp_path):
    flags = ["train", *runs.tiny_run(tmp_path), "--strategy", "ddp", "--auto-resume", "--ckpt-folder"]
    run = partial(sftlib, before=small_buckets, ranks=3)
    run(*flags, tmp_path / "unbroken").succeeded()
    run(*flags, tmp_path / "resumed", "--stop-at-step", 1).succeeded()
    run(*flags, tmp_path / "resumed").succeeded()
    runs.assert_identical(tmp_path / "unbroken/final", tmp_path / "resumed/final")


class OwnCheckpoint(CheckpointFunction):
    """Has a backward pass of its own too, under a name that sftlib does not know."""


class RepeatLastNorm(lightning.Callback):
    def __init__(self, checkpoint):
        self.checkpoint = checkpoint

    def on_train_batch_start(self, trainer, module, *_):
        norm = module.model.model.norm
        once = partial(self.checkpoint.apply, norm.forward, False)
        norm.forward = lambda states: once(once(states))


def error_with_a_repeated_norm(folder, checkpoint):
    gradients.BUCKET = 32  # the norm's size
    step, model = reference.awkward_step(), reference.load(folder)
    _, watch = fit(folder, reference.as_rows(step), "ddp", callbacks=[RepeatLastNorm(checkpoint)])
    once = model.model.norm.forward
    model.model.norm.forward = lambda states: once(once(states))
    return reference.relative_error(watch.gradients[0], reference.plain_gradients(model, step)[1])


def test_a_layer_that_runs_twice_under_reentrant_checkpointing_gets_both_gradients(tmp_path):
    outcome = run_ranks(error_with_a_repeated_norm, tiny.save_model(tmp_path, "tied"), CheckpointFunction, ranks=2)
    assert max(outcome.succeeded().values) < 1e-4


def second_gradient(folder):
    with pytest.raises(RankError, match="second gradient"):
        error_with_a_repeated_norm(folder, OwnCheckpoint)


def test_a_gradient_that_comes_after_its_bucket_has_gone_is_refused(tmp_path):
    run_ranks(second_gradient, tiny.save_model(tmp_path, "tied"), ranks=2).succeeded()
