"""Find the weights that a path means, be it a model, a checkpoint or a run."""

import contextlib
from dataclasses import replace
from pathlib import Path

from sftlib.checkpoint import layout
from sftlib.checkpoint.export import base_dtype
from sftlib.checkpoint.manifest import Damaged, Manifest, read_verified
from sftlib.console import warn
from sftlib.errors import InputError
from sftlib.model.source import ModelSource, open_model
from sftlib.ranks import Ranks
from sftlib.settings.model import ModelSettings


def newest_whole(run: Path, ranks: Ranks = Ranks()) -> Path | None:
    """None only where there is no checkpoint at all."""
    problems = []
    for path in reversed(ranks.first(lambda: layout.checkpoints(run)).values()):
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


def latest_of(run: Path) -> Path:
    """The run's finished model, or its newest whole checkpoint if it has not finished or has gone on since."""
    with contextlib.suppress(Damaged):
        step = Manifest.read(run / layout.FINAL).step
        if step == max(layout.checkpoints(run), default=step):
            return run / layout.FINAL
    if newest := newest_whole(run):
        return newest
    raise InputError(f"{run} has no checkpoint and no finished model; train it further first")


def exportable(path: Path) -> Path:
    """The checked folder to export from. For a run that is its newest checkpoint, which has the fp32 weights."""
    if layout.is_run(path):
        return newest_whole(path) or latest_of(path)
    if layout.is_checkpoint(path) or (path / layout.MANIFEST).exists():
        read_verified(path)
    elif not (path / "config.json").is_file() or not any(path.glob("*.safetensors")):
        raise InputError(f"{path} holds no model in safetensors; give a run's folder, a checkpoint or a model folder")
    return path


def find_model(settings: ModelSettings) -> ModelSource:
    path = Path(settings.model).expanduser()
    if not settings.model or not path.is_dir():
        return open_model(settings)
    if layout.is_run(path) and not (path / "config.json").exists():
        path = latest_of(path)
    if not layout.is_checkpoint(path):
        return open_model(replace(settings, model=str(path)))
    read_verified(path)
    source = open_model(replace(settings, model=str(path / layout.WEIGHTS)))
    source.config.dtype = base_dtype(path)  # not the master weights' fp32
    return source
