"""Find the weights that a path means, be it a model, a checkpoint or a run."""

import contextlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache

from sftlib.checkpoint import atomic, layout, store
from sftlib.checkpoint.best import better_than_last
from sftlib.checkpoint.manifest import Damaged, Manifest, read_verified
from sftlib.checkpoint.record import RunRecord
from sftlib.console import warn
from sftlib.data.corpus.cache import cache_folder
from sftlib.data.readers.files import file_checksum
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.model import adapter_files
from sftlib.model.adapter_files import SavedAdapter, is_adapter
from sftlib.model.source import ModelSource, open_model
from sftlib.settings.model import ModelSettings


def newest_whole(run: Path, ranks: Ranks = Ranks()) -> Path | None:
    """The newest checkpoint that matches its manifest, or None if the run has none. If all are damaged, it raises."""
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


def _chosen_checkpoint(run: Path) -> Path | None:
    """The earlier step that has become the run's finished model, or that model if the step is gone."""
    final = store.standing_final(run)
    if final is None or final.step == final.last_step:
        return None
    return layout.checkpoints(run).get(final.step or 0, run / layout.FINAL)


def _note_better_step(path: Path) -> None:
    """`path` is what the user gave. A run and its final/ stand for the last step, which may not be the best."""
    run = path.parent if path.name == layout.FINAL else path
    if layout.is_run(run) and not _chosen_checkpoint(run) and (better := better_than_last(run)):
        warn(f"{path} gives the run's last model. {better}")


def latest_of(run: Path) -> Path:
    """The run's finished model, or its newest whole checkpoint if it has not finished or has gone on since."""
    if store.standing_final(run):
        return run / layout.FINAL
    if newest := newest_whole(run):
        return newest
    raise InputError(f"{run} has no checkpoint and no finished model; train it further first")


def exportable(path: Path) -> Path:
    """The checked folder to export from. For a run that is its last or best checkpoint, which has the fp32 weights."""
    path = layout.enclosing_checkpoint(path)
    _note_better_step(path)
    if layout.is_run(path):
        chosen = _chosen_checkpoint(path)
        if chosen is None:
            return newest_whole(path) or latest_of(path)
        path = chosen
    if layout.is_checkpoint(path) or (path / layout.MANIFEST).exists():
        read_verified(path)
        return path
    has_config = (path / "config.json").is_file() or is_adapter(path)
    if not has_config or not layout.weight_files(path):
        raise InputError(f"{path} holds no model in safetensors; give a run's folder, a checkpoint or a model folder")
    return path


def find_model(settings: ModelSettings, adapter: str | None = None) -> ModelSource:
    """The model that `settings` name, with an `adapter` to put on it. If they name an adapter, its base with it."""
    folder, checkpoint = _weights_folder(settings.model, settings)
    if settings.revision and not Path(settings.model).expanduser().is_dir():
        if folder:  # a hub adapter that has this revision itself
            settings = replace(settings, revision=None)
        elif not _is_cached_model(settings.model, settings.revision):
            folder = _adapter_from_hub(settings.model, replace(settings, revision=None))
    if folder and is_adapter(folder):
        if adapter:
            raise InputError(f"--model {settings.model} is an adapter already; give its base, or drop --init-adapter")
        return base_of(folder, settings)
    if settings.base_model:
        raise InputError(f"--base-model goes with an adapter, and {settings.model} is none; leave it out")
    found = replace(settings, model=str(folder)) if folder else settings
    source = open_model(found)
    if checkpoint:
        from sftlib.checkpoint.conversion import Conversion  # with torch, which `sftlib data` otherwise does without

        conversion = Conversion.of(checkpoint)
        source.config.dtype = conversion.dtype  # not the masters' fp32
        source = replace(source, checkpoint=checkpoint, grid=conversion.grid, known_dtypes=conversion.own_dtypes)
        source = replace(source, is_finer_than_bf16=conversion.precision != "bf16")
    elif folder and store.is_own(folder) and "bfloat16" not in str(source.config.dtype):
        facts = Manifest.read(folder).run
        source = replace(source, is_finer_than_bf16=facts.get("precision") != "bf16" and not facts.get("on_grid"))
    if adapter:
        source = replace(source, adapter=_find_adapter(adapter, settings))
    return source


