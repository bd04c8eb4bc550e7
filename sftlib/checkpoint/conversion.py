"""How a checkpoint's tensors are cast and rounded on their way into an export."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
import yaml
from torch import Tensor

from sftlib.checkpoint import layout
from sftlib.checkpoint.store import Manifest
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
    def of(cls, source: Path) -> Self:
        """By default a checkpoint is cast as its base model was published, and a model folder is left as it is."""
        if layout.is_checkpoint(source):
            facts = read_model_settings(source)
            dtype, is_on_grid = getattr(torch, facts["base_dtype"]), facts["rounded"]
            kept = facts.get("own_dtypes", {})
        else:
            manifest = Manifest.find(source)
            facts = manifest.run if manifest else {}
            dtype, is_on_grid = None, facts.get("on_grid")
            kept = facts.get("own_dtypes", {}) | own_dtypes(layout.weight_files(source))
        return cls(
            dtype=dtype,
            own_dtypes=kept,
            keep_in_fp32=facts.get("keep_in_fp32", []),
            precision=facts.get("precision"),
            rounded=facts.get("rounded", {}),
            grid=facts.get("qat_grid", DEFAULT_GRID) if is_on_grid else None,
        )

    def facts(self) -> dict[str, Any]:
        """Give what an export's manifest keeps, so that exporting it again gives what a direct export would."""
        # A tensor that the base keeps in fp32 no longer stands out in the files once all are in fp32.
        in_fp32 = {name: dtype for name, dtype in self.own_dtypes.items() if dtype == "float32"}
        facts = {"own_dtypes": in_fp32, "keep_in_fp32": self.keep_in_fp32, "precision": self.precision}
        return facts | {"on_grid": self.grid is not None, "qat_grid": self.grid}

    def to(self, dtype: torch.dtype | None) -> Self:
        """Convert into the `dtype` that the user asks for. A 4-bit grid needs fp16 at least."""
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


def read_model_settings(checkpoint: Path) -> dict[str, Any]:
    return yaml.safe_load((checkpoint / layout.MODEL_SETTINGS).read_text())
