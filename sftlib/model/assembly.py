"""Put a model together from its name: the base, then its adapter and its fake quantization, as the settings ask."""

import importlib.util
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

import torch
from transformers import BitsAndBytesConfig

from sftlib.console import say, warn
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.distributed.parallel_layout import ParallelLayout
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.model import fingerprints, patches, quantization, sharding
from sftlib.model.adapter_files import BaseNote, SavedAdapter
from sftlib.model.blocks import freeze_other_modalities
from sftlib.model.loading import load_wrapper
from sftlib.model.new_tokens import unseen_tokens
from sftlib.model.precision import cast_in_place, round_as_exported
from sftlib.model.source import ModelSource, is_peft_model
from sftlib.model.wrapper import DTYPES, ModelWrapper
from sftlib.settings.fields import as_flag
from sftlib.settings.model import DEFAULT_GRID, Grid, LoraSettings, Precision


def require_possible(source: ModelSource, settings: LoraSettings, *, sharded: bool) -> None:
    """Refuse settings that clash, before any weight is loaded."""
    if not (settings.lora_r or source.adapter or is_peft_model(source.loaded)):
        for name in ("lora_alpha", "lora_dropout", "lora_targets", "load_in_4bit"):
            if getattr(settings, name):
                raise InputError(f"{as_flag(name)} applies only to LoRA; add --lora-r 16")
        if source.is_quantized:
            raise InputError(f"{source.name} is quantized, so its weights cannot train; choose an unquantized model")
    if settings.load_in_4bit and sharded:
        raise InputError("--load-in-4bit cannot be sharded; use --strategy single or ddp")


@dataclass(frozen=True)
class AdapterPlan:
    """What a run decides as it makes its adapter. A resume takes it from the checkpoint."""

    tokens: list[int]  # whose rows of the embedding and the head train
    rounds_base: bool  # as in `BaseNote`
    alpha: float | None = None
    adapts_experts: bool = False  # whether stacked experts have adapters, as format 1 gave them beside shared ones

    def applied_to(self, settings: LoraSettings) -> LoraSettings:
        return replace(settings, lora_alpha=settings.lora_alpha or self.alpha)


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
    tokenizer, saved = data.encoder.tokenizer, source.adapter
    if settings.init_adapter and not resumed:
        _require_named_base(source)
    if settings.lora_r or saved:
        rounds_base = saved.note.rounds_base if saved else source.is_finer_than_bf16
        if resumed:
            rounds_base = resumed.rounds_base
            settings = resumed.applied_to(settings)
        wrapper, note = _frozen_base(source, settings, parallel, precision, ranks, len(tokenizer), rounds_base)
        tokens = _tokens_to_train(wrapper, settings, data, resumed)
        import_lora().add_adapter(wrapper, settings, note, seed, tokens, bool(resumed and resumed.adapts_experts))
        if wrapper.adapter.tokens:
            names = " ".join(tokenizer.convert_ids_to_tokens(wrapper.adapter.tokens))
            say(f"The adapter also trains the embeddings of tokens that the base has not learnt: {names}")
    else:
        wrapper = load_wrapper(source, parallel, precision, vocabulary=len(tokenizer))
        if source.is_finer_than_bf16 and precision == "bf16":
            round_as_exported(wrapper.model)
        sharding.require_shardable(wrapper)
        if unused := freeze_other_modalities(wrapper.model):
            say(f"Text does not pass through {', '.join(unused)}, so these stay frozen.")
    if wrapper.model.config.model_type != source.config.model_type:
        say(f"transformers loads only the text model of {source.name}, so the rest does not train.")
    trained_for = saved.note.grid if saved else source.grid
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
        then = source.adapter.note
        in_4bit = then.load_in_4bit and not grid and parallel.tensor_ranks == 1 and not parallel.sharded
        settings = LoraSettings(qat4=bool(grid), qat_grid=grid or DEFAULT_GRID, load_in_4bit=in_4bit)
        wrapper, note = _frozen_base(source, settings, parallel, precision, ranks, vocabulary, then.rounds_base)
        import_lora().add_adapter(wrapper, settings, note)
    elif source.is_finer_than_bf16 and precision == "bf16" and not grid:
        wrapper = load_wrapper(source, parallel, precision, vocabulary=vocabulary)
        round_as_exported(wrapper.model)
        if not parallel.sharded:  # FSDP casts what it gathers
            cast_in_place(wrapper.model, torch.bfloat16)
    else:
        # Fake quantization must start from the saved values, and bf16 could not hold its results.
        dtype = torch.float32 if grid else DTYPES[precision]
        wrapper = load_wrapper(source, parallel, precision, dtype=dtype, vocabulary=vocabulary)
    if grid:
        quantization.round_in_place(wrapper.model, grid)
    return wrapper.eval()


