"""Tensor parallelism, HSDP, offloading, several nodes and the chunked loss."""

import json
import os
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from sftlib.engine import loss, objective
from tests import reference, runs, tiny
from tests.fitting import fit
from tests.functional.test_gradients import assert_plain, errors
from tests.functional.test_lora import OPTIONS, first_step, three_updates, trained_adapter
from tests.functional.test_stopping import signal_in_step, wait_for
from tests.processes import free_port, run_ranks, sftlib

STEP = reference.awkward_step()
LAYOUTS = {"tp": ({"tensor_parallel": 2}, 2), "fsdp2 x tp": ({"tensor_parallel": 2}, 4), "hsdp": ({"replicas": 2}, 4)}
# A vocabulary of 260 splits evenly, so the embedding and the head are split too.
MODELS = {
    "llama": ("tied", {"vocab_size": 260}),
    "qwen3": ("qwen3", {"vocab_size": 260}),
    "one kv head": ("llama", {"num_key_value_heads": 1, "attention_bias": True}),
}


def flags_of(layout):
    return [f"--{name.replace('_', '-')}={value}" for name, value in layout.items()]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model", MODELS)
def test_gradients_are_the_plain_loops_and_a_checkpoint_resumes_on_one_process(tmp_path, model, layout):
    (name, changes), (layout, ranks) = MODELS[model], LAYOUTS[layout]
    flags = runs.tiny_run(tmp_path, name, **changes)
    assert assert_plain(flags[1], "fsdp2", ranks, STEP, [{"micro_batch_tokens": 40}], layout=layout) == ["tree"]

    spread, alone = tmp_path / "spread", tmp_path / "alone"
    out = (
        sftlib("train", *flags, *flags_of(layout), "--ckpt-folder", spread, "--save-every", 1, ranks=ranks)
        .succeeded()
        .out
    )
    assert ("every rank computes all heads" in out) == (model == "one kv head" and "tensor_parallel" in layout)
    sftlib("train", *flags, "--resume", runs.checkpoint(spread, 2), "--ckpt-folder", alone).succeeded()
    assert runs.metrics(alone, "val_loss") == [pytest.approx(row, abs=1e-5) for row in runs.metrics(spread, "val_loss")]


@pytest.mark.parametrize(("layout", "ranks"), [*list(LAYOUTS.values())[1:], ({"cpu_offload": True}, 2)])
def test_clipping_lora_rounding_and_adafactor_give_the_updates_of_one_process(tmp_path, layout, ranks):
    base = tiny.save_model(tmp_path, "qwen3", vocab_size=260)
    variants = [{"activation_checkpointing": True}, OPTIONS["lora"], OPTIONS["lora+qat"], OPTIONS["adafactor"]]
    alone = three_updates(base, "single", variants)
    spread = run_ranks(three_updates, base, "fsdp2", variants, layout, ranks=ranks).succeeded().values[-1]
    assert [reference.relative_error(*pair) < 1e-4 for pair in zip(spread, alone, strict=True)] == [True] * 4


@pytest.mark.parametrize("model", ["qwen3", "one kv head"])
def test_lora_gradients_under_tensor_parallelism(tmp_path, model):
    base = tiny.save_model(tmp_path / "base", MODELS[model][0], **MODELS[model][1])
    targets = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "lm_head"]
    _, expected = reference.plain_gradients(
        trained_adapter(base, tmp_path / "a", target_modules=targets).get_base_model(), STEP
    )
    outcome = run_ranks(first_step, base, "fsdp2", [{"init_adapter": tmp_path / "a"}], {"tensor_parallel": 2}, ranks=2)
    assert all(reference.relative_error(found[0][1], expected) < 1e-4 for found in outcome.succeeded().values)


@pytest.mark.parametrize("ranks", [2, 4])
def test_scores_and_an_adafactor_resume_across_fsdp2_and_tensor_parallelism(tmp_path, ranks):
    flags = [*runs.tiny_run(tmp_path, "tied", vocab_size=260), "--optimizer", "adafactor", "--max-new-tokens", 5]
    sftlib("train", *flags, "--ckpt-folder", tmp_path / "alone", "--save-every", 2).succeeded()
    resume = ["--resume", runs.checkpoint(tmp_path / "alone", 2), "--tensor-parallel", 2]
    sftlib("train", *flags, *resume, "--ckpt-folder", tmp_path / "spread", ranks=ranks).succeeded()
    alone, spread = (runs.metrics(tmp_path / run, "f1")[-1] for run in ("alone", "spread"))
    assert spread == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize(("model", "ranks"), [("llama", 2), ("qwen3", 4), ("one kv head", 2)])
