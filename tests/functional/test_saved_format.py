"""What a run saves about its prompts and its data, and how the other commands and a second run reuse it."""

import io
import json
import shlex
import shutil
from dataclasses import replace

import pytest

from sftlib import CausalLMModule, SFTDataModule, load_model
from sftlib.cli.main import main
from sftlib.data.corpus.prepare import prepare_evaluation
from sftlib.data.encoding import Encoder, PromptFormat
from sftlib.inference import LoadedModel
from sftlib.settings.data import DataSettings
from sftlib.settings.inference import InferenceSettings
from tests import runs, tiny
from tests.prepared import texts
from tests.processes import sftlib

TEMPLATE = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
FAST = ("--accelerator", "cpu", "--precision", "fp32", "--threads", 1)
ROWS = [{"system": "Be brief", "en": f"cat {n}", "fr": "chat" + "!" * n} for n in range(10)]
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]


def chat_prompt(user, system="Be brief"):
    return (f"system: {system}</s>" if system else "") + f"user: {user}</s>assistant: "


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    flags = ("--model", tiny.save_model(folder / "model", chat_template=TEMPLATE), *FAST, "--max-new-tokens", 0)
    flags += ("--data", tiny.save_rows(folder / "rows.jsonl", ROWS), "--val-fraction", 0.3, "--seed", 5)
    flags += ("--prompt-template", "FR: {en} =", "--response-column", "fr", "--max-length", 100)
    sftlib("train", *flags, "--max-steps", 1, "--ckpt-folder", folder / "run").succeeded()
    return folder / "run"


@pytest.fixture
def prompts(monkeypatch):
    """The text of every prompt that is made for generation."""
    seen, prompt_ids = [], Encoder.prompt_ids

    def recording(self, example):
        ids = prompt_ids(self, example)
        seen.append(self.tokenizer.decode(ids))
        return ids

    monkeypatch.setattr(Encoder, "prompt_ids", recording)
    return seen


@pytest.fixture
def command(capsys, tmp_path):
    def call(name, model, *flags, rows=None, status=0):
        flags += () if rows is None else ("--data", tiny.save_rows(tmp_path / "new.jsonl", rows))
        flags += () if name == "data" else (*FAST, "--max-new-tokens", 2)
        capsys.readouterr()
        code = main([name, "--model", *map(str, (model, *flags))])
        said = capsys.readouterr()
        assert code == status, said.err
        return said

    return call


def test_the_shared_system_prompt_is_used_unless_another_is_given(run, command, prompts, monkeypatch):
    assert "system prompt 'Be brief'" in command("generate", run, "--prompt", "dog").err
    command("generate", run, "--prompt", "dog", "--system", "")
    command("generate", run, rows=[{"en": "dog"}, {"en": "dog", "system": "Own"}])
    command("generate", run, "--system", "Mine", rows=[{"en": "dog", "system": "Own"}])
    model = load_model(run, accelerator="cpu", threads=1)
    model.generate("dog", max_new_tokens=1)
    model.generate([{"role": "user", "content": "FR: dog ="}], system="Mine", max_new_tokens=1)
    monkeypatch.setattr("sys.stdin", io.StringIO("dog\n"))
    command("generate", run)
    systems = ["Be brief", None, "Be brief", "Own", "Mine", "Be brief", "Mine", "Be brief"]
    assert prompts == [chat_prompt("FR: dog =", system) for system in systems]


def test_the_model_card_gives_the_system_prompt(run):
    variables = runs.run_snippet((run / "final/README.md").read_text(), run / "final")
    assert variables["tokenizer"].decode(variables["inputs"]["input_ids"][0]) == chat_prompt("FR: {en} =")


@pytest.mark.parametrize("role", ["system", "developer"])
def test_only_what_every_source_shares_is_saved(role, tmp_path, command, prompts):
    folder = tiny.save_model(tmp_path / "model", chat_template=TEMPLATE)
    source = CausalLMModule(folder).holder.source

    def saved(*sources):
        data = SFTDataModule(sources)
        data.prepare_for(source)
        return data.prompt_format

    a, b = ({"messages": [{"role": role, "content": text}, *CHAT], "tools": [TOOL]} for text in "AB")
    found = [saved([a, b]), saved([a], [b]), saved([a], [a | {"tools": []}])]
    assert [(one.system, one.tools) for one in found] == [(None, (TOOL,)), (None, (TOOL,)), ("A", ())]
    saved([a, a]).save(folder)
    command("generate", folder, "--prompt", "hi")
    assert prompts == [f"[look]{role}: A</s>user: hi</s>assistant: "]


