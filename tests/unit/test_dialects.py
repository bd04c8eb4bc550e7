"""One conversation gives one set of ids in any provider's layout, and no field in it is dropped unseen."""

import json

import pytest

from sftlib.data.corpus.prepare import prepare
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings
from tests import chats, dialects, tiny
from tests.chats import assistant, user

SEEDS = range(40)


@pytest.fixture(scope="module")
def qwen3():
    return chats.encoder("qwen3")


def read(encoder, data, **flags):
    return prepare(DataSettings(data, **flags), encoder, 0)


def sequences(prepared):
    train = prepared.train
    return [[(ids.tolist(), mask.tolist()) for ids, mask in train.sequences(i)] for i in range(len(train))]


@pytest.mark.parametrize("write", dialects.DIALECTS, ids=lambda write: write.__name__)
def test_a_random_conversation_gives_the_same_ids_in_every_dialect(write, qwen3, tmp_path):
    conversations = [dialects.conversation(seed) for seed in SEEDS]
    path = tiny.save_rows(tmp_path / "chats.jsonl", [write(chat) for chat in conversations])
    prepared = read(qwen3, path)
    assert "not used" not in "\n".join(prepared.lines)
    assert not prepared.warnings
    found = sequences(prepared)
    assert found == sequences(read(qwen3, [dialects.chat_completions(chat) for chat in conversations]))
    for chat, example in zip(conversations, found, strict=True):
        messages, tools = dialects.for_transformers(chat)
        whole = qwen3.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        expected = whole.replace("<think>\n\n</think>\n\n", "").removesuffix("\n")
        assert qwen3.tokenizer.decode(example[-1][0]).replace("<think>\n\n</think>\n\n", "") == expected


def called(**fields):
    return {"messages": [user("Tide?"), assistant("", tool_calls=[{"name": "tide", **fields}])]}


def replied(**fields):
    return {"messages": [user("Tide?"), assistant("Low.", **fields), user("Sure?"), assistant("High.")]}


@pytest.mark.parametrize(
    ("row", "field", "danger"),
    [
        (called(payload={"port": "Brixham"}), "payload", "may hold a call's arguments"),
        (called(port="Brixham"), "port", "may hold a call's arguments"),
        (called(arguments={}, kwargs='{"port": "Brixham"}'), "kwargs", "may hold a call's arguments"),
        (replied(api_calls=[{"name": "tide"}]), "api_calls", "may hold a call's arguments"),
        (replied(compute_loss=False), "compute_loss", "may switch the loss"),
        (replied(isMasked=True), "is_masked", "may switch the loss"),
        (replied(skip=1), "skip", "may switch the loss"),
        (replied(no_grad=True), "no_grad", "may switch the loss"),
        (replied(extras={"train": False}), "extras", "may switch the loss"),
        (called(arguments={}, port="Brixham"), "port", "may hold a call's arguments"),
        (replied(function_calls='tide(port="Brixham")'), "function_calls", "may hold a call's arguments"),
        ({"messages": [user("Hi"), assistant([{"type": "text", "text": "A", "train": False}])]}, "train", "the loss"),
    ],
)
def test_an_unknown_field_that_may_change_the_meaning_stops_the_run_until_it_is_ignored(row, field, danger, qwen3):
    with pytest.raises(InputError, match=f"row 1: the field messages.1.* {danger}.*--ignore-field {field}"):
        read(qwen3, [row])
    assert len(read(qwen3, [row], ignore_field=(field,)).train) == 1


def test_other_unknown_fields_are_named_and_harmless_ones_are_not(qwen3):
    prepared = read(qwen3, [replied(language="en", toxic=False, id="m1", timestamp=5)])
    assert "not used: a turn's language, a turn's toxic)" in prepared.lines[0]
    assert sequences(prepared) == sequences(read(qwen3, [replied()]))


