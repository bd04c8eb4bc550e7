"""Choosing one layout from a source's rows and the flags. Where two would do, the user chooses."""

import itertools
import re
from collections.abc import Collection
from dataclasses import replace

from sftlib.data.example import BadRow, Example, asked_text, reply_text
from sftlib.data.formats import builtin, registry
from sftlib.data.formats.columns import meanings
from sftlib.data.formats.fields import Template, as_object, find, has_field, if_structured, is_blank, lookup, shown
from sftlib.data.formats.registry import CHAT_COLUMNS, FORMATS, PAIRS, Layout, reading
from sftlib.data.formats.turns import is_turns, role_of
from sftlib.data.formats.unread import Unread
from sftlib.data.readers.files import PROSE_EXTENSIONS, has_extension
from sftlib.data.readers.rows import Fields, SourceSpec, plain_name
from sftlib.errors import InputError, Ways, did_you_mean
from sftlib.settings.data import DataSettings
from sftlib.settings.fields import as_flag

_NO_NAME = re.compile(r"\d+|.* .* .*[.?!]|(\S+ ){6}.*")  # a number or a sentence
_MOST_WAYS = 4
_REPLIES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
)


def flag_columns(settings: DataSettings | SourceSpec) -> list[tuple[str, str]]:
    """Give a (flag, column) pair for each column that the flags name, such as `("--prompt-column", "question")`."""
    named = [("--prompt-column", settings.prompt_column), ("--response-column", settings.response_column)]
    if settings.prompt_template is not None:
        named += [("--prompt-template", name) for name in Template(settings.prompt_template).names]
    return [(flag, name) for flag, name in named if name is not None]


def column_names(rows: list[Fields]) -> dict[str, str]:
    """Give the rows' columns: each plain name, with its spelling in the source."""
    return {plain_name(key): key for fields in rows for key in fields}


def detect(rows: list[Fields], counts: list[int], spec: SourceSpec, source: str, header: str = "") -> Layout:
    """Give the one layout of these rows, each of which stands for its count. `header` is a table's line of names."""
    columns = column_names(rows)
    # Every refusal says what the source has, so that the user can choose without opening the file.
    has_columns = f"{source} has the columns {shown(columns.values())}"
    if header:
        has_columns += f" ({header} was read as the header)"
    replies = reply_columns(columns)
    if replies and spec.format in ("auto", "preference") and not spec.has_old_rules:
        if spec.response_column is None:
            both = (_of_reply(rows, spec, replies, columns[reply], has_columns) for reply in replies)
            return preference_layout(*both)
        if spec.format == "auto" and plain_name(spec.response_column) in replies:
            return _of_reply(rows, spec, replies, spec.response_column, has_columns)
    if spec.names_columns and (spec.format != "preference" or spec.response_column):
        return _from_flags(rows, spec, has_columns)

    fitting = registry.layouts(columns, rows, spec.has_old_rules)
    found = [layout for layout in fitting if spec.format in ("auto", layout.format)]
    if replies and (not found or _ends_before_reply(found[0], rows[0])):
        ways = {"To learn from both replies": reading()}
        ways["To train on the chosen ones"] = reading(response=columns[replies[0]])
        raise InputError(f"{source} is preference data, which --format {spec.format} does not read.", ways)
    if not found:
        ways = _likely_ways(rows)
        if spec.format == "auto":
            cause = f"{has_columns}, which match no format; name them with --prompt-column and --response-column."
        else:
            cause = f"--format {spec.format} needs {FORMATS[spec.format].needs}, but {has_columns}."
        if any(layout.format != "text" for layout in fitting):
            ways = {"To read it by its own columns": reading()}
        elif header and has_extension(source, PROSE_EXTENSIONS):
            ways = {"If it is prose": reading(format="text")}
        elif header and any(map(_NO_NAME.fullmatch, columns.values())):  # to name them would lose that row
            cause = f"{has_columns}, which read like a row; add a line of names above it, such as prompt,response."
            ways = {}
        elif header:
            ways = {f"{words}, and {header} is no row of data": way for words, way in ways.items()}
        raise InputError(cause, ways)

    found = [layout for layout in found if not any(_gives_way(layout, other) for other in found)]
    # A few stray rows in another layout are bad rows, and no reason to ask.
    fitted = [sum(count for row, count in zip(rows, counts, strict=True) if _has_all(row, one)) for one in found]
    found = [layout for layout, count in zip(found, fitted, strict=True) if count * 2 >= max(fitted)]
    first, *others = found
    if first.format == "chat" and all(_repeats(other, first, rows) for other in others):
        return replace(first, copies=tuple(name for other in others for name in other.columns))
    if not others:
        return first
    if not any(sum(_has_all(fields, layout) for layout in found) > 1 for fields in rows):
        kinds = " and some have ".join(shown(layout.columns) for layout in found)
        raise InputError(f"some rows of {source} have {kinds}; give each kind as a --data file of its own")
    ways = {f"To read {' and '.join(layout.columns)}": layout.way for layout in found}
    if all(layout.format in ("pairs", "alpaca") and layout.columns[1] == first.columns[1] for layout in found):
        template = " ".join("{" + layout.columns[0] + "}" for layout in found)
        ways = {"To join the prompts": reading(response=first.columns[1], template=template)} | ways
    raise InputError(f"{has_columns}, which can be read in {len(found)} ways.", ways)


