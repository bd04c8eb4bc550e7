"""The one way to evaluate a model: its loss on a data set, and the scores of its greedy answers.

Validation during training, `Trainer.validate` and `sftlib evaluate` all run an `Evaluator`.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from sftlib.console import counted, warn
from sftlib.data.batching.microbatcher import MicroBatcher
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.corpus.selection import take_balanced
from sftlib.data.encoding.call_syntax import Call
from sftlib.data.example import EvalPrompt
from sftlib.engine.forking import total_loss
from sftlib.errors import InputError
from sftlib.evaluation.example_losses import ExampleLosses
from sftlib.evaluation.own_scores import Metric, load_metrics, own_scores
from sftlib.evaluation.scores import TOOL_TITLES, Prediction, as_prediction, score_names, totals, totals_by_source
from sftlib.evaluation.tool_scores import expected_calls
from sftlib.generation import reading
from sftlib.generation.generator import Generator
from sftlib.settings.evaluation import MOST_NEW_TOKENS, ScoringSettings

EXAMPLES_PER_RANK = 256  # packed at a time for the loss

SHARE_OF_RUN = 0.1  # of the training time, that generation aims at
FEWEST_PROMPTS, MOST_PROMPTS = 32, 1000
PROMPT_COST, NEW_TOKEN_COST = 1 / 3, 4  # of a token, where training on one costs 1
NEIGHBOURS = 5  # SQuAD questions drawn together, as they mostly share a passage


@dataclass(frozen=True)
class Evaluation:
    losses: ExampleLosses | None  # None if every example is overlong
    predictions: list[Prediction]
    failures: Sequence[str] = ()  # of the user's metrics

    @property
    def loss(self) -> float | None:
        """For each target token."""
        return self.losses.mean if self.losses else None

    def losses_by_source(self, key: str) -> dict[str, float]:
        parts = self.losses.by_source() if self.losses else {}
        return {f"{key}/{name}": part.mean for name, part in parts.items()}

    def counts_and_losses(self, dataset: TokenizedDataset) -> dict[str, Any]:
        """What `sftlib evaluate` reports beside the scores."""
        result: dict[str, Any] = {"examples": len(dataset) + dataset.overlong}
        if self.loss is not None:
            result["loss"] = self.loss
        if self.predictions:
            result["too_long"] = self.too_long
            result["cut_short"] = self.cut_short
        return result | self.losses_by_source("loss")

    def validation_metrics(self) -> dict[str, float | None]:
        """The keys of a validation's row in metrics.jsonl."""
        metrics = {"val_loss": self.loss, **totals(self.predictions)}
        if self.predictions:
            metrics["questions"] = len(self.predictions)
        if self.too_long:
            metrics["too_long"] = self.too_long
        return metrics | self.losses_by_source("val_loss") | totals_by_source(self.predictions)

    @property
    def too_long(self) -> int:
        """The questions that got no answer, as their prompts could not be run."""
        return sum(prediction.output is None for prediction in self.predictions)

    @property
    def cut_short(self) -> int:
        return sum(prediction.cut_short for prediction in self.predictions)

    @property
    def has_answers(self) -> bool:
        return self.too_long < len(self.predictions)

    def shortfall(self) -> str | None:
        """What held the scores down, other than the model's answers."""
        if not self.cut_short:
            return None
        share = f"{self.cut_short:,} of {counted(len(self.predictions) - self.too_long, 'answer')}"
        return f"{share} had not stopped at --max-new-tokens or the model's last position."


