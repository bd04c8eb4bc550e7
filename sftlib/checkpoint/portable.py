"""A tuned model's config and tokenizer files, in a form that whatever read its base can read.

transformers 5 writes both in ways that other programs misread: its 4.57 and Ollama silently lose the RoPE base. So the
base's own files are kept, and get only what training changed. That is found by having transformers write the untouched
base too, and comparing.
"""

import json
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from sftlib.data.encoding import PromptFormat
from sftlib.data.encoding.served_template import SET_BY_SERVERS, passing_on, with_defaults
from sftlib.data.encoding.template import UNUSED_TEMPLATE, restore_own_template
from sftlib.data.encoding.tokens import start_ids
from sftlib.model.base_files import CONFIG, TEMPLATES, TOKENIZER, BaseFiles, write_files

Files = dict[str, bytes]
Json = dict[str, Any]

GENERATION_CONFIG = "generation_config.json"
RULES = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"

# Ordinary text on which tokenizers' rules for splitting are known to differ.
PROBES = (
    "It's 1234567 km, or 3.14% of $20,000; I'LL say they've won (twice).",
    "Steps:\n\n1. Mix  2 eggs\n   3) wait...\n\n\nDone!\n",
    "def f(x_1):\n\treturn x_1**2  # camelCase/snake_case\r\n",
    "Café à Zürich, 東京で100円です。Привет, мир!",
)

# Entries that say where or by what a file was written.
_INCIDENTAL = {"transformers_version", "_name_or_path", "is_local", "local_files_only", "padding", "truncation"}


def portable_config(saved: Json, base: BaseFiles | None, *, is_whole: bool = False) -> Json:
    """`saved` is as transformers wrote it. If it is only the base's text model, `is_whole` asks for the rest too."""
    if base is None:
        return with_old_rope_keys(saved)
    own = base.json(CONFIG)
    if saved["model_type"] == base.config.model_type:
        own = _with_changes(own, _as_saved(base.config), saved)
    elif is_whole and "text_config" in own:
        text = _without(saved, "architectures", "quantization_config", "rope_theta", "rope_scaling")
        own["text_config"] = _with_changes(own["text_config"], _as_saved(base.config.get_text_config()), text)
        if "tie_word_embeddings" in own and "tie_word_embeddings" in text:
            own["tie_word_embeddings"] = text["tie_word_embeddings"]
    else:
        return with_old_rope_keys(saved)
    return with_dtype(own, saved["dtype"])


def with_dtype(config: Json, dtype: str) -> Json:
    """Set the dtype, under its old key too, and in nested configs such as `text_config`."""

    def edited(part: Json) -> Json:
        return part | {key: dtype for key in ("dtype", "torch_dtype") if key in part}

    return json.loads(json.dumps(config), object_hook=edited) | {"dtype": dtype}


def with_old_rope_keys(config: Json) -> Json:
    """Add the keys of transformers 4, which are all that many programs read, beside `rope_parameters`."""

    def edited(part: Json) -> Json:
        rope = part.get("rope_parameters") or {}
        if "rope_theta" not in rope:
            return part
        scaling = None
        if rope.get("rope_type", "default") != "default":
            scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        return part | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}

    return json.loads(json.dumps(config), object_hook=edited)


def portable_tokenizer(saved: Files, base: BaseFiles | None) -> Files:
    """`saved` are the files that transformers wrote for the trained tokenizer."""
    if base is None:
        return _without_base(saved)
    key = tuple(sorted(saved.items()))
    if key not in base.memo:
        base.memo[key] = _from_base(saved, base)
    return base.memo[key]


def serve_as_trained(
    folder: Path, tokenizer: PreTrainedTokenizerBase, trained: PromptFormat, for_llama_cpp: bool = False
) -> None:
    """Give the model in `folder` the template with which a server prompts it as training did.

    A model that has learnt plain text keeps its own, as it had no prompts, but a GGUF file of it continues text.
    """
    restore_own_template(tokenizer, is_recorded=True)
    own, settings = tokenizer.chat_template, json.loads((folder / SETTINGS).read_bytes())
    if trained.style == "chat" and trained.has_prompts:
        fixed = SET_BY_SERVERS if for_llama_cpp else ()
        sources = own if isinstance(own, dict) else {"default": own}
        served = {name: with_defaults(source, trained, fixed) for name, source in sources.items()}
        if served == sources:
            return
    elif trained.has_prompts or for_llama_cpp:
        start = "" if for_llama_cpp else "".join(tokenizer.convert_ids_to_tokens(start_ids(tokenizer)))
        served = {"default": passing_on(trained, start)}
        settings |= {UNUSED_TEMPLATE: own} if own else {}
    else:
        return
    for path in [path for pattern in TEMPLATES for path in folder.glob(pattern)]:
        path.unlink()
    if "chat_template" in settings:
        settings["chat_template"] = served["default"]
    files = {TEMPLATE: served.pop("default").encode()}
    if settings.keys() & {"chat_template", UNUSED_TEMPLATE}:
        files[SETTINGS] = as_bytes(settings)
    files |= {f"additional_chat_templates/{name}.jinja": source.encode() for name, source in served.items()}
    write_files(folder, files)


