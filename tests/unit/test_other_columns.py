"""What a column means is judged by all its values, and by the rest of the file."""

import json

import pytest

from sftlib.errors import InputError
from tests.chats import assistant, user
from tests.prepared import prepared, texts
from tests.reading import examples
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
        documents(summary=[""]),
        pairs(notes=["Checked by Anna on the last Friday.", *[""] * 5]),
        pairs(thoughts=["Not sure about this one, ask Bob.", *[""] * 5]),
        pairs(rating=[0, 3, 5]),
        pairs(language=["fr", "de"]),
        pairs(weather=["good", "bad"], turn=["wrong", "left", "right"]),
    ],
)
def test_dates_tags_links_and_stray_notes_need_no_flag(rows):
    trained = texts(prepared([rows]).train)
    assert [text.replace(" say", "say") for text in trained] == [f"ask {n}say {n}</s>" for n in range(6)]


@pytest.mark.parametrize(
    ("rows", "column"),
    [
        (documents(created=["2024-01-02", "2024-01-03"], team=["billing", "sales"]), "team"),
        (pairs(prompt=["Translate to French"], sentence=WORDS), "sentence"),
        (pairs(verdict=["correct", "incorrect", "partial"]), "verdict"),
        (pairs(rating=["thumbs_up", "thumbs_down", "neutral"]), "rating=thumbs_down"),
        (pairs(review=["Correct", "Incorrect"]), "review=incorrect"),
        (pairs(info=[{"accepted": True}, {"accepted": False}]), "info.accepted=false"),
        (pairs(notes=[f"The patient in bed {n} has a fever." for n in range(6)]), "notes"),
        (pairs(article=["How to reset your password in the app", "Why was my card declined?"]), "article"),
        (pairs(prompt=["Thanks", "Thanks", "Hello", "Hello"], target_lang=["fr", "de"]), "target_lang"),
        (pairs(system=["Linux", "Windows 11"]), "system"),
    ],
)
def test_a_column_that_may_be_a_label_an_input_or_a_verdict_stops_the_run(rows, column):
    with pytest.raises(InputError, match=f"--ignore-field {column}") as stop:
        prepared([rows])
    for way in stop.value.ways.values():
        assert len(prepared([rows], **way | {"format": way.get("format") or "auto"}).train) >= 3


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


@pytest.mark.parametrize("write", [dict, json.dumps])
def test_a_verdict_or_a_cut_inside_an_object_leaves_its_row_out(write):
    about = [{"is_correct": True}, {"is_correct": False}, {"finish_reason": "length"}]
    rows = pairs(metadata=list(map(write, about)))
    assert texts(prepared([rows]).train) == ["ask 0 say 0</s>", "ask 3 say 3</s>"]
    assert len(prepared([rows], ignore_field=["metadata.is_correct", "finish_reason"]).train) == 6


@pytest.mark.parametrize("condition", ["verdikt=wrong", "verdict=wrnog"])
def test_a_condition_that_leaves_out_no_row_is_refused(condition):
    rows = pairs(verdict=["right", "wrong"])
    name, value = condition.split("=")
    with pytest.raises(InputError, match=f"{condition} leaves out nothing, as no row's {name} is {value}"):
        prepared([rows], ignore_field=[condition])


def test_a_condition_need_not_be_met_in_every_source():
    rows = pairs(prompt=["new"], verdict=["right", "wrong"])
    assert len(prepared([pairs(), rows], ignore_field=["verdict=Wrong"]).train) == 9
    assert len(examples(pairs(), ignore_field=["verdict=wrong"])) == 6


def test_validation_rows_number_their_choices_as_the_training_rows_do(tmp_path):
    held_out = save_rows(tmp_path / "val.jsonl", pairs(prompt=["new"], choices=[["a", "b", "c"]], response=[1]))
    for first in (0, 1):
        rows = pairs(choices=[["a", "b", "c"]], response=[first, first + 2])
        assert texts(prepared([rows], val_data=held_out).val)[0].startswith(f"new ({first}) a")


