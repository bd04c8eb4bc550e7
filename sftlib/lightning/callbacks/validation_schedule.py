"""When `sftlib train` validates, what it shows of a validation, and which step it calls the best.

Left to itself, Lightning skips the last step unless it falls on the interval, validates whenever a run is asked to
stop, and makes its first validation before W&B has started. So the moment is decided here, and only that. The
validation is Lightning's own loop, with all its hooks.
"""

from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loops import _TrainingEpochLoop

from sftlib.checkpoint import layout
from sftlib.checkpoint.best import Validations, is_loss
from sftlib.checkpoint.metrics import save_answers
from sftlib.checkpoint.run_folder import RunFolder
from sftlib.console import say, warn
from sftlib.errors import InputError
from sftlib.evaluation import table
from sftlib.evaluation.evaluator import Evaluation, Evaluator
from sftlib.evaluation.scores import count_note, figure, in_words, number, of_each_source, shown_names, title, with_note
from sftlib.lightning.callbacks.stopping import StopOnSignal
from sftlib.lightning.callbacks.validation import ValidationCallback
from sftlib.settings.evaluation import EvaluationSettings

ROWS_SHOWN = 3  # of the answers, after each validation


class ValidationSchedule(Callback):
    """Before the first step, every `eval_every` steps, and after the last. It must come after its `history`."""

    def __init__(
        self, settings: EvaluationSettings, history: ValidationCallback, stopping: StopOnSignal, folder: RunFolder
    ) -> None:
        self.settings, self.history, self.stopping, self.folder = settings, history, stopping, folder
        self.best_metric = "val_loss"
        self.is_due = False  # at the current step; the same on every rank

    @property
    def validations(self) -> Validations:
        return Validations(self.history.rows, self.best_metric)

    @property
    def best_step(self) -> int | None:
        row = self.validations.best
        return row["step"] if row else None

    @property
    def is_out_of_patience(self) -> bool:
        """No count is kept, so a resumed run stops where an unbroken one would, and goes on if given more."""
        return self.settings.patience is not None and self.validations.waited >= self.settings.patience

    def choices(self, step: int) -> dict[str, Any]:
        """What a reader of the run's files needs to find the same best step, as training starts at `step`."""
        chosen: dict[str, Any] = {"best_metric": self.best_metric}
        if since := min((row["step"] for row in self.history.rows), default=step + 1 if step else 0):
            chosen["validated_since"] = since
        return chosen

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        """Before the weights are loaded, so that a metric which the data cannot give is refused at once."""
        evaluator = pl_module.choose_evaluator()
        self.best_metric = choose_best_metric(self.settings.best_metric, evaluator)
        if evaluator is None and (self.settings.patience or self.settings.final == "best"):
            flag = "--patience" if self.settings.patience else "--final best"
            raise InputError(f"{flag} needs validation data; give --val-data or --val-fraction")
        if evaluator is None:
            self._warn_of_idle_flags(pl_module.data.settings.max_val)
            return
        if self.settings.final == "best" and not self.settings.eval_every:
            warn("--final best has only the last step to choose from; add --eval-every N")
        stops_early = any(isinstance(callback, EarlyStopping) for callback in trainer.callbacks)  # type: ignore[attr-defined]
        if stops_early and not self.settings.eval_every:
            warn("EarlyStopping cannot act before the end, as it waits for a validation; add --eval-every N")

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        # Again, as a checkpoint may have brought other prompts.
        self.best_metric = choose_best_metric(self.settings.best_metric, pl_module.evaluator)
        if self.settings.best_metric == "auto" and self.history.rows and not self.validations.comparable:
            self.best_metric = "val_loss"  # as the run was judged before there were tool scores
        self.is_due = self._should_validate(pl_module)
        if self.history.has_new_limit and self.history.rows and not is_loss(self.best_metric):
            say("The scores so far had another --max-new-tokens, so the best step is chosen among those to come.")
            self.history.rows = []
        trainer.should_stop |= self.is_out_of_patience

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self.is_due = self._should_validate(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.is_due = False
        trainer.should_stop |= self.is_out_of_patience
        evaluation = pl_module.last_evaluation
        say(f"Validation at step {trainer.global_step}: {in_words(evaluation.validation_metrics())}")
        if evaluation.has_answers:
            pl_module.strategy.ranks.run_on_rank0(lambda: self._publish(evaluation, pl_module))

    def summary(self, final_step: int | None = None) -> list[str]:
        """The lines that end a run: how each metric moved up to the step in final/, and the best step."""
        rows = [row for row in self.history.rows if final_step is None or row["step"] <= final_step]
        lines: list[str] = []
        if not rows:
            return lines
        if changes := _changes(rows, shown_names(rows[-1])):
            start = "Validation" if len(rows) == len(self.history.rows) else f"By step {final_step}, validation"
            lines.append(f"{start} {changes}{count_note(rows[-1])}.")
            for source, own in of_each_source(rows[-1]).items():
                lines.append(f"  {source}: {_changes(rows, shown_names(own), source)}{count_note(own)}")
        validations, metric = self.validations, self.best_metric
        if best := validations.best:
            line = f"Best by {title(metric)}: step {best['step']}, at {with_note(best, metric)}"
            path = layout.checkpoint_path(self.folder.path, best["step"])
            if path.exists():
                line += f", kept in {path}"
            lines.append(line)
            first = validations.comparable[0]
            if first["step"] == 0 and validations.is_better(first, best):
                lines.append(
                    f"That is worse than the {number(metric, first[metric])} before training; try a lower --lr"
                )
        return lines

    def _should_validate(self, module: Any) -> bool:
        """Every rank must call this."""
        step, every = module.global_step, self.settings.eval_every
        if module.evaluator is None or self.history.has_validated(step):
            return False
        is_on_interval = every is not None and step % every == 0
        if not is_on_interval and step not in (0, module.data.steps):
            return False
        # After a signal, the grace period is for saving. The resumed run validates.
        return not self.stopping.poll(module.strategy.ranks)

    def _publish(self, evaluation: Evaluation, module: Any) -> None:
        lines = table.as_lines(evaluation.predictions)
        save_answers(self.folder.path, module.global_step, lines, self.folder.is_private)
        say(table.render(evaluation.predictions, ROWS_SHOWN))

    def _warn_of_idle_flags(self, max_val: int) -> None:
        flags = {
            "--eval-every": self.settings.eval_every,
            "--max-new-tokens": self.settings.max_new_tokens,
            "--max-val": max_val,
        }
        idle = [f"{flag} {value}" for flag, value in flags.items() if value]
        if idle:
            warn(f"there is no validation data for {' and '.join(idle)}; give --val-data or --val-fraction")


class ScheduledEpochLoop(_TrainingEpochLoop):
    """Lightning's loop over the steps, which asks the schedule whether to validate."""

    def __init__(self, trainer: Trainer, schedule: ValidationSchedule) -> None:
        super().__init__(trainer)
        self._schedule = schedule

    def on_run_start(self, data_fetcher: Any) -> None:
        super().on_run_start(data_fetcher)
        if not self._schedule.is_due:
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
        return self._schedule.is_due


def _changes(rows: list[dict[str, Any]], names: list[str], source: str | None = None) -> str:
    changes = []
    for name in names:
        comparable = Validations(rows, f"{name}/{source}" if source else name).comparable
        if len(comparable) > 1:
            first, last = (of_each_source(row)[source] if source else row for row in (comparable[0], comparable[-1]))
            changes.append(f"{title(name)} went from {number(name, first[name])} to {figure(last, name)}")
    return ", ".join(changes)


def choose_best_metric(wanted: str, evaluator: Evaluator | None) -> str:
    if evaluator is None:
        if wanted != "auto":
            raise InputError(f"--best-metric {wanted} needs validation data; give --val-data or --val-fraction")
        return "val_loss"
    available = evaluator.metric_names
    if wanted == "auto" and "tool_call" in available:  # the loss can fall while no call is made
        return "tool_call"
    if wanted == "auto":
        is_all_squad = "f1" in available and "chrf" not in available
        return "f1" if is_all_squad else "val_loss"
    if wanted not in available and evaluator.prompts and not evaluator.runnable:
        raise InputError(f"--best-metric {wanted} cannot be measured: {evaluator.too_long_warning()}")
    if wanted not in available:
        raise InputError(f"--best-metric {wanted} does not apply to the validation data; use {' or '.join(available)}")
    return wanted
