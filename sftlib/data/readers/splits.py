"""Split expressions, as `datasets` writes them: `train`, `train[:10]`, `train[10%:20%]`, `train+test`."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from sftlib.errors import InputError

VALIDATION_NAMES = ("validation", "valid", "val", "dev")

_BOUND = r"\s*(-?\d+(?:_\d+)*|-?(?:100|\d\d?(?:\.\d+)?)%)?\s*"  # 10, -10, 1_000, 2.5% or nothing
_TERM = re.compile(rf"\s*([\w.-]*)\s*(?:\[{_BOUND}:{_BOUND}\])?\s*")


@dataclass(frozen=True)
class Term:
    """One split, or the default one where `name` is None, and the bounds of its slice as they were written."""

    name: str | None = None
    start: str | None = None
    stop: str | None = None

    @property
    def needs_count(self) -> bool:
        """Tell whether a bound is a share or counts from the end, which takes a pass over the rows."""
        return any(bound and not bound.isdigit() for bound in (self.start, self.stop))

    def bounds(self, count_rows: Callable[[], int]) -> tuple[int, int | None]:
        """Give the slice as row numbers: [10%:-5] of 200 rows is (20, 195)."""
        if not self.needs_count:
            return int(self.start or 0), int(self.stop) if self.stop else None
        from datasets import ReadInstruction  # which takes seconds to import

        sizes = {"rows": count_rows()}
        numbers = []
        for bound in (self.start or "0", self.stop or "100%"):
            cut = ReadInstruction("rows", to=float(bound.rstrip("%")), unit="%" if "%" in bound else "abs")
            numbers.append(int(cut.to_absolute(sizes)[0].to))
        return numbers[0], numbers[1]


def parse_split(split: str | None) -> list[Term]:
    """Give the terms: "train[:10]+test" is [Term("train", None, "10"), Term("test")]."""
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
        terms.append(Term(name or None, start and start.replace("_", ""), stop and stop.replace("_", "")))
    return terms


def choose_split(name: str | None, splits: Collection[str], source: str) -> str:
    """Give the split that `name` means. No name means the one to validate on, whose names stand in for each other."""
    if name is None:
        candidates = [*VALIDATION_NAMES, "test", *(splits if len(splits) == 1 else ())]
    else:
        candidates = [name, name.lower(), *(VALIDATION_NAMES if name.lower() in VALIDATION_NAMES else ())]
    for candidate in candidates:
        if candidate in splits:
            return candidate
    only = ", ".join(splits) or "none"
    if name is None:
        raise InputError(f"{source} has no validation or test split, only {only}; choose one with --val-split")
    raise InputError(f"{source} has no split {name}, only {only}; choose one with --split or --val-split")
