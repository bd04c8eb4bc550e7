"""A closed set of replies is found, saved and scored by each label's exact probability."""

import csv
import json
import random
import re
from functools import partial

import pytest
import torch

from sftlib import load_model
from sftlib.data.corpus.labels import found_labels
from sftlib.errors import InputError
from tests import reference, runs, tiny
from tests.functional.test_sharing import hybrid
from tests.prepared import prepared
from tests.processes import run_ranks, sftlib

LABELS = ["card", "card lost", "card late", "top up", "top up failed", "fee", "=rate", "pin", "pin blocked", "refund"]
PROMPTS = ["13up", "a long prompt " * 12 + "ee"]
CPU = ["--precision", "fp32", "--accelerator", "cpu"]


def rows(count, seed=0):
    rng = random.Random(seed)
    return [
        {"text": f"{seed}{n}{LABELS[n % 10][-2:]}"[: rng.randint(4, 9)], "intent": LABELS[n % 10]} for n in range(count)
    ]


def save_csv(path, table):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(table[0]))
        writer.writeheader()
        writer.writerows(table)
    return path


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def alone(folder, prompts, labels):
    """Each prompt's probabilities, from the stock model on each label by itself."""
    model, encode, found = reference.load(folder), partial(tiny.tokenizer().encode, add_special_tokens=False), []
    for prompt in prompts:
        sums = []
        for label in labels:
            ids = encode(f"{prompt} {label}</s>")
            targets = len(ids) - len(encode(prompt))
            with torch.no_grad():
                sums.append(-targets * reference.plain_loss(model, [reference.sequence(ids, targets)]))
        found.append(dict(zip(labels, torch.stack(sums).softmax(0).tolist(), strict=True)))
    return found


def likeliest(probabilities):
    return max(probabilities, key=probabilities.get)


def macro_f1(wanted, said):
    pairs, each = list(zip(wanted, said, strict=True)), []
    for label in {*wanted, *said}:
        right = pairs.count((label, label))
        each.append(2 * right / (wanted.count(label) + said.count(label)))
    return 100 * sum(each) / len(each)


def train(folder, model, *more, ranks=1):
    flags = ["--model", model, "--data", save_csv(folder / "train.csv", rows(60)), "--prompt-column", "text"]
    flags += ["--response-column", "intent", "--val-data", save_csv(folder / "test.csv", rows(20, seed=1)), *CPU]
    flags += ["--lr", 2e-2, "--max-steps", 30, "--ckpt-folder", folder / "run"]
    return sftlib("train", *flags, *more, ranks=ranks).succeeded()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    out = train(folder, tiny.save_model(folder / "model")).out
    assert "Labels: 10, saved with the model" in out and "Best by accuracy" in out
    return folder


def check_scores(scores, folder):
    wanted = [row["intent"] for row in rows(20, seed=1)]
    said = list(map(likeliest, alone(folder / "run/final", [row["text"] for row in rows(20, seed=1)], LABELS)))
    assert scores["accuracy"] == pytest.approx(5 * sum(map(str.__eq__, wanted, said)))
    assert scores["macro_f1"] == pytest.approx(macro_f1(wanted, said))
    return wanted, said


def test_training_and_evaluate_score_the_likeliest_label(tuned):
    scores = json.loads(sftlib("evaluate", "--model", tuned / "run", *CPU, "--json").succeeded().out)
    wanted, said = check_scores(scores, tuned)
    check_scores(runs.metrics(tuned / "run", "val_loss")[-1], tuned)
    assert len(set(said)) > 1 and scores["accuracy"] < 100
    for label, own in scores["per_label"].items():
        right = list(zip(wanted, said, strict=True)).count((label, label))
        assert own["recall"] == pytest.approx(50 * right) and own["precision"] * said.count(label) == pytest.approx(
            100 * right
        )
    commonest = scores["confusions"][0]
    assert commonest["count"] == list(zip(wanted, said, strict=True)).count(
        (commonest["reference"], commonest["predicted"])
    )
    report = (tuned / "run/report.html").read_text()
    assert f'">{commonest["reference"]}</td><td class="text">{commonest["predicted"]}</td><td>' in report
    worst = json.loads((tuned / "run/worst-rows.jsonl").read_text().splitlines()[0])["rows"][0]
    row = rows(60)[int(worst["place"].rpartition(" ")[2]) - 2]
    assert (worst["prompt"], worst["reply"]) == (row["text"], row["intent"])


