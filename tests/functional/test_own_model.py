"""A loaded model, a PeftModel, a loss and an optimizer of one's own: the plain loop's gradient, and an exact resume."""

import copy
import functools
import json
import os

import peft
import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import sftlib
from tests import fitting, reference, runs, tiny
from tests.chats import CHATML, assistant, user
from tests.processes import run_ranks

STEP = reference.awkward_step()
ROWS = reference.as_rows(STEP)
PAIRS = [{"prompt": f"{n}+{n}=", "response": str(2 * n)} for n in range(8)]
LAYOUTS = [("single", 1), ("ddp", 2), ("fsdp2", 2)]
smoothed = functools.partial(functional.cross_entropy, label_smoothing=0.2, reduction="none")


def patched():
    """Part frozen, with a forward pass replaced, a hook, and a layer that transformers does not know."""
    model = tiny.model("tied")
    model.model.layers[0].self_attn.requires_grad_(False)
    mlp = model.model.layers[1].mlp
    mlp.gain = torch.nn.Linear(32, 32)
    forward = mlp.forward
    mlp.forward = lambda hidden: mlp.gain(forward(hidden))
    model.model.norm.register_forward_hook(lambda _module, _inputs, output: 1.5 * output)
    return model


def adapted(config):
    model = peft.get_peft_model(tiny.model(), config)
    for parameter in model.parameters():  # or a new adapter would change nothing, and hide a wrong gradient
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


CASES = {
    "patched": (patched, {}),
    "dora": (lambda: adapted(peft.LoraConfig(r=2, use_dora=True, target_modules="all-linear")), {}),
    "ia3": (lambda: adapted(peft.IA3Config(modules_to_save=["norm"])), {}),
    "smoothing": (tiny.model, {"loss": smoothed}),
}


def inner(model):
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def plain_gradients(model, loss=None):
    if loss is None:
        return reference.plain_gradients(inner(model), STEP)[1]
    total = 0
    for ids, mask in STEP:
        ids, mask = torch.tensor(ids).long(), torch.tensor(mask)
        total += loss(model(ids[None]).logits[0, :-1][mask[1:]], ids[mask]).sum()
    (total / sum(mask.sum() for _, mask in STEP)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def state_of(model):
    """All of it but the weights' values."""
    modules = {
        name: (type(module), sorted(vars(module)), len(module._forward_hooks), len(module._forward_pre_hooks))
        for name, module in model.named_modules()
    }
    return modules, {name: (id(own), own.dtype, own.requires_grad) for name, own in model.named_parameters()}


def fit(model, strategy, module=None, **more):
    settings = {"tokenizer": tiny.tokenizer(), "lr": 1e-2, "micro_batch_tokens": 64} | (module or {})
    return fitting.fit(model, more.pop("rows", ROWS), strategy, settings, **more)


def gradient_and_resume(case, strategy, folder):
    make, settings = CASES[case]
    three_steps = {"data": {"max_steps": 3}}
    model = make()
    before, first = state_of(model), copy.deepcopy(model.state_dict())
    module, watch = fit(model, strategy, settings, **three_steps)
    error = reference.relative_error(watch.gradients[0], plain_gradients(make(), settings.get("loss")))
    assert module.model is model and state_of(model) == before
    changed = {name for name, own in model.named_parameters() if not own.equal(first[name])}
    assert changed and all(model.get_parameter(name).requires_grad for name in changed)
    assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()

    stopped, _ = fit(make(), strategy, settings, max_steps=2, **three_steps)
    stopped.trainer.save_checkpoint(folder / "saved")
    resumed = make()
    fit(resumed, strategy, settings, ckpt_path=folder / "saved", **three_steps)
    assert all(resumed.state_dict()[name].equal(tensor) for name, tensor in model.state_dict().items())
    fit(resumed, strategy, settings)  # it can be sharded again
    return error


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)
@pytest.mark.parametrize("case", CASES)
def test_it_has_the_plain_loops_gradient_resumes_exactly_and_comes_back_as_it_was(case, strategy, ranks, tmp_path):
    assert max(run_ranks(gradient_and_resume, case, strategy, tmp_path, ranks=ranks).succeeded().values) < 1e-4


def resumed_with_other_layers(folder):
    fit(patched(), "single")[0].trainer.save_checkpoint(folder / "saved")
    narrower, without = patched(), patched()
    narrower.model.layers[1].mlp.gain = torch.nn.Sequential(torch.nn.Linear(32, 4), torch.nn.Linear(4, 32))
    without.model.layers[1].mlp.gain = torch.nn.Identity()
    for model in (narrower, without):
        with pytest.raises(sftlib.InputError, match=r"does not fit the model, as they differ in .*mlp\.gain"):
            fit(model, "single", ckpt_path=folder / "saved", data={"max_steps": 2})


def test_a_checkpoint_is_refused_for_a_model_with_other_added_layers(tmp_path):
    run_ranks(resumed_with_other_layers, tmp_path).succeeded()


