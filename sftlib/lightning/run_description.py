"""The `RunRecord` and the model card of a live run."""

import json
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from sftlib.checkpoint.record import DataRecord, RunRecord
from sftlib.data.batching import sampler
from sftlib.data.batching.mix import shares
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.readers.sources import is_files
from sftlib.generation.generator import stop_tokens
from sftlib.lightning import updates
from sftlib.lightning.datamodule import SFTDataModule
from sftlib.model import fingerprints
from sftlib.reporting.model_card import model_card
from sftlib.reporting.usage import Usage
from sftlib.settings.fields import as_keywords, as_plain
from sftlib.settings.lora import DEFAULT_GRID
from sftlib.settings.sources import as_mapping
from sftlib.version import __version__

_BASE_ENTRIES = {
    fingerprints.WEIGHTS: "base_weights",
    fingerprints.EMBEDDING: "base_embedding",
    fingerprints.QUANTIZED: "base_4bit_weights",
}

# Entries of a model's config that say where it came from or how it generates, and not what it computes.
_INCIDENTAL = {"_name_or_path", "transformers_version", "architectures", "dtype", "use_cache", "auto_map"}
_INCIDENTAL.add("bnb_4bit_compute_dtype")  # follows --precision, which may change


def plan_of(module: Any, data: SFTDataModule) -> RunRecord:
    """What is known of a run before its weights load."""
    settings, base = module.settings, module.holder.base
    identity = {
        "tokenizer": fingerprint(data.encoder.tokenizer.get_vocab()),
        "seed": data.settings.seed,
        "global_batch_size": data.settings.global_batch_size,
        "shuffle": data.settings.shuffle,
        "group_size": data.settings.group_size,
        "sampler_version": sampler.VERSION,
        "train_data": _described(data.prepared.train),
        "optimizer": settings.optimizer,
        "qat4": settings.qat4 if settings.qat_grid == DEFAULT_GRID else settings.qat_grid,
        "load_in_4bit": settings.load_in_4bit,
    }
    if base.fingerprint:
        identity["base"] = base.fingerprint
    if settings.lora_r or (module.holder.loaded is None and not module.source.adapter):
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


def record_of(module: Any) -> RunRecord:
    """What a checkpoint of this step records."""
    data, strategy, wrapper = module.data, module.strategy, module.wrapper
    plan = plan_of(module, data)
    identity = plan.identity | _adapter_identity(wrapper.adapter)
    if module.holder.frozen:
        identity["frozen"] = fingerprint(module.holder.frozen)
    sources = [as_mapping(item)["source"] for item in data.settings.data]
    chosen = {
        **asdict(module.schedule),
        **data.reused_flags,
        "revision": module.holder.base.revision,
        "hub_data": [name for name in sources if isinstance(name, str) and _is_hub_id(name)],
        "validation_data": _described(data.prepared.val),
        "loss": as_plain(module.settings.loss),
        "max_length": data.encoder.max_length,
        "prompt_style": data.prompt_format.style,
        "strategy": strategy.name,
        "ranks": strategy.ranks.size,
        "accelerator": accelerator_name(module),
        "compile": wrapper.is_compiled,
        **module.choices,
    }
    if module.evaluator and module.evaluator.prompts:
        chosen["max_new_tokens"] = module.evaluator.max_new_tokens
    if adapter := wrapper.adapter:
        chosen["lora_dropout"] = getattr(adapter.config, "lora_dropout", 0.0)
        chosen |= {"lora_tokens": adapter.tokens, "rounds_base": adapter.note.rounds_base}
    return replace(
        plan,
        settings=plan.settings | as_plain(as_keywords(strategy.settings)),
        chosen={name: value for name, value in chosen.items() if value not in (None, []) or name in data.reused_flags},
        identity=identity,
        model_config=flat_config(wrapper.model.config),
        position=_position(module),
    )


def card_of(module: Any, record: RunRecord, rows: list[dict[str, Any]], step: int) -> str:
    adapter = module.wrapper.adapter
    usage = Usage.of(
        module.data.encoder,
        module.data.prompt_format,
        stops=stop_tokens(module.wrapper, module.data.encoder),
        is_adapter=adapter is not None,
        trust_remote_code=module.settings.trust_remote_code,
        whole_class=adapter and adapter.renaming.whole_class,
    )
    if updates.is_own(module):  # then the settings do not say how it was trained
        replaced = dict.fromkeys(("lr", "lr_schedule", "warmup_steps", "weight_decay"))
        optimizer = type(module.trainer.optimizers[0]).__name__
        record = replace(record, chosen=record.chosen | replaced | {"optimizer": optimizer})
    return model_card(record, rows, usage, step)


def accelerator_name(module: Any) -> str:
    """As --accelerator spells it."""
    return "gpu" if module.strategy.root_device.type == "cuda" else module.strategy.root_device.type


def flat_config(config: Any) -> dict[str, Any]:
    """A model's config with dotted keys, such as `rope_parameters.rope_theta`."""
    return _flatten(json.loads(config.to_json_string(use_diff=False)), "")


def fingerprint(value: Any) -> str:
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


def _position(module: Any) -> dict[str, Any]:
    optimizers = module.trainer.optimizers  # there are none yet while a checkpoint is being loaded
    return {
        "lr": float(optimizers[0].param_groups[0]["lr"]) if optimizers else None,
        "examples": fingerprint(module.data.step_source.indices(module.global_step).tolist()),
        "skipped_in_a_row": module.skipped_in_a_row,
        "loss_scale": asdict(module.loss_scale) if module.loss_scale else None,
        "oom_micro_batch_tokens": module.oom_micro_batch_tokens,
    }


def _described(dataset: TokenizedDataset | None) -> str:
    """Checkpoints store this text and a resume compares it, so it is never to be reworded."""
    if not dataset:
        return "none"
    text = f"{len(dataset):,} examples with fingerprint {dataset.fingerprint[:16]}"
    if dataset.weights:
        sizes = " + ".join(map(str, np.bincount(dataset.sources).tolist()))
        text += f", from sources of {sizes} in the shares {', '.join(map(str, shares(dataset.weights)))}"
    return text


def _adapter_identity(adapter: Any) -> dict[str, Any]:
    if adapter is None:
        return {"lora_r": None}
    kinds = sorted({name.rpartition(".")[2] for name in adapter.layers})
    return {
        "lora_r": getattr(adapter.config, "r", 0),  # another of PEFT's methods may have neither
        "lora_alpha": getattr(adapter.config, "lora_alpha", None),
        "lora_targets": f"{','.join(kinds)} ({len(adapter.layers)} layers)",
        **{_BASE_ENTRIES[part]: value for part, value in adapter.note.fingerprints.items()},
    }