def for_merging(source: ModelSource, vocabulary: int) -> ModelWrapper:
    """The base with its adapter, on the CPU and in fp32. A base that was published quantized is dequantized."""
    assert source.adapter is not None
    settings = LoraSettings(load_in_4bit=source.is_quantized and source.adapter.note.load_in_4bit)  # for fingerprints
    cpu = ParallelLayout(torch.device("cpu"))
    wrapper, note = _frozen_base(source, settings, cpu, "fp32", Ranks(), vocabulary, rounds_base=False)
    if source.is_quantized:
        try:
            wrapper.model.dequantize(torch.float32)
        except NotImplementedError:
            raise InputError(f"transformers cannot dequantize {source.name}; serve the adapter unmerged") from None
    import_lora().add_adapter(wrapper, settings, note)
    return wrapper


def frozen_dtype(source: ModelSource, settings: LoraSettings, precision: Precision) -> torch.dtype:
    """The dtype of a base under an adapter. `--qat4` must start from the published values, as the export does."""
    if settings.qat4 and source.dtype != DTYPES[precision]:
        return torch.float32
    return DTYPES[precision]


def import_lora() -> ModuleType:
    """The module `lora`, which is imported on first use as peft is slow to import."""
    patches.import_bitsandbytes()
    return importlib.import_module("sftlib.model.lora")


def _frozen_base(
    source: ModelSource,
    settings: LoraSettings,
    parallel: ParallelLayout,
    precision: Precision,
    ranks: Ranks,
    vocabulary: int,
    rounds_base: bool,
) -> tuple[ModelWrapper, BaseNote]:
    """Load the model that an adapter goes on. Gives it, and what the adapter is to note of it."""
    in_4bit = settings.load_in_4bit
    if in_4bit and importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("--load-in-4bit needs bitsandbytes; install it with `pip install bitsandbytes`")
    patches.import_bitsandbytes()
    dtype = loaded_as = frozen_dtype(source, settings, precision)
    is_rounded = rounds_base and dtype == torch.bfloat16 and not in_4bit
    if is_rounded:
        loaded_as = torch.float32
    elif dtype == torch.float16:  # which drops the low bits of small weights, and the fingerprints must see those
        loaded_as = source.dtype

    unquantized: dict[str, str] = {}  # it stays empty for a base that was published in 4 bits

    def see(name: str, weight: torch.Tensor) -> None:
        unquantized[name] = fingerprints.checksum(weight)

    with patches.before_quantizing(see) if in_4bit else nullcontext():
        nf4 = _nf4_config(dtype) if in_4bit else None
        wrapper = load_wrapper(source, parallel, precision, dtype=loaded_as, vocabulary=vocabulary, quantization=nf4)
    found = fingerprints.of_model(wrapper, ranks, fingerprints.QUANTIZED if in_4bit else fingerprints.WEIGHTS, {})
    if unquantized:
        wrapper.quantized_fingerprint = found[fingerprints.QUANTIZED]
        found = fingerprints.of_model(wrapper, ranks, fingerprints.WEIGHTS, unquantized)
    if source.adapter:
        source.adapter.require_base(source.name, found)
        require_quantized_base(wrapper, source.adapter, ranks)

    if is_rounded:
        round_as_exported(wrapper.model)
    if dtype != loaded_as and not parallel.sharded:  # FSDP casts what it gathers
        cast_in_place(wrapper.model, dtype)
    quantization.keep_4bit_trainable(wrapper.model)
    return wrapper, BaseNote(
        fingerprints=found,
        qat4=settings.qat4,
        load_in_4bit=in_4bit,
        qat_grid=settings.qat_grid,
        rounds_base=rounds_base,
    )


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
        if fingerprints.of_model(as_then, ranks, fingerprints.QUANTIZED, {})[fingerprints.QUANTIZED] == stored:
            return
        del as_then  # before the next copy loads
    raise saved.for_another_base(wrapper.source.name)


def _require_named_base(source: ModelSource) -> None:
    """Refuse an `--init-adapter` that names another base. Without fingerprints, nothing else would show the mistake."""
    saved = source.adapter
    if saved and saved.base and not saved.note.fingerprints and Path(saved.base).name != Path(source.name).name:
        raise InputError(
            f"{saved.folder} names {saved.base} as its base, not {source.name}; give --model {saved.base}. If the two "
            f"are the same model, give --model {saved.folder} --base-model {source.name} without --init-adapter"
        )


def _tokens_to_train(
    wrapper: ModelWrapper, settings: LoraSettings, data: TokenizedDataset, resumed: AdapterPlan | None
) -> list[int]:
    """Tokens that the base has no row for must train. Others that it has not learnt do wherever they can."""
    without_rows = range(wrapper.source.config.get_text_config().vocab_size, len(data.encoder.tokenizer))
    cannot = settings.qat4 or wrapper.parallel.tensor_ranks > 1 or import_lora().adapts_head(wrapper.model, settings)
    if cannot or wrapper.source.adapter:
        return list(without_rows)
    if resumed:
        return resumed.tokens
    return sorted({*without_rows, *data.encoder.added_token_ids, *unseen_tokens(wrapper.model, data)})


def _nf4_config(dtype: torch.dtype) -> BitsAndBytesConfig:
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
