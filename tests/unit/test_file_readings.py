"""Files and folders give the rows that their author meant, or a stop with a working command for each reading."""

import json
from pathlib import Path

import openpyxl
import pytest

from sftlib.errors import InputError
from tests import tiny
from tests.chats import CHATML
from tests.prepared import prepared, texts, tokenizer
from tests.processes import printed_commands
from tests.reading import run_here
from tests.tiny import save_rows

INPUTS = Path(__file__).parents[1] / "fixtures" / "inputs"
OLD = {"data_rules": 1}  # as a run of 0.2.0 has it


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def template(tmp_path):
    (tmp_path / "chatml.jinja").write_text(CHATML)
    return str(tmp_path / "chatml.jinja")


def trained(data, **options):
    return [text.removesuffix("</s>") for text in texts(prepared(data, **options).train)]


def printed(capsys, command):
    """The texts that a command of `sftlib data --json` trains on."""
    rows = map(json.loads, run_here(capsys, command).succeeded().out.splitlines())
    return [tokenizer().decode(row["sequences"][0]["input_ids"]).removesuffix("</s>") for row in rows]


def folder_of(path, *names):
    """A file for each name, whose one row trains as "Name? NAME"."""
    path.mkdir()
    for name in names:
        save_rows(path / f"{name}.jsonl", [{"prompt": "Name?", "response": name}])
    return path


def offered(data, **options):
    """The training and the validation replies of each reading that a stop offers."""
    with pytest.raises(InputError) as stop:
        prepared(data, **options)
    readings = []
    for way in stop.value.ways.values():
        both = prepared(**{"data": data} | options | way)
        readings.append([[text[6:-4] for text in texts(part or [])] for part in (both.train, both.val)])
    return readings


@pytest.mark.parametrize("pattern", ["", "*.jsonl"])
def test_files_of_which_only_some_name_a_split_stop_with_a_command_for_each_reading(tmp_path, model, pattern, capsys):
    folder = folder_of(tmp_path / "help desk", "billing", "dev_tools", "staff_training")
    other = folder_of(tmp_path / "more", "other") / "other.jsonl"
    stop = run_here(capsys, ["data", "--model", model, "--data", other, "--data", folder / pattern, "--json"])
    stop.refused("billing.jsonl", "staff_training.jsonl")
    assert [printed(capsys, command) for command in printed_commands(stop)] == [
        ["Name? other", "Name? billing", "Name? dev_tools", "Name? staff_training"],
        ["Name? other", "Name? staff_training"],
        ["Name? other", "Name? staff_training", "Name? billing"],
    ]


def test_each_reading_of_a_folder_keeps_its_own_validation(tmp_path):
    folder = folder_of(tmp_path / "a", "dev", "extra", "test", "train")
    everything = [["dev", "extra", "test", "train"], []]
    assert offered(folder) == [everything, [["train"], ["dev"]], [["train", "extra"], ["dev"]]]
    assert offered(folder, val_split="test") == [everything, [["train"], ["test"]], [["train", "extra"], ["test"]]]
    assert offered(folder, split="train+dev")[1][0] == ["train", "dev"]
    assert offered(folder, split="train[:1]") == [[["train"], ["dev"]]]
    assert offered(folder_of(tmp_path / "b", "data", "test")) == [[["data", "test"], []], [["data"], []]]
    alone = folder_of(tmp_path / "c", "alone")
    assert offered(alone, val_data=folder)[1] == [["alone"], ["dev"]]
    assert trained(folder, **OLD) == ["Name? train"]


def test_names_that_may_hold_a_split_by_chance_stop_and_those_that_agree_do_not(tmp_path):
    folder = folder_of(tmp_path / "a", "blood_test_faq", "dev_tools", "staff_training")
    everything = [["blood_test_faq", "dev_tools", "staff_training"], []]
    assert offered(folder) == [everything, [["staff_training"], ["dev_tools"]]]
    assert trained(folder, **OLD) == ["Name? staff_training"]
    names = ["quiz_train", "quiz_test", "sums_train", "dev-v2.0", "test-00000-of-00001-a1b2"]
    assert trained(folder_of(tmp_path / "b", *names)) == ["Name? quiz_train", "Name? sums_train"]


