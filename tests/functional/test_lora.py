"""LoRA, 4-bit-aware training and Adafactor: options on the one training path."""

import json
import shutil
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from sftlib import InputError, load_model
from sftlib.model.quantization import fake_quantize
from tests import reference, runs, tiny
from tests.fitting import fit, weights
from tests.processes import run_ranks, sftlib
from tests.unit.test_quantization import codes_and_scales, rounded_by_gguf, rounded_by_numpy

STEP = reference.awkward_step()
LAYOUTS = [("single", 1), ("ddp", 2), ("fsdp2", 2)]
OPTIONS = {
    "lora": {"lora_r": 4},
    "qat": {"qat4": True},
    "lora+qat": {"lora_r": 4, "qat4": True},
    "adafactor": {"optimizer": "adafactor", "weight_decay": 0.1},
}


def as_flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def trained_adapter(base, folder, **options):
    """Made by peft alone, with both halves random, so that each has a gradient."""
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **{"target_modules": "all-linear"} | options)
    model = peft.get_peft_model(reference.load(base), config)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def plain_qat_gradients(model, step):
    """Through a plain model whose weights are `w + (round(w) - w).detach()`, with each adapter added to its `w`."""
    merged = {}
    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            delta = layer.lora_B["default"].weight @ layer.lora_A["default"].weight * 6 / 4
            merged[f"{name}.weight"] = layer.base_layer.weight + delta
    plain = reference.load(model.name_or_path)
    effective = {
        name: merged[name] if name in merged else model.get_parameter(name) for name, _ in plain.named_parameters()
    }
    for name, weight in effective.items():
        if weight.ndim == 2:
            effective[name] = (
                weight + (torch.tensor(rounded_by_numpy(weight.detach().numpy())).float() - weight).detach()
            )
    loss = reference.plain_loss(lambda **inputs: torch.func.functional_call(plain, effective, kwargs=inputs), step)
    loss.backward()
    return loss.item(), {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def first_step(base, strategy, variants, layout=None):
    watches = [
        fit(base, reference.as_rows(STEP), strategy, {"micro_batch_tokens": 48} | v, layout=layout)[1] for v in variants
    ]
    return [(watch.rows[0]["loss"], watch.gradients[0]) for watch in watches]


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)
def test_gradients_equal_the_plain_loops(tmp_path, strategy, ranks):
    base = tiny.save_model(tmp_path / "base", "tied")
    on_head = trained_adapter(base, tmp_path / "head", target_modules=["q_proj", "lm_head"]).get_base_model()
    adapted = trained_adapter(base, tmp_path / "adapter").get_base_model()
    expected = [reference.plain_gradients(on_head, STEP), plain_qat_gradients(adapted, STEP)]
    expected.append(plain_qat_gradients(reference.load(base), STEP))
    variants = [
        {"init_adapter": tmp_path / "head"},
        {"init_adapter": tmp_path / "adapter", "qat4": True},
        {"qat4": True},
    ]
    found = run_ranks(first_step, base, strategy, variants, ranks=ranks).succeeded().values[-1]
    for (loss, gradients), (plain_loss, plain_gradients) in zip(found, expected, strict=True):
        assert loss == pytest.approx(plain_loss, rel=1e-5)
        assert reference.relative_error(gradients, plain_gradients) < 1e-4


def three_updates(base, strategy, variants, layout=None):
    common = {"lr": 1e-2, "lr_schedule": "constant", "eps": 1e-4, "grad_clip": 0.7, "micro_batch_tokens": 48}
    data = {"global_batch_size": 4, "shuffle": "none"}
    return [weights(fit(base, reference.as_rows(STEP), strategy, common | v, data, layout)[0]) for v in variants]


def test_updates_on_ddp_and_fsdp2_are_those_of_one_process(tmp_path):
    base, variants = tiny.save_model(tmp_path, "tied"), list(OPTIONS.values())
    alone = three_updates(base, "single", variants)
    for strategy in ("ddp", "fsdp2"):
        shared = run_ranks(three_updates, base, strategy, variants, ranks=2).succeeded().values[1]
        assert [reference.relative_error(*pair) < 1e-4 for pair in zip(shared, alone, strict=True)] == [True] * 4


