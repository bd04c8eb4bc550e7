"""Where a module's model comes from, and what becomes of it from one fit to the next.

given as    at the start of a fit                    at its end
a name      loaded, once; later fits go on with it   it stays placed
an object   borrowed, as the user has left it        handed back, with the trained weights
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from sftlib.checkpoint.locate import find_model, require_whole_weights
from sftlib.checkpoint.record import RunRecord
from sftlib.console import note
from sftlib.distributed.parallel_layout import ParallelLayout
from sftlib.distributed.ranks import Ranks
from sftlib.engine.preferences import Reference, require_plain_loss
from sftlib.errors import InputError
from sftlib.model import assembly, borrowed, fingerprints, linear_layers
from sftlib.model.borrowed import Borrowed
from sftlib.model.loading import grow_embeddings, must_grow
from sftlib.model.new_tokens import unseen_tokens
from sftlib.model.source import ModelSource, is_peft_model, source_of_loaded
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.fields import as_flag, part_of
from sftlib.settings.model import ModelSettings, Precision
from sftlib.settings.run import ModuleSettings
from sftlib.training.data import RunData
from sftlib.training.teacher import Teacher

_FOR_LOADING = ("base_model", "revision", "attn_implementation", "init_adapter", "load_in_4bit")
_FOR_A_NEW_ADAPTER = ("lora_r", "lora_alpha", "lora_dropout", "lora_targets")


class Base(NamedTuple):
    """The model that a run began from."""

    name: str | None  # a hub id or an absolute path
    revision: str | None
    fingerprint: str | None  # of its files; None for a loaded model, and until they have been read


class ModelHolder:
    """It is no `nn.Module`, so that a loaded model does not become the module's child a second time."""

    def __init__(self, settings: ModuleSettings) -> None:
        self.loaded = None if isinstance(settings.model, str) else settings.model
        self.wrapper: ModelWrapper | None = None  # while the model is placed on its devices
        self.frozen: object = None  # what a resume compares of a loaded model's frozen weights
        self.reference: Reference | None = None  # of the last fit on preference pairs
        self._base: Base | None = None
        self._tokenizer = settings.tokenizer
        self._source: ModelSource | None = None
        self._borrowed: Borrowed | None = None
        self._data: RunData | None = None  # of the last fit
        if self.loaded is not None:
            _refuse_idle_settings(settings)
            settings = replace(settings, model=self.loaded.name_or_path or type(self.loaded).__name__)
        self.settings = replace(settings, tokenizer=None)

    @property
    def source(self) -> ModelSource:
        if self._source is None:
            settings = part_of(self.settings, ModelSettings)
            if self.loaded is None:
                found = find_model(settings, self.settings.init_adapter)
            else:
                found = source_of_loaded(self.loaded, settings)
            self._source = replace(found, own_tokenizer=self._tokenizer)
        return self._source

    @cached_property
    def teacher(self) -> Teacher | None:
        return Teacher.find(self.settings.teacher, self.settings) if self.settings.teacher else None

    @property
    def base(self) -> Base:
        return self._base or Base(self.source.lasting_name, self.source.settings.revision, None)

    def start(self) -> dict[str, str | None]:
        """The settings that load the model as the run began. They are empty for one that was given loaded."""
        if self.loaded is not None:
            return {}
        base, adapter = self.base, self.source.adapter
        if adapter:
            return {"model": str(adapter.folder.resolve()), "base_model": base.name, "revision": base.revision}
        return {"model": base.name, "revision": base.revision}

    def read_base(self, ranks: Ranks) -> None:
        """Take the fingerprint of the base's files, once. Every rank must call this."""
        if self._base is None and self.loaded is None:
            self._base = self.base._replace(fingerprint=fingerprints.of_files(self.source.settings, ranks))

    def go_on_with(self, saved: RunRecord, ranks: Ranks) -> RunRecord:
        """Gives the record of the run that is resumed, with its base's fingerprint if that can be had."""
        checkpoint = self.source.checkpoint
        if checkpoint and RunRecord.of_checkpoint(checkpoint).identity == saved.identity:
            # It is one of the run's own, as after `load_from_checkpoint`, and so no other base.
            self._base = Base(saved.base, saved.chosen.get("revision"), saved.identity.get("base"))
        self.read_base(ranks)
        if self.teacher:
            self.teacher.read_fingerprint(ranks)
        has_moved = self.base.fingerprint and saved.base not in (None, self.base.name)
        if "base" in saved.identity or not all(ranks.gather(bool(has_moved) and Path(str(saved.base)).is_dir())):
            return saved
        fingerprint = fingerprints.of_files(ModelSettings(str(saved.base)), ranks)  # format 1 stored none
        return replace(saved, identity=saved.identity | {"base": fingerprint}) if fingerprint else saved

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """One that is handed out is the one that trains, so that a change to it takes effect."""
        if self._data is not None:
            return self._data.encoder.tokenizer
        if self._tokenizer is None:
            self._tokenizer = self.source.tokenizer()
            self._source = replace(self.source, own_tokenizer=self._tokenizer)
        return self._tokenizer

    def prepare(self, data: RunData, parallel: ParallelLayout, resumed: RunRecord | None) -> None:
        """Refuse what cannot run, and prepare the data. This is outside any collective, as one rank may take long."""
        if self._data not in (None, data):  # the weights know the tokens that the last fit added
            self._tokenizer = self.tokenizer()
            self._source = replace(self.source, own_tokenizer=self._tokenizer)
        if self.wrapper:
            _require_same_layout(self.wrapper.parallel, parallel)
            _refuse_foreign_adapter(self.wrapper)
        elif self.loaded is not None:
            self._take_as_it_is_now(data, parallel, resumed)
        assembly.require_possible(self.source, self.settings, sharded=parallel.sharded)
        _require_one_kind_of_layer(self.settings, parallel)
        data.prepare_for(self.source, resumed)
        self._data = data
        self.require_objective(data)
        if self.wrapper:
            _fit_vocabulary(self.wrapper, len(data.encoder.tokenizer))

    def require_objective(self, data: RunData) -> None:
        """Refuse the settings of a loss that this data cannot have."""
        if data.prepared.train.has_preferences:
            require_plain_loss(self.settings)
        elif self.settings.dpo_beta != ModuleSettings.dpo_beta:
            raise InputError("--dpo-beta applies only to rows with a chosen and a rejected reply; drop it")
        if self.teacher:
            self.teacher.require_fit_for(data.prepared.train)

    def _take_as_it_is_now(self, data: RunData, parallel: ParallelLayout, resumed: RunRecord | None) -> None:
        if parallel.tensor_ranks > 1:
            raise InputError("--tensor-parallel splits a model as it loads; give the model's name, or drop it")
        if self.settings.lora_r and not is_peft_model(self.loaded):
            data.prepare_for(self.source, resumed)
            if resumed:
                plan = _adapter_plan(resumed)
            else:
                plan = assembly.AdapterPlan(unseen_tokens(self.source.loaded, data.prepared.train), rounds_base=False)
            with_adapter = assembly.import_lora().with_adapter
            self.loaded = with_adapter(self.loaded, plan.applied_to(self.settings), data.settings.seed, plan.tokens)
        if self.settings.qat4 and is_peft_model(self.loaded):
            raise InputError("--qat4 with an adapter needs the base as it is published; give the model's name")
        if self._source and (self._source.loaded is not self.loaded or self._source.dtype != self.loaded.dtype):
            self._source = None

    def is_placed_for(self, precision: Precision, resumed: RunRecord | None) -> bool:
        """Whether the model can stay as it is. A checkpoint may have another precision or adapter."""
        if self.wrapper is None or self.wrapper.precision != precision:
            return False
        adapter = self.wrapper.adapter
        if not (resumed and adapter) or self.loaded is not None:
            return True
        placed = assembly.AdapterPlan(adapter.tokens, adapter.note.rounds_base, adapter.config.lora_alpha)
        return placed == _adapter_plan(resumed)

    def place(
        self,
        data: RunData,
        parallel: ParallelLayout,
        ranks: Ranks,
        precision: Precision,
        resumed: RunRecord | None,
        swap_layers: Callable[[ModelWrapper], None],
    ) -> None:
        """Load or borrow the model, as `wrapper`. Every rank must call this."""
        settings = self.settings
        self.give_back()
        self.wrapper = None  # so that two are never held
        if self.loaded is None:
            note(f"Loading the weights of {self.source.name}.")
            require_whole_weights(self.source, ranks)
            adapter = _adapter_plan(resumed) if resumed else None
            wrapper = assembly.for_training(
                self.source, settings, data.prepared.train, parallel, precision, data.settings.seed, ranks, adapter
            )
            self.read_base(ranks)
        else:
            self._borrowed = Borrowed(self.source, parallel, precision, len(data.encoder.tokenizer), settings.grid)
            wrapper, self.frozen = self._borrowed.wrapper, self._borrowed.frozen
        self.wrapper = wrapper
        if settings.activation_checkpointing:
            wrapper.enable_activation_checkpointing()
        if settings.model_accelerator:
            swap_layers(wrapper)
        elif settings.fp8_autocast:
            linear_layers.use_torchao_fp8(wrapper)

    def give_back(self) -> ModelWrapper | None:
        """Hand a borrowed model back. Gives what a later checkpoint is saved from, or None if it was not borrowed."""
        if self._borrowed is None:
            return None
        returned = self._borrowed.give_back()
        self._borrowed = self.wrapper = None
        return returned

    def current(self) -> ModelWrapper:
        """The model as it is now, to save or to prompt."""
        if self.wrapper:
            _refuse_foreign_adapter(self.wrapper)
            return self.wrapper
        wrapper = borrowed.where_it_is(self.source)
        wrapper.grid = self.settings.grid
        return wrapper


