"""Fingerprints of a base model's weights, by which a run or an adapter knows it at any precision and layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from sftlib.distributed.checksums import tensor_checksums
from sftlib.distributed.parallel_layout import whole
from sftlib.distributed.ranks import Ranks
from sftlib.model.base_files import weight_files
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import ModelSettings

# What a fingerprint covers. Adapters and checkpoints store these words.
WEIGHTS = "weights"
EMBEDDING = "embedding"
QUANTIZED = "4-bit weights"  # bitsandbytes' codes and state, which depend on the dtype that they were made from


def of_files(settings: ModelSettings, ranks: Ranks = Ranks()) -> str | None:
    """The fingerprint of a model that need not be loaded, however it is cut into files. The ranks share the reading.

    Floats are taken as bf16. It is None for weights that are gone, or are not in safetensors.
    """

    def checksums() -> dict[str, str]:
        found = {}
        for path in sorted(set(weight_files(settings).values()))[ranks.rank :: ranks.size]:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    tensor = file.get_tensor(name)
                    values = tensor.bfloat16() if tensor.is_floating_point() else tensor
                    found[name] = xxhash.xxh3_64_hexdigest(values.reshape(-1).view(torch.uint8).numpy().data)
        return found

    found = sorted(item for part in ranks.run_on_all(checksums) for item in part.items())
    return _hash(found) if found else None


def fingerprints(wrapper: ModelWrapper, ranks: Ranks, unquantized: dict[str, str]) -> dict[str, str]:
    """The fingerprints of all the weights and of the embedding, each taken as bf16.

    `unquantized` has the checksums of the weights that were quantized as they loaded, from before that.
    """
    found = dict(unquantized)
    for name, tensor in _as_published(wrapper):
        # bitsandbytes keeps a weight's state under names such as `q_proj.weight.absmax`.
        owner = name.partition(".weight.")[0] + ".weight"
        is_quantized = name in unquantized or owner in unquantized
        if tensor.is_floating_point() and not is_quantized:
            found |= _checksum(name, tensor, ranks)
    return _combined(wrapper, WEIGHTS, found)


def quantized_fingerprints(wrapper: ModelWrapper, ranks: Ranks) -> dict[str, str]:
    """Fingerprints of the 4-bit codes: for a base published in 4 bits, and for QLoRA adapters of sftlib 0.1.0."""
    found: dict[str, str] = {}
    for name, tensor in _as_published(wrapper):
        found |= _checksum(name, tensor, ranks)
    return _combined(wrapper, QUANTIZED, found)


@contextmanager
def checksums_before_quantizing() -> Iterator[dict[str, str]]:
    """Collect the checksum of each weight as bitsandbytes gets it, since no unquantized model is ever held whole."""
    from transformers.integrations.bitsandbytes import Bnb4bitQuantize

    found: dict[str, str] = {}
    quantize = Bnb4bitQuantize.convert

    def convert(operation: Any, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        for name, value in input_dict.items():
            weight = value[0] if isinstance(value, list) else value
            found.update(_checksum(name, weight, Ranks()))
        return quantize(operation, input_dict, *args, **kwargs)

    with mock.patch.object(Bnb4bitQuantize, "convert", convert):
        yield found


def _as_published(wrapper: ModelWrapper) -> Iterator[tuple[str, Tensor]]:
    """The weights, without the rows that the embedding and the head have grown by."""
    model, rows = wrapper.model, wrapper.source.config.get_text_config().vocab_size
    has_grown = model.config.get_text_config().vocab_size != rows
    ends = [*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()]
    for name, tensor in wrapper.weights().items():
        if has_grown and any(tensor is end for end in ends):
            tensor = whole(tensor)[:rows]
        yield name, tensor


def _checksum(name: str, tensor: Tensor, ranks: Ranks) -> dict[str, str]:
    """`{name: checksum}`. Floats are taken as bf16, so that a base loaded in fp32 and in bf16 gives the same."""
    values = tensor.detach().bfloat16() if tensor.is_floating_point() else tensor.data
    return tensor_checksums({name: values}, ranks)


def _combined(wrapper: ModelWrapper, part: str, checksums: dict[str, str]) -> dict[str, str]:
    """One fingerprint of all the `checksums`, under the key `part`, and one of the embedding's alone."""
    embedding = wrapper.model.get_input_embeddings().weight
    of_embedding = [checksums[name] for name, tensor in wrapper.weights().items() if tensor is embedding]
    return {part: _hash(sorted(checksums.items())), EMBEDDING: _hash(of_embedding)}


def _hash(values: list[Any]) -> str:
    # Saved adapters hold this hash of the `repr`, so the types within `values` cannot change either.
    return xxhash.xxh3_64_hexdigest(repr(values).encode())
