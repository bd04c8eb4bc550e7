"""Spread a model over the ranks: by FSDP2, with a unit for each block and one for the rest, and by tensor parallelism.

Tensor parallelism follows the model's own plan, which gives layers a style by name. A "colwise" layer has its output
split over the ranks, and a "rowwise" layer takes an input that is split so. A block pairs them: `q_proj` is colwise,
each rank attends with its own heads, and `o_proj` is rowwise.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.distributed.tensor_parallel import apply_tensor_parallelism

from sftlib.console import columns, say
from sftlib.distributed.parallel_layout import local
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.model.blocks import blocks, is_within
from sftlib.model.wrapper import ModelWrapper

# transformers all-reduces such a parameter's accumulated gradient after every backward pass, which is wrong from the
# second micro-batch on. So the style is only noted, and the ranks' parts are added up once a step.
PARTIAL_GRADIENT = "replicated_with_grad_allreduce"
# For each style, the one that splits the weight alike but takes and gives whole activations.
_WHOLE_HEADS = {"colwise": "colwise_gather_output", "rowwise": "rowwise_split_input"}


def place(wrapper: ModelWrapper) -> None:
    """Finish a model that has its weights: move its buffers to the device, and shard what is not sharded yet."""
    for buffer in wrapper.buffers():  # FSDP offloads only parameters
        buffer.data = buffer.data.to(wrapper.parallel.device)
    if not wrapper.parallel.sharded:
        return
    if not isinstance(wrapper, FSDPModule):
        shard_blocks(wrapper, is_loaded=True)
        shard_root(wrapper)
    # After any `_apply`, FSDP takes over the loaded shards. It would otherwise pad uneven ones when it first runs, and
    # so move them from under any earlier view of them.
    wrapper._apply(lambda tensor: tensor)


def shard_blocks(wrapper: ModelWrapper, is_loaded: bool) -> bool:
    """Shard the blocks that are not yet, and say whether all are. Some can be sharded only once they are loaded."""
    ties = wrapper.model.all_tied_weights_keys or {}
    done = True
    for name, block in blocks(wrapper.model).items():
        # Tied weights must share a unit, which is the root.
        if isinstance(block, FSDPModule) or any(is_within(weight, [name]) for weight in [*ties, *ties.values()]):
            continue
        dims = [_shard_dim(parameter, wrapper.parallel.shard_ranks) for parameter in block.parameters()]
        if is_loaded or None not in dims:
            _shard(block, wrapper)
        else:
            done = False
    return done


def shard_root(wrapper: ModelWrapper) -> None:
    """Make one unit of all that is in no sharded block, such as the embedding and the head."""
    root = _shard(wrapper, wrapper)
    # Ranks that use different parameters, such as different experts, must still reduce the same ones.
    if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):  # from torch 2.13
        root.set_reduce_scatter_unused_params(True)


def require_shardable(wrapper: ModelWrapper) -> None:
    """Refuse to tune separate experts under FSDP2 on a torch that cannot reduce unused parameters.

    Stacked experts are one parameter, which every rank uses, so they pass.
    """
    parallel = wrapper.parallel
    if hasattr(FSDPModule, "set_reduce_scatter_unused_params") or not parallel.sharded or parallel.data_ranks == 1:
        return
    for name, module in wrapper.model.named_modules():
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and "expert" in name:
            raise InputError(
                f"FSDP2 over separate experts ({name}) needs torch 2.13, as torch {torch.__version__} mixes up the "
                "gradients of ranks that use different ones; upgrade torch, or use --strategy ddp or --lora-r 16"
            )


def _shard(module: nn.Module, wrapper: ModelWrapper) -> FSDPModule:
    parallel = wrapper.parallel
    offload = CPUOffloadPolicy(pin_memory=parallel.device.type != "cpu") if parallel.offloaded else OffloadPolicy()
    return fully_shard(
        module,
        mesh=parallel.fsdp_mesh,
        mp_policy=MixedPrecisionPolicy(wrapper.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        offload_policy=offload,
        # A parameter with no such dimension has been loaded whole, so a rank may now get none of it.
        shard_placement_fn=lambda parameter: Shard(_shard_dim(parameter, parallel.shard_ranks) or 0),
        # An adapter is whole on every rank. One of sftlib's own is put on after the base is sharded.
        ignored_params=set(wrapper.trainable().values()) if wrapper.adapter else None,
    )


def _shard_dim(parameter: nn.Parameter, ranks: int) -> int | None:
    """The dimension to split, or None if transformers could load the parameter in no split.

    It cannot load stacked experts into a rank that gets none of them, so those are split by input. That happens to
    4 experts on 3 ranks, which get 2, 2 and 0.
    """
    if parameter.ndim != 3:
        return 0
    experts = len(parameter)
    if math.ceil(experts / ranks) * (ranks - 1) < experts:  # the last rank gets some
        return 0
    return 2 if parameter.shape[2] % ranks == 0 else None  # FSDP splits only the first dimension unevenly


def split_tensors(wrapper: ModelWrapper, keep_vocabulary_whole: bool) -> None:
    """Split the still empty model's layers over the tensor ranks, by the wrapper's plan if it already has one."""
    wrapper.tensor_plan = wrapper.tensor_plan or _tensor_plan(wrapper, keep_vocabulary_whole)
    applied = {name: style for name, style in wrapper.tensor_plan.items() if style != PARTIAL_GRADIENT}
    apply_tensor_parallelism(wrapper.model, wrapper.parallel.tensor_mesh, applied)


def _tensor_plan(wrapper: ModelWrapper, keep_vocabulary_whole: bool) -> dict[str, str]:
    """The model's own plan, changed where its vocabulary or its heads cannot be split over these ranks."""
    model = wrapper.model
    config = model.config.get_text_config()
    ranks = wrapper.parallel.tensor_ranks
    plan = model._expand_parallel_plan(model.tp_plan or {})
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    vocabulary_layers = [name for name, module in model.named_modules() if module in ends]
    body_plan = {name: style for name, style in plan.items() if not is_within(name, vocabulary_layers)}
    if not body_plan:
        raise InputError(
            f"{type(model).__name__} has no tensor-parallel plan in transformers; "
            "leave out --tensor-parallel, and shard it with --strategy fsdp2"
        )

    is_uneven = config.vocab_size % (ranks * wrapper.parallel.shard_ranks) != 0
    # A tied embedding and head are one weight, so the plan must split both or neither.
    is_tied = bool(model.all_tied_weights_keys)
    splits_both = all(name in plan for name in vocabulary_layers)
    if keep_vocabulary_whole or is_uneven or (is_tied and not splits_both):
        plan = body_plan

    query_heads = config.num_attention_heads
    key_value_heads = getattr(config, "num_key_value_heads", None) or query_heads
    if query_heads % ranks or key_value_heads % ranks:
        say(
            f"--tensor-parallel {ranks} does not divide the {query_heads} query and {key_value_heads} key-value heads, "
            "so every rank computes all heads; their weights are still split."
        )
        plan = _with_whole_heads(plan)
    return plan


