"""The one way out for weights: a plain Hugging Face folder, made a file at a time and checked before it appears.

The conversion works on the files and builds no model, so it holds one file's tensors at a time on each rank.
"""

import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sftlib.checkpoint import atomic, layout, published, rounding_check, shards
from sftlib.checkpoint.conversion import Conversion
from sftlib.checkpoint.inheritance import Inheritance
from sftlib.checkpoint.locate import remember_base
from sftlib.checkpoint.manifest import MODEL_CARD, Files, Manifest, checksum_files
from sftlib.checkpoint.model_files import as_published
from sftlib.checkpoint.portable import as_bytes
from sftlib.checkpoint.untrained import Untrained
from sftlib.console import say, warn
from sftlib.distributed.parallel_layout import local, whole
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError, SftlibError
from sftlib.model.base_files import CONFIG
from sftlib.model.blocks import has_other_layers
from sftlib.model.loading import load_like
from sftlib.model.quantization import rounded
from sftlib.model.wrapper import ModelWrapper


@dataclass(frozen=True, kw_only=True)
class Export:
    source: Path  # a checkpoint or a model folder
    conversion: Conversion
    inheritance: Inheritance = field(default_factory=Inheritance)  # only rank 0 needs it
    card: str | None = None
    sample: rounding_check.Sample = field(default_factory=list)
    last_step: int | None = None  # of a run which has chosen the earlier `source` as its finished model
    trust_remote_code: bool = False


def export(
    job: Export,
    output: Path,
    check: Callable[[Path, Conversion], object],
    ranks: Ranks = Ranks(),
    make_room: Callable[[], None] = lambda: None,
) -> None:
    """Write `output`, which appears only once every rank has passed `check`, and rank 0 has called `make_room`.

    Every rank must call this. If 16 bits would lose some of the training, the export is in fp32, or is refused.
    """
    weights, conversion = layout.model_folder(job.source), job.conversion
    folder = ranks.run_on_rank0(lambda: atomic.staging_path(output))

    @atomic.writing(output)
    def publish() -> None:
        _manifest(job, files).write(folder)
        make_room()
        atomic.publish(output)

    try:
        files = _write(job, output, folder, ranks)
        check(folder, conversion)
        lost = None
        if conversion.rounds and not conversion.grid:
            measure = partial(rounding_check.measure, weights, folder, job.sample, job.trust_remote_code)
            lost = ranks.run_on_rank0(measure)
        if lost and lost.is_too_much:
            if conversion.is_asked_for:
                raise InputError(f"in that dtype the model has {lost}, so nothing was exported; use --dtype fp32")
            say("That is too much to lose, so the weights are saved in fp32.")
            job = replace(job, conversion=conversion.to(torch.float32))
            files = _write(job, output, folder, ranks)
            check(folder, job.conversion)
        ranks.run_on_rank0(publish)
    finally:
        if ranks.rank == 0:
            atomic.abandon(output)


def _write(job: Export, output: Path, folder: Path, ranks: Ranks) -> Files:
    """Fill the staging `folder`. Each rank converts its share of the weights' files."""
    inheritance, conversion = job.inheritance, job.conversion
    # A checkpoint of format 1 does not say which tensors its base keeps in another dtype.
    untrained, own_dtypes = ranks.run_on_rank0(lambda: (inheritance.untrained, inheritance.own_dtypes))
    conversion = replace(conversion, own_dtypes=conversion.own_dtypes or own_dtypes)

    @atomic.writing(output)
    def begin() -> Files:
        atomic.begin(output)
        published.copy_own_files(job.source, folder, job.card is not None, job.trust_remote_code)
        inheritance.rewrite_files(folder)
        if conversion.dtype:
            (folder / CONFIG).write_bytes(as_bytes(conversion.config(json.loads((folder / CONFIG).read_bytes()))))
        if base := published.make_ready(folder):
            remember_base(layout.model_folder(job.source), base)
        if inheritance.base and untrained.names:
            untrained.copy(inheritance.base, folder, conversion)
        if job.card is not None:
            (folder / MODEL_CARD).write_text(job.card, encoding="utf-8")
        return checksum_files(folder, folder.rglob("*"))

    @atomic.writing(output)
    def convert_own_files() -> Files:
        own = layout.weight_files(layout.model_folder(job.source))[ranks.rank :: ranks.size]
        return checksum_files(folder, [_convert(path, folder, conversion, untrained) for path in own])

    @atomic.writing(output)
    def write_index() -> Files:
        return checksum_files(folder, shards.write_index(folder))

    files = ranks.run_on_rank0(begin)
    for converted in ranks.run_on_all(convert_own_files):
        files |= converted
    return files | ranks.run_on_rank0(write_index)


