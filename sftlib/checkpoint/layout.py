"""The names of things in a run's folder and in a checkpoint, and what a path is by its names."""

import itertools
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from sftlib.paths import can_copy

# In a run's folder.
METRICS = "metrics.jsonl"
WORST_ROWS = "worst-rows.jsonl"
RUN_INFO = "run.json"
REPORT = "report.html"
LOG = "sftlib.log"
WANDB_RUN = "wandb-run.json"
SAMPLE = "sample-rows.json"  # the ids of a few examples, on which an export measures what its rounding has lost
ANSWERS = "answers"
STACKS = "stacks-rank-{}.txt"  # only after a crash or a hang
LOCK = ".lock"
FINAL = "final"
CHECKPOINTS = "checkpoints"
MODEL_CHECKPOINTS = "model-checkpoint"  # those of a Lightning ModelCheckpoint that names no folder of its own
SET_ASIDE = "set-aside"  # whatever took compute and has had to make room

# In a checkpoint. An export is a plain model folder with a manifest.
WEIGHTS = "hf_weights"
ADAPTER = "hf_adapter"  # in place of the weights, for LoRA
OPTIMIZER = "optimizer"
OPTIMIZER_INDEX = "optimizer/optimizer.json"
TRAINER = "trainer.pt"  # the state of Lightning's loops and callbacks
RUN_CONFIG = "context/io.json"
MODEL_SETTINGS = "context/model.yaml"
MANIFEST = "manifest.json"
MODEL_CARD = "README.md"  # its owner's to edit, so a change to it is no damage

# What a run writes into its folder and into a mirror, beside its checkpoints and its finished model.
RUN_FILES = (RUN_INFO, METRICS, WORST_ROWS, SAMPLE, WANDB_RUN, REPORT, f"{ANSWERS}/step-*.jsonl")


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:06d}"


def checkpoints(run: Path) -> dict[int, Path]:
    """The run's checkpoints by step, oldest first, whole or not."""
    return _by_step((run / CHECKPOINTS).glob("step-*"), r"step-(\d+)")


def answers_path(run: Path, step: int) -> Path:
    return run / ANSWERS / f"step-{step:06d}.jsonl"


def answers(run: Path) -> dict[int, Path]:
    """The files of a run's answers by step, oldest first."""
    return _by_step((path for path in (run / ANSWERS).glob("step-*") if can_copy(path, run)), r"step-(\d+)\.jsonl")


def _by_step(paths: Iterable[Path], pattern: str) -> dict[int, Path]:
    return dict(sorted((int(match[1]), path) for path in paths if (match := re.fullmatch(pattern, path.name))))


def unused(path: Path, exists: Callable[[Path], bool] = os.path.lexists) -> Path:
    """Give `path` or, if that is taken, the first free one of `path.1`, `path.2` and so on."""
    numbered = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    return next(name for name in itertools.chain([path], numbered) if not exists(name))


def is_run(path: Path) -> bool:
    """Whether a run has trained here. A folder that was only locked, or given a place for checkpoints, is no run."""
    return (path / METRICS).exists() or (path / FINAL).exists() or any((path / CHECKPOINTS).glob("*"))


def run_of(path: Path) -> Path | None:
    """The run that `path` is, or whose checkpoint or finished model it is.

    The path is first taken as it is written, since a run's checkpoints/ may be a link to another disk.
    """
    for folder in (Path(os.path.abspath(path)), path.resolve()):  # noqa: PTH100 (which follows no link)
        if folder.name in (WEIGHTS, ADAPTER):
            folder = folder.parent
        if folder.parent.name in (CHECKPOINTS, MODEL_CHECKPOINTS, SET_ASIDE):
            folder = folder.parent.parent
        elif folder.name == FINAL:
            folder = folder.parent
        if is_run(folder):
            return folder
    return None


def is_set_aside(path: Path) -> bool:
    """Whether it is a checkpoint that its run has gone back from, so that the run's files no longer describe it."""
    checkpoint = enclosing_checkpoint(path)
    return checkpoint.resolve().parent.name == SET_ASIDE and is_checkpoint(checkpoint)


def is_checkpoint(path: Path) -> bool:
    """Whether it looks like a checkpoint, whole or not. `read_verified` tells which."""
    return any((path / name).exists() for name in (WEIGHTS, ADAPTER, TRAINER))


def enclosing_checkpoint(path: Path) -> Path:
    """The checkpoint if `path` is its weights' folder, and else `path`."""
    resolved = path.resolve()
    if resolved.name in (WEIGHTS, ADAPTER) and (resolved.parent / TRAINER).exists():
        return resolved.parent
    return path


def model_folder(path: Path) -> Path:
    """Give what transformers or peft would load: a checkpoint's adapter or weights, and any other folder as it is."""
    if not is_checkpoint(path):
        return path
    return path / ADAPTER if (path / ADAPTER).exists() else path / WEIGHTS


def weight_files(folder: Path) -> list[Path]:
    """Those that transformers or peft would read from a model's or an adapter's folder."""
    for name in ("model.safetensors", "adapter_model.safetensors"):
        if (folder / name).is_file():
            return [folder / name]
    index = folder / "model.safetensors.index.json"
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.is_file() else ()
    return [folder / name for name in sorted(names) if Path(name).name == name]
