"""Load a model's tokenizer, put the chat template and the tokens that it needs into it, and fingerprint it."""

import contextlib
import datetime
import hashlib
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub
from tokenizers import AddedToken

from sftlib.console import warn
from sftlib.data.encoding import sentinels
from sftlib.data.encoding.prompt_format import FILE_NAME, PromptFormat
from sftlib.data.encoding.replies import Replies
from sftlib.data.encoding.sentinels import NEXT_USER, REPLY, USER
from sftlib.data.encoding.template import (
    SERVED_START,
    Template,
    no_template,
    own_template,
    restore_own_template,
    with_tools_as_text,
)
from sftlib.distributed.ranks import load_from_hub_once
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings
from sftlib.settings.fields import as_flag

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TEMPLATE_FLAGS = ("chat_template", "chat_template_kwargs", "tools_as_text")


def load_tokenizer(
    model: str, *, revision: str | None = None, trust_remote_code: bool = False, offline: bool = False
) -> "PreTrainedTokenizerBase":
    """The tokenizer of a hub id or a folder."""
    from transformers import AutoTokenizer  # takes seconds, which a reader of `PromptFormat` need not wait for

    def load(offline: bool) -> Any:
        return AutoTokenizer.from_pretrained(
            model, revision=revision, trust_remote_code=trust_remote_code, local_files_only=offline
        )

    try:
        is_local = offline or Path(model).is_dir()
        tokenizer = load(offline) if is_local else load_from_hub_once(["tokenizer", model, revision], load)
    except Exception as error:  # a damaged tokenizer.json is reported as a bare Exception
        lines = str(error).strip().splitlines()
        cause = lines[0] if lines else type(error).__name__
        fix = (
            "Give a folder with the files that tokenizer.save_pretrained writes, or a hub id. Its first download "
            "needs a run without --offline, and `hf auth login` if it is gated or private."
        )
        if "trust_remote_code" in str(error):
            fix = "It runs code of its own: read that code, then pass --trust-remote-code."
        raise InputError(f"cannot load a tokenizer from {model}: {cause}\n{fix}") from error
    # From a folder with a config and no tokenizer files, transformers builds a tokenizer of special tokens alone.
    ids = tokenizer.encode("Some text", add_special_tokens=False)
    if set(ids) <= set(tokenizer.all_special_ids):
        raise InputError(f"{model} has no tokenizer files; save its tokenizer there with tokenizer.save_pretrained")
    return tokenizer


def fingerprint(tokenizer: "PreTrainedTokenizerBase", *settings: object) -> str:
    """A hash of the tokenizer's rules and added tokens, and of `settings`. Where it was loaded from plays no part."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        rules = {"class": type(tokenizer).__name__, "vocabulary": tokenizer.get_vocab()}
    else:  # the other parts hold the options of the last call, or are rewritten on loading
        state = json.loads(backend.to_str())
        rules = {part: state[part] for part in ("normalizer", "pre_tokenizer", "model")}
    added = {id: (token.content, token.lstrip, token.rstrip) for id, token in tokenizer.added_tokens_decoder.items()}
    special = [tokenizer.bos_token, tokenizer.eos_token, tokenizer.split_special_tokens]
    text = json.dumps([rules, added, special, settings], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def install_template(
    tokenizer: "PreTrainedTokenizerBase",
    settings: DataSettings,
    date: datetime.date,
    offline: bool,
    closes_reasoning: bool,
) -> Replies | None:
    """The chat template that the settings ask for, ready to use, or None for the plain style."""
    _restore_template(tokenizer)
    variables = settings.chat_template_kwargs or {}
    flags = [as_flag(name) for name in _TEMPLATE_FLAGS if getattr(settings, name)]
    if settings.prompt_style == "plain":
        if flags:
            raise InputError(f"{flags[0]} has no effect with --prompt-style plain; drop one of them")
        return None
    borrowed: list[AddedToken] = []  # the added tokens of the model that the template is taken from
    if settings.chat_template:
        tokenizer.chat_template, borrowed = _read_template(settings.chat_template, offline)
    if not tokenizer.chat_template:
        if settings.prompt_style == "chat":
            flags.append("--prompt-style chat")
        if flags:
            raise InputError(f"{flags[0]} was given, but {no_template(tokenizer)}")
        return None

    template = Template(tokenizer, variables, date)
    if settings.tools_as_text:
        tokenizer.chat_template = with_tools_as_text(tokenizer.get_chat_template())
        template = Template(tokenizer, variables, date)
    _check_variables(template, settings)
    # These come first, since `Replies` looks for the stop token among the tokenizer's added tokens.
    _add_missing(tokenizer, [token for token in borrowed if token.content.strip() and template.mentions(token.content)])
    replies = Replies(template, closes_reasoning)
    # With the stop token, the tokenizer has all that the model was trained with: its other markers may be plain
    # text, as Zephyr's are, and must stay so. Without it, the template comes from another family.
    needed = list(replies.stops)
    if replies.stops[0] not in tokenizer.get_added_vocab():
        needed += _markers(template)
    _add_missing(tokenizer, [AddedToken(text, special=True, normalized=False) for text in dict.fromkeys(needed)])
    return replies


def _restore_template(tokenizer: "PreTrainedTokenizerBase") -> None:
    """A folder that another program has saved again has an export's template, and no prompt_format.json."""
    is_export = SERVED_START in str(tokenizer.chat_template)
    restore_own_template(tokenizer, is_recorded=is_export and _saved_variables(tokenizer) is not None)


