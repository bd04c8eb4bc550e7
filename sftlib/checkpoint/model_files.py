"""A model in the hub's format: its config, generation config and tokenizer, and the names of its tensors."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sftlib.checkpoint.portable import as_bytes, portable_config, portable_tokenizer
from sftlib.checkpoint.shards import Tensors
from sftlib.checkpoint.untrained import Untrained
from sftlib.data.encoding import PromptFormat
from sftlib.model.base_files import CODE, CONFIG, LICENCES, PROCESSOR, BaseFiles, saved_files, write_files
from sftlib.model.blocks import other_modalities
from sftlib.model.quantization import rounded_parameters
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import Grid

GENERATION_CONFIG = "generation_config.json"


def write_model_files(folder: Path, wrapper: ModelWrapper, tokenizer: Any, prompt_format: PromptFormat | None) -> None:
    """Everything but the weights that `from_pretrained` needs, for the model and for its tokenizer."""
    model = wrapper.model
    source = wrapper.source
    config = copy.deepcopy(model.config)
    if config.model_type != source.config.model_type and config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        # The text model of a multimodal checkpoint, which AutoModelForCausalLM knows only inside the whole config.
        text_config = config
        config = copy.deepcopy(source.config)
        config.text_config = text_config
    base = source.base_files
    if base and other_modalities(model):
        write_files(folder, base.matching(*PROCESSOR))
    if base and getattr(config, "auto_map", None):
        write_files(folder, base.matching(*CODE))
    config.architectures = [type(model).__name__]
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    (folder / CONFIG).write_bytes(as_bytes(portable_config(json.loads(config.to_json_string()), base)))
    write_prompting_files(folder, wrapper, tokenizer, prompt_format)


def write_prompting_files(
    folder: Path, wrapper: ModelWrapper, tokenizer: Any, prompt_format: PromptFormat | None
) -> None:
    """All that it takes to prompt the model as it was trained, and to stop where it was trained to."""
    generation = copy.deepcopy(wrapper.model.generation_config)
    # Another trainer's adapter has no prompt format, and has taught the model its tokenizer's end token.
    trained = prompt_format.stop_token_ids if prompt_format else (tokenizer.eos_token_id,)
    stops = _stop_tokens(generation.eos_token_id, trained)
    first_stop = next(iter(stops), None)
    generation.eos_token_id = stops if len(stops) > 1 else first_stop
    generation._from_model_config = False  # or loading may take the stop token from config.json again
    if generation.pad_token_id is None:
        generation.pad_token_id = tokenizer.pad_token_id or first_stop
    # Not `save_pretrained`, which refuses the loose settings that many published models have.
    settings = json.loads(generation.to_json_string())
    is_greedy = prompt_format is not None and prompt_format.greedy
    (folder / GENERATION_CONFIG).write_bytes(as_bytes(greedy(settings) if is_greedy else settings))
    base = wrapper.source.base_files
    write_files(folder, portable_tokenizer(saved_files(tokenizer), base))
    if base:
        write_files(folder, base.matching(*LICENCES))
    if prompt_format:
        prompt_format.save(folder)


def greedy(generation: dict[str, Any]) -> dict[str, Any]:
    """A generation config with nothing that samples, searches, or penalizes a token. Only its tokens and limit stay."""
    kept = ("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "max_new_tokens", "transformers_version")
    caching = ("use_cache", "cache_implementation", "cache_config")
    return {name: generation[name] for name in (*kept, *caching) if name in generation} | {"do_sample": False}


def _stop_tokens(eos_token_id: int | list[int] | None, trained: tuple[int | None, ...]) -> list[int]:
    """The tokens that training ended replies with, then the model's own, each once."""
    tokens = list(trained)
    if isinstance(eos_token_id, list):
        tokens += eos_token_id
    else:
        tokens.append(eos_token_id)
    return [token for token in dict.fromkeys(tokens) if token is not None]


def as_published(model: Any, weights: Tensors) -> Tensors:
    """`weights` with the names and shapes that they have on the hub, which other tools expect.

    transformers lays some architectures out differently in memory, for instance with all experts in one tensor.
    """
    return revert_weight_conversion(model, {name: tensor.detach() for name, tensor in weights.items()})


def published_rounding(model: Any, grid: Grid) -> dict[str, bool]:
    """The weights that --qat4 fake-quantizes, by their names in the files, and whether each is transposed."""
    found: dict[str, bool] = {}
    for name, transposed in rounded_parameters(model, grid).items():
        found |= dict.fromkeys(as_published(model, on_meta({name: model.get_parameter(name)})), transposed)
    return found


def untrained_weights(
    model: Any, base: BaseFiles | None, *, is_loaded: bool = False, saved: set[str] | None = None
) -> Untrained:
    """Those of the base that are not in `model`. One that was only built needs the names that it was `saved` by."""
    if base is None:
        return Untrained()
    state = on_meta(model.state_dict())
    if saved:
        state = {name: state[name] for name in model.all_tied_weights_keys or ()}
    return Untrained.find(model, set(as_published(model, state)) | (saved or set()), base, is_loaded=is_loaded)


def on_meta(tensors: Tensors) -> Tensors:
    """For when only the names are wanted."""
    return {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
