"""Notice a stop token that a frozen model cannot learn to produce."""

from collections.abc import Iterable

from torch.nn import functional

from sftlib.model.network import Network
from sftlib.model.placement import whole

ALIKE = 0.97  # cosine above which two rows of the head cannot be told apart


def untrained_stop_tokens(network: Network, stops: Iterable[int]) -> list[int]:
    """A token that pre-training never saw has a head row like those of the other unseen tokens, or next to none.

    No change to the layers below can then make it win over its lookalikes, so a model tuned with LoRA never stops.
    """
    rows = whole(network.model.get_output_embeddings().weight)
    norms = rows.norm(dim=1).float()
    untrained = []
    for token in stops:
        cosines = (rows @ functional.normalize(rows[token], dim=0)).float() / norms.clamp(min=1e-12)
        if norms[token] < 0.01 * norms.median() or int((cosines > ALIKE).sum()) > 1:
            untrained.append(token)
    return untrained
