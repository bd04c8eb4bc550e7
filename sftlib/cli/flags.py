"""Command-line flags made from the settings classes, so that a default and its help are written once."""

import argparse
import dataclasses
import json
import typing
from collections.abc import Collection
from typing import Any, Literal, NoReturn, TypeVar

from sftlib.errors import InputError, did_you_mean
from sftlib.settings.fields import Settings, alternatives, flag_name, hints

S = TypeVar("S", bound=Settings)

_METAVARS = {int: "N", float: "X"}


class Parser(argparse.ArgumentParser):
    """Reports a mistake as an InputError, and an unknown flag with the nearest known one."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        """Flags may also be spelt as a W&B sweep writes them: `--weight_decay=0.1`, `--deterministic=True`."""
        parsed, unknown = self.parse_known_args([word for argument in arguments for word in self._respell(argument)])
        if unknown:
            name = unknown[0].partition("=")[0]
            stray = "" if name.startswith("-") else "put a value after its flag, in quotes if it has a space"
            hint = did_you_mean(name, self._option_string_actions, stray)
            self.error(f"unknown argument {name}" + (f"; {hint}" if hint else ""))
        return parsed

    def _respell(self, argument: str) -> list[str]:
        name, equals, value = argument.partition("=")
        action = self._option_string_actions.get(name := name.replace("_", "-"))
        if action is None:
            return [argument]
        if action.nargs == 0 and value.lower() in ("true", "false"):
            return [name] if value.lower() == "true" else []
        return [name + equals + value]


def add_flags(parser: Any, settings: type[Settings], only: Collection[str] | None = None) -> None:
    """Add a flag for each field. A flag that is not given leaves no attribute, so it overrides nothing."""
    for field in dataclasses.fields(settings):
        if not field.metadata["flag"] or (only is not None and field.name not in only):
            continue
        hint, help = field.type, field.metadata["help"]
        kinds = alternatives(hint)
        options: dict[str, Any] = {"type": lambda text, hint=hint: from_text(text, hint)}
        if hint is bool:
            options = {"action": "store_true"}
        else:
            choices = "|".join(typing.get_args(kinds[0])) if typing.get_origin(kinds[0]) is Literal else None
            options["metavar"] = field.metadata["metavar"] or choices or _METAVARS.get(kinds[0], "TEXT")
            if typing.get_origin(hint) is tuple:
                options["action"] = "append"
            elif field.default is not None:
                help += f" (default: {field.default})"
        names = [flag_name(field), *field.metadata["aliases"]]
        parser.add_argument(*names, default=argparse.SUPPRESS, help=help.replace("%", "%%"), **options)


def from_text(text: str, hint: Any) -> Any:
    """`text` as the first of the field's types that it spells, else unchanged, for the settings to refuse by name."""
    for kind in alternatives(hint):
        try:
            if kind in (int, float):
                return kind(text)
            if kind is bool:
                return {"true": True, "false": False}[text.lower()]
            if typing.get_origin(kind) is dict:
                return json.loads(text)
        except (ValueError, KeyError):
            continue
    return text


def given(arguments: argparse.Namespace, settings: type[Settings]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in hints(settings)}


def settings_from(arguments: argparse.Namespace, settings: type[S]) -> S:
    return settings(**given(arguments, settings))
