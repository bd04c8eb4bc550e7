"""`sftlib export`: a plain model folder or a GGUF file, from a run, a checkpoint or an adapter."""

import argparse
import shlex
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from sftlib.checkpoint import atomic, layout
from sftlib.cli.flags import add_flags, settings_from
from sftlib.cli.output import loading_libraries
from sftlib.console import say, waiting_for, warn
from sftlib.errors import InputError
from sftlib.paths import can_copy, require_folder_name
from sftlib.settings.fields import as_flag
from sftlib.settings.model import ModelSettings

if TYPE_CHECKING:
    from sftlib.data.example import Example
    from sftlib.inference import LoadedModel

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
CHECKED_PROMPTS = 500
_ONLY_FOR_GGUF = ("quantize", "llama_cpp", "data", "allow_differences")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a run's folder, a checkpoint, an adapter (which is merged) or a model folder")
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--dtype",
        choices=[*DTYPES, *DTYPES.values()],
        metavar="|".join(DTYPES),
        help="of the weights (default: the base model's, and fp16 for GGUF)",
    )
    parser.add_argument(
        "--format", choices=["hf", "gguf"], default="hf", help="gguf is for llama.cpp and Ollama (default: %(default)s)"
    )
    gguf = parser.add_argument_group("gguf")
    gguf.add_argument(
        "--quantize",
        type=str.lower,
        metavar="TYPE",
        help="one of llama.cpp's, such as q8_0 or q4_k_m (default: q4_0 for a model trained for it, else none)",
    )
    gguf.add_argument(
        "--llama-cpp", type=Path, metavar="DIR", help="llama.cpp's folder (default: $LLAMA_CPP, the PATH)"
    )
    gguf.add_argument(
        "--data",
        action="append",
        default=[],
        metavar="SOURCE",
        help="prompts to check the file on (default: the run's own)",
    )
    gguf.add_argument(
        "--allow-differences",
        action="store_true",
        help="export although llama.cpp or Ollama would frame a chat otherwise than training did, or answer otherwise",
    )
    add_flags(parser, ModelSettings, {"base_model", "revision", "trust_remote_code", "offline"})


def run(arguments: argparse.Namespace) -> None:
    require_folder_name("--output", arguments.output, "export to a folder, and upload that")
    require_folder_name("export", arguments.source)
    source, output = Path(arguments.source), Path(arguments.output)
    _require_free(output)
    if not source.is_dir():
        raise InputError(f"{source} is not a folder; give a run's folder, a checkpoint or a model folder")
    settings = settings_from(arguments, ModelSettings)
    dtype = DTYPES.get(arguments.dtype, arguments.dtype)  # "bf16" and "bfloat16" are both taken
    if arguments.format == "gguf":
        _to_gguf(arguments, settings, dtype or "float16")
        return
    for name in _ONLY_FOR_GGUF:
        if getattr(arguments, name):
            raise InputError(f"{as_flag(name)} applies only to a GGUF file; add --format gguf")
    say(f"Exporting {source}.")
    exported = _to_folder(source, output, settings, dtype)
    say(f"Exported {exported} to {output}, and checked it by loading it.")


def _require_free(output: Path) -> None:
    if output.exists() and not atomic.is_empty(output):
        raise InputError(f"--output {output} exists and is not empty; choose a new folder")
    for file in filter(Path.is_file, output.parents):
        raise InputError(f"--output {output} lies below {file}, which is a file; choose a new folder")
    if output.suffix == ".gguf":
        raise InputError(f"--output names a folder, which also gets a Modelfile; give {output.with_suffix('')}")


