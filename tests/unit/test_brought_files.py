"""Small files of the kinds that people bring from other trainers. They are model-written."""

import shlex
from pathlib import Path

import pytest

from sftlib.cli.flags import Parser, add_flags, settings_from
from sftlib.data.corpus.prepare import prepare
from sftlib.errors import InputError, as_arguments
from sftlib.settings.data import DataSettings
from tests import chats, reading
from tests.chats import assistant, user

INPUTS = Path(__file__).parents[1] / "fixtures" / "inputs"
ASKED = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def qwen3():
    return chats.encoder("qwen3")


@pytest.fixture
def read(qwen3):
    def read(data, flags=""):
        """Each example's (context, target) pairs, and all that is said about the data."""
        parser = Parser()
        add_flags(parser, DataSettings)
        given = vars(settings_from(parser.parse(shlex.split(flags)), DataSettings))
        settings = DataSettings(**given | {"data": INPUTS / data if isinstance(data, str) else data})
        prepared = prepare(settings, qwen3, 0)
        examples = []
        for index in range(len(prepared.train)):
            spans = chats.spans(type("Encoded", (), {"sequences": prepared.train.sequences(index)}))
            examples.append([tuple(map(qwen3.tokenizer.decode, span)) for span in spans])
        return examples, "\n".join(prepared.lines + prepared.warnings)

    return read


def targets(examples):
    return [[target.removesuffix("<|im_end|>") for _, target in example] for example in examples]


def advised(refusal):
    return shlex.join(as_arguments(next(iter(refusal.value.ways.values()))))


@pytest.mark.parametrize("name", ["langchain-args", "anthropic", "openai-responses"])
def test_a_tool_chat_reads_as_the_reference(name, read):
    examples, _ = read(f"{name}.jsonl")
    assert examples == read("reference-tool-chat.jsonl")[0]
    assert '"arguments": {"harbour": "Brixham"}' in targets(examples)[0][0]


@pytest.mark.parametrize("name", ["gemini", "bedrock", "cohere", "typed-values"])
def test_a_chat_reads_as_the_reference(name, read):
    examples, _ = read(f"{name}.jsonl")
    assert examples == read("reference-chat.jsonl")[0]
    assert examples[0][0][0].startswith("<|im_start|>system\nBe brief.")


def test_a_turn_that_is_switched_off_is_context_only(read):
    examples, _ = read("turn-flags.jsonl")
    assert targets(examples) == [["Seven."]] * 4
    assert all("Nine." in example[0][0] for example in examples)


def test_a_reply_that_is_labelled_false_is_left_out(read):
    as_chats = [
        {"messages": [user("Name a prime."), assistant(reply)], "label": label}
        for reply, label in (("Seven.", True), ("Nine.", False))
    ]
    for data in ("judged.jsonl", as_chats):
        examples, said = read(data)
        assert targets(examples) == [["Seven."]]
        assert "2 read, 1 kept, 1 left out" in said and "as its label is false" in said
    assert targets(read("judged.jsonl", "--ignore-field label")[0]) == [["Seven."], ["Nine."]]


def test_a_label_that_repeats_the_answer_is_no_verdict(read):
    def rows(*given):
        return [{"prompt": prompt, "completion": reply, "label": label} for prompt, reply, label in given]

    examples, said = read(rows(("Spam? Hi mum", "Not spam", False), ("Spam? Win", "Spam", True)))
    assert targets(examples) == [["Not spam"], ["Spam"]] and "not used: label" in said
    assert targets(read(rows(("Is 7 prime?", "No.", False), ("Is 7 prime?", "Yes.", True)))[0]) == [["Yes."]]
    late = [{"prompt": "Name a prime.", "completion": "Seven."}] * 120 + rows(("Name a prime.", "Nine.", False))
    assert len(read(late)[0]) == 120