def _adapter_plan(resumed: RunRecord) -> assembly.AdapterPlan:
    alpha = resumed.identity.get("lora_alpha")
    return assembly.AdapterPlan(
        tokens=resumed.chosen.get("lora_tokens", []),
        rounds_base=resumed.chosen.get("rounds_base", False),
        alpha=alpha if isinstance(alpha, int | float) else None,
        adapts_experts="experts" in re.split("[, ]", str(resumed.identity.get("lora_targets"))),
    )


def _refuse_idle_settings(settings: ModuleSettings) -> None:
    for name in _FOR_LOADING:
        if getattr(settings, name):
            raise InputError(f"{as_flag(name)} applies as a model loads, and this one is loaded; load it so yourself")
    for name in _FOR_A_NEW_ADAPTER if is_peft_model(settings.model) else ():
        if getattr(settings, name):
            raise InputError(f"{as_flag(name)} is for a new adapter, and the PeftModel has one; set it in its config")


def _require_one_kind_of_layer(settings: ModuleSettings, parallel: ParallelLayout) -> None:
    flag = settings.linear_layers_flag
    others = {
        "--qat4": settings.qat4,
        "--load-in-4bit": settings.load_in_4bit,
        "--tensor-parallel": parallel.tensor_ranks > 1,
    }
    for other, is_given in others.items():
        if flag and is_given:
            raise InputError(f"{flag} and {other} both take over the linear layers; drop one")
    if settings.fp8_autocast and not settings.model_accelerator:
        linear_layers.require_torchao()


def _refuse_foreign_adapter(wrapper: ModelWrapper) -> None:
    if not wrapper.adapter and getattr(wrapper.model, "peft_config", None):
        raise InputError("PEFT's layers were put into the module's model; give the PeftModel to a new CausalLMModule")


def _require_same_layout(placed: ParallelLayout, wanted: ParallelLayout) -> None:
    then, now = (
        (layout.device, layout.sharded, layout.offloaded, layout.all_ranks, layout.shard_ranks, layout.tensor_ranks)
        for layout in (placed, wanted)
    )
    if then != now:
        raise InputError(
            "the module's model is placed for another strategy; call save_pretrained, and give that folder to a new "
            "CausalLMModule"
        )


def _fit_vocabulary(wrapper: ModelWrapper, vocabulary: int) -> None:
    if not must_grow(wrapper.model, vocabulary):
        return
    if wrapper.adapter or wrapper.parallel.sharded or wrapper.parallel.tensor_ranks > 1:
        raise InputError(
            "this data's chat template adds tokens, and the embeddings of a model that is sharded or has an adapter "
            "cannot grow; use that template from the first fit on"
        )
    grow_embeddings(wrapper.model, vocabulary)
