"""Which model is tuned, which of its weights, and where and how its steps are computed."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from sftlib.errors import InputError
from sftlib.paths import require_model_name
from sftlib.settings.fields import Settings, option

Grid = Literal["q4f16_1", "q4_0"]
Packing = Literal["tree", "fork", "flat", "none"]
Precision = Literal["fp32", "bf16", "fp16"]

ALL_LINEAR = "all-linear"
CPU_MICRO_BATCH_TOKENS = 2048
DEFAULT_GRID: Grid = "q4f16_1"
LORA_ALPHA = 32  # with one alpha for all ranks, the best learning rate hardly depends on the rank
MODEL_HELP = "hub id, model folder, adapter, checkpoint or run folder"


@dataclass(frozen=True)
class ModelSettings(Settings):
    model: str = option("HuggingFaceTB/SmolLM2-135M", MODEL_HELP, metavar="MODEL")
    _: KW_ONLY
    base_model: str | None = option(None, "an adapter's base, if it is not where the adapter says", metavar="MODEL")
    revision: str | None = option(None, "branch, tag or commit of a hub model, or of an adapter's base")
    trust_remote_code: bool = option(False, "run the model's own code, and the hub's kernels that it names")
    offline: bool = option(False, "use only local files and the Hugging Face cache")
    attn_implementation: str | None = option(
        None, "attention back end, such as sdpa or eager (default: the model's own)", metavar="NAME"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag, name in {"--model": self.model, "--base-model": self.base_model}.items():
            if isinstance(name, str):
                require_model_name(flag, name)


@dataclass(frozen=True, kw_only=True)
class LoraSettings(Settings):
    """Adapters in place of the whole model, and training in or for four bits."""

    lora_r: int | None = option(None, "train LoRA adapters of this rank (default: the whole model)", at_least=1)
    lora_alpha: float | None = option(
        None, f"an adapter is scaled by alpha / rank (default: {LORA_ALPHA})", above=0, below=10**6
    )
    lora_dropout: float = option(0.0, "dropout on an adapter's input", at_least=0, below=1)
    lora_targets: tuple[str, ...] = option(
        (), f"layers to adapt, such as q_proj,v_proj (default: {ALL_LINEAR}, those of the blocks)", metavar="NAMES"
    )
    init_adapter: str | None = option(None, "go on from this trained adapter, in its own shape", metavar="ADAPTER")
    load_in_4bit: bool = option(False, "QLoRA: hold the frozen base in 4 bits, to save memory; needs bitsandbytes")
    qat4: bool = option(False, "quantization-aware training, to deploy in 4 bits; saves no memory")
    qat_grid: Grid = option(DEFAULT_GRID, "the rounding that --qat4 trains for: MLC's q4f16_1 or llama.cpp's q4_0")

    def __post_init__(self) -> None:
        super().__post_init__()
        # The flag may be repeated, and each value may list several: ("q_proj, v_proj", "o_proj") names three layers.
        names = [name.strip() for name in ",".join(self.lora_targets).split(",")]
        object.__setattr__(self, "lora_targets", tuple(name for name in names if name))
        require_model_name("--init-adapter", self.init_adapter or "")
        if self.qat_grid != DEFAULT_GRID and not self.qat4:
            raise InputError("--qat-grid applies only to quantization-aware training; add --qat4")
        if self.qat4 and self.lora_dropout:
            raise InputError("--qat4 rounds each adapter into its weight, where --lora-dropout cannot act; drop one")
        if self.qat4 and self.load_in_4bit:
            raise InputError("--qat4 and --load-in-4bit round to different grids; keep --qat4 to deploy in 4 bits")

    @property
    def alpha(self) -> float:
        """That of a new adapter."""
        return float(self.lora_alpha or LORA_ALPHA)

    @property
    def grid(self) -> Grid | None:
        """What the weights are rounded to in training, if anything."""
        return self.qat_grid if self.qat4 else None


@dataclass(frozen=True)
class StrategySettings(Settings):
    """The processes, and how the model is spread over them."""

    strategy: Literal["auto", "single", "ddp", "fsdp2"] = option("auto", "auto is single for one process, else ddp")
    _: KW_ONLY
    devices: int | None = option(
        None, "processes on each node (default: the launcher's, else every GPU, else 1)", at_least=1
    )
    num_nodes: int | None = option(
        None, "machines in the run (default: the launcher's, else 1)", at_least=1, below=2**16
    )
    accelerator: Literal["auto", "cpu", "gpu"] = option("auto", "auto is a CUDA GPU where there is one")
    tensor_parallel: int = option(1, "ranks that split each layer between them; implies fsdp2", at_least=1)
    replicas: int = option(1, "HSDP: copies of the model, each sharded over its own ranks; implies fsdp2", at_least=1)
    cpu_offload: bool = option(False, "keep shards and the optimizer in host memory; implies fsdp2")
    timeout_minutes: float = option(
        30.0, "how long ranks wait for one that is silent", above=0, below=10**6, flag=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sharding_flag and self.strategy not in ("auto", "fsdp2"):
            raise InputError(f"{self.sharding_flag} works on shards, not with --strategy {self.strategy}; use fsdp2")

    def name_for(self, processes: int) -> str:
        """Name the strategy, with `auto` decided."""
        if self.strategy != "auto":
            return self.strategy
        if self.sharding_flag:
            return "fsdp2"
        return "single" if processes == 1 else "ddp"

    @property
    def sharding_flag(self) -> str | None:
        """A flag that was given and that only FSDP2 can serve."""
        if self.tensor_parallel > 1:
            return "--tensor-parallel"
        if self.replicas > 1:
            return "--replicas"
        if self.cpu_offload:
            return "--cpu-offload"
        return None


@dataclass(frozen=True, kw_only=True)
class ComputeSettings(Settings):
    """How each process runs the model, in training and in inference. These change speed and memory, not gradients."""

    precision: Literal["auto", Precision] = option(
        "auto", "16 bits keep fp32 master weights; auto is bf16 where the hardware has it, else fp16 on a GPU"
    )
    packing: Literal["auto", Packing] = option("auto", "auto takes the first of these that passes the packing check")
    micro_batch_tokens: int | None = option(
        None,
        f"most tokens in one forward pass, besides a long sequence that they share (default: {CPU_MICRO_BATCH_TOKENS} "
        "on a CPU; on a GPU, what its memory holds)",
        at_least=1,
    )
    threads: int | None = option(
        None, "CPU threads of each rank (default: its share of the cores)", at_least=1, below=2**12
    )
    deterministic: bool = option(False, "use only deterministic kernels, so that a GPU run repeats bit for bit")
    activation_checkpointing: bool = option(False, "recompute each block in the backward pass, to save memory")
    show_layout: bool = option(False, "print each parameter's shape, dtype and placement, from the live model")


@dataclass(frozen=True, kw_only=True)
class TrainingComputeSettings(ComputeSettings):
    """Adds the kernels that only training uses. Validation runs the plain model, as the export will be run."""

    compile: bool | None = option(
        None, "compile each block with torch.compile (default: where the run is long enough to repay it)"
    )
    fp8_autocast: bool = option(False, "compute the blocks' linear layers in FP8; needs torchao, or te")
    model_accelerator: Literal["te"] | None = option(None, "run the linear layers in NVIDIA's Transformer Engine")
    check_memory: bool = option(True, "refuse a run whose estimated memory is more than its device has", flag=False)

    @property
    def linear_layers_flag(self) -> str | None:
        """A flag that was given and that hands the linear layers to another library."""
        if self.model_accelerator:
            return "--model-accelerator te"
        if self.fp8_autocast:
            return "--fp8-autocast"
        return None
