"""One fit or validation of a model on its data. It is put together once, in this order:

the checkpoint's record, if it resumes -> the data -> the plan -> the model -> the checks on it
"""

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from sftlib.checkpoint import atomic, layout
from sftlib.checkpoint.export import export
from sftlib.checkpoint.record import CHOICES, RunRecord
from sftlib.checkpoint.store import Manifest, has_foreign_work
from sftlib.checkpoint.verify import sample_of
from sftlib.checkpoint.writer import CheckpointWriter, LiveState
from sftlib.console import counted, say, waiting_for, warn
from sftlib.data.batching.tree import dummy_microbatch
from sftlib.distributed.parallel_layout import ParallelLayout
from sftlib.distributed.ranks import Ranks
from sftlib.engine import planning
from sftlib.engine.compiling import with_compiling
from sftlib.engine.engine import TrainEngine
from sftlib.engine.gradients import LossScale
from sftlib.engine.memory.estimate import Estimator
from sftlib.engine.memory.fit import MemoryCheck
from sftlib.engine.objective import Objective, check_user_loss
from sftlib.engine.preferences import Pairs, Preferences, Reference
from sftlib.errors import InputError
from sftlib.generation.generator import stop_tokens
from sftlib.model import assembly
from sftlib.model.adapter_files import SavedAdapter
from sftlib.model.new_tokens import require_learnable
from sftlib.model.plan import EACH_ALONE, Choices, ExecutionPlan
from sftlib.model.sharding import describe_layout
from sftlib.model.wrapper import ModelWrapper
from sftlib.optim.schedule import Schedule
from sftlib.reporting.model_card import Usage, model_card
from sftlib.settings.fields import as_flag, as_keywords, as_plain
from sftlib.settings.model import StrategySettings
from sftlib.training.data import RunData
from sftlib.training.description import adapter_identity, data_choices, fingerprint, flat_config, planned_record
from sftlib.training.holder import ModelHolder
from sftlib.training.teacher import Distillation
from sftlib.training.validation import History, Validation

# Nodes may have these in different places, or different numbers of cores.
_OF_EACH_NODE = (
    *("model", "base_model", "init_adapter", "teacher"),
    *("data", "val_data", "chat_template", "labels", "threads"),
)


@dataclass(frozen=True)
class Placement:
    """The processes and devices that a strategy has set up."""

    strategy: str
    settings: StrategySettings
    parallel: ParallelLayout
    ranks: Ranks

    @property
    def accelerator(self) -> str:
        """As --accelerator spells it."""
        return "gpu" if self.parallel.device.type == "cuda" else self.parallel.device.type

    def as_recorded(self) -> dict[str, Any]:
        return {"strategy": self.strategy, "ranks": self.ranks.size, "accelerator": self.accelerator}


@dataclass(frozen=True)
class Resumed:
    """The checkpoint that a fit goes on from."""

    folder: Path
    step: int
    record: RunRecord
    history: History


