"""Decide the prompts that a run trains on. `sftlib train` and `sftlib data` both call `prepare_training`.

Training goes by its own flags, also from a tuned model: a command trains on the same tokens whatever that model has
saved, which is what lets a run resume. The saved format is used only to read rows that the flags alone cannot read,
and to warn that the prompt is about to change.
"""

import json
import shlex
from dataclasses import dataclass, field, replace
from typing import Any

from sftlib.console import warn
from sftlib.data.corpus.prepare import PreparedData, prepare_sources, refuse_clashes
from sftlib.data.corpus.saved_columns import FirstRows, with_saved_columns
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


def prepare_training(model: ModelSource, data: DataSettings, seed: int, date: str | None = None) -> TrainingData:
    """Read and encode the data for `model`. `date` is the day for a chat template to print, if it is not today."""
    offline = model.settings.offline
    saved = _saved_format_if_readable(model)
    encoder = model.encoder(data, date)
    refuse_clashes(data)
    sources = training_sources(data, offline)
    reused: dict[str, Any] = {}
    try:
        prepared = prepare_sources(_unread(sources), data, encoder, seed, offline=offline)
    except UnusableRows:
        reused = _saved_flags_that_fit(data, saved, sources)
        if not reused:
            raise
        data = replace(data, **reused)
        encoder = model.encoder(data, date)
        try:
            prepared = prepare_sources(_unread(sources), data, encoder, seed, offline=offline)
        except UnusableRows as error:
            raise InputError(f"with the model's saved {_spelt(reused)}: {error}") from None

    prompt_format = training_format(data, encoder, prepared)
    lines = list(prepared.lines)
    if reused:
        lines.append(f"As the model was tuned, since the rows cannot be read otherwise: {_spelt(reused)}")
    if shared := prompt_format.preamble.describe():
        lines.append(f"Saved with the model, as the rows share it: {shared}")

    warnings = list(prepared.warnings)
    if saved and any(encoded.has_prompts for encoded in prepared.pool.sources):
        changes = _PromptChanges()
        changes.compare_style(saved, prompt_format)
        changes.compare_chat_template(model, data, encoder, saved)
        changes.compare_prompt_template(saved, data, sources)
        changes.compare_preamble(saved, prompt_format)
        changes.compare_windows(saved, prompt_format)
        if changes.tuned_with:
            warnings.append(changes.warning())
    return TrainingData(encoder, replace(prepared, lines=lines, warnings=warnings), prompt_format, reused)


def _saved_format_if_readable(model: ModelSource) -> PromptFormat | None:
    """Training does not depend on the saved format, so a damaged one does not stop it."""
    try:
        saved = saved_format(model)
        if saved and saved.prompt_template is not None:
            Template(saved.prompt_template)  # refuses one that was edited wrongly
    except InputError as error:
        warn(f"going on without the model's saved prompt format: {error}")
        return None
    return saved


def _unread(sources: list[Source]) -> list[Source]:
    return [source.copy() for source in sources]  # so that an attempt that fails leaves no notes behind


def _saved_flags_that_fit(data: DataSettings, saved: PromptFormat | None, sources: list[Source]) -> dict[str, Any]:
    """The changes to `data` that read these sources by the saved column flags and prompt template.

    A value is None where a flag gives way, as --prompt-column does to the template that it fills.
    """
    if saved is None:
        return {}
    try:
        fitted = with_saved_columns(data, saved, sources, warn=lambda _: None)
    except InputError:  # they do not fit, which is no fault of the command's
        return {}
    return {name: getattr(fitted, name) for name in COLUMN_KEYS if getattr(fitted, name) != getattr(data, name)}


def _spelt(flags: dict[str, Any]) -> str:
    """As they are typed in a shell. One that is None is left out."""
    return " ".join(f"{as_flag(name)} {shlex.quote(value)}" for name, value in flags.items() if value is not None)


