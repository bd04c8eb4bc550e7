"""Find a model and read its config, without loading its weights."""

import copy
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from huggingface_hub import errors as hub_errors
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils.hub import resolve_revision

from sftlib.console import warn
from sftlib.data.encoding import Encoder, PromptFormat, load_tokenizer
from sftlib.distributed.ranks import ask_hub_once
from sftlib.errors import InputError
from sftlib.model.adapter_files import SavedAdapter
from sftlib.model.base_files import BaseFiles
from sftlib.settings.data import DEFAULT_MAX_LENGTH, DataSettings
from sftlib.settings.model import Grid, ModelSettings

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class ModelSource:
    """A model that has been found: its config and its tokenizer are at hand, and no weight is loaded."""

    settings: ModelSettings
    config: Any
    adapter: SavedAdapter | None = None  # to put on the model
    grid: Grid | None = None  # that --qat4 trained it for, if it is not yet rounded
    own_tokenizer: Any = None  # in place of the one in the model's folder
    loaded: Any = None  # the user's own PreTrainedModel or PeftModel, which is then never loaded from its name
    checkpoint: Path | None = None  # that its folder is part of
    is_finer_than_bf16: bool = False  # whether it holds training which the nearest bf16 values would lose
    known_dtypes: dict[str, str] | None = None  # `own_dtypes`, where its files cannot tell

    @property
    def name(self) -> str:
        return self.settings.model

    @property
    def lasting_name(self) -> str:
        """A folder is named by its absolute path, so that it is found from any working directory."""
        path = Path(self.name)
        return str(path.resolve()) if path.exists() else self.name

    @property
    def dtype(self) -> "torch.dtype":
        """The dtype that the model was published in."""
        import torch

        return self.config.dtype or torch.float32

    @property
    def is_quantized(self) -> bool:
        """Whether the model was published quantized."""
        return bool(getattr(self.config, "quantization_config", None))

    @property
    def own_dtypes(self) -> dict[str, str]:
        """The dtypes of the tensors that were published in another one than the model, by name."""
        if self.known_dtypes is not None:
            return self.known_dtypes
        return self.base_files.own_dtypes if self.base_files else {}

    @property
    def position_limit(self) -> int | None:
        """The longest sequence that the model was made for, in tokens, if its config says."""
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None) or 0
        return limit if limit > 0 else None

    @cached_property
    def base_files(self) -> BaseFiles | None:
        """None for a loaded model that does not say where it came from, or whose folder is gone."""
        if self.loaded is None:
            return BaseFiles.read(self.settings)
        if not self.config.name_or_path:
            return None
        return BaseFiles.read(replace(self.settings, offline=True))  # which finds the commit that was last loaded

    def read_ahead(self) -> None:
        """Read what a save needs of the base now, as its folder may be gone in some hours."""
        if self.base_files:
            _ = self.base_files.weight_files, self.own_dtypes

    def encoder(self, data: DataSettings, earlier: PromptFormat | None = None) -> Encoder:
        """Make the model's encoder. With an `earlier` run's format, it gives the ids that it gave then."""
        return Encoder(
            self.tokenizer(),
            data,
            self.max_length(data),
            offline=self.settings.offline,
            date=earlier.date if earlier else None,
            closes_reasoning=earlier.closes_reasoning if earlier else True,
            position_limit=self.position_limit,
        )

    def tokenizer(self) -> Any:
        """The adapter's own tokenizer where it has one, as that has the template that it was trained with."""
        settings = self.settings
        if self.own_tokenizer is not None:
            return self.own_tokenizer
        if self.loaded is not None and not self.config.name_or_path:
            raise InputError(f"the {self.name} does not say where it came from; pass its tokenizer as tokenizer=")
        if self.adapter and (self.adapter.folder / "tokenizer_config.json").is_file():
            settings = replace(settings, model=str(self.adapter.folder), revision=None)
        return load_tokenizer(
            settings.model,
            revision=settings.revision,
            trust_remote_code=settings.trust_remote_code,
            offline=settings.offline,
        )

    def max_length(self, data: DataSettings) -> int:
        """--max-length, held against the model's positions. By default it is all of those, except for a window."""
        asked, limit = data.max_length, self.position_limit
        if limit is None:
            return asked or DEFAULT_MAX_LENGTH
        if not asked:
            return min(DEFAULT_MAX_LENGTH, limit) if data.overlong == "windows" or data.has_old_rules else limit
        if asked > limit:
            # Rotary embeddings can be computed for any position, but a learned table ends at the limit.
            if not getattr(self.config.get_text_config(), "rope_parameters", None):
                raise InputError(f"--max-length {asked} is over {self.name}'s {limit} positions; use {limit}")
            warn(f"--max-length {asked} is over the {limit} positions that {self.name} was made for")
        return asked


