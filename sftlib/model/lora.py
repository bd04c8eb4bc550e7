"""Put an adapter on a model through peft: a new one, a saved one, or that of the user's own `PeftModel`.

Adapters are fp32 and whole on every rank, however their frozen base is sharded.
"""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer, _check_lora_target_modules_mamba
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sftlib.console import say
from sftlib.errors import InputError, did_you_mean
from sftlib.model import quantization, sharding
from sftlib.model.adapter import Adapter, Renaming, extras_of, trained_tokens
from sftlib.model.adapter_files import PREFIX, BaseNote
from sftlib.model.base_files import weight_files
from sftlib.model.blocks import is_quantized, is_within, name_of, other_modalities, text_blocks
from sftlib.model.new_tokens import rows_to_train
from sftlib.model.source import ModelSource
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import ALL_LINEAR, LoraSettings, ModelSettings

ROWS_COMPARED = 4  # of each weight of a loaded base. Tuning or merging changes them all, and so little is read
_OF_EXPERTS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")  # ways to start LoRA, which peft repeats as it loads one


def add_adapter(
    wrapper: ModelWrapper,
    settings: LoraSettings,
    note: BaseNote,
    seed: int = 0,
    tokens: Sequence[int] = (),
    adapts_experts: bool = False,
) -> None:
    """Put on the source's saved adapter, or else a new one that also trains `tokens`. `note` describes the base."""
    model, parallel, saved = wrapper.model, wrapper.parallel, wrapper.source.adapter
    renaming = Renaming.of(model, wrapper.source.config)
    config = _config(wrapper, settings, renaming, tokens)
    if adapts_experts and not saved:
        config.target_modules = set(map(_last_part, config.target_modules))
    tables = _fit_saved(wrapper, settings, config, renaming, saved.folder, tokens) if saved else {}
    if config.trainable_token_indices and (settings.qat4 or parallel.tensor_ranks > 1):
        raise InputError(
            "LoRA cannot train new tokens under --qat4, --round4 or --tensor-parallel; tune the whole model or export "
            "the adapter first, or choose a template whose tokens the model has"
        )
    with ExitStack() as stack:
        if config.trainable_token_indices and isinstance(wrapper, FSDPModule):
            model.requires_grad_(False)  # peft would freeze only the gathered copies
            wrapper.unshard()  # peft copies the tokens' rows, which it cannot take from a shard
            stack.callback(wrapper.reshard)
        peft_model = _inject(model, config, seed, saved.folder if saved else None)
    config.base_model_name_or_path, config.revision = wrapper.source.lasting_name, wrapper.source.settings.revision
    wrapper.adapter = adapter = Adapter(peft_model, note, renaming)
    adapter.tables = tables
    for parameter in wrapper.trainable().values():
        parameter.data = parameter.data.to(parallel.device, torch.float32)  # off the host, where a base may be
    if saved:
        adapter.load_weights(saved.folder)
        _require_same_shape(settings, saved.folder, adapter)
    for name, layer in adapter.layers.items():
        sharding.fit_adapter(wrapper, name, layer)
    if settings.qat4:
        quantization.pass_adapters_straight_through(model, adapter.layers, settings.qat_grid)


def add_empty_adapter(wrapper: ModelWrapper, settings: LoraSettings) -> None:
    """Add an adapter to a model on the meta device, where the memory estimate needs only its shapes."""
    config = _config(wrapper, settings, Renaming.of(wrapper.model, wrapper.source.config), tokens=())
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        peft.get_peft_model(wrapper.model, config)


def _config(wrapper: ModelWrapper, settings: LoraSettings, renaming: Renaming, tokens: Sequence[int]) -> Any:
    if wrapper.source.adapter is None:
        return _new_config(wrapper.model, settings, tokens)
    config = peft.LoraConfig.from_pretrained(str(wrapper.source.adapter.folder))
    config.inference_mode = False  # or peft freezes the adapter
    config.base_model_name_or_path = None  # or peft warns when the base has moved
    renaming.config_from_file(config)
    return config