def test_a_file_that_only_describes_the_splits_is_named_and_not_read(tmp_path):
    folder = folder_of(tmp_path / "a", "train", "test")
    (folder / "stats.json").write_text('{"rows": 2, "name": "quiz"}')
    assert trained(folder) == ["Name? train"] and "stats.json" in "".join(prepared(folder).summary())


@pytest.mark.parametrize(("encoding", "word"), [("cp1250", "řeka"), ("cp1251", "да"), ("mac-roman", "café")])
def test_a_code_page_that_is_in_doubt_stops_with_a_command_for_each(tmp_path, model, encoding, word, capsys):
    (tmp_path / "words.csv").write_text(f"prompt,response\nWord?,{word}\n", encoding)
    stop = run_here(capsys, ["data", "--model", model, "--data", tmp_path / "words.csv", "--json"])
    stop.refused("--encoding", word)
    readings = {command[-1]: printed(capsys, command) for command in printed_commands(stop)}
    assert readings[encoding] == [f"Word? {word}"] and len(readings) > 1


def test_an_encoding_for_one_file_does_not_garble_those_in_unicode(tmp_path):
    for name, encoding in (("a", "cp1250"), ("b", "utf-8"), ("c", "utf-16")):
        (tmp_path / f"{name}.csv").write_text(f"prompt,response\n{name},řeka\n", encoding)
    assert trained(tmp_path, encoding="cp1250") == ["a řeka", "b řeka", "c řeka"]


def test_an_old_run_keeps_its_guess_at_the_code_page(tmp_path):
    (tmp_path / "words.csv").write_text("prompt,response\nriver,řeka\n", "cp1250")
    assert trained(tmp_path / "words.csv", **OLD) == ["river øeka"]


