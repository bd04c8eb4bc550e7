"""What sftlib needs of its libraries and they have no public way to do, each with its reason."""

import importlib
import importlib.util
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, core_model_loading
from transformers.integrations import sdpa_attention

from sftlib.distributed.parallel_layout import local
from sftlib.errors import InputError


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a module, a class or an object until the context ends."""
    before = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in before:
            setattr(owner, name, before[name])
        else:  # it was inherited, as an object's methods are
            delattr(owner, name)


def hub_kernels(*, allowed: bool) -> AbstractContextManager[None]:
    """Unless `allowed`, refuse to fetch a kernel from the hub and run it.

    transformers does that for a kernel named in a model's config, for a flash attention that is not installed, and in
    some models' own code. No switch covers them all, but all go through one function of the `kernels` package.
    """
    from kernels._internals import load

    def refuse(*, kernel: Any, **_: object) -> NoReturn:
        raise InputError(
            f"the model would download the kernel {kernel.repo_id} from the hub and run it; "
            "read its code, then allow that with --trust-remote-code"
        )

    return nullcontext() if allowed else replaced(load, "get_kernel_with_resolver", refuse)


@contextmanager
def noting_missing_kernels() -> Iterator[set[str]]:
    """Collect the packages for whose lack a layer runs its slow reference code.

    transformers tells that only in a warning, once, and so at a first pass in which sftlib has muted it.
    """
    from transformers.integrations.hub_kernels import logger

    packages: set[str] = set()
    warn_once = logger.warning_once

    def note(message: str, *args: Any, **kwargs: Any) -> None:
        packages.update(re.findall("reference PyTorch implementation because `(.+?)`", message))
        warn_once(message, *args, **kwargs)

    with replaced(logger, "warning_once", note):
        yield packages


def clear_active_kernels() -> None:
    """A compiled block with flex_attention leaves this global of `kernels` set, so each block would be traced again."""
    from kernels._internals.layer.layer import _ACTIVE_KERNEL_FUNCS

    _ACTIVE_KERNEL_FUNCS.global_var, _ACTIVE_KERNEL_FUNCS.uses_global_var = None, False


def import_bitsandbytes() -> None:
    """Import it, if it is installed, without its kernel from the hub. Call this before peft or transformers imports it.

    That kernel has no backward pass and is never used, so the warning that it failed to load is hidden too.
    """
    if importlib.util.find_spec("bitsandbytes"):
        with hub_kernels(allowed=False), replaced(logging.getLogger("bitsandbytes.backends.cpu.ops"), "disabled", True):
            importlib.import_module("bitsandbytes")


def before_quantizing(see: Callable[[str, Tensor], None]) -> AbstractContextManager[None]:
    """Show each weight to `see` as bitsandbytes gets it.

    No unquantized model is ever held whole, and the files have other names and shapes than the weights in memory.
    """
    from transformers.integrations.bitsandbytes import Bnb4bitQuantize

    quantize = Bnb4bitQuantize.convert

    def convert(operation: Bnb4bitQuantize, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> object:
        for name, value in input_dict.items():
            see(name, value[0] if isinstance(value, list) else value)
        return quantize(operation, input_dict, *args, **kwargs)

    return replaced(Bnb4bitQuantize, "convert", convert)


def before_weights_load(prepare: Callable[[PreTrainedModel], None]) -> AbstractContextManager[None]:
    """Have a `from_pretrained` with a `distributed_config` call `prepare` on the model while that is still empty.

    transformers shards at that point by its own plans, but not on one rank, not on the CPU of a machine with a GPU,
    and in blocks only for Llama's names.
    """

    def hook(model: PreTrainedModel, *_: object) -> PreTrainedModel:
        del model.config.distributed_config
        prepare(model)
        return model

    return replaced(PreTrainedModel, "maybe_distribute_model", staticmethod(hook))


def loading_to_host() -> AbstractContextManager[None]:
    """Keep offloaded shards on the host. transformers' `DTensor.from_local` would move each to the mesh's GPU."""

    def wrap(shard: Tensor, like: DTensor) -> Tensor:
        wrapped = torch.empty_like(like.detach(), dtype=shard.dtype, device="cpu")
        local(wrapped).copy_(shard)
        return wrapped

    return replaced(core_model_loading, "_dtensor_from_local_like", wrap)


def grouping_heads(choose: Callable[[Tensor | None, bool], bool]) -> AbstractContextManager[None]:
    """Decide whether SDPA gets grouped keys and values unrepeated, from its mask and from transformers' own choice.

    An attention function registered with `AttentionInterface` would have to copy transformers' whole function for this.
    """
    stock = sdpa_attention.use_gqa_in_sdpa

    def use_gqa(mask: Tensor | None, key: Tensor, value: Tensor) -> bool:
        return choose(mask, stock(mask, key, value))

    return replaced(sdpa_attention, "use_gqa_in_sdpa", use_gqa)


def forget_fsdp(module: nn.Module) -> None:
    """torch has no way to undo `fully_shard`, and would refuse to shard the module a second time."""
    _module_state_mapping.pop(module, None)


def reset_fsdp(root: Any) -> None:
    """Shard every parameter again and forget the pass, after a forward pass that failed or had no backward pass."""
    if hasattr(FSDPModule, "reset_iter_state"):
        root.reset_iter_state()
        return
    # Before 2.13 torch has no method for it, so its private state is reset by hand.
    root_state = root._get_fsdp_state()
    for state in root_state._state_ctx.all_states:
        state._training_state = TrainingState.IDLE
        if group := state._fsdp_param_group:
            group._training_state = TrainingState.IDLE
            group.finalize_backward()  # waits for a prefetched gather, and drops it
            group._to_sharded()
            group.comm_ctx.post_forward_order.clear()
    root_state._state_ctx.iter_forward_root = None
    root_state._state_ctx.post_backward_final_callback_queued = False