def _with_whole_heads(plan: dict[str, str]) -> dict[str, str]:
    """The plan, changed so that every rank computes all heads.

    Attention's projections gather their outputs, so what lies between them needs no rule and is left out.
    """
    changed = {}
    for name, style in plan.items():
        is_attention = "attn" in name or "attention" in name
        if not is_attention or style in _WHOLE_HEADS.values():
            changed[name] = style
        elif style in _WHOLE_HEADS and not name.endswith("sinks"):
            changed[name] = _WHOLE_HEADS[style]
    return changed


def fit_adapter(wrapper: ModelWrapper, name: str, layer: Any) -> None:
    """Fit a whole adapter to a split layer: it gathers a split input, or keeps its own part of a split output."""
    style = wrapper.tensor_plan.get(name)
    if style is None or style in _WHOLE_HEADS.values():
        return
    mesh = wrapper.parallel.tensor_mesh

    def own_part(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        replicated = DTensor.from_local(output, mesh, [Replicate()])
        return replicated.redistribute(placements=[Shard(-1)]).to_local()

    def gathered(_module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        part = inputs[0]
        # Without the whole shape, `from_local` would assume that every rank's part is as large as this one.
        whole = part.new_empty((*part.shape[:-1], layer.in_features), device="meta")
        split = DTensor.from_local(part, mesh, [Shard(-1)], shape=whole.shape, stride=whole.stride())
        return split.full_tensor()

    if style == "colwise":
        layer.lora_B["default"].register_forward_hook(own_part)
    elif style == "rowwise":
        layer.lora_A["default"].register_forward_pre_hook(gathered)
    else:
        raise InputError(f"LoRA cannot adapt {name} under --tensor-parallel ({style}); leave it out of --lora-targets")


def describe_layout(wrapper: ModelWrapper, ranks: Ranks) -> str:
    """The table of `--show-layout`: the first block, and all outside the blocks. Every rank must call this."""
    later_blocks = list(blocks(wrapper.model))[1:]
    rows = [["parameter", "shape", "dtype", "placement", "on rank 0"]]
    for name, parameter in wrapper.model.named_parameters(remove_duplicate=False):
        if not is_within(name, later_blocks):
            shape, own_shape = (" x ".join(map(str, tensor.shape)) for tensor in (parameter, local(parameter)))
            rows.append([name, shape, str(parameter.dtype).removeprefix("torch."), _placement(parameter), own_shape])
    sizes = ranks.gather(sum(local(parameter).nbytes for parameter in wrapper.model.parameters()))
    held = ", ".join(f"{size:,}" for size in sizes)
    return f"{columns(rows)}\nBytes of parameters on each rank: {held}"


def _placement(tensor: Tensor) -> str:
    """A DTensor's placements in words, such as "copied over 2 (replicas), dim 0 split over 4 (shards)"."""
    phrases = []
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        for axis, size, placement in zip(mesh.mesh_dim_names or (), mesh.shape, tensor.placements, strict=True):
            dim = getattr(placement, "dim", None)
            how = "copied" if dim is None else f"dim {dim % tensor.ndim} split"
            if size > 1:
                phrases.append(f"{how} over {size} ({axis})")
    return ", ".join(phrases) or "whole"
