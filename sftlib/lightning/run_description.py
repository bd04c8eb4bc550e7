"""What run.json, W&B and the model card are told of a live run."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sftlib.checkpoint.manifest import MODEL_CARD
from sftlib.checkpoint.run_info import DataCounts, RunInfo
from sftlib.data.corpus.summary import SAMPLE_NOTE
from sftlib.lightning import updates
from sftlib.reporting.model_card import model_card
from sftlib.reporting.usage import Usage
from sftlib.settings.fields import as_plain
from sftlib.version import __version__


def model_card_of(module: Any, run: RunInfo, rows: list[dict[str, Any]], folder: Path, step: int) -> dict[str, str]:
    """By its file's name."""
    usage = Usage.of(
        module.data.encoder,
        module.data.prompt_format,
        folder=str(folder),
        is_adapter=module.wrapper.adapter is not None,
        trust_remote_code=module.settings.trust_remote_code,
        whole_class=module.wrapper.adapter and module.wrapper.adapter.renaming.whole_class,
    )
    if updates.is_own(module):  # then the settings do not say how it was trained
        replaced = dict.fromkeys(("lr", "lr_schedule", "warmup_steps", "weight_decay"))
        run = replace(run, chosen=run.chosen | replaced | {"optimizer": type(module.trainer.optimizers[0]).__name__})
    return {MODEL_CARD: model_card(run, rows, usage, step)}


def accelerator_name(module: Any) -> str:
    """As --accelerator spells it."""
    return "gpu" if module.device.type == "cuda" else module.device.type


def describe_run(module: Any, config: dict[str, Any]) -> RunInfo:
    """What run.json, W&B's config and the model card say of a run."""
    data, schedule, strategy = module.data, module.schedule, module.strategy
    settings: dict[str, Any] = {}
    for name, part in config.items():
        if isinstance(part, dict):  # a group of settings
            settings |= part
        else:  # the loggers or the callbacks
            settings[name] = part
    return RunInfo(
        settings=settings,
        chosen={
            "steps": schedule.steps,
            "lr": schedule.lr,
            "warmup_steps": schedule.warmup_steps,
            **data.reused_flags,
            **({"revision": revision} if (revision := module.source.settings.revision) else {}),
            **({"loss": as_plain(module.settings.loss)} if module.settings.loss else {}),
            "max_length": data.encoder.max_length,
            "prompt_style": data.prompt_format.style,
            "strategy": strategy.name,
            "ranks": strategy.world_size,
            "accelerator": accelerator_name(module),
            "compile": module.wrapper.is_compiled,
            **module.choices,
        },
        data=[line for line in data.summary() if line != SAMPLE_NOTE],
        validation=DataCounts.of(data.prepared.val) if data.prepared.val else None,
        training=DataCounts.of(data.prepared.train),
        warnings=list(data.prepared.warnings),
        versions={"sftlib": __version__} | {name: version(name) for name in ("torch", "transformers", "lightning")},
    )
