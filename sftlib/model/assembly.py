"""Put a model together: the base, then its adapter and its fake quantization, as the settings ask."""

import importlib.util
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from sftlib.console import say, warn
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.distributed.parallel_layout import ParallelLayout, fill, whole
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.model import fingerprints, new_tokens, quantization, torch_versions
from sftlib.model.adapter_files import BaseNote, SavedAdapter
from sftlib.model.blocks import other_modalities
from sftlib.model.hub_kernels import import_bitsandbytes
from sftlib.model.loading import load_wrapper
from sftlib.model.mixed_precision import kept_in_fp32
from sftlib.model.rounding import to_dtype
from sftlib.model.source import ModelSource, is_peft_model
from sftlib.model.wrapper import DTYPES, ModelWrapper
from sftlib.settings.fields import as_flag
from sftlib.settings.model import DEFAULT_GRID, Grid, LoraSettings, Precision

_ONLY_FOR_LORA = ("lora_alpha", "lora_dropout", "lora_targets", "load_in_4bit")


def require_possible(source: ModelSource, settings: LoraSettings, *, sharded: bool) -> None:
    """Refuse settings that clash, before any weight is loaded."""
    if not is_peft_model(source.loaded) and not _uses_lora(source, settings):
        given = [name for name in _ONLY_FOR_LORA if getattr(settings, name)]
        if given:
            raise InputError(f"{as_flag(given[0])} applies only to LoRA; add --lora-r 16")
        if getattr(source.config, "quantization_config", None):
            raise InputError(f"{source.name} is quantized, so its weights cannot train; choose an unquantized model")
    if settings.load_in_4bit and sharded:
        raise InputError("--load-in-4bit cannot be sharded; use --strategy single or ddp")


@dataclass(frozen=True)
class AdapterPlan:
    """What a run decides as it makes its adapter. A resume takes it from the checkpoint."""

    tokens: list[int]  # whose rows of the embedding and the head train
    rounds_base: bool  # as in `BaseNote`


def for_training(
    source: ModelSource,
    settings: LoraSettings,
    data: TokenizedDataset,
    parallel: ParallelLayout,
    precision: Precision,
    seed: int,
    ranks: Ranks,
    resumed: AdapterPlan | None = None,
) -> ModelWrapper:
    """The model to train. All that trains is fp32, and a frozen base is in the precision that it computes in."""
    encoder = data.encoder
    vocabulary = len(encoder.tokenizer)
    if not _uses_lora(source, settings):
        wrapper = _for_full_tuning(source, parallel, precision, vocabulary)
    else:
        rounds_base = resumed.rounds_base if resumed else _rounds_base(source)
        wrapper, note = _frozen_base(source, settings, parallel, precision, ranks, vocabulary, rounds_base)
        tokens = _tokens_to_train(wrapper, settings, data, resumed)
        _put_adapter_on(wrapper, settings, seed, ranks, note, tokens)
        if wrapper.adapter.tokens:
            names = " ".join(encoder.tokenizer.convert_ids_to_tokens(wrapper.adapter.tokens))
            say(f"The adapter also trains the embeddings of tokens that the base has not learnt: {names}")
    if wrapper.model.config.model_type != source.config.model_type:
        say(f"transformers loads only the text model of {source.name}, so the rest does not train.")
    trained_for = source.adapter.note.grid if source.adapter else source.grid
    if trained_for and trained_for != settings.grid:
        warn(
            f"these weights were trained for 4-bit rounding, and this run does not round them to {trained_for}; "
            f"add --qat4 --qat-grid {trained_for} to go on so"
        )
    wrapper.grid = settings.grid
    return wrapper


def for_inference(
    source: ModelSource,
    vocabulary: int,
    parallel: ParallelLayout,
    precision: Precision,
    grid: Grid | None,
    ranks: Ranks,
) -> ModelWrapper:
    """The model as it was trained: with its adapter, and fake-quantized to `grid` or as in training."""
    grid = grid or source.grid
    if source.adapter:
        in_4bit = source.adapter.note.load_in_4bit and not grid and parallel.tensor_ranks == 1
        settings = LoraSettings(qat4=bool(grid), qat_grid=grid or DEFAULT_GRID, load_in_4bit=in_4bit)
        wrapper, note = _frozen_base(source, settings, parallel, precision, ranks, vocabulary, _rounds_base(source))
        _put_adapter_on(wrapper, settings, 0, ranks, note, [])
    elif source.is_finer_than_bf16 and precision == "bf16" and not grid:
        wrapper = load_wrapper(source, parallel, precision, vocabulary=vocabulary)
        _round_as_exported(wrapper.model)
        _cast_in_place(wrapper.model, torch.bfloat16)
    else:
        # Fake quantization must start from the saved values, and bf16 could not hold its results.
        dtype = torch.float32 if grid else DTYPES[precision]
        wrapper = load_wrapper(source, parallel, precision, dtype=dtype, vocabulary=vocabulary)
    if grid:
        quantization.round_in_place(wrapper.model, grid)
    return wrapper.eval()


