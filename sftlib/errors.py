"""The failures that sftlib reports as one message, without a traceback: its own, and those of the machine."""

import difflib
import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Ways = dict[str, dict[str, Any]]  # by the words for each, the settings that choose it

# What gloo and NCCL say when another rank has gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Timed out waiting|Broken pipe|pair closure|remote process exited"
)
# What gloo says when it has taken an address that the other nodes cannot reach, or finds none.
_NO_ROUTE = re.compile(r"connectFullMesh|Unable to find (address|interface) for|gloo.*(SO_ERROR|Connect timeout)")
# What the CPU's allocator says, and CUDA itself, Triton, NCCL, cuBLAS and cuDNN.
_NO_MEMORY = re.compile(r"can't allocate memory|out of memory|_STATUS_ALLOC_FAILED|Failed to CUDA \w*alloc")
_TO_TRAIN_IN_LESS = "--activation-checkpointing, --strategy fsdp2 on more devices, --optimizer adafactor, --lora-r 16"


class SftlibError(Exception):
    """A failure whose message gives the cause and the fix."""

    exit_status = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if "--" in str(self):  # only a traceback shows a note, and the commands print none
            self.add_note("As keywords in Python, flags have underscores: --some-flag 3 is some_flag=3")


class RankError(SftlibError):
    """A failure that only this rank may know of, so it must report it whichever rank it is."""


class OtherRankError(RankError):
    """What a rank knows of another's failure. It is shown only if that one shows nothing itself."""


class InputError(SftlibError, ValueError):
    """The user's flags, files or model cannot be used as given.

    `ways` are the ways to go on, each with the settings that choose it. A command prints a whole command for each.

        InputError("text may be a document or a prompt", {"To train on the text": {"format": "text"}})

    A value of None drops its flag. A list gives the flag once for each item, in place of those that were given.
    """

    exit_status = 2  # as argparse gives for a wrong argument

    def __init__(self, cause: str = "", ways: Ways | None = None) -> None:
        self.cause, self.ways = cause, ways or {}
        super().__init__(cause, self.ways)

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
    """End a message about an unknown name with the nearest known one, or `otherwise`, or else all of them."""
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    if close:
        return f"did you mean {close[0]}?"
    if otherwise is not None:
        return otherwise
    return f"choose from {', '.join(known)}"


def is_machine_failure(error: BaseException) -> bool:
    """Tell whether memory ran out or a rank was lost, which says nothing about the model or the running code."""
    return is_out_of_memory(error) or bool(_LOST_PEER.search(str(error)))


def first_line(error: BaseException) -> str:
    """Give the error's cause in one line, as `Type: text`."""
    error = _unwrapped(error)
    first, *rest = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    if rest and first.endswith((":", "compile error")):  # only a heading; Triton gives the cause after the source code
        first += " " + next((line for line in rest if "error" in line.lower()), rest[-1])
    return f"{type(error).__name__}: {first[:300]}"


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise it from Python, from torch's allocators, and from libraries that allocate on a GPU by themselves."""
    error = _unwrapped(error)
    if isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)):
        return True
    return type(error).__name__.endswith("MemoryError")


def _unwrapped(error: BaseException) -> BaseException:
    """torch's compiler wraps the cause in an error of its own."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error


@contextmanager
def explaining_machine_failures(is_training: bool = True) -> Iterator[None]:
    """Raise a lack of memory or a lost rank as a RankError, with advice that suits training or inference."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            remedies = _TO_TRAIN_IN_LESS if is_training else "--tensor-parallel on more devices"
            raise RankError(
                "out of memory. A lower --micro-batch-tokens needs less, for the same steps; "
                f"then try {remedies} or a lower --max-length"
            ) from error
        if _NO_ROUTE.search(str(error)):
            raise RankError(
                f"the ranks cannot connect over gloo ({first_line(error)}). Set GLOO_SOCKET_IFNAME on every node to "
                "the network interface that joins them, such as eth0; `ip -brief address` lists them"
            ) from error
        if _LOST_PEER.search(str(error)):
            message = (
                "another rank has died or stopped answering. If no machine shows a cause, it was killed, as when "
                "memory runs out, or it has crashed"
            )
            if is_training:
                message += (
                    " and left a stacks-rank-N.txt in the run's folder. Run again with --auto-resume, which goes on "
                    "from the last checkpoint if there is one"
                )
            raise OtherRankError(message) from error
        raise
