"""Print docs/flags.md from the command line's own parsers: python ci/flag_reference.py > docs/flags.md"""

import argparse
import importlib

from sftlib.cli.flags import Parser
from sftlib.cli.main import COMMANDS


def rows_of(command: str) -> list[str]:
    parser = Parser(add_help=False)
    importlib.import_module(f"sftlib.cli.{command}").add_arguments(parser)
    rows = []
    for action in (action for action in parser._actions if action.help != argparse.SUPPRESS):
        value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
        cells = f"`{' '.join(filter(None, [', '.join(action.option_strings), value]))}`", action.help % vars(action)
        rows.append(f"| {' | '.join(cell.replace('|', chr(92) + '|') for cell in cells)} |")
    return rows


def main() -> None:
    print("# Flags\n\nMade from the parsers by `ci/flag_reference.py`. `sftlib COMMAND --help` prints the same.")
    training = rows_of("train")
    for command, job in COMMANDS.items():
        rows = rows_of(command)
        shared = [row for row in rows if command != "train" and row in training]
        names = ", ".join(f"`{row[3:].split()[0].strip('`,')}`" for row in shared)
        print(f"\n## `sftlib {command}`\n\n{job}" + (f" As in `train`: {names}." if shared else ""))
        print("\n| Argument | Meaning |\n|---|---|", *(row for row in rows if row not in shared), sep="\n")


if __name__ == "__main__":
    main()
