"""`sftlib data RUN`: the data and the steps of a run, rebuilt from the settings in its run.json."""

import argparse
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sftlib.checkpoint import layout
from sftlib.checkpoint.metrics import read_metrics
from sftlib.checkpoint.record import DataRecord, RunRecord
from sftlib.errors import InputError
from sftlib.settings.fields import S, hints
from sftlib.settings.sources import names_objects

if TYPE_CHECKING:
    from sftlib.data.batching.sampler import StepSource


@dataclass(frozen=True)
class RecordedRun:
    folder: Path
    info: RunRecord

    @property
    def adapter(self) -> str | None:
        return self.info.settings.get("init_adapter")

    def settings(self, group: type[S], flags: dict[str, Any]) -> S:
        """Make the run's settings, under flags that can name files which have moved. A newer one has its default."""
        return group(**{name: value for name, value in self.info.settings.items() if name in hints(group)} | flags)

    def require_same_data(self, source: "StepSource", step: int | None) -> None:
        """Refuse data that has changed, as other rows than the run's would be blamed."""
        then, now = self.info.training, DataRecord.of(source.dataset)
        if then and not then.matches(now):
            raise self._changed(f"from {then} to {now}")
        if step is None:
            return
        if step > source.steps:
            raise InputError(f"the run {self.folder} has {source.steps:,} steps, so there is no --step {step}")
        targets = int(source.dataset.targets[source.indices(step - 1)].sum())
        for row in read_metrics(self.folder):
            if row["step"] == step and row.get("target_tokens", targets) != targets:
                raise self._changed(f"as step {step} had {row['target_tokens']:,} targets and now has {targets:,}")

    def _changed(self, how: str) -> InputError:
        fix = "restore its files, and give no flag that it did not have"
        return InputError(f"the data or the steps of the run {self.folder} have changed, {how}; {fix}")


def recorded_run(args: argparse.Namespace) -> RecordedRun | None:
    """Find the run that is named, also as the --model of a --step with no --data."""
    folder = args.run
    if folder is None and args.step and "model" in args and "data" not in args:
        if not (Path(args.model).expanduser() / layout.RUN_INFO).is_file():
            return None
        folder = Path(vars(args).pop("model"))
    if folder is None:
        return None
    folder = folder.expanduser()
    info = RunRecord.of_run(folder)
    if info is None or "data" not in info.settings:
        raise InputError(
            f"{folder} is no run's folder with a whole {layout.RUN_INFO}; "
            f"to show a file, give it as --data {shlex.quote(str(folder))}"
        )
    if names_objects(info.settings, info.settings.get("data", ())):
        raise InputError(f"the data of the run {folder} was given as Python objects, so it cannot be read again")
    return RecordedRun(folder, info)