class Fit:
    """Making one prepares the data and refuses what it can. `load` then places the model, and `check` tries it.

    Every rank must make the same calls. `interval` and `is_training` are as for `Validation`.
    """

    wrapper: ModelWrapper  # from `load` on
    engine: TrainEngine

    def __init__(
        self,
        holder: ModelHolder,
        data: RunData,
        placement: Placement,
        resumed: Resumed | None,
        interval: object,
        is_training: bool,
    ) -> None:
        if resumed:
            resumed = replace(resumed, record=holder.go_on_with(resumed.record, placement.ranks))
        self.holder, self.data, self.placement, self.resumed = holder, data, placement, resumed
        self.settings, self.ranks, self.is_training = holder.settings, placement.ranks, is_training
        self.saved = resumed.record if resumed else None
        self.optimizer: torch.optim.Optimizer | None = None
        self.has_user_optimizer = False  # or a schedule of the user's
        self._earlier = self._earlier_choices()
        self._is_checked = False

        holder.prepare(data, placement.parallel, self.saved)
        self._require_ranks_agree()
        if resumed:
            planned_record(holder, data).require_same_run(resumed.record, resumed.folder)
        if resumed and resumed.step > data.steps:
            raise InputError(
                f"{resumed.folder} is past this run's last step, {data.steps}; raise --max-steps or --epochs"
            )
        history = resumed.history if resumed else History()
        self.reference = None
        self.steps_to_score = data.steps if is_training else 0  # whose preference pairs it needs
        if data.prepared.train.has_preferences:
            if is_training or holder.reference is None:
                holder.reference = Reference(self.settings.dpo_beta)
            self.reference = holder.reference
        self.validation = Validation(data, self.settings, history, interval, is_training, self.reference)

    @waiting_for("loading the model")
    def load(self, swap_layers: Callable[[ModelWrapper], None]) -> None:
        """Make the plan, and place the model for it. `swap_layers` applies --model-accelerator."""
        holder, settings, parallel = self.holder, self.settings, self.placement.parallel
        plan = self._keeping_oom_size(planning.first_plan(settings, self._earlier, parallel, self.ranks))
        estimator = Estimator(holder.source, holder.teacher.source if holder.teacher else None)
        memory = MemoryCheck.of(settings, estimator, self.data.step_source, parallel, self.ranks, plan.precision)
        plan = replace(plan, micro_batch_tokens=memory.micro_batch_tokens(plan.micro_batch_tokens or None))

        if not holder.is_placed_for(plan.precision, self.saved):
            holder.place(self.data, parallel, self.ranks, plan.precision, self.saved, swap_layers)
        self.wrapper = holder.current()
        if self.is_training:
            self.wrapper.train()  # `from_pretrained` leaves a model in eval mode, and so would Lightning
        plan = planning.spending_memory(plan, self.wrapper, settings, memory.can_keep_gathered)
        self.engine = TrainEngine(self._objective(), plan, self.data.step_source, settings.grad_clip, self.ranks)
        if self.resumed:
            self._go_on_from(self.resumed)

    def _objective(self) -> Objective:
        teacher, train = self.holder.teacher, self.data.prepared.train
        if self.reference:
            return Preferences(self.wrapper, self.settings, train, self.reference, self.ranks)
        if teacher and self.is_training:
            teacher.read_fingerprint(self.ranks)
            if self.data.prepared.val and not self.resumed:
                teacher.warn_if_trained_on(self.data.prepared.val)
            loaded = teacher.load(self.wrapper, len(train.encoder.tokenizer), self.ranks)
            return Distillation(self.wrapper, self.settings, loaded)
        return Objective(self.wrapper, self.settings)

    def take_reference(self, stored: dict[str, torch.Tensor]) -> None:
        """From a checkpoint, before its weights replace those that any new pairs must be scored with."""
        if self.reference is None:
            return
        self.reference.restore(stored)
        if self._unscored(self.reference):
            self.check_packing()

    def _unscored(self, reference: Reference) -> list[Pairs]:
        """The batches that lack a lead, as they will be run, so that a pair shares its text and rounds alike."""
        val, source = self.data.prepared.val, self.data.step_source
        steps = min(self.steps_to_score, source.steps_to_see_all)
        batches = [(val, val.by_group)] if val and val.has_preferences else []
        batches += [(source.dataset, source.indices(step)) for step in range(steps)]
        return [batch for batch in batches if len(reference.missing(*batch))]

    def _earlier_choices(self) -> Choices:
        """On the same layout, the same choices give the same bits. A model that is placed keeps its precision."""
        layout_now, placed = self.placement.as_recorded(), self.holder.wrapper
        compiled = self.saved.chosen.get("compile") if self.saved else None
        if self.saved and self.saved.values(layout_now) == layout_now:
            return Choices(**self.saved.values(CHOICES), compile=compiled)
        return Choices(precision=placed.precision if placed else None, compile=compiled)

    def _keeping_oom_size(self, plan: ExecutionPlan) -> ExecutionPlan:
        """If the flag that ran out of memory is given again, the size that the run went on with stays."""
        size = self._earlier.micro_batch_tokens
        oom_size = self.saved.position.get("oom_micro_batch_tokens") if self.saved else None
        if size and plan.micro_batch_tokens in (size, oom_size):
            return replace(plan, micro_batch_tokens=size, oom_micro_batch_tokens=oom_size)
        return plan

    def _go_on_from(self, resumed: Resumed) -> None:
        """Compare the loaded model too, and take the engine's state. The tensors are the strategy's to restore."""
        engine, position = self.engine, resumed.record.position
        engine.steps_done, engine.skipped_in_a_row = resumed.step, position["skipped_in_a_row"]
        if engine.loss_scale and position.get("loss_scale"):
            engine.loss_scale = LossScale(**position["loss_scale"])
        self.record().require_same_run(resumed.record, resumed.folder)
        if self.wrapper.adapter and self.holder.loaded is None:
            adapter = SavedAdapter.open(resumed.folder / layout.ADAPTER)
            assembly.require_quantized_base(self.wrapper, adapter, self.ranks)

    def _require_ranks_agree(self) -> None:
        values = as_plain(as_keywords(self.settings, self.data.settings, self.placement.settings))
        own = {as_flag(name): value for name, value in values.items() if name not in _OF_EACH_NODE}
        prepared = self.data.prepared
        own["the training data's fingerprint"] = prepared.train.fingerprint[:16]
        own["the validation data's fingerprint"] = prepared.val and prepared.val.fingerprint[:16]
        own["the model config's fingerprint"] = fingerprint(flat_config(self.holder.source.config))
        require_same_on_all(own, self.ranks)

    def check(self) -> None:
        """Finish the plan by trying it on the model, once the user's hooks have had their chance to change that."""
        if self._is_checked:
            return
        self._is_checked = True
        engine, settings = self.engine, self.settings
        self._require_trainable()
        self.check_packing()
        engine.start()
        if settings.router_aux_loss:  # so that a model which has none is refused before any validation
            engine.gradients.compute(engine.plan, [dummy_microbatch()], 1)
        engine.plan = with_compiling(engine, settings, self._earlier.compile)
        if self.saved and (changes := self.record().changes_since(self.saved)):
            say(f"Changed since the checkpoint: {'; '.join(changes)}.")

    def check_packing(self) -> None:
        """The part of `check` that a validation needs too."""
        engine, objective, prepared = self.engine, self.engine.objective, self.data.prepared
        if engine.plan.packer is not EACH_ALONE:  # the default, which the check never leaves
            return
        datasets = [dataset for dataset in (prepared.train, prepared.val) if dataset]
        earlier, teacher = self._earlier.packing, getattr(objective, "teacher", None)
        engine.plan = planning.with_packing(
            engine.plan, self.wrapper, self.settings, earlier, datasets, self.ranks, teacher
        )
        if isinstance(objective, Preferences):
            objective.complete_reference(engine.plan, self._unscored(objective.reference))

    def _require_trainable(self) -> None:
        wrapper, settings = self.wrapper, self.settings
        if settings.loss:
            check_user_loss(settings.loss, wrapper.model.config.get_text_config().vocab_size, wrapper.parallel.device)
        if settings.show_layout:
            say(describe_layout(wrapper, self.ranks))
        if not self.resumed:
            require_learnable(wrapper, self.data.prepared.train)
        self.ranks.run_on_rank0(self.holder.source.read_ahead)
        if self.schedule.warmup_steps > self.data.steps:
            warn(f"--warmup-steps {self.schedule.warmup_steps} outlasts the run's {self.data.steps} steps")

    @property
    def schedule(self) -> Schedule:
        """A run that began at the default rate keeps that rate, whatever the default has become."""
        settings = self.settings
        if settings.lr is None and self.saved and self.saved.settings.get("lr") is None:
            settings = replace(settings, lr=self.saved.chosen.get("lr"))
        return Schedule.of(settings, self.wrapper, self.data.steps, is_dpo=self.reference is not None)

    def summary(self) -> list[str]:
        """The model, the steps and the hardware, with each automatic setting as it was resolved."""
        wrapper, settings, schedule, plan = self.wrapper, self.settings, self.schedule, self.engine.plan
        parameters = sum(parameter.numel() for parameter in wrapper.parameters())
        model = f"Model: {self.holder.source.name}, {parameters:,} parameters"
        if adapter := wrapper.adapter:
            trainable = sum(parameter.numel() for parameter in wrapper.trainable().values())
            config = adapter.config
            method = f"LoRA rank {config.r}" if config.peft_type == "LORA" else type(config).__name__
            model += f", of which {trainable:,} train ({method})"
        if wrapper.grid:
            model += f", through 4-bit rounding to {wrapper.grid}"
        if self.reference:
            model += f", by DPO with beta {settings.dpo_beta:g}"
        if settings.teacher:
            model += f", taught by {settings.teacher} at a weight of {settings.teacher_weight:g}"
        lr = f"{schedule.lr:g}"
        if settings.lr is None:
            lr += " (the default for this model)"
        return [
            model,
            f"Steps: {schedule.steps:,}, at {self.data.settings.global_batch_size} examples a step; "
            f"{settings.optimizer} at {lr}, "
            f"{schedule.lr_schedule} after {counted(schedule.warmup_steps, 'step')} of warm-up",
            f"Compute: {self.placement.strategy} on {self.ranks.size} {wrapper.parallel.device.type} rank(s), "
            f"{plan.threads} thread(s) each, {plan.precision}",
        ]

    @cached_property
    def _planned(self) -> RunRecord:
        """It is first read once the model is loaded, and so has the base's fingerprint."""
        return planned_record(self.holder, self.data)

    def record(self) -> RunRecord:
        """What a checkpoint of this step records."""
        data, engine, evaluator = self.data, self.engine, self.validation.evaluator
        planned = self._planned
        identity = planned.identity | adapter_identity(self.wrapper)
        if self.holder.frozen:
            identity["frozen"] = fingerprint(self.holder.frozen)
        chosen = asdict(self.schedule) | data.reused_flags | data_choices(data)
        chosen |= self.placement.as_recorded() | asdict(engine.plan.choices())
        chosen |= {"revision": self.holder.base.revision, "loss": as_plain(self.settings.loss)}
        if self.reference:
            chosen["reference"] = self.holder.start()
        if evaluator and evaluator.prompts:
            chosen["max_new_tokens"] = evaluator.max_new_tokens
        if adapter := self.wrapper.adapter:
            chosen["lora_dropout"] = getattr(adapter.config, "lora_dropout", 0.0)
            chosen |= {"lora_tokens": adapter.tokens, "rounds_base": adapter.note.rounds_base}
        chosen = {name: value for name, value in chosen.items() if value not in (None, []) or name in data.reused_flags}
        position = {
            "lr": float(self.optimizer.param_groups[0]["lr"]) if self.optimizer else None,
            "examples": fingerprint(data.step_source.indices(engine.steps_done).tolist()),
            "skipped_in_a_row": engine.skipped_in_a_row,
            "loss_scale": asdict(engine.loss_scale) if engine.loss_scale else None,
            "oom_micro_batch_tokens": engine.plan.oom_micro_batch_tokens,
        }
        return replace(
            planned,
            settings=planned.settings | as_plain(as_keywords(self.placement.settings)),
            chosen=chosen,
            identity=identity,
            model_config=flat_config(self.wrapper.model.config),
            position=position,
        )

    def live_state(self, run_config: str | None, with_optimizer: bool) -> LiveState:
        """What a checkpoint is written from. `run_config` is JSON for it to keep, by default the settings."""
        settings = {"module": as_plain(as_keywords(self.settings)), "data": as_plain(as_keywords(self.data.settings))}
        return LiveState(
            wrapper=self.wrapper,
            optimizer=self.optimizer if with_optimizer else None,
            tokenizer=self.data.encoder.tokenizer,
            prompt_format=self.data.prompt_format,
            model_settings=settings["module"] | asdict(self.engine.plan.choices()) | {"lr": self.schedule.lr},
            run_config=run_config or json.dumps(settings, indent=1),
        )

    def card(self, record: RunRecord, rows: list[dict[str, Any]], step: int) -> str:
        adapter = self.wrapper.adapter
        usage = Usage.of(
            self.data.encoder,
            self.data.prompt_format,
            stops=stop_tokens(self.wrapper, self.data.encoder),
            is_adapter=adapter is not None,
            plain_rank=adapter and adapter.plain_rank,
            trust_remote_code=self.settings.trust_remote_code,
            whole_class=adapter and adapter.renaming.whole_class,
        )
        if self.has_user_optimizer:  # then the settings do not say how it was trained
            replaced = dict.fromkeys(("lr", "lr_schedule", "warmup_steps", "weight_decay"))
            optimizer = type(self.optimizer).__name__
            record = replace(record, chosen=record.chosen | replaced | {"optimizer": optimizer})
        return model_card(record, rows, usage, step)

    def save_pretrained(self, folder: Path) -> None:
        """Write what a finished run's final/ holds, by way of a checkpoint with no optimizer."""
        wrapper = self.holder.current()
        folder = self.ranks.gather(folder.absolute())[0]
        self.ranks.run_on_rank0(lambda: _require_free(folder))
        if wrapper.parallel.all_ranks < self.ranks.size:  # a model that has been handed back is whole on every rank
            self.ranks.run_on_rank0(lambda: self._export(wrapper, folder, Ranks()))
        else:
            self._export(wrapper, folder, self.ranks)

    def _export(self, wrapper: ModelWrapper, folder: Path, ranks: Ranks) -> None:
        step, prepared = self.engine.steps_done, self.data.prepared
        state = replace(self.live_state(None, with_optimizer=False), wrapper=wrapper)
        with ExitStack() as stack:
            weights = ranks.run_on_rank0(lambda: stack.enter_context(atomic.scratch(folder))) / "checkpoint"
            CheckpointWriter(ranks).save(weights, state, {}, Manifest(kind="checkpoint", step=step))
            card = self.card(self.record(), self.validation.rows, step)
            export(weights, folder, wrapper, ranks, card=card, sample=sample_of(prepared.val or prepared.train))


def _require_free(folder: Path) -> None:
    """An export replaces its whole folder, so that may only be an earlier export that nobody has added to."""
    if folder.name == layout.FINAL and (folder.parent / layout.RUN_INFO).exists():
        raise InputError(f"{folder} is a run's finished model, which saving would replace; choose a new folder")
    if not folder.exists() or atomic.is_empty(folder):
        return
    if folder.is_file() or has_foreign_work(folder) or layout.is_checkpoint(folder):
        raise InputError(f"{folder} exists and holds files that saving would replace; choose a new folder")


def require_same_on_all(own: dict[str, Any], ranks: Ranks) -> None:
    """`own` has this rank's values, by the names that a message gives them. Every rank must call this."""
    first, *others = ranks.gather(own)
    for rank, theirs in enumerate(others, 1):
        for name, value in first.items():
            if value != theirs.get(name):
                raise InputError(
                    f"the ranks disagree: {name} is {value} on rank 0 and {theirs.get(name)} on rank {rank}; "
                    "start every node with the same command, model and data"
                )