def test_a_prompt_column_fills_the_one_field_of_the_saved_template(run, command, prompts, tmp_path):
    for column in ("en", "english"):
        command("generate", run, "--prompt-column", column, rows=[{column: "dog"}])
    command("generate", run, rows=[{"en": "dog", "fr": ""}])
    assert prompts == [chat_prompt("FR: dog =")] * 3
    folder = shutil.copytree(run / "final", tmp_path / "two")
    replace(PromptFormat.load(folder), prompt_template="{a} {b}").save(folder)
    assert "'{a} {b}' has 2" in command("generate", folder, "--prompt-column", "a", rows=[{"a": "x"}], status=2).err


def test_saved_columns_length_and_system_prompt_give_the_ids_of_training(run, command, tmp_path):
    rows = [{"en": "dog", "fr": "chien"}, {"en": "dog" * 30, "fr": "chien"}]
    model = LoadedModel(
        InferenceSettings(str(run), accelerator="cpu"), DataSettings(tiny.save_rows(tmp_path / "a.jsonl", rows))
    )
    assert texts(prepare_evaluation(model.data, model.encoder, 0)) == [chat_prompt("FR: dog =") + "chien</s>"]
    bare = json.loads(command("evaluate", run, "--json", "--system", "Be brief", rows=rows).out)
    whole = json.loads(command("evaluate", run, "--json", rows=[row | {"system": "Be brief"} for row in rows]).out)
    assert bare == whole and (bare["examples"], bare["too_long"]) == (2, 1)


def test_a_saved_template_is_left_out_for_data_without_its_fields(run, command):
    said = command("evaluate", run, rows=[{"messages": CHAT}])
    assert "so it is not used" in said.err and "--prompt-template" not in said.err
    assert "Prompt: chat template\n" in said.err and "training rows had the system prompt 'Be brief'" in said.err
    assert "to 1 question\n" in said.err and "1 example: loss" in said.out


@pytest.mark.parametrize("part", ["", "final", "checkpoints/step-000001"])
def test_a_run_is_scored_on_its_own_hold_out(run, command, part):
    said = command("evaluate", run / part, "--json")
    result = json.loads(said.out)
    assert result["examples"] == 3 and "the validation data of the run" in said.err
    assert result["loss"] == pytest.approx(runs.metrics(run, "val_loss")[-1]["val_loss"], rel=1e-5)


def test_data_is_asked_for_where_the_runs_own_cannot_be_had(run, command, tmp_path):
    copy, description = shutil.copytree(run, tmp_path / "run"), json.loads((run / "run.json").read_text())
    changed = str(tiny.save_rows(tmp_path / "changed.jsonl", ROWS[:5]))
    for data, phrase in {changed: "have changed", "gone.csv": "does not exist", "<Dataset>": "Python objects"}.items():
        (copy / "run.json").write_text(
            json.dumps(description | {"settings": description["settings"] | {"data": [data]}})
        )
        error = command("evaluate", copy, status=2).err
        assert phrase in error and "Give --data" in error
    (copy / "run.json").unlink()
    assert "give --data" in command("evaluate", copy, status=2).err


def test_a_run_without_validation_data_says_so(run, command, tmp_path):
    flags = ("--model", run.parent / "model", "--data", tiny.save_rows(tmp_path / "a.jsonl", [{"messages": CHAT}]))
    said = sftlib("train", *flags, *FAST, "--eval-every", 2, "--max-val", 3, "--ckpt-folder", tmp_path / "run")
    assert "no validation data for --eval-every 2 and --max-val 3" in said.succeeded().err
    assert "had no validation data; give --data" in command("evaluate", tmp_path / "run", status=2).err


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"prompt": "hi"}, "hi"),
        ({"prompt": "hi", "completion": ""}, "hi"),
        ({"instruction": "Do", "input": "it"}, "Do\n\nit"),
        ({"context": "C", "question": "Q"}, "Context: C Question: Q"),
        ({"data": [{"paragraphs": [{"context": "C", "qas": [{"question": "Q"}]}]}]}, "Context: C Question: Q"),
    ],
)
def test_rows_with_only_a_prompt_need_no_flags(run, command, prompts, row, asked):
    command("generate", run.parent / "model", rows=[row])
    assert prompts == [chat_prompt(asked, None)]