def in_bf16(strategy, folder):
    model = tiny.model().to(torch.bfloat16)
    model.model.embed_tokens.requires_grad_(False)
    before = state_of(model)
    module, _ = fit(model, strategy, {"precision": "bf16", "activation_checkpointing": True}, rows=PAIRS)
    assert state_of(model) == before and not model.is_gradient_checkpointing
    module.trainer.save_checkpoint(folder / "saved")
    assert runs.tensors(folder / "saved/hf_weights")["lm_head.weight"].dtype == torch.float32
    module.save_pretrained(folder / "tuned")
    saved = AutoModelForCausalLM.from_pretrained(folder / "tuned")
    assert saved.dtype == torch.bfloat16
    assert all(saved.state_dict()[name].equal(tensor) for name, tensor in model.state_dict().items())
    assert sftlib.load_model(module).wrapper.model is model


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("fsdp2", 2)])
def test_a_bf16_model_trains_with_fp32_masters_and_comes_back_in_bf16(strategy, ranks, tmp_path):
    run_ranks(in_bf16, strategy, tmp_path, ranks=ranks).succeeded()


def unseeded_adapter():
    base = tiny.model()
    torch.manual_seed(int(os.environ["RANK"]))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2))
    fit(model, "ddp")
    return [parameter.tolist() for parameter in model.parameters() if parameter.requires_grad]


def test_ranks_that_drew_different_adapters_train_one():
    first, second = run_ranks(unseeded_adapter, ranks=2).succeeded().values
    assert first == second


def quantized(folder):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(tiny.save_model(folder / "base"), quantization_config=config)
    module, watch = fitting.fit(base, PAIRS, module={"lora_r": 2, "lr": 1e-2}, data={"max_steps": 5})
    assert isinstance(module.model, peft.PeftModel) and watch.rows[-1]["loss"] < watch.rows[0]["loss"]
    module.save_pretrained(folder / "adapter")


def test_a_quantized_model_trains_through_an_adapter(tmp_path):
    run_ranks(quantized, tmp_path).succeeded()
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == 2


