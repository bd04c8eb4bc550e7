"""What a Trainer, a subclass or an assignment may change. Each takes effect, or is refused with what to do instead."""

import inspect
from typing import NoReturn
from weakref import WeakSet

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from torch.optim.lr_scheduler import ReduceLROnPlateau

from sftlib.checkpoint.metrics import is_loss
from sftlib.checkpoint.restore import describe_optimizer
from sftlib.console import warn
from sftlib.engine.engine import OWN_LOSS
from sftlib.engine.objective import term_weights
from sftlib.errors import InputError, did_you_mean
from sftlib.evaluation.evaluator import Evaluator
from sftlib.evaluation.scores import TITLES
from sftlib.settings.fields import Settings, as_keywords
from sftlib.settings.run import OptimizerSettings
from sftlib.training.data import RunData
from sftlib.training.fit import Fit

LIGHTNINGS_DEFAULT_EPOCHS = 1000
LIGHTNINGS_NAMES = {"learning_rate": "lr", "batch_size": "global_batch_size"}  # of attributes that it reads itself
USE_GRADIENTS = "use on_before_optimizer_step, where the step's whole gradient is in .grad"
_BACKWARD_HOOKS = ("on_before_backward", "on_after_backward", "on_before_zero_grad")
# sftlib runs its own passes and its own update, so Lightning calls none of these.
_NEVER_CALLED = {
    **dict.fromkeys(("backward", *_BACKWARD_HOOKS), USE_GRADIENTS),
    **dict.fromkeys(
        ("optimizer_step", "optimizer_zero_grad"), "return an optimizer of your own from configure_optimizers"
    ),
    "lr_scheduler_step": "return a scheduler whose step takes no argument from configure_optimizers",
    "configure_gradient_clipping": f"pass grad_clip=, or {USE_GRADIENTS}",
    **dict.fromkeys(("train_dataloader", "val_dataloader"), "give the data to SFTDataModule"),
    **dict.fromkeys(("compute_loss", "compute_loss_func"), OWN_LOSS),
    "forward": f"rename it, change the model itself, or {OWN_LOSS}",
    "compute_metrics": "pass CausalLMModule(metric=...)",
}
_FOR_THE_UPDATE = ("optimizer", "lr", "weight_decay", "betas", "eps", "lr_schedule", "warmup_steps", "min_lr")
# The starts of names that can be monitored, but that no message suggests. `step` and `epoch` are Lightning's.
_OTHER_METRICS = ("loss/", "lr", "seconds", "loss_scale", "step", "epoch")

_adopted: WeakSet[Trainer] = WeakSet()


def adopt_trainer(trainer: Trainer) -> None:
    """Refuse settings that would change what a step is, and make the DataModule's one epoch the whole run."""
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, RunData):
        raise InputError("CausalLMModule needs its steps from an SFTDataModule; pass datamodule=SFTDataModule(...)")
    if _epochs_conflict(trainer, data):
        _refuse(f"max_epochs={trainer.max_epochs}", "SFTDataModule(epochs=...) or SFTDataModule(max_steps=...)")
    if trainer.gradient_clip_val is not None:
        _refuse(f"gradient_clip_val={trainer.gradient_clip_val}", "CausalLMModule(grad_clip=...)")
    if trainer.accumulate_grad_batches != 1:
        _refuse(
            f"accumulate_grad_batches={trainer.accumulate_grad_batches}",
            "SFTDataModule(global_batch_size=...), and CausalLMModule(micro_batch_tokens=...) for memory",
        )
    if trainer.precision != "32-true":
        _refuse(f"precision={trainer.precision!r}", "CausalLMModule(precision=...)")
    asked = trainer._accelerator_connector._devices_flag  # the Trainer ignores it for a strategy that has devices
    if isinstance(asked, int) and asked > trainer.num_devices:
        _refuse(f"devices={asked}", "make_strategy(devices=...)")
    if trainer.max_steps > 0 and trainer.max_steps != data.settings.max_steps:
        warn(
            f"Trainer(max_steps={trainer.max_steps}) only stops the run early; "
            "its length and its schedule come from SFTDataModule(epochs=..., max_steps=...)"
        )
    trainer.fit_loop.max_epochs = 1
    validates_every_step = isinstance(trainer.val_check_interval, int) and trainer.val_check_interval == 1
    if validates_every_step and trainer.check_val_every_n_epoch == 1:
        # EarlyStopping and ModelCheckpoint compare the interval with 1.0, and so would take 1 step for once an epoch.
        trainer.check_val_every_n_epoch = None
    _adopted.add(trainer)