def _convert(path: Path, folder: Path, conversion: Conversion, untrained: Untrained) -> Path:
    converted = {untrained.prefix + name: conversion(name, tensor) for name, tensor in shards.read_tensors(path)}
    target = folder / path.name
    if untrained.names and path.name == "model.safetensors":  # beside which transformers would read no index
        target = folder / "model-00001-of-00001.safetensors"
    shards.write_tensors(target, converted)
    return target


def _manifest(job: Export, files: Files) -> Manifest:
    conversion = job.conversion
    step = Manifest.read(job.source).step if (job.source / layout.MANIFEST).exists() else None
    facts: dict[str, Any] = {"on_grid": conversion.grid is not None, "on_base_files": True}
    if conversion.precision:
        facts["precision"] = conversion.precision
    if conversion.grid:
        facts["qat_grid"] = conversion.grid
    if job.last_step not in (None, step):
        facts["last_step"] = job.last_step
    return Manifest(kind="export", step=step, run=facts, files=files)


def export_live(
    checkpoint: Path,
    output: Path,
    wrapper: ModelWrapper,
    ranks: Ranks,
    make_room: Callable[[], None] = lambda: None,
    **fields: Any,
) -> None:
    """Export the checkpoint of a live model, and check it against that. For LoRA it is the adapter, as it is.

    `fields` are those of `Export`.
    """
    settings = wrapper.source.settings
    found = [Inheritance()]

    def inherit() -> None:
        base = wrapper.source.base_files
        found.append(Inheritance.of_saved(checkpoint, settings, base))
        if base and "auto_map" in base.json(CONFIG):
            published.name_left_out(base.other_code)

    if not wrapper.adapter:
        ranks.run_on_rank0(inherit)
    conversion = Conversion() if wrapper.adapter else Conversion.of(checkpoint).to(None)
    trusts = settings.trust_remote_code
    job = Export(source=checkpoint, conversion=conversion, inheritance=found[-1], trust_remote_code=trusts, **fields)
    export(job, output, partial(_compare_with_live, wrapper, ranks, output), ranks, make_room)


def _compare_with_live(wrapper: ModelWrapper, ranks: Ranks, output: Path, folder: Path, conversion: Conversion) -> None:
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

    def compare() -> None:
        for name, tensor in live.items():
            if not _is_rounding_of(local(saved[name]), local(tensor), conversion):
                raise SftlibError(f"the exported {name} differs from the trained one; the last checkpoint is whole")

    # `rounded` works in place, so meanwhile `live` holds the fake-quantized values too.
    with rounded(wrapper.model, conversion.grid) if conversion.grid else nullcontext():
        ranks.run_on_all(compare)


def _is_rounding_of(loaded: torch.Tensor, trained: torch.Tensor, conversion: Conversion) -> bool:
    """transformers loads some tensors in fp32 whatever the file has, so either cast may be the one that was made."""
    if any(torch.equal(loaded, trained.to(cast).to(loaded)) for cast in (loaded.dtype, conversion.dtype)):
        return True
    if not conversion.rounds and not conversion.own_dtypes:
        return False
    # Stochastic rounding gives one of a value's two neighbours, so the next step towards the value passes it.
    dtypes = {conversion.dtype, *(getattr(torch, dtype) for dtype in conversion.own_dtypes.values())}
    trained = trained.to(loaded.device)
    for rounded_to in [loaded.to(dtype) for dtype in dtypes if dtype]:
        is_below = rounded_to < trained
        beyond = rounded_to.nextafter(torch.where(is_below, torch.inf, -torch.inf).to(rounded_to.dtype))
        if torch.where(is_below, beyond > trained, (beyond < trained) | (rounded_to == trained)).all():
            return True
    return False
