"""Train the user's own model object, and hand it back as it came but for its weights.

For the length of a fit its modules hold fp32 master weights, FSDP's shards and hooks, or compiled blocks. Nothing is
undone piece by piece: each module's class and attributes are noted at the start, and put back at the end.
"""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sftlib.distributed.checksums import tensor_checksums
from sftlib.distributed.parallel_layout import ParallelLayout, whole
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.model import assembly, patches, quantization, sharding
from sftlib.model.adapter_files import PREFIX
from sftlib.model.blocks import freeze_other_modalities, is_quantized
from sftlib.model.loading import grow_embeddings, must_grow
from sftlib.model.precision import to_dtype
from sftlib.model.source import ModelSource, is_peft_model
from sftlib.model.wrapper import DTYPES, ModelWrapper
from sftlib.settings.model import Grid, Precision


class Returned(ModelWrapper):
    """What a fit leaves of a borrowed model: its master weights, for a checkpoint that is saved afterwards."""

    def __init__(self, trained: ModelWrapper) -> None:
        super().__init__(trained.model, trained.source, trained.parallel, trained.precision)
        self.adapter, self.grid = trained.adapter, trained.grid
        self._kept = trained.weights(), trained.trainable()

    def weights(self) -> dict[str, Tensor]:
        return self._kept[0]

    def trainable(self) -> dict[str, nn.Parameter]:
        return self._kept[1]


class Borrowed:
    """Making one places the model for training, as `wrapper`. Every rank must make the same calls."""

    def __init__(
        self, source: ModelSource, parallel: ParallelLayout, precision: Precision, vocabulary: int, grid: Grid | None
    ) -> None:
        self.wrapper = wrapper = as_it_is(source, parallel, precision)
        wrapper.grid = grid
        model = wrapper.model
        _require_trainable(wrapper)
        if wrapper.adapter:
            assembly.import_lora().name_its_base(wrapper.adapter, source)
        else:
            sharding.require_shardable(wrapper)
        if model.training:  # then a part that is not has been set so on purpose
            wrapper.kept_in_eval = [module for module in model.modules() if not module.training]
        if must_grow(model, vocabulary):
            if wrapper.adapter:
                raise InputError(
                    "the tokenizer has tokens that the model lacks; call resize_token_embeddings before "
                    "get_peft_model, and train their rows with trainable_token_indices or modules_to_save"
                )
            grow_embeddings(model, vocabulary)

        self._modules = {module: (type(module), _attributes(module)) for module in source.loaded.modules()}
        self._originals = {name: (own, own.device, own.requires_grad) for name, own in model.named_parameters()}
        self._buffers = [(buffer, buffer.device) for buffer in model.buffers()]
        if not wrapper.adapter:
            freeze_other_modalities(model)
        if parallel.all_ranks > 1:
            _copy_from_first_rank(model, parallel.device)
        self.frozen = _frozen_facts(wrapper)
        quantization.keep_4bit_trainable(model)
        masters = {original: self._master_of(original) for original in model.parameters()}  # one for a tied pair
        for module in model.modules():
            for name, original in module.named_parameters(recurse=False):
                module._parameters[name] = masters[original]
        sharding.place(wrapper)

    def give_back(self) -> Returned:
        returned = Returned(self.wrapper)
        # By name, as FSDP and the FP8 layers have put other objects in the parameters' places.
        trained = dict(self.wrapper.model.named_parameters())
        for name, (original, device, requires_grad) in self._originals.items():
            if trained[name] is not original:
                weight = to_dtype(name, whole(trained[name]), original.dtype, self.wrapper.compute_dtype)
                original.data = weight.to(device)
            original.requires_grad_(requires_grad)
            original.grad = None
        for buffer, device in self._buffers:
            buffer.data = buffer.data.to(device)
        for module, (kind, attributes) in self._modules.items():
            patches.forget_fsdp(module)
            module.__class__ = kind
            vars(module).clear()
            vars(module).update(attributes)
        return returned

    def _master_of(self, original: nn.Parameter) -> nn.Parameter:
        """The weight as training needs it. If that is a copy, the original is freed meanwhile."""
        wrapper, parallel = self.wrapper, self.wrapper.parallel
        if is_quantized(original):
            return original
        # FSDP wants one type in a block. Otherwise what is frozen stays as it is, unless all is to be computed in fp32.
        is_in_mixed_block = parallel.sharded and not wrapper.adapter
        needs_fp32 = original.requires_grad or is_in_mixed_block or wrapper.precision == "fp32" or wrapper.grid
        dtype = torch.float32 if needs_fp32 else original.dtype
        is_sharded = parallel.sharded and not (wrapper.adapter and original.requires_grad)
        device = original.device if is_sharded else parallel.device  # FSDP moves a block at a time
        if (dtype, device) == (original.dtype, original.device) and not is_sharded:
            return original
        master = nn.Parameter(original.detach().to(device, dtype), original.requires_grad)
        original.data = original.data.new_empty(0)
        return master


