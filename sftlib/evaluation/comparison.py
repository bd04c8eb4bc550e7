"""Did it help? The difference between two models' scores on the same rows, with a paired bootstrap interval."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sftlib.console import columns
from sftlib.data.corpus.encoded import PART
from sftlib.errors import InputError
from sftlib.evaluation.evaluator import Evaluation
from sftlib.evaluation.scores import figure, number, scored_parts, scorer, shown_names, title

RESAMPLES = 1000
FEWEST_ROWS = 10  # below which resamples may all agree by chance
LEVEL = 95  # percent

Weights = NDArray[np.float64]  # how often each row is in a sample
Statistic = Callable[[Weights], float]


def differences(first: Evaluation, other: Evaluation) -> dict[str, dict[str, float]]:
    """For each figure that both have: the other's less the first's, and the `low` and `high` ends of its interval.

    Both are scored on the same resamples of the rows, so rows that are easy or hard for both do not widen it.
    """
    if [answer.place for answer in first.predictions] != [answer.place for answer in other.predictions]:
        raise InputError("the models read different rows from the data; give --data with its column flags")
    places = [answer.place for answer in first.predictions] + list(_losses_by_row(first))
    rows = {place: row for row, place in enumerate(dict.fromkeys(places))}
    ours, theirs = _statistics(first, rows), _statistics(other, rows)
    # A loss is a mean over tokens, so it compares only if both models have the same ones to predict.
    targets = [{place: count for place, (_, count) in _losses_by_row(own).items()} for own in (first, other)]
    names = [name for name in ours if name in theirs and (name != "loss" or targets[0] == targets[1])]

    draws, whole = np.random.default_rng(0), np.ones(len(rows))
    samples: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(RESAMPLES if names else 0):
        weights = np.bincount(draws.integers(len(rows), size=len(rows)), minlength=len(rows)).astype(float)
        with np.errstate(invalid="ignore", divide="ignore"):  # a sample may have no row that a score applies to
            for name in names:
                samples[name].append(theirs[name](weights) - ours[name](weights))
    found = {}
    for name in names:
        low, high = np.nanpercentile(samples[name], [50 - LEVEL / 2, 50 + LEVEL / 2]).tolist()
        found[name] = {"difference": theirs[name](whole) - ours[name](whole), "low": low, "high": high}
    return found


def _losses_by_row(evaluation: Evaluation) -> dict[str, tuple[float, int]]:
    """Each row's summed loss and its targets. The parts of a long text are one row."""
    losses = evaluation.losses
    if losses is None:
        return {}
    by_row: dict[str, tuple[float, int]] = {}
    for index, total, count in zip(losses.indices, losses.sums, losses.targets.tolist(), strict=True):
        place = losses.dataset.place(index).partition(PART)[0]
        so_far = by_row.get(place, (0.0, 0))
        by_row[place] = so_far[0] + total, so_far[1] + count
    return by_row


def _statistics(evaluation: Evaluation, rows: dict[str, int]) -> dict[str, Statistic]:
    def over(places: list[str], statistic: Statistic) -> Statistic:
        own = np.array([rows[place] for place in places])
        return lambda weights: statistic(weights[own])

    statistics = {}
    losses = _losses_by_row(evaluation)
    if losses and losses.keys() <= rows.keys():
        sums, targets = np.array(list(losses.values())).T
        statistics["loss"] = over(list(losses), lambda weights: float(weights @ sums / (weights @ targets)))
        for name, values in evaluation.losses.pair_scores().items() if evaluation.losses else ():
            statistics[name] = over(list(losses), partial(_mean, values))
    for key, part in scored_parts(evaluation.predictions).items():
        statistics[key] = over([answer.place for answer in part], scorer(key, part))
    return statistics


def _mean(values: NDArray[np.float64], weights: Weights) -> float:
    return float(weights @ values / weights.sum())


def as_table(results: list[dict[str, Any]], found: list[dict[str, dict[str, float]]]) -> str:
    """The models side by side. `found` has the `differences` of each after the first."""
    letters = [chr(ord("A") + place) for place in range(len(results))]
    lines = []
    for letter, result in zip(letters, results, strict=True):
        step = f", step {result['step']}" if result["step"] is not None else ""
        lines.append(f"{letter}: {result['model']}{step}")
    rows = [["", *letters, *(f"{letter} - A, with its {LEVEL}% interval" for letter in letters[1:])]]
    for name in shown_names({key: None for result in results for key in result}):
        cells = [figure(result, name) if name in result else "" for result in results]
        count = results[0].get(f"{name}_questions", results[0]["examples"])
        rows.append([title(name), *cells, *(_in_words(name, own.get(name), count) for own in found)])
    return "\n".join([*lines, "", columns(rows)])


def _in_words(name: str, found: dict[str, float] | None, rows: int) -> str:
    if found is None:
        return "the tokens differ, so this does not compare" if name == "loss" else ""
    if not any(found.values()):
        return "none"
    difference, low, high = ("+" * (found[key] > 0) + number(name, found[key]) for key in ("difference", "low", "high"))
    if rows < FEWEST_ROWS:
        return f"{difference}, which on so few rows may be chance"
    return f"{difference} ({low} to {high})" + ", which may be chance" * (found["low"] <= 0 <= found["high"])
