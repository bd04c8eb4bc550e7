"""Assemble a run from its config, and train it."""

import contextlib
import logging
import os
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import fiddle as fdl
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger

from sftlib import config as run_config
from sftlib.checkpoint import layout
from sftlib.checkpoint.locate import as_it_was
from sftlib.checkpoint.record import RunRecord
from sftlib.checkpoint.run_folder import RunFolder
from sftlib.console import say
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError, SftlibError
from sftlib.evaluation.scores import title
from sftlib.failures import explaining_machine_failures
from sftlib.lightning.agreement import require_same_on_all
from sftlib.lightning.callbacks.benchmark import Benchmark
from sftlib.lightning.callbacks.early_stopping import KeepEarlyStop
from sftlib.lightning.callbacks.guard import Guard
from sftlib.lightning.callbacks.progress import Progress
from sftlib.lightning.callbacks.recording import KeepRecord
from sftlib.lightning.callbacks.reporting import Report
from sftlib.lightning.callbacks.restore_check import ValidateCheckpointRestoreCallback
from sftlib.lightning.callbacks.saving import SaveAndStop
from sftlib.lightning.callbacks.stopping import StopOnSignal
from sftlib.lightning.callbacks.tracking import WandbCallback
from sftlib.lightning.callbacks.validation import ValidationCallback
from sftlib.lightning.callbacks.validation_schedule import ScheduledEpochLoop, ValidationSchedule
from sftlib.lightning.callbacks.worst_rows import WorstRows
from sftlib.lightning.datamodule import SFTDataModule
from sftlib.lightning.metrics_file import MetricsFile
from sftlib.lightning.module import CausalLMModule
from sftlib.lightning.run_description import plan_of
from sftlib.lightning.strategies import make_strategy
from sftlib.run_summary import resume_flags, set_aside_lines, summary
from sftlib.settings.evaluation import ScoringSettings
from sftlib.settings.fields import as_flag, as_keywords, as_plain, part_of
from sftlib.settings.model import ModelSettings
from sftlib.settings.run import Run


def train(config: fdl.Config[Run], flags: Sequence[str] = (), earlier: RunRecord | None = None) -> int:
    """The exit status: 0, or 128 plus the signal that stopped the run."""
    return Training(config, None, flags, earlier).train()


def benchmark(config: fdl.Config[Run]) -> int:
    """Time a few steps of the run and estimate the rest. Nothing is written."""
    return Training(config).benchmark()


