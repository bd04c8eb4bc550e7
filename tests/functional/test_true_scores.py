"""A score means what it says: over which rows, of which model, by which rules, and whether an answer was cut."""

import functools
import json
import os
import shutil
from pathlib import Path

import pytest
import sacrebleu
import torch
from transformers import AutoModelForCausalLM

from sftlib import load_model
from tests import runs, tiny
from tests.processes import printed_commands, sftlib

INPUTS = Path(__file__).parents[1] / "fixtures/inputs"
FAST = ("--accelerator", "cpu", "--precision", "fp32", "--threads", 1)
TEMPLATE = (
    "{{ mood }}{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}


def counting_model(folder, text, positions=256):
    """A real model that, after a prompt which ends in "?", writes a space, then `text`, and stops.

    Its blocks add nothing, so a token's successor is a table, and no byte may come twice in `text`.
    """
    model, tokenizer = tiny.model(hidden_size=tiny.VOCABULARY + 1, max_position_embeddings=positions), tiny.tokenizer()
    chain = tokenizer.encode(f"? {text}</s>")
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(tiny.VOCABULARY, tiny.VOCABULARY + 1))
        model.lm_head.weight.zero_()
        model.lm_head.weight[chain[1:], chain[:-1]] = 1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def pairs(path, replies, start="Row"):
    return tiny.save_rows(path, [{"prompt": f"{start} {n}?", "response": reply} for n, reply in enumerate(replies)])


def evaluate(model, *flags, before=None):
    return json.loads(sftlib("evaluate", "--model", model, *FAST, *flags, "--json", before=before).succeeded().out)


def train(model, run, *flags, before=None):
    flags = ("--model", model, *FAST, "--ckpt-folder", run, "--max-steps", 1, "--lr", 0, *flags)
    return sftlib("train", *flags, before=before).succeeded()


def stock_loss(folder, prompt_and_reply):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer()
    losses = []
    for prompt, reply in prompt_and_reply:
        ids, targets = torch.tensor(tokenizer.encode(prompt + reply)), len(tokenizer.encode(reply))
        losses += torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")[
            -targets:
        ].tolist()
    return pytest.approx(sum(losses) / len(losses), rel=1e-5)


def script(reply):
    """Every answer is `reply`, cut at the limit that it is asked for with. A tiny model cannot write a long one."""
    from sftlib.generation.decoders import Reply
    from sftlib.generation.generator import Generator

    tokens = tiny.tokenizer().encode(f"{reply}</s>")
    Generator.answers = lambda _, questions, limit: [Reply(ids, limit, (), tokens[:limit]) for (ids,) in questions]


@pytest.fixture(scope="module")
def says_yes(tmp_path_factory):
    return counting_model(tmp_path_factory.mktemp("yes"), "yes")


def test_rows_that_were_trained_on_are_scored_and_the_unseen_ones_beside_them(says_yes, tmp_path):
    seen = [{"prompt": f"Seen {n}?", "response": "yes"} for n in range(3)]
    data = tiny.save_rows(tmp_path / "both.jsonl", [*seen, {"prompt": "New?", "response": "no"}])
    train(says_yes, run := tmp_path / "run", "--data", tiny.save_rows(tmp_path / "train.jsonl", seen))
    result = evaluate(run, "--data", data)
    assert (result["examples"], result["exact_match"]) == (4, 75)
    assert (result["unseen"]["examples"], result["unseen"]["exact_match"]) == (1, 0)
    assert result["unseen"]["loss"] == stock_loss(run / "final", [("New?", " no</s>")])
    assert "trained on 3 of them. 1 unseen example: loss" in sftlib("evaluate", "--model", run, "--data", data).out
    assert evaluate(run, "--data", tmp_path / "train.jsonl")["unseen"] == {"examples": 0}
    assert "unseen" not in evaluate(run, "--data", pairs(tmp_path / "new.jsonl", ["yes"]))

    (tmp_path / "train.jsonl").unlink()
    outcome = sftlib("evaluate", "--model", run, "--data", data, "--json").succeeded()
    assert "unseen" not in json.loads(outcome.out) and "cannot be read again" in outcome.err


@pytest.fixture(scope="module")
def uneven(says_yes, tmp_path_factory):
    """A run whose model is right on a source of 190 rows and wrong on one of 10, and which answers 20 of them."""
    folder = tmp_path_factory.mktemp("uneven")
    large, small = pairs(folder / "large.jsonl", ["yes"] * 190), pairs(folder / "small.jsonl", ["yet no"] * 10, "Or")
    flags = ("--data", pairs(folder / "train.jsonl", ["yes"], "Go"), "--val-data", large, "--val-data", small)
    flags += ("--set", "evaluation.questions=20", "--max-steps", 3, "--save-every", 1, "--keep-last", "all")
    return folder / "run", train(says_yes, folder / "run", *flags).out