def test_fields_that_only_look_like_switches_keep_their_note(qwen3):
    row = replied(weight_kg=70, pii_masked=True, toxic_label=False, generation_params={"temperature": 1}, num_calls=2)
    assert sequences(read(qwen3, [row | {"instructions": ["length"]}])) == sequences(read(qwen3, [replied()]))


def test_results_follow_the_order_of_their_calls(qwen3):
    asked = [user("Both?"), assistant("", tool_calls=[chats.call("Oslo", "a"), chats.call("Rome", "b")])]
    results = [chats.result("3C", "a"), chats.result("30C", "b")]
    one, other = ([{"messages": [*asked, *order, assistant("Done")]}] for order in (results, results[::-1]))
    assert sequences(read(qwen3, one)) == sequences(read(qwen3, other))


CALL = {"name": "tide", "parameters": {"port": "Brixham"}}
BRIEF = [chats.system("Be brief."), user("Tide?")]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"preamble": "Be brief.", "message": "Tide?", "text": "Low."}, [*BRIEF, assistant("Low.")]),
        (
            {
                "chat_history": [{"role": "USER", "message": "Tide?"}, {"role": "CHATBOT", "message": "Low."}],
                "text": "Low.",
            },
            [user("Tide?"), assistant("Low.")],
        ),
        (
            {"chat_history": [], "message": "Tide?", "text": "Looking.", "tool_calls": [CALL]},
            [user("Tide?"), assistant("Looking.", tool_calls=[CALL])],
        ),
        (
            {
                "contents": [{"parts": {"text": "Tide?"}}, assistant("Low.")],
                "config": {"system_instruction": "Be brief."},
            },
            [*BRIEF, assistant("Low.")],
        ),
        ({"messages": [BRIEF[0] | {"role": "developer"}, BRIEF[1], assistant("Low.")]}, [*BRIEF, assistant("Low.")]),
        (
            {
                "messages": [
                    user("Tide?"),
                    {"from": "function_call", "value": f"<tool_call>{json.dumps(CALL)}</tool_call>"},
                ]
            },
            [user("Tide?"), assistant("", tool_calls=[CALL])],
        ),
        (
            {"passage": "It is noon.", "prompt": [user("Tide?")], "completion": [assistant("Low.")]},
            [user("It is noon.\n\nTide?"), assistant("Low.")],
        ),
    ],
)
def test_what_stands_beside_the_turns_is_read(row, messages, qwen3):
    assert sequences(read(qwen3, [row])) == sequences(read(qwen3, [{"messages": messages}]))


def test_a_field_that_first_appears_far_down_is_named_too(qwen3):
    prepared = read(qwen3, [replied()] * 150 + [replied(mood="calm")])
    assert "not used: a turn's mood)" in prepared.lines[0]


def test_a_part_that_is_not_text_is_refused_in_any_dialect(qwen3):
    for part in ({"type": "image", "source": {}}, {"inlineData": {"data": "AA"}}, {"image": {"format": "png"}}):
        with pytest.raises(InputError, match="only text can be trained on"):
            read(qwen3, [{"messages": [user([part]), assistant("A cat.")]}])


def test_coheres_first_version_and_langchains_dumps_read_as_the_plain_chat(qwen3):
    plain = sequences(read(qwen3, [{"messages": [chats.system("Be brief."), *replied()["messages"]]}]))
    history = [{"role": "USER", "message": "Tide?"}, {"role": "CHATBOT", "message": "Low."}]
    cohere = {"preamble": "Be brief.", "chat_history": history, "message": "Sure?", "text": "High."}
    said = [("System", "Be brief."), ("Human", "Tide?"), ("AI", "Low."), ("Human", "Sure?"), ("AI", "High.")]
    dumped = [
        {"lc": 1, "type": "constructor", "id": ["langchain", "schema", f"{kind}Message"], "kwargs": {"content": text}}
        for kind, text in said
    ]
    assert sequences(read(qwen3, [cohere])) == plain
    assert sequences(read(qwen3, [{"messages": json.dumps(dumped)}])) == plain
