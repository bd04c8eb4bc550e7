"""Shared text is computed about once, at any length and in hybrid models, and the gradient stays the plain loop's."""

import random

import lightning
import pytest
import torch
from torch._dynamo.utils import counters

from sftlib import load_model
from sftlib.data.example import Example
from sftlib.model.attention import masks
from sftlib.settings.inference import GenerationSettings
from tests import chats, reference, runs, tiny
from tests.fitting import fit
from tests.functional.test_compile import GRAPHS, trace_only
from tests.functional.test_lora import trained_adapter
from tests.processes import run_ranks, sftlib
from tests.shrinking import shrunk_model

POSITIONS = 4096
LAYOUTS = [("single", 1), ("ddp", 2), ("fsdp2", 2)]
layouts = pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)


def documents(lengths=(1500, 1200), questions=6, reply=20):
    rng = random.Random(0)
    step = []
    for length in lengths:
        document = rng.choices(range(256), k=length)
        step += [
            reference.sequence(document + rng.choices(range(256), k=15 + reply + n), reply) for n in range(questions)
        ]
    return step


def reasoning_chat(turns=40):
    """Qwen3's template drops the reasoning of earlier turns, so each turn is a sequence of its own."""
    messages = []
    for turn in range(turns // 2):
        messages += [chats.user(f"Step {turn}?"), chats.assistant(f"It is {turn}.", reasoning_content="Hm. " * 12)]
    return list(chats.encode(chats.encoder("qwen3"), chats.chat(*messages)).sequences)


def tree_size(step):
    """The distinct prefixes of the inputs, counted with a trie."""
    root, size = {}, 0
    for ids, mask in step:
        node = root
        for token in ids[: mask.nonzero()[0][-1]].tolist():
            size += token not in node
            node = node.setdefault(token, {})
    return size


class Passes(lightning.Callback):
    """The tokens of each forward pass, and the size of each dense mask, from the first step on."""

    def on_train_start(self, trainer, module):
        self.tokens, self.masks, additive = [], [], masks.additive
        embedding = module.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, inputs: self.tokens.append(inputs[0].numel()))
        self.block_runs = []
        if module.settings.activation_checkpointing and not module.settings.compile:
            module.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: self.block_runs.append(1))
        masks.additive = lambda sees, dtype: self.masks.append(sees.numel()) or additive(sees, dtype)


def one_step(folder, step, strategy, settings, layout):
    passes = Passes()
    data = {"max_length": max(len(ids) for ids, _ in step)}
    module, watch = fit(folder, reference.as_rows(step), strategy, settings, data, layout, callbacks=[passes])
    found = {"packing": module.plan.packer.name, "passes": passes.tokens, "masks": passes.masks}
    found["block_runs"] = len(passes.block_runs)
    return watch.rows[0] | found | {"gradients": watch.gradients[0]}


def train_plainly(folder, step, strategy="single", ranks=1, layout=None, model=None, **settings):
    """Each rank's figures and the output, once the loss and the gradient have been found to be the plain loop's."""
    loss, gradients = reference.plain_gradients(model or reference.load(folder), step)
    outcome = run_ranks(one_step, folder, step, strategy, settings, layout, ranks=ranks).succeeded()
    for found in outcome.values:
        assert found["loss"] == pytest.approx(loss, rel=1e-5)
        found["error"] = reference.relative_error(found["gradients"], gradients)
        assert found["error"] < 1e-4
    return outcome.values, outcome.out


def long_model(folder, name="tied", **changes):
    return tiny.save_model(folder, name, max_position_embeddings=POSITIONS, initializer_range=0.1, **changes)


def hybrid(folder):
    shrunk_model("qwen3_5_text").save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@layouts
@pytest.mark.parametrize(("name", "changes"), [("tied", {}), ("window", {"sliding_window": 300})])
def test_a_document_longer_than_a_micro_batch_is_computed_once(tmp_path, name, changes, strategy, ranks):
    step = documents()
    found, _ = train_plainly(long_model(tmp_path, name, **changes), step, strategy, ranks)
    assert found[0]["computed_tokens"] == sum(sum(rank["passes"]) for rank in found) <= 1.01 * tree_size(step)
    assert not any(rank["masks"] for rank in found)


