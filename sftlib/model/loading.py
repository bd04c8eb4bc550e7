"""Load a model's weights, whole or straight into shards."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel
from transformers.distributed import DistributedConfig
from transformers.utils import logging as transformers_logging

from sftlib.console import listed, say, warn
from sftlib.distributed.parallel_layout import ParallelLayout
from sftlib.errors import InputError
from sftlib.model import patches, sharding
from sftlib.model.base_files import UNTRAINED_STEM
from sftlib.model.blocks import table_of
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
    quantization: BitsAndBytesConfig | None = None,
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
            f"--model {source.name} has no weights for {listed(missing, 3)}, which would start at random; "
            "choose a model that was saved as a causal language model"
        )
    if unused := sorted(report["unexpected_keys"]):
        warn(f"{source.name} has weights that a causal language model does not use: {listed(unused, 3)}")
    return wrapper


def load_like(wrapper: ModelWrapper, folder: Path, dtype: torch.dtype, *, own_config: bool) -> ModelWrapper:
    """The weights in `folder`, placed as `wrapper`'s are. No code comes from the folder, as the class is given."""
    options: dict[str, Any] = {"dtype": dtype, "use_safetensors": True, "local_files_only": True}
    if not own_config:
        options["config"] = copy.deepcopy(wrapper.model.config)
    twin = ModelWrapper(None, wrapper.source, wrapper.parallel, "fp32")
    twin.tensor_plan = wrapper.tensor_plan
    require_exact_keys(folder, _load(type(wrapper.model), str(folder), options, twin, vocabulary=0))
    return twin


def require_exact_keys(folder: Path, report: dict[str, Any]) -> None:
    """Refuse a folder unless transformers' `report` on loading it says that every weight found its place."""
    has_untrained = any(folder.glob(f"{UNTRAINED_STEM}-*"))  # which transformers did not load from the base either
    for kind in ("missing", "mismatched") if has_untrained else ("missing", "unexpected", "mismatched"):
        if keys := sorted(map(str, report[f"{kind}_keys"])):
            raise InputError(f"{folder} does not fit its model: it has {kind} weights: {listed(keys, 3)}")


def _load(kind: Any, name: str, options: dict[str, Any], wrapper: ModelWrapper, vocabulary: int) -> dict[str, Any]:
    """Give the empty `wrapper` a model from the class `kind`, and return transformers' report on the weights.

    What can be is sharded while the model is still empty, so that a rank reads only its own part. The rest, which is
    experts that do not split evenly and embeddings that must grow, is loaded whole and sharded afterwards.
    """
    parallel, is_trusted = wrapper.parallel, wrapper.source.settings.trust_remote_code
    tied: dict[str, str] = {}  # for each weight that was tied before it loaded, the name of its original

    def shard_empty(model: PreTrainedModel) -> None:
        wrapper.model = model
        if parallel.tensor_ranks > 1:
            sharding.split_tensors(wrapper, keep_vocabulary_whole=must_grow(model, vocabulary))
        if not parallel.sharded:
            return
        # An empty model is not tied yet. FSDP would take a tied pair for two weights, and one would go stale.
        model.tie_weights(recompute_mapping=False)
        tied.update(model.all_tied_weights_keys)
        if not sharding.shard_blocks(wrapper, is_loaded=False):
            warn(f"the experts do not split over {parallel.shard_ranks} ranks, so each rank first loads them whole")
        elif not must_grow(model, vocabulary):  # the root takes every weight that no block has, so it comes last
            sharding.shard_root(wrapper)

    to_host = patches.loading_to_host() if parallel.offloaded else nullcontext()
    try:
        with quietly(), patches.hub_kernels(allowed=is_trusted), to_host, patches.before_weights_load(shard_empty):
            model, report = kind.from_pretrained(
                name,
                **options,
                device_map={"": torch.device("cpu") if parallel.offloaded else parallel.device},
                distributed_config=DistributedConfig(),
                use_kernels=False,  # by default transformers swaps a GPU model's layers for kernels that it downloads
                allow_all_kernels=is_trusted,
                output_loading_info=True,
            )
    except SafetensorError as error:
        raise InputError(f"the weights of {name} are damaged ({error}); download or copy them again") from error
    vars(model.config).pop("distributed_config", None)
    for copy_name, original in tied.items():  # transformers unties a pair for which the files hold different values
        if model.get_parameter_or_buffer(copy_name) is not model.get_parameter_or_buffer(original):
            raise InputError(
                f"the config of {name} ties {copy_name} to {original}, but its weights differ, so it cannot be "
                "sharded; set tie_word_embeddings to false in its config.json"
            )
    if must_grow(model, vocabulary):
        grow_embeddings(model, vocabulary)
    sharding.place(wrapper)
    wrapper.eval()
    return report


def must_grow(model: PreTrainedModel, vocabulary: int) -> bool:
    return vocabulary > len(table_of(model.get_input_embeddings()))


def grow_embeddings(model: PreTrainedModel, vocabulary: int) -> None:
    """New rows start as the mean of the old ones, so every rank gets the same and the old predictions barely move."""
    old = len(table_of(model.get_input_embeddings()))
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    with torch.no_grad():
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            for parameter in layer.parameters():
                parameter[old:] = parameter[:old].mean(0)
    say(f"The tokenizer has {vocabulary - old} more tokens than the model, so the embeddings grow to {vocabulary:,}.")


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' progress bar and load report, which every rank would print. Callers read the report."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    previous_hook = transformers_logging.set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | {"disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        transformers_logging.set_tqdm_hook(previous_hook)
