"""The command as people run it: its output, its final model, its config and its refusals."""

import dataclasses
import importlib
import json
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, LlamaForSequenceClassification, T5Config

from sftlib import console, default_config, run_recipe
from sftlib.cli.flags import Parser
from sftlib.cli.main import COMMANDS, main
from sftlib.settings.run import GROUPS
from tests import reference, runs, tiny
from tests.processes import TORCHRUN, sftlib

RECIPE = str(Path(__file__).parents[2] / "recipes/sft.py")


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runs.tiny_run(tmp_path / "in", "tied")


def squad_sequences(tokenizer, rows):
    prompts = [tokenizer(f"Context: {row['context']} Question: {row['question']} Answer:").input_ids for row in rows]
    answers = [tokenizer(f" {row['answers']['text'][0]}</s>").input_ids for row in rows]
    return [reference.sequence(prompt + answer, len(answer)) for prompt, answer in zip(prompts, answers, strict=True)]


@pytest.mark.parametrize("launch", [[*TORCHRUN, "--nproc-per-node=2", RECIPE], [sys.executable, RECIPE, "--devices=2"]])
def test_the_recipe_on_two_real_ranks_equals_one_process_and_prints_no_noise(flags, tmp_path, launch):
    sftlib("train", *flags, "--ckpt-folder", tmp_path / "one").succeeded()
    done = subprocess.run([*launch, *map(str, flags), "--strategy=fsdp2"], capture_output=True, text=True, timeout=300)

    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("Finished at step 3") == 1 and "tokens/s" in done.stdout and "\x1b" not in done.stdout
    (run,) = (tmp_path / "runs").iterdir()
    assert runs.losses(run) == pytest.approx(runs.losses(tmp_path / "one"), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "strategy", "ranks"), [("tied", "fsdp2", 2), ("experts", "fsdp2", 2), ("neox", "ddp", 2)]
)
def test_final_is_the_trained_model_as_transformers_would_save_it(tmp_path, name, strategy, ranks):
    flags, run = runs.tiny_run(tmp_path, name), tmp_path / "run"
    sftlib("train", *flags, "--strategy", strategy, "--ckpt-folder", run, ranks=ranks).succeeded()

    model, report = AutoModelForCausalLM.from_pretrained(run / "final", output_loading_info=True)
    assert not any(report.values())
    assert runs.tensors(run / "final").keys() == runs.tensors(tmp_path / "model").keys()
    assert (model.get_input_embeddings().weight is model.get_output_embeddings().weight) == (name == "tied")
    validation = squad_sequences(AutoTokenizer.from_pretrained(run / "final"), tiny.squad_rows(2, seed=1)[:5])
    before, after = (row["val_loss"] for row in runs.metrics(run, "val_loss"))
    assert before == pytest.approx(
        reference.plain_loss(reference.load(tmp_path / "model"), validation).item(), rel=1e-5
    )
    assert after == pytest.approx(reference.plain_loss(model, validation).item(), rel=1e-5)


def test_a_bf16_base_trains_in_fp32_and_is_exported_in_bf16(tmp_path):
    flags, run = runs.tiny_run(tmp_path, dtype=torch.bfloat16), tmp_path / "run"
    assert "round away" not in sftlib("train", *flags, "--precision", "bf16", "--ckpt-folder", run).succeeded().out
    for folder, dtype in ((run / "final", "bfloat16"), (runs.checkpoint(run, 3) / "hf_weights", "float32")):
        assert {str(tensor.dtype) for tensor in runs.tensors(folder).values()} == {f"torch.{dtype}"}
        assert json.loads((folder / "config.json").read_text())["dtype"] == dtype


