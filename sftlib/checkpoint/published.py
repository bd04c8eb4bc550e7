"""The files that an export has beside its weights. They are listed, and hold no path of this machine."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from sftlib.checkpoint import layout
from sftlib.checkpoint.manifest import MODEL_CARD, Manifest, is_as_written
from sftlib.checkpoint.model_files import GENERATION_CONFIG, greedy
from sftlib.checkpoint.portable import as_bytes
from sftlib.console import say
from sftlib.data.encoding import PromptFormat, load_tokenizer
from sftlib.data.encoding.prompt_format import FILE_NAME
from sftlib.model import adapter_files
from sftlib.model.base_files import CONFIG, PROCESSOR, own_files
from sftlib.paths import can_copy

_SETTINGS = (GENERATION_CONFIG, FILE_NAME, adapter_files.CONFIG, adapter_files.BASE_NOTE)
_NAMES_A_PATH = re.compile(r"_?name_or_path|\w+_file")  # keys under which transformers notes where it read from
_NAMED = 8  # of the files that are left out


def copy_own_files(source: Path, folder: Path, has_new_card: bool, trust_remote_code: bool) -> None:
    """Copy the model's own files from a checkpoint or a model folder, but for its weights, and name the others."""
    weights = layout.model_folder(source).resolve()
    names = {*_SETTINGS, *_vocabulary_files(source, trust_remote_code)}
    if not has_new_card and not _has_card_with_paths(source):
        names.add(MODEL_CARD)
    own = {*own_files(weights), *(weights / name for name in names if (weights / name).is_file())}
    for path in own:
        if can_copy(path, weights):
            copy = folder / path.relative_to(weights)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)

    made_anew = [layout.MANIFEST, "model.safetensors.index.json", *[MODEL_CARD] * has_new_card]
    known = {*made_anew, *(path.relative_to(weights).parts[0] for path in (*own, *layout.weight_files(weights)))}
    name_left_out(sorted(path.name for path in weights.iterdir() if path.name not in known))


def name_left_out(names: list[str]) -> None:
    if names:
        more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
        say(f"Left out, as they are not known to be the model's own: {', '.join(names[:_NAMED])}{more}")


def make_ready(folder: Path) -> str | None:
    """Take local paths out of the copies, and have them decode as the model needs. Gives an adapter's local base."""
    for name in (CONFIG, "tokenizer_config.json", *PROCESSOR):
        if (folder / name).exists():
            _rewrite(folder / name, json.loads((folder / name).read_bytes(), object_hook=_without_paths))
    prompt_format = PromptFormat.load(folder)
    if prompt_format and prompt_format.greedy and (folder / GENERATION_CONFIG).exists():
        _rewrite(folder / GENERATION_CONFIG, greedy(json.loads((folder / GENERATION_CONFIG).read_bytes())))
    if not adapter_files.is_adapter(folder):
        return None
    config = json.loads((folder / adapter_files.CONFIG).read_bytes())
    base = config["base_model_name_or_path"]
    if not _is_path(base):
        return None
    # Not the folder's bare name, which peft would look for on the hub.
    _rewrite(folder / adapter_files.CONFIG, config | {"base_model_name_or_path": None})
    replace(adapter_files.read_note(folder), has_local_base=True).save(folder)
    return base


def _vocabulary_files(source: Path, trust_remote_code: bool) -> list[str]:
    """A tokenizer with code of its own may call them anything."""
    if not layout.is_checkpoint(source):
        tokenizer = load_tokenizer(str(source), trust_remote_code=trust_remote_code, offline=True)
        return [name for name in tokenizer.vocab_files_names.values() if Path(name).name == name]
    written = [Path(name) for name in Manifest.read(source).files if name.startswith((layout.WEIGHTS, layout.ADAPTER))]
    return [path.name for path in written if path.suffix != ".py" and ".safetensors" not in path.name]


def _has_card_with_paths(source: Path) -> bool:
    """A card of format 1 quotes the terminal. Once it is edited, it is the user's."""
    return is_as_written(source, MODEL_CARD) and Manifest.read(source).format_version == 1


def _without_paths(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if not (_NAMES_A_PATH.fullmatch(key) and _is_path(value))}


def _is_path(value: Any) -> bool:
    """Whether it is one that no hub id could be."""
    return isinstance(value, str) and (value.startswith(("/", ".", "~")) or value.count("/") > 1 or "\\" in value)


def _rewrite(path: Path, content: Any) -> None:
    """A file with nothing to change keeps the base's bytes."""
    if content != json.loads(path.read_bytes()):
        path.write_bytes(as_bytes(content))
