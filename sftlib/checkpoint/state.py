"""A run's live tensors, by names that do not depend on the parallel layout: taking them out, and putting them back."""

import json
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

from sftlib.checkpoint import layout, shards
from sftlib.checkpoint.model_files import (
    as_published,
    on_meta,
    published_rounding,
    untrained_weights,
    write_model_files,
    write_prompting_files,
)
from sftlib.checkpoint.shards import Shard, Tensors
from sftlib.checkpoint.untrained import Untrained
from sftlib.data.encoding import PromptFormat
from sftlib.distributed.parallel_layout import fill, local
from sftlib.errors import InputError
from sftlib.model import adapter_files
from sftlib.model.loading import load_like
from sftlib.model.wrapper import ModelWrapper
from sftlib.optim import adamw8bit
from sftlib.optim.optimizer import OPTIMIZERS, AdamW8bitSpec, OptimizerSpec


@dataclass(frozen=True, kw_only=True)
class LiveState:
    """What a checkpoint is written from. It refers to the run's own objects, and copies nothing."""

    wrapper: ModelWrapper
    optimizer: torch.optim.Optimizer | None
    tokenizer: Any
    prompt_format: PromptFormat
    model_settings: dict[str, Any]
    run_config: str  # the text of context/io.json

    def tensors(self) -> dict[str, Tensors]:
        """The two parts whose checksums the manifest keeps, under its keys for them."""
        return {"weights": self.wrapper.weights(), "optimizer": optimizer_tensors(self.wrapper, self.optimizer)}

    def shards(self, ranks: int) -> list[Shard]:
        """The checkpoint's files of tensors. An adapter is always one file, as peft expects."""
        tensors = self.tensors()
        adapter = self.wrapper.adapter
        if adapter:
            weights = [Shard(f"{layout.ADAPTER}/{adapter_files.WEIGHTS}", tensors["weights"], adapter.as_saved)]
        else:
            rename = partial(as_published, self.wrapper.model)
            weights = shards.split(tensors["weights"], f"{layout.WEIGHTS}/model", ranks, rename)
        return weights + shards.split(tensors["optimizer"], f"{layout.OPTIMIZER}/state", ranks)

    def write_descriptions(self, folder: Path) -> None:
        """Make the checkpoint's subfolders, and write everything but the tensors and the loop's state."""
        adapter = self.wrapper.adapter
        weights = folder / layout.ADAPTER if adapter else folder / layout.WEIGHTS
        for part in (weights.name, layout.OPTIMIZER, Path(layout.RUN_CONFIG).parent):
            (folder / part).mkdir()
        if adapter:
            write_prompting_files(weights, self.wrapper, self.tokenizer, self.prompt_format)
            adapter.save_config(weights)
        else:
            write_model_files(weights, self.wrapper, self.tokenizer, self.prompt_format)
        (folder / layout.RUN_CONFIG).write_text(self.run_config)
        (folder / layout.MODEL_SETTINGS).write_text(yaml.safe_dump(self._describe_model(), sort_keys=False))
        (folder / layout.OPTIMIZER_INDEX).write_text(json.dumps(self._describe_optimizer(), indent=1))

    def _describe_model(self) -> dict[str, Any]:
        """The content of model.yaml. An export reads its last five keys, as it converts without building the model."""
        model, source = self.wrapper.model, self.wrapper.source
        rounded = {}
        untrained = Untrained()
        if not self.wrapper.adapter:
            untrained = untrained_weights(model, source.base_files, is_loaded=source.loaded is not None)
        if self.wrapper.grid and not self.wrapper.adapter:
            rounded = published_rounding(model, self.wrapper.grid)
        settings = json.loads(json.dumps(self.model_settings))  # in JSON's types alone, for `yaml.safe_dump`
        return settings | {
            "architecture": type(model).__name__,
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            "base_dtype": str(self.wrapper.source.dtype).removeprefix("torch."),
            "own_dtypes": {} if self.wrapper.adapter else source.own_dtypes,
            "keep_in_fp32": sorted(model._keep_in_fp32_modules_strict or ()),
            "rounded": rounded,
            "base": {"name": source.lasting_name, "revision": source.settings.revision, "untrained": asdict(untrained)},
        }

    def _describe_optimizer(self) -> dict[str, Any]:
        """The optimizer's class and its parameter groups, with each parameter given by name."""
        if self.optimizer is None:
            return {"optimizer": None, "groups": []}
        names = {parameter: name for name, parameter in self.wrapper.trainable().items()}
        groups = []
        for group in self.optimizer.param_groups:
            groups.append(group | {"params": [names[own] for own in group["params"] if own in names]})
        return {"optimizer": type(self.optimizer).__name__, "groups": json.loads(json.dumps(groups, default=str))}


