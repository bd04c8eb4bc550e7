"""Time a few real steps, and estimate the whole run from them."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from lightning.pytorch import Callback, Trainer

from sftlib.checkpoint.writer import checkpoint_size
from sftlib.console import clock, say
from sftlib.data.batching.tree import tree_size
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.distributed.hardware import peak_memory
from sftlib.engine.example_losses import cross_entropies
from sftlib.lightning.controller import announce
from sftlib.lightning.module import CausalLMModule
from sftlib.settings.run import EvaluationSettings
from sftlib.training.fit import Fit

WARM_STEPS, TIMED_STEPS = 3, 5  # the first steps also allocate memory and choose kernels
STEPS_SIZED = 200  # steps that are packed, but not run, to learn how large the run's steps are
EXAMPLES_TIMED = 48  # of the validation data, for each rank


class Benchmark(Callback):
    """The estimate leaves out checkpoints, as none is written."""

    def __init__(self, module: CausalLMModule, settings: EvaluationSettings, started: float) -> None:
        self.module, self.settings, self.started = module, settings, started
        self.rows: list[dict[str, Any]] = []
        self._start_up = self._first_validation = 0.0  # seconds

    def on_fit_start(self, *_: Any) -> None:
        announce(self.module.current_fit)
        self.module.current_fit.steps_to_score = WARM_STEPS + TIMED_STEPS

    def on_train_start(self, *_: Any) -> None:
        self._start_up = time.monotonic() - self.started + _scoring_seconds(self.module.current_fit)
        # The slowest one, as an untuned model seldom stops.
        self._first_validation = _validation_seconds(self.module.current_fit)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.rows.append(self.module.last_metrics)
        trainer.should_stop = len(self.rows) >= WARM_STEPS + TIMED_STEPS

    def on_train_end(self, *_: Any) -> None:
        fit = self.module.current_fit
        steps, timed = fit.data.steps, self.rows[WARM_STEPS:] or self.rows
        seconds = sum(row["seconds"] for row in timed)
        training = self._training_seconds(fit, timed)
        later_validations = math.ceil(steps / (self.settings.eval_every or steps))
        validating = self._first_validation + later_validations * _validation_seconds(fit)
        peak, tokens = _peak_with_heaviest_pass(fit)
        say(
            f"Speed: {sum(row['tokens'] for row in timed) / seconds:,.0f} tokens a second "
            f"({sum(row['examples'] for row in timed) / seconds:,.1f} examples), over {len(timed)} steps\n"
            f"Peak memory: {peak / 1e9:.2f} GB on the fullest rank, with the run's heaviest pass ({tokens:,} tokens)\n"
            f"Checkpoint: {checkpoint_size(fit.wrapper, fit.settings.optimizer) / 1e9:.3g} GB\n"
            f"Estimated time: {clock(self._start_up + training + validating)} ({clock(self._start_up)} to start, "
            f"{clock(training)} for {steps:,} steps, {clock(validating)} of validation), "
            "plus saving. Nothing was written."
        )

    def _training_seconds(self, fit: Fit, timed: list[dict[str, Any]]) -> float:
        """The steps so far, plus the tokens of those to come at the pace of the `timed` ones."""
        done, steps = len(self.rows), fit.data.steps
        seconds_per_token = statistics.median(row["seconds"] / _load(fit, row["step"] - 1) for row in timed)
        sample = np.unique(np.linspace(done, steps, STEPS_SIZED, endpoint=False).astype(int))
        mean_load = statistics.mean(_load(fit, step) for step in sample.tolist())
        return sum(row["seconds"] for row in self.rows) + seconds_per_token * mean_load * (steps - done)


def _scoring_seconds(fit: Fit) -> float:
    """For the preference pairs of the steps that are not run here, which a run scores before it trains."""
    engine, steps = fit.engine, fit.data.step_source
    left = steps.steps_to_see_all - fit.steps_to_score
    if fit.reference is None or left <= 0:
        return 0.0
    return left * _timed(lambda: cross_entropies(fit.wrapper, engine.plan, fit.ranks, steps.dataset, steps.indices(0)))


def _validation_seconds(fit: Fit) -> float:
    """Of one validation with the weights as they are now, scaled up from a part of it."""
    evaluator = fit.validation.evaluator
    if evaluator is None:
        return 0.0
    dataset, generator = evaluator.dataset, fit.validation.generator(fit.engine)
    count = EXAMPLES_TIMED * fit.wrapper.parallel.data_ranks
    some = dataset.by_group[:count]
    share = _size(dataset, some) / _size(dataset, range(len(dataset)))
    seconds = _timed(lambda: evaluator.losses(generator, some)) / share
    if evaluator.prompts:
        # The first call also checks the way of decoding, which a run does only once.
        replace(evaluator, prompts=evaluator.prompts[:1], max_new_tokens=1).predict(generator)
        part = replace(evaluator, prompts=evaluator.prompts[:count])
        seconds += _timed(lambda: part.predict(generator)) * len(evaluator.prompts) / len(part.prompts)
    return seconds


def _peak_with_heaviest_pass(fit: Fit) -> tuple[int, int]:
    """In bytes, and that pass's tokens. Every rank runs it, with the optimizer's state in place."""
    data, ranks = fit.data, fit.ranks
    microbatches = data.step_source.heaviest_microbatches(fit.engine.plan.packer, fit.wrapper.parallel.data_ranks)
    fit.engine.gradients.compute(fit.engine.plan, microbatches, sum(microbatch.targets for microbatch in microbatches))
    fit.engine.gradients.drop()
    return ranks.all_reduce_max([peak_memory(fit.wrapper.parallel.device)])[0], microbatches[0].size


def _size(dataset: TokenizedDataset, examples: Iterable[int]) -> int:
    return tree_size(sequence for example in examples for sequence in dataset.sequences(example))


def _load(fit: Fit, step: int) -> int:
    """The tokens that this rank computes in a step."""
    share = fit.engine.packed_step(step, fit.engine.plan.packer).share
    return sum(microbatch.computed_tokens for microbatch in share.microbatches)


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
