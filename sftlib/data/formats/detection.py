"""Choosing one layout from a source's first rows and the flags. Where two would do, the user chooses."""

import itertools
from typing import Any

from sftlib.data.example import BadRow
from sftlib.data.formats import registry as known
from sftlib.data.formats.dialects.turns import ROLES, is_turns
from sftlib.data.formats.dialects.unread import Unread
from sftlib.data.formats.fields import Fields, get, has_field, if_structured, is_blank, lookup, shown
from sftlib.data.formats.prompt_template import Template
from sftlib.data.formats.registry import Layout
from sftlib.data.readers.prose import is_prose_name
from sftlib.data.readers.table import plain_name
from sftlib.errors import InputError, Ways, did_you_mean
from sftlib.settings.data import DataSettings

_CHOSEN = {  # each with the column of the other reply
    "chosen": "rejected",
    "chosen_response": "rejected_response",
    "response_chosen": "response_rejected",
    "chosen_messages": "rejected_messages",
    "preferred_output": "non_preferred_output",
}
_MOST_WAYS = 4
_BY_HAND = "name them with --prompt-column (or --prompt-template) and --response-column"


def column_names(rows: list[Fields]) -> dict[str, str]:
    """The rows' columns: each plain name, with its spelling in the source."""
    return {plain_name(key): key for fields in rows for key in fields}


def flag_columns(settings: DataSettings) -> list[tuple[str, str]]:
    """A (flag, column) pair for each column that the flags name, such as `("--prompt-column", "question")`."""
    named = [("--prompt-column", settings.prompt_column), ("--response-column", settings.response_column)]
    if settings.prompt_template is not None:
        named += [("--prompt-template", name) for name in Template(settings.prompt_template).names]
    return [(flag, name) for flag, name in named if name is not None]


def detect(rows: list[Fields], settings: DataSettings, source: str, header: str) -> Layout:
    """The one layout of these rows. `header` names the line that was read as a table's header, if one was."""
    columns = column_names(rows)
    # Every refusal says what the source has, so that the user can choose without opening the file.
    has_columns = f"{source} has the columns {shown(list(columns.values()))}"
    if header:
        has_columns += f" ({header} was read as the header)"
    if any(flag is not None for flag in (settings.prompt_column, settings.response_column, settings.prompt_template)):
        return _from_flags(rows, settings, has_columns)

    found = known.layouts(columns, rows, settings.has_old_rules)
    found = [layout for layout in found if settings.format in ("auto", layout.format)]
    chosen = next((name for name, other in _CHOSEN.items() if name in columns and other in columns), None)
    if chosen and (not found or found[0].format == "text" != settings.format or _ends_before_reply(found[0], rows[0])):
        raise InputError(
            f"{source} is preference data, and sftlib does no preference tuning.",
            {f"To train on the {chosen} replies": reading(**_for_chosen(rows, columns, chosen))},
        )
    if not found:
        raise _no_match(str(settings.format), has_columns, rows, may_be_prose=bool(header) and is_prose_name(source))
    found = _likeliest(found, rows)
    if len(found) > 1:
        if not any(sum(_has_all(fields, layout) for layout in found) > 1 for fields in rows):
            kinds = " and some have ".join(shown(list(layout.columns)) for layout in found)
            raise InputError(f"some rows of {source} have {kinds}; give each kind as a --data file of its own")
        raise InputError(f"{has_columns}, which can be read in {len(found)} ways.", _ways_among(found))

    layout = found[0]
    targets = [columns[name] for name in known.TARGETS if name in columns]
    if settings.format == "auto" and layout.format == "text" and targets:
        targets += [spelling for name, spelling in columns.items() if name.startswith("label_")]
        usable = [name for name in targets if name in _text_fields(rows)]
        ways = {f"To train the model to give {name}": reading("text", name) for name in usable}
        ways["To train on the text itself"] = reading(response="text", format="text")
        raise InputError(f"{has_columns}, so text may be a document or a prompt.", ways)
    return layout


def reading(
    prompt: str | None = None, response: str | None = None, format: str | None = None, template: str | None = None
) -> dict[str, Any]:
    """Return the settings that read these columns, in place of any that were given."""
    return {"format": format, "prompt_column": prompt, "prompt_template": template, "response_column": response}


