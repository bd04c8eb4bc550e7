"""Write a checkpoint of a live model with all ranks, in the hub's format.

Tensors are saved whole and by name, not as each rank's slices, so a checkpoint loads under any parallel layout and its
weights are a plain model folder. Each file is gathered to one rank, which spreads the host memory and the writing.
"""

import io
import json
import pickle
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import yaml
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sftlib.checkpoint import atomic, layout, shards
from sftlib.checkpoint.portable import GENERATION_CONFIG, as_bytes, greedy, portable_config, portable_tokenizer
from sftlib.checkpoint.shards import Shard, Tensors, size_of
from sftlib.checkpoint.store import Draft, Manifest
from sftlib.data.encoding import PromptFormat
from sftlib.distributed.checksums import COPIES_DIFFER, tensor_checksums
from sftlib.distributed.hardware import can_spare
from sftlib.distributed.parallel_layout import local, whole
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError, SftlibError
from sftlib.model import adapter_files
from sftlib.model.base_files import CODE, CONFIG, LICENCES, PROCESSOR, BaseFiles, saved_files, write_files
from sftlib.model.blocks import other_modalities
from sftlib.model.quantization import rounded_parameters
from sftlib.model.wrapper import ModelWrapper
from sftlib.optim import adamw8bit
from sftlib.optim.optimizer import OPTIMIZERS
from sftlib.settings.model import Grid

_OLD_BUFFERS = ("inv_freq", "position_ids")  # which models once saved, and now compute


@dataclass(frozen=True, kw_only=True)
class LiveState:
    """What a checkpoint is written from. It refers to the run's own objects, and copies nothing."""

    wrapper: ModelWrapper
    optimizer: torch.optim.Optimizer | None
    tokenizer: PreTrainedTokenizerBase
    prompt_format: PromptFormat | None
    model_settings: dict[str, Any]
    run_config: str  # the text of context/io.json

    def write_descriptions(self, folder: Path) -> Iterator[Path]:
        """Make the checkpoint's subfolders, and write everything but the tensors and the loop's state."""
        adapter = self.wrapper.adapter
        weights = folder / (layout.ADAPTER if adapter else layout.WEIGHTS)
        for part in (weights.name, layout.OPTIMIZER, Path(layout.RUN_CONFIG).parent):
            (folder / part).mkdir()
        if not adapter:
            _write_config(weights, self.wrapper)
        _write_prompting_files(weights, self.wrapper, self.tokenizer, self.prompt_format)
        if adapter:
            adapter.save_config(weights)
        (folder / layout.RUN_CONFIG).write_text(self.run_config)
        (folder / layout.MODEL_SETTINGS).write_text(yaml.safe_dump(self._describe_model(), sort_keys=False))
        (folder / layout.OPTIMIZER_INDEX).write_text(json.dumps(self._describe_optimizer(), indent=1, default=str))
        return folder.rglob("*")

    def _describe_model(self) -> dict[str, Any]:
        """Give the content of model.yaml. An export reads its last five keys, as it builds no model."""
        model, source, grid = self.wrapper.model, self.wrapper.source, self.wrapper.grid
        own_dtypes, rounded, untrained = {}, {}, Untrained()
        if not self.wrapper.adapter:
            own_dtypes = source.own_dtypes
            rounded = _published_rounding(model, grid) if grid else {}
            untrained = Untrained.find(model, source.base_files, is_loaded=source.loaded is not None)
        settings = json.loads(json.dumps(self.model_settings))  # in JSON's types alone, for `yaml.safe_dump`
        return settings | {
            "architecture": type(model).__name__,
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            "base_dtype": str(source.dtype).removeprefix("torch."),
            "own_dtypes": own_dtypes,
            "keep_in_fp32": sorted(model._keep_in_fp32_modules_strict or ()),
            "rounded": rounded,
            "base": {"name": source.lasting_name, "revision": source.settings.revision, "untrained": asdict(untrained)},
        }

    def _describe_optimizer(self) -> dict[str, Any]:
        if self.optimizer is None:
            return {"optimizer": None, "groups": []}
        return {"optimizer": type(self.optimizer).__name__, "groups": named_groups(self.wrapper, self.optimizer)}