def _inject(model: PreTrainedModel, config: peft.PeftConfig, seed: int, saved: Path | None = None) -> Any:
    """Have peft change the model in place, and give its `PeftModel`. The seed makes every rank's layers the same."""
    try:
        with torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*tie_word_embeddings|fan_in_fan_out")  # both are dealt with here
            torch.manual_seed(seed)
            return peft.get_peft_model(model, config)
    except ValueError as error:
        reason = str(error).partition("\n")[0]
        if saved:
            raise InputError(f"{saved} does not fit {model.name_or_path}: {reason}") from error
        raise InputError(f"--lora-targets cannot be adapted: {reason}") from error


def _new_config(model: PreTrainedModel, settings: LoraSettings, tokens: Sequence[int]) -> peft.LoraConfig:
    assert settings.lora_r
    targets = [name for asked in settings.lora_targets or [ALL_LINEAR] for name in _target_modules(model, asked)]
    if tokens and adapts_head(model, settings):
        raise InputError("the new tokens' rows of the head train by themselves; leave the head out of --lora-targets")
    alpha: Any = settings.alpha
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_r,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,  # peft declares an int, so its file says 32, not 32.0
        lora_dropout=settings.lora_dropout,
        target_modules=targets,
        trainable_token_indices=rows_to_train(model, list(tokens)) if tokens else None,
    )


def adapts_head(model: PreTrainedModel, settings: LoraSettings) -> bool:
    head = name_of(model, model.get_output_embeddings())
    return any(_matches(target, head) for target in settings.lora_targets)


def _target_modules(model: PreTrainedModel, asked: str) -> list[str]:
    """peft's `target_modules` for one of the `--lora-targets`.

    peft adapts every module whose name ends in a target. So a short name such as `q_proj` is used only where it would
    match nothing unwanted, such as a layer of a vision tower. Otherwise each wanted layer is named in full.
    """
    modules, unused = dict(model.named_modules()), other_modalities(model)
    linear = [name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)]
    text_linear = [name for name in linear if not is_within(name, unused)]
    if asked == ALL_LINEAR:
        blocks = text_blocks(model)  # if none are found, it takes all but the head
        layers = [name for name in text_linear if (not blocks or is_within(name, blocks)) and _can_adapt(model, name)]
        ambiguous = set(map(_last_part, modules.keys() - layers))
        return [name if _last_part(name) in ambiguous else _short_name(model, name) for name in layers]
    layers = [name for name in text_linear if _matches(asked, name)]
    if not layers:
        hint = did_you_mean(asked, dict.fromkeys(map(_last_part, text_linear)))
        raise InputError(f"--lora-targets: the language model has no linear layer named {asked}; {hint}")
    if layers != [name for name in linear if _matches(asked, name)]:
        return layers
    return [asked] if "." in asked else [_short_name(model, name) for name in layers]


def _short_name(model: PreTrainedModel, name: str) -> str:
    """The name's last part, or its last two where peft would take the last for the stacked experts' weights too."""
    parts = name.split(".")
    has_stacks = parts[-1] in _OF_EXPERTS and any(
        weight.ndim == 3 and "experts" in own for own, weight in model.named_parameters()
    )
    return ".".join(parts[-2:]) if has_stacks else parts[-1]


def _can_adapt(model: PreTrainedModel, name: str) -> bool:
    """Whether `all-linear` takes this linear layer."""
    try:  # peft refuses some layers of state-space models, whose fused kernels would bypass an adapter
        _check_lora_target_modules_mamba(peft.LoraConfig(), model, _last_part(name))
    except ValueError:
        return False
    layer = model.get_submodule(name)
    chooses_experts = _last_part(name) == "router" and type(layer) is not nn.Linear  # and so returns no one tensor
    return layer is not model.get_output_embeddings() and not chooses_experts


