"""A plain Hugging Face model folder from a checkpoint, made a file at a time and checked by loading it.

The conversion works on the files and builds no model, so it holds one file's tensors at a time on each rank.
"""

import json
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from sftlib.checkpoint import atomic, layout, shards, store
from sftlib.checkpoint.conversion import Conversion
from sftlib.checkpoint.inheritance import Inheritance
from sftlib.checkpoint.manifest import Files, Manifest, checksum_files
from sftlib.checkpoint.model_files import as_published
from sftlib.checkpoint.portable import as_bytes
from sftlib.checkpoint.untrained import Untrained
from sftlib.console import warn
from sftlib.distributed.parallel_layout import local, whole
from sftlib.distributed.ranks import Ranks
from sftlib.errors import SftlibError
from sftlib.model.base_files import CONFIG
from sftlib.model.changes import has_other_layers
from sftlib.model.loading import load_like
from sftlib.model.quantization import rounded
from sftlib.model.wrapper import ModelWrapper
from sftlib.paths import can_copy


def export(
    source: Path,
    output: Path,
    conversion: Conversion,
    check: Callable[[Path], object],
    ranks: Ranks = Ranks(),
    extras: dict[str, str] | None = None,
    last_step: int | None = None,
    inheritance: Inheritance = Inheritance(),
) -> None:
    """Write the checkpoint or model folder `source` to `output`, which appears only once every rank has passed `check`.

    Every rank must call this, and converts its share of the weights' files. `extras` are further text files, by name.
    `last_step` is that of a run which has chosen the earlier `source` as its finished model.
    """
    weights = layout.model_folder(source)
    untrained = ranks.run_on_rank0(lambda: inheritance.untrained)
    step = None
    if (source / layout.MANIFEST).exists():
        step = Manifest.read(source).step
    folder = ranks.run_on_rank0(lambda: atomic.staging_path(output))
    facts: dict[str, Any] = {"on_grid": conversion.grid is not None, "on_base_files": True}
    if conversion.grid:
        facts["qat_grid"] = conversion.grid
    if last_step not in (None, step):
        facts["last_step"] = last_step

    @atomic.writing(output)
    def begin() -> Files:
        atomic.begin(output)
        _copy_all_but_weights(weights, folder)
        inheritance.rewrite_files(folder)
        if conversion.dtype:
            (folder / CONFIG).write_bytes(as_bytes(conversion.config(json.loads((folder / CONFIG).read_bytes()))))
        if inheritance.base and inheritance.untrained.names:
            inheritance.untrained.copy(inheritance.base, folder, conversion)
        for name, text in (extras or {}).items():
            (folder / name).write_text(text, encoding="utf-8")
        return checksum_files(folder, folder.rglob("*"))

    @atomic.writing(output)
    def convert_own_files() -> Files:
        own = sorted(weights.glob("*.safetensors"))[ranks.rank :: ranks.size]
        return checksum_files(folder, [_convert(path, folder, conversion, untrained) for path in own])

    @atomic.writing(output)
    def write_index() -> Files:
        return checksum_files(folder, shards.write_index(folder))

    @atomic.writing(output)
    def publish() -> None:
        store.publish(output, Manifest(kind="export", step=step, run=facts, files=files))

    try:
        files = ranks.run_on_rank0(begin)
        for converted in ranks.run_on_all(convert_own_files):
            files |= converted
        files |= ranks.run_on_rank0(write_index)
        check(folder)
        ranks.run_on_rank0(publish)
    finally:
        if ranks.rank == 0:
            atomic.abandon(output)


def export_final(
    checkpoint: Path, output: Path, wrapper: ModelWrapper, ranks: Ranks, extras: dict[str, str], last_step: int
) -> None:
    """Export a live run's finished model, and check it against the live one. For LoRA that is the adapter, as it is."""
    conversion = Conversion() if wrapper.adapter else Conversion.of(checkpoint).to(None)
    found = [Inheritance()]  # only rank 0 needs it, and reads the base for it
    if not wrapper.adapter:
        ranks.run_on_rank0(lambda: found.append(Inheritance.of_live(checkpoint, wrapper.source.base_files)))

    def check(folder: Path) -> None:
        if wrapper.adapter:
            live = wrapper.adapter.as_saved(wrapper.weights())
            saved = dict(shards.read_folder(folder))
        elif wrapper.source.loaded is not None and has_other_layers(wrapper.model):
            warn(
                f"the model has other layers than a {type(wrapper.model).__name__}, which from_pretrained will not "
                f"build; build it as before, and load the weights in {output} into it"
            )
            live = as_published(wrapper.model, {name: whole(own) for name, own in wrapper.weights().items()})
            saved = dict(shards.read_folder(folder))
        else:
            assert conversion.dtype is not None
            live = wrapper.weights()
            saved = load_like(wrapper, folder, conversion.dtype, own_config=True).weights()
        # `rounded` works in place, so meanwhile `live` holds the fake-quantized values too.
        as_exported = rounded(wrapper.model, conversion.grid) if conversion.grid else nullcontext()
        with as_exported:
            ranks.run_on_all(lambda: _require_equal(live, saved, conversion.dtype))

    export(checkpoint, output, conversion, check, ranks, extras, last_step, found[-1])


def _require_equal(live: shards.Tensors, saved: shards.Tensors, dtype: torch.dtype | None) -> None:
    for name, tensor in live.items():
        trained = local(tensor)
        loaded = local(saved[name])
        # transformers loads some tensors in fp32 whatever the file has, so either cast may be the one that was made.
        casts = (loaded.dtype, dtype)
        if not any(torch.equal(loaded, trained.to(cast).to(loaded)) for cast in casts):
            raise SftlibError(f"the exported {name} differs from the trained one; the last checkpoint is whole")


def _copy_all_but_weights(source: Path, folder: Path) -> None:
    """The config, the tokenizer and the like. The weights' index and the manifest are made anew."""
    for path in [*source.iterdir(), *source.glob("additional_chat_templates/*")]:
        is_made_anew = ".safetensors" in path.name or path.name == layout.MANIFEST
        if path.is_file() and not is_made_anew and can_copy(path, source):
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _convert(path: Path, folder: Path, conversion: Conversion, untrained: Untrained) -> Path:
    converted = {untrained.prefix + name: conversion(name, tensor) for name, tensor in shards.read_tensors(path)}
    target = folder / path.name
    if untrained.names and path.name == "model.safetensors":  # beside which transformers would read no index
        target = folder / "model-00001-of-00001.safetensors"
    shards.write_tensors(target, converted)
    return target
