"""`sftlib generate` for a person: answer --prompt, or else each line of standard input."""

import difflib
import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from sftlib.cli.output import Write
from sftlib.console import say, warn
from sftlib.data.encoding.call_syntax import Unreadable
from sftlib.data.encoding.prompt_format import as_messages
from sftlib.data.encoding.template import Message
from sftlib.data.example import Example
from sftlib.errors import InputError
from sftlib.generation.prompting import as_example
from sftlib.inference import LoadedModel
from sftlib.settings.inference import CUT_MARK, GenerationSettings

COMMANDS = ("/tools", "/result")


class Chat:
    def __init__(self, model: LoadedModel, sampling: GenerationSettings, args: Namespace, write: Write) -> None:
        self.model, self.sampling, self.args, self.write = model, sampling, args, write
        self.stands_alone = args.raw or args.context is not None
        # A plain prompt has no earlier turns.
        self.remembers = model.encoder.prompt_format.style == "chat" and not self.stands_alone
        self._history: tuple[Message, ...] = ()
        self._waiting: Sequence[Message] = ()  # the last reply's calls that have no result yet

    def run(self) -> None:
        saved = self.model.saved_format
        if saved and saved.kind == "squad" and not self.stands_alone:
            warn("the model was trained on questions about a passage; give --context, or the prompt goes as typed")
        if self.args.prompt is not None:
            self._answer(self._example_of(self.args.prompt))
            return
        self._example_of("?")  # so that flags which do not fit the template are refused before anyone types
        _ = self.model.wrapper  # loads the weights now, and not after the first message
        commands = "Each line is answered on its own"
        if self.remembers:
            commands = "/new forgets the conversation; /tools FILE gives tools"
        say(f"Type a message. {commands}; /exit or Ctrl-D leaves.")
        # Every rank gets the line, since all take part in the reply.
        while (line := self.model.ranks.run_on_rank0(_next_line)) not in (None, "/exit"):
            try:
                self._take(line or "")
            except InputError as error:  # a slip should not cost the conversation
                warn(str(error))

    def _example_of(self, text: str) -> Example:
        if self.args.raw:
            return Example(kind="text", prompt=text)
        fields = dict(field.split("=", 1) for field in self.args.field or ())
        return as_example(text, self.model.data.prompt_template, self.args.context, fields)

    def _answer(self, example: Example) -> str:
        """Print the reply, and return it."""
        model, as_json, text = self.model, self.args.json, None
        if model.labels_of(example) and not self.sampling.options():
            (text,) = model.predictions([example], self.sampling)
            self.write("" if as_json else text or "")
        if text is None:
            text = model.reply(example, self.sampling, None if as_json else self.write)
        self.write((json.dumps(text.as_row()) if as_json else CUT_MARK * text.cut_short) + "\n")
        return text

    def _take(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        if line == "/new":
            self._history, self._waiting = (), []
        elif command == "/tools" and self.remembers:
            if not rest:
                raise InputError("/tools needs a file with a JSON list of tools")
            self.model.use_tools(Path(rest.strip()))
            say(f"The prompt now has the {self.model.encoder.preamble.describe()}.")
        elif command == "/result" and self.remembers:
            self._take_result(rest.strip())
        elif command.startswith("/") and (meant := difflib.get_close_matches(command, COMMANDS, 1, cutoff=0.8)):
            fix = f"did you mean {meant[0]}?" if self.remembers else "each line is answered on its own"
            raise InputError(f"{line[:40]} is no command here; {fix}")
        elif line and self.remembers:
            asked, _ = as_messages(self._example_of(line))
            self._reply_to(asked)
        elif line:
            self._answer(self._example_of(line))

    def _take_result(self, text: str) -> None:
        if not self._waiting:
            raise InputError("/result answers a tool call, and none is waiting")
        call, *others = self._waiting
        result = {"role": "tool", "content": text, "name": call["function"]["name"], "tool_call_id": call["id"]}
        if not others:
            self._reply_to(result)
            return
        self._history, self._waiting = (*self._history, result), others
        self._ask_for_result()

    def _reply_to(self, turn: Message) -> None:
        example, limit = Example(kind="chat", messages=(*self._history, turn)), self.model.encoder.max_length
        if self._history and len(self.model.encoder.prompt_ids(example)) >= limit:
            raise InputError(f"that leaves no room in --max-length {limit}; type /new or something shorter")
        self._history = (*example.messages, self._as_message(self._answer(example)))
        self._waiting = self._history[-1].get("tool_calls", [])
        self._ask_for_result()

    def _as_message(self, reply: str) -> Message:
        """Return the reply with its calls apart, as a template needs them to write their results."""
        encoder = self.model.encoder
        message: Message = {"role": "assistant", "content": reply}
        if not encoder.preamble.tools:
            return message
        try:
            calls = encoder.call_syntax.calls(reply, encoder.preamble.tools)
        except Unreadable as error:
            warn(f"the chat template's tool calls cannot be read, as {error}")
            return message
        if any(call["name"] is None for call in calls):
            warn("the reply begins a tool call that is not in the chat template's syntax, so it is kept as text")
        elif calls:
            first = sum(len(turn.get("tool_calls", ())) for turn in self._history)
            made = [{"id": f"call{n:05}", "type": "function", "function": call} for n, call in enumerate(calls, first)]
            message |= {"content": encoder.call_syntax.before_calls(reply), "tool_calls": made}
        return message

    def _ask_for_result(self) -> None:
        if self._waiting:
            say(f"Type /result and what {self._waiting[0]['function']['name']} returns.")


def _next_line() -> str | None:
    """Return what was typed, or None at the end of the input."""
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    return line.strip() if line else None
