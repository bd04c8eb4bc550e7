"""Choosing and installing a template, and what is saved for inference and for resuming."""

import datetime
import pickle

import pytest

from sftlib.data.encoding import Encoder, PromptFormat, load_tokenizer
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings
from tests import tiny
from tests.chats import TEMPLATES, TOOLS, assistant, chat, encode, encoder, spans, targets, texts, user

CHAT = chat(user("a"), assistant("b"))
SIMPLE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"  # noqa: E501


def test_a_template_and_its_tokens_are_saved_with_the_tokenizer(tmp_path, capsys):
    subject = encoder("gptoss")
    assert "added <|return|> <|call|>" in capsys.readouterr().err
    subject.tokenizer.save_pretrained(tmp_path)
    reloaded = encoder(tokenizer=load_tokenizer(str(tmp_path)))
    assert reloaded.tokenizer.chat_template == (TEMPLATES / "gptoss.jinja").read_text(encoding="utf-8")
    assert len(reloaded.tokenizer) == len(subject.tokenizer) > tiny.VOCABULARY
    assert reloaded.tokenizer.convert_ids_to_tokens(list(reloaded.stop_token_ids)) == ["<|return|>", "<|call|>", "</s>"]
    assert (reloaded.fingerprint, reloaded.prompt_format) == (subject.fingerprint, subject.prompt_format)
    assert spans(encode(reloaded, CHAT)) == spans(encode(pickle.loads(pickle.dumps(subject)), CHAT))


def test_a_template_that_has_its_stop_token_adds_no_tokens():
    assert len(encoder(SIMPLE).tokenizer) == tiny.VOCABULARY


def test_another_model_lends_its_template_and_the_tokens_that_it_uses(tmp_path):
    lender = tiny.tokenizer(chat_template=(TEMPLATES / "gemma3.jinja").read_text())
    lender.add_tokens(["<start_of_turn>", "<end_of_turn>", "<never_used>"], special_tokens=True)
    lender.save_pretrained(tmp_path)
    subject = encoder(chat_template=str(tmp_path))
    assert spans(encode(subject, CHAT))[0][0] == lender.apply_chat_template(
        [user("a")], add_generation_prompt=True, return_dict=False
    )
    assert len(subject.tokenizer) == tiny.VOCABULARY + 2


def test_a_tokenizer_with_a_second_template_for_tools_uses_each():
    both = {"default": SIMPLE, "tool_use": "{{ tools | tojson }}" + SIMPLE}
    subject = encoder(tokenizer=tiny.tokenizer(chat_template=both))
    assert texts(subject, CHAT) == [("<|user|>a</s><|assistant|>", "b</s>")]
    assert "unused_tool" in texts(subject, chat(*CHAT.messages, tools=TOOLS))[0][0]


def test_the_style_follows_the_tokenizer_unless_it_is_given():
    assert [encoder(template).prompt_format.style for template in (None, SIMPLE)] == ["plain", "chat"]
    assert encoder(SIMPLE, prompt_style="plain").prompt_format.style == "plain"
    assert targets(encoder(SIMPLE, prompt_style="chat"), CHAT) == ["b</s>"]


@pytest.mark.parametrize(
    ("template", "settings", "message"),
    [
        (None, {"prompt_style": "chat"}, "no chat template"),
        (None, {"chat_template_kwargs": {"a": 1}}, "--chat-template-kwargs was given"),
        (None, {"chat_template": "missing.jinja"}, "no such file"),
        (None, {"chat_template": "no/such-model"}, "is no file, and cannot load"),
        (None, {"chat_template": SIMPLE}, "save it to a file"),
        ("qwen3", {"prompt_style": "plain"}, "no effect with --prompt-style plain"),
        ("qwen3", {"chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
        ("{% for m in messages %}", {}, "cannot be trained with"),
        ("{{ strftime_now(format) }}" + SIMPLE, {}, "computed format"),
    ],
)
def test_a_template_setting_that_cannot_work_is_refused(template, settings, message):
    with pytest.raises(InputError, match=message):
        encoder(template, **settings)


def test_a_misspelt_template_variable_is_refused_unless_the_model_was_saved_with_it(tmp_path):
    variables = {"enable_thinkng": False}
    with pytest.raises(InputError, match="never reads enable_thinkng") as refusal:
        encoder("qwen3", chat_template_kwargs=variables)
    assert [way["chat_template_kwargs"] for way in refusal.value.ways.values()] == [{"enable_thinking": False}, {}]

    tiny.tokenizer().save_pretrained(tmp_path)
    PromptFormat(style="chat", chat_template_kwargs=variables).save(tmp_path)
    tuned = encoder("qwen3", load_tokenizer(str(tmp_path)), chat_template_kwargs=variables)
    assert tuned.prompt_format.chat_template_kwargs == variables


def test_a_tokenizer_that_cannot_stop_is_refused():
    with pytest.raises(InputError, match="no end-of-sequence token"):
        encoder(tokenizer=tiny.tokenizer(eos_token=None, pad_token=None))


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(InputError, match="save_pretrained"):
        load_tokenizer(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(InputError, match="save_pretrained"):
        load_tokenizer(str(tmp_path))


def test_the_fingerprint_changes_with_whatever_changes_the_ids():
    grown = tiny.tokenizer()
    grown.add_tokens(["word"])
    different = [
        encoder(),
        encoder(tokenizer=grown),
        encoder(tokenizer=tiny.tokenizer(eos_token="<unused>")),
        encoder(max_length=9),
        encoder(overlong="truncate"),
        encoder(overlong="skip"),
        encoder(train_on="all"),
        encoder(SIMPLE),
        encoder(SIMPLE + " "),
        encoder("qwen3"),
        encoder("qwen3", chat_template_kwargs={"enable_thinking": False}),
    ]
    assert len({subject.fingerprint for subject in different}) == len(different)
    assert encoder(max_train=5).fingerprint == different[0].fingerprint


@pytest.mark.parametrize(("template", "printed"), [("llama3_2", "03 Feb 2001"), ("gptoss", "2001-02-03")])
def test_a_saved_date_gives_the_ids_of_that_day(template, printed):
    settings = DataSettings(chat_template=str(TEMPLATES / f"{template}.jinja"))
    today, then = (Encoder(tiny.tokenizer(), settings, 999, date=date) for date in (None, "2001-02-03"))
    assert today.prompt_format.date == datetime.date.today().isoformat()
    assert printed in texts(then, CHAT)[0][0] and printed not in texts(today, CHAT)[0][0]
    resumed = Encoder(tiny.tokenizer(), settings, 999, date=then.prompt_format.date)
    assert resumed.fingerprint == then.fingerprint != today.fingerprint
    assert "strftime_now" in then.tokenizer.chat_template  # the export goes on printing the real date


def test_the_prompt_format_is_saved_and_described(tmp_path):
    assert PromptFormat.load(tmp_path) is None
    saved = encoder("qwen3", chat_template_kwargs={"enable_thinking": False}, prompt_template="Say {src}").prompt_format
    saved.save(tmp_path)
    assert PromptFormat.load(tmp_path) == saved and saved.date is None
    assert saved.describe("pairs") == """chat template with {"enable_thinking": false}, user turn 'Say {src}'"""
    assert encoder().prompt_format.describe("squad") == "plain, 'Context: {context} Question: {question} Answer:'"
    (tmp_path / "prompt_format.json").write_text('{"style": ')
    with pytest.raises(InputError, match="damaged"):
        PromptFormat.load(tmp_path)
