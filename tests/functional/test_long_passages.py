"""Passages past --max-length: answers from windows, and no score where nothing was generated."""

import json
import random
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sftlib as library
from tests import chats, runs, tiny
from tests.functional.test_inference_commands import FAST
from tests.processes import sftlib
from tests.unit.test_windows import squad

LIMIT = 120


def long_rows(seed, words=80):
    rng = random.Random(seed)
    context = " ".join("".join(rng.choices("abcdefgh", k=4)) for _ in range(words))
    return [
        {"id": f"{seed}-{n}", "context": context, "question": f"Q{n}?", "answers": [context.split()[n * 25]]}
        for n in range(3)
    ]


def likeliest(folder, row):
    """The stock model's greedy reply in each window, and of those the one with the highest probability."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    example = squad("", row["context"], row["question"])
    replies = []
    for ids in chats.encoder(max_length=LIMIT, overlong="windows").prompts(example):
        made = model.generate(torch.tensor([ids]), max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
        score = float(model.compute_transition_scores(made.sequences, made.logits, normalize_logits=True).sum())
        text = tokenizer.decode(made.sequences[0, len(ids) :]).removesuffix("</s>").strip()
        replies.append((text not in ("", "unanswerable"), score, text))
    assert len({text for _, _, text in replies}) > 1
    return max(replies)[2]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    flags = runs.tiny_run(folder, "tied", initializer_range=0.3)
    tiny.save_rows(folder / "train.jsonl", long_rows(0))
    tiny.save_rows(folder / "val.jsonl", long_rows(1))
    more = ("--overlong", "windows", "--max-length", LIMIT, "--lr", 1e-4, "--ckpt-folder", folder / "run")
    sftlib("train", *flags, *FAST, *more).succeeded()
    return folder / "run"


@pytest.fixture(scope="module")
def expected(run):
    return {row["id"]: likeliest(run / "final", row) for row in long_rows(1)}


def test_validation_gives_the_likeliest_answer_of_all_windows(run, expected):
    lines = [json.loads(line) for line in (run / "answers/step-000001.jsonl").read_text().splitlines()]
    assert {line["id"]: line["output"] for line in lines} == expected
    assert "overlapping windows" in (run / "final/README.md").read_text()


@pytest.mark.parametrize("ranks", [1, 2])
def test_evaluate_reads_in_the_windows_that_were_saved_with_the_model(run, expected, tmp_path, ranks):
    flags = ("--model", run / "final", "--data", run.parent / "val.jsonl", "--save-predictions", tmp_path / "said.json")
    outcome = sftlib("evaluate", *FAST, *flags, "--json", ranks=ranks).succeeded()
    assert json.loads((tmp_path / "said.json").read_text()) == expected and json.loads(outcome.out)["too_long"] == 0


def test_generate_takes_a_passage_from_a_file_or_from_rows(run, expected, tmp_path):
    row, flags = long_rows(1)[0], [*FAST, "--model", run / "final", "--json"]
    (tmp_path / "paper.txt").write_text("\ufeff" + row["context"] + "\n")
    out = sftlib("generate", *flags, "--prompt", row["question"], "--context-file", tmp_path / "paper.txt").out
    assert json.loads(out)["text"] == expected[row["id"]]
    lines = map(json.loads, sftlib("generate", *flags, "--data", run.parent / "val.jsonl").out.splitlines())
    assert {line["id"]: line["text"] for line in lines} == expected
    model = library.load_model(str(run), accelerator="cpu", precision="fp32")
    assert model.generate(row["question"], context=tmp_path / "paper.txt", max_new_tokens=6) == expected[row["id"]]


@pytest.mark.parametrize(
    ("content", "phrase"), [(None, "paper.txt"), (b"", "is empty"), (b"%PDF-1.7\n\xe2\xe3\xcf\xd3", "not a text file")]
)
def test_a_passage_that_cannot_be_read_is_named(run, tmp_path, content, phrase):
    if content is not None:
        (tmp_path / "paper.txt").write_bytes(content)
    sftlib("generate", "--model", run, "--prompt", "Q?", "--context-file", tmp_path / "paper.txt").refused(phrase)


def test_windows_are_refused_for_data_with_no_passages(tmp_path):
    data = tiny.save_rows(tmp_path / "pairs.jsonl", [{"prompt": "a", "response": "b"}])
    flags = ("--model", tiny.save_model(tmp_path / "model"), "--data", data, "--overlong", "windows")
    sftlib("data", *flags).refused("--overlong windows is for plain text, and for questions on a passage")


def train_with(folder, val_rows, *more):
    flags = runs.tiny_run(folder, "tied")
    tiny.save_rows(folder / "val.jsonl", val_rows)
    return sftlib("train", *flags, *FAST, "--ckpt-folder", folder / "run", *more)


def advised_lengths(text):
    return [int(length) for length in re.findall(r"(?<!room in )--max-length (\d+)", text)]


def test_a_run_whose_prompts_are_all_too_long_has_no_scores(tmp_path):
    outcome = train_with(tmp_path, long_rows(1), "--overlong", "truncate").succeeded()
    said = outcome.out + outcome.err
    assert "there are no scores; use --overlong windows" in said and "Best by loss" in said and "F1" not in said
    assert all(length <= 256 for length in advised_lengths(said))
    assert [(row["too_long"], "f1" in row) for row in runs.metrics(tmp_path / "run", "val_loss")] == [(3, False)] * 2
    card = (tmp_path / "run/final/README.md").read_text()
    assert "F1" not in card and "f1" not in card and "too long to run, so there are no scores" in card


def test_a_best_metric_that_cannot_be_measured_is_refused_before_training(tmp_path):
    train_with(tmp_path, long_rows(1), "--overlong", "truncate", "--best-metric", "f1").refused("cannot be measured")
    assert not runs.has_trained(tmp_path / "run")


def test_the_count_stands_beside_every_score_if_some_prompts_are_too_long(tmp_path):
    out = train_with(tmp_path, [*tiny.squad_rows(1, seed=1), *long_rows(1)], "--overlong", "truncate").succeeded().out
    again = shutil.copytree(tmp_path / "run", tmp_path / "again")
    table = sftlib("report", tmp_path / "run", again, "--output", tmp_path / "page.html").succeeded().out
    assert table.count("(3 of 6 questions answered)") == 6  # each run's exact match, F1 and best
    card = (tmp_path / "run/final/README.md").read_text()
    with_scores = [line for line in out.splitlines() if "F1" in line and re.match(r"\s*(Validation|Best)", line)]
    assert len(with_scores) == 4
    assert all("(3 of 6 questions answered)" in text for text in (*with_scores, card))
    assert "(3 of 6 questions answered)" in (tmp_path / "page.html").read_text()


def test_a_source_has_its_own_count(tmp_path):
    some = tiny.save_rows(tmp_path / "some.jsonl", [*tiny.squad_rows(1, seed=2), *long_rows(1)])
    flags = ("--val-data", some, "--overlong", "truncate")
    out = train_with(tmp_path, tiny.squad_rows(1, seed=1), *flags).succeeded().out
    lines = [line for line in out.splitlines() if line.strip().startswith("some: ") and "F1" in line]
    assert len(lines) == 3 and all("(3 of 6 questions answered)" in line for line in lines)


def test_python_can_read_in_windows_with_any_model(run):
    row, folder = long_rows(1)[0], run.parent / "model"
    model = library.load_model(folder, accelerator="cpu", precision="fp32", overlong="windows", max_length=LIMIT)
    assert model.generate(row["question"], context=row["context"], max_new_tokens=6) == likeliest(folder, row)
    assert model.evaluate([row], max_new_tokens=6)["too_long"] == 0


@pytest.mark.parametrize("command", ["data", "evaluate", "generate"])
def test_no_advice_goes_past_the_models_limit(tmp_path, command):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [*long_rows(0), *long_rows(1, words=51)[:1]])
    outcome = sftlib(command, "--model", tiny.save_model(tmp_path / "model"), "--data", data, "--max-length", 100)
    assert "--overlong windows" in outcome.err
    assert all(length <= 256 for length in advised_lengths(outcome.out + outcome.err))