def test_the_sample_estimates_what_evaluate_gives_on_all_rows(uneven):
    run, _ = uneven
    chrf = sacrebleu.corpus_chrf(["yes"] * 200, [["yes"] * 190 + ["yet no"] * 10]).score
    sampled, whole = runs.metrics(run, "val_loss")[-1], evaluate(run)
    for scores in (sampled, whole):
        assert (scores["exact_match"], scores["chrf"]) == pytest.approx((95, chrf))
    counts = [[scores[f"questions{part}"] for part in ("", "/large", "/small")] for scores in (sampled, whole)]
    assert counts == [[20, 10, 10], [200, 190, 10]]


def test_every_score_shows_its_count(uneven, tmp_path):
    run, out = uneven
    assert "(20 questions)\n  large: " in out and "exact match 100.0, chrF 100.0 (10 questions)" in out
    assert "| 95.0 (20 questions) |" in (run / "final/README.md").read_text()
    assert '<b>95.0</b><br><span class="quiet"> (20 questions)' in (run / "report.html").read_text()
    both = (run, shutil.copytree(run, tmp_path / "again"), "--output", tmp_path / "page.html")
    assert "100.0 (10 questions)" in sftlib("report", *both).succeeded().out


def test_the_card_of_a_step_that_was_not_scored_has_no_other_steps_scores(uneven, tmp_path):
    sftlib("export", runs.checkpoint(uneven[0], 2), "--output", tmp_path / "out").succeeded()
    card = (tmp_path / "out/README.md").read_text()
    assert "step 2, which was not scored" in card and "Exact match" not in card


def test_evaluate_names_the_model_and_its_step(uneven, says_yes):
    run, few = uneven[0], ("--data", uneven[0].parent / "small.jsonl", "--max-new-tokens", 0)
    named = [evaluate(model, *few) for model in (run, runs.checkpoint(run, 2), says_yes)]
    expected = [(str(run / "final"), 3), (str(runs.checkpoint(run, 2)), 2), (str(says_yes), None)]
    assert [(result["model"], result["step"]) for result in named] == expected
    assert f"Model: {run / 'final'}, step 3\n" in sftlib("evaluate", "--model", run, *few).succeeded().out


@pytest.mark.parametrize("short", [0, 200])
def test_no_right_answer_is_cut_however_long_or_rare_it_is(short, tmp_path):
    model, reply = tiny.save_model(tmp_path / "model", max_position_embeddings=1024), "ab" * 300
    data = pairs(tmp_path / "rows.jsonl", [reply] + ["no"] * short)
    result = evaluate(model, "--data", data, before=functools.partial(script, reply))
    assert (result["exact_match"], result["cut_short"]) == (pytest.approx(100 / (1 + short)), short)


def test_a_cut_is_marked_wherever_the_answer_or_its_score_goes(says_yes, tmp_path, capsys):
    data, run = pairs(tmp_path / "val.jsonl", ["yes"] * 2), tmp_path / "run"
    flags = ("--data", pairs(tmp_path / "train.jsonl", ["yes"], "Go"), "--val-data", data, "--max-new-tokens", 3)
    out = train(says_yes, run, *flags).out
    assert runs.metrics(run, "val_loss")[-1]["cut_short"] == 2
    assert json.loads((run / "answers/step-000001.jsonl").read_text().splitlines()[0])["cut_short"]
    card, report = (run / "final/README.md").read_text(), (run / "report.html").read_text()
    assert all("(2 questions), 2 cut short" in text for text in (out, card, report))
    assert "ye [cut short]" in out and 'ye <span class="warning">[cut short]' in report
    runs.run_snippet(card, run / "final")
    assert "cut short" in capsys.readouterr().err

    def generate(limit, *flags):
        return sftlib("generate", "--model", says_yes, *FAST, "--max-new-tokens", limit, *flags).succeeded().out

    assert (generate(3, "--prompt", "So?"), generate(5, "--prompt", "So?")) == ("ye [cut short]\n", "yes\n")
    assert json.loads(generate(3, "--prompt", "So?", "--json")) == {"text": "ye", "cut_short": True}
    assert generate(3, "--data", data).splitlines() == ["[1] ye [cut short]", "[2] ye [cut short]"]
    model = load_model(says_yes, accelerator="cpu", threads=1)
    assert [model.generate("So?", max_new_tokens=limit).cut_short for limit in (4, 5)] == [True, False]


