"""Merge an adapter into its base, as a plain model folder. One process holds the whole model for this, in fp32."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sftlib.checkpoint import atomic, shards
from sftlib.checkpoint.conversion import Conversion
from sftlib.checkpoint.inheritance import Inheritance
from sftlib.checkpoint.model_files import as_published, published_rounding, untrained_weights, write_model_files
from sftlib.console import say
from sftlib.data.encoding import PromptFormat
from sftlib.model.assembly import for_merging
from sftlib.model.source import ModelSource
from sftlib.model.wrapper import ModelWrapper


@contextmanager
def merged(source: ModelSource, output: Path) -> Iterator[tuple[Path, Conversion, Inheritance]]:
    """A temporary folder near `output` with the merged fp32 model, and how to export that."""
    assert source.adapter is not None
    tokenizer = source.tokenizer()
    wrapper = _load_merged(source, len(tokenizer))
    model = wrapper.model
    keep_in_fp32 = sorted(model._keep_in_fp32_modules_strict or ())
    grid = source.adapter.note.grid
    rounded = published_rounding(model, grid) if grid else {}
    conversion = Conversion(
        dtype=source.dtype, own_dtypes=source.own_dtypes, keep_in_fp32=keep_in_fp32, rounded=rounded, grid=grid
    )
    inheritance = Inheritance.of(source.base_files, untrained_weights(model, source.base_files))
    with atomic.scratch(output) as folder:
        with atomic.writing(output):
            write_model_files(folder, wrapper, tokenizer, PromptFormat.load(source.adapter.folder))
            for shard in shards.split(wrapper.weights(), "model", 1, partial(as_published, model)):
                shard.write(folder)
            shards.write_index(folder)
        del wrapper, model  # before the export's check loads it again
        yield folder, conversion, inheritance


def _load_merged(source: ModelSource, vocabulary: int) -> ModelWrapper:
    """The base on the CPU, with the adapter added into its weights and peft's layers removed."""
    if getattr(source.config, "quantization_config", None):
        say(f"{source.name} is quantized, so the adapter is merged into the values that its codes stand for.")
    wrapper = for_merging(source, vocabulary)
    model = wrapper.model
    was_tied = bool(model.all_tied_weights_keys) and model.config.get_text_config().tie_word_embeddings
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    if any(hasattr(type(end), "get_delta_weight") for end in ends):  # LoRA on one of a tied pair changes only that
        embedding, head = (getattr(end, "base_layer", end) for end in ends)
        if head.weight is embedding.weight:
            head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # which is dealt with here
        wrapper.model = wrapper.adapter.peft_model.merge_and_unload()
    wrapper.adapter = None
    _settle_tie(wrapper.model, was_tied)
    return wrapper


def _settle_tie(model: Any, was_tied: bool) -> None:
    """A head stays tied to the embedding only if the adapter has left the two equal."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not was_tied:
        return
    is_tied = torch.equal(head.weight, embedding.weight)
    if is_tied:
        head.weight = embedding.weight
    else:
        model.all_tied_weights_keys = {}
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = is_tied