def classified(folder, prompts, labels, options):
    model = load_model(folder, precision="fp32", accelerator="cpu", **options)
    return [model.classify(prompt, labels=labels) for prompt in prompts]


@pytest.mark.parametrize(("kind", "options"), [("tuned", {}), ("tuned", {"micro_batch_tokens": 40}), ("hybrid", {})])
def test_classify_gives_the_stock_models_probabilities(tuned, tmp_path, kind, options):
    folder, labels = (tuned / "run/final", None) if kind == "tuned" else (hybrid(tmp_path), ["ab", "ac", "b", "ba"])
    (found,) = run_ranks(classified, folder, PROMPTS, labels, options).succeeded().values
    for ours, theirs in zip(found, alone(folder, PROMPTS, labels or LABELS), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-7) and list(ours.values()) == sorted(ours.values())[::-1]


def validated_probabilities(folder, model):
    from tests.fitting import fit

    settings = {"prompt_column": "text", "response_column": "intent", "val_data": rows(20, seed=1), "max_steps": 20}
    module, _ = fit(model, rows(60), "fsdp2", {"lr": 2e-2}, settings)
    module.save_pretrained(folder / "run/final-2")
    return [load_model(module).classify(prompt) for prompt in PROMPTS], module.last_metrics


def test_two_fsdp2_ranks_give_the_same(tmp_path):
    outcome = run_ranks(validated_probabilities, tmp_path, tiny.save_model(tmp_path / "model"), ranks=2).succeeded()
    (tmp_path / "run/final-2").rename(tmp_path / "run/final")
    for found, scores in outcome.values:
        check_scores(scores, tmp_path)
        for ours, theirs in zip(found, alone(tmp_path / "run/final", PROMPTS, LABELS), strict=True):
            assert ours == pytest.approx(theirs, abs=1e-5)


NEW = [
    {"id": "007", "text": f"2{n}up", "note": note} for n, note in enumerate(["", "=1+1", "-5", 'a,"b"\nc', "#N/A"] * 3)
]


def predict(tuned, data, output, *more, **options):
    return sftlib("generate", "--model", tuned / "run", "--data", data, "--output", output, *CPU, *more, **options)


@pytest.mark.parametrize("ranks", [1, 2])
def test_generate_gives_each_row_back_with_its_label_and_probability(tuned, tmp_path, ranks):
    predict(tuned, save_csv(tmp_path / "new.csv", NEW), tmp_path / "out.csv", ranks=ranks).succeeded()
    expected = alone(tuned / "run/final", [row["text"] for row in NEW], LABELS)
    for found, row, theirs in zip(read_csv(tmp_path / "out.csv"), NEW, expected, strict=True):
        assert float(found.pop("probability")) == pytest.approx(max(theirs.values()), abs=1e-4)
        as_text = {
            name: "'" * value.startswith("=") + value
            for name, value in (row | {"prediction": likeliest(theirs)}).items()
        }
        assert found == as_text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new.csv", "out.csv"]


def die_in_the_third_chunk():
    import os

    from sftlib.cli import predictions

    def add(self, rows):
        if self.done == 8:
            with self.path.open("a") as file:
                file.write('{"id": "half a ro')
            os._exit(9)
        real(self, rows)

    predictions.EXAMPLES_PER_RANK, real = 4, predictions.PredictionFile.add
    predictions.PredictionFile.add = add