def test_a_tuned_model_that_never_stops_does_not_hold_up_a_file_of_rows(tmp_path):
    folder = tiny.save_model(tmp_path / "model", max_position_embeddings=1500)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data.zero_()  # so that it writes the first token of its vocabulary for ever
    model.save_pretrained(folder)
    data, run = pairs(tmp_path / "rows.jsonl", ["yes", "no"]), tmp_path / "run"
    train(folder, run, "--data", data)
    for flags, length in (((), 1024), (("--max-new-tokens", 1100), 1100)):
        out = sftlib("generate", "--model", run, *FAST, "--data", data, "--json", *flags).succeeded().out
        rows = [json.loads(line) for line in out.splitlines()]
        assert [(len(row["text"]), row["cut_short"]) for row in rows] == [(length, True)] * 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_generate_goes_on_to_the_models_last_position(ranks, tmp_path):
    folder = tiny.save_model(tmp_path / "model", initializer_range=0.3, max_position_embeddings=600)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer()
    model.lm_head.weight.data[256:] = 0  # so that it never stops
    model.save_pretrained(folder)
    prompts, expected = ["ant", "ant and bee"], []
    for ids in map(tokenizer.encode, prompts):
        new = model.generate(torch.tensor([ids]), max_length=600)[0, len(ids) :]
        assert len(new) == 600 - len(ids)
        expected.append({"text": tokenizer.decode(new).strip(), "cut_short": True})
    generate = functools.partial(sftlib, "generate", "--model", folder, *FAST, "--json", ranks=ranks)
    assert json.loads(generate("--prompt", prompts[0]).succeeded().out) == expected[0]
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": prompt} for prompt in prompts])
    lines = generate("--data", data).succeeded().out.splitlines()
    assert list(map(json.loads, lines)) == [{"id": str(n)} | row for n, row in enumerate(expected, 1)]


def score_file(data, predictions):
    return json.loads(sftlib("evaluate", "--data", data, "--predictions", predictions, "--json").succeeded().out)


def test_japanese_is_scored_by_characters():
    result = score_file(INPUTS / "japanese-squad.jsonl", INPUTS / "japanese-predictions.json")
    assert (result["exact_match"], result["f1"]) == (50, 87.5)


@pytest.mark.parametrize(
    ("context", "reference", "output", "f1"),
    [
        ("この番組はNHKが作った。", "NHK", "「NHK」。", 100),
        ("长城在1987年列入名录。", "1987", "1987年", 100 * 2 / 3),
        ("เขาอยู่ที่ลาว", "ลาว", "ที่ลาว", 100 * 2 / 3),
        ("The dynasty took the name 大元 in that year.", "大元", "元", 0),  # English, by the official rules
        ("It ran in 1990–91 only.", "1990–91", "199091", 0),
    ],
)
def test_the_passages_script_decides_the_rules_for_a_model_and_a_file_alike(context, reference, output, f1, tmp_path):
    data = tiny.save_rows(
        tmp_path / "a.jsonl", [{"id": "a", "context": context, "question": "?", "answers": [reference]}]
    )
    saved, before = tmp_path / "said.json", functools.partial(script, output)
    result = evaluate(tiny.save_model(tmp_path / "model"), "--data", data, "--save-predictions", saved, before=before)
    assert result["f1"] == score_file(data, saved)["f1"] == pytest.approx(f1)


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.fixture(scope="module")
def with_preamble(tmp_path_factory):
    """A run whose training rows share a system prompt, a tool and a variable, and whose validation row has none."""
    folder = tmp_path_factory.mktemp("preamble")
    row = {"messages": [{"role": "system", "content": "Be"}, *turns("a", "b")], "tools": [TOOL]}
    flags = ("--data", tiny.save_rows(folder / "train.jsonl", [row | {"chat_template_kwargs": {"mood": "Hm"}}]))
    flags += ("--val-data", tiny.save_rows(folder / "val.jsonl", [{"messages": turns("c", "d", "e", "f")}]))
    model = tiny.save_model(folder / "model", initializer_range=0.3, chat_template=TEMPLATE)
    train(model, folder / "run", *flags, "--train-on", "last", "--max-new-tokens", 0)
    return folder / "run"


HISTORY = "user: c</s>assistant: d</s>user: e</s>assistant: "


def test_the_same_rows_get_the_runs_own_figure(with_preamble):
    run, data = with_preamble, with_preamble.parent / "val.jsonl"
    losses = [
        evaluate(run, "--data", data, "--max-new-tokens", 0)["loss"],
        evaluate(run, "--max-new-tokens", 0)["loss"],
        load_model(run, accelerator="cpu", precision="fp32", threads=1).evaluate(data, max_new_tokens=0)["loss"],
        runs.metrics(run, "val_loss")[-1]["val_loss"],
    ]
    assert losses == [stock_loss(run / "final", [(HISTORY, "f</s>")])] * 4


