"""Strategies for one device, DDP and FSDP2. All of them save and load through `HFCheckpointIO`."""

import atexit
import threading
from collections.abc import Mapping
from dataclasses import asdict
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from sftlib.checkpoint.record import RunRecord
from sftlib.checkpoint.restore import describe_optimizer, restore_optimizer, restore_weights
from sftlib.console import counted
from sftlib.distributed.failures import announce_launch, end_with_rank0
from sftlib.distributed.parallel_layout import ParallelLayout, join_under_torchrun, keep_to_loopback
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.lightning import refusals
from sftlib.lightning.checkpoint_io import HFCheckpointIO
from sftlib.lightning.devices import Devices, choose_devices, cluster_environment, keep_mpi_unloaded
from sftlib.lightning.module import CausalLMModule
from sftlib.lightning.progress import notebook_bars
from sftlib.lightning.restore_check import ValidateCheckpointRestoreCallback
from sftlib.optim.optimizer import OPTIMIZERS
from sftlib.optim.schedule import Scheduler
from sftlib.settings.fields import as_keywords, as_plain, builds
from sftlib.settings.model import StrategySettings
from sftlib.training.fit import Placement, Resumed
from sftlib.training.validation import History


@builds(StrategySettings)
def make_strategy(settings: StrategySettings) -> "SFTStrategy":
    """A strategy for `lightning.Trainer`. Under torchrun or SLURM the devices and nodes are the launcher's."""
    devices = choose_devices(settings)
    keep_mpi_unloaded()
    name = settings.name_for(devices.processes)
    strategy: Any
    if name == "single":
        strategy = Single(devices.on_node[0])
    else:
        strategy = Parallel(timeout=timedelta(minutes=settings.timeout_minutes))
    if environment := cluster_environment(devices):
        strategy.cluster_environment = environment
    if name == "single" or devices.is_fixed or settings.accelerator != "auto":
        strategy.parallel_devices = devices.on_node  # Lightning takes the accelerator from these
    strategy.name, strategy.settings, strategy.devices = name, settings, devices
    return strategy


class SFTStrategy(Strategy):
    """What the strategies share: they start and end a module's fit, and every rank takes part in a save."""

    name: str  # as --strategy spells it
    settings: StrategySettings
    devices: Devices
    module: CausalLMModule  # from `connect` on
    world_size: int

    @cached_property
    def ranks(self) -> Ranks:
        return Ranks()

    @cached_property
    def parallel(self) -> ParallelLayout:
        return ParallelLayout(self.root_device)

    @property  # type: ignore[override]  # narrowed on purpose
    def checkpoint_io(self) -> HFCheckpointIO:
        if self._checkpoint_io is None:
            self._checkpoint_io = HFCheckpointIO()
        assert isinstance(self._checkpoint_io, HFCheckpointIO)
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: Any) -> None:
        if not isinstance(io, HFCheckpointIO):
            raise InputError(f"sftlib's strategies save through HFCheckpointIO; remove the {type(io).__name__} plugin")
        self._checkpoint_io = io

    def setup_environment(self) -> None:
        """May be called before `fit` too, by a caller that needs the ranks to agree on something first."""
        Strategy.setup_environment(self)
        self.checkpoint_io.ranks = self.ranks

    @cached_property
    def placement(self) -> Placement:
        return Placement(self.name, self.settings, self.parallel, self.ranks)

    def connect(self, model: LightningModule) -> None:
        """The start of a fit or a validation."""
        if not isinstance(model, CausalLMModule):
            raise InputError(f"sftlib's strategies run a CausalLMModule, and {type(model).__name__} is none")
        super().connect(model)
        self.module, self._has_failed = model, False
        trainer = model.trainer
        refusals.adopt_trainer(trainer)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, ValidateCheckpointRestoreCallback) for callback in callbacks):
            callbacks.append(ValidateCheckpointRestoreCallback())
        callbacks += notebook_bars(trainer)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        """The model is loaded only now, so that the checkpoint can choose its precision and its data's format."""
        checkpoint = self.checkpoint_io.load_checkpoint(checkpoint_path)
        if self.module.trainer.state.fn == "fit":
            folder, history = checkpoint["folder"], History(**checkpoint["validation"])
            resumed = Resumed(folder, checkpoint["global_step"], RunRecord.of_checkpoint(folder), history)
            self.module.start(self.placement, resumed)
        elif not self.module.is_started:
            self.module.start(self.placement)
        if "reference" in checkpoint:
            self.module.current_fit.take_reference(checkpoint["reference"])
        return checkpoint

    def setup(self, trainer: Trainer) -> None:
        if trainer.state.fn == "fit" and trainer.global_step and trainer.ckpt_path is None:
            # It keeps its count of steps, so a second fit would train on only the rest of them, or on nothing.
            raise InputError(
                f"this Trainer has run {counted(trainer.global_step, 'step')} already; make a new one, with a new "
                "make_strategy(), to train the same module further"
            )
        if not self.module.is_started:
            self.module.start(self.placement)
        Strategy.setup(self, trainer)  # not DDPStrategy's, which would wrap the module
        fit = self.module.current_fit
        if not fit.is_training:
            return
        fit.optimizer = self.optimizers[0]
        schedulers = [config.scheduler for config in self.lr_scheduler_configs]
        is_our_schedule = [type(scheduler) for scheduler in schedulers] == [Scheduler]
        fit.has_user_optimizer = not is_our_schedule or [schedulers[0].optimizer] != self.optimizers
        refusals.check_optimizer(fit, trainer)
        for logger in trainer.loggers:
            logger.log_hyperparams(as_plain(as_keywords(fit.settings, fit.data.settings, self.settings)))

    def on_train_start(self) -> None:
        fit = self.module.current_fit
        fit.check()  # in case an override of `on_fit_start` has not
        if self.module.trainer.enable_validation:
            fit.validation.announce()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        fit = self.module.current_fit
        fit.check_packing()
        if not fit.is_training and fit.validation.evaluator:
            fit.validation.evaluator.warn()
        return super().validation_step(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        step = self.module.global_step
        output = super().training_step(*args, **kwargs)
        refusals.check_training_step(self.module, step, output)
        return output

    def on_exception(self, exception: BaseException) -> None:
        self._has_failed = True
        super().on_exception(exception)

    def _setup_model(self, model: Any) -> Any:
        return model  # not wrapped or moved, as the module places its own model and reduces its own gradients

    def model_to_device(self) -> None:
        pass

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}  # the checkpoint IO reads the live tensors, so that nothing is gathered here

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        fit, with_optimizer = self.module.current_fit, "optimizer_states" in checkpoint
        checkpoint["record"] = fit.record()
        checkpoint["validation"] = asdict(fit.validation.history)
        if fit.reference:
            checkpoint["reference"] = fit.reference.as_stored()
        checkpoint["live_state"] = fit.live_state(self.module.run_config, with_optimizer)
        if with_optimizer and fit.has_user_optimizer:
            checkpoint["own_optimizer"] = describe_optimizer(fit.wrapper, self.optimizers[0])
        path = self.ranks.gather(filepath)[0]  # rank 0's, so that all write to one folder
        self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        self.checkpoint_io.remove_checkpoint(filepath)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        restore_weights(self.module.wrapper, checkpoint["folder"])

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        fit = self.module.current_fit
        folder, saved = checkpoint["folder"], checkpoint.get("own_optimizer")
        if fit.has_user_optimizer != bool(saved):
            then = f"a {saved['class']} of your own" if saved else "sftlib's optimizer and schedule"
            raise InputError(
                f"cannot resume from {folder}, which was trained with {then}; use the same configure_optimizers"
            )
        restore_optimizer(fit.wrapper, self.optimizers[0], saved or OPTIMIZERS[fit.settings.optimizer], folder)

    def teardown(self) -> None:
        """The model stays where it is: moving every rank's copy to the host could exhaust its memory."""
        self.checkpoint_io.teardown()
        if "module" in vars(self):
            is_split = self.name == "fsdp2" and self.world_size > 1
            self.module.end(can_gather=not (self._has_failed and is_split))
        assert self.accelerator is not None
        self.accelerator.teardown()


