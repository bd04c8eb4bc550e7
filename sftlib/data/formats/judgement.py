"""The one judgement of a source, once all its rows have been seen, so that their order does not matter.

The layout, which the first rows chose, must be the one that all of them choose. A column that nothing has read stops
the run if it names pictures or sounds, or may be a verdict on the reply. Where sftlib chose the columns, so does one
of sentences that are not in the example, or one of labels or extracted fields beside plain text. Any other is passed
over.
"""

import collections
import itertools
import re
from dataclasses import dataclass, field

from sftlib.data.example import Example, asked_text, reply_text
from sftlib.data.formats.adapter import Adapter
from sftlib.data.formats.chats import CONTEXT
from sftlib.data.formats.columns import is_id_or_link, is_sentence, meanings
from sftlib.data.formats.detection import column_names, detect
from sftlib.data.formats.fields import get, has_field, labels_from, shown, snake_case
from sftlib.data.formats.registry import FORMATS, reading
from sftlib.data.readers.rows import Fields, Row, plain_name
from sftlib.errors import InputError, Ways

_MEDIA_FILE = re.compile(r"[^\n]*\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|mov|webm)", re.IGNORECASE)
_YEAR = re.compile(r"\b(19|20)\d\d\b")
_NAME = re.compile(r"[\w.+-]*[\w+]( [A-Z\d][\w.]*){0,3}", re.ASCII)  # such as Linux or Windows 11
_SHORT = 60  # characters of a label
_MOST_VALUES = 200  # different ones that are kept of a column; labels have fewer
_MOST_KEPT = 2000  # columns, and shapes of rows


@dataclass
class _Column:
    """What has been seen of one column, in bounded memory."""

    meant: frozenset[str]
    is_copy: bool  # of a text in the example, in the first rows
    filled: int = 0
    values: set[int] = field(default_factory=set)  # as hashes
    media: int = 0  # values that name a picture or a sound
    extracts: int = 0  # objects that are made of the example's own words
    has_own_text: bool = False  # sentences that are not in the example
    is_text: bool = True  # which a prompt template can write
    is_short: bool = True
    has_words: bool = False  # which a date, a number or an id is not

    def add(self, value: object, example: Example) -> None:
        self.filled += 1
        if len(self.values) <= _MOST_VALUES:
            self.values.add(hash(str(value)))
            if isinstance(value, str) and value[:1].isalpha() and not self.has_words:
                self.has_words = not is_id_or_link(value) and not _YEAR.search(value)
        if isinstance(value, int | float):
            self.has_own_text = self.has_own_text or (self.is_copy and not _is_in(str(value), example))
            return
        self.media += "media" in self.meant
        self.is_short = self.is_short and isinstance(value, str) and len(value) <= _SHORT
        if self.is_text and not isinstance(value, str):
            self.is_text = isinstance(value, list) and all(isinstance(item, str) for item in value)
        if example.kind == "text" and _is_extract(value, example.response):
            self.extracts += 1
        for text in _texts(value):
            if "." in text[-5:] and _MEDIA_FILE.fullmatch(text) and not is_sentence(text):
                self.media += 1
            elif not self.has_own_text and "about" not in self.meant and (self.is_copy or is_sentence(text)):
                self.has_own_text = not _is_in(text, example)


def _texts(value: object) -> list[str]:
    if isinstance(value, str):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [text for item in items for text in _texts(item)]


def _is_extract(value: object, document: str) -> bool:
    """Tell whether it is an object, or a list of them, with at least half of its texts taken from the document."""
    has_objects = any(isinstance(item, dict) for item in (value if isinstance(value, list) else [value]))
    texts = [text for text in _texts(value) if text.strip()] if has_objects else []
    return bool(texts) and 2 * sum(text in document for text in texts) >= len(texts)


def _is_in(text: str, example: Example) -> bool:
    """Tell whether the example has this text, or the text is the example itself, joined into one."""
    asked, reply = asked_text(example), reply_text(example).strip()
    if text.strip() in f"{asked}\n{reply}":
        return True
    lines = asked.splitlines()
    return bool(lines) and reply in text and all(line.strip() in text for line in lines)


