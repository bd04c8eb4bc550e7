"""Each layout of a row gives the example that it means, or names the field that is wrong."""

import contextlib
import json
import re

import datasets
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sftlib.data.example import NO_ANSWER, BadRow, Example
from sftlib.errors import InputError
from tests.reading import description, examples

USER, REPLY = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
SQUAD = {"context": "c a", "question": "q"}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}


def adapt(row, **flags):
    return examples([row], **flags)[0]


@pytest.mark.parametrize(
    ("row", "flags", "prompt"),
    [
        ({"prompt": "q", "completion": "a"}, {}, "q"),
        ({" Question ": "q", "ANSWER": "a", "source": "web"}, {}, "q"),
        ({"Source Text": "q", "target-text": "a"}, {}, "q"),
        ({"src": " q\n", "dst": "a", "text": "q a"}, {}, " q\n"),
        ({"instruction": "q", "input": "", "output": "a", "text": "q a"}, {}, "q"),
        ({"instruction": "q", "input": "i", "output": "a"}, {}, "q\n\ni"),
        ({"instruction": "q", "context": "c", "response": "a", "category": "x"}, {}, "q\n\nc"),
        ({"instruction": "q", "instances": [{"input": "i", "output": "a"}]}, {}, "q\n\ni"),
        ({"instruction": "q", "input": "i", "good": "a"}, {"response_column": "good"}, "q\n\ni"),
        ({"t": {"en": "q", "fr": "a"}}, {"prompt_column": "t.en", "response_column": "t.fr"}, "q"),
        ({"t.en": "q", "output": "a"}, {"prompt_column": "T.en"}, "q"),
        ({"src": "{q}", "n": [7], "dst": "a"}, {"prompt_template": "{{{n.0}}} {src}:"}, "{7} {q}:"),
        (SQUAD | {"answers": [{"text": "a"}]}, {"prompt_template": "{question}|{context}"}, "q|c a"),
        (SQUAD | {"answer": "a"}, {"format": "pairs", "prompt_column": "question"}, "c a\n\nq"),
        (SQUAD | {"answer": "a"}, {"prompt_column": "question", "ignore_field": ("context",)}, "q"),
        ({"question": "q", "answer": "a", "context": ""}, {}, "q"),
        ({"src": "q", "n": None, "dst": "a"}, {"prompt_template": "{n:?} {m:?} {src}"}, "q"),
        ({"src": "q", "n": None, "dst": "a"}, {"prompt_template": "{src} {n:?} {m:?}"}, "q"),
        ({"src": "q", "n": None, "dst": "a"}, {"prompt_template": "{src} {n:?} is "}, "q is "),
    ],
)
def test_pairs(row, flags, prompt):
    example = adapt(row, **flags)
    assert (example.kind, example.prompt, example.response) == ("pairs", prompt, "a")


def test_optional_fields_count_even_if_the_first_rows_lack_them():
    late = {"Instruction": "q", "Input": "i", "output": 42, "system": "s", "id": 3}
    alpaca, pairs = [{"instruction": "q", "output": "a"}] * 120, [{"prompt": "q", "response": "a"}] * 120
    assert examples([*alpaca, late])[-1] == Example(kind="pairs", id="3", system="s", prompt="q\n\ni", response="42")
    assert examples([*pairs, pairs[0] | {"context": "c d"}])[-1].prompt == "c d\n\nq"
    with pytest.raises(BadRow, match="input would be left out"):
        examples([*pairs, pairs[0] | {"input": "i"}])


@pytest.mark.parametrize(
    ("fields", "references", "start"),
    [
        ({"answers": {"text": [" a ", "c a"], "answer_start": [1, 0]}}, ("a", "c a"), 2),
        ({"answers": '[{"text": "a", "answer_start": 2}]'}, ("a",), 2),
        ({"answers": "{'text': array(['a', 'c a'], dtype=object), 'answer_start': array([2, 0])}"}, ("a", "c a"), 2),
        ({"answers": ["a"]}, ("a",), None),
        ({"answer": 1990}, ("1990",), None),
        ({"answers": {"text": [], "answer_start": []}}, (), None),
        ({"answers": [], "is_impossible": True, "plausible_answers": [{"text": "a"}]}, (), None),
    ],
)
def test_squad(fields, references, start):
    response = references[0] if references else NO_ANSWER
    assert adapt(SQUAD | fields) == Example(
        kind="squad", passage="c a", prompt="q", response=response, references=references, answer_start=start
    )


