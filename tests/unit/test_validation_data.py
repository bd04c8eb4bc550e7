import re

import pytest

from sftlib.data.corpus.examples import examples
from sftlib.data.corpus.prepare import prepare_evaluation
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings
from tests.prepared import encoder, lengthened, prepared, texts, tokenizer, written
from tests.tiny import save_rows, squad_rows

TRAIN, VAL, TEST = (squad_rows(passages=10, seed=seed) for seed in range(3))


@pytest.fixture
def plain(tmp_path):
    return save_rows(tmp_path / "rows.jsonl", TRAIN)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "splits").mkdir()
    for name, rows in {"train": TRAIN, "validation": VAL, "test": TEST}.items():
        save_rows(folder / f"{name}.jsonl", rows)
    return folder


def evaluation(data, seed=0, **options):
    settings = DataSettings(data, **options)
    return prepare_evaluation(settings, encoder(settings), seed)


def test_a_plain_file_has_no_validation_data(plain):
    assert prepared(plain).val is None


def test_a_named_validation_split_is_used_and_announced(folder, plain):
    data = prepared([plain, folder])
    assert texts(data.val) == written(VAL)
    assert any("own validation split" in line for line in data.summary())


def test_neither_the_test_split_nor_the_trained_one_is_used_unasked(folder):
    assert prepared(folder, split="validation[:9]").val is None
    assert prepared(folder, split="train+dev").val is None
    (folder / "validation.jsonl").unlink()
    assert prepared(folder).val is None
    assert f"  {folder}: read the split test" in prepared(folder, val_data=folder).summary()


def test_flags_choose_the_validation_data(folder, plain):
    assert texts(prepared(folder, val_split="test[:4]").val) == written(TEST[:4])
    assert texts(prepared(plain, val_data=folder).val) == written(VAL)
    assert texts(prepared(plain, val_data=folder, val_split="test").val) == written(TEST)
    sliced = prepared(plain, split="train[:24]", val_split="train[24:]")
    assert (texts(sliced.train), texts(sliced.val), sliced.warnings) == (written(TRAIN[:24]), written(TRAIN[24:]), [])


def test_a_split_that_a_file_does_not_have_is_never_its_training_rows(plain):
    with pytest.raises(InputError, match=r"no named splits.*--val-fraction"):
        prepared(plain, val_split="validation")


def test_a_bare_slice_never_trains_on_the_validation_split(folder):
    with pytest.raises(InputError, match="names no split"):
        prepared(folder, split="[:10]")


@pytest.mark.parametrize("other", [{"val_split": "test"}, {"val_data": "val.jsonl"}])
def test_val_fraction_clashes_with_other_validation_flags(plain, other):
    with pytest.raises(InputError, match="give only one"):
        prepared(plain, val_fraction=0.1, **other)


def test_val_fraction_puts_each_passage_on_one_side_whatever_its_file(tmp_path):
    paths = [save_rows(tmp_path / f"{part}.jsonl", TRAIN[part::2]) for part in range(2)]
    data = prepared(paths, val_fraction=0.3)
    train, val = ({text.split(" Question")[0] for text in texts(side)} for side in (data.train, data.val))
    assert (len(train), len(val), train & val, data.warnings) == (7, 3, set(), [])
    assert sorted(texts(data.train) + texts(data.val)) == sorted(written(TRAIN))
    assert sorted(texts(prepared(paths[::-1], val_fraction=0.3, max_train=4).val)) == sorted(texts(data.val))
    assert texts(prepared(paths, seed=1, val_fraction=0.3).val) != texts(data.val)


def test_val_fraction_keeps_copies_of_an_example_together(tmp_path):
    rows = [{"id": n, "prompt": f"p{n % 10}", "completion": "c"} for n in range(40)]
    data = prepared(save_rows(tmp_path / "pairs.jsonl", rows), val_fraction=0.5)
    assert len(data.val) == 20 and not set(texts(data.train)) & set(texts(data.val))


def test_overlap_with_the_training_data_is_counted(tmp_path, plain):
    new_question = TRAIN[0] | {"question": "another?"}
    val = save_rows(tmp_path / "val.jsonl", [*VAL, TRAIN[9], new_question])
    data = prepared(plain, val_data=val)
    assert texts(data.val) == written([*VAL, new_question])
    assert f"  left out, as they are trained on too: 1 example, the first at {val}, line 31" in data.summary()
    assert len(prepared(plain, val_data=val, data_rules=1).val) == 32
    assert (
        "  trained on too, so that their scores measure only recall: 30 examples"
        in prepared(plain, val_data=plain).summary()
    )


