"""Find the weights that a path or a name means, be it a model, an adapter, a checkpoint or a run."""

import contextlib
import json
import os
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache

from sftlib.checkpoint import atomic, layout, store
from sftlib.checkpoint.metrics import Validations, read_metrics
from sftlib.checkpoint.record import RunRecord
from sftlib.checkpoint.store import Damaged, Manifest, read_verified
from sftlib.console import warn
from sftlib.data.corpus.cache import cache_folder
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.hashing import file_checksum
from sftlib.model import adapter_files
from sftlib.model.adapter_files import SavedAdapter, is_adapter
from sftlib.model.source import ModelSource, open_model
from sftlib.settings.model import ModelSettings


def newest_whole(run: Path, ranks: Ranks = Ranks()) -> Path | None:
    """Give the newest checkpoint that matches its manifest, or None if the run has none. If all are damaged, raise."""
    checkpoints = ranks.run_on_rank0(lambda: layout.checkpoints(run))  # so that all ranks check the same ones
    problems = []
    for path in reversed(checkpoints.values()):
        try:
            read_verified(path, ranks)
        except Damaged as problem:
            problems.append(str(problem))
            continue
        for passed_over in problems:
            warn(f"{passed_over}; falling back to {path.name}")
        return path
    if problems:
        raise Damaged(
            f"no checkpoint in {run} is whole, and nothing was deleted: {'; '.join(problems)}. "
            "Restore one from a copy, or start again in another --ckpt-folder"
        )
    return None


def _saved_model(path: Path, wants_fp32: bool = False) -> Path:
    """Give the checked checkpoint, or the model's folder, that a local path stands for.

    A run stands for its finished model, or else for its newest checkpoint. Whoever `wants_fp32` gets the checkpoint
    that the finished model was made from.
    """
    path = layout.enclosing_checkpoint(path)
    run = path.parent if path.name == layout.FINAL else path
    final = store.standing_final(run)
    is_early = final is not None and final.step != final.last_step
    if layout.is_run(run) and not is_early and (record := RunRecord.of_run(run)):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # a model serves without its run's files
            if better := Validations.of_run(record, read_metrics(run)).better_than_last(run):
                warn(f"{path} gives the run's last model. {better}")

    if layout.is_run(path) and not (path / "config.json").exists():
        if final and not wants_fp32:
            return path / layout.FINAL
        if not is_early and (newest := newest_whole(path)):
            return newest
        if final is None:
            raise InputError(f"{path} has no checkpoint and no finished model; train it further first")
        path = layout.checkpoints(path).get(final.step or 0, path / layout.FINAL)
    if layout.is_checkpoint(path) or (wants_fp32 and (path / layout.MANIFEST).exists()):
        read_verified(path)
    return path


def exportable(path: Path) -> Path:
    """Give the checked folder to export from."""
    source = _saved_model(path, wants_fp32=True)
    weights = layout.model_folder(source)
    has_config = (weights / "config.json").is_file() or is_adapter(weights)
    if not has_config or not layout.weight_files(weights):
        raise InputError(f"{path} holds no model in safetensors; give a run's folder, a checkpoint or a model folder")
    return source


def find_model(settings: ModelSettings, adapter: str | None = None) -> ModelSource:
    """Find the model that `settings` name, with an `adapter` to put on it. If they name an adapter, it is its base."""
    saved = _local_copy(settings.model, settings)
    if settings.revision and not Path(settings.model).expanduser().is_dir():
        if saved:  # a hub adapter that has this revision itself
            settings = replace(settings, revision=None)
        elif not _is_cached_model(settings.model, settings.revision):  # it may be the revision of an adapter's base
            saved = _local_copy(settings.model, replace(settings, revision=None))
    folder = layout.model_folder(saved) if saved else None
    if folder and is_adapter(folder):
        if adapter:
            raise InputError(f"--model {settings.model} is an adapter already; give its base, or drop --init-adapter")
        return base_of(folder, settings)
    if settings.base_model:
        raise InputError(f"--base-model goes with an adapter, and {settings.model} is none; leave it out")
    source = open_model(replace(settings, model=str(folder)) if folder else settings)
    if saved:
        source = _as_trained(source, saved)
    if adapter:
        found = _local_copy(adapter, replace(settings, revision=None))  # as the revision is the base's
        if not found or not is_adapter(layout.model_folder(found)):
            raise InputError(f"--init-adapter {adapter} has no {adapter_files.CONFIG}; give an adapter or a LoRA run")
        source = replace(source, adapter=SavedAdapter.open(layout.model_folder(found)))
    return source


