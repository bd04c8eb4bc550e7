"""Preferences and a teacher: the loss and the gradient are a plain loop's, and all else that SFT has holds too."""

import json
import math
import random
import shutil
import signal
import time
from functools import partial

import datasets
import lightning
import peft
import pytest
import torch
from torch.nn import functional

import sftlib
from sftlib.cli.main import main
from sftlib.engine import loss as chunks
from sftlib.engine.preferences import Reference
from sftlib.errors import InputError
from tests import fitting, processes, reference, runs, tiny
from tests.fitting import fit
from tests.processes import Launch, run_ranks

LAYOUTS = [("single", 1), ("ddp", 2), ("fsdp2", 2)]
BETA, WEIGHT = 0.3, 0.7
LORA = {"lora_r": 4}


def token_pairs():
    """Two pairs on one prompt, a long passage, replies that start alike, and one target beside forty."""
    rng = random.Random(0)

    def text(length):
        return rng.choices(range(256), k=length)

    passage, start = text(150), text(3)
    prompts = [passage + text(4), passage + text(6), *[text(9)] * 2, text(1)]
    replies = [(text(3), text(5)), (start + text(2), start + text(4)), (text(40), text(1)), (text(7), text(7))]
    replies.append((text(20), text(30)))
    return [
        [reference.sequence(prompt + reply, len(reply)) for reply in both]
        for prompt, both in zip(prompts, replies, strict=True)
    ]


def as_rows(pairs):
    return [dict(zip(("chosen", "rejected"), reference.as_rows(pair), strict=True)) for pair in pairs]


def target_logits(model, sequence):
    ids, mask = torch.tensor(sequence.input_ids, dtype=torch.long), torch.tensor(sequence.loss_mask)
    return model(input_ids=ids[None], use_cache=False).logits[0, :-1][mask[1:]].double(), ids[1:][mask[1:]]


def plain_dpo(model, first, pairs):
    def lead(own, chosen, rejected):
        worse, better = (functional.cross_entropy(*target_logits(own, s), reduction="sum") for s in (rejected, chosen))
        return worse - better

    margins = torch.stack([BETA * (lead(model, *pair) - lead(first, *pair).detach()) for pair in pairs])
    return {"loss": -functional.logsigmoid(margins).mean(), "reward_margin": margins.mean()}


def plain_distillation(model, teacher, step):
    logits, ids = map(torch.cat, zip(*(target_logits(model, sequence) for sequence in step), strict=True))
    taught = torch.cat([target_logits(teacher, sequence)[0] for sequence in step]).detach().softmax(1)
    divergence = functional.kl_div(logits.log_softmax(1), taught, reduction="batchmean")
    return {
        "loss": (1 - WEIGHT) * functional.cross_entropy(logits, ids) + WEIGHT * divergence,
        "teacher_kl": divergence,
    }


class KeepWeights(lightning.Callback):
    def __init__(self):
        self.before_steps = []

    def on_train_batch_start(self, trainer, module, *_):
        self.before_steps.append(fitting.weights(module))


def worst_errors(folder, rows, plain, strategy, variants):
    """For each variant, its packing and its worst error over two steps. `plain` gives a model's terms."""
    found = []
    for variant in variants:
        chunks.CHUNK_LOGITS = variant.pop("chunk", 1000) * tiny.VOCABULARY
        kept, settings = KeepWeights(), {"lr": 3e-3, "warmup_steps": 0} | variant
        module, watch = fit(folder, rows, strategy, settings, {"max_steps": 2}, callbacks=[kept])
        model, errors = reference.load(folder), []
        if "lora_r" in variant:
            peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=32, target_modules="all-linear"), model)
        for weights, gradients, row in zip(kept.before_steps, watch.gradients, watch.rows, strict=True):
            assert not model.load_state_dict(weights, strict=False).unexpected_keys
            model.zero_grad()
            terms = plain(model)
            terms["loss"].backward()
            errors += [abs(row[name] - value.item()) / max(1, value.item()) for name, value in terms.items()]
            errors.append(reference.relative_error(gradients, {n: model.get_parameter(n).grad for n in gradients}))
        assert watch.rows[1]["loss"] < watch.rows[0]["loss"]
        found.append((module.plan.packer.name, max(errors)))
    return found


def dpo_errors(folder, strategy, variants):
    plain = partial(plain_dpo, first=reference.load(folder), pairs=token_pairs())
    return worst_errors(folder, as_rows(token_pairs()), plain, strategy, [{"dpo_beta": BETA} | v for v in variants])


