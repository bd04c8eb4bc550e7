"""Scored generation during training."""

import json

import pytest
import sacrebleu
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sftlib.checkpoint.metrics import Validations
from sftlib.lightning.loggers import MetricsFile
from sftlib.lightning.summary import validation_lines
from tests import runs, tiny
from tests.processes import sftlib

SCHEDULE = ("--max-steps", 4, "--eval-every", 2, "--max-new-tokens", 6)


def train(flags, run, *more, ranks=1):
    return sftlib("train", *flags, "--ckpt-folder", run, *more, ranks=ranks).succeeded()


def answers(run):
    files = sorted((run / "answers").iterdir())
    return {path.name: [json.loads(line) for line in path.read_text().splitlines()] for path in files}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return runs.tiny_run(tmp_path_factory.mktemp("inputs"), initializer_range=0.3)


@pytest.fixture(scope="module")
def whole(flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("whole") / "run"
    return run, train(flags, run, *SCHEDULE).out


def test_the_answers_are_those_of_the_exported_model(whole):
    run, out = whole
    assert list(answers(run)) == ["step-000000.jsonl", "step-000002.jsonl", "step-000004.jsonl"]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run / "final"), AutoTokenizer.from_pretrained(run / "final")
    for row, line in zip(tiny.squad_rows(2, seed=1)[:5], answers(run)["step-000004.jsonl"], strict=True):
        ids = tokenizer.encode(f"Context: {row['context']} Question: {row['question']} Answer:")
        new = model.generate(torch.tensor([ids]), max_new_tokens=6)[0, len(ids) :]
        assert line["output"] == tokenizer.decode(new).removesuffix("</s>").strip()
        assert (line["id"], line["prompt"], line["references"]) == (row["id"], row["question"], row["answers"]["text"])
    rows = runs.metrics(run, "val_loss")
    assert [list(row) for row in rows] == [["step", "val_loss", "exact_match", "f1", "questions", "cut_short"]] * 3
    assert " tokens to 5 questions" in out and "Reference" in out


def test_generation_leaves_training_untouched(flags, whole, tmp_path):
    train(flags, tmp_path, "--max-steps", 4, "--max-new-tokens", 0)
    runs.assert_identical(runs.checkpoint(tmp_path, 4), runs.checkpoint(whole[0], 4))
    assert not (tmp_path / "answers").exists() and not runs.metrics(tmp_path, "f1")


def test_a_resume_drops_later_answers_and_then_gives_them_again(flags, whole, tmp_path):
    train(flags, tmp_path, *SCHEDULE, "--save-every", 2)
    train(flags, tmp_path, *SCHEDULE, "--resume", runs.checkpoint(tmp_path, 2), "--stop-at-step", 3)
    assert list(answers(tmp_path)) == ["step-000000.jsonl", "step-000002.jsonl"]
    train(flags, elsewhere := tmp_path / "elsewhere", *SCHEDULE, "--resume", runs.checkpoint(tmp_path, 3))
    assert answers(elsewhere) == answers(whole[0])
    assert runs.metrics(elsewhere, "val_loss") == runs.metrics(whole[0], "val_loss")


@pytest.mark.parametrize(("model", "count"), [("tied", 5), ("tied", 1), ("conv", 3)])
def test_two_ranks_give_the_scores_of_one(tmp_path, model, count):
    """A fifth of the vocabulary stops a reply, so that some end at once and the ranks run unequal numbers of passes."""
    flags = runs.tiny_run(tmp_path, model, initializer_range=0.3, eos_token_id=[257, *range(0, 256, 5)])
    flags += ["--max-val", count, "--max-steps", 1, "--lr", 1e-4, "--max-new-tokens", 8]
    train(flags, tmp_path / "one")
    expected = answers(tmp_path / "one")
    lengths = {len(line["output"]) for line in expected["step-000000.jsonl"]}
    assert count == 1 or len(lengths) > 1
    for strategy in ("fsdp2", "ddp") if count == 5 else ("fsdp2",):
        train(flags, tmp_path / strategy, "--strategy", strategy, ranks=2)
        assert answers(tmp_path / strategy) == expected
        rows = runs.metrics(tmp_path / strategy, "val_loss")
        assert rows == [pytest.approx(row, rel=1e-4) for row in runs.metrics(tmp_path / "one", "val_loss")]
        assert rows[0]["questions"] == count


def test_generation_leaves_sharded_training_untouched(flags, tmp_path):
    for name, limit in (("on", 4), ("off", 0)):
        more = ("--max-steps", 2, "--eval-every", 1, "--strategy", "fsdp2", "--precision", "bf16")
        train(flags, tmp_path / name, *more, "--max-new-tokens", limit, ranks=2)
    runs.assert_identical(runs.checkpoint(tmp_path / "on", 2), runs.checkpoint(tmp_path / "off", 2))


def print_tables():
    MetricsFile.log_table = lambda _, **table: print("TABLE", json.dumps(table))


def test_pairs_get_chrf_on_an_announced_subset_that_loggers_see(tmp_path):
    rows = [{"prompt": f"Say {number}", "response": "e" * (25 + number)} for number in range(5)]
    data, run = tiny.save_rows(tmp_path / "pairs.jsonl", rows), tmp_path / "run"
    flags = ("--model", tiny.save_model(tmp_path / "model"), "--data", data, "--val-data", data, "--lr", 0.1)
    more = ("--max-steps", 3, "--ckpt-folder", run, "--set", "evaluation.questions=2", "--accelerator", "cpu")
    out = sftlib("train", *flags, *more, before=print_tables).succeeded().out
    assert "up to 48 tokens to the same 2 of 5" in out
    first, last = answers(run).values()
    assert len(first) == 2 and [line["id"] for line in first] == [line["id"] for line in last]
    outputs, references = [line["output"] for line in last], [line["references"][0] for line in last]
    assert 0 < runs.metrics(run, "chrf")[-1]["chrf"] == sacrebleu.corpus_chrf(outputs, [references]).score
    tables = [json.loads(line[6:]) for line in out.splitlines() if line.startswith("TABLE")]
    assert [(table["key"], table["step"]) for table in tables] == [("answers", 0), ("answers", 3)]
    assert [row[tables[1]["columns"].index("output")] for row in tables[1]["data"]] == outputs


def test_a_metric_that_the_data_cannot_give_is_refused_before_training(flags, tmp_path):
    flags = [*flags, "--ckpt-folder", tmp_path / "run"]
    sftlib("train", *flags, *SCHEDULE, "--best-metric", "chrf").refused("use val_loss or exact_match or f1")
    assert not (tmp_path / "run").exists()
    sftlib("train", *flags, "--best-metric", "f1", "--max-new-tokens", 0).refused("turns off")


@pytest.mark.parametrize(("metric", "best"), [("f1", 3), ("val_loss", 4)])
def test_the_best_step_is_a_trained_one_and_survives_a_resume(tmp_path, metric, best):
    scores = [(0.1, 99.0), (float("nan"), 70.0), (2.0, 60.0), (1.5, 60.0), (1.0, 50.0)]
    rows = [{"step": step, "val_loss": loss, "f1": f1, "questions": 9} for step, (loss, f1) in enumerate(scores)]
    assert Validations([], metric).best is None and validation_lines(Validations([], metric), tmp_path) == []
    assert Validations(rows, metric).best["step"] == best
    lines = validation_lines(Validations(rows, metric), tmp_path)
    changes = "loss went from 0.1000 to 1.0000, F1 went from 99.0 to 50.0"
    assert lines[0] == f"Validation {changes} (9 questions)."
    assert f"step {best}" in lines[1] and "worse than" in lines[2]
