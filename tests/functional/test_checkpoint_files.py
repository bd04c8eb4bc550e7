"""What a checkpoint holds, what happens when it cannot be written, and exporting it."""

import json
import os
import resource
import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from sftlib.checkpoint import shards, store
from sftlib.lightning.module import CausalLMModule
from tests import reference, runs, tiny
from tests.processes import sftlib


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    flags = runs.tiny_run(folder, dtype=torch.bfloat16)
    sftlib("train", *flags, "--ckpt-folder", folder / "run").succeeded()
    return flags, folder / "run"


def test_a_checkpoint_opens_with_standard_tools(finished):
    folder = runs.checkpoint(finished[1], 3)
    assert not any(AutoModelForCausalLM.from_pretrained(folder / "hf_weights", output_loading_info=True)[1].values())
    assert AutoTokenizer.from_pretrained(folder / "hf_weights").eos_token == "</s>"
    assert torch.load(folder / "trainer.pt", weights_only=True)["global_step"] == 3
    assert yaml.safe_load((folder / "context/model.yaml").read_text())["lr"] == 0.01
    assert "global_batch_size" in json.dumps(json.loads((folder / "context/io.json").read_text()))
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    del sizes["manifest.json"]
    assert {
        name: entry["size"] for name, entry in json.loads((folder / "manifest.json").read_text())["files"].items()
    } == sizes


def in_small_files():
    """Also notes the files that each rank writes."""
    shards.SMALLEST_LIMIT = shards.LARGEST_LIMIT = 40_000
    write = shards.Shard.write
    shards.Shard.write = lambda self, folder: print("WROTE", os.environ["RANK"], self.path) or write(self, folder)


@pytest.mark.parametrize("name", ["llama", "experts"])
def test_a_large_model_is_written_as_standard_shards_by_several_ranks(tmp_path, name):
    flags, run = [*runs.tiny_run(tmp_path, name), "--strategy", "fsdp2", "--save-every", 2], tmp_path / "run"
    out = sftlib("train", *flags, "--ckpt-folder", run, ranks=2, before=in_small_files).succeeded().out
    assert "WROTE 0 hf_weights" in out and "WROTE 1 hf_weights" in out
    for folder in (run / "final", runs.checkpoint(run, 2) / "hf_weights"):
        index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        assert index.keys() == runs.tensors(tmp_path / "model").keys() and len(set(index.values())) > 2
    sftlib("verify", run).succeeded()
    sftlib(
        "train", *flags, "--resume", runs.checkpoint(run, 2), "--ckpt-folder", tmp_path / "again", ranks=2
    ).succeeded()
    runs.assert_identical(tmp_path / "again/final", run / "final")


def hold_the_first_save_until_two_steps_later():
    release, write, training_step = threading.Event(), shards.Shard.write, CausalLMModule.training_step
    shards.Shard.write = lambda self, folder: release.wait(100) and write(self, folder)

    def releasing(self, step):
        training_step(self, step)
        if step.number == 3:
            release.set()

    CausalLMModule.training_step = releasing


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_alter_it(finished, tmp_path):
    flags = [*finished[0], "--max-steps", 4, "--save-every", 2]
    sftlib(
        "train", *flags, "--ckpt-folder", tmp_path / "held", before=hold_the_first_save_until_two_steps_later
    ).succeeded()
    sftlib("train", *flags, "--ckpt-folder", tmp_path / "waited", "--stop-at-step", 2).succeeded()
    runs.assert_identical(runs.checkpoint(tmp_path / "held", 2), runs.checkpoint(tmp_path / "waited", 2))


def disk_fills_up(rank, step):
    """A real failure to write, by the kernel's limit on a file's size."""
    write = shards.Shard.write

    def limited(self, folder):
        if os.environ["RANK"] == str(rank) and f"step-{step:06d}" in folder.name:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        return write(self, folder)

    shards.Shard.write = limited


@pytest.mark.parametrize(("rank", "step", "kept"), [(1, 4, 2), (0, 4, 2), (1, 9, 8)])
def test_a_write_that_fails_on_one_rank_ends_all_with_the_cause(finished, tmp_path, rank, step, kept):
    flags = [*finished[0], "--max-steps", 9, "--save-every", 2, "--keep-last", 1, "--strategy", "fsdp2"]
    outcome = sftlib("train", *flags, "--ckpt-folder", tmp_path, ranks=2, before=partial(disk_fills_up, rank, step))
    outcome.refused("cannot write", f"step-{step:06d}", "File too large", status=1)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [f"step-{kept:06d}"]
    sftlib("verify", tmp_path).succeeded()


