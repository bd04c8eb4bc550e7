"""A score of the user's own: `--metric MODULE:FUNCTION`, or the function itself."""

import functools
import importlib
import importlib.util
import inspect
import math
import numbers
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sftlib.errors import InputError
from sftlib.evaluation.scores import Prediction
from sftlib.settings.run import is_taken, metric_name

Metric = Callable[[str, list[str]], Any]


def load_metrics(given: Sequence[str | Metric]) -> dict[str, Metric]:
    return {metric_name(metric): _imported(metric) if isinstance(metric, str) else metric for metric in given}


def _imported(text: str) -> Metric:
    """The module may be in the current folder, as with `python -m`, or be named by its file."""
    module, _, name = text.rpartition(":")
    file = Path(module).expanduser().absolute() if module.endswith(".py") else None
    if file and not file.is_file():
        raise InputError(f"--metric {text}: there is no file {file}; check the path")
    folder = os.fspath(file.parent if file else Path.cwd())
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        loaded = _run_file(file) if file else importlib.import_module(module)
    except Exception as error:  # the user's code can fail in any way
        if isinstance(error, ModuleNotFoundError) and module.startswith(str(error.name)):
            raise InputError(f"--metric {text}: there is no module {module} in {folder} or installed") from None
        raise InputError(f"--metric {text}: importing {module} raised {_described(error)}") from error
    finally:
        # It goes last, or its files would hide libraries from later imports and from the compiler's processes.
        if folder in sys.path:  # unless the user's code has taken it out
            sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)
    function = getattr(loaded, name, None)
    if not callable(function):
        raise InputError(f"--metric {text}: {getattr(loaded, '__file__', module)} has no function {name}")
    try:
        inspect.signature(function).bind("", [])
    except TypeError:
        raise InputError(f"--metric {text} must take two arguments: the output, and a list of references") from None
    except ValueError:  # it is built in, and does not say
        pass
    return function


@functools.cache
def _run_file(file: Path) -> Any:
    """Under a name of its own, as its stem may be that of another module."""
    spec: Any = importlib.util.spec_from_file_location(os.fspath(file), file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def with_own_scores(metrics: dict[str, Metric], answers: list[Prediction]) -> tuple[list[Prediction], list[str]]:
    """The answers with their scores, and a message for each metric that failed. A missing output is given as "".

    A metric that fails on one answer gives no score at all, as the others' mean would not compare with earlier ones.
    """
    failures = []
    for name, metric in metrics.items():
        scored: list[Prediction] = []
        for answer in answers:
            try:
                scores = _scores(name, metric, answer)
                if scored and scores.keys() != scored[0].own_scores.keys():
                    raise InputError("returned other keys than for the first answer")
            except InputError as fault:
                row = f"{answer.place or answer.id}, whose output is {answer.output!r:.200}"
                failures.append(f"--metric {name} {fault} for {row}. So it has no mean this time")
                break
            scored.append(replace(answer, own_scores=scores))
        else:
            answers = scored
    return answers, failures


def _scores(name: str, metric: Metric, answer: Prediction) -> dict[str, float]:
    """The answer's own scores so far, and this metric's."""
    try:
        value = metric(answer.output or "", list(answer.references))
    except (Exception, SystemExit) as error:
        raise InputError(f"raised {_described(error)}") from error
    scores = dict(answer.own_scores)
    for key, part in (value if isinstance(value, Mapping) and value else {name: value}).items():
        number = part.item() if getattr(part, "ndim", None) == 0 else part
        if not isinstance(number, numbers.Real) or not math.isfinite(number):
            raise InputError(f"returned {part!r:.60}, which is no finite number,")
        if not isinstance(key, str) or not key.isidentifier() or is_taken(key) or key in scores:
            raise InputError(f"returned the key {key!r}, which is no plain name or is another metric's,")
        scores[key] = float(number)
    return scores


def _described(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"
