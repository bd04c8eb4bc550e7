"""Files as rows. The content shows a file's container and its encoding, so a wrong extension does no harm.

A new container needs a branch in `_inspect`, and its extension in `EXTENSIONS`.
"""

import codecs
import contextlib
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, cast

from chardet import EncodingEra, detect_all

from sftlib.console import listed, tell
from sftlib.data.readers.json_rows import is_json, is_json_lines, read_json_document, read_json_lines
from sftlib.data.readers.rows import CHUNK, TOO_LARGE, Line, Note, Row, SourceSpec, check_expansion, count_names, lines
from sftlib.data.readers.tables import Dialect, Record, quotes_are_markup, read_delimited, read_top
from sftlib.errors import InputError
from sftlib.hashing import file_checksum
from sftlib.paths import local_path

Reader = Callable[[Note], Iterator[Row]]  # makes one pass over a file

EXTENSIONS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".parquet")
PROSE_EXTENSIONS = (".txt", ".text", ".md")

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
_SAMPLE = 2**15  # bytes that show an encoding
_COMMONEST = "cp1252"
_SURE_LEAD = 0.04  # in chardet's confidence, over any code page that gives other letters
_RARE = re.compile(r"mac|iso8859|cp(4|7|8[56]|1[01])")  # Mac, ISO and DOS pages, which lose a tie with Windows'
_LISTED = 5  # files or code pages in a message


class Files:
    """Files that are read one after another, each in its own container."""

    def __init__(self, paths: list[Path], sheet: str | None = None) -> None:
        self.paths = paths
        self.sheet = sheet
        self.origins = [str(path) for path in paths]
        self._readers: dict[tuple[object, ...], Reader] = {}  # since inspecting a file can take a pass of its own

    def rows(self, spec: SourceSpec, note: Note) -> Iterator[Row]:
        seen: dict[Path, Path] = {}
        for path in self.paths:  # train.csv beside train.jsonl is nearly always the same rows twice
            stem = path.with_suffix("") if path.suffix.lower() == ".gz" else path
            stem = stem.with_suffix("") if has_extension(stem) else stem
            if seen.setdefault(stem, path) != path:
                raise InputError(f"{seen[stem]} and {path} look like the same data twice; name the files that you want")
        if len(self.paths) > 1:
            note(f"read {len(self.paths):,} files as one: {names_of(self.paths)}")
        for path in self.paths:
            with _explaining_failures(path, spec.encoding):
                status = path.stat()
                key = (path, spec, status.st_ino, status.st_size, status.st_ctime_ns)
                if key not in self._readers:
                    self._readers[key] = _inspect(path, self.sheet, spec)
                yield from self._readers[key](note)

    def content(self) -> Iterator[bytes]:
        """Give a checksum of each file, with no path in it, so that data that is moved keeps its place in the cache."""
        for path in self.paths:
            with _explaining_failures(path, None):
                # The extension settles what the content leaves open.
                yield ascii((file_checksum(path), "".join(path.suffixes).lower(), self.sheet)).encode()


def has_extension(name: str | Path, extensions: tuple[str, ...] = EXTENSIONS) -> bool:
    return str(name).lower().removesuffix(".gz").endswith(extensions)


def names_of(files: list[Path]) -> str:
    return listed((path.name for path in files), _LISTED)


def read_passage(path: Path, encoding: str | None = None) -> str:
    """Read a whole text file as one passage, with plain line ends."""
    with _explaining_failures(path, encoding):
        content = io.BytesIO(local_path(path).read_bytes())  # at once, as it may be a pipe
        if re.match(_NOT_TEXT, content.getvalue()):
            raise InputError(f"{path} is not a text file; save its text as one")
        with _as_text(content, _choose_encoding(path, content, SourceSpec(encoding=encoding), tell)) as file:
            text = re.sub(r"\r\n?", "\n", file.read()).strip()
    if not text:
        raise InputError(f"{path} is empty; give a file with the passage")
    return text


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


