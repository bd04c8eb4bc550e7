"""The model of --teacher: found and compared with the student before any weights load, and then loaded frozen."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import xxhash
from transformers import PreTrainedConfig

from sftlib.checkpoint.locate import find_model
from sftlib.console import counted, note, warn
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.evaluation.scored_rows import OwnRun
from sftlib.generation.prompting import saved_format
from sftlib.hashing import file_checksum
from sftlib.model import adapter_files, assembly, fingerprints
from sftlib.model.source import ModelSource, hub_options
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import ModelSettings


@dataclass
class Teacher:
    source: ModelSource
    fingerprint: str | None = None  # once its files have been read

    @classmethod
    def find(cls, name: str, student: ModelSettings) -> Self:
        with _as_teacher():
            settings = ModelSettings(name, trust_remote_code=student.trust_remote_code, offline=student.offline)
            return cls(find_model(settings))

    def require_fit_for(self, data: TokenizedDataset) -> None:
        with _as_teacher():
            own, students = self.source.tokenizer().get_vocab(), data.encoder.tokenizer.get_vocab()
        if differing := sorted({token for token, _ in own.items() ^ students.items()}):
            raise InputError(
                f"--teacher {self.source.name} and the student have different token ids: {len(differing):,} differ, "
                f"such as {differing[0]!r}; choose a teacher with the student's tokenizer"
            )
        if (limit := self.source.position_limit) and data.longest > limit:
            cause = f"--teacher {self.source.name} has {limit:,} positions, and an example has {data.longest:,} tokens"
            raise InputError(cause, {"To leave the longer ones out": {"max_length": limit, "overlong": "skip"}})

    def warn_if_trained_on(self, validation: TokenizedDataset) -> None:
        run = OwnRun.of(str(self.source.adapter.folder) if self.source.adapter else self.source.name)
        if run and (places := run.trained_on(validation, self.source, saved_format(self.source))):
            warn(
                f"the teacher was trained on {counted(len(places), 'validation example')}, which may flatter the "
                "student; give both runs the same validation data and --seed"
            )

    def read_fingerprint(self, ranks: Ranks) -> None:
        """Every rank must call this. Weights that are not in safetensors are known by their name."""
        if self.fingerprint:
            return
        source = self.source
        with _as_teacher():
            config, _ = PreTrainedConfig.get_config_dict(source.name, **hub_options(source.settings))
            parts = [fingerprints.of_files(source.settings, ranks) or source.lasting_name]
        parts.append(json.dumps({key: config[key] for key in sorted(config) if not key.startswith("_")}))
        if source.adapter:
            parts.append(file_checksum(source.adapter.folder / adapter_files.WEIGHTS))
        self.fingerprint = xxhash.xxh3_64_hexdigest("\n".join(parts).encode())

    def load(self, student: ModelWrapper, vocabulary: int, ranks: Ranks) -> ModelWrapper:
        """Placed as the student is, in the precision that it computes in."""
        note(f"Loading the weights of the teacher, {self.source.name}.")
        with _as_teacher():
            wrapper = assembly.for_inference(self.source, vocabulary, student.parallel, student.precision, None, ranks)
        return wrapper.requires_grad_(False)


@contextmanager
def _as_teacher() -> Iterator[None]:
    """A failure to find or to load a model names the flag that gave it."""
    try:
        yield
    except InputError as error:
        raise InputError(error.cause.replace("--model ", "--teacher ", 1)) from error
