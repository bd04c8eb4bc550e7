"""Assemble a run from its config, and train it."""

import contextlib
import logging
import os
import shlex
import signal
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import fiddle as fdl
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger

from sftlib import config as run_config
from sftlib.checkpoint import layout
from sftlib.checkpoint.locate import as_it_was, find_model
from sftlib.checkpoint.record import RunRecord
from sftlib.console import keeping, say, warn
from sftlib.distributed.failures import leaving_stacks
from sftlib.distributed.ranks import Ranks
from sftlib.engine.memory.estimate import Estimator
from sftlib.engine.memory.fit import describe_fit
from sftlib.errors import InputError, SftlibError, explaining_machine_failures
from sftlib.evaluation.evaluator import Evaluator
from sftlib.evaluation.scores import title
from sftlib.lightning import summary
from sftlib.lightning.benchmark import Benchmark
from sftlib.lightning.controller import RunController, ScheduledEpochLoop, choose_best_metric
from sftlib.lightning.datamodule import SFTDataModule
from sftlib.lightning.loggers import MetricsFile, in_sweep
from sftlib.lightning.module import CausalLMModule
from sftlib.lightning.progress import Progress
from sftlib.lightning.restore_check import ValidateCheckpointRestoreCallback
from sftlib.lightning.signals import StopOnSignal
from sftlib.lightning.strategies import make_strategy
from sftlib.settings.fields import as_flag, as_keywords, as_plain, part_of
from sftlib.settings.model import ModelSettings
from sftlib.settings.run import Run, ScoringSettings
from sftlib.training.description import planned_record
from sftlib.training.fit import require_same_on_all
from sftlib.training.teacher import Teacher


def train(config: fdl.Config[Run], flags: Sequence[str] = (), earlier: RunRecord | None = None) -> int:
    """The exit status: 0, or 128 plus the signal that stopped the run."""
    status = Training(config, None, flags, earlier).train()
    if status and in_sweep():
        # An agent counts any status but 0 as a failure, and gives up after a few. Death by its signal is none.
        number = signal.Signals(status - 128)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    return status