def _matches(target: str, name: str) -> bool:
    """A target matches whole parts: `up_proj` matches `mlp.up_proj`, but not `mlp.gate_up_proj`."""
    return f".{name}".endswith(f".{target}")


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _fit_saved(
    wrapper: ModelWrapper, settings: LoraSettings, config: Any, renaming: Renaming, folder: Path, tokens: Sequence[int]
) -> dict[str, Tensor]:
    """Resize the embedding as a saved adapter's trainer did. Gives the frozen tables that the adapter brings along."""
    model, weights = wrapper.model, renaming.read(folder)
    ends = [name_of(model, model.get_input_embeddings()), name_of(model, model.get_output_embeddings())]
    keys = {PREFIX + end + part: end for end in ends for part in (".weight", ".base_layer.weight")}
    tables = {key: weights[key] for key in keys if key in weights}
    rows = max(map(len, tables.values()), default=0)
    if without_rows := [token for token in tokens if token >= rows and token not in trained_tokens(config)]:
        raise InputError(
            f"the tokenizer has {len(without_rows)} token(s) that neither the base nor {folder} has learnt; "
            "use the adapter's own chat template, or export it and train that"
        )
    trained = tuple(config.modules_to_save or ())
    frozen = {key: table.clone() for key, table in tables.items() if not keys[key].endswith(trained)}
    extras = extras_of(config)
    if (extras or frozen) and (wrapper.parallel.sharded or wrapper.parallel.tensor_ranks > 1 or settings.qat4):
        used = extras[0] if extras else "its own embedding"
        raise InputError(f"{folder} uses {used}, which works only unsharded and without --qat4")
    if tables and rows != len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows, mean_resizing=False)
    return frozen


def _require_same_shape(settings: LoraSettings, folder: Path, adapter: Adapter) -> None:
    """A saved adapter keeps its own shape. Flags may repeat that, but not contradict it."""
    config = adapter.config

    def require_same(flag: str, given: object, own: object) -> None:
        if given and given != own:
            raise InputError(f"{flag} is {given}, but {folder} has {own}; leave it out, or start a new adapter")

    require_same("--lora-r", settings.lora_r, config.r)
    require_same("--lora-alpha", settings.lora_alpha, config.lora_alpha)
    require_same("--lora-dropout", settings.lora_dropout, config.lora_dropout)
    # The targets may be given as `all-linear`, as the config has them, or by the last parts of the layers' names.
    targets = sorted(settings.lora_targets)
    if targets and targets not in ([ALL_LINEAR], sorted(config.target_modules)):
        require_same("--lora-targets", targets, sorted({_last_part(name) for name in adapter.layers}))
    if settings.qat4 and config.lora_dropout:
        raise InputError(f"--qat4 cannot apply the dropout of {folder}; set its lora_dropout to 0")


def with_adapter(model: Any, settings: LoraSettings, seed: int, tokens: list[int]) -> peft.PeftModel:
    """A `PeftModel` round the user's model, which also trains `tokens`. An adapter from an earlier fit goes on."""
    if not any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        tokens = [] if adapts_head(model, settings) or settings.qat4 else tokens
        _require_unchanged(model, dict(model.named_parameters()), tokens, "model")
        return _inject(model, _new_config(model, settings, tokens), seed)
    config: Any = getattr(model, "peft_config", {}).get("default")
    if getattr(config, "r", None) != settings.lora_r:
        raise InputError("the model has another adapter in it already; load it again, or give its PeftModel")
    say("The model has an adapter from an earlier fit, which trains on with the settings that it was made with.")
    weights = model.state_dict()
    del model.peft_config  # or peft warns of a second adapter
    peft_model = _inject(model, config, seed)  # which draws its weights anew
    trained = {name: tensor for name, tensor in weights.items() if "lora_" in name or "trainable_tokens" in name}
    model.load_state_dict(trained, strict=False)
    return peft_model


