"""Weighted mixes: their order, their names, and the settings of each source."""

import collections
import random

import numpy as np
import pytest

from sftlib.cli.config_file import read_config
from sftlib.data.batching.sampler import Mix, StepSource
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings, StepSettings
from tests import tiny
from tests.prepared import prepared, texts


def pairs(word, count):
    return [{"prompt": f"{word} {number}", "response": word} for number in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_the_counts_follow_the_weights_at_every_step_and_each_pass_is_whole(seed):
    draw = random.Random(seed)
    sizes = [draw.randint(1, 30) for _ in range(draw.randint(2, 5))]
    weights = [draw.choice([0.1, 0.25, 1, 3, 7]) for _ in sizes]
    sources = np.repeat(np.arange(len(sizes)), sizes)
    settings = StepSettings(global_batch_size=draw.randint(1, 12), seed=seed)
    mix = Mix(np.arange(len(sources)) // 3, sources, weights, settings)
    steps = [mix.examples(step) for step in range(40)]
    assert {len(step) for step in steps} == {settings.global_batch_size}
    for end in range(1, 41):
        seen = np.concatenate(steps[:end])
        wanted = len(seen) * np.array(weights) / sum(weights)
        assert np.abs(np.bincount(sources[seen], minlength=len(sizes)) - wanted).max() < 2
        times = np.bincount(seen, minlength=len(sources))
        assert all(np.ptp(times[sources == number]) <= 1 for number in range(len(sizes)))
    fresh = Mix(np.arange(len(sources)) // 3, sources, weights, settings)
    assert all(np.array_equal(fresh.examples(step), steps[step]) for step in (31, 2, 17))


def test_a_passages_questions_stay_together_and_the_weights_scale_freely():
    data = [pairs("a", 30), tiny.squad_rows(8, questions=2)]
    one, other = (prepared(data, data_weights=weights).train for weights in ("3,1", (0.75, 0.25)))
    settings = StepSettings(global_batch_size=8)
    for step in range(8):
        indices = StepSource(one, settings).indices(step)
        assert indices.tolist() == StepSource(other, settings).indices(step).tolist()
        assert len(set(one.groups[indices[indices >= 30]])) == 1


def test_the_summary_gives_each_sources_shares_and_passes():
    train = prepared([pairs("a", 30), pairs("bbb", 4)], data_weights="3,1").train
    lines = StepSource(train, StepSettings(global_batch_size=8)).mix_lines(10)
    # The targets are " a</s>" and " bbb</s>": 60 times 3 and 20 times 5.
    assert lines[1:] == [
        "  source-1: 75.0% of the examples, about 64.3% of the targets, seen 2 times",
        "  source-2: 25.0% of the examples, about 35.7% of the targets, seen 5 times",
    ]
    assert StepSource(train, StepSettings(global_batch_size=8)).mix_lines(5)[1].endswith("seen once")


def test_a_source_of_weight_0_adds_no_steps_and_one_without_validation_is_named():
    data = prepared([pairs("a", 16), pairs("b", 80)], data_weights="1,0")
    assert StepSource(data.train, StepSettings(global_batch_size=8)).steps == 2
    assert "none from source-2" in "".join(data.summary())
    validated = {"source": pairs("a", 16), "split": "train[:12]", "val_split": "train[12:]"}
    assert "none from source-2" in "".join(prepared([validated, pairs("b", 8)]).summary())
    assert "none from" not in "".join(prepared([pairs("a", 40), pairs("b", 40)], val_fraction=0.5).summary())


@pytest.mark.parametrize("item", ["{source: FILE, prompt: q, response: a}", "{path: FILE, weight: 3}"])
def test_a_config_files_source_with_an_unknown_key_is_not_taken_for_a_row(item, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(f"data: [{item.replace('FILE', str(config))}]")
    with pytest.raises(InputError, match=r"a source cannot have (prompt|path)"):
        read_config(config)


def test_max_train_is_shared_by_the_weights():
    train = prepared([pairs("a", 20), pairs("b", 200)], data_weights="3,1", max_train=16).train
    assert collections.Counter(train.sources.tolist()) == {0: 12, 1: 4}


def test_a_mapping_has_its_own_split_and_columns(tmp_path):
    table = tmp_path / "words.csv"
    table.write_text("en,fr\n" + "".join(f"cat {n},chat {n}\n" for n in range(5)))
    usual = tiny.save_rows(tmp_path / "usual.jsonl", [{"q": "Hi", "a": "Yo"}])
    mapping = {"source": table, "name": "fr", "split": "train[:2]", "val-split": "train[4:]"}
    mapping |= {"prompt-template": "FR: {en}", "response_column": "fr"}
    data = prepared([mapping, usual], prompt_column="q", response_column="a")
    assert texts(data.train) == ["FR: cat 0 chat 0</s>", "FR: cat 1 chat 1</s>", "Hi Yo</s>"]
    assert texts(data.val) == ["FR: cat 4 chat 4</s>"]
    assert (data.train.source_names, data.val.source_names) == (["fr", "usual"], ["fr"])
    assert [data.train.place(1), data.train.place(2)] == [f"{table}, line 3", f"{usual}, line 1"]


def test_rows_with_a_source_column_are_still_rows():
    assert texts(prepared([{"source": "cat", "target": "chat"}]).train) == ["cat chat</s>"]
    assert texts(prepared([{"source": "wiki", "text": "A cat."}]).train) == ["A cat.</s>"]


def test_sources_get_distinct_names(tmp_path):
    paths = []
    for name in ("maths.v2.jsonl", "a/train.jsonl", "b/train.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        paths.append(tiny.save_rows(tmp_path / name, pairs("a", 1)))
    names = prepared([*paths, paths[0], tmp_path / "a", tmp_path / "b/*.jsonl"]).train.source_names
    assert names == ["maths.v2", "a/train", "b/train", "maths.v2-2", "a", "b"]


def test_a_place_names_the_file_as_it_is_called_now(tmp_path):
    for name in ("first.jsonl", "copy.jsonl"):  # the second is found in the cache
        path = tiny.save_rows(tmp_path / name, pairs("moved", 2))
        assert prepared(path).train.place(1) == f"{path}, line 2"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"data": ["a", "b"], "data_weights": "3"}, "has 1 for 2 --data"),
        ({"data": ["a", "b"], "data_weights": "3,x"}, "must be a number"),
        ({"data": ["a", "b"], "data_weights": "3,-1"}, "must be a number"),
        ({"data": ["a", "b"], "data_weights": "0,0"}, "nothing to train on"),
        ({"data": [{"source": "a", "weight": 2}, "b"]}, "only 1 of the 2 sources"),
        ({"data": [{"source": "a", "wieght": 2}]}, "did you mean weight"),
        ({"data": [{"source": "a", "format": "poem"}]}, "--format must be"),
        ({"val_data": [{"source": "a", "weight": 2}]}, "cannot have weight"),
    ],
)
def test_a_wrong_mix_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        DataSettings(**settings)
