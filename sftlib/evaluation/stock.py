"""The model's own `generate`, which knows the cache of every architecture. Call these inside the forward pass."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from transformers import GenerationConfig

from sftlib.evaluation.forest import Prompt
from sftlib.model.loading import quietly
from sftlib.model.loss import on_device
from sftlib.model.network import Network


def replies(
    network: Network, prompts: Sequence[Prompt], max_new_tokens: int, stops: Collection[int], **options: Any
) -> list[list[int]]:
    """The new tokens of each prompt, stop token included."""
    rows = generate(network, prompts, max_new_tokens=max_new_tokens, eos_token_id=list(stops), **options).sequences
    new = rows[:, max(map(len, prompts)) :].tolist()
    return [row[: next((at + 1 for at, token in enumerate(row) if token in stops), None)] for row in new]


def generate(network: Network, prompts: Sequence[Prompt], padding: int = 0, **options: Any) -> Any:
    """Padded on the left, and greedy unless `options` say otherwise."""
    lengths = np.array([len(prompt) for prompt in prompts])
    real = np.arange(lengths.max())[::-1] < lengths[:, None]
    ids = np.full(real.shape, padding, np.int64)
    ids[real] = np.concatenate(prompts)
    model, own = network.model, network.model.generation_config
    # Whatever a call leaves unset is taken from the model's config, such as a published repetition penalty.
    model.generation_config = GenerationConfig(use_cache=True, pad_token_id=padding, return_dict_in_generate=True)
    try:
        with quietly():
            inputs = {"input_ids": on_device(network, ids), "attention_mask": on_device(network, real).long()}
            return model.generate(**inputs, synced_gpus=False, **options)
    finally:
        model.generation_config = own
