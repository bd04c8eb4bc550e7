"""`sftlib generate`: answer a prompt, every prompt of some data, or a person at the terminal."""

import argparse
import os
from pathlib import Path

from sftlib.cli.flags import add_flags, add_model_and_data_flags, settings_from
from sftlib.cli.output import SEPARATORS, loading_libraries, require_writable, results_only
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings
from sftlib.settings.fields import as_flag
from sftlib.settings.inference import GenerationSettings, InferenceSettings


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
    output_help = "with --data, write each row with all its columns and its prediction, as .csv, .tsv or .jsonl"
    prompt.add_argument("--output", type=Path, metavar="FILE", help=output_help)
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
            from sftlib.cli.chat import Chat
            from sftlib.cli.predictions import print_predictions, save_predictions
            from sftlib.inference import LoadedModel

        model = LoadedModel(settings, data, getattr(args, "system", None))
        if args.tools is not None:
            model.use_tools(args.tools)
        if args.output:
            save_predictions(model, sampling, args)
        elif data.data:
            print_predictions(model, sampling, args.json, write)
        else:
            Chat(model, sampling, args, write).run()
        model.close()


def _refuse_clashes(args: argparse.Namespace) -> None:
    given = [name for name, value in vars(args).items() if value not in (None, False)]
    for flag, reason, names in (
        ("data", "whose rows are the prompts", ("context", "context_file", "field", "prompt", "raw")),
        ("raw", "which uses no prompt format", ("context", "context_file", "field", "system", "tools")),
        ("output", "which gives back every row in a file", ("json", "max_val")),
    ):
        if flag in given and (idle := [name for name in names if name in given]):
            raise InputError(f"{as_flag(idle[0])} has no effect with --{flag}, {reason}; drop one of them")
    if args.output:
        if "data" not in given:
            raise InputError("--output gives back the rows of --data with their predictions; add --data")
        if args.output.suffix.lower() not in SEPARATORS:
            raise InputError(f"--output {args.output} must end in .csv, .tsv or .jsonl, which says how it is written")
        require_writable({"output": args.output})
    for field in args.field or ():
        if "=" not in field:
            raise InputError(f"--field {field} has no value; write it as NAME=TEXT")
    if args.context and os.path.isfile(args.context):  # noqa: PTH113 (a Path raises on a long name)
        way = {"context": None, "context_file": args.context}
        raise InputError(f"--context is the passage's own text, but {args.context} is a file", {"To read it": way})
