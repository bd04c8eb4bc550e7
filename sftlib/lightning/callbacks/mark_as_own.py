"""Write run.json before any other file, so that a run which is killed as it starts still knows its folder."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from sftlib.checkpoint import atomic, layout
from sftlib.checkpoint.run_folder import RunFolder
from sftlib.lightning.run_description import describe_run


class MarkAsOwn(Callback):
    def __init__(self, folder: RunFolder, config: dict[str, Any]) -> None:
        self.folder, self.config = folder, config
        self._has_marked = False

    def on_exception(self, *_: Any) -> None:
        """A start that is refused, as by the restore check, leaves nothing."""
        if self._has_marked and len([path for name in layout.RUN_FILES for path in self.folder.path.glob(name)]) == 1:
            (self.folder.path / layout.RUN_INFO).unlink()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        def write() -> None:
            with atomic.writing(self.folder.path / layout.RUN_INFO):
                if not (self.folder.path / layout.RUN_INFO).exists():
                    describe_run(pl_module, self.config).write(self.folder.path)
                    self._has_marked = True

        pl_module.strategy.ranks.run_on_rank0(write)