def teacher_errors(folder, teacher, strategy, variants):
    step, taught = reference.step_with_passage(), {"teacher": teacher, "teacher_weight": WEIGHT}
    plain = partial(plain_distillation, teacher=reference.load(teacher), step=step)
    return worst_errors(folder, reference.as_rows(step), plain, strategy, [taught | v for v in variants])


def packings(outcome):
    for found in outcome.succeeded().values:
        assert all(error < 1e-5 for _, error in found), found
    return [packing for packing, _ in outcome.values[0]]


# Whole, in chunks of logits, and in passes too small for a pair or a passage.
VARIANTS = [{}, LORA | {"chunk": 16}, {"micro_batch_tokens": 8, "chunk": 16}, LORA | {"micro_batch_tokens": 24}]


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)
def test_dpo_is_the_plain_loops(tmp_path, strategy, ranks):
    variants = [*VARIANTS, {"packing": "none", "micro_batch_tokens": 64}, {"activation_checkpointing": True}]
    outcome = run_ranks(dpo_errors, tiny.save_model(tmp_path, "dropout"), strategy, variants, ranks=ranks)
    assert packings(outcome) == [*["tree"] * 4, "none", "tree"]


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS[::2])
def test_dpo_in_the_forks_of_a_hybrid(tmp_path, strategy, ranks):
    assert packings(run_ranks(dpo_errors, tiny.save_model(tmp_path, "conv"), strategy, [{}], ranks=ranks)) == ["fork"]


def save_teacher(folder, name="scaled", **changes):
    return tiny.save_model(folder / "teacher", name, seed=1, initializer_range=0.1, **changes)


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)
def test_distillation_is_the_plain_loops(tmp_path, strategy, ranks):
    models = tiny.save_model(tmp_path / "student", "tied"), save_teacher(tmp_path, num_hidden_layers=3)
    assert packings(run_ranks(teacher_errors, *models, strategy, VARIANTS, ranks=ranks)) == ["tree"] * 4


@pytest.mark.parametrize(("student", "teacher", "packing"), [("llama", "conv", "fork"), ("conv", "mamba", "none")])
def test_the_packing_is_one_that_the_teacher_gets_right_too(tmp_path, student, teacher, packing):
    models = tiny.save_model(tmp_path / "student", student), save_teacher(tmp_path, teacher)
    assert packings(run_ranks(teacher_errors, *models, "single", [{}])) == [packing]


def trl_dpo(folder, weights, pairs, output):
    import trl

    class Tokenized(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    rows = []
    for chosen, rejected in pairs:
        replies = {"chosen_ids": chosen, "rejected_ids": rejected}
        rows.append({name: ids[mask].tolist() for name, (ids, mask) in replies.items()})
        rows[-1]["prompt_ids"] = chosen.input_ids[~chosen.loss_mask].tolist()
    model, data = reference.load(folder), datasets.Dataset.from_list(rows)
    model.load_state_dict(weights)
    config = trl.DPOConfig(output, beta=BETA, use_cpu=True, bf16=False, report_to=[], max_length=None)
    trainer = Tokenized(model, reference.load(folder), config, None, data, processing_class=tiny.tokenizer())
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(rows))
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


def errors_against_trl(folder, teacher, output):
    from trl.experimental.gkd import GKDTrainer

    kept, settings = KeepWeights(), {"dpo_beta": BETA, "lr": 3e-3}
    _, watch = fit(folder, as_rows(token_pairs()), module=settings, data={"max_steps": 2}, callbacks=[kept])
    loss, gradients = trl_dpo(folder, kept.before_steps[1], token_pairs(), output)
    errors = [abs(watch.rows[1]["loss"] - loss), reference.relative_error(watch.gradients[1], gradients)]

    step, models = reference.awkward_step(), [reference.load(folder), reference.load(teacher)]
    _, watch = fit(folder, reference.as_rows(step), module={"teacher": teacher, "teacher_weight": 1})
    logits = [torch.cat([target_logits(model, sequence)[0] for sequence in step]) for model in models]
    loss = GKDTrainer.generalized_jsd_loss(logits[0], logits[1].detach(), beta=0)
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in models[0].named_parameters()}
    return [*errors, abs(watch.rows[0]["loss"] - loss.item()), reference.relative_error(watch.gradients[0], gradients)]


def test_both_equal_trls(tmp_path):
    models = tiny.save_model(tmp_path / "student"), save_teacher(tmp_path)
    (errors,) = run_ranks(errors_against_trl, *models, str(tmp_path / "trl")).succeeded().values
    assert max(errors) < 1e-5, errors


