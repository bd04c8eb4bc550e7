"""Turn a model folder into a GGUF file and a Modelfile, which appear only once llama.cpp runs it as sftlib does."""

import copy
import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from sftlib.checkpoint import atomic, layout
from sftlib.checkpoint.portable import PROBES, serve_as_trained
from sftlib.console import counted, say
from sftlib.data.encoding import Encoder
from sftlib.data.encoding.prompt_format import FILE_NAME, as_messages
from sftlib.data.example import BadRow, Example
from sftlib.errors import InputError, SftlibError
from sftlib.generation.generator import stop_tokens
from sftlib.generation.prompting import up_to_last_reply
from sftlib.inference import LoadedModel
from sftlib.model.base_files import LICENCES
from sftlib.reporting.model_card import for_gguf
from sftlib.serving.llama_cpp import LlamaCpp, Server
from sftlib.serving.modelfile import Modelfile

UNQUANTIZED = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
OWN_RENDERERS = ("gemma4", "nemotron_h")  # architectures for which Ollama reads no template
ANSWERS = 16  # prompts that both answer
ANSWER_TOKENS = 48
_NOT_WRITTEN = "so the model would run wrongly there, and nothing was written; try another llama.cpp or --format hf"


@dataclass(frozen=True)
class Prompt:
    example: Example  # without its last reply
    text: str
    ids: list[int]  # as in training


def export_gguf(
    model: LoadedModel, output: Path, kind: str, tools: LlamaCpp, examples: Sequence[Example], allow_differences: bool
) -> str:
    """`model` is loaded from a scratch folder, and `kind` is one of llama.cpp's types. Give the file's name."""

    def differs(difference: str) -> None:
        """Stop at a difference from training that a client could get round, unless the user has allowed those."""
        if not allow_differences:
            raise InputError(f"{difference}. Nothing was written.", {"To export it so": {"allow_differences": True}})
        say(f"Allowed: {difference}.")

    folder, name = Path(model.source.name), f"model-{kind}.gguf"
    dtype = UNQUANTIZED[str(model.source.dtype).removeprefix("torch.")]
    modelfile, metadata = Modelfile(model.encoder, model.saved_format, differs), _metadata(folder, model.encoder)
    if model.saved_format:
        serve_as_trained(folder, copy.deepcopy(model.encoder.tokenizer), model.saved_format, for_llama_cpp=True)
    if model.source.config.model_type.startswith(OWN_RENDERERS) and modelfile.is_unusual:
        differs("Ollama frames this architecture's chats by code of its own, and not as training did")
    with atomic.writing(output), atomic.staging(output) as staged:
        say("Converting with llama.cpp.")
        if kind == dtype and not metadata:
            tools.convert(folder, staged / name, dtype, output.name)
        else:
            tools.convert(folder, staged / "unquantized", dtype, output.name)
            tools.quantize(staged / "unquantized", staged / name, kind, metadata)
            (staged / "unquantized").unlink()
        added_start = check_gguf(staged / name, model, tools, examples, differs)
        generation = model.wrapper.model.generation_config.to_diff_dict()
        (staged / "Modelfile").write_text(modelfile.text(name, generation, added_start), encoding="utf-8")
        for path in [path for pattern in (*LICENCES, FILE_NAME) for path in folder.glob(pattern)]:
            shutil.copyfile(path, staged / path.name)
        for card in folder.glob(layout.MODEL_CARD):
            (staged / card.name).write_text(for_gguf(card.read_text(encoding="utf-8"), name), encoding="utf-8")
    return name


