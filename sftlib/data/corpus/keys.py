"""Hashes that tell which examples are the same, and which ask the same."""

import functools
import json
import re
from typing import Any

import numpy as np
import xxhash

from sftlib.data.example import SYSTEM_ROLES, Example, trained_replies

PROMPT_KEYS = 4  # for each example; a scripted opening is seldom longer than three exchanges
_CALENDAR = (
    "(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?|Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|"
    "May|June?|July?|Aug(?:ust)?|Sep(?:tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?"
)
_DATE = r"(?:\w{1,12}\W{1,3})?\d{1,2}\W{1,3}(?:\w{1,12}\W{1,3}){1,3}(?:19|20)\d\d"  # such as "lundi 3 mars 2025"
_STAMPS = re.compile(rf"\b(?:{_DATE}|{_CALENDAR}|[AP]M|[0-9a-fA-F-]{{0,36}}\d[\w-]{{0,36}})\b")


def content_key(example: Example) -> int:
    """Equal for examples that say the same, whatever their ids."""
    structure: Any = ""
    if example.kind in ("chat", "tokens"):
        sequences = [
            [xxhash.xxh3_64_intdigest(ids.tobytes()), xxhash.xxh3_64_intdigest(mask.tobytes())]
            for ids, mask in example.sequences
        ]
        structure = json.dumps([example.messages, example.tools, sequences], sort_keys=True, default=str)
    parts = (example.kind, example.system or "", example.passage, example.prompt, example.response, structure)
    text = "\0".join(parts)
    if example.chat_template_kwargs:
        text += json.dumps(example.chat_template_kwargs, sort_keys=True)
    return _hash(text)


def group_key(example: Example) -> int:
    """Equal for examples on one passage, or else identical."""
    if example.passage:
        return _hash(example.passage)
    return content_key(example)


def question_key(example: Example) -> int:
    return _hash(f"{example.passage}\0{example.prompt}") if example.passage else 0


def prompt_keys(example: Example, has_old_rules: bool = False) -> list[int]:
    """Hashes of what precedes each of the first trained replies, and then the last one.

    A passage stands for all its prompts. There are always `PROMPT_KEYS`, as the last is repeated:

        a pair             p p p p
        a chat of 2 turns  1 2 2 2
        a chat of 9 turns  1 2 3 9
    """
    if example.passage or example.kind == "text":
        return [group_key(example)] * PROMPT_KEYS
    keys = _token_prompts(example) if example.kind == "tokens" else _turn_prompts(example, has_old_rules)
    if not keys:  # nothing precedes its targets
        keys = [content_key(example)]
    first = keys[: PROMPT_KEYS - 1]
    return first + keys[-1:] * (PROMPT_KEYS - len(first))


def _turn_prompts(example: Example, has_old_rules: bool) -> list[int]:
    """A hash of all that precedes each trained reply. A pair has the key of the chat that says the same."""
    digest = xxhash.xxh3_64()
    if example.tools:
        digest.update(json.dumps(example.tools, sort_keys=True, default=str).encode())

    def add(role: str, text: str) -> None:
        if role in SYSTEM_ROLES and not has_old_rules:
            text = _without_stamps(text)
        digest.update(f"{role}\0{text}\0".encode(errors="surrogatepass"))

    if example.kind != "chat":
        if example.system:
            add("system", example.system)
        add("user", example.prompt)
        return [digest.intdigest()]
    keys = []
    trained = set(trained_replies(example))
    for index, turn in enumerate(example.messages):
        if index in trained:
            keys.append(digest.intdigest())
        add(turn["role"], turn.get("content", ""))
        calls = turn.get("tool_calls")
        if calls:  # without their ids, which may differ between chats that say the same
            add("calls", json.dumps([call.get("function") for call in calls], sort_keys=True, default=str))
    return keys


@functools.lru_cache(maxsize=64)
def _without_stamps(system: str) -> str:
    """A date, a time or an id in a system prompt does not make a row another question."""
    return " ".join(re.findall(r"\w+", _STAMPS.sub("", system)))


def _token_prompts(example: Example) -> list[int]:
    """Hashes of the ids before the runs of targets. A run from the second token on is a text, with no prompt."""
    keys = []
    for ids, mask in example.sequences:
        opens_run = mask[2:] & ~mask[1:-1]  # for each token from the third on
        starts = (np.flatnonzero(opens_run) + 2).tolist()
        if len(starts) > PROMPT_KEYS:  # `prompt_keys` keeps only the first few and the last
            starts = [*starts[: PROMPT_KEYS - 1], starts[-1]]
        keys += [xxhash.xxh3_64_intdigest(ids[:start].astype("<i4").tobytes()) for start in starts]
    return keys


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
