"""A rank's peak memory in training, from the model's config: the state is counted, and the activations measured."""

from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import torch

from sftlib.data.batching.tree import MicroBatch
from sftlib.engine.memory import activations
from sftlib.errors import InputError, first_line
from sftlib.model import assembly
from sftlib.model.attention.fused import Fused
from sftlib.model.blocks import blocks, other_modalities
from sftlib.model.plan import ExecutionPlan, HeadUse
from sftlib.model.quantization import rounded_parameters
from sftlib.model.source import ModelSource
from sftlib.model.wrapper import DTYPES, ModelWrapper
from sftlib.optim.optimizer import OPTIMIZERS
from sftlib.settings.model import LoraSettings, Precision

GPU_RUNTIME = 3 * 2**29  # bytes: the CUDA context, the libraries' workspaces and NCCL's buffers
CPU_RUNTIME = 650_000_000  # Python with torch, transformers and Lightning
CPU_HEAP_FACTOR = 1.25  # glibc keeps what a pass frees, and the next one's tensors do not fill its holes exactly
NF4_BYTES = 0.5 + 4 / 64  # for a weight: its code, and its share of a block's scale


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All that decides a rank's memory, besides the model and the micro-batch."""

    on_gpu: bool
    precision: Precision
    ranks: int = 1  # that hold one copy of the model between them under FSDP2, tensor ranks included
    tensor_ranks: int = 1
    sharded: bool = False
    offloaded: bool = False
    activation_checkpointing: bool = False
    optimizer: str = "adamw"
    lora: LoraSettings = LoraSettings()  # noqa: RUF009 (frozen)


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """A rank's peak memory, in bytes."""

    weights: int  # with the copies that passes compute with
    gradients: int
    optimizer: int
    activations: int  # or what the update or the export's check holds for a moment, if that is more
    runtime: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


class Unmeasurable(Exception):
    """The model does not run on the meta device, as its code depends on its tensors' values."""


