"""`sftlib verify`: exit 0 only for a checkpoint or an export that is complete, undamaged and loadable."""

import argparse
from pathlib import Path

from sftlib.checkpoint import layout
from sftlib.cli.flags import add_flags, settings_from
from sftlib.cli.output import loading_libraries
from sftlib.console import say, tell, waiting_for
from sftlib.errors import InputError
from sftlib.settings.model import ModelSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a checkpoint, an export, or a run's folder for all that it holds")
    add_flags(parser, ModelSettings, {"base_model", "trust_remote_code", "offline"})


def run(arguments: argparse.Namespace) -> None:
    folders = _folders_to_verify(layout.enclosing_checkpoint(arguments.path))

    with loading_libraries(tell):
        from sftlib.checkpoint.verify import verify

    settings = settings_from(arguments, ModelSettings)
    for folder in folders:
        with waiting_for(f"verifying {folder}", tell):
            manifest = verify(folder, settings)
        what: str = manifest.kind
        if manifest.step is not None:
            what += f" of step {manifest.step}"
        say(f"{folder}: a whole {what}; its {len(manifest.files)} files match and it loads.")


def _folders_to_verify(path: Path) -> list[Path]:
    """`path` itself or, for a run, each of its checkpoints and its finished model."""
    if not path.is_dir():
        raise InputError(f"{path} is not a folder; give a checkpoint, an export or a run's folder")
    if (path / "config.json").exists() and not (path / layout.MANIFEST).exists():
        raise InputError(
            f"{path} has no {layout.MANIFEST} to check it against; `sftlib export` writes a model with one"
        )
    if not layout.is_run(path):
        return [path]
    folders = [*layout.checkpoints(path).values(), *path.glob(layout.FINAL)]
    if not folders:
        raise InputError(f"{path} has no checkpoint and no finished model; train it further first")
    return folders
