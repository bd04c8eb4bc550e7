"""Read data for its prompts alone, so that a row needs no response.

Every built-in format requires one. So for rows such as {"prompt": "Hi"} the settings are given a format function,
which reads the prompt as the built-in format would and adds a stand-in response that is never used.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sftlib.data.corpus.saved_columns import FirstRows
from sftlib.data.example import BadRow, Example, LeftOut
from sftlib.data.formats import choose_format
from sftlib.data.formats.beside import Beside
from sftlib.data.formats.dialects.unread import Unread
from sftlib.data.formats.fields import Fields, required_text, row_id, shown
from sftlib.data.formats.pairs import CONTEXT, Prompt, column_prompt, instruction_prompt, pair
from sftlib.data.formats.prompt_template import Template
from sftlib.data.formats.registry import passage_column, prompt_columns
from sftlib.data.readers.sources import Source
from sftlib.data.readers.table import plain_name
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings

_STAND_IN = "unused_response"  # an example needs a response, so each row is given one in this column
_NAME_IT = "name it with --prompt-column or --prompt-template"


def prompts_only(data: DataSettings, sources: Sequence[Source]) -> DataSettings:
    """Settings that read the prompt which the flags name, or else the one that the columns show."""
    if callable(data.format) or data.response_column is not None:
        return data
    if data.prompt_column is not None and data.prompt_template is not None:
        return data  # reading it refuses the two together
    unflagged = replace(data, prompt_column=None, prompt_template=None)
    if data.prompt_template is not None:
        return replace(unflagged, format=partial(_pair, Template(data.prompt_template)))
    if data.prompt_column is not None:
        return replace(unflagged, format=partial(_pair, partial(column_prompt, column=data.prompt_column)))
    if data.format not in ("auto", "squad", "pairs", "alpaca"):
        return data
    tops = [FirstRows.of(source, data) for source in sources]
    if not all(top.columns for top in tops) or all(_is_labelled(top, data) for top in tops):
        return data
    for top in tops:
        names = {plain_name(name) for name in top.columns}
        if not _is_squad(names) and len(_prompt_columns(names)) != 1:
            if top.has_layout(data):
                return data
            raise InputError(f"{top.name} has the columns {shown(top.columns)}, and no clear prompt; {_NAME_IT}")
    return replace(unflagged, format=_prompt_alone)


def _is_labelled(top: FirstRows, data: DataSettings) -> bool:
    """Whether any row reads as a whole example. A table may have a column for the responses, left empty."""
    if not top.has_layout(data):
        return False
    adapter = choose_format(top.rows, data, top.name)
    for row in top.rows:
        try:
            adapter(row)
        except LeftOut:
            return True
        except BadRow:
            continue
        return True
    return False


def _is_squad(names: set[str]) -> bool:
    return {"context", "question"} <= names


def _prompt_columns(names: set[str]) -> list[str]:
    return ["instruction"] if "instruction" in names else prompt_columns(names)


def _prompt_alone(fields: Fields) -> Example:
    """The format function for rows with a prompt and no response."""
    names = {plain_name(name) for name in fields}
    column = "context" if _is_squad(names) else passage_column(names, [fields])
    if column and "question" in names:
        passage = required_text(fields, column)
        question = required_text(fields, "question")
        return Example(kind="squad", id=row_id(fields), passage=passage, prompt=question, response="?")
    found = _prompt_columns(names)
    if len(found) != 1:
        raise BadRow(f"the row has {shown(list(fields))}, and no clear prompt; {_NAME_IT}")
    if found == ["instruction"]:
        return _pair(instruction_prompt, fields, column)
    unexpected = tuple(name for name in CONTEXT if name != found[0])
    return _pair(partial(column_prompt, column=found[0], unexpected=unexpected), fields, column)


def _pair(prompt: Prompt, fields: Fields, passage: str | None = None) -> Example:
    example = pair({**fields, _STAND_IN: "?"}, Unread(), prompt=prompt, response=_STAND_IN, passage=passage)
    return Beside((), list, isinstance(prompt, Template), may_be_squad=False).add(example, fields)[0]
