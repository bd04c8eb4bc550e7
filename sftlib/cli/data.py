"""`sftlib data`: what would be trained on, without loading weights."""

import argparse
import contextlib
import json
import shlex
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sftlib.checkpoint import layout
from sftlib.checkpoint.metrics import read_metrics
from sftlib.checkpoint.record import DataRecord, RunRecord
from sftlib.cli.config_file import read_config
from sftlib.cli.flags import accept_flags, add_flags, given, settings_from
from sftlib.cli.main import go_offline
from sftlib.cli.output import standard_output
from sftlib.cli.without_torch import torch_hidden
from sftlib.console import tell, warn
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings, StepSettings
from sftlib.settings.fields import S, hints
from sftlib.settings.model import ModelSettings
from sftlib.settings.run import GROUPS
from sftlib.settings.sources import names_objects
from sftlib.version import __version__

if TYPE_CHECKING:
    from sftlib.data.batching.sampler import StepSource


@dataclass(frozen=True)
class RecordedRun:
    """A run whose data and steps are rebuilt from the settings in its run.json."""

    folder: Path
    info: RunRecord

    @property
    def adapter(self) -> str | None:
        return self.info.settings.get("init_adapter")

    def settings(self, group: type[S], flags: dict[str, Any]) -> S:
        """Make the run's settings, under flags that can name files which have moved. A newer one has its default."""
        return group(**{name: value for name, value in self.info.settings.items() if name in hints(group)} | flags)

    def require_same_data(self, source: "StepSource", step: int | None) -> None:
        """Refuse data that has changed, as other rows than the run's would be blamed."""
        then, now = self.info.training, DataRecord.of(source.dataset)
        if then and not then.matches(now):
            raise self._changed(f"from {then} to {now}")
        if step is None:
            return
        if step > source.steps:
            raise InputError(f"the run {self.folder} has {source.steps:,} steps, so there is no --step {step}")
        targets = int(source.dataset.targets[source.indices(step - 1)].sum())
        for row in read_metrics(self.folder):
            if row["step"] == step and row.get("target_tokens", targets) != targets:
                raise self._changed(f"as step {step} had {row['target_tokens']:,} targets and now has {targets:,}")

    def _changed(self, how: str) -> InputError:
        fix = "restore its files, and give no flag that it did not have"
        return InputError(f"the data or the steps of the run {self.folder} have changed, {how}; {fix}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", type=Path, metavar="RUN", help="a run's folder, in place of all the settings")
    parser.add_argument("--config", type=Path, metavar="FILE.yaml", help="a config file of `sftlib train`; flags win")
    add_flags(
        parser.add_argument_group("model"),
        ModelSettings,
        {"model", "base_model", "revision", "trust_remote_code", "offline"},
    )
    add_flags(parser.add_argument_group("data"), DataSettings)
    add_flags(
        parser.add_argument_group("steps"),
        StepSettings,
        {"global_batch_size", "epochs", "max_steps", "shuffle", "seed"},
    )
    output = parser.add_argument_group("output")
    output.add_argument("--step", type=int, metavar="N", help="list the rows of this step, each with its file and line")
    output.add_argument("--show", type=int, default=3, metavar="N", help="examples to show (default: %(default)s)")
    output.add_argument("--full", action="store_true", help="show long stretches of text whole")
    output.add_argument("--json", action="store_true", help="print each kept example's ids and masks as a JSON line")
    accept_flags(parser, GROUPS.values())  # so that a command of `train` runs as it is


def run(args: argparse.Namespace) -> None:
    if args.config:
        _add_config(args)
    recorded = recorded_run(args)
    adapter = recorded.adapter if recorded else getattr(args, "init_adapter", None)
    model = _settings(args, recorded, ModelSettings)
    data = _settings(args, recorded, DataSettings)
    steps = _settings(args, recorded, StepSettings)
    if args.step is not None and args.step < 1:
        raise InputError(f"--step counts from 1, as the metrics do, so there is no step {args.step}")
    if args.show < 0:
        raise InputError(f"--show must be at least 0, not {args.show}")
    with contextlib.redirect_stdout(sys.stderr):  # whatever a library or a model's own code prints
        # Imported late, so that --help, a wrong flag and a wrong file do not wait for transformers.
        from sftlib.data.corpus.examples import check_first_rows

        check_first_rows(data, model, adapter)
        tell(f"sftlib {__version__}: loading the tokenizer and reading the data.")
        with torch_hidden(unless=model.trust_remote_code):
            from sftlib.checkpoint.locate import find_model
            from sftlib.cli.data_view import as_row, render, step_lines
            from sftlib.data.batching.sampler import StepSource
            from sftlib.data.encoding import PromptFormat
            from sftlib.generation.prompting import prepare_training

            saved = recorded.info.prompt_format if recorded else None
            resumed = PromptFormat.from_json(saved) if saved else None
            training = prepare_training(find_model(model, adapter), data, steps.seed, resumed)
    prepared = training.prepared
    source = StepSource(prepared.train, steps)
    if recorded:
        recorded.require_same_data(source, args.step)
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
    for name, value in read_config(args.config).items():
        vars(args).setdefault(name, value)
    if getattr(args, "offline", False):
        go_offline()


def _settings(args: argparse.Namespace, recorded: RecordedRun | None, group: type[S]) -> S:
    return recorded.settings(group, given(args, group)) if recorded else settings_from(args, group)


def _write(texts: Iterable[str]) -> None:
    with standard_output() as out:
        out.writelines(texts)


def recorded_run(args: argparse.Namespace) -> RecordedRun | None:
    """Find the run that is named, also as the --model of a --step with no --data."""
    folder = args.run
    if folder is None and args.step and "model" in args and "data" not in args:
        if not (Path(args.model).expanduser() / layout.RUN_INFO).is_file():
            return None
        folder = Path(vars(args).pop("model"))
    if folder is None:
        return None
    folder = folder.expanduser()
    info = RunRecord.of_run(folder)
    if info is None or "data" not in info.settings:
        raise InputError(
            f"{folder} is no run's folder with a whole {layout.RUN_INFO}; "
            f"to show a file, give it as --data {shlex.quote(str(folder))}"
        )
    if names_objects(info.settings, info.settings.get("data", ())):
        raise InputError(f"the data of the run {folder} was given as Python objects, so it cannot be read again")
    return RecordedRun(folder, info)
