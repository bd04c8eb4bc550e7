"""A rank's peak memory in training, from the model's config: the state is counted, and the activations measured."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from functools import cache, partial

import torch

from sftlib.data.batching.tree import MicroBatch
from sftlib.engine.loss import chunk_size
from sftlib.engine.memory.activations import Unmeasurable, on_meta, pass_bytes
from sftlib.errors import InputError, first_line
from sftlib.model import assembly
from sftlib.model.blocks import blocks, freeze_other_modalities, is_within
from sftlib.model.quantization import rounded_parameters
from sftlib.model.source import ModelSource
from sftlib.model.wrapper import DTYPES, ModelWrapper
from sftlib.optim.optimizer import OPTIMIZERS
from sftlib.settings.model import LoraSettings, Precision

GPU_RUNTIME = 3 * 2**29  # bytes: the CUDA context, the libraries' workspaces and NCCL's buffers
CPU_RUNTIME = 650_000_000  # Python with torch, transformers and Lightning
CPU_HEAP_FACTOR = 1.25  # glibc keeps what a pass frees, and the next one's tensors do not fill its holes exactly
KL_BYTES = 12  # for a logit: the teacher's probability, the student's logarithm and its gradient, in fp32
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

    def own_part(self, amount: int) -> int:
        """How much a rank's device holds of something that FSDP2 would shard."""
        if self.offloaded and self.on_gpu:
            return 0
        return amount // self.ranks if self.sharded else amount


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """A rank's peak memory, in bytes."""

    weights: int  # with the copies that passes compute with
    gradients: int
    optimizer: int
    activations: int  # or what the update or the export's check holds for a moment, if that is more
    teacher: int  # its weights, its pass, and what its distribution adds to a chunk of the loss
    runtime: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


