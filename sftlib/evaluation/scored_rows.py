"""The rows that a saved model is scored on: the user's, or its run's own, rebuilt from the settings in run.json."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from sftlib.checkpoint import layout
from sftlib.checkpoint.locate import as_it_was, find_model
from sftlib.checkpoint.record import DataRecord, RunRecord
from sftlib.console import tell
from sftlib.data.corpus.dataset import TokenizedDataset, is_trained_on
from sftlib.data.corpus.labels import Labels, found_labels, named_labels
from sftlib.data.corpus.prepare import prepare, prepare_evaluation
from sftlib.data.encoding import Encoder, PromptFormat
from sftlib.data.formats.detection import flag_columns
from sftlib.data.readers.sources import evaluation_sources
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.evaluation.evaluator import Evaluation
from sftlib.generation import prompting
from sftlib.model import fingerprints
from sftlib.model.source import ModelSource
from sftlib.settings.data import DataSettings, StepSettings
from sftlib.settings.fields import hints
from sftlib.settings.model import ModelSettings
from sftlib.settings.sources import COLUMN_KEYS, names_objects

_SAVED_WITH_THE_MODEL = {"prompt_style", "chat_template", "chat_template_kwargs", "tools_as_text", "labels"}


def recorded_data(run: Path) -> DataSettings:
    """The settings that read the run's training data again."""
    values = _data_settings(RunRecord.of_run(run) or RunRecord())
    if "data" not in values or names_objects(values, values.get("data", ())):
        raise InputError(f"{layout.RUN_INFO} does not name its files")
    return DataSettings(**values)


def _data_settings(info: RunRecord) -> dict[str, Any]:
    # A setting that is newer than the run keeps its default, which is how the run behaved.
    names = hints(DataSettings).keys() - _SAVED_WITH_THE_MODEL
    values = {name: value for name, value in info.settings.items() if name in names}
    # A run from a tuned model may have read its rows by that model's column flags.
    return values | {name: info.chosen[name] for name in (*COLUMN_KEYS, "system", "max_length") if name in info.chosen}


@dataclass(frozen=True)
class OwnRun:
    """The run that a model lies in."""

    folder: Path
    info: RunRecord

    @classmethod
    def of(cls, model: str) -> Self | None:
        path = Path(model).expanduser()
        folder = layout.run_of(path) if model and path.is_dir() else None
        if folder is None or not (folder / layout.RUN_INFO).is_file():
            return None
        return cls(folder, RunRecord.of_run(folder) or RunRecord())

    def loss_flags(self) -> dict[str, Any]:
        """The run's choice of the tokens that a row's loss is over."""
        in_use = self.info.in_use()
        cuts_rows = in_use.get("overlong") in ("truncate", "windows")
        names = ("train_on", "overlong", "max_length") if cuts_rows else ("train_on",)
        return {name: in_use[name] for name in names if name in in_use}

    def with_own_variables(self, saved: PromptFormat) -> PromptFormat:
        """Without the template's variables that only the training rows gave, as the run added those to no row."""
        flag = self.info.in_use().get("chat_template_kwargs") or {}
        variables = {name: value for name, value in saved.chat_template_kwargs.items() if name in flag}
        return replace(saved, chat_template_kwargs=variables) if "seed" in self.info.settings else saved

    def validation_settings(self, flags: dict[str, Any], seed: int | None) -> DataSettings:
        """The run's settings, but for the flags. A prompt or a split that is given replaces the run's way to one."""
        if "seed" not in self.info.settings:
            raise self._refusal(f"its {layout.RUN_INFO} is damaged")
        if self.info.validation is None:
            raise InputError(f"the run {self.folder} had no validation data; give --data to score it on")
        if seed not in (None, own_seed := self.info.settings["seed"]):
            cause = f"the run chose its validation data with --seed {own_seed}, not {seed}"
            raise InputError(cause, {"To score that data": {"seed": None}})
        values = _data_settings(self.info)
        if names_objects(values, values.get("val_data") or values.get("data", ())):
            raise self._refusal("it was given as Python objects")
        data = DataSettings(**values)
        if data.prompt_template and "prompt_column" in flags:
            raise InputError(
                f"the run's own data fills the template {data.prompt_template!r}; drop --prompt-column, or give --data"
            )
        if flags.keys() & {"prompt_column", "prompt_template"}:
            data = replace(data, prompt_column=None, prompt_template=None)
        if "val_split" in flags:
            data = replace(data, val_fraction=None)
        data = replace(data, **flags)
        return replace(data, prompt_template=data.prompt_template or None)

    def validation_data(self, data: DataSettings, encoder: Encoder, *, offline: bool, as_run: bool) -> TokenizedDataset:
        """With `as_run`, nothing was asked to differ, so the examples and tokens must count as they did in the run."""
        try:
            dataset = self.rebuilt(data, encoder, offline)
        except InputError as error:
            raise self._refusal(error.cause) from error
        then, now = self.info.validation, DataRecord.of(dataset)
        if as_run and then and not then.matches(now):
            raise self._refusal(f"its files have changed, from {then} to {now}")
        return dataset

    def rebuilt(self, data: DataSettings, encoder: Encoder, offline: bool) -> TokenizedDataset:
        seed = self.info.settings["seed"]
        # Otherwise the training data decides which rows are left out, and whether the column flags apply.
        if data.has_old_rules and data.val_data and not flag_columns(data):
            alone = replace(data, data=data.val_data, data_weights=None)
            return prepare_evaluation(alone, encoder, seed, offline=offline)
        if names_objects({}, data.data):
            raise InputError("its training data, which it was checked against, was given as Python objects")
        dataset = prepare(data, encoder, seed, offline=offline).val
        if dataset is None:
            raise InputError("the training data has no validation split now")
        return dataset

    def trained_on(self, dataset: TokenizedDataset, source: ModelSource, saved: PromptFormat | None) -> set[str]:
        """The places of the examples that the run has trained on. It is empty if its data cannot be read again."""
        try:
            data = prompting.with_saved_style(recorded_data(self.folder), saved)
            if data.val_data:  # which has no say in the training rows, and may be gone
                data = replace(data, val_data=(), val_split=None)
            seed = self.info.settings["seed"]
            train = prepare(data, source.encoder(data, saved), seed, offline=source.settings.offline).train
            if self.info.training and not self.info.training.matches(DataRecord.of(train)):
                raise InputError("its files have changed")
        except InputError as error:
            tell(f"These rows are not compared with the run's training data, which cannot be read again: {error.cause}")
            return set()
        return is_trained_on(train, dataset)

    def first_model(self, settings: ModelSettings, ranks: Ranks) -> ModelSource:
        """The model that a run of DPO began from."""
        start, fingerprint = {"base_model": None} | self.info.chosen["reference"], self.info.identity.get("base")
        base = "base_model" if start["base_model"] else "model"
        start[base] = as_it_was(start[base], fingerprint)
        cause = f"preferences are scored against {start['model']}, which the run began from"
        try:
            source = find_model(replace(settings, **start))
        except InputError as error:
            raise InputError(f"{cause}; put that back ({error.cause})") from error
        if fingerprint and fingerprints.of_files(source.settings, ranks) != fingerprint:
            raise InputError(f"{cause}, and its weights have changed since; put the old ones back")
        return source

    def _refusal(self, cause: str) -> InputError:
        start = f"the validation data of the run {self.folder} cannot be rebuilt"
        return InputError(f"{start}: {cause}. Give --data to score it on")


