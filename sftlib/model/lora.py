"""LoRA through peft. Adapters are fp32 and whole on every rank, however their frozen base is sharded."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from sftlib.console import warn
from sftlib.errors import InputError
from sftlib.model import adapter_files, tensor_parallel
from sftlib.model.adapter_files import BaseNote, SavedAdapter
from sftlib.model.adapter_names import PREFIX, Renaming
from sftlib.model.blocks import name_of
from sftlib.model.lora_targets import adapts_head, last_part, target_modules
from sftlib.model.new_tokens import rows_to_train, trained_tokens
from sftlib.model.source import ModelSource
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import ALL_LINEAR, LoraSettings

# Options of peft's that go beyond a plain pair of matrices. Only an adapter from another trainer can have them.
_EXTRAS = ("use_dora", "bias", "modules_to_save", "target_parameters", "lora_bias")


@dataclass(frozen=True)
class Adapter:
    """A live adapter. peft has put its layers into the model itself, so nothing runs through `PeftModel`."""

    peft_model: Any  # the `PeftModel`, kept only to save, load and merge
    note: BaseNote
    frozen: dict[str, Tensor] = field(default_factory=dict)  # what its file holds besides the weights that train
    shared: dict[str, str] = field(default_factory=dict)  # each further name of a weight, with its first
    renaming: Renaming = field(default_factory=Renaming)
    replaced: dict[str, Tensor] = field(default_factory=dict)  # weights of the base that its file has others for

    @property
    def name(self) -> str:
        return self.peft_model.active_adapters[0]

    @property
    def config(self) -> Any:
        return self.peft_model.peft_config[self.name]

    @property
    def layers(self) -> dict[str, Any]:
        """The adapted layers, by their names in the model."""
        modules = self.peft_model.get_base_model().named_modules()
        tuned = {name: module for name, module in modules if isinstance(module, BaseTunerLayer)}
        return {name: module for name, module in tuned.items() if not name.endswith(".token_adapter")}

    @property
    def tokens(self) -> list[int]:
        """Those whose rows of the embedding and the head it trains."""
        return trained_tokens(self.config)

    def as_saved(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The adapter's `weights`, under the names that peft's files use."""
        prefixed = self.frozen | {PREFIX + name: tensor for name, tensor in weights.items()}
        prefixed |= {outer: weights[inner] for outer, inner in self.shared.items()}
        saved = peft.get_peft_model_state_dict(self.peft_model, prefixed, self.name, save_embedding_layers=False)
        return {self.renaming.to_file(name): tensor for name, tensor in (self.replaced | saved).items()}

    def save_config(self, folder: Path) -> None:
        config = copy.deepcopy(self.config)
        config.inference_mode = True
        if self.renaming.paths:
            self.renaming.config_to_file(config)
        config.save_pretrained(folder)
        self.note.save(folder)

    def load_weights(self, folder: Path) -> None:
        try:
            report: Any = peft.set_peft_model_state_dict(self.peft_model, _read(folder, self.renaming), self.name)
        except KeyError as error:
            raise InputError(f"{folder} lacks {error}, which its config names; save the adapter again") from error
        except RuntimeError as error:
            raise InputError(f"{folder} is for another base model: {_last_line(error)}") from error
        # The file never has the base's weights.
        missing = [key for key in report.missing_keys if ".lora_" in key and self.name in key.split(".")]
        # peft may write a tied head's tokens a second time.
        wrong = [key for key in report.unexpected_keys if ".token_adapter." not in key or not self.shared] + missing
        if wrong:
            raise InputError(f"{folder} is for another base model: only one of the two has {wrong[0]}")


