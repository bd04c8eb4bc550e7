"""A chat template as inference runs it, with two things held steady: the date, and the form of tool arguments."""

import datetime
import difflib
import functools
import inspect
import json
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sftlib.data.encoding.limits import MAX_RENDERED, TemplateTooSlow, watchdog
from sftlib.data.example import BadRow
from sftlib.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]

_DATE_CALL = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


def pin_date(source: str, date: datetime.date) -> str:
    """The template with `date` written where it asks for today's. transformers takes no function as a variable.

    {{ strftime_now("%d %b") }}  ->  {{ "26 Jul" }}
    """
    pinned = _DATE_CALL.sub(lambda call: json.dumps(date.strftime(call[2])), source)
    if re.search(r"strftime_now\s*\(", pinned):
        raise InputError(
            "the chat template calls strftime_now with a computed format, so its tokens would change from day to "
            "day; give --chat-template a copy in which the format is a literal"
        )
    return pinned


def no_template(tokenizer: "PreTrainedTokenizerBase") -> str:
    """The words of an error for a model that has no chat template, with the fix."""
    return (
        f"{tokenizer.name_or_path or 'the model'} has no chat template. Give --model an instruction-tuned model, or "
        "--chat-template a Jinja file or a model to take one from"
    )


def shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (these are texts, not paths)


