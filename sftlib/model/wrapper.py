"""A Hugging Face model, placed on its devices and ready to run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from sftlib.distributed.parallel_layout import ParallelLayout
from sftlib.errors import InputError
from sftlib.model import quantization
from sftlib.model.attention.kernels import sdpa_backends
from sftlib.model.blocks import table_of
from sftlib.model.checkpointing import take_over_checkpointing
from sftlib.model.patches import hub_kernels, replaced, reset_fsdp
from sftlib.model.plan import ExecutionPlan
from sftlib.model.precision import working_weights
from sftlib.model.source import ModelSource
from sftlib.settings.model import Grid, Precision

T = TypeVar("T")

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class ModelWrapper(nn.Module):
    """The root of FSDP. It owns the embedding and the head, so they are whole for all of `forward`, loss included."""

    def __init__(self, model: Any, source: ModelSource, parallel: ParallelLayout, precision: Precision) -> None:
        super().__init__()
        self.model = model
        self.source = source
        self.parallel = parallel
        self.precision = precision
        self.adapter: Any = None  # an `adapter.Adapter`
        self.quantized_fingerprint: str | None = None  # of the base, if it was quantized as it loaded
        self.grid: Grid | None = None  # that its weights are fake-quantized to in every pass
        self.tensor_plan: dict[str, str] = {}  # the tensor-parallel style of each layer and parameter that has one
        self.plan = ExecutionPlan()  # of the passes under way; see `following`
        self.compiled_loss: Callable[[Tensor, Tensor], Tensor] | None = None  # once its blocks are compiled
        self.kept_in_eval: list[nn.Module] = []  # parts of the model whose dropout stays off

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.kept_in_eval:
            module.training = False
        return self

    @property
    def compute_dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def width(self) -> int:
        """The hidden size, as the embedding has it."""
        return table_of(self.model.get_input_embeddings()).shape[1]

    def forward(self, work: Callable[["ModelWrapper"], T]) -> T:
        """Run `work(self)` under autocast. It is a module's call so that FSDP gathers the root's weights for it."""
        with self.autocast():
            return work(self)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.parallel.device.type, self.compute_dtype, enabled=self.precision != "fp32")

    @contextmanager
    def following(self, plan: ExecutionPlan) -> Iterator[None]:
        """The context of every pass. No weight changes in it, so each is fake-quantized and cast only once."""
        rounded = quantization.rounded(self.model, self.grid) if self.grid else nullcontext()
        with (
            replaced(self, "plan", plan),
            hub_kernels(allowed=self.source.settings.trust_remote_code),
            sdpa_backends(self.parallel.device, self.compute_dtype),
            rounded,
            working_weights(self.model, self.compute_dtype),
        ):
            yield

    @contextmanager
    def gathered_once(self) -> Iterator[None]:
        """Under FSDP, gather each block once for all the passes in here, and not twice for each, if there is room."""
        if not (self.plan.keeps_gathered and isinstance(self, FSDPModule)):
            yield
            return
        units = [module for module in self.modules() if isinstance(module, FSDPModule)]
        self.set_reshard_after_forward(False)
        self.set_reshard_after_backward(False)
        try:
            yield
        finally:
            self.set_reshard_after_backward(True)
            for unit in units:
                unit.set_reshard_after_forward(unit is not self, recurse=False)  # as FSDP has it by default
                unit.reshard()

    @contextmanager
    def evaluating(self, plan: ExecutionPlan) -> Iterator[None]:
        """Dropout and gradients off. Afterwards the model is as it was, even if a forward pass failed."""
        was_training = self.training
        self.eval()
        # Lightning's `validate` is in inference mode, where FSDP cannot gather and the packing check gets no gradient.
        with torch.inference_mode(False), torch.no_grad(), self.following(plan):
            try:
                with self.gathered_once():
                    yield
            finally:
                self.train(was_training)
                if isinstance(self, FSDPModule):
                    reset_fsdp(self)  # with no backward pass, the root's parameters would stay gathered

    def enable_activation_checkpointing(self) -> None:
        """Keep only each block's input, and run the block again in the backward pass."""
        if not self.model.supports_gradient_checkpointing:
            raise InputError(
                f"{type(self.model).__name__} does not support --activation-checkpointing; "
                "lower --micro-batch-tokens instead"
            )
        self.model.activation_checkpointing_enable({"use_reentrant": False})
        take_over_checkpointing(self.model)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def weights(self) -> dict[str, Tensor]:
        """What a checkpoint saves: an adapter's weights alone, or else all parameters and persistent buffers.

        A tied weight appears once, under the name that it loads from.
        """
        if self.adapter:
            return dict(self.trainable())
        tied = self.model.all_tied_weights_keys or {}
        state = self.model.state_dict(keep_vars=True)
        skipped = {name for name, original in tied.items() if state.get(name) is state.get(original)}
        skipped.update(self.model._keys_to_ignore_on_save or ())
        return {name: tensor for name, tensor in state.items() if name not in skipped}