@pytest.mark.parametrize(
    ("name", "strategy", "ranks"), [("gpt2", "single", 1), ("experts", "fsdp2", 2), ("tied", "fsdp2", 3)]
)
def test_adafactor_gives_torchs_updates(tmp_path, name, strategy, ranks):
    base = tiny.save_model(tmp_path, name)
    plain = reference.load(base)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in plain.parameters()]
    optimizer = torch.optim.Adafactor(groups, lr=1e-2)
    for start in (0, 4, 8):
        reference.plain_gradients(plain, STEP[start : start + 4])
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.7)
        optimizer.step()
    (ours,) = run_ranks(three_updates, base, strategy, [OPTIONS["adafactor"]], ranks=ranks).succeeded().values[0]
    before = dict(reference.load(base).named_parameters())
    # A key's bias has no gradient but rounding, which Adafactor scales up to a full step.
    moves = [
        (n, ours[n] - before[n].detach(), (p - before[n]).detach())
        for n, p in plain.named_parameters()
        if "c_attn.bias" not in n
    ]
    assert reference.relative_error({n: own for n, own, _ in moves}, {n: theirs for n, _, theirs in moves}) < 1e-3


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)
@pytest.mark.parametrize("option", OPTIONS)
def test_each_resumes_bit_exactly(tmp_path, option, strategy, ranks):
    flags = [*runs.tiny_run(tmp_path), *as_flags(OPTIONS[option]), "--strategy", strategy]
    flags += ["--lora-dropout", 0.2, "--precision", "bf16"] if option == "lora" else []
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    sftlib("train", *flags, "--ckpt-folder", unbroken, "--save-every", 2, ranks=ranks).succeeded()
    resume = ["--resume", runs.checkpoint(unbroken, 2)]
    assert (
        "Restore validated" in sftlib("train", *flags, *resume, "--ckpt-folder", resumed, ranks=ranks).succeeded().out
    )
    runs.assert_identical(runs.checkpoint(resumed, 3), runs.checkpoint(unbroken, 3))
    if strategy == "fsdp2":
        moved = sftlib("train", *flags, *resume, "--strategy", "single", "--ckpt-folder", tmp_path / "moved")
        assert "Restore validated" in moved.succeeded().out


def validation_loss(model, run):
    """By the plain loop, on the run's validation data."""
    data = sftlib("data", "--model", run, "--data", run.parent / "val.jsonl", "--json").succeeded().out
    rows = [json.loads(line)["sequences"][0] for line in data.splitlines()]
    return reference.plain_loss(model, [(row["input_ids"], np.array(row["loss_mask"], bool)) for row in rows]).item()


@pytest.mark.parametrize(("name", "ranks"), [("tied", 2), *product(["gpt2", "experts", "neox", "mamba"], [1, 2])])
def test_the_adapter_and_its_merge_are_the_trained_model(tmp_path, name, ranks):
    more = ["--lora-targets", "all-linear,lm_head"] if name == "tied" else []
    flags, run = [*runs.tiny_run(tmp_path, name), "--lora-r", 4, *more], tmp_path / "run"
    sftlib("train", *flags, "--strategy", "fsdp2", "--ckpt-folder", run, ranks=ranks).succeeded()
    sftlib("export", run / "final", "--output", tmp_path / "merged").succeeded()
    sftlib("verify", run).succeeded()

    assert all(".lora_" in key and tensor.dtype == torch.float32 for key, tensor in runs.tensors(run).items())
    adapted = peft.PeftModel.from_pretrained(reference.load(tmp_path / "model"), run / "final")
    before, trained = (row["val_loss"] for row in runs.metrics(run, "val_loss"))
    assert trained < before - 0.01 and validation_loss(adapted, run) == pytest.approx(trained, rel=1e-5)
    ids = torch.arange(40)[None]
    torch.testing.assert_close(
        reference.load(tmp_path / "merged")(ids).logits, adapted(ids).logits, atol=1e-5, rtol=1e-4
    )


def test_a_frozen_base_is_bf16_when_computing_in_bf16_and_the_default_rate_is_higher(tmp_path):
    module, watch = fit(tiny.save_model(tmp_path), reference.as_rows(STEP), module={"lora_r": 2, "precision": "bf16"})
    dtypes = {(parameter.requires_grad, parameter.dtype) for parameter in module.model.parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)} and watch.rows[0]["lr"] == 3e-3


