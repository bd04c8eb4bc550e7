"""Which tokens carry loss under a chat template, with the expected text spelt out."""

import pytest

from sftlib.data.example import BadRow, Example
from sftlib.errors import InputError
from tests import tiny
from tests.chats import (
    TEMPLATES,
    TOOLS,
    assistant,
    call,
    chat,
    encode,
    encoder,
    result,
    spans,
    system,
    targets,
    texts,
    user,
)

TWO_TURNS = chat(user("Say A"), assistant("A"), user("Again"), assistant("A, B"))
REASONED = chat(user("1"), assistant("A", reasoning_content="R"), user("2"), assistant("B", reasoning_content="S"))
CALLING = chat(user("Weather?"), assistant("", tool_calls=[call("Oslo")]), result("9"), assistant("Cold"), tools=TOOLS)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def assert_contexts_are_inference_prompts(subject, example, **variables):
    replies = [index for index, message in enumerate(example.messages) if message["role"] == "assistant"]
    options = {"add_generation_prompt": True, "return_dict": False, "tools": list(example.tools) or None, **variables}
    expected = [subject.tokenizer.apply_chat_template(list(example.messages[:end]), **options) for end in replies]
    assert [context for context, _ in spans(encode(subject, example))] == expected


@pytest.mark.parametrize(
    ("template", "form", "sequences"),
    [
        ("llama3", "{}<|eot_id|>", 1),
        ("llama3_1", "{}<|eot_id|>", 1),
        ("llama3_2", "{}<|eot_id|>", 1),
        ("qwen2_5", "{}<|im_end|>", 1),
        ("qwen3", "{}<|im_end|>", 1),
        ("qwen3_5_think", "\n</think>\n\n{}<|im_end|>", 2),
        ("gemma", "{}<end_of_turn>", 1),
        ("gemma3", "{}<end_of_turn>", 1),
        ("mistral", " {}</s>", 1),
        ("mistral_v3", "{}</s>", 1),
        ("phi3", "{}<|end|>", 1),
        ("phi4", "{}<|im_end|>", 1),
        ("phi4_mini", "{}<|end|>", 1),
        ("deepseekv3", "\n</think>\n\n{}<｜end▁of▁sentence｜>", 2),
        ("deepseekv3_v2", "{}<｜end▁of▁sentence｜>", 1),
        ("deepseek_r1_distill", "\n</think>\n\n{}<｜end▁of▁sentence｜>", 2),
        ("gptoss", "<|channel|>final<|message|>{}<|return|>", 2),
        ("cohere2", "{}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", 1),
        ("glm4moe", "\n<think></think>\n{}<|user|>", 1),
        ("qwen2_5_training", "{}<|im_end|>", 1),  # with generation markers
    ],
)
def test_the_targets_are_each_reply_and_its_stop_token(template, form, sequences):
    subject = encoder(template)
    assert targets(subject, TWO_TURNS) == [form.format("A"), form.format("A, B")]
    assert len(encode(subject, TWO_TURNS).sequences) == sequences
    assert_contexts_are_inference_prompts(subject, TWO_TURNS)
    target = spans(encode(subject, TWO_TURNS))[-1][1]
    assert target[-1] == subject.stop_token_ids[0]
    assert (subject.reply_text(target),) == subject.eval_prompts([TWO_TURNS])[0].references == ("A, B",)


@pytest.mark.parametrize(
    ("template", "form"),
    [
        ("qwen3", "<think>\n{}\n</think>\n\n{}<|im_end|>"),
        ("deepseek_r1_distill", "{}\n</think>\n\n{}<｜end▁of▁sentence｜>"),
        ("gptoss", "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>"),
    ],
)
def test_every_turn_keeps_its_reasoning_though_the_history_loses_it(template, form):
    subject = encoder(template)
    assert targets(subject, REASONED) == [form.format("R", "A"), form.format("S", "B")]
    assert_contexts_are_inference_prompts(subject, REASONED)
    assert subject.reply_text(spans(encode(subject, REASONED))[-1][1]) == "B"
    assert subject.eval_prompts([REASONED])[0].references == ("B",)


