"""`sftlib evaluate`: the loss and scores of a model or of several side by side, or those of a file of predictions."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sftlib.cli.flags import MODEL_FLAGS, add_flags, add_model_and_data_flags, given, settings_from
from sftlib.cli.output import Write, loading_libraries, refuse_overwriting, require_writable, results_only
from sftlib.console import counted, is_first_rank, say
from sftlib.errors import InputError
from sftlib.paths import are_private
from sftlib.settings.data import DataSettings, StepSettings
from sftlib.settings.fields import as_flag
from sftlib.settings.inference import InferenceSettings
from sftlib.settings.model import MODEL_HELP
from sftlib.settings.run import ScoringSettings

if TYPE_CHECKING:
    from sftlib.evaluation.evaluator import Evaluation, Evaluator
    from sftlib.evaluation.scored_rows import ScoredRows
    from sftlib.evaluation.scores import Prediction
    from sftlib.inference import LoadedModel

_METRIC_FAILED = "a --metric failed, as the warning above says; all else was measured"
_NEED_A_MODEL = MODEL_FLAGS - {"offline"}
_NEED_A_MODEL |= {"max_new_tokens", "save_predictions", "save_losses", "system", "tools", "labels"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = "a run's own validation data, or the bundled sample for a model trained elsewhere"
    data_help = f"file, folder, glob or hub id; may be repeated (default: {default})"
    add_model_and_data_flags(parser, data_help, f"{MODEL_HELP}; repeat it to compare models on the same rows")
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
    require_writable(_outputs(args))
    check_files(data)
    with results_only() as write:
        if "predictions" in args:
            _score_file(args, data, seed, write)
        elif "model" not in args:
            raise InputError("there is nothing to evaluate; give --model, or --predictions to score a file")
        elif len(args.model) > 1:
            _compare(args, data, write)
        else:
            _score_model(args, data, write)


def _score_file(args: argparse.Namespace, data: DataSettings, seed: int, write: Write) -> None:
    from sftlib.data.corpus.examples import examples, files_of
    from sftlib.evaluation import table
    from sftlib.evaluation.breakdown import breakdown
    from sftlib.evaluation.own_scores import load_metrics, with_own_scores
    from sftlib.evaluation.prediction_files import read_predictions
    from sftlib.evaluation.scores import with_counts

    idle = sorted(name for name in _NEED_A_MODEL if getattr(args, name, False) is not False)
    if idle:
        raise InputError(f"{as_flag(idle[0])} has no effect with --predictions, which runs no model; drop one of them")
    refuse_overwriting(_outputs(args), args, data)
    answers = read_predictions(args.predictions, examples(data, seed, offline=getattr(args, "offline", False)))
    answers, failures = with_own_scores(load_metrics(settings_from(args, ScoringSettings).metric), answers)
    result = {"examples": len(answers)} | with_counts(answers) | breakdown(answers)
    result["missing"] = result.pop("too_long", 0)  # here, those without an output are not in the file
    _report(args, result, answers, write)
    if "save_answers" in args:
        _save(args.save_answers, table.as_lines(answers), are_private(files_of(data), args.save_answers.parent))
    if failures:
        raise InputError("\n".join(failures))


def _score_model(args: argparse.Namespace, data: DataSettings, write: Write) -> None:
    ((model, rows, evaluator),) = _prepared(args, data)
    from sftlib.evaluation import table
    from sftlib.evaluation.prediction_files import as_predictions, require_distinct

    dataset = evaluator.dataset
    # The data may be the run's own, and the source an adapter's base.
    refuse_overwriting(_outputs(args), args, rows.data, [*args.model, model.source.name])
    # Refused before the weights load, so that nobody waits for a file that cannot be written.
    for name in _outputs(args):
        if name == "save_losses" and not len(dataset):
            raise InputError("--save-losses has no losses, as every example is overlong; use --overlong truncate")
        if name != "save_losses" and not evaluator.prompts:
            raise InputError(f"{as_flag(name)} needs data with prompts, and --max-new-tokens above 0; drop it")
    if "save_predictions" in args:
        require_distinct([prompt.id for prompt in evaluator.prompts], "--save-predictions")
    evaluation = _run(model, evaluator)
    _report(args, model.name_and_step() | rows.result(evaluation), evaluation.predictions, write)
    for name, text_of in {"save_answers": table.as_lines, "save_predictions": as_predictions}.items():
        if path := getattr(args, name, None):
            _save(path, text_of(evaluation.predictions), dataset.is_private(path.parent))
    if "save_losses" in args and evaluation.losses:
        _save(args.save_losses, "".join(json.dumps(row) + "\n" for row in evaluation.losses.worst_first()))
    model.close()
    if evaluation.failures:
        raise InputError(_METRIC_FAILED)


def _compare(args: argparse.Namespace, data: DataSettings, write: Write) -> None:
    """One model is in memory at a time."""
    for name in _outputs(args):
        raise InputError(f"{as_flag(name)} takes the results of one model; evaluate each by itself for that")
    prepared = _prepared(args, data)
    from sftlib.evaluation.comparison import as_table, differences

    evaluations, results = [], []
    first_model, _, first = prepared[0]
    if first.dataset.has_preferences and len({own.dataset.fingerprint for _, _, own in prepared}) > 1:
        cause = "the models read the pairs as different tokens, so their preferences do not compare"
        raise InputError(cause, {"To compare them on the chosen replies": {"response_column": "chosen"}})
    reference = first_model.reference(first, may_be_itself=True) if first.dataset.has_preferences else None
    for model, rows, evaluator in prepared:
        say(f"Model: {model.settings.model}")
        evaluations.append(_run(model, replace(evaluator, reference=reference)))
        results.append(model.name_and_step() | rows.result(evaluations[-1]))
        model.unload()
    found = [differences(evaluations[0], other) for other in evaluations[1:]]
    if args.json:
        write(_as_json({"models": results, "differences": found}))
    else:
        write(f"{counted(results[0]['examples'], 'example')}\n{as_table(results, found)}\n")
        for result in (result for result in results if "unseen" in result):
            trained = result["examples"] - result["unseen"]["examples"]
            write(f"{result['model']} was trained on {trained:,} of these rows, which favours it.\n")
    model.close()
    if any(evaluation.failures for evaluation in evaluations):
        raise InputError(_METRIC_FAILED)


def _prepared(args: argparse.Namespace, data: DataSettings) -> "list[tuple[LoadedModel, ScoredRows, Evaluator]]":
    """Each model with its rows, and no weights yet. The first that sftlib has tuned decides the rows and the labels."""
    each = [InferenceSettings(**given(args, InferenceSettings) | {"model": name}) for name in args.model]
    scoring = settings_from(args, ScoringSettings)
    with loading_libraries():
        from sftlib.evaluation.evaluator import Evaluator
        from sftlib.evaluation.scored_rows import Request
        from sftlib.inference import LoadedModel

    models = [LoadedModel(settings, data) for settings in each]
    request = Request(given(args, DataSettings), *map(vars(args).get, ("seed", "system", "tools")))
    leader = next((model for model in models if model.saved_format), models[0])
    leading = _, first_rows = leader.on_data(request)
    labels = first_rows.labels()
    scored = []
    for model in models:
        try:
            scored.append(leading if model is leader else model.on_data(request, first_rows))
        except InputError as error:
            raise InputError(
                f"--model {model.settings.model} cannot take the rows: {error.cause}", error.ways
            ) from error
    return [(model, rows, Evaluator.of(rows.dataset, scoring, labels)) for model, rows in scored]


def _run(model: "LoadedModel", evaluator: "Evaluator") -> "Evaluation":
    dataset = evaluator.dataset
    for kind in dict.fromkeys(prompt.kind for prompt in evaluator.prompts):
        say(f"Prompt: {model.encoder.prompt_format.describe(kind)}")
    if evaluator.runnable:
        say(f"Scores: {evaluator.in_words()}")
    evaluation = model.run(evaluator)
    if dataset.overlong:
        overlong = counted(dataset.overlong, "example")
        say(f"The loss leaves out {overlong} over --max-length {model.encoder.max_length}.")
    return evaluation


def _report(args: argparse.Namespace, result: dict[str, Any], answers: "list[Prediction]", write: Write) -> None:
    from sftlib.evaluation import breakdown, scores, table

    if args.json:
        write(_as_json(result))
        return
    if args.show and any(answer.output is not None for answer in answers):
        write(table.render(answers, args.show) + "\n\n")
    for part in breakdown.as_tables(result):
        write(part + "\n\n")
    model, step, unseen = (result.pop(name, None) for name in ("model", "step", "unseen"))
    if model:
        write(f"Model: {model}" + f", step {step}" * (step is not None) + "\n")
    write(f"{counted(result['examples'], 'example')}: {scores.in_words(result)}\n")
    if unseen:
        trained = f"The run trained on {result['examples'] - unseen['examples']:,} of them"
        write(f"{trained}. {counted(unseen['examples'], 'unseen example')}: {scores.in_words(unseen)}\n")


def _as_json(result: dict[str, Any]) -> str:
    finite = json.loads(json.dumps(result), parse_constant=lambda _: None)  # JSON has no NaN or infinity
    return json.dumps(finite) + "\n"


def _save(path: Path, text: str, is_private: bool = False) -> None:
    from sftlib.checkpoint import atomic

    if is_first_rank():
        with atomic.writing(path):
            atomic.write_text(path, text, is_private)


def _outputs(args: argparse.Namespace) -> dict[str, Path]:
    return {name: getattr(args, name) for name in ("save_predictions", "save_answers", "save_losses") if name in args}
