"""The lines that end a run: how its scores moved, where it is saved and what to do next."""

import shlex
import signal
import time
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from sftlib.checkpoint import layout
from sftlib.checkpoint.metrics import Validations
from sftlib.checkpoint.run_folder import RunFolder
from sftlib.console import clock, counted, note
from sftlib.evaluation.scores import count_note, figure, number, of_each_source, shown_names, title, with_note
from sftlib.lightning.controller import RunController
from sftlib.lightning.progress import Progress


def closing_lines(run: RunController, progress: Progress, resume_flags: str, is_command: bool) -> list[str]:
    lines, folder = [], run.folder.path
    if progress.examples:
        speed, took = progress.examples / progress.seconds, clock(time.monotonic() - run.started)
        lines.append(f"Trained on {progress.examples:,} examples at {speed:,.1f} a second; {took} in all.")
    if scale := run.fit.engine.loss_scale:
        lines.append(f"fp16 skipped {counted(scale.skipped_steps, 'step')}; the loss scale is {scale.scale:,.0f}.")
    lines += validation_lines(run.validations, folder, run.final_step)
    for callback in run.module.trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.best_model_path:
            lines.append(f"ModelCheckpoint's best is {callback.best_model_path}")
    if run.has_report:
        lines.append(f"The report is in {folder / layout.REPORT}, and the details in {layout.LOG} beside it")
    lines += set_aside_lines(run.folder)
    if run.final_step is None:
        return lines + how_it_stopped(run, resume_flags)
    return lines + how_it_finished(run, resume_flags) + [next_command(run)] * is_command


def validation_lines(validations: Validations, run: Path, final_step: int | None = None) -> list[str]:
    """How each metric moved up to the step in final/, and the best step."""
    rows = [row for row in validations.rows if final_step is None or row["step"] <= final_step]
    lines: list[str] = []
    if not rows:
        return lines
    if changes := _changes(rows, shown_names(rows[-1])):
        start = "Validation" if len(rows) == len(validations.rows) else f"By step {final_step}, validation"
        lines.append(f"{start} {changes}{count_note(rows[-1])}.")
        for source, own in of_each_source(rows[-1]).items():
            lines.append(f"  {source}: {_changes(rows, shown_names(own), source)}{count_note(own)}")
    metric = validations.metric
    if best := validations.best:
        line = f"Best by {title(metric)}: step {best['step']}, at {with_note(best, metric)}"
        path = layout.checkpoint_path(run, best["step"])
        if path.exists():
            line += f", kept in {path}"
        (lines.append if len(validations.ranked) > 1 else note)(line)  # one step is the best in any case
        first = validations.comparable[0]
        if first["step"] == 0 and validations.is_better(first, best):
            before = number(metric, first[metric])
            if validations.is_clearly_worse(best, first):
                lines.append(f"That is worse than the {before} before training; try a lower --lr")
            else:
                lines.append(f"That is no better than the {before} before training; try more rows or more --epochs")
    return lines


def _changes(rows: list[dict[str, Any]], names: list[str], source: str | None = None) -> str:
    changes = []
    for name in names:
        comparable = Validations(rows, f"{name}/{source}" if source else name).comparable
        if len(comparable) > 1:
            first, last = (of_each_source(row)[source] if source else row for row in (comparable[0], comparable[-1]))
            changes.append(f"{title(name)} went from {number(name, first[name])} to {figure(last, name)}")
    return ", ".join(changes)


def set_aside_lines(folder: RunFolder) -> list[str]:
    """What has had to make room, and best steps that later ones could not be compared with."""
    lines = []
    for step in folder.record.earlier_bests:
        if (path := layout.checkpoint_path(folder.path, step)).is_dir():
            lines.append(f"The best step before the validation was changed is kept in {path}")
    if folder.set_aside:
        names = ", ".join(path.name for path in folder.set_aside)
        lines.append(f"Set aside in {folder.path / layout.SET_ASIDE}, to delete when you like: {names}")
    return lines


def how_it_finished(run: RunController, resume_flags: str) -> list[str]:
    lines, final = [], run.folder.path / layout.FINAL
    if run.step < run.fit.data.steps:
        waited = counted(run.validations.waited, "validation")
        lines.append(f"Stopped by --patience after {waited} without a new best; a higher one goes on from here.")
    if run.final_step != run.step and run.evaluation.final == "auto":
        lines.append(
            f"The last step is clearly worse than step {run.final_step}. To have it all the same, run the "
            f"same command with --final last {resume_flags}"
        )
    if run.final_step != run.step:
        return [*lines, f"Finished at step {run.step}. The model of step {run.final_step} is in {final}"]
    if better := run.validations.better_than_last(run.folder.path):
        lines.append(f"{better}, or run the same command with --final best {resume_flags}")
    return [*lines, f"Finished at step {run.step}. The model is in {final}"]


def next_command(run: RunController) -> str:
    """One that works as it is printed."""
    flags = f"--model {shlex.quote(str(run.folder.path))}" + " --trust-remote-code" * run.settings["trust_remote_code"]
    prepared = run.fit.data.prepared
    if prepared.val:
        return f"To score it on all the validation data: sftlib evaluate {flags}"
    if prepared.pool.has_prompts:
        return f"To try it: sftlib generate {flags}"
    return f"To try it: sftlib generate {flags} --raw --prompt The --max-new-tokens 40"


def how_it_stopped(run: RunController, resume_flags: str) -> list[str]:
    """For a run that has not reached its last step: why, where it is saved, and what to do next."""
    where = f"at step {run.step} of {run.fit.data.steps}"
    if run.latest:
        where += f" and saved in {run.latest}"
    go_on = f"To go on, run the same command with {resume_flags}"
    if run.output.stop_at_step:
        go_on += ", and no --stop-at-step"
    if run.signals.agreed:
        return [f"Stopped by {signal.Signals(run.signals.agreed).name} {where}.", go_on]
    if run.early_stop is None:
        return [f"Stopped {where}.", go_on]
    best = layout.checkpoint_path(run.folder.path, run.best_step or run.step)
    return [
        f"Stopped by EarlyStopping {where}: {run.early_stop}",
        f"To export the best by {title(run.best_metric)}, run: sftlib export {shlex.quote(str(best))} --output FOLDER",
        f"{go_on}, with a higher patience or without the callback",
    ]
