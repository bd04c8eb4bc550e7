"""Check a GGUF file in llama.cpp against the model that it was made from: its token ids, its stop and its answers."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sftlib.checkpoint.portable import PROBES
from sftlib.console import counted, say, warn
from sftlib.data.encoding import Encoder
from sftlib.data.encoding.prompt_format import as_messages
from sftlib.data.example import BadRow, Example
from sftlib.errors import InputError, SftlibError
from sftlib.generation.prompting import up_to_last_reply
from sftlib.inference import LoadedModel
from sftlib.serving.llama_cpp import Server

ANSWERS = 16  # prompts that both answer
ANSWER_TOKENS = 48
_NOT_WRITTEN = "so the model would run wrongly there, and nothing was written; try another llama.cpp or --format hf"


@dataclass(frozen=True)
class Prompt:
    example: Example
    text: str
    ids: list[int]  # as in training


def prompts_of(examples: Sequence[Example], encoder: Encoder) -> list[Prompt]:
    """Without those that training would not have taken."""
    prompts = []
    for example in examples:
        try:
            if example.kind == "tokens":
                continue
            text = encoder.prompt_text(example)
            ids = encoder.prompt_ids(_before_reply(example))
        except (BadRow, InputError):
            continue
        if len(ids) < encoder.max_length:
            prompts.append(Prompt(example, text, ids))
    return prompts


def _before_reply(example: Example) -> Example:
    return up_to_last_reply(example) if example.kind == "chat" else example


def probes(encoder: Encoder) -> list[Prompt]:
    """Text that shows a wrong pre-tokenizer, which a sample of plain data may not."""
    return prompts_of([Example(kind="pairs", prompt=text, response="a") for text in PROBES], encoder)


def require_same_ids(server: Server, prompts: Sequence[Prompt], encoder: Encoder) -> None:
    start = server.tokenize("", add_special=True)
    for prompt in prompts:
        ids = server.tokenize(prompt.text, add_special=False)
        writes_start = encoder.template is not None and ids[: len(start)] == start  # then servers add no second one
        if not writes_start:
            ids = server.tokenize(prompt.text, add_special=True)
        if ids != prompt.ids:
            at = len(os.path.commonprefix([ids, prompt.ids]))  # noqa: RUF071 (these are not paths)
            theirs, ours = (_pieces(encoder, own[max(0, at - 2) : at + 4]) for own in (ids, prompt.ids))
            raise SftlibError(f"llama.cpp tokenizes a prompt as {theirs} where training had {ours}, {_NOT_WRITTEN}")


def require_same_stop(server: Server, prompt: Prompt, encoder: Encoder, stops: Sequence[int]) -> None:
    """Each token that training ended a reply with is forced in turn. `stops` are all that sftlib stops at."""
    for token in encoder.stop_token_ids:
        _, has_stopped = server.complete(prompt.ids, 2, logit_bias=[[token, 1000]])
        if not has_stopped:
            raise SftlibError(f"llama.cpp does not stop at {_pieces(encoder, [token])}, {_NOT_WRITTEN}")
    named = server.ask("props").get("eos_token")
    if named and server.tokenize(named, add_special=False)[-1] not in stops:
        raise SftlibError(f"llama.cpp stops at {named!r}, where the model was not trained to, {_NOT_WRITTEN}")


def compare_templates(server: Server, prompts: Sequence[Prompt], encoder: Encoder) -> None:
    """llama.cpp runs the chat template in a Jinja of its own. A client can get round that, so this only warns."""
    for prompt in prompts if encoder.template else ():
        example = encoder.preamble.added_to(_before_reply(prompt.example))
        if example.kind == "text" or example.tools or any("tool_calls" in turn for turn in example.messages):
            continue
        variables = encoder.prompt_format.chat_template_kwargs | (example.chat_template_kwargs or {})
        try:
            text = server.ask("apply-template", messages=as_messages(example)[:-1], chat_template_kwargs=variables)
        except SftlibError as error:
            warn(f"{error}; send it prompts that are templated already")
            return
        start = encoder.tokenizer.bos_token or ""
        theirs, ours = text["prompt"].removeprefix(start), prompt.text.removeprefix(start)
        if theirs != ours:
            at = len(os.path.commonprefix([theirs, ours]))  # noqa: RUF071
            warn(f"llama.cpp's chat template writes {theirs[at : at + 40]!r} where training had {ours[at : at + 40]!r}")
            return


def compare_answers(server: Server, prompts: Sequence[Prompt], model: LoadedModel) -> None:
    """Rounding changes some answers, so their agreement is reported and not required."""
    asked = [prompt.ids for prompt in prompts[:: max(1, len(prompts) // ANSWERS)][:ANSWERS]]
    generator = model.generator_for(asked)
    same = same_start = compared = 0
    for ids, reply in zip(asked, generator.replies(asked, ANSWER_TOKENS), strict=True):
        assert reply is not None
        ours = list(reply.tokens)
        try:
            theirs, has_stopped = server.complete(ids, len(ours))
        except SftlibError:
            if not server.is_ready():
                raise
            continue  # it refuses to return an answer that is not UTF-8, which a weak model may give
        if has_stopped and theirs[-1] not in generator.stops and theirs == ours[: len(theirs)]:
            stop = _pieces(model.encoder, theirs[-1:])
            raise SftlibError(f"llama.cpp stops at {stop}, where the model goes on, {_NOT_WRITTEN}")
        compared += 1
        same += theirs == ours
        same_start += theirs[:1] == ours[:1]
    say(
        f"Answers: {same} of {counted(compared, 'greedy answer')} of up to {ANSWER_TOKENS} tokens equal sftlib's, "
        f"and {same_start} start alike."
    )
    if compared < len(asked):
        warn(f"llama.cpp returned no text for {counted(len(asked) - compared, 'further answer')}, as for broken UTF-8")
    if same_start < compared / 2:
        warn("most answers differ from their first token on; score the file before you ship it, or keep more bits")


def _pieces(encoder: Encoder, ids: Sequence[int]) -> Any:
    return [encoder.tokenizer.decode([token]) for token in ids]