class Template:
    """The tokenizer's chat template, or `source` in its place. A conversation that it refuses is a `BadRow`."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        variables: dict[str, Any],
        date: datetime.date,
        source: str | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.variables = variables
        self.day = date
        try:  # a tokenizer may hold a second template for conversations with tools
            given = [tokenizer.get_chat_template(source), tokenizer.get_chat_template(source, tools=[])]
        except ValueError as error:
            names = ", ".join(tokenizer.chat_template)
            raise InputError(f"none of the chat templates ({names}) is the default; give --chat-template") from error
        self.sources = [pin_date(source, date) for source in given]  # without tools, and with them
        prints_date = self.sources != given
        self.date = date.isoformat() if prints_date else None
        self._arguments_as_text = self._developer_as_system = False  # the next lines render, and rendering reads these
        self._arguments_as_text = self._wants_arguments_as_text()
        self._developer_as_system = not self._writes_developer_turns()

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self.sources)

    def reads(self, variable: str) -> bool:
        return any(re.search(rf"\b{re.escape(variable)}\b", source) for source in self.sources)

    def meant_by(self, unread: str) -> str | None:
        """Return the variable that the template reads and that `unread` is probably a misspelling of."""
        return next(iter(difflib.get_close_matches(unread, self._names, n=1, cutoff=0.8)), None)

    @functools.cached_property
    def _names(self) -> set[str]:
        tags = " ".join(re.findall(r"\{[{%].*?[%}]\}", "".join(self.sources), re.DOTALL))
        return {name for name in set(re.findall(r"(?<![\w.'\"|])[a-z_]\w+", tags)) if not self.reserves(name)}

    def reserves(self, variable: str) -> bool:
        """Variables are keywords of `apply_chat_template`, so its own parameters are taken, except `documents`."""
        parameters = inspect.signature(self.tokenizer.apply_chat_template).parameters
        return variable in {"messages", *parameters} - {"documents"}

    def prompt(self, history: Sequence[Message], tools: Sequence[Message] = ()) -> str:
        """What the model is given when it is to write the turn after `history`."""
        return self._apply(history, tools, add_generation_prompt=True, tokenize=False)

    def prompt_ids(self, history: Sequence[Message], tools: Sequence[Message] = ()) -> list[int]:
        return self._apply(history, tools, add_generation_prompt=True, tokenize=True, return_dict=False)

    def transcript(self, messages: Sequence[Message], tools: Sequence[Message] = ()) -> str:
        """A finished conversation."""
        return self._apply(messages, tools, add_generation_prompt=False, tokenize=False)

    def sample(self, messages: Sequence[Message], tools: Sequence[Message] = (), *, as_prompt: bool = False) -> str:
        """What it writes for a made-up conversation. That is empty if it takes no such turns, as many do not."""
        try:
            return self._apply(messages, tools, add_generation_prompt=as_prompt, tokenize=False)
        except BadRow:
            return ""

    def _apply(self, messages: Sequence[Message], tools: Sequence[Message], **options: Any) -> Any:
        source = self.sources[1] if tools else self.sources[0]
        watchdog.ticks = 0
        try:
            written = self.tokenizer.apply_chat_template(
                [self._for_template(message) for message in messages],
                tools=list(tools) or None,
                chat_template=source,
                **options,
                **self.variables,
            )
        except TemplateTooSlow:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            roles = ", ".join(message["role"] for message in messages[-6:])
            if len(messages) > 6:
                roles = f"..., {roles}"
            raise BadRow(
                f"the chat template refuses the turns {roles}: {str(error) or type(error).__name__}; "
                "change the row, or give another --chat-template"
            ) from error
        finally:
            watchdog.ticks = None
        if len(written) > MAX_RENDERED:
            raise BadRow(
                f"the chat template writes {len(written):,} characters, over the limit of {MAX_RENDERED:,}; "
                "give another --chat-template"
            )
        return written

    def _for_template(self, message: Message) -> Message:
        """A message without `weight`, which is only about loss, and with arguments in the form wanted."""
        if "weight" in message:
            message = {key: value for key, value in message.items() if key != "weight"}
        if self._developer_as_system and message["role"] == "developer":
            message = message | {"role": "system"}
        if self._arguments_as_text and message.get("tool_calls"):
            message = message | {"tool_calls": [_with_text_arguments(call) for call in message["tool_calls"]]}
        return message

    def _writes_developer_turns(self) -> bool:
        """OpenAI's newer name for the system's turn is unknown to most templates."""
        turns = [{"role": "developer", "content": "ZqdevqZ"}, {"role": "user", "content": "a"}]
        return "ZqdevqZ" in self.sample(turns, as_prompt=True)

    def _wants_arguments_as_text(self) -> bool:
        """Whether the template fails on arguments that are an object, or prints them as Python and not as JSON."""
        arguments = {"key": "value"}
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": arguments}}
        question = {"role": "user", "content": "a"}

        def rendered(call: Message) -> str:
            return self.sample([question, {"role": "assistant", "content": "", "tool_calls": [call]}])

        if with_object := rendered(call):
            return repr(arguments) in with_object
        # It fails on an object. Text is wanted only if that works, as the template may take no calls at all.
        return json.dumps(arguments) in rendered(_with_text_arguments(call))


def _with_text_arguments(call: Message) -> Message:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


# --tools-as-text puts this before a template. The result is saved as the model's, so any program that prompts the
# model writes tools in the same way. The tags are those of the Hermes format, which servers can parse.
_MARK = "{#- Tools, calls and results become the text of ordinary turns. The model's own template follows. #}"
_CONVERSION = r"""
{%- set as_text = namespace(tools=tools, turns=[], text='', follows_result=false) %}
{%- for given in messages %}
    {%- set as_text.text = given.content or '' %}
    {%- for call in given.tool_calls or [] %}
        {%- set called = call.function or call %}
        {%- set arguments = called.arguments if called.arguments is string else called.arguments | tojson %}
        {%- set as_text.text = as_text.text ~ ('\n' if as_text.text else '') ~ '<tool_call>\n{"name": '
            ~ called.name | tojson ~ ', "arguments": ' ~ arguments ~ '}\n</tool_call>' %}
    {%- endfor %}
    {%- if given.role == 'tool' %}
        {%- set as_text.text = '<tool_response>\n' ~ as_text.text ~ '\n</tool_response>' %}
    {%- endif %}
    {%- if loop.first and as_text.tools %}
        {%- set listed = 'You can call these tools:\n<tools>\n'
            ~ as_text.tools | map('tojson') | join('\n') ~ '\n</tools>\n'
            ~ 'To call one, write {"name": ..., "arguments": {...}} between <tool_call> and </tool_call>.' %}
        {%- if given.role in ['system', 'developer'] %}
            {%- set as_text.text = as_text.text ~ '\n\n' ~ listed %}
        {%- else %}
            {%- set as_text.text = listed ~ '\n\n' ~ as_text.text %}
        {%- endif %}
    {%- endif %}
    {%- set speaker = 'user' if given.role == 'tool' else given.role %}
    {%- if as_text.follows_result and speaker == 'user' %}
        {%- set as_text.text = as_text.turns[-1].content ~ '\n' ~ as_text.text %}
        {%- set as_text.turns = as_text.turns[:-1] %}
    {%- endif %}
    {%- set converted = {'role': speaker, 'content': as_text.text} %}
    {%- if given.reasoning_content %}
        {%- set converted = dict(converted, reasoning_content=given.reasoning_content) %}
    {%- endif %}
    {%- set as_text.turns = as_text.turns + [converted] %}
    {%- set as_text.follows_result = given.role == 'tool' %}
{%- endfor %}
{%- set messages = as_text.turns %}
{%- set tools = none %}"""


def with_tools_as_text(source: str) -> str:
    if _MARK in source:  # as in a model that was tuned so
        return source
    return f"{_MARK}{_CONVERSION}\n{source}"  # transformers drops the line end after a tag


# An export's template has lines for servers between these two; see served_template.py.
SERVED_START = "{#- As the model was prompted in training. #}"
SERVED_END = "{#- The model's own template follows, if it was trained with one. #}"
UNUSED_TEMPLATE = "chat_template_of_base"  # the tokenizer's setting that keeps it for a model of the plain style


def own_template(source: str, is_recorded: bool) -> str:
    """`source` without an export's lines, if a prompt_format.json has what they say. Otherwise they become its own."""
    if not source.startswith(SERVED_START):
        return source
    added, _, own = source.removeprefix(f"{SERVED_START}\n").partition(f"\n{SERVED_END}")
    return own if is_recorded else f"{added}\n{own}"  # transformers drops the line end after a tag


def restore_own_template(tokenizer: "PreTrainedTokenizerBase", is_recorded: bool) -> None:
    """Undo what an export has done to the tokenizer's chat template."""
    unused, given = tokenizer.init_kwargs.pop(UNUSED_TEMPLATE, None), tokenizer.chat_template
    if isinstance(given, dict):
        tokenizer.chat_template = {name: own_template(source, is_recorded) for name, source in given.items()}
    elif given:
        tokenizer.chat_template = own_template(given, is_recorded) or unused
