"""Measure what a pass allocates by running it on the meta device, where tensors have shapes and no memory.

The model's own code runs, so no architecture needs a formula. Code that reads a tensor's values raises there.
"""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from sftlib.data.batching.tree import MicroBatch
from sftlib.distributed.parallel_layout import ParallelLayout
from sftlib.engine.forking import run_passes
from sftlib.errors import InputError, first_line
from sftlib.model.attention.cpu import MOST_KEYS, TILE, Fused
from sftlib.model.blocks import text_blocks
from sftlib.model.loading import quietly
from sftlib.model.patches import hub_kernels, replaced
from sftlib.model.plan import ExecutionPlan, HeadUse
from sftlib.model.source import ModelSource
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import Precision

T = TypeVar("T")
aten = torch.ops.aten

META = torch.device("meta")
MOST_OPERATIONS = 200_000  # a recurrent layer that loops over tokens in Python would take minutes
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution, aten._grouped_mm)
# Those of the functions in torch's autocast_mode.h that language models use.
_IN_FP32 = (
    *("layer_norm", "rms_norm", "group_norm", "pow", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p"),
    *("softplus", "softmax", "log_softmax", "logsumexp", "cumsum"),
)
_IN_16_BITS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d")


class Unmeasurable(Exception):
    """The model cannot be built or run on the meta device, as when its code depends on its tensors' values."""


class _MetaWrapper(ModelWrapper):
    def forward(self, work: Callable[[ModelWrapper], T]) -> T:
        return work(self)  # the meta device has no autocast, so `_Allocations` stands in for it


def on_meta(source: ModelSource, precision: Precision, dtype: torch.dtype) -> ModelWrapper:
    """The model from its config alone, with weights in `dtype`."""
    is_trusted = source.settings.trust_remote_code
    # Any other attention keeps what the model's default, SDPA, keeps.
    options = {"attn_implementation": "eager"} if source.settings.attn_implementation == "eager" else {}
    with quietly(), hub_kernels(allowed=is_trusted), META:
        config = copy.deepcopy(source.config)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=is_trusted, **options)
    return _MetaWrapper(model, source, ParallelLayout(META), precision)


def pass_bytes(
    wrapper: ModelWrapper, microbatch: MicroBatch, *, on_gpu: bool, sharded: bool = False, training: bool = True
) -> int:
    """The most that is alive at once in a pass, besides the weights and their state.

    Like the packing check, it takes the fastest way in which the model runs.
    """
    one_row = replace(microbatch, layout="plain", positions=None, subtree_end=None, lengths=None, branches=())
    if microbatch.branches:
        one_row = replace(one_row, input_ids=np.resize(microbatch.input_ids, (1, microbatch.size)))
        # A fork's passes of branches come one at a time, so the largest stands for them all.
        microbatch = replace(microbatch, branches=(max(microbatch.branches, key=lambda branch: branch.size),))
    attempts: list[tuple[HeadUse, MicroBatch]] = [("chunked", microbatch), ("chunked", one_row), ("whole", one_row)]
    wrapper.train(training)
    for parameter in wrapper.trainable().values():
        parameter.grad = torch.empty_like(parameter)  # before the count starts, as gradients are counted apart
    for head_use, attempt in attempts:
        # The kernel is never called, but with it a square mask is counted only if the model makes one.
        plan = ExecutionPlan(
            on_gpu=on_gpu, head_use=head_use, kernels={"tree": Fused}, recomputes=not (on_gpu or sharded)
        )
        try:
            with (
                quietly(),
                torch.inference_mode(False),
                torch.set_grad_enabled(training),
                wrapper.following(plan),
                _fused_attention(attempt, on_gpu),
                _casting_as_cuda(wrapper) if on_gpu and wrapper.precision != "fp32" else nullcontext(),
                _Allocations(wrapper.compute_dtype) as allocations,
            ):
                run_passes(wrapper, attempt, 1.0 if training else None)
            return allocations.peak
        except InputError:
            raise
        except TimeoutError as error:
            raise Unmeasurable(str(error)) from error  # another way would take as long
        except Exception as error:
            failure = first_line(error)
    raise Unmeasurable(failure)


