"""The failures that sftlib reports as one message, without a traceback."""

import difflib
import json
import shlex
from collections.abc import Callable, Iterable
from typing import Any

Ways = dict[str, dict[str, Any]]  # by the words for each, the settings that choose it


class SftlibError(Exception):
    """A failure whose message gives the cause and the fix."""

    exit_status = 1


class RankError(SftlibError):
    """A failure that only this rank may know of, so it must report it whichever rank it is."""


class InputError(SftlibError, ValueError):
    """The user's flags, files or model cannot be used as given.

    `ways` are the ways to go on, each with the settings that choose it. A command prints a whole command for each.

        InputError("text may be a document or a prompt", {"To train on the text": {"format": "text"}})

    A value of None drops its flag. A list gives the flag once for each item, in place of those that were given.
    """

    exit_status = 2  # as argparse gives for a wrong argument

    def __init__(self, cause: str = "", ways: Ways | None = None) -> None:
        super().__init__(cause, ways or {})
        self.cause, self.ways = cause, ways or {}

    def __str__(self) -> str:
        return self.with_ways(lambda settings: shlex.join(as_arguments(settings)))

    def with_ways(self, spell: Callable[[dict[str, Any]], str]) -> str:
        return "".join([self.cause, *(f"\n{words}:\n  {spell(settings)}" for words, settings in self.ways.items())])


def as_arguments(settings: dict[str, Any]) -> list[str]:
    """{"max_length": 9, "ignore_field": ["a", "b"]} gives --max-length 9 --ignore-field a --ignore-field b."""
    arguments = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        for item in value if isinstance(value, list) else [value]:
            text = json.dumps(item) if isinstance(item, dict) else str(item)
            if item is True:
                arguments.append(flag)
            elif item is not None:
                arguments += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return arguments


def did_you_mean(name: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """The end of a message about an unknown name: the nearest known one, or `otherwise`, by default all of them."""
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    if close:
        return f"did you mean {close[0]}?"
    if otherwise is not None:
        return otherwise
    return f"choose from {', '.join(known)}"
