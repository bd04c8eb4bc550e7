"""Weights of the base that transformers does not load, such as a vision tower or a multi-token prediction head.

No checkpoint holds them. An export takes them from the base, so that it has the base's names and class.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sftlib.checkpoint import shards
from sftlib.model.base_files import CONFIG, UNTRAINED_STEM, BaseFiles

_OLD_BUFFERS = ("inv_freq", "position_ids")  # which models once saved, and now compute


@dataclass(frozen=True)
class Untrained:
    """The fields are stored in a checkpoint's model.yaml."""

    names: list[str] = field(default_factory=list)  # as in the base's files
    prefix: str = ""  # what the base's files put before the name of each trained weight

    @classmethod
    def find(cls, model: Any, saved: set[str], base: BaseFiles, *, is_loaded: bool = False) -> "Untrained":
        """`saved` are the names in the tuned model's files, with those of tied weights, which the files leave out.

        From a model that `is_loaded` by the user, weights may have been removed on purpose.
        """
        published = base.weight_files.keys()
        prefixes = ["", *sorted({name.partition(".")[0] + "." for name in published})]
        prefix = max(prefixes, key=lambda start: sum(start + name in published for name in saved))
        trained = {prefix + name for name in saved}
        trained |= {name.removeprefix(f"{model.base_model_prefix}.") for name in trained}  # as GPT-2's files have it
        # What lies in or directly beside a trained layer is a buffer of that layer, or its quantization's.
        owners = {name.rsplit(".", depth)[0] for name in trained for depth in (0, 1, 2)}
        owners = {owner for owner in owners if re.search(r"\.\d+\.", owner)} | trained
        names = []
        for name in sorted(published - trained):
            is_buffer = name.endswith(_OLD_BUFFERS) or name.rpartition(".")[0] in owners or ".weight." in name
            if not is_buffer:
                names.append(name)
        is_text_only = model.config.model_type != base.config.model_type
        names_agree = len(trained & published) >= len(saved) - 2  # but for a tied head
        if not is_text_only and (is_loaded or not names_agree):
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            names = [name for name in names if any(re.search(pattern, name) for pattern in ignored)]
        return cls(names, prefix) if names else cls()

    def describe(self) -> str:
        """The modules, as in "model.visual, mtp"."""
        modules: dict[str, None] = {}
        for name in self.names:
            match = re.match(r"(model\.)?(layers\.)?[^.]+", name)
            modules[match.group() if match else name] = None
        return ", ".join(modules)

    def why_lost(self, base: BaseFiles | None) -> str | None:
        """What keeps them from being carried over, if anything."""
        if base is None or not all(path.exists() for path in base.weight_files.values()):
            return "the base is no longer where it was"
        if not base.weight_files.keys() >= set(self.names):
            return f"{base.settings.model} has no such weights"
        if base.json(CONFIG).get("quantization_config"):
            return "the base holds them quantized"
        return None

    def copy(self, base: BaseFiles, folder: Path, convert: Callable[[str, Tensor], Tensor]) -> None:
        """Into files of their own in `folder`, one for each of the base's that has any. It has its config."""
        config = json.loads((folder / CONFIG).read_bytes())
        old_rows = base.config.get_text_config().vocab_size
        rows = config.get("text_config", config).get("vocab_size", old_rows)
        wanted = set(self.names)
        files = sorted({file for name, file in base.weight_files.items() if name in wanted})
        for number, file in enumerate(files, 1):
            found = shards.read_tensors(file)
            tensors = {
                name: convert(name, _resized(tensor, old_rows, rows)) for name, tensor in found if name in wanted
            }
            shards.write_tensors(folder / f"{UNTRAINED_STEM}-{number:05d}-of-{len(files):05d}.safetensors", tensors)


def _resized(tensor: Tensor, old_rows: int, rows: int) -> Tensor:
    """A prediction head may have an embedding of its own, which must follow the vocabulary. New rows are the mean."""
    if rows == old_rows or tensor.ndim != 2 or len(tensor) != old_rows:
        return tensor
    mean = tensor.float().mean(0, keepdim=True).to(tensor.dtype)
    return torch.cat([tensor[:rows], mean.expand(max(0, rows - old_rows), -1)])