class Training:
    """`objects` are the module's keywords that no config can hold. Only `sftlib.train` gives them, if only as {}.

    `flags` names the settings that the user gave, and `earlier` is the record of the run that is to be resumed.
    """

    def __init__(
        self,
        config: fdl.Config[Run],
        objects: dict[str, Any] | None = None,
        flags: Sequence[str] = (),
        earlier: RunRecord | None = None,
    ) -> None:
        self.started = time.monotonic()
        self.run = run = run_config.build(config)
        self.earlier = earlier
        self.strategy = make_strategy(**as_keywords(run.execution))
        scoring = part_of(run.evaluation, ScoringSettings)
        keywords = as_keywords(run.model, run.optimizer, run.compute, run.lora, scoring)
        if earlier and "model" not in (objects or {}):
            keywords |= _base_as_it_was(run.model, earlier)
        self.module = CausalLMModule(**keywords | (objects or {}), wandb_answers=run.tracking.wandb_answers)
        if self.module.holder.loaded is not None:
            config.model.model = self.module.settings.model  # its name, for the records
        self.owns_process = objects is None
        self.module.run_config = run_config.as_json(config)
        self.data = SFTDataModule(**as_keywords(run.data, run.steps))
        self.folder = RunFolder(run.output)

        settings = run_config.as_flat_dict(config)
        self.stopping = StopOnSignal(self.owns_process)
        self.progress = Progress()
        self.validation = ValidationSchedule(run.evaluation, ValidationCallback(), self.stopping, self.folder)
        self.early_stop = KeepEarlyStop(run.callbacks)
        if not run.tracking.wandb_answers and any(isinstance(logger, WandbLogger) for logger in run.loggers):
            os.environ.setdefault("WANDB_CONSOLE", "off")  # or it would upload the terminal's lines, which quote rows
        self.tracking = []
        if run.tracking.wandb_project:
            self.tracking.append(WandbCallback(run.tracking.wandb_project, self.folder, settings))
        flags = sorted({*flags, *(earlier.flags if earlier else ())})
        self.record = KeepRecord(self.folder, settings, flags, self.validation)
        self.report = Report(self.folder)
        self.guard = Guard()
        self.saving = SaveAndStop(self.record, self.stopping, self.validation, self.started, self.guard)

    def train(self) -> int:
        trainer = self._trainer(self._callbacks())
        trainer.fit_loop.epoch_loop = ScheduledEpochLoop(trainer, self.validation)
        self._launch(lambda: self._fit(trainer))
        # Lightning kills rank 0 when a rank that it started exits with anything but 0.
        is_lightnings_child = self.strategy.ranks.rank > 0 and not self.strategy.devices.launcher
        if self.stopping.agreed and not is_lightnings_child:
            return 128 + self.stopping.agreed
        return 0

    def benchmark(self) -> int:
        trainer = self._trainer([self.progress, Benchmark(self.run.evaluation, self.started)])
        trainer.limit_val_batches = 0  # it times a part of a validation itself
        self._launch(lambda: trainer.fit(self.module, datamodule=self.data))
        return 0

    def _callbacks(self) -> list[Callback]:
        """In the order that they run. Saving is last, so that a checkpoint has what the others made of its step."""
        own = [
            self.guard,
            self.stopping,
            *self.tracking,
            ValidateCheckpointRestoreCallback(),
            self.progress,
            WorstRows(self.folder),
            self.validation.history,
            self.validation,
            self.record,
            self.report,
            self.early_stop,
        ]
        given_types = {type(callback) for callback in self.run.callbacks}  # a user's takes the place of ours
        own = [callback for callback in own if type(callback) not in given_types]
        return [*own, *self.run.callbacks, self.saving]

    def _trainer(self, callbacks: list[Callback]) -> Trainer:
        self._prepare_data()  # so that bad input is refused before a folder or a rank exists
        # Lightning's notices repeat the run's own summary, and its hints are about Trainer arguments.
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", "GPU available but not used|The number of training batches")
        validation: dict[str, Any] = {}
        if self.data.prepared.val:
            # These tell the module and Lightning's callbacks that validations go by steps, and not by the one epoch.
            interval = self.run.evaluation.eval_every or self.data.steps
            validation = {"val_check_interval": interval, "check_val_every_n_epoch": None}
        return Trainer(
            strategy=self.strategy,
            accelerator=self.strategy.devices.on_node[0].type,
            devices=len(self.strategy.devices.on_node),
            num_nodes=self.strategy.devices.nodes,
            callbacks=callbacks,
            max_epochs=-1,
            log_every_n_steps=1,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
            **validation,
        )

    def _prepare_data(self) -> None:
        """A run that goes on calls its sources what it has called them, and so does the metric that it goes by."""
        self.module.holder.resumed = self.earlier
        self.data.prepare_for(self.module.source, self.earlier)
        if self.earlier is None:
            return
        names, wanted = self.data.keep_names(self.earlier), self.run.evaluation.best_metric
        metric, _, source = wanted.partition("/")
        if source and wanted == self.earlier.settings.get("best_metric"):
            wanted = self.earlier.in_use()["best_metric"]
        elif source in names:
            wanted = f"{metric}/{names[source]}"
        self.validation.settings = replace(self.run.evaluation, best_metric=wanted)

    def _claim_folder(self) -> None:
        """Another run's checkpoint or mirror is refused here, before any weights are loaded or fetched."""
        holder, ranks, output = self.module.holder, self.strategy.ranks, self.run.output
        if self.earlier:
            holder.go_on_with(self.earlier, ranks)
        elif output.ckpt_mirror and output.resumes_newest:
            holder.read_base(ranks)
        self.folder.claim(ranks, plan_of(self.module, self.data), self.data.is_private)
        if self.folder.resume_from is None:
            holder.resumed = None

    def _launch(self, work: Callable[[], None]) -> None:
        """Run `work` in every rank, starting the others first unless a launcher has."""

        def in_each_rank() -> None:
            self.strategy.setup_environment()
            agreed = as_plain(as_keywords(self.run.output, self.run.evaluation))
            require_same_on_all({as_flag(name): agreed[name] for name in agreed}, self.strategy.ranks)
            work()
            self.strategy.ranks.gather(None)  # a launcher ends all ranks when one exits, so rank 0 must have spoken
            if dist.is_initialized() and self.owns_process:
                dist.destroy_process_group()

        with explaining_machine_failures():
            if self.strategy.launcher:
                self.strategy.launcher.launch(in_each_rank)
            else:
                in_each_rank()

    def _fit(self, trainer: Trainer) -> None:
        try:
            self._refuse_clashing_paths()
            self._claim_folder()
            checkpoint = self.folder.resume_from
            self.strategy.checkpoint_io.just_verified = checkpoint
            resuming = f", resuming from {checkpoint}" if checkpoint else ""
            say(f"Folder: {self.folder.path}{resuming}")
            metrics_file = MetricsFile(self.folder.path)
            trainer.loggers = [metrics_file, *self.run.loggers]
            for callback in self.run.callbacks:
                if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                    callback.dirpath = str(self.folder.path.resolve() / layout.MODEL_CHECKPOINTS)
            self._fit_and_mirror(trainer)
        except SystemExit as end:
            if isinstance(end.__context__, KeyboardInterrupt):  # before training starts, Lightning makes that status 1
                raise end.__context__ from None
            raise
        except SftlibError:  # such as a run that has diverged
            if best := self.validation.validations.best:
                checkpoint = layout.checkpoint_path(self.folder.path, best["step"])
                if checkpoint.is_dir():
                    say(f"The best step by {title(self.validation.best_metric)} is kept in {checkpoint}")
            for line in set_aside_lines(self.folder):
                say(line)
            raise
        finally:
            self.folder.release()
        for line in summary(self, trainer.global_step):
            say(line)

    def _refuse_clashing_paths(self) -> None:
        for callback in self.run.callbacks:
            # Lightning has made `file:///a` a folder named `file:`.
            if any(part.endswith(":") for part in Path(getattr(callback, "dirpath", None) or "").parts):
                raise InputError(f"{type(callback).__name__}'s dirpath takes a path, not a URL; give a local folder")
        source, folder = self.module.source, self.run.output.ckpt_folder
        if folder is None or source.loaded is not None:
            return
        replaced = [Path(folder, name).expanduser().resolve() for name in (layout.FINAL, layout.CHECKPOINTS)]
        for used in [Path(source.name), *([source.adapter.folder] if source.adapter else [])]:
            if any(map(used.resolve().is_relative_to, replaced)):
                raise InputError(
                    f"the run would replace or prune {used}, which it starts from; choose a new --ckpt-folder, or to "
                    "resume give the model that the run began with"
                )

    def _fit_and_mirror(self, trainer: Any) -> None:
        ranks, metrics_file = self.strategy.ranks, trainer.loggers[0]
        writers = [callback for callback in trainer.callbacks if isinstance(callback, WorstRows | ValidationSchedule)]
        try:
            with self.guard.watching([*self.run.callbacks, *writers, metrics_file], [*self.run.loggers, self.progress]):
                trainer.fit(self.module, datamodule=self.data, ckpt_path=self.folder.resume_from)
        except Exception:
            with contextlib.suppress(SftlibError), self.stopping.holding_off():  # it must not hide why the run failed
                self.folder.finish_mirror(Ranks())  # alone, as another rank may be gone
            raise
        with self.stopping.holding_off():
            self.folder.finish_mirror(ranks)
        saved = f"The run is saved in {self.saving.latest}; to go on, run it again with {resume_flags(self)}"
        self.guard.raise_failure(ranks, saved)


def _base_as_it_was(model: ModelSettings, earlier: RunRecord) -> dict[str, Any]:
    """A hub model's branch may have moved since the run began, and another run's final/ may have been replaced."""
    if model.model != earlier.settings.get("model") or earlier.base is None:
        return {}
    found = {"revision": model.revision or earlier.chosen.get("revision")}
    if (base := as_it_was(earlier.base, earlier.identity.get("base"))) != earlier.base:
        found["model"] = base
    return found
