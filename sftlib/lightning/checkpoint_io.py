"""The one way in and out of a checkpoint, for every strategy."""

from functools import cached_property
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import CheckpointIO

from sftlib.checkpoint import layout, store, upgrade
from sftlib.checkpoint.restore import read_loop_state
from sftlib.checkpoint.store import Manifest, read_verified
from sftlib.checkpoint.writer import CheckpointWriter
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.paths import require_local


class HFCheckpointIO(CheckpointIO):
    """A checkpoint is a folder, whose `hf_weights/` loads with `from_pretrained` as it is.

    Every rank must call these methods. A save returns when the checkpoint is whole, unless its `storage_options` are
    `{"overlap": True}`; then `wait` does. Loading checks every file against the manifest, and runs no code from it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ranks = Ranks()  # the strategy sets this once the processes are connected
        self.just_verified: Path | None = None  # spares a large checkpoint a second reading

    @cached_property
    def writer(self) -> CheckpointWriter:
        return CheckpointWriter(self.ranks)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        if "live_state" not in checkpoint:
            raise InputError("HFCheckpointIO saves a CausalLMModule under a strategy from make_strategy; use those")
        require_local("a checkpoint", path, "save locally, or use --ckpt-mirror")
        loop_state = {key: value for key, value in checkpoint.items() if key not in ("live_state", "record")}
        options = dict(storage_options or {})
        record = options.pop("record", checkpoint["record"])  # a run's folder knows more than its module
        manifest = Manifest(kind="checkpoint", step=checkpoint["global_step"], run=record.to_json())
        self.writer.save(Path(path), checkpoint["live_state"], loop_state, manifest, **options)

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        """Lightning's loop state, with the `folder`. The strategy reads the tensors from there."""
        self.wait()
        folder = Path(path)
        if not layout.is_checkpoint(folder):
            problem = "is not a checkpoint" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {problem}; give a folder that sftlib saved, with a {layout.TRAINER} in it")
        if folder != self.just_verified:
            read_verified(folder, self.ranks)
        self.just_verified = None
        state = upgrade.loop_state(read_loop_state(folder))
        _resume_between_steps(state["loops"]["fit_loop"], state["global_step"])
        return state | {"folder": folder}

    def remove_checkpoint(self, path: str | Path) -> None:
        self.wait()

        def remove() -> None:
            if layout.is_checkpoint(Path(path)):
                store.remove(Path(path))

        self.ranks.run_on_rank0(remove)

    def wait(self) -> None:
        """Return once the last checkpoint is whole, or raise why it is not."""
        if "writer" in vars(self):
            self.writer.wait()

    teardown = wait


def _resume_between_steps(loop: dict[str, Any], step: int) -> None:
    """Put Lightning's counters in the middle of the run's one epoch, just after `step`, wherever they were saved.

    Left as they are, a checkpoint of the last step, or one saved after `fit`, would silently train nothing more.
    """
    # Lightning counts a batch as completed after `on_train_batch_end`, and validates after that.
    awaits_validation = loop["epoch_loop.batch_progress"]["total"]["completed"] < step
    batches = dict.fromkeys(("ready", "started", "processed", "completed"), step)
    epochs = {"ready": 1, "started": 1, "processed": 0, "completed": 0}
    loop["epoch_loop.batch_progress"] = {"total": batches, "current": dict(batches), "is_last_batch": False}
    loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step
    validation = loop["epoch_loop.val_loop.batch_progress"]
    validation |= {"total": dict.fromkeys(batches, 0), "current": dict.fromkeys(batches, 0), "is_last_batch": False}
    if awaits_validation:
        # To Lightning that is a validation cut short, which it runs again if the step is due for one.
        validation["total"] |= {"ready": 1, "started": 1}
