"""No failure beside the training costs a checkpoint, and sftlib deletes and replaces only what it wrote."""

import errno
import fcntl
import json
import os
import shlex
import shutil
import signal
from fractions import Fraction
from functools import partial

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger

from sftlib import locks
from sftlib.errors import explaining_machine_failures
from sftlib.lightning.module import CausalLMModule
from tests import runs, tiny
from tests.fitting import fit
from tests.functional.test_stopping import signal_in_step
from tests.processes import sftlib

HERE = "tests.functional.test_lose_nothing"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    flags = [*runs.tiny_run(folder), "--max-new-tokens", 2]
    sftlib("train", *flags, "--ckpt-folder", folder / "run", "--save-every", 1).succeeded()
    return flags, folder / "run"


def lose_output_in_step(step):
    """As when Ctrl-C has ended `tee`."""
    training_step = CausalLMModule.training_step

    def without_output(self, batch):
        if batch.number + 1 == step:
            reader, writer = os.pipe()
            os.close(reader)
            os.dup2(writer, 1)
            os.dup2(writer, 2)
        return training_step(self, batch)

    CausalLMModule.training_step = without_output
    signal_in_step(step, signal.SIGINT, [0])


def test_ctrl_c_saves_although_nobody_reads_the_output(finished, tmp_path):
    outcome = sftlib("train", *finished[0], "--ckpt-folder", tmp_path, before=partial(lose_output_in_step, 1))
    assert outcome.statuses == [130] and runs.saved_steps(tmp_path) == [1]


class Failing(Callback):
    def __init__(self, how):
        self.how, self.step = how, 0

    def on_train_batch_end(self, trainer, *_):
        self.step = trainer.global_step
        if self.how == "hook" and self.step == 2 and trainer.global_rank == trainer.world_size - 1:
            raise KeyError("mine")

    def on_save_checkpoint(self, trainer, module, checkpoint):
        if self.how == "added":
            checkpoint["mine"] = Fraction(1, 3)

    def state_dict(self):
        return {"value": Fraction(1, 3)} if self.how == "state" else {}


class FailingLogger(CSVLogger):
    def log_metrics(self, metrics, step=None):
        if step == 1:
            raise ConnectionError("gone")


@pytest.mark.parametrize(
    ("how", "ranks", "phrase"),
    [("hook", 2, "KeyError: 'mine'"), ("state", 1, "by running code"), ("added", 1, "by running code")],
)
def test_a_callback_that_fails_ends_the_run_only_once_its_step_is_saved(finished, tmp_path, how, ranks, phrase):
    flags = [*finished[0], "--ckpt-folder", tmp_path, "--auto-resume", "--stop-at-step", 3 if how == "hook" else 2]
    outcome = sftlib("train", *flags, "--set", f"callbacks=[{{class: {HERE}.Failing, how: {how}}}]", ranks=ranks)
    assert outcome.statuses == [1] * ranks and phrase in outcome.err and "The run is saved in" in outcome.err
    assert runs.saved_steps(tmp_path) == [2]
    assert "Restore validated" in sftlib("train", *flags, "--stop-at-step", 3).succeeded().out


def test_a_logger_that_fails_is_dropped_with_a_warning(finished, tmp_path):
    logger = f"loggers=[{{class: {HERE}.FailingLogger, save_dir: {tmp_path}/csv}}]"
    outcome = sftlib("train", *finished[0], "--ckpt-folder", tmp_path / "run", "--set", logger).succeeded()
    assert outcome.err.count("goes on without FailingLogger") == 1
    runs.assert_identical(tmp_path / "run/final", finished[1] / "final")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("lora", [[], ["--lora-r", 2]], ids=["model", "adapter"])
