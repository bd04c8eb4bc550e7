"""Prompt a model as it was prompted in training, whether it is to answer or to be trained further.

A flag that is given always wins over what was saved.
"""

import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError

from sftlib.console import counted, tell
from sftlib.data.corpus.columns import for_preferences, have_saved_prompt, refuse_unclear_template, with_saved_columns
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.corpus.labels import training_labels
from sftlib.data.corpus.prepare import PreparedData, prepare
from sftlib.data.encoding import Encoder
from sftlib.data.encoding.prompt_format import FILE_NAME, NO_PREAMBLE, PromptFormat, in_common
from sftlib.data.encoding.turns import trained_turns
from sftlib.data.example import BadRow, Example, Kind
from sftlib.data.formats.fields import Template
from sftlib.data.formats.reader import UnusableRows
from sftlib.data.formats.tools import tools
from sftlib.data.readers.files import read_passage
from sftlib.data.readers.sources import Source, evaluation_sources, training_sources
from sftlib.errors import InputError, as_arguments
from sftlib.model.source import ModelSource, explaining_failures
from sftlib.settings.data import DataSettings
from sftlib.settings.sources import COLUMN_KEYS

Tools = str | os.PathLike[str] | Sequence[dict[str, Any]]  # a list, or a JSON file that holds one; '' is none

_SAMPLES = 500  # examples from all over the data, which show what its replies are like
_NAMED_LABELS = 3
_COPIED = 0.8  # the share of its words that a reply which copies has from its prompt


class TrainingData(NamedTuple):
    encoder: Encoder
    prepared: PreparedData  # its summary and warnings include those about the prompt
    prompt_format: PromptFormat  # to save with the new model
    reused_flags: dict[str, Any]  # the data settings that came from the tuned model, by field name


def saved_format(source: ModelSource) -> PromptFormat | None:
    """Return the prompt format saved with the model or its adapter, or None for one that was trained elsewhere."""
    if source.adapter or Path(source.name).is_dir():
        return PromptFormat.load(source.adapter.folder if source.adapter else source.name)
    if source.loaded is not None:
        return None
    revision, offline = source.settings.revision, source.settings.offline
    with explaining_failures(source.settings):
        try:
            # For a commit, the cache also knows that there is no such file.
            path = try_to_load_from_cache(source.name, FILE_NAME, revision=revision)
            path = path or hf_hub_download(source.name, FILE_NAME, revision=revision, local_files_only=offline)
        except EntryNotFoundError:
            return None
    return PromptFormat.load(Path(path).parent) if isinstance(path, str) else None


def with_saved_style(data: DataSettings, saved: PromptFormat | None) -> DataSettings:
    """Return `data` with the saved style and variables, which go with the saved chat template."""
    if saved is None or data.chat_template:
        return data
    if data.prompt_style == "auto" and not data.chat_template_kwargs and not data.tools_as_text:
        data = replace(data, prompt_style=saved.style)
    if data.chat_template_kwargs is None and data.prompt_style != "plain":
        data = replace(data, chat_template_kwargs=saved.chat_template_kwargs or None)
    return data


def _with_saved_prompt(data: DataSettings, saved: PromptFormat | None, sources: Sequence[Source]) -> DataSettings:
    """Return `data` with the saved wording wherever it leaves the choice open. The empty template asks for none."""
    if saved and data.system is None:
        data = replace(data, system=saved.added_system)
    if data.prompt_template == "":
        data = replace(data, prompt_template=None)
        saved = saved and replace(saved, prompt_template=None)
    return with_saved_columns(with_saved_style(data, saved), saved, sources) if saved else data


def _with_saved_length(data: DataSettings, saved: PromptFormat) -> DataSettings:
    overlong = data.overlong or ("windows" if saved.windows else None)
    return replace(data, max_length=data.max_length or saved.max_length, overlong=overlong)


def _changed(given: DataSettings, data: DataSettings, *names: str) -> dict[str, Any]:
    """Return those of these settings that differ. One is None where its flag gave way, as to a template it fills."""
    return {name: getattr(data, name) for name in names if getattr(data, name) != getattr(given, name)}


def _spelt(flags: dict[str, Any]) -> str:
    listed = {name: list(value) if isinstance(value, tuple) else value for name, value in flags.items()}
    return shlex.join(as_arguments(listed))


