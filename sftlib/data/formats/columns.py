r"""What a column beside a format's own usually means, and what is done with it in each row.

    document     A cork weighs little.
    question     Which floats?             prompt      A cork weighs little.\n\nWhich floats? (A) brick (B) cork
    choices      ["brick", "cork"]
    reasoning    It is the lighter.        response    <think>\nIt is the lighter.\n</think>\n\nB
    answer       B
    is_correct   true                      (false leaves the row out)

Where one row leaves a meaning open, a pass over all of them settles it, so that their order does not matter.
"""

import functools
import re
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from sftlib.data.example import BadRow, Example, LeftOut, asked_text, reply_text
from sftlib.data.formats.chats import with_system_turn
from sftlib.data.formats.fields import as_text, find, if_structured, is_blank, labelled, labels_from, snake_case
from sftlib.data.formats.turns import is_cut
from sftlib.data.formats.unread import Unread
from sftlib.data.readers.rows import Fields

AllRows = Callable[[], Iterable[tuple[Fields, Example]]]  # starts a pass over a source's usable rows

# Each meaning, with the names in snake case that have it. A name may have several.
_MEANINGS = {
    # These go into the example.
    "system": r"system|sys(tem)?_(prompt|message|msg|instructions?)",
    "passage": r"(sql_|retrieved_)?(context|passage|paragraph|document|article)s?|story|background|schema",
    "choices": r"(answer_|mc\d?_)?(choices|options|endings)",
    "choice": r"(answer_)?[a-e]|(option|choice|op|ending|sol)_?[a-j\d]",
    "reasoning": r"reasoning(_content|_trace)?|thinking|chain_of_thought|(complex_)?co_?t",
    # These speak of the reply.
    "weight": r"((sample|loss|example)_)?weight",
    "ending": r"(finish|stop|done)_reason",
    "verdict": r"kto_(tag|label)|is_(correct|good|desirable)|correct|desirable",
    "grade": r"is_(correct|good|desirable)|verdict|correctness|rating|vote",  # even beside a value such as "unsure"
    "for": r"label|feedback|reward|thumbs_up|loss_mask"
    r"|(is_|do_|should_|compute_|use_for_)?(good|accepted|approved|valid|passed|success|helpful|train(ing)?|loss)",
    "against": r"(is_)?(wrong|incorrect|bad|rejected|invalid|hallucinated|skip|ignored?|excluded?|masked|thumbs_down)",
    # These are judged once all rows have been seen.
    "media": r"(\w+_)?(image|img|picture|photo|screenshot|audio|video)s?"
    r"(_?\d+|_(url|uri|path|file|name|bytes|base64)s?)?",
    "decoration": r".*(avatar|thumbnail|icon|logo|profile).*",
    "target": r"completion|response|answers?|output|solution|reply|target|labels?|summary|translation",
    "class": r"(\w+_)?(category|class|intent|sentiment|emotion|label(_\w+)?)",
    "explanation": r"(\w+_)?(explanation|rationale|justification|solution|answer|response|reply)",
    "steering": r"((target|tgt|to|dst|output)_)?(lang|language|locale|style|tone)|task|direction",
    "remark": r"(\w+_)?(note|comment|remark|thought)s?",
    "about": r"meta(data)?|authors?|licen[cs]e|citation|user_agent|original_\w+"  # even where it holds sentences
    r"|(\w+_)?(dates?|time|timestamp|at|tags?|keywords?|categor(y|ies)|urls?|links?)",
    "origin": r"(.*_)?(ids?|uuid|index|url|uri|link|date|time|timestamp|at|year|source|title|meta|metadata|count|tags?"
    r"|lang|language|author|licen[cs]e|domain|split|subset|file|path|page|score)|unnamed.*|",
}
_SPEAKING = frozenset(("weight", "ending", "verdict", "grade", "for", "against"))
_LOGGED_ENDINGS = {  # where a provider's response says why its reply ended, by the column that holds it
    "choices": "choices.0.finish_reason",
    "candidates": "candidates.0.finishReason",
    "response": "response.choices.0.finish_reason",
    "incomplete_details": "incomplete_details.reason",
}
# The values of a verdict. The first of these may be one under any name.
_CONDEMNING = {"wrong", "incorrect", "dislike", "downvote", "thumbs_down", "thumbs down", "👎"}
_BAD = _CONDEMNING | {"false", "0", "0.0", "-1", "-1.0", "no", "down", "bad", "rejected", "fail"}
_GOOD = {"right", "correct", "like", "upvote", "thumbs_up", "thumbs up", "👍"}
_GOOD |= {"true", "1", "1.0", "yes", "up", "good", "accepted", "pass"}
_SAYS_NO = re.compile(r"\W*(no|not|non|false|0|negative)\b", re.IGNORECASE)
_FEW_REPLIES = 20  # different ones, on one side of a label that is a class
_ID_OR_LINK = re.compile(r"[\w./:#-]+|https?://\S+", re.ASCII)
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")  # Thai to Chinese
_SENTENCE_ENDS = (".", "?", "!", "\u3002", "\uff1f", "\uff01", "\u0964", "\u061f")


