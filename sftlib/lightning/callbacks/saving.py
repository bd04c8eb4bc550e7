"""Decide when to save and when to stop, and export the finished model."""

import math
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from sftlib.checkpoint import layout
from sftlib.checkpoint.export import export_live
from sftlib.checkpoint.manifest import MODEL_CARD, Damaged, read_verified
from sftlib.checkpoint.metrics import read_metrics
from sftlib.checkpoint.rounding_check import sample_of
from sftlib.checkpoint.shards import size_of
from sftlib.checkpoint.state import checkpoint_size, restore_weights
from sftlib.console import say, warn
from sftlib.errors import SftlibError
from sftlib.lightning.callbacks.guard import Guard
from sftlib.lightning.callbacks.recording import KeepRecord
from sftlib.lightning.callbacks.stopping import StopOnSignal
from sftlib.lightning.callbacks.validation_schedule import ValidationSchedule
from sftlib.lightning.metrics_file import MetricsFile
from sftlib.lightning.run_description import card_of
from sftlib.waiting import waiting_for


class SaveAndStop(Checkpoint):
    """Saves every `save_every` steps or on a timer, at a new best score, and where the run ends or stops.

    A step that is validated is saved afterwards, so that a resumed run neither repeats a validation nor loses one. As a
    `Checkpoint` it runs after all other callbacks, so their state is saved as that validation left it.
    """

    def __init__(
        self, record: KeepRecord, stopping: StopOnSignal, validation: ValidationSchedule, started: float, guard: Guard
    ) -> None:
        self._record, self._validation, self._guard = record, validation, guard
        folder = record.folder
        self.folder, self.settings, self.stopping = folder, folder.settings, stopping
        self.latest: Path | None = None
        self.final_step: int | None = None  # that final/ holds, once the run has finished
        self._started = self._last_saved = started  # by `time.monotonic`
        self._saved_step = 0

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.latest, self._saved_step = self.folder.resume_from, self.folder.resumed_step
        last_step = min(pl_module.data.steps, self.settings.stop_at_step or pl_module.data.steps)
        if last_step > self._saved_step:
            self._require_space(pl_module, last_step - self._saved_step)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self.stopping.poll(pl_module.strategy.ranks) or self._has_reached_stop(trainer):
            trainer.should_stop = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if not self._validation.is_due:
            self._end_step(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.global_step > self._saved_step:  # or it is the validation that a run starts with
            self._end_step(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.strategy.checkpoint_io.wait()
        if trainer.global_step > self._saved_step:  # another callback stopped the run between steps
            self._save(trainer, overlap=False)
        has_finished = trainer.global_step == pl_module.data.steps or self._validation.is_out_of_patience
        if has_finished and not self.stopping.agreed:
            self._export(pl_module)

    def _require_space(self, module: Any, steps_left: int) -> None:
        saves = math.ceil(steps_left / (self.settings.save_every or steps_left))
        eval_every = self._validation.settings.eval_every
        keeps_best = eval_every is not None and eval_every <= steps_left  # any validation may be a new best
        if keeps_best:
            saves += 1
        wrapper = module.wrapper
        checkpoint_bytes = checkpoint_size(wrapper, module.settings.optimizer)
        export_bytes = size_of(wrapper.weights())
        if wrapper.adapter is None:
            # The weights train in fp32, and are exported in the base model's dtype.
            export_bytes //= max(1, 4 // wrapper.source.dtype.itemsize)
        check = partial(self.folder.require_space, checkpoint_bytes, saves, export_bytes, keeps_best)
        module.strategy.ranks.run_on_rank0(check)

    def _end_step(self, trainer: Trainer, module: Any) -> None:
        """Stop and save if it is time to. Every rank must call this."""
        step, ranks, io = trainer.global_step, module.strategy.ranks, module.strategy.checkpoint_io
        is_out_of_time, is_timer_due, has_failed, is_broken = ranks.all_reduce_max(
            [*self._clock(ranks.rank), io.writer.has_failed, self._guard.failure is not None]
        )
        if has_failed:
            io.wait()  # which raises why the last save failed, on every rank
        if self.stopping.poll(ranks) or is_out_of_time or is_broken or self._has_reached_stop(trainer):
            trainer.should_stop = True
        if trainer.should_stop or step == module.data.steps:
            self._save(trainer, overlap=False)
            return
        if module.skipped_in_a_row:
            return  # a checkpoint of a skipped step could push the last good one out
        is_on_interval = self.settings.save_every is not None and step % self.settings.save_every == 0
        if is_timer_due or is_on_interval or step == self._validation.best_step:
            self._save(trainer, overlap=True)

    def _clock(self, rank: int) -> tuple[bool, bool]:
        """Whether the run's time is up, and whether a timed save is due. Rank 0's clock counts for all."""
        if rank > 0:
            return False, False
        now, settings = time.monotonic(), self.settings
        is_out_of_time = isinstance(settings.max_time, float) and now - self._started >= settings.max_time
        is_timer_due = not settings.save_every and now - self._last_saved >= 60 * settings.save_minutes
        return is_out_of_time, is_timer_due

    def _has_reached_stop(self, trainer: Trainer) -> bool:
        return self.settings.stop_at_step is not None and trainer.global_step >= self.settings.stop_at_step

    @waiting_for("saving a checkpoint")
    def _save(self, trainer: Any, overlap: bool) -> None:
        for logger in trainer.loggers:
            if isinstance(logger, MetricsFile):
                trainer.strategy.ranks.run_on_rank0(logger.flush)
        path = layout.checkpoint_path(self.folder.path, trainer.global_step)
        record = self._record.at_this_step(trainer.lightning_module)
        then = partial(self.folder.after_saving, self.folder.record)
        trainer.save_checkpoint(path, False, storage_options={"overlap": overlap, "then": then, "record": record})
        self.latest, self._saved_step = path, trainer.global_step
        self._last_saved = time.monotonic()

    @waiting_for("writing and checking final/")
    def _export(self, module: Any) -> None:
        ranks, final, last_step = module.strategy.ranks, self.folder.path / layout.FINAL, module.global_step
        validations, kept = self._validation.validations, ranks.run_on_rank0(self.folder.kept_weights)
        self.final_step = step = validations.step_for_final(self._validation.settings.final, last_step, kept)
        best_step = self._validation.best_step
        if self._validation.settings.final == "best" and best_step not in (None, step):
            say(f"The best step, {best_step}, has no checkpoint any more, so final/ is step {step}.")
        if step == last_step:
            self._require_trained(module)
        elif kept[step] != final:  # an export is checked against the live model, which a loaded one goes on to be
            read_verified(kept[step], ranks)
            restore_weights(module.wrapper, kept[step])

        if self._stands(final, step, is_only_copy=kept[step] == final, module=module):
            return
        prepared = module.data.prepared
        export_live(
            kept[step],
            final,
            module.wrapper,
            ranks,
            self.folder.make_room_for_final,
            card=ranks.run_on_rank0(lambda: self._card(module, step)),
            sample=sample_of(prepared.val or prepared.train),
            last_step=last_step,
        )

    def _stands(self, final: Path, step: int, is_only_copy: bool, module: Any) -> bool:
        """Whether final/ is that of `step` already. Then it stays, and only learns where the run has got to."""
        ranks, last_step = module.strategy.ranks, module.global_step
        try:
            manifest = read_verified(final, ranks)
        except Damaged:
            if is_only_copy:
                raise
            return False
        if manifest.step == step and manifest.last_step != last_step:
            ranks.run_on_rank0(partial(replace(manifest, run=manifest.run | {"last_step": last_step}).write, final))
        return manifest.step == step

    def _card(self, module: Any, step: int) -> str | None:
        try:
            return card_of(module, self.folder.record, read_metrics(self.folder.path), step)
        except Exception as error:  # the model matters more than its card
            warn(f"the finished model has no {MODEL_CARD}, which could not be made ({type(error).__name__}: {error})")
            return None

    def _require_trained(self, module: Any) -> None:
        rows = [row for row in self._validation.history.rows if row["step"] == module.global_step]
        if module.skipped_in_a_row > 1 or (rows and not math.isfinite(rows[-1]["val_loss"])):
            raise SftlibError(
                "the run ended with a loss or a gradient that is not finite, so there is no export; use a lower --lr"
            )
        if module.loss_scale and module.loss_scale.skipped_steps == module.global_step:
            raise SftlibError(
                "every step overflowed fp16 and was skipped, so there is no export; train longer, or in fp32"
            )