def greedy(generation: Json) -> Json:
    """Take all that samples, searches or penalizes a token out of a generation config. Its tokens and limit stay."""
    kept = ("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "max_new_tokens", "transformers_version")
    caching = ("use_cache", "cache_implementation", "cache_config")
    return {name: generation[name] for name in (*kept, *caching) if name in generation} | {"do_sample": False}


def as_bytes(content: Json) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()


def _from_base(saved: Files, base: BaseFiles) -> Files:
    untouched = base.tokenizer_as_saved
    rules, rules_before = _parsed(saved, RULES), _parsed(untouched, RULES)
    if not untouched or rules.get("model") != rules_before.get("model"):  # it is another tokenizer altogether
        return _without_base(saved)
    files = saved | base.matching(*TOKENIZER)
    edited: dict[str, Json] = {}
    if RULES in base.files and rules:
        edited[RULES] = _splitting_as_trained(_with_changed_parts(base.json(RULES), rules_before, rules), rules)

    before, after = (_with_old_names(_parsed(version, SETTINGS)) for version in (untouched, saved))
    settings = edited[SETTINGS] = _with_changes(base.json(SETTINGS), before, after)
    if "special_tokens_map.json" in files:  # which wins over the settings
        changed = {key: value for key, value in after.items() if key.endswith(("_token", "_tokens"))}
        changed = {key: value for key, value in changed.items() if value != before.get(key) and value}
        edited["special_tokens_map.json"] = base.json("special_tokens_map.json") | changed

    new_tokens = [token for token in rules.get("added_tokens", ()) if token not in rules_before["added_tokens"]]
    if new_tokens:  # readers of tokenizer.model, such as llama.cpp, find them only here
        listed = rules["added_tokens"]
        settings["added_tokens_decoder"] = {str(token["id"]): _without(token, "id") for token in listed}
        edited["added_tokens.json"] = base.json("added_tokens.json") | {t["content"]: t["id"] for t in new_tokens}

    templates = _templates(saved)
    if templates != _templates(untouched):
        files = _without(files, *_templates(files)) | templates
        settings.pop("chat_template", None)
        if templates.keys() == {TEMPLATE}:
            settings["chat_template"] = templates[TEMPLATE].decode()  # for readers that know no such file
    elif not _templates(base.files):
        files = _without(files, *templates)  # the base keeps it among its settings
    files |= {name: as_bytes(content) for name, content in edited.items() if content != base.json(name)}
    return files


def _splitting_as_trained(own: Json, trained: Json) -> Json:
    """transformers 5 builds some tokenizers by their class's rules, and not their file's. Others go by the file."""
    parts = ("normalizer", "pre_tokenizer")
    if all(own.get(part) == trained[part] for part in parts):
        return own
    markers = [token["content"] for token in trained["added_tokens"][:1]]
    texts = [start + text for start in ("", *markers) for text in PROBES]
    ids = []
    for rules in (own, trained):
        tokenizer = Tokenizer.from_str(json.dumps(rules | {"padding": None, "truncation": None}))
        ids.append([tokenizer.encode(text, add_special_tokens=False).ids for text in texts])
    if ids[0] == ids[1]:
        return own
    return own | {part: trained[part] for part in parts}


def _without_base(saved: Files) -> Files:
    settings = _without(_with_old_names(_parsed(saved, SETTINGS)), *_INCIDENTAL)
    return saved | {SETTINGS: as_bytes(settings)}


def _with_old_names(settings: Json) -> Json:
    """transformers 4 raises on both of the new ones, and 5 still reads the old."""
    settings = dict(settings)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    return settings


def _with_changes(own: Json, before: Json, after: Json) -> Json:
    """Change `own` as `before` was to give `after`."""
    result = _without(own, *(before.keys() - after.keys() - _INCIDENTAL))
    for key, value in after.items():
        if key in _INCIDENTAL or (key in before and before[key] == value):
            continue
        is_nested = all(isinstance(version.get(key), dict) for version in (own, before, after))
        if key == "rope_parameters":
            result |= with_old_rope_keys({key: value})
        elif is_nested:
            result[key] = _with_changes(own[key], before[key], value)
        else:
            result[key] = value
    return result


def _with_changed_parts(own: Json, before: Json, after: Json) -> Json:
    """Do as `_with_changes` does, but a part that differs is taken whole, as kinds of rule cannot be mixed."""
    return own | {key: part for key, part in after.items() if key not in _INCIDENTAL and part != before.get(key)}


def _templates(files: Files) -> Files:
    return {name: content for name, content in files.items() if any(fnmatch(name, kind) for kind in TEMPLATES)}


def _as_saved(config: PreTrainedConfig) -> Json:
    return json.loads(config.to_json_string())


def _parsed(files: Files, name: str) -> Json:
    return json.loads(files.get(name, "{}"))


def _without(entries: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if key not in keys}