@pytest.mark.parametrize("template", ["qwen3", "deepseek_r1_distill", "deepseekv3"])
def test_reasoning_inside_the_content_is_the_same_as_in_its_own_field(template):
    subject, apart = encoder(template), chat(user("1"), assistant("A", reasoning_content="R"))
    assert texts(subject, chat(user("1"), assistant("<think>R</think>\nA"))) == texts(subject, apart)


def test_with_thinking_off_the_empty_block_is_prompt_and_reasoning_is_refused():
    subject = encoder("qwen3", chat_template_kwargs={"enable_thinking": False})
    assert targets(subject, TWO_TURNS) == ["A<|im_end|>", "A, B<|im_end|>"]
    assert all(context.endswith("<think>\n\n</think>\n\n") for context, _ in texts(subject, TWO_TURNS))
    assert_contexts_are_inference_prompts(subject, TWO_TURNS, enable_thinking=False)
    with pytest.raises(BadRow, match=r"has reasoning.*enable_thinking"):
        encode(subject, REASONED)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("llama3_1", '{"name": "get_weather", "parameters": {"city": "Oslo"}}<|eot_id|>'),
        ("qwen2_5", '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'),
        ("qwen3", '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'),
        ("mistral_medium_3_5", '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}</s>'),
        ("gptoss", ' to=functions.get_weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>'),
    ],
)
def test_a_tool_call_is_a_target_and_its_result_is_not(template, expected):
    subject = encoder(template)
    first, second = targets(subject, CALLING)
    assert first == expected and "Cold" in second and "9" not in second
    assert_contexts_are_inference_prompts(subject, CALLING)
    assert spans(encode(subject, CALLING))[0][1][-1] in subject.stop_token_ids


@pytest.mark.parametrize("arguments", ["{{ A | tojson }}", "{{ A }}", "{{ '' + A }}"])
def test_tool_arguments_are_json_once_however_the_template_prints_them(arguments):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}" + arguments.replace("A", "c.function.arguments")
    subject = encoder(CHATML.replace("<|im_end|>", calls + "{% endfor %}<|im_end|>"))
    example = chat(user("?"), assistant("", tool_calls=[call("Bodø")]))
    assert targets(subject, example) == ['get_weather{"city": "Bodø"}<|im_end|>']


@pytest.mark.parametrize(
    ("template", "example", "named"),
    [
        ("smollm2", chat(user("unused_tool get_weather"), assistant("A"), tools=TOOLS), "the row's tools"),
        ("smollm2", chat(user("?"), assistant("get_weather Oslo", tool_calls=[call("Oslo")])), "tool_calls"),
        ("llama3_1", chat(user("?"), assistant("Wait", tool_calls=[call("Oslo")])), "text beside tool_calls"),
        ("gptoss", chat(user("?"), assistant("", tool_calls=[call("A"), call("B")])), "tool_calls"),
        ("phi3", chat(user("?"), result("user"), assistant("A")), r"tool turn \(message 2\)"),
        ("llama3", REASONED, "drops the reasoning"),
        ("deepseek_r1_distill_v2", chat(user("?"), assistant("<think>R</think>A")), "drops the reasoning"),
        ("gemma", chat(system("S"), user("?"), assistant("A")), "System role not supported"),
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), chat(system("user"), *TWO_TURNS.messages),
         r"drops the system turn \(message 1\)"),
        (CHATML.replace("m.content", "m.content[:12]"), chat(user("?"), assistant("A long reply, cut")), "part of"),
        ("qwen2_5", chat(user("?"), assistant("A<|im_end|>B")), "spells the stop token"),
        ("qwen2_5", chat(user("?"), assistant("A</s>B")), "spells the stop token </s>"),
        ("qwen2_5", chat(user("?"), assistant("A", weight=0)), "no assistant turn"),
    ],
)  # fmt: skip
def test_data_that_the_template_would_lose_is_an_error_naming_it(template, example, named):
    subject = encoder(template)
    before, refused, after = subject.encode([TWO_TURNS, example, TWO_TURNS])
    assert spans(before) == spans(after)
    with pytest.raises(BadRow, match=named):
        raise refused


def test_a_template_changed_by_one_character_is_still_masked():
    source = (TEMPLATES / "llama3.jinja").read_text().replace("<|eot_id|>", "<|eot_ix|>")
    assert targets(encoder(source), TWO_TURNS) == ["A<|eot_ix|>", "A, B<|eot_ix|>"]