def test_a_killed_job_keeps_its_rows_and_goes_on_but_no_other_job_takes_them(tuned, tmp_path):
    data = tiny.save_rows(tmp_path / "new.jsonl", [row | {"more": {"n": [1]}} for row in NEW])
    free, out = ["--labels", "none", "--max-new-tokens", 20], tmp_path / "out.jsonl"
    predict(tuned, data, tmp_path / "whole.jsonl", *free).succeeded()
    assert predict(tuned, data, out, *free, before=die_in_the_third_chunk).statuses == [9]
    predict(tuned, data, out).refused("8 rows of a stopped job")
    assert "after the 8 rows" in predict(tuned, data, out, *free).succeeded().err
    assert out.read_text() == (tmp_path / "whole.jsonl").read_text()
    assert list(json.loads(out.read_text().splitlines()[1]).items())[:-1] == [*NEW[1].items(), ("more", {"n": [1]})]


def test_no_file_is_replaced_and_a_bad_row_stops_before_any_is_written(tuned, tmp_path):
    data, out = save_csv(tmp_path / "new.csv", [NEW[0], NEW[1] | {"text": ""}, NEW[2]]), tmp_path / "out.csv"
    predict(tuned, data, data).refused("would replace a file of the data")
    predict(tuned, data, out).refused("new.csv, line 3")
    assert not out.exists()
    predict(tuned, data, save_csv(tmp_path / "own.csv", NEW), "--on-bad-row", "skip").refused("own.csv exists")
    predict(tuned, data, out, "--on-bad-row", "skip").succeeded()
    assert [bool(row["prediction"]) for row in read_csv(out)] == [True, False, True]
    predict(tuned, out, tmp_path / "again.csv", "--on-bad-row", "skip").refused("already")
    corrected = save_csv(out, [row | {"prediction": "fee"} for row in read_csv(out)]).read_text()
    predict(tuned, data, out, "--on-bad-row", "skip").refused("out.csv exists")
    assert out.read_text() == corrected


def test_plain_text_is_a_prompt_to_a_model_that_was_tuned_on_replies(tuned, tmp_path):
    (tmp_path / "new.txt").write_text("\n\n".join(PROMPTS))
    predict(tuned, tmp_path / "new.txt", tmp_path / "out.csv").succeeded()
    expected = [max(found.values()) for found in alone(tuned / "run/final", PROMPTS, LABELS)]
    assert [float(row["probability"]) for row in read_csv(tmp_path / "out.csv")] == pytest.approx(expected, abs=1e-4)


def test_a_later_model_keeps_to_the_first_ones_columns_and_an_unknown_label_is_named(tuned, tmp_path):
    other = [{"question": row["text"], "intent": row["intent"]} for row in rows(20)]
    flags = ["--data", save_csv(tmp_path / "other.csv", other), "--prompt-column", "question", *CPU]
    flags += ["--response-column", "intent", "--max-steps", 1, "--ckpt-folder", tmp_path / "run"]
    sftlib("train", "--model", tuned / "model", *flags, "--labels", "none").succeeded()
    data = save_csv(tmp_path / "test.csv", [*other * 2, {"question": "what", "intent": "new"}])
    models = [f"--model={tmp_path / 'run'}", f"--model={tuned / 'run'}"]
    assert "41 examples" in sftlib("evaluate", *models, "--data", data, *CPU).succeeded().out
    second = sftlib("evaluate", models[1], "--data", data, "--prompt-column", "question", *CPU).succeeded()
    assert "the reference of 1 row, such as 'new'" in second.err


