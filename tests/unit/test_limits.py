"""Input past a limit is refused with its place and the limit, and what is under one is still right."""

import contextlib
import gzip
import json
import zipfile

import numpy as np
import openpyxl
import pytest

from sftlib.cli.config_file import read_config
from sftlib.data.corpus.prepare import prepare
from sftlib.data.encoding import limits, tokens
from sftlib.data.encoding.turns import trained_turns, write_turns
from sftlib.data.example import BadRow, Example
from sftlib.data.readers import rows as row_limits
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings
from tests import chats
from tests.chats import CHATML, assistant, chat, encode, encoder, user
from tests.prepared import prepared

NUMBERED = CHATML.replace("{{ m.role }}", "{{ m.role }}{{ loop.index if m.role == 'user' }}")
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def long_chat(exchanges, words="Hi"):
    return chat(*(turn for n in range(exchanges) for turn in (user(f"{words} {n}"), assistant(f"Hello {n}"))))


def test_an_example_past_the_limit_is_a_bad_row():
    rows = [{"prompt": "Hi", "response": "A"}, {"prompt": "a" * limits.MAX_CHARACTERS, "response": "B"}]
    with pytest.raises(InputError, match=r"row 2: the example has 10,000,001 characters, over the limit of 10,000,000"):
        prepared(rows)


@pytest.mark.parametrize("overlong", ["skip", "truncate", "windows"])
def test_a_text_that_is_tokenized_in_pieces_gives_what_it_gives_whole(overlong, monkeypatch):
    passage = " ".join(f"word{n}" for n in range(2000))
    examples = [
        Example(kind="squad", passage=passage, prompt="Which?", response="word1500", references=("word1500",)),
        Example(kind="text", response=passage),
    ]
    whole = encoder(max_length=200, overlong=overlong).encode(examples)
    monkeypatch.setattr(tokens, "_PIECE", 10)
    enc = encoder(max_length=200, overlong=overlong)
    lengths = []
    tokenize = enc._tokens.encode_exactly
    monkeypatch.setattr(enc._tokens, "encode_exactly", lambda texts: lengths.extend(map(len, texts)) or tokenize(texts))
    for pieced, expected in zip(enc.encode(examples), whole, strict=True):
        assert pieced.length == expected.length
        np.testing.assert_equal(pieced.sequences, expected.sequences)
    assert sum(length >= len(passage) / 4 for length in lengths) == (overlong == "windows")  # a text that trains whole


@pytest.mark.parametrize("template", [CHATML, NUMBERED, "qwen3", "llama3", "gemma3"])
def test_each_turn_of_a_long_chat_follows_the_prompt_that_inference_gives(template):
    enc, example = encoder(template), long_chat(12)
    contexts = [context for context, _ in chats.spans(encode(enc, example))]
    assert contexts == [
        enc.tokenizer.apply_chat_template(list(example.messages[:end]), add_generation_prompt=True, return_dict=False)
        for end in range(1, 24, 2)
    ]


def test_every_stock_template_writes_a_long_chat_as_it_does_turn_by_turn():
    asked = [user("Weather?"), assistant("", tool_calls=[chats.call("Oslo")]), chats.result("Rain"), assistant("Wet.")]
    thought = [turn | {"reasoning_content": "Hm."} if turn["role"] == "assistant" else turn for turn in asked]
    examples = [long_chat(9), chat(*asked * 5, tools=chats.TOOLS), chat(*thought[:1], *thought[1:3] * 9, thought[3])]
    compared = 0
    for path in sorted(chats.TEMPLATES.glob("*.jinja"))[::7]:
        with contextlib.suppress(InputError):  # one for images
            turns = encoder(path.stem)._turns
        for parts in (trained_turns(example, "assistant") for example in examples):
            with contextlib.suppress(BadRow):  # it has no tools, or no reasoning
                expected = list(map(turns.write, parts))
                compared += 1
                assert write_turns(turns, parts) == expected, path.stem
    assert compared > 25