class _CudaAutocast(TorchFunctionMode):
    """Makes the copies that CUDA's autocast makes. A CPU's runs far fewer functions in fp32."""

    def __init__(self, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self._dtypes = dict.fromkeys(_IN_FP32, torch.float32) | dict.fromkeys(_IN_16_BITS, compute_dtype)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if dtype := self._dtypes.get(function.__name__.removeprefix("__").removesuffix("__")):
            args = [value.to(dtype) if _is_float(value) else value for value in args]
        return function(*args, **kwargs or {})


@contextmanager
def _casting_as_cuda(wrapper: ModelWrapper) -> Iterator[None]:
    """Each part of a block enters the mode, as activation checkpointing runs it again where no mode is on."""

    def casting(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _CudaAutocast(wrapper.compute_dtype):
            return forward(*args, **kwargs)

    with ExitStack() as stack:
        for block in text_blocks(wrapper.model).values():
            for part in block.children():
                stack.enter_context(replaced(part, "forward", partial(casting, part.forward)))
        yield


class _Allocations(TorchDispatchMode):
    """Counts each new storage until it is freed."""

    def __init__(self, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.compute_dtype = compute_dtype
        self.live = 0  # bytes
        self.peak = 0
        self.operations = 0
        self._layouts: dict[Any, tuple[Any, ...]] = {}  # of the result, by the operation and its arguments

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        if self.operations > MOST_OPERATIONS:
            raise TimeoutError(f"a pass takes over {MOST_OPERATIONS:,} operations")
        kwargs = kwargs or {}
        if operation is aten._local_scalar_dense.default and args[0].is_meta and args[0].dtype == torch.bool:
            return True  # transformers asks whether a row is one whole sequence, to go without a mask
        if operation is aten.add_.Tensor:  # once for every gradient, and it changes no shape
            return args[0]
        if operation.is_view or operation._schema.is_mutable or operation is aten._unsafe_view.default:
            return operation(*args, **kwargs)  # no new storage

        result = self._remembered(operation, args, kwargs)
        outputs = result if isinstance(result, tuple | list) else [result]
        for output in outputs:
            if isinstance(output, Tensor):
                storage = output.untyped_storage()
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def _remembered(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operation's result, with its shape from the last time if there was one.

        torch works most shapes out in Python, which takes most of the time, and every layer repeats them.
        """
        key = operation, _described(args), _described(tuple(kwargs.items()))
        if key in self._layouts:
            shape, stride, dtype, device = self._layouts[key]
            return torch.empty_strided(shape, stride, dtype=dtype, device=device)
        if operation.overloadpacket in _PRODUCTS:
            result = self._product(operation, args, kwargs)
        else:
            result = operation(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            self._layouts[key] = _described(result)
        return result

    def _product(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """A matrix product as under autocast, which lets the operands' dtypes differ."""
        floats = {value.dtype for value in args if _is_float(value)}
        operands = [value.bfloat16() if _is_float(value) else value for value in args]  # a grouped product needs bf16
        return operation(*operands, **kwargs).to(floats.pop() if len(floats) == 1 else self.compute_dtype)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _described(value: Any) -> Any:
    """All of an argument that decides the shape of a result."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    return type(value), value


def _fused_attention(microbatch: MicroBatch, on_gpu: bool) -> AbstractContextManager[None]:
    """On the meta device SDPA takes its math kernel, which keeps the whole square. A real device's kernels do not.

    A `TorchFunctionMode` would not do, as it is off in the backward pass, where activation checkpointing attends again.
    """
    math = functional.scaled_dot_product_attention
    keys_kept = 0
    if not on_gpu and microbatch.positions is not None and microbatch.longest <= MOST_KEYS:
        # The CPU's tiled kernel keeps each query's weights for its ancestors and for its neighbours in the tile.
        keys_kept = int(np.mean(microbatch.positions)) + TILE

    def attend(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Tensor:
        if not on_gpu and options.get("dropout_p"):
            return math(query, key, value, *args, **options)
        return _FusedAttention.apply(keys_kept, query, key, value)

    return replaced(functional, "scaled_dot_product_attention", attend)


class _FusedAttention(torch.autograd.Function):
    """Allocates what a fused kernel does: it saves its inputs, and its output or `keys_kept` weights a query."""

    @staticmethod
    def forward(ctx: Any, keys_kept: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = value.new_empty(*query.shape[:-1], value.shape[-1])
        kept = value.new_empty(*query.shape[:-1], keys_kept) if keys_kept else output
        ctx.save_for_backward(query, key, value, kept)
        return output

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(torch.empty_like(head) for head in ctx.saved_tensors[:3])
