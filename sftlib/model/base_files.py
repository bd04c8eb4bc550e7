"""The files that a base model was published with, which a tuned model starts from."""

import json
import math
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils import disable_progress_bars, httpx
from safetensors import safe_open
from transformers import AutoConfig
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from sftlib.console import warn
from sftlib.data.encoding import load_tokenizer
from sftlib.errors import InputError
from sftlib.paths import belongs_to, can_copy
from sftlib.settings.model import ModelSettings

CONFIG = "config.json"
UNTRAINED_STEM = "model-untrained"  # of an export's files with weights that come from the base as they are
TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
CODE = ("*.py",)  # of which only the modules that the model's configs name, and those that these import, belong to it
TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tokenizer.model.v[0-9]", "spiece.model"),
    *("sentencepiece.model", "sentencepiece.bpe.model", "tiktoken.model", "*.tiktoken", "tokenization_*.py"),
    *TEMPLATES,
)
_LICENCE_STEMS = (
    *("LICEN[CS]E", "[Ll]icen[cs]e", "LICENSE[-_.]MODEL", "LICENSE[-_.]CODE", "LICENSE-APACHE", "LICENSE-MIT"),
    *("MODEL[-_]LICENSE", "COPYING", "NOTICE", "Notice", "USE_POLICY"),
)
LICENCES = tuple(stem + suffix for stem in _LICENCE_STEMS for suffix in ("", ".txt", ".md"))
PROCESSOR = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_WANTED = (CONFIG, *TOKENIZER, *LICENCES, *PROCESSOR, *CODE)
_FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}  # by safetensors' names


@dataclass(frozen=True)
class BaseFiles:
    """All but the weights are read at once, as the folder may be gone by the time that a run saves."""

    settings: ModelSettings
    files: dict[str, bytes]  # by path within the folder
    other_code: list[str]  # modules beside them that are not the model's
    memo: dict[Any, Any] = field(default_factory=dict)  # for what each checkpoint would derive from them again

    @classmethod
    def read(cls, settings: ModelSettings) -> "BaseFiles | None":
        """None if the model is in no folder, nor on the hub or in its cache."""
        folder = _folder_of(settings)
        if folder is None:
            return None
        files = {}
        for path in own_files(folder):
            name = path.relative_to(folder).as_posix()
            # transformers reads a template through any link, so it would be saved with the tokenizer all the same.
            is_template = any(fnmatch(name, pattern) for pattern in TEMPLATES)
            if is_template or can_copy(path, folder):
                files[name] = path.read_bytes()
                if not belongs_to(path, folder) and b"messages" not in files[name]:
                    raise InputError(f"{path} links to {path.resolve()}, which is no chat template; remove the link")
        if CONFIG not in files:
            return None
        return cls(settings, files, sorted(path.name for path in folder.glob("*.py") if path.name not in files))

    def matching(self, *patterns: str) -> dict[str, bytes]:
        return {name: content for name, content in self.files.items() if any(fnmatch(name, p) for p in patterns)}

    def json(self, name: str) -> dict[str, Any]:
        return json.loads(self.files.get(name, "{}"))

    @cached_property
    def config(self) -> Any:
        with self._in_a_folder(CONFIG, *CODE) as folder:
            return AutoConfig.from_pretrained(folder, trust_remote_code=self.settings.trust_remote_code)

    @cached_property
    def tokenizer_as_saved(self) -> dict[str, bytes]:
        """The files that transformers would write for the untouched tokenizer. There are none if it has none."""
        with self._in_a_folder(*_WANTED) as folder, suppress(InputError):
            tokenizer = load_tokenizer(str(folder), trust_remote_code=self.settings.trust_remote_code, offline=True)
            return saved_files(tokenizer)
        return {}

    @cached_property
    def weight_files(self) -> dict[str, Path]:
        return weight_files(self.settings)

    @cached_property
    def own_dtypes(self) -> dict[str, str]:
        return own_dtypes(self.weight_files.values())

    @contextmanager
    def _in_a_folder(self, *patterns: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), self.matching(*patterns))
            yield Path(folder)


def own_files(folder: Path) -> list[Path]:
    """A model's config, tokenizer, processor, licences and code. Nothing else in its folder is known to be its own.

    `folder` must be an absolute path with no `..` in it.
    """
    found = {path for pattern in _WANTED for path in folder.glob(pattern) if path.is_file() and path.suffix != ".py"}
    for config in [path for path in found if path.name.endswith("config.json")]:
        for module in _named_modules(config):
            found |= {module, *(Path(os.path.normpath(name)) for name in get_relative_import_files(module))}
    return sorted(path for path in found if path.is_relative_to(folder))


def _named_modules(config: Path) -> list[Path]:
    """The files of the classes in its `auto_map`, such as modeling_a.py for "modeling_a.Model"."""
    with suppress(OSError, ValueError):  # loading the model says what is wrong
        auto_map = json.loads(config.read_bytes()).get("auto_map")
        modules = re.findall(r'"(\w+)\.\w+"', json.dumps(auto_map))
        return [path for module in modules if (path := config.with_name(f"{module}.py")).is_file()]
    return []


def weight_files(settings: ModelSettings) -> dict[str, Path]:
    """The file of each tensor, downloaded if need be. It is empty if they are gone, or are not in safetensors."""
    with suppress(OSError):
        names = json.loads(_path_of(settings, SAFE_WEIGHTS_INDEX_NAME).read_bytes())["weight_map"]
        paths = {file: _path_of(settings, file) for file in set(names.values())}
        return {name: paths[file] for name, file in names.items()}
    with suppress(OSError), safe_open(path := _path_of(settings, SAFE_WEIGHTS_NAME), "np") as file:
        return dict.fromkeys(file.keys(), path)
    return {}


def own_dtypes(files: Iterable[Path]) -> dict[str, str]:
    """The dtypes of the tensors that do not have that of most weights, such as Qwen3.5's `A_log` in fp32."""
    dtypes: dict[str, str] = {}
    weights = Counter[str]()
    for path in set(files):
        with safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                tensor = file.get_slice(name)
                if dtype := _FLOATS.get(tensor.get_dtype()):
                    dtypes[name] = dtype
                    weights[dtype] += math.prod(tensor.get_shape())
    usual = max(weights, key=weights.__getitem__, default=None)
    return {name: dtype for name, dtype in sorted(dtypes.items()) if dtype != usual}


def saved_files(tokenizer: Any) -> dict[str, bytes]:
    """What `save_pretrained` writes, by path."""
    with tempfile.TemporaryDirectory() as name:
        tokenizer.save_pretrained(name)
        paths = [path for path in Path(name).rglob("*") if path.is_file()]
        return {path.relative_to(name).as_posix(): path.read_bytes() for path in paths}


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _path_of(settings: ModelSettings, name: str) -> Path:
    path = cached_file(settings.model, name, revision=settings.revision, local_files_only=settings.offline)
    if path is None:
        raise FileNotFoundError(name)
    return Path(path)


def _folder_of(settings: ModelSettings) -> Path | None:
    if Path(settings.model).is_dir():
        return Path(settings.model).resolve()
    try:
        folder = _path_of(settings, CONFIG).parent
    except (OSError, ValueError):
        return None
    if not settings.offline and not constants.is_offline_mode():  # transformers fetches only the files that it reads
        try:
            with disable_progress_bars():
                snapshot_download(settings.model, revision=folder.name, allow_patterns=list(_WANTED))
        except (OSError, httpx.HTTPError):
            warn(f"the hub did not list the files of {settings.model}, so only those in the cache are saved with it")
    return folder