def _inspect(path: Path, sheet: str | None, spec: SourceSpec) -> Reader:
    """Find a file's container, and give the reader for it. A container's library is imported only for such a file."""
    with path.open("rb") as file:
        content = _unpacked(file)
        with contextlib.suppress(EOFError):  # a file that is cut short is reported when its end is read
            # A gzip file's own record of its size may be false.
            while content is not file and file.tell() < _GZIP_CHECKED and content.read(CHUNK):
                check_expansion(path, file.tell(), content.tell())
        content.seek(0)
        head = content.read(512)
        if not head and not has_extension(path, PROSE_EXTENSIONS):
            raise InputError(f"{path} is empty; write or copy it again")
        for pattern, what in _REFUSED.items():
            if re.match(pattern, head):
                raise InputError(f"{path} is {what}")
        if content is not file and head.startswith((b"PK\x03\x04", b"PAR1")):
            raise InputError(f"{path} is Parquet or a workbook inside gzip; unpack it first")
        if head.startswith(b"PK\x03\x04"):  # as any zip archive does
            from sftlib.data.readers.workbooks import read_workbook

            return partial(read_workbook, path, sheet, spec)
        if sheet is not None:
            raise InputError(f"{path} is not a workbook, so it has no sheet {sheet}; remove :{sheet}")
        if head.startswith(b"PAR1"):
            from sftlib.data.readers.data_sets import read_parquet

            return lambda note: read_parquet(path)
        return _inspect_text(path, content, spec)


def _inspect_text(path: Path, content: IO[bytes], spec: SourceSpec) -> Reader:
    notes: list[str] = []
    encoding = _choose_encoding(path, content, spec, notes.append)
    read: Callable[[Path, IO[str], SourceSpec, Note], Iterator[Row]]
    with _as_text(content, encoding) as file:
        if is_json(path, file):
            read = read_json_lines if is_json_lines(path, file, spec) else read_json_document
        else:
            dialect, top = read_top(file, spec)
            is_prose = has_extension(path, PROSE_EXTENSIONS) and _is_prose(dialect, top, spec)
            # Files with tabs or bars are often made by joining the cells, with no quoting.
            if top and dialect.separator in "\t|" and not is_prose:
                dialect = dialect._replace(quoted=quotes_are_markup(path, file, dialect, top[0], notes.append))
            read = _read_prose if is_prose else partial(read_delimited, dialect)

    def read_text(note: Note) -> Iterator[Row]:
        for found in notes:
            note(found)
        with path.open("rb") as file, _as_text(_unpacked(file), encoding) as text:
            yield from read(path, text, spec, note)

    return read_text


def _unpacked(file: IO[bytes]) -> IO[bytes]:
    is_gzip = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip else file


def _is_prose(dialect: Dialect, top: list[Record], spec: SourceSpec) -> bool:
    """Tell whether a text file has neither the columns that are asked for nor a table's shape."""
    names = top[0].filled if top else []
    if spec.columns or count_names(names, ["text"]):
        return False
    if spec.format == "text" or spec.has_old_rules:
        return spec.format == "text"
    if names and count_names(names) == len(names):
        return False
    if len(names) < 2 or top[0].text.lstrip().startswith("|"):  # a Markdown table is part of its page
        return True
    rows = [record for record in top[1:] if not record.is_blank]
    fitting = sum(len(record.cells) == len(top[0].cells) and len(record.filled) > 1 for record in rows)
    # A few sentences in a row may have as many commas by chance, but a space follows those.
    return fitting <= 0.75 * len(rows) or (dialect.padded and fitting < 10) or top[0].number > len(rows) + 1


def _read_prose(path: Path, file: IO[str], spec: SourceSpec, note: Note) -> Iterator[Row]:
    """Give a row with the field `text` for each paragraph, or for each line if no blank line parts the text."""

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
            yield Row(f"{path}, line {piece[0][0]}", {"text": "\n".join(texts)}, problem, is_prose=True)


def _as_text(content: IO[bytes], encoding: str) -> IO[str]:
    """Decode with the line ends as they are. A stray byte becomes a lone surrogate, for which its field is refused."""
    encoding = codecs.lookup(encoding).name
    if encoding == "utf-8":
        encoding = "utf-8-sig"  # which drops a byte-order mark, if there is one
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    content.seek(0)
    return io.TextIOWrapper(content, encoding, errors, newline="")