def add_adapter(wrapper: ModelWrapper, settings: LoraSettings, seed: int, note: BaseNote, tokens: list[int]) -> None:
    """Put on the source's saved adapter, or else a new one that also trains `tokens`. `note` describes the base."""
    parallel, saved = wrapper.parallel, wrapper.source.adapter
    renaming = Renaming.of(wrapper.model, wrapper.source)
    replaced = {}
    if saved:
        _require_same_base(saved, wrapper.source.name, note.fingerprints)
        config = _trainable_config(saved)
        renaming.config_from_file(config)
        is_split = bool(parallel.mesh and parallel.sharded) or parallel.tensor_ranks > 1
        replaced = _fit_vocabulary(wrapper.model, config, _read(saved.folder, renaming), saved, tokens, is_split)
        if is_split or settings.qat4:
            _require_plain(config, saved, replaced)
    else:
        config = new_config(wrapper.model, settings, tokens)
    if config.trainable_token_indices and (settings.qat4 or parallel.tensor_ranks > 1):
        raise InputError(
            "LoRA cannot train new tokens under --qat4, --round4 or --tensor-parallel; tune the whole model or export "
            "the adapter first, or choose a template whose tokens the model has"
        )

    with _whole_embeddings(wrapper) if config.trainable_token_indices else nullcontext():
        peft_model = inject_layers(wrapper.model, config, seed, saved)
    name_base(config, wrapper.source)
    adapter = Adapter(peft_model, note, shared=shared_weights(peft_model), renaming=renaming, replaced=replaced)
    wrapper.adapter = adapter
    for parameter in wrapper.trainable().values():
        parameter.data = parameter.data.to(parallel.device, torch.float32)  # off the host, where a base may be
    if saved:
        adapter.load_weights(saved.folder)
        _require_same_shape(settings, saved, adapter)
    for name, layer in adapter.layers.items():
        tensor_parallel.fit_adapter(wrapper, name, layer)


def shared_weights(peft_model: Any) -> dict[str, str]:
    """Each further name of a weight that trains, with its first name in the model."""
    first = {parameter: name for name, parameter in peft_model.get_base_model().named_parameters()}
    named = peft_model.named_parameters(remove_duplicate=False)
    return {name: first[own] for name, own in named if own.requires_grad and name != PREFIX + first[own]}


@contextmanager
def _whole_embeddings(wrapper: ModelWrapper) -> Iterator[None]:
    """peft copies the tokens' rows, which it cannot take from a shard."""
    model = wrapper.model
    if not isinstance(wrapper, FSDPModule):
        yield
        return
    model.requires_grad_(False)  # peft would freeze only the gathered copies
    wrapper.unshard()
    yield
    wrapper.reshard()


def _read(folder: Path, renaming: Renaming) -> dict[str, Tensor]:
    try:
        weights = load_file(folder / adapter_files.WEIGHTS)
    except SafetensorError as error:
        raise InputError(f"{folder / adapter_files.WEIGHTS} is damaged ({error}); restore it") from error
    # With the embeddings, peft also writes a wrapped module's inner copies, which it never reads.
    unread = (".modules_to_save.", ".original_module.")
    return {renaming.from_file(name): tensor for name, tensor in weights.items() if not any(u in name for u in unread)}


def _fit_vocabulary(
    model: Any, config: Any, weights: dict[str, Tensor], saved: SavedAdapter, tokens: list[int], is_split: bool
) -> dict[str, Tensor]:
    """Resize the embedding as the adapter's trainer did. Gives the frozen tables that the adapter brings with it."""
    ends = [name_of(model, model.get_input_embeddings()), name_of(model, model.get_output_embeddings())]
    keys = {PREFIX + end + part: end for end in ends for part in (".weight", ".base_layer.weight")}
    tables = {key: weights[key] for key in keys if key in weights}
    rows = max(map(len, tables.values()), default=0)
    without_rows = [token for token in tokens if token >= rows and token not in trained_tokens(config)]
    if without_rows:
        raise InputError(
            f"the tokenizer has {len(without_rows)} token(s) that neither the base nor {saved.folder} has learnt; "
            "use the adapter's own chat template, or export it and train that"
        )
    if tables and not is_split and rows != len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows, mean_resizing=False)
    trained = tuple(config.modules_to_save or ())
    return {key: table.clone() for key, table in tables.items() if not keys[key].endswith(trained)}


def add_empty_adapter(wrapper: ModelWrapper, settings: LoraSettings) -> None:
    """Add an adapter to a model on the meta device, where the memory estimate needs only its shapes."""
    saved = wrapper.source.adapter
    config = _trainable_config(saved) if saved else new_config(wrapper.model, settings)
    Renaming.of(wrapper.model, wrapper.source).config_from_file(config)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        peft.get_peft_model(wrapper.model, config)