def _has_all(fields: Fields, layout: Layout) -> bool:
    return all(has_field(fields, name) for name in layout.columns)


def _example(layout: Layout, fields: Fields) -> Example | None:
    try:
        return layout.adapt(fields, Unread())
    except BadRow:
        return None


def _ends_before_reply(layout: Layout, fields: Fields) -> bool:
    """Tell whether a conversation is only the prompt for replies that stand in other columns."""
    example = _example(layout, fields)
    return bool(example and example.messages and example.messages[-1]["role"] != "assistant")


def _gives_way(layout: Layout, other: Layout) -> bool:
    """Tell whether `other` reads more of the same row: SQuAD's question and answer are also a pair, for one."""
    if layout.format == "text":
        return other.format != "text"  # beside other columns, `text` is those columns already joined
    if layout.format != "pairs" or other is layout:
        return False
    if other.format == "pairs":  # `context` is the prompt only where nothing else is
        return layout.columns[0] == "context" and other.columns[0] != "context"
    return set(layout.columns) <= {*other.columns, *other.optional}


def _repeats(layout: Layout, chat: Layout, rows: list[Fields]) -> bool:
    """Tell whether a layout is a pair that holds only what the chat beside it does."""
    both = [(_example(layout, row), _example(chat, row)) for row in rows if _has_all(row, layout)]
    for pair, whole in both:
        if not pair or not whole or pair.kind != "pairs":
            return False
        if pair.prompt.strip() not in asked_text(whole) or pair.response.strip() not in reply_text(whole):
            return False
    return True


def _likely_ways(rows: list[Fields]) -> Ways:
    """Give ways to read columns of unknown names: the two with the most text as a pair, or the one as it is."""
    sizes = _text_sizes(rows)
    whole = [name for name in sizes if "0" not in name.split(".")[1:]]  # a list's first item is only a part of it
    longest = sorted(whole if len(whole) > 1 else sizes, key=sizes.__getitem__, reverse=True)
    ways = {}
    if len(longest) > 1:
        prompt, response = (name for name in sizes if name in longest[:2])
        ways[f"If {prompt} is the prompt and {response} the response"] = reading(prompt, response)
    if longest:
        ways[f"If {longest[0]} is plain text"] = reading(response=longest[0], format="text")
    return ways


def _text_sizes(rows: list[Fields]) -> dict[str, int]:
    """Give the dotted names that could be a prompt or a response, as most rows fill them, each with its characters."""
    sizes = {}
    for name in _dotted_names(max(rows, key=len)):
        values = [find(row, name) for row in rows]
        texts = [str(value) for value in values if isinstance(value, str | int | float) and not is_blank(value)]
        if len(texts) * 2 > len(rows):
            sizes[name] = sum(map(len, texts))
    return {name: size for name, size in sizes.items() if "origin" not in meanings(name)} or sizes


def _dotted_names(value: object, prefix: str = "", levels: int = 3) -> list[str]:
    """Give the names of a row's values, where a list stands for its first item.

    {"id": 1, "t": {"en": "a"}, "n": [7, 8]}  ->  id, t.en, n.0
    """
    if not levels or not value or not isinstance(value, dict | list):
        return [prefix.removesuffix(".")[:60]]
    items = list(value.items())[:20] if isinstance(value, dict) else [(0, value[0])]
    return [name for key, item in items for name in _dotted_names(item, f"{prefix}{key}.", levels - 1)]


