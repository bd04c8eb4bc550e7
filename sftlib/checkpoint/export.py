"""The one way out for weights: a plain Hugging Face folder, made a file at a time and checked before it appears.

The conversion works on saved files and builds no model, so it holds one file's tensors at a time on each rank. A model
that is only in memory, such as a merged adapter, is first saved as a checkpoint with no optimizer.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from sftlib.checkpoint import atomic, layout, shards
from sftlib.checkpoint.conversion import Conversion
from sftlib.checkpoint.inheritance import Inheritance
from sftlib.checkpoint.locate import base_of
from sftlib.checkpoint.store import Draft, Manifest
from sftlib.checkpoint.verify import Sample, load_plain, loses_too_much
from sftlib.checkpoint.writer import CheckpointWriter, LiveState, as_published
from sftlib.console import say
from sftlib.data.encoding import PromptFormat
from sftlib.distributed.parallel_layout import local, whole
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError, SftlibError
from sftlib.model.adapter_files import is_adapter
from sftlib.model.assembly import for_merging
from sftlib.model.base_files import CONFIG
from sftlib.model.blocks import has_other_layers
from sftlib.model.loading import load_like
from sftlib.model.quantization import rounded
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import ModelSettings

STOCK_CONFIG = "stock_config.json"  # in place of config.json, for a model that it would not build


def export(
    source: Path,
    output: Path,
    model: ModelWrapper | ModelSettings,
    ranks: Ranks = Ranks(),
    make_room: Callable[[], None] = lambda: None,
    *,
    card: str | None,
    sample: Sample,
    dtype: torch.dtype | None = None,
    last_step: int | None = None,
) -> None:
    """Write the checkpoint or model folder `source` as `output`, with all ranks. An adapter stays an adapter.

    `model` is the live one with the same weights, to compare the result with, or else says how to load the result.
    That appears only after this check, and after rank 0 has called `make_room`. If 16 bits would lose training on the
    `sample`, it is in fp32, or a `dtype` that was asked for is refused. `last_step` is that of a run which has chosen
    the earlier `source` as its finished model.
    """
    live, settings = (model, model.source.settings) if isinstance(model, ModelWrapper) else (None, model)
    weights, trusts = layout.model_folder(source), settings.trust_remote_code
    inheritance = Inheritance(source, settings, live.source.base_files if live else None)
    untrained, base_dtypes = ranks.run_on_rank0(inheritance.find_base)
    conversion = Conversion() if is_adapter(weights) else Conversion.of(source).to(dtype)
    conversion = replace(conversion, own_dtypes=conversion.own_dtypes or base_dtypes)  # which format 1 did not keep
    is_stock = not live or bool(live.adapter) or live.source.loaded is None or not has_other_layers(live.model)

    def write_files(folder: Path) -> Iterator[Path]:
        inheritance.write(folder, conversion, card if is_stock else None)
        if not is_stock:  # so that no program loads it without those layers, and takes that for the trained model
            (folder / CONFIG).rename(folder / STOCK_CONFIG)
        return folder.rglob("*")

    def write_weights(folder: Path) -> Iterator[Path]:
        for path in layout.weight_files(weights)[ranks.rank :: ranks.size]:
            converted = {untrained.prefix + name: conversion(name, value) for name, value in shards.read_tensors(path)}
            is_one_of_several = untrained.names and path.name == "model.safetensors"  # a name that hides the index
            name = "model-00001-of-00001.safetensors" if is_one_of_several else path.name
            yield shards.write_tensors(folder / name, converted)

    def checked_draft() -> Draft:
        draft = Draft(output, ranks)
        draft.write_on_rank0(write_files)
        draft.write(write_weights)
        draft.write_on_rank0(shards.write_index)
        if live:
            _require_same_weights(live, draft, conversion, is_stock)
        else:
            load_plain(draft.folder, trusts)
        return draft

    try:
        draft = checked_draft()
        is_measured = conversion.rounds and not conversion.grid and is_stock
        if is_measured and ranks.run_on_rank0(lambda: loses_too_much(weights, draft.folder, sample, trusts)):
            if dtype:
                raise InputError("that dtype loses too much of the training, so nothing was exported; use --dtype fp32")
            say("That is too much to lose, so the weights are saved in fp32.")
            conversion = conversion.to(torch.float32)
            draft = checked_draft()
        ranks.run_on_rank0(atomic.writing(output)(make_room))
        draft.publish(_manifest(source, conversion, last_step))
    finally:
        if ranks.rank == 0:
            atomic.abandon(output)
    if not is_stock:
        say(
            f"The model has layers of your own, so {output} has its config as {STOCK_CONFIG}, and from_pretrained "
            "refuses it. Build the model as before, and load the weights there into it."
        )


def _manifest(source: Path, conversion: Conversion, last_step: int | None) -> Manifest:
    saved = Manifest.find(source) or Manifest(kind="export", step=None)
    facts = conversion.facts() | {"on_base_files": True, "starts": saved.run.get("starts", {})}
    if last_step not in (None, saved.step):
        facts["last_step"] = last_step
    return Manifest(kind="export", step=saved.step, run=facts)


def _require_same_weights(live: ModelWrapper, draft: Draft, conversion: Conversion, is_stock: bool) -> None:
    if live.adapter:
        trained, saved = live.adapter.as_saved(live.weights()), dict(shards.read_tensors(draft.folder))
    elif is_stock:
        trained = live.weights()
        saved = load_like(live, draft.folder, conversion.dtype or torch.float32, own_config=True).weights()
    else:
        trained = as_published(live.model, {name: whole(tensor) for name, tensor in live.weights().items()})
        saved = dict(shards.read_tensors(draft.folder))

    def compare() -> None:
        for name, tensor in trained.items():
            if not _is_rounding_of(local(saved[name]), local(tensor), conversion):
                raise SftlibError(f"the exported {name} differs from the trained one; the last checkpoint is whole")

    # `rounded` works in place, so meanwhile `trained` holds the fake-quantized values too.
    with rounded(live.model, conversion.grid) if conversion.grid and conversion.rounded else nullcontext():
        draft.ranks.run_on_all(compare)


def _is_rounding_of(loaded: Tensor, trained: Tensor, conversion: Conversion) -> bool:
    """transformers loads some tensors in fp32 whatever the file has, so either cast may be the one that was made."""
    if any(torch.equal(loaded, trained.to(cast).to(loaded)) for cast in (loaded.dtype, conversion.dtype)):
        return True
    if conversion.dtype is None or not (conversion.rounds or conversion.own_dtypes):
        return False
    # Stochastic rounding gives one of a value's two neighbours, which is under one step away.
    dtypes = [conversion.dtype, *(getattr(torch, name) for name in conversion.own_dtypes.values())]
    step = max(map(torch.finfo, dtypes), key=lambda limits: limits.eps)
    return torch.allclose(loaded.float(), trained.to(loaded.device).float(), step.eps, step.eps * step.smallest_normal)


@contextmanager
def merged(source: Path, output: Path, settings: ModelSettings) -> Iterator[Path]:
    """Give `source` or, for an adapter, a temporary checkpoint near `output` of its base with it added in."""
    adapter = layout.model_folder(source)
    if not is_adapter(adapter):
        yield source
        return
    base = base_of(adapter, settings)
    if base.is_quantized:
        say(f"{base.name} is quantized, so the adapter is merged into the values that its codes stand for.")
    tokenizer = base.tokenizer()
    state = LiveState(
        wrapper=_merge(for_merging(base, len(tokenizer))),  # one process holds the whole model for this, in fp32
        optimizer=None,
        tokenizer=tokenizer,
        prompt_format=PromptFormat.load(adapter),
        model_settings={"qat_grid": base.grid},
        run_config="{}",
    )
    with atomic.scratch(output) as folder:
        CheckpointWriter(Ranks()).save(folder / "merged", state, {}, Manifest(kind="checkpoint", step=None))
        del state  # before the export's check loads the model again
        yield folder / "merged"


def _merge(wrapper: ModelWrapper) -> ModelWrapper:
    """Add the adapter into the weights. A head stays tied to the embedding only if that leaves the two equal."""
    model = wrapper.model
    was_tied = bool(model.all_tied_weights_keys) and model.config.get_text_config().tie_word_embeddings
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    if any(hasattr(type(end), "get_delta_weight") for end in ends):  # LoRA on one of a tied pair changes only that
        embedding, head = (getattr(end, "base_layer", end) for end in ends)
        if head.weight is embedding.weight:
            head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # which is dealt with here
        model = wrapper.adapter.peft_model.merge_and_unload()
    wrapper.model, wrapper.adapter, wrapper.grid = model, None, wrapper.source.grid
    if was_tied:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        is_tied = torch.equal(head.weight, embedding.weight)
        if is_tied:
            head.weight = embedding.weight
        else:
            model.all_tied_weights_keys = {}
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
    return wrapper