def open_model(settings: ModelSettings) -> ModelSource:
    """Read the config of the model in a folder or on the hub, and refuse one that is no causal language model."""
    path = Path(settings.model)
    if not settings.model:
        raise InputError("--model is empty; give a hub id or a folder")
    if path.exists() and not (path / "config.json").is_file():
        raise InputError(f"--model {path} has no config.json; give the folder of a Hugging Face model")
    if not path.exists():
        settings = replace(settings, revision=_commit_of(settings))
    elif settings.revision:
        warn(f"--revision has no effect, as {settings.model} is a folder")
        settings = replace(settings, revision=None)
    with explaining_failures(settings):
        config = AutoConfig.from_pretrained(settings.model, **hub_options(settings))
    _require_causal(settings.model, config)
    return ModelSource(settings, config)


def _commit_of(settings: ModelSettings) -> str | None:
    """The commit of a hub model's branch or tag, so that all its files are of one version."""

    def resolve() -> str | None:
        revision = resolve_revision(settings.model, settings.revision, local_files_only=settings.offline)
        return getattr(revision, "resolved", revision)  # one that cannot be resolved stays, and loading it says why

    return ask_hub_once([settings.model, settings.revision], resolve)


def is_peft_model(model: object) -> bool:
    return hasattr(type(model), "get_base_model")


def source_of_loaded(model: Any, settings: ModelSettings) -> ModelSource:
    """Describe a model that is in memory already. `settings` name it."""
    base = model.get_base_model() if is_peft_model(model) else model
    if not isinstance(base, transformers.PreTrainedModel) or base.get_output_embeddings() is None:
        raise InputError(f"a {type(base).__name__} has no language-model head; load it with AutoModelForCausalLM")
    if base.config.is_encoder_decoder:
        raise InputError(f"a {type(base).__name__} is not a causal language model; choose a decoder-only model")
    # A copy, with the type that the weights have now and that an export is to have.
    config = copy.deepcopy(base.config)
    config.dtype = base.dtype
    others = {name: own.dtype for name, own in base.state_dict().items() if own.is_floating_point()}
    dtypes = {name: str(dtype).removeprefix("torch.") for name, dtype in others.items() if dtype != base.dtype}
    return ModelSource(settings, config, loaded=model, known_dtypes=dtypes)


def hub_options(settings: ModelSettings) -> dict[str, Any]:
    """The keywords that every `from_pretrained` of this model needs."""
    return {
        "revision": settings.revision or "main",
        "trust_remote_code": settings.trust_remote_code,
        "local_files_only": settings.offline,
    }


def _require_causal(name: str, config: "transformers.PreTrainedConfig") -> None:
    kind = config.model_type
    generates = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    # BERT and its kin have a causal class too, which looks ahead unless the config says that it is a decoder.
    is_encoder = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", True)
    if not (generates or has_own_code) or is_encoder or config.is_encoder_decoder:
        raise InputError(
            f"--model {name} is a {kind} model, not a causal language model; "
            f"choose a decoder-only model such as {ModelSettings.model}"
        )


@contextmanager
def explaining_failures(settings: ModelSettings) -> Iterator[None]:
    """Turn what the hub and transformers raise while fetching a model into a message with the fix."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, ImportError, hub_errors.StrictDataclassError) as error:
        raise InputError(f"--model {settings.model}: {_explain(error, settings)}") from error


def _explain(error: BaseException, settings: ModelSettings) -> str:
    """transformers wraps the hub's errors in a plain `OSError`, so what went wrong is found among the causes."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if caused_by(hub_errors.GatedRepoError):
        return f"it is gated; ask for access at huggingface.co/{settings.model}, then run `hf auth login`"
    if caused_by(hub_errors.RevisionNotFoundError):
        return f"it has no revision {settings.revision}; give a branch, a tag or a commit with --revision"
    if caused_by(hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) or statuses & {401, 403, 404}:
        return (
            "there is no such folder, and the hub does not serve it; check the spelling, "
            "or run `hf auth login` if it is a private or gated model"
        )
    if caused_by(hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled):
        at = f" --revision {shlex.quote(settings.revision)}" if settings.revision else ""
        why = "--offline forbids the hub" if settings.offline else "the hub cannot be reached"
        download = f"hf download {shlex.quote(settings.model)}{at}"
        return f"it is not a folder or in the cache, and {why}; check the spelling, or first run `{download}`"
    if "trust_remote_code" in str(error):
        return "it comes with its own modelling code; read that, then allow it with --trust-remote-code"
    first_paragraph = str(error).strip().partition("\n\n")[0]
    return " ".join(first_paragraph.split())
