"""Scores against values worked out by hand, and `sftlib evaluate --predictions`."""

import json
import subprocess
import sys

import pytest
import sacrebleu

from sftlib.cli.main import main
from sftlib.evaluation import table
from sftlib.evaluation.scores import Prediction, as_prediction, in_words, squad_scores, totals, with_counts


def answer(output, *references, kind="squad", prompt="?"):
    return Prediction(id="1", kind=kind, prompt=prompt, references=references, output=output)


@pytest.mark.parametrize(
    ("output", "references", "exact", "f1"),
    [
        ("The  U.S. Navy!", ["us navy"], 100, 100),
        ("red red fox", ["red fox jumps high"], 0, 100 * 4 / 7),  # a repeated word counts once for each match
        ("Paris", ["London", "in Paris", "near old Paris"], 0, 100 * 2 / 3),
        ("theatre", ["atre"], 0, 0),
        ("1990–91", ["199091"], 0, 0),  # only ASCII punctuation goes
        ("", ["Paris"], 0, 0),
        ("", [], 100, 100),
        ("Paris", [], 0, 0),
        ("", ["the", "Paris"], 0, 0),  # a reference with no words is dropped while another is left
        ("a", ["the"], 100, 100),
    ],
)
def test_squad_scores_follow_the_official_rules(output, references, exact, f1):
    assert squad_scores(output, references) == pytest.approx({"exact_match": exact, "f1": f1})


def test_totals_split_by_whether_there_is_an_answer_and_a_question_not_run_is_wrong():
    scores = totals([answer("big cat", "cat"), answer("dog", "dog"), answer(""), answer(None), answer("no")])
    assert scores == pytest.approx(
        {"exact_match": 40, "f1": (200 / 3 + 200) / 5, "has_answer_exact_match": 50, "has_answer_f1": 250 / 3}
        | {"no_answer_exact_match": 100 / 3, "no_answer_f1": 100 / 3}
    )
    assert totals([answer("dog", "dog")]) == {"exact_match": 100, "f1": 100}


def test_a_score_over_some_of_the_questions_has_its_own_count():
    scores = with_counts([answer("dog", "dog"), answer("no"), answer("cat", "cat", kind="pairs")])
    assert (scores["questions"], scores["f1_questions"], scores["chrf_questions"]) == (3, 2, 1)
    assert in_words(scores) == (
        "exact match 66.7, F1 50.0 (n=2), chrF 100.0 (n=1); "
        "F1 100.0 (n=1) with an answer, 0.0 (n=1) without (3 questions)"
    )


def test_other_replies_match_as_written_and_get_corpus_chrf():
    outputs, references = ["-1", "Bonjour le monde ", "le chat dort"], ["1", "Bonjour le monde", "un chat dort ici"]
    scores = totals([answer(*pair, kind="pairs") for pair in zip(outputs, references, strict=True)])
    assert scores == pytest.approx({"exact_match": 100 / 3, "chrf": sacrebleu.corpus_chrf(outputs, [references]).score})


def test_the_word_that_declines_a_question_is_the_empty_prediction():
    assert as_prediction("Unanswerable.", "squad", []) == as_prediction("unanswerable", "squad", ["cat"]) == ""
    assert as_prediction("unanswerable", "squad", ["unanswerable"]) == "unanswerable"
    assert as_prediction("unanswerable", "pairs", ["cat"]) == "unanswerable"


def test_the_table_shows_markup_and_escapes_as_text():
    text = table.render([answer("\x1b[2J:cat:", "[/b]", prompt="[red]hi\ud800")], 3)
    assert "\x1b" not in text
    assert text.splitlines()[1].split() == ["[red]hi\\ud800", "[/b]", "\\x1b[2J:cat:", "0"]


def files(folder, predictions, ids=(1, 2, 3)):
    answers = [["big cat"], [], []]
    rows = [
        {"id": id, "context": "big cat", "question": "?", "answers": texts}
        for id, texts in zip(ids, answers, strict=True)
    ]
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "said.json").write_text(predictions)
    return ["evaluate", "--data", str(folder / "data.jsonl"), "--predictions", str(folder / "said.json"), "--json"]


def test_predictions_are_scored_without_torch_and_a_missing_one_is_wrong(tmp_path):
    code = "import sys; from sftlib.cli.main import main; assert main() == 0; assert 'torch' not in sys.modules"
    arguments = files(tmp_path, '{"1": "cat", "2": "", "other": "x"}')
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    result = json.loads(done.stdout)
    assert (result["examples"], result["missing"], result["no_answer_f1"]) == (3, 1, 50)
    assert result["f1"] == pytest.approx((200 / 3 + 100) / 3)
    assert "lacks 1 of 3 ids" in done.stderr


@pytest.mark.parametrize(
    ("predictions", "ids", "flags", "phrase"),
    [
        ("{", (1, 2, 3), [], "is not JSON"),
        ("[]", (1, 2, 3), [], "holds a list"),
        ('{"1": null}', (1, 2, 3), [], "has null for '1'"),
        ('{"9": ""}', (1, 2, 3), [], "none of the data's ids"),
        ('{"1": ""}', (1, 1, 3), [], "2 examples have the id '1'"),
        ('{"1": ""}', (1, 2, 3), ["--model", "some"], "--model has no effect"),
        ('{"1": ""}', (1, 2, 3), ["--save-answers", "no/such/folder"], "cannot be written"),
    ],
)
def test_predictions_that_cannot_be_scored_are_refused(tmp_path, capsys, predictions, ids, flags, phrase):
    assert main([*files(tmp_path, predictions, ids), *flags]) == 2
    assert phrase in capsys.readouterr().err


def test_a_source_with_no_answers_is_said_to_have_no_scores():
    assert in_words({"questions": 2, "too_long": 2}) == "no scores (0 of 2 questions answered)"
