"""Write a checkpoint of a live model with all ranks.

Tensors are saved whole and by name, not as each rank's slices, so a checkpoint loads under any parallel layout and its
weights are a plain model folder. Each file is gathered to one rank, which spreads the host memory and the writing.
"""

import io
import json
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import PreTrainedTokenizerBase

from sftlib.checkpoint import atomic, layout, model_files, shards
from sftlib.checkpoint.model_files import Untrained
from sftlib.checkpoint.shards import Shard, Tensors, size_of
from sftlib.checkpoint.store import Draft, Manifest
from sftlib.data.encoding import PromptFormat
from sftlib.distributed.checksums import COPIES_DIFFER, tensor_checksums
from sftlib.distributed.hardware import can_spare
from sftlib.distributed.parallel_layout import local
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError, SftlibError
from sftlib.model import adapter_files
from sftlib.model.wrapper import ModelWrapper
from sftlib.optim import adamw8bit
from sftlib.optim.optimizer import OPTIMIZERS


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
            model_files.write_config(weights, self.wrapper)
        model_files.write_prompting_files(weights, self.wrapper, self.tokenizer, self.prompt_format)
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
            rounded = model_files.published_rounding(model, grid) if grid else {}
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
            rename = partial(model_files.as_published, state.wrapper.model)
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
        """Gather each file's tensors to the rank whose turn it is, and give this rank's files."""
        rank, size = self.ranks.rank, self.ranks.size
        return [file.collect(keep=number % size == rank, copy=copy) for number, file in enumerate(files)][rank::size]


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
