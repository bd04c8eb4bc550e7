"""An export writes the trained prompt from the user's message alone, read here by transformers."""

import json

import pytest
from transformers import AutoTokenizer

from tests import tiny
from tests.processes import sftlib

TEMPLATE = (
    "{{ bos_token }}{{ tone }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SYSTEM = 'Dites\u00a0: "oui" {{ x }} %}\\\n\U0001f469\u200d\U0001f4bb'
TOOLS = [{"type": "function", "function": {"name": "look", "description": "é", "strict": True, "default": None}}]
ASKED = [{"role": "user", "content": "dog"}]
CASES = {
    "plain": ({}, ["--prompt-style", "plain"], "dog"),
    "plain after a system prompt": ({"system": SYSTEM}, ["--prompt-style", "plain"], f"{SYSTEM}\n\ndog"),
    "variable": ({}, ["--chat-template-kwargs", '{"tone": "Hm"}'], "<s>Hmuser: dog</s>assistant: "),
    "system": ({"system": SYSTEM}, ["--lora-r", 4], f"<s>system: {SYSTEM}</s>user: dog</s>assistant: "),
    "tools": ({"tools": TOOLS}, [], f"<s>{json.dumps(TOOLS, ensure_ascii=False)}user: dog</s>assistant: "),
}


def tuned(folder, case, *more):
    shared, flags, _ = CASES[case]
    rows = [{"prompt": word, "response": word.upper()} | shared for word in ("dog", "cat")]
    if "tools" in shared:
        rows = [{"messages": [*ASKED, {"role": "assistant", "content": reply}]} | shared for reply in "ab"]
    model, data = tiny.save_model(folder / "model", chat_template=TEMPLATE), tiny.save_rows(folder / "rows.jsonl", rows)
    run = ["--model", model, "--data", data, "--max-steps", 1, "--ckpt-folder", folder / "run"]
    sftlib("train", *run, *flags, *more).succeeded()
    return folder / "run"


def prompt(folder, messages=ASKED, **variables):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)


@pytest.mark.parametrize("case", CASES)
def test_final_and_its_export_write_the_trained_prompt(tmp_path, case):
    run = tuned(tmp_path, case)
    sftlib("export", run / "final", "--output", tmp_path / "out").succeeded()
    start = tiny.tokenizer().decode(tiny.tokenizer().encode("")) if "plain" in case else ""
    assert prompt(run / "final") == prompt(tmp_path / "out") == start + CASES[case][2]
    if case == "variable":
        assert prompt(tmp_path / "out", tone="Oh").startswith("<s>Ohuser")
    if case == "system":
        assert prompt(tmp_path / "out", [{"role": "system", "content": "Own"}, *ASKED]).startswith(
            "<s>system: Own</s>u"
        )


@pytest.mark.parametrize("case", ["plain", "system"])
def test_further_training_starts_from_the_models_own_template(tmp_path, case):
    rows = tiny.save_rows(tmp_path / "more.jsonl", [{"prompt": "cow", "response": "COW"}])
    sftlib("export", tuned(tmp_path, case), "--output", tmp_path / "out").succeeded()
    flags = ["--model", tmp_path / "out", "--data", rows, "--prompt-style", "chat", "--ckpt-folder", tmp_path / "next"]
    sftlib("train", *flags).succeeded()
    assert AutoTokenizer.from_pretrained(tmp_path / "next/final").chat_template == TEMPLATE


def test_an_adapters_card_has_the_vllm_command_that_suits_it(tmp_path):
    card = (tuned(tmp_path / "plain", "variable", "--lora-r", 24) / "final/README.md").read_text()
    assert "--tokenizer . --enable-lora --max-lora-rank 32 --lora-modules tuned=." in card
    (tmp_path / "new.jinja").write_text(TEMPLATE.replace("</s>", "<|end|>"))
    run = tuned(tmp_path / "rows", "variable", "--lora-r", 4, "--chat-template", tmp_path / "new.jinja")
    card = (run / "final/README.md").read_text()
    assert "merge it first" in card and "--enable-lora" not in card


def shown(*flags):
    return sftlib("data", *flags).succeeded().out.partition("Example 1")[2].partition("Data:")[0]


@pytest.mark.parametrize("case", ["plain after a system prompt", "system"])
def test_an_exports_template_keeps_its_additions_where_no_prompt_format_has_them(tmp_path, case):
    final = tuned(tmp_path, case) / "final"
    rows = tiny.save_rows(tmp_path / "bare.jsonl", [{"prompt": "dog", "response": "DOG"}])
    AutoTokenizer.from_pretrained(final).save_pretrained(tiny.save_model(tmp_path / "saved again"))
    assert "Dites" in shown("--model", tmp_path / "saved again", "--data", rows)

    flags = ["--model", tmp_path / "model", "--chat-template", final / "chat_template.jinja", "--data", rows]
    sftlib("train", *flags, "--ckpt-folder", tmp_path / "next").succeeded()
    assert shown("--model", tmp_path / "next/final", "--data", rows) == shown(*flags) and "Dites" in shown(*flags)
