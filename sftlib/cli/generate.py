"""`sftlib generate`: answer a prompt, every prompt of some data, or a person at the terminal."""

import argparse
import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from sftlib.cli import prediction_file
from sftlib.cli.flags import add_flags, add_model_and_data_flags, settings_from
from sftlib.cli.output import Write, loading_libraries, refuse_overwriting, require_writable, results_only
from sftlib.cli.prediction_file import PREDICTION, PROBABILITY
from sftlib.console import counted, counting_rows, say, tell, waiting_for, warn
from sftlib.data.example import Example, Kind
from sftlib.errors import InputError
from sftlib.paths import are_private
from sftlib.settings.data import DataSettings, StepSettings
from sftlib.settings.fields import as_flag
from sftlib.settings.inference import CUT_MARK, GenerationSettings, InferenceSettings

if TYPE_CHECKING:
    from sftlib.data.readers.sources import Source
    from sftlib.generation.generator import ReplyText
    from sftlib.inference import LoadedModel

T = TypeVar("T")

EXAMPLES_PER_RANK = 128  # answered before their lines are written
LEAST_ROOM = 1024  # new tokens for a row, however short the sequences that the model was tuned on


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
            from sftlib.inference import LoadedModel

        model = LoadedModel(settings, data, getattr(args, "system", None))
        if args.tools is not None:
            model.use_tools(args.tools)
        if args.output:
            _save_predictions(model, sampling, args)
        elif data.data:
            _print_predictions(model, sampling, args.json, write)
        else:
            _answer_typed(model, sampling, args, write)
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
        prediction_file.require_known_kind(args.output)
        require_writable({"output": args.output})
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
        text = None
        if model.labels_of(example) and not sampling.options():
            (text,) = model.predictions([example], sampling)
            write("" if args.json else text or "")
        if text is None:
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


def _print_predictions(model: "LoadedModel", sampling: GenerationSettings, as_json: bool, write: Write) -> None:
    from sftlib.data.corpus.examples import examples_of

    rows = ((example.id, example) for example in examples_of(*_prompts_of(model), StepSettings.seed))
    for id, text in itertools.chain.from_iterable(_predicted(model, rows, sampling)):
        shown = "(too long to run)" if text is None else text + CUT_MARK * text.cut_short
        write((json.dumps({"id": id} | _as_row(text)) if as_json else f"[{id}] {shown}") + "\n")


def _save_predictions(model: "LoadedModel", sampling: GenerationSettings, args: argparse.Namespace) -> None:
    from sftlib.data.corpus.examples import examples_of, files_of, rows_with_examples

    path, (sources, data) = args.output, _prompts_of(model)
    refuse_overwriting({"output": path}, args, data, [model.settings.model, model.source.name])
    # All rows are read first, so that a bad one stops the job before it starts.
    prompts = map(model.to_answer, examples_of(sources, data, StepSettings.seed))
    kinds = {bool(model.labels_of(example)) for example in prompts}
    has_labels = True in kinds and not sampling.options()
    added = [PREDICTION, PROBABILITY] if has_labels else [PREDICTION]
    columns = prediction_file.columns_of((fields for fields, _ in rows_with_examples(sources, data)), added)
    total = sum(1 for _ in rows_with_examples(sources, data))

    job = model.fingerprint(sampling, [source.fingerprint() for source in sources])
    is_private = are_private(files_of(data), path.parent)
    files: list[prediction_file.PredictionFile] = []  # on the first rank alone

    def start() -> int:
        files.append(prediction_file.PredictionFile(path, columns, job, is_private))
        return files[0].done

    done = model.ranks.run_on_rank0(start)
    if done:
        say(f"Going on after the {counted(done, 'row')} that {path} has.")
    elif total > EXAMPLES_PER_RANK:
        say("If this is stopped, the same command goes on from the last row that was written.")
    rows = itertools.islice(rows_with_examples(sources, data), done, None)
    cut_short = 0
    with counting_rows("Predicting", total, done) as count:
        for chunk in _predicted(model, rows, sampling, done):
            for file in files:
                file.add([fields | _as_cells(text, has_labels) for fields, text in chunk])
            cut_short += sum(text is not None and text.cut_short for _, text in chunk)
            count(len(chunk))
    for file in files:
        file.finish()
    if cut_short:
        warn(f"{cut_short:,} of the predictions had not stopped, and end in{CUT_MARK}; raise --max-new-tokens")
    say(f"Wrote {counted(total, 'row')} to {path}")


def _prompts_of(model: "LoadedModel") -> "tuple[list[Source], DataSettings]":
    from sftlib.data.corpus.columns import prompts_only
    from sftlib.data.readers.sources import evaluation_sources

    sources = evaluation_sources(model.data, model.settings.offline)
    return sources, prompts_only(model.data, sources, model.saved_format.first_label if model.saved_format else "A")


def _predicted(
    model: "LoadedModel", rows: Iterator[tuple[T, Example | None]], sampling: GenerationSettings, done: int = 0
) -> "Iterator[list[tuple[T, ReplyText | None]]]":
    """Each row's key with its reply, a chunk at a time, so that results appear before a large file is done."""
    longest = model.saved_format.longest if model.saved_format else None
    if longest and sampling.max_new_tokens is None:  # or a reply that never stops would hold up all the rows
        sampling = replace(sampling, max_new_tokens=max(LEAST_ROOM, 2 * longest))
    announced: set[Kind] = set()
    too_long: list[tuple[int, Kind]] = []  # each one's tokens
    while chunk := list(itertools.islice(rows, EXAMPLES_PER_RANK * model.parallel.data_ranks)):
        examples = {number: model.to_answer(example) for number, (_, example) in enumerate(chunk) if example}
        # Later chunks have the count of rows to show.
        waiting = contextlib.nullcontext() if announced else waiting_for("answering the first rows", tell)
        for kind in sorted({example.kind for example in examples.values()} - announced):
            say(f"Prompt: {model.encoder.prompt_format.describe(kind)}")
            announced.add(kind)
            if kind == "pairs":
                model.require_template_choice()
        with waiting:
            texts = dict(zip(examples, model.predictions(list(examples.values()), sampling, done), strict=True))
        for example in (examples[number] for number, text in texts.items() if text is None):
            too_long.append((max(map(len, model.encoder.prompts(example))), example.kind))
        yield [(key, texts.get(number)) for number, (key, _) in enumerate(chunk)]
        done += len(chunk)
    if too_long:
        verb = "leaves" if len(too_long) == 1 else "leave"
        share = f"{len(too_long):,} of {counted(done, 'prompt')}"
        remedy = model.encoder.remedy(*max(too_long))
        warn(f"{share} {verb} no room in --max-length {model.encoder.max_length}; {remedy}")


def _as_row(text: "ReplyText | None") -> dict[str, object]:
    if text is not None and text.cut_short:
        return {"text": text, "cut_short": True}
    if text is not None and text.probability is not None:
        return {"text": text, PROBABILITY: round(text.probability, 4)}
    return {"text": text}


def _as_cells(text: "ReplyText | None", has_labels: bool) -> dict[str, object]:
    cells: dict[str, object] = {PREDICTION: None if text is None else text + CUT_MARK * text.cut_short}
    return cells | {PROBABILITY: _as_row(text).get(PROBABILITY)} if has_labels else cells
