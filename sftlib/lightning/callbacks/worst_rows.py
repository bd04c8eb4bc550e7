"""Keep the rows that raised each step's loss most, so that the report can name those behind a spike."""

import json
from typing import Any

from lightning.pytorch import Callback, Trainer

from sftlib.checkpoint import atomic, layout
from sftlib.checkpoint.run_folder import RunFolder

ROWS_KEPT = 3  # of each step


class WorstRows(Callback):
    """A line for each step. Like the metrics, a resume keeps those up to its checkpoint."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if not trainer.is_global_zero or pl_module.last_losses is None:
            return
        line = {"step": trainer.global_step, "rows": pl_module.last_losses.most_to_blame(ROWS_KEPT)}
        path = self.folder.path / layout.WORST_ROWS
        with atomic.writing(path), path.open("a") as file:
            file.write(json.dumps(line) + "\n")