def _write_config(folder: Path, wrapper: ModelWrapper) -> None:
    """Write config.json, with the processor and the code that `from_pretrained` needs beside it."""
    model, source, base = wrapper.model, wrapper.source, wrapper.source.base_files
    config = deepcopy(model.config)
    if config.model_type != source.config.model_type and config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        # The text model of a multimodal checkpoint, which AutoModelForCausalLM knows only inside the whole config.
        text_config, config = config, deepcopy(source.config)
        config.text_config = text_config
    if base and other_modalities(model):
        write_files(folder, base.matching(*PROCESSOR))
    if base and getattr(config, "auto_map", None):
        write_files(folder, base.matching(*CODE))
    config.architectures = [type(model).__name__]
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    (folder / CONFIG).write_bytes(as_bytes(portable_config(json.loads(config.to_json_string()), base)))


def _write_prompting_files(
    folder: Path, wrapper: ModelWrapper, tokenizer: PreTrainedTokenizerBase, prompt_format: PromptFormat | None
) -> None:
    """Write all that it takes to prompt the model as it was trained, and to stop where it was trained to."""
    generation, base = deepcopy(wrapper.model.generation_config), wrapper.source.base_files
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


def _published_rounding(model: PreTrainedModel, grid: Grid) -> dict[str, bool]:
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


