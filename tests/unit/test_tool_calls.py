"""Calls are read back from each stock template's own syntax, or refused. Run with -s to see the counts."""

import collections
import json
import random

import pytest

from sftlib.data.encoding.call_syntax import MALFORMED, Unreadable, same_calls
from sftlib.data.example import BadRow
from sftlib.errors import InputError
from sftlib.evaluation.evaluator import expected_calls
from sftlib.evaluation.scores import Prediction, totals
from tests import chats
from tests.chats import CHATML, assistant, chat, user

NAMES = sorted(path.stem for path in chats.TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
TEXTS = ["Oslo", "5", "true", "two words", "a, b", "1mo", "Tromsø 港", "{x}", "a\nb", "it's", 'say "hi"', "C:\\new", ""]
OTHERS = [0, -3, 2.5, True, False, [1, 2], ["a", "b"], {"deep": {"list": [1, "x, y"]}}]


def tool(name, arguments):
    kinds = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
    properties = {key: {"type": kinds[type(value)], "description": "An argument"} for key, value in arguments.items()}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


def random_chat(draw):
    calls = []
    for name in draw.sample(["get_tide", "stock.price", "find-port"], draw.choice([1, 1, 2])):
        keys = sorted(draw.sample(["city", "n_days", "unit2"], draw.randint(0, 3)))
        calls.append({"name": name, "arguments": {key: draw.choice(TEXTS + OTHERS) for key in keys}})
    made = [{"id": f"abcdefgh{n}", "type": "function", "function": call} for n, call in enumerate(calls)]
    reply = assistant(draw.choice(["", "", "One moment."]), tool_calls=made)
    return chat(user("Well?"), reply, tools=tuple(tool(**call) for call in calls)), calls


def test_every_stock_template_is_read_rightly_or_refused():
    outcomes = collections.defaultdict(list)
    read = left_out = 0
    for name in NAMES:
        try:
            encoder = chats.encoder(name)
            chats.encode(
                encoder, chat(user("Well?"), assistant("", tool_calls=[chats.call("Oslo")]), tools=chats.TOOLS)
            )
        except (InputError, BadRow):
            continue  # it writes no calls
        try:
            syntax = encoder.call_syntax
        except Unreadable:
            outcomes["refused"].append(name)
            continue
        outcomes["read"].append(name)
        (plain,) = encoder.eval_prompts([chat(user("Well?"), assistant("It is (mostly) {fine}."))])
        assert syntax.calls(plain.references[0]) == [], name
        draw = random.Random(name)
        for example, calls in (random_chat(draw) for _ in range(12)):
            (prompt,) = encoder.eval_prompts([example])
            if prompt is None:  # such as two calls, under a template for one
                continue
            ((expected,), warning) = expected_calls([prompt], encoder)
            if expected is None:
                assert warning
                left_out += 1
                continue
            read += 1
            assert json.dumps(expected, sort_keys=True) == json.dumps(calls, sort_keys=True), (name, prompt.references)
            cut_short = syntax.calls(prompt.references[0].removesuffix("One moment.").rstrip()[:-1], prompt.tools)
            assert not same_calls(cut_short, calls), (name, prompt.references)
    print({outcome: len(names) for outcome, names in outcomes.items()}, outcomes["refused"], read, left_out)
    assert len(outcomes["read"]) > 60 and not outcomes["refused"]
    assert left_out < read / 20


@pytest.mark.parametrize(
    ("output", "calls"),
    [
        ('<tool_call>{"name":"f","arguments":{"a":1}}</tool_call>', [{"name": "f", "arguments": {"a": 1}}]),
        (
            'So:\n<tool_call>\n{\n "name": "f",\n "arguments": {}\n}\n</tool_call>\nDone',
            [{"name": "f", "arguments": {}}],
        ),
        ('<tool_call>\n{"name": "f", "arguments": {"a": True}}\n</tool_call>', [MALFORMED]),
        ('<tool_call>\n{"name": "f", "arguments": {"a": "b\n</tool_call>', [MALFORMED]),
        ("<tool_call>f(a=1)</tool_call>", [MALFORMED]),
        ('I would call {"name": "f"}.', []),
    ],
)
def test_a_models_own_spacing_is_read_and_broken_syntax_is_not(output, calls):
    assert chats.encoder(CHATML, tools_as_text=True).call_syntax.calls(output) == calls


def test_calls_are_equal_as_json():
    def call(**arguments):
        return {"name": "f", "arguments": arguments}

    assert same_calls([call(a=1.0, b=[2]), call()], [call(), call(b=[2], a=1)])
    assert not any(same_calls([call(a=1)], [other]) for other in (call(a=True), call(a="1"), call(a=1, b=None)))
    assert not same_calls([call(), call()], [call()])


def test_the_scores_count_decisions_names_and_whole_calls():
    price = {"name": "price", "arguments": {"ticker": "BAC"}}

    def answer(expected, calls, output="said"):
        fields = {"id": "", "kind": "chat", "prompt": "", "references": ("said",) if not expected else ("call",)}
        return Prediction(**fields, output=output, expected_calls=expected, calls=calls)

    scores = totals(
        [
            answer([price], [price]),
            answer([price], [price | {"arguments": {"ticker": "BA"}}]),
            answer([price], [MALFORMED]),
            answer([price], []),
            answer([], []),
            answer([], [price]),
        ]
    )
    assert scores["tool_decision"] == pytest.approx(400 / 6)
    assert (scores["tool_name"], scores["tool_call"], scores["chrf"]) == (50, 25, 100)
