"""The loss of a micro-batch, through the model's own forward pass, with logits only where there is a target.

Only the hidden states that reach the head are chosen here. So whatever a model does around its head, such as scaling or
soft-capping, still happens. `logits_to_keep` does the same, but not on every model, not row by row, and not a chunk at
a time. The packing check tries both uses on the live model.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sftlib.data.batching.tree import MicroBatch
from sftlib.engine import recompute
from sftlib.model.attention import masks
from sftlib.model.attention.masks import FastMask, Kernel, Pattern
from sftlib.model.patches import replaced
from sftlib.model.wrapper import ModelWrapper

CHUNK_LOGITS = 2**26  # logits held at once: 256 MB in fp32, or 262 targets of a 256,000-token vocabulary
# Each chunk writes a whole gradient of the head, which on a GPU takes longer than a small chunk's products. So there a
# chunk has up to a quarter of its micro-batch, and shrinks with that where memory is short.
GPU_CHUNK_LOGITS = 2**29
ROUTER_FLAG = "output_router_logits"  # with which a mixture of experts returns its load-balancing loss


class Targets(NamedTuple):
    """Some of a pass's targets, on the device."""

    ids: Tensor
    examples: Tensor  # which of the step's examples each belongs to
    first: int = 0  # how many of the pass's targets come before these


TargetLoss = Callable[[Tensor, Targets], Tensor]  # from logits of [targets, vocabulary] to a value for each target


def cross_entropy(logits: Tensor, ids: Tensor) -> Tensor:
    """One value for each target."""
    return functional.cross_entropy(logits.float(), ids, reduction="none")


def summed_loss(
    wrapper: ModelWrapper,
    microbatch: MicroBatch,
    target_loss: TargetLoss = lambda logits, targets: cross_entropy(logits, targets.ids),
    scale: float | None = None,
    chunk: int | None = None,
    preview: Callable[[Tensor, Targets], object] | None = None,
    **more_inputs: Any,
) -> Tensor:
    """The sum of `target_loss` over the targets of one pass, which it gets `chunk` at a time.

    `scale` is what the caller will multiply the sum by for its backward pass. With it, no chunk's logits are kept,
    and the result has the sum's gradient but not its value. `preview` sees all the logits, without gradients, before
    `target_loss` gets any.
    """
    plan = wrapper.plan
    size = chunk or chunk_size(wrapper.model.config.get_text_config().vocab_size, microbatch, plan.on_gpu)

    def loss(wrapper: ModelWrapper) -> Tensor:
        inputs = model_inputs(wrapper, microbatch) | more_inputs
        ids, examples = on_device(wrapper, microbatch.target_ids), on_device(wrapper, microbatch.target_examples)
        if len(ids) <= size or plan.head_use != "chunked":
            logits = logits_at(wrapper, microbatch.target_places, inputs)
            if preview:
                preview(logits.detach(), Targets(ids, examples))
            return target_loss(logits, Targets(ids, examples))
        hidden, to_logits = split_at_head(wrapper.model, inputs, on_device(wrapper, microbatch.target_places))
        chunks = list(map(Targets, ids.split(size), examples.split(size), range(0, len(ids), size)))
        if preview:
            with torch.no_grad():
                for states, targets in zip(hidden.split(size), chunks, strict=True):
                    preview(to_logits(states), targets)

        def chunk_loss(states: Tensor, targets: Targets) -> Tensor:
            return target_loss(to_logits(states), targets)

        if scale is None:
            return torch.cat(list(map(chunk_loss, hidden.split(size), chunks)))
        return _backward_in_chunks(chunk_loss, hidden, chunks, scale)

    is_lean = plan.recomputes and not plan.is_compiled and microbatch.size > recompute.ABOVE_TOKENS
    with recompute.cheap_activations() if is_lean else nullcontext():
        return wrapper(loss).sum()


