"""What a run is: its base and data by content, its settings, its best step and its owner.

One record is kept in run.json, and in each checkpoint's manifest as it was at that step. A resume, a rerun, a branch
and the mirror all go by it.
"""

import contextlib
import json
import shlex
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from sftlib.checkpoint import atomic, layout, upgrade
from sftlib.checkpoint.store import FORMAT_VERSION, Manifest
from sftlib.console import counted
from sftlib.errors import InputError
from sftlib.settings.fields import as_flag
from sftlib.settings.run import OptimizerSettings

if TYPE_CHECKING:
    from sftlib.data.corpus.dataset import TokenizedDataset

# Groups of the values in use. A resume may change them, and says so.
UPDATE = (
    *(setting.name for setting in fields(OptimizerSettings) if setting.name not in ("optimizer", "teacher")),
    *("lora_dropout", "loss", "fp8_autocast", "model_accelerator"),
)
LAYOUT = ("strategy", "ranks", "accelerator")
CHOICES = ("precision", "threads", "micro_batch_tokens", "packing")  # which a resume on the same layout reuses
ANNOUNCED = ("model", "steps", *UPDATE, "validation_data", "compile", *LAYOUT, *CHOICES)

# What messages call an entry that has no flag of its name.
WORDING = {
    "tokenizer": "the tokenizer's fingerprint",
    "sampler_version": "the batch sampler's version",
    "train_data": "the training data",
    "validation_data": "the validation data",
    "base": "the fingerprint of the base model",
    "base_weights": "the fingerprint of the base model's weights",
    "base_embedding": "the fingerprint of the base model's embedding",
    "base_4bit_weights": "the fingerprint of the base model's 4-bit weights",
    "teacher": "the teacher's fingerprint",
    "frozen": "the fingerprint of the loaded model's frozen weights",
    "steps": "the number of steps",
    "ranks": "the number of ranks",
    **{name: name for name in ("group_size", "min_lr", "betas", "eps", "loss")},
}