@pytest.mark.parametrize(
    ("name", "option"), [("llama", "lora+qat"), ("tied", "qat"), ("gpt2", "lora+qat"), ("experts", "qat")]
)
def test_a_qat_export_is_on_the_grid_and_is_the_model_that_validation_saw(tmp_path, name, option):
    flags, run, out = [*runs.tiny_run(tmp_path, name), *as_flags(OPTIONS[option])], tmp_path / "run", tmp_path / "out"
    sftlib("train", *flags, "--ckpt-folder", run).succeeded()
    sftlib("export", run, "--output", out).succeeded()
    for source in (run, out):
        sftlib("export", source, "--output", tmp_path / "bf16", "--dtype", "bf16").refused("bf16 cannot hold")

    for key, tensor in runs.tensors(out).items():
        assert tensor.dtype == torch.float16
        if tensor.ndim == 2:
            weight = (tensor.T if name == "gpt2" and ".h." in key else tensor).numpy()
            codes, scales = codes_and_scales(weight)
            on_grid = np.allclose((codes - 7) * scales, weight, rtol=2e-3, atol=1e-7)
            assert on_grid != key.endswith("moe.gate.weight"), key
            assert not on_grid or (codes_and_scales(fake_quantize(torch.tensor(weight)).numpy())[0] == codes).all()
    config = json.loads((out / "config.json").read_text())
    assert name == "gpt2" or (config["rope_theta"], config["rope_scaling"]) == (
        config["rope_parameters"]["rope_theta"],
        None,
    )
    trained = runs.metrics(run, "val_loss")[-1]["val_loss"]
    assert validation_loss(reference.load(out), run) == pytest.approx(trained, rel=1e-4)
    assert evaluated(runs.checkpoint(run, 3), tmp_path) == pytest.approx(trained, rel=1e-5)


def evaluated(model, folder, *more):
    flags = ["--data", folder / "val.jsonl", "--precision", "fp32", "--max-new-tokens", 0, "--json", *more]
    return json.loads(sftlib("evaluate", "--model", model, *flags).succeeded().out)["loss"]


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    flags = runs.tiny_run(folder, "llama")
    sftlib("train", *flags, "--lora-r", 4, "--ckpt-folder", folder / "run").succeeded()
    return flags, folder / "run"


def test_round4_scores_the_merged_model_as_it_would_be_after_rounding(lora_run):
    run = lora_run[1]
    merged = peft.PeftModel.from_pretrained(reference.load(run.parent / "model"), run / "final").merge_and_unload()
    assert evaluated(run, run.parent) == pytest.approx(validation_loss(merged, run), rel=1e-5)
    for parameter in merged.parameters():
        if parameter.ndim == 2:
            parameter.data = torch.tensor(rounded_by_numpy(parameter.detach().numpy())).float()
    assert evaluated(run, run.parent, "--round4") == pytest.approx(validation_loss(merged, run), rel=1e-5)


def test_init_adapter_starts_where_the_adapter_ended_and_a_moved_base_can_be_named(lora_run, tmp_path):
    flags, run = lora_run
    sftlib("train", *flags, "--init-adapter", run, "--ckpt-folder", tmp_path / "next").succeeded()
    ended = runs.metrics(run, "val_loss")[-1]["val_loss"]
    assert runs.metrics(tmp_path / "next", "val_loss")[0]["val_loss"] == ended

    config = shutil.copytree(run / "final", tmp_path / "adapter") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "/gone"}))
    sftlib("generate", "--model", config.parent, "--prompt", "a").refused("--base-model")
    assert evaluated(config.parent, run.parent, "--base-model", run.parent / "model") == pytest.approx(ended, rel=1e-5)


