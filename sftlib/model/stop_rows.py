"""Notice a stop token that a frozen model cannot learn to produce."""

from collections.abc import Iterable

import torch
from torch.nn import functional

from sftlib.model.network import Network
from sftlib.model.placement import whole

# The cosine above which two rows of the head cannot be told apart. For SmolLM2-135M's <|im_end|> and its nearest
# neighbour it is 1.000 in the base model, and 0.991 after instruction tuning.
ALIKE = 0.998


def untrained_stop_tokens(network: Network, stops: Iterable[int]) -> list[int]:
    """A token that pre-training never saw has a head row like those of the other unseen tokens, or next to none.

    No change to the layers below can then make it win over its lookalikes, so a model tuned with LoRA never stops.
    """
    rows = whole(network.model.get_output_embeddings().weight)
    norms = torch.cat([part.float().norm(dim=1) for part in rows.split(4096)])
    untrained = []
    for token in stops:
        direction = functional.normalize(rows[token].float(), dim=0)
        cosines = torch.cat([part.float() @ direction for part in rows.split(4096)]) / norms.clamp(min=1e-12)
        if norms[token] < 0.01 * norms.median() or int((cosines > ALIKE).sum()) > 1:
            untrained.append(token)
    return untrained
