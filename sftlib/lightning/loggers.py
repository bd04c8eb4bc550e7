"""The command's own loggers: metrics.jsonl, and W&B as one run however often it resumes, online or not."""

import json
import math
import os
import queue
import secrets
import shlex
import signal
import textwrap
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from sftlib.checkpoint import atomic, layout
from sftlib.checkpoint.metrics import read_metrics
from sftlib.checkpoint.run_folder import RunFolder
from sftlib.console import say, warn
from sftlib.errors import InputError
from sftlib.training.fit import Fit

AXIS = "trainer/global_step"  # WandbLogger's name for the step it is given; W&B's own `_step` counts rows
# Unless W&B's variables say otherwise. It would wait 90 seconds for a run to start, and for ever for its last upload.
DEFAULTS = {"init_timeout": 30, "finish_timeout": 120, "finish_timeout_raises": True, "quiet": True}
# The metadata holds the raw command line, with any password, and the others hold paths and code. The terminal's lines,
# which W&B captures too, quote rows.
ONLY_WHAT_IS_LOGGED = {"x_disable_meta": True, "disable_git": True, "disable_code": True, "x_save_requirements": False}
TABLE_SECONDS = 30
TEARDOWN_SECONDS = 15
NOTHING_STORED = -1  # as a step, since step 0 has a row too


class MetricsFile(Logger):
    """Rows wait for `start`, so that a resume that is refused changes nothing."""

    name, version = "metrics", 0

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.path = folder / layout.METRICS
        self._waiting: list[dict[str, Any]] | None = []
        self._kept_validations: list[dict[str, Any]] = []  # of the step that the run resumes from

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        pass  # checkpoints keep the config

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if "step" not in metrics:
            return  # from another callback
        row = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        if self._waiting is not None:
            self._waiting.append(row)
        elif row not in self._kept_validations:  # or an earlier resume from the same checkpoint has made it already
            with atomic.writing(self.path), self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")

    def start(self, step: int) -> None:
        """The file now ends at `step`."""
        rows = read_metrics(self.path.parent)
        self._kept_validations = [row for row in rows if row["step"] == step and "val_loss" in row]
        waiting, self._waiting = self._waiting or [], None
        for row in waiting:
            self.log_metrics(row)

    @rank_zero_only
    def flush(self) -> None:
        """A checkpoint must not reach the disk ahead of its steps' rows."""
        with atomic.writing(self.path):
            atomic.flush(self.path)


class WandbRun:
    """A run's W&B run, on rank 0. It starts after the checks, so that a refused run makes none."""

    def __init__(self, project: str, folder: RunFolder, config: dict[str, Any]) -> None:
        """`config` has no secrets."""
        if any("WandbLogger" in str(logger) for logger in config["loggers"]):
            raise InputError("--wandb-project and the WandbLogger in loggers would log each row twice; keep one")
        self.project, self.folder, self.config = project, folder, config
        self.run_id: str | None = None  # as the checkpoint has it, until `start`
        self.logger: _Logger | None = None
        self._is_own = False  # whether sftlib has opened it, and so is to finish it

    def start(self, fit: Fit) -> str:
        """Gives the id. That is in checkpoints, which may be moved, and in a file, for a run that dies before one."""
        import wandb

        kept = _Kept.read(self.folder.path) or _Kept.read(self.folder.resumed_run or self.folder.path)
        config = self.config | {"chosen": fit.record().chosen}
        if run := wandb.run:  # from the user's own `wandb.init`, which a second call would give back unchanged
            # The user's and a sweep's values stay.
            taken = {name for name, value in config.items() if run.config.get(name, value) != value}
            config = {f"sftlib_{name}" if name in taken else name: value for name, value in config.items()}
            run.config.update(config, allow_val_change=True)
            say(f"W&B: logging to the run that is open, {run.id}, which stays open.")
        else:
            placement, self._is_own = fit.placement, True
            name = f"{Path(fit.settings.model).name}-{fit.ranks.size}x{placement.accelerator}-{placement.strategy}"
            run = _open(
                offline=fit.settings.offline,
                sends_answers=fit.settings.wandb_answers,
                project=self.project,
                id=os.environ.get("WANDB_RUN_ID") or (kept and kept.id) or self.run_id or secrets.token_hex(4),
                name=os.environ.get("WANDB_NAME") or (None if in_sweep() else name),
                dir=os.environ.get("WANDB_DIR") or self.folder.path,
                config=config,
                resume=None if "WANDB_RESUME" in os.environ else "allow",  # None leaves it to that variable
                allow_val_change=True,
            )
        run.define_metric(AXIS)
        run.define_metric("*", step_metric=AXIS, step_sync=True)
        self.logger = _Logger(experiment=run)
        self._catch_up(self.logger, kept, fit.engine.steps_done)
        return run.id

    def _catch_up(self, logger: "_Logger", kept: "_Kept | None", step: int) -> None:
        """A killed client loses what it has buffered, so rows that it may not have stored are logged again."""
        earlier, run = self.folder.resumed_run, logger.experiment
        if earlier is None:
            _Kept(run.id, NOTHING_STORED).write(self.folder.path)
            return
        stored = kept.stored_step if kept and kept.id == run.id else NOTHING_STORED
        if run.resumed:
            stored = max(stored, run.summary.get(AXIS, 0) - 1)  # the server's last step may lack its validation
        _Kept(run.id, min(stored, step)).write(self.folder.path)
        for row in read_metrics(earlier):
            if stored < row["step"] <= step:
                logger.log_metrics(row, row["step"])

    def finish(self, step: int, exit_code: int) -> None:
        """An `exit_code` over 128 is a signal's. A run that is marked as pre-empted is queued again by its sweep."""
        logger, self.logger = self.logger, None
        if logger is None or not self._is_own:
            return
        run = logger.experiment
        try:
            if exit_code > 128 and exit_code != 128 + signal.SIGINT:
                run.mark_preempting()
            run.finish(exit_code)
            if self.run_id and not logger.has_failed:
                _Kept(self.run_id, step).write(self.folder.path)
        except Exception as error:  # nothing that W&B does may fail the run, or hide why it failed
            warn(f"W&B did not finish ({_reason(error)}); upload what it kept with: {_sync_command(run)}")


