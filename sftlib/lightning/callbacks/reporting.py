"""Write a run's report as it ends."""

import shlex
from typing import Any

from lightning.pytorch import Callback, Trainer

from sftlib.checkpoint import layout
from sftlib.checkpoint.run_folder import RunFolder
from sftlib.console import warn
from sftlib.reporting.page import is_report, write_report


class Report(Callback):
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.is_written = False

    def on_fit_end(self, trainer: Trainer, *_: Any) -> None:
        if not self.folder.record.starts:  # on another rank than the first, or after a start that was refused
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
