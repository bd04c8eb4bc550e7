"""Know a run's memory before its weights load: on its own devices, or with `--estimate` on cards of a given size."""

from dataclasses import replace
from functools import cache
from typing import Any, Literal

from sftlib.checkpoint.locate import find_model
from sftlib.console import counted, tell, waiting_for
from sftlib.data.batching.packing import Packer
from sftlib.data.batching.tree import MicroBatch
from sftlib.distributed import hardware
from sftlib.distributed.parallel_layout import require_divisible
from sftlib.engine.memory import micro_batch_size
from sftlib.engine.memory.estimate import Estimator, Setup, Unmeasurable
from sftlib.engine.memory.fit import Fit, gigabytes, judge
from sftlib.engine.memory.micro_batch_size import Heaviest
from sftlib.errors import InputError
from sftlib.lightning.datamodule import SFTDataModule
from sftlib.lightning.strategies import SFTStrategy
from sftlib.model import assembly
from sftlib.model.attention.masks import DENSE_MASK_TOKENS
from sftlib.model.source import ModelSource
from sftlib.model.wrapper import DTYPES
from sftlib.settings.data import DEFAULT_MAX_LENGTH
from sftlib.settings.fields import as_keywords
from sftlib.settings.model import CPU_MICRO_BATCH_TOKENS, LoraSettings, Precision, StrategySettings
from sftlib.settings.run import Run

# On a CPU the micro-batch size is fixed, so activations are measured only where they might matter: the weights and
# their state take this share of the memory, or a micro-batch may have this many tokens.
CROWDED_SHARE, MANY_TOKENS = 0.25, 4096
GATHERED_SHARE = 0.75  # of the memory, up to which gathered weights may fill it; FSDP2 cannot recover from running out


def micro_batch_tokens_that_fit(
    estimator: Estimator, settings: Any, data: SFTDataModule, strategy: SFTStrategy, chosen: dict[str, Any]
) -> int:
    """The size in `chosen`, or else the largest that fits. A run that cannot fit is refused. All ranks must call it."""
    on_gpu, tokens = strategy.root_device.type == "cuda", chosen["micro_batch_tokens"]
    capacity = min(strategy.ranks.gather(hardware.capacity(strategy.root_device, strategy.ranks)))
    setup = live_setup(settings, strategy, chosen["precision"])
    heaviest = _heaviest_in(data, setup, strategy.parallel.data_ranks, settings.packing)
    try:
        if not on_gpu and _has_room(estimator, setup, capacity, max(tokens or 0, data.prepared.train.longest)):
            return tokens or CPU_MICRO_BATCH_TOKENS
        fit = judge(estimator, setup, capacity, tokens, heaviest)
    except Unmeasurable as reason:  # it cannot even be built there, and loading it will say why if that is a fault
        if on_gpu and not tokens:
            return micro_batch_size.for_unmeasured_model(reason)
        return tokens or CPU_MICRO_BATCH_TOKENS
    is_from_checkpoint = tokens and not settings.micro_batch_tokens
    if fit.advice and is_from_checkpoint:  # which was written on a larger device, so choose afresh
        fit = judge(estimator, setup, capacity, None, heaviest)
    if settings.check_memory:
        fit.require(estimator.source.name)
    return fit.micro_batch_tokens


def can_keep_gathered(
    estimator: Estimator, settings: Any, data: SFTDataModule, strategy: SFTStrategy, chosen: dict[str, Any]
) -> bool:
    """Whether FSDP2's ranks have ample room for the whole model's weights too. All ranks must call it."""
    setup, tokens = live_setup(settings, strategy, chosen["precision"]), chosen["micro_batch_tokens"]
    if not setup.sharded or setup.offloaded:
        return False
    capacity = min(strategy.ranks.gather(hardware.capacity(strategy.root_device, strategy.ranks)))
    try:
        if not setup.on_gpu and _has_room(estimator, setup, capacity, max(tokens, data.prepared.train.longest)):
            return True
        heaviest = _heaviest_in(data, setup, strategy.parallel.data_ranks, settings.packing)
        needed = estimator.footprint(setup, heaviest(tokens)).total
    except Unmeasurable:
        return False
    weights = sum(parameter.numel() for parameter in estimator.wrapper(setup).parameters()) // setup.tensor_ranks
    return needed + weights * DTYPES[setup.precision].itemsize <= GATHERED_SHARE * capacity


def live_setup(settings: Any, strategy: SFTStrategy, precision: Precision) -> Setup:
    on_gpu, parallel = strategy.root_device.type == "cuda", strategy.parallel
    return _setup(as_keywords(settings), strategy.settings, parallel.all_ranks, parallel.sharded, on_gpu, precision)


