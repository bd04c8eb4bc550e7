"""A score of one's own, --patience, --final best, and the note that an earlier step was better."""

import functools
import json
import os
import sys
import sysconfig
from importlib.machinery import PathFinder

import pytest

from sftlib.evaluation.own_scores import load_metrics
from tests import fitting, runs, tiny
from tests.processes import run_ranks, sftlib

SCORES = """
import json, os

def length(output, references):
    return len(references[0]) / 100

def peak(output, references):
    \"\"\"Highest at step 4 of the run in $RUN.\"\"\"
    path = os.environ["RUN"] + "/metrics.jsonl"
    steps = [json.loads(line)["step"] for line in open(path)] if os.path.exists(path) else [0]
    return -abs(steps[-1] - 4)

def fragile(output, references):
    return 1 / (len(references[0]) - 3)

def wordy(output, references):
    return "good"
"""


def enter(folder, run):
    os.chdir(folder)
    os.environ["RUN"] = str(run)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steering")
    (folder / "my_scores.py").write_text(SCORES)
    return folder


@pytest.fixture(scope="module")
def train(folder):
    flags = [*runs.tiny_run(folder), "--max-new-tokens", 2]

    def train(run, *more, ranks=1):
        before = functools.partial(enter, folder, run)
        return sftlib("train", *flags, "--ckpt-folder", run, "--auto-resume", *more, ranks=ranks, before=before)

    return train


PEAKED = ["--metric", "my_scores:peak", "--best-metric", "peak", "--eval-every", 2, "--max-steps", 20, "--keep-last", 1]


@pytest.fixture(scope="module")
def patient(train, folder):
    return folder / "patient", train(folder / "patient", *PEAKED, "--patience", 2).succeeded().out


def test_a_metric_is_logged_as_its_mean_in_train_evaluate_and_python(train, folder, tmp_path):
    answers = [json.loads(line)["answers"]["text"][0] for line in (folder / "val.jsonl").read_text().splitlines()]
    mean = pytest.approx(sum(map(len, answers)) / len(answers) / 100)
    train(tmp_path, "--metric", "my_scores:length", "--max-steps", 1, ranks=2).succeeded()
    assert [row["length"] for row in runs.metrics(tmp_path, "val_loss")] == [mean, mean]
    assert "<th>length</th>" in (tmp_path / "report.html").read_text()
    flags = ["--model", tmp_path, "--max-new-tokens", 2, "--metric", f"{folder}/my_scores.py:length", "--json"]
    assert json.loads(sftlib("evaluate", *flags).succeeded().out)["length"] == mean
    assert run_ranks(fit_with_a_function, folder).succeeded().values == [mean]


def test_a_metrics_file_is_the_one_that_is_named(tmp_path):
    for value in (1, 2):
        (tmp_path / str(value)).mkdir()
        (tmp_path / f"{value}/random.py").write_text(f"def score{value}(output, references): return {value}")
    metrics = load_metrics([f"{tmp_path}/{value}/random.py:score{value}" for value in (1, 2)])
    assert [metric("", []) for metric in metrics.values()] == [1, 2]


def test_evaluate_writes_over_none_of_its_inputs(patient, folder, tmp_path):
    data, other = folder / "val.jsonl", tmp_path / "out.jsonl"
    before = data.read_bytes()
    evaluate = functools.partial(sftlib, "evaluate", "--model", patient[0])
    evaluate("--data", data, "--save-answers", data).refused("would replace a file of the data")
    evaluate("--save-losses", data).refused("would replace a file of the data")
    evaluate("--save-answers", other, "--save-losses", other).refused("would replace the file of --save-answers")
    assert data.read_bytes() == before


def fit_with_a_function(folder):
    def length(output, references):
        return len(references[0]) / 100

    settings = {"module": {"metric": length, "max_new_tokens": 2}, "data": {"val_data": folder / "val.jsonl"}}
    module, _ = fitting.fit(folder / "model", tiny.squad_rows(1), **settings)
    return module.last_metrics["length"]


def test_a_metric_that_fails_is_reported_with_its_row_and_costs_no_training(train, folder, tmp_path):
    failing = ["--metric", "my_scores:fragile", "--metric", "my_scores:wordy"]
    outcome = train(tmp_path, *failing, "--metric", "my_scores:length", "--max-steps", 2).succeeded()
    answers = [json.loads(line)["answers"]["text"][0] for line in (folder / "val.jsonl").read_text().splitlines()]
    line = [len(answer) for answer in answers].index(3) + 1
    assert "fragile raised ZeroDivisionError: division by zero (my_scores.py, line 14)" in outcome.err
    assert f"val.jsonl, line {line}, whose output" in outcome.err and "wordy returned 'good'" in outcome.err
    assert runs.metrics(tmp_path, "val_loss")[-1].keys() & {"fragile", "wordy", "length"} == {"length"}
    assert (tmp_path / "final").is_dir()
    before = functools.partial(enter, folder, tmp_path)
    scored = sftlib("evaluate", "--model", tmp_path, "--max-new-tokens", 2, *failing, "--json", before=before)
    assert "f1" in json.loads(scored.refused("fragile raised").out)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--metric", "my_scores"], "must name a module and its function"),
        (["--metric", "no_such:f"], "there is no module no_such"),
        (["--metric", "my_scores:absent"], "has no function absent"),
        (["--metric", "json:f1"], "the name of another metric"),
        (["--metric", "os:getcwd"], "must take two arguments"),
        (["--best-metric", "length"], "or a --metric's name"),
        (["--patience", 2], "add --eval-every"),
    ],
)
def test_a_mistake_is_refused_before_any_step(flags, words, train, tmp_path):
    train(tmp_path / "run", *flags).refused(words)
    assert not (tmp_path / "run").exists()


