"""A resume, a rerun, a branch and a mirror go by the run's record, and destroy nothing that took compute."""

import json
import multiprocessing.forkserver
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from tests import runs, tiny
from tests.processes import run_ranks, sftlib

STEADY = ["--lr-schedule", "constant", "--warmup-steps", 0]


@pytest.fixture
def flags(tmp_path):
    return ["train", *runs.tiny_run(tmp_path), *STEADY, "--ckpt-folder", tmp_path / "run"]


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def step_in(folder):
    return json.loads((folder / "manifest.json").read_text())["step"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def with_early_best(flags, *more):
    """A finished run of 6 steps whose best is step 2, as a high rate ruins the rest."""
    flags = [*flags, "--max-steps", 6, "--eval-every", 2, "--auto-resume", "--final", "best", *more]
    sftlib(*flags, "--stop-at-step", 2).succeeded()
    sftlib(*flags, "--lr", 1).succeeded()
    return [*flags, "--lr", 1]


def test_a_flag_that_a_resume_leaves_out_has_the_runs_own_value(flags, run, tmp_path, monkeypatch):
    own = ["--max-steps", 6, "--save-every", 1, "--keep-last", "all", "--weight-decay", 0.1, "--strategy", "fsdp2"]
    sftlib(*flags, *own, "--ckpt-folder", tmp_path / "unbroken").succeeded()
    sftlib(*flags, *own, "--stop-at-step", 3).succeeded()
    sftlib(*flags, "--max-steps", 6, "--auto-resume", "--stop-at-step", 4).succeeded()
    assert runs.saved_steps(run) == [1, 2, 3, 4]
    assert "Changed since" not in sftlib("train", "--ckpt-folder", run, "--auto-resume").succeeded().out
    assert runs.saved_steps(run) == [1, 2, 3, 4, 5, 6]
    runs.assert_identical(run / "final", tmp_path / "unbroken/final")

    sftlib("train", "--ckpt-folder", run, "--auto-resume", "--epochs", 3, "--keep-last", 1, ranks=2).succeeded()
    assert runs.saved_steps(run)[-1] == 9 and len(runs.saved_steps(run)) <= 2


def recipe_with_a_rate(arguments):
    from sftlib import default_config, run_recipe

    config = default_config()
    config.optimizer.lr = 0.5
    return run_recipe(config, [str(argument) for argument in arguments])


def resume_in_python(folder):
    import sftlib

    return [row["lr"] for row in sftlib.train(ckpt_folder=folder, auto_resume=True).metrics if "lr" in row]


def test_that_holds_over_a_recipe_from_another_directory_and_in_python(run, tmp_path, monkeypatch):
    multiprocessing.forkserver.ensure_running()  # which finds its imports from the working directory
    monkeypatch.chdir(tmp_path)
    first = [*runs.tiny_run(Path("inputs")), *STEADY, "--ckpt-folder", "run", "--stop-at-step", 1]
    assert run_ranks(recipe_with_a_rate, first).succeeded().values == [0]
    monkeypatch.chdir(tmp_path / "inputs")
    again = ["--ckpt-folder", run, "--auto-resume", "--stop-at-step", 2]
    assert run_ranks(recipe_with_a_rate, again).succeeded().values == [0]
    assert run_ranks(resume_in_python, run).succeeded().values == [[0.01] * 3]


def test_a_runs_files_never_give_leave_to_run_code(flags, run, tmp_path):
    (tmp_path / "scores.py").write_text("def length(output, references):\n    return len(output)\n")
    metric = ["--metric", f"{tmp_path}/scores.py:length"]
    sftlib(*flags, *metric, "--max-new-tokens", 2, "--trust-remote-code", "--stop-at-step", 1).succeeded()
    resume = ["train", "--ckpt-folder", run, "--auto-resume"]
    sftlib(*resume).refused(" ".join(metric), "--set metric=None")
    sftlib(*resume, "--set", "metric=None").succeeded()
    assert json.loads((run / "run.json").read_text())["settings"]["trust_remote_code"] is False


def test_a_replaced_final_is_set_aside_and_an_adapter_on_it_still_finds_it(flags, run, tmp_path):
    sftlib(*flags, "--max-steps", 1).succeeded()
    first = shutil.copytree(run / "final", tmp_path / "first")
    on_it = [*flags, "--model", run, "--lora-r", 2, "--ckpt-folder", tmp_path / "lora", "--auto-resume"]
    sftlib(*on_it, "--stop-at-step", 1).succeeded()
    sftlib("export", tmp_path / "lora", "--output", tmp_path / "before").succeeded()
    sftlib(*on_it, "--max-steps", 1, "--ckpt-folder", tmp_path / "short").succeeded()
    copied = shutil.copytree(tmp_path / "short/final", tmp_path / "copied")

    out = sftlib(*flags, "--max-steps", 4, "--save-every", 1, "--keep-last", 1, "--auto-resume").succeeded().out
    runs.assert_identical(run / "set-aside/final", first)
    assert f"Set aside in {run / 'set-aside'}" in out and step_in(run / "final") == 4
    sftlib("export", tmp_path / "lora", "--output", tmp_path / "after").succeeded()
    runs.assert_identical(tmp_path / "after", tmp_path / "before")
    sftlib(*on_it).succeeded()
    sftlib("export", copied, "--output", tmp_path / "of-the-copy").succeeded()


def test_the_only_copy_of_the_best_model_outlives_a_rerun_and_an_extension(flags, run, tmp_path):
    flags = with_early_best(flags)
    best = shutil.copytree(run / "final", tmp_path / "best")
    shutil.rmtree(runs.checkpoint(run, 2))
    for more in ([], ["--max-steps", 8]):
        sftlib(*flags, *more).succeeded()
        runs.assert_identical(run / "final", best)
    sftlib("export", run, "--output", tmp_path / "out").succeeded()
    runs.assert_identical(tmp_path / "out", best)


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_branch_keeps_a_best_step_that_lies_in_the_earlier_run(flags, run, tmp_path, has_checkpoint):
    flags = [flag for flag in with_early_best(flags) if flag != "--auto-resume"]
    best, branch = shutil.copytree(run / "final", tmp_path / "best"), tmp_path / "branch"
    if not has_checkpoint:
        shutil.rmtree(runs.checkpoint(run, 2))
    flags += ["--max-steps", 10, "--ckpt-folder", branch]
    sftlib(*flags, "--resume", run, "--stop-at-step", 8).succeeded()
    shutil.rmtree(run)
    sftlib(*flags, "--auto-resume").succeeded()
    runs.assert_identical(branch / "final", best)


def test_a_branch_that_has_taken_no_step_goes_on_from_where_it_branched(flags, run, tmp_path):
    with_early_best(flags)
    branch = tmp_path / "branch"
    out = sftlib("train", "--resume", run, "--ckpt-folder", branch, "--final", "last").succeeded().out
    assert "--auto-resume, and no --resume" in out and runs.saved_steps(branch) == [2, 6]
    sftlib("export", branch, "--output", tmp_path / "out").succeeded()
    sftlib("train", "--ckpt-folder", branch, "--auto-resume").succeeded()
    runs.assert_identical(branch / "final", tmp_path / "out")
    assert step_in(tmp_path / "out") == 6 and not (branch / "set-aside").exists()


def test_a_checkpoint_that_was_set_aside_takes_nothing_from_the_way_that_its_run_went(flags, run, tmp_path):
    sftlib(*flags, "--max-steps", 3, "--save-every", 1, "--eval-every", 1, "--keep-last", "all").succeeded()
    sftlib("train", "--ckpt-folder", run, "--resume", runs.checkpoint(run, 1), "--lr", 1e-4).succeeded()
    again = ["train", "--resume", run / "set-aside/step-000002", "--ckpt-folder"]
    sftlib(*again, run).refused("choose a new --ckpt-folder")
    sftlib(*again, tmp_path / "new").succeeded()
    runs.assert_identical(tmp_path / "new/final", run / "set-aside/final")
    assert [row["step"] for row in runs.metrics(tmp_path / "new", "loss")] == [3]


def test_a_resume_finds_the_runs_relative_paths_from_any_directory(flags, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = [{str(tmp_path / "train.jsonl"): "tr*.jsonl"}.get(str(flag), flag) for flag in flags]
    flags = [{str(tmp_path / "val.jsonl"): "val.jsonl"}.get(str(flag), flag) for flag in flags]
    sftlib(*flags, "--ckpt-mirror", "mirror", "--max-steps", 1).succeeded()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    tiny.save_rows(tmp_path / "elsewhere/val.jsonl", tiny.squad_rows(1, seed=2))
    *said, _next_command = (
        sftlib("train", "--ckpt-folder", run, "--auto-resume", "--epochs", 1).succeeded().out.splitlines()
    )
    assert not [line for line in said if "validation data" in line]
    assert runs.saved_steps(tmp_path / "mirror")[-1] == 3 and not (tmp_path / "elsewhere/mirror").exists()


def test_another_base_is_refused_by_its_weights_and_so_are_settings_with_no_step_left(flags, run, tmp_path):
    sftlib(*flags).succeeded()
    other = shutil.copytree(tmp_path / "model", tmp_path / "other")
    model = tiny.model("dropout")
    with torch.no_grad():
        model.model.norm.weight[3] = 2
    model.save_pretrained(other)
    before = contents(run)
    for steps in (3, 5):
        refusal = sftlib(*flags, "--auto-resume", "--model", other, "--max-steps", steps).refused("base model")
        assert "Loading the weights" not in refusal.out
    sftlib(*flags, "--auto-resume", "--lr", 0.5).refused("no step left", "--lr was 0.01 and is now 0.5")
    sftlib(*flags, "--auto-resume", "--precision", "bf16").refused("no step left")
    assert contents(run) == before

    tiny.model("dropout").save_pretrained(other, max_shard_size="20kB")
    (other / "model.safetensors").unlink(missing_ok=True)
    sftlib(*flags, "--auto-resume", "--model", other).succeeded()  # the same weights, elsewhere and in other files
    assert contents(run / "final").items() <= before.items()


@pytest.mark.parametrize("how", ["newest", "by the link", "by its target"])
def test_a_resume_keeps_the_earlier_rows_where_checkpoints_is_a_link(flags, run, tmp_path, how):
    (tmp_path / "disk/a").mkdir(parents=True), run.mkdir()
    (run / "checkpoints").symlink_to(tmp_path / "disk/a")
    sftlib(*flags, "--max-new-tokens", 2, "--stop-at-step", 2).succeeded()
    named = runs.checkpoint(run, 2) if how == "by the link" else tmp_path / "disk/a/step-000002"
    sftlib(*flags, "--max-new-tokens", 2, *(["--auto-resume"] if how == "newest" else ["--resume", named])).succeeded()
    assert [row["step"] for row in runs.metrics(run, "loss")] == [1, 2, 3]
    assert len((run / "worst-rows.jsonl").read_text().splitlines()) == 3 and len(list(run.glob("answers/*"))) == 2


def test_going_back_sets_the_later_metrics_and_answers_aside_with_the_weights(flags, run):
    flags += ["--max-new-tokens", 2, "--eval-every", 1, "--save-every", 1, "--keep-last", "all"]
    sftlib(*flags).succeeded()
    later, answers = runs.metrics(run)[3:], (run / "answers/step-000003.jsonl").read_text()
    out = sftlib(*flags, "--resume", runs.checkpoint(run, 1), "--lr", 0.1).succeeded().out
    aside = run / "set-aside"
    assert runs.metrics(aside) == later != [] and (aside / "answers/step-000003.jsonl").read_text() == answers
    assert len((aside / "worst-rows.jsonl").read_text().splitlines()) == 2
    assert [step_in(aside / name) for name in ("step-000002", "step-000003", "final")] == [2, 3, 3]
    assert f"Set aside in {aside}" in out and [row["lr"] for row in runs.metrics(run, "lr")] == [0.01, 0.1, 0.1]


@pytest.mark.parametrize("metric", ["val_loss/renamed", "val_loss/sums"])
def test_a_source_is_known_by_its_content_so_a_new_name_keeps_the_best_step_and_the_patience(
    flags, run, tmp_path, metric
):
    sums = Path(tiny.save_rows(tmp_path / "sums.jsonl", [{"prompt": f"{n}?", "response": str(n)} for n in range(4)]))
    flags += ["--max-steps", 20, "--eval-every", 1, "--keep-last", 1, "--patience", 3, "--auto-resume"]
    first = [*flags, "--val-data", sums, "--best-metric", "val_loss/sums"]
    sftlib(*first, "--stop-at-step", 1).succeeded()
    sftlib(*first, "--lr", 0, "--stop-at-step", 2).succeeded()
    renamed = sums.rename(tmp_path / "renamed.jsonl")
    sftlib(*flags, "--lr", 0, "--val-data", renamed, "--best-metric", metric).succeeded()
    assert runs.saved_steps(run) == [1, 4] and len(runs.metrics(run, "val_loss/sums")) == 5


def test_a_best_step_that_later_ones_cannot_be_compared_with_is_kept(flags, run, tmp_path):
    flags += ["--max-steps", 5, "--eval-every", 1, "--keep-last", 1, "--auto-resume"]
    sftlib(*flags, "--stop-at-step", 2).succeeded()
    tiny.save_rows(tmp_path / "val.jsonl", tiny.squad_rows(2, seed=7))
    out = sftlib(*flags).succeeded().out
    assert runs.saved_steps(run)[0] == 2 and f"is kept in {runs.checkpoint(run, 2)}" in out


def after_step(step, action):
    """In a rank: do something once that step is done, and the mirror has all that came before."""
    from sftlib.lightning.progress import Progress

    def act(self, trainer, *_):
        if trainer.global_step == step:
            trainer.strategy.checkpoint_io.wait()
            assert trainer.checkpoint_callback.folder.mirror.wait(60)
            action()

    Progress.on_train_batch_end = act


def test_a_mirror_with_no_checkpoint_yet_is_its_first_runs(flags, run, tmp_path):
    mirror = tmp_path / "mirror"
    flags += ["--ckpt-mirror", mirror]
    sftlib(*flags, "--stop-at-step", 1).succeeded()
    shutil.rmtree(mirror / "checkpoints")
    before, second = contents(mirror), [*flags, "--lr", 0.3, "--ckpt-folder", tmp_path / "second"]
    sftlib(*second).refused("already holds a run")
    sftlib(*second, "--auto-resume").refused("holds another run", "--lr was 0.01 and is now 0.3")
    assert contents(mirror) == before
    shutil.rmtree(run)
    sftlib(*flags, "--auto-resume").succeeded()
    runs.assert_identical(mirror / "final", run / "final")


def replace_folder(folder, by):
    shutil.rmtree(folder)
    shutil.copytree(by, folder)


def test_a_mirror_that_another_run_takes_in_mid_run_is_not_written_to(flags, run, tmp_path):
    mirror, theirs = tmp_path / "mirror", tmp_path / "theirs"
    sftlib(*flags, "--lr", 0.3, "--ckpt-folder", tmp_path / "second", "--ckpt-mirror", theirs).succeeded()
    taking = partial(after_step, 2, partial(replace_folder, mirror, theirs))
    sftlib(*flags, "--ckpt-mirror", mirror, before=taking).refused("holds another run", "is whole in", status=1)
    runs.assert_identical(mirror, theirs)
    assert (mirror / "run.json").read_text() == (theirs / "run.json").read_text() and (run / "final").exists()


def test_a_mirror_that_is_emptied_in_mid_run_gets_everything_again(flags, run, tmp_path):
    mirror = tmp_path / "mirror"
    flags += ["--ckpt-mirror", mirror, "--save-every", 1, "--keep-last", "all", "--max-new-tokens", 2]
    sftlib(*flags, before=partial(after_step, 2, partial(shutil.rmtree, mirror))).succeeded()
    ours = {path.relative_to(run): content for path, content in contents(run).items()}
    del ours[Path("sftlib.log")]  # which stays on its machine
    assert {path.relative_to(mirror): content for path, content in contents(mirror).items()} == ours


def test_a_stale_machine_follows_the_mirror_and_puts_no_abandoned_branch_back(flags, run, tmp_path):
    mirror, other = tmp_path / "mirror", tmp_path / "other"
    flags += ["--ckpt-mirror", mirror, "--save-every", 1, "--keep-last", "all", "--max-steps", 5]
    sftlib(*flags, "--stop-at-step", 4).succeeded()
    shutil.copytree(run, other)
    changed = [*flags, "--lr", 0.1]
    sftlib(*changed, "--ckpt-folder", other, "--resume", runs.checkpoint(other, 1), "--stop-at-step", 2).succeeded()
    assert [step_in(path.parent) for path in sorted(mirror.glob("checkpoints/*/manifest.json"))] == [1, 2]

    sftlib(*changed, "--auto-resume").succeeded()
    for folder in (run, mirror):
        assert [row["lr"] for row in runs.metrics(folder, "lr")] == [0.01, 0.1, 0.1, 0.1, 0.1]
        assert step_in(folder / "set-aside/step-000004") == 4
    sftlib(*changed, "--ckpt-folder", other, "--auto-resume", "--set", "ckpt_mirror=None").succeeded()
    runs.assert_identical(mirror / "final", other / "final")
    sftlib(*changed, "--ckpt-folder", other, "--auto-resume").refused("has gone on from another copy")


@pytest.mark.parametrize("what", ["data", "base"])
def test_nothing_is_fetched_from_the_mirror_of_another_run(flags, run, tmp_path, what):
    flags += ["--ckpt-mirror", tmp_path / "mirror"]
    sftlib(*flags, "--stop-at-step", 1).succeeded()
    if what == "data":
        tiny.save_rows(tmp_path / "train.jsonl", tiny.squad_rows(seed=5))
    else:
        tiny.model("dropout", seed=1).save_pretrained(tmp_path / "model")
    sftlib(*flags, "--ckpt-folder", tmp_path / "new", "--auto-resume").refused()
    assert not (tmp_path / "new").exists()


def test_a_prompt_template_with_a_url_is_stored_as_it_is(flags, run, tmp_path):
    template = "See https://me@docs.test/find?q={question} and say:"
    sftlib(*flags, "--prompt-template", template).succeeded()
    assert json.loads((run / "run.json").read_text())["settings"]["prompt_template"] == template
    scored = sftlib("evaluate", "--model", run, "--max-new-tokens", 0, "--precision", "fp32", "--json").succeeded()
    assert json.loads(scored.out)["loss"] == pytest.approx(runs.metrics(run, "val_loss")[-1]["val_loss"], abs=1e-5)


def in_python(folder):
    import sftlib

    rows = [{"prompt": "How?", "response": "--seed 3"}]
    model = tiny.model()
    settings = {"precision": "fp32", "accelerator": "cpu", "max_new_tokens": 2, "tokenizer": tiny.tokenizer()}
    sftlib.train(model, rows, val_data=rows, ckpt_folder=folder / "run", threads=3, verbose=True, **settings)
    with pytest.raises(sftlib.InputError) as refusal:
        sftlib.train(model, rows, prompt_template="--seed 3 {none}", **settings)
    return torch.get_num_threads(), str(refusal.value)


def test_python_rewrites_no_text_of_the_users_and_a_modules_model_keeps_its_threads(tmp_path):
    outcome = run_ranks(in_python, tmp_path).succeeded()
    threads, message = outcome.values[0]
    assert "--seed 3" in outcome.out and "seed=3" not in outcome.out + message and threads == 3