def _metadata(folder: Path, encoder: Encoder) -> dict[str, int | str]:
    """Give what the converter cannot know of the way that the model was trained."""
    tokenizer = encoder.tokenizer
    # It reads only the tokenizer's end token, and llama.cpp has room for two more.
    others = [token for token in encoder.stop_token_ids if token != tokenizer.eos_token_id]
    metadata: dict[str, int | str] = dict(zip(("eot_token_id", "eom_token_id"), others, strict=False))
    # It knows a pre-tokenizer by the ids of one test text, which are the same for SmolLM's and for GPT-2's.
    rules = folder / "tokenizer.json"
    splitting = (rules.exists() and json.loads(rules.read_bytes())["pre_tokenizer"]) or {}
    if splitting.get("type") == "ByteLevel" and splitting.get("use_regex", True):
        metadata["pre"] = "gpt-2"
    # llama.cpp adds what the tokenizer would before any text. Under a chat template, training may not have.
    first = _probes(encoder)[0].ids[0]
    if encoder.template and first != tokenizer.bos_token_id:
        metadata["add_bos_token"] = False
    if encoder.template and first in tokenizer.added_tokens_decoder:
        # SentencePiece's leading space, which llama.cpp also puts after each special token.
        after_marker = tokenizer.tokenize(tokenizer.convert_ids_to_tokens(first) + "a")[1]
        if tokenizer.tokenize("a")[0].startswith("▁") and not after_marker.startswith("▁"):
            metadata["add_space_prefix"] = False
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}


def check_gguf(
    file: Path, model: LoadedModel, tools: LlamaCpp, examples: Sequence[Example], differs: Callable[[str], None]
) -> str:
    """Raise unless llama.cpp tokenizes and stops as sftlib does, and give the text that it puts before each prompt.

    `differs` is told of another chat template, and of mostly other answers.
    """
    encoder = model.encoder
    of_data = _prompts(examples, encoder)
    prompts = of_data + _probes(encoder)
    context = max(len(prompt.ids) for prompt in prompts) + 2 * ANSWER_TOKENS
    with tools.serve(file, context, ["--threads", str(model.plan.threads)]) as server:
        start = server.tokenize("", add_special=True)
        for prompt in prompts:
            _require_same_ids(server, prompt, encoder, start)
        say(f"Tokens: llama.cpp gives the same ids for {counted(len(of_data), 'prompt')} of the data and test texts.")
        _require_same_stop(server, prompts[0], encoder, stop_tokens(model.wrapper, encoder))
        say(f"Stop: llama.cpp stops at {' and '.join(_pieces(encoder, encoder.stop_token_ids))}.")
        is_framed = model.saved_format.has_prompts if model.saved_format else encoder.template is not None
        if is_framed and (difference := _template_difference(server, prompts, encoder)):
            differs(f"{difference}, so its clients must send prompts that are templated already")
        if not _compare_answers(server, of_data or prompts, model):
            differs("most answers differ from sftlib's from their first token on; a --quantize of more bits may help")
    return encoder.tokenizer.decode(start)


def _prompts(examples: Sequence[Example], encoder: Encoder) -> list[Prompt]:
    """Encode those that training would have taken."""
    prompts = []
    for example in (example for example in examples if example.kind != "tokens"):
        try:
            asked = up_to_last_reply(example) if example.kind == "chat" else example
            prompt = Prompt(asked, encoder.prompt_text(example), encoder.prompt_ids(asked))
        except (BadRow, InputError):
            continue
        if len(prompt.ids) < encoder.max_length:
            prompts.append(prompt)
    return prompts


def _probes(encoder: Encoder) -> list[Prompt]:
    """Give text that shows a wrong pre-tokenizer, which a sample of plain data may not."""
    return _prompts([Example(kind="pairs", prompt=text, response="a") for text in PROBES], encoder)


def _require_same_ids(server: Server, prompt: Prompt, encoder: Encoder, start: list[int]) -> None:
    ids = server.tokenize(prompt.text, add_special=False)
    writes_start = encoder.template is not None and ids[: len(start)] == start  # then servers add no second one
    if not writes_start:
        ids = server.tokenize(prompt.text, add_special=True)
    if ids != prompt.ids:
        at = len(os.path.commonprefix([ids, prompt.ids]))  # noqa: RUF071 (these are not paths)
        theirs, ours = (_pieces(encoder, side[max(0, at - 2) : at + 4]) for side in (ids, prompt.ids))
        raise SftlibError(f"llama.cpp tokenizes a prompt as {theirs} where training had {ours}, {_NOT_WRITTEN}")


