"""A run trains on every row or stops, validates on unseen rows, and takes from its rows only what all of them share."""

import json
import re
from collections import Counter

import pytest

from tests import chats, runs, tiny
from tests.processes import printed_commands, sftlib

CPU = ["--accelerator", "cpu", "--threads", 1, "--precision", "fp32", "--max-new-tokens", 0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), chat_template=chats.CHATML, max_position_embeddings=8192)


def pairs(numbers, **more):
    return [{"prompt": f"ask {n}", "response": f"say {n}"} | more for n in numbers]


def trained(*arguments):
    """The ids of each example that a `sftlib data` command would train on."""
    lines = sftlib(*arguments, "--json").succeeded().out.splitlines()
    return [json.loads(line)["sequences"][0]["input_ids"] for line in lines]


def validated(*arguments):
    return int(re.search(r"Validation: (\d+) example", sftlib(*arguments).succeeded().out)[1])


def test_by_default_a_row_may_use_all_the_models_positions(tmp_path, model):
    rows = [*pairs(range(30)), {"prompt": "long", "response": "x" * 5000}]
    train = trained("data", "--data", tiny.save_rows(tmp_path / "rows.jsonl", rows), "--model", model)
    assert len(train) == 31 and len(train[-1]) > 5000


@pytest.mark.parametrize(
    ("length", "flags", "examples"), [(9000, [], [31, 30]), (500, ["--max-length", 128], [31, 31, 30])]
)
def test_one_row_that_cannot_fit_stops_the_run_with_commands_that_work(tmp_path, model, length, flags, examples):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [*pairs(range(30)), {"prompt": "long", "response": "x" * length}])
    refusal = sftlib("data", "--data", data, "--model", model, *flags)
    refusal.refused("1 of 31 training examples", "rows.jsonl, line 31")
    assert [len(trained(*command)) for command in printed_commands(refusal)] == examples


def test_truncating_says_how_many_tokens_it_cuts(tmp_path, model):
    data = tiny.save_rows(tmp_path / "rows.jsonl", pairs(range(3), response="x" * 500))
    whole = sum(map(len, trained("data", "--data", data, "--model", model)))
    out = (
        sftlib("data", "--data", data, "--model", model, "--max-length", 128, "--overlong", "truncate").succeeded().out
    )
    assert f"3 truncated, by {whole - 3 * 128:,} tokens in all" in out


@pytest.mark.parametrize(
    ("flag", "values"), [("--split", ["train", "test"]), ("--prompt-template", ["Q: {prompt}", "Ask: {prompt}"])]
)
def test_a_flag_with_two_values_is_refused_with_a_command_for_each(tmp_path, model, flag, values):
    tiny.save_rows(tmp_path / "train.jsonl", pairs(range(4)))
    tiny.save_rows(tmp_path / "test.jsonl", pairs(range(4, 6)))
    refusal = sftlib("data", "--data", tmp_path, "--model", model, flag, values[0], f"{flag}={values[1]}")
    refusal.refused(f"{flag} is given 2 times")
    first, second = (trained(*command) for command in printed_commands(refusal))
    assert first != second


def test_a_second_model_is_refused_and_the_same_value_twice_is_not(tmp_path, model):
    data = tiny.save_rows(tmp_path / "rows.jsonl", pairs(range(4)))
    other = tiny.save_model(tmp_path / "other")
    sftlib("generate", "--model", model, f"--model={other}", "--data", data).refused("--model is given 2 times")
    sftlib("data", "--data", data, "--model", model, f"--model={model}").succeeded()


def test_validation_leaves_out_the_rows_that_are_trained_on(tmp_path, model):
    train = tiny.save_rows(tmp_path / "a.jsonl", pairs(range(10)))
    mixed = tiny.save_rows(tmp_path / "b.jsonl", pairs(range(5, 15)))
    unseen = tiny.save_rows(tmp_path / "c.jsonl", pairs(range(10, 15)))
    losses = []
    for number, val in enumerate([mixed, unseen]):
        run = tmp_path / f"run-{number}"
        out = sftlib("train", "--model", model, "--data", train, "--val-data", val, *CPU, "--ckpt-folder", run)
        assert ("left out, as they are trained on too: 5 examples" in out.succeeded().out) == (val == mixed)
        losses.append(runs.metrics(run, "val_loss")[-1]["val_loss"])
    assert losses[0] == losses[1]


def test_another_question_on_a_trained_passage_is_unseen(tmp_path, model):
    rows = tiny.squad_rows(2)
    train, val = tiny.save_rows(tmp_path / "a.jsonl", rows[:4]), tiny.save_rows(tmp_path / "b.jsonl", rows[3:])
    assert validated("data", "--data", train, "--val-data", val, "--model", model) == 2


def test_a_copy_of_the_training_data_is_refused_and_the_source_itself_is_scored(tmp_path, model):
    train, copy = (tiny.save_rows(tmp_path / name, pairs(range(20))) for name in ("a.jsonl", "b.jsonl"))
    refusal = sftlib("data", "--data", train, "--val-data", copy, "--model", model)
    refusal.refused("every validation example is trained on too")
    assert [validated(*command) for command in printed_commands(refusal)] == [2, 20]


def test_a_date_in_the_system_prompt_does_not_put_one_question_on_both_sides(tmp_path, model):
    days = ["Monday 3 March 2025, 9:15 AM", "2025-04-01T10:00:00Z", "Fri, 12 Dec 2025", "Mittwoch, 1. Mai 2024"]
    stamps = [f"Today is {day}." for day in days]
    rows = [row | {"system": stamp} for stamp in stamps for row in pairs(range(20))]
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    train = trained("data", "--data", data, "--model", model, "--val-fraction", 0.25)
    questions = Counter(re.search(r"ask \d+", tiny.tokenizer().decode(ids))[0] for ids in train)
    assert list(questions.values()) == [len(days)] * 15


@pytest.mark.parametrize(("last", "saved"), [("Be brief.", "Be brief."), ("Be kind.", None)])
def test_the_saved_system_prompt_is_one_that_every_row_has(tmp_path, model, last, saved):
    data = tiny.save_rows(tmp_path / "a.jsonl", pairs(range(1500), system="Be brief.") + pairs([1500], system=last))
    sftlib(
        "train", "--model", model, "--data", data, *CPU, "--max-steps", 1, "--ckpt-folder", tmp_path / "run"
    ).succeeded()
    assert json.loads((tmp_path / "run/final/prompt_format.json").read_text()).get("system") == saved


def test_evaluate_passes_over_the_fields_that_its_run_did(tmp_path, model):
    train, val = (
        tiny.save_rows(tmp_path / name, pairs(numbers, document="It is about a boat.") + pairs([extra], weight=0))
        for name, numbers, extra in [("a.jsonl", range(4), 50), ("b.jsonl", range(4, 8), 51)]
    )
    ignoring = ["--ignore-field", "document", "--ignore-field", "weight", "--ckpt-folder", tmp_path / "run"]
    sftlib("train", "--model", model, "--data", train, "--val-data", val, *CPU, *ignoring).succeeded()
    scores = sftlib("evaluate", "--model", tmp_path / "run", "--data", val, *CPU, "--json").succeeded()
    assert json.loads(scores.out)["loss"] == pytest.approx(runs.metrics(tmp_path / "run", "val_loss")[-1]["val_loss"])
