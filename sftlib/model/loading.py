"""Load a model's weights, whole or straight into shards."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from sftlib.console import say, warn
from sftlib.distributed.parallel_layout import ParallelLayout
from sftlib.errors import InputError
from sftlib.model import sharding, tensor_parallel
from sftlib.model.base_files import UNTRAINED_STEM
from sftlib.model.blocks import table_of
from sftlib.model.hub_kernels import hub_kernels
from sftlib.model.source import ModelSource, explaining_failures, hub_options
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import Precision


def load_wrapper(
    source: ModelSource,
    parallel: ParallelLayout,
    precision: Precision,
    *,
    dtype: torch.dtype = torch.float32,
    vocabulary: int = 0,
    quantization: Any = None,
) -> ModelWrapper:
    """The model with weights in `dtype`, and embeddings grown to hold `vocabulary` tokens."""
    settings = source.settings
    options = hub_options(settings) | {"config": source.config, "dtype": dtype}
    if settings.attn_implementation:
        options["attn_implementation"] = settings.attn_implementation
    if quantization:
        options["quantization_config"] = quantization
    wrapper = ModelWrapper(None, source, parallel, precision)
    with explaining_failures(settings):
        report = _load(AutoModelForCausalLM, source.name, options, wrapper, vocabulary)
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"--model {source.name} has no weights for {_first_few(missing)}, which would start at random; "
            "choose a model that was saved as a causal language model"
        )
    if unused := sorted(report["unexpected_keys"]):
        warn(f"{source.name} has weights that a causal language model does not use: {_first_few(unused)}")
    return wrapper


def load_like(wrapper: ModelWrapper, folder: Path, dtype: torch.dtype, *, own_config: bool) -> ModelWrapper:
    """The weights in `folder`, placed as `wrapper`'s are. No code comes from the folder, as the class is given."""
    options: dict[str, Any] = {"dtype": dtype, "use_safetensors": True, "local_files_only": True}
    if not own_config:
        options["config"] = copy.deepcopy(wrapper.model.config)
    twin = ModelWrapper(None, wrapper.source, wrapper.parallel, "fp32")
    twin.tensor_plan = wrapper.tensor_plan
    report = _load(type(wrapper.model), str(folder), options, twin, vocabulary=0)
    require_exact_keys(folder, report)
    return twin


def require_exact_keys(folder: Path, report: dict[str, Any]) -> None:
    """Refuse a folder unless transformers' `report` on loading it says that every weight found its place."""
    has_untrained = any(folder.glob(f"{UNTRAINED_STEM}-*"))  # which transformers did not load from the base either
    for kind in ("missing", "mismatched") if has_untrained else ("missing", "unexpected", "mismatched"):
        if keys := sorted(map(str, report[f"{kind}_keys"])):
            raise InputError(f"{folder} does not fit its model: it has {kind} weights: {_first_few(keys)}")


def _load(
    model_class: Any, name: str, options: dict[str, Any], wrapper: ModelWrapper, vocabulary: int
) -> dict[str, Any]:
    """Give the empty `wrapper` its model, and return transformers' report on the weights.

    What can be is sharded while the model is still empty, so that a rank reads only its own part. The rest, which is
    experts that do not split evenly and embeddings that must grow, is loaded whole and sharded afterwards.
    """
    parallel = wrapper.parallel
    tied: dict[str, str] = {}  # for each weight that was tied before it loaded, the name of its original

    def prepare(model: Any) -> None:
        wrapper.model = model
        if parallel.tensor_ranks > 1:
            tensor_parallel.split_model(wrapper, keep_vocabulary_whole=must_grow(model, vocabulary))
        if parallel.sharded:
            # An empty model is not tied yet. FSDP would take a tied pair for two weights, and one would go stale.
            model.tie_weights(recompute_mapping=False)
            tied.update(model.all_tied_weights_keys)
            _shard_empty_model(wrapper, vocabulary)

    model, report = _from_pretrained(model_class, name, options, wrapper, prepare)
    vars(model.config).pop("distributed_config", None)
    _require_still_tied(model, name, tied)
    if must_grow(model, vocabulary):
        grow_embeddings(model, vocabulary)
    if parallel.sharded and not isinstance(wrapper, FSDPModule):
        sharding.shard_blocks(wrapper, is_loaded=True)
        sharding.shard_root(wrapper)
    # FSDP offloads only parameters, so buffers that were loaded to the host must go to the device.
    for buffer in model.buffers():
        buffer.data = buffer.data.to(parallel.device)
    if parallel.sharded:
        sharding.adopt_loaded_weights(wrapper)
    wrapper.eval()
    return report


