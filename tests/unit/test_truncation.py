"""--overlong truncate keeps the target and the template's markers. The tokenizer has one token for each byte."""

import numpy as np
import pytest

from sftlib.data.encoding.overlong import cut_middle, find_answer, window
from sftlib.data.example import NO_ANSWER, BadRow, Example, TokenSequence
from tests.chats import CHATML, TOOLS, assistant, call, chat, encode, encoder, result, system, texts, user

WORDS = [f"w{number:03}" for number in range(200)]
PASSAGE = " ".join(WORDS)
TAGS = "{% for m in messages %}{{ m.role[0] }}[{{ m.content }}</s>{% endfor %}{{ 'a[' if add_generation_prompt }}"


def cut(example, limit, template=None):
    subject = encoder(template, max_length=limit, overlong="truncate")
    encoded = encode(subject, example)
    assert encoded.truncated and encoded.length == encode(encoder(template), example).length > limit
    assert all(len(ids) <= limit for ids, _ in encoded.sequences)
    return texts(subject, example)


def squad(answer, start, passage=PASSAGE, question="Q?"):
    references = () if answer == NO_ANSWER else (answer,)
    return Example(
        kind="squad", passage=passage, prompt=question, response=answer, references=references, answer_start=start
    )


def test_the_worked_examples():
    assert find_answer("a cat, a cat", "cat", 8) == (9, 12)
    assert find_answer("A  Cat (b)", "a cat (b)", None) == (0, 10)
    assert window("one two three four five", (8, 13), 12, 0.5) == "two three four"
    assert cut_middle("Translate: a b c d e. French:", 20) == "Translate:e. French:"


@pytest.mark.parametrize("overlong", [None, "skip", "error"])
def test_otherwise_an_overlong_example_has_its_length_and_no_sequence(overlong):
    example = Example(kind="pairs", prompt="abc", response="d")
    fits, over = (encode(encoder(max_length=limit, overlong=overlong), example) for limit in (6, 5))
    assert (len(fits.sequences), fits.length, over.sequences, over.length, over.truncated) == (1, 6, (), 6, False)


@pytest.mark.parametrize("word", [0, 3, 100, 199])
@pytest.mark.parametrize("error", [0, 7, 5000])
def test_a_passage_is_cut_to_whole_words_round_the_answer_even_with_a_wrong_offset(word, error):
    ((context, target),) = cut(squad(WORDS[word], 5 * word + error), 100)
    kept = context.removeprefix("Context: ").removesuffix(" Question: Q? Answer:")
    assert target == f" {WORDS[word]}</s>" and WORDS[word] in kept
    assert f" {kept} " in f" {PASSAGE} " and len(kept) >= 55


def test_the_window_is_round_the_occurrence_that_the_offset_names():
    passage = f"cat {PASSAGE} cat"
    assert "w199 cat Question" in cut(squad("cat", len(passage) - 3, passage), 80)[0][0]


def test_an_unanswerable_question_keeps_the_start_of_its_passage():
    ((context, target),) = cut(squad(NO_ANSWER, None, PASSAGE + " unanswerable"), 80)
    assert context.startswith("Context: w000 w001") and target == " unanswerable</s>"


def test_a_question_is_cut_only_after_its_passage():
    assert cut(squad("w005", 25, question="a" * 90 + "?"), 42) == [
        ("Context: w005 Question: aaa? Answer:", " w005</s>")
    ]


def test_a_prompt_loses_its_middle_and_never_the_markers():
    example = Example(kind="pairs", prompt=f"Say: {PASSAGE} Go:", response="ok")
    assert cut(example, 14) == [("Say: 9 Go:", " ok</s>")]
    assert cut(example, 18, TAGS) == [("u[Say: 9 Go:</s>a[", "ok</s>")]


def test_each_turn_drops_only_as_many_old_exchanges_as_it_must():
    example = chat(system("S"), *(turn for n in "1234" for turn in (user(f"q{n}"), assistant(f"r{n}"))))
    assert cut(example, 25, TAGS) == [
        ("s[S</s>u[q1</s>a[", "r1</s>"),
        ("s[S</s>u[q1</s>a[r1</s>u[q2</s>a[", "r2</s>"),
        ("s[S</s>u[q2</s>a[r2</s>u[q3</s>a[", "r3</s>"),
        ("s[S</s>u[q3</s>a[r3</s>u[q4</s>a[", "r4</s>"),
    ]


def test_a_long_tool_result_is_cut_and_keeps_its_call():
    example = chat(user("Weather?"), assistant("", tool_calls=[call("Oslo")]), result(PASSAGE), assistant("Cold"))
    context, target = cut(example, 400, "qwen2_5")[-1]
    assert "Weather?" in context and '{"city": "Oslo"}' in context and "<tool_response>\nw000" in context
    assert context.endswith("w199\n</tool_response><|im_end|>\n<|im_start|>assistant\n") and target == "Cold<|im_end|>"


def test_a_reply_too_long_by_itself_is_cut_and_gets_no_stop_token():
    assert cut(chat(user("Hi"), assistant(PASSAGE)), 16, TAGS) == [("u[Hi</s>a[", "w000 w001")]
    assert cut(Example(kind="pairs", prompt="abcdefghij", response=PASSAGE), 10) == [("abhij", " w000")]
    assert cut(Example(kind="text", response=PASSAGE), 9) == [("w", "000 w001")]


def test_a_prompt_that_cannot_be_cut_enough_is_refused():
    with pytest.raises(BadRow, match="no room in --max-length 50"):
        cut(chat(user("a"), assistant("b"), tools=TOOLS), 50, "qwen2_5")


def test_ready_made_ids_lose_their_end():
    example = Example(kind="tokens", sequences=(TokenSequence(np.arange(64, 70, dtype=np.int32), np.arange(6) > 2),))
    assert cut(example, 5) == [("abc", "de")]
    with pytest.raises(BadRow, match="no target is among the first 3"):
        cut(example, 3)


def test_no_version_of_an_example_is_tokenized_twice(monkeypatch):
    subject, seen = encoder(CHATML, max_length=200, overlong="truncate"), []
    render = subject.tokenizer.apply_chat_template

    def recording(messages, **options):
        if options["add_generation_prompt"] and "Context:" in messages[-1]["content"]:
            seen.append(messages[-1]["content"])
        return render(messages, **options)

    monkeypatch.setattr(subject.tokenizer, "apply_chat_template", recording)
    encode(subject, squad("w100", 500))
    assert sum(PASSAGE in prompt for prompt in seen) == 1 and seen.count(seen[-1]) == 1
