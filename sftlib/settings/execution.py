"""Where and how a step is computed. These change its speed and memory, not its gradient."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from sftlib.settings.fields import Settings, option

Packing = Literal["tree", "flat", "none"]
Precision = Literal["fp32", "bf16"]

PACK_TOKENS = {"cpu": 1024, "gpu": 4096}


@dataclass(frozen=True)
class StrategySettings(Settings):
    strategy: Literal["auto", "single", "ddp", "fsdp2"] = option("auto", "auto is single for one process, else ddp")
    _: KW_ONLY
    devices: int | None = option(
        None, "processes on each node (default: the launcher's, else every GPU, else 1)", at_least=1
    )
    num_nodes: int | None = option(None, "machines in the run (default: the launcher's, else 1)", at_least=1)
    accelerator: Literal["auto", "cpu", "gpu"] = option("auto", "auto is a CUDA GPU where there is one")


@dataclass(frozen=True, kw_only=True)
class ComputeSettings(Settings):
    precision: Literal["auto", Precision] = option(
        "auto", "bf16 keeps fp32 master weights; auto picks it where the hardware has bf16 instructions"
    )
    packing: Literal["auto", Packing] = option("auto", "auto takes the first that the model passes the probe with")
    micro_batch_tokens: int | None = option(
        None,
        f"most tokens in one forward pass (default: {PACK_TOKENS['cpu']} on a CPU, {PACK_TOKENS['gpu']} on a GPU)",
        at_least=1,
    )
    threads: int | None = option(None, "CPU threads of each rank (default: its share of the cores)", at_least=1)
    deterministic: bool = option(False, "use only deterministic kernels, so that a GPU run repeats bit for bit")
    activation_checkpointing: bool = option(False, "recompute each block in the backward pass, to save memory")