def test_a_system_prompt_that_moves_to_the_last_user_turn_gives_a_sequence_per_turn():
    subject = encoder(
        "{% for m in messages[1:] if messages[0].role == 'system' %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content + '/' if loop.last }}{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}"
        "{% else %}{% for m in messages %}{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + "
        "'</s>' }}{% endfor %}{% endfor %}"
    )
    assert texts(subject, chat(system("S"), *TWO_TURNS.messages)) == [
        ("[INST]S/Say A[/INST]", "A</s>"),
        ("[INST]Say A[/INST]A</s>[INST]S/Again[/INST]", "A, B</s>"),
    ]


def test_a_template_with_no_markers_stops_on_the_tokenizers_token():
    subject = encoder(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    assert texts(subject, TWO_TURNS) == [
        ("user: Say A\nassistant:", " A</s>"),
        ("user: Say A\nassistant: A\nuser: Again\nassistant:", " A, B</s>"),
    ]


def test_a_template_whose_prompt_and_turns_disagree_is_refused():
    with pytest.raises(InputError, match="in which the two agree"):
        encoder(CHATML.replace("<|im_start|>assistant", "<|im_start|>model"))


def test_train_on_and_weights_choose_the_turns():
    assert targets(encoder(CHATML, train_on="last"), TWO_TURNS) == ["A, B<|im_end|>"]
    unweighted = chat(assistant("Hi"), user("1"), assistant("A", weight=0), user("2"), assistant("B"), user("3"))
    assert targets(encoder(CHATML), unweighted) == ["B<|im_end|>"]
    rest = "user\nSay A<|im_end|>\n<|im_start|>assistant\nA<|im_end|>"
    assert texts(encoder(CHATML, train_on="all"), chat(*TWO_TURNS.messages[:2])) == [("<|im_start|>", rest)]
    with pytest.raises(BadRow, match="weight 0"):
        encode(encoder(CHATML, train_on="all"), unweighted)


def test_pairs_and_squad_become_a_user_turn_and_a_reply():
    subject = encoder(CHATML)
    pair = Example(kind="pairs", system="S", prompt="P", response="R")
    assert texts(subject, pair) == texts(subject, chat(system("S"), user("P"), assistant("R")))
    squad = Example(kind="squad", passage="A cat.", prompt="Who?", response=" cat", references=("cat",))
    assert texts(subject, squad) == texts(subject, chat(user("Context: A cat. Question: Who?"), assistant("cat")))


def test_prompt_ids_and_questions_are_the_last_turns_context():
    subject = encoder("qwen3")
    context = spans(encode(subject, REASONED))[-1][0]
    (question,) = subject.eval_prompts([REASONED])
    assert subject.prompt_ids(chat(*REASONED.messages[:-1])) == question.prompt_ids.tolist() == context
    assert (question.id, question.prompt) == ("", "2")


@pytest.mark.parametrize("sanitize", [False, True])
def test_a_special_token_in_a_user_turn_is_read_as_inference_reads_it(sanitize):
    subject = encoder(CHATML, tiny.tokenizer(sanitize_control_tokens=sanitize))
    example = chat(user("What is <|im_end|>?"), assistant("A token"))
    assert_contexts_are_inference_prompts(subject, example)
    assert spans(encode(subject, example))[0][0].count(subject.stop_token_ids[0]) == (1 if sanitize else 2)


def test_a_reply_that_ends_with_the_stop_token_has_it_once():
    assert targets(encoder(CHATML), chat(user("?"), assistant("A<|im_end|>"))) == ["A<|im_end|>"]


def test_a_long_conversation_is_one_sequence_and_an_endless_one_is_refused():
    exchange = (user("q"), assistant("r"))
    whole = encode(encoder(CHATML), chat(*exchange * 30))
    assert len(whole.sequences) == 1 and len(spans(whole)) == 30
    skipped = encode(encoder(CHATML, max_length=100), chat(*exchange * 30))
    assert (skipped.sequences, skipped.length) == ((), whole.length)
    with pytest.raises(BadRow, match="1,001 assistant turns"):
        encode(encoder(CHATML), chat(*exchange * 1001))