def test_rows_that_cannot_be_answered_are_refused_with_their_own_fault(run, command):
    model = run.parent / "model"
    assert "no clear prompt" in command("generate", model, rows=[{"left": "a"}], status=2).err
    assert (
        "wizard" in command("generate", model, rows=[{"messages": [{"role": "wizard", "content": "a"}]}], status=2).err
    )


@pytest.mark.parametrize(("answers", "labels"), [((0, 1), "01"), ((1, 2), "12"), ("ab", "ab"), ("AB", "AB")])
def test_choices_are_labelled_as_in_training(run, command, prompts, tmp_path, answers, labels):
    row = {"question": "Which?", "choices": ["brick", "cork"]}
    folder = shutil.copytree(run.parent / "model", tmp_path / "tuned")
    data = SFTDataModule([row | {"answer": answer} for answer in answers])
    data.prepare_for(CausalLMModule(str(folder)).holder.source)
    data.prompt_format.save(folder)
    command("generate", folder, rows=[row])
    command("generate", folder, "--prompt-column", "question", rows=[row | {"answer": answers[0]}])
    assert prompts == [chat_prompt("Which? ({}) brick ({}) cork".format(*labels), None)] * 2
    assert texts(data.prepared.train)[0].startswith(prompts[0])


def test_prompts_that_fit_are_scored_where_no_whole_example_does(run, command):
    result = json.loads(command("evaluate", run, "--json", rows=[{"en": "dog", "fr": "chien " * 40}]).out)
    assert "loss" not in result and (result["examples"], result["too_long"], result["exact_match"]) == (1, 0, 0)


PAIR = {"prompt": "dog", "response": "chien"}
EN_FR = {"en": "dog", "fr": "chien"}
FRENCH = {"prompt_template": "FR: {en} =", "response_column": "fr"}
ASKING = {"prompt_template": "Q: {prompt}"}
MOODY = "{{ mood }}" + TEMPLATE


def chat(user, system=None):
    return chat_prompt(user, system) + "chien</s>"


