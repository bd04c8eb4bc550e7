"""`sftlib evaluate`: a model's loss and scores, or the scores of a file of predictions."""

import argparse
import itertools
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sftlib.checkpoint import layout
from sftlib.cli.flags import MODEL_FLAGS, add_flags, add_model_and_data_flags, given, settings_from
from sftlib.cli.output import Write, loading_libraries, results_only
from sftlib.console import counted, is_first_rank, say, waiting_for
from sftlib.errors import InputError
from sftlib.paths import are_private
from sftlib.settings.data import DataSettings, StepSettings
from sftlib.settings.fields import as_flag
from sftlib.settings.inference import InferenceSettings
from sftlib.settings.run import ScoringSettings

if TYPE_CHECKING:
    from sftlib.evaluation.evaluator import Evaluator
    from sftlib.evaluation.scores import Prediction

_NEED_A_MODEL = {*MODEL_FLAGS, "max_new_tokens", "save_predictions", "save_losses", "system", "tools"} - {"offline"}
# What a run, a checkpoint or a model keeps in its folder. Results that were saved beside these may be saved again.
_MODEL_FILES = (
    *(*layout.RUN_FILES, f"{layout.FINAL}/*", f"{layout.CHECKPOINTS}/**/*"),
    *("hf_*/*", f"{layout.OPTIMIZER}/*", "context/*", layout.TRAINER, layout.MANIFEST),
    *("*config.json", "*.safetensors*", "*.bin", "*token*", "*.jinja", "vocab.*", "merges.txt"),
    *("prompt_format.json", "adapter_base.json", "README.md"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = "a run's own validation data, or the bundled sample for a model trained elsewhere"
    add_model_and_data_flags(parser, f"file, folder, glob or hub id; may be repeated (default: {default})")
    scoring = parser.add_argument_group("scoring", argument_default=argparse.SUPPRESS)
    add_flags(scoring, ScoringSettings, {"max_new_tokens", "metric"})
    add_flags(scoring, StepSettings, {"seed"})
    files = {
        "--predictions": "score this {id: text} JSON file instead of a model",
        "--save-predictions": "write the model's answers as such a file",
        "--save-answers": "write each prompt, reference, output and score as a JSON line",
        "--save-losses": "write each example's source, place, loss and targets as a JSON line, the worst first",
    }
    for flag, help in files.items():
        scoring.add_argument(flag, type=Path, metavar="FILE", help=help)
    scoring.add_argument("--tools", metavar="FILE", help="a JSON list of tools, for rows without their own; '' is none")
    scoring.add_argument("--show", type=int, default=5, metavar="N", help="answers to show (default: %(default)s)")
    scoring.add_argument("--json", action="store_true", default=False, help="print the scores as one JSON object")


def run(args: argparse.Namespace) -> None:
    from sftlib.data.corpus.examples import check_files

    data, seed = settings_from(args, DataSettings), settings_from(args, StepSettings).seed
    if args.show < 0:
        raise InputError(f"--show must be at least 0, not {args.show}")
    for name, path in _outputs(args).items():
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise InputError(f"{as_flag(name)} {path} cannot be written; name a file in a folder that you may write to")
    check_files(data)
    with results_only() as write:
        if "predictions" in args:
            _score_file(args, data, seed, write)
        else:
            _score_model(args, data, write)


def _score_file(args: argparse.Namespace, data: DataSettings, seed: int, write: Write) -> None:
    from sftlib.data.corpus.examples import examples, files_of
    from sftlib.evaluation import table
    from sftlib.evaluation.own_scores import load_metrics, own_scores
    from sftlib.evaluation.prediction_files import read_predictions
    from sftlib.evaluation.scores import with_counts

    idle = sorted(name for name in _NEED_A_MODEL if getattr(args, name, False) is not False)
    if idle:
        raise InputError(f"{as_flag(idle[0])} has no effect with --predictions, which runs no model; drop one of them")
    _refuse_overwriting(args, data)
    answers = read_predictions(args.predictions, examples(data, seed, offline=getattr(args, "offline", False)))
    scores, failures = own_scores(load_metrics(settings_from(args, ScoringSettings).metric), answers)
    answers = [replace(answer, own_scores=own) for answer, own in zip(answers, scores, strict=True)]
    result = {"examples": len(answers)} | with_counts(answers)
    result["missing"] = result.pop("too_long", 0)  # here, those without an output are not in the file
    _report(args, result, answers, write)
    if "save_answers" in args:
        _save(args.save_answers, table.as_lines(answers), are_private(files_of(data), args.save_answers.parent))
    if failures:
        raise InputError("\n".join(failures))


def _score_model(args: argparse.Namespace, data: DataSettings, write: Write) -> None:
    if "model" not in args:
        raise InputError("there is nothing to evaluate; give --model, or --predictions to score a file")
    settings = settings_from(args, InferenceSettings)
    scoring = settings_from(args, ScoringSettings)

    with loading_libraries():
        from sftlib.evaluation import table
        from sftlib.evaluation.evaluator import Evaluator
        from sftlib.evaluation.prediction_files import as_predictions
        from sftlib.inference import LoadedModel

    seed, system, tools = (getattr(args, name, None) for name in ("seed", "system", "tools"))
    model, dataset = LoadedModel(settings, data).on_data(given(args, DataSettings), seed, system, tools)
    _refuse_overwriting(args, model.data, model.source.name)  # which may be the run's own data, and an adapter's base
    evaluator = Evaluator.of(dataset, scoring)
    _require_answers_to_save(args, evaluator, is_turned_off=scoring.max_new_tokens == 0)
    if "save_losses" in args and not len(dataset):
        raise InputError("--save-losses has nothing to write, as every example is overlong; use --overlong truncate")
    for kind in dict.fromkeys(prompt.kind for prompt in evaluator.prompts):
        say(f"Prompt: {model.encoder.prompt_format.describe(kind)}")
    if evaluator.prompts and not evaluator.runnable and not len(dataset):
        raise InputError(f"there is nothing to measure: {evaluator.too_long_warning()}")
    evaluator.warn()
    if evaluator.runnable:
        count = counted(len(evaluator.prompts), "question")
        say(f"Scores: greedy answers of up to {evaluator.limit_in_words} to {count}")

    with waiting_for("evaluating"):
        evaluation = model.run(evaluator)
    if dataset.overlong:
        verb = "is" if dataset.overlong == 1 else "are"
        outcome = "so there is no loss" if evaluation.losses is None else "and not in the loss"
        say(f"{counted(dataset.overlong, 'example')} {verb} over --max-length {model.encoder.max_length}, {outcome}.")
    _report(args, model.result(evaluation, dataset), evaluation.predictions, write)
    for name, text_of in {"save_answers": table.as_lines, "save_predictions": as_predictions}.items():
        if path := getattr(args, name, None):
            _save(path, text_of(evaluation.predictions), dataset.is_private(path.parent))
    if "save_losses" in args and evaluation.losses:
        _save(args.save_losses, "".join(json.dumps(row) + "\n" for row in evaluation.losses.worst_first()))
    model.close()
    if evaluation.failures:
        raise InputError("a --metric failed, as the warning above says; all else was measured")


def _refuse_overwriting(args: argparse.Namespace, data: DataSettings, base: str | None = None) -> None:
    from sftlib.data.corpus.examples import files_of

    uses = dict.fromkeys(files_of(data), "a file of the data")
    for name in ("predictions", "chat_template", "tools"):
        if name in args:
            uses[getattr(args, name)] = f"the file of {as_flag(name)}"
    models = [base, *(getattr(args, name, None) for name in ("model", "base_model", "chat_template"))]
    for model, pattern in itertools.product(filter(None, models), _MODEL_FILES):
        uses |= dict.fromkeys(Path(model).expanduser().glob(pattern), "a file of the model or of its run")
    for metric in getattr(args, "metric", ()):
        module = metric.rpartition(":")[0]
        uses |= dict.fromkeys([Path(module), Path(f"{module.replace('.', '/')}.py")], "the file of --metric")
    taken = {os.path.realpath(path): use for path, use in uses.items()}
    for name, path in _outputs(args).items():
        if use := taken.get(os.path.realpath(path)):
            raise InputError(f"{as_flag(name)} {path} would replace {use}; name another file")
        taken[os.path.realpath(path)] = f"the file of {as_flag(name)}"


def _require_answers_to_save(args: argparse.Namespace, evaluator: "Evaluator", is_turned_off: bool) -> None:
    """Refuse before the weights load, so that nobody waits for a file that cannot be written."""
    from sftlib.evaluation.prediction_files import require_distinct

    outputs = [name for name in _outputs(args) if name != "save_losses"]
    if outputs and not evaluator.prompts:
        cause = "--max-new-tokens is 0" if is_turned_off else "the data has no prompts to answer"
        raise InputError(f"{as_flag(outputs[0])} needs generated answers, but {cause}; drop it")
    if "save_predictions" in args:
        require_distinct([prompt.id for prompt in evaluator.prompts], "--save-predictions")


def _report(args: argparse.Namespace, result: dict[str, Any], answers: "list[Prediction]", write: Write) -> None:
    from sftlib.evaluation import scores, table

    if args.json:
        finite = json.loads(json.dumps(result), parse_constant=lambda _: None)  # JSON has no NaN or infinity
        write(json.dumps(finite) + "\n")
        return
    if args.show and any(answer.output is not None for answer in answers):
        write(table.render(answers, args.show) + "\n\n")
    model, step, unseen = (result.pop(name, None) for name in ("model", "step", "unseen"))
    if model:
        write(f"Model: {model}" + f", step {step}" * (step is not None) + "\n")
    write(f"{counted(result['examples'], 'example')}: {scores.in_words(result)}\n")
    if unseen:
        trained = f"The run trained on {result['examples'] - unseen['examples']:,} of them"
        write(f"{trained}. {counted(unseen['examples'], 'unseen example')}: {scores.in_words(unseen)}\n")


def _save(path: Path, text: str, is_private: bool = False) -> None:
    from sftlib.checkpoint import atomic

    if is_first_rank():
        with atomic.writing(path):
            atomic.write_text(path, text, is_private)


def _outputs(args: argparse.Namespace) -> dict[str, Path]:
    return {name: getattr(args, name) for name in ("save_predictions", "save_answers", "save_losses") if name in args}