def little_space():
    usage = shutil.disk_usage("/")
    shutil.disk_usage = lambda _: usage._replace(free=200_000)


def test_too_little_space_or_an_unwritable_folder_is_refused_before_the_first_step(finished, tmp_path):
    sftlib("train", *finished[0], "--ckpt-folder", tmp_path / "run", before=little_space).refused("GB free")
    assert not (tmp_path / "run").exists()
    (tmp_path / "file").touch()
    sftlib("train", *finished[0], "--ckpt-folder", tmp_path / "file/run").refused("cannot write to")


def with_an_unused_parameter():
    from transformers import LlamaModel

    post_init = LlamaModel.post_init
    LlamaModel.post_init = lambda self: setattr(self, "spare", torch.nn.Linear(4, 4)) or post_init(self)


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 2), ("fsdp2", 2)])
def test_a_parameter_that_never_had_a_gradient_resumes(tmp_path, strategy, ranks):
    flags, model = runs.tiny_run(tmp_path), tiny.model("dropout")
    model.model.spare = torch.nn.Linear(4, 4)
    model.save_pretrained(tmp_path / "model")
    flags += ["--strategy", strategy, "--ckpt-folder", tmp_path / "run", "--auto-resume"]
    for more in (["--stop-at-step", 1], []):
        sftlib("train", *flags, *more, ranks=ranks, before=with_an_unused_parameter).succeeded()
    assert torch.equal(runs.tensors(tmp_path / "run/final")["model.spare.weight"], model.model.spare.weight)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_opening_a_checkpoint_runs_no_code_from_it(finished, tmp_path):
    folder = shutil.copytree(runs.checkpoint(finished[1], 3), tmp_path / "checkpoint")
    torch.save({"global_step": Touch(tmp_path / "ran")}, folder / "trainer.pt")
    saved = store.Manifest.read(folder)
    saved.files.update(store.checksum_files(folder, [folder / "trainer.pt"]))
    saved.write(folder)
    sftlib("verify", folder).refused("more than plain data")
    sftlib("train", *finished[0], "--resume", folder, "--ckpt-folder", tmp_path / "run").refused("more than plain data")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [([], torch.bfloat16), (["--dtype", "fp32"], torch.float32), (["--dtype", "fp16"], torch.float16)],
)
def test_export_casts_the_master_weights(finished, tmp_path, flags, dtype):
    sftlib("export", finished[1], "--output", tmp_path / "out", *flags).succeeded()
    masters = runs.tensors(runs.checkpoint(finished[1], 3) / "hf_weights")
    exported = runs.tensors(tmp_path / "out")
    for name, master in masters.items():  # each value becomes one of its two neighbours
        nearest = master.to(dtype)
        other = nearest.nextafter(torch.where(master > nearest, torch.inf, -torch.inf).to(dtype))
        is_neighbour = (exported[name] == nearest) | ((exported[name] == other) & (master != nearest))
        assert exported[name].dtype == dtype and is_neighbour.all()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == dtype


def test_an_export_verifies_until_it_is_changed_and_is_never_written_over(finished, tmp_path):
    sftlib("export", finished[1], "--output", tmp_path / "out").succeeded()
    sftlib("verify", tmp_path / "out").succeeded()
    sftlib("export", finished[1], "--output", tmp_path / "out").refused("not empty")
    (tmp_path / "out/tokenizer.json").write_text("{}")
    sftlib("verify", tmp_path / "out").refused("tokenizer.json")


def test_an_export_gives_the_same_logits_in_a_fresh_offline_process(finished, tmp_path):
    script = (
        "import sys, torch, transformers\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])\n"
        "ids = transformers.AutoTokenizer.from_pretrained(sys.argv[1])('Context: ant', return_tensors='pt').input_ids\n"
        "torch.save((ids, model(ids).logits.detach()), sys.argv[2])\n"
    )
    sftlib("export", runs.checkpoint(finished[1], 3), "--output", tmp_path / "out", "--dtype", "fp32").succeeded()
    subprocess.run([sys.executable, "-c", script, tmp_path / "out", tmp_path / "logits.pt"], check=True)
    ids, logits = torch.load(tmp_path / "logits.pt")
    torch.testing.assert_close(logits, reference.load(runs.checkpoint(finished[1], 3) / "hf_weights")(ids).logits)