def test_a_base_and_a_run_are_compared_on_the_runs_rows(tuned):
    models = [f"--model={tuned / 'model'}", f"--model={tuned / 'run'}", f"--model={tuned / 'run/final'}"]
    found = json.loads(sftlib("evaluate", *models, *CPU, "--json").succeeded().out)
    first, *_, last = runs.metrics(tuned / "run", "val_loss")
    assert [own["loss"] for own in found["models"]] == pytest.approx([first["val_loss"], *[last["val_loss"]] * 2])
    for name in ("accuracy", "macro_f1", "loss", "chrf"):
        own = found["differences"][0][name]
        assert own["difference"] == pytest.approx(found["models"][1][name] - found["models"][0][name], abs=1e-6)
        assert own["low"] < own["difference"] < own["high"]
    assert found["differences"][0]["loss"]["high"] < 0
    same = sftlib("evaluate", *models[1:], *CPU, "--data", tuned / "test.csv").succeeded().out
    assert re.search(r"^accuracy +(\S+) +\1 +none$", same, re.MULTILINE)


@pytest.mark.parametrize("answer", ["B", "a cork"])
def test_rows_with_choices_are_scored_and_answered_among_their_own(tmp_path, answer):
    asked = [{"question": f"Which {n}?", "choices": ["a brick", "a cork", f"{n} coins"][: 2 + n % 2]} for n in range(6)]
    data = tiny.save_rows(tmp_path / "rows.jsonl", [row | {"answer": answer} for row in asked])
    flags = ["--model", tiny.save_model(tmp_path / "model"), "--data", data, "--val-data", data, *CPU]
    sftlib("train", *flags, "--lr", 1e-4, "--ckpt-folder", tmp_path / "run").succeeded()
    predict(tmp_path, tiny.save_rows(tmp_path / "new.jsonl", asked), tmp_path / "out.csv").succeeded()
    right = 0
    for row, found in zip(asked, read_csv(tmp_path / "out.csv"), strict=True):
        listed = dict(zip("ABC", row["choices"], strict=False))
        prompt = " ".join([row["question"], *(f"({letter}) {text}" for letter, text in listed.items())])
        (theirs,) = alone(tmp_path / "run/final", [prompt], list(listed if answer == "B" else listed.values()))
        assert found["prediction"] == likeliest(theirs)
        assert float(found["probability"]) == pytest.approx(max(theirs.values()), abs=1e-4)
        right += likeliest(theirs) == answer
    assert runs.metrics(tmp_path / "run", "val_loss")[-1]["accuracy"] == pytest.approx(100 * right / 6)


def pairs(replies):
    return [{"prompt": f"row {number}", "response": reply} for number, reply in enumerate(replies)]


@pytest.mark.parametrize(
    ("data", "labels"),
    [
        (pairs(["yes", "no ", "no"] * 2), ("no", "yes")),
        (pairs(["yes", "no"] * 20 + ["rare"]), ("no", "rare", "yes")),
        (pairs(["yes", "no"] * 20 + [str(n) for n in range(5)]), ()),
        (pairs(map(str, range(10))) * 5, ()),
        (pairs(["yes", "no " * 40] * 9), ()),
        (pairs(["yes"] * 9), ()),
        (pairs(["yes</s>", "no</s>"] * 3), ("no", "yes")),
    ],
)
def test_labels_are_found_only_where_a_few_short_replies_repeat(data, labels):
    assert found_labels(prepared(data).pool) == labels


def test_a_path_may_start_at_home_where_no_shell_has_expanded_it(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    predict(tuned, save_csv(tmp_path / "new.csv", NEW), "~/out.csv").succeeded()
    assert len(read_csv(tmp_path / "out.csv")) == len(NEW)


def test_named_labels_must_cover_the_training_rows(tmp_path, monkeypatch):
    from sftlib.data.corpus.labels import training_labels

    (tmp_path / "labels.txt").write_text("\ufeffyes\r\nno\r\n\r\nmaybe\r\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert training_labels("~/labels.txt", prepared(pairs(["yes"])).pool) == ("yes", "no", "maybe")
    with pytest.raises(InputError, match="'Yes' is none of the --labels"):
        training_labels(("yes", "no"), prepared(pairs(["no", "Yes"])).pool)
