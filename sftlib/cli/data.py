"""`sftlib data`: what would be trained on, without loading weights."""

import argparse
import contextlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sftlib.checkpoint import layout
from sftlib.checkpoint.metrics import read_metrics
from sftlib.checkpoint.record import DataRecord, RunRecord
from sftlib.cli.config_file import read_config
from sftlib.cli.flags import accept_flags, add_flags, settings_from
from sftlib.cli.main import go_offline
from sftlib.cli.output import standard_output
from sftlib.console import tell, warn
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings, StepSettings
from sftlib.settings.model import ModelSettings
from sftlib.settings.run import GROUPS
from sftlib.settings.sources import names_objects
from sftlib.version import __version__

if TYPE_CHECKING:
    from sftlib.data.batching.sampler import StepSource

_NEEDS_TORCH = "SFTLIB_NEEDS_TORCH"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", type=Path, metavar="RUN", help="a run's folder, in place of all the settings")
    parser.add_argument("--config", type=Path, metavar="FILE.yaml", help="a config file of `sftlib train`; flags win")
    finding_a_model = {"model", "base_model", "revision", "trust_remote_code", "offline"}
    add_flags(parser.add_argument_group("model"), ModelSettings, finding_a_model)
    add_flags(parser.add_argument_group("data"), DataSettings)
    add_flags(parser.add_argument_group("steps"), StepSettings)
    output = parser.add_argument_group("output")
    output.add_argument("--step", type=int, metavar="N", help="list the rows of this step, each with its file and line")
    output.add_argument("--show", type=int, default=3, metavar="N", help="examples to show (default: %(default)s)")
    output.add_argument("--full", action="store_true", help="show long stretches of text whole")
    output.add_argument("--json", action="store_true", help="print each kept example's ids and masks as a JSON line")
    accept_flags(parser, GROUPS.values())  # so that a command of `train` runs as it is


def run(args: argparse.Namespace) -> None:
    if args.config:
        _add_config(args)
    folder = _run_folder(args)
    record = _add_record(args, folder) if folder else None
    adapter = record.settings.get("init_adapter") if record else getattr(args, "init_adapter", None)
    model = settings_from(args, ModelSettings)
    data = settings_from(args, DataSettings)
    steps = settings_from(args, StepSettings)
    if args.step is not None and args.step < 1:
        raise InputError(f"--step counts from 1, as the metrics do, so there is no step {args.step}")
    if args.show < 0:
        raise InputError(f"--show must be at least 0, not {args.show}")
    with contextlib.redirect_stdout(sys.stderr):  # whatever a library or a model's own code prints
        # Imported late, so that --help, a wrong flag and a wrong file do not wait for transformers.
        from sftlib.data.corpus.examples import check_first_rows

        check_first_rows(data, model, adapter)
        tell(f"sftlib {__version__}: loading the tokenizer and reading the data.")
        with _torch_hidden(unless=model.trust_remote_code):
            from sftlib.checkpoint.locate import find_model
            from sftlib.cli.data_view import as_row, render, step_lines
            from sftlib.data.batching.sampler import StepSource
            from sftlib.data.encoding import PromptFormat
            from sftlib.generation.prompting import prepare_training

            resumed = PromptFormat.from_json(record.prompt_format) if record and record.prompt_format else None
            training = prepare_training(find_model(model, adapter), data, steps.seed, resumed)
    prepared = training.prepared
    source = StepSource(prepared.train, steps)
    if folder and record:
        _require_same_data(folder, record, source, args.step)
    if args.step and args.step > source.steps:
        warn(f"with these settings a run ends at step {source.steps:,}; a longer one would go on like this")
    if args.step:
        _write(step_lines(source, args.step, as_json=args.json, full=args.full))
        return
    prepared = replace(prepared, lines=prepared.lines + source.mix_lines(source.steps))
    if args.json:
        tell("\n".join(prepared.summary()))
    else:
        _write([render(prepared, training.encoder, steps, show=args.show, full=args.full)])
    for warning in prepared.warnings:
        warn(warning)
    if args.json:
        _write(json.dumps(as_row(prepared.train, index)) + "\n" for index in range(len(prepared.train)))