@dataclass(frozen=True, kw_only=True)
class DataRecord:
    """Enough to tell whether data that is read again is the same."""

    examples: int
    tokens: int
    overlong: int  # further examples that are over --max-length
    fingerprint: str | None = None  # sftlib 0.1.0 stored none
    sources: dict[str, str | None] = field(default_factory=dict, compare=False)  # each one's fingerprint, by its name

    @classmethod
    def of(cls, dataset: "TokenizedDataset") -> Self:
        return cls(
            examples=len(dataset),
            tokens=dataset.tokens,
            overlong=dataset.overlong,
            fingerprint=dataset.fingerprint,
            sources=dict(dataset.source_fingerprints),
        )

    def matches(self, live: Self) -> bool:
        """Whether `live` is the data that was stored. With no stored fingerprint, only the counts can tell."""
        if self.fingerprint is None:
            live = replace(live, fingerprint=None)
        return self == live

    def names_for(self, live: Self) -> dict[str, str]:
        """For each of the `live` sources that this has too, the name that it has here."""
        if self.matches(live) and len(self.sources) == len(live.sources):
            return dict(zip(live.sources, self.sources, strict=True))
        by_content = {fingerprint: name for name, fingerprint in self.sources.items()}
        names = {name: by_content.get(fingerprint, name) for name, fingerprint in live.sources.items()}
        return names if len(set(names.values())) == len(names) else {}

    def __str__(self) -> str:
        text = f"{counted(self.examples, 'example')} of {counted(self.tokens, 'token')}"
        if self.overlong:
            text += f" and {self.overlong:,} overlong"
        if self.fingerprint:
            text += f" (fingerprint {self.fingerprint[:8]})"
        return text


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The fields' names are the stored keys, and their values are plain JSON."""

    format_version: int = FORMAT_VERSION
    owner: str | None = None  # a random id, the same in a run and in its mirror
    # Each time that training has started, oldest first: a random id, and the step that it went on from. A start
    # abandons all that lay past its step, so two copies of a run can tell which of their checkpoints still count.
    starts: dict[str, int] = field(default_factory=dict)
    directory: str | None = None  # that the relative paths among its settings start from

    settings: dict[str, Any] = field(default_factory=dict)  # by field name, without secrets
    flags: list[str] = field(default_factory=list)  # the names of those that the user gave, and no recipe or default
    chosen: dict[str, Any] = field(default_factory=dict)  # the values in use where a setting left it to the run

    base: str | None = None  # its hub id or absolute path
    training: DataRecord | None = None
    validation: DataRecord | None = None
    prompt_format: dict[str, Any] | None = None
    identity: dict[str, Any] = field(default_factory=dict)  # decides the steps and the model, so it must not change
    model_config: dict[str, Any] = field(default_factory=dict)  # the same
    position: dict[str, Any] = field(default_factory=dict)  # a checkpoint's next rate, examples and loss scale

    best_step: int | None = None
    earlier_bests: list[int] = field(default_factory=list)  # by a metric, or on data, that the run no longer goes by

    data: list[str] = field(default_factory=list)  # the lines of the data summary, for people alone
    warnings: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def write(self, run: Path, is_private: bool = False) -> None:
        with atomic.writing(run / layout.RUN_INFO):
            atomic.write_text(run / layout.RUN_INFO, json.dumps(self.to_json(), indent=1) + "\n", is_private)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        values = dict(stored)
        for part in ("training", "validation"):
            values[part] = DataRecord(**stored[part]) if stored.get(part) else None
        return cls(**values)

    @classmethod
    def of_checkpoint(cls, checkpoint: Path) -> Self:
        stored = Manifest.read(checkpoint).run
        return cls.from_json(upgrade.checkpoint_record(stored, _read_file, str(checkpoint)))

    @classmethod
    def of_run(cls, run: Path) -> Self | None:
        """None if neither its run.json nor a checkpoint can be read."""
        folders = [path.relative_to(run).as_posix() for path in layout.checkpoints(run).values()]
        return cls.in_files(lambda name: _read_file(run / name), folders)

    @classmethod
    def in_files(cls, read: upgrade.Read, checkpoints: list[str]) -> Self | None:
        """That of run.json or else of the newest of the `checkpoints`, in a run's folder or in a mirror."""

        def in_newest() -> dict[str, Any]:
            for name in reversed(checkpoints):
                manifest = read(f"{name}/{layout.MANIFEST}")
                with contextlib.suppress(ValueError, TypeError, KeyError):
                    return upgrade.checkpoint_record(json.loads(manifest or b"")["run"], read, name)
            return {}

        content = read(layout.RUN_INFO)
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            return cls.from_json(upgrade.run_record(json.loads(content or b""), read, in_newest))
        with contextlib.suppress(ValueError, TypeError, KeyError):
            if stored := in_newest():
                return cls.from_json(upgrade.with_owner(stored, read))
        return None

    @classmethod
    def beside(cls, path: Path) -> Self | None:
        """For a checkpoint, its weights or a finished model: that of the run which it lies in, or else its own."""
        run = None if layout.is_set_aside(path) else layout.run_of(path)
        if run and (record := cls.of_run(run)):
            return record
        checkpoint = layout.enclosing_checkpoint(path)
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            return cls.of_checkpoint(checkpoint) if layout.is_checkpoint(checkpoint) else None
        return None

    def in_use(self) -> dict[str, Any]:
        """The settings, with the run's choice in place of each that was automatic."""
        return self.settings | self.chosen

    def values(self, names: Iterable[str]) -> dict[str, Any]:
        in_use = {"loss": None} | self.in_use()
        return {name: in_use[name] for name in names if name in in_use}

    @property
    def kept_steps(self) -> list[int]:
        """Those whose checkpoints are never pruned."""
        return [step for step in (self.best_step, *self.earlier_bests) if step]

    def abandons_after(self, other: "RunRecord") -> int | None:
        """The step past which the starts that the `other` copy does not know of have abandoned its checkpoints."""
        return min((step for start, step in self.starts.items() if start not in other.starts), default=None)

    def changes_since(self, saved: "RunRecord", names: Collection[str] = ANNOUNCED) -> list[str]:
        """Each is worded as `--lr was 0.1 and is now 0.2`."""
        return changes(saved.values(names), self.values(names))

    def differences(self, saved: "RunRecord") -> list[str]:
        """What makes this another run than the `saved` one. Before the weights load, it has only some of the facts."""
        found = changes({"teacher": None} | saved.identity, self.identity)
        found += changes(saved.model_config, self.model_config, "the model's {}".format)[:3]  # it may differ in many
        # A model may move, but where anything else differs, another name is the likely cause.
        return found and self.changes_since(saved, ["model"]) + found

    def require_same_run(self, saved: "RunRecord", checkpoint: Path) -> None:
        if found := self.differences(saved):
            raise InputError(
                f"cannot resume from {checkpoint}, as that would change the steps or the model: {'; '.join(found)}. "
                "Restore the old values, or start a new run from its weights, in a new --ckpt-folder, with "
                f"--model {shlex.quote(str(checkpoint))}"
            )


def changes(old: dict[str, Any], new: dict[str, Any], wording: Callable[[str], str] | None = None) -> list[str]:
    """A key that only one side has is optional, or comes from another version of sftlib or of a library."""
    found = []
    for name in old:
        if name in new and old[name] != new[name]:
            subject = wording(name) if wording else WORDING.get(name, as_flag(name))
            was, now = ("not set" if value is None else value for value in (old[name], new[name]))
            found.append(f"{subject} was {was} and is now {now}")
    return found


def _read_file(path: Path | str) -> bytes | None:
    with contextlib.suppress(OSError):
        return Path(path).read_bytes()
    return None
