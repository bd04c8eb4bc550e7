"""Rows whose own columns speak against their reply: it is judged wrong, has no weight, or was cut short."""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

import xxhash

from sftlib.data.example import Example, LeftOut, asked_text, reply_text
from sftlib.data.formats.beside import AllRows
from sftlib.data.formats.dialects.turns import is_cut
from sftlib.data.formats.dialects.unread import Unread, snake_case
from sftlib.data.formats.fields import Fields, get, has_field, is_blank, lookup

_WEIGHT = re.compile(r"((sample|loss|example)_)?weight")
_PLAIN = re.compile(r"kto_(tag|label)|is_(correct|good|desirable)|correct|desirable")  # a verdict by its very name
_FOR = re.compile(
    rf"{_PLAIN.pattern}|label|verdict|feedback|reward|correctness|thumbs_up|loss(_mask)?"
    r"|(is_|do_|should_|compute_|use_for_)?(good|accepted|approved|valid|passed|success|helpful|train(ing)?|loss)"
)
_JUDGES = re.compile(r"is_(correct|good|desirable)|verdict|correctness")  # even beside a third value, such as "unknown"
_AGAINST = re.compile(r"(is_)?(wrong|incorrect|bad|rejected|invalid|hallucinated|skip|ignored?|excluded?|masked)")
_ENDINGS = {  # where a row says why its reply ended, under the column that holds it
    **{name: name for name in ("finish_reason", "stop_reason", "done_reason")},
    "choices": "choices.0.finish_reason",
    "candidates": "candidates.0.finishReason",
    "response": "response.choices.0.finish_reason",
    "incomplete_details": "incomplete_details.reason",
}
_WORDS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "right", "correct", "accepted", "pass", "up"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "-1.0", "no", "bad", "wrong", "incorrect", "rejected"), False),
    **dict.fromkeys(("fail", "down"), False),
}
_SAYS_NO = re.compile(r"\W*(no|not|non|false|0|negative)\b", re.IGNORECASE)
_FEW_ROWS = 5  # of which two replies may be all by chance
_FEW_REPLIES = 20  # different ones, on one side of a label that is a class
_PROMPTS_KEPT = 20_000


def _spelt(value: Any) -> str:
    return str(value).strip().lower()


def _truth(value: Any) -> bool | None:
    """Return true or false, also as a table spells them. A number is neither, as 0 and 1 may be classes."""
    return {"true": True, "false": False}.get(_spelt(value)) if isinstance(value, bool | str) else None


def _is_good(value: Any, name: str) -> bool | None:
    """Return what the value would say of the reply if it were a verdict, or None if it cannot be one."""
    if isinstance(value, list):
        return 0 not in value if "loss" in name else None
    said = _WORDS.get(_spelt(value))
    return not said if said is not None and _AGAINST.fullmatch(name) else said