@functools.lru_cache(maxsize=1024)
def meanings(name: str) -> frozenset[str]:
    return frozenset(meaning for meaning, names in _MEANINGS.items() if re.fullmatch(names, snake_case(name)))


def spelt(value: object) -> str:
    return str(value).strip().lower()


def is_id_or_link(text: str) -> bool:
    return not text.isalpha() and bool(_ID_OR_LINK.fullmatch(text))


def is_sentence(text: str) -> bool:
    """Tell whether a text says something, where an id, a link, a date, a name or some tags only label their row."""
    least = 2 if text.rstrip().endswith(_SENTENCE_ENDS) else 5  # words that are no names or numbers
    if text.isascii() and text.count(" ") < least - 1:
        return False
    if len(text) > 200:
        return True
    words = sum(word.isalpha() and not word.istitle() for word in text.rstrip(" .?!").split())
    if not text.isascii():
        words = max(words, len(_UNSPACED.findall(text)) // 3, len(text.split()) * (text.lower() == text.upper()))
    return words >= least


def is_passage(text: str) -> bool:
    """Tell whether a text is more than a title, which is short and has no full stop."""
    return is_sentence(text) and (len(text) > 100 or bool(re.search(r"\.(\s|$)|[\u3002\u0964]", text)))


class Beside:
    """Adds a system prompt, a passage, choices and reasoning to a source's examples.

    `taken` are the columns that the format reads. A template is the whole prompt, so nothing is added to one.
    """

    def __init__(self, taken: Collection[str], all_rows: AllRows, has_template: bool, may_be_squad: bool) -> None:
        self._taken = frozenset(snake_case(name.partition(".")[0]) for name in taken)
        self._all_rows = all_rows
        self._has_template = has_template
        self._may_be_squad = may_be_squad
        self._holds_text: dict[str, bool] = {}
        self.numberings: list[str] = []  # the first labels under which numbers name the choices; two leave it open
        # What has gone into prompts, for a message that writes the same as a --prompt-template.
        self.passages: dict[str, None] = {}
        self.choices: list[str] = []
        self.first_label = "A"

    def add(self, example: Example, fields: Fields) -> tuple[Example, list[str]]:
        """Give the example with these columns of its row, and their names."""
        names = _by_meaning(tuple(fields), self._taken)
        if not names or example.kind in ("text", "tokens"):
            return example, []
        asked, reply = asked_text(example), reply_text(example)
        systems = {name: fields[name] for name in names["system"] if isinstance(fields[name], str)}
        reasoning = self._texts(fields, names["reasoning"] if reply else [], f"{asked}\n{reply}")
        has_passage = self._has_template or example.kind == "squad"
        passages = self._texts(fields, [] if has_passage else names["passage"], asked)
        choices, by_label, choice_columns = self._choices(fields, names, asked, reply.strip())
        self.passages |= dict.fromkeys(passages)

        for name, system in systems.items():
            if is_blank(system) or as_text(system, name) in asked:
                continue
            if example.messages:
                example = replace(example, messages=tuple(with_system_turn(list(example.messages), system, name)))
            else:
                example = replace(example, system="\n\n".join(filter(None, [example.system, system])))
        passage, thoughts = "\n\n".join(passages.values()), "\n\n".join(reasoning.values())
        is_squad = self._may_be_squad and example.kind == "pairs" and (not example.system or "context" in passages)
        if passage and is_squad and not (choices or thoughts):
            reply = reply.strip()
            example = replace(example, kind="squad", passage=passage, response=reply, references=(reply,))
        elif passage or choices or thoughts:
            example = _with_texts(example, passage, choices, thoughts)
        if by_label:
            example = replace(example, choices=tuple((str(label), text) for label, text in by_label.items() if text))
        return example, [*systems, *passages, *choice_columns, *reasoning]

    def _texts(self, fields: Fields, names: list[str], known: str) -> dict[str, str]:
        """Give those of these columns whose text is not `known` yet, and in some row is more than an id or a title."""
        texts = {}
        for name in names:
            parts = _parts(fields.get(name))
            if all(is_blank(part) or part in known for part in parts):
                continue
            if name not in self._holds_text:
                is_text = functools.partial(_has_its_meaning, name)
                self._holds_text[name] = any(map(is_text, parts)) or any(
                    is_text(part) for row, _ in self._all_rows() for part in _parts(row.get(name))
                )
            if self._holds_text[name]:
                texts[name] = as_text("\n\n".join(parts), name)
        return texts

    def _choices(
        self, fields: Fields, names: dict[str, list[str]], asked: str, answer: str
    ) -> tuple[str, dict[str, str], list[str]]:
        """Give the choices as they follow the prompt, the same by the answers' labels, and their columns."""
        if self._has_template:
            return "", {}, []
        choices, columns = _listed(fields, names)
        if isinstance(choices, str):
            return ("" if choices in asked else choices), {}, columns
        texts = list(choices.values() if isinstance(choices, dict) else choices)
        if all(text in asked and re.search(rf"\b\w[).:]\s*{re.escape(text)}", asked) for text in texts):
            return "", {}, columns
        if isinstance(choices, list):
            self.first_label = "a" if re.fullmatch("[a-j]", answer) and answer not in texts else "A"
            if answer.isdecimal():
                self.numberings = self.numberings or self._fitting_numberings()
                self.first_label = self.numberings[0]
            choices = dict(zip(labels_from(self.first_label, len(texts)), texts, strict=True))
        self.choices = columns
        return " ".join(f"({label}) {text}" for label, text in choices.items() if text), choices, columns

    def _fitting_numberings(self) -> list[str]:
        """Give the first labels under which each answer names a choice, or a letter if the answers quote them."""
        fitting, is_quoted = ["0", "1"], True
        for fields, example in self._all_rows():
            names = _by_meaning(tuple(fields), self._taken)
            choices = _listed(fields, names)[0] if names else None
            if isinstance(choices, list) and choices:
                answer = reply_text(example).strip()
                is_quoted = is_quoted and answer in choices
                fitting = [first for first in fitting if answer in labels_from(first, len(choices))]
        return fitting if fitting and not is_quoted else ["A"]


@functools.lru_cache(maxsize=256)
def _by_meaning(names: tuple[str, ...], taken: frozenset[str]) -> dict[str, list[str]]:
    free = [name for name in names if snake_case(name) not in taken]
    wanted = ("system", "passage", "choices", "choice", "reasoning")
    found = {meaning: [name for name in free if meaning in meanings(name)] for meaning in wanted}
    return found if any(found.values()) else {}


def _has_its_meaning(name: str, text: str) -> bool:
    if snake_case(name) in ("context", "passage", "schema"):  # which are never titles
        return not is_blank(text) and not is_id_or_link(text)
    return is_passage(text) if "passage" in meanings(name) else is_sentence(text)


def _parts(value: object) -> list[str]:
    """Give the texts of a column that has one text, a list of them, or a list of objects with `text`."""
    items = value if isinstance(value, list) else [value]
    items = [item.get("text") if isinstance(item, dict) else item for item in items]
    texts = [item for item in items if isinstance(item, str)]
    return texts if len(texts) == len(items) else []


def _listed(fields: Fields, names: dict[str, list[str]]) -> tuple[str | list[str] | dict[str, str], list[str]]:
    """Give a row's choices, as one text, as a list or by their own labels, and their columns."""
    for name in names["choices"]:
        value = if_structured(fields[name])
        value = labelled(value) or value
        if isinstance(value, dict) and isinstance(value.get("text"), list):
            value = value["text"]
        if isinstance(value, list) and len(value) > 1:
            value = [item.get("text") if isinstance(item, dict) else item for item in value]
            if all(isinstance(item, str | int | float) for item in value):
                return [as_text(item, name) for item in value], [name]
        elif isinstance(value, dict) and len(value) > 1 and all(len(str(label)) <= 2 for label in value):
            return {label: as_text(item, name) for label, item in value.items() if item is not None}, [name]
        elif isinstance(value, str) and not is_blank(value) and not _ID_OR_LINK.fullmatch(value):
            return as_text(value, name), [name]
    columns = sorted(names["choice"], key=snake_case)
    texts = ["" if is_blank(fields[name]) else as_text(fields[name], name) for name in columns]  # each keeps its label
    are_operands = all(len(name) == 1 for name in columns) and len(columns) == 2 and all(map(str.isdecimal, texts))
    if sum(map(bool, texts)) < 2 or columns[0][-1] not in "aA01" or are_operands:
        return [], []
    return texts, columns


def _with_texts(example: Example, passage: str, choices: str, thoughts: str) -> Example:
    """Put the passage before the first question, the choices after the last, and the reasoning before the reply."""
    before, after = passage and f"{passage}\n\n", choices and f" {choices}"
    # A template that has a place for reasoning moves it there from these tags. Under any other it trains as text.
    thinking = thoughts and f"<think>\n{thoughts}\n</think>\n\n"
    if example.kind == "squad":
        before = f"{example.passage}\n\n"
        example = replace(example, kind="pairs", passage="", references=(), answer_start=None)
    if example.kind == "pairs":
        return replace(example, prompt=before + example.prompt + after, response=thinking + example.response)
    messages = [dict(message) for message in example.messages]
    questions = [message for message in messages if message["role"] == "user"]
    if questions:
        questions[0]["content"] = before + questions[0]["content"]
        questions[-1]["content"] += after
    elif before or after:
        raise BadRow("the conversation has no user's turn to put the passage or the choices in; give it one")
    if not messages[-1].get("reasoning_content"):
        messages[-1]["content"] = thinking + messages[-1]["content"]
    return replace(example, messages=tuple(messages))


class Verdicts:
    """Leaves out the rows whose own columns speak against their reply: it is wrong, has no weight, or was cut short.

    `ignored` are the values of --ignore-field, among which `label=false` leaves out the rows whose label is false.
    """

    def __init__(self, all_rows: AllRows, ignored: Collection[str]) -> None:
        self._conditions = {condition: condition.rpartition("=")[::2] for condition in ignored if "=" in condition}
        self._decided = {snake_case(name) for name in (*ignored, *dict(self._conditions.values()))}
        self._all_rows = all_rows
        self._roles: dict[str, str] = {}
        self.unmatched = dict(self._conditions)  # those that no row has met yet, each as its name and value
        self.decisive: dict[str, None] = {}  # the fields by which a row was left out
        self.unclear: dict[str, set[str]] = {}  # the columns that may be verdicts, each with its bad values

    def check(self, example: Example, fields: Fields, others: Fields, unread: Unread) -> list[str]:
        """Raise `LeftOut` for a row that is not to be trained on. Give the columns that were heeded."""
        heeded = []
        for condition, (name, unwanted) in self._conditions.items():
            if spelt(find(fields, name)) == spelt(unwanted):
                self.unmatched.pop(condition, None)
                raise LeftOut(f"left out by --ignore-field {condition}")
            heeded += [name] if name in fields else []
        if unread.cut:
            raise self.left_out(*unread.cut)
        for path, name, value in _speaking(fields, others):
            meant = meanings(name)
            if snake_case(name) in self._decided or snake_case(path) in self._decided:
                continue
            if "weight" in meant:
                if spelt(value) in ("0", "0.0", "false"):
                    raise self.left_out(path, 0)
            elif "ending" in meant or path in _LOGGED_ENDINGS.values():
                if is_cut(value):
                    raise self.left_out(name, value)
                heeded += [name] if name in others else []
            elif example.kind not in ("text", "tokens") and _is_good(value, name) is False:
                if path not in self._roles:
                    self._roles[path] = self._role(path, name)
                if self._roles[path] == "verdict":
                    raise self.left_out(path, spelt(value))
                if self._roles[path] == "unclear":
                    self.unclear.setdefault(path, set()).update([] if isinstance(value, list) else [spelt(value)])
            elif "verdict" in meant and spelt(value) == "true":
                heeded.append(path)
        return heeded

    def left_out(self, name: str, value: object) -> LeftOut:
        self.decisive[name] = None
        return LeftOut(f"left out, as its {name} is {value}; --ignore-field {name} trains on such rows too")

    def _role(self, path: str, name: str) -> Literal["verdict", "class", "unclear"]:
        """Read all rows, to tell a column that judges the replies from one that they repeat."""
        meant = meanings(name)
        refusals = [0, 0]  # these and the next are of the bad side and then of the good
        replies: list[set[str]] = [set(), set()]
        prompts = [array("q"), array("q")]  # as hashes
        is_boolean = True
        for fields, example in self._all_rows():
            value = find(fields, path)
            is_good = True if is_blank(value) else _is_good(value, name)
            if is_good is None and "grade" in meant and not spelt(value)[0].isdigit():
                continue
            if is_good is None:
                return "class"
            is_boolean = is_boolean and (is_blank(value) or spelt(value) in ("true", "false"))
            reply = reply_text(example)
            refusals[is_good] += bool(_SAYS_NO.match(reply))
            if len(replies[is_good]) <= _FEW_REPLIES:
                replies[is_good].add(reply)
            prompts[is_good].append(hash(asked_text(example)))

        # Most prompts with a bad reply have a good one too. A few may be a class's noise.
        has_good_reply = np.isin(np.unique(prompts[0]), prompts[1])
        share_prompts = 2 * has_good_reply.sum() > len(has_good_reply)
        # The reply tells the side: the bad ones all say no, or each side repeats a few of its own.
        repeat = all(0 < len(replies[side]) <= min(_FEW_REPLIES, len(prompts[side]) / 2) for side in (0, 1))
        follows_replies = refusals == [len(prompts[0]), 0] or (repeat and replies[0].isdisjoint(replies[1]))
        name = snake_case(name)
        if name.startswith("kto_") or (share_prompts and is_boolean and name == "label"):
            return "verdict"
        if follows_replies and not share_prompts:
            return "class" if name == "label" or _SPEAKING.isdisjoint(meant) else "unclear"
        return "verdict" if "verdict" in meant and (is_boolean or name != "correct") else "unclear"  # or a choice


def _speaking(fields: Fields, others: Fields) -> Iterator[tuple[str, str, object]]:
    """Give the dotted path, the name and the value of each field that may speak of the reply, also inside an object."""
    for column, value in others.items():
        if path := _LOGGED_ENDINGS.get(column):
            yield path, path.rpartition(".")[2], find(fields, path)
        if column in ("meta", "metadata"):  # which a table holds as text
            value = if_structured(value)
        if isinstance(value, dict):
            yield from ((f"{column}.{name}", name, item) for name, item in value.items() if _may_speak(name, item))
        elif _may_speak(column, value):
            yield column, column, value


def _may_speak(name: str, value: object) -> bool:
    return not _SPEAKING.isdisjoint(meanings(name)) or (isinstance(value, str) and value[:16].lower() in _CONDEMNING)


def _is_good(value: object, name: str) -> bool | None:
    """Give what the value would say of the reply if it were a verdict, or None if it cannot be one."""
    if isinstance(value, list):
        return 0 not in value if "loss" in name.lower() else None
    if spelt(value) not in _GOOD and spelt(value) not in _BAD:
        return None
    return (spelt(value) in _GOOD) != ("against" in meanings(name))


def was_verdict(name: str, first_rows: list[tuple[Fields, Example]]) -> bool:
    """Tell whether a run with `has_old_rules` leaves out the rows where this is false. It goes by the first alone."""
    given = [(spelt(value), row) for fields, row in first_rows if (value := find(fields, name)) not in (None, "")]
    if any(value not in ("true", "false") for value, _ in given):
        return False
    sides = [[row for value, row in given if value == side] for side in ("true", "false")]
    asked = [{str(row.messages[:-1]) if row.messages else row.prompt for row in side} for side in sides]
    right, wrong = ({row.messages[-1]["content"] if row.messages else row.response for row in side} for side in sides)
    if not wrong or asked[0] & asked[1]:
        return True
    says_no = all(map(_SAYS_NO.match, wrong)) and not any(map(_SAYS_NO.match, right))
    return not (says_no or (len(given) > 5 and len(right) == len(wrong) == 1))  # in fewer, two replies may be chance
