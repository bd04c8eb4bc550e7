"""Counts of the rows that are used, but perhaps not as their author meant."""

import collections


class Remarks:
    def __init__(self) -> None:
        self._counts = collections.Counter[str]()
        self._first: dict[str, str] = {}

    def add(self, remark: str, place: str) -> None:
        self._counts[remark] += 1
        self._first.setdefault(remark, place)

    def notes(self) -> list[str]:
        """One for each remark, at its first place."""
        return [
            f"{self._first[remark]}: {remark} ({'only this row' if count == 1 else f'the first of {count:,} rows'})"
            for remark, count in self._counts.items()
        ]
