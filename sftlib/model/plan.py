"""All that a run decides by itself about how it computes. None of it changes a step's gradient beyond rounding."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from sftlib.data.batching.packing import Packer
from sftlib.model.attention.masks import Kernel
from sftlib.settings.model import Packing, Precision

# Where logits are computed: at targets only and a chunk at a time, at targets only, or everywhere.
HeadUse = Literal["chunked", "targets", "whole"]

EACH_ALONE = Packer(packing="none", micro_batch_tokens=1, alone_above=0)


@dataclass(frozen=True, kw_only=True)
class ExecutionPlan:
    """The defaults are the stock model's own way. Each start-up check takes a plan and returns a faster one."""

    precision: Precision = "fp32"
    on_gpu: bool = False  # which a pass on the meta device could not tell
    threads: int = 1
    micro_batch_tokens: int = 0  # 0 until a size is chosen; the packer's own limit may be lower
    oom_micro_batch_tokens: int | None = None  # the size that the run first ran out of memory with

    packer: Packer = EACH_ALONE
    head_use: HeadUse = "whole"
    kernels: Mapping[str, type[Kernel]] = field(default_factory=dict)  # for attention, by layout of micro-batch

    is_compiled: bool = False
    recomputes: bool = False  # whether a long pass makes its cheap activations again
    keeps_gathered: bool = False  # whether FSDP's whole weights stay from a step's first pass to its last
    teacher: "ExecutionPlan | None" = None  # its own use of the head and its kernels, on the same micro-batches

    def after_out_of_memory(self, tokens: int) -> Self:
        return replace(
            self,
            micro_batch_tokens=tokens,
            oom_micro_batch_tokens=self.oom_micro_batch_tokens or self.micro_batch_tokens,
            packer=replace(self.packer, micro_batch_tokens=tokens),
        )

    def choices(self) -> "Choices":
        return Choices(self.precision, self.threads, self.micro_batch_tokens, self.packer.name, self.is_compiled)


@dataclass(frozen=True)
class Choices:
    """What a checkpoint stores of its plan, by the names of the settings. The checks find the rest again from these."""

    precision: Precision | None = None
    threads: int | None = None
    micro_batch_tokens: int | None = None
    packing: Packing | None = None
    compile: bool | None = None
