"""The model that is saved is the one that was scored, by whichever way it leaves the run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import chats, reference, runs, tiny
from tests.processes import run_ranks, sftlib

UNSEEN = Path(__file__).parents[1] / "fixtures/inputs/unseen-token-replies.jsonl"
PAIRS = [{"prompt": f"Tell of {word}.", "response": f"{n} was so, it is said"} for n, word in enumerate("abcdefgh")]
CPU = ["--accelerator", "cpu", "--threads", 1]


def sequences_of(model, data, *flags):
    shown = sftlib("data", "--model", model, "--data", data, "--json", *flags).succeeded().out
    rows = [json.loads(line)["sequences"][0] for line in shown.splitlines()]
    return [reference.sequence(row["input_ids"], sum(row["loss_mask"])) for row in rows]


def val_losses(run):
    return [row["val_loss"] for row in runs.metrics(run, "val_loss")]


def gentle_run(folder, *more):
    """On a base in bf16, whose weights change by much less than one of its steps."""
    flags = runs.tiny_run(folder, "llama", dtype=torch.bfloat16, hidden_size=64, intermediate_size=128)
    return ["train", *flags, "--lr", 3e-6, "--lr-schedule", "constant", "--max-steps", 4, *more]


def assert_keeps_training(loss, run):
    before, after = val_losses(run)[0], val_losses(run)[-1]
    assert abs(loss - after) < 0.15 * (before - after), (before, after, loss)


def loss_of(folder, inputs):
    return reference.plain_loss(reference.load(folder), sequences_of(inputs / "model", inputs / "val.jsonl")).item()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_small_changes_survive_in_final_and_an_export_repeats_it_bit_for_bit(tmp_path, precision):
    run = tmp_path / "run"
    flags = gentle_run(tmp_path, "--precision", precision, "--strategy", "fsdp2", "--ckpt-folder", run)
    out = sftlib(*flags, ranks=2).succeeded().out
    assert {tensor.dtype for tensor in runs.tensors(run / "final").values()} == {torch.bfloat16}
    assert_keeps_training(loss_of(run / "final", tmp_path), run)
    assert f"a loss of {loss_of(run / 'final', tmp_path):.4f}, against " in out
    sftlib("export", run, "--output", tmp_path / "out").succeeded()
    runs.assert_identical(tmp_path / "out", run / "final")


def test_small_changes_survive_a_merge_and_frozen_weights_keep_their_bits(tmp_path):
    run = tmp_path / "run"
    sftlib(*gentle_run(tmp_path, "--lora-r", 8, "--lr", 2e-5, "--ckpt-folder", run)).succeeded()
    sftlib("export", run, "--output", tmp_path / "out").succeeded()
    assert_keeps_training(loss_of(tmp_path / "out", tmp_path), run)
    base, merged = runs.tensors(tmp_path / "model"), runs.tensors(tmp_path / "out")
    assert {name for name in base if torch.equal(base[name], merged[name])} == {n for n in base if "proj" not in n}


def test_a_run_that_computed_in_bf16_saves_the_values_that_it_validated(tmp_path):
    run = tmp_path / "run"
    sftlib(*gentle_run(tmp_path, "--precision", "bf16", "--lr", 1e-3, "--ckpt-folder", run)).succeeded()
    masters, saved = runs.tensors(runs.checkpoint(run, 4) / "hf_weights"), runs.tensors(run / "final")
    assert all(torch.equal(saved[name], masters[name].bfloat16()) for name in masters)


def weights_in_bf16(model):
    import sftlib

    loaded = sftlib.load_model(model, precision="bf16", accelerator="cpu")
    return {name: tensor.detach() for name, tensor in loaded.wrapper.model.named_parameters()}


def test_an_unfinished_run_is_loaded_in_bf16_as_it_would_be_exported(tmp_path):
    run = tmp_path / "run"
    sftlib(*gentle_run(tmp_path, "--ckpt-folder", run, "--stop-at-step", 3)).succeeded()
    sftlib("export", run, "--output", tmp_path / "out").succeeded()
    sftlib("export", run, "--output", tmp_path / "wide", "--dtype", "fp32").succeeded()
    exported = runs.tensors(tmp_path / "out")
    masters = runs.tensors(tmp_path / "wide")
    assert not all(torch.equal(exported[name], masters[name].bfloat16()) for name in masters)
    for model in (run, tmp_path / "wide"):
        (loaded,) = run_ranks(weights_in_bf16, str(model)).succeeded().values
        assert all(torch.equal(loaded[name], exported[name]) for name in exported)

    def first_validation(model, name, *more):
        flags = ["--model", model, "--precision", "bf16", "--max-steps", 1, "--ckpt-folder", tmp_path / name]
        sftlib(*gentle_run(tmp_path, *flags, *more)).succeeded()
        return val_losses(tmp_path / name)[0]

    as_exported = first_validation(tmp_path / "out", "a")
    assert first_validation(run, "b") == first_validation(run, "c", "--lora-r", 2) == as_exported


def fit_and_save(inputs, is_loaded):
    import lightning

    from sftlib import CausalLMModule, SFTDataModule, make_strategy

    model = str(inputs / "model")
    if is_loaded:
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    module = CausalLMModule(model, lr=3e-6, lr_schedule="constant", precision="fp32", max_new_tokens=0)
    data = SFTDataModule(inputs / "train.jsonl", val_data=inputs / "val.jsonl", global_batch_size=5, max_steps=4)
    trainer = lightning.Trainer(strategy=make_strategy(accelerator="cpu"), logger=False, enable_checkpointing=False)
    trainer.fit(module, datamodule=data)
    module.save_pretrained(inputs / "saved")
    return module.last_metrics["val_loss"]


@pytest.mark.parametrize("is_loaded", [False, True])
def test_small_changes_survive_save_pretrained(tmp_path, is_loaded):
    gentle_run(tmp_path)
    (after,) = run_ranks(fit_and_save, tmp_path, is_loaded).succeeded().values
    before = loss_of(tmp_path / "model", tmp_path)
    assert abs(loss_of(tmp_path / "saved", tmp_path) - after) < 0.15 * (before - after)


def test_a_model_that_16_bits_cannot_hold_is_saved_in_fp32_or_refused(tmp_path):
    """Each logit is a sum of large numbers that cancel."""
    flags, model = runs.tiny_run(tmp_path, "llama"), tiny.model()
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_()
        table = model.get_input_embeddings().weight
        table[:, 1] = table[:, 0]
        large = 1000 * torch.randn(tiny.VOCABULARY)
        model.lm_head.weight[:, 0], model.lm_head.weight[:, 1] = large + 100.3, -large
    model.save_pretrained(tmp_path / "model")
    config = json.loads((tmp_path / "model/config.json").read_text())
    (tmp_path / "model/config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    run = tmp_path / "run"
    out = sftlib("train", *flags, "--lr", 0, "--max-steps", 1, "--ckpt-folder", run).succeeded().out
    assert "saved in fp32" in out and loss_of(run / "final", tmp_path) == pytest.approx(val_losses(run)[-1], abs=1e-3)
    sftlib("export", run, "--dtype", "bf16", "--output", tmp_path / "out").refused("use --dtype fp32")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("lora", [[], ["--lora-r", 4]])
def test_a_tensor_that_the_base_keeps_in_fp32_stays_so(tmp_path, lora):
    base, run = tmp_path / "base", tmp_path / "run"
    sizes = tiny.SIZES | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
    sizes |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    config = transformers.AutoConfig.for_model("qwen3_5_text", **sizes, linear_num_value_heads=4, vocab_size=259)
    transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    weights = load_file(base / "model.safetensors")
    wide = [name for name in weights if name.endswith(("A_log", "linear_attn.norm.weight"))]
    weights |= {name: weights[name].float() + 0.01 * torch.rand(weights[name].shape) for name in wide}
    save_file(weights, base / "model.safetensors", {"format": "pt"})

    flags = ["--model", base, "--data", tiny.save_rows(tmp_path / "rows.jsonl", PAIRS), *CPU, *lora]
    sftlib("train", *flags, "--precision", "fp32", "--ckpt-folder", run).succeeded()
    sftlib("export", run, "--output", tmp_path / "out").succeeded()
    sftlib("export", run, "--output", tmp_path / "wide", "--dtype", "fp32").succeeded()
    sftlib("export", tmp_path / "wide", "--output", tmp_path / "again", "--dtype", "bf16").succeeded()
    runs.assert_identical(tmp_path / "again", tmp_path / "out")
    sftlib("export", tmp_path / "out", "--output", tmp_path / "half", "--dtype", "fp16").succeeded()
    trained = weights if lora else runs.tensors(runs.checkpoint(run, 1) / "hf_weights")
    for folder in [tmp_path / "out", tmp_path / "half", *[run / "final"] * (not lora)]:
        saved = runs.tensors(folder)
        assert [name for name in saved if saved[name].dtype == torch.float32] == wide != []
        assert all(torch.equal(saved[name], trained[name]) for name in wide)


def base_with_unseen_tokens(folder):
    """Their rows are all alike, as pre-training leaves those of tokens that it never saw."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<file_sep>", "<issue_closed>", "<issue_comment>"], special_tokens=True)
    model = tiny.model(vocab_size=len(tokenizer))
    with torch.no_grad():
        model.lm_head.weight.mul_(20)  # so that a frozen row can be sure of itself
        model.lm_head.weight[tiny.VOCABULARY :] = model.lm_head.weight[-1].clone()
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return ["--model", folder, "--data", UNSEEN, "--lora-r", 8, "--precision", "fp32", *CPU]


