"""Check that a checkpoint or an export is complete, undamaged and loadable."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from sftlib.checkpoint import layout, shards
from sftlib.checkpoint.locate import find_model
from sftlib.checkpoint.manifest import Damaged, Manifest, read_verified
from sftlib.data.encoding import load_tokenizer
from sftlib.distributed.checksums import differences, tensor_checksums
from sftlib.distributed.parallel_layout import ParallelLayout
from sftlib.distributed.ranks import Ranks
from sftlib.model.adapter_files import is_adapter
from sftlib.model.assembly import for_inference
from sftlib.model.loading import quietly, require_exact_keys
from sftlib.model.patches import hub_kernels
from sftlib.model.source import explaining_failures
from sftlib.settings.model import ModelSettings


def verify(folder: Path, settings: ModelSettings) -> Manifest:
    """The folder's manifest, once its files match it and the model loads.

    `settings` say only how to load: whether to trust the model's code, and where an adapter's base is.
    """
    manifest = read_verified(folder)
    source = layout.weights_of(folder) if manifest.kind == "checkpoint" else folder
    weights = _load_weights(source, settings)
    if manifest.kind != "export":  # an export has no loop state, and no checksums of its tensors
        read_loop_state(folder)
        _require_saved_tensors(folder, weights, manifest)
    return manifest


def _load_weights(source: Path, settings: ModelSettings) -> shards.Tensors:
    if not is_adapter(source):
        return load_plain(source, settings.trust_remote_code).state_dict()
    found = find_model(replace(settings, model=str(source)))
    return for_inference(
        found, len(found.tokenizer()), ParallelLayout(torch.device("cpu")), "bf16", None, Ranks()
    ).weights()


def _require_saved_tensors(checkpoint: Path, weights: shards.Tensors, manifest: Manifest) -> None:
    """Compare what was loaded with the checksums that were taken of the live tensors at the save."""
    found = {
        # A state dict also has the second name of a tied weight, which is not saved.
        "weights": {name: tensor for name, tensor in weights.items() if name in manifest.tensors["weights"]},
        "optimizer": dict(shards.read_folder(checkpoint / layout.OPTIMIZER)),
    }
    for part, tensors in found.items():
        wrong = differences(tensor_checksums(tensors, Ranks()), manifest.tensors[part])
        if wrong:
            raise Damaged(f"{checkpoint} does not load as it was saved: {wrong[0]}")


def load_plain(folder: Path, trust_remote_code: bool = False, dtype: torch.dtype | str = "auto") -> Any:
    """Load the tokenizer and the model as any user of transformers would. The weights stay memory-mapped."""
    load_tokenizer(str(folder), trust_remote_code=trust_remote_code, offline=True)
    with quietly(), explaining_failures(ModelSettings(str(folder))), hub_kernels(allowed=trust_remote_code):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    model, report = loaded
    require_exact_keys(folder, report)
    return model


def read_loop_state(checkpoint: Path) -> dict[str, Any]:
    """The state of Lightning's loops and callbacks. `weights_only` keeps the file from running code as it loads."""
    try:
        return torch.load(checkpoint / layout.TRAINER, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise Damaged(f"{checkpoint / layout.TRAINER} holds more than plain data, so it was not opened") from None
