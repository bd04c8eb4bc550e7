"""JSON replies, whole documents, a system prompt for all rows, several scores from one metric, lists of prompts."""

import json
import math
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sftlib import load_model
from sftlib.data.encoding.overlong import in_parts
from sftlib.data.encoding.turns import TurnIds
from sftlib.evaluation.comparison import as_table, differences
from sftlib.evaluation.evaluator import Evaluation
from sftlib.evaluation.scores import Prediction
from tests import runs, tiny
from tests.prepared import prepared, tokenizer
from tests.processes import run_ranks, sftlib

CPU = ["--precision", "fp32", "--accelerator", "cpu"]


@pytest.mark.parametrize(
    ("output", "valid", "match", "f1"),
    [
        ('{ "b": [2.0, {"c": true}],\n"a": "\\u0078" }', 100, 100, 100),
        ('{"a": "x", "b": [{"c": true}, 2]}', 100, 0, 100),
        ('{"a": "x", "b": [2, {"c": 1}]}', 100, 0, 200 / 3),
        ('{"a": "x", "b": ["2"], "d": null}', 100, 0, 100 / 3),
        ("{}", 100, 0, 0),
        ('{"a": "x", "b": [2, {"c": true}]} Done.', 0, 0, 0),
        ('{"a": NaN}', 0, 0, 0),
        ("[" * 100_000, 0, 0, 0),
        (None, 0, 0, 0),
    ],
    ids=range(9),
)
def test_a_json_reply_is_scored_as_json(output, valid, match, f1):
    wanted = ('{"a": "x", "b": [2, {"c": true}]}',)
    scores = Prediction(id="1", kind="pairs", prompt="", references=wanted, output=output).scores
    assert [scores[name] for name in ("json_valid", "json_match", "json_field_f1")] == pytest.approx([valid, match, f1])


def test_evaluate_gives_figures_for_each_field(tmp_path):
    wanted = [{"day": "Monday", "people": 2}, {"day": "Friday"}, {"people": 3}]
    data = tiny.save_rows(
        tmp_path / "rows.jsonl", [{"text": f"row {n}", "fields": own} for n, own in enumerate(wanted)]
    )
    said = {"1": '{"people":2,"day":"Monday"}', "2": '{"day": "Friday", "people": 1}', "3": "three"}
    (tmp_path / "said.json").write_text(json.dumps(said))
    flags = ["--data", data, "--prompt-column", "text", "--response-column", "fields", "--json"]
    scores = json.loads(sftlib("evaluate", "--predictions", tmp_path / "said.json", *flags).succeeded().out)
    assert [scores["json_valid"], scores["json_match"]] == pytest.approx([200 / 3, 100 / 3])
    assert scores["json_field_f1"] == pytest.approx((100 + 200 / 3) / 3)
    assert scores["per_field"] == {
        "day": {"precision": 100, "recall": 100, "f1": 100, "count": 2},
        "people": {"precision": 50, "recall": 50, "f1": 50, "count": 2},
    }


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1), st.integers(2, 200), st.integers(2, 40))
def test_parts_fit_and_have_each_target_once_after_the_token_before_it(has_start, length, limit):
    start, ids = [0] * has_start, list(range(1, length + 1))
    parts = in_parts(TurnIds(start, ids), limit)
    assert [token for part in parts for token in part.target] == (start + ids)[1:]
    assert all(part.length <= limit and part.target[0] == part.prompt[-1] + 1 for part in parts)


def documents(count=10):
    rng = random.Random(0)
    return ["".join(rng.choices(f"{chr(65 + n)} ", k=rng.randint(20, 900))).strip() for n in range(count)]


def learnt(dataset):
    targets = [ids[mask] for index in range(len(dataset)) for ids, mask in dataset.sequences(index)]
    return tokenizer().decode(np.concatenate(targets))


def test_long_documents_train_whole_and_are_held_out_whole():
    texts = documents()
    data = prepared([{"text": text} for text in texts], max_length=64, val_fraction=0.2)
    assert data.train.longest <= 64 and "10 read, 10 kept (the long ones in parts" in data.lines[0]
    held_out = learnt(data.val).split("</s>")[:-1]
    assert len(held_out) == 2
    assert Counter([*learnt(data.train).split("</s>")[:-1], *held_out]) == Counter(text[1:] for text in texts)


def test_a_text_file_is_one_document(tmp_path):
    for number, text in enumerate(documents()):
        (tmp_path / f"{number}.txt").write_text("\n\n".join(f"{text[:99]}{text[0] * n}" for n in range(1, 6)))
    data = prepared(str(tmp_path), val_fraction=0.2)
    letters = [set(learnt(dataset).replace("</s>", "")) - {" "} for dataset in (data.train, data.val)]
    assert list(map(len, letters)) == [8, 2]