def base_of(folder: Path, settings: ModelSettings) -> ModelSource:
    """The base of the adapter in `folder`, with the adapter to put on it."""
    saved = SavedAdapter.open(folder)
    if not settings.base_model:
        saved = replace(saved, base=_where_the_base_is(saved))
    if not (saved.base or settings.base_model):
        raise InputError(f"the adapter {folder} names no base; give the model that it was trained on with --base-model")
    try:
        name = settings.base_model or saved.base
        revision = settings.revision or (saved.revision if name == saved.base else None)
        base = replace(settings, model=name, base_model=None, revision=revision)
        return replace(find_model(base), adapter=saved, grid=saved.note.grid)
    except InputError as error:
        raise InputError(f"the base of the adapter {folder} is needed; give it with --base-model ({error})") from None


def as_it_was(base: str, fingerprint: str | None) -> str:
    """`base`, unless it is a run's final/ that has been replaced. Then it is where that one was set aside."""
    path = Path(base)
    earlier = sorted((path.parent / layout.SET_ASIDE).glob(f"{layout.FINAL}*")) if path.name == layout.FINAL else []
    if not earlier or fingerprint is None:
        return base
    from sftlib.model.fingerprints import of_files

    return next((str(one) for one in (path, *earlier) if of_files(ModelSettings(str(one))) == fingerprint), base)


def remember_base(adapter: Path, base: str) -> None:
    """A published adapter holds no local path. So that it opens outside its run too, its user's cache has that."""
    with contextlib.suppress(OSError, InputError):  # then --base-model gives it
        note = _note_in_cache(adapter)
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        fingerprint = (RunRecord.beside(adapter) or RunRecord()).identity.get("base")
        atomic.write_text(note, json.dumps([base, fingerprint]), is_private=True)


def _note_in_cache(adapter: Path) -> Path:
    return cache_folder() / f"bases-{os.getuid()}" / file_checksum(adapter / adapter_files.WEIGHTS)


def _where_the_base_is(saved: SavedAdapter) -> str:
    record = RunRecord.beside(saved.folder) or RunRecord()
    if saved.base or not saved.note.has_local_base:
        return as_it_was(saved.base, record.identity.get("base"))
    if record.base:
        return as_it_was(record.base, record.identity.get("base"))
    with contextlib.suppress(OSError, ValueError):
        return as_it_was(*json.loads(_note_in_cache(saved.folder).read_bytes()))
    return ""


def _find_adapter(name: str, settings: ModelSettings) -> SavedAdapter:
    folder, _ = _weights_folder(name, replace(settings, revision=None))  # which is the base's
    if not folder or not is_adapter(folder):
        raise InputError(f"--init-adapter {name} has no {adapter_files.CONFIG}; give an adapter or a LoRA run")
    return SavedAdapter.open(folder)


def _weights_folder(name: str, settings: ModelSettings) -> tuple[Path | None, Path | None]:
    """The local folder with the weights, and the checkpoint that it is part of.

    a hub model                  ->  None, None
    a hub adapter                ->  its folder in the cache, None
    a model or adapter folder    ->  that folder, None
    a checkpoint                 ->  its hf_weights or hf_adapter, the checkpoint
    a run                        ->  as for its finished model or its newest checkpoint
    """
    path = Path(name).expanduser()
    if not name or not path.is_dir():  # Path("") would be the current folder
        return _adapter_from_hub(name, settings), None
    _note_better_step(path)
    if layout.is_run(path) and not (path / "config.json").exists():
        path = latest_of(path)
    path = layout.enclosing_checkpoint(path)
    if not layout.is_checkpoint(path):
        return path, None
    read_verified(path)
    return layout.weights_of(path), path


def _adapter_from_hub(name: str, settings: ModelSettings) -> Path | None:
    """The adapter's folder in the hub's cache, downloaded if need be. None if `name` is not an adapter."""
    options: dict[str, Any] = {"revision": settings.revision, "local_files_only": settings.offline}
    if _is_cached_model(name, settings.revision):
        return None
    try:
        hf_hub_download(name, adapter_files.CONFIG, **options)
    except (OSError, ValueError):
        return None  # no adapter; if it is no model either, opening it as one says why
    wanted = ["*.json", "*.jinja", "*.txt", "*.model", adapter_files.WEIGHTS]
    return Path(snapshot_download(name, allow_patterns=wanted, **options))


def _is_cached_model(name: str, revision: str | None) -> bool:
    """Whether it is known to be a whole model, without asking the hub."""
    with contextlib.suppress(ValueError):  # it is no hub id
        return isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str)
    return False