def test_another_base_or_shape_is_refused(lora_run, tmp_path):
    flags, run = [*lora_run[0], "--ckpt-folder", tmp_path / "run"], lora_run[1]
    changed = reference.load(run.parent / "model")
    changed.model.layers[1].mlp.up_proj.weight.data[0, 0] += 1
    changed.save_pretrained(tmp_path / "changed")
    tiny.tokenizer().save_pretrained(tmp_path / "changed")
    trained_adapter(tiny.save_model(tmp_path / "wide", hidden_size=64), tmp_path / "foreign")
    for mistake, phrase in [
        (["--model", tmp_path / "changed", "--init-adapter", run], "is for another base model"),
        (["--model", tmp_path / "changed", "--lora-r", 4, "--resume", run], "fingerprint of the base model was"),
        (["--model", tmp_path / "foreign", "--base-model", run.parent / "model"], "is for another base model"),
        (["--init-adapter", run, "--lora-r", 8], "--lora-r is 8"),
        (["--resume", run, "--lora-r", 8], "--lora-r was 4 and is now 8"),
        (["--resume", run, "--set", "lora_r=None"], "--lora-r was 4 and is now not set"),
        (["--lora-r", 4, "--lora-targets", "q_proj,vproj"], "no linear layer named vproj; did you mean v_proj?"),
        (["--lora-r", 4, "--qat4", "--lora-dropout", 0.1], "--lora-dropout"),
        (["--lora-alpha", 8], "applies only to LoRA"),
        (["--lora-r", 4, "--load-in-4bit", "--strategy", "fsdp2"], "cannot be sharded"),
    ]:
        sftlib("train", *flags, *mistake).refused(phrase)
    assert not (tmp_path / "run").exists()


def test_a_foreign_adapter_on_a_base_of_another_name_is_refused_until_that_base_is_named(tmp_path):
    base, adapter, run = tmp_path / "model", tmp_path / "adapter", tmp_path / "run"
    flags = [*runs.tiny_run(tmp_path, "llama"), "--ckpt-folder", run, "--auto-resume"]
    adapted = trained_adapter(shutil.copytree(base, tmp_path / "elsewhere"), adapter)
    named = ["--model", adapter, "--base-model", base]
    sftlib("train", *flags, "--init-adapter", adapter).refused("elsewhere as its base", " ".join(map(str, named)))
    sftlib("train", *flags, *named, "--stop-at-step", 1).succeeded()
    assert "Restore validated" in sftlib("train", *flags, *named).succeeded().out
    assert runs.metrics(run, "val_loss")[0]["val_loss"] == pytest.approx(validation_loss(adapted, run), rel=1e-5)


@pytest.mark.parametrize("is_peft_model", [False, True])
def test_an_adapter_on_a_changed_base_is_refused_until_that_base_is_saved(tmp_path, is_peft_model):
    model, rows = reference.load(tiny.save_model(tmp_path / "base")), tiny.squad_rows(1)
    model.model.norm.weight.data *= 2
    if is_peft_model:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2))
    with pytest.raises(InputError, match=r"model\.norm\.weight is no longer that of .*save_pretrained"):
        fit(model, rows, module={} if is_peft_model else {"lora_r": 2})

    (model.unload() if is_peft_model else model).save_pretrained(tmp_path / "changed")
    tiny.tokenizer().save_pretrained(tmp_path / "changed")
    module, _ = fit(reference.load(tmp_path / "changed"), rows, module={"lora_r": 2, "lr": 0.1})
    assert_saves_itself(module, rows, tmp_path / "adapter")


def assert_saves_itself(module, rows, folder):
    module.save_pretrained(folder)
    saved, live = load_model(folder, precision="fp32"), load_model(module)
    loss = live.evaluate(rows, max_new_tokens=0)["loss"]
    assert saved.evaluate(rows, max_new_tokens=0)["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    "holds", [{}, {"trainable_token_indices": [259]}, {"modules_to_save": ["embed_tokens", "lm_head"]}], ids=str
)
def test_a_base_may_have_grown_by_rows_that_its_adapter_holds(tmp_path, holds):
    model = reference.load(tiny.save_model(tmp_path / "base", "llama" if "modules_to_save" in holds else "tied"))
    tokenizer, rows = tiny.tokenizer(), [{"prompt": "Say <new>", "response": "Yes"}]
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(260)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **holds))
    train = partial(fit, model, rows, module={"tokenizer": tokenizer, "lr": 0.1})
    if holds:
        assert_saves_itself(train()[0], rows, tmp_path / "adapter")
    else:
        with pytest.raises(InputError, match=r"embed_tokens\.weight is no longer that of"):
            train()


