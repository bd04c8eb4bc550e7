import json
import os
import re
import subprocess
import sys

import pytest

from sftlib.cli.main import main
from tests import tiny
from tests.prepared import length, lengthened, tokenizer, written
from tests.tiny import save_rows, squad_rows

ROWS = squad_rows(passages=5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.save_model(folder)
    (folder / "model.safetensors").write_bytes(b"the weights are never read")
    return str(folder)


@pytest.fixture
def show(model, tmp_path, capsys):
    def run(rows, *flags, status=0):
        path = save_rows(tmp_path / "[bold]rows.jsonl", rows)
        capsys.readouterr()
        assert main(["data", "--model", model, "--data", path, *flags]) == status
        return capsys.readouterr()

    return run


def test_json_has_each_kept_example_in_order_and_trains_as_it_is(show):
    output = show([*ROWS[:4], lengthened(ROWS[4]), *ROWS[4:]], "--json", "--overlong", "skip")
    lines = [json.loads(line) for line in output.out.splitlines()]
    expected = []
    for row, text in zip(ROWS, written(ROWS), strict=True):
        ids, targets = tokenizer().encode(text), len(row["answers"]["text"][0]) + 2
        expected.append({"sequences": [{"input_ids": ids, "loss_mask": [0] * (len(ids) - targets) + [1] * targets}]})
    assert lines == expected and "true" not in output.out
    assert "16 read, 15 kept, 1 skipped" in output.err
    assert show(lines, "--json").out == output.out


def test_the_page_marks_targets_and_counts_lengths_and_sharing(show):
    page = show([*ROWS, lengthened(ROWS[0])], "--overlong", "skip").out
    for row in ROWS[::7]:
        assert f"Question: {row['question']} Answer:⟦ {row['answers']['text'][0]}</s>⟧" in page
    bins = [tuple(map(int, found)) for found in re.findall(r"^ +(\d+) to (\d+) +(\d+)", page, re.MULTILINE)]
    assert [count for _, _, count in bins] == [sum(low <= length(r) <= high for r in ROWS) for low, high, _ in bins]
    assert sum(count for _, _, count in bins) == 15
    assert re.search(rf"over 256 +1 .*the longest has {length(ROWS[0]) + 300}", page)
    inputs = [text.removesuffix("</s>") for text in written(ROWS)]
    prefixes = {text[: end + 1] for text in inputs for end in range(len(text))}
    assert f"computes {len(prefixes):,} tokens instead of {sum(map(len, inputs)):,}" in page
    targets = sum(len(row["answers"]["text"][0]) + 2 for row in ROWS)
    assert f"({targets / sum(map(length, ROWS)):.1%} targets)" in page
    assert "\x1b" not in page
    assert "leave out each sequence's last token" in page
    apart = f"{sum(map(len, inputs)):,}"
    assert f"{apart} tokens instead of {apart} (0.0% fewer)" in show(ROWS, "--global-batch-size", "1").out


def test_marks_in_the_data_do_not_pass_for_targets(show):
    page = show([ROWS[0] | {"question": "⟦fake⟧?"}]).out
    assert r"Question: \u27e6fake\u27e7? Answer:⟦" in page


def test_on_a_terminal_targets_are_coloured_and_the_data_drives_nothing(show, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    page = show([ROWS[0] | {"question": "[/red] :smile: \x1b[2J\x1b]0;title\x07\r\u202e?"}]).out
    assert r"[/red] :smile: \x1b[2J\x1b]0;title\x07\r\u202e?" in page
    assert "[bold]rows.jsonl" in page and "\x1b[1;32m⟦ " in page
    assert "\x1b" not in re.sub("\x1b\\[[0-9;]*m", "", page)


def test_long_text_is_shortened_in_the_middle_unless_asked_for_whole(tmp_path, capsys):
    row = lengthened(ROWS[0], 1000)
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=2048)
    command = ["data", "--model", model, "--data", save_rows(tmp_path / "rows.jsonl", [row])]
    assert main(command) == 0 and "characters not shown" in capsys.readouterr().out
    assert main([*command, "--full"]) == 0 and row["question"] in capsys.readouterr().out


def test_a_mistake_is_one_message_and_no_output(show):
    output = show([*ROWS, {"id": "bad"}], "--json", status=2)
    first_line, message = output.err.splitlines()
    assert output.out == "" and "reading the data" in first_line
    assert message.startswith("error: ") and "--on-bad-row skip" in message


def test_a_closed_pipe_ends_quietly(model, tmp_path):
    path = save_rows(tmp_path / "rows.jsonl", squad_rows(passages=200))
    command = [sys.executable, "-m", "sftlib", "data", "--model", model, "--data", path, "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=os.environ, text=True
    ) as process:
        assert json.loads(process.stdout.readline())["sequences"]
        process.stdout.close()
        errors = process.stderr.read()
    assert process.returncode == 0 and "Error" not in errors and "Traceback" not in errors


def test_the_help_loads_no_heavy_library():
    script = "import sys, sftlib.cli.data; assert not {'torch', 'transformers', 'pyarrow'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_config_file_gives_each_source_its_own_settings_and_flags_win(model, tmp_path, capsys):
    pairs = save_rows(tmp_path / "pairs.jsonl", [{"src": "one", "dst": "un"}, {"src": "two", "dst": "deux"}])
    source = {"source": pairs, "name": "fr", "prompt_template": "Translate: {src}", "response_column": "dst"}
    config = tmp_path / "mix.yaml"
    config.write_text(json.dumps({"model": model, "data": [source], "max-train": 1, "lr": "1e-4"}))
    assert main(["data", "--config", str(config), "--max-train", "2", "--json"]) == 0
    output = capsys.readouterr()
    texts = [tokenizer().decode(json.loads(line)["sequences"][0]["input_ids"]) for line in output.out.splitlines()]
    assert len(texts) == 2 and "Translate: one un" in texts[0] and "Translate: two deux" in texts[1]
    assert "fr has a prompt template of its own, 'Translate: {src}'" in output.err
    assert main(["data", "--config", str(config), "--json"]) == 0 and len(capsys.readouterr().out.splitlines()) == 1
    assert main(["data", str(tmp_path), "--config", str(config)]) == 2 and "keep one" in capsys.readouterr().err


def test_the_flags_of_a_training_command_are_taken_and_nothing_is_written(show, tmp_path):
    more = ("--lora-r", "8", "--threads", "1", "--auto-resume", "--ckpt-folder", str(tmp_path / "run"))
    assert show(ROWS, *more).out == show(ROWS).out
    assert not (tmp_path / "run").exists()
