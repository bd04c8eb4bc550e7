"""A plain Hugging Face model folder from a checkpoint, made a file at a time and checked by loading it."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from sftlib.checkpoint import atomic, layout, shards
from sftlib.checkpoint.manifest import Files, Manifest, seal
from sftlib.errors import InputError, SftlibError
from sftlib.model.loading import load_like
from sftlib.model.network import Network
from sftlib.model.placement import local
from sftlib.ranks import Ranks


def model_settings(checkpoint: Path) -> dict[str, Any]:
    return yaml.safe_load((checkpoint / layout.MODEL_SETTINGS).read_text())


def base_dtype(checkpoint: Path) -> torch.dtype:
    return getattr(torch, model_settings(checkpoint)["base_dtype"])


def export(
    source: Path,
    output: Path,
    dtype: torch.dtype | None,
    check: Callable[[Path], object],
    ranks: Ranks = Ranks(),
    extras: dict[str, str] | None = None,
) -> None:
    """`source` is a checkpoint or a model folder, and `dtype` defaults to the base model's.

    `output` appears only after every rank has passed `check` on it. `extras` are further text files, by name.
    """
    is_checkpoint = layout.is_checkpoint(source)
    weights = source / layout.WEIGHTS if is_checkpoint else source
    settings = model_settings(source) if is_checkpoint else {}
    if dtype is None and is_checkpoint:
        dtype = base_dtype(source)
    step = Manifest.read(source).step if (source / layout.MANIFEST).exists() else None
    folder = atomic.staging_path(output)

    def together(work: Callable[[], Files]) -> Files:
        def explained() -> Files:
            with atomic.writing(output):
                return work()

        return {name: entry for files in ranks.each(explained) for name, entry in files.items()}

    def describe() -> Files:
        atomic.begin(output)
        _copy_descriptions(weights, folder, dtype, extras or {})
        return seal(folder, folder.rglob("*"))

    def convert() -> Files:
        own = sorted(weights.glob("*.safetensors"))[ranks.rank :: ranks.size]
        return seal(folder, [_convert(path, folder, dtype, settings.get("keep_in_fp32", [])) for path in own])

    def publish() -> Files:
        Manifest(kind="export", step=step, files=files).write(folder)
        atomic.publish(output)
        return {}

    try:
        files = together(describe if ranks.rank == 0 else dict)
        files |= together(convert)
        files |= together((lambda: seal(folder, shards.write_index(folder))) if ranks.rank == 0 else dict)
        check(folder)
        together(publish if ranks.rank == 0 else dict)
    finally:
        if ranks.rank == 0:
            atomic.abandon(output)


def require_same_weights(network: Network, folder: Path, ranks: Ranks) -> None:
    """Load `folder` as the run's model is loaded, and compare it with the live weights."""
    loaded = load_like(network, folder, network.source.dtype, own_config=True).weights()

    def compare() -> None:
        for name, tensor in network.weights().items():
            saved = local(loaded[name])
            if not any(torch.equal(saved, local(tensor).to(d).to(saved)) for d in (saved.dtype, network.source.dtype)):
                raise SftlibError(f"the exported {name} differs from the trained one; the last checkpoint is whole")

    ranks.each(compare)


def _copy_descriptions(source: Path, folder: Path, dtype: torch.dtype | None, extras: dict[str, str]) -> None:
    for path in source.iterdir():
        if path.is_dir() and path.name == "additional_chat_templates":
            shutil.copytree(path, folder / path.name)
        elif path.is_file() and ".safetensors" not in path.name and path.name != layout.MANIFEST:
            shutil.copyfile(path, folder / path.name)
    if dtype:
        name = str(dtype).removeprefix("torch.")
        config = json.loads(
            (folder / "config.json").read_text(),
            object_hook=lambda part: part | {key: name for key in ("dtype", "torch_dtype") if key in part},
        )
        (folder / "config.json").write_text(json.dumps(config | {"dtype": name}, indent=2) + "\n")
    for name, text in extras.items():
        (folder / name).write_text(text, encoding="utf-8")


def _convert(path: Path, folder: Path, dtype: torch.dtype | None, keep_in_fp32: list[str]) -> Path:
    def cast(name: str, tensor: Tensor) -> Tensor:
        if dtype is None or not tensor.is_floating_point() or any(part in name for part in keep_in_fp32):
            return tensor
        if dtype == torch.float16 and (tensor.to(dtype).isinf() & tensor.isfinite()).any():
            raise InputError(f"{name} is too large for fp16; run `sftlib export` with --dtype bf16 or fp32")
        return tensor.to(dtype)

    shards.write_tensors(folder / path.name, {name: cast(name, tensor) for name, tensor in shards.read_tensors(path)})
    return folder / path.name
