"""Keep DPO's reference: the leads of the model as the run began, on every pair that the run will meet."""

import numpy as np

from sftlib.console import counting_rows
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.engine.engine import TrainEngine
from sftlib.engine.example_losses import cross_entropies
from sftlib.engine.preferences import Indices, Reference
from sftlib.errors import InputError
from sftlib.training.data import RunData

PAIRS_TRIED = 8  # to tell whether a model is still the reference
ROUNDING = 0.02  # of a lead, for each square root of a target, that another precision or layout may make


def unscored(reference: Reference, data: RunData, steps: int) -> list[tuple[TokenizedDataset, Indices]]:
    """The batches that lack a lead, as they will be run, so that a pair shares its text and rounds alike."""
    val, source = data.prepared.val, data.step_source
    batches = [(val, val.by_group)] if val and val.has_preferences else []
    batches += [(source.dataset, source.indices(step)) for step in range(min(steps, source.steps_to_see_all))]
    return [batch for batch in batches if len(reference.missing(*batch))]


def complete(reference: Reference, data: RunData, engine: TrainEngine, steps: int) -> None:
    """Add the leads that validation and the first `steps` lack. Every rank must call this."""
    batches = unscored(reference, data, steps)
    if reference.leads and batches:
        _require_unchanged(reference, data.prepared.train, engine)
    with counting_rows("Scoring the pairs before training", sum(len(indices) for _, indices in batches)) as count:
        for dataset, indices in batches:
            reference.add(engine.wrapper, engine.plan, engine.ranks, dataset, indices)
            count(len(indices))


def _require_unchanged(reference: Reference, dataset: TokenizedDataset, engine: TrainEngine) -> None:
    """A run that has grown needs its first model again, and one that is in memory may have been trained since."""
    everything = np.arange(len(dataset))
    known = np.setdiff1d(everything, reference.missing(dataset, everything))[:PAIRS_TRIED]
    now = cross_entropies(engine.wrapper, engine.plan, engine.ranks, dataset, known)
    if not len(known) or (abs(now - reference.of(dataset, known)) > ROUNDING * np.sqrt(dataset.targets[known])).any():
        raise InputError(
            "these pairs are new to the run, and are scored against the model that it began from, which this one no "
            "longer is; give that model to a new CausalLMModule, and the checkpoint as ckpt_path"
        )
