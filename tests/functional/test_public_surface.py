"""A release's names, arguments, defaults, flags, files and keys stay."""

import json
from pathlib import Path

from tests import runs, surface
from tests.processes import sftlib

PINNED = Path(__file__).parents[1] / "fixtures/public-surface.txt"


def test_names_arguments_and_flags_are_the_pinned_ones():
    pinned, found = set(PINNED.read_text().splitlines()), set(surface.facts())
    assert sorted(pinned - found) == [], "users' programs rely on these"
    assert sorted(found - pinned) == [], "pin these with python -m tests.surface"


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
