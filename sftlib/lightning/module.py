"""A LightningModule around any Hugging Face causal language model."""

import json
import os
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule

from sftlib.checkpoint import layout, own_optimizer
from sftlib.checkpoint.record import CHOICES, LAYOUT, RunRecord
from sftlib.checkpoint.state import LiveState
from sftlib.console import say, warn
from sftlib.data.batching.packing import Packer
from sftlib.data.batching.tree import dummy_microbatch
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.engine import auto_settings
from sftlib.engine.gradients import GradientAccumulator, LossScale
from sftlib.engine.objective import check_own_loss
from sftlib.errors import InputError
from sftlib.evaluation.evaluator import Evaluation, Evaluator
from sftlib.evaluation.example_losses import ExampleLosses
from sftlib.generation.generator import Generator
from sftlib.inference import InMemory
from sftlib.lightning import acceleration, overrides, updates
from sftlib.lightning.agreement import require_ranks_agree
from sftlib.lightning.callbacks.progress import notebook_bars
from sftlib.lightning.callbacks.restore_check import ValidateCheckpointRestoreCallback
from sftlib.lightning.callbacks.validation import NO_DRAW, Draw, ValidationCallback, evaluator_for
from sftlib.lightning.datamodule import SFTDataModule, Step
from sftlib.lightning.memory_check import can_keep_gathered, micro_batch_tokens_that_fit
from sftlib.lightning.model_holder import ModelHolder
from sftlib.lightning.overrides import marks_its_run
from sftlib.lightning.pretrained import save_pretrained
from sftlib.lightning.run_description import record_of
from sftlib.lightning.strategies import SFTStrategy
from sftlib.lightning.trainer_check import adopt_trainer, require_monitored_metrics, require_unused
from sftlib.lightning.training_step import train_step
from sftlib.model import assembly
from sftlib.model.adapter_files import SavedAdapter
from sftlib.model.layout_view import describe_layout
from sftlib.model.new_tokens import require_learnable
from sftlib.model.source import ModelSource
from sftlib.model.wrapper import ModelWrapper
from sftlib.optim.optimizer import make_optimizer
from sftlib.optim.schedule import Schedule, Scheduler
from sftlib.paths import require_local
from sftlib.settings.fields import as_keywords, as_plain, takes
from sftlib.settings.keywords import in_python
from sftlib.settings.module import ModuleSettings
from sftlib.waiting import waiting_for

# Lightning's own use of a class that torch has deprecated; nothing that a user or sftlib does can change it.
warnings.filterwarnings("ignore", ".*LeafSpec", module="lightning.pytorch.utilities._pytree")
# Its advice for modules that step their own optimizer. The state after the step is the one that a resume needs.
warnings.filterwarnings("ignore", "Using ModelCheckpoint with manual optimization")