@dataclass(frozen=True)
class Request:
    """What the user has asked to score. With no data among the `flags`, it is the validation data of a model's run."""

    flags: dict[str, Any]  # the data settings that were given
    seed: int | None = None
    system: str | None = None
    tools: prompting.Tools | None = None


@dataclass(frozen=True)
class ScoredRows:
    source: ModelSource
    saved: PromptFormat | None
    run: OwnRun | None  # that the model lies in
    data: DataSettings
    dataset: TokenizedDataset

    @classmethod
    def read(
        cls, source: ModelSource, saved: PromptFormat | None, run: OwnRun | None, request: Request, like: Self | None
    ) -> Self:
        """`like` has the rows of another model, which this one is to read too."""
        flags, seed, system, tools = request.flags, request.seed, request.system, request.tools
        given, offline = DataSettings(**flags), source.settings.offline
        if run and saved:
            saved = run.with_own_variables(saved)
        if like:
            pairs = [encoded.source for encoded in like.dataset.pool.sources if "pairs" in encoded.kinds]
            data = prompting.on_rows_of(like.data, pairs, given, saved)
        elif run and not given.data:
            data = prompting.with_saved_style(run.validation_settings(flags, seed), saved)
        else:
            given = DataSettings(**(run.loss_flags() if run else {}) | flags)
            data = prompting.as_trained(given, saved, evaluation_sources(given, offline))
        # A run adds to a row only its --system, and neither the system prompt nor the tools that its rows shared.
        encoder = source.encoder(data, saved)
        encoder = encoder.with_preamble(encoder.preamble.with_system(system))
        if tools is not None:
            encoder = prompting.with_tools(encoder, tools)
        if like and like.run and not given.data:
            return cls(source, saved, run, data, like.run.rebuilt(data, encoder, offline))
        if run and not like and not given.data:
            tell(f"No --data, so this scores the validation data of the run {run.folder}")
            dataset = run.validation_data(data, encoder, offline=offline, as_run=not (flags or system or tools))
            return cls(source, saved, run, data, dataset)

        shared = saved and replace(saved.preamble, system=None if saved.added_system else saved.system).describe()
        if shared and system is None and tools is None:
            tell(f"The training rows had the {shared}. Rows are scored as they are; --system and --tools add to them")
        dataset = prepare_evaluation(data, encoder, StepSettings.seed if seed is None else seed, offline=offline)
        if saved and saved.prompt_template and not like and "pairs" in dataset.pool.kinds:
            prompting.require_template_choice(saved, given, data, offline)
        return cls(source, saved, run, data, dataset)

    def labels(self) -> Labels | None:
        """Those to score by: the given ones, the saved ones if most rows have one of them, or else the rows' own."""
        if self.data.labels == "none":
            return None
        if named := named_labels(self.data.labels):
            return named
        saved = self.saved.labels if self.saved else ()
        references = [prompt.references for prompt in self.dataset.eval_prompts()] if saved else []
        if 2 * sum(own[0] in saved for own in references if own) > len(references):
            return saved
        return found_labels(self.dataset.pool)

    def result(self, evaluation: Evaluation) -> dict[str, Any]:
        """The scores, and those of the `unseen` rows if the model's run has trained on others."""
        examples = len(self.dataset) + self.dataset.overlong
        result = evaluation.result(examples)
        if self.run and (places := self.run.trained_on(self.dataset, self.source, self.saved)):
            result["unseen"] = evaluation.without(places).result(examples - len(places))
        return result
