"""Prove, before the first resumed step, that the live state is the one that was saved."""

from lightning.pytorch import Callback, LightningModule, Trainer

from sftlib.checkpoint.record import UPDATE
from sftlib.checkpoint.store import Manifest
from sftlib.checkpoint.writer import optimizer_tensors
from sftlib.console import say
from sftlib.distributed.checksums import differences, tensor_checksums
from sftlib.errors import SftlibError
from sftlib.lightning.module import CausalLMModule
from sftlib.training.fit import Fit, Resumed


class ValidateCheckpointRestoreCallback(Callback):
    """Compares live weights, optimizer state, schedule and data position with checksums taken at save time.

    The comparison is exact, covers every rank's shard or copy, and holds whatever layout the checkpoint came from.
    The strategy adds this callback where a Trainer has none. With `require_restore`, a fresh start fails too.
    """

    def __init__(self, check_weights: bool = True, check_optimizer: bool = True, require_restore: bool = False) -> None:
        self.check_weights = check_weights
        self.check_optimizer = check_optimizer
        self.require_restore = require_restore
        self.tensors_checked: int | None = None  # set once a restore has passed

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, CausalLMModule)
        fit = pl_module.current_fit
        if fit.resumed is None:
            if self.require_restore:
                raise SftlibError("no checkpoint was restored; pass ckpt_path to Trainer.fit")
            return
        folder = fit.resumed.folder
        manifest = Manifest.read(folder)
        live = {}
        if self.check_weights:
            live["weights"] = pl_module.wrapper.weights()
        if self.check_optimizer:
            live["optimizer"] = optimizer_tensors(pl_module.wrapper, trainer.optimizers[0])
        ranks, wrong = fit.ranks, list[str]()
        for part, tensors in live.items():
            found = differences(tensor_checksums(tensors, ranks), manifest.tensors[part])
            wrong += [f"{part}: {difference}" for difference in found]
        by_rank = ranks.gather(_position_differences(trainer, fit, fit.resumed))
        wrong += next(filter(None, by_rank), [])  # the first rank's that has any, so that all ranks fail alike
        if wrong:
            message = f"the state restored from {folder} is wrong, so nothing was trained. {wrong[0]}"
            if len(wrong) > 1:
                message += f", and {len(wrong) - 1} more differ"
            raise SftlibError(message)
        self.tensors_checked = sum(map(len, live.values()))
        say(
            f"Restore validated at step {manifest.step}: {self.tensors_checked} tensors, "
            "the schedule and the place in the data."
        )
        pl_module.record(restore_validated=True, tensors_checked=self.tensors_checked)


def _position_differences(trainer: Trainer, fit: Fit, resumed: Resumed) -> list[str]:
    saved, now, step = resumed.record, fit.record(), resumed.step
    rate = saved.position["lr"]
    has_new_schedule = now.changes_since(saved, ["steps", *UPDATE]) and not fit.has_user_optimizer
    if has_new_schedule:
        rate = fit.schedule.lr_at(step)
    found = {
        "the step": (trainer.global_step, step),
        "the loop's batch": (trainer.fit_loop.epoch_loop.batch_progress.current.completed, step),
    }
    if not fit.has_user_optimizer:
        found["the schedule's step"] = (trainer.lr_scheduler_configs[0].scheduler.last_epoch, step)
    found["the learning rate"] = (now.position["lr"], rate)
    found["the next step's examples"] = (now.position["examples"], saved.position["examples"])
    if now.position["loss_scale"] and saved.position.get("loss_scale"):  # both are in fp16
        found["the loss scale"] = (now.position["loss_scale"], saved.position["loss_scale"])
    return [f"{name} is {live}, but should be {right}" for name, (live, right) in found.items() if live != right]
