"""A PEFT adapter's folder, and the note in it that says which base it belongs to."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sftlib.errors import InputError
from sftlib.settings.model import DEFAULT_GRID, Grid

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
BASE_NOTE = "adapter_base.json"
PREFIX = "base_model.model."  # of a model's weights, inside a PeftModel and in its file


@dataclass(frozen=True, kw_only=True)
class BaseNote:
    """What sftlib saves beside peft's files. The fields are the keys of `BASE_NOTE`, so they cannot be renamed.

    An adapter from another trainer has no note, and so no fingerprints.
    """

    fingerprints: dict[str, str] = field(default_factory=dict)  # of the base's weights, by what they cover
    qat4: bool = False
    load_in_4bit: bool = False
    qat_grid: Grid = DEFAULT_GRID
    rounds_base: bool = False  # whether a base that is finer than bf16 was rounded to it as an export rounds
    has_local_base: bool = False  # whose path the adapter's config does not give away

    @property
    def grid(self) -> Grid | None:
        return self.qat_grid if self.qat4 else None

    def save(self, folder: Path) -> None:
        (folder / BASE_NOTE).write_text(json.dumps(asdict(self), indent=2) + "\n")


@dataclass(frozen=True)
class SavedAdapter:
    """What an adapter's folder says of it, read without its weights and without importing peft."""

    folder: Path
    base: str  # the hub id or the folder of the model that it was trained on
    revision: str | None  # of that model
    note: BaseNote

    @classmethod
    def open(cls, folder: Path) -> "SavedAdapter":
        config = _read(folder / CONFIG)
        if config.get("peft_type") != "LORA":
            raise InputError(f"{folder} is a {config.get('peft_type')} adapter, and sftlib takes only LoRA")
        if not (folder / WEIGHTS).is_file():
            raise InputError(f"{folder} has no {WEIGHTS}; save the adapter again, in safetensors")
        base = config.get("base_model_name_or_path") or ""
        return cls(folder, base, config.get("revision"), read_note(folder))

    def require_base(self, name: str, fingerprints: dict[str, str]) -> None:
        """Refuse the model `name`, unless the fingerprints that both it and the note have are equal."""
        if any(fingerprints.get(part, stored) != stored for part, stored in self.note.fingerprints.items()):
            raise self.for_another_base(name)

    def for_another_base(self, name: str) -> InputError:
        return InputError(
            f"{self.folder} is for another base model: it was trained on {self.base or 'a local model'}, whose weights "
            f"were not those that {name} has now; give the base that it was trained on"
        )


def read_note(folder: Path) -> BaseNote:
    return BaseNote(**_read(folder / BASE_NOTE)) if (folder / BASE_NOTE).exists() else BaseNote()


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {path} ({error}); restore it from a copy") from error