def _for_chosen(rows: list[Fields], columns: dict[str, str], chosen: str) -> dict[str, str]:
    """Return the arguments of `reading` that train on the better reply of preference data."""
    response = columns[chosen]
    reply = if_structured(next((value for row in rows if not is_blank(value := get(row, chosen))), None))
    if is_turns(reply) and ROLES.get(str(reply[0].get("role", reply[0].get("from")))) in ("system", "user"):
        return {"response": response, "format": "chat"}
    if "instruction" in columns:
        return {"response": response, "format": "alpaca"}
    usual = ("input.messages", *known.CHAT_COLUMNS, *known.PAIRS)
    prompts = [columns.get(name, name) for name in usual if any(has_field(row, name) for row in rows)]
    prompts += [
        name for name in _text_fields(rows) if plain_name(name).partition(".")[0] not in (chosen, _CHOSEN[chosen])
    ]
    return {"response": response, "prompt": prompts[0]} if prompts else {"response": response, "format": "text"}


def _text_fields(rows: list[Fields]) -> list[str]:
    """Return the dotted names that could be a prompt or a response, as the rows fill them with text or numbers."""

    def is_filled(fields: Fields, name: str) -> bool:
        value = lookup(fields, name) if has_field(fields, name) else None
        return isinstance(value, str | int | float) and not is_blank(value)

    counts = {name: sum(is_filled(row, name) for row in rows) for name in _dotted_names(max(rows, key=len))}
    filled = [name for name, count in counts.items() if count * 2 > len(rows)]
    return [name for name in filled if not known.NOT_CONTENT.fullmatch(plain_name(name))] or filled


def _likely_ways(rows: list[Fields]) -> Ways:
    """Return ways to read columns of unknown names: the two with the most text as a pair, or the one as it is."""
    names = _text_fields(rows)
    whole = [name for name in names if "0" not in name.split(".")[1:]]  # a list's first item is only a part of it
    names = whole if len(whole) > 1 else names
    lengths = {name: sum(len(str(lookup(row, name))) for row in rows if has_field(row, name)) for name in names}
    longest = sorted(names, key=lengths.__getitem__, reverse=True)
    ways = {}
    if len(names) > 1:
        prompt, response = (name for name in names if name in longest[:2])
        ways[f"If {prompt} is the prompt and {response} the response"] = reading(prompt, response)
    if names:
        ways[f"If {longest[0]} is plain text"] = reading(response=longest[0], format="text")
    return ways


def _ends_before_reply(layout: Layout, fields: Fields) -> bool:
    """Whether a conversation is only the prompt for replies that stand in other columns."""
    try:
        messages = layout.adapt(fields, Unread()).messages
    except BadRow:
        return False
    return bool(messages) and messages[-1]["role"] != "assistant"


def _no_match(format: str, has_columns: str, rows: list[Fields], may_be_prose: bool) -> InputError:
    ways = _likely_ways(rows)
    if may_be_prose:
        ways = {"If it is prose": reading(format="text")}
    if format == "auto":
        return InputError(f"{has_columns}, which match no format; {_BY_HAND}. A table needs a header row.", ways)
    if any(layout.format != "text" for layout in known.layouts(column_names(rows), rows)):
        ways = {"To read it by its own columns": reading()}
    return InputError(f"--format {format} needs {known.NEEDS[format]}, but {has_columns}.", ways)


def _likeliest(found: list[Layout], rows: list[Fields]) -> list[Layout]:
    """The layouts that give way to no other, and that fit at least half as many rows as the best one does."""
    found = [layout for layout in found if not any(_gives_way(layout, other) for other in found)]
    # A few stray rows in another layout are bad rows, and no reason to ask.
    rows_fitted = [sum(_has_all(fields, layout) for fields in rows) for layout in found]
    return [layout for layout, count in zip(found, rows_fitted, strict=True) if count * 2 >= max(rows_fitted)]


def _gives_way(layout: Layout, other: Layout) -> bool:
    """Whether `other` reads more of the same row: SQuAD's question and answer are also a pair, for one."""
    if layout.format == "text":
        return other.format != "text"  # beside other columns, `text` is those columns already joined
    if layout.format != "pairs" or other is layout:
        return False
    if other.format == "pairs":  # `context` is the prompt only where nothing else is
        return layout.columns[0] == "context" and other.columns[0] != "context"
    return set(layout.columns) <= {*other.columns, *other.optional}


def _has_all(fields: Fields, layout: Layout) -> bool:
    return all(has_field(fields, name) for name in layout.columns)


