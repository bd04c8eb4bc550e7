"""How a checkpoint's tensors are cast and rounded on their way into an export."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from sftlib.checkpoint import layout
from sftlib.checkpoint.manifest import Manifest
from sftlib.checkpoint.portable import with_dtype, with_old_rope_keys
from sftlib.errors import InputError
from sftlib.model.quantization import fake_quantize
from sftlib.settings.lora import DEFAULT_GRID, Grid


def read_model_settings(checkpoint: Path) -> dict[str, Any]:
    """The content of its model.yaml."""
    return yaml.safe_load((checkpoint / layout.MODEL_SETTINGS).read_text())


@dataclass(frozen=True)
class Conversion:
    """What happens to each tensor on its way into an export. By default, nothing."""

    dtype: torch.dtype | None = None
    keep_in_fp32: list[str] = field(default_factory=list)  # parts of the names of tensors that are not cast
    rounded: dict[str, bool] = field(default_factory=dict)  # weights to fake-quantize, and whether each is transposed
    grid: Grid | None = None  # that the exported weights lie on, through this conversion or an earlier one

    @classmethod
    def of(cls, checkpoint: Path) -> "Conversion":
        """The default: a checkpoint is cast to its base model's dtype, and a model folder is left as it is."""
        if not layout.is_checkpoint(checkpoint):
            if not (checkpoint / layout.MANIFEST).exists():
                return cls()
            facts = Manifest.read(checkpoint).run
            return cls(grid=facts.get("qat_grid", DEFAULT_GRID) if facts.get("on_grid") else None)
        settings = read_model_settings(checkpoint)
        grid = settings.get("qat_grid", DEFAULT_GRID) if settings["rounded"] else None
        return cls(getattr(torch, settings["base_dtype"]), settings["keep_in_fp32"], settings["rounded"], grid)

    def to(self, dtype: torch.dtype | None) -> "Conversion":
        """The same conversion, into `dtype`. None keeps its own, or takes fp16 where it fake-quantizes."""
        if self.grid and dtype == torch.bfloat16:
            raise InputError(
                "bf16 cannot hold the 4-bit grid that this model was trained for; use --dtype fp16 or fp32"
            )
        if dtype is not None:
            return replace(self, dtype=dtype)
        if self.rounded:
            return replace(self, dtype=torch.float16)
        return self

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        if self.dtype is None or not tensor.is_floating_point():
            return tensor
        if any(part in name for part in self.keep_in_fp32):
            return tensor
        converted = tensor
        if self.grid and name in self.rounded:
            converted = fake_quantize(tensor, self.rounded[name], self.grid)
        converted = converted.to(self.dtype)
        if self.dtype == torch.float16:
            overflowed = ~converted.isfinite() & tensor.isfinite()
            if overflowed.any():
                raise InputError(f"{name} is too large for fp16; run `sftlib export` with --dtype bf16 or fp32")
        return converted

    def config(self, config: dict[str, Any]) -> dict[str, Any]:
        """The model's config.json, made to agree with the tensors."""
        if self.rounded:
            config = with_old_rope_keys(config)  # MLC reads no others
        return with_dtype(config, str(self.dtype).removeprefix("torch."))
