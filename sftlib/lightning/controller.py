"""What `sftlib train` does round its steps: log, validate, agree on stopping, save and export."""

import json
import math
import shlex
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.loops import _TrainingEpochLoop

from sftlib.checkpoint import atomic, layout
from sftlib.checkpoint.metrics import Validations, is_loss, save_answers
from sftlib.checkpoint.record import CHOICES, LAYOUT, UPDATE, RunRecord
from sftlib.checkpoint.run_folder import RunFolder
from sftlib.checkpoint.shards import size_of
from sftlib.checkpoint.verify import sample_of
from sftlib.checkpoint.writer import checkpoint_size
from sftlib.console import Log, counted, note, say, waiting_for, warn
from sftlib.data.corpus.prepare import SAMPLE_NOTE
from sftlib.errors import InputError
from sftlib.evaluation import table
from sftlib.evaluation.evaluator import Evaluation, Evaluator
from sftlib.evaluation.scores import TITLES, in_words, shown_names
from sftlib.lightning.guard import Guard
from sftlib.lightning.loggers import MetricsFile, WandbRun
from sftlib.lightning.module import CausalLMModule
from sftlib.lightning.signals import StopOnSignal
from sftlib.lightning.strategies import SFTStrategy
from sftlib.reporting.page import is_report, write_report
from sftlib.settings.run import Run
from sftlib.training.final import write_final
from sftlib.training.fit import Fit

ANSWERS_SHOWN = 3  # after each validation
WORST_ROWS_KEPT = 3  # of each step, so that the report can name those behind a spike
_OF_THE_PAST = ("warmup_steps", "compile", *LAYOUT, *CHOICES)  # what a run with no step left keeps in its record


