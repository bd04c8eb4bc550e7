"""Scores from 0 to 100: exact match with SQuAD's F1 or with chrF, and those of labels, JSON and tool calls.

A new score needs its title in `TITLES`, its value in `Prediction.scores`, and its answers in `scored_parts`. The
settings' `SCORES` then name it too.
"""

import json
import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray
from sacrebleu.metrics import CHRF

from sftlib.console import counted
from sftlib.data.corpus.dataset import CHARACTER_OR_WORD
from sftlib.data.encoding.call_syntax import Call, same_calls
from sftlib.data.example import NO_ANSWER, Kind

Scorer = Callable[[NDArray[np.float64]], float]
Fields = Counter[tuple[str, str, Any]]  # each value that holds no others: its path, its type, and itself

TITLES = {"val_loss": "loss", "loss": "loss", "perplexity": "perplexity"}
TITLES |= {"preference_accuracy": "preference accuracy", "reward_margin": "reward margin"}
TITLES |= {"exact_match": "exact match", "f1": "F1", "chrf": "chrF"}
JSON_TITLES = {"json_valid": "valid JSON", "json_match": "JSON match", "json_field_f1": "field F1"}
LABEL_TITLES = {"accuracy": "accuracy", "macro_f1": "macro F1"}
TOOL_TITLES = {"tool_decision": "tool decision", "tool_name": "tool name", "tool_call": "tool call"}
TITLES |= JSON_TITLES | LABEL_TITLES | TOOL_TITLES
# The keys that stand beside scores, and those of the scores on a part of the questions.
_NOT_SHOWN = re.compile(
    r"step|(\w+_)?questions|too_long|examples|missing|cut_short|(has|no)_answer_\w+|.*/.*"
    r"|model|unseen|per_label|per_field|confusions"
)

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


class Parsed(NamedTuple):
    """A reply as JSON. The order of keys, white space and the spelling of a number do not count."""

    fields: Fields  # with `[]` in the path of a list's items, in whatever order
    exact: Fields  # with their positions


@dataclass(frozen=True, kw_only=True)
class Prediction:
    id: str
    kind: Kind
    prompt: str
    references: tuple[str, ...]  # none for a question that has no answer
    output: str | None  # None where there is none, which is wrong whatever the references are
    cut_short: bool = False  # by the limit on new tokens
    by_characters: bool = False  # whether its passage is in a script without spaces
    weight: float = 1.0  # how many of the data's questions it stands for, in a sample
    source: str | None = None  # its name, where there are several
    place: str = ""
    expected_calls: Sequence[Call] | None = None  # None if it gets no tool scores
    calls: Sequence[Call] = ()  # in the output
    has_labels: bool = False  # whether its replies are a closed set
    label: str | None = None  # the likeliest of those, unless the prompt left them no room
    own_scores: dict[str, float] = field(default_factory=dict)  # of the user's metrics

    @cached_property
    def scores(self) -> dict[str, float]:
        scores = self._text_scores()
        if self.json_reference:
            scores |= json_scores(parsed(self.output), self.json_reference)
        if self.has_labels:
            scores["accuracy"] = 100.0 * (self.label == self.references[0])
        return scores | self.tool_scores() | self.own_scores

    @cached_property
    def json_reference(self) -> Parsed | None:
        """A tool call may be JSON too, and has scores of its own."""
        return None if self.kind == "squad" or self.expected_calls else parsed(self.references[0])

    def tool_scores(self) -> dict[str, float]:
        """The name and the arguments are scored only where the reference calls."""
        expected = self.expected_calls
        if expected is None:
            return {}
        right = {"tool_decision": self.output is not None and bool(self.calls) == bool(expected)}
        if expected:
            right["tool_name"] = same_calls(self.calls, expected, "name")
            right["tool_call"] = same_calls(self.calls, expected)
        return {name: 100.0 * is_right for name, is_right in right.items()}

    def _text_scores(self) -> dict[str, float]:
        if self.output is None:
            return {"exact_match": 0.0, "f1" if self.kind == "squad" else "chrf": 0.0}
        if self.kind == "squad":
            return squad_scores(self.output, self.references, self.by_characters)
        exact = self.output.strip() in (reference.strip() for reference in self.references)
        return {"exact_match": 100.0 * exact, "chrf": CHRF().sentence_score(self.output, self.references).score}

    def as_row(self) -> dict[str, Any]:
        """A line of answers/ and of --save-answers."""
        row: dict[str, Any] = {
            "id": self.id,
            "prompt": self.prompt,
            "references": list(self.references),
            "output": self.output,
        }
        if self.has_labels:
            row["likeliest_label"] = self.label
        row |= self.scores
        if self.source is not None:
            row["source"] = self.source
        if self.expected_calls is not None:
            row["calls"] = list(self.calls)
        if self.cut_short:
            row["cut_short"] = True
        return row