def test_overlong_validation_examples_are_counted_and_stay_among_the_questions(tmp_path, plain):
    rows = [lengthened(row) if index % 3 == 0 else row for index, row in enumerate(VAL)]
    path = save_rows(tmp_path / "val.jsonl", rows)
    for _ in ("encoded", "cached"):
        data = prepared(plain, val_data=path)
        assert len(data.val) == 20 and "20 kept, 10 skipped as over 256 tokens" in data.summary()[1]
        assert [(q.id, q.references, tokenizer().decode(q.prompt_ids)) for q in data.val.eval_prompts()] == [
            (row["id"], tuple(row["answers"]["text"]), f"Context: {row['context']} Question: {row['question']} Answer:")
            for row in rows
        ]
    with pytest.raises(InputError, match="10 of 10 validation examples are over"):
        prepared(plain, val_data=save_rows(tmp_path / "long.jsonl", rows[::3]))


def test_the_questions_of_a_held_out_share_are_its_examples(plain):
    val = prepared(plain, val_fraction=0.4, max_val=7).val
    by_id = {row["id"]: row for row in TRAIN}
    assert len(val) == 7 and written(by_id[question.id] for question in val.eval_prompts()) == texts(val)


def test_questions_are_not_read_from_a_file_that_has_changed(tmp_path, plain):
    path = tmp_path / "val.jsonl"
    val = prepared(plain, val_data=save_rows(path, squad_rows(seed=77))).val
    save_rows(path, TEST)
    with pytest.raises(InputError, match="changed while it was in use"):
        val.eval_prompts()


@pytest.mark.parametrize("max_val", [0, 8])
def test_scoring_without_a_model_takes_the_same_examples_and_ids(tmp_path, capsys, max_val):
    rows = [{key: value for key, value in row.items() if key != "id"} for row in VAL]
    rows[1], rows[4] = rows[1] | {"question": None}, lengthened(rows[4])
    paths = [save_rows(tmp_path / "a.jsonl", rows[:10]), save_rows(tmp_path / "b.jsonl", rows[10:])]
    options = {"on_bad_row": "skip", "max_val": max_val}
    questions = [(question.id, question.references) for question in evaluation(paths, 3, **options).eval_prompts()]
    assert [(example.id, example.references) for example in examples(DataSettings(paths, **options), 3)] == questions
    assert len(questions) == (max_val or 29)
    assert all(list(references) == rows[int(number) - 1]["answers"]["text"] for number, references in questions)
    output = capsys.readouterr()
    assert (output.out, output.err.count("skipped 1 bad row")) == ("", 2)
    with pytest.raises(InputError, match="--on-bad-row skip"):
        list(examples(DataSettings(paths), 3))


def test_evaluation_reads_the_validation_split_or_the_only_one(folder, plain):
    assert texts(evaluation(folder)) == written(VAL)
    assert texts(evaluation(folder, val_split="test")) == written(TEST)
    assert texts(evaluation(plain)) == written(TRAIN)


def chat(*said):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said)]}


def prepared_chats(data, tmp_path, **options):
    (tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    return prepared(data, chat_template=str(tmp_path / "chat.jinja"), **options)


def asked(dataset):
    return {re.search(r"q\d+", text).group() for text in texts(dataset)}


@pytest.mark.parametrize(
    "row",
    [
        lambda q, a: {"prompt": q, "completion": a},
        lambda q, a: chat(q, a, f"and {a}?", "yes"),
        lambda q, a: chat("Hi", "Hello", q, a, f"and {a}?", "yes"),
        lambda q, a: {"input_ids": tokenizer().encode(q + a), "loss_mask": [0] * len(q) + [1] * len(a)},
    ],
    ids=["pairs", "chats", "chats that open alike", "tokens"],
)
def test_a_prompt_with_several_replies_is_on_one_side(tmp_path, row):
    rows = [row(f"q{n % 10}", f"a{n}") for n in range(40)]
    data = prepared_chats([rows], tmp_path, val_fraction=0.3, train_on="last")
    assert (len(data.val), len(asked(data.val)), asked(data.train) & asked(data.val)) == (12, 3, set())
    assert data.train.groups.tolist() == list(range(28)) and not data.warnings
    assert asked(prepared_chats([rows], tmp_path, val_data=[[row("q3", "new"), row("q77", "new")]]).val) == {"q77"}


def test_data_with_one_prompt_is_split_by_reply():
    data = prepared([[{"prompt": "A poem", "completion": f"a{n}"} for n in range(10)]], val_fraction=0.2)
    assert (len(data.train), len(data.val)) == (8, 2)


def test_turns_after_the_last_reply_are_counted(tmp_path):
    rows = [chat("a", "b"), chat("c", "d", "more"), chat("e", "f", "more")]
    for _ in ("encoded", "cached"):
        note = prepared_chats([rows], tmp_path).summary()[1]
        assert note == "  the list, row 2: the turns after the last trained reply are left out (the first of 2 rows)"


def test_evaluation_keeps_the_questions_where_no_example_fits(capsys):
    dataset = evaluation([[{"prompt": "q", "completion": "a" * 300}]])
    assert (len(dataset), [question.prompt for question in dataset.eval_prompts()]) == (0, ["q"])
    assert "1 skipped as over 256 tokens" in capsys.readouterr().err
    with pytest.raises(InputError, match="1 of 1 evaluation example is over"):
        evaluation([[{"text": "a" * 300}]], overlong="skip")