def _require_same_stop(server: Server, prompt: Prompt, encoder: Encoder, stops: Sequence[int]) -> None:
    """Force each token that training ended a reply with. `stops` are all that sftlib stops at."""
    for token in encoder.stop_token_ids:
        _, has_stopped = server.complete(prompt.ids, 2, logit_bias=[[token, 1000]])
        if not has_stopped:
            raise SftlibError(f"llama.cpp does not stop at {_pieces(encoder, [token])}, {_NOT_WRITTEN}")
    named = server.ask("props").get("eos_token")
    if named and server.tokenize(named, add_special=False)[-1] not in stops:
        raise SftlibError(f"llama.cpp stops at {named!r}, where the model was not trained to, {_NOT_WRITTEN}")


def _template_difference(server: Server, prompts: Sequence[Prompt], encoder: Encoder) -> str | None:
    """llama.cpp runs the chat template in a Jinja of its own. It is sent only what a prompt has of its own."""
    start, trained = encoder.tokenizer.bos_token or "", encoder.prompt_format
    for prompt in prompts:
        example = prompt.example
        has_own_tools = example.tools not in ((), trained.tools) or any("tool_calls" in t for t in example.messages)
        if example.kind == "text" or has_own_tools:
            continue
        messages = list(as_messages(example)[:-1])
        if not encoder.template:
            system = encoder.preamble.added_to(example).system
            messages[-1] = {"role": "user", "content": prompt.text.removeprefix(f"{system}\n\n")}
        own = (example.chat_template_kwargs or {}).items()
        variables = {name: value for name, value in own if trained.chat_template_kwargs.get(name) != value}
        try:
            reply = server.ask("apply-template", messages=messages, chat_template_kwargs=variables)
        except SftlibError as error:
            return str(error)
        theirs, ours = reply["prompt"].removeprefix(start), prompt.text.removeprefix(start)
        if theirs != ours:
            at = len(os.path.commonprefix([theirs, ours]))  # noqa: RUF071
            return (
                f"llama.cpp's chat template writes {theirs[at : at + 40]!r} where training had {ours[at : at + 40]!r}"
            )
    return None


def _compare_answers(server: Server, prompts: Sequence[Prompt], model: LoadedModel) -> bool:
    """Say how many greedy answers are equal, as rounding changes some, and give whether at least half start alike."""
    asked = [prompt.ids for prompt in prompts[:: max(1, len(prompts) // ANSWERS)][:ANSWERS]]
    generator = model.generator_for(asked)
    same = same_start = 0
    for ids, reply in zip(asked, generator.replies(asked, ANSWER_TOKENS), strict=True):
        ours = list(reply.tokens)
        try:
            theirs, has_stopped = server.complete(ids, len(ours))
        except SftlibError:
            if not server.is_ready():
                raise
            continue  # it refuses to return an answer that is not UTF-8, which then counts as another one
        if has_stopped and theirs[-1] not in generator.stops and theirs == ours[: len(theirs)]:
            stop = _pieces(model.encoder, theirs[-1:])
            raise SftlibError(f"llama.cpp stops at {stop}, where the model goes on, {_NOT_WRITTEN}")
        same += theirs == ours
        same_start += theirs[:1] == ours[:1]
    say(
        f"Answers: {same} of {counted(len(asked), 'greedy answer')} of up to {ANSWER_TOKENS} tokens equal sftlib's, "
        f"and {same_start} start alike."
    )
    return same_start >= len(asked) / 2


def _pieces(encoder: Encoder, ids: Sequence[int]) -> list[str]:
    return [encoder.tokenizer.decode([token]) for token in ids]
