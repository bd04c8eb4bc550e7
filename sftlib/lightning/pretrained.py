"""`CausalLMModule.save_pretrained`: the export of a finished run, from a model that is in no run's folder."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sftlib.checkpoint import atomic, layout
from sftlib.checkpoint.export import export_final
from sftlib.checkpoint.manifest import Manifest, has_foreign_work
from sftlib.checkpoint.writer import CheckpointWriter
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.lightning.callbacks.validation import ValidationCallback
from sftlib.lightning.run_description import describe_run, model_card_of
from sftlib.settings.fields import as_keywords, as_plain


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
    if not folder.exists() or atomic.is_empty(folder):
        return
    if folder.is_file() or has_foreign_work(folder) or layout.is_checkpoint(folder):
        raise InputError(f"{folder} exists and holds files that saving would replace; choose a new folder")


def _export(module: Any, wrapper: Any, folder: Path, ranks: Ranks) -> None:
    """By way of a checkpoint with no optimizer."""
    step = module.global_step
    settings = as_plain(as_keywords(module.settings, module.data.settings, module.strategy.settings))
    histories = [callback for callback in module.trainer.callbacks if isinstance(callback, ValidationCallback)]
    run = describe_run(module, {"settings": settings})
    with ExitStack() as stack:
        weights = ranks.run_on_rank0(lambda: stack.enter_context(atomic.scratch(folder))) / "checkpoint"
        state = module.live_state(wrapper, None)
        CheckpointWriter(ranks).save(weights, state, {}, Manifest(kind="checkpoint", step=step))
        card = model_card_of(module, run, histories[0].rows, folder, step)
        export_final(weights, folder, wrapper, ranks, card, step)