def test_a_memorised_answer_is_generated_and_ends(tmp_path):
    rows, run = tiny.squad_rows(1, 1), tmp_path / "run"
    model, data = tiny.save_model(tmp_path / "model", eos_token_id=258), tiny.save_rows(tmp_path / "one.jsonl", rows)
    sftlib("train", "--model", model, "--data", data, "--max-steps", 60, "--lr", 1e-2, "--ckpt-folder", run).succeeded()
    ((ids, mask),) = squad_sequences(AutoTokenizer.from_pretrained(run / "final"), rows)
    generated = reference.load(run / "final").generate(torch.tensor(ids[~mask])[None].long(), max_new_tokens=50)
    assert generated[0].tolist() == ids.tolist()


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("fsdp2", 2)])
@pytest.mark.parametrize("name", ["llama", "tied"])
def test_tokens_that_a_template_adds_grow_the_embeddings(tmp_path, name, strategy, ranks):
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    template += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    donor = tiny.tokenizer(
        chat_template=template, eos_token="<|end|>", extra_special_tokens=["<|user|>", "<|assistant|>"]
    )
    donor.save_pretrained(tmp_path / "donor")
    run = tmp_path / "run"
    flags = [*runs.tiny_run(tmp_path, name), "--chat-template", tmp_path / "donor", "--ckpt-folder", run]
    sftlib("train", *flags, "--strategy", strategy, "--stop-at-step", 1, ranks=ranks).succeeded()
    sftlib("train", *flags, "--strategy", strategy, "--auto-resume", ranks=ranks).succeeded()

    model, tokenizer = reference.load(run / "final"), AutoTokenizer.from_pretrained(run / "final")
    assert model.lm_head.weight.shape[0] == model.model.embed_tokens.weight.shape[0] == len(tokenizer) == 261
    assert tokenizer.convert_tokens_to_ids("<|end|>") in model.generation_config.eos_token_id
    sequences = []
    for row in tiny.squad_rows(2, seed=1)[:5]:
        turn = {"role": "user", "content": f"Context: {row['context']} Question: {row['question']}"}
        prompt = tokenizer.apply_chat_template([turn], add_generation_prompt=True)["input_ids"]
        answer = tokenizer(row["answers"]["text"][0] + "<|end|>").input_ids
        sequences.append(reference.sequence(prompt + answer, len(answer)))
    trained = runs.metrics(run, "val_loss")[-1]["val_loss"]
    assert trained == pytest.approx(reference.plain_loss(model, sequences).item(), rel=1e-5)


def test_flags_win_over_the_file_and_set_wins_over_flags(tmp_path):
    files = [tiny.save_rows(tmp_path / name, tiny.squad_rows(1)) for name in ("a.jsonl", "b.jsonl")]
    (tmp_path / "run.yaml").write_text(f"lr: 3e-4\nglobal-batch-size: 8\nseed: 1\ndata: {files}\nepochs: 3\n")
    edits = ["--seed", 2, "--epochs=4", "--set", "steps.epochs=0.5", "--set", "optimizer.betas=[0.8, 0.9]"]
    printed = sftlib("train", "--config", tmp_path / "run.yaml", *edits, "--dry-run").succeeded().out
    config = yaml.safe_load(printed)
    assert (config["optimizer"]["lr"], config["optimizer"]["betas"]) == (3e-4, [0.8, 0.9])
    assert [config["steps"][name] for name in ("global_batch_size", "seed", "epochs")] == [8, 2, 0.5]
    assert config["data"]["data"] == files
    (tmp_path / "again.yaml").write_text(printed)
    assert sftlib("train", "--config", tmp_path / "again.yaml", "--dry-run").succeeded().out == printed


BOOLEAN_SETTINGS = [
    (group, field.name)
    for group, settings in GROUPS.items()
    for field in dataclasses.fields(settings)
    if field.type in (bool, bool | None) and field.metadata["flag"]
]


def ways_to_give(flag):
    """Arguments, and the value that they mean."""
    return [
        ([flag], True),
        ([f"{flag}=True"], True),
        ([f"{flag}=False"], False),
        ([f"{flag}=false"], False),
        ([flag, f"{flag}=False"], False),
        ([f"{flag}=False", flag], True),
    ]


@pytest.mark.parametrize(("group", "name"), BOOLEAN_SETTINGS)
@pytest.mark.parametrize("preset", [True, False])
def test_a_boolean_flag_overrides_a_config_file_and_a_recipe(group, name, preset, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({name: preset}))
    for arguments, expected in [([], preset), ([f"--{name}={not preset}"], not preset)]:
        arguments += ["--ckpt-folder", str(tmp_path / "run"), "--dry-run"]
        assert main(["train", "--config", str(tmp_path / "run.yaml"), *arguments]) == 0
        assert yaml.safe_load(capsys.readouterr().out)[group][name] is expected

        recipe = default_config()
        setattr(getattr(recipe, group), name, preset)
        assert run_recipe(recipe, arguments) == 0
        assert yaml.safe_load(capsys.readouterr().out)[group][name] is expected