def test_a_template_that_drops_the_old_turns_of_a_long_chat_is_still_caught():
    with pytest.raises(BadRow, match=r"drops the user turn \(message 1\)"):
        encode(encoder(CHATML.replace("in messages", "in messages[-20:]")), long_chat(12))


def test_a_chat_past_the_limit_of_turns_is_refused_unless_it_is_overlong_anyway():
    example = long_chat(limits.MAX_TURNS + 1)
    with pytest.raises(BadRow, match="1,001 assistant turns to train on, over the limit of 1,000"):
        encode(encoder(CHATML), example)
    assert encode(encoder(CHATML, max_length=100), example).sequences == ()
    assert len(encode(encoder(CHATML, train_on="last"), example).sequences) == 1
    with pytest.raises(BadRow, match="251 assistant turns to train on, over the limit of 250 "):
        encode(encoder(NUMBERED), long_chat(251))
    wordy = long_chat(400, "Hi " * 500)
    most = 250_000_000 // limits.characters(wordy)
    with pytest.raises(BadRow, match=f"400 assistant turns to train on, over the limit of {most} "):
        encode(encoder(CHATML, overlong="truncate"), wordy)


def test_a_template_that_loops_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.5)
    with pytest.raises(InputError, match="the chat template ran past the limit"):
        encoder(LOOPS + CHATML)
    late = "{% if messages[0].content == 'Loop' %}" + LOOPS + "{% endif %}" + CHATML
    rows = [{"prompt": prompt, "response": "A"} for prompt in ("Hi", "Loop")]
    with pytest.raises(InputError, match="row 2: the chat template ran past the limit"):
        prepare(DataSettings(rows, on_bad_row="skip"), encoder(late), 0)


def test_a_template_that_writes_too_much_is_refused():
    with pytest.raises(InputError, match="over the limit of 20,000,000"):
        encoder("{{ messages[0].role * 6000000 }}" + CHATML)


def test_a_file_that_unpacks_too_far_is_refused_and_an_ordinary_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(row_limits, "FREE_EXPANSION", 10**6)
    packed = tmp_path / "rows.jsonl.gz"
    packed.write_bytes(gzip.compress(b'{"text": "' + b"a" * 10**7 + b'"}'))
    book = openpyxl.Workbook()
    book.active.append(["text"])
    book.active.append(["A row"])
    book.save(tmp_path / "rows.xlsx")
    assert len(prepared(tmp_path / "rows.xlsx").train) == 1
    with zipfile.ZipFile(tmp_path / "rows.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", " " * 10**7)
    for path in (packed, tmp_path / "rows.xlsx"):
        with pytest.raises(InputError, match=f"{path.name} unpacks to over 200 times its size"):
            prepared(path)

    notes = " ".join(map(str, range(2000)))  # the same in every row, as a system prompt is
    lines = [json.dumps({"text": f"Row {n}", "notes": notes}) for n in range(300)]
    packed.write_bytes(gzip.compress("\n".join(lines).encode()))
    assert len(prepared(packed).train) == 300


def test_a_sheet_that_merges_too_many_cells_is_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active.merged_cells.add("A1:Z20000")
    book.save(tmp_path / "rows.xlsx")
    with pytest.raises(InputError, match="merges more cells than the limit of 500,000"):
        prepared(tmp_path / "rows.xlsx")


@pytest.mark.parametrize("repeat", ["[{}]", "{{<<: [{}]}}"])
def test_yaml_aliases_that_multiply_are_refused_and_plain_ones_work(repeat, tmp_path):
    path = tmp_path / "run.yaml"
    levels = [f"k{n}: &k{n} " + repeat.format(", ".join([f"*k{n - 1}"] * 9)) for n in range(1, 12)]
    path.write_text("\n".join(["k0: &k0 {a: 1}", *levels]))
    with pytest.raises(InputError, match=r"run.yaml, line \d+: .* limit of 100,000 values"):
        read_config(path)
    path.write_text("data: &rows [a.jsonl]\nval_data: *rows")
    assert read_config(path) == {"data": ["a.jsonl"], "val_data": ["a.jsonl"]}