def squad_words(text: str) -> list[str]:
    """What SQuAD compares: "The U.S. Navy" is ["us", "navy"]."""
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def mlqa_words(text: str) -> list[str]:
    """What MLQA compares in a script without spaces: "NHKの番組。" is ["nhk", "の", "番", "組"]."""
    kept = (character for character in text.lower() if not unicodedata.category(character).startswith("P"))
    return CHARACTER_OR_WORD.findall("".join(kept).translate(_NO_PUNCTUATION))


def squad_scores(output: str, references: Sequence[str], by_characters: bool = False) -> dict[str, float]:
    """Each score's best over the references. A question with no answer is matched by an output with no words."""
    words_of = mlqa_words if by_characters else squad_words
    said = words_of(output)
    accepted = [words for words in map(words_of, references) if words] or [[]]
    return {"exact_match": 100.0 * (said in accepted), "f1": 100 * max(_f1(said, words) for words in accepted)}


def as_prediction(reply: str, kind: Kind, references: Sequence[str]) -> str:
    """A model declines a SQuAD question with a word, which the official rules write as the empty text."""
    declines = kind == "squad" and squad_words(reply) == [NO_ANSWER]
    is_the_answer = [NO_ANSWER] in map(squad_words, references)  # a passage may itself use the word
    if declines and not is_the_answer:
        return ""
    return reply


def parsed(text: str | None) -> Parsed | None:
    """None unless the whole text is a JSON object or list."""
    if not text or not text.lstrip().startswith(("{", "[")):
        return None
    try:
        value = json.loads(text, parse_float=Decimal, parse_int=Decimal, parse_constant=_refuse)
        leaves = list(_leaves(value, "", ()))
    except (ValueError, ArithmeticError, RecursionError):
        return None
    fields = Counter((path, type(leaf).__name__, leaf) for path, _, leaf in leaves if path)
    return Parsed(fields, Counter((repr(keys), type(leaf).__name__, leaf) for _, keys, leaf in leaves))


def json_scores(output: Parsed | None, reference: Parsed) -> dict[str, float]:
    if output is None:
        return {"json_valid": 0.0, "json_match": 0.0, "json_field_f1": 0.0}
    is_equal, total = output.exact == reference.exact, output.fields.total() + reference.fields.total()
    f1 = 2 * (output.fields & reference.fields).total() / total if total else is_equal
    return {"json_valid": 100.0, "json_match": 100.0 * is_equal, "json_field_f1": 100.0 * f1}


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


