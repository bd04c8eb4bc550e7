"""How a reply is drawn outside training."""

from dataclasses import dataclass
from typing import Any

from sftlib.errors import InputError
from sftlib.settings.fields import Settings, as_flag, option

CUT_MARK = " [cut short]"  # after a reply that had not stopped at its limit
_FILTERS = ("top_k", "top_p", "min_p")  # each narrows the tokens to sample from, and so turns sampling on


@dataclass(frozen=True, kw_only=True)
class GenerationSettings(Settings):
    max_new_tokens: int | None = option(
        None, "longest reply, in tokens (default: up to the model's last position)", at_least=1
    )
    temperature: float | None = option(
        None, "0 is greedy (default: 0, or 1 with --top-k, --top-p or --min-p)", at_least=0
    )
    top_k: int | None = option(None, "sample from this many of the likeliest tokens", at_least=1)
    top_p: float | None = option(None, "sample from the likeliest tokens that add up to this probability", above=0)
    min_p: float | None = option(None, "sample from tokens at least this share as likely as the first", at_least=0)
    repetition_penalty: float = option(
        1.0, "above 1, tokens that have occurred become less likely", above=0.001, below=1000
    )
    seed: int | None = option(None, "seed of the sampling (default: a new one each time)", at_least=0, below=2**62)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature and not 1e-6 <= self.temperature <= 1e6:  # past these, the logits overflow or vanish
            raise InputError(f"--temperature must be 0, which is greedy, or from 1e-6 to 1e6, not {self.temperature}")
        for name, value in self._given_filters().items():
            flag = as_flag(name)
            if name != "top_k" and value > 1:
                raise InputError(f"{flag} is a probability, so it must be at most 1, not {value}")
            if self.temperature == 0:
                raise InputError(f"{flag} has no effect at --temperature 0, which is greedy; drop one of them")

    def options(self) -> dict[str, Any]:
        """Keywords for transformers' `generate`; none for plain greedy decoding."""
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
