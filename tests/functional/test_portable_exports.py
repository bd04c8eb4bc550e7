"""Whatever could read the base can read the tuned model. `make serving` runs the other programs themselves."""

import json
import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from sftlib.checkpoint.portable import PROBES
from tests import reference, runs, tiny
from tests.functional.test_lora import evaluated, validation_loss
from tests.processes import run_ranks, sftlib
from tests.shrinking import shrunk_model

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COMPANIONS = {"LICENSE": b"terms", "special_tokens_map.json": b'{"eos_token": "</s>"}', "merges.txt": b"#version: 0.2"}
IDS = torch.arange(40)[None]


def read(path):
    return json.loads(path.read_text())


def as_transformers_4_wrote_it(base):
    config = read(base / "config.json")
    del config["rope_parameters"]
    config |= {"rope_theta": 123456, "rope_scaling": None, "torch_dtype": config.pop("dtype"), "own_key": [1]}
    (base / "config.json").write_text(json.dumps(config))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "bos_token": "<s>"}
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"additional_special_tokens": ["<unused>"]}))
    for name, content in COMPANIONS.items():
        (base / name).write_bytes(content)
    return config


def test_a_tuned_model_has_the_bases_own_files_with_only_what_training_changed(tmp_path):
    flags, base, run = runs.tiny_run(tmp_path, "tied"), tmp_path / "model", tmp_path / "run"
    config = as_transformers_4_wrote_it(base)
    (base / "notes.txt").write_text("private")
    sftlib("train", *flags, "--ckpt-folder", run).succeeded()
    (tmp_path / "chatml.jinja").write_text(CHATML)
    chat = ["--chat-template", tmp_path / "chatml.jinja", "--max-steps", 1]
    sftlib("train", *flags, *chat, "--ckpt-folder", tmp_path / "chat").succeeded()
    base = base.rename(tmp_path / "moved")
    assert sftlib("export", run, "--output", tmp_path / "out").succeeded().err == ""

    for folder in (run / "final", runs.checkpoint(run, 3) / "hf_weights", tmp_path / "out"):
        assert read(folder / "config.json") == config | {"dtype": "float32"} and not (folder / "notes.txt").exists()
        for name in (*COMPANIONS, "tokenizer.json", "tokenizer_config.json"):
            assert (folder / name).read_bytes() == (base / name).read_bytes(), name

    final = tmp_path / "chat/final"
    assert read(final / "config.json") == config | {"dtype": "float32", "vocab_size": 261}
    settings, new = read(final / "tokenizer_config.json"), {"<|im_end|>": 259, "<|im_start|>": 260}
    assert settings.keys() - read(base / "tokenizer_config.json").keys() == {"chat_template", "added_tokens_decoder"}
    assert settings["chat_template"] == CHATML == AutoTokenizer.from_pretrained(final).chat_template
    assert read(final / "added_tokens.json") == new
    assert Tokenizer.from_file(str(final / "tokenizer.json")).encode("".join(new)).ids == [259, 260]


def test_the_tokenizers_file_splits_text_as_training_did_where_transformers_goes_by_the_class(tmp_path):
    """As for SmolLM2, whose file splits digits off, and whose class does not."""
    flags, base = runs.tiny_run(tmp_path, "tied", vocab_size=264), tmp_path / "model"
    rules = read(base / "tokenizer.json")
    rules["model"] |= {"vocab": rules["model"]["vocab"] | {"ĊĊ": 256}, "merges": [["Ċ", "Ċ"]]}
    rules["added_tokens"] = [token | {"id": token["id"] + 1} for token in rules["added_tokens"]]
    steps = [{"type": "Digits", "individual_digits": True}, rules["pre_tokenizer"] | {"use_regex": True}]
    (base / "tokenizer.json").write_text(
        json.dumps(rules | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}})
    )
    settings = dict.fromkeys(("eos_token", "bos_token", "unk_token"), "</s>") | {"tokenizer_class": "GPT2Tokenizer"}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    sftlib("train", *flags, "--max-steps", 1, "--ckpt-folder", tmp_path / "run").succeeded()

    def by_file(folder):
        return [Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids for text in PROBES]

    trained = AutoTokenizer.from_pretrained(base)(list(PROBES), add_special_tokens=False)["input_ids"]
    assert by_file(tmp_path / "run/final") == trained != by_file(base)


