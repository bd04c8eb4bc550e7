"""`sftlib.train`, and the example notebook in a real kernel on loopback."""

import json
import os
from pathlib import Path

import datasets
import nbformat
import pytest
from nbclient import NotebookClient

import sftlib as package
from tests import runs, tiny
from tests.processes import run_ranks, sftlib

NOTEBOOK = Path(__file__).parents[2] / "examples/quickstart.ipynb"

# Run after the example's own cells, in the same kernel.
INTERRUPTED = """
import gc, os, signal, threading, torch

class Interrupt(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            os.kill(os.getpid(), signal.SIGINT)

def facts():
    gc.collect()
    parameters = sum(type(thing) is torch.nn.Parameter for thing in gc.get_objects())
    handlers = [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    return parameters, handlers, sorted(thread.name for thread in threading.enumerate())

before = facts()
settings = {"model": MODEL, "data": tickets, "max_steps": 4, "save_every": 1}
settings |= {"ckpt_folder": "again", "auto_resume": True}
try:
    sftlib.train(**settings, callbacks=Interrupt())
    raise AssertionError("the interrupt was lost")
except KeyboardInterrupt:
    assert sorted(os.listdir("again/checkpoints"))[-1] == "step-000002"
again = sftlib.train(**settings)
assert [row["step"] for row in again.metrics if "loss" in row] == [1, 2, 3, 4]
assert facts() == before, (facts(), before)
"""


def test_the_example_has_no_stored_output():
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in nbformat.read(NOTEBOOK, 4).cells)


def test_the_example_runs_in_a_kernel_which_then_survives_an_interrupt_and_leaks_nothing(tmp_path, monkeypatch):
    tiny.save_model(tmp_path / "HuggingFaceTB/SmolLM2-135M")
    monkeypatch.setenv("PYTHONPATH", str(Path(package.__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(NOTEBOOK, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(INTERRUPTED))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells[:-1] for output in cell.get("outputs", ())]
    pages = [output["data"]["text/html"] for output in outputs if "text/html" in output.get("data", ())]
    bars = [page.partition("></progress>")[0] for page in pages if page.startswith("<progress")]
    assert bars == ['<progress value="12" max="12"', '<progress value="21" max="21"']
    assert sum(page.startswith("<iframe") and "Training loss" in page for page in pages) == 1
    printed = "".join(output.get("text", "") for output in outputs)
    assert "Finished at step 12" in printed and 'install "ipywidgets"' not in printed
    assert (tmp_path / "ticket-adapter/adapter_model.safetensors").is_file()


def train_in_one_call(folder, run, loaded):
    model = tiny.model("dropout") if loaded else folder / "model"
    settings = {"global_batch_size": 5, "lr": 1e-2, "precision": "fp32", "micro_batch_tokens": 128, "threads": 1}
    settings |= {"val_data": folder / "val.jsonl", "max_new_tokens": 0, "ckpt_folder": run}
    result = package.train(model=model, data=folder / "train.jsonl", tokenizer=tiny.tokenizer(), **settings)
    assert result.folder == run and (not loaded or result.model.wrapper.model is model)
    with pytest.raises(package.InputError, match="did you mean lora_r"):
        package.train(lora_rank=2)
    return result.scores, result.metrics, result.generate("Who?", context="Ada.", max_new_tokens=3)


def test_one_call_does_what_the_command_does(tmp_path):
    sftlib("train", *runs.tiny_run(tmp_path), "--ckpt-folder", tmp_path / "command").succeeded()
    flags = ["--prompt", "Who?", "--context", "Ada.", "--max-new-tokens", 3, "--precision", "fp32", "--json"]
    generated = json.loads(sftlib("generate", "--model", tmp_path / "command", *flags).succeeded().out)["text"]
    for run, loaded in ((tmp_path / "named", False), (tmp_path / "loaded", True)):
        ((scores, metrics, reply),) = run_ranks(train_in_one_call, tmp_path, run, loaded).succeeded().values
        runs.assert_identical(run / "final", tmp_path / "command/final")
        assert {path.name for path in run.iterdir()} == {path.name for path in (tmp_path / "command").iterdir()}
        assert scores == runs.metrics(tmp_path / "command", "val_loss")[-1]
        assert [row["loss"] for row in metrics if "loss" in row] == runs.losses(tmp_path / "command")
        assert reply == generated


def train_on_splits(folder):
    rows = datasets.Dataset.from_list(tiny.squad_rows())
    splits = datasets.DatasetDict(train=rows.select(range(6)), validation=rows.select(range(6, 8)))
    package.train(tiny.save_model(folder / "model"), splits, max_new_tokens=0, ckpt_folder=folder / "run")


def test_a_dataset_dict_gives_both_splits_and_is_recorded_as_an_object(tmp_path):
    said = run_ranks(train_on_splits, tmp_path).succeeded()
    assert "Training: 6 examples" in said.out + said.err and "Validation: 2 examples" in said.out + said.err
    assert "it was given as Python objects" in sftlib("evaluate", "--model", tmp_path / "run").err
