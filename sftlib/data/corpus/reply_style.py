"""Whether a data set's replies copy from their prompts or are labels. Such a model is to decode greedily."""

import re
from collections import Counter

import numpy as np

from sftlib.data.corpus.dataset import TokenizedDataset

EXAMPLES = 500  # from all over the data set
COPIED = 0.8  # of a reply's words that are in its prompt


def copies_or_labels(dataset: TokenizedDataset) -> bool:
    """Whether most replies answer on a passage, are another example's too, are JSON, or reuse their prompt's words."""
    indices = np.unique(np.linspace(0, len(dataset) - 1, EXAMPLES).astype(int))
    prompts, replies = zip(*(_texts(dataset, index) for index in indices), strict=True)
    times_said = Counter(replies)
    count = 0
    for index, prompt, reply in zip(indices, prompts, replies, strict=True):
        words = _words(reply)
        is_copied = len(words & _words(prompt)) >= COPIED * len(words)
        is_fields = re.fullmatch(r"\s*[\[{].*[]}]\s*", reply, re.DOTALL)
        count += bool(dataset.has_passage[index] or times_said[reply] > 1 or is_fields or is_copied)
    return count > len(indices) / 2


def _texts(dataset: TokenizedDataset, index: int) -> tuple[str, str]:
    """An example's prompt and its reply."""
    ids, mask = dataset.glance(index)[0]
    decode = dataset.encoder.tokenizer.decode
    return decode(ids[~mask].tolist()), decode(ids[mask][:-1].tolist())


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
