"""What users' programs may rely on, a fact to a line: python -m tests.surface > tests/fixtures/public-surface.txt"""

import dataclasses
import importlib
import inspect

import sftlib
from sftlib.cli.flags import Parser
from sftlib.cli.main import COMMANDS
from sftlib.inference import LoadedModel
from sftlib.settings.generation import GenerationSettings
from sftlib.settings.run import GROUPS


def arguments(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = f" at {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({parameter.name}{default}){position}"


def names():
    for name in sftlib.__all__:
        thing = getattr(sftlib, name)
        if inspect.isclass(thing):
            bases = [base.__name__ for base in thing.__bases__ if base is not object]
            yield f"sftlib.{name}" + (f" is a {' and a '.join(bases)}" if bases else "")
        else:
            yield f"sftlib.{name}"
        if not (inspect.isclass(thing) and issubclass(thing, Exception)):
            yield from arguments(f"sftlib.{name}", thing)
    yield from arguments("sftlib.load_model().generate", LoadedModel.generate)
    yield from arguments("sftlib.load_model().generate", GenerationSettings)


def flags():
    for command in COMMANDS:
        parser = Parser(add_help=False)
        importlib.import_module(f"sftlib.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            choices = action.choices or (action.metavar.split("|") if "|" in (action.metavar or "") else None)
            for spelling in action.option_strings or [f"<{action.dest}>"]:
                for value in choices or ["" if action.nargs == 0 or not action.option_strings else "VALUE"]:
                    yield f"sftlib {command} {spelling} {value}".strip()


def config_fields():
    for group, settings in GROUPS.items():
        yield from (f"config.{group}.{field.name}={field.default!r}" for field in dataclasses.fields(settings))


def facts():
    return sorted({*names(), *flags(), *config_fields()})


if __name__ == "__main__":
    print(*facts(), sep="\n")