def estimate(run: Run, gibibytes: float) -> list[str]:
    """What `--estimate` prints. It needs only the model's config, and with `--data` its tokenizer too."""
    layout, compute = run.execution, run.compute
    source = find_model(run.model, run.lora.init_adapter)
    processes = (layout.devices or 1) * (layout.num_nodes or 1)
    on_gpu = layout.accelerator != "cpu"  # the question is about another machine, so `auto` does not look at this one
    require_divisible(processes, layout.tensor_parallel, layout.replicas)
    strategy = layout.name_for(processes)
    assembly.require_possible(source, run.lora, sharded=strategy == "fsdp2")
    precision = _precision(compute.precision, on_gpu)
    values = as_keywords(compute, run.optimizer, run.lora)
    setup = _setup(values, layout, processes, strategy == "fsdp2", on_gpu, precision)
    heaviest, about = _workload(run, source, setup, processes // layout.tensor_parallel)
    estimator = Estimator(source)
    try:
        with waiting_for("measuring the model's activations", tell):
            fit = judge(estimator, setup, int(gibibytes * 2**30), compute.micro_batch_tokens, heaviest)
    except Unmeasurable as reason:
        raise InputError(f"--estimate cannot build {source.name} from its config: {reason}") from reason

    wrapper = estimator.wrapper(setup)
    parameters = sum(parameter.numel() for parameter in wrapper.parameters())
    trained = sum(parameter.numel() for parameter in wrapper.trainable().values())
    devices = counted(processes, "GPU" if on_gpu else "CPU rank")
    if layout.tensor_parallel > 1:
        strategy += f" with --tensor-parallel {layout.tensor_parallel}"
    verdict = f"It fits, with up to {fit.micro_batch_tokens:,} tokens a micro-batch."
    if fit.advice:
        verdict = f"It does not fit. {fit.advice}."
    return [
        f"Model: {source.name}, {parameters:,} parameters, of which {trained:,} train",
        f"Compute: {strategy} on {devices} of {gibibytes:g} GiB ({gigabytes(fit.capacity)}), {precision}, for {about}",
        *_table(fit),
        verdict,
    ]


def _precision(given: Literal["auto", Precision], on_gpu: bool) -> Precision:
    if given != "auto":
        return given
    if on_gpu:
        return "bf16"  # fp16 needs as much
    return hardware.best_precision(hardware.CPU)


def _workload(run: Run, source: ModelSource, setup: Setup, data_ranks: int) -> tuple[Heaviest, str]:
    """The data's own micro-batches, or without data the worst that --max-length allows; and which, in words."""
    if not run.data.data:
        longest = min(source.max_length(run.data), run.data.max_length or DEFAULT_MAX_LENGTH)
        return _heaviest_possible(longest), f"sequences of up to {longest:,} tokens (--max-length)"
    data = SFTDataModule(**as_keywords(run.data, run.steps))
    data.prepare_for(source)
    heaviest = _heaviest_in(data, setup, data_ranks, run.compute.packing)
    return heaviest, f"the data, whose longest sequence has {data.prepared.train.longest:,} tokens"


def _table(fit: Fit) -> list[str]:
    parts = fit.footprint
    activations = f"Activations of {fit.tokens:,} tokens" if fit.tokens else "Activations (not measured)"
    runtime = "CUDA" if fit.setup.on_gpu else "Python"
    rows = {
        "Weights": parts.weights,
        "Gradients": parts.gradients,
        "Optimizer state": parts.optimizer,
        activations: parts.activations,
        f"{runtime} and its libraries": parts.runtime,
        "Peak on each rank": parts.total,
    }
    return [f"  {name:32}{gigabytes(size):>11}" for name, size in rows.items()]


def _setup(
    values: dict[str, Any], layout: StrategySettings, processes: int, sharded: bool, on_gpu: bool, precision: Precision
) -> Setup:
    return Setup(
        on_gpu=on_gpu,
        precision=precision,
        ranks=processes // layout.replicas,
        tensor_ranks=layout.tensor_parallel,
        sharded=sharded,
        offloaded=layout.cpu_offload,
        activation_checkpointing=values["activation_checkpointing"],
        optimizer=values["optimizer"],
        lora=LoraSettings(**{name: values[name] for name in as_keywords(LoraSettings())}),
    )


def _has_room(estimator: Estimator, setup: Setup, capacity: int, tokens: int) -> bool:
    """Judged as if all weights trained, which needs most."""
    all_weights = replace(setup, lora=LoraSettings(), activation_checkpointing=False)
    return tokens <= MANY_TOKENS and estimator.footprint(all_weights, []).total < CROWDED_SHARE * capacity


def _heaviest_in(data: SFTDataModule, setup: Setup, ranks: int, packing: Any) -> Heaviest:
    # The packing check has not run yet, so the fastest is assumed. A fork holds no more at once than a tree does.
    if packing in ("auto", "fork"):
        packing = "tree"
    forks = packing == "tree" and not setup.activation_checkpointing
    costs = micro_batch_size.costs(setup.on_gpu, setup.sharded)

    @cache
    def heaviest(tokens: int) -> list[MicroBatch]:
        if packing == "flat":
            tokens = min(tokens, DENSE_MASK_TOKENS)
        packer = Packer(packing=packing, micro_batch_tokens=tokens, forks=forks, costs=costs)
        return data.step_source.heaviest_microbatches(data.steps, packer, ranks)

    return heaviest


def _heaviest_possible(longest: int) -> Heaviest:
    def heaviest(tokens: int) -> list[MicroBatch]:
        limit = Packer(packing="tree", micro_batch_tokens=tokens).limit(longest)
        return [micro_batch_size.full_microbatch(int(limit))]

    return heaviest