@dataclass
class _PromptChanges:
    """The ways in which a run's prompt differs from the saved one, and what would undo them."""

    tuned_with: list[str] = field(default_factory=list)
    flags_to_pass: dict[str, str] = field(default_factory=dict)  # by field name
    flags_to_drop: list[str] = field(default_factory=list)  # field names
    row_changes: list[str] = field(default_factory=list)  # for what comes from the data, and has no flag

    def compare_style(self, saved: PromptFormat, new: PromptFormat) -> None:
        if new.style != saved.style:
            self.tuned_with.append(f"the {saved.style} prompt style")
            self.flags_to_pass["prompt_style"] = saved.style
        if new.chat_template_kwargs == saved.chat_template_kwargs:
            return
        if saved.chat_template_kwargs:
            variables = json.dumps(saved.chat_template_kwargs)
            self.tuned_with.append(f"the template variables {variables}")
            self.flags_to_pass["chat_template_kwargs"] = variables
        else:
            self.tuned_with.append("no template variables")
            self.flags_to_drop.append("chat_template_kwargs")

    def compare_chat_template(
        self, model: ModelSource, data: DataSettings, encoder: Encoder, saved: PromptFormat
    ) -> None:
        """A chat template is saved with the tokenizer, so only --chat-template can change it."""
        if not data.chat_template:
            return
        if saved.style == "plain":
            self.flags_to_drop.append("chat_template")  # which the plain style refuses
        elif encoder.tokenizer.chat_template != model.tokenizer().chat_template:
            self.tuned_with.append("its own chat template")
            self.flags_to_drop.append("chat_template")

    def compare_prompt_template(self, saved: PromptFormat, data: DataSettings, sources: list[Source]) -> None:
        if _wording(data.prompt_template) == _wording(saved.prompt_template):
            return
        if saved.prompt_template is None:
            self.tuned_with.append("no prompt template")
            self.flags_to_drop.append("prompt_template")
            if saved.prompt_column and _all_have(sources, data, saved.prompt_column):
                self.flags_to_pass["prompt_column"] = saved.prompt_column
            return

        self.tuned_with.append(f"the prompt template {saved.prompt_template!r}")
        untemplated = replace(data, prompt_template=None)
        flags = _saved_flags_that_fit(untemplated, saved, sources)
        if "prompt_template" in flags:
            self.flags_to_pass |= {name: value for name, value in flags.items() if value is not None}
            self.flags_to_drop += [name for name, value in flags.items() if value is None]
        else:
            self.row_changes.append("pass that --prompt-template with the rows' own columns as its fields")

    def compare_preamble(self, saved: PromptFormat, new: PromptFormat) -> None:
        """Training adds no system prompt or tools to a row, so these are changed in the data."""
        if (new.system, new.system_role) != (saved.system, saved.system_role):
            if saved.system:
                self.tuned_with.append(f"the {replace(saved.preamble, tools=()).describe()}")
                self.row_changes.append(f"give every row that {saved.system_role} prompt")
            else:
                self.tuned_with.append("no shared system prompt")
                self.row_changes.append("take the system prompt out of the rows")
        if new.tools != saved.tools:
            if saved.tools:
                self.tuned_with.append(replace(saved.preamble, system=None).describe())
                self.row_changes.append("give every row the tools in its prompt_format.json")
            else:
                self.tuned_with.append("no shared tools")
                self.row_changes.append("take the tools out of the rows")

    def compare_windows(self, saved: PromptFormat, new: PromptFormat) -> None:
        if saved.windows and not new.windows and new.kind == "squad":
            self.tuned_with.append("long passages in windows")
            self.flags_to_pass["overlong"] = "windows"

    def warning(self) -> str:
        fixes = []
        if self.flags_to_pass:
            fixes.append(f"pass {_spelt(self.flags_to_pass)}")
        fixes += [f"drop {as_flag(name)}" for name in self.flags_to_drop]
        fixes += self.row_changes
        return (
            f"training uses another prompt than the model was tuned with, which had {' and '.join(self.tuned_with)}. "
            f"To keep that, {' and '.join(fixes)}"
        )


def _all_have(sources: list[Source], data: DataSettings, column: str) -> bool:
    return all(FirstRows.of(source, data).has(column) for source in sources)


def _wording(template: str | None) -> str:
    """A template without the name of its field, if it has only one: "FR: {en} =" and "FR: {english} =" agree."""
    if template is None:
        return "{}"
    names = set(Template(template).names)
    if len(names) > 1:
        return template
    return template.replace(f"{{{names.pop()}}}", "{}")