def _leaves(value: Any, path: str, keys: tuple[str | int, ...]) -> Iterator[tuple[str, tuple[str | int, ...], Any]]:
    """{"a": [{"b": 1}]} has one: ("a[].b", ("a", 0, "b"), 1). An empty object or list is one too."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key, (*keys, key))
    elif isinstance(value, list) and value:
        for position, item in enumerate(value):
            yield from _leaves(item, f"{path}[]", (*keys, position))
    elif isinstance(value, dict | list):
        yield path, keys, frozenset() if isinstance(value, dict) else ()
    else:
        yield path, keys, value


def totals(answers: Sequence[Prediction]) -> dict[str, float]:
    """Each score over the answers that it applies to, by their weights. One that is missing counts as wrong."""
    parts = scored_parts(answers).items()
    return {key: scorer(key, part)(np.array([answer.weight for answer in part])) for key, part in parts}


def scorer(key: str, answers: Sequence[Prediction]) -> Scorer:
    """A score's total over these answers, as a function of how much each counts."""
    name = key.removeprefix("has_answer_").removeprefix("no_answer_")
    if name == "chrf":
        return _corpus_chrf(answers)
    if name == "macro_f1" and name not in answers[0].own_scores:
        return _macro_f1(answers)
    values = np.array([answer.scores[name] for answer in answers])
    return lambda weights: float(np.float64(math.fsum((weights * values).tolist())) / math.fsum(weights.tolist()))


def scored_parts(answers: Sequence[Prediction]) -> dict[str, Sequence[Prediction]]:
    """The answers that each score is over. Where none of them has an output, nothing was measured, so it has none."""
    squad = [answer for answer in answers if answer.kind == "squad"]
    others = [answer for answer in answers if answer.kind != "squad"]
    # Most of a call's characters are its syntax, so a wrong one would raise chrF. It counts only where all are calls.
    others = [answer for answer in others if not answer.expected_calls] or others
    parts = {"exact_match": answers, "f1": squad, "chrf": others}
    impossible = [answer for answer in squad if not answer.references]
    if impossible:  # SQuAD v2.0, whose two kinds of question are also scored apart
        possible = [answer for answer in squad if answer.references]
        for prefix, part in (("has_answer_", possible), ("no_answer_", impossible)):
            parts |= {f"{prefix}exact_match": part, f"{prefix}f1": part}
    for name in JSON_TITLES:
        parts[name] = [answer for answer in answers if answer.json_reference]
    for name in LABEL_TITLES:
        parts[name] = [answer for answer in answers if answer.has_labels]
    for name in TOOL_TITLES:
        parts[name] = [answer for answer in answers if name in answer.tool_scores()]
    for name in answers[0].own_scores if answers else ():
        parts[name] = answers
    return {key: part for key, part in parts.items() if any(answer.output is not None for answer in part)}


def _corpus_chrf(answers: Sequence[Prediction]) -> Scorer:
    """The counts of n-grams are pooled, as in sacrebleu's `corpus_score`, which itself takes no weights."""
    chrf = CHRF()
    outputs, references = [answer.output or "" for answer in answers], [answer.references[0] for answer in answers]
    counts = np.array(chrf._extract_corpus_statistics(outputs, [references]))  # [answer, count]
    return lambda weights: chrf._compute_score_from_stats((weights @ counts).tolist()).score


def _macro_f1(answers: Sequence[Prediction]) -> Scorer:
    """The mean F1 of the labels that are a reference or a prediction, as in scikit-learn."""
    numbers: dict[str | None, int] = {None: 0}
    wanted = np.array([numbers.setdefault(answer.references[0], len(numbers)) for answer in answers])
    said = np.array([numbers.setdefault(answer.label, len(numbers)) for answer in answers])

    def macro_f1(weights: NDArray[np.float64]) -> float:
        right = np.bincount(wanted, weights * (said == wanted), len(numbers))[1:]
        both = (np.bincount(wanted, weights, len(numbers)) + np.bincount(said, weights, len(numbers)))[1:]
        return float(200 * (right[both > 0] / both[both > 0]).sum() / (both > 0).sum())

    return macro_f1


def with_counts(answers: Sequence[Prediction]) -> dict[str, float]:
    """The scores with their counts, and then the same for each source, under keys such as `f1/squad`."""
    result = _counted(answers)
    for source in dict.fromkeys(answer.source for answer in answers if answer.source is not None):
        own = _counted([answer for answer in answers if answer.source == source])
        result |= {f"{name}/{source}": value for name, value in own.items()}
    return result


