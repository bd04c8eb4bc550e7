"""The one rule for columns that nothing has read, judged once all rows have been seen.

A column stops the run if it names pictures or sounds, or may be a verdict on the reply. Where sftlib chose the columns,
so does one of sentences that are not in the example, or one of labels beside plain text. Any other is passed over.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sftlib.data.example import Example, asked_text, reply_text
from sftlib.data.formats.beside import Beside, is_id_or_link
from sftlib.data.formats.detection import reading
from sftlib.data.formats.dialects.unread import snake_case
from sftlib.data.formats.fields import Fields, is_sentence, shown
from sftlib.data.formats.pairs import CONTEXT
from sftlib.data.formats.prompt_template import labels_from
from sftlib.data.formats.registry import NOT_CONTENT, TARGETS, Layout
from sftlib.data.formats.verdicts import Verdicts
from sftlib.errors import InputError, Ways
from sftlib.settings.data import DataSettings

_MEDIA_NAME = re.compile(
    r"(\w+_)?(image|img|picture|photo|screenshot|audio|video)s?(_?\d+|_(url|uri|path|file|name|bytes|base64)s?)?"
)
_MEDIA_FILE = re.compile(r"[^\n]*\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|mov|webm)", re.IGNORECASE)
_DECORATION = re.compile(r"avatar|thumbnail|icon|logo|profile")
_ABOUT_THE_ROW = re.compile(
    r"meta(data)?|authors?|licen[cs]e|citation|user_agent|original_\w+"
    r"|(\w+_)?(dates?|time|timestamp|at|tags?|keywords?|categor(y|ies)|urls?|links?)"
)
_YEAR = re.compile(r"\b(19|20)\d\d\b")
_LABEL = re.compile(rf"(\w+_)?(category|class|intent|sentiment|emotion|label(_\w+)?)|{'|'.join(TARGETS)}")
_EXPLAINS = re.compile(r"(\w+_)?(explanation|rationale|justification|solution|answer|response|reply)")
_SHORT = 60  # characters of a label
_MOST_VALUES = 200  # different ones that are kept of a column; labels have fewer
_MOST_COLUMNS = 1000


@dataclass
class _Column:
    """What has been seen of one column, in bounded memory."""

    name: str  # in snake case
    is_named_as_media: bool
    filled: int = 0
    values: set[int] = field(default_factory=set)  # as hashes
    media: int = 0  # values that name a picture or a sound
    has_sentences: bool = False
    is_text: bool = True  # which a prompt template can write
    is_short: bool = True
    has_words: bool = False  # which a date, a number or an id is not

    def add(self, value: Any, example: Example) -> None:
        self.filled += 1
        if len(self.values) <= _MOST_VALUES:
            self.values.add(hash(str(value)))
            self.has_words = self.has_words or _is_words(value)
        if isinstance(value, int | float):
            return
        self.media += self.is_named_as_media
        if isinstance(value, str):
            self.is_short = self.is_short and len(value) <= _SHORT
            self._add_text(value, example)
            return
        self.is_short = False
        self.is_text = self.is_text and isinstance(value, list) and all(isinstance(item, str) for item in value)
        for text in _texts(value):
            self._add_text(text, example)

    def _add_text(self, text: str, example: Example) -> None:
        if is_sentence(text):
            self.has_sentences = self.has_sentences or not _is_in(text, example)
        elif "." in text[-5:] and _MEDIA_FILE.fullmatch(text):
            self.media += 1

    @property
    def has_media(self) -> bool:
        """One link to a picture among many to pages is no column of pictures."""
        return self.media > (0 if self.is_named_as_media else self.filled / 2)


def _is_words(value: Any) -> bool:
    return isinstance(value, str) and value[:1].isalpha() and not is_id_or_link(value) and not _YEAR.search(value)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _is_in(text: str, example: Example) -> bool:
    """Whether the example has this text, or the text is the example itself, joined into one."""
    asked, reply = asked_text(example), reply_text(example).strip()
    if text.strip() in f"{asked}\n{reply}":
        return True
    lines = asked.splitlines()
    return bool(lines) and reply in text and all(line.strip() in text for line in lines)


class UnusedColumns:
    """Gathers what one pass over a source shows of its unused columns."""

    def __init__(self, layout: Layout, settings: DataSettings, beside: Beside, verdicts: Verdicts) -> None:
        self._layout = layout
        self._settings = settings
        self._beside = beside
        self._verdicts = verdicts
        self._columns: dict[str, _Column] = {}
        self._rows = 0
        self._has_chats = False
        self._first_replies: dict[int, int] = {}  # by their prompt, as hashes, while those are few
        self._replies_differ = False  # for one prompt

    def add(self, example: Example, unused: Fields) -> None:
        self._rows += 1
        self._has_chats |= example.kind == "chat"
        if unused and len(self._first_replies) <= _MOST_VALUES:
            reply = hash(reply_text(example))
            self._replies_differ |= self._first_replies.setdefault(hash(asked_text(example)), reply) != reply
        for name, value in unused.items():
            if name not in self._columns and len(self._columns) < _MOST_COLUMNS:
                self._columns[name] = _Column(snake_case(name), bool(_MEDIA_NAME.fullmatch(snake_case(name))))
            if name in self._columns:
                self._columns[name].add(value, example)

    def check(self, source: str) -> None:
        """Stop for all the columns that need a decision at once, so that each way on settles them all."""
        media, verdicts, sentences, labels = self._media(), [*self._verdicts.unclear], self._sentences(), self._labels()
        causes = []
        if media:
            causes.append(f"{shown(media)} names pictures or sounds, and only text can be trained on")
        if verdicts:
            causes.append(f"{shown(verdicts)} may say that some replies are not to be trained on")
        if sentences:
            causes.append(f"{shown(sentences)} holds text that is in neither the prompt nor the reply")
        if sentences and self._has_chats:
            causes.append("under the name context, a column goes before the first question")
        if labels:
            causes.append(f"{self._layout.columns[0]} may be a document, or a prompt for {shown(labels)}")
        if self._beside.may_count_from_either:
            causes.append(f"the answers may number {shown(self._beside.choices)} from 0 or from 1")
        if causes:
            usable = [name for name in dict.fromkeys([*labels, *sentences]) if name not in media]
            raise InputError(f"{source}: {'; '.join(causes)}.", self._ways(media, usable))

    def _ways(self, media: list[str], usable: list[str]) -> Ways:
        """Return each way to read the columns, together with each way to choose the rows."""
        readings = self._ways_to_use(usable)
        if not self._beside.may_count_from_either:
            dropped = [*media, *usable]
            readings[f"To train without {shown(dropped)}" if dropped else "To train"] = {"ignore_field": usable}
        elif not readings:
            dropped = [*usable, *self._beside.choices]
            readings[f"To train without {shown([*media, *dropped])}"] = {"ignore_field": dropped}

        unclear = self._verdicts.unclear
        rows = {" on every row" if unclear else "": list(unclear)}
        if unclear and all(unclear.values()):
            conditions = [f"{name}={value}" for name, values in unclear.items() for value in sorted(values)]
            rows[f", leaving out the rows with {' or '.join(conditions)}"] = conditions

        ways = {}
        for (words, way), (more_words, ignored) in itertools.product(readings.items(), rows.items()):
            all_ignored = [*self._settings.ignore_field, *media, *ignored, *way.get("ignore_field", ())]
            ways[words + more_words] = way | {"ignore_field": all_ignored} if all_ignored else way
        return ways

    def _media(self) -> list[str]:
        if self._layout.format in ("text", "tokens"):  # which ask nothing about a picture
            return []
        return [name for name, seen in self._columns.items() if seen.has_media and not _DECORATION.search(seen.name)]

    def _differing(self) -> dict[str, _Column]:
        """Return the columns that differ from row to row, unless the user has said which columns to read."""
        flags = self._settings
        is_named = flags.prompt_column or flags.prompt_template or flags.response_column or flags.format == "text"
        if is_named or self._layout.format == "tokens":
            return {}
        return {name: seen for name, seen in self._columns.items() if len(seen.values) > 1 or seen.filled < self._rows}

    def _sentences(self) -> list[str]:
        has_documents = self._layout.format in ("text", "squad")
        return [
            name
            for name, seen in self._differing().items()
            if (seen.has_sentences or self._completes_prompts(seen))
            and not _ABOUT_THE_ROW.fullmatch(seen.name)
            and not (has_documents and seen.name in ("title", "headline"))
        ]

    def _completes_prompts(self, seen: _Column) -> bool:
        """Whether the rows repeat a few prompts, such as "Translate this", and differ in this column's words."""
        is_content = seen.has_words and not NOT_CONTENT.fullmatch(seen.name) and self._layout.format != "text"
        differs_always = len(seen.values) > min(_MOST_VALUES, 0.8 * self._rows)
        repeats = self._replies_differ and 2 * len(self._first_replies) <= min(_MOST_VALUES, self._rows)
        return is_content and differs_always and repeats

    def _labels(self) -> list[str]:
        """Return the columns beside plain text that are named as labels, or else those of words that repeat."""
        if self._layout.format != "text":
            return []
        short = {name: seen for name, seen in self._differing().items() if seen.is_short}
        return [name for name, seen in short.items() if _LABEL.fullmatch(seen.name)] or [
            name
            for name, seen in short.items()
            if seen.has_words
            and len(seen.values) <= min(_MOST_VALUES, self._rows / 2)
            and not NOT_CONTENT.fullmatch(seen.name)
        ]

    def _ways_to_use(self, names: list[str]) -> Ways:
        *prompt, response = self._layout.columns
        whole = [name for name in names if self._columns[name].is_text and self._columns[name].filled == self._rows]
        if self._layout.format == "text":
            return {f"To train the model to give {name}": reading(response, name) for name in whole}
        is_writable = all(self._columns[name].is_text and not set(name) & set("{}[]:!") for name in names)
        has_answer_lists = self._layout.format == "squad" and response != "answer"
        if self._has_chats or not is_writable or (has_answer_lists and prompt[0] != "context"):
            return {}

        def way(before: list[str], reply: str, first_label: str) -> dict[str, Any]:
            fields = [name if name in whole else f"{name}:?" for name in before]
            fields += [f"{name}:?" for name in self._beside.passages] + prompt
            fields += [f"{name}:?" for name in self._layout.optional if self._is_context(name)]
            template = " ".join([*(f"{{{name}}}" for name in fields), *self._choices(first_label)])
            return reading(response=None if reply == response and has_answer_lists else reply, template=template)

        if self._beside.may_count_from_either:
            return {f"To count from {first}": way(names, response, first) for first in "01"}
        replies = [name for name in whole if _EXPLAINS.fullmatch(self._columns[name].name)]
        before = [name for name in names if name not in replies]
        first = self._beside.first_label
        ways = {f"To put {shown(before)} into the prompt": way(before, response, first)} if before else {}
        return ways | {f"To train on {name} in place of {response}": way(before, name, first) for name in replies}

    def _is_context(self, name: str) -> bool:
        return name.rpartition(".")[2] in (*CONTEXT, self._layout.passage)

    def _choices(self, first_label: str) -> list[str]:
        columns = self._beside.choices
        if len(columns) == 1:
            return [f"{{{columns[0]}:{first_label}?}}"]
        return [f"({label}) {{{name}:?}}" for label, name in zip(labels_from(first_label), columns, strict=False)]
