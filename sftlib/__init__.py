"""Fast, self-checking supervised fine-tuning of Hugging Face causal language models."""

import importlib
from typing import TYPE_CHECKING, Any

from sftlib.console import hide_import_noise
from sftlib.threads import spin_briefly
from sftlib.version import __version__ as __version__

if TYPE_CHECKING:
    from sftlib.cli.train import run_recipe as run_recipe
    from sftlib.config import default_config as default_config
    from sftlib.data.example import BadRow as BadRow
    from sftlib.data.example import Example as Example
    from sftlib.errors import InputError as InputError
    from sftlib.errors import SftlibError as SftlibError
    from sftlib.inference import load_model as load_model
    from sftlib.lightning.checkpoint_io import HFCheckpointIO as HFCheckpointIO
    from sftlib.lightning.datamodule import SFTDataModule as SFTDataModule
    from sftlib.lightning.module import CausalLMModule as CausalLMModule
    from sftlib.lightning.restore_check import ValidateCheckpointRestoreCallback as ValidateCheckpointRestoreCallback
    from sftlib.lightning.strategies import make_strategy as make_strategy
    from sftlib.one_call import train as train

hide_import_noise()
spin_briefly()

# Loaded on first use, so that the command line starts without importing torch.
_HOMES = {
    "CausalLMModule": "lightning.module",
    "SFTDataModule": "lightning.datamodule",
    "make_strategy": "lightning.strategies",
    "HFCheckpointIO": "lightning.checkpoint_io",
    "ValidateCheckpointRestoreCallback": "lightning.restore_check",
    "load_model": "inference",
    "default_config": "config",
    "run_recipe": "cli.train",
    "train": "one_call",
    "Example": "data.example",
    "BadRow": "data.example",
    "InputError": "errors",
    "SftlibError": "errors",
}

if not TYPE_CHECKING:  # which knows the names from the imports above, and so catches a misspelt one
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'sftlib' has no attribute {name!r}")
        return getattr(importlib.import_module(f"sftlib.{_HOMES[name]}"), name)
