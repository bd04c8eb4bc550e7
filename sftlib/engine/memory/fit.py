"""Whether a run fits its devices: its micro-batch size, its refusal with a change that would fit, and `--estimate`.

All follows from the model's config and a device's whole memory, never from what is free at the moment.
"""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal

import numpy as np
import torch

from sftlib.console import counted, say, tell, waiting_for
from sftlib.data.batching import tree
from sftlib.data.batching.packing import Packer, PassLayout, costs
from sftlib.data.batching.sampler import StepSource
from sftlib.data.batching.tree import MicroBatch
from sftlib.data.example import TokenSequence
from sftlib.distributed import hardware
from sftlib.distributed.parallel_layout import ParallelLayout, local, require_divisible
from sftlib.distributed.ranks import Ranks
from sftlib.engine.memory.activations import Unmeasurable, on_meta, pass_bytes
from sftlib.engine.memory.estimate import GPU_RUNTIME, Estimator, Footprint, Setup
from sftlib.errors import InputError
from sftlib.model.assembly import require_possible
from sftlib.model.attention.masks import DENSE_MASK_TOKENS
from sftlib.model.source import is_peft_model
from sftlib.model.wrapper import DTYPES, ModelWrapper
from sftlib.settings.data import DEFAULT_MAX_LENGTH
from sftlib.settings.fields import part_of
from sftlib.settings.model import CPU_MICRO_BATCH_TOKENS, LoraSettings, Packing, Precision, TrainingComputeSettings
from sftlib.settings.run import ModuleSettings, Run

SIZES = (128, 256, *range(512, DENSE_MASK_TOKENS + 1, 512))  # of a micro-batch, in tokens
UNMEASURED_GPU_SIZE = 2048
USABLE_SHARE = 0.9  # of a device; the rest is for the holes that passes of differing sizes leave in torch's cache
GATHERED_SHARE = 0.75  # up to which gathered weights may fill it, as FSDP2 cannot recover from running out
GENERATION_PASSES = 3  # decoding holds the keys and values of two micro-batches while it reads a third
# On a CPU the usual micro-batch size mostly fits, so activations are measured only where they might matter: the weights
# and their state take this share of the memory, or a micro-batch may have this many tokens.
CROWDED_SHARE, MANY_TOKENS = 0.25, 4096
MORE_GPUS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)

Change = tuple[list[str], Setup]  # flags, and the setup that they give


@dataclass(frozen=True)
class Fit:
    """What a run needs on each rank."""

    micro_batch_tokens: int  # as given, or as chosen for the device
    heaviest_pass: int  # in tokens; 0 if activations could not be measured
    footprint: Footprint
    advice: str | None  # if the run does not fit