def test_damaged_weights_of_a_finished_model_are_refused_and_written_anew(finished, tmp_path, lora):
    run, other = tmp_path / "run", ["--ckpt-folder", tmp_path / "other"]
    sftlib("train", *finished[0], *lora, "--ckpt-folder", run).succeeded()
    with (run / "final/tokenizer_config.json").open("a") as file:
        file.write("\n")  # an edit to another file is no damage
    scores = sftlib("evaluate", "--model", run, "--json").succeeded().out
    (weights,) = run.glob("final/*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"\x01\x02\x03\x04")

    cause = f"{weights.name} has been cut short or changed"
    sftlib("evaluate", "--model", run, ranks=2).refused(cause)
    sftlib("generate", "--model", run / "final", "--prompt", "Who?", "--raw").refused(cause)
    sftlib("train", *finished[0], "--teacher", run, *other).refused(cause)
    refusal = sftlib("train", "--model", run, "--data", finished[1].parent / "val.jsonl", *other)
    refusal.refused(cause)
    sftlib(*shlex.split(refusal.err.split("`")[1])[1:]).succeeded()
    assert sftlib("evaluate", "--model", run, "--json").succeeded().out == scores


def test_an_adapter_is_not_merged_into_a_damaged_base(finished, tmp_path):
    base = shutil.copytree(finished[1] / "final", tmp_path / "base")
    sftlib("train", *finished[0], "--model", base, "--lora-r", 2, "--ckpt-folder", tmp_path / "run").succeeded()
    weights = base / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    sftlib("export", tmp_path / "run", "--output", tmp_path / "merged").refused(f"{base} is damaged")


def test_no_command_writes_over_its_inputs(finished):
    run = finished[1]
    before, data = contents(run.parent), run.parent / "val.jsonl"
    for target in (data, run / "metrics.jsonl", run / "final/config.json"):
        sftlib("evaluate", "--model", run, "--data", data, "--save-answers", target).refused("would replace")
    again = ["--model", run / "final", "--ckpt-folder", run, "--auto-resume", "--max-steps", 4]
    sftlib("train", *finished[0], *again).refused("which it starts from")
    assert contents(run.parent) == before


@pytest.mark.parametrize("name", ["run.json", "report.html", "metrics.jsonl", "answers/step-9.jsonl", "checkpoints/a"])
def test_a_folder_with_anothers_files_of_a_runs_names_is_refused_untouched(finished, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"step": 1}\n')
    before = contents(tmp_path)
    outcome = sftlib("train", *finished[0], "--ckpt-folder", tmp_path, "--auto-resume").refused(name, "did not write")
    assert contents(tmp_path) == before and "--auto-resume" not in outcome.err


def test_the_users_files_outlive_a_run_its_pruning_and_a_save_over_a_checkpoint(finished, tmp_path):
    run, elsewhere = tmp_path / "run", tmp_path / "disk"
    (run / ".notes.partial").mkdir(parents=True)
    elsewhere.mkdir()
    (run / "checkpoints").symlink_to(elsewhere)
    flags = [*finished[0], "--ckpt-folder", run, "--keep-last", 1]
    sftlib("train", *flags, "--stop-at-step", 1).succeeded()
    (runs.checkpoint(run, 1) / "hf_weights/notes.txt").write_text("mine")
    assert "kept-from" in sftlib("train", *flags, "--auto-resume").succeeded().err
    assert (elsewhere / "kept-from-step-000001/hf_weights/notes.txt").read_text() == "mine"
    assert runs.saved_steps(run) == [3] and (run / ".notes.partial").exists()

    trainer = fit(tiny.save_model(tmp_path / "model"), tiny.squad_rows(1))[0].trainer
    trainer.save_checkpoint(tmp_path / "last")
    (tmp_path / "last/notes.txt").write_text("mine")
    trainer.save_checkpoint(tmp_path / "last")
    assert (tmp_path / "last/notes.txt").read_text() == "mine"


def test_links_in_anothers_run_are_neither_written_through_nor_copied(finished, tmp_path):
    run, private = shutil.copytree(finished[1], tmp_path / "run"), tmp_path / "private/key"
    private.parent.mkdir()
    private.write_text("secret")
    for name in ("report.html", "run.json", "worst-rows.jsonl"):
        (run / name).unlink()
    names = [".report.html.partial", ".metrics.jsonl.partial", ".run.json.partial", "worst-rows.jsonl"]
    for name in (*names, "checkpoints/step-000003/hf_weights/notes.txt", "answers/step-000001.jsonl"):
        (run / name).symlink_to(private)
    (run / ".final.partial").symlink_to(private.parent)
    assert "own: notes.txt" in sftlib("export", run, "--output", tmp_path / "out").succeeded().out
    sftlib("report", run).succeeded()
    more = ["train", *finished[0], "--ckpt-folder", run, "--auto-resume", "--max-steps", 4]
    sftlib(*more).succeeded()
    shutil.rmtree(run / "answers")
    (run / "answers").symlink_to(private.parent)
    sftlib(*more).refused("is a link")
    assert contents(private.parent) == {private: b"secret"}
    assert not any(content == b"secret" for content in contents(tmp_path / "out").values())


def test_a_model_in_the_hubs_cache_is_exported_through_its_links(finished, tmp_path):
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/1"
    shutil.copytree(finished[1].parent / "model", blobs)
    snapshot.mkdir(parents=True)
    for path in blobs.iterdir():
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    assert sftlib("export", snapshot, "--output", tmp_path / "out").succeeded().err == ""
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (blobs / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("kind", ["callbacks", "loggers"])
def test_a_config_calls_only_callbacks_and_loggers(finished, tmp_path, kind):
    (tmp_path / "run.yaml").write_text(f"{kind}: [{{class: subprocess.run, args: [touch, {tmp_path}/ran]}}]")
    sftlib("train", *finished[0], "--config", tmp_path / "run.yaml").refused("no subclass of Lightning's")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["train", "--epochs", "1e308"], "--epochs must be below"),
        (["train", "--threads", 10**12], "--threads must be below"),
        (["train", "--num-nodes", 10**12], "--num-nodes must be below"),
        (["train", "--max-steps", 10**30], "--max-steps must be below"),
        (["generate", "--model", "m", "--prompt", "a", "--temperature", "1e-45"], "--temperature must be 0"),
        (["train", "--set", "callbacks=" + "[" * 200 + "]" * 200], "nests too deeply"),
        (["train", "--chat-template-kwargs", '{"a":' * 300 + "1" + "}" * 300], "nests too deeply"),
        (["train", "--ckpt-folder", os.fsdecode(b"run-\xff")], "is not UTF-8"),
        (["train", "--ckpt-folder", "s3://me:hunter2@bucket/run"], "--ckpt-mirror"),
        (["train", "--resume", "gs://bucket/run"], "not a URL"),
        (["train", "--model", "s3://bucket/model"], "not a URL"),
        (["export", ".", "--output", "s3://bucket/model"], "not a URL"),
        (["report", ".", "--output", "s3://bucket/a.html"], "not a URL"),
        (["train", "--ckpt-folder", "~nobody-here/run"], "does not exist"),
        (["verify", "a" * 300], "shorten it"),
        (["verify", "s3://bucket/run"], "not a URL"),
    ],
)
def test_a_value_past_any_use_gets_one_message(arguments, phrase):
    assert "hunter2" not in sftlib(*arguments).refused(phrase).err