@pytest.fixture
def second_run(run, command, tmp_path):
    """What is trained on from a model with this saved format, and what is said, once both commands agree on both."""
    folder = shutil.copytree(run.parent / "model", tmp_path / "tuned")
    tiny.tokenizer(chat_template=MOODY).save_pretrained(folder)

    def prepare_both(saved, rows, *flags):
        PromptFormat(**{"style": "chat"} | saved).save(folder)
        shown = command("data", folder, "--json", *flags, rows=rows)
        keywords = {flag[2:].replace("-", "_"): value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
        if "chat_template_kwargs" in keywords:
            keywords["chat_template_kwargs"] = json.loads(keywords["chat_template_kwargs"])
        data = SFTDataModule(str(tmp_path / "new.jsonl"), **keywords)
        data.prepare_for(CausalLMModule(str(folder)).holder.source)
        train = data.prepared.train
        for index, line in zip(range(len(train)), shown.out.splitlines(), strict=True):
            sequences = [{"input_ids": list(ids), "loss_mask": list(mask)} for ids, mask in train.sequences(index)]
            assert json.loads(line) == {"sequences": sequences}
        said = [*data.prepared.summary(), *(f"warning: {warning}" for warning in data.prepared.warnings)]
        first_line, *lines = shown.err.splitlines()
        assert "reading the data" in first_line and lines == said
        return texts(train), "\n".join(line for line in said if "tuned" in line.replace(str(tmp_path), ""))

    return prepare_both


@pytest.mark.parametrize(
    ("saved", "fix", "kept"),
    [
        ({"style": "plain"}, "--prompt-style plain", "dog chien</s>"),
        ({"chat_template_kwargs": {"mood": "Hm"}}, """--chat-template-kwargs '{"mood": "Hm"}'""", "Hm" + chat("dog")),
        (ASKING, "--prompt-template 'Q: {prompt}'", chat("Q: dog")),
        (ASKING | {"style": "plain"}, "--prompt-style plain --prompt-template 'Q: {prompt}'", "Q: dog chien</s>"),
    ],
)
def test_a_second_run_keeps_the_saved_prompt_and_names_its_flags(second_run, saved, fix, kept):
    assert second_run(saved, [PAIR]) == ([kept], f"As the model was tuned: {fix}")
    assert second_run(saved, [PAIR], *shlex.split(fix)) == ([kept], "")


@pytest.mark.parametrize(
    ("saved", "row", "flags", "expected", "said"),
    [
        ({"system": "Be brief"}, PAIR, (), chat("dog"), "warning: the model was tuned with the system prompt"),
        ({"tools": (TOOL,)}, PAIR, (), chat("dog"), "warning: the model was tuned with 1 tool"),
        ({"style": "plain"}, PAIR, ("--prompt-style", "chat"), chat("dog"), ""),
        ({}, PAIR, ("--chat-template-kwargs", '{"mood": "Hm"}'), "Hm" + chat("dog"), ""),
        (FRENCH, PAIR, ("--prompt-template", "Q: {prompt}"), chat("Q: dog"), ""),
        (FRENCH, PAIR, ("--prompt-template", ""), chat("dog"), ""),
        ({"format": "text"}, PAIR, (), chat("dog"), ""),
        ({"format": "text"}, {"text": "dog", "label": "pet"}, (), "dog</s>", "As the model was tuned: --format text"),
        (FRENCH, PAIR, ("--prompt-column", "prompt"), chat("FR: dog ="), "As the model was tuned"),
        (FRENCH, PAIR | EN_FR, (), chat("FR: dog ="), "As the model was tuned"),
    ],
)
def test_a_flag_wins_and_what_only_rows_can_give_is_named(second_run, saved, row, flags, expected, said):
    trained, lines = second_run(saved, [row], *flags)
    assert trained == [expected] and (lines.startswith(said) if said else not lines)


def test_another_chat_template_wins(second_run, tmp_path):
    (tmp_path / "other.jinja").write_text("!" + TEMPLATE)
    assert second_run({}, [PAIR], "--chat-template", str(tmp_path / "other.jinja")) == (["!" + chat("dog")], "")


def test_nothing_is_said_where_the_prompt_stays_or_there_is_none(second_run):
    saved = FRENCH | {"system": "Be brief", "max_length": 10}
    same = second_run(saved, [PAIR | {"system": "Be brief"}], "--prompt-template", "FR: {prompt} =")
    assert same == ([chat("FR: dog =", "Be brief")], "")
    assert second_run(saved, [{"text": "dog"}]) == (["dog</s>"], "")


@pytest.mark.parametrize(
    ("saved", "rows", "last"),
    [
        (FRENCH, [EN_FR], chat("FR: dog =")),
        ({"prompt_column": "en", "response_column": "fr"}, [EN_FR], chat("dog")),
        # The columns show a format, but a row far down is bad in it.
        (FRENCH, [PAIR | EN_FR] * 150 + [EN_FR], chat("FR: dog =")),
    ],
)
def test_rows_that_the_flags_cannot_read_are_read_by_the_saved_columns(second_run, saved, rows, last):
    trained, said = second_run(saved, rows)
    assert trained == [last] * len(rows)
    assert said.startswith("As the model was tuned") and "--response-column fr" in said and "warning" not in said


def test_rows_that_the_saved_columns_cannot_read_either_are_refused(run, command):
    assert "match no format" in command("data", run, rows=[{"a": "b"}], status=2).err
    error = command("data", run, rows=[EN_FR, {"en": "cat"}], status=2).err
    assert "the model's saved --response-column fr" in error and "line 2" in error


def test_a_damaged_saved_format_stops_training_as_its_template_would_be_lost(run, command, tmp_path):
    folder = shutil.copytree(run.parent / "model", tmp_path / "damaged")
    (folder / "prompt_format.json").write_text("{")
    assert "restore it, or delete it" in command("data", folder, rows=[PAIR], status=2).err


def test_a_run_on_the_saved_columns_resumes_and_saves_them(run, tmp_path):
    rows = [{"en": row["en"], "fr": row["fr"]} for row in ROWS]
    flags = ("--model", run, "--data", tiny.save_rows(tmp_path / "a.jsonl", rows), *FAST, "--max-new-tokens", 0)
    flags += ("--val-fraction", 0.3, "--max-steps", 2, "--ckpt-folder", tmp_path / "second")
    said = sftlib("train", *flags, "--stop-at-step", 1).succeeded()
    assert "As the model was tuned" in said.out and "tuned with the system prompt" in said.err
    assert "resuming from" in sftlib("train", *flags, "--auto-resume").succeeded().out
    saved = PromptFormat.load(tmp_path / "second/final")
    assert (saved.prompt_template, saved.response_column, saved.system) == ("FR: {en} =", "fr", None)
    scores = json.loads(sftlib("evaluate", "--model", tmp_path / "second", *FAST, "--json").succeeded().out)
    assert scores["loss"] == pytest.approx(runs.metrics(tmp_path / "second", "val_loss")[-1]["val_loss"], rel=1e-5)