def _epochs_conflict(trainer: Trainer, data: RunData) -> bool:
    if trainer.max_epochs in (None, -1, LIGHTNINGS_DEFAULT_EPOCHS):
        return False
    if trainer in _adopted or getattr(trainer, "fast_dev_run", False):  # then the 1 is not the user's
        return False
    return trainer.max_epochs != data.settings.epochs or data.settings.max_steps is not None


def _refuse(setting: str, replacement: str) -> NoReturn:
    raise InputError(f"Trainer({setting}) conflicts with sftlib's steps; leave it out and use {replacement}")


def check_callbacks(fit: Fit, trainer: Trainer) -> None:
    """Refuse a callback that could not do its job. Lightning would say so only mid-run, or not at all."""
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    evaluator, interval = fit.validation.evaluator, trainer.val_check_interval
    validates_midway = interval != (fit.data.steps if isinstance(interval, int) else 1.0)  # or a share of the run
    knows_all_metrics = not any(_may_log_anything(part) for part in (trainer.lightning_module, *callbacks))
    for callback in callbacks:
        kind = type(callback).__name__
        if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
            raise InputError(f"{kind} keeps a copy of the model that sftlib would not save; leave it out")
        for name in _BACKWARD_HOOKS:
            if _is_replaced(callback, name, Callback):
                raise InputError(f"{kind}.{name} would never be called; {USE_GRADIENTS}")
        if not isinstance(callback, EarlyStopping | ModelCheckpoint) or callback.monitor is None:
            continue
        if knows_all_metrics and callback.monitor not in term_weights(fit.settings):
            _require_measured(callback, callback.monitor, trainer, evaluator)
        if callback.monitor in _scores_of(evaluator) and callback.mode != "max":
            raise InputError(f"{kind} would take a lower {callback.monitor} for a better one; give it mode max")
        if isinstance(callback, EarlyStopping) and not (evaluator and validates_midway):
            warn(
                "EarlyStopping cannot act before the end, as it waits for a validation; with validation data, add "
                "--eval-every N, or Trainer(val_check_interval=N) in steps"
            )


def _require_measured(callback: Callback, monitor: str, trainer: Trainer, evaluator: Evaluator | None) -> None:
    available = [*_scores_of(evaluator), "loss", "grad_norm"]
    if evaluator:
        available[:0] = filter(is_loss, evaluator.metric_names)
    if monitor in available or monitor.startswith(_OTHER_METRICS) or not getattr(callback, "strict", True):
        return
    fix = did_you_mean(monitor, available)
    if evaluator is None and monitor in TITLES:
        fix = "give --val-data or --val-fraction"
    message = f"{type(callback).__name__} monitors {monitor}, which this run does not measure; {fix}"
    if isinstance(callback, ModelCheckpoint) and not trainer.enable_validation:
        warn(message)  # Lightning lets such a run finish, and `save_last` still works
    else:
        raise InputError(message)


def _scores_of(evaluator: Evaluator | None) -> list[str]:
    if evaluator is None:
        return []
    names = [name for name in evaluator.metric_names if not is_loss(name)]
    if any(prompt.kind == "squad" and not prompt.references for prompt in evaluator.prompts):
        names += [f"{part}_answer_{name}" for part in ("has", "no") for name in ("exact_match", "f1")]
    return names


def _may_log_anything(part: object) -> bool:
    """A user's own callback or module may log metrics of its own."""
    return not type(part).__module__.startswith(("sftlib.", "lightning.")) or isinstance(part, LambdaCallback)


def _is_replaced(owner: object, name: str, base: type) -> bool:
    return name in vars(owner) or getattr(type(owner), name, None) is not getattr(base, name, None)


def refuse_assignment(owner: LightningModule | LightningDataModule, name: str, is_subclass: bool) -> None:
    """An attribute named like a setting changes nothing. A subclass may keep one for its own use."""
    kind = type(owner).__name__
    if name in ("model", "tokenizer") and isinstance(owner, LightningModule):
        raise InputError(
            f"{kind}.{name} cannot be assigned, as that would not change what trains; pass it as "
            "CausalLMModule(model, tokenizer=...)"
        )
    if is_subclass or "settings" not in vars(owner):
        return
    if name in ("tokenizer", "collate_fn", "data_collator"):
        raise InputError(
            f"assigning {kind}.{name} would change nothing: sftlib tokenizes and packs the rows itself; pass "
            "tokenizer= to CausalLMModule, or format= here"
        )
    keyword = LIGHTNINGS_NAMES.get(name, name)
    if keyword in as_keywords(vars(owner)["settings"]):
        raise InputError(f"assigning {kind}.{name} would change nothing; pass it as {kind}({keyword}=...)")


