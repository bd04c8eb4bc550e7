"""Load any model, export, checkpoint or run, to prompt and to score it as it was trained."""

import contextlib
import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import xxhash

from sftlib.checkpoint import layout
from sftlib.checkpoint.locate import find_model, require_whole_weights
from sftlib.checkpoint.store import Damaged, Manifest
from sftlib.console import say, tell, waiting_for, warn
from sftlib.data.corpus.labels import Labels, named_labels
from sftlib.data.encoding import Encoder, PromptFormat
from sftlib.data.encoding.prompt_format import NO_PREAMBLE
from sftlib.data.example import Example
from sftlib.data.readers.files import read_passage
from sftlib.data.readers.sources import evaluation_sources
from sftlib.distributed.parallel_layout import join_for_inference
from sftlib.distributed.ranks import Ranks
from sftlib.engine.memory.fit import inference_micro_batch_tokens
from sftlib.engine.planning import first_plan, packed_for_inference
from sftlib.engine.preferences import Reference
from sftlib.errors import InputError, did_you_mean
from sftlib.evaluation.evaluator import Evaluation, Evaluator
from sftlib.evaluation.scored_rows import OwnRun, Request, ScoredRows
from sftlib.generation import prompting
from sftlib.generation.classifier import Classifier, Need, Question
from sftlib.generation.decoders import Prompt, Reply
from sftlib.generation.generator import Generator, OnText, ReplyText
from sftlib.model.assembly import for_inference
from sftlib.model.patches import replaced
from sftlib.model.plan import Choices
from sftlib.model.sharding import describe_layout
from sftlib.model.source import ModelSource
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.data import DataSettings
from sftlib.settings.fields import as_flag, builds, hints, part_of
from sftlib.settings.inference import GenerationSettings, InferenceSettings, LoadSettings
from sftlib.settings.model import DEFAULT_GRID, ModelSettings
from sftlib.settings.run import OptimizerSettings, ScoringSettings
from sftlib.settings.sources import COLUMN_KEYS

Typed = str | Sequence[dict[str, Any]]  # a prompt: a text, or a list of messages
Context = str | os.PathLike[str] | None


class InMemory(NamedTuple):
    """A module's own model, with what it takes to prompt it."""

    wrapper: ModelWrapper
    source: ModelSource
    prompt_format: PromptFormat
    ranks: Ranks


@builds(LoadSettings)
def load_model(settings: LoadSettings) -> "LoadedModel":
    """The keywords are the model, compute and length flags. A `CausalLMModule` gives its model as it is in memory.

    >>> load_model("runs/squad").generate("Who built it?", context="Ada built the mill.")
    'Ada'
    """
    model = LoadedModel(settings, DataSettings(max_length=settings.max_length, overlong=settings.overlong))
    _ = model.wrapper  # loaded now, so that a failure is raised here and not by the first prompt
    return model


def _in_memory(settings: InferenceSettings) -> InMemory:
    if not hasattr(settings.model, "in_memory"):
        kind = type(settings.model).__name__
        raise InputError(f"model must be a name, a folder or a fitted CausalLMModule, not a {kind}")
    for name in hints(InferenceSettings).keys() - {"model", "packing", "micro_batch_tokens", "threads", "offline"}:
        if getattr(settings, name) != getattr(InferenceSettings, name):
            raise InputError(f"{as_flag(name)} applies as a model loads, and a module's is used as it is; drop it")
    return settings.model.in_memory()


