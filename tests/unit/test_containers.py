"""A file gives the rows that were written to it, however it was saved."""

import csv
import datetime
import gzip
import io
import json
import re
import tracemalloc
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sftlib.data.example import BadRow
from sftlib.data.readers.rows import MAX_NESTING, MAX_ROW_SIZE
from sftlib.data.readers.sources import open_source
from sftlib.errors import InputError
from tests.reading import reader_of

PAIRS = [("Café, please?", 'Oui — "bien" sûr'), ("Two\nlines; a\ttab", "007"), ("Namibia", "NA"), ("Version?", "1.10")]


def read(path, **flags):
    """Each row's pair, or its place and fault."""
    results = []
    for _, place, example, _ in reader_of(path, **flags).read():
        is_bad = isinstance(example, BadRow)
        results.append(
            f"{place.removeprefix(f'{path}, ')}: {example}" if is_bad else (example.prompt, example.response)
        )
    return results


def notes(path, **flags):
    reader = reader_of(path, **flags)
    list(reader.read())
    return " ".join(reader.source.notes)


def readings(path):
    """The one reading of a file, or each of those that a stop for its encoding offers."""
    try:
        return [read(path)]
    except InputError as stop:
        assert "give its --encoding" in str(stop) and len(stop.ways) > 1
        return [read(path, **way) for way in stop.ways.values()]


