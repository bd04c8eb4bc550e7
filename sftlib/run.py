"""Assemble a run from its config, and train it."""

import logging
import signal
import time
import warnings
from typing import Any

import fiddle as fdl
import torch.distributed as dist
from lightning.pytorch import Trainer

from sftlib import config as run_config
from sftlib.checkpoint import layout
from sftlib.checkpoint.manifest import Manifest
from sftlib.checkpoint.run_folder import RunFolder
from sftlib.console import say
from sftlib.lightning.datamodule import SFTDataModule
from sftlib.lightning.metrics_file import MetricsFile
from sftlib.lightning.module import CausalLMModule
from sftlib.lightning.progress import Progress, clock
from sftlib.lightning.reporting import Report
from sftlib.lightning.restore_check import ValidateCheckpointRestoreCallback
from sftlib.lightning.saving import SaveAndStop
from sftlib.lightning.stopping import StopOnSignal
from sftlib.lightning.strategies import make_strategy
from sftlib.lightning.tracking import TrackWithWandb
from sftlib.lightning.validation import Validate
from sftlib.settings.fields import as_keywords
from sftlib.settings.run import Run


def train(config: fdl.Config[Run]) -> int:
    """The exit status: 0, or 128 plus the signal that stopped the run."""
    return _Training(config).start()


class _Training:
    def __init__(self, config: fdl.Config[Run]) -> None:
        self.started = time.monotonic()
        self.run = run = run_config.build(config)
        self.strategy = make_strategy(**as_keywords(run.execution))
        self.module = CausalLMModule(**as_keywords(run.model, run.optimizer, run.compute))
        self.module.run_config = run_config.as_json(config)
        self.data = SFTDataModule(**as_keywords(run.data, run.steps))
        self.folder = RunFolder(run.output)
        self.stopping, self.progress = StopOnSignal(), Progress()
        self.validation = Validate(run.evaluation, self.stopping, self.folder)
        settings, project = run_config.as_dict(config), run.tracking.wandb_project
        self.tracking = [TrackWithWandb(project, self.folder, settings)] if project else []
        self.report = Report(self.folder, settings)
        self.saving = SaveAndStop(self.folder, self.stopping, self.started, self.report.export_extras)

    def start(self) -> int:
        self.data.prepare_for(self.module.source)  # so that bad input is refused before a folder or a rank exists
        trainer = self._trainer()
        launcher = self.strategy.launcher
        return launcher.launch(self._fit, trainer) if launcher else self._fit(trainer)

    def _trainer(self) -> Trainer:
        # Lightning's notices repeat the run's own summary, and its hints are about Trainer arguments.
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", "GPU available but not used|The number of training batches")
        check = ValidateCheckpointRestoreCallback()
        own = [self.stopping, *self.tracking, check, self.report, self.progress, self.validation]
        given = self.run.callbacks
        own = [callback for callback in own if not any(type(callback) is type(other) for other in given)]
        return Trainer(
            strategy=self.strategy,
            accelerator=self.strategy.devices.on_node[0].type,
            devices=len(self.strategy.devices.on_node),
            num_nodes=self.strategy.devices.nodes,
            callbacks=[*own, *given, self.saving],
            max_epochs=-1,
            log_every_n_steps=1,
            limit_val_batches=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    def _fit(self, trainer: Trainer) -> int:
        """Runs in every rank."""
        self.strategy.setup_environment()
        try:
            self.folder.claim(self.strategy.ranks)
            checkpoint = self.strategy.checkpoint_io.just_verified = self.folder.resume_from
            say(f"Folder: {self.folder.path}" + (f", resuming from {checkpoint}" if checkpoint else ""))
            trainer.loggers = self._loggers()
            trainer.fit(self.module, datamodule=self.data, ckpt_path=checkpoint)
        finally:
            self.folder.release()
        for line in self._summary(trainer.global_step):
            say(line)
        self.strategy.ranks.gather(None)  # a launcher ends all ranks when one exits, so rank 0 must have spoken
        if dist.is_initialized():
            dist.destroy_process_group()
        # Lightning kills rank 0 when a rank that it started exits with anything but 0.
        is_lightnings_child = not trainer.is_global_zero and not self.strategy.devices.launcher
        return 128 + self.stopping.agreed if self.stopping.agreed and not is_lightnings_child else 0

    def _loggers(self) -> list[Any]:
        checkpoint = self.folder.resume_from
        earlier = checkpoint.resolve().parent.parent if checkpoint else None
        step = (Manifest.read(checkpoint).step or 0) if checkpoint else 0
        return [MetricsFile(self.folder.path, earlier, step), *self.run.loggers]

    def _summary(self, step: int) -> list[str]:
        lines = []
        if self.progress.examples:
            speed, took = self.progress.examples / self.progress.seconds, clock(time.monotonic() - self.started)
            lines.append(f"Trained on {self.progress.examples:,} examples at {speed:,.1f} a second; {took} in all.")
        if len(rows := self.validation.rows) > 1:
            lines.append(f"Validation loss went from {rows[0]['val_loss']:.4f} to {rows[-1]['val_loss']:.4f}.")
        if self.report.is_written:
            lines.append(f"The report is in {self.folder.path / layout.REPORT}")
        if step == self.data.steps and not self.stopping.agreed:
            return [*lines, f"Finished at step {step}. The model is in {self.folder.path / layout.FINAL}"]
        cause = f" by {signal.Signals(self.stopping.agreed).name}" if self.stopping.agreed else ""
        saved = f" and saved in {self.saving.latest}" if self.saving.latest else ""
        return [
            *lines,
            f"Stopped{cause} at step {step} of {self.data.steps}{saved}.",
            f"To go on, run the same command with --ckpt-folder {self.folder.path} --auto-resume"
            + (", and no --stop-at-step" if self.run.output.stop_at_step else ""),
        ]
