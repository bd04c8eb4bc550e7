"""A live model in the hub's format: its config, generation config and tokenizer, and the names of its tensors."""

import copy
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sftlib.checkpoint.portable import GENERATION_CONFIG, as_bytes, greedy, portable_config, portable_tokenizer
from sftlib.checkpoint.shards import Tensors
from sftlib.data.encoding import PromptFormat
from sftlib.model.base_files import CODE, CONFIG, LICENCES, PROCESSOR, BaseFiles, saved_files, write_files
from sftlib.model.blocks import other_modalities
from sftlib.model.quantization import rounded_parameters
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import Grid

_OLD_BUFFERS = ("inv_freq", "position_ids")  # which models once saved, and now compute


def write_config(folder: Path, wrapper: ModelWrapper) -> None:
    """Write config.json, with the processor and the code that `from_pretrained` needs beside it."""
    model, source, base = wrapper.model, wrapper.source, wrapper.source.base_files
    config = copy.deepcopy(model.config)
    if config.model_type != source.config.model_type and config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        # The text model of a multimodal checkpoint, which AutoModelForCausalLM knows only inside the whole config.
        text_config, config = config, copy.deepcopy(source.config)
        config.text_config = text_config
    if base and other_modalities(model):
        write_files(folder, base.matching(*PROCESSOR))
    if base and getattr(config, "auto_map", None):
        write_files(folder, base.matching(*CODE))
    config.architectures = [type(model).__name__]
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    (folder / CONFIG).write_bytes(as_bytes(portable_config(json.loads(config.to_json_string()), base)))


def write_prompting_files(
    folder: Path, wrapper: ModelWrapper, tokenizer: PreTrainedTokenizerBase, prompt_format: PromptFormat | None
) -> None:
    """Write all that it takes to prompt the model as it was trained, and to stop where it was trained to."""
    generation, base = copy.deepcopy(wrapper.model.generation_config), wrapper.source.base_files
    # Another trainer's adapter has no prompt format, and has taught the model its tokenizer's end token.
    trained = prompt_format.stop_token_ids if prompt_format else (tokenizer.eos_token_id,)
    published = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    stops = [token for token in dict.fromkeys([*trained, *published]) if token is not None]
    first_stop = next(iter(stops), None)
    generation.eos_token_id = stops if len(stops) > 1 else first_stop
    generation._from_model_config = False  # or loading may take the stop token from config.json again
    if generation.pad_token_id is None:
        generation.pad_token_id = tokenizer.pad_token_id or first_stop
    # Not `save_pretrained`, which refuses the loose settings that many published models have.
    settings = json.loads(generation.to_json_string())
    is_greedy = prompt_format is not None and prompt_format.greedy
    (folder / GENERATION_CONFIG).write_bytes(as_bytes(greedy(settings) if is_greedy else settings))
    write_files(folder, portable_tokenizer(saved_files(tokenizer), base))
    if base:
        write_files(folder, base.matching(*LICENCES))
    if prompt_format:
        prompt_format.save(folder)


def as_published(model: PreTrainedModel, weights: Tensors) -> Tensors:
    """Give `weights` the names and shapes that they have on the hub, which other tools expect.

    transformers lays some architectures out differently in memory, for instance with all experts in one tensor.
    """
    return revert_weight_conversion(model, {name: tensor.detach() for name, tensor in weights.items()})


def published_names(model: PreTrainedModel, weights: Tensors) -> set[str]:
    on_meta = {name: torch.empty(tensor.shape, device="meta") for name, tensor in weights.items()}
    return set(as_published(model, on_meta))


def published_rounding(model: PreTrainedModel, grid: Grid) -> dict[str, bool]:
    """Say of each weight that --qat4 fake-quantizes, by its name in the files, whether it is transposed."""
    found: dict[str, bool] = {}
    for name, is_transposed in rounded_parameters(model, grid).items():
        found |= dict.fromkeys(sorted(published_names(model, {name: model.get_parameter(name)})), is_transposed)
    return found


@dataclass(frozen=True)
class Untrained:
    """Weights of the base that transformers does not load, such as a vision tower or a multi-token prediction head.

    A checkpoint holds only these fields, in its model.yaml. An export takes the weights from the base.
    """

    names: list[str] = field(default_factory=list)  # as in the base's files
    prefix: str = ""  # what the base's files put before the name of each trained weight

    @classmethod
    def find(
        cls, model: PreTrainedModel, base: BaseFiles | None, *, is_loaded: bool = False, saved: set[str] | None = None
    ) -> Self:
        """Find those that are not in `model`. One that was only built needs the names that it was `saved` by.

        From a model that `is_loaded` by the user, weights may have been removed on purpose.
        """
        if base is None:
            return cls()
        state = model.state_dict()
        if saved:  # the files leave out tied weights
            state = {name: state[name] for name in model.all_tied_weights_keys or ()}
        saved, published = published_names(model, state) | (saved or set()), base.weight_files.keys()
        prefixes = ["", *sorted({name.partition(".")[0] + "." for name in published})]
        prefix = max(prefixes, key=lambda start: sum(start + name in published for name in saved))
        trained = {prefix + name for name in saved}
        trained |= {name.removeprefix(f"{model.base_model_prefix}.") for name in trained}  # as GPT-2's files have it
        # What lies in or directly beside a trained layer is a buffer of that layer, or its quantization's.
        owners = {name.rsplit(".", depth)[0] for name in trained for depth in (0, 1, 2)}
        owners = {owner for owner in owners if re.search(r"\.\d+\.", owner)} | trained
        names = []
        for name in sorted(published - trained):
            is_buffer = name.endswith(_OLD_BUFFERS) or name.rpartition(".")[0] in owners or ".weight." in name
            if not is_buffer:
                names.append(name)
        is_text_only = model.config.model_type != base.config.model_type
        names_agree = len(trained & published) >= len(saved) - 2  # but for a tied head
        if not is_text_only and (is_loaded or not names_agree):
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            names = [name for name in names if any(re.search(pattern, name) for pattern in ignored)]
        return cls(names, prefix) if names else cls()

    def describe(self) -> str:
        """Name their modules, as in "model.visual, mtp"."""
        return ", ".join(dict.fromkeys(re.sub(r"^((model\.)?(layers\.)?[^.]+).*", r"\1", name) for name in self.names))

    def are_in(self, base: BaseFiles | None) -> bool:
        """Whether `base` is still there and holds them unquantized, so that they can be carried over."""
        if base is None or base.json(CONFIG).get("quantization_config"):
            return False
        return all(name in base.weight_files and base.weight_files[name].exists() for name in self.names)
