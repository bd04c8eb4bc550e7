"""Whether the validation examples ask what the training examples do."""

import numpy as np
from numpy.typing import NDArray

from sftlib.console import counted
from sftlib.data.corpus import Pool
from sftlib.data.selection import telling_keys


def compare_sides(
    pool: Pool, chosen: NDArray[np.int64], val_pool: Pool, val_chosen: NDArray[np.int64]
) -> tuple[list[str], list[str]]:
    """Lines for the summary, and warnings."""
    held_out = val_pool is pool
    prompts = pool.prompt_keys() if held_out else np.concatenate([pool.prompt_keys(), val_pool.prompt_keys()])
    val = val_chosen if held_out else val_chosen + len(pool.everything)
    keys = telling_keys(prompts)
    seen = np.isin(keys[val], keys[chosen])
    lines, warnings = [], []
    if alike := int((np.isin(prompts[val, 0], prompts[chosen, 0]) & ~seen).sum()):
        lines.append(f"  sharing only a stock opening with the training data: {counted(alike, 'conversation')}")
    if count := int(seen.sum()):
        fix = (
            "Most of the data has one prompt, so --val-fraction split it by reply"
            if held_out
            else "Give separate --val-data, or split the data with --val-fraction"
        )
        warnings.append(
            f"training and validation data overlap: {count:,} of {counted(len(val), 'validation example')} "
            f"{'has' if count == 1 else 'have'} a prompt, passage or text that is trained on, "
            f"so validation will look better than it is. {fix}"
        )
    return lines, warnings
