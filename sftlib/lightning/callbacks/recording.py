"""Start a run in its folder, and keep its record."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from sftlib.checkpoint.record import CHOICES, LAYOUT, UPDATE, RunRecord
from sftlib.checkpoint.rounding_check import sample_of
from sftlib.checkpoint.run_folder import RunFolder
from sftlib.data.corpus.summary import SAMPLE_NOTE
from sftlib.errors import InputError
from sftlib.lightning.callbacks.validation_schedule import ValidationSchedule
from sftlib.lightning.metrics_file import MetricsFile
from sftlib.lightning.run_description import record_of

_OF_THE_PAST = ("warmup_steps", "compile", *LAYOUT, *CHOICES)


class KeepRecord(Callback):
    """`settings` are all of the run's, without secrets, and `flags` names those that the user gave.

    It must come after `validation`, and after whatever may refuse a start, which then leaves the folder as it was.
    """

    def __init__(
        self, folder: RunFolder, settings: dict[str, Any], flags: list[str], validation: ValidationSchedule
    ) -> None:
        self.folder, self.settings, self._flags, self._validation = folder, settings, flags, validation
        self._trained_with: dict[str, Any] = {}  # the choices of a run that has no step left

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """With no step left, another setting would be recorded but would never take effect."""
        saved: RunRecord | None = pl_module.holder.resumed
        if saved is None:
            return
        now = record_of(pl_module)
        has_stopped = self._validation.is_out_of_patience and not now.changes_since(saved, ["validation_data"])
        if self.folder.resumed_step < pl_module.data.steps and not has_stopped:
            return
        self._trained_with = {name: value for name, value in saved.chosen.items() if name in _OF_THE_PAST}
        names = [*UPDATE, "init_adapter", "validation_data", "max_new_tokens"]
        if self.settings["warmup_steps"] is None:  # then it follows the run's length, which may be cut to end it
            names.remove("warmup_steps")
        if self.settings["precision"] != "auto":
            names.append("precision")
        if not any(name.startswith("base") and name in now.identity for name in saved.identity):
            names.append("model")  # there is no fingerprint to tell that it has only moved
        found = now.changes_since(saved, names)
        if found:
            raise InputError(
                f"the run in {self.folder.path} has no step left, so this would change nothing: {'; '.join(found)}. "
                "To train further, raise --max-steps, --epochs or --patience; to start again, choose a new "
                "--ckpt-folder"
            )

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        data, step = pl_module.data, trainer.global_step

        def start() -> None:
            record = replace(
                self._described(pl_module),
                position={},
                data=[line for line in data.summary() if line != SAMPLE_NOTE],
                warnings=list(data.prepared.warnings),
            )
            sample = sample_of(data.prepared.val or data.prepared.train)
            self.folder.start(record, self._validation.validations, sample)
            for logger in trainer.loggers:
                if isinstance(logger, MetricsFile):
                    logger.start(step)

        pl_module.strategy.ranks.run_on_rank0(start)

    def at_this_step(self, module: Any) -> RunRecord:
        """Bring the folder's record up to date, and give it as a checkpoint has it, with no line that quotes a row."""
        self.folder.note_best(self._validation.validations)
        now = self._described(module)
        self.folder.record = replace(self.folder.record, chosen=now.chosen)
        return replace(self.folder.record, position=now.position, data=[], warnings=[])

    def _described(self, module: Any) -> RunRecord:
        record = record_of(module)
        chosen = record.chosen | self._trained_with
        if record.validation:
            chosen |= self._validation.choices(self.folder.resumed_step)
        settings = self.settings | {"ckpt_folder": str(self.folder.path)}
        return replace(record, settings=settings, flags=self._flags, chosen=chosen, directory=str(Path.cwd()))