def test_every_spelling_of_a_tool_conversation_is_one_example():
    system, result = {"role": "system", "content": "s"}, {"role": "tool", "content": '{"sum": 1}'}
    calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    as_text = {"function": {"name": "add", "arguments": '{"x": 1}'}}
    parts = {"role": "user", "content": [{"type": "text", "text": "q"}]}
    share = [
        ("human", "q"),
        ("function_call", json.dumps(CALL["function"])),
        ("observation", '{"sum": 1}'),
        ("gpt", "a"),
    ]
    rows = [
        {"messages": [system, USER, calling, result, REPLY], "tools": [TOOL]},
        {"messages": [system, parts, {"role": "assistant", "tool_calls": [as_text]}, result, REPLY], "tools": [TOOL]},
        {"messages": json.dumps([system, USER, calling | {"content": None}, result, REPLY]), "tools": [TOOL]},
        {
            "messages": [
                *(system, USER, {"role": "assistant", "content": None, "function_call": as_text["function"]}),
                *({"role": "function", "content": {"sum": 1}}, REPLY),
            ],
            "functions": [TOOL["function"]],
        },
        {
            "conversations": [{"from": role, "value": text} for role, text in share],
            "system": "s",
            "tools": json.dumps([TOOL["function"]]),
        },
    ]
    for row in rows:
        assert adapt(row) == Example(kind="chat", messages=(system, USER, calling, result, REPLY), tools=(TOOL,))


def test_reasoning_and_weights_are_kept():
    parts = [{"type": "thinking", "thinking": "t"}, {"type": "text", "text": "a"}]
    turns = [USER, REPLY | {"reasoning": "t", "weight": 0}, USER, REPLY | {"content": parts, "weight": 1}]
    thought = REPLY | {"reasoning_content": "t"}
    assert adapt({"messages": turns}).messages == (USER, thought | {"weight": 0}, USER, thought)


def test_pairs_of_turns_and_histories_are_chats():
    assert adapt({"prompt": [USER, REPLY, USER], "completion": [REPLY]}).messages == (
        *(USER, REPLY | {"weight": 0}, USER, REPLY),
    )
    assert adapt({"instruction": "q", "output": "a", "history": [["q", "a"]]}).messages == (USER, REPLY, USER, REPLY)


