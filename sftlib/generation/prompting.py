"""Prompt a model as it was prompted in training.

This is for `evaluate`, `generate` and `load_model`. A flag that is given always wins over what was saved. The prompts
of a run that trains the model further are decided in `training_prompts`.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError

from sftlib.console import tell
from sftlib.data.corpus.saved_columns import with_saved_columns
from sftlib.data.encoding import Encoder
from sftlib.data.encoding.prompt_format import FILE_NAME, PromptFormat
from sftlib.data.encoding.trained_turns import trained_turns
from sftlib.data.encoding.turns import as_messages
from sftlib.data.example import BadRow, Example
from sftlib.data.formats.dialects.tools import tools
from sftlib.data.formats.prompt_template import Template
from sftlib.data.readers.files import read_passage
from sftlib.data.readers.sources import Source
from sftlib.errors import InputError
from sftlib.model.source import ModelSource, explaining_failures
from sftlib.settings.data import DataSettings
from sftlib.settings.fields import as_flag
from sftlib.settings.sources import COLUMN_KEYS

Tools = str | os.PathLike[str] | Sequence[dict[str, Any]]  # a list, or a JSON file that holds one; '' is none


def saved_format(source: ModelSource) -> PromptFormat | None:
    """The prompt format saved with the model or its adapter. None for one that was trained elsewhere."""
    if source.adapter:
        return PromptFormat.load(source.adapter.folder)
    if Path(source.name).is_dir():
        return PromptFormat.load(source.name)
    if source.loaded is not None:
        return None
    settings = source.settings
    with explaining_failures(settings):
        try:
            # For a commit, the cache also knows that there is no such file.
            path = try_to_load_from_cache(source.name, FILE_NAME, revision=settings.revision)
            if path is None:
                options: dict[str, Any] = {"revision": settings.revision, "local_files_only": settings.offline}
                path = hf_hub_download(source.name, FILE_NAME, **options)
        except EntryNotFoundError:
            return None
    return PromptFormat.load(Path(path).parent) if isinstance(path, str) else None


def as_trained(data: DataSettings, saved: PromptFormat | None, sources: Sequence[Source]) -> DataSettings:
    """`data`, with the saved format wherever it leaves the choice open. The empty prompt template asks for none."""
    if data.prompt_template == "":
        data = replace(data, prompt_template=None)
        saved = saved and replace(saved, prompt_template=None)
    if saved is None:
        return data
    given = data
    data = replace(data, ignore_field=data.ignore_field or saved.ignore_field)
    data = with_saved_columns(_with_saved_length(with_saved_style(data, saved), saved), saved, sources)
    reused = []
    for name in (*COLUMN_KEYS, "ignore_field", "max_length", "overlong"):
        value = getattr(data, name)
        if value is not None and value != getattr(given, name):
            reused += [f"{as_flag(name)} {one!r}" for one in (value if isinstance(value, tuple) else [value])]
    if reused:
        tell(f"As in training: {' '.join(reused)}")
    return data


def with_saved_style(data: DataSettings, saved: PromptFormat | None) -> DataSettings:
    if saved is None or data.chat_template:  # the saved style and variables go with the saved template
        return data
    if data.prompt_style == "auto" and not data.chat_template_kwargs:
        data = replace(data, prompt_style=saved.style)
    if data.chat_template_kwargs is None and data.prompt_style != "plain":
        data = replace(data, chat_template_kwargs=saved.chat_template_kwargs or None)
    return data


def _with_saved_length(data: DataSettings, saved: PromptFormat) -> DataSettings:
    if data.max_length is None:
        data = replace(data, max_length=saved.max_length)
    if data.overlong is None and saved.windows:
        data = replace(data, overlong="windows")
    return data


def for_typed_prompts(data: DataSettings, saved: PromptFormat | None, source: ModelSource) -> DataSettings:
    """The same for prompts that come from no data."""
    template = data.prompt_template
    if saved and template is None:
        template = saved.prompt_template
    # A short limit that only chose the training rows is no reason to refuse what someone types.
    if saved and (saved.windows or (saved.max_length or 0) > source.max_length(DataSettings())):
        data = _with_saved_length(data, saved)
    return replace(with_saved_style(data, saved), prompt_template=template or None)


def with_tools(encoder: Encoder, given: Tools) -> Encoder:
    """An encoder that adds these tools, in any provider's layout. It refuses a template that would leave them out."""
    if given == "":
        given = []
    try:
        listed = read_passage(Path(given)) if isinstance(given, str | os.PathLike) else list(given)
        found = tuple(tools(listed, "tools"))
    except BadRow as error:
        raise InputError(f"the tools cannot be read: {error}") from None
    offering = encoder.with_preamble(replace(encoder.preamble, tools=found))
    without = encoder.with_preamble(replace(encoder.preamble, tools=()))
    question = Example(kind="pairs", prompt="?")
    if found and offering.prompt_ids(question) == without.prompt_ids(question):
        fix = "pass --tools-as-text" if encoder.prompt_format.style == "chat" else "use a model with a chat template"
        raise InputError(f"the model's prompt has no place for tools; {fix}")
    return offering


def as_example(prompt: str, template: str | None, context: str | None, fields: Mapping[str, str]) -> Example:
    """A typed prompt as a row of data would give it. In a template it fills the one field that is not given.

    With the template "{tone}: {text}" and the field tone=Kind, the prompt "Hi" gives "Kind: Hi".
    """
    if template is None:
        if fields:
            raise InputError(f"--field {next(iter(fields))} fills a prompt template, and the model has none; drop it")
        if context is None:
            return Example(kind="pairs", prompt=prompt)
        return Example(kind="squad", passage=context, prompt=prompt)

    fill = Template(template)
    given = dict(fields)
    if context is not None:
        given["context"] = context
    unknown = [name for name in given if name not in (*fill.names, *fill.optional)]
    if unknown:
        raise InputError(f"the prompt template {template!r} has no field {unknown[0]}; leave that out")
    unfilled = [name for name in dict.fromkeys(fill.names) if name not in given]
    if len(unfilled) != 1:
        raise InputError(
            f"the prompt fills one field of the template {template!r}, but {len(unfilled)} are open; "
            "give all but one with --field NAME=TEXT"
        )
    try:
        return Example(kind="pairs", prompt=fill(given | {unfilled[0]: prompt}))
    except BadRow as error:
        raise InputError(str(error)) from error


def continued(history: Sequence[dict[str, Any]], example: Example) -> Example:
    """The conversation so far, and then the example's prompt."""
    asked, _ = as_messages(example)
    return Example(kind="chat", messages=(*history, asked))


def up_to_last_reply(example: Example) -> Example:
    """A chat without the turns that follow the reply which `sftlib evaluate` scores."""
    try:
        return trained_turns(example, "last")[0]
    except BadRow:
        return example  # it has no reply, so all of it is the prompt
