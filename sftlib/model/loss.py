"""Run a pack through the model's own forward pass, with logits only where there is a target."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from sftlib.data.tree import Pack
from sftlib.model import head, masks
from sftlib.model.attention import faster
from sftlib.model.network import Network

CHUNK_LOGITS = 2**26  # logits held at once: 256 MB in fp32, or 262 targets of a 256,000-token vocabulary


def summed_loss(network: Network, pack: Pack, chunk: int | None = None) -> Tensor:
    """Cross-entropy, summed over the pack's targets. More than `chunk` of them are taken a chunk at a time."""
    size = chunk or max(1, CHUNK_LOGITS // network.model.config.get_text_config().vocab_size)

    def loss(network: Network) -> Tensor:
        inputs, targets = model_inputs(network, pack), on_device(network, pack.target_ids)
        if len(targets) <= size or network.head_use != "chunked":
            return _cross_entropy(logits_at(network, pack.target_places, inputs), targets)
        hidden, to_logits = head.split_at_head(network.model, inputs, on_device(network, pack.target_places))

        def chunk_loss(states: Tensor, ids: Tensor) -> Tensor:
            return _cross_entropy(to_logits(states), ids)

        # A chunk's logits are dropped at once, and computed again in the backward pass.
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        return torch.stack([checkpoint(chunk_loss, *part, use_reentrant=False) for part in chunks]).sum()

    return network(loss)


def model_inputs(network: Network, pack: Pack) -> dict[str, Any]:
    inputs: dict[str, Any] = {"input_ids": on_device(network, pack.input_ids), "use_cache": False}
    if pack.lengths is not None:
        inputs["attention_mask"] = on_device(network, np.arange(pack.input_ids.shape[1]) < pack.lengths[:, None]).long()
    if pack.positions is not None:
        # With no mask, transformers takes each restart of the positions for the start of a sequence.
        inputs["position_ids"] = on_device(network, pack.positions)[None]
    if pack.layout == "tree":
        inputs["attention_mask"] = faster(dense_masks(network, pack))
    return inputs


def dense_masks(network: Network, pack: Pack) -> Any:
    sees, positions = masks.visible(on_device(network, pack.subtree_end)), on_device(network, pack.positions)
    return masks.attention_masks(network.model.config, sees, positions, positions, network.compute_dtype)


def logits_at(network: Network, places: Any, inputs: dict[str, Any]) -> Tensor:
    """[place, vocabulary] for indices into the flattened input. Call it inside the network's forward pass."""
    index = on_device(network, places)
    if network.head_use == "whole":
        return network.model(**inputs).logits.flatten(0, 1)[index]
    with head.feeding(network.model, lambda hidden: hidden.flatten(0, 1).index_select(0, index)):
        return network.model(**inputs).logits[0]


def on_device(network: Network, array: Any) -> Tensor:
    return torch.as_tensor(array).to(network.placement.device, non_blocking=True)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), targets, reduction="sum")