def optimizer_tensors(wrapper: ModelWrapper, optimizer: torch.optim.Optimizer | None) -> Tensors:
    """The optimizer's state, named `<parameter>.<key>`, such as `lm_head.weight.exp_avg`."""
    if optimizer is None:
        return {}
    tensors = {}
    for name, parameter in wrapper.trainable().items():
        # A parameter that never had a gradient has no state, and indexing this defaultdict would add one.
        for key, value in adamw8bit.plain_state(optimizer.state.get(parameter, {})).items():
            if isinstance(value, torch.Tensor):  # an optimizer of the user's may keep numbers too
                tensors[f"{name}.{key}"] = value
    return tensors


def checkpoint_size(wrapper: ModelWrapper, optimizer: str) -> int:
    """An estimate in bytes of the weights and the optimizer's state, which is known before the first step."""
    trained = sum(parameter.numel() for parameter in wrapper.trainable().values())
    return shards.size_of(wrapper.weights()) + OPTIMIZERS[optimizer].state_bytes * trained


def restore_weights(wrapper: ModelWrapper, checkpoint: Path) -> None:
    """Copy the checkpoint's weights into the live model, each rank its own part."""
    if wrapper.adapter:
        wrapper.adapter.load_weights(checkpoint / layout.ADAPTER)
        return
    live = wrapper.weights()
    if wrapper.source.loaded is not None and as_published(wrapper.model, on_meta(live)).keys() == live.keys():
        # The user may have added layers, which transformers' loader would not know of.
        _fill_all(live, checkpoint / layout.WEIGHTS)
        return
    # transformers' loader knows how the names and shapes in the files map to those in memory.
    saved = load_like(wrapper, checkpoint / layout.WEIGHTS, torch.float32, own_config=False).weights()
    for name, tensor in live.items():
        local(tensor).copy_(local(saved.pop(name)))


def _fill_all(live: Tensors, folder: Path) -> None:
    unfilled = dict(live)
    for name, saved in shards.read_folder(folder):
        if name not in unfilled or unfilled[name].shape != saved.shape:
            raise InputError(f"{folder} does not fit the model, which has no {name} of that shape; build it as before")
        fill(unfilled.pop(name), saved)
    if unfilled:
        raise InputError(f"{folder} does not fit the model, as it has no {next(iter(unfilled))}; build it as before")


def restore_optimizer(
    wrapper: ModelWrapper, optimizer: torch.optim.Optimizer, spec: OptimizerSpec, checkpoint: Path
) -> None:
    """Only the state is restored. Rates and decays come from the run's settings, which may have changed."""
    parameters = wrapper.trainable()
    optimizer.state.clear()
    for full_name, saved in shards.read_folder(checkpoint / layout.OPTIMIZER):
        name, _, key = full_name.rpartition(".")
        parameter = parameters[name]
        if key not in spec.replicated_state:
            value = torch.empty_like(parameter.detach())  # sharded as the parameter is
            fill(value, saved)
        elif key == "step" and not optimizer.defaults.get("fused"):  # torch keeps it on the host unless fused
            value = saved.to("cpu", copy=True)
        else:
            value = saved.to(parameter.device, copy=True)
        optimizer.state[parameter][key] = value
    if isinstance(spec, AdamW8bitSpec):
        optimizer.state.update({parameter: adamw8bit.live_state(state) for parameter, state in optimizer.state.items()})
