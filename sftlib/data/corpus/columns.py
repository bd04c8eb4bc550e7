"""Which columns of new data prompt a tuned model: those saved in training, or a prompt that has no response.

With --prompt-template 'FR: {en} =' --response-column fr saved:

    columns of the data    flags given                read with
    en, fr                 none                       both saved flags
    english, fr            --prompt-column english    'FR: {english} =' and fr
    messages               none                       neither
"""

import string
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from sftlib.data.encoding import PromptFormat
from sftlib.data.example import BadRow, Example, LeftOut
from sftlib.data.formats.adapter import Adapter
from sftlib.data.formats.chats import CONTEXT, Prompt, column_prompt, instruction_prompt, pair
from sftlib.data.formats.columns import Beside
from sftlib.data.formats.detection import column_names, reply_columns
from sftlib.data.formats.fields import Template, has_field, required_text, row_id, shown
from sftlib.data.formats.reader import first_rows, spec_of
from sftlib.data.formats.registry import passage_column, prompt_columns
from sftlib.data.formats.unread import Unread
from sftlib.data.readers.rows import Fields, plain_name
from sftlib.data.readers.sources import Source
from sftlib.errors import InputError, Ways
from sftlib.settings.data import DataSettings
from sftlib.settings.sources import COLUMN_KEYS

_STAND_IN = "unused_response"  # an example needs a response, so a row that is only a prompt gets one in this column


class _Columns:
    """The columns of a source's first rows. Those that `data` names help to find a table's header."""

    def __init__(self, source: Source, data: DataSettings) -> None:
        self.source = source.name
        self._rows = first_rows(source, data)
        self.spelt = column_names([row.fields for row in self._rows])

    def has(self, *names: str) -> bool:
        return all(any(has_field(row.fields, name) for row in self._rows) for name in names)

    def fit(self, data: DataSettings) -> bool:
        """Whether these settings find a format for the rows, other than prompts whose responses are all left empty."""
        with suppress(InputError):
            adapter = Adapter(self._rows, spec_of(data), self.source, lambda: self._rows)
            if "instruction" not in self.spelt and not prompt_columns(self.spelt):
                return True
            for row in self._rows:
                with suppress(BadRow):
                    with suppress(LeftOut):
                        adapter.read(row)
                    return True
        return False


def with_saved_columns(data: DataSettings, saved: PromptFormat, sources: Sequence[Source]) -> DataSettings:
    """Return `data` with each saved column flag that it leaves open and whose columns every source has."""
    flags = {name: getattr(saved, name) for name in COLUMN_KEYS if getattr(saved, name) != getattr(DataSettings, name)}
    sources = [source for source in sources if not source.own.keys() & COLUMN_KEYS]
    if not flags or not sources or callable(data.format):
        return data
    agrees = all(getattr(data, name) in (getattr(DataSettings, name), getattr(saved, name)) for name in COLUMN_KEYS)
    as_saved = replace(data, **flags) if agrees else data
    found = [_Columns(source, as_saved) for source in sources]
    if not all(columns.spelt for columns in found):
        return data  # reading it says what is wrong

    def all_have(*names: str) -> bool:
        return all(columns.has(*names) for columns in found)

    template, prompt, response = saved.prompt_template, saved.prompt_column, saved.response_column
    if not (template or prompt or response):  # a --format alone
        return as_saved if all(columns.fit(as_saved) for columns in found) else data
    if agrees and all_have(*_fields(template), *filter(None, (prompt, response))):
        return as_saved

    # Otherwise the prompt is taken where it fits, and the response goes with a prompt that is named.
    is_open = data.prompt_template is None and data.prompt_column is None
    if template and data.prompt_column and data.prompt_template is None:
        data = replace(data, prompt_column=None, prompt_template=_filled_from(template, data.prompt_column, found))
    elif template and is_open and data.format in ("auto", "pairs", "alpaca", "squad"):
        lacking = [columns.source for columns in found if not columns.has(*_fields(template))]
        if 0 < len(lacking) < len(found):
            raise InputError(
                f"the saved prompt template {template!r} needs {shown(_fields(template))}, which {lacking[0]} lacks "
                "and other --data has; give each in a command of its own"
            )
        data = data if lacking else replace(data, prompt_template=template)
    elif prompt and is_open and data.format in ("auto", "pairs") and prompt != data.response_column:
        data = replace(data, prompt_column=prompt) if all_have(prompt) else data
    needs_response = (data.prompt_column or data.prompt_template) and data.response_column is None
    if needs_response and response and response != data.prompt_column and data.format != "squad" and all_have(response):
        return replace(data, response_column=response)
    return data


