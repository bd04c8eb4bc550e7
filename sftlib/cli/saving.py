"""What a command may write its results to: never a file that it reads."""

import argparse
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from sftlib.checkpoint import layout
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings
from sftlib.settings.fields import as_flag

# What a run, a checkpoint or a model keeps in its folder. Results that were saved beside these may be saved again.
_MODEL_FILES = (
    *(*layout.RUN_FILES, f"{layout.FINAL}/*", f"{layout.CHECKPOINTS}/**/*"),
    *("hf_*/*", f"{layout.OPTIMIZER}/*", "context/*", layout.TRAINER, layout.MANIFEST),
    *("*config.json", "*.safetensors*", "*.bin", "*token*", "*.jinja", "vocab.*", "merges.txt"),
    *("prompt_format.json", "adapter_base.json", "README.md"),
)


def require_writable(outputs: dict[str, Path]) -> None:
    """`outputs` are by the names of their flags."""
    for name, path in outputs.items():
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise InputError(f"{as_flag(name)} {path} cannot be written; name a file in a folder that you may write to")


def refuse_overwriting(
    outputs: dict[str, Path], args: argparse.Namespace, data: DataSettings, models: Iterable[str] = ()
) -> None:
    from sftlib.data.corpus.examples import files_of

    uses = dict.fromkeys(files_of(data), "a file of the data")
    for name in ("predictions", "chat_template", "tools", "labels"):
        if path := getattr(args, name, None):
            uses[path] = f"the file of {as_flag(name)}"
    models = [*models, *(getattr(args, name, "") for name in ("base_model", "chat_template"))]
    for model, pattern in itertools.product(filter(None, models), _MODEL_FILES):
        uses |= dict.fromkeys(Path(model).expanduser().glob(pattern), "a file of the model or of its run")
    for metric in getattr(args, "metric", ()):
        module = metric.rpartition(":")[0]
        uses |= dict.fromkeys([Path(module), Path(f"{module.replace('.', '/')}.py")], "the file of --metric")
    taken = {os.path.realpath(path): use for path, use in uses.items()}
    for name, path in outputs.items():
        if use := taken.get(os.path.realpath(path)):
            raise InputError(f"{as_flag(name)} {path} would replace {use}; name another file")
        taken[os.path.realpath(path)] = f"the file of {as_flag(name)}"