def test_plain_text_has_a_perplexity(tmp_path):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"text": text} for text in documents()])
    flags = ["--model", tiny.save_model(tmp_path / "model"), "--data", data, "--val-fraction", 0.2, *CPU]
    sftlib("train", *flags, "--overlong", "windows", "--ckpt-folder", tmp_path / "run").succeeded()
    row = runs.metrics(tmp_path / "run", "val_loss")[-1]
    scores = json.loads(sftlib("evaluate", "--model", tmp_path / "run", *CPU, "--json").succeeded().out)
    assert scores["perplexity"] == pytest.approx(row["perplexity"]) == pytest.approx(math.exp(row["val_loss"]))


METRICS = """
def lengths(output, references):
    return {"longer": len(output) > len(references[0]), "accuracy": 0.25}
"""


def replies(folder):
    model = load_model(folder, precision="fp32", accelerator="cpu")
    prompts, tokens = ["ant", "bee and cat", "ant"], {"max_new_tokens": 5}
    listed = [model.generate(prompts, system=system, **tokens) for system in (None, "Be brief.", "")]
    return [list(map(str, own)) for own in listed], [str(model.generate(prompt, **tokens)) for prompt in prompts]


def test_a_system_prompt_goes_with_the_model_and_a_metric_gives_several_scores(tmp_path):
    (tmp_path / "scores.py").write_text(METRICS)
    rows = [{"prompt": "ant", "response": "A"}, {"prompt": "bee", "response": "B", "system": "Own."}]
    written = tiny.save_rows(tmp_path / "written.jsonl", [{"system": "Be brief."} | row for row in rows])
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    flags = ["--model", tiny.save_model(tmp_path / "model", initializer_range=0.3), *CPU, "--max-new-tokens", 3]
    flags += ["--metric", f"{tmp_path}/scores.py:lengths", "--max-steps", 2]
    given = [*flags, "--data", data, "--val-data", data, "--system", "Be brief.", "--ckpt-folder"]
    sftlib("train", *given, tmp_path / "typo", "--best-metric", "long").refused("use", "longer")
    sftlib("train", *given, tmp_path / "run", "--best-metric", "longer").succeeded()
    sftlib("train", *flags, "--data", written, "--val-data", written, "--ckpt-folder", tmp_path / "rows").succeeded()
    assert runs.metrics(tmp_path / "run") == runs.metrics(tmp_path / "rows")
    row = runs.metrics(tmp_path / "run", "val_loss")[-1]
    assert row["accuracy"] == 0.25 and "longer" in row and "lengths" not in row

    for more in ([], ["--data", data]):
        scores = sftlib("evaluate", "--model", tmp_path / "run", *more, *CPU, "--json").succeeded().out
        assert json.loads(scores)["loss"] == pytest.approx(row["val_loss"])
    (((saved, named, without), one_by_one),) = run_ranks(replies, tmp_path / "run/final").succeeded().values
    assert saved == named == one_by_one != without


def answered(rights):
    answers = [
        Prediction(id=str(n), place=str(n), kind="squad", prompt="", references=("yes",), output="yes" * int(is_right))
        for n, is_right in enumerate(rights)
    ]
    return Evaluation(None, answers)


def test_the_interval_is_that_of_the_paired_differences():
    rng = np.random.default_rng(0)
    first = rng.random(1000) < 0.5
    second = first ^ (rng.random(1000) < np.where(first, 0.02, 0.1))
    paired = 100 * (second.astype(float) - first)
    half = 1.96 * paired.std() / math.sqrt(len(paired))
    found = differences(answered(first), answered(second))["exact_match"]
    expected = {"difference": paired.mean(), "low": paired.mean() - half, "high": paired.mean() + half}
    assert found == pytest.approx(expected, abs=0.15 * half)


def test_a_score_over_few_of_the_rows_gets_no_interval():
    first = {"model": "a", "step": None, "examples": 40, "f1": 10.0, "tool_call": 0.0, "tool_call_questions": 1}
    other = first | {"model": "b", "f1": 30.0, "tool_call": 100.0}
    found = {"f1": {"difference": 20, "low": 5, "high": 35}, "tool_call": {"difference": 100, "low": 100, "high": 100}}
    *_, f1, call = as_table([first, other], [found]).splitlines()
    assert f1.endswith("+20.0 (+5.0 to +35.0)")
    assert "(n=1)" in call and call.endswith("+100.0, which on so few rows may be chance")