@layouts
def test_branches_that_outgrow_a_micro_batch_go_on_from_the_trunks_cache(tmp_path, strategy, ranks):
    """The ranks get unequal numbers of passes, which FSDP must even out."""
    step = [*documents([1100], questions=9, reply=70), *reference.awkward_step()]
    folder = long_model(tmp_path, "window", sliding_window=300)
    found, _ = train_plainly(folder, step, strategy, ranks, micro_batch_tokens=200)
    assert found[0]["computed_tokens"] <= 1.05 * tree_size(step) + 1100 * (ranks - 1)
    assert max(size for rank in found for size in rank["passes"]) <= max(len(ids) for ids, _ in step) + 200


def test_tensor_parallel_ranks_share_a_long_trunk(tmp_path):
    step = documents([1100], questions=9, reply=70)
    found, _ = train_plainly(long_model(tmp_path), step, "fsdp2", 2, {"tensor_parallel": 2}, micro_batch_tokens=200)
    assert found[0]["computed_tokens"] <= 1.01 * tree_size(step)


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("fsdp2", 2)])
def test_a_long_chat_whose_template_rewrites_earlier_turns(tmp_path, strategy, ranks):
    step = reasoning_chat()
    assert len(step) == 20 and sum(len(ids) for ids, _ in step) > 4 * tree_size(step)
    folder = long_model(tmp_path, "qwen3", vocab_size=272)
    chats.encoder("qwen3").tokenizer.save_pretrained(folder)  # with the template's tokens
    found, _ = train_plainly(folder, step, strategy, ranks)
    assert found[0]["computed_tokens"] <= 1.5 * tree_size(step)


def test_a_model_with_a_dense_mask_still_shares(tmp_path):
    step = documents([1100])
    (found,), out = train_plainly(long_model(tmp_path, "softcap"), step)
    assert "Not using fast attention" in out and found["computed_tokens"] == tree_size(step)


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("fsdp2", 2)])
def test_a_long_trunk_is_computed_once_under_activation_checkpointing(tmp_path, strategy, ranks):
    step = documents([1100], questions=9, reply=70)
    settings = {"micro_batch_tokens": 200, "activation_checkpointing": True}
    found, _ = train_plainly(long_model(tmp_path), step, strategy, ranks, **settings)
    assert found[0]["computed_tokens"] <= 1.01 * tree_size(step) + 1100 * (ranks - 1)
    assert all(rank["block_runs"] == 2 * len(rank["passes"]) for rank in found)


def with_traced_blocks(folder, step, settings):
    trace_only("aot_eager")
    return one_step(folder, step, "single", settings, None) | {"graphs": counters["stats"]["unique_graphs"]}


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_compiled_run_forks_and_compiles_nothing_for_it(tmp_path, checkpointing):
    folder, step = long_model(tmp_path), [*documents([600], questions=9, reply=70), *reference.awkward_step()]
    settings = {"micro_batch_tokens": 200, "compile": True, "activation_checkpointing": checkpointing}
    (found,) = run_ranks(with_traced_blocks, folder, step, settings).succeeded().values
    assert found["computed_tokens"] <= 1.01 * tree_size(step) and found["graphs"] == GRAPHS
    _, gradients = reference.plain_gradients(reference.load(folder), step)
    assert reference.relative_error(found["gradients"], gradients) < 1e-4


@layouts
def test_a_hybrid_forks_its_cache_under_lora(tmp_path, strategy, ranks):
    folder, step = hybrid(tmp_path / "base"), reference.step_with_passage(400)
    adapted = trained_adapter(folder, tmp_path / "adapter").get_base_model()
    found, _ = train_plainly(folder, step, strategy, ranks, model=adapted, init_adapter=tmp_path / "adapter")
    assert found[0]["packing"] == "fork" and found[0]["computed_tokens"] < 0.6 * found[0]["tokens"]


