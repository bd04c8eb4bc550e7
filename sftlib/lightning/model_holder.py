"""Where a module's model comes from, and what becomes of it from one fit to the next.

given as    at the start of a fit                    at its end
a name      loaded, once; later fits go on with it   it stays placed
an object   borrowed, as the user has left it        handed back, with the trained weights
"""

import copy
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sftlib.checkpoint.locate import find_model
from sftlib.checkpoint.record import RunRecord
from sftlib.console import say
from sftlib.distributed.ranks import Ranks
from sftlib.engine.memory.estimate import Estimator
from sftlib.errors import InputError
from sftlib.inference import InMemory
from sftlib.lightning import acceleration
from sftlib.model import assembly, borrowed, fingerprints
from sftlib.model.borrowed import Borrowed, Returned
from sftlib.model.loading import grow_embeddings, must_grow
from sftlib.model.new_tokens import unseen_tokens
from sftlib.model.source import ModelSource, is_peft_model, source_of_loaded
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.fields import as_flag, part_of
from sftlib.settings.model import ModelSettings
from sftlib.settings.module import ModuleSettings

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
        self.frozen: Any = None  # what a resume compares of a loaded model's frozen weights
        self.resumed: RunRecord | None = None  # of the run that it goes on with, once that is known
        self._base: Base | None = None
        self._tokenizer = settings.tokenizer
        self._source: ModelSource | None = None
        self._borrowed: Borrowed | None = None
        self._fitted: Returned | None = None
        self._data: Any = None  # the DataModule that the model is placed for
        self._is_new_data = False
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

    @property
    def base(self) -> Base:
        return self._base or Base(self.source.lasting_name, self.source.settings.revision, None)

    def read_base(self, ranks: Ranks) -> None:
        """Take the fingerprint of the base's files, once. Every rank must call this."""
        if self._base is None and self.loaded is None:
            self._base = self.base._replace(fingerprint=fingerprints.of_files(self.source.settings, ranks))

    def go_on_with(self, saved: RunRecord, ranks: Ranks) -> RunRecord:
        """Gives the record of the run that is resumed, with its base's fingerprint if that can be had."""
        self.resumed = saved
        checkpoint = self.source.checkpoint
        if checkpoint and RunRecord.of_checkpoint(checkpoint).identity == saved.identity:
            # It is one of the run's own, as after `load_from_checkpoint`, and so no other base.
            self._base = Base(saved.base, saved.chosen.get("revision"), saved.identity.get("base"))
        self.read_base(ranks)
        has_moved = self.base.fingerprint and saved.base not in (None, self.base.name)
        if "base" in saved.identity or not all(ranks.gather(bool(has_moved) and Path(str(saved.base)).is_dir())):
            return saved
        fingerprint = fingerprints.of_files(ModelSettings(str(saved.base)), ranks)  # format 1 stored none
        return replace(saved, identity=saved.identity | {"base": fingerprint}) if fingerprint else saved

    @property
    def adapter_plan(self) -> assembly.AdapterPlan | None:
        if self.resumed is None:
            return None
        chosen = self.resumed.chosen
        return assembly.AdapterPlan(chosen.get("lora_tokens", []), chosen.get("rounds_base", False))

    def tokenizer(self) -> Any:
        """One that is handed out is the one that trains, so that a change to it takes effect."""
        if self._data is not None:
            return self._data.encoder.tokenizer
        if self._tokenizer is None:
            self._tokenizer = self.source.tokenizer()
            self._source = replace(self.source, own_tokenizer=self._tokenizer)
        return self._tokenizer

    def start(self, module: Any) -> None:
        """Refuse what cannot run, and prepare the data."""
        data, strategy = module.data, module.strategy
        if module.settings is not self.settings:  # the user has assigned others
            if self._data is not None or not isinstance(module.settings.model, str):
                raise InputError("settings cannot be replaced after a fit; make a new CausalLMModule")
            self.settings, self._source, self._base = module.settings, None, None
        self._is_new_data = data is not self._data
        if self._data is not None and self._is_new_data:  # the weights know the tokens that the last fit added
            self._tokenizer = self.tokenizer()
            self._source = replace(self.source, own_tokenizer=self._tokenizer)
        if self.loaded is None:
            _require_same_layout(module)
            _refuse_foreign_adapter(module)
        else:
            self._take_as_it_is_now(strategy.settings.tensor_parallel, data)
        assembly.require_possible(self.source, self.settings, sharded=strategy.parallel.sharded)
        data.prepare_for(self.source, self.resumed)  # outside any collective, since one rank may encode for a long time
        self._data = data
        if self.loaded is None and self.is_placed(module):
            _fit_vocabulary(module.wrapper, len(data.encoder.tokenizer))

    def _take_as_it_is_now(self, tensor_ranks: int, data: Any) -> None:
        if tensor_ranks > 1:
            raise InputError("--tensor-parallel splits a model as it loads; give the model's name, or drop it")
        if self.settings.lora_r and not is_peft_model(self.loaded):
            data.prepare_for(self.source, self.resumed)
            plan = self.adapter_plan
            tokens = plan.tokens if plan else unseen_tokens(self.loaded, data.prepared.train)
            with_adapter = assembly.import_lora("own_adapter").with_adapter
            self.loaded = with_adapter(self.loaded, self.settings, data.settings.seed, tokens)
        if self.settings.qat4 and is_peft_model(self.loaded):
            raise InputError("--qat4 with an adapter needs the base as it is published; give the model's name")
        if self._source and (self._source.loaded is not self.loaded or self._source.dtype != self.loaded.dtype):
            self._source = None

    def is_placed(self, module: Any) -> bool:
        if self.loaded is not None:
            return self._borrowed is not None
        return "wrapper" in module._modules

    def is_ready(self, module: Any) -> bool:
        """Other data may need another packing, and another size of micro-batch."""
        return self.is_placed(module) and not self._is_new_data

    def for_estimate(self) -> tuple[Estimator, ModuleSettings]:
        """The estimate builds the model from its config, so it can only guess at a loaded one, and refuses nothing."""
        settings = self.settings
        if self.loaded is not None:
            settings = replace(settings, check_memory=False)
        if is_peft_model(self.loaded):
            settings = replace(settings, lora_r=settings.lora_r or 16)
        return Estimator(self.source), settings

    def place(self, module: Any) -> None:
        """Give the module its `wrapper`, in the precision that it has chosen."""
        strategy, encoder, precision = module.strategy, module.data.encoder, module.choices["precision"]
        if self._borrowed:
            self._borrowed.give_back()
        module._modules.pop("wrapper", None)  # so that two are never held
        if self.loaded is None:
            seed = module.data.settings.seed
            say(f"Loading the weights of {self.source.name}.")
            data, ranks = module.data.prepared.train, strategy.ranks
            module.wrapper = assembly.for_training(
                self.source, self.settings, data, strategy.parallel, precision, seed, ranks, self.adapter_plan
            )
            self.read_base(ranks)
            _redirect_saving(module)
        else:
            self._borrowed = Borrowed(
                self.source, strategy.parallel, precision, len(encoder.tokenizer), self.settings.grid
            )
            module.wrapper, self.frozen = self._borrowed.wrapper, self._borrowed.frozen
        acceleration.apply(module.wrapper, self.settings)

    def give_back(self, module: Any, has_failed: bool = False) -> None:
        """After a failure the shards cannot be gathered, as the other ranks may not be there."""
        if self._borrowed is None or (
            has_failed and module.wrapper.parallel.sharded and module.strategy.ranks.size > 1
        ):
            return
        returned, self._borrowed = self._borrowed.give_back(), None
        if module.trainer.state.fn == "fit":  # the optimizer's state goes by these masters, also after a validation
            self._fitted = returned
        module.wrapper = self._fitted or returned
        vars(module).pop("gradients", None)

    def current(self, module: Any) -> ModelWrapper:
        """The model as it is now, to save or to prompt."""
        if self._data is None or (self.loaded is None and not self.is_placed(module)):
            raise InputError("the module has not been fitted, so it has no prompt format yet; call Trainer.fit first")
        if self.is_placed(module):
            _refuse_foreign_adapter(module)
            return module.wrapper
        wrapper = borrowed.where_it_is(self.source)
        wrapper.grid = self.settings.grid
        return wrapper

    def in_memory(self, module: Any) -> InMemory:
        wrapper = self.current(module)
        ranks = module.strategy.ranks if self.is_placed(module) else Ranks()
        source = replace(self.source, own_tokenizer=copy.deepcopy(self.tokenizer()))
        return InMemory(wrapper, source, self._data.prompt_format, ranks)


