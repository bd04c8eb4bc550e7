"""Column names: how their spellings are matched, and which of them mark a row as a table's header."""

import re

_GAPS = re.compile(r"[\s_-]+")

USUAL_NAMES = frozenset(
    {"id", "system", "context", "question", "answer", "answers", "instruction", "input", "output", "prompt"}
    | {"completion", "response", "query", "problem", "solution", "src", "dst", "tgt", "source", "target"}
    | {"user", "assistant", "text", "messages", "conversations", "input_ids", "labels", "loss_mask"}
)


def plain_name(name: object) -> str:
    """One spelling for a name in any case and spacing: "Input IDs " and "input-ids" are both "input_ids"."""
    return _GAPS.sub("_", str(name).strip().casefold())
