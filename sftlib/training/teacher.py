"""Learn from a --teacher: a target's loss is `(1 - weight) * cross-entropy + weight * KL(teacher, student)`.

The teacher is found and compared with the student before any weights load, and then loaded frozen. It runs each pass
just before the student, so it shares the same text. Its logits are taken in the student's chunks, so no step holds all
of either.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
import xxhash
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig

from sftlib.checkpoint.locate import find_model, require_whole_weights
from sftlib.console import counted, note, warn
from sftlib.data.batching.tree import MicroBatch
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.distributed.ranks import Ranks
from sftlib.engine.forking import Fork
from sftlib.engine.loss import Targets, logits_at, model_inputs, on_device, split_at_head
from sftlib.engine.objective import Objective
from sftlib.errors import InputError
from sftlib.evaluation.scored_rows import OwnRun
from sftlib.generation.prompting import saved_format
from sftlib.hashing import file_checksum
from sftlib.model import adapter_files, assembly, fingerprints
from sftlib.model.source import ModelSource, hub_options
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import ModelSettings
from sftlib.settings.run import ModuleSettings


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
            require_whole_weights(self.source, ranks)
            wrapper = assembly.for_inference(self.source, vocabulary, student.parallel, student.precision, None, ranks)
        return wrapper.requires_grad_(False)


class Distillation(Objective):
    def __init__(self, wrapper: ModelWrapper, settings: ModuleSettings, teacher: ModelWrapper) -> None:
        super().__init__(wrapper, settings)
        self.teacher, self.share = teacher, settings.teacher_weight
        self._forget()

    def _forget(self) -> None:
        self._fork: Fork | None = None
        self._states = torch.empty(0)  # the teacher's at each target of the pass
        self._to_logits: Callable[[Tensor], Tensor] = torch.clone  # from any of those

    @contextmanager
    def stepping(self, microbatches: list[MicroBatch], examples: Sequence[int]) -> Iterator[None]:
        plan = self.wrapper.plan.teacher
        assert plan is not None
        with super().stepping(microbatches, examples), self.teacher.evaluating(plan), torch.enable_grad():
            try:
                yield
            finally:
                self._forget()

    def pass_loss(self, wrapper: ModelWrapper, microbatch: MicroBatch, scale: float, **inputs: Any) -> Tensor:
        with torch.no_grad():
            if self._fork and microbatch.cached:
                self._fork.branch_loss(microbatch)
            elif microbatch.branches:
                self._fork = Fork(self.teacher, microbatch, self._run_teacher)
            else:
                self._run_teacher(self.teacher, microbatch)
        return super().pass_loss(wrapper, microbatch, scale, **inputs)

    def _run_teacher(self, teacher: ModelWrapper, microbatch: MicroBatch, **more_inputs: Any) -> Tensor:
        """Up to its head, if that can be run apart. FSDP keeps the head gathered until the step's end."""

        def run(teacher: ModelWrapper) -> Tensor:
            inputs, places = model_inputs(teacher, microbatch) | more_inputs, microbatch.target_places
            if teacher.plan.head_use == "chunked" and len(places):
                self._states, self._to_logits = split_at_head(teacher.model, inputs, on_device(teacher, places))
            else:
                self._states, self._to_logits = logits_at(teacher, places, inputs), torch.clone
            return self._states

        return teacher(run)

    def target_terms(self, logits: Tensor, targets: Targets) -> dict[str, Tensor]:
        terms = super().target_terms(logits, targets)
        with torch.no_grad(), self.teacher.autocast():
            taught = self._to_logits(self._states[targets.first : targets.first + len(targets.ids)])
        divergence = kl_divergence(taught, logits)
        return terms | {"loss": (1 - self.share) * terms["loss"] + self.share * divergence, "teacher_kl": divergence}


def kl_divergence(teacher_logits: Tensor, logits: Tensor) -> Tensor:
    """One value for each target. Models of one family pad their heads to different sizes, with ids of no token."""
    size = min(teacher_logits.shape[1], logits.shape[1])
    taught = functional.softmax(teacher_logits[:, :size], dim=1, dtype=torch.float32)
    own = functional.log_softmax(logits, dim=1, dtype=torch.float32)[:, :size]
    return -torch.special.entr(taught).sum(1) - (taught * own).sum(1)


@contextmanager
def _as_teacher() -> Iterator[None]:
    """A failure to find or to load a model names the flag that gave it."""
    try:
        yield
    except InputError as error:
        raise InputError(error.cause.replace("--model ", "--teacher ", 1)) from error
