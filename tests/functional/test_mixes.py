"""A run on several sources: each one's loss, the resume, and the rows behind a number."""

import json
import re

import pytest
import torch

from tests import reference, runs, tiny
from tests.processes import sftlib

COMPUTE = ["--precision", "fp32", "--accelerator", "cpu", "--threads", 1, "--micro-batch-tokens", 128]
GARBAGE = "Qx#9z~Kp@!vW%3j^Lm&8Rt*yU"


def sums(count, start=0):
    return [{"prompt": f"{n}+{n}=", "response": f"It is {2 * n}."} for n in range(start, start + count)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mix")
    tiny.save_model(folder / "model")
    (folder / "val").mkdir()
    tiny.save_rows(folder / "sums.jsonl", sums(20))
    tiny.save_rows(folder / "squad.jsonl", tiny.squad_rows(3))
    tiny.save_rows(folder / "val/sums.jsonl", sums(6, 50))
    tiny.save_rows(folder / "val/squad.jsonl", tiny.squad_rows(2, seed=1))
    return folder


def mix(folder, *flags, ranks=1):
    data = [word for name in ("sums", "squad") for word in ("--data", folder / f"{name}.jsonl")]
    data += [word for name in ("sums", "squad") for word in ("--val-data", folder / f"val/{name}.jsonl")]
    steps = ["--data-weights", "3,1", "--global-batch-size", 8, "--max-steps", 6, "--lr", 1e-2, "--max-new-tokens", 4]
    return sftlib("train", "--model", folder / "model", *data, *steps, *COMPUTE, *flags, ranks=ranks)


@pytest.fixture(scope="module")
def run(folder):
    outcome = mix(folder, "--ckpt-folder", folder / "run").succeeded()
    return folder / "run", outcome.out


def step_rows(run, step):
    return [json.loads(line) for line in sftlib("data", run, "--step", step, "--json").succeeded().out.splitlines()]


def plain_losses(model, rows):
    """Each row's summed loss and its targets, from the stock model."""
    found = []
    for row in rows:
        (sequence,) = row["sequences"]
        ids, mask = torch.tensor(sequence["input_ids"]), torch.tensor(sequence["loss_mask"]).bool()
        logits = model(ids[None]).logits[0, :-1]
        loss = torch.nn.functional.cross_entropy(logits[mask[1:]], ids[mask], reduction="sum")
        found.append((loss.item(), int(mask.sum())))
    return found


@pytest.mark.parametrize(
    ("flags", "ranks"), [([], 1), (["--packing", "none"], 1), (["--strategy", "fsdp2"], 2), (["--strategy", "ddp"], 2)]
)
def test_each_sources_training_loss_is_the_plain_loops(flags, ranks, folder, run, tmp_path):
    mix(folder, "--ckpt-folder", tmp_path, "--stop-at-step", 1, *flags, ranks=ranks).succeeded()
    (logged,) = runs.metrics(tmp_path, "loss")
    rows = step_rows(run[0], 1)
    for name, count in (("sums", 6), ("squad", 2)):
        own = plain_losses(reference.load(folder / "model"), [row for row in rows if row["source"] == name])
        assert logged[f"examples/{name}"] == len(own) == count
        assert logged[f"loss/{name}"] == pytest.approx(sum(loss for loss, _ in own) / sum(n for _, n in own), rel=1e-5)


def test_each_source_is_validated_as_it_would_be_alone(folder, run):
    last = runs.metrics(run[0], "val_loss")[-1]
    for name, scores in (("sums", ["exact_match", "chrf"]), ("squad", ["exact_match", "f1"])):
        flags = ["--model", run[0], "--data", folder / f"val/{name}.jsonl", "--max-new-tokens", 4, "--json"]
        alone = json.loads(sftlib("evaluate", *flags, *COMPUTE).succeeded().out)
        keys = ["val_loss", *scores, "questions", *["cut_short"] * bool(alone["cut_short"])]
        assert {key for key in last if key.endswith(f"/{name}")} == {f"{key}/{name}" for key in keys}
        assert last[f"val_loss/{name}"] == pytest.approx(alone["loss"], rel=1e-5)
        assert [last[f"{score}/{name}"] for score in scores] == [alone[score] for score in scores]
        assert f"  {name}: loss {alone['loss']:.3f}"[:-1] in run[1]
    assert "sums: 75.0% of the examples" in run[1]


def test_a_mix_resumes_exactly_and_only_with_its_weights(folder, run, tmp_path):
    resume = ["--ckpt-folder", tmp_path, "--auto-resume"]
    mix(folder, *resume, "--stop-at-step", 4).succeeded()
    mix(folder, *resume, "--data-weights", "1,1").refused("in the shares 3/4, 1/4 and is now")
    mix(folder, *resume).succeeded()
    runs.assert_identical(tmp_path / "final", run[0] / "final")
    assert runs.metrics(tmp_path, "loss") == runs.metrics(run[0], "loss")
    assert (tmp_path / "worst-rows.jsonl").read_text() == (run[0] / "worst-rows.jsonl").read_text()


def test_a_mix_goes_on_with_the_same_steps_on_more_ranks(folder, run, tmp_path):
    mix(folder, "--ckpt-folder", tmp_path, "--stop-at-step", 3).succeeded()
    mix(folder, "--ckpt-folder", tmp_path, "--auto-resume", "--strategy", "fsdp2", ranks=2).succeeded()
    for ours, theirs in zip(runs.metrics(tmp_path, "loss"), runs.metrics(run[0], "loss"), strict=True):
        assert ours["loss/squad"] == pytest.approx(theirs["loss/squad"], rel=1e-3)


def test_a_steps_rows_are_listed_from_the_run_or_from_its_flags(folder, run, tmp_path):
    rows = step_rows(run[0], 5)
    for row in rows:
        path, line = re.fullmatch(r"(.*), line (\d+)", row["place"]).groups()
        stored = json.loads((folder / path).read_text().splitlines()[int(line) - 1])
        assert (stored.get("prompt") or stored["question"]) in tiny.tokenizer().decode(row["sequences"][0]["input_ids"])
    targets = sum(sum(row["sequences"][0]["loss_mask"]) for row in rows)
    assert targets == runs.metrics(run[0], "loss")[4]["target_tokens"]

    data = ["--data", folder / "sums.jsonl", "--data", folder / "squad.jsonl", "--data-weights", "3,1"]
    listed = sftlib("data", "--model", folder / "model", *data, "--global-batch-size", 8, "--step", 5).succeeded().out
    assert re.findall(r"\S+, line \d+", listed) == [row["place"] for row in rows]
    sftlib("data", run[0], "--step", 7).refused("has 6 steps")
    other = tiny.save_rows(tmp_path / "sums.jsonl", sums(20, 1))
    sftlib("data", run[0], "--step", 1, "--data", other, "--data", folder / "squad.jsonl").refused("have changed")


def test_a_repeated_split_is_refused_with_a_config_that_works(folder, tmp_path):
    flags = ["--data", folder / "sums.jsonl", "--split", "train[:5]", "--data", folder / "squad.jsonl"]
    outcome = sftlib("data", "--model", folder / "model", *flags, "--split=train[:2]", "--json")
    outcome.refused("--split is given 2 times")
    (tmp_path / "mix.yaml").write_text(re.search(r" (data: .*)", outcome.err)[1])
    train = ["--model", folder / "model", "--config", tmp_path / "mix.yaml", "--ckpt-folder", tmp_path / "run"]
    sftlib("train", *train, *COMPUTE).succeeded()
    (row,) = runs.metrics(tmp_path / "run", "loss")
    assert (row["examples/sums"], row["examples/squad"]) == (5, 2)
    assert len(step_rows(tmp_path / "run", 1)) == 7


def test_a_planted_row_is_named_first_by_the_losses_and_by_the_report(folder, tmp_path):
    rows = [{"prompt": f"Row {n}:", "response": "It is fine."} for n in range(120)]
    rows[77]["response"] = GARBAGE
    data = tiny.save_rows(tmp_path / "<rows>.jsonl", rows)
    flags = [
        "--data",
        data,
        "--shuffle",
        "none",
        "--global-batch-size",
        4,
        "--lr",
        2e-2,
        "--ckpt-folder",
        tmp_path / "r",
    ]
    sftlib("train", "--model", folder / "model", *flags, *COMPUTE).succeeded()
    spikes = (tmp_path / "r/report.html").read_text().partition('class="spikes"')[2]
    assert re.search(r"<td>(\d+)</td>.*?&lt;rows&gt;.jsonl, line (\d+)", spikes, re.DOTALL).groups() == ("20", "78")

    saved = tmp_path / "losses.jsonl"
    scoring = ["--model", tmp_path / "r", "--data", data, "--max-new-tokens", 0]
    sftlib("evaluate", *scoring, "--save-losses", saved, *COMPUTE, ranks=2).succeeded()
    ranked = [json.loads(line) for line in saved.read_text().splitlines()]
    assert [row["loss"] for row in ranked] == sorted((row["loss"] for row in ranked), reverse=True) and len(
        ranked
    ) == 120
    planted = [row for row in step_rows(tmp_path / "r", 20) if row["place"].endswith("line 78")]
    ((loss, targets),) = plain_losses(reference.load(tmp_path / "r/final"), planted)
    expected = {"source": "<rows>", "place": f"{data}, line 78", "loss": pytest.approx(loss / targets, rel=1e-5)}
    assert ranked[0] == expected | {"targets": targets}


def test_the_report_shows_each_source_and_compares_runs_in_the_terminal(folder, run, tmp_path):
    page = (run[0] / "report.html").read_text()
    assert all(f'id="{key}"' in page for key in ("loss/sums", "val_loss/squad", "f1/squad", "chrf/sums"))
    mix(folder, "--ckpt-folder", tmp_path / "slow", "--lr", 1e-4).succeeded()
    table = sftlib("report", run[0], tmp_path / "slow", "--output", tmp_path / "both.html").succeeded().out
    for path in (run[0], tmp_path / "slow"):
        last = runs.metrics(path, "val_loss")[-1]
        assert re.search(rf"^{path.name} .* step 6, loss {last['val_loss']:.4f}$", table, re.MULTILINE)
        assert re.search(rf"^  squad +{last['val_loss/squad']:.4f}", table, re.MULTILINE)
