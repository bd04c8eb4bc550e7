"""Refuse ranks that were started with other settings, data or models than one another."""

from typing import Any

from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.lightning.datamodule import SFTDataModule
from sftlib.lightning.run_description import fingerprint, flat_config
from sftlib.lightning.strategies import SFTStrategy
from sftlib.model.source import ModelSource
from sftlib.settings.fields import as_flag, as_keywords, as_plain
from sftlib.settings.module import ModuleSettings


def require_ranks_agree(
    settings: ModuleSettings, source: ModelSource, data: SFTDataModule, strategy: SFTStrategy
) -> None:
    """Nodes may have the model and the data in different places, but not with different contents or settings."""
    places = ("model", "base_model", "init_adapter", "data", "val_data", "chat_template", "threads")
    values = as_plain(as_keywords(settings, data.settings, strategy.settings))
    own = {as_flag(name): value for name, value in values.items() if name not in places}
    own["the training data's fingerprint"] = data.prepared.train.fingerprint[:16]
    own["the validation data's fingerprint"] = data.prepared.val and data.prepared.val.fingerprint[:16]
    own["the model config's fingerprint"] = fingerprint(flat_config(source.config))
    require_same_on_all(own, strategy.ranks)


def require_same_on_all(own: dict[str, Any], ranks: Ranks) -> None:
    """`own` has this rank's values, by the names that a message gives them. Every rank must call this."""
    first, *others = ranks.gather(own)
    for rank, theirs in enumerate(others, 1):
        for name, value in first.items():
            if value != theirs.get(name):
                raise InputError(
                    f"the ranks disagree: {name} is {value} on rank 0 and {theirs.get(name)} on rank {rank}; "
                    "start every node with the same command, model and data"
                )
