"""Scores from 0 to 100: exact match and F1 by SQuAD's official rules, or else exact match and chrF; and tool calls.

A new score needs its title in `TITLES`, its kinds of data in `score_names`, and its value in `Prediction.scores` and
`_scored_parts`. The settings' `SCORES` and the choices of --best-metric then name it too.
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from sacrebleu.metrics import CHRF

from sftlib.console import counted
from sftlib.data.corpus.dataset import CHARACTER_OR_WORD
from sftlib.data.encoding.call_syntax import Call, same_calls
from sftlib.data.example import NO_ANSWER, Kind

TITLES = {"val_loss": "loss", "loss": "loss", "exact_match": "exact match", "f1": "F1", "chrf": "chrF"}
TOOL_TITLES = {"tool_decision": "tool decision", "tool_name": "tool name", "tool_call": "tool call"}
TITLES |= TOOL_TITLES
# The keys that stand beside scores, and those of the scores on a part of the questions.
_NOT_SHOWN = re.compile(r"step|(\w+_)?questions|too_long|examples|missing|cut_short|(has|no)_answer_\w+|.*/.*")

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
    by_characters: bool = False  # whether its passage is in a script without spaces
    weight: float = 1.0  # how many of the data's questions it stands for, in a sample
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


def totals(answers: Sequence[Prediction]) -> dict[str, float]:
    """Each score over the answers that it applies to, by their weights. One that is missing counts as wrong."""
    result = {}
    for key, part in _scored_parts(answers).items():
        name = key.removeprefix("has_answer_").removeprefix("no_answer_")
        if name == "chrf":
            result[key] = _corpus_chrf(part)
        else:
            result[key] = fmean([answer.scores[name] for answer in part], [answer.weight for answer in part])
    return result


def _scored_parts(answers: Sequence[Prediction]) -> dict[str, Sequence[Prediction]]:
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
    for name in TOOL_TITLES:
        parts[name] = [answer for answer in answers if name in answer.scores]
    for name in answers[0].own_scores if answers else ():
        if all(name in answer.own_scores for answer in answers):
            parts[name] = answers
    return {key: part for key, part in parts.items() if any(answer.output is not None for answer in part)}


def _corpus_chrf(answers: Sequence[Prediction]) -> float:
    """The counts of n-grams are pooled, as in sacrebleu's `corpus_score`, which itself takes no weights."""
    chrf = CHRF()
    outputs, references = [answer.output or "" for answer in answers], [answer.references[0] for answer in answers]
    counts = np.array(chrf._extract_corpus_statistics(outputs, [references]))  # [answer, count]
    weights = np.array([answer.weight for answer in answers])
    return chrf._compute_score_from_stats((weights @ counts).tolist()).score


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
    for key, part in _scored_parts(answers).items():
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
    if name in TITLES and TITLES[name].islower():
        return TITLES[name].capitalize()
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
    decimals = 1 if name in TITLES and not name.endswith("loss") else 4
    return f"{value:.{decimals}f}"


def _f1(said: list[str], reference: list[str]) -> float:
    if not said or not reference:
        return float(said == reference)
    shared_words = (Counter(said) & Counter(reference)).total()
    return 2 * shared_words / (len(said) + len(reference))  # the harmonic mean of precision and recall
