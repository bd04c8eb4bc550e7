"""The facts that a `RunRecord` stores of a run's data and model, by which a resume knows the same run."""

import json
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from transformers import PreTrainedConfig

from sftlib.checkpoint.record import DataRecord, RunRecord
from sftlib.data.batching.sampler import shares
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.readers.folders import is_files
from sftlib.model import fingerprints
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.fields import as_keywords, as_plain
from sftlib.settings.model import DEFAULT_GRID
from sftlib.settings.sources import as_mapping
from sftlib.training.data import RunData
from sftlib.training.holder import ModelHolder
from sftlib.version import __version__

_BASE_ENTRIES = {
    fingerprints.WEIGHTS: "base_weights",
    fingerprints.EMBEDDING: "base_embedding",
    fingerprints.QUANTIZED: "base_4bit_weights",
}

# Entries of a model's config that say where it came from or how it generates, and not what it computes.
_INCIDENTAL = {"_name_or_path", "transformers_version", "architectures", "dtype", "use_cache", "auto_map"}
_INCIDENTAL.add("bnb_4bit_compute_dtype")  # follows --precision, which may change


def planned_record(holder: ModelHolder, data: RunData) -> RunRecord:
    """What is known of a run before its weights load."""
    settings, base = holder.settings, holder.base
    identity = {
        "tokenizer": fingerprint(data.encoder.tokenizer.get_vocab()),
        "seed": data.settings.seed,
        "global_batch_size": data.settings.global_batch_size,
        "shuffle": data.settings.shuffle,
        "group_size": data.settings.group_size,
        "sampler_version": data.settings.data_rules,
        "train_data": _described(data.prepared.train),
        "optimizer": settings.optimizer,
        "qat4": settings.qat4 if settings.qat_grid == DEFAULT_GRID else settings.qat_grid,
        "load_in_4bit": settings.load_in_4bit,
    }
    if holder.teacher is None or holder.teacher.fingerprint:
        identity["teacher"] = holder.teacher and holder.teacher.fingerprint
    if base.fingerprint:
        identity["base"] = base.fingerprint
    if settings.lora_r or (holder.loaded is None and not holder.source.adapter):
        identity["lora_r"] = settings.lora_r
    return RunRecord(
        settings=as_plain(as_keywords(settings, data.settings)),
        base=base.name,
        training=DataRecord.of(data.prepared.train),
        validation=DataRecord.of(data.prepared.val) if data.prepared.val else None,
        prompt_format=asdict(data.prompt_format),
        identity=identity,
        versions={"sftlib": __version__} | {name: version(name) for name in ("torch", "transformers", "lightning")},
    )


def data_choices(data: RunData) -> dict[str, Any]:
    """The values in use where a data setting left it to the run."""
    sources = [as_mapping(item)["source"] for item in data.settings.data]
    return {
        "hub_data": [name for name in sources if isinstance(name, str) and _is_hub_id(name)],
        "validation_data": _described(data.prepared.val),
        "max_length": data.encoder.max_length,
        "prompt_style": data.prompt_format.style,
    }


def flat_config(config: PreTrainedConfig) -> dict[str, Any]:
    """A model's config with dotted keys, such as `rope_parameters.rope_theta`."""
    return _flatten(json.loads(config.to_json_string(use_diff=False)), "")


def fingerprint(value: object) -> str:
    """A short hash of a JSON value, whatever the order of its keys. Checkpoints store it, so it must not change."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def _flatten(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if key in _INCIDENTAL:
            continue
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _is_hub_id(name: str) -> bool:
    return not is_files(name) and not Path(name).expanduser().exists()


def _described(dataset: TokenizedDataset | None) -> str:
    """Checkpoints store this text and a resume compares it, so it is never to be reworded."""
    if not dataset:
        return "none"
    text = f"{len(dataset):,} examples with fingerprint {dataset.fingerprint[:16]}"
    if dataset.weights:
        sizes = " + ".join(map(str, np.bincount(dataset.sources).tolist()))
        text += f", from sources of {sizes} in the shares {', '.join(map(str, shares(dataset.weights)))}"
    return text


def adapter_identity(wrapper: ModelWrapper) -> dict[str, Any]:
    adapter = wrapper.adapter
    if adapter is None:
        return {"lora_r": None}
    kinds = sorted({name.rpartition(".")[2] for name in adapter.layers})
    return {
        "lora_r": getattr(adapter.config, "r", 0),  # another of PEFT's methods may have neither
        "lora_alpha": getattr(adapter.config, "lora_alpha", None),
        "lora_targets": f"{','.join(kinds)} ({len(adapter.layers)} layers)",
        **{_BASE_ENTRIES[part]: value for part, value in adapter.note.fingerprints.items()},
    }
