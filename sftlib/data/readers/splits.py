"""Split expressions, as `datasets` writes them: `train`, `train[:10]`, `train[10%:20%]`, `train+test`."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from sftlib.errors import InputError

VALIDATION_NAMES = ("validation", "valid", "val", "dev")

_BOUND = r"\s*(-?\d+(?:_\d+)*|-?\d+(?:\.\d+)?%)?\s*"
_TERM = re.compile(rf"\s*([\w.-]*)\s*(?:\[{_BOUND}:{_BOUND}\])?\s*")


@dataclass(frozen=True)
class Term:
    """One split, or the default one where `name` is None, and the bounds of its slice as they were written."""

    name: str | None = None
    start: str | None = None
    stop: str | None = None

    def bounds(self, count_rows: Callable[[], int]) -> tuple[int, int | None]:
        """Row numbers. The rows are counted only for a share, or for a bound from the end."""
        if not any(bound and (bound[0] == "-" or bound[-1] == "%") for bound in (self.start, self.stop)):
            return int(self.start or 0), None if self.stop is None else int(self.stop)
        count = count_rows()
        start, stop = (
            None if bound is None else round(float(bound[:-1]) * count / 100) if bound[-1] == "%" else int(bound)
            for bound in (self.start, self.stop)
        )
        return slice(start, stop).indices(count)[:2]


def parse_split(split: str | None) -> list[Term]:
    if split is None:
        return [Term()]
    terms = []
    for text in split.split("+"):
        match = _TERM.fullmatch(text)
        if not match or not text.strip():
            raise InputError(
                f"the split {split!r} is not understood; write it like train, train[:10] or train[10%:20%]"
            )
        name, start, stop = match.groups()
        if any(bound and bound[-1] == "%" and abs(float(bound[:-1])) > 100 for bound in (start, stop)):
            raise InputError(f"the split {split!r} has a share over 100%; use 0% to 100%")
        terms.append(Term(name or None, start and start.replace("_", ""), stop and stop.replace("_", "")))
    return terms


def choose_split(name: str | None, splits: Collection[str], source: str) -> str:
    """The split that `name` means. No name means the one to validate on."""
    if name is None:
        wanted = [*VALIDATION_NAMES, "test", *(splits if len(splits) == 1 else ())]
    else:
        wanted = [name, name.lower(), *(VALIDATION_NAMES if name.lower() in VALIDATION_NAMES else ())]
    for candidate in wanted:
        if candidate in splits:
            return candidate
    missing = "validation or test split" if name is None else f"split {name}"
    flags = "--val-split" if name is None else "--split or --val-split"
    raise InputError(f"{source} has no {missing}, only {', '.join(splits) or 'none'}; choose one with {flags}")
