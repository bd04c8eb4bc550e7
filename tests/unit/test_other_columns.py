"""What a column means is judged by all its values, and by the rest of the file."""

import pytest

from sftlib.errors import InputError
from tests.prepared import prepared, texts
from tests.tiny import save_rows

WORDS = ["cat", "tree", "big dog", "sun", "red hat", "owl"]


def pairs(**columns):
    rows = [{"prompt": f"ask {n}", "response": f"say {n}"} for n in range(6)]
    return [row | {name: values[n % len(values)] for name, values in columns.items()} for n, row in enumerate(rows)]


def documents(**columns):
    return [{"text": row.pop("prompt") + row.pop("response")} | row for row in pairs(**columns)]


@pytest.mark.parametrize(
    "rows",
    [
        pairs(date=["3 января 2024 г.", "4 января 2024 г."]),
        pairs(tags=["python pandas numpy dataframe csv", "rust"]),
        pairs(url=["https://a.test/b.png", "https://a.test/c", "https://a.test/d"]),
        documents(published=["March 2024", "April 2024"]),
    ],
)
def test_dates_tags_and_links_need_no_flag(rows):
    assert len(prepared([rows]).train) == 6


@pytest.mark.parametrize(
    ("rows", "column"),
    [
        (documents(created=["2024-01-02", "2024-01-03"], team=["billing", "sales"]), "team"),
        (pairs(prompt=["Translate to French"], sentence=WORDS), "sentence"),
        (pairs(verdict=["correct", "incorrect", "partial"]), "verdict"),
    ],
)
def test_a_column_that_may_be_a_label_an_input_or_a_verdict_stops_the_run(rows, column):
    with pytest.raises(InputError, match=f"--ignore-field {column}"):
        prepared([rows])


def test_a_third_value_does_not_let_the_wrong_replies_in():
    assert len(prepared([pairs(is_correct=[True, False, "unknown"])]).train) == 4


def test_a_context_of_one_word_is_used_as_the_others_are():
    assert all(word in text for word, text in zip(WORDS, texts(prepared([pairs(context=WORDS)]).train), strict=True))


def test_a_blank_choice_moves_no_label_and_operands_are_no_choices():
    choices = pairs(response=["C"], option_a=["red"], option_b=[""], option_c=["blue"])
    assert "(A) red (C) blue" in texts(prepared([choices]).train)[0]
    assert "(A)" not in texts(prepared([pairs(a=[1, 2], b=[3])]).train)[0]


def test_a_template_for_one_sources_column_leaves_anothers_passage_alone(tmp_path):
    noted = save_rows(tmp_path / "a.jsonl", pairs(notes=["Mind the step.", ""]))
    other = save_rows(tmp_path / "b.jsonl", pairs(passage=["It is about a boat."]))
    data = prepared([noted, other], prompt_template="{notes:?} {prompt}", response_column="response")
    assert "about a boat" in texts(data.train)[-1]


def test_a_comma_in_every_cell_does_not_hide_a_header_with_semicolons(tmp_path):
    rows = "".join(f"Was ist {n}, bitte?;Es ist {n}, ja.\n" for n in range(6))
    (tmp_path / "a.csv").write_text(f"Frage;Antwort\n{rows}")
    with pytest.raises(InputError, match=r"Frage.*Antwort"):
        prepared(tmp_path / "a.csv")