def for_merging(source: ModelSource, vocabulary: int) -> ModelWrapper:
    """The base with its adapter, on the CPU and in fp32. A base that was published quantized is dequantized."""
    settings, cpu = LoraSettings(), ParallelLayout(torch.device("cpu"))
    is_quantized = bool(getattr(source.config, "quantization_config", None))
    assert source.adapter is not None
    was_in_4bit = is_quantized and source.adapter.note.load_in_4bit  # which its fingerprints depend on
    wrapper, note = _frozen_base(source, LoraSettings(load_in_4bit=was_in_4bit), cpu, "fp32", Ranks(), vocabulary)
    if is_quantized:
        try:
            wrapper.model.dequantize(torch.float32)
        except NotImplementedError:
            raise InputError(
                f"transformers cannot dequantize {source.name}, so nothing can be merged into it; serve the adapter as "
                "it is"
            ) from None
    _put_adapter_on(wrapper, settings, 0, Ranks(), note, [])
    return wrapper


def frozen_dtype(source: ModelSource, settings: LoraSettings, precision: Precision) -> torch.dtype:
    """The dtype of a base under an adapter. `--qat4` must start from the published values, as the export does."""
    if settings.qat4 and source.dtype != DTYPES[precision]:
        return torch.float32
    return DTYPES[precision]


def import_lora(name: str = "lora") -> ModuleType:
    """A module of this folder that needs peft, imported on first use as peft is slow to import."""
    import_bitsandbytes()
    return importlib.import_module(f"sftlib.model.{name}")


def require_quantized_base(wrapper: ModelWrapper, saved: SavedAdapter, ranks: Ranks) -> None:
    """Refuse a base that is not the one that a QLoRA adapter of sftlib 0.1.0 was trained on.

    Such an adapter's fingerprint is of the 4-bit codes made at the precision that it ran in. So where the live codes
    differ, the base is loaded again at each precision that it may have had.
    """
    stored = saved.note.fingerprints.get(fingerprints.QUANTIZED)
    if stored is None or wrapper.quantized_fingerprint in (None, stored):
        return
    for dtype in (torch.bfloat16, torch.float32):
        as_then = load_wrapper(wrapper.source, wrapper.parallel, "fp32", dtype=dtype, quantization=_nf4_config(dtype))
        if fingerprints.quantized_fingerprints(as_then, ranks)[fingerprints.QUANTIZED] == stored:
            return
        del as_then  # before the next copy loads
    raise saved.for_another_base(wrapper.source.name)


def _uses_lora(source: ModelSource, settings: LoraSettings) -> bool:
    return bool(settings.lora_r or source.adapter)


def _for_full_tuning(
    source: ModelSource, parallel: ParallelLayout, precision: Precision, vocabulary: int
) -> ModelWrapper:
    wrapper = load_wrapper(source, parallel, precision, vocabulary=vocabulary)
    if source.is_finer_than_bf16 and precision == "bf16":
        _round_as_exported(wrapper.model)
    if parallel.sharded:
        torch_versions.require_shardable(wrapper.model, parallel.data_ranks)
    if unused := other_modalities(wrapper.model):
        say(f"Text does not pass through {', '.join(unused)}, so these stay frozen.")
        for module in unused.values():
            module.requires_grad_(False)
    return wrapper


