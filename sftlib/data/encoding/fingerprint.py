"""A digest of all that decides a text's ids, the same in every process and after the tokenizer is saved and loaded."""

import hashlib
import json
from typing import Any

VERSION = 1  # raise it whenever a change to this package gives any example other ids or another mask


def fingerprint(tokenizer: Any, **settings: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        rules = {"class": type(tokenizer).__name__, "vocabulary": tokenizer.get_vocab()}
    else:  # the other parts hold the options of the last call, or are rewritten on loading
        state = json.loads(backend.to_str())
        rules = {part: state[part] for part in ("normalizer", "pre_tokenizer", "model")}
    added = {id: (token.content, token.lstrip, token.rstrip) for id, token in tokenizer.added_tokens_decoder.items()}
    special = [tokenizer.bos_token, tokenizer.eos_token, tokenizer.split_special_tokens]
    text = json.dumps([VERSION, rules, added, special, settings], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()
