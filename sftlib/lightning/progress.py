"""How far a run is: a bar on a terminal or in a notebook, plain lines anywhere else."""

import html
import sys
import time
from collections import deque
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from rich import progress

from sftlib.console import clock, in_notebook, is_first_rank, printable, say, waiting_for
from sftlib.lightning.module import CausalLMModule

SECONDS_BETWEEN_LINES = 10  # at most, unless one step takes longer
SECONDS_BETWEEN_DRAWINGS = 0.25  # in a notebook, whose server drops a flood of messages


class Progress(Callback):
    def __init__(self) -> None:
        self._recent: deque[dict[str, Any]] = deque(maxlen=20)  # the steps that the speed is taken over
        self._bar: progress.Progress | None = None
        self._display: Any = None  # in a notebook
        self._last_line = float("-inf")
        self._first_step = ExitStack()  # open until there is progress to show
        self.examples, self.seconds = 0, 0.0  # of the steps that this process trained

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._steps, self._display = int(trainer.num_training_batches), None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # Only now, so that the start-up lines and the first validation are not printed under a bar.
        if self._bar is None and is_first_rank() and sys.stdout.isatty() and not in_notebook():
            self._bar = progress.Progress(
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TextColumn("{task.description}", markup=False),
            )
            self._bar.add_task("", total=self._steps, completed=trainer.global_step)
            self._bar.start()
        if not self._recent:
            self._first_step.enter_context(waiting_for("running the first step"))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._first_step.close()
        assert isinstance(pl_module, CausalLMModule)
        row, steps = pl_module.last_metrics, self._steps
        self._recent.append(row)
        self.examples += row["examples"]
        self.seconds += row["seconds"]
        seconds = sum(recent["seconds"] for recent in self._recent)
        speed = sum(recent["tokens"] for recent in self._recent) / seconds
        left = clock(seconds / len(self._recent) * (steps - row["step"]))
        status = f"loss {row['loss']:.4f}  {speed:,.0f} tokens/s  {left} left"
        if by_source := [f"{key[5:]} {value:.4f}" for key, value in row.items() if key.startswith("loss/")]:
            status += f"  ({', '.join(by_source)})"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=row["step"], description=printable(status))
        elif in_notebook():
            self._draw(row["step"], steps, status)
        elif row["step"] == steps or time.monotonic() + row["seconds"] - self._last_line >= SECONDS_BETWEEN_LINES:
            say(f"Step {row['step']}/{steps}  {status}")
            self._last_line = time.monotonic()

    def _draw(self, step: int, steps: int, status: str) -> None:
        """One output that is replaced in place. It needs no widget, so every front end shows it."""
        from IPython.display import display

        text = f"Step {step}/{steps}  {printable(status)}"
        bar = f'<progress value="{step}" max="{steps}"></progress> {html.escape(text)}'
        self._drawing = {"text/html": bar, "text/plain": text}
        if self._display is None:
            self._display = display(self._drawing, raw=True, display_id=True)
        elif time.monotonic() - self._last_line >= SECONDS_BETWEEN_DRAWINGS:
            self._display.update(self._drawing, raw=True)
            self._last_line = time.monotonic()

    def on_train_end(self, *_: Any) -> None:
        self._first_step.close()
        if self._display:
            self._display.update(self._drawing, raw=True)
        if self._bar:
            self._bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()


def notebook_bars(trainer: Trainer) -> list[Callback]:
    """In place of Lightning's default bar, which in a notebook draws nothing without ipywidgets."""
    bar = trainer.progress_bar_callback
    if not in_notebook() or type(bar) is not RichProgressBar:
        return []
    bar.disable()
    return [Progress()]