@pytest.mark.parametrize("options", [{}, {"on_mixed_types": "use_json"}])
def test_arrow_adds_no_arguments_to_a_tool_call(options):
    calls = [CALL, {"type": "function", "function": {"name": "say", "arguments": {"text": "7"}}}]
    talks = [[USER, {"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
    dataset = datasets.Dataset.from_list([{"messages": talk} for talk in talks], **options)
    assert [list(example.messages) for example in examples(dataset)] == talks


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]},
        {"input_ids": "[5, 6, 7]", "loss_mask": "[true, false, true]"},
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
        {"input_ids": [5, 6, 7, 0], "labels": [5, -100, 7, 0], "attention_mask": [1, 1, 1, 0]},
        {"sequences": [{"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}]},
    ],
)
def test_tokens(row):
    (sequence,) = adapt(row).sequences
    assert (sequence.input_ids.tolist(), sequence.loss_mask.tolist()) == ([5, 6, 7], [False, False, True])


def test_text():
    assert adapt({"text": "a", "url": "u"}) == Example(kind="text", response="a")
    assert adapt({"body": "a"}, format="text", response_column="body") == Example(kind="text", response="a")


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"prompt": "q", "response": None}, "response is null"),
        ({"prompt": " ", "response": "a"}, "prompt is empty"),
        ({"prompt": "q", "response": float("nan")}, "response is NaN"),
        ({"prompt": "q", "response": ["a"]}, r"response is a list.*response\.0"),
        ({"prompt": "\ud83d", "response": "a"}, "prompt holds .*half of a character"),
        ({"instruction": "q", "instances": [{"output": "a"}] * 2}, "instances has 2"),
        (SQUAD | {"answers": None}, "answers is null"),
        (SQUAD | {"answers": [], "is_impossible": False}, "is_impossible is false"),
        (SQUAD | {"answers": "{'text': ['a'"}, "answers is not valid JSON"),
        ({"messages": [USER, {"role": "narrator", "content": "a"}]}, r"messages\.1\.role is 'narrator'"),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, r"messages\.0\.content\.0 .*image_url"),
        ({"messages": [USER, REPLY | {"content": None}]}, "no content and no tool_calls"),
        ({"messages": [USER, REPLY | {"weight": 0.5}]}, r"messages\.1\.weight"),
        ({"messages": [REPLY | {"function_call": {"name": "f", "arguments": "{"}}]}, "arguments is not valid JSON"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "not shifted"),
        ({"input_ids": [5, 6], "loss_mask": [1]}, "loss_mask has 1 items"),
        ({"input_ids": [5, 6.5], "loss_mask": [0, 1]}, "input_ids must be .*whole numbers"),
        ({"input_ids": [5, 6], "loss_mask": [1, 0]}, "no token"),
    ],
)
def test_a_bad_row_names_its_field(row, fault):
    with pytest.raises(BadRow, match=fault):
        adapt(row)


@pytest.mark.parametrize(
    ("columns", "flags", "advice"),
    [
        ("en fr", {}, "columns en, fr.*--prompt-column"),
        ("question answer solution", {}, "--response-column answer\n.*\n.*--response-column solution"),
        ("messages instruction output", {}, "--format chat .*\n.*\n  --format alpaca"),
        ("text summary", {}, "--prompt-column text --response-column summary\n.*\n  --ignore-field summary"),
        ("prompt response", {"format": "chat"}, "needs messages.*prompt, response"),
        ("english french", {"prompt_column": "englsh"}, "did you mean english"),
        ("english french", {"prompt_column": "english"}, "name it with --response-column"),
        ("src dst", {"prompt_template": "{src"}, "unmatched brace"),
        ("src dst", {"prompt_template": "Translate"}, "names no field"),
        ("src dst", {"prompt_column": "src", "format": "text"}, "does not apply"),
    ],
)
def test_an_unclear_layout_lists_the_columns_and_the_flag(columns, flags, advice):
    with pytest.raises(InputError, match=advice):
        adapt(dict.fromkeys(columns.split(), "x"), **flags)


def test_the_description_names_what_is_not_used():
    assert description([{"Src": "q", "dst": "a", "id": 1, "note": ""}]) == "pairs (Src, dst; not used: note)"
    assert "not used: a turn's name" in description([{"messages": [USER | {"name": "Al"}, REPLY]}])


def test_the_description_names_an_instances_input():
    row = {"instruction": "q", "instances": [{"input": "i", "output": "a"}]}
    assert description([row]) == "Alpaca (instruction, instances.0.output, instances.0.input)"


def test_the_suggested_template_reads_the_whole_row():
    row = {"prompt": "q", "input": "i", "completion": "a"}
    with pytest.raises(InputError) as refusal:
        adapt(row)
    template, column = re.search(r"--prompt-template '(.*?)' --response-column (\w+)", str(refusal.value)).groups()
    example = adapt(row, prompt_template=template, response_column=column)
    assert (example.prompt, example.response) == ("q i", "a")


def test_a_dotted_name_reaches_into_lists_and_json_text():
    row = {"instances": [{"output": "a"}, {"output": "b"}], "Meta": '{"task": "t"}'}
    flags = {"prompt_column": "meta.task", "response_column": "instances.1.output"}
    assert adapt(row, **flags) == Example(kind="pairs", prompt="t", response="b")
    with pytest.raises(BadRow, match=r"instances\.1\.output is missing"):
        examples([row, row | {"instances": [{"output": "a"}]}], **flags)


