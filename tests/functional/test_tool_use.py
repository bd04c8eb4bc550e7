"""Tool scores and the chat with tools, through the commands. A tiny model cannot call, so its replies are scripted."""

import functools
import io
import json
import re
import sys

import pytest

from tests import runs, tiny
from tests.chats import CHATML, TOOLS, assistant, call, result, user
from tests.processes import sftlib

TOOL_CHATS = [
    [user("Oslo?"), assistant("", tool_calls=[call("Oslo")]), result("Rain"), assistant("Wet.")],
    [user("Brno?"), assistant("", tool_calls=[call("Brno")])],
    [user("Thanks"), assistant("Welcome.")],
]


def written(city, name="get_weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


REPLIES = {"Oslo?": written("Oslo"), "Rain": "Wet.", "Brno?": written("Bern"), "Thanks": written("Oslo", "other")}


def script_the_model(typed=""):
    """The reply goes by the last of the known words in the prompt."""
    from sftlib.generation.decoders import Reply
    from sftlib.generation.generator import Generator

    def reply(encoder, ids):
        prompt = encoder.tokenizer.decode(ids)
        print(json.dumps({"prompt": prompt}), file=sys.stderr)
        text = REPLIES[max(REPLIES, key=prompt.rfind)]
        return [*encoder.tokenizer.encode(text, add_special_tokens=False), encoder.stop_token_ids[0]]

    Generator.answers = lambda generator, questions, limit: [
        Reply(ids, limit, (), reply(generator.encoder, ids)) for (ids,) in questions
    ]
    Generator.draw = lambda self, ids, *_: reply(self.encoder, ids)
    sys.stdin = io.StringIO(typed)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    template = CHATML.replace("<|im_end|>", "</s>")
    tiny.save_model(folder / "model", chat_template=template, max_position_embeddings=2048)
    tiny.save_rows(folder / "chats.jsonl", [{"messages": messages, "tools": TOOLS} for messages in TOOL_CHATS])
    (folder / "tools.json").write_text(json.dumps(TOOLS))
    return folder


def test_every_turn_that_calls_is_scored_and_the_best_step_goes_by_the_calls(folder, tmp_path):
    data = ["--data", folder / "chats.jsonl", "--val-data", folder / "chats.jsonl", "--tools-as-text"]
    outcome = sftlib("train", "--model", folder / "model", *data, "--ckpt-folder", tmp_path, before=script_the_model)
    row = runs.metrics(tmp_path, "val_loss")[-1]
    assert [row[key] for key in ("questions", "tool_decision", "tool_name", "tool_call")] == [4, 75, 100, 50]
    assert "Best by tool call" in outcome.succeeded().out
    answers = [json.loads(line) for line in (tmp_path / "answers/step-000001.jsonl").read_text().splitlines()]
    assert [answer["id"] for answer in answers] == ["1#2", "1", "2", "3"]
    assert answers[2]["calls"] == [{"name": "get_weather", "arguments": {"city": "Bern"}}]
    scored = json.loads(sftlib("evaluate", "--model", tmp_path, "--json", before=script_the_model).succeeded().out)
    assert (scored["tool_decision"], scored["tool_call"]) == (75, 50)
    both = ["evaluate", f"--model={folder / 'model'}", f"--model={tmp_path}"]
    sftlib(*both).refused(f"--model {folder / 'model'} cannot take the rows", "--tools-as-text")
    sftlib(*both, "--tools-as-text", before=script_the_model).succeeded()


def test_needless_calls_are_scored_where_no_reference_calls(folder, tmp_path):
    chats = [[user("Thanks"), assistant("Welcome.")], [user("Rain"), assistant("Wet.")]]
    tiny.save_rows(tmp_path / "no-calls.jsonl", [{"messages": messages, "tools": TOOLS} for messages in chats])
    flags = ["--model", folder / "model", "--data", tmp_path / "no-calls.jsonl", "--tools-as-text", "--json"]
    scored = json.loads(sftlib("evaluate", *flags, before=script_the_model).succeeded().out)
    assert scored["tool_decision"] == 50
    assert "tool_call" not in scored


def test_a_call_that_carries_no_loss_still_has_room_and_a_file_of_predictions_warns_of_it(folder, tmp_path):
    chats = tmp_path / "chats.jsonl"
    tiny.save_rows(chats, [{"messages": TOOL_CHATS[0], "tools": TOOLS}])
    flags = ["--data", chats, "--tools-as-text", "--train-on", "last", "--save-predictions", tmp_path / "made.json"]
    outcome = sftlib("evaluate", "--model", folder / "model", *flags, before=script_the_model).succeeded()
    assert int(re.search(r"up to (\d+) tokens", outcome.out + outcome.err)[1]) > len(written("Oslo"))
    scored = sftlib("evaluate", "--data", chats, "--predictions", tmp_path / "made.json").succeeded()
    assert "its tool calls need a chat template" in scored.err


@pytest.mark.parametrize("as_flag", [True, False])
def test_a_chat_takes_tools_and_their_results(as_flag, folder):
    flags = ["--tools", folder / "tools.json"] if as_flag else []
    typed = (
        "" if as_flag else f"/tools {folder / 'tools.json'}\n"
    ) + "/result early\n/results 7\nOslo?\n/result Rain\n"
    before = functools.partial(script_the_model, typed)
    outcome = sftlib("generate", "--model", folder / "model", "--tools-as-text", "--json", *flags, before=before)
    assert [json.loads(line)["text"] for line in outcome.succeeded().out.splitlines()] == [written("Oslo"), "Wet."]
    assert "none is waiting" in outcome.err and "what get_weather returns" in outcome.err

    # The second prompt is the one that training gives the same conversation.
    last = json.loads([line for line in outcome.err.splitlines() if line.startswith("{")][-1])["prompt"]
    data = ["--data", folder / "chats.jsonl", "--tools-as-text", "--json"]
    trained = json.loads(sftlib("data", "--model", folder / "model", *data).succeeded().out.splitlines()[0])
    assert tiny.tokenizer().decode(trained["sequences"][-1]["input_ids"]) == f"{last}Wet.</s>"


def test_tools_that_the_template_would_leave_out_are_refused(folder):
    flags = ["--model", folder / "model", "--tools", folder / "tools.json", "--prompt", "Oslo?"]
    sftlib("generate", *flags).refused("no place for tools; pass --tools-as-text")
