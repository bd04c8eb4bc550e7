"""`sftlib generate`: answer a prompt, every prompt of some data, or a person at the terminal."""

import argparse
import itertools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from sftlib.cli.flags import add_flags, add_model_and_data_flags, settings_from
from sftlib.cli.output import Write, loading_libraries, results_only
from sftlib.console import counted, say, warn
from sftlib.data.example import Example, Kind
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings, StepSettings
from sftlib.settings.fields import as_flag
from sftlib.settings.inference import CUT_MARK, GenerationSettings, InferenceSettings

if TYPE_CHECKING:
    from sftlib.generation.generator import ReplyText
    from sftlib.inference import LoadedModel

EXAMPLES_PER_RANK = 256  # answered before their lines are printed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompt = parser.add_argument_group("prompt", "With neither --prompt nor --data, it holds a chat.")
    prompt.add_argument("--prompt", metavar="TEXT", help="the question or request, put into the model's prompt format")
    context = prompt.add_mutually_exclusive_group()
    context.add_argument("--context", metavar="TEXT", help="the passage that the question is about")
    context.add_argument("--context-file", type=Path, metavar="FILE", help="a text file that holds that passage")
    prompt.add_argument("--field", action="append", metavar="NAME=TEXT", help="a further field of the prompt template")
    prompt.add_argument("--tools", metavar="FILE", help="a JSON list of tools, in place of the saved ones; '' is none")
    prompt.add_argument("--raw", action="store_true", help="continue the text as it is, with no prompt format")
    prompt.add_argument("--json", action="store_true", help="print a JSON line for each prompt")
    add_flags(parser.add_argument_group("sampling"), GenerationSettings)
    add_model_and_data_flags(parser, "file, folder, glob or hub id whose prompts to answer; may be repeated")


def run(args: argparse.Namespace) -> None:
    settings = settings_from(args, InferenceSettings)
    data = settings_from(args, DataSettings)
    sampling = settings_from(args, GenerationSettings)
    _refuse_clashes(args)
    with results_only() as write:
        from sftlib.data.corpus.examples import check_files
        from sftlib.data.readers.files import read_passage

        check_files(data)
        if args.context_file:
            args.context = read_passage(args.context_file, data.encoding)
        with loading_libraries():
            from sftlib.inference import LoadedModel

        model = LoadedModel(settings, data, getattr(args, "system", None))
        if args.tools is not None:
            model.use_tools(args.tools)
        if data.data:
            _answer_data(model, sampling, args.json, write)
        else:
            _answer_typed(model, sampling, args, write)
        model.close()


def _refuse_clashes(args: argparse.Namespace) -> None:
    given = [name for name, value in vars(args).items() if value not in (None, False)]
    for flag, reason, names in (
        ("data", "whose rows are the prompts", ("context", "context_file", "field", "prompt", "raw")),
        ("raw", "which uses no prompt format", ("context", "context_file", "field", "system", "tools")),
    ):
        if flag in given and (idle := [name for name in names if name in given]):
            raise InputError(f"{as_flag(idle[0])} has no effect with --{flag}, {reason}; drop one of them")
    for field in args.field or ():
        if "=" not in field:
            raise InputError(f"--field {field} has no value; write it as NAME=TEXT")
    if args.context and os.path.isfile(args.context):  # noqa: PTH113 (a Path raises on a long name)
        way = {"context": None, "context_file": args.context}
        raise InputError(f"--context is the passage's own text, but {args.context} is a file", {"To read it": way})


def _answer_typed(model: "LoadedModel", sampling: GenerationSettings, args: argparse.Namespace, write: Write) -> None:
    """Answer --prompt, or else hold a chat."""
    from sftlib.cli.chat import Chat
    from sftlib.generation.prompting import as_example

    def example_of(text: str) -> Example:
        if args.raw:
            return Example(kind="text", prompt=text)
        fields = dict(field.split("=", 1) for field in args.field or ())
        return as_example(text, model.data.prompt_template, args.context, fields)

    def answer(example: Example) -> str:
        text = model.reply(example, sampling, None if args.json else write)
        write((json.dumps(_as_row(text)) if args.json else CUT_MARK * text.cut_short) + "\n")
        return text

    stands_alone = args.raw or args.context is not None
    if model.saved_format and model.saved_format.kind == "squad" and not stands_alone:
        warn("the model was trained on questions about a passage; give one with --context, or the prompt goes as typed")
    if args.prompt is not None:
        answer(example_of(args.prompt))
        return
    example_of("?")  # so that flags which do not fit the template are refused before anyone types
    _ = model.wrapper  # loads the weights now, and not after the first message
    remembers = model.encoder.prompt_format.style == "chat" and not stands_alone  # a plain prompt has no earlier turns
    Chat(model, remembers, example_of, answer).hold()


def _answer_data(model: "LoadedModel", sampling: GenerationSettings, as_json: bool, write: Write) -> None:
    """Answer every row's prompt, a chunk at a time, so that results appear before a large file is done."""
    from sftlib.data.corpus.columns import prompts_only
    from sftlib.data.corpus.examples import examples_of
    from sftlib.data.readers.sources import evaluation_sources
    from sftlib.generation.prompting import up_to_last_reply

    sources = evaluation_sources(model.data, model.settings.offline)
    data = prompts_only(model.data, sources, model.saved_format.first_label if model.saved_format else "A")
    rows = map(up_to_last_reply, examples_of(sources, data, StepSettings.seed))
    announced: set[Kind] = set()
    done = 0
    too_long: list[tuple[int, Kind]] = []  # each one's tokens
    while chunk := list(itertools.islice(rows, EXAMPLES_PER_RANK * model.parallel.data_ranks)):
        for kind in sorted({example.kind for example in chunk} - announced):
            say(f"Prompt: {model.encoder.prompt_format.describe(kind)}")
            announced.add(kind)
            if kind == "pairs":
                model.require_template_choice()
        for example, text in zip(chunk, model.replies(chunk, sampling, done), strict=True):
            shown = "(too long to run)" if text is None else text + CUT_MARK * text.cut_short
            write((json.dumps({"id": example.id} | _as_row(text)) if as_json else f"[{example.id}] {shown}") + "\n")
            if text is None:
                too_long.append((max(map(len, model.encoder.prompts(example))), example.kind))
        done += len(chunk)
    if too_long:
        verb = "leaves" if len(too_long) == 1 else "leave"
        share = f"{len(too_long):,} of {counted(done, 'prompt')}"
        remedy = model.encoder.remedy(*max(too_long))
        warn(f"{share} {verb} no room in --max-length {model.encoder.max_length}; {remedy}")


def _as_row(text: "ReplyText | None") -> dict[str, object]:
    if text is not None and text.cut_short:
        return {"text": text, "cut_short": True}
    return {"text": text}