def require_whole_weights(source: ModelSource, ranks: Ranks) -> None:
    """Check an export's weights before they load. Its other files are the user's to edit. Every rank must call this."""
    for folder in [Path(source.name), *([source.adapter.folder] if source.adapter else [])]:
        manifest = ranks.run_on_rank0(partial(Manifest.find, folder))
        if manifest is None:
            continue
        weights = [name for name in manifest.files if name.endswith(".safetensors")]
        try:
            store.require_as_written(folder, manifest, weights, ranks)
        except Damaged as error:
            remedy = "Copy or export it again"
            if folder.name == layout.FINAL and layout.checkpoints(folder.parent):
                remedy = f"`sftlib train --ckpt-folder {shlex.quote(str(folder.parent))} --auto-resume` writes it anew"
            raise Damaged(
                f"{error}. {remedy}. If you changed it on purpose, use a copy of the folder without {layout.MANIFEST}"
            ) from None


def _as_trained(source: ModelSource, saved: Path) -> ModelSource:
    """Add what sftlib knows of weights that it has saved."""
    if layout.is_checkpoint(saved):
        from sftlib.checkpoint.conversion import Conversion  # with torch, which `sftlib data` otherwise does without

        conversion = Conversion.of(saved)
        source.config.dtype = conversion.dtype  # not the masters' fp32
        source = replace(source, checkpoint=saved, grid=conversion.grid, known_dtypes=conversion.own_dtypes)
        return replace(source, is_finer_than_bf16=conversion.precision != "bf16")
    manifest = Manifest.find(saved)
    if manifest is None or "bfloat16" in str(source.config.dtype):
        return source
    is_finer = manifest.run.get("precision") != "bf16" and not manifest.run.get("on_grid")
    return replace(source, is_finer_than_bf16=is_finer)


def _local_copy(name: str, settings: ModelSettings) -> Path | None:
    """Give the checkpoint or the folder that `name` stands for. A hub adapter is downloaded; a hub model gives None."""
    path, revision, offline = Path(name).expanduser(), settings.revision, settings.offline
    if name and path.is_dir():  # Path("") would be the current folder
        return _saved_model(path)
    if _is_cached_model(name, revision):
        return None
    try:
        hf_hub_download(name, adapter_files.CONFIG, revision=revision, local_files_only=offline)
    except (OSError, ValueError):
        return None  # no adapter; if it is no model either, opening it as one says why
    wanted = ["*.json", "*.jinja", "*.txt", "*.model", adapter_files.WEIGHTS]
    return Path(snapshot_download(name, allow_patterns=wanted, revision=revision, local_files_only=offline))


def _is_cached_model(name: str, revision: str | None) -> bool:
    """Whether it is known to be a whole model, without asking the hub."""
    with contextlib.suppress(ValueError):  # it is no hub id
        return isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str)
    return False


def base_of(folder: Path, settings: ModelSettings) -> ModelSource:
    """Find the base of the adapter in `folder`, with the adapter to put on it."""
    saved = SavedAdapter.open(folder)
    if not settings.base_model:
        saved = replace(saved, base=_where_the_base_is(saved))
    name = settings.base_model or saved.base
    if not name:
        raise InputError(f"the adapter {folder} names no base; give the model that it was trained on with --base-model")
    revision = settings.revision or (saved.revision if name == saved.base else None)
    try:
        base = find_model(replace(settings, model=name, base_model=None, revision=revision))
    except InputError as error:
        raise InputError(f"the base of the adapter {folder} is needed; give it with --base-model ({error})") from None
    return replace(base, adapter=saved, grid=saved.note.grid)


def _where_the_base_is(saved: SavedAdapter) -> str:
    record = RunRecord.beside(saved.folder) or RunRecord()
    if saved.base or not saved.note.has_local_base:
        return as_it_was(saved.base, record.identity.get("base"))
    if record.base:
        return as_it_was(record.base, record.identity.get("base"))
    with contextlib.suppress(OSError, ValueError):
        return as_it_was(*json.loads(_note_in_cache(saved.folder).read_bytes()))
    return ""


def as_it_was(base: str, fingerprint: str | None) -> str:
    """Give `base`, unless it is a run's final/ that has been replaced. Then give where that one was set aside."""
    path = Path(base)
    earlier = sorted((path.parent / layout.SET_ASIDE).glob(f"{layout.FINAL}*")) if path.name == layout.FINAL else []
    if not earlier or fingerprint is None:
        return base
    from sftlib.model.fingerprints import of_files

    return next((str(one) for one in (path, *earlier) if of_files(ModelSettings(str(one))) == fingerprint), base)


def remember_base(adapter: Path, base: str) -> None:
    """Note a local base in the user's cache, as a published adapter holds no path and must open outside its run too."""
    with contextlib.suppress(OSError, InputError):  # then --base-model gives it
        note = _note_in_cache(adapter)
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        fingerprint = (RunRecord.beside(adapter) or RunRecord()).identity.get("base")
        atomic.write_text(note, json.dumps([base, fingerprint]), is_private=True)


def _note_in_cache(adapter: Path) -> Path:
    return cache_folder() / f"bases-{os.getuid()}" / file_checksum(adapter / adapter_files.WEIGHTS)
