"""`CausalLMModule.save_pretrained`: the export of a finished run, from a model that is in no run's folder."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sftlib.checkpoint import atomic, layout
from sftlib.checkpoint.export import export_live
from sftlib.checkpoint.manifest import Manifest, has_foreign_work
from sftlib.checkpoint.rounding_check import sample_of
from sftlib.checkpoint.writer import CheckpointWriter
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.lightning.callbacks.validation import ValidationCallback
from sftlib.lightning.run_description import card_of, record_of


def save_pretrained(module: Any, folder: Path) -> None:
    wrapper, ranks = module.holder.current(module), module.strategy.ranks
    folder = ranks.gather(folder.absolute())[0]
    ranks.run_on_rank0(lambda: _require_free(folder))
    if wrapper.parallel.all_ranks < ranks.size:  # a model that has been handed back is whole on every rank
        ranks.run_on_rank0(lambda: _export(module, wrapper, folder, Ranks()))
    else:
        _export(module, wrapper, folder, ranks)


def _require_free(folder: Path) -> None:
    """An export replaces its whole folder, so that may only be an earlier export that nobody has added to."""
    if folder.name == layout.FINAL and (folder.parent / layout.RUN_INFO).exists():
        raise InputError(f"{folder} is a run's finished model, which saving would replace; choose a new folder")
    if not folder.exists() or atomic.is_empty(folder):
        return
    if folder.is_file() or has_foreign_work(folder) or layout.is_checkpoint(folder):
        raise InputError(f"{folder} exists and holds files that saving would replace; choose a new folder")


def _export(module: Any, wrapper: Any, folder: Path, ranks: Ranks) -> None:
    """By way of a checkpoint with no optimizer."""
    step = module.global_step
    histories = [callback for callback in module.trainer.callbacks if isinstance(callback, ValidationCallback)]
    prepared, record = module.data.prepared, record_of(module)
    with ExitStack() as stack:
        weights = ranks.run_on_rank0(lambda: stack.enter_context(atomic.scratch(folder))) / "checkpoint"
        state = module.live_state(wrapper, None)
        CheckpointWriter(ranks).save(weights, state, {}, Manifest(kind="checkpoint", step=step))
        card = card_of(module, record, histories[0].rows, step)
        export_live(weights, folder, wrapper, ranks, card=card, sample=sample_of(prepared.val or prepared.train))