@dataclass(frozen=True)
class Evaluator:
    dataset: TokenizedDataset  # the loss is over all of it
    prompts: Sequence[EvalPrompt] = ()  # those of its prompts that are answered
    max_new_tokens: int = 0
    metrics: dict[str, Metric] = field(default_factory=dict)  # the user's own

    @classmethod
    def of(cls, dataset: TokenizedDataset, settings: ScoringSettings) -> Self:
        """With all the data set's prompts, or none if `max_new_tokens` is 0. By default that follows the references."""
        if settings.max_new_tokens == 0:
            return cls(dataset)
        prompts = dataset.eval_prompts()
        if not prompts and settings.metric:
            raise InputError("--metric scores generated answers, but the validation data has no prompts; drop it")
        if not prompts:  # plain text and ready-made ids have none
            return cls(dataset)
        max_new_tokens = settings.max_new_tokens or _enough_new_tokens(dataset, prompts)
        return cls(dataset, prompts, max_new_tokens, load_metrics(settings.metric))

    @property
    def metric_names(self) -> list[str]:
        """What a validation can be judged by."""
        names = ["val_loss", *self._score_names(None)]
        for number, source in enumerate(self.dataset.source_names if self.dataset.is_mixed else ()):
            own = ["val_loss"] * (number in self.dataset.sources) + self._score_names(source)
            names += [f"{name}/{source}" for name in own]
        return names

    def _score_names(self, source: str | None) -> list[str]:
        runnable = [prompt for prompt in self.runnable if source in (None, prompt.source)]
        if not runnable:
            return []
        expected = zip(self.prompts, self._expected[0], strict=True)
        has_calls = any(calls and source in (None, prompt.source) for prompt, calls in expected)
        return [*score_names(prompt.kind for prompt in runnable), *[*TOOL_TITLES] * has_calls, *self.metrics]

    @functools.cached_property
    def _expected(self) -> tuple[list[list[Call] | None], str | None]:
        return expected_calls(self.prompts, self.dataset.encoder)

    @property
    def tool_warning(self) -> str | None:
        return self._expected[1]

    def warn(self) -> None:
        """Of prompts and tool calls that will get no score."""
        for warning in filter(None, (self.too_long_warning(), self.tool_warning)):
            warn(warning)

    @property
    def runnable(self) -> list[EvalPrompt]:
        """The prompts that leave room for an answer."""
        return [prompt for prompt in self.prompts if prompt.longest < self.dataset.encoder.max_length]

    def too_long_warning(self) -> str | None:
        """About the other prompts, with the remedy."""
        encoder = self.dataset.encoder
        too_long = [prompt for prompt in self.prompts if prompt.longest >= encoder.max_length]
        if not too_long:
            return None
        longest = max(too_long, key=lambda prompt: prompt.longest)
        leave, count = ("leaves", "counts") if len(too_long) == 1 else ("leave", "count")
        outcome = f"and {count} as wrong" if self.runnable else "so no answer is generated and there are no scores"
        return (
            f"{len(too_long):,} of {counted(len(self.prompts), 'prompt')} to score {leave} no room in --max-length "
            f"{encoder.max_length}, {outcome}; {encoder.remedy(longest.longest, longest.kind)}"
        )

    def affordable_prompts(self, trained_tokens: float, validations: int) -> int:
        """How many each validation can answer. It follows from counts, not from timing, so a run repeats."""
        lengths = [len(ids) for prompt in self.prompts for ids in prompt.to_run]
        cost_of_one = PROMPT_COST * np.mean(lengths) + NEW_TOKEN_COST * self.max_new_tokens / 2
        cost = cost_of_one * (len(lengths) / len(self.prompts))  # a question is asked in each of its windows
        return int(np.clip(SHARE_OF_RUN * trained_tokens / validations / cost, FEWEST_PROMPTS, MOST_PROMPTS))

    def with_last_replies(self) -> Self:
        return replace(self, prompts=[prompt for prompt in self.prompts if prompt.is_last])

    def with_subset(self, count: int, seed: int, by_source: bool = True) -> Self:
        """With a seeded draw of `count` prompts, in file order. `by_source` gives each source an even share."""
        places = np.arange(len(self.prompts))
        is_squad = [prompt.kind == "squad" for prompt in self.prompts]
        groups = np.where(is_squad, places - places % NEIGHBOURS, places)
        _, sources = np.unique([prompt.source * by_source for prompt in self.prompts], return_inverse=True)
        return replace(self, prompts=[self.prompts[place] for place in take_balanced(groups, sources, count, seed)])

    def run(self, generator: Generator) -> Evaluation:
        """On the generator's model. Every rank must call this, and gets the same result."""
        losses = self.losses(generator) if len(self.dataset) else None
        answers = self.predict(generator)
        if not self.metrics or not self.runnable:
            return Evaluation(losses, answers)
        # On one rank, as a user's function may be costly, or give another value each time.
        scores, failures = generator.ranks.run_on_rank0(lambda: own_scores(self.metrics, answers))
        for failure in failures:
            warn(failure)
        answers = [replace(answer, own_scores=own) for answer, own in zip(answers, scores, strict=True)]
        return Evaluation(losses, answers, failures)

    def losses(self, generator: Generator, only: np.ndarray | None = None) -> ExampleLosses:
        """The cross-entropy of all the examples, or `only` of those. Each is computed once, on one rank."""
        wrapper, ranks = generator.wrapper, generator.ranks
        batcher = MicroBatcher(generator.packer, wrapper.parallel, ranks)
        indices = only
        if indices is None:
            indices = np.argsort(self.dataset.groups, kind="stable")  # so that examples which share text meet
        chunk = EXAMPLES_PER_RANK * ranks.size
        with wrapper.evaluating():  # which leaves inference mode, whose tensors could not be added to
            sums = torch.zeros(len(indices), dtype=torch.float64, device=wrapper.parallel.device)
            for start in range(0, len(indices), chunk):
                sequences = self.dataset.numbered_sequences(indices[start : start + chunk])
                for microbatch in batcher.synchronize(batcher.plan(sequences)).microbatches:
                    total_loss(wrapper, microbatch, by_example=sums[start : start + chunk])
        return ExampleLosses(self.dataset, indices, wrapper.parallel.add_up(sums).cpu().numpy())

    def predict(self, generator: Generator) -> list[Prediction]:
        if not self.prompts:
            return []
        answers = reading.answers(generator, [prompt.to_run for prompt in self.prompts], self.max_new_tokens)
        predictions = []
        for prompt, answer, expected in zip(self.prompts, answers, self._expected[0], strict=True):
            source = prompt.source if self.dataset.is_mixed else None
            prediction = replace(_prediction(prompt, answer, generator), source=source, expected_calls=expected)
            if expected is not None:
                calls = self.dataset.encoder.call_syntax.calls(prediction.output or "", prompt.tools)
                prediction = replace(prediction, calls=calls)
            predictions.append(prediction)
        return predictions


