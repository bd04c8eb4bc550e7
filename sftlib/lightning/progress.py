"""How far a run is: one live line on a terminal or in a notebook, plain lines anywhere else."""

import html
import sys
import time
from collections import deque
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar

from sftlib.console import clock, in_notebook, live_line, note, pause_after, printable, say, waiting_for
from sftlib.lightning.module import CausalLMModule

BAR_WIDTH = 20  # characters
SECONDS_BETWEEN_DRAWINGS = 0.25  # in a notebook, whose server drops a flood of messages


class Progress(Callback):
    def __init__(self) -> None:
        self._recent: deque[dict[str, Any]] = deque(maxlen=20)  # the steps that the speed is taken over
        self._display: Any = None  # in a notebook
        self._last_line = float("-inf")
        self._first_step = ExitStack()  # open until there is progress to show
        self.examples, self.seconds = 0, 0.0  # of the steps that this process trained

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._steps, self._display = int(trainer.num_training_batches), None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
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
        if "teacher_kl" in row:
            status += f"  (with a KL of {row['teacher_kl']:.4f} from the teacher)"
        if by_source := [f"{key[5:]} {value:.4f}" for key, value in row.items() if key.startswith("loss/")]:
            status += f"  ({', '.join(by_source)})"
        line, is_live = f"Step {row['step']}/{steps}  {status}", live_line.fits(sys.stdout)
        if in_notebook():
            self._draw(row["step"], steps, status)
            return
        if is_live:
            live_line.set(self, f"[{'=' * (BAR_WIDTH * row['step'] // steps):{BAR_WIDTH}}] {line}", sys.stdout)
        if row["step"] == steps or time.monotonic() + row["seconds"] - self._last_line >= pause_after(self.seconds):
            (note if is_live else say)(line)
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
        live_line.clear(self)

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()


def notebook_bars(trainer: Trainer) -> list[Callback]:
    """In place of Lightning's default bar, which in a notebook draws nothing without ipywidgets."""
    bar = trainer.progress_bar_callback
    if not in_notebook() or type(bar) is not RichProgressBar:
        return []
    bar.disable()
    return [Progress()]
