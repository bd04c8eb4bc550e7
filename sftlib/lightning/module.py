"""The LightningModule. It forwards Lightning's hooks to a `Fit` and its `TrainEngine`.

What a fit cannot do without is called by the strategy, so a subclass may override any hook without calling `super()`.
"""

import copy
import os
import warnings
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from transformers import PreTrainedTokenizerBase

from sftlib.checkpoint.restore import describe_optimizer
from sftlib.console import say, warn
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.distributed.ranks import Ranks
from sftlib.engine.engine import Step, StepResult
from sftlib.errors import InputError
from sftlib.evaluation import table
from sftlib.evaluation.evaluator import Evaluation
from sftlib.inference import InMemory
from sftlib.lightning import refusals
from sftlib.lightning.datamodule import SFTDataModule
from sftlib.lightning.transformer_engine import require_transformer_engine, use_transformer_engine
from sftlib.model.plan import ExecutionPlan
from sftlib.model.wrapper import ModelWrapper
from sftlib.optim.optimizer import make_optimizer
from sftlib.optim.schedule import Scheduler
from sftlib.paths import require_local
from sftlib.settings.fields import takes
from sftlib.settings.run import ModuleSettings
from sftlib.training.fit import Fit, Placement, Resumed
from sftlib.training.holder import ModelHolder

# Lightning's own use of a class that torch has deprecated; nothing that a user or sftlib does can change it.
warnings.filterwarnings("ignore", ".*LeafSpec", module="lightning.pytorch.utilities._pytree")
# Its advice for modules that step their own optimizer. The state after the step is the one that a resume needs.
warnings.filterwarnings("ignore", "Using ModelCheckpoint with manual optimization")