class LoadedModel:
    """Under torchrun, every rank makes the same calls and gets the same results."""

    def __init__(self, settings: InferenceSettings, data: DataSettings, system: str | None = None) -> None:
        self._is_in_memory = not isinstance(settings.model, str)
        self.saved_format: PromptFormat | None
        if self._is_in_memory:
            self.wrapper, self.source, self.saved_format, self.ranks = _in_memory(settings)
            settings = replace(settings, model=self.source.name, precision=self.wrapper.precision)
            self.parallel, self._run = self.wrapper.parallel, None
        else:
            self.source = find_model(part_of(settings, ModelSettings))
            self.saved_format, self._run = prompting.saved_format(self.source), OwnRun.of(settings.model)
            self.parallel, self.ranks = join_for_inference(settings.accelerator, settings.tensor_parallel)
        self.settings, self._given, self._system = settings, data, system
        self._has_own_tools = False
        in_use = Choices(threads=torch.get_num_threads() if self._is_in_memory else None)
        self.plan = first_plan(settings, in_use, self.parallel, self.ranks)
        self._generator: Generator | None = None
        self._checked_length = 0  # the longest sequence that the packing check has covered

    @cached_property
    def data(self) -> DataSettings:
        """The data settings that were given, with the saved format wherever they leave the choice open."""
        if not self._given.data:
            return prompting.for_typed_prompts(self._given, self.saved_format, self.source)
        sources = evaluation_sources(self._given, self.settings.offline)
        return prompting.as_trained(self._given, self.saved_format, sources)

    @cached_property
    def encoder(self) -> Encoder:
        """It adds the saved system prompt and tools to prompts that have none."""
        saved = self.saved_format.preamble if self.saved_format else NO_PREAMBLE
        if self._has_own_tools:
            saved = replace(saved, tools=())
        if reused := (saved if self._system is None else replace(saved, system=None)).describe():
            tell(f"As in training, for prompts without their own: {reused}")
        return self.source.encoder(self.data, self.saved_format).with_preamble(saved.with_system(self._system))

    @cached_property
    def wrapper(self) -> ModelWrapper:
        """Loaded on first use, so that a mistake in the data or a prompt does not wait for the weights."""
        precision, vocabulary = self.plan.precision, len(self.encoder.tokenizer)
        grid = None
        if self.settings.round4:
            grid = self.settings.qat_grid or self.source.grid or DEFAULT_GRID
        require_whole_weights(self.source, self.ranks)
        wrapper = for_inference(self.source, vocabulary, self.parallel, precision, grid, self.ranks)
        if self.settings.show_layout:
            say(describe_layout(wrapper, self.ranks))
        return wrapper

    def use_tools(self, tools: prompting.Tools) -> None:
        """Offer these tools in later prompts, in place of the saved ones. They may be in a JSON file."""
        self._has_own_tools = True
        self.encoder = prompting.with_tools(self.encoder, tools)

    def generate(
        self,
        prompt: Typed | Sequence[Typed],
        *,
        context: Context = None,
        system: str | None = None,
        fields: Mapping[str, str] | None = None,
        on_text: OnText = None,
        **sampling: Any,
    ) -> Any:
        """The reply to a text or to a list of messages, or a list of replies to a list of either.

        `context` is the passage that a question is about, or the `Path` of a text file that holds it. `system` replaces
        the system prompt that was saved in training, and the empty text asks for none. `sampling` takes the flags of
        `sftlib generate`. A reply is a `str`, whose `cut_short` tells whether it had not stopped.
        """
        settings, items = GenerationSettings(**sampling), cast(Sequence[Any], prompt)
        is_one = isinstance(prompt, str) or (len(items) > 0 and isinstance(next(iter(items)), Mapping))
        examples = self._examples([items] if is_one else items, context, fields)
        with self._with_system(system):
            if is_one or on_text:
                texts = [self.reply(example, settings, on_text) for example in examples]
            else:
                for example in examples:
                    self._prompts(example)  # which refuses one that is too long
                texts = cast(list[ReplyText], self.replies(examples, settings))
        if cut := sum(text.cut_short for text in texts):
            which = "the reply is" if is_one else f"{cut:,} of the replies are each"
            warn(f"{which} cut short, as it had not stopped at max_new_tokens or the model's last position")
        return texts[0] if is_one else texts

    def classify(
        self,
        prompt: Typed,
        *,
        labels: Sequence[str] | str | os.PathLike[str] | None = None,
        context: Context = None,
        system: str | None = None,
        fields: Mapping[str, str] | None = None,
    ) -> dict[str, float]:
        """Each label's probability, the likeliest first. `labels` is a list or a file, in place of the saved ones."""
        if not isinstance(prompt, str) and not all(isinstance(message, Mapping) for message in prompt):
            raise InputError("classify takes one text or one list of messages; call it for each of these")
        if labels is None:
            known: Labels | None = self.labels
        else:
            known = named_labels(os.fspath(labels) if isinstance(labels, str | os.PathLike) else tuple(labels))
        if not known:
            raise InputError(f"{self.settings.model} has no saved labels; give them, as in labels=['yes', 'no']")
        (example,) = self._examples([prompt], context, fields)
        with self._with_system(system):
            ids, *more_windows = self._prompts(example)
        found = self._classified({0: Question(ids, known)}, "all")
        if more_windows or not found:
            raise InputError(f"the prompt leaves the labels no room in --max-length {self.encoder.max_length}")
        return found[0]

    @cached_property
    def labels(self) -> Labels:
        """The closed set of replies that was given, or else the saved one."""
        if self._given.labels == "none":
            return ()
        return named_labels(self._given.labels) or (self.saved_format.labels if self.saved_format else ())

    def predictions(
        self, examples: Sequence[Example], settings: GenerationSettings, first: int = 0
    ) -> list[ReplyText | None]:
        """As `replies`, but an example with labels or choices gets the likeliest of those, unless it is sampled."""
        questions = {}
        for number, example in enumerate(examples):
            if not settings.options() and (labels := self.labels_of(example)):
                questions[number] = Question(self.encoder.prompt_ids(example), labels, example.chat_template_kwargs)
        free = [number for number in range(len(examples)) if number not in questions]
        texts = dict(zip(free, self.replies([examples[number] for number in free], settings, first), strict=True))
        for number, found in self._classified(questions, "its probability").items():
            label, probability = next(iter(found.items()))
            texts[number] = text = ReplyText(label)
            text.probability = probability
        return [texts.get(number) for number in range(len(examples))]

    def to_answer(self, example: Example) -> Example:
        """A row as a prompt. A model that was tuned on replies goes on with plain text only under --format text."""
        saved = self.saved_format
        if example.kind == "text" and self.data.format != "text" and saved and saved.has_prompts:
            return replace(prompting.as_example(example.response, saved.prompt_template, None, {}), id=example.id)
        return prompting.up_to_last_reply(example)

    def labels_of(self, example: Example) -> Labels:
        """Those that its reply is chosen from: its choices, as the model was taught to name them, or the `labels`."""
        chooses_by = self.saved_format.chooses_by if self.saved_format and self._given.labels == "auto" else None
        if example.choices and chooses_by:
            return tuple(dict.fromkeys(choice[chooses_by == "text"].strip() for choice in example.choices))
        return () if example.kind in ("text", "tokens") else self.labels

    def _classified(self, questions: dict[int, Question], need: Need) -> dict[int, dict[str, float]]:
        whole = [[*own.prompt, *max(self._classifier.tree(own).labels, key=len)] for own in questions.values()]
        if not (fitting := [ids for ids in whole if len(ids) <= self.encoder.max_length]):
            return {}
        return self._classifier.probabilities(self.generator_for(fitting), questions, need)

    @cached_property
    def _classifier(self) -> Classifier:
        return Classifier(self.encoder)

    def _examples(self, prompts: Sequence[Typed], context: Context, fields: Mapping[str, str] | None) -> list[Example]:
        passage = read_passage(Path(context)) if isinstance(context, os.PathLike) else context
        return [
            prompting.as_example(prompt, self.data.prompt_template, passage, fields or {})
            if isinstance(prompt, str)
            else Example(kind="chat", messages=tuple(prompt))
            for prompt in prompts
        ]

    def _with_system(self, system: str | None) -> contextlib.AbstractContextManager[None]:
        return replaced(self, "encoder", self.encoder.with_preamble(self.encoder.preamble.with_system(system)))

    def _prompts(self, example: Example) -> list[list[int]]:
        """The example's one prompt, or one for each window of its passage."""
        prompts = self.encoder.prompts(example)
        if not prompts[0]:
            raise InputError("the prompt is empty; give it some text")
        longest, limit = max(map(len, prompts)), self.encoder.max_length
        if longest >= limit:
            remedy = self.encoder.remedy(longest, example.kind)
            raise InputError(f"the prompt's {longest:,} tokens leave no room in --max-length {limit}; {remedy}")
        return prompts

    def reply(self, example: Example, settings: GenerationSettings, on_text: OnText = None) -> ReplyText:
        """The reply to one prompt, which is refused if it is too long."""
        prompts, sampler = self._prompts(example), self._sampler()
        if len(prompts) == 1:
            return sampler.text(sampler.draw(prompts[0], settings, on_text))

        answer = self._greedy({0: prompts}, settings)[0]
        if settings.options():
            return sampler.text(sampler.draw(answer.prompt, settings, on_text))
        text = sampler.text(answer.tokens)
        if on_text:
            on_text(text)
        return text

    def replies(
        self, examples: Sequence[Example], settings: GenerationSettings, first: int = 0
    ) -> list[ReplyText | None]:
        """None for a prompt that is too long. Example `first + i` is sampled with a seed of its own, on any rank."""
        questions = {}
        for number, example in enumerate(examples):
            prompts = self.encoder.prompts(example)
            if max(map(len, prompts)) < self.encoder.max_length:
                questions[number] = prompts
        sampler = self._sampler()
        if settings.options():
            # A passage's window is chosen greedily, and only the reply to that one is sampled.
            in_windows = {number: prompts for number, prompts in questions.items() if len(prompts) > 1}
            chosen: dict[int, Prompt] = {number: prompts[0] for number, prompts in questions.items()}
            chosen |= {number: answer.prompt for number, answer in self._greedy(in_windows, settings).items()}
            new = sampler.draw_each(chosen, settings, first)
        else:
            new = {number: answer.tokens for number, answer in self._greedy(questions, settings).items()}
        return [sampler.text(new[number]) if number in new else None for number in range(len(examples))]

    def _greedy(self, questions: dict[int, list[list[int]]], settings: GenerationSettings) -> dict[int, Reply]:
        """For numbered questions that fit. They share passes."""
        if not questions:
            return {}
        generator = self.generator_for([ids for prompts in questions.values() for ids in prompts])
        answers = generator.answers(list(questions.values()), settings.max_new_tokens)
        return {number: answer for number, answer in zip(questions, answers, strict=True) if answer}

    def evaluate(
        self,
        data: Any,
        *,
        seed: int | None = None,
        system: str | None = None,
        tools: prompting.Tools | None = None,
        **settings: Any,
    ) -> dict[str, Any]:
        """What `sftlib evaluate --json` prints, and the `answers`. The keywords are its data and scoring flags."""
        scoring = {name: settings.pop(name) for name in ("max_new_tokens", "metric") if name in settings}
        if "split" in settings:
            settings["val_split"] = settings.pop("split")
        for name in settings.keys() - hints(DataSettings).keys():
            raise InputError(f"evaluate has no setting {name}; {did_you_mean(name, hints(DataSettings))}")
        lengths = {name: value for name in ("max_length", "overlong") if (value := getattr(self.settings, name, None))}
        scored, rows = self.on_data(Request({"data": data} | lengths | settings, seed, system, tools))
        evaluation = scored.run(Evaluator.of(rows.dataset, ScoringSettings(**scoring), rows.labels()))
        answers = [answer.as_row() for answer in evaluation.predictions]
        return self.name_and_step() | rows.result(evaluation) | {"answers": answers}

    def on_data(self, request: Request, like: ScoredRows | None = None) -> tuple["LoadedModel", ScoredRows]:
        """A copy that shares the weights and prompts as the rows are read, and those rows."""
        if self.saved_format and not (DataSettings(**request.flags).data or self._run or like):
            cause = f"{self.settings.model} has no run.json to tell what it was validated on"
            raise InputError(f"{cause}; give --data to score it on")
        rows = ScoredRows.read(self.source, self.saved_format, self._run, request, like)
        scored = copy.copy(self)
        scored.encoder, scored._generator = rows.dataset.encoder, None
        return scored, rows

    def fingerprint(self, *more: object) -> str:
        """A hash of what decides its replies, and of `more`. Weights count by their place and time of writing."""
        written = [file.stat().st_mtime_ns for file in sorted(self._folder.glob("*.safetensors"))]
        weights = self.name_and_step(), self.source.settings.revision, self.settings.round4, written
        columns = [getattr(self.data, name) for name in COLUMN_KEYS]
        return xxhash.xxh3_128_hexdigest(
            ascii((weights, self.encoder.fingerprint, columns, self.labels, more)).encode()
        )

    @property
    def _folder(self) -> Path:
        return self.source.adapter.folder if self.source.adapter else Path(self.source.name)

    def unload(self) -> None:
        """Free the weights, which the next use loads again."""
        self._generator = None
        vars(self).pop("wrapper", None)

    def require_template_choice(self) -> None:
        prompting.require_template_choice(self.saved_format, self._given, self.data, self.settings.offline)

    def name_and_step(self) -> dict[str, Any]:
        """A run is named by the folder that it stands for. A model that sftlib has not saved has no step."""
        if self._is_in_memory:
            return {"model": None, "step": None}
        folder = layout.enclosing_checkpoint(self._folder)
        step = None
        with contextlib.suppress(Damaged):
            step = Manifest.read(folder).step
        return {"model": str(folder) if self._run else self.settings.model, "step": step}

    def run(self, evaluator: Evaluator) -> Evaluation:
        texts = evaluator.sample_texts()
        if not texts:
            overlong = f"no example fits --max-length {self.encoder.max_length}; use --overlong truncate"
            raise InputError(f"there is nothing to measure: {evaluator.too_long_warning() or overlong}")
        evaluator.warn()
        with waiting_for("evaluating", tell):
            if evaluator.dataset.has_preferences and not evaluator.reference:
                evaluator = replace(evaluator, reference=self.reference(evaluator))
            return evaluator.run(self.generator_for(texts))

    def reference(self, evaluator: Evaluator, may_be_itself: bool = False) -> Reference:
        """For preference pairs: the model that its run of DPO began from, which is loaded for the while."""
        in_use, model, pairs = self._run.info.in_use() if self._run else {}, self, evaluator.dataset
        if self._run and in_use.get("reference"):
            model = copy.copy(self)
            model.unload()
            model.source = self._run.first_model(part_of(self.settings, ModelSettings), self.ranks)
        elif not may_be_itself:
            raise InputError(
                f"preferences are scored against the model that DPO began from, and {self.settings.model} lies in no "
                "run that names one; give that model as a first --model, and this one as a second",
                {"To score the chosen replies alone": {"response_column": "chosen"}},
            )
        tell(f"Preferences are scored against {in_use.get('reference', {}).get('model', self.settings.model)}")
        reference = Reference(in_use.get("dpo_beta", OptimizerSettings.dpo_beta))
        if len(pairs):
            generator = model.generator_for(evaluator.sample_texts())
            reference.add(generator.wrapper, generator.plan, self.ranks, pairs, pairs.by_group)
        return reference

    def close(self) -> None:
        """Leave the other ranks, once each has finished."""
        if self.ranks.size > 1:
            self.ranks.leave()

    def generator_for(self, texts: Sequence[Prompt]) -> Generator:
        """A generator with the packing that the model gets right on sequences as long as these."""
        if not self.plan.micro_batch_tokens:
            tokens = min(self.ranks.gather(inference_micro_batch_tokens(self.wrapper)))
            self.plan = replace(self.plan, micro_batch_tokens=tokens)
        longest = max(map(len, texts))
        if self._generator is None or longest > self._checked_length:
            plan = packed_for_inference(self.plan, self.wrapper, self.settings, texts, self.ranks)
            self._generator = Generator(self.wrapper, self.encoder, plan, self.ranks)
            self._checked_length = longest
        return self._generator

    def _sampler(self) -> Generator:
        """A generator that only draws replies, and so need not wait for the packing check."""
        return Generator(self.wrapper, self.encoder, self.plan, self.ranks)
