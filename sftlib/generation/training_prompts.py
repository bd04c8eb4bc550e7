"""Decide the prompts that a run trains on. `sftlib train` and `sftlib data` both call `prepare_training`.

A tuned model is trained further on the prompt that it was tuned with, wherever the flags leave the choice open.
"""

import json
import shlex
from dataclasses import dataclass, replace
from typing import Any

from sftlib.data.corpus.prepare import PreparedData, prepare_sources, refuse_clashes
from sftlib.data.corpus.saved_columns import with_saved_columns
from sftlib.data.corpus.training_format import training_format
from sftlib.data.encoding import Encoder, PromptFormat
from sftlib.data.formats.example_reader import UnusableRows
from sftlib.data.formats.prompt_template import Template
from sftlib.data.readers.sources import Source
from sftlib.data.readers.train_val_sources import training_sources
from sftlib.errors import InputError
from sftlib.generation.prompting import saved_format
from sftlib.model.source import ModelSource
from sftlib.settings.data import DataSettings
from sftlib.settings.fields import as_flag
from sftlib.settings.sources import COLUMN_KEYS


@dataclass(frozen=True)
class TrainingData:
    encoder: Encoder
    prepared: PreparedData  # its summary and warnings include those about the prompt
    prompt_format: PromptFormat  # to save with the new model
    reused_flags: dict[str, Any]  # the data settings that came from the tuned model, by field name


def prepare_training(
    model: ModelSource, data: DataSettings, seed: int, resumed: PromptFormat | None = None
) -> TrainingData:
    """Read and encode the data for `model`. A run that goes on keeps to the format that it has `resumed`."""
    offline = model.settings.offline
    refuse_clashes(data)
    sources = training_sources(data, offline)
    saved = saved_format(model)
    if saved and resumed:
        # A run saves the variables that its rows share too, and those are not for rows that lack them.
        has_inherited = resumed.chat_template_kwargs == saved.chat_template_kwargs
        saved = resumed if has_inherited else replace(resumed, chat_template_kwargs={})
    reused = _saved_style(model, data, saved) | _saved_columns(data, saved, sources) if saved else {}
    data = replace(data, **reused)
    encoder = model.encoder(data, resumed)
    try:
        prepared = prepare_sources(sources, data, encoder, seed, offline=offline)
    except UnusableRows as error:
        if not reused:
            raise
        raise InputError(f"with the model's saved {_spelt(reused)}: {error}") from None

    prompt_format = training_format(data, encoder, prepared)
    lines, warnings = list(prepared.lines), list(prepared.warnings)
    if reused:
        lines.append(f"As the model was tuned: {_spelt(reused)}")
    if shared := prompt_format.preamble.describe():
        lines.append(f"Saved with the model, as the rows share it: {shared}")
    if saved and not resumed and any(encoded.has_prompts for encoded in prepared.pool.sources):
        _refuse_dropping_the_template(saved, data, prepared)
        if lacking := _lacking(saved, prompt_format):
            warnings.append(f"the model was tuned with {' and '.join(lacking)}, which this run's prompts do not have")
    return TrainingData(encoder, replace(prepared, lines=lines, warnings=warnings), prompt_format, reused)


def _saved_style(model: ModelSource, data: DataSettings, saved: PromptFormat) -> dict[str, Any]:
    """The saved style and the chat template's variables, which go with the saved chat template."""
    if data.chat_template or data.chat_template_kwargs is not None or data.prompt_style == "plain":
        return {}
    if saved.style == "chat":
        return {"chat_template_kwargs": saved.chat_template_kwargs} if saved.chat_template_kwargs else {}
    if data.prompt_style == "auto" and not data.tools_as_text and model.tokenizer().chat_template:
        return {"prompt_style": "plain"}
    return {}


def _saved_columns(data: DataSettings, saved: PromptFormat, sources: list[Source]) -> dict[str, Any]:
    """The saved column flags and prompt template, for the sources that have none of their own.

    A value is None where a flag gives way, as --prompt-column does to the template that it fills.
    """
    open_sources = [source.copy() for source in sources if not _names_columns(source)]
    if not open_sources:
        return {}
    fitted = with_saved_columns(data, saved, open_sources, warn=lambda _: None)
    return {name: getattr(fitted, name) for name in COLUMN_KEYS if getattr(fitted, name) != getattr(data, name)}


def _refuse_dropping_the_template(saved: PromptFormat, data: DataSettings, prepared: PreparedData) -> None:
    """Prompts in other columns than the template's may be meant to fill it, or may be worded in full already."""
    if saved.prompt_template is None or data.prompt_template is not None:
        return
    for encoded in prepared.pool.sources:
        if "pairs" not in encoded.reading.kinds or _names_columns(encoded.source):
            continue
        filling = "--prompt-column COLUMN"
        if len(set(Template(saved.prompt_template).names)) > 1:
            filling = "that --prompt-template with the rows' own columns as its fields"
        raise InputError(
            f"the model was tuned with the prompt template {saved.prompt_template!r}, whose fields are not in "
            f"{encoded.source.name}, which is read as {encoded.reading.format}. To fill it, give {filling}; to train "
            "on a column as it is, give --prompt-template '{COLUMN}'"
        )


def _lacking(saved: PromptFormat, new: PromptFormat) -> list[str]:
    """What the model was tuned with that only the rows, or a flag for this kind of row, could give it again."""
    lacking = []
    if saved.prompt_template and not new.prompt_template and new.kind != "pairs":
        lacking.append(f"the prompt template {saved.prompt_template!r}")
    if saved.system and (new.system, new.system_role) != (saved.system, saved.system_role):
        lacking.append(f"the {replace(saved.preamble, tools=()).describe()}")
    if saved.tools and new.tools != saved.tools:
        lacking.append(replace(saved.preamble, system=None).describe())
    if saved.windows and not new.windows and new.kind == "squad":
        lacking.append("the windows of --overlong windows")
    return lacking


def _names_columns(source: Source) -> bool:
    return bool(source.own.keys() & set(COLUMN_KEYS))


def _spelt(flags: dict[str, Any]) -> str:
    """As they are typed in a shell. One that is None is left out."""
    texts = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in flags.items()}
    return " ".join(f"{as_flag(name)} {shlex.quote(text)}" for name, text in texts.items() if text is not None)
