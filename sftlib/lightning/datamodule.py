"""From files, hub ids or a `datasets.Dataset` to loss-masked steps."""

from collections import UserList
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningDataModule

from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.engine.engine import Step, TrainEngine
from sftlib.lightning.refusals import refuse_assignment
from sftlib.settings.fields import takes
from sftlib.training.data import DataModuleSettings, RunData


class SFTDataModule(RunData, LightningDataModule):
    """Owns the data and the run's length. The keywords are the data and step flags.

    It tokenizes with the tokenizer of the `CausalLMModule` that it is fitted with, so the two cannot disagree.
    """

    engine: TrainEngine  # of the fit under way, which packs the steps

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_assignment(self, name, is_subclass=type(self) is not SFTDataModule)
        if name == "settings":
            self._prepared_for = None
        super().__setattr__(name, value)

    @takes(DataModuleSettings)
    def __init__(self, settings: DataModuleSettings) -> None:
        super().__init__()
        self.settings = settings

    def train_dataloader(self) -> "Steps":
        return Steps(self)

    def val_dataloader(self) -> Sequence[TokenizedDataset]:
        """One batch, which the ranks share out themselves, so that no example is counted twice."""
        if not self.prepared.val:
            return []
        return UserList([self.prepared.val])  # Lightning would take the items of a `list` for loaders

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch  # each micro-batch is moved as it is run


@dataclass(frozen=True)
class Steps:
    """The whole run as one epoch. A step follows from its number, so the position in the data needs no state."""

    data: SFTDataModule

    def __len__(self) -> int:
        return self.data.steps

    def __iter__(self) -> Iterator[Step]:
        yield from self.data.engine.remaining_steps()

    # Lightning takes a loader for resumable when it has these two.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
