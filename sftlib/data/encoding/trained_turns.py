"""Which turns of an example carry loss, and those turns of many examples as text and as ids."""

import dataclasses
import itertools
from typing import NamedTuple

from sftlib.data.encoding import limits
from sftlib.data.encoding.long_chats import write_turns
from sftlib.data.encoding.preamble import NO_PREAMBLE, Preamble
from sftlib.data.encoding.replies import Turn
from sftlib.data.encoding.sequences import TurnIds
from sftlib.data.encoding.turns import Turns
from sftlib.data.example import BadRow, Example, trained_replies

_MANY_TURNS = 8  # above this, a chat's length is checked first, and its history is written and tokenized once


class TrainedTurns(NamedTuple):
    """An example's trained turns, in three forms. Each list has an item for each turn."""

    examples: list[Example]  # the example up to that turn
    texts: list[Turn]
    ids: list[TurnIds]


def trained_turns(example: Example, train_on: str) -> list[Example]:
    """An example for each turn that carries loss, ending on that turn. Only a chat has more than one."""
    if example.kind != "chat":
        return [example]
    return [up_to(example, index) for index in _trained_indices(example, train_on)]


def up_to(chat: Example, index: int) -> Example:
    return dataclasses.replace(chat, messages=chat.messages[: index + 1])


def _trained_indices(chat: Example, train_on: str) -> list[int]:
    """Those of the `trained_replies` that --train-on keeps. A chat with none is a `BadRow`."""
    trained = trained_replies(chat)
    if not trained:
        raise BadRow("messages has no assistant turn to train on: none follows another turn without having weight 0")
    replies = sum(message["role"] == "assistant" for message in chat.messages[1:])
    if train_on == "all" and len(trained) < replies:
        raise BadRow("a turn has weight 0, but --train-on all puts loss on every turn; drop one of the two")
    return trained[-1:] if train_on == "last" else trained


def after_preamble(turns: Turns, example: Example, preamble: Preamble) -> Example:
    """A prompt that the chat template has written already has no place for one."""
    if preamble is NO_PREAMBLE or turns.is_rendered(example):
        return example
    return preamble.added_to(example)


def tokenize_trained(
    turns: Turns, examples: list[Example], preamble: Preamble, train_on: str, skip_above: int | None
) -> list[TrainedTurns | BadRow]:
    """Every example's trained turns. They are written one by one, and then tokenized in one batch.

    `skip_above` is the length past which an example will be left out, unless such examples are cut.
    """
    results: list[TrainedTurns | BadRow] = []
    all_parts: list[Example] = []
    all_texts: list[Turn] = []
    for example in examples:
        try:
            parts = _turns_to_write(turns, example, preamble, train_on, skip_above)
            is_long = len(parts) > _MANY_TURNS
            texts = write_turns(turns, parts) if is_long else list(map(turns.write, parts))
        except BadRow as error:
            results.append(error)
            continue
        except limits.TemplateTooSlow as error:
            error.example = example
            raise
        if is_long:
            results.append(TrainedTurns(parts, texts, turns.tokenize(parts, texts, of_one_chat=True)))
            continue
        results.append(TrainedTurns(parts, texts, ids=[]))
        all_parts += parts
        all_texts += texts

    all_ids = iter(turns.tokenize(all_parts, all_texts))
    for trained in results:
        if not isinstance(trained, BadRow) and not trained.ids:
            trained.ids.extend(itertools.islice(all_ids, len(trained.texts)))
    return results


def _turns_to_write(
    turns: Turns, example: Example, preamble: Preamble, train_on: str, skip_above: int | None
) -> list[Example]:
    if example.kind == "tokens":
        return []
    limits.check_size(example)
    example = after_preamble(turns, example, preamble)
    if example.kind != "chat":
        return [example]
    trained = _trained_indices(example, train_on)
    if len(trained) > _MANY_TURNS:
        # If the last turn is overlong, so is the example, and the others need not be rendered.
        last = up_to(example, trained[-1])
        if skip_above is not None and turns.ids(last).length > skip_above:
            return [last]
        limits.check_turns(example, len(trained))
    return [up_to(example, index) for index in trained]