@pytest.mark.parametrize(
    "beside",
    [
        {"response": "Four."},
        {"choices": [{"message": assistant("Four.")}]},
        {"output": {"message": assistant("Four.")}},
    ],
)
def test_a_reply_beside_the_turns_is_trained(beside, read):
    row = {"messages": [user("Hi"), assistant("Hello"), user("2+2?")]} | beside
    assert targets(read([row])[0]) == [["Four."]]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        (
            {"question": "Floats?", "choices": {"text": ["brick", "cork"], "label": ["1", "2"]}},
            "Floats? (1) brick (2) cork",
        ),
        ({"question": "Floats?", "opa": "brick", "opb": "cork"}, "Floats? (1) brick (2) cork"),
        (
            {"instruction": "Pick.", "input": "Floats?", "options": ["brick", "cork"]},
            "Pick.\n\nFloats? (1) brick (2) cork",
        ),
    ],
)
def test_choices_are_labelled_as_the_answers_are(row, prompt, read):
    rows = [row | {"answer": "2"}]
    assert read(rows)[0] == [[(ASKED.format(prompt), "2<|im_end|>")]]


def test_a_passage_is_in_the_prompt(read):
    question = "Context: The ferry leaves at noon on weekdays. Question: When does it leave?"
    assert read("passage.jsonl")[0] == [[(ASKED.format(question), "at noon<|im_end|>")]]


def test_a_rendered_pair_is_trained_as_it_is(read):
    examples, said = read("rendered-pairs.jsonl")
    assert examples == [[(ASKED.format("Name a prime."), "Seven.<|im_end|>")]]
    assert "markers already" in said


def test_rendered_text_has_one_stop_token(read):
    (((first, rest),),), said = read("rendered-text.jsonl")
    assert first + rest == ASKED.format("Name a prime.") + "Seven.<|im_end|>"
    assert "the user's turns carry loss" in said


def test_a_rows_template_variables_apply_to_that_row(read):
    plain = {"messages": [user("Name a prime."), assistant("Seven.")]}
    without_thinking = [(ASKED.format("Name a prime.") + "<think>\n\n</think>\n\n", "Seven.<|im_end|>")]
    assert read("row-template-kwargs.jsonl")[0] == [without_thinking]
    examples, _ = read([plain, plain | {"chat_template_kwargs": {"enable_thinking": False}}, plain])
    usual = [(ASKED.format("Name a prime."), "Seven.<|im_end|>")]
    assert examples == [usual, without_thinking, usual]


@pytest.mark.parametrize(("name", "words"), [("czech-1250", "přívoz přes řeku"), ("turkish-1254", "Kış aylarında")])
def test_a_code_page_is_found_and_can_be_overruled(name, words, read):
    examples, said = read(f"{name}.csv")
    assert words in examples[0][0][0]
    assert f"read as cp{name[-4:]}" in said
    assert words not in read(f"{name}.csv", "--encoding latin-1")[0][0][0][0]


def test_choices_that_may_count_from_0_or_1_stop_the_run(read):
    with pytest.raises(InputError, match="from 0 or from 1") as refusal:
        read("choices.jsonl")
    examples, _ = read("choices.jsonl", advised(refusal))
    assert examples == [[(ASKED.format("Which of these floats? (0) a brick (1) a cork (2) a coin"), "1<|im_end|>")]]


def test_a_pair_with_tools_is_a_user_turn_and_a_call(read):
    (((context, target),),), _ = read("pairs-with-tools.jsonl")
    reference = read("reference-tool-chat.jsonl")[0][0][0]
    assert (context, target) == (reference[0].replace("Be brief.\n\n", ""), reference[1])


PRIME = "Name a prime."
GPT = [{"from": "gpt", "value": reply} for reply in ("Seven.", "Nine.")]
OUTPUTS = {"preferred_output": [assistant("Seven.")], "non_preferred_output": [assistant("Nine.")]}
WHOLE = {"chosen": [user(PRIME), assistant("Seven.")], "rejected": [user(PRIME), assistant("Nine.")]}
PREFERRED = [[(ASKED.format(PRIME), "Seven.<|im_end|>"), (ASKED.format(PRIME), "Nine.<|im_end|>")]]


