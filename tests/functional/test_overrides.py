"""Every override or assignment takes effect, or raises with the supported way. Messages name keywords."""

import lightning
import pandas
import peft
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn import functional

import sftlib
from tests import fitting, tiny
from tests.prepared import prepared, texts
from tests.processes import run_ranks

PAIRS = [{"prompt": f"{n}+{n}=", "response": str(2 * n)} for n in range(4)]


def fit(model=None, overrides=None, data=None, callbacks=(), **module):
    kind = type("Mine", (sftlib.CausalLMModule,), overrides or {})
    module = {"tokenizer": tiny.tokenizer()} | module
    return fitting.fit(model or tiny.model(), PAIRS, module=module, data=data, callbacks=callbacks, kind=kind)


def own_step(self, step):
    return self.model(torch.tensor([[1, 2]]), labels=torch.tensor([[1, 2]])).loss


def step_and_more(self, step):
    sftlib.CausalLMModule.training_step(self, step)
    return own_step(self, step)


def optimizing(make):
    return {"configure_optimizers": lambda self: make(list(self.parameters()))}


def on_plateau(parameters):
    optimizer = torch.optim.SGD(parameters)
    return [optimizer], [torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)]


class KeepsLists(torch.optim.SGD):
    def step(self, closure=None):
        self.state[self.param_groups[0]["params"][0]]["history"] = [torch.ones(1)]
        return super().step(closure)


def with_head(self, *arguments, **settings):
    sftlib.CausalLMModule.__init__(self, *arguments, **settings)
    self.head = torch.nn.Linear(2, 2)


def with_buffer(self, *arguments, **settings):
    sftlib.CausalLMModule.__init__(self, *arguments, **settings)
    self.register_buffer("seen", torch.zeros(1))


def with_gradient_hook():
    model = tiny.model()
    model.lm_head.weight.register_hook(torch.neg)
    return model


def unfrozen_outside_the_adapter():
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2))
    model.get_base_model().model.norm.requires_grad_(True)
    return model


class Freezes(lightning.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.model.lm_head.requires_grad_(False)


def assigning(name, value):
    return lambda: setattr(sftlib.CausalLMModule(), name, value)


def with_a_changed_rate(self):
    made = sftlib.CausalLMModule.configure_optimizers(self)
    made["optimizer"].param_groups[0]["lr"] = 1e-7
    return made


def saved_after_unloading():
    module, _ = fit(lora_r=2)
    module.model.merge_and_unload()
    module.save_pretrained("never-written")


REFUSED = {
    "a rate that would not last": (lambda: fit(overrides={"configure_optimizers": with_a_changed_rate}), "not last"),
    "a further backward": (lambda: fit(overrides={"training_step": lambda m, _: m.manual_backward(0)}), "be lost"),
    "an unloaded adapter": (saved_after_unloading, "adapter is unloaded"),
    "TRL's loss": (lambda: fit(loss=lambda outputs, labels, items: 0), "must take logits of"),
    "TRL's name": (lambda: sftlib.train(learning_rate=1), "there is no setting learning_rate"),
    "a logger's name": (lambda: sftlib.train(loggers="wandb"), "must be a Lightning Logger"),
    "a collator": (lambda: setattr(sftlib.SFTDataModule(), "collate_fn", print), "packs the rows itself"),
    "a returned loss": (lambda: fit(overrides={"training_step": own_step}), r"CausalLMModule\(loss=...\)"),
    "a further loss": (lambda: fit(overrides={"training_step": step_and_more}), "would not be trained on"),
    "a batch as a dict": (lambda: fit(overrides={"training_step": lambda m, batch: m.model(**batch)}), "loss=..."),
    "the model assigned": (assigning("model", torch.nn.Linear(1, 1)), r"CausalLMModule\(model, tokenizer=...\)"),
    "the rate assigned": (assigning("lr", 0.1), r"CausalLMModule\(lr=...\)"),
    "the batch assigned": (lambda: setattr(sftlib.SFTDataModule(), "batch_size", 2), "global_batch_size=..."),
    "a backward hook": (lambda: fit(overrides={"on_after_backward": print}), "use on_before_optimizer_step"),
    "forward": (lambda: fit(overrides={"forward": print}), "Mine.forward would never be called"),
    "a buffer": (lambda: fit(overrides={"__init__": with_buffer}), "would not keep the buffer Mine.seen"),
    "a loss as a method": (lambda: fit(overrides={"loss": lambda self: 0}), r"Mine.loss; pass loss=..."),
    "a rate as an attribute": (lambda: fit(overrides={"learning_rate": 0.5}), "pass lr=0.5"),
    "a callback's backward hook": (lambda: fit(callbacks=[LambdaCallback(on_after_backward=print)]), "never be called"),
    "compute_loss": (lambda: fit(overrides={"compute_loss": print}), "compute_loss would never be called"),
    "a layer beside the model": (lambda: fit(overrides={"__init__": with_head}), "head.weight would neither train"),
    "two optimizers": (lambda: fit(overrides=optimizing(lambda p: [torch.optim.SGD(p)] * 2)), "one optimizer"),
    "some parameters": (lambda: fit(overrides=optimizing(lambda p: torch.optim.SGD(p[1:]))), "SGD lacks model.embed"),
    "LBFGS": (lambda: fit(overrides=optimizing(torch.optim.LBFGS)), "LBFGS evaluates the loss again"),
    "a plateau": (lambda: fit(overrides=optimizing(on_plateau)), "ReduceLROnPlateau needs a metric"),
    "state in a list": (lambda: fit(overrides=optimizing(KeepsLists)), "KeepsLists keeps a list as history"),
    "a mean loss": (lambda: fit(loss=functional.cross_entropy), "one value for each target"),
    "a loss over the batch": (lambda: fit(loss=lambda logits, _: logits[:, 0] - logits.mean()), "the other targets"),
    "a gradient hook": (lambda: fit(with_gradient_hook()), "lm_head.weight has a hook"),
    "freezing midway": (lambda: fit(data={"max_steps": 2}, callbacks=[Freezes()]), "requires_grad has changed"),
    "a weight that no file keeps": (lambda: fit(unfrozen_outside_the_adapter()), "norm.weight would train"),
    "prompt tuning": (
        lambda: fit(peft.get_peft_model(tiny.model(), peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2))),
        "PromptTuningConfig works in the PeftModel's forward pass",
    ),
    "a setting for loading": (
        lambda: fit(load_in_4bit=True),
        "applies as a model loads.*\nAs keywords",
    ),
    "no tokenizer": (lambda: fit(tokenizer=None), "pass its tokenizer as tokenizer="),
    "a keyword in a constructor": (
        lambda: sftlib.SFTDataModule(global_batch_size=0),
        "--global-batch-size must be.*\nAs keywords",
    ),
    "a keyword in a fit": (lambda: fit(data={"max_length": 3}), "(?s)--overlong truncate.*As keywords"),
}