@dataclass(frozen=True)
class MemoryCheck:
    """Holds a run against the memory of one of its ranks."""

    estimator: Estimator
    settings: TrainingComputeSettings
    setup: Setup
    capacity: int  # bytes
    longest: int  # tokens in the run's longest sequence
    heaviest: Callable[[int], list[MicroBatch]]  # the run's heaviest micro-batches, for a `micro_batch_tokens`

    @classmethod
    def of(
        cls,
        settings: ModuleSettings,
        estimator: Estimator,
        steps: StepSource,
        parallel: ParallelLayout,
        ranks: Ranks,
        precision: Precision,
    ) -> "MemoryCheck":
        """The check of a run on its own devices. Every rank must call this."""
        source, lora = estimator.source, part_of(settings, LoraSettings)
        setup = Setup(
            on_gpu=parallel.device.type == "cuda",
            precision=precision,
            ranks=parallel.all_ranks // parallel.replicas,
            tensor_ranks=parallel.tensor_ranks,
            sharded=parallel.sharded,
            offloaded=parallel.offloaded,
            activation_checkpointing=settings.activation_checkpointing,
            optimizer=settings.optimizer,
            lora=replace(lora, lora_r=lora.lora_r or 16) if is_peft_model(source.loaded) else lora,  # a guess
        )
        capacity = min(ranks.gather(hardware.capacity(parallel.device, ranks)))
        heaviest = _heaviest_in(steps, setup, parallel.data_ranks, settings.packing)
        return cls(estimator, settings, setup, capacity, steps.dataset.longest, heaviest)

    def micro_batch_tokens(self, tokens: int | None) -> int:
        """`tokens`, or else the largest size that fits. A run that cannot fit is refused."""
        source, settings = self.estimator.source, self.settings
        try:
            if self._is_far_from_full(tokens or 0):
                return tokens or CPU_MICRO_BATCH_TOKENS
            fit = self.judge(tokens)
        except Unmeasurable as reason:  # it cannot even be built there, and loading it will say why if that is a fault
            return tokens or _unmeasured_size(self.setup.on_gpu, reason)
        if fit.advice and tokens and not settings.micro_batch_tokens:
            fit = self.judge(None)  # the size is that of a checkpoint from a larger device
        # A loaded model may not be what its config builds.
        if fit.advice and settings.check_memory and source.loaded is None:
            where = "on each GPU, which has" if self.setup.on_gpu else "in each process, which can have"
            raise InputError(
                f"{source.name} needs about {gigabytes(fit.footprint.total)} {where} {gigabytes(self.capacity)}, "
                f"so its weights were not loaded. {fit.advice} (--set check_memory=false tries anyway)"
            )
        return fit.micro_batch_tokens

    def can_keep_gathered(self, tokens: int) -> bool:
        """Whether FSDP2's ranks have ample room for the whole model's weights too."""
        setup = self.setup
        if not setup.sharded or setup.offloaded:
            return False
        try:
            if self._is_far_from_full(tokens):
                return True
            needed = self.estimator.footprint(setup, self.heaviest(tokens)).total
        except Unmeasurable:
            return False
        weights = sum(parameter.numel() for parameter in self.estimator.wrapper(setup).parameters())
        gathered = weights // setup.tensor_ranks * DTYPES[setup.precision].itemsize
        return needed + gathered <= GATHERED_SHARE * self.capacity

    def judge(self, tokens: int | None) -> Fit:
        """Estimate the run with micro-batches of `tokens`, or else of the device's own size."""
        try:
            size = tokens or self._largest_size()
            microbatches = self.heaviest(size)
            footprint = self.estimator.footprint(self.setup, microbatches)
        except Unmeasurable as reason:  # then only the state is known, which may be too much by itself
            size, microbatches = tokens or _unmeasured_size(self.setup.on_gpu, reason), []
            footprint = self.estimator.footprint(self.setup, [])
        advice = None
        if footprint.total > self.capacity:
            advice = self._advice(self.heaviest(SIZES[0]) if microbatches else [])
        return Fit(size, max((microbatch.size for microbatch in microbatches), default=0), footprint, advice)

    def _is_far_from_full(self, tokens: int) -> bool:
        if self.setup.on_gpu or max(tokens, self.longest) > MANY_TOKENS:
            return False
        all_weights = replace(self.setup, lora=LoraSettings(), activation_checkpointing=False)  # which needs most
        return self.estimator.footprint(all_weights, []).total < CROWDED_SHARE * self.capacity

    def _largest_size(self) -> int:
        footprint = partial(self.estimator.footprint, self.setup)
        size = CPU_MICRO_BATCH_TOKENS
        if self.setup.on_gpu:
            size = _largest(lambda tokens: footprint([full_microbatch(tokens)]).total, self.capacity)
        # What shares a long sequence comes on top of it, so such a run may need a smaller size.
        return _largest(lambda tokens: footprint(self.heaviest(tokens)).total, self.capacity, size)

    def _advice(self, smallest: list[MicroBatch]) -> str:
        """A change that leaves the result as it is, or else each other kind of training in which `smallest` fit."""
        setup, lora = self.setup, self.setup.lora
        if self._fits(setup, smallest):
            return f"It fits with --micro-batch-tokens {self._largest_size()}"

        def first(*changes: Change) -> str | None:
            """The flags of the first of `changes` that fits, with the fewest further savings."""
            attempts = [attempt for change in changes for attempt in self._with_savings(*change)]
            return next((" and ".join(flags) for flags, tried in attempts if self._fits(tried, smallest)), None)

        if same_result := first(([], setup)):
            return f"It fits with {same_result}"
        can_shard = setup.on_gpu and not lora.load_in_4bit
        counts = [gpus for gpus in MORE_GPUS if can_shard and gpus > setup.ranks]
        ways = [first(*[([f"--strategy fsdp2 on {n} GPUs"], replace(setup, sharded=True, ranks=n)) for n in counts])]
        adapters: list[Change] = [([], setup)]
        if not self.estimator.is_lora(setup):
            lora = replace(lora, lora_r=16)
            adapters = [(["--lora-r 16"], replace(setup, lora=lora))]
        if not (lora.qat4 or setup.sharded):
            in_4bit = replace(setup, lora=replace(lora, load_in_4bit=True))
            adapters.append(([*adapters[0][0], "--load-in-4bit"], in_4bit))
        ways.append(first(*adapters))
        if not self.estimator.is_lora(setup):
            ways.append(first((["--optimizer adafactor"], replace(setup, optimizer="adafactor"))))
        if can_shard and not any(ways):
            ways.append(first((["--cpu-offload"], replace(setup, sharded=True, offloaded=True))))
        if any(ways):
            return f"It fits with {'; or with '.join(filter(None, ways))}"
        return (
            "No setting makes it fit; use a smaller model, a larger device, or a lower --max-length with "
            "--overlong truncate or skip"
        )

    def _with_savings(self, flags: list[str], setup: Setup) -> Iterator[Change]:
        """The change by itself, then sharded, and then with activation checkpointing too."""
        yield flags, setup
        if setup.ranks > 1 and not setup.sharded and not setup.lora.load_in_4bit:
            flags, setup = [*flags, "--strategy fsdp2"], replace(setup, sharded=True)
            yield flags, setup
        if not setup.activation_checkpointing:
            yield [*flags, "--activation-checkpointing"], replace(setup, activation_checkpointing=True)

    def _fits(self, setup: Setup, microbatches: list[MicroBatch]) -> bool:
        """Whether it fits with the room that a default micro-batch size leaves, so that advice is not borderline."""
        try:
            # The state alone is quick to count, and rules most changes out.
            totals = (self.estimator.footprint(setup, some).total for some in ([], microbatches))
            return all(total <= USABLE_SHARE * self.capacity for total in totals)
        except (Unmeasurable, InputError):  # as when the model cannot take that flag
            return False


