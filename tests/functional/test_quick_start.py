"""What is reported before the slow imports, which takes a fresh interpreter to see."""

import subprocess
import sys

import pytest

from tests import runs, tiny
from tests.processes import sftlib

REPORTING_IMPORTS = """
import sys
from sftlib.cli.main import main
try:
    sys.exit(main())
finally:
    print("imported:", *(name for name in ("torch", "transformers") if sys.modules.get(name)), file=sys.stderr)
"""


def fresh(*arguments):
    done = subprocess.run(
        [sys.executable, "-c", REPORTING_IMPORTS, *map(str, arguments)], capture_output=True, text=True
    )
    return done, done.stderr.rpartition("imported:")[2].split()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("quick") / "model")


@pytest.mark.parametrize("command", ["train", "train --dry-run", "data", "evaluate", "generate"])
def test_a_misspelt_file_is_reported_before_the_slow_imports(command, model, tmp_path):
    tiny.save_rows(tmp_path / "train.jsonl", [{"text": "A"}])
    done, imported = fresh(*command.split(), "--model", model, "--data", tmp_path / "trian.jsonl")
    assert (done.returncode, imported) == (2, [])
    assert "did you mean train.jsonl" in done.stderr


@pytest.mark.parametrize("command", ["train", "train --dry-run", "data"])
@pytest.mark.parametrize(
    ("row", "words"),
    [({"prompt": "Hi", "response": ""}, "line 1: the field response is empty"), ({"left": "a"}, "no format")],
)
def test_a_bad_first_row_is_reported_before_the_slow_imports(command, row, words, tmp_path):
    done, imported = fresh(*command.split(), "--data", tiny.save_rows(tmp_path / "rows.jsonl", [row]))
    assert (done.returncode, imported) == (2, [])
    assert words in done.stderr


def test_a_first_row_that_the_run_would_pass_over_is_no_error(tmp_path):
    rows = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi", "response": reply} for reply in ("", "Hello")])
    for flags in (["--on-bad-row", "skip"], ["--split", "train[1:]"]):
        sftlib("train", "--dry-run", "--data", rows, *flags).succeeded()


def test_the_data_command_gives_a_checkpoint_the_ids_of_its_base(model, tmp_path):
    rows = tiny.save_rows(tmp_path / "rows.jsonl", tiny.squad_rows(4))
    sftlib("train", "--model", model, "--data", rows, "--max-steps", 1, "--ckpt-folder", tmp_path / "run").succeeded()
    of_base, of_checkpoint = (
        sftlib("data", "--model", folder, "--data", rows, "--json").succeeded().out
        for folder in (model, runs.checkpoint(tmp_path / "run", 1))
    )
    assert of_checkpoint == of_base and len(of_base.splitlines()) == 12


@pytest.mark.parametrize("name", ["train.jsnol", "data/train.jsl"])
def test_a_misspelt_extension_is_not_taken_for_a_hub_id(name, tmp_path, monkeypatch):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    tiny.save_rows((tmp_path / name).with_suffix(".jsonl"), [{"text": "A"}])
    monkeypatch.chdir(tmp_path)
    done, imported = fresh("train", "--dry-run", "--data", name)
    assert (done.returncode, imported) == (2, []) and "did you mean train.jsonl" in done.stderr
