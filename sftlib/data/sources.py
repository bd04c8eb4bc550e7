"""What `--data` names, as a stream of rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from sftlib.data.readers.row import Row
from sftlib.errors import InputError

__all__ = ["SAMPLE", "Row", "Source", "open_source"]

SAMPLE = Path(__file__).parent / "sample"


class Source:
    def __init__(self, name: str, path: Path, splits: tuple[str, ...]) -> None:
        self.name, self.path, self.splits = name, path, splits
        self.notes: list[str] = []

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.path.read_bytes())

    def rows(self) -> Iterator[Row]:
        text = self.path.read_text(encoding="utf-8-sig")
        try:
            document = json.loads(text)
        except ValueError:
            document = [json.loads(line) for line in text.split("\n") if line.strip()]
        if isinstance(document, dict) and "data" in document:
            document = [
                {"context": paragraph["context"], **question}
                for article in document["data"]
                for paragraph in article["paragraphs"]
                for question in paragraph["qas"]
            ]
        for number, fields in enumerate(document if isinstance(document, list) else [document], 1):
            yield Row(f"{self.path}, row {number}", fields)


def open_source(source: Any, split: str | None, *, offline: bool = False) -> Source:
    path = Path(source)
    splits: tuple[str, ...] = ()
    if path.is_dir():
        splits = tuple(sorted(file.stem for file in path.glob("*.json")))
        path /= f"{split or 'validation'}.json"
    if not path.is_file():
        raise InputError(f"{path} does not exist; check the path")
    return Source(str(source), path, splits)
