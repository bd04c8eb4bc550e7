"""`sftlib report`: the HTML page of a finished, live or dead run, or one that overlays several."""

import argparse
from pathlib import Path

from sftlib.checkpoint import layout
from sftlib.console import say, tell
from sftlib.errors import InputError
from sftlib.version import __version__

COMPARISON = "comparison.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder")
    default = f"RUN/{layout.REPORT}, or {COMPARISON} for several runs"
    parser.add_argument("--output", type=Path, metavar="FILE", help=f"the page to write (default: {default})")


def run(arguments: argparse.Namespace) -> None:
    tell(f"sftlib {__version__}: drawing the report.")
    from sftlib.reporting.page import comparison, is_report, write_report

    runs = arguments.runs
    if arguments.output:
        output = arguments.output
    elif len(runs) == 1:
        output = runs[0] / layout.REPORT
    else:
        output = Path(COMPARISON)
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise InputError(f"--output {output} is not an HTML file; give a name such as {COMPARISON}")
    if not arguments.output and output.exists() and not is_report(output):
        raise InputError(f"{output} exists, and sftlib did not write it; name another file with --output")
    try:
        histories = write_report(runs, output)
    except OSError as error:
        raise InputError(
            f"cannot make {output}: {error.strerror} ({error.filename}); check the path, or choose another --output"
        ) from error
    if len(runs) > 1:
        say(comparison(histories))
    say(f"The report is in {output}")