def test_text_is_read_by_its_settings_type(tmp_path, capsys):
    stop = "{class: lightning.pytorch.callbacks.EarlyStopping, monitor: 1e-3, min_delta: 1e-3}"
    (tmp_path / "run.yaml").write_text(f"optimizer: {{betas: [8e-1, 9e-1]}}\nkeep_last: '3'\ncallbacks: [{stop}]")
    edits = ["prompt_template=[INST] {src}", "lora_targets=[q_proj, v_proj]", "max-time=90m", "revision=7"]
    assert main(["train", "--config", str(tmp_path / "run.yaml"), *(f"--set={e}" for e in edits), "--dry-run"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["optimizer"]["betas"], config["lora"]["lora_targets"]) == ([0.8, 0.9], ["q_proj", "v_proj"])
    assert (config["output"]["keep_last"], config["output"]["max_time"]) == (3, 5400)
    assert (config["data"]["prompt_template"], config["model"]["revision"]) == ("[INST] {src}", "7")
    assert [config["callbacks"][0][name] for name in ("monitor", "min_delta")] == ["1e-3", 1e-3]


def test_the_last_of_a_flag_and_its_alias_wins_and_set_wins_over_both(capsys):
    for arguments, expected in [
        (["--compile", "--use_torch_jit=False"], False),
        (["--use-torch-jit=False", "--compile"], True),
        (["--set", "compile=true", "--compile=False"], True),
    ]:
        assert main(["train", *arguments, "--dry-run"]) == 0
        assert yaml.safe_load(capsys.readouterr().out)["compute"]["compile"] is expected, arguments


@pytest.mark.parametrize("command", COMMANDS)
def test_every_boolean_flag_of_a_command_takes_true_or_false_and_nothing_else(command, capsys):
    parser = Parser(add_help=False)
    importlib.import_module(f"sftlib.cli.{command}").add_arguments(parser)
    required = {"export": ["run", "--output", "out"], "verify": ["run"], "report": ["run"]}.get(command, [])
    switches = {flag: action.dest for flag, action in parser._option_string_actions.items() if action.nargs == 0}
    for flag, name in switches.items():
        for arguments, expected in ways_to_give(flag) + ways_to_give("--" + flag[2:].replace("-", "_")):
            assert getattr(parser.parse([*arguments, *required]), name) is expected, arguments
        for wrong in ("maybe", "0", ""):
            assert main([command, f"{flag}={wrong}", *required]) == 2
            (message,) = capsys.readouterr().err.splitlines()
            assert f"{flag} must be true or false, not {wrong!r}" in message


@pytest.mark.parametrize(("arguments", "is_offline"), [([], True), (["--offline", "--offline=False"], False)])
def test_offline_false_does_not_put_the_libraries_offline(arguments, is_offline, tmp_path):
    (tmp_path / "run.yaml").write_text("offline: true\n")
    outcome = sftlib("train", "--config", tmp_path / "run.yaml", *arguments, before=print_offline_and_do_not_train)
    assert outcome.succeeded().out.splitlines()[-1] == str(is_offline)


def print_offline_and_do_not_train():
    from sftlib import run

    del os.environ["HF_HUB_OFFLINE"]
    run.train = lambda *_: print("HF_HUB_OFFLINE" in os.environ)


def test_help_and_a_dry_run_import_no_torch():
    script = (
        "import sys; from sftlib.cli.main import main; main(['train', '--dry-run']); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("mistake", "phrase"),
    [
        (["--data", "missing.json"], "missing.json"),
        (["--model", "./nowhere"], "no such folder"),
        (["--model", "nobody/nothing", "--offline"], "not a folder or in the cache"),
        (["--model", "in/modle", "--offline"], "check the spelling"),
        (["--data", "my", "file.csv"], "in quotes if it has a space"),
        (["--compile", "False"], "with an equals sign"),
        (["--lr", "2e4"], "with its minus sign"),
        (["--lr", "fast"], "--lr must be a number, not 'fast'"),
        (["--global-batch-size", "0"], "must be at least 1"),
        (["--strategy", "fsdp"], "auto, single, ddp or fsdp2"),
        (["--epoch", "2"], "did you mean --epochs?"),
        (["--set", "optimizer.beta=1"], "did you mean optimizer.betas?"),
        (["--set", "steps.seed=1.5"], "--seed must be a whole number"),
        (["--batch-size", "4"], "did you mean --global-batch-size?"),
        (["--set", "steps.lr=1"], "did you mean optimizer.lr?"),
        (["--lr", "nan"], "--lr must be a number"),
        (["--devices", "100000"], "more than this machine's"),
        (["--max-length", "4"], "--max-length"),
        (["--attn-implementation", "quick"], "quick"),
        (["--resume", "nowhere"], "does not exist"),
        (["--auto-resume"], "needs --ckpt-folder"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_folder(flags, tmp_path, mistake, phrase):
    sftlib("train", *flags, *mistake, before=partial(os.chdir, tmp_path)).refused(phrase)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("mistake", [["--data", "missing.json"], ["--packing", "tree"], ["--devices", "3"]])
def test_a_mistake_is_printed_once_on_two_ranks(tmp_path, mistake):
    flags = runs.tiny_run(tmp_path / "in", "conv")
    sftlib("train", *flags, *mistake, "--ckpt-folder", tmp_path / "a/b", ranks=2).refused(mistake[1])
    assert not (tmp_path / "a").exists()


def test_models_that_are_not_causal_are_refused(flags, tmp_path):
    for config in (BertConfig(), T5Config()):
        config.save_pretrained(tmp_path / "other")
        sftlib("train", *flags, "--model", tmp_path / "other").refused("not a causal language model")
    LlamaForSequenceClassification(tiny.model().config).save_pretrained(tmp_path / "in/model")
    sftlib("train", *flags, "--ckpt-folder", tmp_path / "run").refused("no weights for lm_head.weight")
    assert not (tmp_path / "run").exists()


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(403 if "gated" in self.path else 404)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def test_a_gated_or_unknown_hub_model_is_explained(tmp_path):
    """In a fresh interpreter, since the hub's address is read on import."""
    script = "from sftlib.cli.main import main\nfor name in ('a/gated', 'a/unknown'):\n"
    script += "    assert main(['train', '--model', name]) == 2"
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0", "HF_HOME": f"{tmp_path}/hf"}
        options = {"cwd": tmp_path, "env": os.environ | own, "timeout": 300}
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, **options)
        hub.shutdown()
    assert done.returncode == 0, done.stderr
    gated, unknown = done.stderr.splitlines()
    assert "ask for access" in gated and "check the spelling" in unknown
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("ranks", [1, 2])
def test_benchmark_reports_the_run_and_writes_nothing(flags, tmp_path, ranks):
    asked = [*flags, "--max-steps", 500, "--max-new-tokens", 3, "--wandb-project", "unused", "--benchmark"]
    out = sftlib("train", *asked, ranks=ranks, before=partial(os.chdir, tmp_path)).succeeded().out
    size = 3 * (tmp_path / "in/model/model.safetensors").stat().st_size / 1e9
    assert float(out.split("Checkpoint: ")[1].split()[0]) == pytest.approx(size, rel=0.05)
    assert all(phrase in out for phrase in ("tokens a second", "Peak memory", "for 500 steps"))
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_the_best_checkpoint_is_kept_beside_the_latest_and_named(flags, tmp_path):
    run = tmp_path / "run"
    flags += ["--lr", 0.05, "--max-steps", 24, "--eval-every", 2, "--keep-last", 1]
    flags += ["--ckpt-folder", run, "--auto-resume"]
    sftlib("train", *flags, "--lr-schedule", "constant", "--stop-at-step", 21).succeeded()
    out = sftlib("train", *flags, "--lr", 1, "--lr-schedule", "constant").succeeded().out  # which wrecks the model
    best = min(runs.metrics(run, "val_loss"), key=lambda row: row["val_loss"])["step"]
    assert runs.saved_steps(run) == [best, 24] and f"kept in {runs.checkpoint(run, best)}" in out


def impatient():
    console.WAIT = 0.001


def test_the_first_step_is_named_until_there_is_progress_to_show(flags):
    before, _, after = sftlib("train", *flags, before=impatient).succeeded().out.partition("Step 1/")
    assert "... running the first step" in before and "Step " in after and "first step" not in after


def test_a_runs_files_and_the_keys_of_its_metrics_and_of_the_json_outputs(tmp_path):
    flags = [*runs.tiny_run(tmp_path / "in"), "--max-new-tokens", 2, "--ckpt-folder", (run := tmp_path / "run")]
    sftlib("train", *flags, "--stop-at-step", 1).succeeded()
    sftlib("train", *flags, "--auto-resume").succeeded()
    training = "step loss grad_norm lr examples tokens computed_tokens target_tokens seconds peak_memory"
    rows = (training, "step val_loss questions cut_short exact_match f1", "step restore_validated tensors_checked")
    assert keys_of((run / "metrics.jsonl").read_text()) == {frozenset(row.split()) for row in rows}

    saved = "hf_weights/config.json optimizer trainer.pt context/io.json context/model.yaml manifest.json"
    files = ["report.html", "final/README.md", *(f"checkpoints/step-000003/{name}" for name in saved.split())]
    assert [name for name in files if not (run / name).exists()] == []

    for command, keys in [
        (["data", "--data", tmp_path / "in/val.jsonl"], "sequences"),
        (["evaluate", "--max-new-tokens", 2], "model step examples loss questions too_long cut_short exact_match f1"),
        (["generate", "--context", "ant", "--prompt", "bee?", "--max-new-tokens", 2], "text cut_short"),
    ]:
        assert keys_of(sftlib(*command, "--model", run, "--json").succeeded().out) == {frozenset(keys.split())}


def keys_of(lines):
    return {frozenset(json.loads(line)) for line in lines.splitlines()}
