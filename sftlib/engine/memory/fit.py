"""Whether a run fits its devices, and if it does not, the least change that would."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from sftlib.data.batching.tree import MicroBatch
from sftlib.engine.memory import micro_batch_size
from sftlib.engine.memory.estimate import Estimator, Footprint, Setup, Unmeasurable
from sftlib.engine.memory.micro_batch_size import Heaviest
from sftlib.errors import InputError

MORE_GPUS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)

Change = tuple[str, dict[str, Any]]  # a flag, and the fields of a `Setup` that it sets


@dataclass(frozen=True, kw_only=True)
class Fit:
    """What a run needs on each rank, beside what the rank has."""

    setup: Setup
    capacity: int  # bytes that a rank has
    micro_batch_tokens: int  # as given, or as chosen for the device
    tokens: int  # in the heaviest pass; 0 if its activations could not be measured
    footprint: Footprint
    advice: str | None  # if it does not fit

    def require(self, model: str) -> None:
        """Refuse a run that does not fit, with the advice."""
        if self.advice is None:
            return
        where = "on each GPU, which has" if self.setup.on_gpu else "in each process, which can have"
        raise InputError(
            f"{model} needs about {gigabytes(self.footprint.total)} {where} {gigabytes(self.capacity)}, so its "
            f"weights were not loaded. {self.advice} (--set check_memory=false tries anyway)"
        )


def gigabytes(size: int) -> str:
    decimals = 2 if size < 1e10 else 1
    return f"{size / 1e9:,.{decimals}f} GB"


def judge(estimator: Estimator, setup: Setup, capacity: int, tokens: int | None, heaviest: Heaviest) -> Fit:
    """Estimate the run's memory, and look for advice if that is over `capacity`.

    `tokens` is the micro-batch size, if the user gave one. `heaviest` gives the run's heaviest micro-batches at a size.
    """
    try:
        chosen = tokens or micro_batch_size.for_training(estimator, setup, capacity, heaviest)
        microbatches = heaviest(chosen)
        footprint = estimator.footprint(setup, microbatches)
    except Unmeasurable as reason:  # then only the state is known, which may be too much by itself
        if tokens:
            chosen = tokens
        elif setup.on_gpu:
            chosen = micro_batch_size.for_unmeasured_model(reason)
        else:
            chosen = micro_batch_size.CPU_MICRO_BATCH_TOKENS
        microbatches = []
        footprint = estimator.footprint(setup, microbatches)

    advice = None
    if footprint.total > capacity:
        smallest = heaviest(micro_batch_size.GPU_SIZES[0]) if microbatches else []
        advice = _Search(estimator, setup, capacity, smallest).advice(chosen, heaviest)
    size = max((microbatch.size for microbatch in microbatches), default=0)
    return Fit(
        setup=setup, capacity=capacity, micro_batch_tokens=chosen, tokens=size, footprint=footprint, advice=advice
    )


@dataclass(frozen=True)
class _Search:
    """Tries other flags on a run that does not fit, by estimating each."""

    estimator: Estimator
    setup: Setup
    capacity: int
    microbatches: list[
        MicroBatch
    ]  # the heaviest at the smallest size, which are little more than the longest sequences

    def advice(self, tokens: int, heaviest: Heaviest) -> str:
        """A change that leaves the result as it is comes first. Failing that, each other kind of training that fits."""
        if self._fits([]):  # only the micro-batch size is too large
            # Only a GPU's size is searched for, so ask as for one.
            on_gpu = replace(self.setup, on_gpu=True)
            lower = micro_batch_size.for_training(self.estimator, on_gpu, self.capacity, heaviest)
            half = max(1, tokens // 2)
            return f"It fits with --micro-batch-tokens {min(lower, half)}"
        harmless = self._harmless()
        if same_result := self._least([], harmless):
            return f"It fits with {same_result}"

        ways = [self._on_more_gpus()]
        ways += [self._least(changes, harmless) for changes in self._other_training()]
        can_offload = self.setup.on_gpu and not self.setup.lora.load_in_4bit
        if can_offload and not any(ways):
            ways = [self._least([("--cpu-offload", {"sharded": True, "offloaded": True})], harmless)]
        fitting = [way for way in ways if way]
        if not fitting:
            return (
                "No setting makes it fit; use a smaller model, a larger device, or a lower --max-length with "
                "--overlong truncate or skip"
            )
        return f"It fits with {'; or with '.join(fitting)}"

    def _harmless(self) -> list[Change]:
        """The changes that are open to this run, and leave its result as it is."""
        setup = self.setup
        changes: list[Change] = []
        if setup.ranks > 1 and not setup.sharded and not setup.lora.load_in_4bit:
            changes.append(("--strategy fsdp2", {"sharded": True}))
        can_checkpoint = self.estimator.wrapper(setup).model.supports_gradient_checkpointing
        if can_checkpoint and not setup.activation_checkpointing:
            changes.append(("--activation-checkpointing", {"activation_checkpointing": True}))
        return changes

    def _other_training(self) -> list[list[Change]]:
        """The kinds of training that need less: LoRA, Adafactor, and a 4-bit base where LoRA alone is too large."""
        setup = self.setup
        lora = setup.lora
        ways: list[list[Change]] = []
        to_lora: list[Change] = []
        if not (lora.lora_r or self.estimator.source.adapter):
            lora = replace(lora, lora_r=16)
            to_lora = [("--lora-r 16", {"lora": lora})]
            ways.append(to_lora)
            if setup.optimizer != "adafactor":
                ways.append([("--optimizer adafactor", {"optimizer": "adafactor"})])
        can_quantize = not (lora.load_in_4bit or lora.qat4 or setup.sharded)
        if can_quantize and not self._least(to_lora, self._harmless()):
            ways.append([*to_lora, ("--load-in-4bit", {"lora": replace(lora, load_in_4bit=True)})])
        return ways

    def _on_more_gpus(self) -> str | None:
        """The flags for the fewest GPUs that fit under FSDP2."""
        if not self.setup.on_gpu or self.setup.lora.load_in_4bit:
            return None
        optional = [(flag, fields) for flag, fields in self._harmless() if "sharded" not in fields]
        for gpus in MORE_GPUS:
            if gpus <= self.setup.ranks:
                continue
            sharding = (f"--strategy fsdp2 on {gpus} GPUs", {"sharded": True, "ranks": gpus})
            if way := self._least([sharding], optional):
                return way
        return None

    def _least(self, required: list[Change], optional: list[Change]) -> str | None:
        """The flags of `required` and of the fewest of `optional` that fit together."""
        for count in range(len(optional) + 1):
            for chosen in combinations(optional, count):
                if (required or chosen) and self._fits([*chosen, *required]):
                    return " and ".join(flag for flag, _ in (*required, *chosen))
        return None

    def _fits(self, changes: list[Change]) -> bool:
        """Whether it fits with the room that a default micro-batch size leaves, so that advice is not borderline."""
        setup = self.setup
        for _, fields in changes:
            setup = replace(setup, **fields)
        if setup.sharded and setup.lora.load_in_4bit:
            return False
        limit = micro_batch_size.USABLE_SHARE * self.capacity
        try:
            # The state alone is quick to count, and rules most changes out.
            if self.estimator.footprint(setup, []).total > limit:
                return False
            return self.estimator.footprint(setup, self.microbatches).total <= limit
        except (Unmeasurable, InputError):
            return False
