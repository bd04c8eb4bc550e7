"""A run's live tensors, by names that do not depend on the layout: taking them out, and putting them back."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from sftlib.checkpoint import layout, shards
from sftlib.checkpoint.shards import Shard, Tensors
from sftlib.data.encoding import PromptFormat
from sftlib.model.loading import load_like
from sftlib.model.network import Network
from sftlib.model.placement import fill, local


@dataclass(frozen=True, kw_only=True)
class LiveState:
    network: Network
    optimizer: torch.optim.Optimizer | None
    tokenizer: Any
    prompt_format: PromptFormat
    model_settings: dict[str, Any]
    run_config: str  # JSON

    def tensors(self) -> dict[str, Tensors]:
        return {"weights": self.network.weights(), "optimizer": optimizer_tensors(self.network, self.optimizer)}

    def shards(self, ranks: int) -> list[Shard]:
        def as_published(weights: Tensors) -> Tensors:
            """Some architectures are laid out differently in memory and on the hub, where other tools look."""
            return revert_weight_conversion(self.network.model, weights)

        tensors = self.tensors()
        weights = shards.split(tensors["weights"], f"{layout.WEIGHTS}/model", ranks, as_published)
        return weights + shards.split(tensors["optimizer"], f"{layout.OPTIMIZER}/state", ranks)

    def write_descriptions(self, folder: Path) -> None:
        """Everything but the tensors and the loop's state."""
        for part in (layout.WEIGHTS, layout.OPTIMIZER, Path(layout.RUN_CONFIG).parent):
            (folder / part).mkdir()
        self._write_model_files(folder / layout.WEIGHTS)
        (folder / layout.RUN_CONFIG).write_text(self.run_config)
        (folder / layout.MODEL_SETTINGS).write_text(yaml.safe_dump(self._describe_model(), sort_keys=False))
        (folder / layout.OPTIMIZER_INDEX).write_text(json.dumps(self._describe_optimizer(), indent=1))

    def _write_model_files(self, folder: Path) -> None:
        model = self.network.model
        config, generation = copy.deepcopy(model.config), copy.deepcopy(model.generation_config)
        config.architectures = [type(model).__name__]
        if model.is_remote_code():
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        stops = [token for token in dict.fromkeys([*self.prompt_format.stop_token_ids, *known]) if token is not None]
        generation.eos_token_id = stops[0] if len(stops) == 1 else stops
        generation._from_model_config = False  # or loading may take the stop token from config.json again
        if generation.pad_token_id is None:
            generation.pad_token_id = self.tokenizer.pad_token_id or next(iter(stops), None)
        # Not `save_pretrained`, which refuses the loose settings that many published models have.
        generation.to_json_file(folder / "generation_config.json")
        self.tokenizer.save_pretrained(folder)
        self.prompt_format.save(folder)

    def _describe_model(self) -> dict[str, Any]:
        model = self.network.model
        return json.loads(json.dumps(self.model_settings)) | {
            "architecture": type(model).__name__,
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            "base_dtype": str(self.network.source.dtype).removeprefix("torch."),
            "keep_in_fp32": sorted(model._keep_in_fp32_modules_strict or ()),
        }

    def _describe_optimizer(self) -> dict[str, Any]:
        names = {parameter: name for name, parameter in self.network.trainable().items()}
        groups = self.optimizer.param_groups if self.optimizer else []
        return {
            "optimizer": type(self.optimizer).__name__ if self.optimizer else None,
            "groups": [group | {"params": [names[parameter] for parameter in group["params"]]} for group in groups],
        }


def optimizer_tensors(network: Network, optimizer: torch.optim.Optimizer | None) -> Tensors:
    """Named `<parameter>.<key>`, such as `lm_head.weight.exp_avg`."""
    state = optimizer.state if optimizer else {}
    return {
        f"{name}.{key}": value
        for name, parameter in network.trainable().items()
        for key, value in state.get(parameter, {}).items()
    }


def saved_prompt_format(checkpoint: Path) -> PromptFormat:
    saved = PromptFormat.load(checkpoint / layout.WEIGHTS)
    assert saved is not None  # the manifest lists it
    return saved


def restore_weights(network: Network, checkpoint: Path) -> None:
    """Through transformers' loader, which knows how the published layout maps to the one in memory."""
    saved = load_like(network, checkpoint / layout.WEIGHTS, torch.float32, own_config=False).weights()
    for name, tensor in network.weights().items():
        local(tensor).copy_(local(saved.pop(name)))


def restore_optimizer(network: Network, optimizer: torch.optim.Optimizer, checkpoint: Path) -> None:
    """Only the state is restored. Rates and decays come from the run's settings, which may have changed."""
    parameters = network.trainable()
    optimizer.state.clear()
    for full_name, saved in shards.read_tensors(*sorted((checkpoint / layout.OPTIMIZER).glob("*.safetensors"))):
        name, _, key = full_name.rpartition(".")
        parameter = parameters[name]
        if saved.shape == parameter.shape and key != "step":
            value = torch.empty_like(parameter.detach())
            fill(value, saved)
        else:
            value = saved.to(parameter.device, copy=True)
        optimizer.state[parameter][key] = value