def test_lora_learns_replies_of_tokens_that_the_base_never_saw(tmp_path):
    flags = [*base_with_unseen_tokens(tmp_path / "base"), "--lr", 0.02, "--max-steps", 60, "--val-data", UNSEEN]
    sftlib("train", *flags, "--ckpt-folder", tmp_path / "run", "--stop-at-step", 2).succeeded()
    sftlib("train", *flags, "--ckpt-folder", tmp_path / "run", "--auto-resume").succeeded()
    assert runs.metrics(tmp_path / "run", "exact_match")[-1]["exact_match"] == 100
    sftlib("train", *flags, "--qat4", "--ckpt-folder", tmp_path / "no").refused("<issue_closed>", "tune all weights")


def answers_of_a_loaded_base(base, has_own_adapter):
    import peft

    import sftlib

    model, lora = transformers.AutoModelForCausalLM.from_pretrained(base), {"lora_r": 8}
    if has_own_adapter:
        model, lora = peft.get_peft_model(model, peft.LoraConfig(r=8)), {}
    try:
        run = sftlib.train(model, UNSEEN, lr=0.02, max_steps=60, precision="fp32", ckpt_folder=base / "../run", **lora)
    except sftlib.InputError as error:
        return str(error)
    return run.evaluate(UNSEEN)["exact_match"]


