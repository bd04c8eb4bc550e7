"""A fit's validations: the prompts that they answer and their results so far, both of which a resumed run keeps."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from sftlib.console import note, waiting_for
from sftlib.engine.engine import TrainEngine
from sftlib.engine.preferences import Reference
from sftlib.errors import InputError
from sftlib.evaluation.evaluator import Evaluation, Evaluator
from sftlib.generation.generator import Generator
from sftlib.settings.run import ScoringSettings
from sftlib.training.data import RunData

OLD_MOST_NEW_TOKENS = 512  # up to sftlib 0.2.0


@dataclass(frozen=True, kw_only=True)
class History:
    """What a checkpoint stores under `validation`, so that the scores after a resume compare with those before."""

    rows: list[dict[str, Any]] = field(default_factory=list)  # each validation's metrics
    data: str | None = None  # the fingerprint of the data that they are about
    count: int = 0  # of the prompts that are answered, even if the run has become longer; 0 if that is not known
    max_new_tokens: int = 0  # the same
    as_in_0_1: bool = False  # sftlib 0.1.0 drew among last replies only, and without regard to sources
    has_old_rules: bool = False  # see `Evaluator`


class Validation:
    """`interval` is the Trainer's `val_check_interval`. With `is_training` off, every prompt is answered."""

    def __init__(
        self,
        data: RunData,
        settings: ScoringSettings,
        earlier: History,
        interval: object,
        is_training: bool,
        reference: Reference | None,
    ) -> None:
        dataset = data.prepared.val
        fingerprint = dataset.fingerprint if dataset else None
        if earlier.data not in (None, fingerprint):  # scores on other data cannot be compared with those to come
            earlier = History()
        self.history = replace(earlier, data=fingerprint)
        evaluator = _evaluator(data, settings, earlier)
        self.evaluator = evaluator = evaluator and replace(evaluator, reference=reference)
        self.has_new_limit = False  # whether the scores to come have another limit on new tokens than those so far
        self.last: Evaluation | None = None
        self._generator: Generator | None = None
        if evaluator is None or not evaluator.prompts:
            return
        count = settings.questions or earlier.count
        if not count and is_training:
            count = _affordable(evaluator, data, _validations(interval, data.steps))
        if count and count != "all":
            self.evaluator = evaluator = evaluator.with_subset(count, data.settings.seed, not earlier.as_in_0_1)
        self.has_new_limit = earlier.max_new_tokens not in (0, evaluator.max_new_tokens)
        self.history = replace(self.history, count=len(evaluator.prompts), max_new_tokens=evaluator.max_new_tokens)

    @property
    def rows(self) -> list[dict[str, Any]]:
        return self.history.rows

    def announce(self) -> None:
        """Say which prompts are answered, and warn of those that get no score."""
        evaluator = self.evaluator
        if evaluator is None:
            return
        if evaluator.runnable:
            note(f"Scores: {evaluator.in_words()}")
        evaluator.warn()

    def generator(self, engine: TrainEngine) -> Generator:
        """It is kept between validations, as it checks its way of decoding only once."""
        assert self.evaluator is not None
        if self._generator is None:
            self._generator = Generator(engine.wrapper, self.evaluator.dataset.encoder, engine.plan, engine.ranks)
        self._generator.plan = engine.plan  # whose micro-batches shrink if a step runs out of memory
        return self._generator

    @waiting_for("validating")
    def run(self, engine: TrainEngine) -> Evaluation:
        """Every rank must call this."""
        assert self.evaluator is not None
        self.last = self.evaluator.run(self.generator(engine))
        self.rows.append({"step": engine.steps_done, **self.last.validation_metrics()})
        return self.last


def _evaluator(data: RunData, settings: ScoringSettings, earlier: History) -> Evaluator | None:
    """With all the prompts that the run's rules allow."""
    if not data.prepared.val and settings.metric:
        raise InputError("--metric needs validation data; give --val-data or --val-fraction")
    if not data.prepared.val:
        return None
    evaluator = Evaluator.of(data.prepared.val, settings, data.labels)
    if earlier.has_old_rules:
        limit = settings.max_new_tokens or earlier.max_new_tokens or min(evaluator.max_new_tokens, OLD_MOST_NEW_TOKENS)
        evaluator = replace(evaluator, max_new_tokens=limit, longer_limits={}, has_old_rules=True)
    if earlier.as_in_0_1:
        evaluator = replace(evaluator, prompts=[prompt for prompt in evaluator.prompts if prompt.is_last])
    return evaluator


def _affordable(evaluator: Evaluator, data: RunData, validations: int) -> int:
    """How many prompts each validation has the time for. It is at least one for each source."""
    train = data.prepared.train
    examples = data.steps * min(data.settings.global_batch_size, len(train))
    count = evaluator.affordable_prompts(train.tokens / len(train) * examples, validations)
    return max(count, len(evaluator.dataset.source_names))


def _validations(interval: object, steps: int) -> int:
    """In the whole run, with the one before the first step. An interval of time counts as one, at the end."""
    if isinstance(interval, int):
        return 1 + math.ceil(steps / interval)
    if isinstance(interval, float) and interval > 0:  # a share of the run
        return 1 + min(steps, math.ceil(1 / interval))
    return 2