def _choose_encoding(path: Path, content: IO[bytes], spec: SourceSpec, note: Note) -> str:
    """Give the Unicode encoding that the bytes show, or else the user's, or else the code page that chardet is sure of.

    One --encoding serves all of a run's files, so it must not garble those that are in Unicode.
    """
    if spec.encoding and spec.has_old_rules:
        return spec.encoding
    sample = _sample(content)
    era = EncodingEra.MODERN_WEB
    if not spec.has_old_rules:
        era |= EncodingEra.LEGACY_MAC | EncodingEra.LEGACY_ISO | EncodingEra.DOS
    ranked = detect_all(sample, True, encoding_era=era, prefer_superset=True, compat_names=False)
    confidence = {found["encoding"]: found["confidence"] for found in reversed(ranked) if found["encoding"]}
    best = ranked[0]["encoding"] or _COMMONEST
    if best.startswith("utf") and sample:
        return best
    if spec.encoding:
        return spec.encoding
    # chardet rules UTF-8 out for one damaged byte, which should spoil its own row and not garble all the others.
    as_utf8 = sample.decode(errors="replace")
    if len(re.findall(r"[^\0-\x7f\ufffd]", as_utf8)) >= as_utf8.count("\ufffd"):
        return "utf-8"
    if not spec.has_old_rules:
        best = _sure_code_page(path, sample, confidence)
    elif confidence.get(best, 0) < max(0.05, 2 * confidence.get(_COMMONEST, 0)):
        best = _COMMONEST
    if "\ufffd" in sample.decode(best, "replace")[:-1]:
        return "utf-8"
    note(f"{path} is not UTF-8 and was read as {best}")
    return best


def _sure_code_page(path: Path, sample: bytes, confidence: dict[str, float]) -> str:
    """Give the likeliest code page, or stop if one that gives other text is about as likely."""
    scores = {name: value - _SURE_LEAD * bool(_RARE.match(name)) for name, value in confidence.items()}
    scores = scores or dict.fromkeys((_COMMONEST, "cp1250", "cp1251"), 0)  # chardet takes control codes for no text
    likely = [name for name in scores if scores[name] > max(scores.values()) - _SURE_LEAD]
    readings: dict[str, str] = {}  # each text, with the code page that gives it
    for name in sorted(likely, key=lambda name: (name != _COMMONEST, -scores[name])):
        readings.setdefault(sample.decode(name, "replace"), name)
    if len(readings) == 1:
        return next(iter(readings.values()))
    # No author wrote a control code. Excel for the Mac saves CSV in Mac Roman, so that is offered in any case.
    plausible = [name for text, name in readings.items() if not re.search("[\x80-\x9f]", text)]
    offered = [*plausible[:_LISTED], "mac-roman"]
    words = {name: re.findall(r"\w{0,12}[^\0-\x7f]\w{0,12}", sample.decode(name, "replace")) for name in offered}
    shared = set.intersection(*map(set, words.values()))
    ways = {}
    for name in words:
        telling = dict.fromkeys(word for word in words[name] if word not in shared)
        ways[f"To read it as {name}, with {' '.join(list(telling)[:4])!r}"] = {"encoding": name}
    cause = f"{path} is not UTF-8, and fits several code pages; give its --encoding, or save it as UTF-8."
    raise InputError(cause, ways)


def _sample(content: IO[bytes]) -> bytes:
    """Gather the stretches that are not ASCII, wherever they are, since chardet reads only the start of its input."""
    content.seek(0)
    sample = b""
    while len(sample) < _SAMPLE and (chunk := content.read(CHUNK)):
        if b"\0" in chunk[:64] and not sample:  # as in UTF-16, which cannot be cut at any byte
            return chunk[:_SAMPLE]
        if not chunk.isascii():
            chunk += content.readline(_SAMPLE)
            # A stretch ends at a byte that is no part of a longer character, in any encoding.
            stretches = re.findall(rb"(?s).{1,80}[^\0-/]*.?", chunk)
            sample += b"".join(stretch for stretch in stretches if not stretch.isascii())
    return sample