def test_a_hybrid_does_not_fork_where_nothing_is_shared(tmp_path):
    step = [reference.sequence([7, *range(start, start + 30)], 4) for start in range(6)]
    (found,), _ = train_plainly(hybrid(tmp_path), step)
    assert found["packing"] == "fork" and found["passes"] == [6 * 30]


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("fsdp2", 2)])
def test_a_hybrid_forks_under_activation_checkpointing(tmp_path, strategy, ranks):
    step = reference.step_with_passage(400)
    found, _ = train_plainly(hybrid(tmp_path), step, strategy, ranks, activation_checkpointing=True)
    assert found[0]["packing"] == "fork" and found[0]["computed_tokens"] < 0.6 * found[0]["tokens"]
    assert all(rank["block_runs"] == 2 * len(rank["passes"]) for rank in found)


def answers_and_tokens(folder, rows):
    model, tokens = load_model(folder, precision="fp32", accelerator="cpu"), []
    model.evaluate(rows, max_new_tokens=1)
    examples = [Example(kind="pairs", prompt=row["prompt"]) for row in rows]
    model.replies(examples, GenerationSettings(max_new_tokens=1))  # which makes the checks
    embedding = model.wrapper.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].numel()))
    return list(map(str, model.replies(examples, GenerationSettings(max_new_tokens=6)))), sum(tokens)


@pytest.mark.parametrize("kind", ["hybrid", "conv"])
def test_a_hybrid_answers_from_a_shared_start_as_it_does_each_prompt_alone(tmp_path, kind):
    folder = hybrid(tmp_path) if kind == "hybrid" else tiny.save_model(tmp_path, "conv", initializer_range=0.3)
    passages = [tiny.squad_rows(1, seed=seed)[0]["context"].ljust(150, ".") for seed in (1, 2)]
    prompts = [f"{passage}{question}" for passage in passages for question in ("a?", "bee?", "cat or dog?", "e", "")]
    rows = [{"prompt": prompt, "response": "x"} for prompt in [*prompts, "alone"]]
    ((answers, tokens),) = run_ranks(answers_and_tokens, folder, rows).succeeded().values
    model, tokenizer = reference.load(folder), tiny.tokenizer()
    for row, answer in zip(rows, answers, strict=True):
        ids = tokenizer(row["prompt"], return_tensors="pt").input_ids
        new = model.generate(ids, max_new_tokens=6, do_sample=False, eos_token_id=257)[0, ids.shape[1] :]
        assert answer == tokenizer.decode(new[new != 257]).strip()
    assert len(set(answers)) > 3 and tokens < 0.5 * sum(map(len, prompts))


def test_a_fork_that_would_be_wrong_is_refused(tmp_path):
    flags = [*runs.tiny_run(tmp_path, "mamba"), "--ckpt-folder", tmp_path / "run"]
    sftlib("train", *flags, "--packing", "fork").refused("--packing fork would be wrong", "use --packing auto")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("is_hybrid", [False, True])
def test_the_validation_loss_of_long_trunks_is_the_plain_loops_and_a_resume_is_exact(tmp_path, is_hybrid, ranks):
    folder = hybrid(tmp_path / "model") if is_hybrid else long_model(tmp_path / "model")
    step = documents([300, 200], reply=40)
    data = tiny.save_rows(tmp_path / "rows.jsonl", reference.as_rows(step))
    flags = ["--model", folder, "--data", data, "--val-data", data, "--micro-batch-tokens", 100, "--max-steps", 2]
    flags += ["--precision", "fp32", "--accelerator", "cpu", "--strategy", "fsdp2", "--auto-resume"]
    for name, more in (("unbroken", []), ("resumed", ["--stop-at-step", 1]), ("resumed", [])):
        sftlib("train", *flags, *more, "--ckpt-folder", tmp_path / name, ranks=ranks).succeeded()
    runs.assert_identical(tmp_path / "unbroken/final", tmp_path / "resumed/final")
    with torch.no_grad():
        loss = reference.plain_loss(reference.load(tmp_path / "resumed/final"), step)
    assert runs.metrics(tmp_path / "resumed", "val_loss")[-1]["val_loss"] == pytest.approx(float(loss), rel=1e-5)
