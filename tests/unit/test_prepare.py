import random
from collections import Counter

import pytest

from sftlib.data.corpus import encoded, workers
from sftlib.distributed import cgroups
from sftlib.errors import InputError
from tests.prepared import length, lengthened, prepared, texts, tokenizer, written
from tests.tiny import save_rows, squad_rows


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SFTLIB_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("processes", [1, 3])
def test_examples_keep_their_order_masks_and_counts_across_batches_and_workers(tmp_path, monkeypatch, processes):
    monkeypatch.setattr(encoded, "BATCH_ROWS", 2)
    monkeypatch.setattr(workers, "worker_count", lambda: processes)
    rows = squad_rows(passages=14)
    kept = rows[:20] + rows[24:]
    rows[20:24] = [lengthened(rows[20]), lengthened(rows[21]), {"id": 1}, {"id": 2}]  # two batches that keep nothing
    path = save_rows(tmp_path / "rows.jsonl", rows)
    data = prepared(path, on_bad_row="skip", overlong="skip")
    assert texts(data.train) == written(kept)
    targets = [tokenizer().decode(ids[mask]) for index in range(38) for ids, mask in data.train.sequences(index)]
    assert targets == [f" {row['answers']['text'][0]}</s>" for row in kept]
    assert (data.train.tokens, data.train.longest) == (sum(map(length, kept)), max(map(length, kept)))
    assert data.train.target_tokens == sum(len(row["answers"]["text"][0]) + 2 for row in kept)
    assert "42 read, 38 kept, 2 skipped as over 256 tokens, 2 skipped as bad" in data.summary()[0]
    assert data.kinds == ("squad",)


def test_a_passage_is_one_group_across_sources_and_gaps(tmp_path):
    rows = squad_rows(passages=3, questions=2)
    first, second = [rows[2], rows[0], rows[3]], [rows[4], rows[1]]
    data = prepared([save_rows(tmp_path / "a.jsonl", first), save_rows(tmp_path / "b.jsonl", second)])
    assert texts(data.train) == written(first + second)
    assert data.train.groups.tolist() == [0, 1, 0, 2, 1]
    assert "a.jsonl" in data.summary()[0] and "3 read" in data.summary()[0]
    assert "b.jsonl" in data.summary()[1] and "2 read" in data.summary()[1]


def test_examples_without_a_passage_are_groups_of_one_even_when_equal(tmp_path):
    path = save_rows(tmp_path / "pairs.jsonl", [{"prompt": "a", "completion": "b"}] * 3)
    assert prepared(path).train.groups.tolist() == [0, 1, 2]


def test_an_example_keeps_all_its_sequences(tmp_path):
    def sequence(*ids):
        return {"input_ids": list(ids), "loss_mask": [0] * (len(ids) - 1) + [1]}

    rows = [{"sequences": [sequence(1, 2), sequence(1, 3, 4)]}, {"sequences": [sequence(5, 6, 7, 8)]}]
    train = prepared(save_rows(tmp_path / "tokens.jsonl", rows)).train
    for index, row in enumerate(rows):
        stored = [{"input_ids": ids.tolist(), "loss_mask": mask.tolist()} for ids, mask in train.sequences(index)]
        assert stored == row["sequences"]
    assert (train.tokens, train.target_tokens, train.longest) == (9, 3, 4)


def test_the_fingerprint_follows_the_tokens_and_not_the_file(tmp_path):
    rows = squad_rows()

    def fingerprint(*files):
        return prepared([save_rows(tmp_path / f"{n}.jsonl", part) for n, part in enumerate(files)]).train.fingerprint

    original = fingerprint(rows)
    assert fingerprint(rows[:5], [row | {"id": "other", "extra": 1} for row in rows[5:]]) == original
    assert fingerprint(rows[::-1]) != original
    assert fingerprint([*rows[:-1], lengthened(rows[-1], 1)]) != original
    masks = [[{"input_ids": [1, 2, 3], "loss_mask": [0, middle, 1]}] for middle in (0, 1)]
    assert fingerprint(masks[0]) != fingerprint(masks[1])


def test_a_bad_row_is_an_error_even_after_it_was_cached_as_skipped(tmp_path):
    rows = squad_rows()
    bad = {key: value for key, value in rows[0].items() if key != "question"}
    path = save_rows(tmp_path / "rows.jsonl", [*rows[:2], *[bad] * 7, *rows[2:]])
    for _ in range(2):
        with pytest.raises(InputError, match=r"rows\.jsonl\W+(line )?3\b.*question.*--on-bad-row skip"):
            prepared(path)
        data = prepared(path, on_bad_row="skip")
        assert texts(data.train) == written(rows)
        (warning,) = data.warnings
        assert "skipped 7 bad rows" in warning and warning.endswith("and 2 more")


