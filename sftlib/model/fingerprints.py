"""Fingerprints of a base model's weights, by which a run or an adapter knows it at any precision and layout."""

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


def of_model(wrapper: ModelWrapper, ranks: Ranks, part: str, unquantized: dict[str, str]) -> dict[str, str]:
    """The fingerprints of a loaded model's `part` and of its embedding, without any rows that it has grown by.

    `unquantized` has the checksums of the weights that were quantized as they loaded, from before that.
    """
    model, rows = wrapper.model, wrapper.source.config.get_text_config().vocab_size
    has_grown = model.config.get_text_config().vocab_size != rows
    ends = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
    found, of_embedding = dict(unquantized), []
    for name, tensor in wrapper.weights().items():
        # bitsandbytes keeps a weight's state under names such as `q_proj.weight.absmax`.
        is_quantized = name in unquantized or name.partition(".weight.")[0] + ".weight" in unquantized
        if part == QUANTIZED or (tensor.is_floating_point() and not is_quantized):
            found[name] = checksum(whole(tensor)[:rows] if has_grown and tensor in ends else tensor, ranks)
        if tensor is model.get_input_embeddings().weight:
            of_embedding.append(found[name])
    return {part: _hash(sorted(found.items())), EMBEDDING: _hash(of_embedding)}


def checksum(tensor: Tensor, ranks: Ranks = Ranks()) -> str:
    """Floats are taken as bf16, so that a base loaded in fp32 and in bf16 gives the same."""
    values = tensor.detach().bfloat16() if tensor.is_floating_point() else tensor.data
    return tensor_checksums({"": values}, ranks)[""]


def _hash(values: list[str] | list[tuple[str, str]]) -> str:
    # Saved adapters hold this hash of the `repr`, so the types within `values` cannot change either.
    return xxhash.xxh3_64_hexdigest(repr(values).encode())