def test_sharded_generation_gives_the_text_of_one_process(tmp_path, model, ranks):
    runs.tiny_run(tmp_path, MODELS[model][0], **MODELS[model][1], initializer_range=0.2)
    common = ["generate", "--model", tmp_path / "model", "--precision", "fp32", "--max-new-tokens", 8, "--json"]
    for prompts in (["--prompt", "ant bee"], ["--data", tmp_path / "val.jsonl"]):
        alone = sftlib(*common, *prompts).succeeded().out
        assert json.loads(alone.splitlines()[0])["text"]
        assert sftlib(*common, *prompts, "--tensor-parallel", 2, ranks=ranks).succeeded().out == alone


def test_show_layout_reads_the_live_shards(tmp_path):
    flags = runs.tiny_run(tmp_path, vocab_size=260)
    asked = ["generate", "--model", flags[1], "--prompt", "a", "--precision", "bf16", "--max-new-tokens", 2]
    lines = sftlib(*asked, "--tensor-parallel", 2, "--show-layout", ranks=2).succeeded().err.splitlines()
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in lines if line}
    assert rows["model.layers.0.mlp.down_proj.weight"] == "32 x 48 bfloat16 dim 1 split over 2 (tensor) 32 x 24"
    assert rows["model.norm.weight"] == "32 bfloat16 whole 32" and "model.layers.1.mlp.down_proj.weight" not in rows
    total = sum(parameter.numel() for parameter in reference.load(flags[1]).parameters())
    half = 2 * ((total - 5 * 32) // 2 + 5 * 32)
    assert rows["Bytes"].endswith(f"{half:,}, {half:,}")


@pytest.mark.parametrize(
    ("name", "mistake", "phrase"),
    [
        ("gpt2", ["--tensor-parallel", 2], "no tensor-parallel plan"),
        ("llama", ["--tensor-parallel", 3], "does not divide the 2 process(es); use 1 or 2"),
        ("llama", ["--tensor-parallel", 2, "--replicas", 2], "--replicas 2 does not divide"),
        ("llama", ["--cpu-offload", "--strategy", "ddp"], "use fsdp2"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(tmp_path, name, mistake, phrase):
    sftlib("train", *runs.tiny_run(tmp_path, name), *mistake, "--ckpt-folder", tmp_path / "run", ranks=2).refused(
        phrase
    )


def in_chunks_of_seven(folder, strategy, variants, layout):
    loss.CHUNK_LOGITS, widest = 7 * 260, []
    cross_entropy = loss.cross_entropy
    objective.cross_entropy = lambda logits, targets: widest.append(len(logits)) or cross_entropy(logits, targets)
    return errors(folder, strategy, STEP, variants, layout), max(widest)


@pytest.mark.parametrize(
    ("name", "strategy", "ranks", "layout"),
    [
        *[(name, "single", 1, None) for name in ("softcap", "scaled", "cohere", "gpt2", "mamba")],
        ("softcap", "fsdp2", 2, None),
        ("tied", "fsdp2", 2, {"tensor_parallel": 2}),
    ],
)
def test_the_chunked_loss_is_the_models_own(tmp_path, name, strategy, ranks, layout):
    folder = tiny.save_model(tmp_path, name, vocab_size=260)
    variants = [{}, {"activation_checkpointing": True}]
    found, widest = run_ranks(in_chunks_of_seven, folder, strategy, variants, layout, ranks=ranks).succeeded().values[0]
    assert widest == 7 and all(scalars < 1e-4 and gradient < 1e-4 for _, scalars, gradient in found)


def test_the_packing_check_catches_a_chunked_loss_that_drops_the_soft_cap(tmp_path, monkeypatch, capsys):
    split = loss.split_at_head
    monkeypatch.setattr(loss, "split_at_head", lambda model, *rest: (split(model, *rest)[0], model.lm_head))
    module, _ = fit(tiny.save_model(tmp_path, "softcap", initializer_range=0.2), reference.as_rows(STEP))
    assert module.plan.head_use == "targets" and "cannot be computed in chunks" in capsys.readouterr().out


def on_rank_one(arguments, other_arguments):
    from sftlib.cli.main import main

    sys.exit(
        main([str(argument) for argument in [*arguments, *(other_arguments if os.environ["RANK"] == "1" else [])]])
    )


def test_ranks_with_other_data_or_settings_or_folders_are_refused(tmp_path):
    flags = ["train", *runs.tiny_run(tmp_path), "--ckpt-folder", tmp_path / "run"]
    more = tiny.save_rows(tmp_path / "more.jsonl", tiny.squad_rows(1, seed=5))
    for difference, phrase in [
        (["--data", more], "the training data's fingerprint is"),
        (["--lr", 0.5], "--lr is 0.01 on rank 0 and 0.5 on rank 1"),
        (["--save-every", 2], "--save-every is None on rank 0 and 2 on rank 1"),
    ]:
        run_ranks(on_rank_one, flags, difference, ranks=2).refused(phrase)
    sftlib(*flags, "--ckpt-folder", "run", ranks=2, before=partial(in_a_folder_of_its_own, tmp_path)).refused(
        "cannot see"
    )


def in_a_folder_of_its_own(parent):
    (parent / os.environ["RANK"]).mkdir()
    os.chdir(parent / os.environ["RANK"])


def test_a_dead_rank_ends_the_others_with_a_message(tmp_path):
    flags = [*runs.tiny_run(tmp_path), "--strategy", "fsdp2", "--ckpt-folder", tmp_path / "run"]
    outcome = sftlib("train", *flags, ranks=2, before=partial(signal_in_step, 2, signal.SIGKILL, [0]))
    assert outcome.statuses == [-signal.SIGKILL, 1]
    assert "another rank has died" in outcome.err and "Traceback" not in outcome.err


def run_out_of_memory():
    forward = LlamaMLP.forward
    LlamaMLP.forward = lambda mlp, x: torch.empty(2**60, dtype=torch.uint8) if mlp.training else forward(mlp, x)


def test_running_out_of_memory_names_the_flags_to_try(tmp_path):
    outcome = sftlib("train", *runs.tiny_run(tmp_path), "--ckpt-folder", tmp_path / "run", before=run_out_of_memory)
    outcome.refused("out of memory", "--micro-batch-tokens", "--activation-checkpointing", status=1)


def test_two_torchrun_agents_as_two_nodes_are_killed_and_resume(tmp_path):
    flags = [*map(str, runs.tiny_run(tmp_path)), "--strategy", "fsdp2", "--max-steps", "1000000"]
    run = tmp_path / "run"

    def agents(*more):
        meeting = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        train = [
            "-m",
            "sftlib",
            "train",
            *flags,
            "--ckpt-folder",
            str(run),
            "--auto-resume",
            "--save-every",
            "2",
            *more,
        ]
        return [
            subprocess.Popen(
                [sys.executable, "-m", "torch.distributed.run", *meeting, f"--node-rank={node}", *train],
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            )
            for node in range(2)
        ]

    def kill(nodes):
        for agent in (agent for agent in nodes if agent.poll() is None):
            for process in [*psutil.Process(agent.pid).children(recursive=True), agent]:
                process.kill()
            agent.wait()

    nodes = agents()
    try:
        wait_for(lambda: runs.saved_steps(run), nodes[0])
        kill(nodes)
        last = max(runs.saved_steps(run)) + 3
        nodes = agents("--stop-at-step", str(last))
        assert [agent.wait(300) for agent in nodes] == [0, 0]
    finally:
        kill(nodes)
    assert runs.metrics(run, "restore_validated")[0]["step"] == last - 3
    sftlib("train", *flags, "--ckpt-folder", tmp_path / "unbroken", "--stop-at-step", last, ranks=2).succeeded()
    runs.assert_identical(runs.checkpoint(run, last), runs.checkpoint(tmp_path / "unbroken", last))