def text_pairs(count, seed=0):
    rows = tiny.squad_rows(count, 2, seed)
    return [
        {"context": row["context"], "question": row["question"], "chosen": row["answers"]["text"][0], "rejected": "no"}
        for row in rows
    ]


def flags_for(kind, folder):
    flags = runs.tiny_run(folder)
    if kind == "teacher":
        return [*flags, "--teacher", save_teacher(folder)]
    tiny.save_rows(folder / "train.jsonl", text_pairs(6))
    tiny.save_rows(folder / "val.jsonl", text_pairs(3, seed=1))
    return flags


@pytest.mark.parametrize("kind", ["preferences", "teacher"])
def test_a_killed_run_resumes_bit_for_bit(tmp_path, kind):
    command = ["train", *flags_for(kind, tmp_path), "--max-steps", 12, "--save-every", 2, "--auto-resume"]
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    processes.sftlib(*command, "--ckpt-folder", unbroken).succeeded()
    with Launch(processes.command, ([*map(str, command), "--ckpt-folder", str(killed)], None), 1) as launch:
        while not runs.checkpoint(killed, 4).exists() and launch.processes[0].is_alive():
            time.sleep(0.005)
        launch.processes[0].kill()
        assert launch.wait(10).statuses == [-signal.SIGKILL]
    assert "Restore validated" in processes.sftlib(*command, "--ckpt-folder", killed).succeeded().out
    runs.assert_identical(runs.checkpoint(killed, 12), runs.checkpoint(unbroken, 12))
    assert runs.metrics(killed, "val_loss") == runs.metrics(unbroken, "val_loss")

    card, row = (killed / "final" / "README.md").read_text(), runs.metrics(killed, "loss")[0]
    assert str(tmp_path) not in card
    if kind == "teacher":
        assert "teacher_weight: 0.5" in card and 0 < row["teacher_kl"] < row["loss"]
    else:
        assert "by DPO" in card and "Preference accuracy" in card
        assert (row["examples"], row["loss"]) == (5, pytest.approx(math.log(2), abs=1e-6))


def pairs_scored_by_a_benchmark(flags):
    scored, add = [], Reference.add
    Reference.add = lambda *arguments: (scored.extend(arguments[-1]), add(*arguments))
    assert main(["train", *map(str, flags), "--benchmark"]) == 0
    return len(scored)


def test_a_benchmark_scores_only_the_pairs_of_the_steps_that_it_runs(tmp_path):
    data = tiny.save_rows(tmp_path / "pairs.jsonl", text_pairs(60))
    flags = ["--model", tiny.save_model(tmp_path / "model"), "--data", data, "--global-batch-size", 2]
    outcome = run_ranks(pairs_scored_by_a_benchmark, [*flags, "--accelerator", "cpu"]).succeeded()
    assert outcome.values == [8 * 2] and "Estimated time" in outcome.out


def test_a_run_of_dpo_that_grows_keeps_its_reference_and_so_does_evaluate(tmp_path):
    """Its later steps have pairs that were never scored."""
    command = ["train", *flags_for("preferences", tmp_path), "--lr-schedule", "constant", "--warmup-steps", 0]
    whole, grown = tmp_path / "whole", tmp_path / "grown"
    processes.sftlib(*command, "--max-steps", 3, "--ckpt-folder", whole).succeeded()
    processes.sftlib(*command, "--max-steps", 1, "--ckpt-folder", grown).succeeded()
    processes.sftlib(*command, "--max-steps", 3, "--ckpt-folder", grown, "--auto-resume").succeeded()
    runs.assert_identical(runs.checkpoint(grown, 3), runs.checkpoint(whole, 3))

    first, last = runs.metrics(whole, "val_loss")
    assert (first["preference_accuracy"], first["reward_margin"]) == (50, 0) and last["reward_margin"] != 0
    scored = processes.sftlib("evaluate", "--model", whole, "--precision", "fp32", "--max-new-tokens", 0, "--json")
    result = json.loads(scored.succeeded().out)
    assert (result["loss"], result["reward_margin"]) == pytest.approx(
        (last["val_loss"], last["reward_margin"]), abs=1e-5
    )

    copy, flags = shutil.copytree(whole / "final", tmp_path / "copy"), ["--data", tmp_path / "val.jsonl", "--json"]
    processes.sftlib("evaluate", "--model", copy, *flags).refused("as a first --model")
    both = [f"--model={tmp_path / 'model'}", f"--model={copy}", "--precision", "fp32", "--max-new-tokens", 0]
    compared = json.loads(processes.sftlib("evaluate", *both, *flags).succeeded().out)
    assert compared["differences"][0]["reward_margin"]["difference"] == pytest.approx(last["reward_margin"], abs=1e-5)

    tiny.save_model(tmp_path / "model", "dropout", seed=1)
    processes.sftlib("evaluate", "--model", whole).refused("its weights have changed since")


