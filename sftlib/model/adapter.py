"""A live PEFT adapter, and the names that it has in its files.

Those are the names in the class that its base's config names. Of a model such as Qwen3.5, transformers trains the text
model alone, where a layer is `model.layers.0`. Servers load the whole class, where it is
`model.language_model.layers.0`, and pass over keys that fit no layer.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from sftlib.errors import InputError
from sftlib.model.adapter_files import PREFIX, WEIGHTS, BaseNote
from sftlib.model.blocks import is_within, name_of


@dataclass(frozen=True)
class Renaming:
    """Between the names in memory and those in an adapter's files. By default the two are the same."""

    paths: dict[str, str] = field(default_factory=dict)  # from a module's path in memory to that in the files
    other_modules: tuple[str, ...] = ()  # that only the whole class has
    whole_class: str | None = None

    @classmethod
    def of(cls, model: PreTrainedModel, published: PreTrainedConfig) -> "Renaming":
        """Call it before peft has changed the model."""
        named = next(iter(published.architectures or ()), "")
        if model.config.model_type == published.model_type or not hasattr(transformers, named):
            return cls()
        with torch.device("meta"):
            whole = getattr(transformers, named)(copy.deepcopy(published))
        paths = dict(zip(_body_and_head(model), _body_and_head(whole), strict=True))
        other_modules = tuple(name for name, _ in whole.named_modules() if not is_within(name, paths.values()))
        return cls(paths, other_modules, named)

    def to_file(self, name: str) -> str:
        return _moved(name, self.paths)

    def from_file(self, name: str) -> str:
        """A name that is as in memory already, as in an adapter of sftlib 0.1.0, stays so."""
        return _moved(name, {outer: inner for inner, outer in self.paths.items()})

    def config_to_file(self, config: Any) -> None:
        """A short name such as `q_proj` must not come to match a vision tower's layers too."""
        self._rename_modules(config, self.to_file)
        if isinstance(config.target_modules, str) or config.exclude_modules:
            return
        endings = tuple(f".{target}" for target in config.target_modules)
        config.exclude_modules = [name for name in self.other_modules if name.endswith(endings)] or None

    def config_from_file(self, config: Any) -> None:
        self._rename_modules(config, self.from_file)
        if not isinstance(config.exclude_modules, str):
            config.exclude_modules = set(config.exclude_modules or ()) - set(self.other_modules) or None

    def _rename_modules(self, config: Any, rename: Callable[[str], str]) -> None:
        if not isinstance(config.target_modules, str):
            config.target_modules = {rename(name) for name in config.target_modules}
        if isinstance(config.trainable_token_indices, dict):
            config.trainable_token_indices = {rename(name): ids for name, ids in config.trainable_token_indices.items()}

    def read(self, folder: Path) -> dict[str, Tensor]:
        """The weights of the adapter in `folder`, under their names in memory."""
        try:
            weights = load_file(folder / WEIGHTS)
        except SafetensorError as error:
            raise InputError(f"{folder / WEIGHTS} is damaged ({error}); restore it") from error
        # With the embeddings, peft also writes a wrapped module's inner copies, which it never reads.
        names = [name for name in weights if ".modules_to_save." not in name and ".original_module." not in name]
        return {self.from_file(name): weights[name] for name in names}


class Adapter:
    """peft has put the adapter's layers into the model itself. Its `PeftModel` is kept only to save, load and merge."""

    def __init__(self, peft_model: peft.PeftModel, note: BaseNote, renaming: Renaming) -> None:
        self.peft_model = peft_model
        self.note = note
        self.renaming = renaming
        self.name = peft_model.active_adapters[0]
        self.config: Any = peft_model.peft_config[self.name]  # of any of PEFT's methods
        self.frozen: dict[str, Tensor] = {}  # what its file holds besides the weights that train
        self.tables: dict[str, Tensor] = {}  # an embedding or a head that its file has in place of the base's
        # Each further name of a weight that trains, with its first name in the model.
        first = {weight: name for name, weight in peft_model.get_base_model().named_parameters()}
        named = peft_model.named_parameters(remove_duplicate=False)
        self.shared = {name: first[one] for name, one in named if one.requires_grad and name != PREFIX + first[one]}

    @property
    def layers(self) -> dict[str, Any]:
        """The adapted layers, by their names in the model."""
        modules = self.peft_model.get_base_model().named_modules()
        tuned = {name: module for name, module in modules if isinstance(module, BaseTunerLayer)}
        return {name: module for name, module in tuned.items() if not name.endswith(".token_adapter")}

    @property
    def plain_rank(self) -> int | None:
        """The highest rank, if the adapter is LoRA's pairs of matrices and nothing more."""
        config = self.config
        if config.peft_type != "LORA" or self.tokens or self.tables or extras_of(config):
            return None
        return max([config.r, *config.rank_pattern.values()])

    @property
    def tokens(self) -> list[int]:
        return trained_tokens(self.config)

    def as_saved(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The adapter's `weights`, under the names that peft's files use."""
        prefixed = self.frozen | {PREFIX + name: tensor for name, tensor in weights.items()}
        prefixed |= {outer: weights[inner] for outer, inner in self.shared.items()}
        saved = peft.get_peft_model_state_dict(self.peft_model, prefixed, self.name, save_embedding_layers=False)
        return {self.renaming.to_file(name): tensor for name, tensor in (self.tables | saved).items()}

    def save_config(self, folder: Path) -> None:
        config = copy.deepcopy(self.config)
        config.inference_mode = True
        if self.renaming.paths:
            self.renaming.config_to_file(config)
        config.save_pretrained(folder)
        self.note.save(folder)

    def load_weights(self, folder: Path) -> None:
        try:
            report: Any = peft.set_peft_model_state_dict(self.peft_model, self.renaming.read(folder), self.name)
        except KeyError as error:
            raise InputError(f"{folder} lacks {error}, which its config names; save the adapter again") from error
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1].strip()
            raise InputError(f"{folder} is for another base model: {reason}") from error
        # The file never has the base's weights.
        missing = [key for key in report.missing_keys if ".lora_" in key and self.name in key.split(".")]
        # peft may write a tied head's tokens a second time.
        wrong = [key for key in report.unexpected_keys if ".token_adapter." not in key or not self.shared] + missing
        if wrong:
            raise InputError(f"{folder} is for another base model: only one of the two has {wrong[0]}")


def trained_tokens(config: peft.PeftConfig) -> list[int]:
    """The tokens whose rows of the embedding and the head an adapter trains."""
    indices = getattr(config, "trainable_token_indices", None) or []
    if isinstance(indices, dict):
        indices = [token for tokens in indices.values() for token in tokens]
    return sorted(set(indices))


def _body_and_head(model: PreTrainedModel) -> tuple[str, str]:
    """The text model is the module that holds the embedding."""
    embedding = name_of(model, model.get_input_embeddings())
    return embedding.rpartition(".")[0], name_of(model, model.get_output_embeddings())


def _moved(name: str, paths: dict[str, str]) -> str:
    """Rename a module's path, or a key of the adapter's file."""
    start = PREFIX if name.startswith(PREFIX) else ""
    for old, new in paths.items():
        if is_within(name, [start + old]):
            return start + new + name.removeprefix(start + old)
    return name


def extras_of(config: Any) -> list[str]:
    """The options of peft's in use that go beyond a plain pair of matrices."""
    options = ("use_dora", "bias", "modules_to_save", "target_parameters", "lora_bias")
    return [option for option in options if (getattr(config, option, None) or "none") != "none"]