def test_patience_finishes_the_run_and_says_that_an_earlier_step_was_better(patient):
    run, out = patient
    assert len(runs.losses(run)) == 8 and runs.saved_steps(run) == [4, 8]
    runs.assert_identical(run / "final", runs.checkpoint(run, 8) / "hf_weights")
    assert "Step 4 was better than step 8" in out and "--final best" in out
    assert "Stopped by patience, step 8 of 20" in (run / "report.html").read_text()


def test_every_command_that_takes_the_last_model_names_the_better_one(patient, tmp_path):
    run, _ = patient
    advice = f"give {runs.checkpoint(run, 4)} in place of the run"
    for command in (
        ["evaluate", "--model", run, "--max-new-tokens", 0],
        ["generate", "--model", run / "final", "--prompt", "Hi", "--max-new-tokens", 1],
        ["export", run, "--output", tmp_path / "out"],
    ):
        assert sftlib(*command).succeeded().err.count(advice) == 1
    assert advice not in sftlib("evaluate", "--model", runs.checkpoint(run, 4), "--max-new-tokens", 0).succeeded().err


def test_patience_is_exact_across_a_resume_and_more_of_it_goes_on(train, patient, tmp_path):
    for stop in (5, 6):
        train(tmp_path, *PEAKED, "--patience", 2, "--stop-at-step", stop).succeeded()
    for _ in range(2):  # a job that is requeued after its end trains no further
        train(tmp_path, *PEAKED, "--patience", 2).succeeded()
        assert runs.losses(tmp_path) == runs.losses(patient[0])
    runs.assert_identical(tmp_path / "final", patient[0] / "final")
    train(tmp_path, *PEAKED, "--patience", 3).succeeded()
    assert len(runs.losses(tmp_path)) == 10


@pytest.mark.parametrize(
    ("flags", "ranks", "weights"),
    [([], 1, "hf_weights"), (["--strategy", "fsdp2"], 2, "hf_weights"), (["--lora-r", 2], 1, "hf_adapter")],
)
def test_final_best_is_the_best_steps_model_also_after_a_resume(flags, ranks, weights, train, tmp_path):
    run, flags = tmp_path / "run", [*PEAKED, "--patience", 2, "--final", "best", *flags]
    train(run, *flags, "--stop-at-step", 7, ranks=ranks).succeeded()
    out = train(run, *flags, ranks=ranks).succeeded().out
    losses = {row["step"]: f"{row['val_loss']:.4f}" for row in runs.metrics(run, "val_loss")}
    assert (
        "The model of step 4 is in" in out and f"By step 4, validation loss went from {losses[0]} to {losses[4]}" in out
    )
    report = (run / "report.html").read_text()
    assert f"<b>{losses[4]}</b>" in report and "<th>Step 4</th>" in report and "<th>Step 8</th>" not in report
    runs.assert_identical(run / "final", runs.checkpoint(run, 4) / weights)
    assert "steps: 4 of 20" in (run / "final/README.md").read_text()

    scored = sftlib("evaluate", "--model", run, "--max-new-tokens", 0, "--precision", "fp32", "--json").succeeded()
    assert json.loads(scored.out)["loss"] == pytest.approx(runs.metrics(run, "val_loss")[2]["val_loss"], rel=1e-5)
    exported = sftlib("export", run, "--output", tmp_path / "out").succeeded()
    assert "step-000004" in exported.out and "was better" not in scored.err + exported.err


def test_a_finished_run_can_change_its_final_model(train, tmp_path):
    for final, step in (("last", 6), ("best", 4), ("last", 6)):
        train(tmp_path, *PEAKED, "--max-steps", 6, "--final", final).succeeded()
        runs.assert_identical(tmp_path / "final", runs.checkpoint(tmp_path, step) / "hf_weights")


def test_the_folder_of_a_score_hides_no_library_afterwards(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "random.py").write_text("def score(output, references): import beside_it; return beside_it.VALUE")
    (tmp_path / "beside_it.py").write_text("VALUE = 3")
    assert load_metrics([f"{tmp_path}/random.py:score"])["score"]("", []) == 3
    assert PathFinder.find_spec("random").origin == f"{sysconfig.get_path('stdlib')}/random.py"