class Estimator:
    """Estimates one model's footprints. It remembers its measurements, since a search asks for the same ones again."""

    def __init__(self, source: ModelSource, teacher: ModelSource | None = None) -> None:
        self.source = source
        self._student_on_meta = cache(partial(_as_trained, source))
        self._teacher_on_meta = cache(partial(on_meta, teacher)) if teacher else None
        self._passes: dict[object, int] = {}

    def footprint(self, setup: Setup, microbatches: list[MicroBatch]) -> Footprint:
        """The peak with the heaviest of `microbatches`. With none, it is what is needed before any activations."""
        try:
            wrapper = self.wrapper(setup)
            teacher = self._teacher_on_meta and self._teacher_on_meta(setup.precision, DTYPES[setup.precision])
        except InputError:
            raise
        except Exception as error:
            raise Unmeasurable(first_line(error)) from error
        optimizer = OPTIMIZERS[setup.optimizer]
        sizes = [parameter.numel() for parameter in wrapper.trainable().values()]
        trained, between_steps = sum(sizes), 0  # adapters are small, and whole on every rank
        if not self.is_lora(setup):
            trained = setup.own_part(sum(sizes))
            export = self.source.dtype.itemsize * sum(sizes)  # it is loaded again, to compare it with the live model
            between_steps = setup.own_part(max(optimizer.update_bytes * max(sizes), export))
            if setup.precision != "fp32" and not setup.sharded:
                between_steps -= 2 * sum(sizes)  # the 16-bit working copy is dropped after a step's last pass

        in_a_pass = max((self._pass_bytes(wrapper, own, setup) for own in microbatches), default=0)
        in_a_pass //= setup.tensor_ranks
        return Footprint(
            teacher=self._teacher_bytes(teacher, setup, microbatches) if teacher else 0,
            weights=self._weight_bytes(wrapper, setup),
            gradients=4 * trained,  # in fp32
            optimizer=optimizer.state_bytes * trained,
            activations=max(in_a_pass if setup.on_gpu else int(in_a_pass * CPU_HEAP_FACTOR), between_steps),
            runtime=GPU_RUNTIME if setup.on_gpu else CPU_RUNTIME,
        )

    def _pass_bytes(self, wrapper: ModelWrapper, microbatch: MicroBatch, setup: Setup, training: bool = True) -> int:
        sharded = setup.sharded and training and not setup.on_gpu  # which changes only a CPU's pass
        shapes = microbatch.layout, microbatch.input_ids.shape, microbatch.size, microbatch.targets
        key = wrapper, setup.on_gpu, sharded, shapes
        if key not in self._passes:
            self._passes[key] = pass_bytes(wrapper, microbatch, on_gpu=setup.on_gpu, sharded=sharded, training=training)
        return self._passes[key]

    def _teacher_bytes(self, teacher: ModelWrapper, setup: Setup, microbatches: list[MicroBatch]) -> int:
        teacher.requires_grad_(False)
        vocabulary, in_a_pass = teacher.source.config.get_text_config().vocab_size, 0
        for microbatch in microbatches:
            logits = vocabulary * min(microbatch.targets, chunk_size(vocabulary, microbatch, setup.on_gpu))
            in_a_pass = max(in_a_pass, self._pass_bytes(teacher, microbatch, setup, training=False), KL_BYTES * logits)
        weights = setup.own_part(sum(parameter.nbytes for parameter in teacher.parameters()))
        return weights + (_gathered_bytes(teacher, setup) if setup.sharded else 0) + in_a_pass

    def is_lora(self, setup: Setup) -> bool:
        return bool(setup.lora.lora_r or self.source.adapter)

    def wrapper(self, setup: Setup) -> ModelWrapper:
        """The model on the meta device, as `setup` would train it. Setups whose passes are alike share one."""
        lora = replace(setup.lora, load_in_4bit=False) if self.is_lora(setup) else None
        return self._student_on_meta(setup.precision, lora, setup.activation_checkpointing)

    def _weight_bytes(self, wrapper: ModelWrapper, setup: Setup) -> int:
        """The bytes of the base model and any adapters, of their 16-bit working copies, and of what FSDP2 gathers."""
        model, compute_size = wrapper.model, DTYPES[setup.precision].itemsize
        in_blocks, quantizable = blocks(model), rounded_parameters(model)
        base = adapters = copies = 0.0
        for name, parameter in model.named_parameters():
            size: float = parameter.nbytes
            # A published quantization is counted as 4 bits, the fewest that it is likely to have. bitsandbytes takes
            # only linear layers, and so not a mixture's stacked experts.
            is_quantized = self.source.is_quantized or (setup.lora.load_in_4bit and parameter.ndim == 2)
            if is_quantized and name in quantizable and is_within(name, in_blocks):
                size = parameter.numel() * NF4_BYTES
            elif setup.lora.qat4 and name in quantizable:
                size *= 2  # the weight is kept beside its fake-quantized form
            is_adapter = self.is_lora(setup) and parameter.requires_grad
            if is_adapter:
                adapters += size
            else:
                base += size
            # FSDP2 casts what it shards as it gathers it, so that has no working copy.
            is_whole = is_adapter or not setup.sharded
            if is_whole and parameter.element_size() > compute_size:
                copies += parameter.numel() * compute_size
        gathered = _gathered_bytes(wrapper, setup) if setup.sharded else 0
        return int(setup.own_part(int(base)) + adapters + copies + gathered)


def _as_trained(
    source: ModelSource, precision: Precision, lora: LoraSettings | None, is_checkpointed: bool
) -> ModelWrapper:
    if lora:
        wrapper = on_meta(source, precision, assembly.frozen_dtype(source, lora, precision))
        assembly.import_lora().add_empty_adapter(wrapper, lora)
    else:
        wrapper = on_meta(source, precision, torch.float32)
        freeze_other_modalities(wrapper.model)
    if is_checkpointed:
        wrapper.enable_activation_checkpointing()
    return wrapper


def _gathered_bytes(wrapper: ModelWrapper, setup: Setup) -> int:
    """FSDP2 holds the embedding and the head whole throughout a pass, and one block while the next arrives."""
    compute_size = DTYPES[setup.precision].itemsize

    def whole(parameters: Iterable[torch.Tensor], copies: int) -> int:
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
