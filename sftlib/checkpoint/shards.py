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

from sftlib.distributed.parallel_layout import whole

# A file is a rank's share of the tensors, within these bounds in bytes. So a small model is one file.
SMALLEST_LIMIT = 600_000_000
LARGEST_LIMIT = 4_000_000_000

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Shard:
    """The tensors of one file. Until `collect`, they are the live ones, which may be spread over the ranks."""

    path: str  # within the checkpoint
    tensors: Tensors
    rename: Callable[[Tensors], Tensors] = dict  # from the names in memory to those in the file

    @property
    def size(self) -> int:
        return size_of(self.tensors)

    def collect(self, keep: bool, copy: bool) -> "Shard | None":
        """Whole tensors on the host, for the one rank that keeps them. Every rank must call this.

        With `copy` they share no memory with the live tensors, so training may go on while they are written.
        """
        collected = {}
        for name, tensor in self.tensors.items():
            tensor = whole(tensor)
            if keep:
                collected[name] = tensor.to("cpu", copy=copy)
        if not keep:
            return None
        return Shard(self.path, collected, self.rename)

    def write(self, folder: Path) -> Path:
        write_tensors(folder / self.path, self.rename(self.tensors))
        return folder / self.path


def size_of(tensors: Mapping[str, Tensor]) -> int:
    """In bytes. A tensor that is spread over the ranks counts in full."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())


def split(tensors: Tensors, stem: str, ranks: int, rename: Callable[[Tensors], Tensors] = dict) -> list[Shard]:
    """Files named as transformers names them. A block is never split, as renaming may join or cut its tensors."""
    limit = min(max(size_of(tensors) // ranks, SMALLEST_LIMIT), LARGEST_LIMIT)
    files: list[Tensors] = []
    for block in _by_block(tensors):
        if not files or size_of(files[-1]) + size_of(block) > limit:
            files.append({})
        files[-1] |= block
    return [Shard(_file_name(stem, number, len(files)), file, rename) for number, file in enumerate(files, 1)]


def _by_block(tensors: Tensors) -> list[Tensors]:
    """Group the names that agree up to their first number, such as `model.layers.3.`. Any other stands alone."""
    blocks: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        match = re.match(r".*?\.\d+\.", name)
        prefix = match.group() if match else name
        blocks.setdefault(prefix, {})[name] = tensor
    return list(blocks.values())


def _file_name(stem: str, number: int, count: int) -> str:
    if count == 1:
        return f"{stem}.safetensors"
    return f"{stem}-{number:05d}-of-{count:05d}.safetensors"


def owners(shards: list[Shard], ranks: int) -> list[int]:
    """The rank that writes each file, so that the ranks hold about the same."""
    held_bytes = [0] * ranks
    chosen = []
    for shard in shards:
        lightest = held_bytes.index(min(held_bytes))
        held_bytes[lightest] += shard.size
        chosen.append(lightest)
    return chosen


def write_tensors(path: Path, tensors: Tensors) -> None:
    own = {name: _in_own_memory(tensor) for name, tensor in tensors.items()}
    save_file(own, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # it is made as a private temporary file


def write_index(folder: Path) -> list[Path]:
    """Write the index that `from_pretrained` needs where there are several files. Gives what it wrote, if anything."""
    files = sorted(folder.glob("model-*-of-*.safetensors"))
    if not files:
        return []
    weight_map = {}
    size = 0
    for path in files:
        for name, tensor in read_tensors(path):
            weight_map[name] = path.name
            size += size_of({name: tensor})
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2))
    return [index]


def read_tensors(*paths: Path) -> Iterator[tuple[str, Tensor]]:
    """The files' tensors with their names. They are memory-mapped, so that only what is used is read."""
    for path in paths:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                yield name, file.get_tensor(name)


def read_folder(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """`read_tensors` for all the files in a folder."""
    return read_tensors(*sorted(folder.glob("*.safetensors")))


def _in_own_memory(tensor: Tensor) -> Tensor:
    """Pieces cut from one tensor share its memory, which safetensors refuses. Only such views are copied."""
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