class CausalLMModule(LightningModule):
    """Owns the model, the loss and the update. The keywords are the model, optimizer, compute, LoRA and scoring flags.

    A step's loss is that of each example alone through the stock model, summed over target tokens and divided by
    their number. The strategy, the number of ranks and the packing change only its speed.
    """

    wrapper: ModelWrapper
    gradients: GradientAccumulator
    log = overrides.log
    manual_backward = overrides.manual_backward

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        overrides.always_running(cls, CausalLMModule)

    def __setattr__(self, name: str, value: Any) -> None:
        overrides.refuse_assignment(self, name, is_subclass=type(self) is not CausalLMModule)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "model":  # the property has failed
            raise AttributeError(
                "the model is loaded in a fit; to change it first, load it and pass CausalLMModule(model)"
            )
        return super().__getattr__(name)

    @takes(ModuleSettings)
    def __init__(self, settings: ModuleSettings) -> None:
        super().__init__()
        self.holder = ModelHolder(settings)
        self.settings = self.holder.settings
        self.automatic_optimization = False
        self.run_config: str | None = None  # JSON for checkpoints to keep; by default, the settings
        self.choices: dict[str, Any] = {}  # the precision, threads, micro_batch_tokens and packing in use
        self.last_metrics: dict[str, Any] = {}
        self.last_losses: ExampleLosses | None = None  # of the last step's examples
        self.skipped_in_a_row = 0
        self.loss_scale: LossScale | None = None  # in fp16
        self.oom_micro_batch_tokens: int | None = None  # the size that the run first ran out of memory with
        self.evaluator: Evaluator | None = None  # None without validation data
        self.last_evaluation: Evaluation | None = None
        self._generator: Generator | None = None
        self._packer: Packer | None = None

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, **settings: Any) -> Self:  # type: ignore[override]
        """A module that starts from the checkpoint's weights. To resume its run, pass `ckpt_path` to `fit`."""
        settings.pop("map_location", None)  # the strategy places the weights, in a fit
        return cls(checkpoint_path, **settings)

    @property
    def source(self) -> ModelSource:
        return self.holder.source

    @property
    def model(self) -> Any:
        """The object that was given, or else the Hugging Face model once `configure_model` has loaded it."""
        return self.wrapper.model if self.holder.loaded is None else self.holder.loaded

    @property
    def tokenizer(self) -> Any:
        """With the chat template and the tokens that training has added."""
        return self.holder.tokenizer()

    @in_python()
    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write what a run's final/ holds, and check it by loading it. Every rank must call this."""
        require_local("save_pretrained", folder, "save to a folder, and upload that")
        save_pretrained(self, Path(folder).expanduser())

    def in_memory(self) -> InMemory:
        """What `load_model` prompts."""
        return self.holder.in_memory(self)

    @property
    def data(self) -> SFTDataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def strategy(self) -> SFTStrategy:
        assert isinstance(self.trainer.strategy, SFTStrategy)
        return self.trainer.strategy

    @property
    def schedule(self) -> Schedule:
        return Schedule.of(self.settings, self.wrapper, self.data.steps)

    @property
    def packer(self) -> Packer:
        """Chosen by the packing check when it is first needed, which every rank must do together."""
        if self._packer is None:
            datasets = [dataset for dataset in (self.data.prepared.train, self.data.prepared.val) if dataset]
            asked = self.choices["micro_batch_tokens"]
            self._packer = auto_settings.checked_packer(
                self.wrapper, self.settings, self.choices, datasets, self.strategy.ranks, self.oom_micro_batch_tokens
            )
            self.choices["packing"] = self._packer.name
            if self.choices["micro_batch_tokens"] < asked:
                self.oom_micro_batch_tokens = self.oom_micro_batch_tokens or asked
        return self._packer

    @packer.setter
    def packer(self, packer: Packer) -> None:
        self._packer = packer

    @property
    def validation_generator(self) -> Generator:
        """Kept between validations, as it checks its way of decoding only once."""
        if self._generator is None or self._generator.encoder is not self.data.encoder:
            self._generator = Generator(self.wrapper, self.data.encoder, self.packer, self.strategy.ranks)
        self._generator.packer = self.packer  # whose micro-batches shrink if a step runs out of memory
        return self._generator

    def choose_evaluator(self, earlier: Draw = NO_DRAW) -> Evaluator | None:
        """Decide which prompts the validations answer. `earlier` is how they were drawn before a resume."""
        self.data.prepare_for(self.source)
        self.evaluator = evaluator_for(self.data, self.settings, self.trainer, earlier)
        return self.evaluator

    @marks_its_run
    def configure_callbacks(self) -> list[Callback]:
        adopt_trainer(self.trainer)  # here, as Lightning's own checks come next and would not name the replacement
        present = self.trainer.callbacks  # type: ignore[attr-defined]
        needed = (ValidateCheckpointRestoreCallback, ValidationCallback)
        added: list[Callback] = [kind() for kind in needed if not any(isinstance(one, kind) for one in present)]
        return added + notebook_bars(self.trainer)

    @marks_its_run
    def setup(self, stage: str) -> None:
        if stage == "fit":
            overrides.check_overrides(self)
        self._device = self.strategy.root_device  # which only `to` would set, and the model is never moved as a whole
        acceleration.require_possible(self.settings, self.strategy)
        self.holder.start(self)
        self.skipped_in_a_row = 0
        require_ranks_agree(self.settings, self.source, self.data, self.strategy)
        if self.choose_evaluator() is None:
            self.trainer.limit_val_batches = 0
        require_monitored_metrics(self.trainer, self.evaluator)
        for line in self.data.summary():
            say(line)
        for warning in self.data.prepared.warnings:
            warn(warning)

    @marks_its_run
    def configure_model(self) -> None:
        if not self.choices or not self.holder.is_ready(self):
            self._build({})

    @marks_its_run
    def teardown(self, stage: str) -> None:
        self.holder.give_back(self)
        self._generator = self.holder.resumed = None

    def configure_optimizers(self) -> Any:
        optimizer = make_optimizer(self.wrapper, self.settings)
        scheduler = Scheduler(optimizer, self.schedule)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @marks_its_run
    def on_fit_start(self) -> None:
        require_unused(self.trainer)
        updates.check(self)
        if self.settings.loss:
            check_own_loss(self.settings.loss, self.wrapper.model.config.get_text_config().vocab_size, self.device)
        self.gradients = GradientAccumulator(self.wrapper, self.settings.router_aux_loss, self.settings.loss)
        if self.settings.show_layout:
            say(describe_layout(self.wrapper, self.strategy.ranks))
        if not self.holder.resumed:
            require_learnable(self.wrapper, self.data.prepared.train)
        self.strategy.ranks.run_on_rank0(self.source.read_ahead)
        _ = self.packer  # runs the packing check now, on every rank
        for logger in self.loggers:
            logger.log_hyperparams(as_plain(as_keywords(self.settings, self.data.settings, self.strategy.settings)))
        if self.schedule.warmup_steps > self.data.steps:
            warn(f"--warmup-steps {self.schedule.warmup_steps} outlasts the run's {self.data.steps} steps")
        self.train()  # `from_pretrained` leaves a model in eval mode, and so would Lightning
        if self.settings.router_aux_loss:  # so that a model which has none is refused before any validation
            self.gradients.compute([dummy_microbatch()], 1)
        saved = self.holder.resumed
        acceleration.compile_if_due(self, saved.chosen.get("compile") if saved else None)
        if saved and (changes := record_of(self).changes_since(saved)):
            say(f"Changed since the checkpoint: {'; '.join(changes)}.")

    def training_step(self, step: Step, batch_idx: int = 0) -> None:
        """One optimizer step: the gradient of all its examples over all ranks, and then the update."""
        train_step(self, step)

    def validation_step(self, dataset: TokenizedDataset, batch_idx: int = 0) -> dict[str, Any]:
        """The one batch is the whole data set. Callbacks get the metrics as `outputs`, with the `answers`."""
        assert self.evaluator is not None
        with waiting_for("validating"):
            self.last_evaluation = replace(self.evaluator, dataset=dataset).run(self.validation_generator)
        metrics: dict[str, Any] = self.last_evaluation.validation_metrics()
        if self.trainer.state.fn == "fit":
            self.record(**metrics)
        else:  # `Trainer.validate` returns what is logged
            self.evaluator.warn()
            self.log_dict({name: float(value) for name, value in metrics.items()}, batch_size=1, sync_dist=True)
        return metrics | {"answers": [prediction.as_row() for prediction in self.last_evaluation.predictions]}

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

    @marks_its_run
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        optimizer = self.trainer.optimizers[0] if "optimizer_states" in checkpoint else None
        if optimizer and updates.is_own(self):
            checkpoint["own_optimizer"] = own_optimizer.describe(self.wrapper, optimizer)
        checkpoint["record"] = record_of(self)
        checkpoint["live_state"] = self.live_state(self.wrapper, optimizer)

    def live_state(self, wrapper: ModelWrapper, optimizer: torch.optim.Optimizer | None) -> LiveState:
        settings = {"module": as_plain(as_keywords(self.settings)), "data": as_plain(as_keywords(self.data.settings))}
        return LiveState(
            wrapper=wrapper,
            optimizer=optimizer,
            tokenizer=self.data.encoder.tokenizer,
            prompt_format=self.data.prompt_format,
            model_settings=settings["module"] | self.choices | {"lr": self.schedule.lr},
            run_config=self.run_config or json.dumps(settings, indent=1),
        )

    @marks_its_run
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.trainer.state.fn != "fit":
            return
        folder = checkpoint["folder"]
        saved = self.holder.go_on_with(RunRecord.of_checkpoint(folder), self.strategy.ranks)
        self.data.prepare_for(self.source, saved)
        now = record_of(self)
        now.require_same_run(saved, folder)
        if checkpoint["global_step"] > self.data.steps:
            raise InputError(f"{folder} is past this run's last step, {self.data.steps}; raise --max-steps or --epochs")
        adapter = self.wrapper.adapter
        if adapter and self.holder.loaded is None:
            if assembly.AdapterPlan(adapter.tokens, adapter.note.rounds_base) != self.holder.adapter_plan:
                self.holder.place(self)
            assembly.require_quantized_base(
                self.wrapper, SavedAdapter.open(folder / layout.ADAPTER), self.strategy.ranks
            )
        self.skipped_in_a_row = saved.position["skipped_in_a_row"]
        if now.values(LAYOUT) == saved.values(LAYOUT):  # then the same choices give the same bits
            self.oom_micro_batch_tokens = saved.position.get("oom_micro_batch_tokens")
            self._build(saved.values(CHOICES))
        if self.loss_scale and saved.position.get("loss_scale"):
            self.loss_scale = LossScale(**saved.position["loss_scale"])

    @waiting_for("loading the model")
    def _build(self, recorded: dict[str, Any]) -> None:
        """Resolve the automatic settings, with those `recorded` by a checkpoint first, and load the model for them."""
        strategy, loaded_precision = self.strategy, self.choices.get("precision")
        self.choices = auto_settings.resolve_auto_settings(self.settings, recorded, strategy.parallel, strategy.ranks)
        if recorded and self.choices["micro_batch_tokens"] == self.oom_micro_batch_tokens:
            # The flag that ran out of memory is given again, so the size that the run went on with stays.
            self.choices["micro_batch_tokens"] = recorded["micro_batch_tokens"]
        elif recorded and self.choices["micro_batch_tokens"] != recorded["micro_batch_tokens"]:
            self.oom_micro_batch_tokens = None  # the user has chosen anew
        run = (*self.holder.for_estimate(), self.data, strategy, self.choices)
        self.choices["micro_batch_tokens"] = tokens = micro_batch_tokens_that_fit(*run)
        self._packer = self._generator = None
        self.loss_scale = LossScale() if self.choices["precision"] == "fp16" else None
        if self.choices["precision"] != loaded_precision or not self.holder.is_placed(self):
            self.holder.place(self)
        auto_settings.spend_memory(self.wrapper, self.settings, tokens, partial(can_keep_gathered, *run))