def _refuse_idle_settings(settings: ModuleSettings) -> None:
    for name in _FOR_LOADING:
        if getattr(settings, name):
            raise InputError(f"{as_flag(name)} applies as a model loads, and this one is loaded; load it so yourself")
    for name in _FOR_A_NEW_ADAPTER if is_peft_model(settings.model) else ():
        if getattr(settings, name):
            raise InputError(f"{as_flag(name)} is for a new adapter, and the PeftModel has one; set it in its config")


def _refuse_foreign_adapter(module: Any) -> None:
    wrapper = module._modules.get("wrapper")
    if wrapper and not wrapper.adapter and getattr(wrapper.model, "peft_config", None):
        raise InputError("PEFT's layers were put into the module's model; give the PeftModel to a new CausalLMModule")


def _require_same_layout(module: Any) -> None:
    if "wrapper" not in module._modules:
        return
    then, now = (
        (layout.device, layout.sharded, layout.offloaded, layout.all_ranks, layout.shard_ranks, layout.tensor_ranks)
        for layout in (module.wrapper.parallel, module.strategy.parallel)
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


def _redirect_saving(module: Any) -> None:
    """transformers' own method would write an adapter's layers under names that nothing loads, or one rank's shards."""
    if not module.wrapper.adapter and not module.wrapper.parallel.sharded:
        return
    save = weakref.WeakMethod(module.save_pretrained)  # or the model would keep the optimizer's state alive

    def save_pretrained(save_directory: Any, **options: Any) -> None:
        method = save()
        if method is None or options:
            raise InputError("this model cannot save itself; call save_pretrained(folder) on its CausalLMModule")
        method(save_directory)

    module.wrapper.model.save_pretrained = save_pretrained
