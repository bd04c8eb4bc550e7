"""Prompt a model as it was prompted in training."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from sftlib.data.encoding.prompt_format import FILE_NAME, PromptFormat
from sftlib.data.encoding.turns import as_messages, trained_turns
from sftlib.data.example import BadRow, Example
from sftlib.data.formats.fields import Fields
from sftlib.data.formats.pairs import Template, column_prompt, pair
from sftlib.errors import InputError
from sftlib.model.source import ModelSource, explaining_failures
from sftlib.settings.data import DataSettings

_STAND_IN = "unused_response"


def saved_format(source: ModelSource) -> PromptFormat | None:
    """None for a model that was trained elsewhere."""
    if source.adapter:
        return PromptFormat.load(source.adapter.folder)
    if Path(source.name).is_dir():
        return PromptFormat.load(source.name)
    settings = source.settings
    with explaining_failures(settings):
        try:
            path = hf_hub_download(
                source.name, FILE_NAME, revision=settings.revision, local_files_only=settings.offline
            )
        except EntryNotFoundError:
            return None
    return PromptFormat.load(Path(path).parent)


def as_trained(data: DataSettings, saved: PromptFormat | None) -> DataSettings:
    """`data`, with the saved format wherever it leaves the choice open."""
    if saved is None:
        return data
    if data.prompt_style == "auto" and not data.chat_template and not data.chat_template_kwargs:
        data = replace(data, prompt_style=saved.style)
    if data.chat_template_kwargs is None and data.prompt_style != "plain" and not data.chat_template:
        data = replace(data, chat_template_kwargs=saved.chat_template_kwargs or None)
    has_own_prompt = data.prompt_template is not None or data.prompt_column is not None
    if not has_own_prompt and data.format in ("auto", "pairs", "alpaca", "squad"):
        data = replace(data, prompt_template=saved.prompt_template)
    return data


def as_example(
    prompt: str, template: str | None, context: str | None, system: str | None, fields: Mapping[str, str]
) -> Example:
    """A typed prompt as a row of data would give it. In a template it fills the one field that is not given."""
    if template is None:
        if fields:
            raise InputError(f"--field {next(iter(fields))} fills a prompt template, and the model has none; drop it")
        return Example(
            kind="pairs" if context is None else "squad", system=system, passage=context or "", prompt=prompt
        )
    fill, given = Template(template), dict(fields) | ({} if context is None else {"context": context})
    for name in given.keys() - set(fill.names):
        raise InputError(f"the prompt template {template!r} has no field {name}; leave that out")
    if len(unfilled := [name for name in dict.fromkeys(fill.names) if name not in given]) != 1:
        raise InputError(
            f"the prompt fills one field of the template {template!r}, but {len(unfilled)} are open; "
            "give all but one with --field NAME=TEXT"
        )
    try:
        return Example(kind="pairs", system=system, prompt=fill(given | {unfilled[0]: prompt}))
    except BadRow as error:
        raise InputError(str(error)) from error


def continued(history: Sequence[dict[str, Any]], example: Example) -> Example:
    """The conversation so far, and then the example's prompt."""
    *opening, asked, _ = as_messages(example)
    return Example(kind="chat", messages=(*(history or opening), asked))


def up_to_last_reply(example: Example) -> Example:
    """A chat without the turns that follow the reply which `sftlib evaluate` scores."""
    try:
        return trained_turns(example, "last")[0]
    except BadRow:
        return example  # it has no reply, so all of it is the prompt


def prompts_only(data: DataSettings) -> DataSettings:
    """Where the settings say what a row's prompt is, the row needs no response."""
    if data.response_column is not None or (data.prompt_column is None) == (data.prompt_template is None):
        return data
    prompt = (
        Template(data.prompt_template)
        if data.prompt_template
        else partial(column_prompt, column=data.prompt_column or "")
    )

    def prompt_alone(fields: Fields) -> Example:
        return pair({**fields, _STAND_IN: "?"}, prompt=prompt, response=_STAND_IN)

    return replace(data, format=prompt_alone, prompt_column=None, prompt_template=None)
