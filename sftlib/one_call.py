"""`sftlib.train`: all that the command does, as one call from Python."""

import gc
import html
import logging
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from sftlib import config as run_config
from sftlib.checkpoint import layout
from sftlib.checkpoint.metrics import read_metrics
from sftlib.console import in_notebook, tell
from sftlib.errors import InputError
from sftlib.inference import LoadedModel, load_model
from sftlib.resuming import inherit
from sftlib.run import Training

_FOR_LOADING = ("trust_remote_code", "offline", "attn_implementation", "accelerator", "precision", "threads")
_REPORT_HEIGHT = 900  # pixels


@dataclass
class TrainedRun:
    """What `sftlib.train` returns. In a notebook it shows as the run's report."""

    folder: Path
    metrics: list[dict[str, Any]] = field(repr=False)  # the rows of metrics.jsonl
    scores: dict[str, Any]  # the validation of the step that `model` is, or else the last one
    _loading: dict[str, Any] = field(repr=False)

    @cached_property
    def model(self) -> LoadedModel:
        """The tuned model, loaded on first use. One that was given as an object is that object."""
        return load_model(self.folder, **self._loading)

    def generate(self, prompt: Any, **options: Any) -> str:
        return self.model.generate(prompt, **options)

    def evaluate(self, data: Any, **options: Any) -> dict[str, Any]:
        return self.model.evaluate(data, **options)

    def _repr_html_(self) -> str | None:
        report = self.folder / layout.REPORT
        if not report.is_file():
            return None
        page = html.escape(report.read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: {_REPORT_HEIGHT}px; border: 0"></iframe>'


def train(model: Any = None, data: Any = (), *, tokenizer: Any = None, loss: Any = None, **settings: Any) -> TrainedRun:
    """Fine-tune a model, which may be loaded already. The keywords are the flags, `callbacks` and `loggers`.

    An interrupt saves a checkpoint and then raises KeyboardInterrupt. With `auto_resume`, the same call goes on.
    """
    objects = {"tokenizer": tokenizer, "loss": loss}
    if not (isinstance(data, tuple) and not data):
        settings["data"] = data
    if hasattr(model, "save_pretrained"):
        objects["model"] = model
    elif model is not None:
        settings["model"] = model
    if in_notebook():  # Lightning starts further ranks by running the script again, and a notebook is none
        if settings.get("devices") not in (None, 1):
            raise InputError("a notebook trains on one device; for several, put the call into a script for torchrun")
        if torch.cuda.device_count() > 1:
            tell("A notebook trains on one GPU; for all of them, put the call into a script for torchrun.")
        settings["devices"] = 1
    try:
        with _leaving_the_process_as_it_is():
            return _train(settings, objects)
    finally:
        gc.collect()  # the Trainer and the module refer to each other, and hold the optimizer's state
        torch.cuda.empty_cache()


def _train(settings: dict[str, Any], objects: dict[str, Any]) -> TrainedRun:
    config = run_config.default_config()
    for name, value in settings.items():
        run_config.set_field(config, name, value)
    flags = [*settings, "model"] if "model" in objects else [*settings]
    training = Training(config, objects, flags, inherit(config, flags))
    loading = {name: settings[name] for name in _FOR_LOADING if name in settings}
    training.train()
    stop, folder, step = training.signals.agreed, training.folder.path, training.controller.final_step
    rows = training.controller.validations.rows
    scores = next((row for row in rows if row["step"] == step), rows[-1] if rows else {})
    result = TrainedRun(folder, read_metrics(folder), scores, loading)
    if training.module.holder.loaded is not None:
        result.model = load_model(training.module)
    del training  # or the traceback of an interrupt would keep it
    if stop == signal.SIGINT:
        raise KeyboardInterrupt
    if stop:
        raise SystemExit(128 + stop)
    return result


@contextmanager
def _leaving_the_process_as_it_is() -> Iterator[None]:
    """The command quietens Lightning for good, and Lightning ignores Ctrl-C after one that comes before training."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        # Each step seeds the generators of the CPU and of every GPU.
        with warnings.catch_warnings(), torch.random.fork_rng(range(torch.cuda.device_count())):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
        if on_interrupt is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_interrupt)