def inject_layers(model: Any, config: Any, seed: int, saved: SavedAdapter | None = None) -> Any:
    """Have peft change the model in place, and give its `PeftModel`. The seed makes every rank's layers the same."""
    try:
        with torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*tie_word_embeddings|fan_in_fan_out")  # both are dealt with here
            torch.manual_seed(seed)
            return peft.get_peft_model(model, config)
    except ValueError as error:
        reason = str(error).partition("\n")[0]
        if saved:
            raise InputError(f"{saved.folder} does not fit {model.name_or_path}: {reason}") from error
        raise InputError(f"--lora-targets cannot be adapted: {reason}") from error


def name_base(config: Any, source: ModelSource) -> None:
    """With the commit, for a base from the hub."""
    config.base_model_name_or_path = source.lasting_name
    if source.loaded is None:
        config.revision = source.settings.revision


def new_config(model: Any, settings: LoraSettings, tokens: Sequence[int] = ()) -> Any:
    assert settings.lora_r
    targets = target_modules(model, settings.lora_targets)
    if tokens and adapts_head(model, settings):
        raise InputError("the new tokens' rows of the head train by themselves; leave the head out of --lora-targets")
    alpha = settings.lora_alpha or 2.0 * settings.lora_r
    if alpha.is_integer():
        alpha = int(alpha)  # peft declares an int, so the saved config says 32 and not 32.0
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_r,
        lora_alpha=alpha,  # type: ignore[arg-type]
        lora_dropout=settings.lora_dropout,
        target_modules=targets,
        trainable_token_indices=rows_to_train(model, list(tokens)) if tokens else None,
    )


def _require_same_base(saved: SavedAdapter, name: str, fingerprints: dict[str, str]) -> None:
    """Compare the fingerprints that both sides have. If the adapter has none, only a name can hint at a mistake."""
    for part, stored in saved.note.fingerprints.items():
        if part in fingerprints and fingerprints[part] != stored:
            raise saved.for_another_base(name)
    if saved.base and not saved.note.fingerprints and Path(saved.base).name != Path(name).name:
        warn(f"{saved.folder} names {saved.base} as its base, not {name}; it will be useless unless they are the same")


def _trainable_config(saved: SavedAdapter) -> Any:
    config = peft.LoraConfig.from_pretrained(str(saved.folder))
    config.inference_mode = False  # or peft freezes the adapter
    config.base_model_name_or_path = None  # or peft warns when the base has moved
    return config


def _require_plain(config: Any, saved: SavedAdapter, replaced: dict[str, Tensor]) -> None:
    used = [option for option in _EXTRAS if _is_used(config, option)] + ["its own embedding"] * bool(replaced)
    if used:
        raise InputError(f"{saved.folder} uses {used[0]}, which works only unsharded and without --qat4")


def _is_used(config: Any, option: str) -> bool:
    if option == "bias":
        return config.bias != "none"
    return bool(getattr(config, option, None))


def _require_same_shape(settings: LoraSettings, saved: SavedAdapter, adapter: Adapter) -> None:
    """A saved adapter keeps its own shape. Flags may repeat that, but not contradict it."""
    config = adapter.config

    def require_same(flag: str, given: Any, own: Any) -> None:
        if given and given != own:
            raise InputError(f"{flag} is {given}, but {saved.folder} has {own}; leave it out, or start a new adapter")

    require_same("--lora-r", settings.lora_r, config.r)
    require_same("--lora-alpha", settings.lora_alpha, config.lora_alpha)
    require_same("--lora-dropout", settings.lora_dropout, config.lora_dropout)
    # The targets may be given as `all-linear`, as the config has them, or by the last parts of the layers' names.
    targets = sorted(settings.lora_targets)
    if targets and targets not in ([ALL_LINEAR], sorted(config.target_modules)):
        require_same("--lora-targets", targets, sorted({last_part(name) for name in adapter.layers}))
    if settings.qat4 and config.lora_dropout:
        raise InputError(f"--qat4 cannot apply the dropout of {saved.folder}; set its lora_dropout to 0")


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1].strip()
