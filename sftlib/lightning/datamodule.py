"""From files, hub ids or a `datasets.Dataset` to loss-masked steps."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray

from sftlib.checkpoint.record import DataRecord, RunRecord
from sftlib.data.batching.microbatcher import MicroBatcher, RankPlan
from sftlib.data.batching.steps import StepSource
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.corpus.prepare import PreparedData
from sftlib.data.encoding import Encoder, PromptFormat
from sftlib.engine.objective import denominator
from sftlib.errors import InputError
from sftlib.generation.training_prompts import prepare_training
from sftlib.lightning.overrides import OWN_LOSS, refuse_assignment
from sftlib.model.source import ModelSource
from sftlib.settings.data import DataSettings
from sftlib.settings.fields import part_of, takes
from sftlib.settings.keywords import in_python
from sftlib.settings.steps import StepSettings


@dataclass(frozen=True)
class DataModuleSettings(StepSettings, DataSettings):
    """The keywords of `SFTDataModule`."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """One Lightning batch: this rank's micro-batches for one optimizer step. The counts are over all ranks."""

    number: int  # from 0
    plan: RankPlan
    indices: NDArray[np.int64]  # of its examples, in the data set
    tokens: int
    target_tokens: int
    seconds: float = 0.0  # that training waited for it

    @property
    def examples(self) -> int:
        return len(self.indices)

    def __getitem__(self, key: Any) -> NoReturn:
        raise InputError(f"a step is packed micro-batches, and no dict of tensors; for a loss of your own, {OWN_LOSS}")

    def keys(self) -> NoReturn:
        """For `model(**batch)`."""
        self.__getitem__(None)


class SFTDataModule(LightningDataModule):
    """Owns the data and the run's length. The keywords are the data and step flags.

    It tokenizes with the tokenizer of the `CausalLMModule` that it is fitted with, so the two cannot disagree.
    """

    encoder: Encoder
    prepared: PreparedData
    prompt_format: PromptFormat
    reused_flags: dict[str, Any]  # the data settings that came from a tuned model's saved format
    step_source: StepSource
    _prepared_for: ModelSource | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_assignment(self, name, is_subclass=type(self) is not SFTDataModule)
        if name == "settings":
            self._prepared_for = None
        super().__setattr__(name, value)

    @takes(DataModuleSettings)
    def __init__(self, settings: DataModuleSettings) -> None:
        super().__init__()
        self.settings = settings

    @property
    def steps(self) -> int:
        """The optimizer steps of the whole run."""
        return self.step_source.steps

    @in_python()
    def prepare_for(self, source: ModelSource, resumed: RunRecord | None = None) -> None:
        """Read and encode the data, once. A run that goes on keeps the rules and the format that it has `resumed`."""
        saved = PromptFormat.from_json(resumed.prompt_format) if resumed and resumed.prompt_format else None
        rules = resumed.settings.get("data_rules") if resumed else None
        if rules not in (None, self.settings.data_rules):
            self.settings = replace(self.settings, data_rules=rules)
        if source is self._prepared_for and (saved is None or saved.encodes_like(self.prompt_format)):
            return
        training = prepare_training(source, part_of(self.settings, DataSettings), self.settings.seed, saved)
        self.encoder = training.encoder
        self.prepared = training.prepared
        self.prompt_format = training.prompt_format
        self.reused_flags = training.reused_flags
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

    def train_dataloader(self) -> "Steps":
        return Steps(self)

    def val_dataloader(self) -> "list[WholeDataset] | WholeDataset":
        return WholeDataset(self.prepared.val) if self.prepared.val else []

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch  # each micro-batch is moved as it is run


class Steps:
    """The whole run as one epoch. A step follows from its number, so the position is the Trainer's `global_step`."""

    def __init__(self, data: SFTDataModule) -> None:
        self.data = data

    def __len__(self) -> int:
        return self.data.steps

    def __iter__(self) -> Iterator[Step]:
        """A thread plans the next step while this one runs."""
        trainer: Any = self.data.trainer
        with ThreadPoolExecutor(1) as ahead:
            coming = ahead.submit(self._step, trainer.global_step, self._batcher())
            for number in range(trainer.global_step, len(self)):
                started = time.perf_counter()
                step = coming.result()
                batcher = self._batcher()
                if step.plan.packer != batcher.packer:
                    # The step before ran out of memory, so this one is planned again with smaller micro-batches.
                    step = self._step(number, batcher)
                coming = ahead.submit(self._step, number + 1, batcher)
                # This may be a collective, so it is not left to the planning thread.
                plan = batcher.synchronize(step.plan)
                yield replace(step, plan=plan, seconds=time.perf_counter() - started)

    def _batcher(self) -> MicroBatcher:
        trainer: Any = self.data.trainer
        return MicroBatcher(trainer.lightning_module.packer, trainer.strategy.parallel, trainer.strategy.ranks)

    def _step(self, number: int, batcher: MicroBatcher) -> Step:
        sequences = self.data.step_source.sequences(number)
        return Step(
            number=number,
            plan=batcher.plan(sequences),
            indices=self.data.step_source.indices(number),
            tokens=sum(len(sequence.input_ids) for sequence in sequences),
            target_tokens=denominator(sequences),
        )

    # Lightning takes a loader for resumable when it has these two.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


@dataclass(frozen=True)
class WholeDataset:
    """Validation as one batch, which the ranks share out themselves, so that no example is counted twice."""

    dataset: TokenizedDataset

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[TokenizedDataset]:
        yield self.dataset
