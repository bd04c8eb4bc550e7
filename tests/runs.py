"""A tiny run's flags, and what it leaves on disk, read without sftlib."""

import contextlib
import json
import re

import torch
from safetensors.torch import load_file

from tests import tiny


def tiny_run(folder, model="dropout", passages=4, **model_changes):
    """Flags for 3 steps an epoch, the last of them short, with validation data."""
    folder.mkdir(exist_ok=True)
    return [
        *("--model", tiny.save_model(folder / "model", model, **model_changes)),
        *("--data", tiny.save_rows(folder / "train.jsonl", tiny.squad_rows(passages))),
        *("--val-data", tiny.save_rows(folder / "val.jsonl", tiny.squad_rows(2, seed=1)[:5])),
        *("--global-batch-size", 5, "--lr", 1e-2, "--precision", "fp32", "--micro-batch-tokens", 128),
        *("--accelerator", "cpu", "--threads", 1, "--max-new-tokens", 0),
    ]


def metrics(run, having=None):
    """The rows that have the key `having`, without the time and memory that no two runs share."""
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    rows = [row for row in rows if having is None or having in row]
    return [{key: value for key, value in row.items() if key not in ("seconds", "peak_memory")} for row in rows]


def has_trained(run):
    return (run / "metrics.jsonl").exists() and "grad_norm" in (run / "metrics.jsonl").read_text()


def losses(run):
    return [row["loss"] for row in metrics(run, "loss")]


def checkpoint(run, step):
    return run / "checkpoints" / f"step-{step:06d}"


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in (run / "checkpoints").glob("step-*"))


def tensors(folder):
    return {name: tensor for path in folder.rglob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_identical(folder, other):
    ours, theirs = tensors(folder), tensors(other)
    assert ours and ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def run_snippet(card, folder, base=None):
    """The variables that a model card's Python leaves, run in the model's `folder` and given a local `base`."""
    code, variables = re.search(r"```python\n(.*?)\n```", card, re.DOTALL)[1], {}
    with contextlib.chdir(folder):
        exec(code.replace('"BASE"', repr(str(base))), variables)
    return variables