def test_a_stop_token_that_was_never_trained_trains_by_its_row_or_by_an_adapter_on_the_head(tmp_path):
    flags = [*runs.tiny_run(tmp_path, "llama"), "--lora-r", 4, "--max-steps", 1]
    assert "not learnt" not in sftlib("train", *flags, "--ckpt-folder", tmp_path / "a").succeeded().out
    model = reference.load(tmp_path / "model")
    model.lm_head.weight.data[257] = model.lm_head.weight.data[258] * 1.01
    model.save_pretrained(tmp_path / "unseen")
    tiny.tokenizer().save_pretrained(tmp_path / "unseen")
    flags += ["--model", tmp_path / "unseen"]
    assert "has not learnt: </s>" in sftlib("train", *flags, "--ckpt-folder", tmp_path / "b").succeeded().out
    fixed = sftlib("train", *flags, "--lora-targets", "all-linear,lm_head", "--ckpt-folder", tmp_path / "c").succeeded()
    assert "not learnt" not in fixed.out


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS[:2])
def test_qlora_has_the_gradients_of_peft_on_bitsandbytes_and_resumes(tmp_path, strategy, ranks):
    from transformers import BitsAndBytesConfig

    flags = runs.tiny_run(tmp_path, "llama", hidden_size=64, intermediate_size=128, head_dim=16)
    trained_adapter(tmp_path / "model", tmp_path / "adapter")
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "model", quantization_config=four_bits, device_map="cpu")
    plain = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).train().get_base_model()
    plain_loss, plain_gradients = reference.plain_gradients(plain, STEP)
    variants = [{"init_adapter": tmp_path / "adapter", "load_in_4bit": True}]
    ((loss, gradients),) = (
        run_ranks(first_step, str(tmp_path / "model"), strategy, variants, ranks=ranks).succeeded().values[0]
    )
    assert loss == pytest.approx(plain_loss, rel=1e-5) and reference.relative_error(gradients, plain_gradients) < 1e-4

    flags += ["--lora-r", 4, "--load-in-4bit", "--strategy", strategy, "--save-every", 2]
    sftlib("train", *flags, "--ckpt-folder", tmp_path / "a", ranks=ranks).succeeded()
    sftlib(
        "train", *flags, "--resume", runs.checkpoint(tmp_path / "a", 2), "--ckpt-folder", tmp_path / "b", ranks=ranks
    ).succeeded()
    runs.assert_identical(tmp_path / "b/final", tmp_path / "a/final")
    assert evaluated(tmp_path / "a", tmp_path) == pytest.approx(
        runs.metrics(tmp_path / "a", "val_loss")[-1]["val_loss"], rel=1e-5
    )
    sftlib("export", tmp_path / "a", "--output", tmp_path / "merged").succeeded()


