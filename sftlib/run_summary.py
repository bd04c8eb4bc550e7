"""The lines that end a `Training`: how fast it was, what it measured, where it is saved and what to do next."""

import shlex
import signal
import time
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from sftlib.checkpoint import layout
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
    if training.saving.final_step is None:
        return lines + _how_it_stopped(training, step)
    return lines + _how_it_finished(training, step)


def _how_it_finished(training: Any, step: int) -> list[str]:
    lines, validations = [], training.validation.validations
    final = training.folder.path / layout.FINAL
    if step < training.data.steps:
        waited = counted(validations.waited, "validation")
        lines.append(f"Stopped by --patience after {waited} without a new best; a higher one goes on from here.")
    wrapper = training.module.wrapper
    if not wrapper.adapter and wrapper.source.dtype.itemsize < 4 and wrapper.source.dtype != wrapper.compute_dtype:
        lines.append(
            f"{layout.FINAL}/ has the base model's 16 bits, which round away part of a short run's training. For the "
            f"weights as trained: sftlib export {shlex.quote(str(training.folder.path))} --dtype fp32 --output FOLDER"
        )
    if training.saving.final_step != step:
        return [*lines, f"Finished at step {step}. The model of step {training.saving.final_step} is in {final}"]
    if better := validations.better_than_last(training.folder.path):
        lines.append(f"{better}, or run the same command with --final best {resume_flags(training)}")
    return [*lines, f"Finished at step {step}. The model is in {final}"]


def resume_flags(training: Any) -> str:
    return f"--ckpt-folder {shlex.quote(str(training.folder.path))} --auto-resume"


def _how_it_stopped(training: Any, step: int) -> list[str]:
    """For a run that has not reached its last step: why, where it is saved, and what to do next."""
    where = f"at step {step} of {training.data.steps}"
    if training.saving.latest:
        where += f" and saved in {training.saving.latest}"
    go_on = f"To go on, run the same command with {resume_flags(training)}"
    for flag, value in {
        "--stop-at-step": training.run.output.stop_at_step,
        "--resume": training.run.output.resume,
    }.items():
        if value:
            go_on += f", and no {flag}"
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