@pytest.mark.parametrize(
    "data",
    [
        "preference.jsonl",
        [{"instruction": PRIME, "input": "", "chosen": "Seven.", "rejected": "Nine."}],
        [{"prompt": [user(PRIME)], "chosen": [assistant("Seven.")], "rejected": [assistant("Nine.")]}],
        [WHOLE],
        [WHOLE | {"prompt": PRIME, "messages": WHOLE["chosen"], "score_chosen": 8.0, "score_rejected": 2.5}],
        [{"input": {"messages": [user(PRIME)]}} | OUTPUTS],
        [{"conversations": [{"from": "human", "value": PRIME}], "chosen": GPT[0], "rejected": GPT[1]}],
    ],
)
def test_preference_data_gives_both_replies_or_the_one_that_is_named(data, read):
    assert read(data)[0] == PREFERRED
    name = "preferred_output" if "preferred_output" in data[0] else "chosen"
    assert read(data, f"--response-column {name}")[0] == [PREFERRED[0][:1]]


def test_a_response_beside_a_rejected_one_is_the_chosen(read):
    data = [{"query": PRIME, "response": "Seven.", "rejected_response": "Nine."}]
    assert read(data)[0] == PREFERRED
    assert read(data, "--response-column response")[0] == [PREFERRED[0][:1]]


@pytest.mark.parametrize("column", ["Frage", "text"])
def test_the_prompt_of_preference_data_is_asked_for_and_a_flag_picks_one_reply(column, read):
    data = [{column: PRIME, "chosen": "Seven.", "rejected": "Nine."}]
    with pytest.raises(InputError, match="which of them is the prompt is not clear") as refusal:
        read(data)
    assert read(data, advised(refusal))[0] == PREFERRED
    assert read(data, f"{advised(refusal)} --response-column chosen")[0] == [PREFERRED[0][:1]]


def test_what_both_replies_start_with_is_their_prompt(read):
    earlier = [user("Hi"), assistant("Hello")]
    assert targets(read([{side: earlier + turns for side, turns in WHOLE.items()}])[0]) == targets(PREFERRED)
    texts = read([{"chosen": "The sky is blue.", "rejected": "The sky is green."}])[0]
    assert [context for context, _ in texts[0]] == ["The sky is "] * 2 and targets(texts) == [
        ["blue.</s>", "green.</s>"]
    ]
    with pytest.raises(InputError, match="follow different prompts"):
        read([WHOLE | {"rejected": [user("?"), assistant("Nine.")]}])


def test_a_pair_of_equal_replies_is_counted_and_left_out(read):
    examples, said = read([WHOLE | {"rejected": WHOLE["chosen"]}, WHOLE])
    assert examples == PREFERRED and "2 read, 1 kept, 1 left out" in said and "its two replies are equal" in said


def test_both_replies_of_a_cut_pair_keep_one_prompt():
    row = {"prompt": "word " * 40 + "Which?", "chosen": "This one, for a reason.", "rejected": "That."}
    encoder = chats.encoder("qwen3", max_length=90, overlong="truncate")
    spans = chats.spans(chats.encode(encoder, *reading.examples([row])))
    (prompt, chosen), (other, rejected) = (map(encoder.tokenizer.decode, span) for span in spans)
    assert prompt == other and 0 < prompt.count("word") < 40
    assert [chosen, rejected] == [f"{row[side]}<|im_end|>" for side in ("chosen", "rejected")]


def test_rows_in_several_layouts_are_named_as_such(read):
    openai = {"messages": [user("Hi"), assistant("Hello")]}
    sharegpt = {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}
    gemini = {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}, {"role": "model", "parts": [{"text": "Yes"}]}]}
    with pytest.raises(InputError, match="have messages and some have conversations; give each kind as a --data file"):
        read([openai, sharegpt])
    with pytest.raises(InputError, match="the row has contents, which is another layout, and needs a --data file"):
        read([openai, gemini, gemini])
    with pytest.raises(InputError, match=r"the row has mesages\. To skip"):
        read([openai, {"mesages": openai["messages"]}])
    assert targets(read([openai, gemini], "--on-bad-row skip")[0]) == [["Hello"]]


def test_a_wrong_encoding_flag_is_blamed_and_not_the_file(read, tmp_path):
    (tmp_path / "pairs.csv").write_text("prompt,response\nHi,Hello!\n")
    with pytest.raises(InputError, match=r"pairs\.csv is not in --encoding utf-16"):
        read(tmp_path / "pairs.csv", "--encoding utf-16")
