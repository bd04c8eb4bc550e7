"""Print docs/flags.md from the command line's own parsers: python ci/flag_reference.py > docs/flags.md"""

import argparse
import importlib

from sftlib.cli.flags import Parser
from sftlib.cli.main import COMMANDS


def rows_of(command: str) -> list[str]:
    """A table's row for each of the command's arguments."""
    parser = Parser(add_help=False)
    importlib.import_module(f"sftlib.cli.{command}").add_arguments(parser)
    return [row_of(action) for action in parser._actions if action.help != argparse.SUPPRESS]


def row_of(action: argparse.Action) -> str:
    words = []
    if action.option_strings:
        words.append(", ".join(action.option_strings))
    if action.nargs != 0:
        words.append(action.metavar or action.dest.upper())
    usage = f"`{' '.join(words)}`"
    meaning = action.help % vars(action)  # as argparse fills in %(default)s
    cells = [cell.replace("|", r"\|") for cell in (usage, meaning)]
    return f"| {' | '.join(cells)} |"


def first_flag(row: str) -> str:
    """`--lr`, of the row that starts with "| `--lr X` |"."""
    return row.split()[1].strip("`,")


def main() -> None:
    print("# Flags\n\nMade from the parsers by `ci/flag_reference.py`. `sftlib COMMAND --help` prints the same.")
    training = rows_of("train")
    for command, job in COMMANDS.items():
        rows = rows_of(command)
        shared = [row for row in rows if command != "train" and row in training]
        introduction = job
        if shared:
            names = ", ".join(f"`{first_flag(row)}`" for row in shared)
            introduction += f" As in `train`: {names}."
        print(f"\n## `sftlib {command}`\n\n{introduction}")
        print("\n| Argument | Meaning |\n|---|---|")
        for row in rows:
            if row not in shared:
                print(row)


if __name__ == "__main__":
    main()
