"""What `load_model`, `sftlib evaluate` and `sftlib generate` load, where they run it, and how a reply is drawn."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from sftlib.errors import InputError
from sftlib.settings.fields import Settings, as_flag, option
from sftlib.settings.model import MODEL_HELP, ComputeSettings, Grid, ModelSettings

CUT_MARK = " [cut short]"  # after a reply that had not stopped at its limit
_FILTERS = ("top_k", "top_p", "min_p")  # each narrows the tokens to sample from, and so turns sampling on


@dataclass(frozen=True)
class InferenceSettings(ComputeSettings, ModelSettings):
    # From Python, also a `CausalLMModule`.
    model: Any = option(ModelSettings.model, MODEL_HELP, metavar="MODEL")
    _: KW_ONLY
    accelerator: Literal["auto", "cpu", "gpu"] = option("auto", "auto is a CUDA GPU where there is one")
    tensor_parallel: int = option(1, "ranks that split each layer between them, under torchrun", at_least=1)
    round4: bool = option(False, "run the model with its weights fake-quantized to 4 bits")
    qat_grid: Grid | None = option(None, "--round4's rounding (default: as the model was trained, else q4f16_1)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.qat_grid and not self.round4:
            raise InputError("--qat-grid applies only where weights are rounded; add --round4")


@dataclass(frozen=True)
class LoadSettings(InferenceSettings):
    """`load_model`'s. The commands have these two among their data flags."""

    _: KW_ONLY
    max_length: int | None = option(None, "longest sequence, in tokens (default: as in training)", at_least=2)
    overlong: Literal["skip", "truncate", "error", "windows"] | None = option(None, "(default: as in training)")


@dataclass(frozen=True, kw_only=True)
class GenerationSettings(Settings):
    max_new_tokens: int | None = option(
        None,
        "longest reply, in tokens (default: up to the model's last position; for a tuned model on --data, "
        "twice its longest training sequence, and at least 1,024)",
        at_least=1,
    )
    temperature: float | None = option(
        None, "0 is greedy (default: 0, or 1 with --top-k, --top-p or --min-p)", at_least=0
    )
    top_k: int | None = option(None, "sample from this many of the likeliest tokens", at_least=1)
    top_p: float | None = option(
        None, "sample from the likeliest tokens that add up to this probability", above=0, at_most=1
    )
    min_p: float | None = option(
        None, "sample from tokens at least this share as likely as the first", at_least=0, at_most=1
    )
    repetition_penalty: float = option(
        1.0, "above 1, tokens that have occurred become less likely", above=0.001, below=1000
    )
    seed: int | None = option(None, "seed of the sampling (default: a new one each time)", at_least=0, below=2**62)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature and not 1e-6 <= self.temperature <= 1e6:  # past these, the logits overflow or vanish
            raise InputError(f"--temperature must be 0, which is greedy, or from 1e-6 to 1e6, not {self.temperature}")
        if self.temperature == 0 and (filters := self._given_filters()):
            flags = " and ".join(map(as_flag, filters))
            raise InputError(f"--temperature 0 is greedy, so {flags} would have no effect; drop one or the other")

    def options(self) -> dict[str, Any]:
        """Give the keywords for transformers' `generate`, which are none for plain greedy decoding."""
        options: dict[str, Any] = {}
        filters = self._given_filters()
        if filters or self.temperature:
            # transformers samples from the top 50 tokens unless `top_k` is 0.
            options = {"do_sample": True, "temperature": self.temperature or 1.0, "top_k": 0} | filters
        if self.repetition_penalty != 1:
            options["repetition_penalty"] = self.repetition_penalty
        return options

    def _given_filters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FILTERS if getattr(self, name) is not None}
