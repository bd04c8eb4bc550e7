"""metrics.jsonl: a JSON object for each training step, validation and restore check."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from sftlib.checkpoint import atomic, layout
from sftlib.checkpoint.metrics import read_metrics


class MetricsFile(Logger):
    """Rows wait for `start`, so that a resume that is refused changes nothing."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.path = folder / layout.METRICS
        self._waiting: list[dict[str, Any]] | None = []
        self._kept_validations: list[dict[str, Any]] = []  # of the step that the run resumes from

    @property
    def name(self) -> str:
        return "metrics"

    @property
    def version(self) -> int:
        return 0

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        pass  # checkpoints keep the config

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if "step" not in metrics:
            return  # from another callback
        row = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        if self._waiting is not None:
            self._waiting.append(row)
        elif row not in self._kept_validations:  # or an earlier resume from the same checkpoint has made it already
            with atomic.writing(self.path), self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")

    def start(self, step: int) -> None:
        """The file now ends at `step`."""
        rows = read_metrics(self.path.parent)
        self._kept_validations = [row for row in rows if row["step"] == step and "val_loss" in row]
        waiting, self._waiting = self._waiting or [], None
        for row in waiting:
            self.log_metrics(row)

    @rank_zero_only
    def flush(self) -> None:
        """A checkpoint must not reach the disk ahead of its steps' rows."""
        with atomic.writing(self.path):
            atomic.flush(self.path)