def test_one_command_settles_a_stray_column_in_each_of_two_sources():
    sources = [pairs(**{name: ["It is on the left.", "It is on the right."]}) for name in ("hint", "clue")]
    with pytest.raises(InputError, match=r"hint holds text.*\n.*clue holds text") as stop:
        prepared(sources)
    for way in stop.value.ways.values():
        assert len(prepared(sources, **way | {"format": "auto"}).train) == 12


def test_a_column_of_names_under_system_can_be_passed_over_beside_a_chat():
    chat = {"messages": [user("Hi"), assistant("Hello")]}
    rows = [chat | {"system": name} for name in ("Linux", "Windows")]
    assert examples(rows, ignore_field=["system"]) == examples([chat] * 2)


def solved(solution):
    return {"problem": "2+2?", "solution": solution, "messages": [user("2+2?"), assistant("4")]}


def test_a_pair_that_only_repeats_the_chat_beside_it_needs_no_flag():
    assert [example.kind for example in examples([solved("4")] * 2)] == ["chat"] * 2


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("usual", "late", "cause"),
    [
        (solved("4"), [solved("5")], "solution"),
        ({"text": "a"}, [{"text": "a", "prompt": "q", "response": "a"}] * 150, "--data file of its own"),
        ({"text": "a"}, [{"text": "a", "label": 1}], "a prompt for label"),
        ({"question": "q", "answer": "a"}, [{"question": "q", "answer": "a", "solution": "s"}] * 150, "2 ways"),
        ({"src": "q", "dst": "a"}, [{"user": "q", "bot": "a"}] * 150, "--data file of its own"),
    ],
)
def test_rows_far_down_that_change_the_layout_stop_the_run_as_they_do_at_the_top(usual, late, cause, order):
    rows = ([usual] * 110 + late)[::order]
    with pytest.raises(InputError, match=f"{cause}|--data file of its own"):
        prepared([rows], on_bad_row="skip" if order == 1 else "error")


def test_a_source_whose_later_rows_have_the_named_columns_is_not_read_without_them(tmp_path):
    late = save_rows(tmp_path / "late.jsonl", pairs() * 20 + pairs(mood=["calm"]))
    prepared(late)  # what is cached from this must not serve the next
    with pytest.raises(InputError, match="line 121 has mood"):
        prepared([pairs(mood=["glad"]), late], prompt_template="{mood:?} {prompt}", response_column="response")


@pytest.mark.parametrize("wrap", [lambda found: found, lambda found: [found | {"kind": "count"}]])
def test_fields_that_are_taken_from_a_text_stop_the_run_and_can_be_its_reply(wrap):
    rows = [{"text": f"Für {n} people", "found": wrap({"people": f"Für {n}"})} for n in range(6)]
    with pytest.raises(InputError, match="a prompt for found") as stop:
        prepared([rows])
    way = {name: value for name, value in stop.value.ways["To train the model to give found"].items() if value}
    expected = [f"{row['text']} {json.dumps(row['found'], ensure_ascii=False)}</s>" for row in rows]
    assert texts(prepared([rows], **way).train) == expected
    assert len(prepared([[row | {"found": {"site": f"host{n}"}} for n, row in enumerate(rows)]]).train) == 6


def test_an_instruction_and_a_question_can_be_joined():
    with pytest.raises(InputError, match=r"--prompt-template '{(instruction} {question|question} {instruction)}'"):
        prepared([[{"instruction": "In German.", "question": "Why?", "answer": "Darum."}]])


def test_a_column_that_joins_a_preferences_prompt_displaces_no_other():
    asked = {"instruction": "Plural?", "input": "ox", "chosen": "oxen", "rejected": "oxes"}
    rows = [asked | {"hint": "It is an old word."}, asked | {"hint": "It does not end in s."}]
    with pytest.raises(InputError, match="hint holds text") as stop:
        examples(rows)
    first, _ = examples(rows, **stop.value.ways["To put hint into the prompt"] | {"format": "auto"})
    assert first.prompt == first.rejected.prompt == "It is an old word. Plural? ox"
