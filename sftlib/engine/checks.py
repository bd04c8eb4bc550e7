"""The start-up checks on a live model: that it is causal, that our loss is its own, and that packing changes nothing.

Matching separate forward passes is a sharp test in fp32, but bf16 hides small faults in its rounding. So three more
checks are exact in any precision: no gradient reaches a token that should be unseen, positions change the output,
and a lone sequence under our mask gives what it gives under the model's own.

A fork's branches go on from a copy of the model's cache. Some recurrent layers start again from zero when they get
several tokens after a cache. Their logits barely change, so gradients are compared too, and two more checks are exact:
a branch reads every cached state, and the positions that it is given are those that the model would count by itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sftlib.data.batching import forks, tree
from sftlib.data.batching.packing import Packer
from sftlib.data.batching.tree import MicroBatch
from sftlib.data.example import TokenSequence
from sftlib.distributed.hardware import exact_fp32
from sftlib.distributed.parallel_layout import local
from sftlib.distributed.ranks import Ranks
from sftlib.engine.forking import Fork, row_positions, run_passes
from sftlib.engine.loss import logits_at, microbatch_masks, model_inputs, summed_loss, without_dropout
from sftlib.errors import InputError, first_line, is_machine_failure, is_out_of_memory
from sftlib.model.attention import masks
from sftlib.model.loading import quietly
from sftlib.model.plan import ExecutionPlan
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import Precision

TOLERANCE = {"fp32": 1e-4, "bf16": 0.1, "fp16": 0.03}  # relative error of a sequence's logits
SAME_ARITHMETIC = 1e-4  # the same, between two passes of equal shapes, in any precision
SAME_LOSS = {"fp32": 1e-4, "bf16": 0.02, "fp16": 0.005}  # where only the head's shapes differ

SHARED_PREFIX = 4  # tokens that the checks' sequences start with in common
SHORT = 12  # tokens in a short sequence
MOST_TARGETS = 16  # in a sequence
MOST_FILLING = 16  # sequences that are there only to fill a micro-batch

SAME_GRADIENT = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.1}  # relative error of a parameter's
GRADIENT_TOKENS = 80  # in a sequence; more than the 64 that linear attention takes as one chunk
SAMPLED = 4096  # numbers of each parameter's gradient, so that two whole gradients are never held
BRANCHES = (9, 7, 1)  # input tokens: two that are padded together, and one that is narrower than a row may be

Check = Callable[[], str | None]  # gives what is wrong, in words for the user
_OUT_OF_MEMORY = "out of memory"


class CheckMemoryError(MemoryError):
    """Some rank ran out of memory in a check. Every rank raises this, so they can all try a smaller size."""


def run_check(check: Check, wrapper: ModelWrapper, plan: ExecutionPlan, ranks: Ranks, tf32: bool = False) -> str | None:
    """What is wrong under `plan`, on the first rank where anything is, so that all ranks make the same choice.

    TF32 would round an fp32 model by far more than its tolerance, so only `tf32` leaves it as the user has set it.
    """
    arithmetic = exact_fp32() if wrapper.precision == "fp32" and not tf32 else nullcontext()
    try:
        with quietly(), arithmetic, wrapper.evaluating(plan):
            failure = check()
    except Exception as error:
        has_collectives = wrapper.parallel.sharded or wrapper.parallel.tensor_ranks > 1  # in which others are waiting
        if is_out_of_memory(error) and not has_collectives:
            failure = _OUT_OF_MEMORY
        elif is_machine_failure(error) or isinstance(error, InputError):
            raise  # these say nothing about what was tried
        else:
            failure = f"the model raises {first_line(error)}"
    failure = next(filter(None, ranks.gather(failure)), None)
    if failure == _OUT_OF_MEMORY:
        raise CheckMemoryError
    return failure


@dataclass(frozen=True)
class ModelChecks:
    """Each check returns what is wrong, in words for the user, or None."""

    wrapper: ModelWrapper
    tokens: np.ndarray  # some of the run's text, from which the sequences are cut
    longest: int  # tokens in the longest sequence to check
    micro_batch_tokens: int

    def causality(self) -> str | None:
        """The logits of a sequence's first half must be numbers, and must not depend on its second half."""
        ids = self._sequence(0, SHORT).input_ids
        half, places = len(ids) // 2, np.arange(len(ids))
        microbatch = tree.alone(TokenSequence(ids, (places > 0) & (places <= half)))
        if self.logits(microbatch).isnan().any():
            if self.wrapper.precision == "fp16":
                return "its outputs are not numbers in fp16, whose range is too small for it; use --precision fp32"
            return "its outputs are not numbers, as after a run that diverged"
        if not self._reached(microbatch)[half:].any():
            return None

        # A recurrent layer's backward pass may leave rounding where it should leave zeros, so look at the output too.
        changed = microbatch.input_ids.copy()
        changed[0, half:] = (changed[0, half:] + 1) % (self.tokens.max() + 1)
        errors = logit_errors(self.logits(replace(microbatch, input_ids=changed)), self.logits(microbatch))
        if errors.max() > SAME_ARITHMETIC:
            return "its predictions depend on later tokens"
        return None

    def loss(self) -> str | None:
        """Our logits and loss must be those of a plain call of the model, with its scaling and soft-capping."""
        microbatch = tree.pad([self._sequence(1, SHORT), self._sequence(2, SHORT - 3)])
        inputs, places = model_inputs(self.wrapper, microbatch), microbatch.target_places
        own_logits = self.wrapper(lambda wrapper: wrapper.model(**inputs).logits.flatten(0, 1)[places].float())
        targets = torch.as_tensor(microbatch.target_ids, device=own_logits.device)
        own_loss = functional.cross_entropy(own_logits, targets, reduction="sum")

        loss_error = abs(summed_loss(self.wrapper, microbatch, chunk=4) / own_loss - 1)
        logit_error = logit_errors(self.logits(microbatch), own_logits).max()
        error = max(float(logit_error), float(loss_error))
        return _beyond(SAME_LOSS[self.wrapper.precision], error, "they would differ from the model's own")

    def packing(self, packer: Packer) -> str | None:
        """Each sequence of a micro-batch must get the logits that it gets alone."""
        first, sibling = self._sequence(1, SHORT), self._sequence(3, SHORT)
        unrelated = self._sequence(2, SHORT - 3, prefix=0)
        sequences = [first, unrelated, sibling]
        if packer.packing == "tree":
            sequences = [first, sibling, unrelated]  # a tree shares only between neighbours

        failure = self._isolation(packer, sequences)
        mask_is_ours = packer.packing == "tree" or packer.packing in self.wrapper.plan.kernels
        if mask_is_ours:
            failure = failure or self._positions(sequences) or self._own_mask()
        return failure or self._full_microbatch(packer)

    def long_tree(self, packer: Packer) -> str | None:
        """What `packing` checks that depends on the length, for a model that has passed it on shorter sequences."""
        return self._own_mask() or self._full_microbatch(packer)

    def _isolation(self, packer: Packer, sequences: list[TokenSequence]) -> str | None:
        """From the later sequences' logits, no gradient may reach a token that belongs to the first alone."""
        microbatch = packer.pack(sequences)
        skipped = int(sequences[0].loss_mask.sum())
        later = replace(
            microbatch, target_places=microbatch.target_places[skipped:], target_ids=microbatch.target_ids[skipped:]
        )
        if microbatch.subtree_end is None:  # padded, so the first sequence is the first row
            may_reach = torch.arange(microbatch.size) >= microbatch.input_ids.shape[1]
        else:
            may_reach = masks.visible(torch.as_tensor(microbatch.subtree_end))[later.target_places].any(0)
        if (self._reached(later) & ~may_reach).any():
            return "the examples of a micro-batch would see each other"
        return None

    def _positions(self, sequences: list[TokenSequence]) -> str | None:
        """A packed token's place in the row is not its position, so the model must go by the position ids."""
        microbatch = tree.merge(sequences, "tree")
        zeros = torch.zeros_like(model_inputs(self.wrapper, microbatch)["position_ids"])
        if torch.equal(self.logits(microbatch, position_ids=zeros), self.logits(microbatch)):
            return "the model ignores position ids"
        return None

    def _own_mask(self) -> str | None:
        """On the longest sequence our mask must act as the model's own does, which may have a sliding window.

        One more token is added and marked as padding, which makes the model build its mask and so use the same kernel.
        """
        ids, loss_mask = self._sequence(0, min(self.longest, masks.DENSE_MASK_TOKENS))
        ours = tree.merge([TokenSequence(np.append(ids, 0), np.append(loss_mask, True))], "tree")
        ours = replace(ours, target_places=ours.target_places[:-1])
        theirs = replace(ours, layout="padded", positions=None, subtree_end=None, lengths=np.array([ours.size - 1]))
        dense = microbatch_masks(self.wrapper, ours, None)
        error = logit_errors(self.logits(ours, attention_mask=dense), self.logits(theirs)).max()
        return _beyond(SAME_ARITHMETIC, error, "the model's own attention mask differs from sftlib's")

    def _full_microbatch(self, packer: Packer) -> str | None:
        """Compare with separate passes, at the highest position and with a branch far from its shared prefix."""
        if packer.packing == "none":
            length = min(self.longest, max(SHORT, self.micro_batch_tokens // 2))
            spare = 0
        else:
            length = self.longest
            spare = (self.micro_batch_tokens - 2 * SHORT) // length - 1
        filling = [self._sequence(3 + number, length) for number in range(min(spare, MOST_FILLING))]
        checked = [self._sequence(0, length), self._sequence(1, SHORT), self._sequence(2, SHORT - 3, prefix=0)]
        sequences = [*filling, *checked]
        target_counts = [int(sequence.loss_mask.sum()) for sequence in sequences]
        packed = self.logits(packer.pack(sequences)).split(target_counts)

        top_k_sizes = []
        for logits, sequence in zip(packed[len(filling) :], checked, strict=True):
            with _TopK() as top_k:
                errors = logit_errors(logits, self.logits(tree.alone(sequence)))
            top_k_sizes.append(top_k.sizes)
            error = overall_error(errors, self.wrapper.precision)
            if not error <= TOLERANCE[self.wrapper.precision]:  # so that NaN fails too
                return f"an example's output would change beside other examples (relative error {error:.2g})"

        # A tie is too rare to count on meeting one here, so look for the top-k itself. A router's is harmless, and
        # chooses among the same experts at any length. One over tokens has more to choose from in the long sequence.
        in_long, in_short, _ = top_k_sizes
        if in_long != in_short:
            return "the model takes a top-k over tokens, so other examples could change how it breaks a tie"
        return None

    def _sequence(self, number: int, length: int, prefix: int = SHARED_PREFIX) -> TokenSequence:
        """The shared prefix and then a stretch of text that differs for each `number`, with targets at the end."""
        length = min(length, self.longest)
        shared = self.tokens.take(np.arange(prefix), mode="wrap")
        own = self.tokens.take(np.arange(prefix, length) + 17 * number, mode="wrap")
        ids = np.concatenate([shared, own])[:length]
        # Targets are predicted from the sequence's own text, unless it is too short to have any.
        earliest_target = min(prefix + 1, length - 1)
        return TokenSequence(ids, np.arange(length) >= max(earliest_target, length - MOST_TARGETS))

    def logits(self, microbatch: MicroBatch, **changed_inputs: Any) -> Tensor:
        """[target, vocabulary], in fp32."""
        inputs = model_inputs(self.wrapper, microbatch) | changed_inputs

        def at_targets(wrapper: ModelWrapper) -> Tensor:
            # A copy, since FSDP warns about an output that is a view.
            return logits_at(wrapper, microbatch.target_places, inputs).to(torch.float32, copy=True)

        return self.wrapper(at_targets)

    def _reached(self, microbatch: MicroBatch) -> Tensor:
        """For each input token, whether the targets' logits have any gradient with respect to its embedding."""
        with _embedding_offsets(self.wrapper) as offsets:
            # The gradient of a norm has a length of 1, and so stays within fp16's range.
            norm = self.logits(microbatch).clamp(-1e4, 1e4).norm()
            (gradient,) = torch.autograd.grad(norm, offsets[0])
        by_token = gradient.reshape(-1, gradient.shape[-1])[: microbatch.size]
        return by_token.ne(0).any(-1).cpu()


@dataclass(frozen=True)
class ForkChecks(ModelChecks):
    packer: Packer
    parameters: list[Tensor]  # those that train; during a check the model itself holds stand-ins for them

    def output(self) -> str | None:
        """On the longest trunk, which may outgrow a window that the cache keeps to."""
        microbatch, sequences = self._fork(self.longest)
        found: list[Tensor] = []

        def keep_logits(_: ModelWrapper, one_pass: MicroBatch, scale: None, **inputs: Any) -> Tensor:
            found.append(self.logits(one_pass, **inputs))
            return found[-1]

        run_passes(self.wrapper, microbatch, loss_of=keep_logits)
        # The first branch alone, since each comparison takes a pass over the whole trunk.
        expected = self.logits(tree.alone(sequences[0]))
        precision = self.wrapper.precision
        error = overall_error(logit_errors(found[1][: len(expected)], expected), precision)
        return _beyond(TOLERANCE[precision], error, "the model's output would change after its cache")

    def positions(self) -> str | None:
        """Those that a branch is given must count as the model's own do."""
        _, sequences = self._fork(SHORT)
        whole = tree.alone(sequences[0])
        given = self.logits(whole, **row_positions(self.wrapper, whole.input_ids.shape, 0))
        if logit_errors(given, self.logits(whole)).max() > SAME_ARITHMETIC:
            return "the model numbers its positions in a way of its own"
        return None

    def reads_every_state(self) -> str | None:
        """Each tensor of the cache must lead back to the trunk's tokens, and get a gradient from the branches."""
        microbatch, _ = self._fork(GRADIENT_TOKENS)
        with _embedding_offsets(self.wrapper):
            fork = Fork(self.wrapper, microbatch)
            if fork.constants:
                return "the model's cache passes no gradient back to the shared text"
            leaves = [leaf for _, leaf in fork.states]
            gradients = torch.autograd.grad(fork.branch_loss(microbatch.branches[0]), leaves, allow_unused=True)
        if any(gradient is None for gradient in gradients):
            return "the model forgets its cached state when it gets several more tokens at once"
        return None

    def gradients(self) -> str | None:
        """In training mode, in which some models take another path."""
        wrapper = self.wrapper.train()
        microbatch, sequences = self._fork(GRADIENT_TOKENS)
        with torch.enable_grad(), without_dropout(wrapper):
            forked = self._sampled_gradients([microbatch])
            plain = self._sampled_gradients([tree.alone(sequence) for sequence in sequences])
        sizes = torch.stack([gradient.norm() for gradient in plain])
        distances = torch.stack([(ours - theirs).norm() for ours, theirs in zip(forked, plain, strict=True)])
        # A gradient that is next to nothing is mostly rounding, so it is measured against the whole.
        errors = distances / sizes.clamp(min=1e-3 * sizes.norm() + 1e-30)
        error = overall_error(errors, wrapper.precision)
        tolerance = SAME_GRADIENT[wrapper.precision]
        return _beyond(tolerance, error, "the gradient would differ from that of whole sequences")

    def _fork(self, longest: int) -> tuple[MicroBatch, list[TokenSequence]]:
        """A fork as the packer makes them, and its sequences in the order of its branches."""
        trunk_length = min(longest, self.longest) - BRANCHES[0] - 1
        trunk = self.tokens.take(np.arange(trunk_length), mode="wrap")
        if self.packer.packing != "tree":
            sequences = [self._branch(trunk, length) for length in BRANCHES]
            padding = 2 * (BRANCHES[0] - BRANCHES[1])  # an overhead at which just the first two share a pass
            return forks.row_fork(sequences, trunk_length, room=3 * longest, overhead=padding), sequences

        # A tree's branches leave the trunk at any depth.
        depths = trunk_length, trunk_length - 1, trunk_length // 2
        sequences = [self._branch(trunk[:depth], length) for depth, length in zip(depths, BRANCHES, strict=True)]
        microbatch = forks.tree_fork(trunk, sequences, room=BRANCHES[0] + BRANCHES[1])
        if self.packer.dense_limit is None:
            microbatch = tree.as_tree(microbatch)
        return microbatch, sequences

    def _branch(self, trunk: np.ndarray, length: int) -> TokenSequence:
        """The trunk and then `length` inputs, each with a target."""
        tokens = self.tokens
        own = tokens.take(np.arange(length + 1) + 17 * length, mode="wrap")
        if own[0] == tokens.take(len(trunk), mode="wrap"):  # so it would not leave the trunk here
            own[0] = (own[0] + 1) % (tokens.max() + 1)
        return TokenSequence(np.concatenate([trunk, own]), np.arange(len(trunk) + length + 1) > len(trunk))

    def _sampled_gradients(self, microbatches: list[MicroBatch]) -> list[Tensor]:
        """Evenly spread numbers from this rank's part of each parameter's gradient."""
        for parameter in self.parameters:
            parameter.grad = None
        for microbatch in microbatches:
            run_passes(self.wrapper, microbatch, scale=1.0)
        samples = []
        for parameter in self.parameters:
            gradient = parameter.grad
            if gradient is None:
                gradient = torch.zeros_like(parameter)
            flat = local(gradient).flatten()
            stride = len(flat) // SAMPLED | 1  # odd, or it would keep to a few columns
            samples.append(flat[::stride].to("cpu", torch.float32, copy=True))
        return samples


def _beyond(tolerance: float, error: Tensor | float, fault: str) -> str | None:
    """The `fault`, unless the error is within the tolerance, which NaN is not."""
    return None if error <= tolerance else f"{fault} (relative error {error:.2g})"


@contextmanager
def _embedding_offsets(wrapper: ModelWrapper) -> Iterator[list[Tensor]]:
    """Add zeros to each pass's embeddings, which gives something to differentiate by even if all weights are frozen."""
    offsets: list[Tensor] = []

    def add_offset(_module: Any, _arguments: Any, embedded: Tensor) -> Tensor:
        offsets.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + offsets[-1]

    with wrapper.model.get_input_embeddings().register_forward_hook(add_offset), torch.enable_grad():
        yield offsets


class _TopK(TorchFunctionMode):
    """Collects the sizes that a top-k has had to choose from."""

    def __init__(self) -> None:
        self.sizes: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in (torch.topk, Tensor.topk) and args:
            for size, kept in zip(args[0].shape, result[0].shape, strict=True):
                if kept < size:
                    self.sizes.add(size)
        return result


def logit_errors(logits: Tensor, reference: Tensor) -> Tensor:
    """For each target, the distance between the logits, relative to how far the reference's are spread."""
    finite = reference.isfinite() & (reference > -1e30)  # some models rule tokens out with a huge negative logit
    difference = (logits.float() - reference).where(finite, 0)
    reference = reference.float().where(finite, 0)
    distance = difference.norm(dim=-1)
    spread = (reference - reference.mean(-1, keepdim=True)).norm(dim=-1)
    return distance / spread.clamp(min=1e-12)


def overall_error(errors: Tensor, precision: Precision) -> Tensor:
    """The worst in fp32. In 16 bits it is the median, as rounding alone can send a token to another expert."""
    return errors.max() if precision == "fp32" else errors.median()
