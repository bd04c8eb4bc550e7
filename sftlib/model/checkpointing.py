"""Activation checkpointing that keeps the model's cache, which a fork needs and transformers' own turns off."""

import itertools
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from sftlib.model.blocks import text_blocks
from sftlib.model.caches import with_own_layers


class Checkpointed:
    """A block's `forward`, which keeps only its inputs in training, and runs again in the backward pass."""

    def __init__(self, block: Any) -> None:
        self.block = block
        self.forward = block.forward
        self._cache_layers = {part.layer_idx for part in block.modules() if hasattr(part, "layer_idx")}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self.block.training and torch.is_grad_enabled()):
            return self.forward(*args, **kwargs)
        cache = next((value for value in (*args, *kwargs.values()) if isinstance(value, Cache)), None)
        # The first run updates the cache. A later one gets a copy of it as it was, so that it computes the same.
        before = None if cache is None else with_own_layers(cache, self._cache_layers)
        runs = itertools.count()

        def run(*args: Any) -> Any:
            if not next(runs) or cache is None:
                return self.forward(*args, **kwargs)
            copy = with_own_layers(before, self._cache_layers)
            keywords = {name: copy if value is cache else value for name, value in kwargs.items()}
            return self.forward(*(copy if value is cache else value for value in args), **keywords)

        return checkpoint(run, *args, use_reentrant=False)


def take_over_checkpointing(model: Any) -> None:
    """Of the blocks that transformers has been told to checkpoint. A model that does it in its own code goes on so."""
    blocks = [block for block in text_blocks(model).values() if getattr(block, "gradient_checkpointing", False)]
    for block in blocks:
        block.forward = Checkpointed(block)
    for module in model.modules() if blocks else ():
        if getattr(module, "gradient_checkpointing", False):
            module.gradient_checkpointing = False
