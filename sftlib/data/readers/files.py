"""One file: what its content shows it to be, and its rows. A wrong extension does no harm.

`inspect_file` decides how a file is to be read, `FileFormat` holds the answer, and `_read` hands the file to that
container's reader. A new container needs a branch in the first and in the last, and its extension in `EXTENSIONS`.
"""

import contextlib
import hashlib
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import xxhash

from sftlib.console import tell
from sftlib.data.readers.delimited import Dialect, detect_dialect, read_delimited
from sftlib.data.readers.json_rows import is_json_lines, read_json_document, read_json_lines
from sftlib.data.readers.prose import has_paragraphs, is_prose_name, read_prose
from sftlib.data.readers.row import NO_HINTS, Hints, Row
from sftlib.data.readers.spreadsheet import read_spreadsheet
from sftlib.data.readers.table import TOP, plain_name
from sftlib.data.readers.text import (
    FIRST_BYTES,
    TextFile,
    as_text,
    check_gzip,
    detect_encoding,
    open_bytes,
    starts_as_gzip,
    unpacked,
)
from sftlib.errors import InputError

JSON_EXTENSIONS = (".json", ".jsonl", ".ndjson")
EXTENSIONS = (*JSON_EXTENSIONS, ".csv", ".tsv", ".xlsx", ".parquet")

# How a file that no reader takes begins, and what to say of it.
_REFUSED = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook; save it as xlsx or CSV, with no password",
    rb"BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": "compressed, and not with gzip; unpack it first",
    rb"(?s:.{257})ustar": "a tar archive; unpack it first",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file; give the folder that save_to_disk wrote, or save it as Parquet",
    rb"%PDF-|\x89PNG|\xff\xd8\xff|SQLite format|\x80[\x02-\x05]": "not a table; export its rows as JSON Lines or CSV",
    rb"version https://git-lfs": "a Git LFS pointer and not the data; run git lfs pull",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML and not a table; if it is a download, fetch the raw file",
}
_NOT_TEXT = rb"%PDF-|PK\x03\x04|\xd0\xcf\x11\xe0|\{\\rtf|\x1f\x8b|\x89PNG|\xff\xd8\xff"  # what documents come as


Container = Literal["parquet", "workbook", "json lines", "json document", "paragraphs", "lines", "delimited"]


class NoQuickLook(Exception):
    """Only the first rows are wanted, and reaching them takes a pass over a large file."""


@dataclass(frozen=True)
class FileFormat:
    """What inspecting a file found: with this, a pass over its rows opens it once."""

    container: Container
    is_gzip: bool = False
    encoding: str = "utf-8"  # of a text file
    dialect: Dialect | None = None  # of delimited text
    notes: tuple[str, ...] = ()  # the guesses that the user should know of

    def holds_for(self, hints: Hints, found_with: Hints) -> bool:
        """The flags decide between prose and a table, and their columns help to find a table's separator."""
        if self.container in ("paragraphs", "lines", "delimited"):
            return hints == found_with
        return (hints.encoding, hints.top_only) == (found_with.encoding, found_with.top_only)


class DataFile:
    """A file that is inspected at the first pass over its rows, and again only if it has been written since.

    What was found is kept here and nowhere else, so a source that is opened afresh starts with nothing known.
    """

    def __init__(self, path: Path, sheet: str | None = None) -> None:
        self.path = path
        self.sheet = sheet
        self._format: FileFormat | None = None
        self._hints = NO_HINTS
        self._stamp: tuple[int, ...] = ()

    def rows(self, notes: list[str], hints: Hints) -> Iterator[Row]:
        with _explaining_failures(self.path, hints.encoding):
            found = self._inspected(hints)
            is_streamed = found.container in ("json lines", "delimited", "parquet")
            if hints.top_only and not is_streamed and self.path.stat().st_size > FIRST_BYTES:
                raise NoQuickLook
            notes.extend(found.notes)
            yield from _read(self.path, self.sheet, found, notes, hints)

    def _inspected(self, hints: Hints) -> FileFormat:
        # The first pass may come before the fingerprint is taken, and then that cannot see a write in between.
        status = self.path.stat()
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        known = self._format
        if known and stamp == self._stamp and known.holds_for(hints, self._hints):
            return known
        self._format = inspect_file(self.path, self.sheet, hints)
        self._hints = hints
        self._stamp = stamp
        return self._format


def read_passage(path: Path, encoding: str | None = None) -> str:
    """A whole text file as one passage, with plain line ends."""
    notes: list[str] = []
    with _explaining_failures(path, encoding):
        content = io.BytesIO(path.read_bytes())  # at once, as it may be a pipe
        if re.match(_NOT_TEXT, content.getvalue()):
            raise InputError(f"{path} is not a text file; save its text as one")
        with as_text(path, content, encoding or detect_encoding(path, content, notes)) as file:
            text = re.sub(r"\r\n?", "\n", file.from_start().read()).strip()
    if not text:
        raise InputError(f"{path} is empty; give a file with the passage")
    for note in notes:
        tell(note)
    return text


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path} cannot be read ({error.strerror or error}); check the file and its permissions")


