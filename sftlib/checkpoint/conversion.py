"""How a checkpoint's tensors are cast and rounded on their way into an export."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sftlib.checkpoint import layout
from sftlib.checkpoint.manifest import Manifest, read_model_settings
from sftlib.checkpoint.portable import with_dtype, with_old_rope_keys
from sftlib.errors import InputError
from sftlib.model.base_files import own_dtypes
from sftlib.model.precision import to_dtype
from sftlib.model.quantization import fake_quantize
from sftlib.model.wrapper import DTYPES
from sftlib.settings.model import DEFAULT_GRID, Grid


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """What happens to each tensor on its way into an export. By default, nothing."""

    dtype: torch.dtype | None = None
    is_asked_for: bool = False  # whether the user chose it
    own_dtypes: dict[str, str] = field(default_factory=dict)  # of the tensors that the base keeps in another
    keep_in_fp32: list[str] = field(default_factory=list)  # parts of the names of tensors that the model needs so
    precision: str | None = None  # that these weights computed in as they trained
    rounded: dict[str, bool] = field(default_factory=dict)  # weights to fake-quantize, and whether each is transposed
    grid: Grid | None = None  # that the exported weights lie on, through this conversion or an earlier one

    @classmethod
    def of(cls, source: Path) -> "Conversion":
        """The default: a checkpoint is cast as its base model was published, and a model folder is left as it is."""
        if not layout.is_checkpoint(source):
            facts = Manifest.read(source).run if (source / layout.MANIFEST).exists() else {}
            return cls(
                own_dtypes=own_dtypes(layout.weight_files(source)),
                precision=facts.get("precision"),
                grid=facts.get("qat_grid", DEFAULT_GRID) if facts.get("on_grid") else None,
            )
        settings = read_model_settings(source)
        return cls(
            dtype=getattr(torch, settings["base_dtype"]),
            own_dtypes=settings.get("own_dtypes", {}),
            keep_in_fp32=settings["keep_in_fp32"],
            precision=settings["precision"],
            rounded=settings["rounded"],
            grid=settings.get("qat_grid", DEFAULT_GRID) if settings["rounded"] else None,
        )

    def to(self, dtype: torch.dtype | None) -> "Conversion":
        """The same conversion, into the `dtype` that the user asks for. A 4-bit grid needs fp16 at least."""
        if self.grid and dtype == torch.bfloat16:
            raise InputError(
                "bf16 cannot hold the 4-bit grid that this model was trained for; use --dtype fp16 or fp32"
            )
        if dtype is None:
            return replace(self, dtype=torch.float16) if self.rounded else self
        return replace(self, dtype=dtype, is_asked_for=True)

    @property
    def computed_in(self) -> torch.dtype | None:
        return next((dtype for name, dtype in DTYPES.items() if name == self.precision), None)

    @property
    def rounds(self) -> bool:
        """Whether it gives other values than those that were trained and validated."""
        return self.dtype is not None and self.dtype.itemsize < 4 and self.dtype != self.computed_in

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        if self.dtype is None or not tensor.is_floating_point() or any(part in name for part in self.keep_in_fp32):
            return tensor
        if self.grid and name in self.rounded:
            converted = fake_quantize(tensor, self.rounded[name], self.grid).to(self.dtype)
        elif self.grid and not self.rounded:  # an earlier export has put it on the grid
            converted = tensor.to(self._dtype_of(name))
        else:
            converted = to_dtype(name, tensor, self._dtype_of(name), self.computed_in)
        if converted.dtype == torch.float16 and (~converted.isfinite() & tensor.isfinite()).any():
            raise InputError(f"{name} is too large for fp16; run `sftlib export` with --dtype bf16 or fp32")
        return converted

    def _dtype_of(self, name: str) -> torch.dtype:
        """The base's files may have a prefix before the name, or lack one."""
        for published, dtype in self.own_dtypes.items():
            is_its_own = f".{published}".endswith(f".{name}") or name.endswith(f".{published}")
            if is_its_own and (dtype == "float32" or not self.is_asked_for):
                return getattr(torch, dtype)
        assert self.dtype is not None
        return self.dtype

    def config(self, config: dict[str, Any]) -> dict[str, Any]:
        """The model's config.json, made to agree with the tensors."""
        if self.rounded:
            config = with_old_rope_keys(config)  # MLC reads no others
        return with_dtype(config, str(self.dtype).removeprefix("torch."))
