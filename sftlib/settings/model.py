"""Which model is tuned."""

from dataclasses import KW_ONLY, dataclass

from sftlib.settings.fields import Settings, option


@dataclass(frozen=True)
class ModelSettings(Settings):
    model: str = option(
        "HuggingFaceTB/SmolLM2-135M", "hub id, model folder, adapter, checkpoint or run folder", metavar="MODEL"
    )
    _: KW_ONLY
    base_model: str | None = option(None, "an adapter's base, if it is not where the adapter says", metavar="MODEL")
    revision: str | None = option(None, "branch, tag or commit of a hub model")
    trust_remote_code: bool = option(False, "run the modelling code that comes with the model")
    offline: bool = option(False, "use only local files and the Hugging Face cache")
    attn_implementation: str | None = option(
        None, "attention back end, such as sdpa or eager (default: the model's own)", metavar="NAME"
    )
