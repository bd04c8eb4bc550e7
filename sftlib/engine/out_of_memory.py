"""Go on after running out of memory. A step's gradient does not depend on how it is cut, so it can be cut smaller."""

import gc
from collections.abc import Callable

import torch

from sftlib.console import warn
from sftlib.data.batching.packing import RankPlan
from sftlib.data.batching.tree import MicroBatch
from sftlib.distributed.ranks import Ranks
from sftlib.engine.gradients import GradientAccumulator
from sftlib.errors import RankError, SftlibError, is_out_of_memory
from sftlib.model.plan import ExecutionPlan


def accumulate_within_memory(
    gradients: GradientAccumulator,
    accumulate: Callable[[list[MicroBatch]], None],
    share: RankPlan,
    plan: ExecutionPlan,
    ranks: Ranks,
) -> ExecutionPlan:
    """Call `accumulate` on the share's micro-batches, or on smaller ones. Gives the plan that all ranks go on with.

    If one rank runs out, all start again, as the buckets that they have reduced by then lack a part of its gradient.
    """
    first_size, microbatches = plan.packer.micro_batch_tokens, share.microbatches
    if gradients.wrapper.parallel.sharded:
        if _runs_out(accumulate, microbatches):
            raise RankError(_cannot_repeat(gradients.running or microbatches[0], first_size))
        return plan

    while True:
        size = plan.packer.micro_batch_tokens
        hopeless_tokens = 0  # the length of a sequence that does not fit even alone
        if _runs_out(accumulate, microbatches):
            gradients.reduction.send_rest()  # which the other ranks are waiting for
            failed = gradients.running or microbatches[0]
            if failed.is_one_sequence or size == 1:
                hopeless_tokens = failed.longest
            size = _smaller_size(failed, size)
        # One collective serves for both, since the smallest size is the largest of the negated ones.
        hopeless_tokens, negated_size = ranks.all_reduce_max([hopeless_tokens, -size])
        if hopeless_tokens:
            raise SftlibError(_too_long(hopeless_tokens))
        if -negated_size == plan.packer.micro_batch_tokens:
            break
        plan = plan.after_out_of_memory(-negated_size)
        microbatches = plan.packer.make_microbatches(share.share)

    if plan.packer.micro_batch_tokens != first_size:
        warn(
            f"out of memory, so the step was repeated in smaller passes, for the same gradient. From here on a pass "
            f"has up to {plan.micro_batch_tokens:,} tokens, not {first_size:,}; checkpoints record that"
        )
    return plan


def _runs_out(accumulate: Callable[[list[MicroBatch]], None], microbatches: list[MicroBatch]) -> bool:
    """Try the passes. If memory runs out, free what they held."""
    try:
        accumulate(microbatches)
        return False
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    # Only now, as the exception's traceback held the failed pass's tensors.
    gc.collect()
    torch.cuda.empty_cache()
    return True


def _smaller_size(failed: MicroBatch, size: int) -> int:
    """A `micro_batch_tokens` that halves the pass, or what it adds to a long sequence, which no size cuts."""
    tokens = failed.size
    if tokens > size:
        tokens = min(size, tokens - failed.longest)
    return max(1, tokens // 2)


def _cannot_repeat(failed: MicroBatch, size: int) -> str:
    if failed.is_one_sequence:
        return _too_long(failed.size)
    return (
        f"out of memory in a pass of {failed.size:,} tokens, which FSDP2 cannot repeat. Checkpoints so far are whole; "
        f"run again with --auto-resume --micro-batch-tokens {_smaller_size(failed, size)}, "
        "which gives the same steps"
    )


def _too_long(tokens: int) -> str:
    return (
        f"out of memory on one sequence of {tokens:,} tokens, which no --micro-batch-tokens cuts smaller. Checkpoints "
        "so far are whole; resume with --activation-checkpointing or with --strategy fsdp2 on more devices, or start "
        "again with a lower --max-length, --optimizer adafactor or --lora-r 16"
    )
