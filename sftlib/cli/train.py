"""`sftlib train` and the recipes: edit a run's config from a file and from flags, then train.

A field takes the last of these that sets it: its default, the recipe, `--config`, its flag, `--set`. A resume adds the
run's own values, as `resuming` says.
Imports of fiddle and torch are inside the functions, so that `--help` and `--dry-run` never wait for torch.
"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from sftlib.cli.config_file import read_assignment, read_config
from sftlib.cli.flags import Parser, add_flags, given
from sftlib.cli.main import COMMANDS, exit_status_of, go_offline
from sftlib.cli.output import loading_libraries
from sftlib.console import say, tell
from sftlib.errors import InputError
from sftlib.settings.fields import from_text
from sftlib.settings.run import GROUPS, Run

if TYPE_CHECKING:
    import fiddle as fdl

LARGEST_CARD = 100_000  # GiB


def run_recipe(config: "fdl.Config[Run]", arguments: list[str] | None = None) -> int:
    """Train as `config` says, once the command line has edited it. The result is the exit status."""
    parser = Parser(description=COMMANDS["train"])
    add_arguments(parser)
    if arguments is None:
        arguments = sys.argv[1:]
    return exit_status_of(lambda: run(parser.parse(arguments), config), ["python", sys.argv[0], *arguments])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, settings in GROUPS.items():
        add_flags(parser.add_argument_group(name), settings)
    group = parser.add_argument_group("config")
    group.add_argument("--config", type=Path, metavar="FILE.yaml", help="settings with flag names as keys; flags win")
    group.add_argument("--set", action="append", default=[], metavar="PATH=VALUE", help="set any field of the config")
    group.add_argument(
        "--dry-run", action="store_true", help="check the config and the data's first row, print the config and stop"
    )
    group.add_argument("--benchmark", action="store_true", help="time a few steps, estimate the run and write nothing")
    group.add_argument(
        "--estimate",
        type=_card_size,
        metavar="GPU_GB",
        help="say whether the run fits on cards of this size, from the model's config; loads no weights",
    )


def run(arguments: argparse.Namespace, config: "fdl.Config[Run] | None" = None) -> int:
    """Edit `config`, by default the plain run's, as the arguments say. Then print, estimate, time or train it."""
    from sftlib import config as run_config
    from sftlib.data.corpus.examples import check_first_rows
    from sftlib.resuming import inherit

    if arguments.estimate and arguments.benchmark:
        raise InputError("--estimate loads no weights and --benchmark runs real steps; give one at a time")
    config = config or run_config.default_config()
    settings = _given_settings(arguments)
    for name, value in settings.items():
        run_config.set_field(config, name, value)
    flags = list(settings)
    earlier = inherit(config, flags, waits=not (arguments.dry_run or arguments.estimate or arguments.benchmark))
    checked = run_config.build(config, with_extras=False)  # a mistake is refused before the slow imports
    if checked.model.offline:
        go_offline()
    if not arguments.estimate:
        check_first_rows(checked.data, checked.model, checked.lora.init_adapter)
    if arguments.dry_run:
        say(yaml.safe_dump(run_config.as_dict(config), sort_keys=False, allow_unicode=True).rstrip())
        return 0
    with loading_libraries(tell if arguments.estimate else say):  # an estimate has standard output to itself
        from sftlib.run import Training, estimate, train

    if arguments.estimate:
        say("\n".join(estimate(checked, arguments.estimate)))
        return 0
    if arguments.benchmark:
        Training(config).benchmark()
        return 0
    return train(config, flags, earlier)


def _card_size(text: str) -> float:
    size = from_text(text, float)
    if not isinstance(size, float) or not 0 < size <= LARGEST_CARD:
        raise argparse.ArgumentTypeError(f"give one card's memory in GiB as a number, such as 80, not {text!r}")
    return size


def _given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Flags win over the file, and `--set` wins over both."""
    settings = read_config(arguments.config) if arguments.config else {}
    for group in GROUPS.values():
        settings |= given(arguments, group)
    return settings | dict(map(read_assignment, arguments.set))