def test_a_released_qlora_checkpoint_resumes_and_opens_at_any_precision_on_its_own_base_only(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/qlora-1", tmp_path, dirs_exist_ok=True)
    base, saved = tmp_path / "base", tmp_path / "step-000002"
    data = ["--data", tmp_path / "train.jsonl", "--accelerator", "cpu"]
    train = ["train", "--model", base, *data, "--global-batch-size", 4, "--lr", 1e-2, "--threads", 1, "--lora-r", 2]
    train += ["--lora-targets", "q_proj", "--load-in-4bit", "--resume", saved, "--ckpt-folder"]
    evaluate = ["evaluate", "--model", saved, "--base-model", base, *data, "--max-new-tokens", 0, "--precision"]
    sftlib(*train, tmp_path / "same").succeeded()
    assert runs.losses(tmp_path / "same") == pytest.approx(json.loads((tmp_path / "losses.json").read_text())[2:])
    sftlib(*train, tmp_path / "narrower", "--precision", "bf16").succeeded()
    sftlib(*evaluate, "fp16").succeeded()
    other = reference.load(base)
    other.model.layers[0].mlp.up_proj.weight.data[0] *= -1
    other.save_pretrained(base)
    sftlib(*train, tmp_path / "other").refused("for another base model")
    sftlib(*evaluate, "fp32").refused("for another base model")


@pytest.mark.parametrize("lora", [[], ["--lora-r", 4]])
def test_an_export_for_q4_0_keeps_its_codes_in_the_gguf_package_and_is_what_validation_saw(tmp_path, lora):
    flags = [*runs.tiny_run(tmp_path, "llama", intermediate_size=64), *lora, "--qat4"]
    run, out = tmp_path / "run", tmp_path / "out"
    sftlib("train", *flags, "--qat-grid", "q4_0", "--ckpt-folder", run).succeeded()
    sftlib("train", *flags, "--ckpt-folder", run, "--auto-resume", "--qat-grid", "q4f16_1").refused("--qat4 was q4_0")
    sftlib("export", run, "--output", out).succeeded()
    model = reference.load(out)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            rounded = torch.tensor(rounded_by_gguf(parameter.detach().numpy()))
            assert torch.equal(rounded.half().float(), parameter) != (name == "lm_head.weight"), name
    before, trained = (row["val_loss"] for row in runs.metrics(run, "val_loss"))
    assert validation_loss(model, run) == pytest.approx(trained, rel=1e-4)
    assert evaluated(tmp_path / "model", tmp_path, "--round4", "--qat-grid", "q4_0") == pytest.approx(before, rel=1e-6)


def without_the_compiler():
    """torchao compiles its update for each shape, which takes seconds apiece."""
    torch.compiler.set_stance("force_eager")


def test_adamw8bit_gives_torchaos_updates_keeps_bytes_and_resumes_exactly(tmp_path):
    from torchao.optim import AdamW8bit

    flags = [*runs.tiny_run(tmp_path, "llama", intermediate_size=128), "--optimizer", "adamw8bit", "--save-every", 2]
    train = partial(sftlib, "train", *flags, before=without_the_compiler)
    train("--ckpt-folder", tmp_path / "a", ranks=2).succeeded()
    train("--ckpt-folder", tmp_path / "b", "--resume", runs.checkpoint(tmp_path / "a", 2), ranks=2).succeeded()
    runs.assert_identical(runs.checkpoint(tmp_path / "b", 3), runs.checkpoint(tmp_path / "a", 3))
    saved = runs.tensors(runs.checkpoint(tmp_path / "a", 3))
    assert saved["model.layers.0.mlp.up_proj.weight.exp_avg_codes"].dtype == torch.uint8
    train("--ckpt-folder", tmp_path / "c", "--strategy", "fsdp2").refused("no other layout could resume it")

    plain = reference.load(tmp_path / "model")
    before = {name: parameter.detach().clone() for name, parameter in plain.named_parameters()}
    optimizer = AdamW8bit(plain.parameters(), lr=1e-2, eps=1e-4, weight_decay=0)
    with torch.compiler.set_stance("force_eager"):
        for start in (0, 4, 8):
            reference.plain_gradients(plain, STEP[start : start + 4])
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.7)
            optimizer.step()
        (ours,) = three_updates(str(tmp_path / "model"), "single", [{"optimizer": "adamw8bit"}])
    theirs = {name: parameter.detach() - before[name] for name, parameter in plain.named_parameters()}
    assert reference.relative_error({name: ours[name] - before[name] for name in ours}, theirs) < 1e-3


@pytest.mark.parametrize("layers", [2, 12])  # peft shortens a long list of names
def test_shared_experts_get_adapters_and_stacked_ones_do_not(tmp_path, monkeypatch, layers):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_hidden_layers": layers}
    monkeypatch.setitem(
        tiny.MODELS, "shared", ("qwen2_moe", tiny.SIZES | sizes | {"shared_expert_intermediate_size": 8})
    )
    flags = [*runs.tiny_run(tmp_path, "shared"), "--lora-r", 4, "--lora-dropout", 0.05, "--max-steps", 1]
    out = sftlib("train", *flags, "--ckpt-folder", tmp_path / "run").succeeded().out
    saved = runs.tensors(tmp_path / "run/final")
    assert sum(".shared_expert." in name for name in saved) == 6 * layers and not any(".experts" in n for n in saved)
    assert f"of which {sum(tensor.numel() for tensor in saved.values()):,} train" in out
    loaded = peft.PeftModel.from_pretrained(reference.load(tmp_path / "model"), tmp_path / "run/final")
    assert peft.get_peft_model_state_dict(loaded).keys() == saved.keys()