def named_groups(wrapper: ModelWrapper, optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Give the optimizer's parameter groups, with the name of each parameter that trains in its place."""
    names = {parameter: name for name, parameter in wrapper.trainable().items()}
    return [group | {"params": [names[p] for p in group["params"] if p in names]} for group in optimizer.param_groups]


def optimizer_tensors(wrapper: ModelWrapper, optimizer: torch.optim.Optimizer | None) -> Tensors:
    """Give the optimizer's state, named `<parameter>.<key>`, such as `lm_head.weight.exp_avg`."""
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
    """Estimate the bytes of the weights and the optimizer's state, before the first step has made that."""
    trained = sum(parameter.numel() for parameter in wrapper.trainable().values())
    return size_of(wrapper.weights()) + OPTIMIZERS[optimizer].state_bytes * trained


class CheckpointWriter:
    """Every rank must make the same calls. The files are dealt in turn, and each rank writes only its own."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        # A channel of the thread's own, so that its collectives do not mix with training's.
        self._background_ranks = Ranks.connect(ranks.patience) if ranks.size > 1 else ranks
        self._pending: Future[None] | None = None

    @property
    def has_failed(self) -> bool:
        """Whether `wait` would raise. Ranks may learn this at different moments."""
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        """Return once the last checkpoint is whole, or raise why it is not."""
        pending, self._pending = self._pending, None
        if pending:
            self._thread.shutdown()
            pending.result()

    def save(
        self,
        target: Path,
        state: LiveState,
        loop_state: dict[str, Any],
        manifest: Manifest,
        *,
        overlap: bool = False,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        """Write `state` and `loop_state` to `target`. Once the checkpoint is whole, rank 0 calls `then`.

        With `overlap`, and host memory for a copy of the tensors, this returns early and a thread does the writing.
        """
        self.wait()
        ranks, weights = self.ranks, state.wrapper.weights()
        moments = optimizer_tensors(state.wrapper, state.optimizer)
        checksums = {"weights": tensor_checksums(weights, ranks), "optimizer": tensor_checksums(moments, ranks)}
        manifest = replace(manifest, tensors=checksums)
        ranks.run_on_all(lambda: _require_sound(weights, manifest))
        ranks.run_on_rank0(lambda: _require_replaceable(target))

        if adapter := state.wrapper.adapter:  # which is always one file, as peft expects
            files = [Shard(f"{layout.ADAPTER}/{adapter_files.WEIGHTS}", weights, adapter.as_saved)]
        else:
            rename = partial(as_published, state.wrapper.model)
            files = shards.split(weights, f"{layout.WEIGHTS}/model", ranks.size, rename)
        files += shards.split(moments, f"{layout.OPTIMIZER}/state", ranks.size)

        def describe(folder: Path) -> Iterator[Path]:
            (folder / layout.TRAINER).write_bytes(as_plain_data(loop_state))
            return state.write_descriptions(folder)

        def finish(held: list[Shard]) -> None:
            draft.write(partial(_write, held))
            draft.write_on_rank0(lambda folder: shards.write_index(layout.model_folder(folder)))
            draft.publish(manifest)
            draft.ranks.run_on_rank0(atomic.writing(target)(then))

        draft = Draft(target, ranks)
        draft.write_on_rank0(describe)
        if overlap and can_spare(sum(size_of(file.tensors) for file in files[ranks.rank :: ranks.size]), ranks):
            draft.ranks, self._thread = self._background_ranks, ThreadPoolExecutor(1, "checkpoint")
            self._pending = self._thread.submit(finish, self._collect(files, copy=True))
            return
        # In rounds of one file a rank, which they write side by side, so that none holds much in host memory.
        for first in range(0, len(files), ranks.size):
            draft.write(partial(_write, self._collect(files[first : first + ranks.size], copy=False)))
        finish([])

    def _collect(self, files: list[Shard], copy: bool) -> list[Shard]:
        """Gather each file's whole tensors to the host of the rank whose turn it is, and give this rank's files.

        With `copy` they share no memory with the live tensors, so training may go on while they are written.
        """
        held = []
        for number, file in enumerate(files):
            is_own, collected = number % self.ranks.size == self.ranks.rank, {}
            for name, tensor in file.tensors.items():
                tensor = whole(tensor)  # with all ranks
                if is_own:
                    collected[name] = tensor.to("cpu", copy=copy)
            if is_own:
                held.append(replace(file, tensors=collected))
        return held


def _write(held: list[Shard], folder: Path) -> Iterator[Path]:
    while held:  # popped, so that each file's memory is freed once it is written
        yield held.pop().write(folder)


def _require_replaceable(target: Path) -> None:
    if target.exists() and not Manifest.find(target) and not atomic.is_empty(target):
        raise InputError(f"{target} exists and is not a checkpoint of sftlib's; save to another path")


def _require_sound(weights: Tensors, manifest: Manifest) -> None:
    """A broken state must not be saved, or pruning would replace good checkpoints with it."""
    for name, tensor in weights.items():
        if tensor.requires_grad and not local(tensor).sum().isfinite():
            raise SftlibError(
                f"{name} is not finite after step {manifest.step}, so no checkpoint was saved; "
                "start again, or from an earlier one if there is one, with a lower --lr"
            )
    for name, checksum in (manifest.tensors["weights"] | manifest.tensors["optimizer"]).items():
        if checksum == COPIES_DIFFER:
            raise SftlibError(f"{name} is {COPIES_DIFFER} after step {manifest.step}, so no checkpoint was saved")


def as_plain_data(loop_state: dict[str, Any]) -> bytes:
    """Give the bytes of trainer.pt. They are loaded once here, so that what a resume would refuse fails at the save."""
    buffer = io.BytesIO()
    torch.save(loop_state, buffer)
    try:
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except pickle.UnpicklingError:
        objects = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(buffer.getvalue())))
        raise InputError(
            f"a callback's or a scheduler's state holds {objects}, which could be loaded only by running code; "
            "return tensors and plain values from its state_dict, and have save_hyperparameters ignore the rest"
        ) from None
    return buffer.getvalue()
