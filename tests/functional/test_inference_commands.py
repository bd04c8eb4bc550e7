"""`sftlib evaluate` and `sftlib generate`, against the stock model prompted by hand."""

import io
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sftlib.cli.main import main
from sftlib.data.encoding import PromptFormat
from tests import runs, tiny
from tests.processes import sftlib

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
FAST = ("--accelerator", "cpu", "--precision", "fp32", "--threads", 1, "--max-new-tokens", 6)
ROWS = tiny.squad_rows(2, seed=1)[:5]


def stock(folder, text, **options):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(text)
    torch.manual_seed(7)
    new = model.generate(torch.tensor([ids]), max_new_tokens=6, **options)[0, len(ids) :]
    return tokenizer.decode(new).removesuffix("</s>").strip()


def without_marks(rows):
    """A random model seldom stops, and test_true_scores.py has the marks of that."""
    return [{key: value for key, value in row.items() if key != "cut_short"} for row in rows]


def squad_prompt(row):
    return f"Context: {row['context']} Question: {row['question']} Answer:"


@pytest.fixture
def lines(capsys):
    def run(command, *flags):
        capsys.readouterr()
        assert main([command, *map(str, (*FAST, *flags)), "--json"]) == 0, capsys.readouterr().err
        rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        return without_marks(rows) if command == "generate" else rows

    return run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained on plain prompts although it has a chat template, so that only the saved format gives its answers."""
    folder = tmp_path_factory.mktemp("trained")
    flags = runs.tiny_run(folder, "tied", initializer_range=0.3, chat_template=TEMPLATE)
    more = ("--prompt-style", "plain", "--max-new-tokens", 6, "--lr", 1e-3, "--ckpt-folder", folder / "run")
    sftlib("train", *flags, *more).succeeded()
    return folder / "run"


@pytest.fixture(scope="module")
def expected(run):
    return {row["id"]: stock(run / "final", squad_prompt(row)) for row in ROWS}


@pytest.mark.parametrize("part", ["", "final", "checkpoints/step-000003"])
def test_evaluate_repeats_the_last_validation(run, expected, lines, tmp_path, part):
    data, saved = ("--data", run.parent / "val.jsonl"), tmp_path / "said.json"
    (result,) = lines("evaluate", "--model", run / part, *data, "--save-predictions", saved)
    assert result["examples"] == 5
    assert result["loss"] == pytest.approx(runs.metrics(run, "val_loss")[-1]["val_loss"], rel=1e-5)
    assert json.loads(saved.read_text()) == expected


def test_a_run_is_scored_on_its_own_val_data_by_default(run, lines):
    assert lines("evaluate", "--model", run) == lines("evaluate", "--model", run, "--data", run.parent / "val.jsonl")


def test_right_answers_score_and_a_prompt_that_is_too_long_is_wrong(run, expected, lines, tmp_path):
    row = next(row for row in ROWS if any(map(str.isalnum, expected[row["id"]])))
    rows = [row | {"answers": ["other", expected[row["id"]]]}, row | {"id": "x", "context": "x" * 300, "answers": []}]
    (result,) = lines("evaluate", "--model", run, "--data", tiny.save_rows(tmp_path / "two.jsonl", rows))
    assert (result["examples"], result["too_long"], result["f1"]) == (2, 1, 50)
    assert "no_answer_f1" not in result  # no such question was run


@pytest.mark.parametrize("count", [5, 1])
def test_evaluate_on_two_ranks_equals_one(run, lines, tmp_path, count):
    flags = ("--model", run, "--data", run.parent / "val.jsonl", "--max-val", count, "--save-answers")
    (alone,) = lines("evaluate", *flags, tmp_path / "one")
    shared = sftlib("evaluate", *FAST, *flags, tmp_path / "two", "--json", ranks=2).succeeded()
    assert json.loads(shared.out) == alone | {"loss": pytest.approx(alone["loss"], rel=1e-5)}
    assert (tmp_path / "two").read_text() == (tmp_path / "one").read_text()


def test_generate_puts_a_passage_and_a_question_into_the_saved_format(run, expected, lines):
    row = ROWS[0]
    wanted = [{"text": expected[row["id"]]}]
    assert lines("generate", "--model", run, "--context", row["context"], "--prompt", row["question"]) == wanted
    assert lines("generate", "--model", run, "--prompt", squad_prompt(row)) == wanted


def test_generate_answers_data_in_order_and_samples_alike_on_two_ranks(run, expected, lines):
    flags = ("--model", run, "--data", run.parent / "val.jsonl")
    assert lines("generate", *flags) == [{"id": id, "text": text} for id, text in expected.items()]
    flags += ("--temperature", 1.5, "--seed", 7)
    shared = sftlib("generate", *FAST, *flags, "--json", ranks=2).succeeded()
    sampled = lines("generate", *flags)
    assert without_marks(map(json.loads, shared.out.splitlines())) == sampled
    assert sampled[0]["text"] == stock(run / "final", squad_prompt(ROWS[0]), do_sample=True, temperature=1.5, top_k=0)


def test_sampling_flags_reach_the_model(run, lines):
    flags = ("--top-k", 20, "--top-p", 0.9, "--repetition-penalty", 1.3, "--seed", 7)
    wanted = stock(run / "final", "ant", do_sample=True, top_k=20, top_p=0.9, repetition_penalty=1.3)
    assert lines("generate", "--model", run, "--prompt", "ant", "--raw", *flags) == [{"text": wanted}]


def test_a_saved_prompt_template_is_filled_from_flags_or_from_rows_with_no_response(tmp_path, lines):
    folder = tiny.save_model(tmp_path / "model", initializer_range=0.3)
    PromptFormat(style="plain", prompt_template="To {lang}: {src} =", kind="pairs").save(folder)
    wanted = stock(folder, "To fr: cat =")
    assert lines("generate", "--model", folder, "--prompt", "cat", "--field", "lang=fr") == [{"text": wanted}]
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"lang": "fr", "src": "cat"}])
    assert lines("generate", "--model", folder, "--data", data) == [{"id": "1", "text": wanted}]
    assert main(["generate", "--model", folder, "--prompt", "cat"]) == 2


def test_a_chat_remembers_until_it_is_told_not_to(tmp_path, lines, monkeypatch):
    folder = tiny.save_model(tmp_path, initializer_range=0.3, chat_template=TEMPLATE)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"hi\n\n{'long' * 99}\nmore\n/new\nhi\n/exit\nunread\n"))
    first = stock(folder, opening := "system: Be kind</s>user: hi</s>assistant: ")
    second = stock(folder, f"{opening}{first}</s>user: more</s>assistant: ")
    assert lines("generate", "--model", folder, "--system", "Be kind") == [{"text": t} for t in (first, second, first)]


def test_streamed_text_cannot_drive_the_terminal(tmp_path, capsys):
    model, (escape,) = tiny.model(), tiny.tokenizer().encode("\x1b")
    with torch.no_grad():
        model.model.embed_tokens.weight.fill_(1)
        model.lm_head.weight[escape] = 1
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert main(["generate", "--model", str(tmp_path), "--prompt", "a", *map(str, FAST)]) == 0
    assert capsys.readouterr().out == "\\x1b" * 6 + " [cut short]\n"


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--prompt", "a", "--data", "rows.jsonl"], "--prompt has no effect with --data"),
        (["--prompt", "a", "--temperature", "0", "--top-p", "0.5"], "greedy"),
        (["--prompt", "a", "--top-p", "2"], "at most 1"),
        (["--prompt", "a", "--field", "b=c"], "the model has none"),
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt", "a" * 300], "no room in --max-length 256"),
    ],
)
def test_generate_refuses_what_it_cannot_do(run, capsys, flags, phrase):
    assert main(["generate", "--model", str(run), *flags]) == 2
    assert phrase in capsys.readouterr().err