def _frozen_base(
    source: ModelSource,
    settings: LoraSettings,
    parallel: ParallelLayout,
    precision: Precision,
    ranks: Ranks,
    vocabulary: int,
    rounds_base: bool = False,
) -> tuple[ModelWrapper, BaseNote]:
    """Load the model that an adapter goes on. Gives it, and what the adapter is to note of it."""
    if settings.load_in_4bit and importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("--load-in-4bit needs bitsandbytes; install it with `pip install bitsandbytes`")
    import_bitsandbytes()
    load = partial(load_wrapper, source, parallel, precision, vocabulary=vocabulary)
    dtype = frozen_dtype(source, settings, precision)
    # fp16 drops the low bits of small weights, which the fingerprints must see.
    loaded_as = source.dtype if dtype == torch.float16 else dtype
    is_rounded = rounds_base and dtype == torch.bfloat16 and not settings.load_in_4bit
    if is_rounded:
        loaded_as = torch.float32
    if not settings.load_in_4bit:
        wrapper = load(dtype=loaded_as)
        found = fingerprints.fingerprints(wrapper, ranks, {})
    else:
        with fingerprints.checksums_before_quantizing() as unquantized:
            wrapper = load(dtype=loaded_as, quantization=_nf4_config(dtype))
        found = fingerprints.quantized_fingerprints(wrapper, ranks)
        if unquantized:  # it is empty for a base published in 4 bits, whose codes are the same at any precision
            wrapper.quantized_fingerprint = found[fingerprints.QUANTIZED]
            found = fingerprints.fingerprints(wrapper, ranks, unquantized)
    if is_rounded:
        _round_as_exported(wrapper.model)
    if dtype != loaded_as and not parallel.sharded:  # FSDP casts what it gathers
        _cast_in_place(wrapper.model, dtype)
    return wrapper, BaseNote(
        fingerprints=found,
        qat4=settings.qat4,
        load_in_4bit=settings.load_in_4bit,
        qat_grid=settings.qat_grid,
        rounds_base=rounds_base,
    )


def _rounds_base(source: ModelSource) -> bool:
    """A saved adapter gets the base that it was trained on."""
    return source.adapter.note.rounds_base if source.adapter else source.is_finer_than_bf16


def _round_as_exported(model: Any) -> None:
    """Give fp32 weights the bf16 values that an export would. For a sharded model, every rank must call this."""
    fp32_parts = kept_in_fp32(model, torch.bfloat16)
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not any(part in name for part in fp32_parts):
            fill(parameter, to_dtype(name, whole(parameter), torch.bfloat16))


def _cast_in_place(model: Any, dtype: torch.dtype) -> None:
    """Cast a frozen base to `dtype` a weight at a time, so that two whole copies are never held."""
    fp32_parts = kept_in_fp32(model, dtype)
    names_by_id: dict[int, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_by_id[id(parameter)].append(name)  # a tied weight has several
    for names in names_by_id.values():
        parameter = model.get_parameter(names[0])
        if quant_state := getattr(parameter, "quant_state", None):
            quant_state.dtype = dtype  # what bitsandbytes dequantizes to
        elif parameter.is_floating_point():
            needs_fp32 = any(part in names[0] for part in fp32_parts)
            new_dtype = torch.float32 if needs_fp32 else dtype
            cast = torch.nn.Parameter(parameter.detach().to(new_dtype))
            for name in names:
                path, _, own_name = name.rpartition(".")
                setattr(model.get_submodule(path), own_name, cast)


def _tokens_to_train(
    wrapper: ModelWrapper, settings: LoraSettings, data: TokenizedDataset, resumed: AdapterPlan | None
) -> list[int]:
    """Added tokens must train. Those that the base has never seen do wherever they can."""
    rows = wrapper.source.config.get_text_config().vocab_size
    added = new_tokens.added_tokens(data.encoder, rows)
    cannot = settings.qat4 or wrapper.parallel.tensor_ranks > 1 or import_lora().adapts_head(wrapper.model, settings)
    if cannot or wrapper.source.adapter:
        return [token for token in added if token >= rows]
    if resumed:
        return resumed.tokens
    return sorted({*added, *new_tokens.unseen_tokens(wrapper.model, data)})


def _put_adapter_on(
    wrapper: ModelWrapper, settings: LoraSettings, seed: int, ranks: Ranks, note: BaseNote, tokens: list[int]
) -> None:
    """The source's saved adapter, or else a new one."""
    if wrapper.source.adapter:
        require_quantized_base(wrapper, wrapper.source.adapter, ranks)
    keep_4bit_trainable(wrapper)
    import_lora().add_adapter(wrapper, settings, seed, note, tokens)
    if settings.qat4:
        _prepare_adapter_for_qat(wrapper, settings.qat_grid)


def keep_4bit_trainable(wrapper: ModelWrapper) -> None:
    """Or bitsandbytes repacks the weights at the first validation, for a CPU kernel that has no backward pass."""
    for layer in wrapper.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def _prepare_adapter_for_qat(wrapper: ModelWrapper, grid: Grid) -> None:
    """Each adapter is merged into its weight before that is fake-quantized, so the weight must be one that is."""
    rounded = quantization.rounded_parameters(wrapper.model, grid)
    for name in wrapper.adapter.layers:
        if f"{name}.base_layer.weight" not in rounded:
            raise InputError(
                f"4-bit rounding cannot take an adapter on {name}, which {grid} does not round by itself; leave it out"
            )
    quantization.pass_adapters_straight_through(list(wrapper.adapter.layers.values()))


def _nf4_config(dtype: torch.dtype) -> Any:
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
