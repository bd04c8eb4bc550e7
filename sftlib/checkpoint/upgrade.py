"""The records of format 1, which sftlib 0.1.0 and 0.2.0 wrote, in the form of today's `RunRecord`.

They are upgraded as they are read. Format 1 kept one part of the record in run.json, and another in each checkpoint.
"""

import json
import re
import shlex
from collections.abc import Callable
from typing import Any

import yaml

from sftlib.checkpoint import layout
from sftlib.errors import InputError
from sftlib.paths import without_credentials

Read = Callable[[str], bytes | None]  # a file's content by its path, if it is there
Json = dict[str, Any]

_MIRROR_ID = "mirror-id"  # the file that held a run's owner

# Today's names for the keys that are not a flag's spelling.
_NAMES = {
    "the tokenizer's fingerprint": "tokenizer",
    "the step plan's version": "sampler_version",
    "the training data": "train_data",
    "the tokens that the adapter trains": "lora_tokens",
    "the fingerprint of the base model's weights": "base_weights",
    "the fingerprint of the base model's embedding": "base_embedding",
    "the fingerprint of the base model's 4-bit weights": "base_4bit_weights",
    "the fingerprint of the loaded model's frozen weights": "frozen",
    "the number of steps": "steps",
    "the validation data": "validation_data",
    "the number of ranks": "ranks",
    "the device": "accelerator",
}
_IN_EVERY_IDENTITY = (
    *("tokenizer", "seed", "global_batch_size", "shuffle", "group_size", "sampler_version", "train_data"),
    *("optimizer", "qat4", "load_in_4bit", "lora_r"),
)
_IN_SOME_IDENTITIES = ("lora_alpha", "lora_targets", "base_weights", "base_embedding", "base_4bit_weights", "frozen")

# sftlib 0.1.0 stored these facts only as lines of its summary.
_COUNTS_IN_0_1 = re.compile(
    r"Validation: ([\d,]+) examples?(?: in [\d,]+ groups?)?, ([\d,]+) tokens \([^)]*\)(?:, and ([\d,]+) overlong)?"
)
_SAMPLE_NOTE_IN_0_1 = "The bundled sample is a small model-written set"


def checkpoint_record(stored: Json, read: Read, checkpoint: str) -> Json:
    """`stored` is the `run` of a checkpoint's manifest, and `checkpoint` is the folder's path for `read`."""
    if "format_version" in stored:
        return stored
    identity = _renamed(stored["identity"])
    chosen = _renamed(stored["tuning"] | stored["layout"] | stored["choices"])
    chosen["accelerator"] = chosen["accelerator"].replace("cuda", "gpu")
    if "lora_tokens" in identity:
        chosen["lora_tokens"] = identity.pop("lora_tokens")
    _require_known(identity, checkpoint)
    described = yaml.safe_load(read(f"{checkpoint}/{layout.MODEL_SETTINGS}") or "{}")
    model = chosen.pop("model", described.get("model"))
    in_weights, in_adapter = (f"{checkpoint}/{part}/prompt_format.json" for part in (layout.WEIGHTS, layout.ADAPTER))
    return {
        "settings": {"model": model, "data_rules": 1},
        "chosen": chosen,
        "base": described.get("base", {}).get("name", model),
        "prompt_format": json.loads(read(in_weights) or read(in_adapter) or "null"),
        "identity": identity,
        "model_config": stored["model_config"],
        "position": stored["position"],
    }


def run_record(stored: Json, read: Read, newest_checkpoint: Callable[[], Json]) -> Json:
    """`stored` is the content of run.json, and `read` gives the run's other files."""
    if "format_version" in stored:
        return stored
    if "validation" not in stored:
        stored = _with_counts_of_0_1(stored)
    in_checkpoint = newest_checkpoint()
    settings = stored["settings"] | {"data_rules": 1}
    # The query of a URL was hidden in every setting, but the prompt format has the template whole.
    template = (in_checkpoint.get("prompt_format") or {}).get("prompt_template")
    if template and without_credentials(template) == settings.get("prompt_template"):
        settings["prompt_template"] = template
    record = in_checkpoint | stored
    record |= {"settings": settings, "chosen": in_checkpoint.get("chosen", {}) | stored["chosen"], "position": {}}
    record.setdefault("base", settings.get("model"))
    if record["validation"]:
        record["validation"] = record["validation"] | {"sources": _validated_sources(read)}
    return with_owner(record, read)


def loop_state(stored: Json) -> Json:
    """`stored` is the content of trainer.pt, in which format 1 had two callbacks of sftlib's own."""
    if "validation" in stored:
        return stored
    callbacks = dict(stored.get("callbacks", {}))
    validation = callbacks.pop("Validate", None)
    if validation:
        validation = {"as_in_0_1": True, "has_old_rules": True} | validation
    wandb_id = callbacks.pop("TrackWithWandb", {}).get("run_id")
    return stored | {"callbacks": callbacks, "validation": validation or {}, "wandb_id": wandb_id}


def with_owner(record: Json, read: Read) -> Json:
    return record | {"owner": record.get("owner") or (read(_MIRROR_ID) or b"").decode() or None}


def _renamed(entries: Json) -> Json:
    return {_NAMES.get(key, key.removeprefix("--").replace("-", "_")): value for key, value in entries.items()}


def _require_known(identity: Json, checkpoint: str) -> None:
    """With an identity that cannot be compared in full, the run might go on with other steps."""
    unknown = identity.keys() - {*_IN_EVERY_IDENTITY, *_IN_SOME_IDENTITIES}
    missing = set(_IN_EVERY_IDENTITY) - identity.keys()
    if unknown or missing:
        raise InputError(
            f"cannot resume from {checkpoint}: this version of sftlib cannot check its {min(unknown | missing)!r}. "
            "Upgrade sftlib, or start a new run from its weights, in a new --ckpt-folder, with "
            f"--model {shlex.quote(checkpoint)}"
        )


def _validated_sources(read: Read) -> dict[str, None]:
    """Their names, in order, as the last validation has them. Their fingerprints were not stored."""
    lines = [line for line in (read(layout.METRICS) or b"").splitlines() if b'"val_loss"' in line]
    keys = re.findall(rb'("val_loss/(?:[^"\\]|\\.)*")', lines[-1]) if lines else []
    return dict.fromkeys(json.loads(key).partition("/")[2] for key in keys)


def _with_counts_of_0_1(stored: Json) -> Json:
    lines = [str(line) for line in stored["data"]]
    validation = None
    for line in lines:
        if match := _COUNTS_IN_0_1.match(line):
            examples, tokens, overlong = (int(number.replace(",", "")) for number in match.groups(default="0"))
            validation = {"examples": examples, "tokens": tokens, "overlong": overlong}
    lines = [line for line in lines if not line.startswith(_SAMPLE_NOTE_IN_0_1)]
    return stored | {"data": lines, "validation": validation}
