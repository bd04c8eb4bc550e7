"""Every command and Python block of the docs, as it is written, in a folder where its names stand for tiny things."""

import json
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from sftlib.cli.main import main
from sftlib.data.readers import sources
from tests import reference, tiny
from tests.chats import TOOLS, assistant, call, user
from tests.processes import DRAW_CHARTS, run_ranks, sftlib

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
BASE = "HuggingFaceTB/SmolLM2-135M"
LARGER = "HuggingFaceTB/SmolLM2-360M"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"
# These install, download or take minutes. test_recipes.py runs the SLURM script.
NOT_RUN = ("make ", "hf download ", "python benchmarks/", "sbatch ")


def commands_of(page):
    text = page.read_text()
    fenced = "".join(re.findall(r"^```(?:ba)?sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    lines = fenced.replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line and not line.startswith(NOT_RUN)]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    sizes = {"max_position_embeddings": 2048, "num_hidden_layers": 1, "num_key_value_heads": 4}
    for name, template in ((BASE, None), (f"{BASE}-Instruct", TEMPLATE), ("MODEL", None), (LARGER, None)):
        tiny.save_model(folder / name, chat_template=template, **sizes)
    (folder / "sample").mkdir()
    pairs = [(f"cat {n}", f"chat {n}") for n in range(40)]
    chats = [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in pairs]
    for names, rows in {
        ("train.json", "papers.json", "SQUAD_TRAIN", "sample/train.json"): tiny.squad_rows(10),
        ("dev.json", "xquad.en.json", "sample/validation.json"): tiny.squad_rows(2, seed=1),
        ("train.jsonl", "chats.jsonl"): chats,
        ("calls.jsonl",): [
            {"messages": [user(a), assistant("", tool_calls=[call(b)])], "tools": TOOLS[:1]} for a, b in pairs[:5]
        ],
        ("questions.jsonl",): [{"context": a, "question": "Who?", "answer": "cat"} for a, _ in pairs[:10]],
        ("preferences.jsonl",): [{"prompt": a, "chosen": b, "rejected": a} for a, b in pairs[:10]],
        ("wmt.jsonl",): [{"translation": {"en": a, "fr": b}} for a, b in pairs],
        ("fields.jsonl",): [{"text": a, "fields": {"word": b}} for a, b in pairs[:10]],
        ("documents.jsonl",): [{"text": f"{a} sat. " * (5 + 300 * (a == "cat 0"))} for a, _ in pairs[:10]],
        ("new.jsonl",): [{"src": "cat"}],
        ("quiz.jsonl",): [{"stem": "cat?", "options": ["chat", "chien"], "right": "chat"}],
    }.items():
        for name in names:
            tiny.save_rows(folder / name, rows)
    (folder / "pairs.tsv").write_text("src\tdst\n" + "".join(f"{a}\t{b}\n" for a, b in pairs))
    (folder / "labelled.csv").write_text("text,category\n" + "".join(f"{a},{len(a)}\n" for a, _ in pairs))
    (folder / "new.csv").write_text("id,text\n007,cat\n")
    (folder / "my_scores.py").write_text(blocks_of(ROOT / "docs/evaluation.md")[0])
    (folder / "tools.json").write_text(json.dumps(TOOLS))
    (folder / "paper.txt").write_text("Nine patients took part. " * 60)
    (folder / "run.yaml").write_text("epochs: 2\n")
    for run, data in (("squad", "train.json --val-data dev.json"), ("translate", "pairs.tsv")):
        run_ranks(in_folder, folder, f"sftlib train --data {data} --ckpt-folder runs/{run}".split()).succeeded()
    for run in "abc":
        shutil.copytree(folder / "runs/squad", folder / "runs" / run)
    return folder


@pytest.fixture
def folder(stand_ins, tmp_path):
    return shutil.copytree(stand_ins, tmp_path / "here")


def enter(folder):
    os.chdir(folder)
    sources.SAMPLE = folder / "sample"


def in_folder(folder, words):
    """One rank of a command. The words of a launcher, which come before the program's, are dropped."""
    enter(folder)
    while words[0] != "sftlib" and not words[0].endswith(".py"):
        words = words[1:]
    words = [word.replace("/shared/", "shared/") for word in words]
    sys.argv = [str(path) for word in words for path in (sorted(Path().glob(word)) if "*" in word else [word])]
    if words[0] == "sftlib":
        sys.exit(main())
    runpy.run_path(str(ROOT / words[0]), run_name="__main__")


def value_of(flag, words, default=None):
    return words[words.index(flag) + 1] if flag in words else default


def run_commands(page, folder):
    for made in filter(None, (value_of("--ckpt-folder", words) for words in commands_of(page))):
        shutil.rmtree(folder / made.lstrip("/"), ignore_errors=True)
    for words in commands_of(page):
        ranks = 2 if words[0] == "torchrun" or "--devices" in words else 1
        ranks = max(ranks, int(value_of("--tensor-parallel", words, 1)))
        outcome = run_ranks(in_folder, folder, words, ranks=ranks)
        assert outcome.statuses == [0] * ranks, f"{shlex.join(words)}\n{outcome.out}\n{outcome.err}"


# The tutorial's commands come between its Python blocks, so it has a test of its own.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands_of(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_the_commands_of_a_page_run_in_order(page, folder):
    run_commands(page, folder)


def run_block(folder, code, then=""):
    enter(folder)
    exec(f"{code}\n{then}", {"Path": Path})


def test_no_python_block_lacks_a_test():
    counts = {page.name: len(blocks_of(page)) for page in PAGES if blocks_of(page)}
    assert counts == {"data.md": 1, "evaluation.md": 1, "python.md": 5, "tutorial.md": 2}


def test_the_tutorial_leads_from_its_file_to_a_model_that_transformers_prompts_as_sftlib_does(folder, monkeypatch):
    monkeypatch.setenv(DRAW_CHARTS, "1")
    make_file, load_export = blocks_of(TUTORIAL)
    run_ranks(run_block, folder, make_file).succeeded()
    (shown_rows,) = re.findall(r"^```csv\n(.*?)^```", TUTORIAL.read_text(), re.MULTILINE | re.DOTALL)
    assert (folder / "tickets.csv").read_text().startswith(shown_rows)

    run_commands(TUTORIAL, folder)
    trained, base = reference.load(folder / "ticket-router"), reference.load(folder / BASE)
    assert not trained.lm_head.weight.equal(base.lm_head.weight)

    plain_reply = run_ranks(run_block, folder, load_export).succeeded().out.strip()
    (prompt,) = re.findall(r'"content": "(.*?)"', load_export)
    flags = ("--prompt", prompt, "--max-new-tokens", 16, "--precision", "fp32", "--json")
    own_reply = json.loads(sftlib("generate", "--model", folder / "runs/tickets", *flags).succeeded().out)["text"]
    assert plain_reply and plain_reply == own_reply.strip()


def test_the_example_of_an_own_trainer_trains_on_two_ranks(folder):
    run_ranks(run_block, folder, blocks_of(ROOT / "docs/python.md")[2], ranks=2).succeeded()
    trained, base = reference.load(folder / "checkpoints/last/hf_weights"), reference.load(folder / BASE)
    assert not trained.lm_head.weight.equal(base.lm_head.weight)


def test_the_resume_test_passes_and_fails_on_a_damaged_or_missing_checkpoint(folder):
    code = blocks_of(ROOT / "docs/python.md")[3]
    assert "Restore validated at step 2" in run_ranks(run_block, folder, code, "test_resume(Path())").succeeded().out
    weights = folder / "saved/hf_weights/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    for checkpoint, cause in (("saved", "model.safetensors"), ("nowhere", "nowhere")):
        outcome = run_ranks(run_block, folder, code, f"fit(4, resume={checkpoint!r})")
        assert outcome.statuses == [1] and cause in outcome.err.splitlines()[-1]


def test_the_format_of_ones_own_gives_what_the_same_pair_gives(folder):
    show = f"import sftlib; data.prepare_for(sftlib.CausalLMModule({BASE!r}).holder.source)\n"
    show += "print(data.prepared.train.sequences(0)[0].input_ids.tolist())"
    ours = run_ranks(run_block, folder, blocks_of(ROOT / "docs/data.md")[0], show).succeeded().out
    pair = tiny.save_rows(folder / "pair.jsonl", [{"prompt": "cat? (chat, chien)", "completion": "chat"}])
    theirs = sftlib("data", "--model", folder / BASE, "--data", pair, "--json").succeeded().out
    assert json.loads(ours) == json.loads(theirs)["sequences"][0]["input_ids"]


def test_the_config_of_a_mix_trains(folder):
    (config,) = re.findall(r"^```yaml\n(.*?)^```", (ROOT / "docs/data.md").read_text(), re.MULTILINE | re.DOTALL)
    (folder / "mix.yaml").write_text(config)
    outcome = run_ranks(in_folder, folder, ["sftlib", "train", "--config", "mix.yaml"]).succeeded()
    assert "pairs: 75.0% of the examples" in outcome.out and "  squad: loss" in outcome.out


@pytest.mark.parametrize("number", [0, 1, 4], ids=["one-call", "prompting", "own-objects"])
def test_the_other_python_examples_run(number, folder):
    run_ranks(run_block, folder, blocks_of(ROOT / "docs/python.md")[number]).succeeded()
