"""The lines that end a `Training`: how fast it was, what it measured, where it is saved and what to do next."""

import shlex
import signal
import time
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from sftlib.checkpoint import layout
from sftlib.checkpoint.run_folder import RunFolder
from sftlib.console import clock, counted
from sftlib.evaluation.scores import title


def summary(training: Any, step: int) -> list[str]:
    lines = []
    if training.progress.examples:
        speed = training.progress.examples / training.progress.seconds
        took = clock(time.monotonic() - training.started)
        lines.append(f"Trained on {training.progress.examples:,} examples at {speed:,.1f} a second; {took} in all.")
    if scale := training.module.loss_scale:
        lines.append(f"fp16 skipped {counted(scale.skipped_steps, 'step')}; the loss scale is {scale.scale:,.0f}.")
    lines += training.validation.summary(training.saving.final_step)
    for callback in training.run.callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.best_model_path:
            lines.append(f"ModelCheckpoint's best is {callback.best_model_path}")
    if training.report.is_written:
        lines.append(f"The report is in {training.folder.path / layout.REPORT}")
    lines += set_aside_lines(training.folder)
    if training.saving.final_step is None:
        return lines + _how_it_stopped(training, step)
    return lines + _how_it_finished(training, step)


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


def _how_it_finished(training: Any, step: int) -> list[str]:
    lines, validations = [], training.validation.validations
    final = training.folder.path / layout.FINAL
    if step < training.data.steps:
        waited = counted(validations.waited, "validation")
        lines.append(f"Stopped by --patience after {waited} without a new best; a higher one goes on from here.")
    if training.saving.final_step != step and training.run.evaluation.final == "auto":
        lines.append(
            f"The last step is clearly worse than step {training.saving.final_step}. To have it all the same, run the "
            f"same command with --final last {resume_flags(training)}"
        )
    if training.saving.final_step != step:
        return [*lines, f"Finished at step {step}. The model of step {training.saving.final_step} is in {final}"]
    if better := validations.better_than_last(training.folder.path):
        lines.append(f"{better}, or run the same command with --final best {resume_flags(training)}")
    return [*lines, f"Finished at step {step}. The model is in {final}"]


def resume_flags(training: Any) -> str:
    flags = f"--ckpt-folder {shlex.quote(str(training.folder.path))} --auto-resume"
    if not training.owns_process:
        flags = f"ckpt_folder={str(training.folder.path)!r}, auto_resume=True"
    return f"{flags}, and no --resume" if training.run.output.resume else flags


def _how_it_stopped(training: Any, step: int) -> list[str]:
    """For a run that has not reached its last step: why, where it is saved, and what to do next."""
    where = f"at step {step} of {training.data.steps}"
    if training.saving.latest:
        where += f" and saved in {training.saving.latest}"
    go_on = f"To go on, run the same command with {resume_flags(training)}"
    if training.run.output.stop_at_step:
        go_on += ", and no --stop-at-step"
    if training.stopping.agreed:
        return [f"Stopped by {signal.Signals(training.stopping.agreed).name} {where}.", go_on]
    if training.early_stop.reason is None:
        return [f"Stopped {where}.", go_on]
    best = layout.checkpoint_path(training.folder.path, training.validation.best_step or step)
    metric = title(training.validation.best_metric)
    return [
        f"Stopped by EarlyStopping {where}: {training.early_stop.reason}",
        f"To export the best by {metric}, run: sftlib export {shlex.quote(str(best))} --output FOLDER",
        f"{go_on}, with a higher patience or without the callback",
    ]
