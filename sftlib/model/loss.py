"""Run a pack through the model's own forward pass, with logits only where there is a target."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sftlib.data.tree import Pack
from sftlib.model import masks
from sftlib.model.attention import faster
from sftlib.model.network import Network


def summed_loss(network: Network, pack: Pack) -> Tensor:
    """Cross-entropy, summed over the pack's targets."""

    def loss(network: Network) -> Tensor:
        logits = logits_at(network, pack.target_places, model_inputs(network, pack))
        return functional.cross_entropy(logits.float(), on_device(network, pack.target_ids), reduction="sum")

    return network(loss)


def model_inputs(network: Network, pack: Pack) -> dict[str, Any]:
    inputs: dict[str, Any] = {"input_ids": on_device(network, pack.input_ids), "use_cache": False}
    if pack.lengths is not None:
        inputs["attention_mask"] = on_device(network, np.arange(pack.input_ids.shape[1]) < pack.lengths[:, None]).long()
    if pack.positions is not None:
        # With no mask, transformers takes each restart of the positions for the start of a sequence.
        positions = on_device(network, pack.positions)
        inputs["position_ids"] = positions[None]
    if pack.layout == "tree":
        sees = masks.visible(on_device(network, pack.subtree_end))
        config, dtype = network.model.config, network.compute_dtype
        inputs["attention_mask"] = faster(masks.attention_masks(config, sees, positions, positions, dtype))
    return inputs


def logits_at(network: Network, places: Any, inputs: dict[str, Any]) -> Tensor:
    """[place, vocabulary] for indices into the flattened input. Call it inside the network's forward pass.

    The hidden states are picked on their way into the head, so whatever the model does to its logits, such as scaling
    or soft-capping, still happens. `logits_to_keep` does the same, but not on every model and not row by row.
    """
    index = on_device(network, places)
    with _picking(network.model.get_output_embeddings(), index, inputs["input_ids"].shape) as picked:
        logits = network.model(**inputs).logits.flatten(0, 1)
    return logits if picked else logits[index]


def on_device(network: Network, array: Any) -> Tensor:
    return torch.as_tensor(array).to(network.placement.device, non_blocking=True)


@contextmanager
def _picking(head: Any, index: Tensor, shape: torch.Size) -> Iterator[list[bool]]:
    """Yields a list that stays empty if the model never sends its hidden states through a head module."""
    picked: list[bool] = []

    def pick(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if arguments[0].shape[:-1] != shape:
            return arguments
        picked.append(True)
        return (arguments[0].flatten(0, 1).index_select(0, index)[None], *arguments[1:])

    handle = head.register_forward_pre_hook(pick, prepend=True) if head is not None else None
    try:
        yield picked
    finally:
        if handle:
            handle.remove()
