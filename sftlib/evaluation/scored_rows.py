"""The rows that a saved model is scored on, read as its run read its validation data."""

from dataclasses import dataclass, replace
from typing import Any, Self

from sftlib.console import tell
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.corpus.labels import Labels, found_labels, named_labels
from sftlib.data.corpus.prepare import prepare_evaluation
from sftlib.data.encoding import PromptFormat
from sftlib.data.readers.sources import evaluation_sources
from sftlib.evaluation.evaluator import Evaluation
from sftlib.evaluation.own_validation import OwnRun
from sftlib.generation import prompting
from sftlib.model.source import ModelSource
from sftlib.settings.data import DataSettings, StepSettings


@dataclass(frozen=True)
class Request:
    """What the user has asked to score. With no data among the `flags`, it is the validation data of a model's run."""

    flags: dict[str, Any]  # the data settings that were given
    seed: int | None = None
    system: str | None = None
    tools: prompting.Tools | None = None


@dataclass(frozen=True)
class ScoredRows:
    source: ModelSource
    saved: PromptFormat | None
    run: OwnRun | None  # that the model lies in
    data: DataSettings
    dataset: TokenizedDataset

    @classmethod
    def read(
        cls, source: ModelSource, saved: PromptFormat | None, run: OwnRun | None, request: Request, like: Self | None
    ) -> Self:
        """`like` has the rows of another model, which this one is to read too."""
        flags, seed, system, tools = request.flags, request.seed, request.system, request.tools
        given, offline, deciding = DataSettings(**flags), source.settings.offline, like.run if like else run
        if run and saved:
            saved = run.with_own_variables(saved)
        if like:
            pairs = [encoded.source for encoded in like.dataset.pool.sources if "pairs" in encoded.kinds]
            data = prompting.on_rows_of(like.data, pairs, given, saved)
        elif run and not given.data:
            data = prompting.with_saved_style(run.validation_settings(flags, seed), saved)
        else:
            given = DataSettings(**(run.loss_flags() if run else {}) | flags)
            data = prompting.as_trained(given, saved, evaluation_sources(given, offline))
        # A run adds to a row only its --system, and neither the system prompt nor the tools that its rows shared.
        encoder = source.encoder(data, saved)
        encoder = encoder.with_preamble(encoder.preamble.with_system(system))
        if tools is not None:
            encoder = prompting.with_tools(encoder, tools)
        if deciding and not given.data:
            if not like:
                tell(f"No --data, so this scores the validation data of the run {deciding.folder}")
            as_run = not (flags or like or system or tools)
            dataset = deciding.validation_data(data, encoder, offline=offline, as_run=as_run)
            return cls(source, saved, run, data, dataset)

        shared = saved and replace(saved.preamble, system=None if saved.added_system else saved.system).describe()
        if shared and system is None and tools is None:
            tell(f"The training rows had the {shared}. Rows are scored as they are; --system and --tools add to them")
        dataset = prepare_evaluation(data, encoder, StepSettings.seed if seed is None else seed, offline=offline)
        if saved and saved.prompt_template and not like and "pairs" in dataset.pool.kinds:
            prompting.require_template_choice(saved, given, data, offline)
        return cls(source, saved, run, data, dataset)

    def labels(self) -> Labels | None:
        """Those to score by: the given ones, the saved ones if most rows have one of them, or else the rows' own."""
        if self.data.labels == "none":
            return None
        if named := named_labels(self.data.labels):
            return named
        saved = self.saved.labels if self.saved else ()
        references = [prompt.references for prompt in self.dataset.eval_prompts()] if saved else []
        if 2 * sum(own[0] in saved for own in references if own) > len(references):
            return saved
        return found_labels(self.dataset.pool)

    def result(self, evaluation: Evaluation) -> dict[str, Any]:
        """The scores, and those of the `unseen` rows if the model's run has trained on others."""
        examples = len(self.dataset) + self.dataset.overlong
        result = evaluation.result(examples)
        if self.run and (places := self.run.trained_on(self.dataset, self.source, self.saved)):
            result["unseen"] = evaluation.without(places).result(examples - len(places))
        return result
