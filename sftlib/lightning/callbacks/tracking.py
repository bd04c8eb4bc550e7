"""Log a run to Weights & Biases, as one W&B run however often it resumes, and whether or not W&B can be reached."""

import json
import os
import queue
import secrets
import shlex
import textwrap
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from sftlib.checkpoint import atomic, layout
from sftlib.checkpoint.metrics import read_metrics
from sftlib.checkpoint.run_folder import RunFolder
from sftlib.console import say, warn
from sftlib.errors import InputError
from sftlib.lightning.run_description import accelerator_name, record_of

AXIS = "trainer/global_step"  # WandbLogger's name for the step it is given; W&B's own `_step` counts rows
# Unless W&B's variables say otherwise. It would wait 90 seconds for a run to start, and for ever for its last upload.
DEFAULTS = {"init_timeout": 30, "finish_timeout": 120, "finish_timeout_raises": True, "quiet": True}
# The metadata holds the raw command line, with any password, and the others hold paths and code. The terminal's lines,
# which W&B captures too, quote rows.
ONLY_WHAT_IS_LOGGED = {"x_disable_meta": True, "disable_git": True, "disable_code": True, "x_save_requirements": False}
TABLE_SECONDS = 30
TEARDOWN_SECONDS = 15
NOTHING_STORED = -1  # as a step, since step 0 has a row too


class WandbCallback(Callback):
    """Adds a `WandbLogger` on rank 0 once training starts, so that a refused run makes no W&B run.

    It must come before any callback that records a row in `on_train_start`. `config` has no secrets.
    """

    def __init__(self, project: str, folder: RunFolder, config: dict[str, Any]) -> None:
        if any("WandbLogger" in str(logger) for logger in config["loggers"]):
            raise InputError("--wandb-project and the WandbLogger in loggers would log each row twice; keep one")
        self.project, self.folder, self.config = project, folder, config
        self.run_id: str | None = None
        self._logger: _Logger | None = None

    @property
    def state_key(self) -> str:
        return "TrackWithWandb"  # checkpoints have the state under this key, whatever the class is called

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.run_id = state_dict["run_id"]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.run_id = pl_module.strategy.ranks.run_on_rank0(lambda: self._start(pl_module))
        if self._logger:
            trainer.loggers = [*trainer.loggers, self._logger]

    def on_fit_end(self, trainer: Trainer, *_: Any) -> None:
        self._finish(trainer.global_step, exit_code=0)

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self._finish(trainer.global_step, exit_code=1)

    def _start(self, module: Any) -> str:
        # The id is in checkpoints, which may be moved, and in a file, for a run that dies before its first.
        earlier, step = self.folder.resumed_run, module.global_step
        kept = _Kept.read(self.folder.path) or _Kept.read(earlier or self.folder.path)
        run_id = os.environ.get("WANDB_RUN_ID") or (kept and kept.id) or self.run_id or secrets.token_hex(4)
        run = _open(
            offline=module.settings.offline,
            sends_answers=module.settings.wandb_answers,
            project=self.project,
            id=run_id,
            name=os.environ.get("WANDB_NAME") or _default_name(module),
            dir=os.environ.get("WANDB_DIR") or self.folder.path,
            config=self.config | {"chosen": record_of(module).chosen},
            resume=None if "WANDB_RESUME" in os.environ else "allow",  # None leaves it to that variable
            allow_val_change=True,
        )
        run.define_metric(AXIS)
        run.define_metric("*", step_metric=AXIS, step_sync=True)
        self._logger = _Logger(experiment=run)
        self._catch_up(self._logger, run_id, kept, step)
        return run_id

    def _catch_up(self, logger: "_Logger", run_id: str, kept: "_Kept | None", step: int) -> None:
        """A killed client loses what it has buffered, so rows that it may not have stored are logged again."""
        earlier, run = self.folder.resumed_run, logger.experiment
        if earlier is None:
            _Kept(run_id, NOTHING_STORED).write(self.folder.path)
            return
        stored = NOTHING_STORED
        if kept and kept.id == run_id:
            stored = kept.stored_step
        if run.resumed:
            stored = max(stored, run.summary.get(AXIS, 0) - 1)  # the server's last step may lack its validation
        _Kept(run_id, min(stored, step)).write(self.folder.path)
        for row in read_metrics(earlier):
            if stored < row["step"] <= step:
                logger.log_metrics(row, row["step"])

    def _finish(self, step: int, exit_code: int) -> None:
        logger, self._logger = self._logger, None
        if logger is None:
            return
        run = logger.experiment
        try:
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


def _default_name(module: Any) -> str:
    """Such as SmolLM2-135M-8xgpu-fsdp2."""
    devices = f"{module.strategy.world_size}x{accelerator_name(module)}"
    return f"{Path(module.settings.model).name}-{devices}-{module.strategy.name}"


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