class Judgement:
    """Gathers what one pass over a source shows. `lacks` are the columns without which the flags do not apply to it."""

    def __init__(self, adapter: Adapter, source: str, lacks: tuple[str, ...]) -> None:
        self._adapter, self._layout, self._beside, self._spec = adapter, adapter.layout, adapter.beside, adapter.spec
        self._source = source
        self._lacks = lacks
        self._shapes = collections.Counter[tuple[object, ...]]()  # a row's columns and the types of their values
        self._shaped: list[Row] = []  # the first row of each
        self._columns: dict[str, _Column] = {}
        self._rows = 0
        self._has_chats = False
        # Some values of `system`, for as long as all are mere names. It is None where the user has said how to read it.
        is_open = self._spec.format == "auto" and not self._spec.names_columns and not self._spec.function
        is_ignored = "system" in map(snake_case, self._spec.ignore_field)
        self._systems = set[str]() if is_open and not is_ignored else None
        self._first_replies: dict[int, int] = {}  # by their prompt, as hashes, while those are few
        self._replies_differ = False  # for one prompt

    def add_row(self, row: Row) -> None:
        shape = (*row.fields, *map(type, row.fields.values()))
        if shape not in self._shapes:
            if len(self._shapes) >= _MOST_KEPT or row.problem:
                return
            self._shaped.append(row)
        self._shapes[shape] += 1

    def add_example(self, example: Example, unused: Fields, fields: Fields) -> None:
        self._rows += 1
        self._has_chats |= example.kind == "chat"
        if self._systems is not None and (example.system or example.messages) and (system := get(fields, "system")):
            is_name = isinstance(system, str) and _NAME.fullmatch(system)
            self._systems = {system, *itertools.islice(self._systems, 2)} if is_name else None
        if unused and len(self._first_replies) <= _MOST_VALUES:
            reply = hash(reply_text(example))
            self._replies_differ |= self._first_replies.setdefault(hash(asked_text(example)), reply) != reply
        elif any("steering" in meanings(name) for name in unused):  # a file may be sorted by that column
            reply = hash(reply_text(example))
            self._replies_differ |= self._first_replies.get(hash(asked_text(example)), reply) != reply
        for name, value in unused.items():
            if name not in self._columns and len(self._columns) < _MOST_KEPT:
                self._columns[name] = _Column(meanings(name), plain_name(name) in self._layout.copies)
            if name in self._columns:
                self._columns[name].add(value, example)

    def description(self) -> str:
        """Name the format and its columns, as in "Alpaca (instruction, output; not used: category)"."""
        if self._spec.function:
            return self._layout.format
        rows = [self._adapter.prepared(row.fields) for row in self._shaped]
        columns = column_names(rows)
        present = [name for name in self._layout.optional if any(has_field(row, name) for row in rows)]
        own = [columns.get(plain_name(name), name) for name in (*self._layout.columns, *present)]
        used = dict.fromkeys(own) | self._adapter.used | self._adapter.verdicts.decisive
        unused = [columns[name] for name in columns if name not in self._adapter.taken and columns[name] not in used]
        details = shown(used)
        if unused or self._adapter.unread:
            details += f"; not used: {shown([*unused, *self._adapter.unread])}"
        return f"{FORMATS[self._layout.format].title} ({details})"

    def check_layout(self) -> None:
        """Stop if the whole source would not be read as its first rows were."""
        first = self._adapter.first_rows
        shaped = [self._adapter.prepared(row.fields) for row in self._shaped]
        if self._lacks and all(any(has_field(fields, name) for fields in shaped) for name in self._lacks):
            place = next(row.place for row in self._shaped if has_field(row.fields, self._lacks[0]))
            raise InputError(
                f"{place} has {shown(self._lacks)}, which the column flags name and the rows at the top lack; "
                "move such a row to the top, or give each kind of row as a --data file of its own"
            )
        counts = [0] * len(first) + list(self._shapes.values())
        chosen, whole = self._layout, detect(first + shaped, counts, self._spec, self._source)
        # A question with its answer is read alike as SQuAD and as a pair with a passage beside it.
        is_alike = whole.format == chosen.format or {whole.format, chosen.format} == {"squad", "pairs"}
        if not is_alike or whole.columns[-2:] != chosen.columns[-2:]:
            raise InputError(
                f"the rows at the top of {self._source} have {shown(chosen.columns)}, and later ones have "
                f"{shown(whole.columns)}; give each kind as a --data file of its own"
            )

    def undecided(self) -> dict[str, list[str]]:
        """Give the columns that need the user's decision, by the kind of doubt. It is empty if there are none."""
        is_text, is_named = self._layout.format == "text", self._spec.names_columns or self._spec.format == "text"
        has_reply = self._layout.format not in ("text", "tokens")
        chosen = {} if is_named or self._layout.format == "tokens" else self._columns
        differing = {name: seen for name, seen in chosen.items() if len(seen.values) > 1 or seen.filled < self._rows}
        labels = self._labels(chosen, differing) if is_text else []
        found = {
            "media": [name for name, seen in self._columns.items() if has_reply and self._has_media(seen)],
            "verdicts": list(self._adapter.verdicts.unclear),
            "texts": [name for name, seen in differing.items() if name not in labels and self._has_text(name, seen)],
            "labels": labels,
            "systems": ["system"] if len(self._systems or ()) > 1 else [],
            "choices": self._beside.choices if len(self._beside.numberings) > 1 else [],
        }
        return found if any(found.values()) else {}

    def _has_media(self, seen: _Column) -> bool:
        """One link to a picture among many to pages is no column of pictures."""
        return seen.media > (0 if "media" in seen.meant else seen.filled / 2) and "decoration" not in seen.meant

    def _has_text(self, name: str, seen: _Column) -> bool:
        """Tell whether a column may be a part of the task that the examples lack."""
        is_title = self._layout.format in ("text", "squad") and snake_case(name) in ("title", "headline")
        is_aside = "remark" in seen.meant and seen.filled * 2 < self._rows
        if is_title or is_aside or "about" in seen.meant:
            return False
        if "steering" in seen.meant and self._replies_differ and self._layout.format != "text":
            return True  # such as the language to answer in
        # The rows may also repeat a few prompts, such as "Translate this", and differ in this column's words.
        is_content = seen.has_words and "origin" not in seen.meant and self._layout.format != "text"
        differs_always = len(seen.values) > min(_MOST_VALUES, 0.8 * self._rows)
        repeats = self._replies_differ and 2 * len(self._first_replies) <= min(_MOST_VALUES, self._rows)
        return seen.has_own_text or (is_content and differs_always and repeats)

    def _labels(self, columns: dict[str, _Column], differing: dict[str, _Column]) -> list[str]:
        """Give the columns beside plain text that are targets, extracts or classes, or else whose words repeat."""
        extracts = [name for name, seen in differing.items() if 2 * seen.extracts > seen.filled]
        named = [name for name, seen in columns.items() if "target" in seen.meant]
        named += [name for name in extracts if name not in named and not columns[name].meant & {"about", "origin"}]
        short = {name: seen for name, seen in differing.items() if seen.is_short and name not in named}
        named += [name for name, seen in short.items() if "class" in seen.meant]
        few = min(_MOST_VALUES, self._rows / 2)
        repeating = {name: seen for name, seen in short.items() if len(seen.values) <= few}
        return named or [name for name, seen in repeating.items() if seen.has_words and "origin" not in seen.meant]

    def cause(self, found: dict[str, list[str]]) -> str:
        doubts = {
            "media": "{} names pictures or sounds, and only text can be trained on",
            "verdicts": "{} may say that some replies are not to be trained on",
            "texts": "{} holds text that is in neither the prompt nor the reply",
            "labels": "text may be a document, or a prompt for {}",
            "systems": f"{{}} holds names, such as {min(self._systems or [''])}, that may be tags or system prompts",
            "choices": "the answers may number {} from 0 or from 1",
        }
        causes = [doubts[kind].format(shown(names)) for kind, names in found.items() if names]
        if found["texts"] and (self._has_chats or "remark" in meanings(found["texts"][0])):
            causes.append(
                "a column named context goes before the first question, and one named reasoning before the reply"
            )
        return f"{self._source}: {'; '.join(causes)}."

    def ways(self, found: dict[str, list[str]], elsewhere: list[str]) -> Ways:
        """Give each way to read the columns with each way to choose the rows, so that one command settles them all.

        Each also passes over the undecided columns `elsewhere`, in other sources.
        """
        usable = [name for name in (*found["labels"], *found["texts"]) if name not in found["media"]]
        always = [*found["media"], *found["systems"]]
        readings = {words: (way, always) for words, way in self._ways_to_use(usable).items()}
        if found["systems"]:
            readings["To use system as the system prompt"] = self._layout.way, found["media"]
        if not (found["choices"] and readings):
            dropped = [*always, *usable, *found["choices"]]
            readings[f"To train without {shown(dropped)}" if dropped else "To train"] = {}, dropped

        unclear = self._adapter.verdicts.unclear
        rows = {" on every row" if unclear else "": list(unclear)}
        if unclear and all(unclear.values()):
            conditions = [f"{name}={value}" for name, values in unclear.items() for value in sorted(values)]
            rows[f", leaving out the rows with {' or '.join(conditions)}"] = conditions

        ways: Ways = {}
        last_words = f", and without the other sources' {shown(elsewhere)}" if elsewhere else ""
        for (words, (way, dropped)), (more_words, chosen) in itertools.product(readings.items(), rows.items()):
            ignored = [*self._spec.ignore_field, *dropped, *chosen, *elsewhere]
            ways[words + more_words + last_words] = {**way, "ignore_field": ignored} if ignored else way
        return ways

    def _ways_to_use(self, names: list[str]) -> Ways:
        """Give the settings that make a column the reply, or write it into the prompt as `Beside` writes the others."""
        layout, beside = self._layout, self._beside
        is_preference = layout.format == "preference"
        *prompt, response = layout.columns[:-1] if is_preference else layout.columns
        whole = [name for name in names if self._columns[name].is_text and self._columns[name].filled == self._rows]
        if layout.format == "text":
            replies = [name for name in names if name in whole or self._columns[name].extracts]
            return {f"To train the model to give {name}": reading(response, name) for name in replies}
        is_writable = all(self._columns[name].is_text and not set(name) & set("{}[]:!") for name in names)
        has_answer_lists = layout.format == "squad" and response != "answer"
        if self._has_chats or not is_writable or (has_answer_lists and prompt[0] != "context"):
            return {}
        contexts = [name for name in layout.optional if name.split(".")[-1] in CONTEXT or "passage" in meanings(name)]
        # To name the reply would train on one of a preference's two, or on no list of answers.
        own_reply = None if is_preference or has_answer_lists else response

        def way(before: list[str], reply: str | None, first_label: str) -> dict[str, str | None]:
            optional = {*beside.passages, *contexts, *names} - {*whole}
            fields = (*before, *beside.passages, *prompt, *contexts)
            parts = [f"{{{name}:?}}" if name in optional else f"{{{name}}}" for name in fields]
            labels = labels_from(first_label, len(beside.choices))
            if len(beside.choices) == 1:
                parts.append(f"{{{beside.choices[0]}:{first_label}?}}")
            else:
                parts += [f"({label}) {{{name}:?}}" for label, name in zip(labels, beside.choices, strict=True)]
            return reading(response=reply, template=" ".join(parts))

        if len(beside.numberings) > 1:
            return {f"To count from {first}": way(names, own_reply, first) for first in beside.numberings}
        replies = [name for name in whole if "explanation" in meanings(name) and not is_preference]
        before = [name for name in names if name not in replies]
        first = beside.first_label
        ways = {f"To put {shown(before)} into the prompt": way(before, own_reply, first)} if before else {}
        return ways | {f"To train on {name} in place of {response}": way(before, name, first) for name in replies}