def as_trained(given: DataSettings, saved: PromptFormat | None, sources: Sequence[Source]) -> DataSettings:
    """Return the settings to prompt with the rows of these sources, and say what they take from the saved format."""
    if saved is None:
        return _with_saved_prompt(given, None, sources)
    data = replace(_with_saved_length(given, saved), ignore_field=given.ignore_field or saved.ignore_field)
    data = _with_saved_prompt(data, saved, sources)
    if saved.prompt_template and data.prompt_template is None and given.prompt_template is None:
        tell(f"The saved prompt template {saved.prompt_template!r} does not fit {sources[0].name}, so it is not used")
    if reused := _spelt(_changed(given, data, *COLUMN_KEYS, "system", "ignore_field", "max_length", "overlong")):
        tell(f"As in training: {reused}")
    return data


def on_rows_of(
    other: DataSettings, pairs: Sequence[Source], given: DataSettings, saved: PromptFormat | None
) -> DataSettings:
    """Return the settings that read the same rows as the `other` model's, worded as this one was trained.

    `pairs` are those of its sources that have prompts and responses.
    """
    style = ("prompt_style", "chat_template", "chat_template_kwargs", "tools_as_text")
    data = with_saved_style(replace(other, **{name: getattr(given, name) for name in style}), saved)
    if saved is None:
        return data
    if given.prompt_template is given.prompt_column is None and have_saved_prompt(pairs, saved, other):
        data = replace(data, prompt_template=saved.prompt_template, prompt_column=saved.prompt_column)
    return replace(data, system=saved.added_system if given.system is None else given.system)


def require_template_choice(saved: PromptFormat | None, given: DataSettings, data: DataSettings, offline: bool) -> None:
    """Before pairs are run: the saved prompt template must be filled by them, or be turned off."""
    if saved and saved.prompt_template and data.prompt_template is None and given.prompt_template is None:
        refuse_unclear_template(saved.prompt_template, data, evaluation_sources(data, offline))


def for_typed_prompts(data: DataSettings, saved: PromptFormat | None, source: ModelSource) -> DataSettings:
    """Return the settings for prompts that come from no data."""
    template = saved.prompt_template if saved and data.prompt_template is None else data.prompt_template
    # A short limit that only chose the training rows is no reason to refuse what someone types.
    if saved and (saved.windows or (saved.max_length or 0) > source.max_length(DataSettings())):
        data = _with_saved_length(data, saved)
    return replace(with_saved_style(data, saved), prompt_template=template or None)


def prepare_training(
    model: ModelSource, given: DataSettings, seed: int, resumed: PromptFormat | None = None
) -> TrainingData:
    """Read and encode the data for `model`. A run that goes on keeps to the format that it has `resumed`."""
    sources = training_sources(given, model.settings.offline)
    saved = saved_format(model)
    if saved and resumed:
        # A run saves the variables that its rows share too, and those are not for rows that lack them.
        has_inherited = resumed.chat_template_kwargs == saved.chat_template_kwargs
        saved = resumed if has_inherited else replace(resumed, chat_template_kwargs={})
    elif saved:
        saved = for_preferences(saved, replace(given, prompt_template=given.prompt_template or None), sources)
    data = _with_saved_prompt(given, saved, sources)
    encoder = model.encoder(data, resumed)
    is_usual_style = (data.prompt_style == "chat") == bool(encoder.tokenizer.chat_template)  # which auto chooses too
    style = [] if is_usual_style else ["prompt_style"]
    reused = _changed(given, data, *style, "chat_template_kwargs", "system", *COLUMN_KEYS)
    try:
        prepared = prepare(data, encoder, seed, offline=model.settings.offline, sources=sources)
    except UnusableRows as error:
        if not _spelt(reused):
            raise
        raise InputError(f"with the model's saved {_spelt(reused)}: {error.cause}", error.ways) from None

    prompt_format = training_format(data, prepared)
    if _spelt(reused):
        prepared.lines.append(f"As the model was tuned: {_spelt(reused)}")
    if shared := prompt_format.preamble.describe():
        prepared.lines.append(f"Saved with the model, as the rows share it: {shared}")
    if labels := prompt_format.labels:
        some = ", ".join(labels[:_NAMED_LABELS]) + ", ..." * (len(labels) > _NAMED_LABELS)
        prepared.lines.append(f"Labels: {len(labels):,}, saved with the model ({some}); --labels none turns them off")
    if saved and not resumed and prepared.pool.has_prompts:
        if saved.prompt_template and data.prompt_template is None and given.prompt_template is None:
            pairs = [encoded.source for encoded in prepared.pool.sources if "pairs" in encoded.kinds]
            refuse_unclear_template(saved.prompt_template, data, pairs)
        if lacking := " and ".join(_lacking(saved, prompt_format)):
            prepared.warnings.append(f"the model was tuned with {lacking}, which this run's prompts do not have")
    return TrainingData(encoder, prepared, prompt_format, reused)