def test_a_released_run_exports_with_its_bases_files_or_says_that_it_cannot(tmp_path):
    released = shutil.copytree(Path(__file__).parents[1] / "fixtures/runs-1", tmp_path / "released")
    run = next(path.parent for path in sorted(released.glob("*/final")) if (path / "config.json").exists())
    base = shutil.copytree(run / "final", tmp_path / "base")
    (base / "manifest.json").unlink()
    config = as_transformers_4_wrote_it(base)
    del config["own_key"]
    theta = read(run / "final/config.json")["rope_parameters"]["rope_theta"]
    (base / "config.json").write_text(json.dumps(config | {"rope_theta": theta}))
    for number, source in enumerate((run, run / "final")):
        out = tmp_path / f"out-{number}"
        sftlib("export", source, "--output", out, "--base-model", base).succeeded()
        assert read(out / "config.json") == read(base / "config.json") | {"dtype": config["torch_dtype"]}
        assert (out / "LICENSE").exists()
    assert "name it with --base-model" in sftlib("export", run, "--output", tmp_path / "alone").succeeded().err
    assert read(tmp_path / "alone/config.json")["rope_theta"] == theta
    assert read(tmp_path / "alone/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


def save_multimodal(base, kind):
    shutil.rmtree(base)
    shrunk_model(kind).save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    (base / "preprocessor_config.json").write_text("{}")
    weights = load_file(base / "model.safetensors") | {"mtp.fc.weight": torch.ones(3, 3)}
    save_file(weights, base / "model.safetensors", {"format": "pt"})


def whole_logits(folder, adapter=None):
    """In the class that the config names, as a server would load it."""
    model = getattr(transformers, read(folder / "config.json")["architectures"][0]).from_pretrained(folder)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter)
        assert peft.get_peft_model_state_dict(model).keys() == runs.tensors(adapter).keys()
    return model(input_ids=IDS).logits.detach()


@pytest.mark.parametrize(("kind", "lora"), [("qwen3_5", False), ("qwen3_5", True), ("llama4", False), ("llama4", True)])
def test_weights_that_transformers_does_not_load_are_carried_over_under_the_bases_class(tmp_path, kind, lora):
    flags, base, run, out = runs.tiny_run(tmp_path), tmp_path / "model", tmp_path / "run", tmp_path / "out"
    run_ranks(save_multimodal, base, kind).succeeded()
    flags += ["--max-steps", 1, "--packing", "none", *["--lora-r", 2] * lora]
    sftlib("train", *flags, "--ckpt-folder", run).succeeded()
    assert "carried over" in sftlib("export", run, "--output", out).succeeded().out
    before = runs.tensors(base)
    for folder in [out] if lora else [out, run / "final"]:
        after = runs.tensors(folder)
        changed = [name for name in before if not torch.equal(before[name], after[name])]
        assert (
            before.keys() == after.keys() and changed and all("language_model" in n or "lm_head" in n for n in changed)
        )
        assert read(folder / "config.json") == read(base / "config.json")
        assert (folder / "preprocessor_config.json").exists()
    if lora:
        torch.testing.assert_close(whole_logits(base, run / "final"), whole_logits(out), atol=1e-4, rtol=1e-4)
        return
    sftlib("verify", run).succeeded()
    shutil.rmtree(base)
    sftlib("export", run, "--output", tmp_path / "again").succeeded()
    runs.assert_identical(tmp_path / "again", out)
    assert read(tmp_path / "again/config.json") == read(out / "config.json")


@pytest.mark.parametrize("more", [[], ["--load-in-4bit"]])
def test_an_adapter_on_a_quantized_base_merges_into_what_the_codes_stand_for(tmp_path, more):
    flags = runs.tiny_run(tmp_path, "llama", hidden_size=64, intermediate_size=128, head_dim=16)
    base, run = tmp_path / "quantized", tmp_path / "run"
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", quantization_config=four_bits, device_map="cpu")
    model.save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    sftlib("train", *flags, "--model", base, "--lora-r", 4, *more, "--ckpt-folder", run).succeeded()
    sftlib("export", run, "--output", tmp_path / "out").succeeded()
    assert "quantization_config" not in read(tmp_path / "out/config.json")
    expected = peft.PeftModel.from_pretrained(model, run / "final").train()(IDS).logits
    torch.testing.assert_close(reference.load(tmp_path / "out")(IDS).logits, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("name", "strategy", "ranks"), [("tied", "single", 1), ("llama", "fsdp2", 2)])
