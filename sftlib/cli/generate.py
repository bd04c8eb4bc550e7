"""`sftlib generate`: answer a prompt, every prompt of some data, or a person at the terminal."""

import argparse
import itertools
import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sftlib.cli.flags import add_flags, settings_from
from sftlib.cli.libraries import loading_libraries
from sftlib.cli.model_flags import add_model_and_data_flags
from sftlib.cli.output import Write, results_only
from sftlib.console import counted, say, warn
from sftlib.data.example import Example, Kind
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings
from sftlib.settings.generation import CUT_MARK, GenerationSettings
from sftlib.settings.inference import InferenceSettings
from sftlib.settings.steps import StepSettings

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
        from sftlib.data.corpus.first_look import check_files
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
            _answer_data(model, _data_to_answer(model, data), sampling, args.json, write)
        elif args.prompt is None:
            _chat(model, sampling, args, write)
        else:
            _note_missing_passage(model, args)
            _answer(model, _example(model, args.prompt, args), sampling, args.json, write)
        model.close()


def _data_to_answer(model: "LoadedModel", given: DataSettings) -> DataSettings:
    """The settings as in training, but without the saved response column where the prompt is known without it."""
    if model.data.prompt_column or model.data.prompt_template:
        return replace(model.data, response_column=given.response_column)
    return model.data


def _refuse_clashes(args: argparse.Namespace) -> None:
    # --data and --system are in `args` only if they were given.
    is_given = {
        "--context": args.context is not None,
        "--context-file": args.context_file is not None,
        "--field": args.field is not None,
        "--prompt": args.prompt is not None,
        "--raw": args.raw,
        "--system": "system" in args,
        "--tools": args.tools is not None,
    }
    idle = [flag for flag in ("--context", "--context-file", "--field", "--prompt", "--raw") if is_given[flag]]
    if "data" in args and idle:
        raise InputError(f"{idle[0]} has no effect with --data, whose rows are the prompts; drop one of them")
    idle = [flag for flag in ("--context", "--context-file", "--field", "--system", "--tools") if is_given[flag]]
    if args.raw and idle:
        raise InputError(f"{idle[0]} has no effect with --raw, which uses no prompt format; drop one of them")
    for field in args.field or ():
        if "=" not in field:
            raise InputError(f"--field {field} has no value; write it as NAME=TEXT")
    if args.context and os.path.isfile(args.context):  # noqa: PTH113 (a Path raises on a long name)
        way = {"context": None, "context_file": args.context}
        raise InputError(f"--context is the passage's own text, but {args.context} is a file", {"To read it": way})


def _example(model: "LoadedModel", text: str, args: argparse.Namespace) -> Example:
    """What was typed, as an example for the model's prompt format. With --raw it is a text to continue."""
    from sftlib.generation.prompting import as_example

    if args.raw:
        return Example(kind="text", prompt=text)
    fields = dict(field.split("=", 1) for field in args.field or ())
    return as_example(text, model.data.prompt_template, args.context, fields)


def _note_missing_passage(model: "LoadedModel", args: argparse.Namespace) -> None:
    if model.saved_format and model.saved_format.kind == "squad" and args.context is None and not args.raw:
        warn("the model was trained on questions about a passage; give one with --context, or the prompt goes as typed")


def _answer(model: "LoadedModel", example: Example, sampling: GenerationSettings, as_json: bool, write: Write) -> str:
    """Print the reply, as it is generated unless it is wanted as JSON, and return it."""
    if as_json:
        text = model.reply(example, sampling)
        write(json.dumps(_as_row(text)) + "\n")
    else:
        text = model.reply(example, sampling, write)
        write(CUT_MARK * text.cut_short + "\n")
    return text


def _chat(model: "LoadedModel", sampling: GenerationSettings, args: argparse.Namespace, write: Write) -> None:
    from sftlib.cli.chat import Chat

    _note_missing_passage(model, args)
    _example(model, "?", args)  # so that flags which do not fit the template are refused before anyone types
    _ = model.wrapper  # loads the weights now, and not after the first message
    # A plain prompt has no place for earlier turns.
    remembers = model.encoder.prompt_format.style == "chat" and not args.raw and args.context is None
    example_of = partial(_example, model, args=args)
    Chat(model, remembers, example_of, lambda example: _answer(model, example, sampling, args.json, write)).hold()


def _answer_data(
    model: "LoadedModel", data: DataSettings, sampling: GenerationSettings, as_json: bool, write: Write
) -> None:
    """Answer every row's prompt, a chunk at a time, so that results appear before a large file is done."""
    from sftlib.data.corpus.prepare import examples_of
    from sftlib.data.corpus.unlabelled import prompts_only
    from sftlib.data.readers.train_val_sources import evaluation_sources
    from sftlib.generation.prompting import up_to_last_reply

    sources = evaluation_sources(data, model.settings.offline)
    rows = examples_of(sources, prompts_only(data, sources), StepSettings.seed)
    announced: set[str] = set()
    done = 0
    too_long: list[tuple[int, Kind]] = []  # each one's tokens
    while chunk := list(itertools.islice(rows, EXAMPLES_PER_RANK * model.parallel.data_ranks)):
        for kind in sorted({example.kind for example in chunk} - announced):
            say(f"Prompt: {model.encoder.prompt_format.describe(kind)}")
            announced.add(kind)
            if kind == "pairs":
                model.require_template_choice()
        texts = model.replies([up_to_last_reply(example) for example in chunk], sampling, done)
        for example, text in zip(chunk, texts, strict=True):
            write(_result_line(example, text, as_json) + "\n")
            if text is None:
                too_long.append((max(map(len, model.encoder.prompts(up_to_last_reply(example)))), example.kind))
        done += len(chunk)
    if too_long:
        verb = "leaves" if len(too_long) == 1 else "leave"
        share = f"{len(too_long):,} of {counted(done, 'prompt')}"
        remedy = model.encoder.remedy(*max(too_long))
        warn(f"{share} {verb} no room in --max-length {model.encoder.max_length}; {remedy}")


def _result_line(example: Example, text: "ReplyText | None", as_json: bool) -> str:
    if as_json:
        return json.dumps({"id": example.id} | _as_row(text))
    if text is None:
        return f"[{example.id}] (too long to run)"
    return f"[{example.id}] {text}{CUT_MARK * text.cut_short}"


def _as_row(text: "ReplyText | None") -> dict[str, Any]:
    if text is not None and text.cut_short:
        return {"text": text, "cut_short": True}
    return {"text": text}