def refuse_all():
    for name, (attempt, words) in REFUSED.items():
        print(name)
        with pytest.raises(sftlib.InputError, match=words) as refusal:
            attempt()
        assert "--" not in str(refusal.value) or refusal.value.__notes__[0].startswith("As keywords")


def test_what_cannot_take_effect_is_refused_with_the_supported_way():
    run_ranks(refuse_all).succeeded()


def override_without_super(folder):
    calls = []
    hooks = ("setup", "configure_model", "on_fit_start", "teardown", "on_save_checkpoint", "configure_callbacks")
    overrides = {name: lambda self, *_, name=name, **__: calls.append(name) for name in hooks}
    model = tiny.model("dropout")
    module, watch = fit(model, overrides)
    module.trainer.save_checkpoint(folder / "saved")
    assert sorted(calls) == sorted(hooks) and watch.modes == [True]
    assert not model.lm_head.weight.equal(tiny.model("dropout").lm_head.weight)


def test_a_hook_that_does_not_call_super_runs_beside_the_modules_own(tmp_path):
    run_ranks(override_without_super, tmp_path).succeeded()


def written_as_for_lightning():
    def training_step(self, batch, batch_idx):
        sftlib.CausalLMModule.training_step(self, batch, batch_idx)
        self.log("mine", 2.0, on_epoch=True)
        assert [layer.training for layer in self.model.model.layers] == [False, True]

    model = tiny.model("dropout").train()
    model.model.layers[0].eval()
    module, _ = fit(model, {"training_step": training_step})
    assert module.trainer.callback_metrics["mine_epoch"] == 2
    model.loss_function = print
    with pytest.raises(sftlib.InputError, match="would not call the model's loss_function"):
        fit(model, {})


def test_lightnings_habits_work():
    run_ranks(written_as_for_lightning).succeeded()


def by_epochs():
    def halving(parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.4)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    _, watch = fit(
        overrides=optimizing(halving) | {"lr": 0.4}, data={"global_batch_size": 2, "epochs": 3}, weight_decay=0.1
    )
    return [row["lr"] for row in watch.rows]


def test_a_schedule_by_epochs_follows_the_datas_and_an_unused_setting_is_named():
    outcome = run_ranks(by_epochs).succeeded()
    assert outcome.values == [[0.4, 0.4, 0.2, 0.2, 0.1, 0.1]]
    assert "weight_decay=0.1 is for sftlib's own optimizer" in outcome.err


def test_a_dataframe_is_data():
    frame = pandas.DataFrame({"prompt": ["Two?", "Day?"], "response": [2, 3], "system": [None, "Be brief."]})
    assert texts(prepared(frame.convert_dtypes()).train) == ["Two? 2</s>", "Be brief.\n\nDay? 3</s>"]
    with pytest.raises(sftlib.InputError, match="the DataFrame, row 2: the field response is null"):
        prepared(frame.assign(response=["a", None]))
