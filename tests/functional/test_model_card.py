"""The model card says what the run measured, and its snippet prompts the model as training did."""

import re
from dataclasses import replace

import pytest
import yaml
from huggingface_hub import ModelCard
from tokenizers.processors import TemplateProcessing

from sftlib.checkpoint.record import RunRecord
from sftlib.data.encoding import Encoder, PromptFormat
from sftlib.reporting.model_card import Usage, model_card
from sftlib.settings.data import DataSettings
from tests import runs, tiny
from tests.processes import sftlib

TEMPLATE = (
    "{{ mood }}{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<unused>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
CONTEXT, QUESTION = "The ferry to the island leaves at seven.", "When does the ferry leave?"


def card_of(usage, rows=(), data=("org/set",), base="org/base"):
    chosen = {"steps": 5, "hub_data": list(data)}
    return model_card(RunRecord(settings={"data": list(data)}, base=base, chosen=chosen), list(rows), usage, 5)


@pytest.mark.parametrize("style", ["plain", "chat"])
def test_the_snippet_of_a_finished_run_gives_the_answer_that_it_was_trained_on(style, tmp_path, capsys):
    row = {"context": CONTEXT, "question": QUESTION, "answers": {"text": ["island"], "answer_start": [17]}}
    flags = runs.tiny_run(tmp_path, "llama", chat_template=TEMPLATE)
    tiny.save_rows(tmp_path / "train.jsonl", [row])
    flags += ["--prompt-style", style, "--max-steps", 30, "--max-new-tokens", 0, "--ckpt-folder", tmp_path / "run"]
    flags += ["--chat-template-kwargs", '{"mood": "calm"}'] if style == "chat" else []
    sftlib("train", *flags).succeeded()
    card = (tmp_path / "run/final/README.md").read_text()
    variables = runs.run_snippet(card, tmp_path / "run/final")
    assert capsys.readouterr().out == "island\n"
    prompt = f"Context: {CONTEXT} Question: {QUESTION}"
    expected = f"{prompt} Answer:" if style == "plain" else f"calm<s>user\n{prompt}<unused><s>assistant\n"
    assert variables["tokenizer"].decode(variables["inputs"]["input_ids"][0]) == expected
    before, after = (row["val_loss"] for row in runs.metrics(tmp_path / "run", "val_loss"))
    assert f"| 0 (before training) | {before:.4f} |\n| 30 | {after:.4f} |" in card
    settings = yaml.safe_load(re.search(r"```yaml\n(.*?)```", card, re.DOTALL)[1])
    assert (settings["lr"], settings["steps"]) == (1e-2, 30)
    assert ModelCard(card).data.base_model is None  # the hub refuses a path there
    assert "F1" not in card and "model-written" not in card


def test_a_merged_checkpoint_gets_a_card_of_its_own_step_that_needs_no_peft(tmp_path):
    run, flags = tmp_path / "run", runs.tiny_run(tmp_path, "llama")
    flags += ["--lora-r", 4, "--max-steps", 2, "--eval-every", 1, "--save-every", 1, "--max-new-tokens", 0]
    sftlib("train", *flags, "--keep-last", "all", "--ckpt-folder", run).succeeded()
    said = sftlib("export", runs.checkpoint(run, 1), "--output", tmp_path / "merged").succeeded()
    card, losses = (tmp_path / "merged/README.md").read_text(), runs.metrics(run, "val_loss")
    assert "merged into its base" in said.out and "peft" not in card
    assert f"| 1 | {losses[1]['val_loss']:.4f} |" in card and "steps: 1 of 2" in card and "lora_r: 4" in card
    assert type(runs.run_snippet(card, tmp_path / "merged")["model"]).__name__ == "LlamaForCausalLM"


@pytest.mark.parametrize("kind", ["squad", "pairs", "text"])
def test_the_snippet_keeps_the_start_token_and_not_the_end_token_that_a_tokenizer_adds(kind, tmp_path):
    tokenizer = tiny.tokenizer()
    specials = [("<s>", 256), ("</s>", 257)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A </s>", special_tokens=specials)
    tiny.model().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    prompt_format = PromptFormat(style="plain", kind=kind, prompt_template='Say "{x}"\n', stop_token_ids=(257,))
    usage = Usage.of(Encoder(tokenizer, DataSettings(), 256), prompt_format, stops=[257], is_adapter=False)
    variables = runs.run_snippet(card_of(usage), tmp_path)
    assert tokenizer.decode(variables["inputs"]["input_ids"][0]) == "<s>" + variables["prompt"]
    assert (variables["prompt"] == 'Say "{x}"\n') == (kind == "pairs")


@pytest.mark.parametrize("is_local", [False, True])
def test_the_snippet_of_an_adapter_loads_it_on_its_base(tmp_path, is_local):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "base"))
    adapted = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "final")
    tiny.tokenizer().save_pretrained(tmp_path / "final")
    prompt_format = PromptFormat(style="plain", kind="squad", stop_token_ids=(257,))
    usage = Usage(stops=[257], prompt_format=prompt_format, is_adapter=True)
    card = card_of(usage, base=str(tmp_path / "base") if is_local else "org/base")
    assert ('"BASE"' in card) == is_local
    variables = runs.run_snippet(card, tmp_path / "final", tmp_path / "base")
    assert variables["model"](**variables["inputs"]).logits.equal(adapted(**variables["inputs"]).logits)
    assert ModelCard(card).data.library_name == "peft"


def test_the_card_names_hub_sources_and_claims_only_what_was_measured():
    usage = Usage(stops=[257], prompt_format=PromptFormat(style="plain"), is_adapter=False)
    card = card_of(usage)
    assert (ModelCard(card).data.base_model, ModelCard(card).data.datasets) == ("org/base", ["org/set"])
    assert "nothing was measured" in card
    fenced = card_of(replace(usage, prompt_format=PromptFormat(style="plain", prompt_template="``` {x}")))
    assert "````text\nPrompt: plain, '``` {x}'\n````" in fenced
    rows = [{"step": step, "val_loss": 2.0 - step / 10, "f1": 10.0 * step, "questions": 32} for step in (0, 3, 5)]
    sampled = card_of(usage, rows, data=[])
    assert "| Step | Validation loss | F1 |" in sampled and "| 5 | 1.5000 | 50.0 (32 questions) |" in sampled
    assert "answers to 32 of its examples" in sampled
    assert "model-written" in sampled and ModelCard(sampled).data.datasets is None