def test_no_usable_example_is_an_error(tmp_path):
    rows = squad_rows()
    with pytest.raises(InputError, match=f"(?s)12 of 12 training examples.*--max-length {max(map(length, rows))}\n"):
        prepared(save_rows(tmp_path / "long.jsonl", rows), max_length=8, overlong="skip")
    with pytest.raises(InputError, match=r"no usable example.*12 bad rows"):
        prepared(save_rows(tmp_path / "bad.jsonl", [row | {"question": None} for row in rows]), on_bad_row="skip")
    with pytest.raises(InputError, match=r"empty\.jsonl"):
        prepared(save_rows(tmp_path / "empty.jsonl", []))


def test_a_run_of_format_1_still_skips_what_is_overlong(tmp_path):
    rows = squad_rows(passages=10, questions=2)
    rows[3] = lengthened(rows[3])
    assert len(prepared(save_rows(tmp_path / "rows.jsonl", rows), data_rules=1).train) == 19


def test_truncated_examples_are_kept_and_counted(tmp_path):
    rows = squad_rows()
    rows[4] |= {"context": rows[4]["context"] + " more" * 100}
    data = prepared(save_rows(tmp_path / "rows.jsonl", rows), overlong="truncate")
    assert "12 read, 12 kept (1 truncated, by " in data.summary()[0]
    assert data.train.longest <= 256


def test_max_train_takes_whole_groups_of_what_fits_by_the_seed(tmp_path):
    rows = squad_rows(passages=20, questions=4)
    random.Random(0).shuffle(rows)
    path = save_rows(tmp_path / "rows.jsonl", rows + [lengthened(row) for row in rows])
    first, again, other = (prepared(path, seed, max_train=14, overlong="skip").train for seed in (1, 1, 2))
    assert sorted(Counter(text.split(" Question")[0] for text in texts(first)).values()) == [2, 4, 4, 4]
    assert texts(first) == [text for text in written(rows) if text in texts(again)]
    assert texts(first) != texts(other)
    assert list(dict.fromkeys(first.groups.tolist())) == [0, 1, 2, 3]


def test_balance_by_shares_the_subset_among_a_nested_field_of_all_sources(tmp_path):
    rows = squad_rows(passages=40, questions=1)
    tasks = ["rare"] * 2 + [7] * 10 + ["common"] * 28
    rows = [row | {"meta": {"task": task}} for row, task in zip(rows, tasks, strict=True)]
    paths = [save_rows(tmp_path / "a.jsonl", rows[:8]), save_rows(tmp_path / "b.jsonl", rows[8:])]
    no_meta = save_rows(tmp_path / "val.jsonl", squad_rows(seed=1))
    data = prepared(paths, max_train=12, balance_by="meta.task", val_data=no_meta)
    assert Counter(tasks[written(rows).index(text)] for text in texts(data.train)) == {"rare": 2, 7: 5, "common": 5}
    assert "  balanced by meta.task: 2 'rare', 5 '7', 5 'common'" in data.summary()
    with pytest.raises(InputError, match=r"--balance-by meta\.tsak"):
        prepared(paths, max_train=12, balance_by="meta.tsak")
    with pytest.raises(InputError, match="--max-train"):
        prepared(paths, balance_by="meta.task")


def test_only_a_run_on_the_sample_says_how_to_train_on_real_squad(tmp_path):
    sample = prepared(max_length=2048)
    assert "bundled sample" in sample.summary()[-1] and "--data rajpurkar/squad" in sample.summary()[-1]
    assert len(sample.val) and not sample.warnings
    assert "bundled" not in str(prepared(save_rows(tmp_path / "rows.jsonl", squad_rows())).summary())


def test_column_flags_apply_to_the_sources_that_have_the_columns(tmp_path):
    odd = save_rows(tmp_path / "odd.jsonl", [{"q": "one", "a": "two"}])
    usual = save_rows(tmp_path / "usual.jsonl", [{"prompt": "three", "completion": "four"}])
    flags = {"prompt_column": "q", "response_column": "a"}
    data = prepared([usual, odd], **flags)
    assert texts(data.train) == texts(prepared(usual).train) + texts(prepared(odd, **flags).train)
    assert (
        data.summary()[1]
        == f"  {usual}: read without --prompt-column and --response-column, as it has no column q or a"
    )
    assert "read without" not in str(prepared(usual).summary())
    assert texts(prepared(odd, val_data=usual, **flags).val) == texts(prepared(usual).train)
    with pytest.raises(InputError, match="--prompt-column names 'qq'"):
        prepared([usual, usual], prompt_column="qq")
    with pytest.raises(InputError, match=r"--response-column names 'a', but .*other\.jsonl"):
        prepared([odd, save_rows(tmp_path / "other.jsonl", [{"q": "five", "b": "six"}])], **flags)


@pytest.mark.parametrize(("limit", "count"), [("150000 100000", 2), ("50000 100000", 1), ("max 100000", 6)])
def test_workers_stay_within_the_containers_quota(tmp_path, monkeypatch, limit, count):
    (tmp_path / "membership").write_text("0::/pod/job\n")
    (tmp_path / "pod").mkdir()
    (tmp_path / "pod/cpu.max").write_text(limit)
    monkeypatch.setattr(cgroups, "CGROUPS", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(6)))
    assert workers.worker_count() == count