def _from_pretrained(
    model_class: Any, name: str, options: dict[str, Any], wrapper: ModelWrapper, prepare: Callable[[Any], None]
) -> tuple[Any, dict[str, Any]]:
    """The model and transformers' report. `prepare` gets the model once it is built, before any weight is read."""
    device = wrapper.parallel.device
    offloading: AbstractContextManager[None] = nullcontext()
    if wrapper.parallel.offloaded:
        device = torch.device("cpu")
        offloading = sharding.loading_to_host()
    # By default transformers swaps a GPU model's layers for kernels that it downloads.
    is_trusted = wrapper.source.settings.trust_remote_code
    options = options | {"use_kernels": False, "allow_all_kernels": is_trusted}
    try:
        with quietly(), hub_kernels(allowed=is_trusted), offloading, sharding.before_weights_load(prepare) as hook:
            return model_class.from_pretrained(
                name, **options, **hook, device_map={"": device}, output_loading_info=True
            )
    except SafetensorError as error:
        raise InputError(f"the weights of {name} are damaged ({error}); download or copy them again") from error


def _shard_empty_model(wrapper: ModelWrapper, vocabulary: int) -> None:
    """The root comes last, as it takes every weight that no block has. So it waits for anything that must wait."""
    blocks_are_sharded = sharding.shard_blocks(wrapper, is_loaded=False)
    if not blocks_are_sharded:
        warn(f"the experts do not split over {wrapper.parallel.shard_ranks} ranks, so each rank first loads them whole")
    elif not must_grow(wrapper.model, vocabulary):
        sharding.shard_root(wrapper)


def _require_still_tied(model: Any, name: str, tied: dict[str, str]) -> None:
    """transformers leaves a pair untied when the files hold different values for the two."""
    for copy_name, original in tied.items():
        if model.get_parameter_or_buffer(copy_name) is not model.get_parameter_or_buffer(original):
            raise InputError(
                f"the config of {name} ties {copy_name} to {original}, but its weights differ, so it cannot be "
                "sharded; set tie_word_embeddings to false in its config.json"
            )


def must_grow(model: Any, vocabulary: int) -> bool:
    return vocabulary > len(table_of(model.get_input_embeddings()))


def grow_embeddings(model: Any, vocabulary: int) -> None:
    """New rows start as the mean of the old ones, so every rank gets the same and the old predictions barely move."""
    old = model.get_input_embeddings().weight.shape[0]
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    with torch.no_grad():
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            for parameter in layer.parameters():
                parameter[old:] = parameter[:old].mean(0)
    say(f"The tokenizer has {vocabulary - old} more tokens than the model, so the embeddings grow to {vocabulary:,}.")


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' progress bar and load report, which every rank would print. Callers read the report."""

    def disabled_bar(make_bar: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return make_bar(*args, **(kwargs | {"disable": True}))

    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    previous_hook = transformers_logging.set_tqdm_hook(disabled_bar)
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        transformers_logging.set_tqdm_hook(previous_hook)


def _first_few(names: list[str]) -> str:
    text = ", ".join(names[:3])
    if len(names) > 3:
        text += f" and {len(names) - 3} more"
    return text