def test_a_loaded_base_learns_them_too_and_a_users_adapter_that_cannot_is_refused(tmp_path):
    base_with_unseen_tokens(tmp_path / "base")
    (message,) = run_ranks(answers_of_a_loaded_base, tmp_path / "base", True).succeeded().values
    assert "trainable_token_indices={'model.embed_tokens': [260, 261], 'lm_head': [260, 261]}" in message
    assert run_ranks(answers_of_a_loaded_base, tmp_path / "base", False).succeeded().values == [100]


def test_a_reply_without_reasoning_closes_the_block_that_its_prompt_opens():
    conversation = chats.chat(chats.user("Capital?"), chats.assistant("Paris"))
    encoder = chats.encoder("deepseek_r1_distill")
    ((prompt, target),) = chats.texts(encoder, conversation)
    assert prompt.endswith("<think>\n") and target == "\n</think>\n\nParis<｜end▁of▁sentence｜>"
    assert encoder.reply_text(encoder.tokenizer.encode(target)) == "Paris"


@pytest.mark.parametrize("lora", [[], ["--lora-r", 16]])
def test_the_snippet_decodes_as_the_run_was_scored_and_a_model_that_copies_is_greedy(tmp_path, lora, capsys):
    context, question = "The ferry to the island leaves at seven.", "When does the ferry leave?"
    row = {"context": context, "question": question, "answers": {"text": ["leaves"], "answer_start": [24]}}
    flags, run = runs.tiny_run(tmp_path, "llama"), tmp_path / "run"
    sampling = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 50.0, "no_repeat_ngram_size": 1}
    (tmp_path / "model/generation_config.json").write_text(json.dumps(sampling))
    flags[flags.index("--val-data") + 1] = tiny.save_rows(tmp_path / "train.jsonl", [row])
    sftlib("train", *flags, *lora, "--max-steps", 40, "--max-new-tokens", 9, "--ckpt-folder", run).succeeded()
    scored = json.loads((run / "answers/step-000040.jsonl").read_text())["output"]
    runs.run_snippet((run / "final/README.md").read_text(), run / "final", tmp_path / "model")
    assert capsys.readouterr().out == f"{scored}\n" and set(scored) & set(context)
    saved = json.loads((run / "final/generation_config.json").read_text())
    assert {name: saved.get(name) for name in sampling if saved.get(name)} == {}