def for_preferences(saved: PromptFormat, data: DataSettings, sources: Sequence[Source]) -> PromptFormat:
    """A model that was tuned on the chosen replies is now to learn from both, so its saved flags do not pick one."""
    picks_reply = saved.response_column or saved.format != "auto"
    if picks_reply and not data.has_old_rules and all(reply_columns(_Columns(own, data).spelt) for own in sources):
        return replace(saved, response_column=None, format="auto")
    return saved


def have_saved_prompt(sources: Sequence[Source], saved: PromptFormat, data: DataSettings) -> bool:
    """Whether there are sources, and each has the columns that the model's prompts were made from."""
    names = [saved.prompt_column] if saved.prompt_column else _fields(saved.prompt_template)
    return bool(names and sources) and all(_Columns(source, data).has(*names) for source in sources)


def refuse_unclear_template(template: str, data: DataSettings, sources: Sequence[Source]) -> None:
    """Refuse pairs that lack the saved template's fields: they may be meant to fill it, or be worded in full."""
    for source in sources:
        if not source.own.keys() & COLUMN_KEYS:
            names, spelt = _fields(template), _Columns(source, data).spelt
            prompts = prompt_columns(spelt)
            ways: Ways = {}
            if len(names) == len(prompts) == 1:
                ways[f"To fill it from {prompts[0]}"] = {"prompt_column": spelt[prompts[0]]}
            ways["To take the prompts as they are"] = {"prompt_template": ""}
            cause = f"the model was tuned with the prompt template {template!r}, and {source.name} lacks {shown(names)}"
            raise InputError(cause, ways)


def _fields(template: str | None) -> list[str]:
    return Template(template).names if template else []


def _filled_from(template: str, column: str, found: list[_Columns]) -> str:
    """Return the template with `column` as its one field: "FR: {en} =" and "english" give "FR: {english} ="."""
    names = _fields(template)
    if len(names) > 1:
        raise InputError(
            f"--prompt-column fills one field, but the saved prompt template {template!r} has {len(names)}; "
            f"name the data's columns {shown(names)} and drop the flag, or give a --prompt-template in its place"
        )
    for columns in found:
        if not columns.has(column):
            has = shown(columns.spelt.values())
            raise InputError(f"--prompt-column names {column!r}, but {columns.source} has the columns {has}")
    if set(column) & set("{}:!"):
        raise InputError(f"--prompt-column {column!r} cannot be a field of a template; rename it without {{ }} : or !")
    filled = ""
    for literal, name, spec, _ in string.Formatter().parse(template):
        filled += literal.replace("{", "{{").replace("}", "}}")  # parsing undid the doubling of literal braces
        if name:
            field = column if name in names else name  # an optional one stays
            filled += f"{{{field}:{spec}}}" if spec else f"{{{field}}}"
    return filled


def prompts_only(data: DataSettings, sources: Sequence[Source], first_label: str) -> DataSettings:
    """Return settings under which a row needs no response. Its choices are labelled from `first_label` on."""
    named: Prompt | None = None
    if data.prompt_column is not None and data.prompt_template is not None:
        return data  # reading it refuses the two together
    if data.prompt_template is not None:
        named = Template(data.prompt_template)
    elif data.prompt_column is not None:
        named = partial(column_prompt, column=data.prompt_column)
    else:
        may_be_prompts = data.format in ("auto", "squad", "pairs", "alpaca")
        if not may_be_prompts or all(_Columns(source, data).fit(data) for source in sources):
            return data
    read = partial(_prompt_alone, named, first_label)
    return replace(data, format=read, prompt_column=None, prompt_template=None, response_column=None)


def _prompt_alone(named: Prompt | None, first_label: str, fields: Fields) -> Example:
    """Read a row as its format would, with its first choice as a response that is never used."""
    names = set() if named else {plain_name(name) for name in fields}
    passage = "context" if {"context", "question"} <= names else passage_column(names, [fields])
    if passage and "question" in names:
        texts = required_text(fields, passage), required_text(fields, "question")
        example = Example(kind="squad", id=row_id(fields), passage=texts[0], prompt=texts[1], response=first_label)
    else:
        prompt = named or _usual_prompt(names, fields)
        example = pair({**fields, _STAND_IN: first_label}, Unread(), prompt=prompt, response=_STAND_IN, passage=passage)
    beside = Beside(taken=(), all_rows=list, has_template=isinstance(named, Template), may_be_squad=False)
    beside.numberings = [first_label]
    return beside.add(example, fields)[0]


def _usual_prompt(names: Collection[str], fields: Fields) -> Prompt:
    if "instruction" in names:
        return instruction_prompt
    found = prompt_columns(names)
    if len(found) != 1:
        fix = "name it with --prompt-column or --prompt-template"
        raise BadRow(f"the row has {shown(fields)}, and no clear prompt; {fix}")
    return partial(column_prompt, column=found[0], unexpected=tuple(name for name in CONTEXT if name != found[0]))
