"""Refuse a Trainer whose settings would silently change what a step is."""

from typing import Any
from weakref import WeakSet

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging, WeightAveraging

from sftlib.console import warn
from sftlib.errors import InputError
from sftlib.lightning.datamodule import SFTDataModule
from sftlib.lightning.strategies import SFTStrategy

LIGHTNINGS_DEFAULT_EPOCHS = 1000


_adopted: WeakSet[Trainer] = WeakSet()


def adopt_trainer(trainer: Trainer) -> None:
    """Check the Trainer, and limit it to one epoch, as the DataModule's one epoch is the whole run."""
    _check(trainer)
    _check_callbacks(trainer)
    trainer.fit_loop.max_epochs = 1
    _adopted.add(trainer)


def _check(trainer: Trainer) -> None:
    data, strategy = getattr(trainer, "datamodule", None), trainer.strategy
    if not isinstance(data, SFTDataModule):
        raise InputError("CausalLMModule needs its steps from an SFTDataModule; pass datamodule=SFTDataModule(...)")
    if not isinstance(strategy, SFTStrategy):
        raise InputError(f"CausalLMModule cannot run under {type(strategy).__name__}; pass strategy=make_strategy(...)")
    asked: Any = trainer._accelerator_connector._devices_flag  # the Trainer ignores it for a strategy that has devices
    epochs_agree = trainer.max_epochs == data.settings.epochs and data.settings.max_steps is None
    is_ours = trainer in _adopted or bool(getattr(trainer, "fast_dev_run", False))
    conflicts = {
        f"max_epochs={trainer.max_epochs}": (
            trainer.max_epochs not in (None, -1, LIGHTNINGS_DEFAULT_EPOCHS) and not epochs_agree and not is_ours,
            "SFTDataModule(epochs=...) or SFTDataModule(max_steps=...)",
        ),
        f"gradient_clip_val={trainer.gradient_clip_val}": (
            trainer.gradient_clip_val is not None,
            "CausalLMModule(grad_clip=...)",
        ),
        f"accumulate_grad_batches={trainer.accumulate_grad_batches}": (
            trainer.accumulate_grad_batches != 1,
            "SFTDataModule(global_batch_size=...), and CausalLMModule(micro_batch_tokens=...) for memory",
        ),
        f"precision={trainer.precision!r}": (trainer.precision != "32-true", "CausalLMModule(precision=...)"),
        f"devices={asked}": (isinstance(asked, int) and asked > trainer.num_devices, "make_strategy(devices=...)"),
    }
    for setting, (conflicts_with_run, replacement) in conflicts.items():
        if conflicts_with_run:
            raise InputError(f"Trainer({setting}) conflicts with sftlib's steps; leave it out and use {replacement}")
    if trainer.max_steps > 0 and trainer.max_steps != data.settings.max_steps:
        warn(
            f"Trainer(max_steps={trainer.max_steps}) only stops the run early; "
            "its length and its schedule come from SFTDataModule(epochs=..., max_steps=...)"
        )


def _check_callbacks(trainer: Trainer) -> None:
    checks_once = trainer.val_check_interval == 1 and isinstance(trainer.val_check_interval, float)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
            raise InputError(
                f"{type(callback).__name__} keeps a copy of the model that sftlib would not save; leave it out"
            )
        if isinstance(callback, EarlyStopping) and checks_once:
            warn(
                "EarlyStopping cannot act before the end, as one Lightning epoch is the whole run; "
                "validate during it with Trainer(val_check_interval=...), in steps"
            )