def save(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def dicts(pairs):
    return [{"prompt": prompt, "response": response} for prompt, response in pairs]


def jsonl(pairs=PAIRS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in dicts(pairs))


def table(pairs=PAIRS, header=("prompt", "response"), **dialect):
    # The writer quotes a carriage return only if its own line end has one.
    lines = []
    for row in [header, *pairs]:
        csv.writer(buffer := io.StringIO(), **dialect).writerow(row)
        lines.append(buffer.getvalue()[:-2] + "\n")
    return "".join(lines)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def to_bytes(book):
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def xlsx(pairs=PAIRS):
    book = workbook(data=[("prompt", "response"), *pairs])
    for row in book.active:
        for cell in row:
            cell.data_type = "s"  # or text that starts with = is stored as a formula
    return to_bytes(book)


def parquet(pairs=PAIRS):
    pq.write_table(pa.Table.from_pylist(dicts(pairs)), buffer := io.BytesIO())
    return buffer.getvalue()


TEXT_WRITERS = {
    "a.jsonl": jsonl,
    "a.json": lambda pairs=PAIRS: json.dumps(dicts(pairs), indent=1, ensure_ascii=False),
    "wrapped.json": lambda pairs=PAIRS: json.dumps({"version": 1, "data": dicts(pairs)}),
    "indented.jsonl": lambda pairs=PAIRS: "\n".join(json.dumps(row, indent=1) for row in dicts(pairs)),
    "pandas.json": lambda pairs=PAIRS: json.dumps(
        {name: {str(n): pair[at] for n, pair in enumerate(pairs)} for at, name in enumerate(["prompt", "response"])}
    ),
    "a.csv": table,
    "semicolons.csv": lambda pairs=PAIRS: table(pairs, delimiter=";"),
    "a.tsv": lambda pairs=PAIRS: table(pairs, delimiter="\t"),
    "quoted.tsv": lambda pairs=PAIRS: table(pairs, delimiter="\t", quoting=csv.QUOTE_ALL),
}
WRITERS = TEXT_WRITERS | {"a.xlsx": xlsx, "a.parquet": parquet}
SAVES = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: f"\n\n{text}\n  \n\n",
    "no last line end": lambda text: text.rstrip("\n"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("name", TEXT_WRITERS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, name):
    for way, change in SAVES.items():
        assert read(save(tmp_path, name, change(TEXT_WRITERS[name]()))) == PAIRS, way
    assert PAIRS in readings(save(tmp_path, name, TEXT_WRITERS[name]().encode("cp1252")))


@pytest.mark.parametrize("name", WRITERS)
def test_the_extension_may_be_wrong(tmp_path, name):
    for wrong in ("b.json", "b.JSONL", "b.csv", "b.tsv", "b.xlsx", "b.parquet", "b.csv.gz", "b"):
        assert read(save(tmp_path, wrong, WRITERS[name]())) == PAIRS, wrong


AWKWARD = st.sampled_from([*'""\',;|\t\n\r \\{}[]\0\x1a\x85\u2028\ufeff', "\r\n", "NA", "007", "=1", "input", "a"])
TEXTS = st.lists(AWKWARD | st.characters(codec="utf-8"), min_size=1, max_size=8).map("".join).filter(str.strip)
SEEDED = settings(derandomize=True, max_examples=50, deadline=None, suppress_health_check=list(HealthCheck))


@SEEDED
@given(pairs=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=5))
def test_any_text_survives_every_container(tmp_path, pairs):
    for name, write in WRITERS.items():
        if name == "a.xlsx" and re.search("[\0-\x08\x0b-\x1f\ufffe\uffff]", "".join(map("".join, pairs))):
            continue  # XML cannot hold these
        path = save(tmp_path, name, write(pairs))
        # A quoted cell that itself holds whole rows of a TSV has two readings, and the one taken is reported.
        assert read(path) == pairs or (name == "a.tsv" and "text or markup" in notes(path)), name


def test_a_tsv_of_joined_cells_keeps_its_quotes_and_its_rows(tmp_path):
    pairs = [('"All can help.', "Tous"), ("plain", "simple"), ('So he said."', "Dit-il"), ('"Yes" he said', '"Oui"')]
    for count in (1, 3, 4):
        text = "src\tdst\n" + "".join(f"{src}\t{dst}\n" for src, dst in pairs[:count])
        assert read(save(tmp_path, "a.tsv", text)) == pairs[:count]


def test_tab_indented_code_in_a_quoted_tsv_is_one_cell(tmp_path):
    pairs = [("Write f", "def f():\n\treturn 1")]
    assert read(save(tmp_path, "a.tsv", table(pairs, delimiter="\t"))) == pairs


def test_quotes_that_could_be_text_or_markup_are_reported(tmp_path):
    kept, removed = save(tmp_path, "a.tsv", 'src\tdst\n"Hi"\tx\n'), save(tmp_path, "b.tsv", 'src\tdst\n"Hi, you"\tx\n')
    assert read(kept) == [('"Hi"', "x")] and "line 2" in notes(kept) and "kept" in notes(kept)
    assert read(removed) == [("Hi, you", "x")] and "removed" in notes(removed)


@pytest.mark.parametrize("above", ["Report\n\n", "Report,\n,\n", "Author,Finance\nDate,May\n\n", "By:,me\n", "# a\n"])
@pytest.mark.parametrize("header", [("prompt", "response"), (" Prompt", "RESPONSE ")])
def test_a_title_above_the_header_is_passed_over_and_reported(tmp_path, above, header):
    path = save(tmp_path, "a.csv", above + table(header=header))
    assert read(path) == PAIRS
    assert "passed over" in notes(path)


@pytest.mark.parametrize(
    "text",
    [
        "word;opposite\nup;down\ninput;output\n",
        "sep=;\nword;opposite\nup;down\ninput;output\n",
        "Opposites, by me\n\nWord ; Opposite\nup; down\ninput; output\n",
        ",word,opposite\n0,up,down\n1,input,output\n",
        "word,opposite,\nup,down,\n,,\ninput,output,\n",
    ],
)
def test_a_header_of_unusual_names_is_found(tmp_path, text):
    path = save(tmp_path, "a.csv", text)
    assert read(path, prompt_column="word", response_column="opposite") == [("up", "down"), ("input", "output")]


def test_one_column_of_text_keeps_its_commas(tmp_path):
    path = save(tmp_path, "a.csv", 'text\nOne, two\nThree, four\nSay "five"\n')
    assert [text for _, text in read(path)] == ["One, two", "Three, four", 'Say "five"']
    path = save(tmp_path, "b.csv", table([("a, b",), ('c "d"',), ("e\nf",), ("g",)], ("text",)))
    assert [text for _, text in read(path)] == ["a, b", 'c "d"', "e\nf", "g"]
    path = save(tmp_path, "c.csv", table([("a, b",), ("c, d",), ("g",)], ("text",)))
    assert [text for _, text in read(path)] == ["a, b", "c, d", "g"]


def test_json_numbers_keep_their_spelling(tmp_path):
    lines = [f'{{"input": "q", "output": {value}}}\n' for value in ('"a"', "42", "1.10", "1e3", "true")]
    assert [text for _, text in read(save(tmp_path, "a.jsonl", "".join(lines)))] == ["a", "42", "1.10", "1e3", "true"]


def test_broken_json_lines_are_bad_rows_at_their_own_lines(tmp_path):
    good = b'{"prompt": "\xc3\xa9", "response": "b"}\n'
    bad = [b'{"prompt": "a", "resp\n', b"[1]\n", b'{"prompt": "a", "prompt": "b"}\n', good.replace(b"\xc3", b"")]
    rows = read(save(tmp_path, "a.jsonl", bad[0] + good + b"\n" + b"".join(bad[1:]) + good))
    assert rows[1] == rows[5] == ("é", "b")
    faults = ["line 1: .*not valid JSON", "line 4: .*a list", "line 5: .*prompt twice", "line 6: .*prompt.*0xA9"]
    assert all(re.match(fault, row) for fault, row in zip(faults, [rows[0], *rows[2:5]], strict=True))


def test_broken_csv_rows_take_no_others_with_them(tmp_path):
    rows = read(save(tmp_path, "a.csv", 'prompt,response\n"a\nb",c\nd,e,f\n"g,h\ni,j\nk\nprompt,response\nl,m\n'))
    assert [row for row in rows if isinstance(row, tuple)] == [("a\nb", "c"), ("i", "j"), ("l", "m")]
    assert [row[:6] for row in rows if isinstance(row, str)] == ["line 4", "line 5", "line 7", "line 8"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '[\n{"a": 1},\n{"a": 2}\n{"a": 3}]', "line 4: .*not valid JSON"),
        ("a.json", '[\n{"a": 1},\n', "ends too early"),
        ("a.json", "[{'prompt': 'a'}]", "double quotes"),
        ("a.json", '{"train": [{"a": 1}], "test": [{"a": 2}]}', "under train, test"),
        ("a.csv", "prompt,response,Prompt\na,b,c\n", "two columns named"),
        ("a.csv", "", "empty"),
        ("a.csv", "<!DOCTYPE html><html>", "web page"),
        ("a.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl.gz", gzip.compress(jsonl().encode())[:-12], "cut short"),
        ("a.parquet", parquet()[:-9], "not a whole Parquet"),
        ("a.xlsx", xlsx()[:-40], "not a whole xlsx"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", "save it as xlsx"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(save(tmp_path, name, content))


def test_a_code_page_is_noticed_even_where_it_starts_late(tmp_path):
    path = save(tmp_path, "a.csv", table([("a" * 1000, "b")] * 1100 + [("café", "b")]).encode("cp1252"))
    assert readings(path)[0][-1] == ("café", "b")


@pytest.mark.parametrize(
    ("encoding", "pair"),
    [
        ("cp1251", ("Привет", "Здравствуйте")),
        ("shift_jis", ("港はどこですか", "橋の向こうです。")),
        ("gbk", ("港口在哪里？", "在桥的后面，磨坊旁边。")),
        ("cp1250", ("Gdzie jest przystań?", "Za mostem, koło młyna. Proszę iść prosto.")),
        ("cp866", ("Привет, где находится пристань?", "Здравствуйте, она за мостом")),
    ],
)
def test_a_code_page_is_read_where_its_words_show_it(encoding, pair, tmp_path):
    path = save(tmp_path, "a.csv", table([pair]).encode(encoding))
    assert read(path) == [pair] and "is not UTF-8 and was read as" in notes(path)


@pytest.mark.parametrize(
    ("encoding", "pair"),
    [
        ("cp1250", ("River?", "řeka")),
        ("cp1251", ("Yes?", "да")),
        ("mac-roman", ("Wo ist die Fähre?", "Sie fährt über den Fluß, gegenüber der Mühle. Schöne Grüße!")),
        ("cp1252", ("Price?", "£5")),
        ("cp1252", ("Kes?", "Tõnu õppis öösel")),
        ("cp1252", ("Colour?", "\x1b[31mcafé\x1b[0m")),
        ("cp1252", ("How much?", "½ cup")),
        ("cp1252", ("Hvor?", "På øya i Ålesund")),
        ("cp1252", ("Che cos'è?", "È un caffè")),
    ],
)
def test_a_few_accents_are_read_rightly_or_the_right_code_page_is_offered(encoding, pair, tmp_path):
    assert [pair] in readings(save(tmp_path, "a.csv", table([pair]).encode(encoding)))


def test_one_line_of_junk_is_a_bad_row_or_a_stop_and_not_another_encoding(tmp_path):
    content = b"prompt,response\n" + b"one,two\n" * 5 + b"a,\xff\xfe\x81\x90\n"
    with pytest.raises(InputError, match="give its --encoding"):
        read(save(tmp_path, "a.csv", content))
    rows = read(save(tmp_path, "a.csv", content), encoding="utf-8")
    assert rows[:5] == [("one", "two")] * 5 and re.match("line 7: .*response.*0xFF", rows[5])
    rows = read(save(tmp_path, "a.csv", content.replace(b"two", "thé".encode())))
    assert rows[:5] == [("one", "thé")] * 5 and re.match("line 7: .*response.*0xFF", rows[5])


def test_rows_past_the_limits_are_refused_and_the_rest_are_read(tmp_path):
    deep = [
        f'{{"prompt": "a", "response": "b", "x": {"[" * n}{"]" * n}}}\n' for n in (MAX_NESTING - 1, MAX_NESTING, 10**5)
    ]
    rows = read(save(tmp_path, "a.jsonl", "".join(deep) + f'{{"prompt": "{"x" * MAX_ROW_SIZE}"}}\n' + jsonl()))
    assert rows[0] == ("a", "b") and rows[4:] == PAIRS
    assert "100 levels" in rows[1] and "100 levels" in rows[2] and re.match("line 4: .*64,000,000", rows[3])


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_rows_are_streamed(tmp_path, name):
    path = save(tmp_path, name, WRITERS[name]([(f"{n:02000}", "b") for n in range(10_000)]))  # 20 MB of text
    tracemalloc.start()
    count = sum(1 for _ in open_source(path, "train").rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000 and peak < 6e6


def test_spreadsheet_cells_are_read_as_shown(tmp_path):
    cells = {
        "007": (7, "000"),
        "1.10": (1.1, "0.00"),
        "25%": (0.25, "0%"),
        "$1,234.50": (1234.5, '"$"#,##0.00'),
        "42": (42.0, "General"),
        "0.3": (0.1 + 0.2, "General"),
        "2024-03-01": (datetime.date(2024, 3, 1), "d-mmm"),
        "a\r\nb": ("a_x000D_\nb", "General"),
    }
    book = workbook(data=[("Title",), (), ("prompt", "response"), *(("q", value) for value, _ in cells.values())])
    for row, (_, style) in enumerate(cells.values(), 4):
        book.active.cell(row, 2).number_format = style
    path = save(tmp_path, "a.xlsx", to_bytes(book))
    assert [text for _, text in read(path)] == list(cells)
    assert "dates" in notes(path)


def test_a_formula_gives_its_saved_result_or_a_bad_row(tmp_path):
    rows = [
        ("prompt", "response", "other"),
        ("a", "=1+1", ""),
        ("b", "=2+2", ""),
        ("c", "#N/A", ""),
        ("d", "e", "#N/A"),
    ]
    with zipfile.ZipFile(io.BytesIO(to_bytes(workbook(data=rows)))) as old, zipfile.ZipFile(tmp_path / "a", "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"(1\+1</f>)<v ?(/>|></v>)", rb"\1<v>2</v>", old.read(name)))
    saved, unsaved, error, unused = read(tmp_path / "a")
    assert (saved, unused) == (("a", "2"), ("d", "e"))
    assert re.match("row 3: .*response.*no saved result", unsaved) and "#N/A" in error


def test_the_sheet_with_the_table_is_read_and_two_need_a_name(tmp_path):
    header = ("prompt", "response")
    path = save(tmp_path, "a.xlsx", to_bytes(workbook(notes=[("Read me",), ("first",)], data=[header, *PAIRS])))
    assert read(path) == PAIRS and "not notes" in notes(path)
    path = save(tmp_path, "b.xlsx", to_bytes(workbook(train=[header, PAIRS[0]], test=[header, PAIRS[1]])))
    with pytest.raises(InputError, match=r"b\.xlsx:train"):
        read(path)
    assert read(f"{path}:test") == [PAIRS[1]]


GERMAN = {"prompt_column": "Frage", "response_column": "Antwort"}
NUMBERED = [(f"q{n}", f"a{n}") for n in range(9)]


@pytest.mark.parametrize("above", [[], [("Export", "May", "", "")], [("Export", "2026-01-02", "by", "me")]])
def test_the_flags_find_the_header_among_titles_and_unnamed_notes(tmp_path, above):
    rows = [*above, ("Frage", "Antwort", "", ""), *((q, a, f"note {q}", f"by {a}") for q, a in NUMBERED)]
    files = {"a.xlsx": to_bytes(workbook(data=rows)), "a.csv": table(rows[1:], rows[0], delimiter=";")}
    for name, content in files.items():
        path = save(tmp_path, name, content)
        assert read(path, **GERMAN) == NUMBERED
        assert re.search("beyond the header.*first of 9 rows", notes(path, **GERMAN))


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("Frage,Antwort,,\nq0,a0,checked,Bob\nq1,a1,checked,Al\nq2,a2,no,Bob\n", 3),
        ("Export,2026-01-02\nFrage,Antwort\nq0,a0\nq1,a1\n", 2),
    ],
)
def test_unusual_names_give_their_rows_or_a_refusal_with_the_line_that_was_the_header(tmp_path, text, count):
    path = save(tmp_path, "a.csv", text)
    assert read(path, **GERMAN) == NUMBERED[:count]
    with pytest.raises(InputError, match=r"\(line \d was read as the header"):
        read(path)
    with pytest.raises(InputError, match=r"columns Frage, Antwort \(line \d was read as the header"):
        read(path, **GERMAN | {"prompt_column": "Frag"})


def test_a_title_as_wide_as_the_header_is_passed_over(tmp_path):
    assert read(save(tmp_path, "a.csv", "Export,May\n" + table())) == PAIRS


def test_a_stray_separator_is_not_taken_for_an_unnamed_column(tmp_path):
    for text in ("prompt,response,\nq,a,\nq,red, green,\n", "prompt,response,\nq,a\nq,red, green\n"):
        good, bad = read(save(tmp_path, "a.csv", text))
        assert good == ("q", "a") and "where the header has 2" in bad


def test_hidden_rows_are_left_out_and_merged_cells_are_filled(tmp_path):
    book = workbook(data=[("Title",), ("prompt", "response"), *NUMBERED[:4]])
    book.active.row_dimensions[3].hidden = book.active.row_dimensions[4].hidden = True
    book.active.merge_cells("A1:B1")
    book.active.merge_cells("B5:B6")
    hidden = [f"row {number}: left out, as it is hidden" for number in (3, 4)]
    assert read(save(tmp_path, "a.xlsx", to_bytes(book))) == [*hidden, ("q2", "a2"), ("q3", "a2")]


def test_a_spreadsheet_error_in_a_csv_is_a_bad_row(tmp_path):
    pairs = [("q", "#1"), ("q", "#N/A"), ("q", "#REF!"), ("q", "It gives #N/A")]
    first, missing, reference, last = read(save(tmp_path, "a.csv", table(pairs)))
    assert (first, last) == (pairs[0], pairs[3])
    assert re.match("line 3: .*response.*#N/A", missing) and re.match("line 4: .*response.*#REF!", reference)


def test_a_code_fence_is_named(tmp_path):
    *good, fence = read(save(tmp_path, "a.csv", f"```csv\n{table()}```\n"))
    assert good == PAIRS and "Markdown code fence" in fence


@pytest.mark.parametrize(
    ("content", "texts", "unit"),
    [
        ('\nNo, no, "no.\r\n  Two\r\n \r\n\r\nThree', ['No, no, "no.\n  Two', "Three"], "each paragraph"),
        ("One, two\nThree\n\n", ["One, two", "Three"], "each line"),
        ("id,text\n1,One\n", ["One"], ""),
    ],
)
def test_prose_is_read_by_paragraph_or_by_line(tmp_path, content, texts, unit):
    path = save(tmp_path, "a.txt", content)
    assert [text for _, text in read(path, format="text")] == texts
    assert unit in notes(path, format="text")
