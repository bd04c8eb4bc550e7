"""Set a field of a run's config from a flag, a config file or `--set`, and refuse other trainers' settings."""

import typing
from typing import TYPE_CHECKING, Any

from sftlib.cli.config_file import from_yaml
from sftlib.cli.flags import from_text
from sftlib.errors import InputError
from sftlib.settings.fields import alternatives, hints
from sftlib.settings.run import GROUPS

if TYPE_CHECKING:
    import fiddle as fdl

_BATCH = (
    "a step is set by --global-batch-size, its examples over all ranks: multiply your per-device batch size by your "
    "accumulation steps and your devices. Memory is set apart from that, by --micro-batch-tokens"
)
# Flags that people know from other trainers, and what to use instead. They are parsed only to be refused with that.
FROM_OTHER_TRAINERS = {
    **dict.fromkeys(("batch-size", "per-device-train-batch-size", "micro-batch-size"), _BATCH),
    **dict.fromkeys(("grad-accum", "gradient-accumulation-steps", "accumulate-grad-batches"), _BATCH),
    "learning-rate": "use --lr",
    "num-train-epochs": "use --epochs",
    "output-dir": "use --ckpt-folder",
    "model-name-or-path": "use --model",
    "dataset-name": "use --data",
    "max-seq-length": "use --max-length",
    "gradient-checkpointing": "use --activation-checkpointing",
    "resume-from-checkpoint": "use --resume",
    "bf16": "use --precision bf16",
    "fp16": "use --precision fp16",
}


def apply_edit(config: "fdl.Config[Any]", path: str, value: Any) -> str:
    """Set one field of the config, from a value that may still be text. Gives the field's name."""
    from sftlib import config as run_config

    refuse_foreign(path)
    if path in run_config.EXTRAS:
        name, value = path, from_yaml(value, path)
    else:
        group, name = run_config.find_field(path)
        value = _typed(value, hints(GROUPS[group])[name])
    run_config.set_field(config, path, value)
    return name


def _typed(value: Any, hint: Any) -> Any:
    """Text is read by the field's type, so `1e-4` is a number although YAML takes it for a word.

    "[0.8, 0.9]", tuple[float, float]  ->  [0.8, 0.9]
    """
    tuples = [kind for kind in alternatives(hint) if typing.get_origin(kind) is tuple]
    if tuples:
        return _typed_items(value, typing.get_args(tuples[0])[0])
    if isinstance(value, str):
        return from_text(value, hint)
    return value


def _typed_items(value: Any, item_hint: Any) -> Any:
    if isinstance(value, str) and value.startswith(("[", "(")):
        value = [item.strip(" '\"") for item in value[1:-1].split(",") if item.strip()]
    if not isinstance(value, list):
        return value  # a single item, which the settings take for a list of one
    return [_typed(item, item_hint) for item in value]


def refuse_foreign(name: str) -> None:
    """Refuse another trainer's setting, from a flag, a config file or `--set`, and name sftlib's own."""
    flag = name.replace("_", "-")
    if flag in FROM_OTHER_TRAINERS:
        raise InputError(f"sftlib has no --{flag}; {FROM_OTHER_TRAINERS[flag]}")