class Estimator:
    """Estimates one model's footprints. It remembers its measurements, since a search asks for the same ones again."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self._wrappers: dict[Setup, ModelWrapper] = {}
        self._passes: dict[tuple[Any, ...], int] = {}

    def footprint(self, setup: Setup, microbatches: list[MicroBatch]) -> Footprint:
        """For the heaviest of `microbatches`. With none, it is what is needed before any activations."""
        wrapper = self.wrapper(setup)
        trained = [parameter.numel() for parameter in wrapper.trainable().values()]
        own_trained = sum(trained)
        if not self._is_lora(setup):  # adapters are whole on every rank
            own_trained = _on_device(own_trained, setup)

        heaviest_pass = max((self._pass_bytes(setup, microbatch) for microbatch in microbatches), default=0)
        own_pass = heaviest_pass // setup.tensor_ranks
        if not setup.on_gpu:
            own_pass = int(own_pass * CPU_HEAP_FACTOR)
        return Footprint(
            weights=self._weight_bytes(wrapper, setup),
            gradients=4 * own_trained,  # in fp32
            optimizer=OPTIMIZERS[setup.optimizer].state_bytes * own_trained,
            activations=max(own_pass, self._bytes_between_steps(trained, setup)),
            runtime=GPU_RUNTIME if setup.on_gpu else CPU_RUNTIME,
        )

    def wrapper(self, setup: Setup) -> ModelWrapper:
        """The model on the meta device, as `setup` would train it."""
        key = _as_traced(setup)
        if key not in self._wrappers:
            try:
                self._wrappers[key] = self._build(key)
            except InputError:
                raise
            except Exception as error:
                raise Unmeasurable(first_line(error)) from error
        return self._wrappers[key]

    def _is_lora(self, setup: Setup) -> bool:
        return bool(setup.lora.lora_r or self.source.adapter)

    def _build(self, setup: Setup) -> ModelWrapper:
        if self._is_lora(setup):
            dtype = assembly.frozen_dtype(self.source, setup.lora, setup.precision)
            wrapper = activations.on_meta(self.source, setup.precision, dtype)
            assembly.import_lora().add_empty_adapter(wrapper, setup.lora)
        else:
            wrapper = activations.on_meta(self.source, setup.precision, torch.float32)
            for module in other_modalities(wrapper.model).values():
                module.requires_grad_(False)
        if setup.activation_checkpointing:
            wrapper.enable_activation_checkpointing()
        return wrapper

    def _pass_bytes(self, setup: Setup, microbatch: MicroBatch) -> int:
        key = (_as_traced(setup), microbatch.layout, microbatch.input_ids.shape, microbatch.size, microbatch.targets)
        if key not in self._passes:
            self._passes[key] = measure(self.wrapper(setup), microbatch, on_gpu=setup.on_gpu, sharded=setup.sharded)
        return self._passes[key]

    def _weight_bytes(self, wrapper: ModelWrapper, setup: Setup) -> int:
        """The base model and any adapters, their 16-bit working copies, and what FSDP2 gathers."""
        model = wrapper.model
        compute_size = DTYPES[setup.precision].itemsize
        # A published quantization is counted as 4 bits, the fewest that it is likely to have.
        is_published_quantized = bool(getattr(self.source.config, "quantization_config", None))
        in_blocks = tuple(f"{name}." for name in blocks(model))
        quantizable = rounded_parameters(model)
        base = adapters = copies = 0.0  # bytes
        for name, parameter in model.named_parameters():
            size: float = parameter.nbytes
            # bitsandbytes takes only linear layers, and so not a mixture's stacked experts.
            is_quantized = is_published_quantized or (setup.lora.load_in_4bit and parameter.ndim == 2)
            if is_quantized and name in quantizable and name.startswith(in_blocks):
                size = parameter.numel() * NF4_BYTES
            elif setup.lora.qat4 and name in quantizable:
                size *= 2  # the weight is kept beside its fake-quantized form
            is_adapter = self._is_lora(setup) and parameter.requires_grad
            if is_adapter:
                adapters += size
            else:
                base += size
            # FSDP2 casts what it shards as it gathers it, so that has no working copy.
            is_whole = is_adapter or not setup.sharded
            if is_whole and parameter.element_size() > compute_size:
                copies += parameter.numel() * compute_size
        gathered = _gathered_bytes(wrapper, setup) if setup.sharded else 0
        return int(_on_device(int(base), setup) + adapters + copies + gathered)

    def _bytes_between_steps(self, trained: list[int], setup: Setup) -> int:
        """What the update or the export holds for a moment. `trained` is the size of each tensor that trains."""
        if self._is_lora(setup):
            return 0
        update = OPTIMIZERS[setup.optimizer].update_bytes * max(trained)
        export = self.source.dtype.itemsize * sum(trained)  # it is loaded again, to compare it with the live model
        needed = _on_device(max(update, export), setup)
        if setup.precision != "fp32" and not setup.sharded:
            needed -= 2 * sum(trained)  # the 16-bit working copy is dropped after a step's last pass, which makes room
        return max(0, needed)


def measure(
    wrapper: ModelWrapper, microbatch: MicroBatch, *, on_gpu: bool, sharded: bool = False, training: bool = True
) -> int:
    """A pass's peak bytes, in the first way that the model runs. Like the packing check, it starts with the fastest."""
    one_row = replace(microbatch, layout="plain", positions=None, subtree_end=None, lengths=None, branches=())
    if microbatch.branches:
        one_row = replace(one_row, input_ids=np.resize(microbatch.input_ids, (1, microbatch.size)))
        # A fork's passes of branches come one at a time, so the largest stands for them all.
        microbatch = replace(microbatch, branches=(max(microbatch.branches, key=lambda branch: branch.size),))
    attempts: list[tuple[HeadUse, MicroBatch]] = [("chunked", microbatch), ("chunked", one_row), ("whole", one_row)]
    for head_use, attempt in attempts:
        # The kernel is never called, but with it a square mask is counted only if the model makes one.
        plan = ExecutionPlan(head_use=head_use, kernels={"tree": Fused}, recomputes=not (on_gpu or sharded))
        try:
            return activations.pass_bytes(wrapper, plan, attempt, on_gpu=on_gpu, training=training)
        except InputError:
            raise
        except TimeoutError as error:
            raise Unmeasurable(str(error)) from error  # another way would take as long
        except Exception as error:
            failure = first_line(error)
    raise Unmeasurable(failure)


def _as_traced(setup: Setup) -> Setup:
    """`setup` without what has no bearing on a pass, so that setups which differ only in that share a measurement."""
    return Setup(
        on_gpu=setup.on_gpu,
        precision=setup.precision,
        sharded=setup.sharded and not setup.on_gpu,
        activation_checkpointing=setup.activation_checkpointing,
        lora=replace(setup.lora, load_in_4bit=False),
    )


def _on_device(amount: int, setup: Setup) -> int:
    """A rank's part of something that FSDP2 would shard."""
    if setup.offloaded and setup.on_gpu:
        return 0
    return amount // setup.ranks if setup.sharded else amount


def _gathered_bytes(wrapper: ModelWrapper, setup: Setup) -> int:
    """FSDP2 holds the embedding and the head whole throughout a pass, and one block while the next arrives."""
    compute_size = DTYPES[setup.precision].itemsize

    def whole(parameters: Any, copies: int) -> int:
        total = 0
        for parameter in parameters:
            total += parameter.numel() * copies * compute_size
            if parameter.requires_grad:  # it also has a whole gradient, and an fp32 copy of that to reduce
                total += parameter.numel() * (compute_size + 4)
        return total

    each_block = [set(block.parameters()) for block in blocks(wrapper.model).values()]
    outside = set(wrapper.model.parameters()).difference(*each_block)
    largest_block = max((whole(parameters, copies=2) for parameters in each_block), default=0)
    return (whole(outside, copies=1) + largest_block) // setup.tensor_ranks
