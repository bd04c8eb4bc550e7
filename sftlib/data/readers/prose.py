"""A text file with no columns, as rows with one field, `text`."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from sftlib.data.readers.delimited import read_top
from sftlib.data.readers.row import TOO_LARGE, Hints, Note, Row
from sftlib.data.readers.table import count_names, filled, plain_name
from sftlib.data.readers.text import Line, lines


def is_prose_name(name: str | Path) -> bool:
    return str(name).lower().removesuffix(".gz").endswith((".txt", ".text", ".md"))


def is_prose(path: Path, file: IO[str], hints: Hints) -> bool:
    """Tell whether a file is named as prose, and has neither the columns that are asked for nor a table's shape."""
    if not is_prose_name(path) or hints.columns or (hints.has_old_rules and not hints.prose):
        return False
    dialect, header, below = read_top(file, hints)
    if header and "text" in map(plain_name, header.cells):
        return False
    if hints.prose or not header:
        return True
    if count_names(header) == len(filled(header)):
        return False
    if len(filled(header)) == 1 or header.text.lstrip().startswith("|"):  # a Markdown table is part of its page
        return True
    rows = [record for record in below if record.problem or filled(record)]
    fitting = sum(len(record.cells) == len(header.cells) and len(filled(record)) > 1 for record in rows)
    # A few sentences in a row may have as many commas by chance, but a space follows those.
    return fitting <= 0.75 * len(rows) or (dialect.padded and fitting < 10) or header.number > len(rows) + 1


def read_prose(path: Path, file: IO[str], hints: Hints, note: Note) -> Iterator[Row]:
    """Give a row for each paragraph, or for each line if no blank line parts the text."""

    def paragraphs() -> Iterator[Iterator[Line]]:
        stretches = itertools.groupby(lines(file), lambda line: (line[1] or "").isspace())
        return (stretch for is_blank, stretch in stretches if not is_blank)

    by_paragraph = len(list(itertools.islice(paragraphs(), 2))) > 1
    unit = "paragraph, as blank lines part them" if by_paragraph else "line, where no blank line parts the text"
    note(f"prose was read with one example for each {unit}")
    for paragraph in paragraphs():
        for piece in [list(paragraph)] if by_paragraph else ([line] for line in paragraph):
            texts = [text.rstrip("\r\n") for _, text in piece if text is not None]
            problem = f"the row {TOO_LARGE}" if len(texts) < len(piece) else None
            yield Row(f"{path}, line {piece[0][0]}", {"text": "\n".join(texts)}, problem)
