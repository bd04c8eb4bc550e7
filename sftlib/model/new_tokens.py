"""Tokens that a frozen base does not know. LoRA trains their rows of the embedding and the head, and no others."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.distributed.parallel_layout import whole
from sftlib.errors import InputError
from sftlib.model.blocks import name_of, table_of
from sftlib.model.wrapper import ModelWrapper

# The cosine above which two rows of the head cannot be told apart. For SmolLM2-135M's <|im_end|> and its nearest
# neighbour it is 1.000 in the base model, and 0.991 after instruction tuning.
ALIKE = 0.998
_SKETCH_WIDTH, _ROUGHLY_ALIKE = 64, 0.992  # which allows twice the angle
_CHUNK_ROWS = 512  # of the head, widened to fp32 at a time
_RARE = 0.01  # uses an example, below which a token that cannot be learnt does not stop a run


def unseen_tokens(model: PreTrainedModel, data: TokenizedDataset) -> list[int]:
    """Those of the data's targets, and of the chat template's markers, that pre-training never saw.

    Such a token has a head row like those of the other unseen tokens, or next to none. No change to the layers below
    can then make it win over its lookalikes, so a model tuned with LoRA could not write it.
    """
    rows = whole(table_of(model.get_output_embeddings()))  # [vocabulary, width]
    wanted = {*np.flatnonzero(data.target_counts).tolist(), *data.encoder.marker_ids}
    tokens = torch.tensor(sorted(token for token in wanted if token < len(rows)), device=rows.device)
    norms = torch.cat([chunk.float().norm(dim=1) for chunk in rows.split(_CHUNK_ROWS)])
    near_zero = tokens[norms[tokens] < 0.01 * norms.median()]
    # A random projection keeps angles roughly, which rules out most tokens at a small share of the cost.
    projection = torch.randn(rows.shape[1], _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    sketch = torch.cat([chunk.float() @ projection.to(rows.device) for chunk in rows.split(_CHUNK_ROWS)])
    suspects = _with_lookalikes(sketch, tokens, _ROUGHLY_ALIKE)
    return sorted({*near_zero.tolist(), *_with_lookalikes(rows, suspects, ALIKE).tolist()})


def _with_lookalikes(rows: Tensor, tokens: Tensor, cosine: float) -> Tensor:
    """Those of `tokens` whose row is within this cosine of another."""
    directions = functional.normalize(rows[tokens].float(), dim=1)
    nearest = directions.new_full((len(tokens),), -1)
    for start in range(0, len(rows), _CHUNK_ROWS):
        cosines = directions @ functional.normalize(rows[start : start + _CHUNK_ROWS].float(), dim=1).T
        is_here = (start <= tokens) & (tokens < start + _CHUNK_ROWS)
        cosines[is_here, tokens[is_here] - start] = -1  # a row is not its own lookalike
        nearest = nearest.maximum(cosines.amax(1))
    return tokens[nearest > cosine]


def rows_to_train(model: PreTrainedModel, tokens: list[int]) -> list[int] | dict[str, list[int]]:
    """peft's `trainable_token_indices`. It follows a tied head by itself."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head.weight is embedding.weight:
        return tokens
    return {name_of(model, embedding): tokens, name_of(model, head): tokens}


def require_learnable(wrapper: ModelWrapper, data: TokenizedDataset) -> None:
    """Refuse a run that cannot train the rows of unseen tokens which its replies need. Every rank must call this."""
    head = wrapper.model.get_output_embeddings()
    if head is None:
        return
    trained = [name for name, parameter in head.named_parameters() if parameter.requires_grad]
    if any("trainable_tokens" not in name for name in trained):  # all of the head trains
        return
    learning = wrapper.adapter.tokens if wrapper.adapter else []
    counts = data.target_counts
    frozen = [token for token in unseen_tokens(wrapper.model, data) if token not in learning]
    needed = [token for token in frozen if counts[token] > _RARE * len(data)]
    if not needed:
        return
    if wrapper.source.adapter:
        fix = "merge the adapter with `sftlib export`, and train a new one on that"
    elif wrapper.source.loaded is None:
        fix = "tune all weights, without --lora-r, as --qat4 and --tensor-parallel cannot train single rows"
    elif wrapper.adapter:
        fix = f"give its LoraConfig trainable_token_indices={rows_to_train(wrapper.model, needed)}"
    else:
        fix = "unfreeze the head"
    names = " ".join(data.encoder.tokenizer.convert_ids_to_tokens(needed[:8]))
    raise InputError(
        f"the replies have {names}, which {wrapper.source.name} was never trained on and could not learn to write "
        f"while those rows of its head are frozen; {fix}"
    )
