"""What an export takes from the base model, beyond what its checkpoint holds."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sftlib.checkpoint import layout, shards
from sftlib.checkpoint.locate import find_model
from sftlib.checkpoint.manifest import Damaged, Manifest, read_model_settings, read_verified
from sftlib.checkpoint.model_files import untrained_weights
from sftlib.checkpoint.portable import as_bytes, portable_config, portable_tokenizer
from sftlib.checkpoint.record import RunRecord
from sftlib.checkpoint.untrained import Untrained
from sftlib.console import say, warn
from sftlib.data.encoding import load_tokenizer
from sftlib.errors import InputError
from sftlib.model.base_files import (
    CODE,
    CONFIG,
    LICENCES,
    PROCESSOR,
    TOKENIZER,
    UNTRAINED_STEM,
    BaseFiles,
    saved_files,
    write_files,
)
from sftlib.settings.model import ModelSettings


@dataclass(frozen=True)
class Inheritance:
    base: BaseFiles | None = None
    untrained: Untrained = Untrained()  # noqa: RUF009 (it is frozen)
    old_tokenizer: Any = None  # of a folder from sftlib 0.1.0, whose files are all as transformers wrote them

    @classmethod
    def of(cls, base: BaseFiles | None, untrained: Untrained, old_tokenizer: Any = None) -> "Inheritance":
        """It refuses a base that cannot give the `untrained` weights."""
        if untrained.names:
            if reason := untrained.why_lost(base):
                raise InputError(
                    f"the model needs its base's {untrained.describe()}, which no checkpoint holds, but {reason}; "
                    "run `sftlib export` with --base-model and the base that it was trained on, unquantized"
                )
            say(f"The base's {untrained.describe()}, which did not train, is carried over as it is.")
        return cls(base, untrained, old_tokenizer)

    @classmethod
    def of_saved(cls, source: Path, settings: ModelSettings, base: BaseFiles | None = None) -> "Inheritance":
        """For a checkpoint or a model folder. Without its `base`, `settings` say how to load it and where it is."""
        if layout.is_checkpoint(source):
            recorded = read_model_settings(source)
        elif (source / layout.MANIFEST).exists() and "on_base_files" not in Manifest.read(source).run:
            recorded = (RunRecord.beside(source) or RunRecord()).settings
        else:
            return cls()
        if "base" not in recorded:
            base = base or _find_base(recorded.get("model"), recorded.get("revision"), settings)
            if base is None:
                warn("the base model was not found, so its licence is left out; name it with --base-model")
            return cls._of_old(layout.model_folder(source), base, settings.trust_remote_code)
        untrained = Untrained(**recorded["base"]["untrained"])
        if untrained.names and not settings.base_model:
            base = _finished_model(source, untrained, settings) or base
        if untrained.names or "own_dtypes" not in recorded:
            base = base or _find_base(recorded["base"]["name"], recorded["base"]["revision"], settings)
        return cls.of(base, untrained)

    @classmethod
    def _of_old(cls, folder: Path, base: BaseFiles | None, trust_remote_code: bool) -> "Inheritance":
        tokenizer = load_tokenizer(str(folder), trust_remote_code=trust_remote_code, offline=True)
        if base is None:
            return cls(old_tokenizer=tokenizer)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if config.get_text_config().model_type != base.config.get_text_config().model_type:
            raise InputError(f"{base.settings.model} is not the base of {folder}; name that with --base-model")
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
        saved = {name for name, _ in shards.read_folder(folder)}
        return cls.of(base, untrained_weights(model, base, saved=saved), tokenizer)

    @property
    def own_dtypes(self) -> dict[str, str]:
        return self.base.own_dtypes if self.base else {}

    def rewrite_files(self, folder: Path) -> None:
        """`folder` holds a copy of all but the source's weights."""
        base = self.base
        if not self.old_tokenizer and not self.untrained.names:
            return
        config = json.loads((folder / CONFIG).read_bytes())
        is_text_only = base is not None and config["model_type"] != base.config.model_type
        if self.old_tokenizer or is_text_only:
            config = portable_config(config, base, is_whole=bool(self.untrained.names))
            (folder / CONFIG).write_bytes(as_bytes(config))
        if self.old_tokenizer:
            for path in [path for pattern in TOKENIZER for path in folder.glob(pattern)]:
                path.unlink(missing_ok=True)
            write_files(folder, portable_tokenizer(saved_files(self.old_tokenizer), base))
        if base:
            code = CODE if "auto_map" in config else ()
            processor = PROCESSOR if self.untrained.names else ()
            write_files(folder, base.matching(*LICENCES, *processor, *code))


def _finished_model(source: Path, untrained: Untrained, settings: ModelSettings) -> BaseFiles | None:
    """The run's final/, if it has the `untrained` weights. Unlike the base's, its copy cannot have been replaced."""
    run = layout.run_of(source)
    if run is None or not any((run / layout.FINAL).glob(f"{UNTRAINED_STEM}-*")):
        return None
    try:
        read_verified(run / layout.FINAL)
    except Damaged:
        return None
    final = BaseFiles.read(replace(settings, model=str(run / layout.FINAL), revision=None))
    return None if untrained.why_lost(final) else final


def _find_base(name: str | None, revision: str | None, settings: ModelSettings) -> BaseFiles | None:
    if settings.base_model:
        return find_model(replace(settings, model=settings.base_model, base_model=None)).base_files
    try:
        return find_model(replace(settings, model=name or "", revision=settings.revision or revision)).base_files
    except InputError:
        return None
