"""Every stock template that trl ships is right or refused with a true reason. Run with -s to see the counts.

The oracle shares nothing with the encoder: it renders the real conversation with transformers, and takes each
family's stop tokens from the table below.
"""

import json
import re
from collections import Counter

import pytest
from jinja2 import TemplateError

from sftlib.data.example import BadRow
from sftlib.errors import InputError
from tests.chats import TEMPLATES, TOOLS, assistant, call, chat, encode, encoder, result, spans, system, user

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
FOR_IMAGES = {"idefics2", "idefics3", "llava_next", "smolvlm"}  # they take a list of parts, and print no plain text

# The start of a name: (stop of a reply, stop of a tool call where it differs). The longest match counts.
STOPS = {
    "": ("<|im_end|>",),
    "cohere": ("<|END_OF_TURN_TOKEN|>",),
    "deepseek": ("<｜end▁of▁sentence｜>",),
    "diffusion_gemma": ("<turn|>", "<|tool_response>"),
    "gemma": ("<end_of_turn>",),
    "gemma4": ("<turn|>", "<|tool_response>"),
    "gemma4_v2": ("<turn|>",),
    "gemma4_v6": ("<turn|>",),
    "glm": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>"),
    "inkling": ("<|content_model_end_sampling|>",),
    "laguna": ("</assistant>",),
    "llama": ("<|eot_id|>",),
    "mistral": ("</s>",),
    "muse": ("<|eot|>",),
    "olmo": ("</s>",),
    "phi3": ("<|end|>",),
    "phi4_mini": ("<|end|>",),
    "smolvlm": ("<end_of_utterance>",),
    "tinyllama": ("</s>",),
}

ASK, AGAIN = user("Weather in the north?"), user("And tomorrow?")
CALL = assistant("", tool_calls=[call("Tromsø")])
CHATS = {
    "one turn": chat(ASK, assistant("Cold.")),
    "three turns": chat(ASK, assistant("Cold."), AGAIN, assistant("<b>Mild</b>\n\né"), user("So?"), assistant("Go")),
    "system turn": chat(system("Be terse."), ASK, assistant("Cold."), AGAIN, assistant("Mild.")),
    "reasoning": chat(
        ASK, assistant("Cold.", reasoning_content="It snows."), AGAIN, assistant("Mild.", reasoning_content="A thaw.")
    ),
    "tool call": chat(ASK, CALL, result("minus nine"), assistant("Cold."), AGAIN, assistant("Mild."), tools=TOOLS),
    "text and call": chat(ASK, CALL | {"content": "One moment."}, tools=TOOLS),
    "reasoned call": chat(
        ASK, CALL | {"reasoning_content": "Look."}, result("minus nine"), assistant("Cold."), tools=TOOLS
    ),
    "two calls": chat(ASK, assistant("", tool_calls=[call("Tromsø"), call("Bodø", "abcdefgh2")]), tools=TOOLS),
    "call, no tools": chat(ASK, CALL),
}  # fmt: skip
VARIABLES = [{}, {"enable_thinking": True}, {"enable_thinking": False}]

# What a prompt may end with that a finished turn lacks, and what the finished turn then has in its place.
OPENINGS = [
    ("<think>\n", ""),
    ("<think>", ""),
    ("<think>\n", "<think>"),
    ("<think>\n\n</think>\n\n", ""),
    ("<|channel>thought\n<channel|>", ""),
    ("<|channel>thought\n", ""),
    ("", "<think>\n\n</think>\n\n"),
]


def render(tokenizer, messages, tools, variables, **options):
    def apply(messages):
        return tokenizer.apply_chat_template(messages, tools=list(tools) or None, **variables, **options)

    try:
        return apply(list(messages))
    except TypeError:  # DeepSeek V3 adds the arguments to a string
        messages = json.loads(json.dumps(messages))
        for function in (made["function"] for message in messages for made in message.get("tool_calls", ())):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return apply(messages)


def pieces(message):
    arguments = [made["function"]["arguments"]["city"] for made in message.get("tool_calls", ())]
    return [text for text in (message.get("reasoning_content"), message["content"], *arguments) if text]


def replies(example):
    return [index for index, message in enumerate(example.messages) if message["role"] == "assistant"]


