"""Read a run's metrics, whether it is finished, live or dead."""

import json
from pathlib import Path
from typing import Any

from sftlib.checkpoint import layout
from sftlib.console import warn


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """A last line with no newline is a row still being written, or one cut short by a kill."""
    path = run / layout.METRICS
    *lines, _ = path.read_text(errors="replace").split("\n") if path.is_file() else [""]
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            rows.append(row | {"step": int(row["step"])})
        except (ValueError, TypeError, KeyError):
            warn(f"{path}, line {number} is not a row of metrics, and is left out")
    return rows
