"""The recipes, as scripts."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests import runs, tiny
from tests.functional.test_stopping import wait_for
from tests.processes import free_port, run_ranks, sftlib

RECIPES = Path(__file__).parents[2] / "recipes"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"


def recipe(name, *flags):
    import runpy

    sys.argv = [name, *map(str, flags)]
    runpy.run_path(str(RECIPES / name), run_name="__main__")


def test_the_lora_recipe_trains_an_adapter_on_chats(tmp_path):
    turns = [[{"role": "user", "content": f"say {n}"}, {"role": "assistant", "content": str(n)}] for n in range(16)]
    data = tiny.save_rows(tmp_path / "chats.jsonl", [{"messages": messages} for messages in turns])
    flags = ["--model", tiny.save_model(tmp_path / "model", chat_template=TEMPLATE), "--data", data]
    run_ranks(recipe, "lora_chat.py", *flags, "--ckpt-folder", tmp_path / "run").succeeded()
    assert json.loads((tmp_path / "run/final/adapter_config.json").read_text())["r"] == 16
    assert len(runs.losses(tmp_path / "run")) == 2


def test_the_translation_recipe_scores_sampled_outputs(tmp_path):
    (tmp_path / "pairs.tsv").write_text("src\tdst\n" + "".join(f"cat {n}\tchat {n}\n" for n in range(66)))
    flags = ["--model", tiny.save_model(tmp_path / "model"), "--data", tmp_path / "pairs.tsv"]
    out = run_ranks(recipe, "translate.py", *flags, "--ckpt-folder", tmp_path / "run", ranks=2).succeeded().out
    assert "adafactor" in out and "fsdp2 on 2" in out
    assert [row["step"] for row in runs.metrics(tmp_path / "run", "chrf")] == [0, 2]


def test_the_slurm_script_forwards_the_warning_waits_for_the_save_and_requeues(tmp_path):
    """With stand-ins for srun and scontrol, and the real torchrun. `make slurm` uses a real SLURM."""
    stand_ins = {
        "srun": '[ "$1" = --kill-on-bad-exit ] && shift && exec "$@"',
        "scontrol": '[ "$1" = show ] && exec echo 127.0.0.1\n'
        f'echo "$@" $(ls {tmp_path}/run/checkpoints) > {tmp_path}/requeued',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_NODELIST": "n1", "SLURM_NNODES": "1", "SLURM_NTASKS": "1", "SLURM_JOB_ID": "77"}
    job |= {"RANKS_PER_NODE": "2", "MAIN_PORT": str(free_port()), "PET_LOCAL_ADDR": "127.0.0.1"}
    job["PATH"] = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    flags = [
        *map(str, runs.tiny_run(tmp_path / "in")),
        "--max-steps",
        "1000000",
        "--ckpt-folder",
        str(tmp_path / "run"),
    ]
    with subprocess.Popen(["bash", RECIPES / "slurm.sbatch", *flags], env=os.environ | job) as script:
        try:
            wait_for(lambda: runs.has_trained(tmp_path / "run"), script)
        finally:
            script.send_signal(signal.SIGUSR1)
        assert script.wait(120) == 0
    saved = [runs.checkpoint(tmp_path / "run", step).name for step in runs.saved_steps(tmp_path / "run")]
    assert (tmp_path / "requeued").read_text().split() == ["requeue", "77", *saved]
    assert len(saved) == 1
    sftlib("verify", tmp_path / "run").succeeded()
