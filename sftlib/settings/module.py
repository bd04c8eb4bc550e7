"""The keywords of `CausalLMModule`."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from sftlib.errors import InputError
from sftlib.settings.evaluation import ScoringSettings
from sftlib.settings.execution import TrainingComputeSettings
from sftlib.settings.fields import option
from sftlib.settings.lora import LoraSettings
from sftlib.settings.model import ModelSettings
from sftlib.settings.optimizer import OptimizerSettings
from sftlib.settings.tracking import WANDB_ANSWERS_HELP


@dataclass(frozen=True)
class ModuleSettings(ScoringSettings, LoraSettings, TrainingComputeSettings, OptimizerSettings, ModelSettings):
    model: Any = option(ModelSettings.model, "a name or a folder, or a loaded PreTrainedModel or PeftModel", flag=False)
    _: KW_ONLY
    tokenizer: Any = option(None, "a loaded tokenizer (default: the one in the model's folder)", flag=False)
    loss: Callable[..., Any] | None = option(None, "from logits and targets to a value for each target", flag=False)
    wandb_answers: bool = option(False, WANDB_ANSWERS_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.model, str) and not hasattr(self.model, "get_input_embeddings"):
            kind = type(self.model).__name__
            raise InputError(f"model must be a name, a folder, a PreTrainedModel or a PeftModel, not a {kind}")
        if self.tokenizer is not None and not hasattr(self.tokenizer, "get_added_vocab"):
            kind = type(self.tokenizer).__name__
            raise InputError(f"tokenizer must be one of transformers', not a {kind}; load it with AutoTokenizer")

    @property
    def why_no_forks(self) -> str | None:
        """A setting that keeps training from going on from the model's cache."""
        if self.activation_checkpointing:
            return "--activation-checkpointing turns the model's cache off"
        if self.compile:
            return "--compile would compile each block anew for the model's cache"
        if self.router_aux_loss:
            return "--router-aux-loss is taken over a single pass"
        return None