def check_module(module: LightningModule, base: type[LightningModule], settings: Settings) -> None:
    """Refuse what a subclass of `base` has added, and what a fit would not use or a checkpoint not keep."""
    kind = type(module).__name__
    for name, fix in _NEVER_CALLED.items():
        if _is_replaced(module, name, base):
            raise InputError(f"{kind}.{name} would never be called; {fix}")
    if module.automatic_optimization:
        raise InputError(f"{kind} runs its own backward passes, so automatic_optimization must stay False; {OWN_LOSS}")
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and not name.startswith("wrapper."):
            raise InputError(
                f"{kind}.{name} would neither train nor be saved; put it into the model, and pass that as "
                "CausalLMModule(model, tokenizer=...)"
            )
    for name, _ in module.named_buffers(recurse=False):
        raise InputError(
            f"checkpoints would not keep the buffer {kind}.{name}; make it a plain attribute, and save it in "
            "on_save_checkpoint"
        )
    read_by_the_user = _FOR_THE_UPDATE if _is_replaced(module, "configure_optimizers", base) else ()
    refuse_unread_attributes(module, settings, ("model", *read_by_the_user))


def refuse_unread_attributes(
    owner: LightningModule | LightningDataModule, settings: Settings, besides: tuple[str, ...]
) -> None:
    """A subclass's attribute that is named like a setting, and differs from it, was probably meant to be that."""
    attributes = dict(owner.hparams)
    for kind in reversed(type(owner).__mro__):
        if kind.__module__.partition(".")[0] not in ("sftlib", "lightning", "torch"):
            attributes |= vars(kind)
    attributes |= vars(owner) | vars(owner).get("_modules", {})
    values = as_keywords(settings)
    for name, own in attributes.items():
        keyword = LIGHTNINGS_NAMES.get(name, name)
        if keyword in besides or keyword not in values:
            continue
        if keyword == "loss":
            differs, value = callable(own) and values["loss"] not in (own, getattr(owner, name, own)), "..."
        else:
            differs, value = isinstance(own, int | float | str | tuple) and own != values[keyword], repr(own)
        if differs:
            raise InputError(
                f"sftlib does not read {type(owner).__name__}.{name}; pass {keyword}={value} for it to take effect, or "
                "give the attribute another name"
            )


def check_optimizer(fit: Fit, trainer: Trainer) -> None:
    """Refuse what `configure_optimizers` has returned, if a step could not use it or a checkpoint not keep it."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    if not fit.has_user_optimizer:
        if [group["lr"] for group in trainer.optimizers[0].param_groups] != schedulers[0].get_last_lr():
            raise InputError(
                "sftlib's schedule sets every group's rate at each step, so a changed one would not last; pass lr=, "
                "or return the optimizer from configure_optimizers alone or with a scheduler of your own"
            )
        return
    optimizers, trainable = trainer.optimizers, fit.wrapper.trainable()
    if len(optimizers) != 1 or not optimizers[0].param_groups:
        raise InputError("configure_optimizers must return one optimizer; give it a group for each kind of parameter")
    (optimizer,) = optimizers
    kind = type(optimizer).__name__
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise InputError(f"{kind} evaluates the loss again within a step, which sftlib cannot; use another optimizer")
    given = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if given - set(fit.wrapper.parameters()):
        raise InputError(
            f"{kind} has parameters that do not train; make it from self.parameters(), in configure_optimizers"
        )
    for name, parameter in trainable.items():
        if parameter not in given:
            raise InputError(f"{kind} lacks {name}, which requires a gradient; add it, or freeze it in a loaded model")
    if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers):
        raise InputError("ReduceLROnPlateau needs a metric, which sftlib does not pass; use a schedule by steps")
    describe_optimizer(fit.wrapper, optimizer)
    _warn_of_unused_settings(fit.settings, optimizer)


def _warn_of_unused_settings(settings: OptimizerSettings, optimizer: torch.optim.Optimizer) -> None:
    """The user's code may have read a setting, and then the optimizer has its value."""
    for name in _FOR_THE_UPDATE:
        value = getattr(settings, name)
        in_use = [group.get(f"initial_{name}", group.get(name)) for group in optimizer.param_groups]
        if value != getattr(OptimizerSettings, name) and value not in in_use:
            warn(
                f"{name}={value!r} is for sftlib's own optimizer and schedule, which configure_optimizers has replaced"
            )


def check_training_step(module: LightningModule, step_before: int, output: object) -> None:
    """Lightning would take a loss that is returned, and do nothing with it."""
    loss = output.get("loss") if isinstance(output, dict) else output
    if module.global_step != step_before + 1 or getattr(loss, "requires_grad", False):
        raise InputError(
            f"{type(module).__name__}.training_step must call super().training_step(step) once, which makes the "
            f"update, and a loss that it returns would not be trained on. For a loss of your own, {OWN_LOSS}"
        )
