"""A `{id: text}` file, as SQuAD's official script takes it. Nothing here imports torch."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from sftlib.console import warn
from sftlib.data.corpus.dataset import is_unspaced
from sftlib.data.encoding.turns import trained_turns
from sftlib.data.example import BadRow, Example, last_user_text
from sftlib.errors import InputError
from sftlib.evaluation.scores import Prediction

_SHAPE = 'give one JSON object such as {"id-1": "Paris", "id-2": ""}'


def read_predictions(path: Path, examples: Iterable[Example]) -> list[Prediction]:
    """An answer for each example that has a reply. One that the file lacks counts as wrong."""
    predictions = _read(path)
    answers = []
    has_calls = False
    for example in examples:
        if example.kind not in ("text", "tokens"):
            answers.append(_answer(example, predictions))
            has_calls |= any(message.get("tool_calls") for message in example.messages)
    if has_calls:
        warn("only each chat's last reply is scored; its tool calls need a chat template, so use --model for those")
    if not answers:
        raise InputError("--predictions needs data with replies to compare with; give SQuAD, pairs or chats")
    require_distinct([answer.id for answer in answers], "--predictions")
    missing = [answer.id for answer in answers if answer.output is None]
    if len(missing) == len(answers):
        raise InputError(f"--predictions {path} has none of the data's ids, such as {missing[0]!r}; check --data")
    if missing:
        warn(f"{path} lacks {len(missing):,} of {len(answers):,} ids, such as {missing[0]!r}; they count as wrong")
    return answers


def as_predictions(answers: Sequence[Prediction]) -> str:
    """The file's text. A question that was too long to run is left out, so that it stays wrong."""
    return json.dumps({answer.id: answer.output for answer in answers if answer.output is not None}, indent=1) + "\n"


def require_distinct(ids: Sequence[str], flag: str) -> None:
    for id, count in Counter(ids).most_common():
        if count > 1:
            raise InputError(f"{flag} goes by id, but {count} examples have the id {id!r}; give each its own")


def _read(path: Path) -> dict[str, str]:
    try:
        predictions = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"--predictions {path} cannot be read: {error.strerror}; check the path") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"--predictions {path} is not JSON ({error}); {_SHAPE}") from error
    if not isinstance(predictions, dict):
        raise InputError(f"--predictions {path} holds a {type(predictions).__name__}; {_SHAPE}")
    for id, text in predictions.items():
        if not isinstance(text, str):
            raise InputError(f"--predictions {path} has {json.dumps(text)[:40]} for {id!r}, not text; {_SHAPE}")
    return predictions


def _answer(example: Example, predictions: dict[str, str]) -> Prediction:
    """With the prompt and the references that a model's own answer would be shown and scored with."""
    id, prompt, references = example.id or "", example.prompt, example.references
    if example.kind == "pairs":
        references = (example.response.strip(),)
    elif example.kind == "chat":
        try:
            asked = trained_turns(example, "last")[0]
        except BadRow as error:
            raise InputError(f"example {id}: {error}") from error
        reply = asked.messages[-1]
        if reply.get("tool_calls"):
            raise InputError(f"example {id} ends on a tool call, which only a chat template can spell; use --model")
        prompt = last_user_text(asked)
        references = (reply["content"].strip(),)
    answer = Prediction(id=id, kind=example.kind, prompt=prompt, references=references, output=predictions.get(id))
    return replace(answer, by_characters=is_unspaced(example.passage))