def inference_micro_batch_tokens(wrapper: ModelWrapper) -> int:
    """The default size for evaluation and generation, beside the weights that are loaded."""
    device = wrapper.parallel.device
    if device.type != "cuda":
        return CPU_MICRO_BATCH_TOKENS
    held = GPU_RUNTIME + sum(local(parameter).nbytes for parameter in wrapper.parameters())
    empty = on_meta(wrapper.source, wrapper.precision, wrapper.compute_dtype)

    def needs(tokens: int) -> int:
        return held + GENERATION_PASSES * pass_bytes(empty, full_microbatch(tokens), on_gpu=True, training=False)

    try:
        return _largest(needs, torch.cuda.get_device_properties(device).total_memory)
    except Unmeasurable as reason:
        return _unmeasured_size(True, reason)


def describe_fit(run: Run, estimator: Estimator, steps: StepSource | None, gibibytes: float) -> list[str]:
    """What `--estimate` prints. Without the data's `steps` it takes the heaviest of sequences of one length."""
    source, layout, compute = estimator.source, run.execution, run.compute
    processes = (layout.devices or 1) * (layout.num_nodes or 1)
    strategy = layout.name_for(processes)
    require_divisible(processes, layout.tensor_parallel, layout.replicas)
    require_possible(source, run.lora, sharded=strategy == "fsdp2")
    on_gpu = layout.accelerator != "cpu"  # the question is about another machine, so `auto` does not look at this one
    best = "bf16" if on_gpu else hardware.best_precision(hardware.CPU)  # fp16 needs as much as bf16
    setup = Setup(
        on_gpu=on_gpu,
        precision=best if compute.precision == "auto" else compute.precision,
        ranks=processes // layout.replicas,
        tensor_ranks=layout.tensor_parallel,
        sharded=strategy == "fsdp2",
        offloaded=layout.cpu_offload,
        activation_checkpointing=compute.activation_checkpointing,
        optimizer=run.optimizer.optimizer,
        lora=run.lora,
    )
    if steps:
        longest = steps.dataset.longest
        heaviest = _heaviest_in(steps, setup, processes // layout.tensor_parallel, compute.packing)
        about = f"the data, whose longest sequence has {longest:,} tokens"
    else:
        longest = min(source.max_length(run.data), run.data.max_length or DEFAULT_MAX_LENGTH)
        heaviest = partial(_heaviest_possible, longest)
        about = f"sequences of up to {longest:,} tokens (--max-length changes that)"
    check = MemoryCheck(estimator, compute, setup, int(gibibytes * 2**30), longest, heaviest)
    try:
        with waiting_for("measuring the model's activations", tell):
            fit = check.judge(compute.micro_batch_tokens)
    except Unmeasurable as reason:
        raise InputError(f"--estimate cannot build {source.name} from its config: {reason}") from reason

    wrapper, parts = check.estimator.wrapper(setup), fit.footprint
    parameters = sum(parameter.numel() for parameter in wrapper.parameters())
    trained = sum(parameter.numel() for parameter in wrapper.trainable().values())
    if layout.tensor_parallel > 1:
        strategy += f" with --tensor-parallel {layout.tensor_parallel}"
    devices = f"{counted(processes, 'GPU' if on_gpu else 'CPU rank')} of {gibibytes:g} GiB"
    measured = f"of {fit.heaviest_pass:,} tokens" if fit.heaviest_pass else "(not measured)"
    rows = {
        "Weights": parts.weights,
        "Gradients": parts.gradients,
        "Optimizer state": parts.optimizer,
        f"Activations {measured}": parts.activations,
        **({"The teacher": parts.teacher} if parts.teacher else {}),
        f"{'CUDA' if on_gpu else 'Python'} and its libraries": parts.runtime,
        "Peak on each rank": parts.total,
    }
    fits = f"It fits, with up to {fit.micro_batch_tokens:,} tokens a micro-batch."
    return [
        f"Model: {source.name}, {parameters:,} parameters, of which {trained:,} train",
        f"Compute: {strategy} on {devices} ({gigabytes(check.capacity)}), {setup.precision}, for {about}",
        *[f"  {name:32}{gigabytes(size):>11}" for name, size in rows.items()],
        f"It does not fit. {fit.advice}." if fit.advice else fits,
    ]


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.{2 if size < 1e10 else 1}f} GB"


