import json
import re
import runpy
from pathlib import Path
from typing import get_args

import pytest

from sftlib.data.corpus.prepare import prepare
from sftlib.data.encoding import Encoder
from sftlib.settings.data import DataSettings
from sftlib.settings.fields import hints
from tests import tiny

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_flag_reference_is_what_the_parsers_have(capsys):
    runpy.run_path(str(ROOT / "ci/flag_reference.py"), run_name="__main__")
    made = capsys.readouterr().out
    assert made == (ROOT / "docs/flags.md").read_text(), "run python ci/flag_reference.py > docs/flags.md"


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_within_the_project_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def source_paths(page):
    """Any Python file, and any path under a folder of the checkout or of the package, in prose or in a command."""
    folders = {"sftlib", "tests", "benchmarks", "ci", "recipes", "docs"}
    folders |= {path.parent.name for path in ROOT.glob("sftlib/*/__init__.py")}
    words = re.findall(r"(?<![\w./-])\w[\w./-]*[\w/]", page.read_text())
    return {word for word in words if word.endswith(".py") or ("/" in word and word.split("/")[0] in folders)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_path_that_a_page_names_exists(page):
    # Only the architecture's tables start their paths inside the package.
    starts = [ROOT, ROOT / "sftlib"] if page.name == "architecture.md" else [ROOT]
    missing = [path for path in source_paths(page) if not any((start / path).exists() for start in starts)]
    assert not missing


def test_the_map_of_the_files_has_every_folder_of_code():
    package = ROOT / "sftlib"
    folders = {f"{path.parent.relative_to(package)}/" for path in package.glob("*/**/__init__.py")}
    mapped = source_paths(ROOT / "docs/architecture.md")
    assert folders - mapped == {"data/"}  # it is mapped by its subfolders


def test_a_code_name_in_a_row_of_the_architecture_is_in_one_of_that_rows_files():
    for row in re.findall(r"^\| `.*", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE):
        files = re.findall(r"`([\w/]+\.py)`", row.split("|")[1])
        if not files:
            continue
        code = "".join((ROOT / "sftlib" / file).read_text() for file in files)
        for name in re.findall(r"`(\w+)`", row):
            assert re.search(rf"\b{name}\b", code), f"{name} is not in {files}"


def sample_rows():
    """(format, row) for each line of a JSON block of data.md, whose lead-in starts with the format's name."""
    page = (ROOT / "docs/data.md").read_text()
    blocks = re.findall(r"^`(\w+)`[^\n]*\n\n```json\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert len(blocks) == page.count("```json")
    return [(name, json.loads(line)) for name, block in blocks for line in block.splitlines()]


def test_every_format_has_a_sample_row():
    names, _function = get_args(hints(DataSettings)["format"])
    assert {name for name, _ in sample_rows()} == set(get_args(names)) - {"auto"}


@pytest.mark.parametrize(("name", "row"), sample_rows())
def test_a_sample_row_is_read_as_the_format_that_the_page_says(name, row, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    settings = DataSettings(tiny.save_rows(tmp_path / "rows.jsonl", [row]), chat_template=str(template))
    data = prepare(settings, Encoder(tiny.tokenizer(), settings, 256, offline=True), 0)
    announced = data.summary()[0].lower()
    assert re.search(rf"as (plain )?{name}s? \(", announced), announced
    assert "not used" not in announced
    assert len(data.train) == 1