def _from_flags(rows: list[Fields], spec: SourceSpec, has_columns: str) -> Layout:
    """Give the layout that the column flags name. What they leave open is guessed, if only one column can be meant."""
    if spec.prompt_column is not None and spec.prompt_template is not None:
        raise InputError("--prompt-column and --prompt-template both give the prompt; keep one")
    if spec.prompt_column is not None and spec.prompt_column == spec.response_column:
        raise InputError(f"the prompt and the response are both {spec.prompt_column}; name two columns")
    for flag in FORMATS["pairs"].flags:
        if getattr(spec, flag) is not None and spec.format != "auto" and flag not in FORMATS[spec.format].flags:
            raise InputError(f"{as_flag(flag)} does not apply to --format {spec.format}; remove one of them")
    for flag, name in flag_columns(spec):
        if not any(has_field(fields, name) for fields in rows):
            raise InputError(f"{flag} names {name!r}, but {has_columns}; {did_you_mean(name, _dotted_names(rows[0]))}")

    named = set(map(plain_name, spec.columns))
    columns = column_names(rows).keys()

    def the_only(what: str, candidates: list[str]) -> str:
        if len(candidates) == 1:
            return candidates[0]
        candidates = candidates or [name for name in _text_sizes(rows) if plain_name(name) not in named]
        way = {"format": None} if what == "prompt" else {}
        raise InputError(
            f"{has_columns}, and which of them is the {what} is not clear; name it with --{what}-column.",
            {f"If it is {name}": way | {f"{what}_column": name} for name in candidates[:_MOST_WAYS]},
        )

    template = None if spec.prompt_template is None else Template(spec.prompt_template)
    response = spec.response_column
    if response is None:
        if template and "context" in columns and (answers := registry.squad_answers(columns)):
            return registry.templated_squad_layout(template, answers)
        usual = dict.fromkeys(itertools.chain.from_iterable(registry.PAIRS.values()))
        candidates = [name for name in usual if name in columns - named]
        response = the_only("response", candidates + ["instances.0.output"] * bool(template and "instances" in columns))
    if spec.format == "chat":
        return registry.chat_layout(response)
    if spec.format == "text":
        return registry.text_layout(response)
    if template:
        layout = registry.template_layout(template, response)
    elif spec.prompt_column is not None:
        layout = registry.pair_layout(spec.prompt_column, response)
    elif "instruction" in columns and spec.format != "pairs":
        layout = registry.alpaca_layout(response)
    else:
        prompt = the_only("prompt", registry.prompt_columns(columns - named))
        layout = registry.guessed_pair_layout(prompt, response, spec.has_old_rules)
    return registry.with_json_replies(layout) if spec.response_column and not spec.has_old_rules else layout


def reply_columns(columns: Collection[str]) -> tuple[str, str] | None:
    """Give the columns of the chosen and the rejected reply, if there are both."""
    return next((names for names in _REPLIES if {*names} <= {*columns}), None)


def _of_reply(rows: list[Fields], spec: SourceSpec, replies: tuple[str, str], reply: str, has_columns: str) -> Layout:
    """Give the layout of one `reply` of preference data. A whole conversation has its prompt in it, even if named."""
    chosen, rejected = replies
    first = if_structured(next((value for row in rows if not is_blank(value := find(row, chosen))), None))
    if isinstance(first, dict) and "input_ids" in first:  # as `sftlib data --json` writes it
        return Layout("tokens", (reply,), lambda fields, _: builtin.tokens(as_object(lookup(fields, reply), reply)))
    if spec.prompt_template is None and is_turns(first) and role_of(first[0]) in ("system", "user"):
        return registry.chat_layout(reply)

    columns, prompt = column_names(rows), spec.prompt_column
    if prompt is None and spec.prompt_template is None and "instruction" not in columns:
        usual = ("input.messages", *CHAT_COLUMNS, *PAIRS)
        prompt = next((columns.get(name, name) for name in usual if any(has_field(row, name) for row in rows)), None)
        are_whole_texts = 2 * sum(_start_alike(find(row, chosen), find(row, rejected)) for row in rows) > len(rows)
        if are_whole_texts and not prompt:
            return registry.text_layout(reply)
    spec = replace(spec, format="auto", prompt_column=prompt, response_column=reply, columns=(*spec.columns, *replies))
    return _from_flags(rows, spec, has_columns)


def _start_alike(one: object, other: object) -> bool:
    return isinstance(one, str) and isinstance(other, str) and one.split()[:1] == other.split()[:1]


def preference_layout(chosen: Layout, rejected: Layout) -> Layout:
    """A row is read twice in one layout, with its chosen reply and with its rejected one."""

    def adapt(fields: Fields, unread: Unread) -> Example:
        better, worse = chosen.adapt(fields, unread), rejected.adapt(fields, unread)
        if chosen.format == "chat":
            better, worse = _after_common_turns(better, worse), _after_common_turns(worse, better)
        if chosen.format == "text" and not _start_alike(better.response, worse.response):
            raise BadRow("the two texts have no common start to be their prompt; name one with --prompt-column")
        return replace(better, rejected=worse)

    return replace(chosen, format="preference", columns=(*chosen.columns, rejected.columns[-1]), adapt=adapt)


def _after_common_turns(chat: Example, other: Example) -> Example:
    """The turns that both conversations start with are the prompt, and carry no loss."""
    messages = list(chat.messages)
    for index, (own, theirs) in enumerate(zip(messages[:-1], other.messages[:-1], strict=False)):
        if own != theirs:
            break
        if own["role"] == "assistant":
            messages[index] = own | {"weight": 0}
    return replace(chat, messages=tuple(messages))
