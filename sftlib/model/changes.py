"""How a model in memory differs from what its name and its class would load. An export has to say so."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from sftlib.model.blocks import is_quantized

ROWS_COMPARED = 4  # of each weight. Tuning or merging changes them all, and so little is read from the disk


def changed_weight(model: Any) -> str | None:
    """A weight that is no longer as in the model's files. Quantized and renamed ones are not compared."""
    live = {}
    for name, parameter in model.named_parameters():
        if not is_quantized(parameter):
            live[_without_peft(name)] = parameter.detach()
    for path in _weight_files(model):
        with safe_open(path, "pt") as file:
            for name in sorted(live.keys() & set(file.keys())):
                stored = file.get_slice(name)
                if list(live[name].shape) != stored.get_shape():
                    return name
                if live[name].ndim and not _is_cast_of(live[name][:ROWS_COMPARED].cpu(), stored[:ROWS_COMPARED]):
                    return name
    return None


def has_other_layers(model: Any) -> bool:
    """Whether the user has added, removed or renamed weights."""
    with torch.device("meta"):
        stock = type(model)(copy.deepcopy(model.config))
    return stock.state_dict().keys() != model.state_dict().keys()


def _without_peft(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in ("base_layer", "original_module", "token_adapter"))


def _is_cast_of(live: torch.Tensor, stored: torch.Tensor) -> bool:
    return any(live.equal(stored.to(by).to(live.dtype)) for by in (live.dtype, torch.bfloat16, torch.float16))


def _weight_files(model: Any) -> list[Path]:
    """Those on this machine."""
    options = {"revision": getattr(model.config, "_commit_hash", None), "local_files_only": True}
    with suppress(OSError):
        if path := cached_file(model.name_or_path, SAFE_WEIGHTS_NAME, **options):
            return [Path(path)]
    with suppress(OSError):
        if index := cached_file(model.name_or_path, SAFE_WEIGHTS_INDEX_NAME, **options):
            names = set(json.loads(Path(index).read_bytes())["weight_map"].values())
            return [Path(index).with_name(name) for name in sorted(names)]
    return []