class RunController(Checkpoint):
    """As a `Checkpoint` it runs after all other callbacks, so their state is saved as their step left it.

    `settings` are all of the run's, without secrets, and `flags` names those that the user gave.
    """

    fit: Fit  # from `on_fit_start` on
    metrics_file: MetricsFile  # once the folder is claimed

    def __init__(
        self,
        run: Run,
        module: CausalLMModule,
        strategy: SFTStrategy,
        signals: StopOnSignal,
        settings: dict[str, Any],
        flags: list[str],
    ) -> None:
        self.output, self.evaluation = run.output, run.evaluation
        self.module, self.strategy, self.signals = module, strategy, signals
        self.settings, self.flags = settings, flags
        self.folder = RunFolder(run.output)
        self.run_log = Log(run.output.verbose)
        self.guard = Guard()
        project = run.tracking.wandb_project
        self.wandb = WandbRun(project, self.folder, settings) if project else None

        self.started = time.monotonic()
        self.best_metric = "val_loss"
        self.is_validation_due = False  # at the current step; the same on every rank
        self.latest: Path | None = None  # checkpoint
        self.final_step: int | None = None  # that final/ holds, once the run has finished
        self.has_report = False
        self._saved_step, self._saved_at = 0, self.started
        self._trained_with: dict[str, Any] = {}
        # As the user gives it now. Lightning restores a checkpoint's over it.
        self._patience = {given: given.patience for given in run.callbacks if isinstance(given, EarlyStopping)}

    # The course of a run

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.fit = fit = self.module.current_fit
        self.latest, self._saved_step = self.folder.resume_from, self.folder.resumed_step
        self._choose_best_metric()
        announce(fit)
        self._require_something_to_do()
        self._require_space()
        fit.check()
        if self.wandb:
            self.wandb.run_id = fit.ranks.run_on_rank0(partial(self.wandb.start, fit))
        if self.wandb and self.wandb.logger:
            trainer.loggers = [*trainer.loggers, self.wandb.logger]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The restore check has passed by now. Until here, a refusal leaves the folder as it was."""
        validation = self.fit.validation
        self.is_validation_due = self._should_validate()
        if validation.has_new_limit and validation.rows and not is_loss(self.best_metric):
            say("The scores so far had another --max-new-tokens, so the best step is chosen among those to come.")
            validation.rows.clear()
        self.fit.ranks.run_on_rank0(self._start_folder)
        self._renew_patience()
        trainer.should_stop |= self._should_stop() or self.early_stop is not None

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.guard.has_trained = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        """A step that is validated is saved afterwards, so that a resume neither repeats nor loses a validation."""
        if trainer.is_global_zero:
            with self.guard.deferring():
                self._log_worst_rows()
        self.is_validation_due = self._should_validate()
        if not self.is_validation_due:
            self._end_step(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        evaluation = self.fit.validation.last
        assert evaluation is not None
        self.is_validation_due = False
        trainer.should_stop |= self.is_out_of_patience
        row = evaluation.validation_metrics()
        say(f"Validation at step {self.step}: {in_words(row)}")
        is_users = self.best_metric.partition("/")[0] not in TITLES
        if is_users and self.best_metric not in row and not evaluation.failures and not self.guard.has_trained:
            names = " or ".join(shown_names(row))
            raise InputError(f"--best-metric {self.best_metric} is not among the validation's figures; use {names}")
        if evaluation.has_answers:
            with self.guard.deferring():
                self.fit.ranks.run_on_rank0(partial(self._log_answers, evaluation))
        if self.step > self._saved_step:  # or it is the validation that a run starts with
            self._end_step(trainer)

    def _end_step(self, trainer: Trainer) -> None:
        """Agree on stopping, and save if it is time to. Every rank must call this."""
        io, every = self.strategy.checkpoint_io, self.output.save_every
        is_out_of_time, is_timer_due, has_save_failed, is_broken = self.fit.ranks.all_reduce_max(
            [*self._clock(), io.writer.has_failed, self.guard.failure is not None]
        )
        if has_save_failed:
            io.wait()  # which raises why, on every rank
        if self._should_stop() or is_out_of_time or is_broken:
            trainer.should_stop = True
        if trainer.should_stop or self.step == self.fit.data.steps:
            self._save(trainer, overlap=False)
        elif self.fit.engine.skipped_in_a_row:
            return  # a checkpoint of a skipped step could push the last good one out
        elif is_timer_due or (every and self.step % every == 0) or self.step == self.best_step:
            self._save(trainer, overlap=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.strategy.checkpoint_io.wait()
        if self.step > self._saved_step:  # another callback stopped the run between steps
            self._save(trainer, overlap=False)
        has_finished = self.step == self.fit.data.steps or self.is_out_of_patience
        if has_finished and not self.signals.agreed:
            self.final_step = write_final(self.fit, self.folder, self.validations, self.evaluation.final)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(trainer.global_step, exit_code=128 + self.signals.agreed if self.signals.agreed else 0)

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self._finish(trainer.global_step, exit_code=1)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["wandb_id"] = self.wandb and self.wandb.run_id

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.wandb:
            self.wandb.run_id = checkpoint.get("wandb_id")

    # Starting

    def _require_something_to_do(self) -> None:
        """With no step left, another setting would be recorded but would never take effect."""
        saved = self.fit.saved
        if saved is None:
            return
        now = self.fit.record()
        has_stopped = self.is_out_of_patience and not now.changes_since(saved, ["validation_data"])
        if self.step < self.fit.data.steps and not has_stopped:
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

    def _require_space(self) -> None:
        steps, wrapper = self.fit.data.steps, self.fit.wrapper
        steps_left = min(steps, self.output.stop_at_step or steps) - self.step
        if steps_left <= 0:
            return
        eval_every = self.evaluation.eval_every
        keeps_best = eval_every is not None and eval_every <= steps_left  # any validation may be a new best
        saves = math.ceil(steps_left / (self.output.save_every or steps_left)) + keeps_best
        checkpoint_bytes = checkpoint_size(wrapper, self.fit.settings.optimizer)
        export_bytes = size_of(wrapper.weights())
        if wrapper.adapter is None:
            # The weights train in fp32, and are exported in the base model's dtype.
            export_bytes //= max(1, 4 // wrapper.source.dtype.itemsize)
        check = partial(self.folder.require_space, checkpoint_bytes, saves, export_bytes, keeps_best)
        self.fit.ranks.run_on_rank0(check)

    def _start_folder(self) -> None:
        data = self.fit.data
        lines = [line for line in data.summary() if line != SAMPLE_NOTE]
        record = replace(self._record(), position={}, data=lines, warnings=list(data.prepared.warnings))
        self.folder.start(record, self.validations, sample_of(data.prepared.val or data.prepared.train))
        self.metrics_file.start(self.step)
        self.run_log.open(self.folder.path / layout.LOG, self.folder.is_private)

    # Logging

    @property
    def step(self) -> int:
        return self.fit.engine.steps_done

    def _record(self) -> RunRecord:
        """The fit's record, with what only the command knows."""
        record = self.fit.record()
        chosen = record.chosen | self._trained_with
        if record.validation:  # what a reader of the run's files needs to find the same best step
            chosen["best_metric"] = self.best_metric
            next_step = self.folder.resumed_step + 1 if self.folder.resumed_step else 0
            if since := min((row["step"] for row in self.fit.validation.rows), default=next_step):
                chosen["validated_since"] = since
        settings = self.settings | {"ckpt_folder": str(self.folder.path)}
        return replace(record, settings=settings, flags=self.flags, chosen=chosen, directory=str(Path.cwd()))

    def _log_worst_rows(self) -> None:
        line = {"step": self.step, "rows": self.module.last_step.losses.most_to_blame(WORST_ROWS_KEPT)}
        path = self.folder.path / layout.WORST_ROWS
        with atomic.writing(path), path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def _log_answers(self, evaluation: Evaluation) -> None:
        save_answers(self.folder.path, self.step, table.as_lines(evaluation.predictions), self.folder.is_private)
        note(table.render(evaluation.predictions, ANSWERS_SHOWN))

    def _finish(self, step: int, exit_code: int) -> None:
        """Close W&B and write the report. Neither may fail the run, or hide why it failed."""
        if self.wandb:
            self.wandb.finish(step, exit_code)
        if not self.folder.record.starts:  # on another rank than the first, or after a start that was refused
            return
        run, report = self.folder.path, self.folder.path / layout.REPORT
        if report.is_file() and not is_report(report):
            warn(f"{report} is not sftlib's, so it stays; for a report, use `sftlib report --output`")
            return
        try:
            write_report([run], report)
            self.has_report = True
        except Exception as error:
            retry = f"sftlib report {shlex.quote(str(run))}"
            warn(f"{layout.REPORT} was not written ({type(error).__name__}: {error}); try `{retry}`")

    # Validating

    @property
    def validations(self) -> Validations:
        return Validations(self.fit.validation.rows, self.best_metric)

    @property
    def best_step(self) -> int | None:
        row = self.validations.best
        return row["step"] if row else None

    def _choose_best_metric(self) -> None:
        self.best_metric = choose_best_metric(self.evaluation.best_metric, self.fit.validation.evaluator)
        if self.evaluation.best_metric == "auto" and self.fit.validation.rows and not self.validations.comparable:
            self.best_metric = "val_loss"  # as the run was judged before there were tool scores

    def _should_validate(self) -> bool:
        """Before the first step, every `eval_every` steps, and after the last. Every rank must call this."""
        validation, every = self.fit.validation, self.evaluation.eval_every
        if validation.evaluator is None or any(row["step"] == self.step for row in validation.rows):
            return False
        is_on_interval = every is not None and self.step % every == 0
        if not is_on_interval and self.step not in (0, self.fit.data.steps):
            return False
        # After a signal, the grace period is for saving. The resumed run validates.
        return not self.signals.poll(self.fit.ranks)

    # Stopping

    def _should_stop(self) -> bool:
        """Every rank must call this."""
        has_reached_stop = self.output.stop_at_step is not None and self.step >= self.output.stop_at_step
        return bool(self.signals.poll(self.fit.ranks)) or has_reached_stop or self.is_out_of_patience

    @property
    def is_out_of_patience(self) -> bool:
        """No count is kept, so a resumed run stops where an unbroken one would, and goes on if given more."""
        return self.evaluation.patience is not None and self.validations.waited >= self.evaluation.patience

    def _renew_patience(self) -> None:
        """A run that `EarlyStopping` has stopped stays stopped, unless it is given more patience."""
        for callback, patience in self._patience.items():
            callback.patience = patience
            if callback.stopping_reason is EarlyStoppingReason.PATIENCE_EXHAUSTED and callback.wait_count < patience:
                callback.stopping_reason = EarlyStoppingReason.NOT_STOPPED

    @property
    def early_stop(self) -> str | None:
        """Why an `EarlyStopping` has stopped the run, in words. Lightning restores that, but would not act on it."""
        for callback in self._patience:
            if callback.stopping_reason is EarlyStoppingReason.PATIENCE_EXHAUSTED:
                return f"{callback.monitor} did not improve in the last {counted(callback.wait_count, 'validation')}."
            if callback.stopping_reason is not EarlyStoppingReason.NOT_STOPPED:
                return str(callback.stopping_reason_message).removesuffix(" Signaling Trainer to stop.")
        return None

    def _clock(self) -> tuple[bool, bool]:
        """Whether the run's time is up, and whether a timed save is due. Rank 0's clock counts for all."""
        if self.fit.ranks.rank > 0:
            return False, False
        now, output = time.monotonic(), self.output
        is_out_of_time = isinstance(output.max_time, float) and now - self.started >= output.max_time
        is_timer_due = not output.save_every and now - self._saved_at >= 60 * output.save_minutes
        return is_out_of_time, is_timer_due

    # Saving

    @waiting_for("saving a checkpoint")
    def _save(self, trainer: Trainer, overlap: bool) -> None:
        folder, now = self.folder, self._record()
        self.fit.ranks.run_on_rank0(self.metrics_file.flush)
        folder.note_best(self.validations)
        folder.record = replace(folder.record, chosen=now.chosen)
        record = replace(folder.record, position=now.position, data=[], warnings=[])  # no line that quotes a row
        options = {"overlap": overlap, "then": partial(folder.after_saving, folder.record), "record": record}
        path = layout.checkpoint_path(folder.path, self.step)
        trainer.save_checkpoint(path, False, storage_options=options)
        self.latest, self._saved_step, self._saved_at = path, self.step, time.monotonic()