def as_it_is(source: ModelSource, parallel: ParallelLayout, precision: Precision) -> ModelWrapper:
    """A wrapper round the loaded model that changes nothing in it."""
    loaded = source.loaded
    if not is_peft_model(loaded):
        if getattr(loaded, "peft_config", None):
            raise InputError(f"the {type(loaded).__name__} has PEFT's layers in it; give the PeftModel that holds it")
        return ModelWrapper(loaded, source, parallel, precision)
    wrapper = ModelWrapper(loaded.get_base_model(), source, parallel, precision)
    wrapper.adapter = assembly.import_lora().adapter_of(loaded)
    return wrapper


def where_it_is(source: ModelSource) -> ModelWrapper:
    """A wrapper round the loaded model outside a fit, on its own device and in its own precision."""
    weight = source.loaded.get_input_embeddings().weight
    precisions = {dtype: name for name, dtype in DTYPES.items()}
    return as_it_is(source, ParallelLayout(weight.device), precisions.get(weight.dtype, "fp32"))


def _attributes(module: nn.Module) -> dict[str, Any]:
    """A module's attributes, with copies of torch's own tables of parameters, submodules and hooks."""
    tables = vars(nn.Module())
    return {name: copy.copy(value) if name in tables else value for name, value in vars(module).items()}


def _require_trainable(wrapper: ModelWrapper) -> None:
    parallel, parameters = wrapper.parallel, dict(wrapper.model.named_parameters())
    if "_loss_function" in vars(wrapper.model):
        raise InputError(
            "training would not call the model's loss_function; pass loss=, a function of each target's logits"
        )
    if not wrapper.trainable():
        raise InputError(
            "no weight of the model requires a gradient; unfreeze some, or load its adapter with is_trainable=True"
        )
    devices = {parameter.device for parameter in parameters.values()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise InputError(
            f"the model's weights are on {' and '.join(sorted(map(str, devices)))}; load it without a device_map that "
            "spreads or offloads it, and use --strategy fsdp2 for several devices"
        )
    for name, parameter in parameters.items():
        if parameter._backward_hooks or getattr(parameter, "_post_accumulate_grad_hooks", None):
            raise InputError(
                f"{name} has a hook on its gradient, which would not be called; change gradients in a callback's "
                "on_before_optimizer_step"
            )
        if not is_quantized(parameter):
            continue
        if not wrapper.adapter or parameter.requires_grad:
            raise InputError(f"{name} is quantized, so the model can train only through an adapter; add --lora-r 16")
        if parallel.sharded or parameter.device != parallel.device:
            raise InputError(
                f"{name} is quantized, so it cannot be sharded or moved; load the model on {parallel.device}, and use "
                "--strategy single or ddp"
            )


def _copy_from_first_rank(model: nn.Module, device: torch.device) -> None:
    """As DistributedDataParallel does: each rank may have drawn an adapter or a new layer of its own."""
    for tensor in [*(own for own in model.parameters() if not is_quantized(own)), *model.buffers()]:
        sent = tensor.detach().to(device).contiguous()
        dist.broadcast(sent.view(-1).view(torch.uint8), 0)
        tensor.detach().copy_(sent)


def _frozen_facts(wrapper: ModelWrapper) -> list[str] | dict[str, str]:
    """What a resume must find the same: which weights are frozen and, if no checkpoint holds them, their values."""
    frozen = {name: own for name, own in wrapper.model.named_parameters() if not own.requires_grad}
    if not wrapper.adapter:
        return sorted(frozen)
    saved = {name.removeprefix(PREFIX) for name in wrapper.adapter.frozen}
    return tensor_checksums({name: own.detach() for name, own in frozen.items() if name not in saved}, Ranks())
