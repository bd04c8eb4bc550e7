"""Read new data with the column flags and the prompt template that were saved in training, where they fit it.

With --prompt-template 'FR: {en} =' --response-column fr saved:

    columns of the data    flags given                read with
    en, fr                 none                       both saved flags
    english, fr            --prompt-column english    'FR: {english} =' and fr
    messages               none                       neither
"""

import itertools
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sftlib.console import tell
from sftlib.data.encoding import PromptFormat
from sftlib.data.formats import choose_format, has_field
from sftlib.data.formats.example_reader import first_rows
from sftlib.data.formats.fields import shown
from sftlib.data.formats.prompt_template import Template
from sftlib.data.formats.registry import prompt_columns
from sftlib.data.readers.sources import Row, Source
from sftlib.data.readers.table import plain_name
from sftlib.errors import InputError, Ways
from sftlib.settings.data import DataSettings
from sftlib.settings.sources import COLUMN_KEYS


@dataclass(frozen=True)
class FirstRows:
    """A source's first rows, to ask which columns it has before it is read."""

    name: str
    rows: list[Row]

    @classmethod
    def of(cls, source: Source, data: DataSettings) -> "FirstRows":
        """The columns that `data` names help to find a table's header."""
        return cls(source.name, first_rows(source, data))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain.from_iterable(row.fields for row in self.rows)))

    def has(self, *names: str) -> bool:
        return all(any(has_field(row.fields, name) for row in self.rows) for name in names)

    def has_layout(self, data: DataSettings) -> bool:
        """Whether these settings find one format for the rows."""
        try:
            choose_format(self.rows, data, self.name)
        except InputError:
            return False
        return True


def with_saved_columns(
    data: DataSettings, saved: PromptFormat, sources: Sequence[Source], warn: Callable[[str], None] = tell
) -> DataSettings:
    """`data`, with each saved flag that it leaves open and whose columns the sources have.

    `warn` is told of a saved template that no source can fill.
    """
    saved_flags = {name: getattr(saved, name) for name in COLUMN_KEYS}
    defaults = {name: getattr(DataSettings, name) for name in COLUMN_KEYS}
    if saved_flags == defaults or callable(data.format):
        return data

    # The usual case is data like the training data, with no flag against the saved ones: then all apply together.
    agrees = all(getattr(data, name) in (defaults[name], saved_flags[name]) for name in COLUMN_KEYS)
    likely = replace(data, **saved_flags) if agrees else data
    tops = [FirstRows.of(source, likely) for source in sources]
    if not all(top.columns for top in tops):
        return data  # reading it says what is wrong
    if agrees and all(top.has_layout(likely) for top in tops):
        return likely

    # Otherwise the prompt and the response are each taken where they fit.
    data = _with_saved_prompt(data, saved, tops)
    if saved.prompt_template and data.prompt_template is None:
        warn(f"The saved prompt template {saved.prompt_template!r} does not fit {tops[0].name}, so it is not used")
    return _with_saved_response(data, saved.response_column, tops)


def _with_saved_response(data: DataSettings, column: str | None, tops: list[FirstRows]) -> DataSettings:
    is_open = data.response_column is None and data.format not in ("squad", "tokens")
    if not column or not is_open or column == data.prompt_column:
        return data
    if not all(top.has(column) for top in tops):
        return data
    names_prompt = data.prompt_column or data.prompt_template
    if not names_prompt and all(top.has_layout(data) for top in tops):
        return data  # the columns show a whole format by themselves
    return replace(data, response_column=column)


def _with_saved_prompt(data: DataSettings, saved: PromptFormat, tops: list[FirstRows]) -> DataSettings:
    template = saved.prompt_template
    if data.prompt_template is not None:
        return data
    if data.prompt_column is not None:
        if template is None:
            return data
        return replace(data, prompt_column=None, prompt_template=_filled_from(template, data.prompt_column, tops))
    if template and data.format in ("auto", "pairs", "alpaca", "squad"):
        return _with_template(data, template, tops)
    column = saved.prompt_column
    may_apply = column != data.response_column and data.format in ("auto", "pairs")
    if column and may_apply and all(top.has(column) for top in tops):
        return replace(data, prompt_column=column)
    return data


def _with_template(data: DataSettings, template: str, tops: list[FirstRows]) -> DataSettings:
    """`data` with the template if every source has its fields, and without it if none has. A mix is refused."""
    names = list(dict.fromkeys(Template(template).names))
    lacking = [top.name for top in tops if not top.has(*names)]
    if not lacking:
        return replace(data, prompt_template=template)
    if len(lacking) < len(tops):
        raise InputError(
            f"the saved prompt template {template!r} needs {shown(names)}, which {lacking[0]} lacks and other --data "
            "has; give each in a command of its own"
        )
    return data


def refuse_unclear_template(template: str, data: DataSettings, sources: Sequence[Source]) -> None:
    """Pairs that lack the saved template's fields may be meant to fill it, or may be worded in full already."""
    for source in sources:
        if source.own.keys() & set(COLUMN_KEYS):
            continue
        names = list(dict.fromkeys(Template(template).names))
        columns = {plain_name(column): column for column in FirstRows.of(source, data).columns}
        prompts = prompt_columns(columns)
        ways: Ways = {}
        if len(names) == len(prompts) == 1:
            ways[f"To fill it from {prompts[0]}"] = {"prompt_column": columns[prompts[0]]}
        ways["To take the prompts as they are"] = {"prompt_template": ""}
        cause = f"the model was tuned with the prompt template {template!r}, and {source.name} lacks {shown(names)}"
        raise InputError(cause, ways)


def _filled_from(template: str, column: str, tops: list[FirstRows]) -> str:
    """The template with `column` as its one field: "FR: {en} =" and "english" give "FR: {english} ="."""
    names = list(dict.fromkeys(Template(template).names))
    if len(names) > 1:
        raise InputError(
            f"--prompt-column fills one field, but the saved prompt template {template!r} has {len(names)}; "
            f"name the data's columns {shown(names)} and drop the flag, or give a --prompt-template in its place"
        )
    for top in tops:
        if not top.has(column):
            raise InputError(f"--prompt-column names {column!r}, but {top.name} has the columns {shown(top.columns)}")
    if set(column) & set("{}:!"):
        raise InputError(f"--prompt-column {column!r} cannot be a field of a template; rename it without {{ }} : or !")
    filled = ""
    for literal, name, first_label, _ in string.Formatter().parse(template):
        filled += literal.replace("{", "{{").replace("}", "}}")  # parsing undid the doubling of literal braces
        if name and name not in names:  # an optional one
            filled += f"{{{name}:{first_label}}}"
        elif name:
            filled += f"{{{column}:{first_label}}}" if first_label else f"{{{column}}}"
    return filled
