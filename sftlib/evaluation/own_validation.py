"""A run's own validation data, rebuilt from the settings in its run.json."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from sftlib.checkpoint import layout
from sftlib.checkpoint.record import DataRecord, RunRecord
from sftlib.console import say, warn
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.corpus.prepare import prepare, prepare_evaluation
from sftlib.data.encoding import Encoder
from sftlib.data.formats import flag_columns
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings
from sftlib.settings.fields import hints
from sftlib.settings.sources import COLUMN_KEYS, names_objects

_SAVED_WITH_THE_MODEL = {"prompt_style", "chat_template", "chat_template_kwargs", "tools_as_text"}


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
    return values | {name: info.chosen[name] for name in COLUMN_KEYS if name in info.chosen}


@dataclass(frozen=True)
class OwnValidation:
    run: Path
    data: DataSettings
    seed: int
    counts: DataRecord  # as they were in the run

    @classmethod
    def read(cls, run: Path) -> Self:
        info = RunRecord.of_run(run)
        if info is None or "seed" not in info.settings:
            raise _refusal(run, f"its {layout.RUN_INFO} is damaged")
        if info.validation is None:
            raise InputError(f"the run {run} had no validation data; give --data to score it on")
        values = _data_settings(info)
        if names_objects(values, values.get("val_data") or values.get("data", ())):
            raise _refusal(run, "it was given as Python objects")
        return cls(run, DataSettings(**values), info.settings["seed"], info.validation)

    def with_flags(self, flags: dict[str, Any]) -> DataSettings:
        """The run's settings, but for these. A prompt or a split that is given replaces the run's way to one."""
        data = self.data
        if data.prompt_template and "prompt_column" in flags:
            raise InputError(
                f"the run's own data fills the template {data.prompt_template!r}; drop --prompt-column, or give --data"
            )
        if flags.keys() & {"prompt_column", "prompt_template"}:
            data = replace(data, prompt_column=None, prompt_template=None)
        if "val_split" in flags:
            data = replace(data, val_fraction=None)
        return replace(data, **flags)

    def dataset(self, data: DataSettings, encoder: Encoder, *, offline: bool, as_run: bool) -> TokenizedDataset:
        """With `as_run`, nothing was asked to differ, so the examples and tokens must count as they did in the run."""
        say(f"No --data, so this scores the validation data of the run {self.run}")
        try:
            dataset = self._rebuilt(data, encoder, offline)
        except InputError as error:
            raise _refusal(self.run, str(error)) from error
        counts = DataRecord.of(dataset)
        if as_run and not self.counts.matches(counts):
            raise _refusal(self.run, f"its files have changed, from {self.counts} to {counts}")
        return dataset

    def _rebuilt(self, data: DataSettings, encoder: Encoder, offline: bool) -> TokenizedDataset:
        if data.val_data and not flag_columns(data):  # whether such flags apply to it depends on the training data
            return prepare_evaluation(
                replace(data, data=data.val_data, data_weights=None), encoder, self.seed, offline=offline
            )
        prepared = prepare(data, encoder, self.seed, offline=offline)
        if prepared.val is None:
            raise InputError("the training data has no validation split now")
        for line in prepared.summary():
            if not line.startswith(("Training", "Prompt")):
                say(line)
        for warning in prepared.warnings:
            warn(warning)
        return prepared.val


def _refusal(run: Path, cause: str) -> InputError:
    return InputError(f"the validation data of the run {run} cannot be rebuilt: {cause}. Give --data to score it on")