class Single(SFTStrategy, SingleDeviceStrategy):
    """One process, with no process group."""


class Parallel(SFTStrategy, DDPStrategy):
    """DDP or FSDP2. Lightning only starts and connects the processes, as the module shards its own model."""

    _timeout: timedelta

    @cached_property
    def ranks(self) -> Ranks:
        return Ranks.connect(self._timeout)

    @cached_property
    def parallel(self) -> ParallelLayout:
        return ParallelLayout.over_all_ranks(
            self.root_device,
            self._timeout,
            sharded=self.name == "fsdp2",
            replicas=self.settings.replicas,
            tensor_ranks=self.settings.tensor_parallel,
            offloaded=self.settings.cpu_offload,
        )

    def set_world_ranks(self) -> None:
        self.num_nodes = max(self.num_nodes, self.devices.nodes)  # the Trainer sets it to its own default of 1
        super().set_world_ranks()

    def _configure_launcher(self) -> None:
        """A rank that is started already gets none, as Lightning's would divide its own cores by the ranks again."""
        self._is_over = threading.Event()
        if self.cluster_environment and self.cluster_environment.creates_processes_externally:
            return
        super()._configure_launcher()
        if self.num_processes > 1:
            announce_launch()

    def on_exception(self, exception: BaseException) -> None:
        """Lightning ends the ranks that it has started only on Ctrl-C, and rank 0 at once if one of them fails."""
        super().on_exception(exception)
        started = getattr(self.launcher, "procs", [])
        while started and not isinstance(exception, KeyboardInterrupt):
            atexit.register(started.pop().kill)  # before the process group is closed, which could wait for them

    def teardown(self) -> None:
        super().teardown()
        self._is_over.set()  # the user's script may have more to do on each rank

    def setup_environment(self) -> None:
        if self.local_rank > 0 and not self.devices.launcher:
            self._is_over.clear()
            end_with_rank0(self._is_over)
        if self.num_nodes == 1:
            keep_to_loopback()
        Strategy.setup_environment(self)
        join_under_torchrun(self.root_device, self._timeout)
        self.setup_distributed()  # which joins the process group, if this process has not yet
        super().setup_environment()
