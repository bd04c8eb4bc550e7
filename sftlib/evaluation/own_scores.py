"""A score of the user's own: `--metric MODULE:FUNCTION`, or the function itself."""

import importlib
import importlib.util
import inspect
import math
import numbers
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
    folder, file = Path.cwd(), None
    if module.endswith(".py"):
        file = Path(module).expanduser().absolute()
        if not file.is_file():
            raise InputError(f"--metric {text}: there is no file {file}; check the path")
        folder = file.parent
    try:
        with _first_on_path(os.fspath(folder)):
            loaded = _run_file(file) if file else importlib.import_module(module)
    except Exception as error:  # the user's code can fail in any way
        if isinstance(error, ModuleNotFoundError) and module.startswith(str(error.name)):
            raise InputError(f"--metric {text}: there is no module {module} in {folder} or installed") from None
        raise InputError(f"--metric {text}: importing {module} raised {_described(error)}") from error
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


@contextmanager
def _first_on_path(folder: str) -> Iterator[None]:
    """Afterwards it is last, or its files would hide libraries from later imports and from the compiler's processes."""
    is_new = folder not in sys.path
    if is_new:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        if is_new and folder in sys.path:
            sys.path.remove(folder)
            sys.path.append(folder)


def _run_file(file: Path) -> Any:
    """Under a name of its own, as its stem may be that of another module."""
    spec: Any = importlib.util.spec_from_file_location(os.fspath(file), file)
    if spec.name not in sys.modules:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[spec.name]
            raise
    return sys.modules[spec.name]


def own_scores(metrics: dict[str, Metric], answers: Sequence[Prediction]) -> tuple[list[dict[str, float]], list[str]]:
    """Each answer's scores, and a message for each metric that failed. A prompt that was too long has the output "".

    A metric that fails on one answer gives no mean at all, as that of the others would not compare with earlier ones.
    """
    scores: list[dict[str, float]] = [{} for _ in answers]
    failures = []
    for name, metric in metrics.items():
        faults = []
        keys: list[str] = []  # of its first result
        for own, answer in zip(scores, answers, strict=True):
            try:
                value = metric(answer.output or "", list(answer.references))
            except (Exception, SystemExit) as error:
                faults.append((answer, f"raised {_described(error)}"))
                continue
            values = dict(value) if isinstance(value, Mapping) else {name: value}
            values = {key: part.item() if getattr(part, "ndim", None) == 0 else part for key, part in values.items()}
            keys = keys or list(values)
            if fault := _fault(values, keys, own):
                faults.append((answer, f"returned {value!r:.60}, {fault},"))
            else:
                own |= {key: float(part) for key, part in values.items()}
        if faults:
            answer, fault = faults[0]
            failures.append(
                f"--metric {name} {fault} for {answer.place or answer.id}, whose output is {answer.output!r:.200}. "
                f"It failed on {len(faults):,} of {len(answers):,} answers, so it has no mean this time"
            )
    return scores, failures


def _fault(values: dict[Any, Any], keys: list[str], so_far: dict[str, float]) -> str | None:
    if not values or not all(isinstance(value, numbers.Real) and math.isfinite(value) for value in values.values()):
        return "which is no finite number" if len(values) < 2 else "of which not all are finite numbers"
    for key in values:
        if not (isinstance(key, str) and key.isidentifier()):
            return f"whose key {key!r} is no plain name"
        if is_taken(key) or key in so_far:
            return f"whose key {key} is the name of another metric"
    return None if values.keys() == set(keys) else f"where an earlier answer got the keys {', '.join(keys)}"


def _described(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"