class Momentum(torch.optim.Optimizer):
    """It keeps a number and a tensor for each parameter, and a count in each group."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "calls": 0})

    @torch.no_grad()
    def step(self, closure=None):
        closure()
        for group in self.param_groups:
            group["calls"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state["steps"] = state.get("steps", 0) + 1
                state["sum"] = state.get("sum", 0) + parameter.grad
                parameter -= group["lr"] * state["sum"] / (state["steps"] + group["calls"])


class OwnOptimizer(sftlib.CausalLMModule):
    def configure_optimizers(self):
        optimizer = Momentum(self.parameters())
        steps = self.trainer.datamodule.steps
        falling = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return [optimizer], [{"scheduler": falling, "interval": "step"}]


def with_own_optimizer(strategy, folder):
    settings = {"strategy": strategy, "data": {"max_steps": 4}, "kind": OwnOptimizer}
    module, watch = fitting.fit(folder / "model", ROWS, **settings)
    assert [row["lr"] for row in watch.rows] == pytest.approx([0.1, 0.075, 0.05, 0.025])
    fitting.fit(folder / "model", ROWS, max_steps=2, **settings)[0].trainer.save_checkpoint(folder / "saved")
    resumed, _ = fitting.fit(folder / "model", ROWS, ckpt_path=folder / "saved", **settings)
    ours, theirs = fitting.weights(module), fitting.weights(resumed)
    assert all(ours[name].equal(theirs[name]) for name in ours)
    with pytest.raises(sftlib.InputError, match="trained with a Momentum of your own"):
        fitting.fit(folder / "model", ROWS, strategy, data={"max_steps": 4}, ckpt_path=folder / "saved")

    plain = reference.load(folder / "model")
    optimizer = Momentum(plain.parameters())
    for step in range(4):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 4)
        reference.plain_gradients(plain, STEP)
        optimizer.step(lambda: None)
    return reference.relative_error(ours, {name: own.detach() for name, own in plain.named_parameters()})


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("fsdp2", 2)])
def test_an_optimizer_and_schedule_of_ones_own_train_and_resume_exactly(strategy, ranks, tmp_path):
    tiny.save_model(tmp_path / "model")
    assert max(run_ranks(with_own_optimizer, strategy, tmp_path, ranks=ranks).succeeded().values) < 1e-5


def saved_after_lora(strategy, folder):
    module, _ = fitting.fit(folder / "model", PAIRS, strategy, {"lora_r": 2, "lr": 0.1}, {"max_steps": 3})
    module.model.save_pretrained(folder / "by-model")
    module.save_pretrained(folder / "by-module")
    with pytest.raises(sftlib.InputError, match="holds files that saving would replace"):
        module.save_pretrained(folder / "model")
    (folder / "run.json").touch()
    with pytest.raises(sftlib.InputError, match="is a run's finished model"):
        module.save_pretrained(folder / "final")
    if strategy == "single":
        ids = torch.tensor([[1, 2, 3]])
        loaded = peft.PeftModel.from_pretrained(reference.load(folder / "model"), folder / "by-model")
        torch.testing.assert_close(loaded(ids).logits, module.model(ids).logits)
    in_memory = sftlib.load_model(module)
    scores = in_memory.evaluate(PAIRS, max_new_tokens=2)
    return in_memory.generate("1+1=", max_new_tokens=3), scores["loss"], len(scores["answers"])


def saved_from_memory(folder):
    ids = torch.tensor([[1, 2, 3]])
    targets = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    for config in (peft.VeraConfig(r=2, **targets), peft.VBLoRAConfig(vector_length=8, num_vectors=4, **targets)):
        model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder / "model"), config)
        fit(model, "single", rows=PAIRS, data={"max_steps": 3})[0].save_pretrained(folder / "adapter")
        loaded = peft.PeftModel.from_pretrained(reference.load(folder / "model"), folder / "adapter")
        torch.testing.assert_close(loaded(ids).logits, model(ids).logits)

    tuned = AutoModelForCausalLM.from_pretrained(folder / "model")
    fit(tuned, "single", rows=PAIRS)
    with pytest.raises(sftlib.InputError, match="is no longer that of"):
        fit(tuned, "single", {"lora_r": 2}, rows=PAIRS)
    tuned = AutoModelForCausalLM.from_pretrained(folder / "model")
    fit(tuned, "single", {"lora_r": 2}, rows=PAIRS)
    logits = tuned(ids).logits
    fit(tuned, "single", {"lora_r": 2, "lr": 1e-12}, rows=PAIRS)  # as when a notebook's cell is run again
    torch.testing.assert_close(tuned(ids).logits, logits)

    model = patched()
    fit(model, "single", rows=PAIRS)[0].save_pretrained(folder / "patched")
    assert runs.tensors(folder / "patched")["model.layers.1.mlp.gain.bias"].equal(model.model.layers[1].mlp.gain.bias)


def test_an_export_of_a_loaded_model_gives_that_model_or_says_what_it_lacks(tmp_path):
    tiny.save_model(tmp_path / "model")
    assert "from_pretrained refuses it" in run_ranks(saved_from_memory, tmp_path).succeeded().out


def prompted_from(folder):
    model = sftlib.load_model(folder, precision="fp32")
    return model.generate("1+1=", max_new_tokens=3), pytest.approx(model.evaluate(PAIRS)["loss"], rel=1e-5), len(PAIRS)


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("fsdp2", 2)])
def test_what_is_saved_after_lora_is_the_model_in_memory(strategy, ranks, tmp_path):
    tiny.save_model(tmp_path / "model")
    in_memory = run_ranks(saved_after_lora, strategy, tmp_path, ranks=ranks).succeeded().values[0]
    assert in_memory == run_ranks(prompted_from, tmp_path / "by-module").succeeded().values[0]
    runs.assert_identical(tmp_path / "by-model", tmp_path / "by-module")
    assert {"README.md", "prompt_format.json", "manifest.json"} < {
        path.name for path in (tmp_path / "by-module").iterdir()
    }
    assert not list(tmp_path.glob(".*"))


def sampled_in_memory(strategy, folder):
    module, _ = fitting.fit(folder / "model", PAIRS, strategy, {"lr": 1e-12})
    return sftlib.load_model(module).generate(["1+1=", "2+2=", "3+3="], temperature=1, seed=0, max_new_tokens=4)


def test_a_sharded_model_samples_prompts_that_do_not_divide_among_its_ranks(tmp_path):
    tiny.save_model(tmp_path / "model")
    (alone,) = run_ranks(sampled_in_memory, "single", tmp_path).succeeded().values
    assert run_ranks(sampled_in_memory, "fsdp2", tmp_path, ranks=2, timeout=60).succeeded().values == [alone, alone]


def fitted_twice(folder):
    module, _ = fitting.fit(folder / "model", PAIRS, module={"lr": 1e-2})
    with pytest.raises(sftlib.InputError, match="has run 1 step already; make a new one"):
        module.trainer.fit(module, datamodule=module.trainer.datamodule)
    first = fitting.weights(module)["model.norm.weight"]
    chats = [{"messages": [user("Hi"), assistant("Hello")]}]
    fitting.fit(module, chats, data={"chat_template": str(folder / "chat.jinja")})
    assert not fitting.weights(module)["model.norm.weight"].equal(first)
    assert len(module.tokenizer) == len(module.model.lm_head.weight) == tiny.VOCABULARY + 2
    fitting.fit(module, chats)  # the template stays with the model


def test_a_second_fit_needs_a_new_trainer_and_may_add_tokens(tmp_path):
    tiny.save_model(tmp_path / "model")
    (tmp_path / "chat.jinja").write_text(CHATML)
    run_ranks(fitted_twice, tmp_path).succeeded()