def assert_right(name, tokenizer, example, variables, encoded):
    stops = STOPS[max((start for start in STOPS if name.startswith(start)), key=len)]
    for index, (context, target) in zip(replies(example), spans(encoded), strict=True):
        *history, reply = example.messages[: index + 1]
        given = (example.tools, variables)
        assert context == render(tokenizer, history, *given, add_generation_prompt=True)["input_ids"]
        prompt, text = tokenizer.decode(context), tokenizer.decode(target)
        stop = stops[-1] if reply.get("tool_calls") else stops[0]
        assert tokenizer.convert_ids_to_tokens(target[-1]) == stop
        assert sum(map(text.count, stops)) == 1
        assert all(text.count(piece) == 1 for piece in pieces(reply))
        assert all(message["content"] in prompt for message in history)
        assert all(tool["function"]["name"] in prompt for tool in example.tools)

        finished = render(tokenizer, [*history, reply], *given, tokenize=False) + stop * name.startswith("glm")
        if reply.get("reasoning_content", "") not in finished:  # asked for by the prompt, kept by no finished turn
            reasoning, text = text.split("</think>")
            assert prompt.rstrip().endswith("<think>") and reasoning.strip() == reply["reasoning_content"]
            text = text.lstrip()
        elif "reasoning_content" not in reply and prompt.rstrip().endswith(("<think>", "<|channel>thought")):
            closing = re.match(r"\s*(</think>|<channel\|>)\s*", text)
            assert closing, "the reply must close the block that its prompt opens"
            if closing[1] not in finished.rpartition(history[-1]["content"])[2]:  # which no finished turn has
                text = text[closing.end() :]
        # From the last message of the history on, prompt and target are the finished conversation up to its stop.
        prompt = prompt.rpartition(history[-1]["content"])[2]
        finished = finished[: finished.rindex(stop) + len(stop)].rpartition(history[-1]["content"])[2]
        assert finished in [prompt + text] + [
            prompt.removesuffix(opening) + instead + text for opening, instead in OPENINGS if prompt.endswith(opening)
        ]


def has_cause_to_refuse(tokenizer, example, variables):
    for index in replies(example):
        *history, reply = example.messages[: index + 1]
        given = (example.tools, variables)
        try:
            prompt = render(tokenizer, history, *given, add_generation_prompt=True, tokenize=False)
            finished = render(tokenizer, [*history, reply], *given, tokenize=False)
        except (TemplateError, TypeError):
            return True
        before = [message["content"] for message in history] + [tool["function"]["name"] for tool in example.tools]
        if not (all(text in prompt for text in before) and all(text in finished for text in pieces(reply))):
            return True
        if "reasoning_content" in reply and prompt.rstrip().endswith(("</think>", "<channel|>")):
            return True  # thinking is off
        if prompt.endswith("<tool_response|><|channel>thought\n") and "<tool_response|><|turn>model" in finished:
            return True  # the prompt continues the model's turn, where the finished conversation starts a new one
    return False


@pytest.fixture(scope="module")
def tally():
    counts = Counter()
    yield counts
    print(f"\n{len(NAMES)} templates, {len(FOR_IMAGES)} refused whole; of the others:")
    for case in CHATS:
        print(f"{case:16}{counts[case, 'right']:4} right{counts[case, 'refused']:4} refused")


@pytest.mark.parametrize("name", NAMES)
def test_a_stock_template_is_right_or_refused_with_cause(name, tally):
    if name in FOR_IMAGES:
        with pytest.raises(InputError, match="leaves out the text"):
            encoder(name)
        return
    thinks = "enable_thinking" in (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    for variables in VARIABLES if thinks else VARIABLES[:1]:
        subject = encoder(name, chat_template_kwargs=variables)
        for case, example in CHATS.items():
            try:
                encoded, verdict = encode(subject, example), "right"
            except BadRow as error:
                verdict = "refused"
                assert case not in ("one turn", "three turns"), error
                assert has_cause_to_refuse(subject.tokenizer, example, variables), (case, variables, error)
            else:
                assert_right(name, subject.tokenizer, example, variables, encoded)
                assert {target[-1] for _, target in spans(encoded)} <= set(subject.stop_token_ids)
            tally[case, verdict] += not variables