@waiting_for("exporting")
def _to_folder(given: Path, output: Path, settings: ModelSettings, dtype_name: str | None) -> str:
    """Export a plain model, and say in words what it was made of."""
    import torch  # only now, as it takes seconds

    from sftlib.checkpoint.export import export, merged
    from sftlib.checkpoint.locate import exportable
    from sftlib.checkpoint.verify import saved_sample
    from sftlib.model.base_files import TOKENIZER
    from sftlib.reporting.model_card import card_for_export

    source, dtype = exportable(given), getattr(torch, dtype_name) if dtype_name else None
    weights = layout.model_folder(source)
    if not all(can_copy(path, weights) for pattern in TOKENIZER for path in weights.glob(pattern)):
        raise InputError(f"a file of the tokenizer in {weights} is a link out of it, so nothing was exported")
    with merged(source, output.resolve(), settings) as model:
        card = card_for_export(source, layout.model_folder(model), settings.trust_remote_code)
        export(model, output.resolve(), settings, dtype=dtype, card=card, sample=saved_sample(source))
    return str(source) if model == source else f"{source}, merged into its base,"


def _to_gguf(arguments: argparse.Namespace, settings: ModelSettings, dtype: str) -> None:
    from sftlib.serving.llama_cpp import LlamaCpp

    tools = LlamaCpp.find(arguments.llama_cpp)
    if arguments.quantize:
        tools.require_type(arguments.quantize)

    with loading_libraries():
        from sftlib.checkpoint.conversion import Conversion
        from sftlib.inference import LoadedModel
        from sftlib.serving.gguf import UNQUANTIZED, export_gguf
        from sftlib.settings.data import DataSettings
        from sftlib.settings.inference import InferenceSettings

    source, output = Path(arguments.source), Path(arguments.output)
    with atomic.scratch(output.resolve()) as scratch:
        folder = scratch / "model"
        exported = _to_folder(source, folder, settings, dtype)
        grid = Conversion.of(folder).grid
        kind = arguments.quantize or ("q4_0" if grid == "q4_0" else UNQUANTIZED[dtype])
        if grid and kind not in (grid, "q8_0", *UNQUANTIZED.values()):
            say(f"The model was trained for {grid}. As you asked, --quantize {kind} rounds it again to another grid.")
        # bf16 would change answers by itself, and could not hold a 4-bit grid.
        loading = InferenceSettings(str(folder), precision="fp32", trust_remote_code=settings.trust_remote_code)
        model = LoadedModel(loading, DataSettings())
        examples = _examples(source, arguments.data, model, settings.offline)
        with waiting_for("making and checking the GGUF file"):
            name = export_gguf(model, output.resolve(), kind, tools, examples, arguments.allow_differences)
    say(f"Exported {exported} to {output / name}, and checked it in llama.cpp. To serve it, run one of:")
    say(f"  llama-server --model {shlex.quote(str(output / name))}")
    say(f"  ollama create my-model --file {shlex.quote(str(output / 'Modelfile'))} && ollama run my-model")


def _examples(source: Path, given: list[str] | None, model: "LoadedModel", offline: bool) -> "list[Example]":
    """Read the first rows of --data or else of the run's training data, with an equal share from each source."""
    from sftlib.data.corpus.examples import examples_of
    from sftlib.data.readers.sources import training_sources
    from sftlib.evaluation.scored_rows import recorded_data
    from sftlib.generation.prompting import as_trained
    from sftlib.settings.data import DataSettings

    def first_rows(data: DataSettings) -> "list[Example]":
        sources = training_sources(data, offline)
        data = replace(as_trained(data, model.saved_format, sources) if given else data, max_val=0)
        share = max(1, CHECKED_PROMPTS // len(sources))
        return [example for one in sources for example in islice(examples_of([one], data, 0), share)]

    if given:
        return first_rows(DataSettings(tuple(given)))
    try:
        if run := layout.run_of(source):
            return first_rows(recorded_data(run))
        cause = "the model lies in no run"
    except InputError as error:
        cause = f"the run's data cannot be read ({error})"
    warn(f"{cause}, so the file is checked only on test texts; give --data to check it on your prompts")
    return []