class _Kept(NamedTuple):
    """What a run's folder keeps of its W&B run."""

    id: str
    stored_step: int  # W&B is known to have every row up to this step

    def write(self, folder: Path) -> None:
        with atomic.writing(folder / layout.WANDB_RUN):
            atomic.write_text(folder / layout.WANDB_RUN, json.dumps(self._asdict()) + "\n")

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / layout.WANDB_RUN
        try:
            return cls(**json.loads(path.read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError):
            warn(f"{path} is damaged, so the W&B run is the checkpoint's, or else a new one")
            return None


class _Logger(WandbLogger):
    """Adds the throughput, and outlives W&B's background process."""

    has_failed = tables_failed = False

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {name: value for name, value in metrics.items() if name != "step" and value is not None}
        if "tokens" in row and row.get("seconds"):
            row["tokens_per_second"] = row["tokens"] / row["seconds"]
        try:
            if not self.has_failed:
                super().log_metrics(row, step)
        except Exception as error:
            self.has_failed = True
            warn(f"W&B stopped taking rows ({_reason(error)}); training goes on, and {layout.METRICS} has them all")

    def log_table(self, key: str, *arguments: Any, step: int | None = None, **table: Any) -> None:
        """Online, the client waits without end for the server to take a table, which it never does for a row."""
        if self.has_failed or self.tables_failed:
            return
        import wandb

        problems: queue.SimpleQueue[str] = queue.SimpleQueue()

        def log() -> None:
            try:
                self.experiment.log({key: wandb.Table(*arguments, **table), AXIS: step})
                problems.put("")
            except Exception as error:
                problems.put(_reason(error))

        threading.Thread(target=log, daemon=True).start()
        try:
            problem = problems.get(timeout=TABLE_SECONDS)
        except queue.Empty:
            problem = f"no answer in {TABLE_SECONDS} s"
        if problem:
            self.tables_failed = True
            warn(f"W&B did not take the table {key} ({problem}); the run's folder keeps it and later ones")


def in_sweep() -> bool:
    return bool(os.environ.get("WANDB_SWEEP_ID"))


def _open(offline: bool, sends_answers: bool, **arguments: Any) -> Any:
    """The W&B run: online where that is wanted and works, else offline."""
    import wandb

    settings = {name: value for name, value in DEFAULTS.items() if f"WANDB_{name.upper()}" not in os.environ}
    arguments["settings"] = settings | ONLY_WHAT_IS_LOGGED | ({} if sends_answers else {"console": "off"})
    try:
        mode = "offline" if offline else wandb.setup().settings.mode
        if mode == "disabled":
            return wandb.init(**arguments, mode="disabled")
        if mode not in ("offline", "dryrun") and (run := _open_online(arguments)):
            return run
        run = wandb.init(**arguments, mode="offline")
    except Exception as error:
        raise InputError(
            f"W&B cannot start, even offline ({_reason(error)}); check the WANDB_ variables, or drop --wandb-project"
        ) from error
    say(f"W&B: logging offline. To upload, run: {_sync_command(run)}")
    return run


def _open_online(arguments: dict[str, Any]) -> Any:
    import wandb

    try:
        if wandb.login(prompt=False, verify=True):
            return wandb.init(**arguments)
        warn("W&B has no login, so the run is logged offline; run `wandb login`, or set WANDB_API_KEY")
    except Exception as error:  # the client's errors have no common base
        warn(f"W&B cannot be used online ({_reason(error)}), so the run is logged offline")
        # A start that timed out still holds the run's id. A service that is stuck in a request would never end.
        teardown = threading.Thread(target=wandb.teardown, daemon=True)
        teardown.start()
        teardown.join(TEARDOWN_SECONDS)
    return None


def _sync_command(run: Any) -> str:
    """Each start of an offline run has a folder of its own, and W&B uploads them in order."""
    folder = Path(run.settings.sync_dir)
    if not run.offline:
        return f"wandb sync --include-online {shlex.quote(str(folder))}"
    return f"wandb sync {shlex.quote(str(folder.parent))}/offline-run-*-{shlex.quote(run.id)}*"


def _reason(error: Exception) -> str:
    reason = " ".join(str(error).split()) or type(error).__name__
    if key := os.environ.get("WANDB_API_KEY"):
        reason = reason.replace(key, "<hidden>")
    return textwrap.shorten(reason, 300)  # it may quote a server's whole error page
