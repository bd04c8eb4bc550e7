"""Command-line flags made from the settings classes, so that a default and its help are written once."""

import argparse
import dataclasses
import itertools
import json
import shlex
import typing
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

from sftlib.errors import InputError, as_arguments, did_you_mean
from sftlib.paths import local_path, require_local
from sftlib.settings.data import DataSettings
from sftlib.settings.fields import S, Settings, alternatives, as_flag, from_text, hints
from sftlib.settings.inference import InferenceSettings
from sftlib.settings.sources import COLUMN_KEYS

MODEL_FLAGS = hints(InferenceSettings).keys() - {"activation_checkpointing"}
_COMMON = (  # of any command, in the order of its --help
    *("model", "prompt", "context", "data", "prompt_column", "response_column", "val_data", "val_fraction", "epochs"),
    *("global_batch_size", "lr", "lora_r", "eval_every", "strategy", "ckpt_folder", "auto_resume", "verbose"),
    *("output", "show", "json"),
)
_CHOOSING_DATA = {
    *("data", "data_weights", "split", "val_data", "val_split", "val_fraction", "max_train", "max_val", "balance_by")
}
_STRAY = "check its spelling; a value goes in quotes if it has a space, and True or False with an equals sign"


class Parser(argparse.ArgumentParser):
    """Reports a mistake as an InputError, and an unknown flag with the nearest known one."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.register("type", Path, local_path)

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
            name = unknown[0].partition("=")[0]
            self.error(f"unknown argument {name}; {did_you_mean(name, self._option_string_actions, _STRAY)}")
        vars(parsed).update(booleans)
        for name, value in vars(parsed).items():
            for path in value if isinstance(value, list) else [value]:
                if isinstance(path, Path):
                    require_local(as_flag(name) if as_flag(name) in self._option_string_actions else self.prog, path)
        _refuse_repeats(words, parsed)
        return parsed

    def format_help(self) -> str:
        """The common flags come first."""
        positional = [action for action in self._actions if not action.option_strings]
        names = [
            {"?": "[{}]", "+": "{} ..."}.get(str(own.nargs), "{}").format(own.metavar or own.dest) for own in positional
        ]
        self.usage = " ".join(["%(prog)s", *names, "[flags]"])
        common = self.add_argument_group("common")
        for group in self._action_groups[1:-1]:  # after the positional arguments
            own = [action for action in group._group_actions if action.dest in _COMMON]
            group._group_actions[:] = [action for action in group._group_actions if action not in own]
            common._group_actions += own
        common._group_actions.sort(key=lambda action: _COMMON.index(action.dest))
        self._action_groups.insert(1, self._action_groups.pop())
        return super().format_help()

    def _respell(self, arguments: list[str]) -> tuple[list[str], dict[str, bool]]:
        """Give the arguments as argparse takes them, and the last value that each boolean flag was given.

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
            elif action.const is True:  # a `store_true` flag
                words.append(flag)
                booleans[action.dest] = from_text(value, bool) if equals else True
                if not isinstance(booleans[action.dest], bool):
                    self.error(f"{flag} must be true or false, not {value!r}; write {flag} or {flag}=False")
            else:
                words.append(flag + equals + value)
        return words, booleans


def _refuse_repeats(words: list[str], parsed: argparse.Namespace) -> None:
    """Such a flag looks as if it added a model, or held for the --data before it, but it has one value for all."""
    sources = getattr(parsed, "data", ())
    for key in ("model", "split", "val_split", "encoding", *COLUMN_KEYS):
        values = []
        for word, following in itertools.pairwise([*words, ""]):
            flag, equals, value = word.partition("=")
            if flag == as_flag(key):
                values.append(value if equals else following)
        if len(set(values)) < 2 or isinstance(getattr(parsed, key, None), list):
            continue
        cause = f"{as_flag(key)} is given {len(values)} times, and has one value for the whole command"
        if key != "model" and len(sources) == len(values):
            mappings = [{"source": source, key: value} for source, value in zip(sources, values, strict=True)]
            cause += ". To give each source its own, put this in a --config file in place of those flags: "
            cause += f"data: {json.dumps(mappings, ensure_ascii=False)}"
        raise InputError(cause, {f"To use {value!r}": {key: value} for value in values})


