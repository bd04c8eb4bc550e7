"""The one way to evaluate a model: its loss on a data set, and the scores of its greedy answers.

Validation during training, `Trainer.validate` and `sftlib evaluate` all run an `Evaluator`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from sftlib.console import counted, warn
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.corpus.labels import Labels
from sftlib.data.corpus.selection import take_balanced
from sftlib.data.encoding import Encoder
from sftlib.data.encoding.call_syntax import Call, Unreadable, same_calls
from sftlib.data.example import NO_ANSWER, BadRow, EvalPrompt, Kind
from sftlib.engine.example_losses import ExampleLosses, cross_entropies
from sftlib.engine.preferences import Reference
from sftlib.errors import InputError
from sftlib.evaluation.breakdown import breakdown
from sftlib.evaluation.own_scores import Metric, load_metrics, with_own_scores
from sftlib.evaluation.scores import TITLES, Prediction, as_prediction, scored_parts, with_counts
from sftlib.generation.classifier import Classifier, Question
from sftlib.generation.decoders import Prompt
from sftlib.generation.generator import Generator, ReplyText
from sftlib.generation.prompting import no_room
from sftlib.settings.run import PREFERENCE_SCORES, ScoringSettings

SHARE_OF_RUN = 0.1  # of the training time, that generation aims at
FEWEST_PROMPTS, MOST_PROMPTS = 32, 1000
PROMPT_COST, NEW_TOKEN_COST = 1 / 3, 4  # of a token, where training on one costs 1
NEIGHBOURS = 5  # SQuAD questions drawn together, as they mostly share a passage


@dataclass(frozen=True)
class Evaluation:
    losses: ExampleLosses | None  # None if every example is overlong
    predictions: list[Prediction]
    failures: Sequence[str] = ()  # of the user's metrics

    def validation_metrics(self) -> dict[str, Any]:
        """The keys of a validation's row in metrics.jsonl."""
        return self._metrics("val_loss")

    def result(self, examples: int) -> dict[str, Any]:
        """The same as `sftlib evaluate --json` has them, for so many examples."""
        zeros = {"too_long": 0, "cut_short": 0} if self.predictions else {}
        return {"examples": examples} | zeros | self._metrics("loss") | breakdown(self.predictions)

    def _metrics(self, loss: str) -> dict[str, Any]:
        if self.losses is None:
            return with_counts(self.predictions)
        pool = self.losses.dataset.pool
        by_source: dict[str, float] = {}
        kinds = dict(zip(self.losses.dataset.source_names, (source.kinds for source in pool.sources), strict=True))
        for name, part in self.losses.by_source().items():
            by_source |= {f"{key}/{name}": value for key, value in _of_loss(loss, part, kinds[name]).items()}
        return _of_loss(loss, self.losses, pool.kinds) | with_counts(self.predictions) | by_source

    def without(self, places: Collection[str]) -> Self:
        """The evaluation of all examples but those at these places."""
        answers = [answer for answer in self.predictions if answer.place not in places]
        return replace(self, losses=self.losses and self.losses.without(places), predictions=answers)

    @property
    def has_answers(self) -> bool:
        return any(prediction.output is not None for prediction in self.predictions)