def test_lora_learns_a_chat_templates_new_tokens_and_resumes(tmp_path, name, strategy, ranks):
    (tmp_path / "chatml.jinja").write_text(CHATML)
    flags = [*runs.tiny_run(tmp_path, name), "--chat-template", tmp_path / "chatml.jinja", "--lora-r", 4]
    flags += ["--strategy", strategy, "--save-every", 2]
    run, out = tmp_path / "run", tmp_path / "out"
    assert "<|im_end|> <|im_start|>" in sftlib("train", *flags, "--ckpt-folder", run, ranks=ranks).succeeded().out
    resume = ["--resume", runs.checkpoint(run, 2), "--ckpt-folder", tmp_path / "resumed"]
    sftlib("train", *flags, *resume, ranks=ranks).succeeded()
    runs.assert_identical(runs.checkpoint(tmp_path / "resumed", 3), runs.checkpoint(run, 3))
    sftlib("export", run, "--output", out).succeeded()
    sftlib("verify", run).succeeded()

    merged, base = reference.load(out), reference.load(tmp_path / "model")
    assert merged.config.tie_word_embeddings == (name == "tied")
    for ours, theirs in ((merged.lm_head, base.lm_head), (merged.model.embed_tokens, base.model.embed_tokens)):
        assert torch.equal(ours.weight[:259], theirs.weight) and not torch.equal(ours.weight[259], ours.weight[260])
    adapted = runs.run_snippet((run / "final/README.md").read_text(), run / "final", tmp_path / "model")["model"]
    torch.testing.assert_close(merged(IDS + 221).logits, adapted(IDS + 221).logits, atol=1e-5, rtol=1e-4)
    trained = runs.metrics(run, "val_loss")[-1]["val_loss"]
    assert validation_loss(adapted, run) == pytest.approx(trained, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("tied", {"modules_to_save": ["embed_tokens", "lm_head"]}, 264),  # padded past the tokenizer's 260
        ("llama", {"modules_to_save": ["lm_head", "norm"]}, 260),
        ("tied", {}, 260),  # peft saves the resized embedding by itself
        ("tied", {"trainable_token_indices": [259]}, 260),
    ],
)
def test_anothers_adapter_with_added_tokens_loads_merges_and_trains_on(tmp_path, name, options, rows):
    flags, adapter = runs.tiny_run(tmp_path, name), tmp_path / "adapter"
    model, tokenizer = reference.load(tmp_path / "model"), tiny.tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    model.resize_token_embeddings(rows)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(adapter, save_embedding_layers=True)
    tokenizer.save_pretrained(adapter)
    sftlib("export", adapter, "--output", tmp_path / "out").succeeded()
    assert read(tmp_path / "out/generation_config.json")["eos_token_id"] == [259, 257]
    expected = model(IDS + 220).logits
    torch.testing.assert_close(reference.load(tmp_path / "out")(IDS + 220).logits, expected, atol=1e-5, rtol=1e-4)

    run = tmp_path / "run"
    sftlib("train", *flags, "--init-adapter", adapter, "--ckpt-folder", run).succeeded()
    before, after = (row["val_loss"] for row in runs.metrics(run, "val_loss"))
    assert before == pytest.approx(validation_loss(model, run), rel=1e-5)
    assert evaluated(run, tmp_path) == pytest.approx(after, rel=1e-5)


def no_folder_can_be_replaced(folder):
    """As the kernel treats a mount point."""
    rename = Path.rename

    def refusing(path, target):
        if folder in (path, target) or (folder in Path(target).parents) != (folder in path.parents):
            raise OSError(16, "Device or resource busy")
        return rename(path, target)

    Path.rename = refusing


def test_an_empty_mount_point_is_filled_from_within(tmp_path):
    flags, out = runs.tiny_run(tmp_path), tmp_path / "volume"
    (out / "lost+found").mkdir(parents=True)
    sftlib("train", *flags, "--lora-r", 2, "--max-steps", 1, "--ckpt-folder", tmp_path / "run").succeeded()
    sftlib("export", tmp_path / "run", "--output", out, before=partial(no_folder_can_be_replaced, out)).succeeded()
    sftlib("verify", out).succeeded()
    assert not list(out.glob(".*")) and not list(tmp_path.glob(".*"))
