"""Finding a source and its split, wherever the rows lie."""

import json
import shutil

import datasets
import numpy as np
import pytest
from huggingface_hub import is_offline_mode

from sftlib.data.readers.sources import SAMPLE, open_source
from sftlib.errors import InputError
from tests.reading import examples

ROWS = [
    {"id": str(n), "context": f"p{n // 3} x", "question": f"q{n}", "answers": {"text": ["x"], "answer_start": [3]}}
    for n in range(25)
]


def ids(source, split="train", **options):
    return [int(example.id) for example in examples(source, split, **options)]


def write(folder, files):
    for name, numbers in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(json.dumps(ROWS[n]) + "\n" for n in numbers))
    return folder


def test_squad_is_the_same_from_every_kind_of_source(tmp_path):
    questions = [row | {"answers": [{"text": "x", "answer_start": 3}]} for row in ROWS]
    paragraphs = [
        {
            "context": f"p{n} x",
            "qas": [{k: v for k, v in row.items() if k != "context"} for row in questions[n * 3 :][:3]],
        }
        for n in range(9)
    ]
    articles = [{"title": "a", "paragraphs": part} for part in (paragraphs[:4], [], paragraphs[4:])]
    (tmp_path / "nested.json").write_text(json.dumps({"version": "1.1", "data": articles}))
    (tmp_path / "paragraphs.jsonl").write_text("\n".join(map(json.dumps, paragraphs)))
    dataset = datasets.Dataset.from_list(ROWS)
    both = datasets.DatasetDict(train=dataset, test=dataset.select([0]))
    dataset.save_to_disk(tmp_path / "one")
    both.save_to_disk(tmp_path / "both")
    dataset.to_parquet(tmp_path / "flat.parquet")
    arrays = [row | {"answers": {"text": ("x",), "answer_start": np.array([3])}} for row in ROWS]
    for source in [*tmp_path.iterdir(), dataset, dataset.with_format("numpy"), both, ROWS, arrays, {"train": ROWS}]:
        got = [(e.id, e.passage, e.prompt, e.response, e.answer_start) for e in examples(source)]
        assert got == [(str(n), f"p{n // 3} x", f"q{n}", "x", 3) for n in range(25)], source


def test_a_broken_paragraph_is_a_bad_row_with_its_path(tmp_path):
    paragraphs = [{"context": "c", "qas": [{"question": "q"}, 7]}, {"context": "c"}]
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    rows = list(open_source(tmp_path / "a.json", "train").rows())
    assert [(row.place.partition("a.json, ")[2], row.problem is None) for row in rows] == [
        ("data.0, paragraphs.0.qas.0", True),
        ("data.0, paragraphs.0.qas.1", False),
        ("data.0, paragraphs.1", False),
    ]


def test_a_dataset_is_read_as_it_is_seen():
    dataset = datasets.Dataset.from_list(ROWS).select([7, 2, 4])
    assert ids(dataset) == [7, 2, 4]
    assert ids(dataset.with_transform(lambda rows: rows | {"id": [f"1{n}" for n in rows["id"]]})) == [17, 12, 14]


def test_slices_are_those_of_datasets(tmp_path):
    folder = write(tmp_path / "set", {"train.jsonl": range(25), "test.jsonl": [3]})
    cuts = ["[:10]", "[20:]", "[-3:]", "[2:-20]", "[10%:30%]", "[:50%]", "[-10%:]", "[20:99]", "[:2]+test+train[-1:]"]
    builder = datasets.load_dataset_builder(str(folder))
    builder.download_and_prepare()
    for cut in cuts:
        assert ids(folder, f"train{cut}") == list(map(int, builder.as_dataset(f"train{cut}")["id"])), cut


@pytest.mark.parametrize("split", ["train[10]", "train[a:b]", "train[:200%]", "train[::2]", "", "train+"])
def test_a_malformed_split_is_refused(split):
    with pytest.raises(InputError, match="split"):
        open_source(ROWS, split)


def test_splits_of_a_folder_or_a_glob_are_never_merged(tmp_path):
    files = {
        "train-10.jsonl": [2],
        "train-9.jsonl": [1],
        "dev-v1.1.json": [3],
        "test/a.jsonl": [4],
    }
    folder = write(tmp_path / "train [copy]", files | {".hidden/train.jsonl": [6]})
    shutil.copytree(folder, tmp_path / "test")
    for source in (folder, f"{tmp_path}/test/**/*.json*"):
        assert [ids(source, split) for split in ("train", "validation", None, "test")] == [[1, 2], [3], [3], [4]]
        opened = open_source(source, "train")
        assert set(opened.splits) == {"train", "dev", "test"}
    write(folder, {"contest.json": [5]})
    with pytest.raises(InputError, match=r"others are not \(contest\.json\)"):
        ids(folder)
    assert ids(folder, data_rules=1) == [1, 2]


def test_a_split_may_be_named_in_a_compound_word(tmp_path):
    write(tmp_path, {"trainset.jsonl": [0], "testset.jsonl": [1], "valdata.jsonl": [2]})
    assert [ids(tmp_path, split) for split in ("train", "test", "validation")] == [[0], [1], [2]]
    with pytest.raises(InputError, match=r"others are not \(dataset\.jsonl\)"):
        ids(write(tmp_path, {"dataset.jsonl": [3]}))