class CausalLMModule(LightningModule):
    """Trains a causal language model. The keywords are the model, optimizer, compute, LoRA and scoring flags.

    A step's loss is that of each example alone through the stock model, summed over target tokens and divided by
    their number. The strategy, the number of ranks and the packing change only its speed.
    """

    wrapper: ModelWrapper
    last_step: StepResult

    @takes(ModuleSettings)
    def __init__(self, settings: ModuleSettings) -> None:
        super().__init__()
        self.holder = ModelHolder(settings)
        self.settings = self.holder.settings
        self.automatic_optimization = False
        self.run_config: str | None = None  # JSON for checkpoints to keep; by default, the settings
        self.last_metrics: dict[str, Any] = {}  # the last row, of a step or of a validation
        self.is_started = False  # whether `current_fit` is under way
        self._fit: Fit | None = None  # that is under way
        self._trained: Fit | None = None  # the last one that trained

    def __setattr__(self, name: str, value: Any) -> None:
        refusals.refuse_assignment(self, name, is_subclass=type(self) is not CausalLMModule)
        if name == "settings" and value is not self.holder.settings:
            raise InputError("settings cannot be replaced; pass them as keywords to a new CausalLMModule")
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "model":  # the property has failed
            raise AttributeError(
                "the model is loaded in a fit; to change it first, load it and pass CausalLMModule(model)"
            )
        return super().__getattr__(name)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, **settings: Any) -> Self:  # type: ignore[override]
        """A module that starts from the checkpoint's weights. To resume its run, pass `ckpt_path` to `fit`."""
        settings.pop("map_location", None)  # the strategy places the weights, in a fit
        return cls(checkpoint_path, **settings)

    @property
    def model(self) -> Any:
        """The object that was given, or else the Hugging Face model once a fit has loaded it."""
        return self.wrapper.model if self.holder.loaded is None else self.holder.loaded

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """With the chat template and the tokens that training has added."""
        return self.holder.tokenizer()

    @property
    def current_fit(self) -> Fit:
        """The fit or validation under way, or else the last that trained, or else the last of all."""
        fit = self._fit if self.is_started else self._trained or self._fit
        if fit is None:
            raise InputError("the module has not been fitted, so it has no prompt format yet; call Trainer.fit first")
        return fit

    @property
    def plan(self) -> ExecutionPlan:
        return self.current_fit.engine.plan

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write what a run's final/ holds, and check it by loading it. Every rank must call this."""
        require_local("save_pretrained", folder, "save to a folder, and upload that")
        self.current_fit.save_pretrained(Path(folder).expanduser())

    def in_memory(self) -> InMemory:
        """What `load_model` prompts."""
        fit, holder = self.current_fit, self.holder
        source = replace(holder.source, own_tokenizer=copy.deepcopy(holder.tokenizer()))
        return InMemory(holder.current(), source, fit.data.prompt_format, fit.ranks if holder.wrapper else Ranks())

    def start(self, placement: Placement, resumed: Resumed | None = None) -> None:
        """Prepare the data and load the model. The strategy calls this once it has read any checkpoint to resume."""
        trainer, settings = self.trainer, self.settings
        data: SFTDataModule = trainer.datamodule  # type: ignore[attr-defined]
        is_training = trainer.state.fn == "fit"
        if is_training:
            refusals.check_module(self, CausalLMModule, settings)
            refusals.refuse_unread_attributes(data, data.settings, besides=("data",))
        if settings.model_accelerator:
            require_transformer_engine(placement.parallel.device, settings.fp8_autocast)
        fit = Fit(self.holder, data, placement, resumed, trainer.val_check_interval, is_training)
        if fit.validation.evaluator is None:
            trainer.limit_val_batches = 0
        if is_training:
            refusals.check_callbacks(fit, trainer)
        if not self.is_started:
            for line in data.summary():
                say(line)
            for warning in data.prepared.warnings:
                warn(warning)

        self._fit = None  # so that two models are never held
        self._modules.pop("wrapper", None)
        vars(data).pop("engine", None)
        if is_training:
            self._trained = None
        fit.load(partial(use_transformer_engine, fp8=settings.fp8_autocast))
        self._fit, self.wrapper, data.engine, self.is_started = fit, fit.wrapper, fit.engine, True
        if self.holder.loaded is None and (fit.wrapper.adapter or fit.wrapper.parallel.sharded):
            self._redirect_saving()

    def end(self, can_gather: bool) -> None:
        """Hand a borrowed model back, unless that needs other ranks which may be gone."""
        returned = self.holder.give_back() if can_gather else None
        if not self.is_started:
            return
        fit, self.is_started = self.current_fit, False
        vars(fit.engine).pop("gradients", None)  # as large as the model
        vars(fit.engine.objective).pop("teacher", None)
        fit.wrapper = returned or fit.wrapper
        if fit.is_training:
            self._trained = fit
        self.wrapper = self.current_fit.wrapper  # the optimizer's state goes by its weights, also after a validation

    def _redirect_saving(self) -> None:
        """transformers would write an adapter's layers under names that nothing loads, or one rank's shards."""
        save = weakref.WeakMethod(self.save_pretrained)  # or the model would keep the optimizer's state alive

        def save_pretrained(save_directory: Any, **options: Any) -> None:
            method = save()
            if method is None or options:
                raise InputError("this model cannot save itself; call save_pretrained(folder) on its CausalLMModule")
            method(save_directory)

        self.wrapper.model.save_pretrained = save_pretrained

    def configure_callbacks(self) -> list[Any]:
        """This is the first hook, so it comes before Lightning's own checks, which would not name the replacement."""
        strategy = type(self.trainer.strategy)
        if not hasattr(strategy, "placement"):
            raise InputError(f"CausalLMModule cannot run under {strategy.__name__}; pass strategy=make_strategy(...)")
        return []

    def setup(self, stage: str) -> None:
        self._start_for_subclass("setup")

    def configure_model(self) -> None:
        self._start_for_subclass("configure_model")

    def _start_for_subclass(self, hook: str) -> None:
        """An override that calls `super()` expects the model afterwards, though no checkpoint has been read yet."""
        if is_overridden(hook, self, CausalLMModule) and not self.is_started:
            self.start(self.trainer.strategy.placement)  # type: ignore[attr-defined]

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = make_optimizer(self.wrapper, self.settings)
        scheduler = Scheduler(optimizer, self.current_fit.schedule)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_fit_start(self) -> None:
        self.current_fit.check()

    def training_step(self, step: Step, batch_idx: int = 0) -> None:
        """One optimizer step: the gradient of all its examples over all ranks, and then the update."""
        if not isinstance(step, Step):
            raise InputError(
                "the steps must come from SFTDataModule.train_dataloader; pass format= to read data your own way"
            )
        engine = self.current_fit.engine
        self.last_step = engine.step(step, float(self.trainer.optimizers[0].param_groups[0]["lr"]), self._update)
        self.record(**self.last_step.row())
        engine.require_not_diverged()

    def _update(self) -> None:
        fit, optimizer = self.current_fit, self.trainer.optimizers[0]
        had_state = bool(optimizer.state)
        self.optimizers().step()  # type: ignore[union-attr]  # through Lightning, which calls hooks and counts the step
        if fit.has_user_optimizer and not had_state:  # so that what cannot be saved is refused now, and not hours on
            describe_optimizer(fit.wrapper, optimizer)
        for config in self.trainer.lr_scheduler_configs:
            # Lightning's one epoch is the whole run, so an interval of an epoch is a pass over the data.
            steps = config.frequency * (fit.data.step_source.steps_in(1) if config.interval == "epoch" else 1)
            if self.global_step % steps == 0:
                config.scheduler.step()  # type: ignore[call-arg]  # ReduceLROnPlateau has been refused

    def validation_step(self, dataset: TokenizedDataset, batch_idx: int = 0) -> dict[str, Any]:
        """The one batch is the whole data set. Callbacks get the metrics as `outputs`, with the `answers`."""
        fit = self.current_fit
        evaluation = fit.validation.run(fit.engine)
        metrics = evaluation.validation_metrics()
        if fit.is_training:
            self.record(**metrics)
            self._log_answers(evaluation)
        else:  # `Trainer.validate` returns what is logged
            self.log_dict({name: float(value) for name, value in metrics.items()}, batch_size=1, sync_dist=True)
        return metrics | {"answers": [prediction.as_row() for prediction in evaluation.predictions]}

    def _log_answers(self, evaluation: Evaluation) -> None:
        if not evaluation.has_answers or not self.trainer.is_global_zero:
            return
        for logger in self.loggers:
            may_have_them = self.settings.wandb_answers or not isinstance(logger, WandbLogger)
            if hasattr(logger, "log_table") and may_have_them:
                logger.log_table(key="answers", **table.for_logger(evaluation.predictions), step=self.global_step)

    def record(self, **metrics: Any) -> None:
        """A row for every logger, against the optimizer step, and numbers for callbacks that monitor one.

        `self.log` would drop rows by `log_every_n_steps`, and round every number to fp32.
        """
        self.last_metrics = {"step": self.global_step, **metrics}
        for logger in self.loggers:
            logger.log_metrics(dict(self.last_metrics), self.global_step)
        for name, value in metrics.items():
            if not isinstance(value, float):
                continue
            self.trainer.callback_metrics[name] = torch.tensor(value)
            if name in ("loss", "val_loss"):
                self.trainer.progress_bar_metrics[name] = value

    def log(self, *arguments: Any, **options: Any) -> None:
        """Lightning's own, which could not measure a batch that is a whole step or a whole validation."""
        options["batch_size"] = options.get("batch_size") or 1
        super().log(*arguments, **options)

    def manual_backward(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            f"a step's gradient starts from zero, so manual_backward would be lost; {refusals.USE_GRADIENTS}"
        )