@functools.lru_cache(maxsize=256)
def _speaking(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return the columns that may speak of the reply, each with its name in snake case."""
    pairs = [(spelling, snake_case(spelling)) for spelling in names]
    patterns = (_WEIGHT, _FOR, _AGAINST)
    return [pair for pair in pairs if pair[1] in _ENDINGS or any(usual.fullmatch(pair[1]) for usual in patterns)]


def _left_out(name: str, value: Any) -> LeftOut:
    left_out = LeftOut(f"left out, as its {name} is {value}; --ignore-field {name} trains on such rows too")
    left_out.field = name
    return left_out


class Verdicts:
    """Leaves out a source's rows where that is plain, and collects in `unclear` the columns where it is not.

    `ignored` are the values of --ignore-field, among which `label=false` leaves out the rows whose label is false.
    """

    def __init__(self, taken: Collection[str], all_rows: AllRows, ignored: Collection[str] = ()) -> None:
        self._conditions = [condition.rpartition("=")[::2] for condition in ignored if "=" in condition]
        self._taken = {snake_case(name) for name in (*taken, *dict(self._conditions))}
        self._all_rows = all_rows
        self._meanings: dict[str, str] = {}
        self.unclear: dict[str, set[str]] = {}  # each with its values that would speak against a reply

    def check(self, example: Example, fields: Fields, unread: Unread) -> list[str]:
        """Raise `LeftOut` for a row that is not to be trained on. Return the columns that were heeded."""
        if unread.cut:
            raise _left_out(*unread.cut)
        heeded = []
        for name, unwanted in self._conditions:
            if has_field(fields, name):
                if _spelt(lookup(fields, name)) == _spelt(unwanted):
                    raise LeftOut(f"left out by --ignore-field {name}={unwanted}")
                heeded.append(name)
        for spelling, name in _speaking(tuple(fields)):
            value = fields[spelling]
            if name in self._taken or is_blank(value):
                continue
            if name in _ENDINGS:
                path = spelling if _ENDINGS[name] == name else _ENDINGS[name]
                last = path.rpartition(".")[2]
                if has_field(fields, path) and snake_case(last) not in unread.ignored and is_cut(lookup(fields, path)):
                    raise _left_out(last, lookup(fields, path))
                if path == spelling:
                    heeded.append(spelling)
            elif _WEIGHT.fullmatch(name):
                if _spelt(value) in ("0", "0.0", "false"):
                    raise _left_out(spelling, 0)
            elif example.kind not in ("text", "tokens"):
                self._check_verdict(spelling, name, value)
                if _PLAIN.fullmatch(name) and _truth(value):
                    heeded.append(spelling)
        return heeded

    def _check_verdict(self, spelling: str, name: str, value: Any) -> None:
        if _is_good(value, name) is not False:
            return
        if spelling not in self._meanings:
            self._meanings[spelling] = self._meaning(spelling, name)
        if self._meanings[spelling] == "verdict":
            raise _left_out(spelling, _spelt(value))
        if self._meanings[spelling] == "unclear":
            self.unclear.setdefault(spelling, set()).update([] if isinstance(value, list) else [_spelt(value)])

    def _meaning(self, spelling: str, name: str) -> Literal["verdict", "class", "unclear"]:
        """Read all rows to tell a column that judges the replies from one that they only repeat."""
        sides = _Sides()
        is_boolean = True
        for fields, example in self._all_rows():
            value = fields.get(spelling)
            is_good = True if is_blank(value) else _is_good(value, name)
            if is_good is None and _JUDGES.fullmatch(name):
                continue
            if is_good is None:
                return "class"
            is_boolean = is_boolean and (is_blank(value) or _truth(value) is not None)
            sides.add(example, is_good)
        is_named_so = bool(_PLAIN.fullmatch(name)) and (is_boolean or name != "correct")  # or it numbers a choice
        if name.startswith("kto_") or (sides.share_prompts() and (is_named_so or (is_boolean and name == "label"))):
            return "verdict"
        if sides.share_prompts() or not sides.follow_replies():
            return "verdict" if is_named_so else "unclear"
        return "class" if name == "label" else "unclear"


@dataclass
class _Sides:
    """What the rows that a column calls good have in common with those that it calls bad, in bounded memory."""

    rows: dict[bool, int] = field(default_factory=lambda: {True: 0, False: 0})
    refusals: dict[bool, int] = field(default_factory=lambda: {True: 0, False: 0})
    replies: dict[bool, set[str]] = field(default_factory=lambda: {True: set(), False: set()})
    prompts: set[tuple[int, bool]] = field(default_factory=set)
    below: int = 2**64  # prompts are sampled by their hash, so the sample is the same in any order of the rows

    def add(self, example: Example, is_good: bool) -> None:
        reply = reply_text(example)
        self.rows[is_good] += 1
        self.refusals[is_good] += bool(_SAYS_NO.match(reply))
        if len(self.replies[is_good]) <= _FEW_REPLIES:
            self.replies[is_good].add(reply)
        key = xxhash.xxh3_64_intdigest(asked_text(example).encode(errors="replace"))
        if key < self.below:
            self.prompts.add((key, is_good))
        while len(self.prompts) > _PROMPTS_KEPT:
            self.below //= 2
            self.prompts = {prompt for prompt in self.prompts if prompt[0] < self.below}

    def share_prompts(self) -> bool:
        """Whether most prompts with a bad reply have a good one too. A few may be a class's noise."""
        bad = [key for key, is_good in self.prompts if not is_good]
        return 2 * sum((key, True) in self.prompts for key in bad) > len(bad)

    def follow_replies(self) -> bool:
        """Whether the reply tells the side: the bad ones all say no, or each side repeats a few of its own."""
        if self.refusals == {True: 0, False: self.rows[False]}:
            return True
        repeat = all(0 < len(self.replies[side]) <= min(_FEW_REPLIES, self.rows[side] / 2) for side in (True, False))
        return repeat and self.replies[True].isdisjoint(self.replies[False])


class OldVerdicts(Verdicts):
    """The rule of runs that have `DataSettings.has_old_rules`, which goes by the first rows alone."""

    def __init__(self, taken: Collection[str], first_rows: list[tuple[Fields, Example]]) -> None:
        super().__init__(taken, lambda: first_rows)
        self._columns = [name for name in ("label", "kto_tag") if name not in taken and self._is_verdict(name)]

    def check(self, example: Example, fields: Fields, unread: Unread) -> list[str]:
        for name in self._columns:
            if _truth(get(fields, name)) is False:
                raise _left_out(name, "false")
        return [name for name in fields if snake_case(name) in self._columns]

    def _is_verdict(self, name: str) -> bool:
        given = [(get(fields, name), row) for fields, row in self._all_rows() if get(fields, name) not in (None, "")]
        if any(_truth(value) is None for value, _ in given):
            return False
        good, bad = ([row for value, row in given if _truth(value) is side] for side in (True, False))
        asked = [{str(row.messages[:-1]) if row.messages else row.prompt for row in side} for side in (good, bad)]
        if not bad or asked[0] & asked[1]:
            return True
        right, wrong = (
            {row.messages[-1]["content"] if row.messages else row.response for row in side} for side in (good, bad)
        )
        says_no = all(map(_SAYS_NO.match, wrong)) and not any(map(_SAYS_NO.match, right))
        return not (says_no or (len(given) > _FEW_ROWS and len(right) == len(wrong) == 1))
