"""report.html, from a real run and from folders written here."""

import json
import re
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

from sftlib.checkpoint.record import RunRecord
from sftlib.cli.main import main
from sftlib.reporting.charts import thinned
from tests import runs
from tests.processes import sftlib

pytestmark = pytest.mark.usefixtures("real_charts")

MARKUP = "<img src=x onerror=alert(1)> $\\frac{ {{ 7*7 }} &amp;"


class Page(HTMLParser):
    """A page's tags, and its tables' rows as text."""

    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.rows, self._in_cell = path.read_text(), [], [], False
        self.feed(self.source)
        self.rows = [[cell.strip() for cell in row] for row in self.rows]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        if self._in_cell:
            self.rows[-1][-1] += data

    def assert_draws(self, curve, points):
        """The curve's corners are the points, scaled and shifted."""
        path = re.search(rf'<g id="{curve}">\s*<path d="([^"]*)"', self.source)[1]
        drawn = np.array(re.findall(r"[ML] (\S+) (\S+)", path), float)
        for axis, sign in ((0, 1), (1, -1)):
            assert np.corrcoef(drawn[:, axis], np.array(points)[:, axis])[0, 1] == pytest.approx(sign)


def write_run(folder, losses=(4.0, 1.0, 2.0), lr=0.1, outputs=("no", "yes"), text="Who?"):
    (folder / "answers").mkdir(parents=True)
    rows = [{"step": 0, "val_loss": 5.0, "f1": 10.0}]
    rows += [
        {"step": n, "loss": loss, "examples": 2, "tokens": 100, "seconds": 2.0} for n, loss in enumerate(losses, 1)
    ]
    rows += [{"step": len(losses), "val_loss": 0.5, "f1": 62.5}]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for step, output in zip((0, len(losses), 99), (*outputs, "abandoned"), strict=True):
        answer = {"id": "1", "prompt": text, "references": ["yes"], "output": output}
        (folder / f"answers/step-{step:06d}.jsonl").write_text(json.dumps(answer) + "\n")
    settings = {"model": text, "lr": None, "seed": 1}
    RunRecord(settings=settings, chosen={"lr": lr, "steps": 10}, data=[text], warnings=[text]).write(folder)
    return folder


def test_a_run_writes_its_report_when_it_stops_and_again_when_it_finishes(tmp_path):
    run = tmp_path / "run"
    flags = ["train", *runs.tiny_run(tmp_path), "--max-steps", 4, "--ckpt-folder", run, "--max-new-tokens", 4]
    sftlib(*flags, "--stop-at-step", 2).succeeded()
    assert Page(run / "report.html").rows[1][1] == "Unfinished, step 2 of 4"
    sftlib(*flags, "--auto-resume", ranks=2).succeeded()
    page = Page(run / "report.html")
    before, after = (row["val_loss"] for row in runs.metrics(run, "val_loss"))
    assert page.rows[1][:3] == ["run", "Finished, step 4 of 4", f"{before:.4f} → {after:.4f}"]
    page.assert_draws("loss-0", list(enumerate(runs.losses(run), 1)))
    assert ["lr", "0.01"] in page.rows and ["strategy", "ddp"] in page.rows
    assert "Training: 12 examples" in page.source
    assert ["Prompt", "Reference", "Before training", "Step 4"] in page.rows
    question = json.loads((tmp_path / "val.jsonl").read_text().splitlines()[0])
    assert [question["question"], question["answers"]["text"][0]] in [row[:2] for row in page.rows]


def test_a_report_that_cannot_be_written_does_not_fail_the_run(tmp_path):
    (tmp_path / "run/report.html").mkdir(parents=True)
    outcome = sftlib("train", *runs.tiny_run(tmp_path), "--ckpt-folder", tmp_path / "run").succeeded()
    assert "report.html was not written" in outcome.err and "The report is in" not in outcome.out
    assert (tmp_path / "run/final/README.md").exists()


def test_a_dead_run_is_reported_without_torch(tmp_path):
    run = write_run(tmp_path / "run", losses=(4.0, 1.0, None, 2.0))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    script = "import sys; from sftlib.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "report", run], check=True)
    page = Page(run / "report.html")
    scores = ["5.0000 → 0.5000", "10.0 → 62.5", "step 4, F1 62.5"]
    assert page.rows[1] == ["run", "Unfinished, step 4 of 10", *scores, "8", "0:00:08", "50"]
    assert ["Who?", "yes", "no", "yes"] in page.rows and "abandoned" not in page.source
    page.assert_draws("loss-0", [(1, 4), (2, 1), (4, 2)])


def test_runs_are_overlaid_and_told_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "a/run")
    write_run(tmp_path / "b/run", losses=(3.0, 5.0, 1.0, 1.5), lr=0.2, outputs=("no", "maybe"))
    assert main(["report", "a/run", "b/run"]) == 0
    page = Page(tmp_path / "comparison.html")
    page.assert_draws("loss-0", [(1, 4), (2, 1), (3, 2)])
    page.assert_draws("loss-1", [(1, 3), (2, 5), (3, 1), (4, 1.5)])
    assert page.rows[3:5] == [["Setting", "a/run", "b/run"], ["lr", "0.1", "0.2"]]
    assert page.rows[6] == ["Who?", "yes", "yes", "maybe"]


def test_text_stays_text_and_the_page_loads_nothing(tmp_path):
    run = write_run(tmp_path / MARKUP, outputs=("\ud800\x1b", "</td><script>"), text=MARKUP)
    assert main(["report", str(run)]) == 0
    page = Page(run / "report.html")
    assert page.rows[1][0] == MARKUP and [MARKUP, "yes", "\\ud800\\x1b", "</td><script>"] in page.rows
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "iframe"}
    links = [value for _, given in page.tags for name, value in given.items() if name.endswith(("href", "src"))]
    assert all(link.startswith("#") for link in links)


@pytest.mark.parametrize("lost", ["run.json", "metrics.jsonl", "answers/step-000000.jsonl"])
def test_a_damaged_file_is_named_and_the_rest_is_shown(lost, tmp_path, capsys):
    run = write_run(tmp_path / "run")
    (run / lost).write_text("{\n")
    assert main(["report", str(run)]) == 0
    assert lost in capsys.readouterr().err and Page(run / "report.html").rows[1][0] == "run"


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["absent"], "absent does not exist"),
        (["."], "has no metrics.jsonl"),
        (["run", "--output", "run/metrics.jsonl"], "is not an HTML file"),
        (["run", "--output", "absent/page.html"], "cannot make absent/page.html"),
    ],
)
def test_a_wrong_path_is_refused(arguments, phrase, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_run(tmp_path / "run").parent)
    assert main(["report", *arguments]) == 2
    assert phrase in capsys.readouterr().err


def test_a_long_curve_is_drawn_as_means():
    assert thinned([(1, 4.0), (2, 2.0), (3, 1.0), (4, 1.0)], 2) == [(2, 3.0), (4, 1.0)]