def _prediction(prompt: EvalPrompt, answer: reading.Answer | None, generator: Generator) -> Prediction:
    """`answer` is None for a prompt that was too long to run."""
    unanswered = Prediction(
        id=prompt.id,
        kind=prompt.kind,
        prompt=prompt.prompt,
        references=prompt.references,
        output=None,
        place=prompt.place,
    )
    if answer is None:
        return unanswered
    reply = answer.tokens
    has_stopped = reply[-1] in generator.stops
    if has_stopped:
        reply = reply[:-1]
    output = as_prediction(generator.encoder.reply_text(reply), prompt.kind, prompt.references)
    return replace(unanswered, output=output, cut_short=not has_stopped)


def _enough_new_tokens(dataset: TokenizedDataset, prompts: Sequence[EvalPrompt]) -> int:
    """A quarter more than 99% of each source's replies take, reasoning included, rounded up to a multiple of 16."""
    if not len(dataset):
        return MOST_NEW_TOKENS  # every example is overlong, so the replies are long
    asked = {prompt.source for prompt in prompts}
    with_earlier_turns = {prompt.source for prompt in prompts if not prompt.is_last}
    wanted = []
    for number in np.unique(dataset.sources):
        name, own = dataset.source_names[number], np.flatnonzero(dataset.sources == number)
        if name in asked:
            sample = own[np.unique(np.linspace(0, len(own) - 1, 2000).astype(int))]
            lengths = [_reply_length(dataset, index, name in with_earlier_turns) for index in sample]
            wanted.append(1.25 * np.quantile(lengths, 0.99))
    # An earlier turn is scored even where it carries no loss, and then no mask gives its length.
    if earlier := [prompt.references[0] for prompt in prompts if not prompt.is_last][:2000]:
        encoded = dataset.encoder.tokenizer(earlier, add_special_tokens=False)["input_ids"]
        wanted.append(1.25 * np.quantile([len(ids) for ids in encoded], 0.99))
    return min(MOST_NEW_TOKENS, 16 * max(2, math.ceil(max(wanted, default=MOST_NEW_TOKENS) / 16)))


def _reply_length(dataset: TokenizedDataset, index: int, of_any_turn: bool) -> int:
    """The tokens of an example's last reply, or else of its longest."""
    sequences = dataset.sequences(index)
    if dataset.encoder.has_windows and dataset.has_passage[index]:
        sequences = sequences[:1]  # the windows that decline the question come last
    lengths: list[int] = []
    for _, mask in sequences:
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))  # of each run of targets
        lengths += (edges[1::2] - edges[::2]).tolist()
    return max(lengths) if of_any_turn else lengths[-1]
