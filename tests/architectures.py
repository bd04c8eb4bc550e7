"""Take one type of model through a real run, and hold its gradient and its export to the stock model."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, logging

from sftlib import run
from sftlib.config import default_config, set_field
from sftlib.errors import InputError
from tests import reference, runs, tiny
from tests.fitting import Watch, weights
from tests.shrinking import shrunk_model


class _Watch(Watch):
    def on_train_batch_end(self, trainer, module, *_):
        super().on_train_batch_end(trainer, module)
        self.packer, self.weights = module.plan.packer, weights(module)


def save_inputs(folder, model_type):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    shrunk_model(model_type).save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    tiny.save_rows(folder / "train.jsonl", reference.as_rows(reference.step_with_passage()))
    tiny.save_rows(folder / "val.jsonl", tiny.squad_rows(1))


def train(folder: Path, strategy="single", max_new_tokens=3, callbacks=()):
    """A step with validation and generation, a checkpoint and the export. Called again, it resumes."""
    settings = {"model": folder / "model", "data": folder / "train.jsonl", "val_data": folder / "val.jsonl"}
    settings = {name: str(path) for name, path in (settings | {"ckpt_folder": folder / "run"}).items()}
    settings |= {"strategy": strategy, "accelerator": "cpu", "threads": 1, "precision": "fp32", "auto_resume": True}
    settings |= {"micro_batch_tokens": 96, "grad_clip": 0, "lr": 1e-3, "max_new_tokens": max_new_tokens}
    config = default_config()
    for name, value in settings.items():
        set_field(config, name, value)
    config.callbacks = list(callbacks)
    run.train(config)


def resumes(folder: Path, *settings):
    train(folder, *settings)
    assert runs.metrics(folder / "run", "restore_validated"), "the second start did not restore"


def train_and_reload(folder: Path, *settings):
    """The packing, the share of tokens computed, and the relative errors of the gradient and the export's loss."""
    watch = _Watch()
    try:
        train(folder, *settings, callbacks=[watch])
    except InputError as error:
        return {"refused": str(error).replace(str(folder / "model"), "it")}
    step, stock = reference.step_with_passage(), reference.load(folder / "model").train()
    loss, gradients = reference.plain_gradients(stock, step)
    final, report = AutoModelForCausalLM.from_pretrained(folder / "run/final", output_loading_info=True)
    # What transformers does not load of the base, such as a vision tower, is carried over.
    _, of_base = AutoModelForCausalLM.from_pretrained(folder / "model", output_loading_info=True)
    assert report == of_base and not report["missing_keys"], report
    with torch.no_grad():
        for name, parameter in stock.named_parameters():
            parameter.copy_(watch.weights[name])
        trained, reloaded = (float(reference.plain_loss(model.eval(), step)) for model in (stock, final))
    configs = [json.loads((folder / name / "config.json").read_text()) for name in ("model", "run/final")]
    assert configs[1]["architectures"] in ([type(stock).__name__], configs[0]["architectures"])
    found = {name: torch.zeros_like(gradient) for name, gradient in gradients.items()} | watch.gradients[0]  # if frozen
    return {
        "packing": "alone" if watch.packer.alone_above == 0 else watch.packer.name,
        "computed_share": watch.rows[0]["computed_tokens"] / watch.rows[0]["tokens"],
        "gradient_error": max(
            reference.relative_error(found, gradients), abs(runs.losses(folder / "run")[0] / loss - 1)
        ),
        "export_error": abs(reloaded / trained - 1),
    }
