"""A template's markers in the data, a row's own variables, and tools under a template that has none."""

import json

import pytest

from sftlib.data.encoding import Encoder
from sftlib.data.encoding.prompt_format import Preamble
from sftlib.data.example import BadRow, Example
from sftlib.settings.data import DataSettings
from tests import chats
from tests.chats import CHATML, TOOLS, assistant, call, chat, encode, encoder, result, system, texts, user

FAMILIES = ["qwen2_5", "llama3", "gemma3", "phi3", "deepseekv3"]
AGENT = chat(
    system("Be brief."),
    user("Weather?"),
    assistant("Let me look.", tool_calls=[call("Oslo"), call("Brno", "abcdefgh2")]),
    result("Rain"),
    result("Sun", "abcdefgh2"),
    assistant("Mixed."),
    tools=TOOLS,
)


def pair(prompt, response, **fields):
    return Example(kind="pairs", prompt=prompt, response=response, **fields)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pair_that_the_template_has_written_gives_the_ids_of_the_bare_pair(family):
    enc = encoder(family)
    history = [system("Be brief."), user("Hi"), assistant("Hello."), user("Name a prime.")]
    expected = texts(enc, chat(*history, assistant("Seven.")))[-1]
    prompt = enc.tokenizer.apply_chat_template(history, tokenize=False, add_generation_prompt=True)
    stop = expected[1].partition("Seven.")[2]
    for asked in (prompt, prompt.removeprefix("<s>")):
        for response in ("Seven.", f"Seven.{stop}", f"Seven.{stop}\n", f"Seven.{stop}\n</s>"):
            assert texts(enc, pair(asked, response)) == [expected]
            assert texts(enc, chat(user(asked), assistant(response))) == [expected]
    prompted = enc.with_preamble(Preamble(system="Saved.")).prompt_ids(pair(prompt, ""))
    assert enc.tokenizer.decode(prompted) == expected[0]


def test_the_replys_header_may_be_in_the_response():
    enc = encoder(CHATML)
    split = pair("<|im_start|>user\nHi<|im_end|>\n", "<|im_start|>assistant\nHello.<|im_end|>\n")
    trimmed = pair("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant", "Hello.<|im_end|><s>")
    assert texts(enc, split) == texts(enc, trimmed) == texts(enc, pair("Hi", "Hello."))


@pytest.mark.parametrize(
    ("example", "words"),
    [
        (pair("<|im_start|>user\nHi", "Hello."), "but not its"),
        (pair("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "Hello.", system="Be brief."), "system"),
    ],
)
def test_a_pair_that_is_half_rendered_is_refused(example, words):
    with pytest.raises(BadRow, match=words):
        encode(encoder(CHATML), example)


def test_a_rendered_pair_is_not_cut_through_its_markers():
    long = pair(f"<|im_start|>user\n{'Hi ' * 50}<|im_end|>\n<|im_start|>assistant\n", "Hello.")
    assert encode(encoder(CHATML, max_length=40, overlong="truncate"), long).sequences == ()


def test_another_familys_markers_are_refused_unless_the_style_is_plain():
    rendered = pair("[INST] Hi [/INST]", "Hello.")
    with pytest.raises(BadRow, match=r"another model's chat template, with \[INST\].*--prompt-style plain"):
        encode(encoder(CHATML), rendered)
    assert texts(encoder(CHATML, prompt_style="plain"), rendered) == [("[INST] Hi [/INST]", " Hello.</s>")]


def test_a_special_token_inside_a_turn_is_noted_and_a_final_stop_is_not():
    enc = encoder(CHATML)
    for example in (pair("What is <|im_end|>?", "A token."), chat(user("Hi"), assistant("See <|im_start|> here"))):
        (remark,) = encode(enc, example).remarks
        assert "spells the special token <|im_" in remark
    assert encode(enc, pair("Hi", "Hello.<|im_end|>")).remarks == ()


def test_a_refusal_for_a_special_token_names_it():
    with pytest.raises(BadRow, match=r"<\|im_end\|>"):
        encode(encoder(CHATML), pair("Hi", "One<|im_end|>two"))
    strips = CHATML.replace("m.content", "m.content | replace('<unused>', '')")
    with pytest.raises(BadRow, match=r"drops part of the reply.*<unused>"):
        encode(encoder(strips), pair("Hi", "One<unused>two"))


def test_a_rows_variables_win_over_the_flags_and_unread_ones_are_noted():
    enc = encoder("{{ tone }}" + CHATML, chat_template_kwargs={"tone": "dry"})
    own = pair("Hi", "Hello.", chat_template_kwargs={"tone": "warm", "speed": 2})
    assert texts(enc, own)[0][0].startswith("warm<|im_start|>")
    assert enc.tokenizer.decode(enc.prompt_ids(own)).startswith("warm<|im_start|>")
    assert texts(enc, pair("Hi", "Hello."))[0][0].startswith("dry<|im_start|>")
    assert encode(enc, own).remarks == ("the chat template never reads speed, of chat_template_kwargs",)
    with pytest.raises(BadRow, match="cannot set add_generation_prompt"):
        encode(enc, pair("Hi", "Hello.", chat_template_kwargs={"add_generation_prompt": False}))


@pytest.mark.parametrize("template", [CHATML, "gemma3", "phi3", "llama3"])
def test_where_a_template_has_no_tools_the_refusal_names_a_flag_that_works(template, tmp_path):
    with pytest.raises(BadRow, match="pass --tools-as-text"):
        encode(encoder(template), AGENT)

    enc = encoder(template, tools_as_text=True)
    (context, calls), (later, reply) = texts(enc, AGENT)
    assert all(json.dumps(tool) in context for tool in TOOLS)
    made = [json.loads(part.partition("</tool_call>")[0]) for part in calls.split("<tool_call>")[1:]]
    assert made == [{"name": "get_weather", "arguments": {"city": city}} for city in ("Oslo", "Brno")]
    assert calls.startswith("Let me look.") and reply.startswith("Mixed.")
    assert "<tool_response>\nRain\n</tool_response>\n<tool_response>\nSun\n</tool_response>" in later

    # Any program that loads the saved tokenizer writes the same, and a chat without tools is as it was.
    enc.tokenizer.save_pretrained(tmp_path)
    saved = type(enc.tokenizer).from_pretrained(tmp_path)
    history = list(AGENT.messages[:-1])
    assert saved.apply_chat_template(history, list(TOOLS), tokenize=False, add_generation_prompt=True) == later
    assert texts(Encoder(saved, DataSettings(tools_as_text=True), 100_000), AGENT) == texts(enc, AGENT)
    plain = chat(system("Be brief."), user("Hi"), assistant("Hello."))
    assert texts(enc, plain) == texts(chats.encoder(template), plain)
