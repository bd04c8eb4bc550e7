"""Command-line flags made from the settings classes, so that a default and its help are written once."""

import argparse
import dataclasses
import itertools
import json
import shlex
import typing
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

from sftlib.errors import InputError, as_arguments, did_you_mean
from sftlib.paths import require_local
from sftlib.settings.fields import S, Settings, alternatives, as_flag, flag_name, hints
from sftlib.settings.sources import COLUMN_KEYS

_METAVARS = {int: "N", float: "X"}
_BOOLEANS = {"true": True, "false": False}


class Parser(argparse.ArgumentParser):
    """Reports a mistake as an InputError, and an unknown flag with the nearest known one."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        """Flags may also be spelt as a W&B sweep writes them: `--weight_decay=0.1`, `--deterministic=False`.

        A boolean flag that is given as False is stored as False, so that it overrides a config file or a recipe.
        Test its value, then, and not whether the result has it.
        """
        words, booleans = self._respell(arguments)
        parsed, unknown = self.parse_known_args(words)
        if unknown:
            self._refuse_unknown(unknown[0])
        vars(parsed).update(booleans)
        for name, value in vars(parsed).items():
            for path in value if isinstance(value, list) else [value]:
                if isinstance(path, Path):
                    require_local(as_flag(name) if as_flag(name) in self._option_string_actions else self.prog, path)
        _refuse_repeats(words, parsed)
        return parsed

    def _respell(self, arguments: list[str]) -> tuple[list[str], dict[str, bool]]:
        """The arguments as argparse takes them, and the last value that each boolean flag was given.

        argparse lets a `store_true` flag have no value, and a flag with an optional one would swallow a positional
        argument after it. So the values are kept apart:

        --weight_decay=0.1 --compile --compile=False  ->  --weight-decay=0.1 --compile --compile, {"compile": False}
        """
        words: list[str] = []
        booleans: dict[str, bool] = {}
        for position, argument in enumerate(arguments):
            if argument == "--":  # only positional arguments follow
                return words + arguments[position:], booleans
            name, equals, value = argument.partition("=")
            flag = name.replace("_", "-")
            action = self._option_string_actions.get(flag)
            if action is None:
                words.append(argument)
            elif is_boolean_flag(action):
                words.append(flag)
                booleans[action.dest] = self._boolean(flag, value) if equals else True
            else:
                words.append(flag + equals + value)
        return words, booleans

    def _boolean(self, flag: str, text: str) -> bool:
        if text.lower() not in _BOOLEANS:
            self.error(f"{flag} must be true or false, not {text!r}; write {flag} or {flag}=False")
        return _BOOLEANS[text.lower()]

    def _refuse_unknown(self, argument: str) -> NoReturn:
        name = argument.partition("=")[0]
        if name.lower() in _BOOLEANS:
            self.error(f"unknown argument {name}; join it to its flag with an equals sign, as in --FLAG={name}")
        stray = "" if name.startswith("-") else "put a value after its flag, in quotes if it has a space"
        hint = did_you_mean(name, self._option_string_actions, stray)
        if hint:
            self.error(f"unknown argument {name}; {hint}")
        self.error(f"unknown argument {name}")


def _refuse_repeats(words: list[str], parsed: argparse.Namespace) -> None:
    """Such a flag looks as if it added a model, or held for the --data before it, but it has one value for all."""
    sources = getattr(parsed, "data", ())
    for key in ("model", "split", "val_split", "encoding", *COLUMN_KEYS):
        values = []
        for word, following in itertools.pairwise([*words, ""]):
            flag, equals, value = word.partition("=")
            if flag == as_flag(key):
                values.append(value if equals else following)
        if len(set(values)) < 2:
            continue
        cause = f"{as_flag(key)} is given {len(values)} times, and has one value for the whole command"
        if key != "model" and len(sources) == len(values):
            mappings = [{"source": source, key: value} for source, value in zip(sources, values, strict=True)]
            cause += ". To give each source its own, put this in a --config file in place of those flags: "
            cause += f"data: {json.dumps(mappings, ensure_ascii=False)}"
        raise InputError(cause, {f"To use {value!r}": {key: value} for value in values})


def with_settings(words: list[str], settings: dict[str, Any]) -> str:
    """The command `words` with these settings in place of its own, as a line for a shell."""
    replaced = {as_flag(name) for name, value in settings.items() if value is not True}
    kept = []
    remaining = iter(words)
    for word in remaining:
        flag, equals, _ = word.partition("=")
        if flag.replace("_", "-") not in replaced:
            kept.append(word)
        elif not equals:
            next(remaining, None)  # its value
    return shlex.join([*kept, *as_arguments(settings)])


def is_boolean_flag(action: argparse.Action) -> bool:
    """Whether it was added with `action="store_true"`."""
    return action.nargs == 0 and action.const is True


def add_flags(parser: Any, settings: type[Settings], only: Collection[str] | None = None) -> None:
    """Add a flag for each field, or for those named in `only`.

    A flag that is not given leaves no attribute, so it overrides nothing.
    """
    for field in dataclasses.fields(settings):
        is_wanted = only is None or field.name in only
        if is_wanted and field.metadata["flag"]:
            names = [flag_name(field), *field.metadata["aliases"]]
            parser.add_argument(*names, default=argparse.SUPPRESS, help=_help(field), **_reading(field))


def _help(field: dataclasses.Field) -> str:
    """The field's help with its default. Where that is None, the help itself says what happens."""
    text = field.metadata["help"]
    has_one_value = field.type is not bool and not _is_repeated(field)
    if has_one_value and field.default is not None:
        text += f" (default: {field.default})"
    return text.replace("%", "%%")  # argparse formats help with the % operator


def _reading(field: dataclasses.Field) -> dict[str, Any]:
    """The keywords of `add_argument` that say how the flag takes its value."""
    if bool in alternatives(field.type):
        return {"action": "store_true"}  # `Parser.parse` reads `--flag=False`
    options: dict[str, Any] = {"type": partial(from_text, hint=field.type), "metavar": _metavar(field)}
    if _is_repeated(field):
        options["action"] = "append"
    return options


def _is_repeated(field: dataclasses.Field) -> bool:
    return typing.get_origin(field.type) is tuple


def _metavar(field: dataclasses.Field) -> str:
    """What stands for the value in the help, such as `FOLDER`, `auto|cpu|gpu` or `N`."""
    if field.metadata["metavar"]:
        return field.metadata["metavar"]
    kind = alternatives(field.type)[0]
    if typing.get_origin(kind) is Literal:
        return "|".join(typing.get_args(kind))
    return _METAVARS.get(kind, "TEXT")


def from_text(text: str, hint: Any) -> Any:
    """`text` as the first of the field's types that it spells, else unchanged, for the settings to refuse by name."""
    for kind in alternatives(hint):
        try:
            if kind in (int, float):
                return kind(text)
            if kind is bool:
                return _BOOLEANS[text.lower()]
            if typing.get_origin(kind) is dict:
                return json.loads(text)
        except (ValueError, KeyError, RecursionError):
            continue
    return text


def given(arguments: argparse.Namespace, settings: type[Settings]) -> dict[str, Any]:
    """The values of those of the class's fields that the command line gave."""
    return {name: value for name, value in vars(arguments).items() if name in hints(settings)}


def settings_from(arguments: argparse.Namespace, settings: type[S]) -> S:
    """The checked settings, with its default for each field that the command line did not give."""
    return settings(**given(arguments, settings))