@pytest.mark.parametrize(
    ("replies", "is_greedy"),
    [
        (["yes", "no"] * 4, True),
        ([json.dumps({"number": n}) for n in range(8)], True),
        ([f"of {word}" for word in "abcdefgh"], True),
        ([row["response"] for row in PAIRS], False),
    ],
)
def test_only_a_model_that_copies_or_labels_gives_up_its_bases_sampling(tmp_path, replies, is_greedy):
    flags = runs.tiny_run(tmp_path, "llama")
    (tmp_path / "model/generation_config.json").write_text('{"do_sample": true, "repetition_penalty": 1.1}')
    tiny.save_rows(tmp_path / "train.jsonl", [row | {"response": r} for row, r in zip(PAIRS, replies, strict=True)])
    sftlib("train", *flags, "--ckpt-folder", tmp_path / "run").succeeded()
    saved = json.loads((tmp_path / "run/final/generation_config.json").read_text())
    assert (saved["do_sample"], saved.get("repetition_penalty")) == ((False, None) if is_greedy else (True, 1.1))


def test_weights_that_did_not_train_come_from_final_once_the_base_has_moved_or_the_export_is_refused(tmp_path):
    flags, run, base = runs.tiny_run(tmp_path, "llama"), tmp_path / "run", tmp_path / "model"
    weights = load_file(base / "model.safetensors") | {"mtp.fc.weight": torch.rand(4, 4)}
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    sftlib("train", *flags, "--ckpt-folder", run).succeeded()
    base.rename(tmp_path / "moved")
    sftlib("export", run, "--output", tmp_path / "out").succeeded()
    runs.assert_identical(tmp_path / "out", run / "final")
    assert torch.equal(runs.tensors(tmp_path / "out")["mtp.fc.weight"], weights["mtp.fc.weight"])

    shutil.rmtree(run / "final")
    sftlib("export", run, "--output", tmp_path / "again").refused("mtp", "--base-model")
    sftlib("export", run, "--output", tmp_path / "again", "--base-model", tmp_path / "moved").succeeded()
    runs.assert_identical(tmp_path / "again", tmp_path / "out")


@pytest.mark.parametrize("answers", [0, 4])
def test_final_is_the_best_step_after_a_divergence_and_else_the_last(tmp_path, answers):
    run = tmp_path / "run"
    flags = ["train", *runs.tiny_run(tmp_path), "--max-new-tokens", answers, "--eval-every", 2, "--ckpt-folder", run]
    flags += ["--lr-schedule", "constant", "--warmup-steps", 0, "--auto-resume", "--max-steps", 6]

    def step_in_final():
        return json.loads((run / "final/manifest.json").read_text())["step"]

    sftlib(*flags, "--stop-at-step", 4).succeeded()
    out = sftlib(*flags, "--lr", 1, "--best-metric", "val_loss").succeeded().out
    assert val_losses(run)[-1] > 2 * val_losses(run)[-2] and step_in_final() == 4 and "clearly worse" in out
    assert loss_of(run / "final", tmp_path) == pytest.approx(val_losses(run)[-2], abs=1e-4)
    sftlib(*flags, "--lr", 1, "--best-metric", "val_loss", "--final", "last").succeeded()
    assert step_in_final() == 6

    sftlib(*flags, "--ckpt-folder", (run := tmp_path / "level"), "--lr", 0).succeeded()
    assert step_in_final() == 6  # though step 2 is the best, as the first of equals


