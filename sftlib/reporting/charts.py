"""Curves as inline SVG. Titles and legends are the page's, so no text from a run passes through matplotlib."""

import io
from typing import Any

import numpy as np

from sftlib.evaluation.scores import TITLES, heading
from sftlib.reporting.history import History, Series, score_names

COLOURS = ("#2563eb", "#ea580c", "#059669", "#c026d3", "#a16207", "#0891b2", "#dc2626", "#475569")
MOST_POINTS = 400  # of one curve, so that a long run's page stays small
MOST_MARKERS = 30  # a score with more points is drawn as a bare line

_OF_STEPS = {
    "teacher_kl": "KL divergence from the teacher",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_second": "Tokens a second",
    "peak_gigabytes": "Peak memory, GB",
}
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, not outlines
    "svg.hashsalt": "sftlib",  # or the ids in the SVG are random
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#94a3b8",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-3, 6),
    "grid.color": "#e2e8f0",
    "xtick.color": "#64748b",
    "ytick.color": "#64748b",
    "ytick.left": False,
    "text.usetex": False,
}


def colour(run: int) -> str:
    return COLOURS[run % len(COLOURS)]


def charts(runs: list[History]) -> list[tuple[str, str, str]]:
    """Give the name, the title and the SVG of each metric that any of the runs has, with a curve for each run."""
    measured = {"loss": "Training loss"} | {name: heading(name) for name in score_names(runs)}
    titles = dict(measured)
    for source in dict.fromkeys(source for run in runs for source in run.sources):
        titles |= {f"{name}/{source}": f"{title}, {source}" for name, title in measured.items()}
    made, last_step = [], max(run.step for run in runs)
    for metric, title in (titles | _OF_STEPS).items():
        curves = [run.series(metric) for run in runs]
        if any(len(curve) > MOST_POINTS for curve in curves):
            title += ", averaged"
        if any(curves):
            made.append((metric, title, _draw(metric.partition("/")[0], list(map(thinned, curves)), last_step)))
    return made


def thinned(series: Series, most: int = MOST_POINTS) -> Series:
    """Take the means of consecutive points, each at its last step.

    [(1, 4), (2, 2), (3, 1), (4, 1)], 2  ->  [(2, 3), (4, 1)]
    """
    if len(series) <= most:
        return series
    parts = np.array_split(np.array(series), most)  # each is [points, 2]: steps and values
    return [(int(part[-1, 0]), float(part[:, 1].mean())) for part in parts]


def _draw(metric: str, curves: list[Series], last_step: int) -> str:
    """Draw an <svg> element with one curve for each run. A run that lacks the metric has an empty one."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(3.6, 2.2))
        axes = figure.add_axes((0.17, 0.11, 0.78, 0.8))
        for run, curve in enumerate(curves):
            is_sparse_score = metric not in ("loss", *_OF_STEPS) and len(curve) <= MOST_MARKERS
            marker = "o" if is_sparse_score or len(curve) == 1 else ""  # a line through one point is invisible
            style: dict[str, Any] = {"color": colour(run), "linewidth": 1.3, "marker": marker, "markersize": 3.5}
            if curve:
                axes.plot(*zip(*curve, strict=True), gid=f"{metric}-{run}", clip_on=False, **style)
        axes.set_xlim(0, max(last_step, 1))
        # The losses and a user's own scores keep matplotlib's own range, which fits the curve.
        if (metric in TITLES or metric in _OF_STEPS) and not metric.endswith(("loss", "margin")):
            highest = max(value for curve in curves for _, value in curve)
            axes.set_ylim(0, 1.08 * highest or (100 if metric in TITLES else 1))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        file = io.StringIO()
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))  # None leaves an entry out
        figure.savefig(file, format="svg", metadata=no_metadata)
    document = file.getvalue()
    return document[document.index("<svg") :]  # without the XML declaration and doctype, to go inside HTML