def full_microbatch(tokens: int) -> MicroBatch:
    """The heaviest tree of this size: every token is a target."""
    return tree.merge([TokenSequence(np.zeros(tokens + 1, np.int32), np.arange(tokens + 1) > 0)], "tree")


def _heaviest_possible(longest: int, tokens: int) -> list[MicroBatch]:
    return [full_microbatch(int(Packer(packing="tree", micro_batch_tokens=tokens).limit(longest)))]


def _heaviest_in(
    steps: StepSource, setup: Setup, ranks: int, packing: Literal["auto", Packing]
) -> Callable[[int], list[MicroBatch]]:
    # The packing check has not run yet, so the fastest is assumed. A fork holds no more at once than a tree does.
    layout: PassLayout = "tree" if packing in ("auto", "fork") else packing
    is_tree = layout == "tree"
    own_costs = costs(setup.on_gpu, setup.sharded, is_sparse=is_tree)

    @cache
    def heaviest(tokens: int) -> list[MicroBatch]:
        size = min(tokens, DENSE_MASK_TOKENS) if layout == "flat" else tokens
        packer = Packer(packing=layout, micro_batch_tokens=size, forks=is_tree, costs=own_costs)
        return steps.heaviest_microbatches(packer, ranks)

    return heaviest


def _unmeasured_size(on_gpu: bool, reason: Unmeasurable) -> int:
    if not on_gpu:
        return CPU_MICRO_BATCH_TOKENS
    say(f"The model's activations cannot be measured beforehand ({reason}), so set --micro-batch-tokens to suit.")
    return UNMEASURED_GPU_SIZE


def _largest(needs: Callable[[int], int], capacity: int, most: int = SIZES[-1]) -> int:
    """The largest of `SIZES` up to `most` whose bytes fit, or the smallest if none does."""

    def is_too_large(tokens: int) -> bool:
        return needs(tokens) > USABLE_SHARE * capacity

    if not is_too_large(most):
        return most
    first_too_large = bisect.bisect_left(SIZES, True, hi=SIZES.index(most), key=is_too_large)
    return SIZES[max(0, first_too_large - 1)]
