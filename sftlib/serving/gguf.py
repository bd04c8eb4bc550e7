"""Turn a model folder into a GGUF file and a Modelfile, which appear only once llama.cpp has passed the checks."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from sftlib.checkpoint import atomic
from sftlib.checkpoint.manifest import MODEL_CARD
from sftlib.console import counted, say
from sftlib.data.encoding import Encoder
from sftlib.data.encoding.prompt_format import FILE_NAME
from sftlib.data.example import Example
from sftlib.generation.generator import stop_tokens
from sftlib.inference import LoadedModel
from sftlib.model.base_files import LICENCES
from sftlib.reporting.model_card import for_gguf
from sftlib.serving import gguf_check
from sftlib.serving.llama_cpp import LlamaCpp
from sftlib.serving.modelfile import modelfile

MODELFILE = "Modelfile"
UNQUANTIZED = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}


def export_gguf(model: LoadedModel, output: Path, kind: str, tools: LlamaCpp, examples: Sequence[Example]) -> str:
    """`model` is loaded from a plain folder, and `kind` is one of llama.cpp's types. Gives the file's name."""
    folder, name = Path(model.source.name), f"model-{kind}.gguf"
    dtype = UNQUANTIZED[str(model.source.dtype).removeprefix("torch.")]
    metadata = _metadata(folder, model.encoder)
    try:
        with atomic.writing(output):
            staged = atomic.begin(output)
            say("Converting with llama.cpp.")
            if kind == dtype and not metadata:
                tools.convert(folder, staged / name, dtype, output.name)
            else:
                tools.convert(folder, staged / "unquantized", dtype, output.name)
                tools.quantize(staged / "unquantized", staged / name, kind, metadata)
                (staged / "unquantized").unlink()
            added_start = check_gguf(staged / name, model, tools, examples)
            generation = model.wrapper.model.generation_config.to_diff_dict()
            text = modelfile(name, model.encoder, model.saved_format, generation, added_start)
            (staged / MODELFILE).write_text(text, encoding="utf-8")
            for path in [path for pattern in (*LICENCES, FILE_NAME) for path in folder.glob(pattern)]:
                shutil.copyfile(path, staged / path.name)
            for card in folder.glob(MODEL_CARD):
                (staged / MODEL_CARD).write_text(for_gguf(card.read_text(encoding="utf-8"), name), encoding="utf-8")
            for path in staged.iterdir():
                atomic.flush(path)
            atomic.publish(output)
    finally:
        atomic.abandon(output)
    return name


def check_gguf(file: Path, model: LoadedModel, tools: LlamaCpp, examples: Sequence[Example]) -> str:
    """Raise unless llama.cpp tokenizes and stops as sftlib does. Gives the text that it puts before each prompt."""
    encoder = model.encoder
    own = gguf_check.prompts_of(examples, encoder)
    prompts = own + gguf_check.probes(encoder)
    context = max(len(prompt.ids) for prompt in prompts) + 2 * gguf_check.ANSWER_TOKENS
    threads = ["--threads", str(model.plan.threads)]
    with tools.serve(file, context, threads) as server:
        gguf_check.require_same_ids(server, prompts, encoder)
        say(f"Tokens: llama.cpp gives the same ids for {counted(len(own), 'prompt')} of the data and for test texts.")
        gguf_check.require_same_stop(server, prompts[0], encoder, stop_tokens(model.wrapper, encoder))
        say(
            f"Stop: llama.cpp stops at {' and '.join(encoder.tokenizer.convert_ids_to_tokens(encoder.stop_token_ids))}."
        )
        gguf_check.compare_templates(server, prompts, encoder)
        gguf_check.compare_answers(server, own or prompts, model)
        return encoder.tokenizer.decode(server.tokenize("", add_special=True))


def _metadata(folder: Path, encoder: Encoder) -> dict[str, int | str]:
    """What the converter cannot know of the way that the model was trained."""
    metadata: dict[str, int | str] = {}
    # It reads only the tokenizer's end token, and llama.cpp has room for two more.
    others = [token for token in encoder.stop_token_ids if token != encoder.tokenizer.eos_token_id]
    metadata |= dict(zip(("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"), others, strict=False))
    # It knows a pre-tokenizer by the ids of one test text, which are the same for SmolLM's and for GPT-2's.
    rules = folder / "tokenizer.json"
    splitting = (rules.exists() and json.loads(rules.read_bytes())["pre_tokenizer"]) or {}
    if splitting.get("type") == "ByteLevel" and splitting.get("use_regex", True):
        metadata["tokenizer.ggml.pre"] = "gpt-2"
    return metadata | _start_of_prompts(encoder)


def _start_of_prompts(encoder: Encoder) -> dict[str, int | str]:
    """llama.cpp adds what the tokenizer would before any text. Under a chat template, training may not have."""
    tokenizer = encoder.tokenizer
    first = gguf_check.probes(encoder)[0].ids[0]
    metadata: dict[str, int | str] = {}
    if not encoder.template:
        return metadata
    if first != tokenizer.bos_token_id:
        metadata["tokenizer.ggml.add_bos_token"] = False
    if first in tokenizer.added_tokens_decoder:
        # SentencePiece's leading space, which llama.cpp also puts after each special token.
        after_marker = tokenizer.tokenize(tokenizer.convert_ids_to_tokens(first) + "a")[1]
        if tokenizer.tokenize("a")[0].startswith("▁") and not after_marker.startswith("▁"):
            metadata["tokenizer.ggml.add_space_prefix"] = False
    return metadata