def _counted(answers: Sequence[Prediction]) -> dict[str, float]:
    """A score that is over fewer than all the questions has a count of its own. A count of 0 is left out."""
    counts = {"questions": len(answers)}
    for key, part in scored_parts(answers).items():
        if len(part) < len(answers):
            counts[f"{key}_questions"] = len(part)
    counts["too_long"] = sum(answer.output is None for answer in answers)
    counts["cut_short"] = sum(answer.cut_short for answer in answers)
    return totals(answers) | {name: count for name, count in counts.items() if count}


def shown_names(row: dict[str, Any]) -> list[str]:
    """The loss and the scores in a validation's row, a user's own last. Those of a part of the data are left out."""
    own = [name for name in row if name not in TITLES and not _NOT_SHOWN.fullmatch(name)]
    return [name for name in TITLES if name in row] + own


def of_each_source(row: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """{"f1/a": 1, "val_loss/a": 2} gives {"a": {"f1": 1, "val_loss": 2}}."""
    sources: dict[str, dict[str, Any]] = {}
    for key, value in row.items():
        name, slash, source = key.partition("/")
        if slash:
            sources.setdefault(source, {})[name] = value
    return sources


def title(key: str) -> str:
    """Such as "F1", or "loss on gsm8k"."""
    name, slash, source = key.partition("/")
    return TITLES.get(name, name) + f" on {source}" * bool(slash)


def heading(name: str) -> str:
    """The title above a column or a chart."""
    if name == "val_loss":
        return "Validation loss"
    if name in TITLES and name != "chrf":
        return TITLES[name][0].upper() + TITLES[name][1:]
    return title(name)


def in_words(scores: dict[str, Any]) -> str:
    """Such as "loss 1.0312, exact match 50.0, F1 61.3 (32 questions)"."""
    text = ", ".join(f"{title(name)} {figure(scores, name)}" for name in shown_names(scores)) or "no scores"
    parts = {"with an answer": "has_answer_f1", "without": "no_answer_f1"}
    if split := ", ".join(f"{figure(scores, name)} {part}" for part, name in parts.items() if name in scores):
        text += f"; F1 {split}"
    by_source = [f"\n  {source}: {in_words(own)}" for source, own in of_each_source(scores).items()]
    return text + count_note(scores) + "".join(by_source)


def figure(row: dict[str, Any], name: str) -> str:
    """A score's value, and its own count if it is over only some of the questions, as in "50.0 (n=12)"."""
    count = row.get(f"{name}_questions")
    return number(name, row[name]) + (f" (n={count:,})" if count else "")


def count_note(row: dict[str, Any]) -> str:
    """What stands after a row's scores, such as " (7 of 9 questions answered), 2 cut short"."""
    if not row.get("questions"):
        return ""
    questions = counted(row["questions"], "question")
    if unanswered := row.get("too_long") or row.get("missing"):
        questions = f"{row['questions'] - unanswered:,} of {questions} answered"
    cut = f", {row['cut_short']:,} cut short" if row.get("cut_short") else ""
    return f" ({questions}){cut}"


def with_note(row: dict[str, Any], key: str) -> str:
    """One value of a validation's row as it is shown by itself. A source's score has that source's counts."""
    name, slash, source = key.partition("/")
    own = of_each_source(row)[source] if slash else row
    return figure(own, name) + ("" if name == "val_loss" else count_note(own))


def number(name: str, value: float) -> str:
    """Scores from 0 to 100 need one decimal. A loss needs more, and a user's own score may."""
    name = name.partition("/")[0].removeprefix("has_answer_").removeprefix("no_answer_")
    decimals = 1 if name in TITLES and not name.endswith(("loss", "margin")) else 4
    if name == "perplexity":
        decimals = 2
    if name in LABEL_TITLES and 0 < value < 1:  # a user's own accuracy may be a share
        decimals = 4
    return f"{value:.{decimals}f}"


def _f1(said: list[str], reference: list[str]) -> float:
    if not said or not reference:
        return float(said == reference)
    shared_words = (Counter(said) & Counter(reference)).total()
    return 2 * shared_words / (len(said) + len(reference))  # the harmonic mean of precision and recall