def _read_template(source: str, offline: bool) -> tuple[Any, list[AddedToken]]:
    """The template in a file or of a model, and that model's added tokens."""
    path = Path(source).expanduser()
    if "{%" in source or "{{" in source:
        raise InputError("--chat-template takes a file or a model, not the template's text; save it to a file")
    if path.is_file():
        try:
            text = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"--chat-template {source} cannot be read as UTF-8 text: {error}") from error
        if path.suffix == ".json" or "messages" not in text:
            raise InputError(f"--chat-template {source} is not a Jinja chat template; give one, or a model's folder")
        return own_template(text, is_recorded=False), []

    if not path.is_dir() and path.suffix in (".jinja", ".jinja2", ".j2", ".txt", ".json"):
        raise InputError(f"--chat-template {source}: no such file")
    try:
        other = load_tokenizer(str(path) if path.is_dir() else source, offline=offline)
    except InputError as error:
        raise InputError(f"--chat-template {source} is no file, and {error}") from error
    _restore_template(other)
    if not other.chat_template:
        raise InputError(f"--chat-template {source} has no chat template; name an instruction-tuned model or a file")
    return other.chat_template, [token for _, token in sorted(other.added_tokens_decoder.items())]


def _check_variables(template: Template, settings: DataSettings) -> None:
    for name in template.variables:
        if template.reserves(name):
            raise InputError(f"--chat-template-kwargs cannot set {name}, which comes from sftlib or the data; drop it")
    unread = [name for name in template.variables if not template.reads(name)]
    if not unread or settings.has_old_rules or template.variables == _saved_variables(template.tokenizer):
        return
    read = {name: value for name, value in template.variables.items() if name not in unread}
    meant = {other: template.variables[name] for name in unread if (other := template.meant_by(name))}
    ways = {}
    if meant:
        ways[f"If you meant {' and '.join(meant)}"] = {"chat_template_kwargs": read | meant}
    ways["To go without"] = {"chat_template_kwargs": read}
    raise InputError(f"the chat template never reads {' or '.join(unread)}, of --chat-template-kwargs.", ways)


def _saved_variables(tokenizer: "PreTrainedTokenizerBase") -> dict[str, Any] | None:
    """Return the variables that a tuned model was saved with. It is prompted with them, whatever they are."""
    folder = Path(tokenizer.name_or_path)
    if not folder.is_dir():
        with contextlib.suppress(ValueError):  # for a name that is no hub id
            cached = huggingface_hub.try_to_load_from_cache(tokenizer.name_or_path, FILE_NAME)
            folder = Path(cached).parent if isinstance(cached, str) else folder
    saved = PromptFormat.load(folder)
    return saved.chat_template_kwargs if saved else None


def _markers(template: Template) -> list[str]:
    """The template's markers with a bar in them. Tags such as <think> stay text, which decoding never hides."""
    text = template.transcript([USER, REPLY])
    # A system turn and a tool call may have markers of their own, where the template takes them.
    text += template.sample([{"role": "system", "content": "a"}, USER, REPLY, NEXT_USER], as_prompt=True)
    call = sentinels.calling(sentinels.CALLS[:1])
    text += template.sample([USER, call, sentinels.RESULT], sentinels.TOOLS, as_prompt=True)
    return [tag for tag in re.findall(sentinels.TAG, text) if "|" in tag or "｜" in tag]  # DeepSeek's is wide


def _add_missing(tokenizer: "PreTrainedTokenizerBase", tokens: list[AddedToken]) -> None:
    known = tokenizer.get_added_vocab()
    new = [token for token in tokens if token.content not in known]
    if new:
        tokenizer.add_tokens(new)
        names = " ".join(token.content for token in new)
        warn(f"the chat template needs tokens that the model has not been trained on; added {names}")
