"""Messages name flags. For a caller in Python, an error gets a note with the keywords for them.

pass --on-bad-row skip or --max-length 512  ->  As keywords: on_bad_row="skip", max_length=512

The message itself stays as it is, since it may quote the user's own text.
"""

import re
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sftlib.errors import SftlibError

TYPES: dict[str, Any] = {}  # of every setting, by name; each class of settings adds its own

_FLAG = re.compile(r"(?<![\w-])--([a-z][a-z0-9-]*)(?: ([\w+-]+(?:\.[\w+-]+)*))?")


def note_keywords(error: BaseException) -> None:
    if not isinstance(error, SftlibError) or hasattr(error, "__notes__"):
        return
    flags = [(flag.replace("-", "_"), value) for flag, value in _FLAG.findall(str(error))]
    keywords = dict.fromkeys(_as_keyword(name, value) for name, value in flags if name in TYPES)
    if keywords:
        error.add_note(f"As keywords: {', '.join(keywords)}")


def _as_keyword(name: str, value: str) -> str:
    """`value` is the word after the flag, which may only be the next word of the sentence."""
    if TYPES[name] is bool:
        return f"{name}=True"
    kinds = (TYPES[name], *typing.get_args(TYPES[name]))
    if any(typing.get_origin(kind) is typing.Literal and value in typing.get_args(kind) for kind in kinds):
        return f'{name}="{value}"'
    if re.fullmatch(r"[\d.e+-]*\d", value):
        return f"{name}={value}"
    return name


@contextmanager
def in_python() -> Iterator[None]:
    """For a public function. It is also a decorator."""
    try:
        yield
    except SftlibError as error:
        note_keywords(error)
        raise