@dataclass(frozen=True)
class Evaluator:
    dataset: TokenizedDataset  # the loss is over all of it
    prompts: Sequence[EvalPrompt] = ()  # those of its prompts that are answered
    max_new_tokens: int = 0
    metrics: dict[str, Metric] = field(default_factory=dict)  # the user's own
    longer_limits: dict[str, int] = field(default_factory=dict)  # by place, where a reference needs more new tokens
    weights: dict[str, float] = field(default_factory=dict)  # by source: the prompts that each drawn one stands for
    labels: Labels | None = None  # the closed set of replies, besides each row's own choices; None turns both off
    has_old_rules: bool = False  # of sftlib 0.2.0, which had no weights and split every answer at spaces
    reference: Reference | None = None  # for preference pairs

    @classmethod
    def of(cls, dataset: TokenizedDataset, settings: ScoringSettings, labels: Labels | None = None) -> Self:
        """With all the data set's prompts, or none if `max_new_tokens` is 0. By default that follows the references."""
        prompts = [] if settings.max_new_tokens == 0 else dataset.eval_prompts()
        if not prompts and settings.metric:
            raise InputError("--metric scores generated answers, but the validation data has no prompts; drop it")
        if not prompts:  # plain text and ready-made ids have none
            return cls(dataset)
        if settings.max_new_tokens:
            return cls(dataset, prompts, settings.max_new_tokens, load_metrics(settings.metric), labels=labels)
        usual, longer = _enough_new_tokens(dataset, prompts)
        return cls(dataset, prompts, usual, load_metrics(settings.metric), longer, labels=labels)

    def in_words(self) -> str:
        """Such as "greedy answers of up to 48 tokens to 32 questions, and the likeliest of 5 labels"."""
        limit, total = counted(self.max_new_tokens, "token"), len(self.dataset.eval_prompts())
        if longest := max((self.longer_limits.get(prompt.place, 0) for prompt in self.prompts), default=0):
            limit += f" ({longest:,} where the reference is longer)"
        questions = counted(total, "question")
        if len(self.prompts) < total:
            questions = f"the same {len(self.prompts):,} of {questions} (--set evaluation.questions=N|all for more)"
        if self.labels:
            questions += f", and the likeliest of {counted(len(self.labels), 'label')}"
        elif any(map(self._labels_of, self.prompts)):
            questions += ", and the likeliest of each one's choices"
        return f"greedy answers of up to {limit} to {questions}"

    def sample_texts(self) -> list[Prompt]:
        """For the packing check: the longest example and a few more, or the prompts that fit if no example does."""
        dataset = self.dataset
        if not len(dataset):
            return [ids for prompt in self.runnable for ids in prompt.to_run]
        some = sorted({int(dataset.lengths.argmax()), *dataset.spread(8)})
        return [ids for index in some for ids, _ in dataset.sequences(index)]

    @property
    def metric_names(self) -> list[str]:
        """What a validation can be judged by."""
        of_losses = ["val_loss", *PREFERENCE_SCORES * self.dataset.has_preferences]
        names = of_losses + self._score_names(None)
        for number, source in enumerate(self.dataset.source_names if self.dataset.is_mixed else ()):
            own = of_losses * (number in self.dataset.sources) + self._score_names(source)
            names += [f"{name}/{source}" for name in own]
        return names

    def _score_names(self, source: str | None) -> list[str]:
        """Those that a validation would give, were every answer empty."""
        answers = [
            self._prediction(number, ReplyText() if self._fits(prompt) else None)
            for number, prompt in enumerate(self.prompts)
            if source in (None, prompt.source)
        ]
        names = [name for name in scored_parts(answers) if name in TITLES]
        return [*names, *self.metrics] if names else []

    def _labels_of(self, prompt: EvalPrompt) -> Labels:
        if self.labels is None or prompt.windows or prompt.calls or not prompt.references:
            return ()
        return prompt.choices or self.labels

    @cached_property
    def _classifier(self) -> Classifier:
        return Classifier(self.dataset.encoder)

    def longest_label(self) -> int:
        """In tokens. It refuses a label that cannot be a reply."""
        first = next(filter(self._labels_of, self.prompts), None)
        return self._classifier.tree(Question(first.prompt_ids, self._labels_of(first))).longest if first else 0

    @cached_property
    def _expected(self) -> tuple[list[list[Call] | None], str | None]:
        return expected_calls(self.prompts, self.dataset.encoder)

    def warn(self) -> None:
        """Of prompts and tool calls that will get no score, and of references that no label can match."""
        for warning in filter(None, (self.too_long_warning(), self._expected[1])):
            warn(warning)
        with_labels = [(prompt.references[0], self._labels_of(prompt)) for prompt in self.prompts if prompt.references]
        if unknown := [reference for reference, labels in with_labels if labels and reference not in labels]:
            rows = counted(len(unknown), "row")
            warn(f"no label equals the reference of {rows}, such as {unknown[0]!r}, so accuracy counts that as wrong")

    def _fits(self, prompt: EvalPrompt) -> bool:
        return prompt.longest < self.dataset.encoder.max_length

    @property
    def runnable(self) -> list[EvalPrompt]:
        """The prompts that leave room for an answer."""
        return list(filter(self._fits, self.prompts))

    def too_long_warning(self) -> str | None:
        """About the other prompts, with the remedy."""
        too_long = [(prompt.longest, prompt.kind) for prompt in self.prompts if not self._fits(prompt)]
        if not too_long:
            return None
        outcome = "which counts as wrong" if self.runnable else "so there are no scores"
        return no_room(self.dataset.encoder, too_long, len(self.prompts), outcome)

    def affordable_prompts(self, trained_tokens: float, validations: int) -> int:
        """How many each validation can answer. It follows from counts, not from timing, so a run repeats."""
        lengths = [len(ids) for prompt in self.prompts for ids in prompt.to_run]
        cost_of_one = PROMPT_COST * np.mean(lengths) + NEW_TOKEN_COST * self.max_new_tokens / 2
        cost_of_one += PROMPT_COST * len(self.labels or ()) * self.longest_label() / 4  # a search takes a part of them
        cost = cost_of_one * (len(lengths) / len(self.prompts))  # a question is asked in each of its windows
        return int(np.clip(SHARE_OF_RUN * trained_tokens / validations / cost, FEWEST_PROMPTS, MOST_PROMPTS))

    def with_subset(self, count: int, seed: int, by_source: bool = True) -> Self:
        """With a seeded draw of `count` prompts, in file order. `by_source` gives each source an even share.

        Each then counts by its source's size, so that the totals estimate those of all the prompts.
        """
        places = np.arange(len(self.prompts))
        is_squad = [prompt.kind == "squad" for prompt in self.prompts]
        groups = np.where(is_squad, places - places % NEIGHBOURS, places)
        _, sources = np.unique([prompt.source * by_source for prompt in self.prompts], return_inverse=True)
        drawn = [self.prompts[place] for place in take_balanced(groups, sources, count, seed)]
        sizes, shares = Counter(prompt.source for prompt in self.prompts), Counter(prompt.source for prompt in drawn)
        weights = {source: sizes[source] / share for source, share in shares.items()}
        return replace(self, prompts=drawn, weights=weights if len(weights) > 1 else {})

    def run(self, generator: Generator) -> Evaluation:
        """On the generator's model. Every rank must call this, and gets the same result."""
        losses = self.losses(generator) if len(self.dataset) else None
        answers = self.predict(generator)
        if not self.metrics or not self.runnable:
            return Evaluation(losses, answers)
        # On one rank, as a user's function may be costly, or give another value each time.
        answers, failures = generator.ranks.run_on_rank0(lambda: with_own_scores(self.metrics, answers))
        for failure in failures:
            warn(failure)
        return Evaluation(losses, answers, failures)

    def losses(self, generator: Generator, only: np.ndarray | None = None) -> ExampleLosses:
        """The loss of all the examples, or `only` of those. Each is computed once, on one rank."""
        dataset, indices = self.dataset, self.dataset.by_group if only is None else only
        values = cross_entropies(generator.wrapper, generator.plan, generator.ranks, dataset, indices)
        if dataset.has_preferences:
            assert self.reference is not None
            values = self.reference.beta * (values - self.reference.of(dataset, indices))
        return ExampleLosses.of(dataset, indices, values)

    def predict(self, generator: Generator) -> list[Prediction]:
        limits = [self.longer_limits.get(prompt.place, self.max_new_tokens) for prompt in self.prompts]
        texts: dict[int, ReplyText | None] = {}
        for limit in sorted(set(limits)):
            numbers = [number for number, own in enumerate(limits) if own == limit]
            answers = generator.answers([self.prompts[number].to_run for number in numbers], limit)
            for number, answer in zip(numbers, answers, strict=True):
                texts[number] = generator.text(answer.tokens) if answer else None

        # The greedy answer is mostly the likeliest label too, so a search starts from it.
        questions = {
            number: Question(prompt.prompt_ids, labels, prompt.chat_template_kwargs, texts[number])
            for number, prompt in enumerate(self.prompts)
            if (labels := self._labels_of(prompt))
        }
        found = self._classifier.probabilities(generator, questions, "likeliest")
        likeliest = {number: next(iter(probabilities)) for number, probabilities in found.items()}
        return [self._prediction(number, texts[number], likeliest.get(number)) for number in range(len(self.prompts))]

    def _prediction(self, number: int, text: ReplyText | None, label: str | None = None) -> Prediction:
        """`text` is None for a prompt that was too long to run."""
        prompt, expected, encoder = self.prompts[number], self._expected[0][number], self.dataset.encoder
        output = None if text is None else as_prediction(str(text), prompt.kind, prompt.references)
        return Prediction(
            id=prompt.id,
            kind=prompt.kind,
            prompt=prompt.prompt,
            references=prompt.references,
            output=output,
            cut_short=text is not None and text.cut_short,
            by_characters=prompt.is_unspaced and not self.has_old_rules,
            weight=1.0 if self.has_old_rules else self.weights.get(prompt.source, 1.0),
            source=prompt.source if self.dataset.is_mixed else None,
            place=prompt.place,
            expected_calls=expected,
            calls=() if expected is None else encoder.call_syntax.calls(output or "", prompt.tools),
            has_labels=bool(self._labels_of(prompt)),
            label=label,
        )


