"""Choosing one layout from a source's first rows and the flags. Where two would do, the user chooses."""

import itertools

from sftlib.data.example import BadRow
from sftlib.data.formats import registry as known
from sftlib.data.formats.advice import preference_flags
from sftlib.data.formats.dialects.unread import Unread
from sftlib.data.formats.fields import Fields, has_field, shown
from sftlib.data.formats.prompt_template import Template
from sftlib.data.formats.registry import Layout
from sftlib.data.readers.prose import is_prose_name
from sftlib.data.readers.table import plain_name
from sftlib.errors import InputError, did_you_mean
from sftlib.settings.data import DataSettings

# Beside one of these, `text` is more likely a prompt than a document.
_TARGETS = (*known.RESPONSES, "label", "labels", "summary", "translation", "answers")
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

    found = [layout for layout in known.layouts(columns, rows) if settings.format in ("auto", layout.format)]
    preference = preference_flags(rows, columns)
    if preference and (
        not found or found[0].format == "text" != settings.format or _ends_before_reply(found[0], rows[0])
    ):
        raise InputError(f"{source} {preference}")
    if not found:
        may_be_prose = bool(header) and is_prose_name(source)
        raise _no_match(str(settings.format), has_columns, may_be_prose)
    found = _likeliest(found, rows)
    if len(found) > 1:
        if not any(sum(_has_all(fields, layout) for layout in found) > 1 for fields in rows):
            kinds = " and some have ".join(shown(list(layout.columns)) for layout in found)
            raise InputError(f"some rows of {source} have {kinds}; give each kind as a --data file of its own")
        choices = " or ".join(_flags_for(found))
        raise InputError(f"{has_columns}, which can be read in {len(found)} ways; pass {choices}")

    layout = found[0]
    targets = [name for name in _TARGETS if name in columns]
    if settings.format == "auto" and layout.format == "text" and targets:
        raise InputError(
            f"{has_columns}, so text may be a document or a prompt; "
            f"pass --format text or --prompt-column text --response-column {targets[0]}"
        )
    return layout


def _ends_before_reply(layout: Layout, fields: Fields) -> bool:
    """Whether a conversation is only the prompt for replies that stand in other columns."""
    try:
        messages = layout.adapt(fields, Unread()).messages
    except BadRow:
        return False
    return bool(messages) and messages[-1]["role"] != "assistant"


def _no_match(format: str, has_columns: str, may_be_prose: bool) -> InputError:
    if format != "auto":
        if format == "pairs":
            fix = _BY_HAND
        elif format in ("chat", "text"):
            fix = "name the column with --response-column, or choose another format"
        else:
            fix = "rename them, or choose another format"
        return InputError(f"--format {format} needs {known.NEEDS[format]}, but {has_columns}; {fix}")
    if may_be_prose:
        return InputError(
            f"{has_columns}, which match no format; if it is prose, pass --format text, or else {_BY_HAND}"
        )
    return InputError(
        f"{has_columns}, which match no format; {_BY_HAND}, or pass --format text --response-column for plain text. "
        "A table needs a header row"
    )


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


def _flags_for(found: list[Layout]) -> list[str]:
    """The flags that choose each layout. Pairs that differ only in their prompt column can also be joined."""
    flags = []
    formats = [layout.format for layout in found]
    if set(formats) == {"pairs"} and len({layout.columns[1] for layout in found}) == 1:
        template = " ".join("{" + layout.columns[0] + "}" for layout in found)
        flags.append(f"--prompt-template '{template}' --response-column {found[0].columns[1]} (which keeps them all)")
    for layout in found:
        if layout.format == "pairs":
            flags.append(f"--prompt-column {layout.columns[0]} --response-column {layout.columns[1]}")
        elif formats.count(layout.format) > 1:
            flags.append(f"--format {layout.format} --response-column {layout.columns[-1]}")
        else:
            flags.append(f"--format {layout.format}")
    return flags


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
        response = _only(_response_candidates(columns, settings), "response", "--response-column", has_columns)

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
    prompt = _only(candidates, "prompt", "--prompt-column", has_columns)
    return known.pair_layout(prompt, response, guessed=True)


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


def _only(candidates: list[str], what: str, flag: str, has_columns: str) -> str:
    if len(candidates) != 1:
        raise InputError(f"{has_columns}, and which of them is the {what} is not clear; name it with {flag}")
    return candidates[0]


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
