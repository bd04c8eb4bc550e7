"""Run sequences forward only, packed as in training, for what their targets' logits say. All ranks call together."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sftlib.data.batching.packing import MicroBatcher
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.example import TokenSequence
from sftlib.distributed.ranks import Ranks
from sftlib.engine.forking import total_loss
from sftlib.engine.loss import TargetLoss, Targets, cross_entropy, summed_loss
from sftlib.model.plan import ExecutionPlan
from sftlib.model.wrapper import ModelWrapper

EXAMPLES_PER_RANK = 256  # packed at a time


def read(wrapper: ModelWrapper, ranks: Ranks, sequences: Sequence[TokenSequence], at_targets: TargetLoss) -> None:
    """Run this rank's share of the sequences, and hand `at_targets` their logits. Call it while `evaluating`."""
    batcher = MicroBatcher(wrapper.plan.packer, wrapper.parallel, ranks)
    for microbatch in batcher.synchronize(batcher.plan(sequences)).microbatches:
        total_loss(wrapper, microbatch, loss_of=partial(summed_loss, target_loss=at_targets))


def cross_entropies(
    wrapper: ModelWrapper, plan: ExecutionPlan, ranks: Ranks, dataset: TokenizedDataset, indices: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Each example's sum over its targets. For a preference pair it is the rejected reply's, less the chosen one's."""
    chunk, sides = EXAMPLES_PER_RANK * ranks.size, 1 + dataset.has_preferences
    with wrapper.evaluating(plan):  # which leaves inference mode, whose tensors could not be added to
        sums = torch.zeros(sides * len(indices), dtype=torch.float64, device=wrapper.parallel.device)
        for start in range(0, len(indices), chunk):
            sequences = dataset.numbered_sequences(indices[start : start + chunk])
            read(wrapper, ranks, sequences, partial(added_to, sums[sides * start :]))
    found = wrapper.parallel.add_up(sums).cpu().numpy()
    return found[1::2] - found[::2] if dataset.has_preferences else found


def added_to(by_example: Tensor, logits: Tensor, targets: Targets) -> Tensor:
    """Each target's cross-entropy, which is also added to its example's sum."""
    losses = cross_entropy(logits, targets.ids)
    by_example.index_add_(0, targets.examples, losses.double())
    return losses
