"""Tensors as safetensors files of bounded size, each written by one rank."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

# A file is a rank's share of the tensors, within these bounds in bytes. So a small model is one file.
SMALLEST_LIMIT = 600_000_000
LARGEST_LIMIT = 4_000_000_000

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Shard:
    """The tensors of one file. Until they are collected, they are the live ones, which may be spread over the ranks."""

    path: str  # within the checkpoint
    tensors: Tensors
    rename: Callable[[Tensors], Tensors] = dict  # from the names in memory to those in the file

    def write(self, folder: Path) -> Path:
        return write_tensors(folder / self.path, self.rename(self.tensors))


def size_of(tensors: Mapping[str, Tensor]) -> int:
    """Count their bytes. A tensor that is spread over the ranks counts in full."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())


def split(tensors: Tensors, stem: str, ranks: int, rename: Callable[[Tensors], Tensors] = dict) -> list[Shard]:
    """Cut them into files named as transformers names them. A block stays whole, as renaming may join its tensors."""
    blocks: dict[str, Tensors] = {}  # by a name up to its first number, such as `model.layers.3.`
    for name, tensor in tensors.items():
        match = re.match(r".*?\.\d+\.", name)
        blocks.setdefault(match.group() if match else name, {})[name] = tensor
    limit = min(max(size_of(tensors) // ranks, SMALLEST_LIMIT), LARGEST_LIMIT)
    files: list[Tensors] = []
    for block in blocks.values():
        if not files or size_of(files[-1]) + size_of(block) > limit:
            files.append({})
        files[-1] |= block
    if len(files) == 1:
        return [Shard(f"{stem}.safetensors", files[0], rename)]
    return [Shard(f"{stem}-{n:05d}-of-{len(files):05d}.safetensors", file, rename) for n, file in enumerate(files, 1)]


def write_tensors(path: Path, tensors: Tensors) -> Path:
    separate = dict(tensors)
    for name, tensor in tensors.items():  # pieces cut from one tensor share its memory, which safetensors refuses
        if not tensor.is_contiguous() or tensor.untyped_storage().nbytes() != tensor.nbytes:
            separate[name] = tensor.clone(memory_format=torch.contiguous_format)
    save_file(separate, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # it is made as a private temporary file
    return path


def write_index(folder: Path) -> list[Path]:
    """Write the index that `from_pretrained` needs where there are several files. Give what it wrote, if anything."""
    weight_map, size = {}, 0
    for path in sorted(folder.glob("model-*-of-*.safetensors")):
        for name, tensor in read_tensors(path):
            weight_map[name] = path.name
            size += tensor.nbytes
    if not weight_map:
        return []
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2))
    return [index]


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield those of a file, or of all files in a folder. They are memory-mapped, so only what is used is read."""
    for file_path in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        with safe_open(file_path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                yield name, file.get_tensor(name)
