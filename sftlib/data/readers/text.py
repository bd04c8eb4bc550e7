"""A file's bytes as text."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from chardet import EncodingEra, detect_all

from sftlib.data.readers.row import MAX_ROW_SIZE, Hints, Note
from sftlib.errors import InputError

Line = tuple[int, str | None]  # its number, and its text unless that is over the size limit

CHUNK = 2**20  # bytes

_SAMPLE = 2**15  # bytes
_COMMONEST = "cp1252"
_SURE_LEAD = 0.04  # in chardet's confidence, over any code page that gives other letters
_RARE = re.compile(r"mac|iso8859|cp(4|7|8[56]|1[01])")  # Mac, ISO and DOS pages, which lose a tie with Windows'
_MOST_OFFERED = 5


def as_text(content: IO[bytes], encoding: str) -> IO[str]:
    """Decode with the line ends as they are. A stray byte becomes a lone surrogate, for which its field is refused."""
    encoding = codecs.lookup(encoding).name
    if encoding == "utf-8":
        encoding = "utf-8-sig"  # which drops a byte-order mark, if there is one
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    content.seek(0)
    return io.TextIOWrapper(content, encoding, errors, newline="")


def lines(file: IO[str]) -> Iterator[Line]:
    """Number the lines from the file's start. One over the size limit is never held whole."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_SIZE + 2), ""), 1):
        if len(line) <= MAX_ROW_SIZE + 1:
            yield number, line
            continue
        yield number, None
        while line and line[-1] not in "\r\n":
            line = file.readline(CHUNK)


def choose_encoding(path: Path, content: IO[bytes], note: Note, hints: Hints) -> str:
    """Give the Unicode encoding that the bytes show, or else the user's, or else the code page that chardet is sure of.

    One --encoding serves all of a run's files, so it must not garble those that are in Unicode.
    """
    if hints.encoding and hints.has_old_rules:
        return hints.encoding
    sample = _sample(content)
    era = EncodingEra.MODERN_WEB
    if not hints.has_old_rules:
        era |= EncodingEra.LEGACY_MAC | EncodingEra.LEGACY_ISO | EncodingEra.DOS
    ranked = detect_all(sample, True, encoding_era=era, prefer_superset=True, compat_names=False)
    confidence = {found["encoding"]: found["confidence"] for found in reversed(ranked) if found["encoding"]}
    best = ranked[0]["encoding"] or _COMMONEST
    if best.startswith("utf") and sample:
        return best
    if hints.encoding:
        return hints.encoding
    # chardet rules UTF-8 out for one damaged byte, which should spoil its own row and not garble all the others.
    as_utf8 = sample.decode(errors="replace")
    if len(re.findall(r"[^\0-\x7f\ufffd]", as_utf8)) >= as_utf8.count("\ufffd"):
        return "utf-8"
    if not hints.has_old_rules:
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
    words = {name: re.findall(r"\w{0,12}[^\0-\x7f]\w{0,12}", text) for text, name in readings.items()}
    shared = set.intersection(*map(set, words.values()))
    ways = {}
    for name in list(words)[:_MOST_OFFERED]:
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