def test_a_function_is_a_format():
    def quiz(row):
        return Example(kind="pairs", prompt=row["stem"], response=row["options"][row["right"]])

    assert adapt({"stem": "q", "options": ["b", "a"], "right": 1}, format=quiz).response == "a"
    with pytest.raises(BadRow, match="options, which quiz reads, is missing"):
        adapt({"stem": "q"}, format=quiz)
    with pytest.raises(InputError, match="must return an Example"):
        adapt({"stem": "q"}, format=dict)


def returning(**fields):
    return adapt({"a": 1}, format=lambda row: Example(**fields))


def test_a_functions_example_is_read_as_the_same_row_of_a_file_is():
    turns = [{"role": "human", "content": "q"}, REPLY | {"tool_calls": [CALL]}]
    assert returning(kind="chat", messages=tuple(turns), tools=(TOOL,)) == adapt({"messages": turns, "tools": [TOOL]})
    assert returning(kind="squad", passage="c a", prompt="q", response="a").references == ("a",)
    assert returning(kind="squad", passage="c", prompt="q", response=NO_ANSWER).references == ()
    (sequence,) = returning(kind="tokens", sequences=({"input_ids": [5, 6], "loss_mask": [0, 1]},)).sequences
    assert (sequence.input_ids.tolist(), sequence.loss_mask.tolist()) == ([5, 6], [False, True])


@pytest.mark.parametrize(
    ("fields", "error", "fault"),
    [
        ({"kind": "pairs", "passage": "c", "prompt": "q", "response": "a"}, InputError, "sets passage"),
        ({"kind": "text", "prompt": "q", "response": "a"}, InputError, "sets prompt"),
        ({"kind": "chat", "system": "s", "messages": (USER, REPLY)}, InputError, "sets system"),
        ({"kind": "chat", "messages": (USER | {"role": "usr"}, REPLY)}, BadRow, r"messages\.0\.role is 'usr'"),
        ({"kind": "pairs", "response": "a"}, BadRow, "the prompt is empty"),
        ({"kind": "pairs", "prompt": "q", "response": 7}, BadRow, "the response is 7, not text"),
        ({"kind": "tokens", "sequences": ([1, 2, 3],)}, BadRow, r"sequences\.0"),
    ],
)
def test_nothing_in_a_functions_example_is_lost_or_taken_on_trust(fields, error, fault):
    with pytest.raises(error, match=fault):
        returning(**fields)


KEYS = st.sampled_from("role from content value text type name function arguments tool_calls weight input_ids".split())  # noqa: SIM905
LEAVES = st.sampled_from([None, True, 0, -1, 2**70, 0.5, float("inf"), "", "a", "[", "{}", "assistant", "tool", "text"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=8)


@settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(value=VALUES)
def test_no_value_gets_past_an_adapter_as_a_crash(value):
    turns = [{"role": role, "content": "a", key: value} for role in ("assistant", "tool", "function_call") for key in
             ("role", "content", "tool_calls", "weight", "reasoning", "name")]  # fmt: skip
    rows = [SQUAD | {"answers": value}, {"prompt": value, "response": "a"}, {"instruction": "q", "instances": value}]
    rows += [{"messages": value}, {"messages": [REPLY], "tools": value}, {"src": "q", "dst": "a", "history": value}]
    rows += [{"input_ids": value, "labels": value}, {"sequences": value}, *({"messages": [turn]} for turn in turns)]
    for row in rows:
        with contextlib.suppress(BadRow):
            adapt(row)


def test_a_functions_none_or_lone_value_is_read_as_it_was_meant():
    assert returning(kind="text", response="t", prompt=None) == Example(kind="text", response="t")
    asked = {"kind": "squad", "passage": "in 1912", "prompt": "when?", "response": "1912"}
    assert [returning(**asked, references=given).references for given in (None, 1912)] == [("1912",)] * 2
    with pytest.raises(InputError, match="whose kind is one of"):
        returning(kind=["text"], response="t")