def estimate(run: Run, gibibytes: float) -> list[str]:
    """Whether the run fits on cards of that size. It needs only the model's config, and with data its tokenizer."""
    source, data = find_model(run.model, run.lora.init_adapter), SFTDataModule(**as_keywords(run.data, run.steps))
    teacher = Teacher.find(run.optimizer.teacher, run.model).source if run.optimizer.teacher else None
    if not run.data.data:
        return describe_fit(run, Estimator(source, teacher), None, gibibytes)
    data.prepare_for(source)
    return describe_fit(run, Estimator(source, teacher), data.step_source, gibibytes)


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
        if not run.tracking.wandb_answers and any(isinstance(logger, WandbLogger) for logger in run.loggers):
            os.environ.setdefault("WANDB_CONSOLE", "off")  # or it would upload the terminal's lines, which quote rows

        self.signals = StopOnSignal(self.owns_process)
        self.progress = Progress()
        settings, flags = run_config.as_flat_dict(config), sorted({*flags, *(earlier.flags if earlier else ())})
        self.controller = RunController(run, self.module, self.strategy, self.signals, settings, flags)
        self.folder = self.controller.folder

    def train(self) -> int:
        callbacks = [self.signals, self.progress, *self.run.callbacks, self.controller]
        if not any(isinstance(callback, ValidateCheckpointRestoreCallback) for callback in callbacks):
            callbacks.insert(1, ValidateCheckpointRestoreCallback())  # before the controller changes the folder
        with keeping(self.controller.run_log):
            trainer = self._trainer(callbacks)
            trainer.fit_loop.epoch_loop = ScheduledEpochLoop(trainer, self.controller)
            self._launch(lambda: self._fit(trainer))
        # Lightning kills rank 0 when a rank that it started exits with anything but 0.
        is_lightnings_child = self.strategy.ranks.rank > 0 and not self.strategy.devices.launcher
        if self.signals.agreed and not is_lightnings_child:
            return 128 + self.signals.agreed
        return 0

    def benchmark(self) -> None:
        """Time a few steps of the run and estimate the rest. Nothing is written."""
        trainer = self._trainer([self.progress, Benchmark(self.module, self.run.evaluation, self.controller.started)])
        trainer.limit_val_batches = 0  # it times a part of a validation itself
        self._launch(lambda: trainer.fit(self.module, datamodule=self.data))

    def _trainer(self, callbacks: list[Callback]) -> Trainer:
        self._prepare_data()  # so that bad input is refused before a folder or a rank exists
        self._check_validation_flags()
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
        self.data.prepare_for(self.module.holder.source, self.earlier)
        self.module.holder.require_objective(self.data)
        if self.earlier is None:
            return
        names, wanted = self.data.keep_names(self.earlier), self.run.evaluation.best_metric
        metric, _, source = wanted.partition("/")
        if source and wanted == self.earlier.settings.get("best_metric"):
            wanted = self.earlier.in_use()["best_metric"]
        elif source in names:
            wanted = f"{metric}/{names[source]}"
        self.controller.evaluation = replace(self.run.evaluation, best_metric=wanted)

    def _check_validation_flags(self) -> None:
        """Refuse those that the data cannot serve, and warn of those that have nothing to act on."""
        settings, dataset = self.controller.evaluation, self.data.prepared.val
        if settings.best_metric != "auto":
            evaluator = Evaluator.of(dataset, settings, self.data.labels) if dataset else None
            choose_best_metric(settings.best_metric, evaluator)
        if dataset and settings.final == "best" and not settings.eval_every:
            warn("--final best has only the last step to choose from; add --eval-every N")
        if dataset:
            return
        if settings.patience or settings.final == "best":
            flag = "--patience" if settings.patience else "--final best"
            raise InputError(f"{flag} needs validation data; give --val-data or --val-fraction")
        flags = {
            "--eval-every": settings.eval_every,
            "--max-new-tokens": settings.max_new_tokens,
            "--max-val": self.data.settings.max_val,
        }
        if idle := [f"{flag} {value}" for flag, value in flags.items() if value]:
            warn(f"there is no validation data for {' and '.join(idle)}; give --val-data or --val-fraction")

    def _claim_folder(self) -> None:
        """Another run's checkpoint or mirror is refused here, before any weights are loaded or fetched."""
        holder, ranks, output = self.module.holder, self.strategy.ranks, self.run.output
        if self.earlier:
            holder.go_on_with(self.earlier, ranks)
        elif output.ckpt_mirror and output.resumes_newest:
            holder.read_base(ranks)
        self.folder.claim(ranks, planned_record(holder, self.data), self.data.is_private)

    def _launch(self, work: Callable[[], None]) -> None:
        """Run `work` in every rank, starting the others first unless a launcher has."""

        def in_each_rank() -> None:
            self.strategy.setup_environment()
            agreed = as_plain(as_keywords(self.run.output, self.run.evaluation))
            require_same_on_all({as_flag(name): agreed[name] for name in agreed}, self.strategy.ranks)
            work()
            if self.owns_process:
                self.strategy.ranks.leave()
            else:
                self.strategy.ranks.gather(None)  # a launcher ends all ranks when one exits, so rank 0 must have spoken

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
            self.controller.metrics_file = MetricsFile(self.folder.path)
            trainer.loggers = [self.controller.metrics_file, *self.run.loggers]
            for callback in self.run.callbacks:
                if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                    callback.dirpath = str(self.folder.path.resolve() / layout.MODEL_CHECKPOINTS)
            self._fit_and_mirror(trainer)
        except SystemExit as end:
            if isinstance(end.__context__, KeyboardInterrupt):  # before training starts, Lightning makes that status 1
                raise end.__context__ from None
            raise
        except SftlibError:  # such as a run that has diverged
            best_step = self.controller.best_step if hasattr(self.controller, "fit") else None
            if best_step and (best := layout.checkpoint_path(self.folder.path, best_step)).is_dir():
                say(f"The best step by {title(self.controller.best_metric)} is kept in {best}")
            for line in summary.set_aside_lines(self.folder):
                say(line)
            raise
        finally:
            self.folder.release()
        for line in summary.closing_lines(self.controller, self.progress, self._resume_flags, self.owns_process):
            say(line)

    @property
    def _resume_flags(self) -> str:
        flags = f"--ckpt-folder {shlex.quote(str(self.folder.path))} --auto-resume"
        if not self.owns_process:
            flags = f"ckpt_folder={str(self.folder.path)!r}, auto_resume=True"
        return f"{flags}, and no --resume" if self.run.output.resume else flags

    def _refuse_clashing_paths(self) -> None:
        for callback in self.run.callbacks:
            # Lightning has made `file:///a` a folder named `file:`.
            if any(part.endswith(":") for part in Path(getattr(callback, "dirpath", None) or "").parts):
                raise InputError(f"{type(callback).__name__}'s dirpath takes a path, not a URL; give a local folder")
        source, folder = self.module.holder.source, self.run.output.ckpt_folder
        if folder is None or source.loaded is not None:
            return
        replaced = [Path(folder, name).expanduser().resolve() for name in (layout.FINAL, layout.CHECKPOINTS)]
        for used in [Path(source.name), *([source.adapter.folder] if source.adapter else [])]:
            if any(map(used.resolve().is_relative_to, replaced)):
                raise InputError(
                    f"the run would replace or prune {used}, which it starts from; choose a new --ckpt-folder, or to "
                    "resume give the model that the run began with"
                )

    def _fit_and_mirror(self, trainer: Trainer) -> None:
        controller, guard, ranks = self.controller, self.controller.guard, self.strategy.ranks
        needed, optional = [*self.run.callbacks, controller.metrics_file], [*self.run.loggers, self.progress]
        stacks = self.folder.path / layout.STACKS.format(ranks.rank)
        try:
            with leaving_stacks(stacks, lambda: trainer.global_step), guard.watching(needed, optional, ranks):
                trainer.fit(self.module, datamodule=self.data, ckpt_path=self.folder.resume_from)
        except Exception:
            with contextlib.suppress(SftlibError), self.signals.holding_off():  # it must not hide why the run failed
                self.folder.finish_mirror(Ranks())  # alone, as another rank may be gone
            if ranks.size > 1 and guard.failure:  # which came first, and another rank has not outlived
                raise guard.failure from None
            raise
        with self.signals.holding_off():
            self.folder.finish_mirror(ranks)
        saved = f"The run is saved in {controller.latest}; to go on, run it again with {self._resume_flags}"
        guard.raise_failure(ranks, saved)


def _base_as_it_was(model: ModelSettings, earlier: RunRecord) -> dict[str, Any]:
    """A hub model's branch may have moved since the run began, and another run's final/ may have been replaced."""
    if model.model != earlier.settings.get("model") or earlier.base is None:
        return {}
    found = {"revision": model.revision or earlier.chosen.get("revision")}
    if (base := as_it_was(earlier.base, earlier.identity.get("base"))) != earlier.base:
        found["model"] = base
    return found