def _add_config(args: argparse.Namespace) -> None:
    """Put the file's settings among the arguments, where no flag gives them."""
    if args.run:
        raise InputError(f"--config and the run {args.run} each give all the settings; keep one")
    vars(args).update(read_config(args.config) | vars(args))
    if getattr(args, "offline", False):
        go_offline()


def _run_folder(args: argparse.Namespace) -> Path | None:
    """Find the run that is named, also as the --model of a --step with no --data."""
    if args.run:
        return args.run
    may_be_the_model = args.step and "model" in args and "data" not in args
    if may_be_the_model and (Path(args.model).expanduser() / layout.RUN_INFO).is_file():
        return Path(vars(args).pop("model")).expanduser()
    return None


def _add_record(args: argparse.Namespace, folder: Path) -> RunRecord:
    """Put the run's settings among the arguments. Flags win, as they can name files which have moved."""
    record = RunRecord.of_run(folder)
    if record is None or "data" not in record.settings:
        raise InputError(
            f"{folder} is no run's folder with a whole {layout.RUN_INFO}; "
            f"to show a file, give it as --data {shlex.quote(str(folder))}"
        )
    if names_objects(record.settings, record.settings["data"]):
        raise InputError(f"the data of the run {folder} was given as Python objects, so it cannot be read again")
    vars(args).update(record.settings | vars(args))
    return record


def _require_same_data(folder: Path, record: RunRecord, source: "StepSource", step: int | None) -> None:
    """Refuse data that has changed, as other rows than the run's would be blamed."""
    then, now = record.training, DataRecord.of(source.dataset)
    if then and not then.matches(now):
        raise _changed(folder, f"from {then} to {now}")
    if step is None:
        return
    if step > source.steps:
        raise InputError(f"the run {folder} has {source.steps:,} steps, so there is no --step {step}")
    targets = int(source.dataset.targets[source.indices(step - 1)].sum())
    for row in read_metrics(folder):
        if row["step"] == step and row.get("target_tokens", targets) != targets:
            raise _changed(folder, f"as step {step} had {row['target_tokens']:,} targets and now has {targets:,}")


def _changed(folder: Path, how: str) -> InputError:
    fix = "restore its files, and give no flag that it did not have"
    return InputError(f"the data or the steps of the run {folder} have changed, {how}; {fix}")


def _write(texts: Iterable[str]) -> None:
    with standard_output() as out:
        out.writelines(texts)


@contextlib.contextmanager
def _torch_hidden(unless: bool) -> Iterator[None]:
    """Use transformers without torch, which it imports wherever that is installed, at a cost of seconds and 300 MB.

    This is for the process's own command. If something cannot do without torch, the command is run again with it:
    transformers decides once whether torch is there, so that takes a new process.
    """
    is_own_command = sys.argv[1:2] == ["data"]
    if unless or not is_own_command or _NEEDS_TORCH in os.environ or {"torch", "transformers"} & sys.modules.keys():
        yield
        return
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # such as that torch was not found
    sys.modules["torch"] = None  # type: ignore[assignment]  # which is how Python marks a module as absent
    try:
        yield
    except Exception as error:
        if not _is_for_want_of_torch(error):
            raise
        again = subprocess.run([sys.executable, "-m", "sftlib", *sys.argv[1:]], env=os.environ | {_NEEDS_TORCH: "1"})
        raise SystemExit(again.returncode) from None


def _is_for_want_of_torch(error: BaseException | None) -> bool:
    """transformers wraps the failure, and leaves the name undefined where it imports torch only if that is there."""
    while error is not None:
        if isinstance(error, ImportError | NameError):
            return True
        error = error.__cause__ or error.__context__
    return False
