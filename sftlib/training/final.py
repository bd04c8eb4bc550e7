"""A finished run's final/: which step it holds, and its export."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

from sftlib.checkpoint import layout
from sftlib.checkpoint.export import export
from sftlib.checkpoint.metrics import Validations, read_metrics
from sftlib.checkpoint.restore import restore_weights
from sftlib.checkpoint.run_folder import RunFolder
from sftlib.checkpoint.store import Damaged, read_verified
from sftlib.checkpoint.verify import sample_of
from sftlib.console import say, waiting_for, warn
from sftlib.errors import SftlibError
from sftlib.training.fit import Fit


@waiting_for("writing and checking final/")
def write_final(fit: Fit, folder: RunFolder, validations: Validations, wanted: str) -> int:
    """Export the step that --final `wanted` means, and give its number. Every rank must call this."""
    final, last_step = folder.path / layout.FINAL, fit.engine.steps_done
    kept = fit.ranks.run_on_rank0(folder.kept_weights)
    step = validations.step_for_final(wanted, last_step, kept)
    if wanted == "best" and validations.best and validations.best["step"] != step:
        say(f"The best step, {validations.best['step']}, has no checkpoint any more, so final/ is step {step}.")
    if step == last_step:
        _require_trained(fit)
    elif kept[step] != final:  # an export is checked against the live model, which a loaded one goes on to be
        read_verified(kept[step], fit.ranks)
        restore_weights(fit.wrapper, kept[step])

    if not _stands(fit, final, step, is_only_copy=kept[step] == final):
        export(
            kept[step],
            final,
            fit.wrapper,
            fit.ranks,
            folder.make_room_for_final,
            card=fit.ranks.run_on_rank0(partial(_card, fit, folder, step)),
            sample=sample_of(fit.data.prepared.val or fit.data.prepared.train),
            last_step=last_step,
        )
    return step


def _stands(fit: Fit, final: Path, step: int, is_only_copy: bool) -> bool:
    """Whether final/ is that of `step` already. Then it stays, and only learns where the run has got to."""
    ranks, last_step = fit.ranks, fit.engine.steps_done
    try:
        manifest = read_verified(final, ranks)
    except Damaged:
        if is_only_copy:
            raise
        return False
    if manifest.step == step and manifest.last_step != last_step:
        ranks.run_on_rank0(partial(replace(manifest, run=manifest.run | {"last_step": last_step}).write, final))
    return manifest.step == step


def _card(fit: Fit, folder: RunFolder, step: int) -> str | None:
    try:
        return fit.card(folder.record, read_metrics(folder.path), step)
    except Exception as error:  # the model matters more than its card
        cause = f"{type(error).__name__}: {error}"
        warn(f"the finished model has no {layout.MODEL_CARD}, which could not be made ({cause})")
        return None


def _require_trained(fit: Fit) -> None:
    engine = fit.engine
    rows = [row for row in fit.validation.rows if row["step"] == engine.steps_done]
    if engine.skipped_in_a_row > 1 or (rows and not math.isfinite(rows[-1]["val_loss"])):
        raise SftlibError(
            "the run ended with a loss or a gradient that is not finite, so there is no export; use a lower --lr"
        )
    if engine.loss_scale and engine.loss_scale.skipped_steps == engine.steps_done:
        raise SftlibError("every step overflowed fp16 and was skipped, so there is no export; train longer, or in fp32")