def _of_loss(name: str, losses: ExampleLosses, kinds: Collection[Kind]) -> dict[str, float]:
    if set(kinds) != {"text"} or losses.dataset.has_preferences:
        return {name: losses.mean} | losses.scores()
    return {name: losses.mean, "perplexity": torch.tensor(losses.mean, dtype=torch.float64).exp().item()}


def _enough_new_tokens(dataset: TokenizedDataset, prompts: Sequence[EvalPrompt]) -> tuple[int, dict[str, int]]:
    """A limit for 99% of each source's replies, and one for the longest by the place of each of the others.

    So no right answer is cut, and one long reference does not let every answer of an untrained model run on.
    """
    # A reply's mask has its reasoning too. But one that is overlong or carries no loss has only its reference.
    with_earlier_turns = {prompt.place for prompt in prompts if not prompt.is_last}
    places = map(dataset.place, range(len(dataset)))
    masked = {place: _reply_length(dataset, index, place in with_earlier_turns) for index, place in enumerate(places)}
    references = [prompt.references[0] if prompt.references else NO_ANSWER for prompt in prompts]
    encoded = dataset.encoder.tokenizer(references, add_special_tokens=False, verbose=False)["input_ids"]
    lengths: dict[str, dict[str, int]] = defaultdict(dict)  # by source and place
    for prompt, ids in zip(prompts, encoded, strict=True):
        own = lengths[prompt.source]
        own[prompt.place] = max(own.get(prompt.place, 0), masked.get(prompt.place, 0), len(ids) + 1)

    usual = max(_with_margin(float(np.quantile([*own.values()], 0.99))) for own in lengths.values())
    longer = {place: length for own in lengths.values() for place, length in own.items() if length > usual}
    return usual, dict.fromkeys(longer, _with_margin(max(longer.values(), default=0)))