def test_tools_and_a_system_prompt_are_added_where_they_are_asked_for(with_preamble, tmp_path):
    run, flags = with_preamble, ("--data", with_preamble.parent / "val.jsonl", "--max-new-tokens", 0)
    (tools := tmp_path / "tools.json").write_text(json.dumps([TOOL]))
    asked = evaluate(run, *flags, "--tools", tools, "--system", "Be")
    assert asked["loss"] == stock_loss(run / "final", [(f"[look]system: Be</s>{HISTORY}", "f</s>")])
    assert evaluate(run, *flags, "--tools", "")["loss"] == stock_loss(run / "final", [(HISTORY, "f</s>")])


def test_pairs_that_lack_the_saved_templates_field_stop_with_a_command_for_each_reading(tmp_path):
    flags = ("--data", tiny.save_rows(tmp_path / "train.jsonl", [{"en": "cat", "fr": "chat"}]))
    flags += ("--prompt-template", "FR: {en} =", "--response-column", "fr")
    train(tiny.save_model(tmp_path / "model", initializer_range=0.3), run := tmp_path / "run", *flags)
    data = tiny.save_rows(tmp_path / "new.jsonl", [{"prompt": "dog", "response": "chien"}])
    flags = ("--model", run, *FAST, "--data", data, "--max-new-tokens", 1, "--json")
    commands = printed_commands(sftlib("evaluate", *flags).refused("'FR: {en} ='"))
    losses = [json.loads(sftlib(*command).succeeded().out)["loss"] for command in commands]
    assert losses == [stock_loss(run / "final", [(prompt, " chien</s>")]) for prompt in ("FR: dog =", "dog")]
    filled, as_it_is = printed_commands(sftlib("generate", *flags).refused("'FR: {en} ='"))
    assert "'FR: {prompt} ='" in sftlib(*filled).succeeded().err and "FR" not in sftlib(*as_it_is).succeeded().err


def test_a_file_given_as_the_passage_stops_with_the_command_that_reads_it(says_yes, tmp_path):
    (passage := tmp_path / "passage.txt").write_text("Ada built it.")
    flags = ("--model", says_yes, *FAST, "--prompt", "Who?", "--max-new-tokens", 1)
    (command,) = printed_commands(sftlib("generate", *flags, "--context", passage).refused("is a file"))
    assert command[-2:] == ["--context-file", str(passage)] and sftlib(*command).succeeded()


def in_folder(folder, reply):
    os.chdir(folder)
    script(reply)


def test_a_released_run_goes_on_totalling_as_it_began(tmp_path):
    """Five questions cannot be shared evenly by its two sources, so weights would change the total."""
    stored = shutil.copytree(INPUTS.parent / "features-1", tmp_path / "stored")
    flags = ("--config", "mix.yaml", "--ckpt-folder", "mix", "--auto-resume", "--set", "evaluation.questions=5")
    sftlib("train", *flags, "--max-new-tokens", 9, before=functools.partial(in_folder, stored, "9")).succeeded()
    answers = list(map(json.loads, (stored / "mix/answers/step-000005.jsonl").read_text().splitlines()))
    mean = sum(answer["exact_match"] for answer in answers) / len(answers)
    assert runs.metrics(stored / "mix", "val_loss")[-1]["exact_match"] == pytest.approx(mean) and mean > 0


def test_a_released_run_keeps_its_limit_on_new_tokens(tmp_path):
    """It was given 2, which stands here for one that it chose by itself."""
    stored = shutil.copytree(INPUTS.parent / "features-1", tmp_path / "stored")
    flags = ("--config", "mix.yaml", "--ckpt-folder", "mix", "--auto-resume", "--set", "evaluation.max_new_tokens=None")
    outcome = sftlib("train", *flags, before=functools.partial(os.chdir, stored)).succeeded()
    assert "greedy answers of up to 2 tokens" in outcome.out


def test_scores_with_another_limit_do_not_compete_for_the_best_step(says_yes, tmp_path):
    flags = ("--data", pairs(tmp_path / "a.jsonl", ["yes"], "Go"), "--val-data", pairs(tmp_path / "b.jsonl", ["yes"]))
    flags += ("--max-steps", 2, "--eval-every", 1, "--best-metric", "exact_match", "--auto-resume")
    train(says_yes, tmp_path / "run", *flags, "--stop-at-step", 1)
    out = train(says_yes, tmp_path / "run", *flags, "--max-new-tokens", 2).out
    assert "Best by exact match: step 2, at 0.0" in out and runs.saved_steps(tmp_path / "run") == [1, 2]
    assert "step 2, exact match 0.0" in (tmp_path / "run/report.html").read_text()