def adapter_of(peft_model: Any) -> Adapter:
    """The active adapter of the user's `PeftModel`. It may be of any method that lives in the model's own layers."""
    config = peft_model.active_peft_config
    if type(peft_model.base_model).forward is not BaseTuner.forward or getattr(config, "alora_invocation_tokens", None):
        raise InputError(
            f"{type(config).__name__} works in the PeftModel's forward pass, and sftlib runs the model inside that; "
            "use a method that only changes the model's layers, such as LoRA, DoRA or IA3"
        )
    layers = [module for module in peft_model.modules() if isinstance(module, BaseTunerLayer)]
    if not layers:
        raise InputError("the PeftModel's adapter is unloaded; save or train the model that unloading returned")
    if any(layer.merged for layer in layers):
        raise InputError("the PeftModel's adapter is merged into its base; call unmerge_adapter first")
    if len(peft_model.active_adapters) != 1:
        raise InputError("the PeftModel has several active adapters, and a checkpoint holds one; use set_adapter")

    adapter = Adapter(peft_model, BaseNote(), Renaming())
    state = peft_model.state_dict(keep_vars=True)
    saved = peft.get_peft_model_state_dict(peft_model, state, adapter.name, save_embedding_layers=False)
    in_file = {tensor.data_ptr() for tensor in saved.values()}
    for name, tensor in state.items():
        if tensor.requires_grad and tensor.data_ptr() not in in_file:
            raise InputError(
                f"{name.removeprefix(PREFIX)} would train, but PEFT leaves it out of the adapter's file; freeze it, "
                "or name its module in modules_to_save"
            )
        if not tensor.requires_grad and tensor.data_ptr() in in_file:
            adapter.frozen[name] = tensor.detach()
    return adapter


def name_its_base(adapter: Adapter, source: ModelSource) -> None:
    """Have the user's adapter name the model that its base was loaded from, which must still be that model."""
    if not source.config.name_or_path:
        return
    if not str(getattr(adapter.config, "init_lora_weights", "")).startswith(_CHANGE_THE_BASE):
        base, left_out = adapter.peft_model.get_base_model(), {}
        for name, weight in base.named_parameters():
            if not weight.requires_grad and ".original_module." not in name:  # the adapter's file holds the others
                left_out[name.replace(".token_adapter.", ".").replace(".base_layer.", ".")] = weight
        _require_unchanged(base, left_out, adapter.tokens, "model.unload()")
    adapter.config.base_model_name_or_path = source.lasting_name


def _require_unchanged(model: Any, weights: dict[str, nn.Parameter], tokens: list[int], spelt: str) -> None:
    """Refuse a base whose `weights` are not those in its files, as any loader would then silently give another model.

    A table may have grown by the rows of `tokens`, which the adapter holds. What transformers may convert as it
    loads is not compared: quantized and renamed weights, and stacked experts. `spelt` is how the user gets the base.
    """
    if not model.name_or_path:
        return
    origin = ModelSettings(model.name_or_path, revision=getattr(model.config, "_commit_hash", None), offline=True)
    for name, path in weight_files(origin).items():
        if name not in weights or is_quantized(weights[name]) or weights[name].ndim not in (1, 2):
            continue
        with safe_open(path, "pt") as file:
            rows, stored = file.get_slice(name).get_shape()[0], file.get_slice(name)[:ROWS_COMPARED]
        if stored.element_size() < 2:  # it was dequantized as it loaded
            continue
        live = weights[name].detach()
        casts = [stored.to(by).to(live.dtype) for by in (live.dtype, torch.bfloat16, torch.float16)]
        has_its_rows = len(live) >= rows and set(range(rows, len(live))) <= set(tokens)
        if not has_its_rows or not any(map(live[:ROWS_COMPARED].cpu().equal, casts)):
            raise InputError(
                f"the model's {name} is no longer that of {model.name_or_path}, so an adapter would fit no saved base. "
                f"Call {spelt}.save_pretrained(folder), save the tokenizer there too, and load the model from there"
            )
