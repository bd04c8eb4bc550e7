"""Scores from 0 to 100: exact match and F1 by SQuAD's official rules, or else exact match and chrF; and tool calls.

A new score needs its title in `TITLES`, its kinds of data in `score_names`, and its value in `Prediction.scores` and
`totals`. The settings' `SCORES` and the choices of --best-metric then name it too.
"""

import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

from sacrebleu.metrics import CHRF

from sftlib.console import counted
from sftlib.data.encoding.call_syntax import Call, same_calls
from sftlib.data.example import NO_ANSWER, Kind

TITLES = {"val_loss": "loss", "loss": "loss", "exact_match": "exact match", "f1": "F1", "chrf": "chrF"}
TOOL_TITLES = {"tool_decision": "tool decision", "tool_name": "tool name", "tool_call": "tool call"}
TITLES |= TOOL_TITLES
_COUNTS = ("step", "questions", "too_long", "examples", "missing", "cut_short")  # which stand beside scores

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


@dataclass(frozen=True, kw_only=True)
class Prediction:
    id: str
    kind: Kind
    prompt: str
    references: tuple[str, ...]  # none for a question that has no answer
    output: str | None  # None where there is none, which is wrong whatever the references are
    cut_short: bool = False  # by the limit on new tokens
    source: str | None = None  # its name, where there are several
    place: str = ""
    expected_calls: Sequence[Call] | None = None  # None if it gets no tool scores
    calls: Sequence[Call] = ()  # in the output
    own_scores: dict[str, float] = field(default_factory=dict)  # of the user's metrics

    @cached_property
    def scores(self) -> dict[str, float]:
        return self._text_scores() | self._tool_scores() | self.own_scores

    def _tool_scores(self) -> dict[str, float]:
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
            return dict.fromkeys(score_names([self.kind]), 0.0)
        if self.kind == "squad":
            return squad_scores(self.output, self.references)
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
        row |= self.scores
        if self.source is not None:
            row["source"] = self.source
        if self.expected_calls is not None:
            row["calls"] = list(self.calls)
        if self.cut_short:
            row["cut_short"] = True
        return row


def score_names(kinds: Iterable[Kind]) -> list[str]:
    """The scores that questions of these kinds get."""
    names = set()
    for kind in kinds:
        names.add("exact_match")
        names.add("f1" if kind == "squad" else "chrf")
    return [name for name in TITLES if name in names]


def squad_words(text: str) -> list[str]:
    """What SQuAD compares: "The U.S. Navy" is ["us", "navy"]."""
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def squad_scores(output: str, references: Sequence[str]) -> dict[str, float]:
    """Each score's best over the references. A question with no answer is matched by an output with no words."""
    said = squad_words(output)
    accepted = [words for words in map(squad_words, references) if words] or [[]]
    return {"exact_match": 100.0 * (said in accepted), "f1": 100 * max(_f1(said, words) for words in accepted)}


def as_prediction(reply: str, kind: Kind, references: Sequence[str]) -> str:
    """A model declines a SQuAD question with a word, which the official rules write as the empty text."""
    declines = kind == "squad" and squad_words(reply) == [NO_ANSWER]
    is_the_answer = [NO_ANSWER] in map(squad_words, references)  # a passage may itself use the word
    if declines and not is_the_answer:
        return ""
    return reply


def totals(answers: Sequence[Prediction]) -> dict[str, float]:
    """Each score over the answers that it applies to. chrF pools its counts over them, as sacrebleu does.

    A question that got no answer counts as wrong. Where none got one, nothing was measured, so there is no score.
    """
    squad = [answer for answer in answers if answer.kind == "squad"]
    others = [answer for answer in answers if answer.kind != "squad"]
    # Most of a call's characters are its syntax, so a wrong one would raise chrF. It counts only where all are calls.
    others = [answer for answer in others if not answer.expected_calls] or others
    result = _mean(answers, "exact_match") | _mean(squad, "f1")
    if _any_answered(others):
        references = [[answer.references[0] for answer in others]]
        result["chrf"] = CHRF().corpus_score([answer.output or "" for answer in others], references).score
    impossible = [answer for answer in squad if not answer.references]
    if impossible:  # SQuAD v2.0, whose two kinds of question are also scored apart
        possible = [answer for answer in squad if answer.references]
        for prefix, part in (("has_answer_", possible), ("no_answer_", impossible)):
            result |= _mean(part, "exact_match", prefix) | _mean(part, "f1", prefix)
    for name in TOOL_TITLES:
        result |= _mean([answer for answer in answers if name in answer.scores], name)
    for name in answers[0].own_scores if answers else ():
        if all(name in answer.own_scores for answer in answers):
            result |= _mean(answers, name)
    return result


def totals_by_source(answers: Sequence[Prediction]) -> dict[str, float]:
    """Such as `f1/squad`: each source's scores, by the rules of its own kind."""
    result: dict[str, float] = {}
    for source in dict.fromkeys(answer.source for answer in answers if answer.source is not None):
        part = [answer for answer in answers if answer.source == source]
        own = totals(part)
        if too_long := sum(answer.output is None for answer in part):
            own |= {"questions": len(part), "too_long": too_long}
        result |= {f"{name}/{source}": value for name, value in own.items()}
    return result


def shown_names(row: dict[str, Any]) -> list[str]:
    """The loss and the scores in a validation's row, a user's own last. Those of a part of the data are left out."""
    parts = ("has_answer_", "no_answer_")
    own = [name for name in row if name not in (*TITLES, *_COUNTS) and "/" not in name and not name.startswith(parts)]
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
    if name in TITLES and TITLES[name].islower():
        return TITLES[name].capitalize()
    return title(name)


def in_words(scores: dict[str, Any]) -> str:
    """Such as "loss 1.0312, exact match 50.0, F1 61.3"."""
    words = [f"{title(name)} {number(name, scores[name])}" for name in shown_names(scores)]
    parts = {"with an answer": "has_answer_f1", "without": "no_answer_f1"}
    split = ", ".join(f"{scores[name]:.1f} {part}" for part, name in parts.items() if name in scores)
    text = ", ".join(words) or "no scores"
    if split:
        text += f" (F1 {split})"
    by_source = [f"\n  {source}: {in_words(own)}" for source, own in of_each_source(scores).items()]
    return text + answered_note(scores) + "".join(by_source)


def answered_note(scores: dict[str, Any]) -> str:
    """To stand beside scores for which some prompts were too long to run, such as " (7 of 9 questions answered)"."""
    unanswered = scores.get("too_long") or scores.get("missing")
    if not unanswered:
        return ""
    return f" ({scores['questions'] - unanswered:,} of {counted(scores['questions'], 'question')} answered)"


def number(name: str, value: float) -> str:
    """Scores from 0 to 100 need one decimal. A loss needs more, and a user's own score may."""
    name = name.partition("/")[0]
    decimals = 1 if name in TITLES and not name.endswith("loss") else 4
    return f"{value:.{decimals}f}"


def _f1(said: list[str], reference: list[str]) -> float:
    if not said or not reference:
        return float(said == reference)
    shared_words = (Counter(said) & Counter(reference)).total()
    return 2 * shared_words / (len(said) + len(reference))  # the harmonic mean of precision and recall


def _mean(answers: Sequence[Prediction], name: str, prefix: str = "") -> dict[str, float]:
    if not _any_answered(answers):
        return {}
    return {prefix + name: fmean(answer.scores[name] for answer in answers)}


def _any_answered(answers: Sequence[Prediction]) -> bool:
    return any(answer.output is not None for answer in answers)