def test_a_folder_of_prose_needs_no_flag(tmp_path):
    files = {
        "a.txt": "Well, it rained.\nThen, it stopped.\n\nIt is dry.\n",
        "b.md": "# Mill\n\nBuilt in 1820.\n",
        "c.txt": "One, two\nThree, four\n",
        "d.md": "| Day | Hour |\n|---|---|\n| Mon | 9 |\n\nEnd.\n",
        "empty.txt": "",
        "README.md": "About these files\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    expected = ["Well, it rained.\nThen, it stopped.", "It is dry.", "# Mill", "Built in 1820."]
    expected += ["One, two", "Three, four", "| Day | Hour |\n|---|---|\n| Mon | 9 |", "End."]
    assert trained(tmp_path) == trained(tmp_path, format="text") == expected


def test_a_text_file_that_could_be_a_table_is_not_taken_for_prose(tmp_path):
    path = tmp_path / "words.txt"
    path.write_text("prompt\tresponse\ndog\tchien\n")
    assert trained(path) == ["dog chien"]
    path.write_text("Good day.\tBonjour.\nThank you.\tMerci.\n")
    with pytest.raises(InputError, match="has the columns"):
        trained(path)
    assert trained(path, format="text") == ["Good day.\tBonjour.", "Thank you.\tMerci."]


def test_one_table_among_much_prose_stops_and_notes_beside_a_table_do_not(tmp_path):
    folder = folder_of(tmp_path / "set", "index")
    (folder / "a.txt").write_text("Name? a")
    assert trained(folder) == ["Name? index"]
    for name in "bc":
        (folder / f"{name}.txt").write_text(f"Name? {name}")
    assert offered(folder) == [[["a", "b", "c"], []], [["index"], []]]
    assert trained(folder, **OLD) == ["Name? index"]


def sheet(path, rows, hidden=(), merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for number in hidden:
        book.active.row_dimensions[number].hidden = True
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def test_hidden_rows_are_left_out_and_counted(tmp_path):
    path = sheet(tmp_path / "a.xlsx", [("prompt", "response"), ("a", "1"), ("b", "draft"), ("c", "3")], hidden=[3])
    assert trained(path) == ["a 1", "c 3"]
    assert "1 left out" in "\n".join(prepared(path).summary())
    assert trained(path, **OLD) == ["a 1", "b draft", "c 3"]


def test_every_cell_of_a_merge_has_its_text(tmp_path):
    rows = [("Quiz",), ("instruction", "input", "output"), ("Plural?", "mouse", "mice"), ("French?", None, "souris")]
    path = sheet(tmp_path / "a.xlsx", rows, merged=["A1:C1", "B3:B4"])
    assert trained(path) == ["Plural?\n\nmouse mice", "French?\n\nmouse souris"]
    assert trained(path, **OLD) == ["Plural?\n\nmouse mice", "French? souris"]


def test_a_merged_heading_is_no_example_and_a_tall_row_is_one(tmp_path):
    rows = [("prompt", "response"), ("Part 1",), ("a", "1"), (), ("b", "2")]
    assert trained(sheet(tmp_path / "a.xlsx", rows, merged=["A2:B2", "A3:A4", "B3:B4"])) == ["a 1", "b 2"]


def test_a_heading_with_an_id_beside_it_is_no_example(tmp_path):
    rows = [("prompt", "response", "id", "by"), ("Part 1", None, 1), ("a", "1", 2), ("b", "2", "Ann")]
    assert trained(sheet(tmp_path / "a.xlsx", rows, merged=["A2:B2", "C4:D4"])) == ["a 1", "b 2"]


def test_a_table_with_no_header_gets_no_command_that_would_lose_its_first_row(tmp_path):
    (tmp_path / "a.csv").write_text("What is it?,It is a dog.\nAnd that?,A cat.\n")
    with pytest.raises(InputError, match="add a line of names") as stop:
        trained(tmp_path / "a.csv")
    assert not stop.value.ways


def test_a_spreadsheet_error_in_a_csv_is_not_trained_on(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("prompt,response,price\na,1,#REF!\n" + "b,2,3\n" * 200 + "c,#N/A,4\n")
    with pytest.raises(InputError, match="line 203: the field response is the spreadsheet error #N/A"):
        trained(path)
    assert trained(path, on_bad_row="skip") == ["a 1"] + ["b 2"] * 200
    assert trained(path, **OLD)[-1] == "c #N/A"


def chatml(*turns):
    """A chat as it reads back, which is without the template's markers."""
    roles = ("user", "assistant") * len(turns)
    return "\n".join(f"{role}\n{text}" for role, text in zip(roles, turns, strict=False))


def test_a_line_that_lists_exchanges_is_one_chat(template):
    path = INPUTS / "exchange-lists.jsonl"
    assert trained(path, chat_template=template) == [
        chatml("Which tree is by the gate?", "A walnut.", "How old is it?", "About eighty years."),
        chatml("What is in the shed?", "A cider press.", "Does it work?", "Yes."),
    ]
    assert len(trained(path, response_column="response.0.0", **OLD)) == 4


def test_a_line_that_lists_turns_is_one_chat_and_one_that_lists_rows_is_not(tmp_path, template):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert trained(save_rows(tmp_path / "a.jsonl", [turns] * 2), chat_template=template) == [chatml("Hi", "Hello")] * 2
    pages = [[{"id": n, "prompt": "N?", "response": str(n)} for n in page] for page in ((1, 2), (3,))]
    assert trained(save_rows(tmp_path / "b.jsonl", pages)) == ["N? 1", "N? 2", "N? 3"]


def test_an_object_that_is_keyed_by_id_gives_a_row_for_each_key():
    path = INPUTS / "keyed-by-id.json"
    assert trained(path) == [
        "Do swifts nest in chimneys? Sometimes.",
        "Do herons eat frogs? Yes.",
        "Do moles hibernate? No.",
    ]
    assert trained(path, prompt_column="id", response_column="answer") == ["q101 Sometimes.", "q102 Yes.", "q103 No."]