def _ways_among(found: list[Layout]) -> Ways:
    """Return the settings that choose each layout. Pairs that differ only in their prompt can also be joined."""
    ways = {}
    if all(layout.format == "pairs" and layout.columns[1] == found[0].columns[1] for layout in found):
        template = " ".join("{" + layout.columns[0] + "}" for layout in found)
        ways["To join the prompts"] = reading(response=found[0].columns[1], template=template)
    for layout in found:
        way = reading(response=layout.columns[-1], format=layout.format)
        if layout.format == "pairs":
            way = reading(layout.columns[0], layout.columns[1])
        elif layout.format in ("squad", "tokens"):
            way = reading(format=layout.format)
        ways[f"To read {' and '.join(layout.columns)}"] = way
    return ways


def _from_flags(rows: list[Fields], settings: DataSettings, has_columns: str) -> Layout:
    """The layout that the column flags name. What they leave open is guessed, if only one column can be meant."""
    template = None
    if settings.prompt_template is not None:
        template = Template(settings.prompt_template)
    _refuse_clashes(settings)
    for flag, name in flag_columns(settings):
        if not any(has_field(fields, name) for fields in rows):
            raise InputError(f"{flag} names {name!r}, but {has_columns}; {did_you_mean(name, _dotted_names(rows[0]))}")

    columns = column_names(rows)
    response = settings.response_column
    if response is None:
        answers = known.squad_answers(columns)
        if template and answers:
            return known.templated_squad_layout(template, answers)
        candidates = _response_candidates(columns, settings)
        if len(candidates) != 1:
            in_prompt = {plain_name(name) for _, name in flag_columns(settings)}
            candidates = candidates or [name for name in _text_fields(rows) if plain_name(name) not in in_prompt]
            raise _unclear("response", candidates, has_columns)
        response = candidates[0]

    if settings.format == "chat":
        return known.chat_layout(response)
    if settings.format == "text":
        return known.text_layout(response)
    if template:
        return known.template_layout(template, response)
    if settings.prompt_column is not None:
        return known.pair_layout(settings.prompt_column, response)
    if "instruction" in columns and settings.format != "pairs":
        return known.alpaca_layout(response)
    candidates = known.prompt_columns(columns.keys() - {plain_name(response)})
    if len(candidates) != 1:
        candidates = candidates or [name for name in _text_fields(rows) if plain_name(name) != plain_name(response)]
        raise _unclear("prompt", candidates, has_columns)
    return known.pair_layout(candidates[0], response, guessed=True)


def _response_candidates(columns: dict[str, str], settings: DataSettings) -> list[str]:
    """The columns with a usual name for a response, except those that the flags have put into the prompt."""
    in_prompt = {plain_name(name) for _, name in flag_columns(settings)}
    usual = dict.fromkeys(itertools.chain.from_iterable(known.PAIRS.values()))
    candidates = [name for name in usual if name in columns and name not in in_prompt]
    if settings.prompt_template is not None and "instances" in columns:
        candidates.append("instances.0.output")
    return candidates


def _refuse_clashes(settings: DataSettings) -> None:
    if settings.prompt_column is not None and settings.prompt_template is not None:
        raise InputError("--prompt-column and --prompt-template both give the prompt; keep one")
    if settings.prompt_column is not None and settings.prompt_column == settings.response_column:
        raise InputError(f"the prompt and the response are both {settings.prompt_column}; name two columns")
    # Each flag: its value, and the formats that it applies to.
    allowed = {
        "--prompt-column": (settings.prompt_column, ("pairs",)),
        "--prompt-template": (settings.prompt_template, ("pairs", "alpaca", "squad")),
        "--response-column": (settings.response_column, ("pairs", "alpaca", "chat", "text")),
    }
    for flag, (value, formats) in allowed.items():
        if value is not None and settings.format not in ("auto", *formats):
            raise InputError(f"{flag} does not apply to --format {settings.format}; remove one of them")


def _unclear(what: str, candidates: list[str], has_columns: str) -> InputError:
    way = {"format": None} if what == "prompt" else {}
    return InputError(
        f"{has_columns}, and which of them is the {what} is not clear; name it with --{what}-column.",
        {f"If it is {name}": way | {f"{what}_column": name} for name in candidates[:_MOST_WAYS]},
    )


def _dotted_names(value: object, prefix: str = "", levels: int = 3) -> list[str]:
    """The names to suggest for a misspelt one. A list stands for its first item.

    {"id": 1, "t": {"en": "a"}, "n": [7, 8]}  ->  id, t.en, n.0
    """
    if not levels or not value or not isinstance(value, dict | list):
        return [prefix.removesuffix(".")[:60]]
    items = list(value.items())[:20] if isinstance(value, dict) else [(0, value[0])]
    names = []
    for key, item in items:
        names += _dotted_names(item, f"{prefix}{key}.", levels - 1)
    return names