def test_a_hint_can_be_pasted_and_a_name_stays_text_in_the_card(finished, tmp_path):
    model = shutil.copytree(finished[1].parent / "model", tmp_path / "a\n\n<img src=x>\n\nb")
    flags = [*finished[0], "--model", model, "--ckpt-folder", tmp_path / "my run; ls", "--max-steps", 1]
    sftlib("train", *flags).succeeded()
    card = (tmp_path / "my run; ls/final/README.md").read_text()
    assert not any(line.startswith("<img") for line in card.splitlines())
    hint = sftlib("train", *flags, "--auto-resume", "--seed", 1).refused("--model").err.rpartition("--model")[2]
    assert shlex.split(hint) == [str(runs.checkpoint(tmp_path / "my run; ls", 1))]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("Gloo connectFullMesh failed with refused", "GLOO_SOCKET_IFNAME"),
        ("Connection reset by peer", "if there is one"),
    ],
)
def test_a_failure_between_ranks_is_explained_truthfully(text, phrase):
    with pytest.raises(Exception, match=phrase), explaining_machine_failures():
        raise RuntimeError(text)


def test_an_interface_that_does_not_exist_is_named(finished, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    outcome = sftlib("train", *finished[0], "--ckpt-folder", tmp_path, ranks=2)
    assert "Set GLOO_SOCKET_IFNAME" in outcome.err and "Traceback" not in outcome.err


def without_flock(kill_in_step=None):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    fcntl.flock, locks.LEASE_SECONDS = refuse, 1
    if kill_in_step:
        import socket

        socket.gethostname = lambda: "another-node"  # or its death could be seen from its process's number
        signal_in_step(kill_in_step, signal.SIGKILL, [0])


def test_without_flock_a_killed_run_does_not_block_its_requeue(finished, tmp_path):
    flags = [*finished[0], "--ckpt-folder", tmp_path, "--auto-resume", "--save-every", 1]
    assert sftlib("train", *flags, before=partial(without_flock, 3)).statuses == [-signal.SIGKILL]
    assert (tmp_path / ".lock.lease").exists()
    sftlib("train", *flags, before=without_flock).succeeded()
    runs.assert_identical(tmp_path / "final", finished[1] / "final")


def test_sbatch_with_several_tasks_and_no_srun_runs_what_devices_says(finished, tmp_path, monkeypatch):
    for name, value in {"SLURM_NTASKS": "8", "SLURM_JOB_NAME": "job", "SLURM_PROCID": "0", "SLURM_JOB_ID": "1"}.items():
        monkeypatch.setenv(name, value)
    sftlib("train", *finished[0], "--ckpt-folder", tmp_path, "--devices", 1, "--max-steps", 1).succeeded()
    assert json.loads((tmp_path / "run.json").read_text())["chosen"]["ranks"] == 1