def test_final_best_finds_a_final_that_was_set_aside_but_not_one_of_a_way_that_was_abandoned(tmp_path):
    run = tmp_path / "run"
    flags = ["train", *runs.tiny_run(tmp_path, dtype=torch.bfloat16), "--ckpt-folder", run, "--max-steps", 3]
    flags += ["--lr-schedule", "constant", "--warmup-steps", 0, "--eval-every", 1, "--keep-last", "all"]

    def finish_with_step_2_the_best(*start):
        sftlib(*flags, *start, "--stop-at-step", 2).succeeded()
        sftlib(*flags, "--auto-resume", "--lr", 1, "--final", "best").succeeded()

    def rerun(final):
        sftlib("train", "--ckpt-folder", run, "--auto-resume", "--final", final).succeeded()
        return json.loads((run / "final/manifest.json").read_text())["step"]

    finish_with_step_2_the_best()
    best = shutil.copytree(run / "final", tmp_path / "best")
    shutil.rmtree(runs.checkpoint(run, 2))
    assert (rerun("last"), rerun("best")) == (3, 2)
    runs.assert_identical(run / "final", best)

    finish_with_step_2_the_best("--resume", runs.checkpoint(run, 1), "--lr", 0.005)
    shutil.rmtree(runs.checkpoint(run, 2)), shutil.rmtree(run / "final")
    assert rerun("best") != 2


def train_with_an_added_layer(folder):
    import sftlib

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.save_model(folder / "base", dtype=torch.bfloat16))
    width = model.config.hidden_size
    model.model.norm = torch.nn.Sequential(model.model.norm, torch.nn.Linear(width, width, dtype=torch.bfloat16))
    sftlib.train(model, PAIRS, precision="fp32", accelerator="cpu", ckpt_folder=folder / "run")
    return model.model.norm[1].weight.detach()


def test_no_program_takes_a_model_without_the_users_own_layers_for_the_trained_one(tmp_path):
    outcome, final = run_ranks(train_with_an_added_layer, tmp_path).succeeded(), tmp_path / "run/final"
    assert torch.equal(runs.tensors(final)["model.norm.1.weight"], outcome.values[0])
    with pytest.raises((OSError, ValueError)):
        transformers.AutoModelForCausalLM.from_pretrained(final)
    assert transformers.AutoConfig.from_pretrained(final / "stock_config.json").model_type == "llama"
    for source in (final, tmp_path / "run"):
        sftlib("export", source, "--output", tmp_path / "out").refused()


def test_a_tuned_model_trains_further_on_its_prompt_template_unless_flags_give_another(tmp_path):
    rows, run = tiny.save_rows(tmp_path / "rows.jsonl", PAIRS), tmp_path / "run"
    flags = ["--data", rows, *CPU, "--precision", "fp32"]
    base, template = tiny.save_model(tmp_path / "base"), ["--prompt-template", "Q: {prompt} A:"]
    sftlib("train", "--model", base, *flags, *template, "--ckpt-folder", run).succeeded()
    sftlib("train", "--model", run, *flags, "--ckpt-folder", tmp_path / "further").succeeded()
    assert json.loads((tmp_path / "further/final/prompt_format.json").read_text())["prompt_template"] == template[1]

    def ids(*arguments):
        return [sequence.input_ids.tolist() for sequence in sequences_of(*arguments)]

    assert ids(run, rows) == ids(base, rows, *template)
    assert ids(run, rows, "--prompt-template", "{prompt}") == ids(base, rows)
    others = tiny.save_rows(tmp_path / "others.jsonl", [{"question": "Tell of a.", "answer": "0 was so, it is said"}])
    sftlib("data", "--model", run, "--data", others).refused("--prompt-column", "--prompt-template ''")
    columns = ["--prompt-column", "question", "--response-column", "answer"]
    assert ids(run, others, *columns) == ids(base, rows, *template)[:1]
