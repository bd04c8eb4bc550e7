"""Files as rows. The content shows which reader a file needs, so a wrong extension does no harm.

A new container needs a branch in `_inspect`, and its extension in `EXTENSIONS`.
"""

import contextlib
import gzip
import hashlib
import io
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, cast

import xxhash

from sftlib.console import tell
from sftlib.data.readers.delimited import detect_dialect, read_delimited
from sftlib.data.readers.folders import listed, refuse_copies
from sftlib.data.readers.json_rows import is_json, is_json_lines, read_json_document, read_json_lines
from sftlib.data.readers.prose import is_prose, is_prose_name, read_prose
from sftlib.data.readers.row import Hints, Note, Row, check_expansion
from sftlib.data.readers.spreadsheet import read_spreadsheet
from sftlib.data.readers.text import CHUNK, as_text, choose_encoding
from sftlib.errors import InputError

Reader = Callable[[Note], Iterator[Row]]  # makes one pass over a file

_GZIP_CHECKED = 16 * CHUNK  # of the packed file
_NOT_TEXT = rb"%PDF-|PK\x03\x04|\xd0\xcf\x11\xe0|\{\\rtf|\x1f\x8b|\x89PNG|\xff\xd8\xff"  # what documents come as

# How a file that no reader takes begins, and what to say of it.
_REFUSED = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook; save it as xlsx or CSV, with no password",
    rb"BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar": "an archive; unpack it first",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file; give the folder that save_to_disk wrote, or save it as Parquet",
    rb"%PDF-|\x89PNG|\xff\xd8\xff|SQLite format|\x80[\x02-\x05]": "not a table; export its rows as JSON Lines or CSV",
    rb"version https://git-lfs": "a Git LFS pointer and not the data; run git lfs pull",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML and not a table; if it is a download, fetch the raw file",
}


class Files:
    """Files that are read one after another, each in its own container."""

    def __init__(self, paths: list[Path], sheet: str | None = None) -> None:
        self.paths = paths
        self.sheet = sheet
        self.origins = [str(path) for path in paths]
        self._readers: dict[tuple[object, ...], Reader] = {}  # since inspecting a file can take a pass of its own

    def rows(self, note: Note, hints: Hints) -> Iterator[Row]:
        refuse_copies(self.paths)
        if len(self.paths) > 1:
            note(f"read {len(self.paths):,} files as one: {listed(self.paths)}")
        for path in self.paths:
            with _explaining_failures(path, hints.encoding):
                status = path.stat()
                key = (path, hints, status.st_ino, status.st_size, status.st_ctime_ns)
                if key not in self._readers:
                    self._readers[key] = _inspect(path, self.sheet, hints)
                yield from self._readers[key](note)

    def content(self) -> Iterator[bytes]:
        """Give a checksum of each file, with no path in it, so that data that is moved keeps its place in the cache."""
        for path in self.paths:
            with _explaining_failures(path, None):
                # The extension settles what the content leaves open.
                yield ascii((file_checksum(path), "".join(path.suffixes).lower(), self.sheet)).encode()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def read_passage(path: Path, encoding: str | None = None) -> str:
    """Read a whole text file as one passage, with plain line ends."""
    with _explaining_failures(path, encoding):
        content = io.BytesIO(path.read_bytes())  # at once, as it may be a pipe
        if re.match(_NOT_TEXT, content.getvalue()):
            raise InputError(f"{path} is not a text file; save its text as one")
        with as_text(content, choose_encoding(path, content, tell, Hints(encoding=encoding))) as file:
            text = re.sub(r"\r\n?", "\n", file.read()).strip()
    if not text:
        raise InputError(f"{path} is empty; give a file with the passage")
    return text


def _inspect(path: Path, sheet: str | None, hints: Hints) -> Reader:
    """Find a file's container, encoding and dialect, and give the reader for them."""
    with path.open("rb") as file:
        content = _unpacked(file)
        with contextlib.suppress(EOFError):  # a file that is cut short is reported when its end is read
            # A gzip file's own record of its size may be false.
            while content is not file and file.tell() < _GZIP_CHECKED and content.read(CHUNK):
                check_expansion(path, file.tell(), content.tell())
        content.seek(0)
        head = content.read(512)
        if not head and not is_prose_name(path):
            raise InputError(f"{path} is empty; write or copy it again")
        for pattern, what in _REFUSED.items():
            if re.match(pattern, head):
                raise InputError(f"{path} is {what}")
        is_workbook = head.startswith(b"PK\x03\x04")  # as any zip archive does
        is_parquet = head.startswith(b"PAR1")
        if content is not file and (is_workbook or is_parquet):
            raise InputError(f"{path} is Parquet or a workbook inside gzip; unpack it first")
        if is_workbook:
            return partial(read_spreadsheet, path, sheet, hints)
        if sheet is not None:
            raise InputError(f"{path} is not a workbook, so it has no sheet {sheet}; remove :{sheet}")
        if is_parquet:
            from sftlib.data.readers.arrow import read_parquet

            return partial(read_parquet, path)
        return _inspect_text(path, content, hints)


def _inspect_text(path: Path, content: IO[bytes], hints: Hints) -> Reader:
    notes: list[str] = []
    encoding = choose_encoding(path, content, notes.append, hints)
    read: Callable[[Path, IO[str], Hints, Note], Iterator[Row]]
    with as_text(content, encoding) as file:
        if is_json(path, file):
            read = read_json_lines if is_json_lines(path, file, hints) else read_json_document
        elif is_prose(path, file, hints):
            read = read_prose
        else:
            read = partial(read_delimited, detect_dialect(path, file, hints, notes.append))
    return partial(_read_text, path, encoding, read, hints, notes)


def _read_text(
    path: Path, encoding: str, read: Callable[..., Iterator[Row]], hints: Hints, notes: list[str], note: Note
) -> Iterator[Row]:
    for found in notes:
        note(found)
    with path.open("rb") as file, as_text(_unpacked(file), encoding) as text:
        yield from read(path, text, hints, note)


def _unpacked(file: IO[bytes]) -> IO[bytes]:
    is_gzip = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip else file


@contextlib.contextmanager
def _explaining_failures(path: Path, encoding: str | None) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        if encoding:
            raise InputError(f"{path} is not in --encoding {encoding} ({error}); give another, or none") from None
        raise InputError(f"{path} is damaged or cut short ({error}); copy it again, or give its --encoding") from None
    except (EOFError, zlib.error) as error:  # from gzip
        raise InputError(f"{path} is damaged or cut short ({error}); copy or write it again") from None
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"{path} cannot be read ({cause}); check the file and its permissions") from None
