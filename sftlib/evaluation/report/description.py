"""run.json: what a run was asked to do and what it chose, for readers that have only its folder."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from sftlib.checkpoint import atomic, layout
from sftlib.console import warn


@dataclass(frozen=True, kw_only=True)
class Description:
    settings: dict[str, Any] = field(default_factory=dict)  # by field name, without secrets
    chosen: dict[str, Any] = field(default_factory=dict)  # the values in use where a setting left it to the run
    data: list[str] = field(default_factory=list)  # the lines of the data summary
    warnings: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)

    def write(self, run: Path) -> None:
        atomic.write_text(run / layout.DESCRIPTION, json.dumps(dataclasses.asdict(self), indent=1) + "\n")

    @classmethod
    def read(cls, run: Path) -> Self:
        path = run / layout.DESCRIPTION
        try:
            saved, empty = json.loads(path.read_bytes()), dataclasses.asdict(cls())
            return cls(**{name: type(value)(saved[name]) for name, value in empty.items()})
        except (OSError, ValueError, TypeError, KeyError):
            warn(f"{path} is missing or damaged, so the report lacks this run's settings and data")
            return cls()

    def in_use(self) -> dict[str, Any]:
        """The settings, with the run's choice in place of each that was automatic."""
        return self.settings | self.chosen