def test_a_model_in_memory_that_has_trained_is_not_taken_for_the_reference(tmp_path):
    model, rows = reference.load(tiny.save_model(tmp_path / "model")), text_pairs(6)
    module, _ = fit(model, rows, module={"lr": 1e-2}, data={"global_batch_size": 4, "max_steps": 2})
    module.trainer.save_checkpoint(tmp_path / "saved")
    with pytest.raises(InputError, match="the model that it began from"):
        fit(module, rows, data={"global_batch_size": 4, "max_steps": 3}, ckpt_path=tmp_path / "saved")


def test_dpo_after_sft_on_the_chosen_replies_of_the_same_file(tmp_path):
    rows, model = [{"prompt": "Hi", "chosen": "Hello", "rejected": "Go"}], tiny.save_model(tmp_path / "model")
    module, watch = fit(model, rows, data={"response_column": "chosen"})
    module.save_pretrained(tmp_path / "tuned")
    assert "reward_margin" not in watch.rows[0] and "reward_margin" in fit(str(tmp_path / "tuned"), rows)[1].rows[0]


def test_sftlib_data_shows_both_replies_and_writes_them_as_valid_data(tmp_path):
    flags, path = flags_for("preferences", tmp_path)[:2], tmp_path / "tokens.jsonl"
    page = processes.sftlib("data", *flags, "--data", tmp_path / "train.jsonl", "--show", 1).succeeded().out
    assert "Example 1 of 12, chosen" in page and "Example 1 of 12, rejected" in page and "Answer:⟦ no</s>⟧" in page
    path.write_text(processes.sftlib("data", *flags, "--data", tmp_path / "train.jsonl", "--json").succeeded().out)
    assert processes.sftlib("data", *flags, "--data", path, "--json").succeeded().out == path.read_text()


def test_another_teacher_is_refused_before_any_weights_load(tmp_path):
    command = ["train", *flags_for("teacher", tmp_path), "--ckpt-folder", tmp_path / "run", "--auto-resume"]
    processes.sftlib(*command, "--stop-at-step", 1).succeeded()
    save_teacher(tmp_path, "llama")
    assert "Loading the weights" not in processes.sftlib(*command).refused("the teacher's fingerprint was").out

    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<more>"])
    tokenizer.save_pretrained(tmp_path / "teacher")
    assert "Loading the weights" not in processes.sftlib(*command).refused("different token ids", "<more>").out


def test_a_teacher_that_was_trained_on_the_validation_rows_is_named(tmp_path):
    flags, teacher = runs.tiny_run(tmp_path), tmp_path / "teacher"
    processes.sftlib("train", *flags, "--data", tmp_path / "val.jsonl", "--ckpt-folder", teacher).succeeded()
    taught = processes.sftlib("train", *flags, "--teacher", teacher, "--ckpt-folder", tmp_path / "run").succeeded()
    assert "the teacher was trained on 5 validation examples" in taught.err


def test_the_estimate_counts_the_teacher(tmp_path):
    flags = [
        "--model",
        tiny.save_model(tmp_path / "model"),
        "--teacher",
        save_teacher(tmp_path, intermediate_size=2**16),
    ]
    lines = processes.sftlib("train", *flags, "--estimate", 80).succeeded().out.splitlines()
    weights = 2 * 3 * 32 * 2**16 * 2 / 1e9  # of two blocks' three matrices, in bf16
    assert float(next(line for line in lines if "The teacher" in line).split()[-2]) > weights


@pytest.mark.parametrize(
    ("settings", "data", "words"),
    [
        ({"router_aux_loss": 0.1}, {}, "does not apply to preference pairs"),
        ({"dpo_beta": 0.2}, {"response_column": "chosen"}, "--dpo-beta applies only"),
        ({"teacher_weight": 0.2}, {}, "add --teacher"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tmp_path, settings, data, words):
    with pytest.raises(InputError, match=words):
        fit(tiny.save_model(tmp_path), text_pairs(1), module=settings, data=data)


def test_preferences_do_not_mix_with_other_rows(tmp_path):
    data = sftlib.SFTDataModule([{"source": text_pairs(1)}, {"source": tiny.squad_rows(1)}])
    with pytest.raises(InputError, match="their losses cannot be mixed"):
        data.prepare_for(sftlib.CausalLMModule(tiny.save_model(tmp_path)).holder.source)