def with_settings(words: list[str], settings: dict[str, Any]) -> str:
    """Write the command `words` with these settings in place of its own, as a line for a shell."""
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


def add_flags(parser: argparse._ActionsContainer, settings: type[Settings], only: Collection[str] = ()) -> None:
    """Add a flag for each field, or for those in `only`. One that is not given leaves no attribute."""
    for field in dataclasses.fields(settings):
        if not field.metadata["flag"] or (only and field.name not in only):
            continue
        names = ["--compile", "--use-torch-jit"] if field.name == "compile" else [as_flag(field.name)]
        help = field.metadata["help"].replace("%", "%%")  # argparse formats it with the % operator
        reading: dict[str, Any]
        if bool in alternatives(field.type):
            reading = {"action": "store_true"}
        elif typing.get_origin(field.type) is tuple:
            reading = {"action": "append", "metavar": _metavar(field)}
        else:
            reading = {"type": partial(from_text, hint=field.type), "metavar": _metavar(field)}
            if field.default is not None:  # or else the help itself says what happens
                help += f" (default: {field.default})"
        parser.add_argument(*names, default=argparse.SUPPRESS, help=help, **reading)


def accept_flags(parser: argparse.ArgumentParser, groups: Iterable[type[Settings]]) -> None:
    """Add the flags that the parser still lacks, and leave them out of its help."""
    shown = len(parser._actions)
    for settings in groups:
        if lacking := hints(settings).keys() - {action.dest for action in parser._actions}:
            add_flags(parser, settings, lacking)
    for action in parser._actions[shown:]:
        action.help = argparse.SUPPRESS


def _metavar(field: dataclasses.Field) -> str:
    """Give what stands for the value in the help, such as `FOLDER`, `auto|cpu|gpu` or `N`."""
    kind = alternatives(field.type)[0]
    choices = "|".join(typing.get_args(kind)) if typing.get_origin(kind) is Literal else None
    return field.metadata["metavar"] or choices or {int: "N", float: "X"}.get(kind, "TEXT")


def add_model_and_data_flags(parser: argparse.ArgumentParser, data_help: str, model_help: str | None = None) -> None:
    """Add the flags that `evaluate` and `generate` share. Each uses `--data` in its own way.

    With a `model_help`, `--model` may be repeated.
    """
    model = parser.add_argument_group("model", argument_default=argparse.SUPPRESS)
    if model_help:
        model.add_argument("--model", action="append", metavar="MODEL", help=model_help)
    add_flags(model, InferenceSettings, MODEL_FLAGS - {"model"} if model_help else MODEL_FLAGS)
    description = "The prompt format is the one saved with the model, unless given here."
    data = parser.add_argument_group("data", description, argument_default=argparse.SUPPRESS)
    data.add_argument("--data", action="append", metavar="SOURCE", help=data_help)
    split_help = "split to read, with an optional slice such as test[:10] (default: the validation split)"
    data.add_argument("--split", "--val-split", dest="val_split", metavar="SPLIT", help=split_help)
    data.add_argument("--max-val", type=int, metavar="N", help="at most this many examples; 0 is all")
    system_help = "system prompt, in place of the saved one and the rows' own; '' is none"
    data.add_argument("--system", metavar="TEXT", help=system_help)
    add_flags(data, DataSettings, hints(DataSettings).keys() - _CHOOSING_DATA - {"system"})


def given(arguments: argparse.Namespace, settings: type[Settings]) -> dict[str, Any]:
    """Pick the values of those of the class's fields that the command line gave."""
    return {name: value for name, value in vars(arguments).items() if name in hints(settings)}


def settings_from(arguments: argparse.Namespace, settings: type[S]) -> S:
    """Make the checked settings, with the default for each field that the command line did not give."""
    return settings(**given(arguments, settings))
