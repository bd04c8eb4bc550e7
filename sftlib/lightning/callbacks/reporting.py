"""Describe a run in its folder as it starts, and write its report and its model card as it ends."""

import shlex
from typing import Any

from lightning.pytorch import Callback, Trainer

from sftlib.checkpoint import atomic, layout
from sftlib.checkpoint.manifest import MODEL_CARD
from sftlib.checkpoint.metrics import read_metrics
from sftlib.checkpoint.run_folder import RunFolder
from sftlib.console import warn
from sftlib.lightning.callbacks.validation_schedule import ValidationSchedule
from sftlib.lightning.run_description import describe_run, model_card_of
from sftlib.reporting.page import is_report, write_report


class Report(Callback):
    """`config` is the run's, by group and without secrets. It must come after `validation`."""

    def __init__(self, folder: RunFolder, config: dict[str, Any], validation: ValidationSchedule) -> None:
        self.folder, self.config, self._validation = folder, config, validation
        self.is_written = False
        self._has_started = False

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        def write() -> None:
            with atomic.writing(self.folder.path / layout.RUN_INFO):
                info = describe_run(pl_module, self.config)
                if info.validation:
                    info.chosen.update(self._validation.choices(trainer.global_step))
                info.write(self.folder.path)

        pl_module.strategy.ranks.run_on_rank0(write)  # no earlier, as a run that is refused must leave no file
        self._has_started = True

    def on_fit_end(self, trainer: Trainer, *_: Any) -> None:
        if not (self._has_started and trainer.is_global_zero):
            return
        path = self.folder.path
        if (path / layout.REPORT).is_file() and not is_report(path / layout.REPORT):
            warn(f"{path / layout.REPORT} is not sftlib's, so it stays; for a report, use `sftlib report --output`")
            return
        try:
            write_report([path], path / layout.REPORT)
            self.is_written = True
        except Exception as error:  # whatever it is, it must neither fail the run nor hide why the run failed
            retry = f"sftlib report {shlex.quote(str(path))}"
            warn(f"{layout.REPORT} was not written ({type(error).__name__}: {error}); try `{retry}`")

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self.on_fit_end(trainer)

    def export_extras(self, module: Any, step: int) -> dict[str, str]:
        """The files that the finished model of `step` gets beside its weights, by name."""
        run, path = describe_run(module, self.config), self.folder.path
        try:
            return model_card_of(module, run, read_metrics(path), path / layout.FINAL, step)
        except Exception as error:  # the model matters more than its card
            warn(f"the finished model has no {MODEL_CARD}, which could not be made ({type(error).__name__}: {error})")
            return {}