def chunk_size(vocabulary: int, microbatch: MicroBatch, on_gpu: bool) -> int:
    size = max(1, CHUNK_LOGITS // vocabulary)
    if on_gpu:
        return max(size, min(GPU_CHUNK_LOGITS // vocabulary, math.ceil(microbatch.size / 4)))
    return size


def _backward_in_chunks(loss_of: TargetLoss, hidden: Tensor, chunks: list[Targets], scale: float) -> Tensor:
    """The head gets its gradient here, a chunk at a time. The body gets its own from the result's backward pass.

    Otherwise all logits would be kept for the backward pass, or the head's product would be done again there.
    """
    d_hidden = []
    for states, targets in zip(hidden.detach().split(len(chunks[0].ids)), chunks, strict=True):
        losses = loss_of(states.requires_grad_(), targets)
        with torch.autocast("cuda" if hidden.is_cuda else "cpu", enabled=False):
            (losses.sum() * scale).backward()
        d_hidden.append(states.grad)
    stand_in = (hidden * torch.cat(d_hidden)).sum().float() / scale  # whose gradient, times `scale`, is `d_hidden`
    return stand_in.requires_grad_()  # so that there is a backward pass even if only the head trains


def model_inputs(wrapper: ModelWrapper, microbatch: MicroBatch) -> dict[str, Any]:
    """The keywords for the Hugging Face model. A lone sequence needs neither a mask nor positions."""
    inputs: dict[str, Any] = {"input_ids": on_device(wrapper, microbatch.input_ids), "use_cache": False}
    if getattr(wrapper.model.config.get_text_config(), ROUTER_FLAG, False):
        inputs[ROUTER_FLAG] = False  # the model cannot compute that loss from a packed micro-batch's mask
    # Padding follows the text, so a causal model needs no mask for it. Past a cache, not every model would take one.
    if microbatch.lengths is not None and not microbatch.cached:
        is_text = np.arange(microbatch.input_ids.shape[1]) < microbatch.lengths[:, None]  # [rows, width]
        inputs["attention_mask"] = on_device(wrapper, is_text).long()
    if microbatch.positions is not None:
        # With no mask, transformers takes each restart of the positions for the start of a sequence.
        inputs["position_ids"] = on_device(wrapper, microbatch.positions[microbatch.cached :])[None]
    if microbatch.layout == "tree" or microbatch.layout in wrapper.plan.kernels:
        inputs["attention_mask"] = microbatch_masks(wrapper, microbatch, wrapper.plan.kernels.get(microbatch.layout))
    return inputs


def microbatch_masks(wrapper: ModelWrapper, microbatch: MicroBatch, kernel: type[Kernel] | None) -> Any:
    """One mask, or a dict of them by layer type. Each leads to `kernel` where a model lets it, or else is dense."""
    config = wrapper.model.config
    ends = on_device(wrapper, microbatch.subtree_end)
    positions = on_device(wrapper, microbatch.positions)
    if kernel is None or microbatch.cached:  # branches see most of their trunk, so a kernel would skip little
        queries = slice(microbatch.cached, None)
        sees = masks.visible(ends, queries)
        return masks.attention_masks(config, sees, positions[queries], positions, wrapper.compute_dtype)

    starts = None
    if microbatch.layout == "flat":  # each token's subtree ends where its sequence does: 3 3 3 5 5 gives 0 3 5
        sequence_ends = np.unique(np.asarray(microbatch.subtree_end))
        starts = on_device(wrapper, np.append(0, sequence_ends))

    def fast(reach: masks.Reach) -> Tensor:
        pattern = Pattern(subtree_end=ends, positions=positions, reach=reach, starts=starts, longest=microbatch.longest)
        return FastMask.of(pattern, kernel, wrapper.compute_dtype)

    return masks.for_each_reach(config, fast)


def logits_at(wrapper: ModelWrapper, places: Any, inputs: dict[str, Any]) -> Tensor:
    """[place, vocabulary] for indices into the flattened input. Call it inside the wrapper's forward pass."""
    index = on_device(wrapper, places)
    if wrapper.plan.head_use == "whole":
        return wrapper.model(**inputs).logits.flatten(0, 1)[index]
    with feeding_head(wrapper.model, lambda hidden: hidden.flatten(0, 1).index_select(0, index)):
        return wrapper.model(**inputs).logits[0]


def on_device(wrapper: ModelWrapper, array: Any) -> Tensor:
    """As a tensor. It goes through pinned memory, as a copy from any other kind makes the host wait for the GPU."""
    tensor, device = torch.as_tensor(array), wrapper.parallel.device
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def without_dropout(wrapper: ModelWrapper) -> Iterator[None]:
    """Set its rates to 0. Eval mode would turn activation checkpointing and compiling off too."""
    with ExitStack() as stack:
        for module in wrapper.modules():
            names = "p" if isinstance(module, torch.nn.Dropout) else r".*(drop|jitter).*"
            for name, rate in vars(module).items():
                if isinstance(rate, float) and rate and re.fullmatch(names, name):
                    stack.enter_context(replaced(module, name, 0.0))
        yield


@contextmanager
def feeding_head(model: Any, choose: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """`choose` turns the [rows, width, hidden] that the head would get into the [n, hidden] that it gets."""

    def hook(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (choose(arguments[0])[None], *arguments[1:])

    with model.get_output_embeddings().register_forward_pre_hook(hook, prepend=True):
        yield


def split_at_head(model: Any, inputs: dict[str, Any], index: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The hidden states at `index`, and a function from any of them to their logits, which does not run the body.

    That function calls the model again, with its body made to return what it returned the first time.
    """
    outputs: dict[Any, Any] = {}  # by body
    hidden: list[Tensor] = []

    def keep_for_later(states: Tensor) -> Tensor:
        hidden.append(states.flatten(0, 1).index_select(0, index))
        return hidden[0][:1]  # these logits are thrown away, so one row is enough

    def keep_output(body: Any, _arguments: Any, output: Any) -> None:
        outputs[body] = output

    with ExitStack() as stack:
        stack.enter_context(feeding_head(model, keep_for_later))
        for body in {model.base_model, model.get_decoder()} - {model}:
            stack.enter_context(body.register_forward_hook(keep_output))
        model(**inputs)
    if not outputs:
        raise LookupError("the model has no body that can be run apart from its head")

    def to_logits(states: Tensor) -> Tensor:
        with ExitStack() as stack:
            stack.enter_context(feeding_head(model, lambda _: states))
            for body, output in outputs.items():
                stack.enter_context(replaced(body, "forward", lambda *_, output=output, **__: output))
            return model(**inputs).logits[0]

    return hidden[0], to_logits