def _lacking(saved: PromptFormat, new: PromptFormat) -> list[str]:
    """Name what the model was tuned with that only the rows, or a flag for this kind of row, could give it again."""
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


def training_format(data: DataSettings, prepared: PreparedData) -> PromptFormat:
    """Return the prompt format that a run saves: its encoder's, with what its flags and its rows add."""
    encoder, train = prepared.pool.encoder, prepared.train
    shared = in_common(source.preamble for source in prepared.pool.sources if source.preamble) or NO_PREAMBLE
    if data.system and not shared.system:
        shared = replace(shared, system=data.system)
    variables = shared.variables if encoder.template else {}
    samples = _samples(train) if prepared.pool.has_prompts else []
    labels = training_labels(data.labels, prepared.pool)
    return replace(
        encoder.prompt_format.with_preamble(shared),
        chat_template_kwargs=encoder.prompt_format.chat_template_kwargs | variables,
        kind=prepared.kinds[0],
        greedy=bool(labels) or _copies_or_labels(samples),
        first_label=_first_label(samples),
        labels=labels,
        chooses_by=None if data.labels == "none" else _chooses_by(samples),
        added_system=data.system or None,
        format=data.format if isinstance(data.format, str) else "auto",  # a function cannot be saved
        prompt_column=data.prompt_column,
        response_column=data.response_column,
        ignore_field=data.ignore_field,
        max_length=data.max_length,
        longest=train.longest,
        windows=encoder.has_windows,
    )


def _samples(dataset: TokenizedDataset) -> list[tuple[str, str, bool]]:
    """Return some examples' prompts and replies as text, and whether each has a passage."""
    decode, samples = dataset.encoder.tokenizer.decode, []
    for index in dataset.spread(_SAMPLES):
        ids, mask = dataset.sequences(index)[0]
        prompt, reply = decode(ids[~mask].tolist()), decode(ids[mask][:-1].tolist())
        samples.append((prompt, reply, bool(dataset.has_passage[index])))
    return samples


def _copies_or_labels(samples: list[tuple[str, str, bool]]) -> bool:
    """Whether most replies answer on a passage, are another example's too, are JSON, or reuse their prompt's words."""
    times_said = Counter(reply for _, reply, _ in samples)
    count = 0
    for prompt, reply, has_passage in samples:
        asked, said = (set(re.findall(r"\w+", text.lower())) for text in (prompt, reply))
        is_fields = re.fullmatch(r"\s*[\[{].*[]}]\s*", reply, re.DOTALL)
        count += bool(has_passage or times_said[reply] > 1 or is_fields or len(said & asked) >= _COPIED * len(said))
    return count > len(samples) / 2


def _first_label(samples: list[tuple[str, str, bool]]) -> str:
    """Return the first label of the choices that the replies name, such as "1" for "(1) brick (2) cork" and "2"."""
    for prompt, reply, _ in samples:
        label = re.search(r"(?:^|\n) ?(\d+|[a-zA-Z])\s*$", reply)  # alone, or after its reasoning
        if label and f"({label[1]}) " in prompt:
            if label[1].isdecimal():
                return "0" if "(0) " in prompt else "1"
            return "a" if label[1].islower() else "A"
    return "A"


def _chooses_by(samples: list[tuple[str, str, bool]]) -> Literal["label", "text"] | None:
    """Return how most replies name one of the choices in their prompt, such as "(A) brick (B) cork", if they do."""
    by_label = sum(f" ({reply.strip()}) " in prompt for prompt, reply, _ in samples)
    by_text = sum(bool(re.search(rf" \(\w+\) {re.escape(reply.strip())}", prompt)) for prompt, reply, _ in samples)
    if 2 * max(by_label, by_text) <= len(samples):
        return None
    return "label" if by_label >= by_text else "text"


def with_tools(encoder: Encoder, given: Tools) -> Encoder:
    """Return an encoder that adds these tools, in any provider's layout. A template that drops them is refused."""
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
    """Return a typed prompt as a row of data would give it. In a template it fills the one field that is not given.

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


def up_to_last_reply(example: Example) -> Example:
    """Return a chat without the turns that follow the reply which `sftlib evaluate` scores."""
    try:
        return trained_turns(example, "last")[0]
    except BadRow:
        return example  # it has no reply, so all of it is the prompt


def no_room(encoder: Encoder, too_long: Sequence[tuple[int, Kind]], total: int, outcome: str) -> str:
    """Return the warning about prompts that are too long to run, from each one's length and kind."""
    cause = f"there is no room in --max-length {encoder.max_length} to answer {len(too_long):,}"
    return f"{cause} of {counted(total, 'prompt')}, {outcome}; {encoder.remedy(*max(too_long))}"
