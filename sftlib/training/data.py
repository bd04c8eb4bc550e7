"""A run's data: read, encoded for its model, and put in the order of its steps."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sftlib.checkpoint.record import DataRecord, RunRecord
from sftlib.data.batching.sampler import StepSource
from sftlib.data.corpus.prepare import PreparedData
from sftlib.data.encoding import Encoder, PromptFormat
from sftlib.generation.prompting import prepare_training
from sftlib.model.source import ModelSource
from sftlib.settings.data import DataSettings, StepSettings
from sftlib.settings.fields import part_of


@dataclass(frozen=True)
class DataModuleSettings(StepSettings, DataSettings):
    """The keywords of `SFTDataModule`."""


class RunData:
    """The part of `SFTDataModule` that needs no Lightning. All but `settings` is there after `prepare_for`."""

    settings: DataModuleSettings
    encoder: Encoder
    prepared: PreparedData
    prompt_format: PromptFormat
    reused_flags: dict[str, Any]  # the data settings that came from a tuned model's saved format
    step_source: StepSource
    _prepared_for: ModelSource | None = None

    @property
    def steps(self) -> int:
        """The optimizer steps of the whole run."""
        return self.step_source.steps

    @property
    def labels(self) -> tuple[str, ...] | None:
        """What a validation chooses among, besides a row's own choices. None if it chooses among neither."""
        return None if self.settings.labels == "none" or self.settings.has_old_rules else self.prompt_format.labels

    def prepare_for(self, source: ModelSource, resumed: RunRecord | None = None) -> None:
        """Read and encode the data, once. A run that goes on keeps the rules and the format that it has `resumed`."""
        saved = PromptFormat.from_json(resumed.prompt_format) if resumed and resumed.prompt_format else None
        rules = resumed.settings.get("data_rules") if resumed else None
        if rules not in (None, self.settings.data_rules):
            self.settings = replace(self.settings, data_rules=rules)
        if source is self._prepared_for and (saved is None or saved.encodes_like(self.prompt_format)):
            return
        training = prepare_training(source, part_of(self.settings, DataSettings), self.settings.seed, saved)
        self.encoder, self.prepared, self.prompt_format, self.reused_flags = training
        self.step_source = StepSource(self.prepared.train, self.settings)
        self._prepared_for = source

    def keep_names(self, resumed: RunRecord) -> dict[str, str]:
        """Call each validation source what the run has called it, though its file is renamed. Gives those names."""
        if not (self.prepared.val and resumed.validation):
            return {}
        names = resumed.validation.names_for(DataRecord.of(self.prepared.val))
        self.prepared.val.rename_sources(names)
        return names

    def is_private(self, folder: Path) -> bool:
        """Whether a file in `folder` that quotes rows must be."""
        return any(dataset.is_private(folder) for dataset in (self.prepared.train, self.prepared.val) if dataset)

    def summary(self) -> list[str]:
        return self.prepared.summary() + self.step_source.mix_lines(self.steps)