class ScheduledEpochLoop(_TrainingEpochLoop):
    """Lightning's loop over the steps, which asks the controller whether to validate.

    Left to itself, it skips the last step unless that falls on the interval, validates whenever a run is asked to
    stop, and makes its first validation before the restore check. The validation is its own, with all its hooks.
    """

    def __init__(self, trainer: Trainer, controller: RunController) -> None:
        super().__init__(trainer)
        self._controller = controller

    def on_run_start(self, data_fetcher: Any) -> None:
        super().on_run_start(data_fetcher)
        if not self._controller.is_validation_due:
            return
        if self.restarting:  # the checkpoint was saved before its step's validation
            self.trainer.validating = True
            self.val_loop.run()
            self.trainer.training = True
        else:
            # The untrained model's validation is Lightning's sanity check, so no callback stops or saves on it.
            self.trainer.num_sanity_val_steps = 1
            self.trainer._run_sanity_check()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self._controller.is_validation_due

    def _broadcast_sigterm_tensor(self) -> None:
        pass  # the ranks agree on signals on the host, and this would make each step wait for the device once more


def announce(fit: Fit) -> None:
    for line in fit.summary():
        say(line)
    batch, ranks = fit.data.settings.global_batch_size, fit.wrapper.parallel.data_ranks
    if batch < 2 * ranks and ranks > 1:
        warn(f"steps of {batch} examples leave some of {ranks} ranks idle; try --global-batch-size {16 * ranks}")


def choose_best_metric(wanted: str, evaluator: Evaluator | None) -> str:
    if evaluator is None:
        if wanted != "auto":
            raise InputError(f"--best-metric {wanted} needs validation data; give --val-data or --val-fraction")
        return "val_loss"
    available = evaluator.metric_names
    if wanted == "auto" and "tool_call" in available:  # the loss can fall while no call is made
        return "tool_call"
    if wanted == "auto" and evaluator.labels and "accuracy" in available:
        return "accuracy"
    if wanted == "auto":
        is_all_squad = "f1" in available and "chrf" not in available
        return "f1" if is_all_squad else "val_loss"
    if wanted not in available and evaluator.prompts and not evaluator.runnable:
        raise InputError(f"--best-metric {wanted} cannot be measured: {evaluator.too_long_warning()}")
    may_be_a_key = evaluator.metrics and wanted.partition("/")[0] not in TITLES  # of the dict that a metric returns
    if wanted not in available and not may_be_a_key:
        raise InputError(f"--best-metric {wanted} does not apply to the validation data; use {' or '.join(available)}")
    return wanted