def test_files_with_no_split_are_read_together(tmp_path):
    write(tmp_path, {"b.jsonl": [2], "a.json": [0, 1]})
    assert ids(tmp_path) == [0, 1, 2]
    assert open_source(tmp_path, "train").splits == open_source(tmp_path / "b.jsonl", "test").splits == ()
    write(tmp_path, {"a.jsonl": [0, 1]})
    with pytest.raises(InputError, match="same data twice"):
        ids(tmp_path)


def test_the_default_split_and_a_missing_one():
    assert ids({"train": ROWS[:1], "test": ROWS[1:2], "valid": ROWS[2:3]}, None) == [2]
    assert ids({"train": ROWS[:1], "test": ROWS[1:2]}, None) == [1]
    assert ids({"train": ROWS[:3]}, "[1:]") == [1, 2]
    with pytest.raises(InputError, match="no split validation, only train, test"):
        open_source({"train": ROWS, "test": ROWS}, "validation")


def test_the_fingerprint_follows_content_and_slice_only(tmp_path):
    write(tmp_path, {"a/train.jsonl": [0, 1], "a/test.jsonl": [0, 2], "b/other.jsonl": [0, 1]})
    dataset = datasets.Dataset.from_list(ROWS)
    sources = [tmp_path / "a", ROWS, ROWS[1:], dataset, dataset.select([1, 0]), dataset.select([0, 1])]
    sources += [dataset.rename_column("id", "key"), [{"a": np.arange(2000)}], [{"a": np.arange(2000) % 1000 * 0}]]
    prints = [open_source(source, split).fingerprint() for source in sources for split in ("train", "train[:1]")]
    assert len({*prints, open_source(tmp_path / "a", "test").fingerprint()}) == len(prints) + 1
    assert open_source(tmp_path / "b/other.jsonl", "train").fingerprint() == prints[0]
    assert open_source(datasets.Dataset.from_list(ROWS), "train").fingerprint() == prints[6]


def test_a_hub_id_with_a_config_loads_offline_from_the_cache(tmp_path, monkeypatch):
    folder = write(tmp_path / "quiz", {"train.jsonl": [0, 1], "validation.jsonl": [2]})
    (folder / "README.md").write_text("---\nconfigs:\n- config_name: hard\n  data_dir: .\n---\n")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    datasets.load_dataset(str(folder), "hard", cache_dir=str(tmp_path / "cache"))
    (tmp_path / "cache/quiz").rename(tmp_path / "cache/someone___quiz")
    assert ids("someone/quiz:hard", offline=True) == [0, 1]
    assert ids("someone/quiz:hard", None, offline=True) == [2]
    with pytest.raises(InputError, match=r"hard.*someone/quiz:NAME"):
        ids("someone/quiz:easy", offline=True)
    with pytest.raises(InputError, match="run once online"):
        ids("someone/other", offline=True)


def test_offline_reaches_both_libraries_for_the_call_only(monkeypatch):
    seen = []
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)

    def builder(*_):
        seen.append((datasets.config.HF_HUB_OFFLINE, is_offline_mode()))
        raise FileNotFoundError

    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    for offline in (True, False):
        with pytest.raises(InputError):
            open_source("someone/quiz", "train", offline=offline)
    assert seen == [(True, True), (False, False)]


def test_the_first_rank_says_a_downloads_size_and_the_others_load_its_config(tmp_path, monkeypatch, capsys):
    folder = write(tmp_path / "quiz", {"easy/train.jsonl": [0, 1], "hard/train.jsonl": [2]})
    configs = "- {config_name: easy, data_dir: easy, default: true}\n- {config_name: hard, data_dir: hard}"
    sizes = "dataset_info:\n- {config_name: easy, download_size: 5000000}"
    (folder / "README.md").write_text(f"---\nconfigs:\n{configs}\n{sizes}\n---\n")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("RANK", "0")
    datasets.load_dataset(str(folder), "hard")
    builder = datasets.load_dataset_builder
    with monkeypatch.context() as online:
        online.setattr(datasets, "load_dataset_builder", lambda _, config: builder(str(folder), config))
        assert ids("someone/quiz", "train[:1]") == [0]
    assert "Fetching all splits of someone/quiz" in (err := capsys.readouterr().err) and "5 MB to download" in err
    (tmp_path / "cache/quiz").rename(tmp_path / "cache/someone___quiz")
    assert ids("someone/quiz") == [0, 1]


def test_a_missing_source_is_named(tmp_path):
    write(tmp_path, {"train.jsonl": [0]})
    (tmp_path / "empty").mkdir()
    causes = {"trian.jsonl": r"did you mean train\.jsonl", "*.csv": "no file matches", "empty": "has no file"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            open_source(tmp_path / name, "train")
    with pytest.raises(InputError, match="type int"):
        open_source(7, "train")


def test_the_sample_has_right_offsets_and_held_out_passages():
    train, validation = examples(SAMPLE), examples(SAMPLE, None)
    assert (len(train), len(validation), len({e.id for e in train + validation})) == (200, 30, 230)
    assert all(e.passage[e.answer_start :].startswith(e.response) for e in train + validation)
    assert not {e.passage for e in train} & {e.passage for e in validation}