@contextlib.contextmanager
def _explaining_failures(path: Path, encoding: str | None) -> Iterator[None]:
    """gzip reports a file that is cut short as EOFError, and one that is corrupt as zlib.error."""
    try:
        yield
    except UnicodeError as error:
        if encoding:
            raise InputError(f"{path} is not in --encoding {encoding} ({error}); give another, or none") from None
        raise InputError(f"{path} is damaged or cut short ({error}); copy it again, or give its --encoding") from None
    except (EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged or cut short ({error}); copy or write it again") from None
    except OSError as error:
        raise unreadable(path, error) from None


def _read(path: Path, sheet: str | None, found: FileFormat, notes: list[str], hints: Hints) -> Iterator[Row]:
    if found.container == "workbook":
        yield from read_spreadsheet(path, sheet, notes, hints.columns)
        return
    if found.container == "parquet":
        from sftlib.data.readers.arrow import read_parquet

        yield from read_parquet(path, notes)
        return
    with open_bytes(path, found.is_gzip) as content, as_text(path, content, found.encoding) as file:
        if found.container == "json lines":
            yield from read_json_lines(file)
        elif found.container == "json document":
            yield from read_json_document(file, notes)
        elif found.dialect:
            yield from read_delimited(file, found.dialect, notes, hints.columns)
        else:
            yield from read_prose(file, found.container == "paragraphs", notes)


def inspect_file(path: Path, sheet: str | None, hints: Hints) -> FileFormat:
    """Find the compression, the container, the encoding and the dialect, all through one open file."""
    with path.open("rb") as file:
        is_gzip = starts_as_gzip(file)
        if is_gzip:
            check_gzip(path, file)
        content = unpacked(file, is_gzip)
        binary = _binary_container(path, content.read(512), is_gzip)
        if sheet is not None and binary != "workbook":
            raise InputError(f"{path} is not a workbook, so it has no sheet {sheet}; remove :{sheet}")
        if binary:
            return FileFormat(binary)
        return _inspect_text(path, content, is_gzip, hints)


def _binary_container(path: Path, head: bytes, is_gzip: bool) -> Container | None:
    """What a file's first bytes show. None means text, and what no reader takes is refused."""
    if not head:
        raise InputError(f"{path} is empty; write or copy it again")
    for pattern, what in _REFUSED.items():
        if re.match(pattern, head):
            raise InputError(f"{path} is {what}")
    if head.startswith(b"PAR1"):
        if is_gzip:
            raise InputError(f"{path} is Parquet inside gzip; unpack it first")
        return "parquet"
    if head.startswith(b"PK\x03\x04"):  # an xlsx workbook is a zip archive
        if is_gzip:
            raise InputError(f"{path} is a workbook inside gzip; unpack it first")
        return "workbook"
    return None


def _inspect_text(path: Path, content: IO[bytes], is_gzip: bool, hints: Hints) -> FileFormat:
    notes: list[str] = []
    encoding = hints.encoding or detect_encoding(path, content, notes, hints.top_only)
    container: Container
    dialect = None
    with as_text(path, content, encoding) as file:
        if _is_json(file):
            container = "json lines" if is_json_lines(file) else "json document"
        elif hints.prose and is_prose_name(path) and not _has_text_column(file):
            container = "paragraphs" if has_paragraphs(file) else "lines"
        else:
            container = "delimited"
            dialect = detect_dialect(file, notes, hints.columns)
    return FileFormat(container, is_gzip, encoding, dialect, tuple(notes))


def _has_text_column(file: TextFile) -> bool:
    """Whether a file that is named as prose is a table after all."""
    try:
        rows = read_delimited(file, detect_dialect(file, []), [])
        return any("text" in map(plain_name, row.fields) for row in itertools.islice(rows, TOP))
    except InputError:  # a sentence that is taken for a header may well repeat a word
        return False


def _is_json(file: TextFile) -> bool:
    """Under any name, a file is JSON if it opens with an object's first key, or is an empty array."""
    head = file.from_start().read(2**16).lstrip()
    if re.match(r'(\[\s*)*\{\s*["\']|\[\s*(\]\s*)?$', head):
        return True
    if not any(suffix.lower() in JSON_EXTENSIONS for suffix in file.path.suffixes):
        return False
    # Named as JSON: anything bracketed is held to JSON's rules, to get their message. So is a bare value.
    if re.search(r"(^|[\r\n])\s*[\[{]", head):
        return True
    try:
        json.loads(head.partition("\n")[0])
    except ValueError:
        return False
    return True
