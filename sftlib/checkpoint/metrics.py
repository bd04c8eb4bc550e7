"""What a run writes step by step: its metrics, its worst rows and its answers. It may be finished, live or dead."""

import json
from pathlib import Path
from typing import Any

from sftlib.checkpoint import atomic, layout, store
from sftlib.console import warn
from sftlib.paths import are_private

_LOGS = (layout.METRICS, layout.WORST_ROWS)


def read_metrics(run: Path, name: str = layout.METRICS) -> list[dict[str, Any]]:
    """The rows of metrics.jsonl, or of another file of steps, in order, each with a whole-number `step`."""
    path = run / name
    if not path.is_file():
        return []
    # What follows the last newline is a row that is still being written, or one that a kill cut short.
    lines = path.read_text(errors="replace").split("\n")[:-1]
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            rows.append(row | {"step": int(row["step"])})
        except (ValueError, TypeError, KeyError):
            warn(f"{path}, line {number} is not a row of metrics, and is left out")
    return rows


def set_aside_after(run: Path, step: int) -> list[Path]:
    """Keep what the run wrote of later steps in set-aside/. Gives the new paths."""
    kept = []
    for name in _LOGS:
        if later := [row for row in read_metrics(run, name) if row["step"] > step]:
            kept.append(store.aside_path(run, name))
            _write(kept[-1], later)
    if answers := [path for answered, path in layout.answers(run).items() if answered > step]:
        kept.append(store.aside_path(run, layout.ANSWERS))
        kept[-1].mkdir()
        for path in answers:
            path.rename(kept[-1] / path.name)
    return kept


def rewind(run: Path, step: int, earlier: Path | None, is_private: bool) -> None:
    """Leave in `run` what the `earlier` one wrote up to `step`. That is the run itself, unless it branches."""
    for name in _LOGS:
        rows = read_metrics(earlier, name) if earlier else []
        _write(run / name, [row for row in rows if row["step"] <= step])
    own = layout.answers(run)
    for answered, path in own.items():
        if answered > step or earlier is None:
            path.unlink()
        elif is_private:
            path.chmod(0o600)
    for answered, path in (layout.answers(earlier) if earlier else {}).items():
        if answered <= step and answered not in own:
            save_answers(run, answered, path.read_text(encoding="utf-8"), is_private or are_private([path], run))


def save_answers(run: Path, step: int, lines: str, is_private: bool) -> None:
    path = layout.answers_path(run, step)
    with atomic.writing(path):
        path.parent.mkdir(exist_ok=True)
        atomic.write_text(path, lines, is_private)


def _write(path: Path, rows: list[dict[str, Any]]) -> None:
    with atomic.writing(path):
        atomic.write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
