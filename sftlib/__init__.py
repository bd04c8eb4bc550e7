"""Fast, self-checking supervised fine-tuning of Hugging Face causal language models."""

import importlib
import logging
import os
import sys
import warnings
from typing import TYPE_CHECKING, Any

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

# transformers imports torchao and tqdm's widgets, which report on what sftlib does not use.
warnings.filterwarnings("ignore", "IProgress not found")
logging.getLogger("torchao").addFilter(lambda record: "Failed to load" not in record.getMessage())
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in record.getMessage())

# Turns of a busy loop before an idle thread of torch's sleeps, which OpenMP reads only as it is loaded. With libgomp's
# 300,000, a thread whose partner has lost its core to another process keeps its own core from it. With none, every
# operator pays to wake its threads.
if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "4000")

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