def _with_margin(length: float) -> int:
    """A quarter more, rounded up to a multiple of 16, and at least 32."""
    return 16 * max(2, math.ceil(1.25 * length / 16))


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


def expected_calls(prompts: Sequence[EvalPrompt], encoder: Encoder) -> tuple[list[list[Call] | None], str | None]:
    """For each prompt, the calls of its reference, or None if it gets no tool scores. And a warning, if one is due.

    Every prompt that offers tools is scored, as not calling may be right.
    """
    scored = {number: prompt for number, prompt in enumerate(prompts) if prompt.tools or prompt.calls}
    expected: list[list[Call] | None] = [None] * len(prompts)
    if not scored:
        return expected, None
    try:
        _ = encoder.call_syntax
    except Unreadable as error:
        return expected, f"there are no tool scores, as the chat template's calls cannot be read: {error}"
    unread = []
    for number, prompt in scored.items():
        expected[number] = _read_back(prompt, encoder)
        if expected[number] is None:
            unread.append(prompt.place)
    if not unread:
        return expected, None
    return expected, (
        f"the tool scores leave out {counted(len(unread), 'turn')} whose reference does not read back from the chat "
        f"template's syntax, such as that of {unread[0]}"
    )


def _read_back(prompt: EvalPrompt, encoder: Encoder) -> list[Call] | None:
    """The reference goes through the same reading as an output, which proves that reading on this very data."""
    syntax = encoder.call_syntax
    calls = syntax.calls(prompt.references[0], prompt.tools)
    if same_calls(calls, prompt.calls):
        return calls
    # Some templates write 5 and "5" alike, and then no output could tell them apart.
    try:
        is_alike = same_calls(calls, prompt.calls, "name") and syntax.written(calls) == syntax.written(prompt.calls)
    except BadRow:
        return None
    return calls if is_alike else None
