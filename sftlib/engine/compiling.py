"""Compile a model block by block, so that one compiled block serves all layers and every size of micro-batch."""

import math
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch._dynamo.utils import counters
from torch.fx.experimental import _config as shapes_config

from sftlib.console import note, say, waiting_for
from sftlib.data.batching import tree
from sftlib.data.batching.packing import Packer
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.example import TokenSequence
from sftlib.distributed.hardware import missing_compiler
from sftlib.engine.engine import TrainEngine
from sftlib.engine.gradients import StepMetrics
from sftlib.engine.loss import cross_entropy
from sftlib.engine.planning import sample_text
from sftlib.errors import InputError, first_line, is_machine_failure
from sftlib.model.attention.cpu import MOST_KEYS
from sftlib.model.blocks import text_blocks
from sftlib.model.checkpointing import Checkpointed, take_over_checkpointing
from sftlib.model.patches import clear_active_kernels, reset_fsdp
from sftlib.model.plan import ExecutionPlan
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.run import ModuleSettings

# Operations in a rank's blocks above which compiling is the default. It takes a minute or two, and saves about a tenth.
# These are ten minutes of a small CPU, and five minutes of a large GPU.
REPAID_ABOVE = {"cpu": 1e14, "cuda": 1e17}
CPU_TRIAL_LENGTH = 160  # tokens in each of two sequences
TOLERANCE = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.03}  # relative, of the loss and of the gradient's norm


class _CannotCompile(InputError):
    """Every rank raises it, so they can all go on uncompiled."""


def with_compiling(engine: TrainEngine, settings: ModuleSettings, earlier: bool | None) -> ExecutionPlan:
    """Compile as the settings ask, else as the run did `earlier`, else where it pays. Only the first must succeed."""
    wrapper = engine.wrapper
    is_due = earlier if settings.compile is None else settings.compile
    if is_due is None:
        is_due = _would_pay(engine, settings)
    if not is_due:
        return engine.plan
    lacking = None if settings.compile else missing_compiler(wrapper.parallel.device)
    if lacking := next(filter(None, engine.ranks.gather(lacking)), None):
        say(f"Not compiling, which would be faster, as that needs {lacking}.")
        return engine.plan
    try:
        return _compiled(engine)
    except _CannotCompile as error:
        if settings.compile:
            raise InputError(f"{error}; leave it out") from error
        engine.gradients.drop()
        if wrapper.parallel.sharded:
            reset_fsdp(wrapper)
        say(f"Not compiling: {error}.")
        return engine.plan


def _would_pay(engine: TrainEngine, settings: ModuleSettings) -> bool:
    """Forks do not count, as they stay uncompiled. It is never for layers that a library or the user has changed."""
    wrapper, parallel, packer, steps = engine.wrapper, engine.wrapper.parallel, engine.plan.packer, engine.steps
    is_changed = wrapper.source.loaded is not None or settings.load_in_4bit or parallel.tensor_ranks > 1
    if is_changed or packer.name == "fork":  # the compiler would unroll a recurrent layer's loops for each length
        return False
    compiled = [microbatch for microbatch in packer.microbatches(steps.sequences(0)) if not microbatch.branches]
    tokens = sum(microbatch.computed_tokens for microbatch in compiled) * steps.steps
    return is_repaid(wrapper.model, tokens / parallel.data_ranks, parallel.device.type, bool(wrapper.adapter))


def is_repaid(model: Any, tokens: float, device_type: str, is_lora: bool) -> bool:
    """Whether computing so many `tokens` on each rank is worth compiling for. It counts work, and times nothing."""
    weights = sum(own.numel() for block in text_blocks(model).values() for own in block.parameters())
    per_weight = 4 if is_lora else 6  # a frozen weight needs no product for its own gradient
    return per_weight * weights * tokens >= REPAID_ABOVE[device_type]


def compile_blocks(wrapper: ModelWrapper) -> None:
    """Replace each block's `forward` with one that is compiled in training, wherever the plan says so.

    A block keeps its class, its names and its hooks. FSDP's hooks and validation stay outside the compiler.
    """
    if wrapper.compiled_loss:  # from an earlier fit
        return
    blocks = text_blocks(wrapper.model)
    if not blocks:
        raise _CannotCompile(f"--compile finds no repeated blocks in {type(wrapper.model).__name__}")
    # Duck shaping gives equal sizes one symbol. A micro-batch that happens to be as long as a layer is wide would tie
    # the two together, and the next one would recompile.
    shapes_config.use_duck_shape = False
    # The compiler would take floats for variables, find that some cannot be, and trace each block a second time.
    # They can be constants only if all blocks agree on them, or each block would be compiled apart.
    distinct_floats = {_floats(block) for block in blocks.values()}
    torch._dynamo.config.specialize_float = len(distinct_floats) == 1
    if wrapper.adapter:
        wrapper.model.enable_input_require_grads()  # or the first block, whose input is frozen, is compiled apart
    take_over_checkpointing(wrapper.model)  # the compiler gives up on a block that does it itself
    for block in blocks.values():
        _compile(wrapper, block)
    wrapper.compiled_loss = torch.compile(cross_entropy, dynamic=True)  # which makes no fp32 copy of the logits


def _floats(block: torch.nn.Module) -> tuple[float, ...]:
    """The block's float attributes, such as a norm's epsilon."""
    floats: list[float] = []
    for module in block.modules():
        floats += [value for value in vars(module).values() if isinstance(value, float)]
    return tuple(floats)


def _compile(wrapper: ModelWrapper, block: Any) -> None:
    owner = block.forward if isinstance(block.forward, Checkpointed) else block
    plain = owner.forward
    # With torch's own random numbers, dropout draws what it draws uncompiled.
    traced = torch.compile(plain, dynamic=True, options={"fallback_random": True})

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not (block.training and wrapper.plan.is_compiled):
            return plain(*args, **kwargs)
        try:
            return traced(*args, **kwargs)
        finally:
            clear_active_kernels()

    owner.forward = forward


@waiting_for("compiling")
def _compiled(engine: TrainEngine) -> ExecutionPlan:
    """Compile for each layout of the run, and compare with the uncompiled blocks.

    The compiler tunes its code to the first sizes that it sees. These micro-batches are the same after a resume, so
    that the code rounds the same.
    """
    wrapper, plan, compiled_plan = engine.wrapper, engine.plan, replace(engine.plan, is_compiled=True)
    compile_blocks(wrapper)
    started = time.monotonic()
    note("Compiling the model's layers, which can take minutes the first time.")
    for microbatch in _one_of_each_layout(plan.packer, engine.steps.dataset, plan.on_gpu):
        plain = _trial_step(engine, plan, microbatch)
        graphs = counters["stats"]["unique_graphs"]  # an uncompiled model on a GPU compiles its attention too
        compiled = _trial_step(engine, compiled_plan, microbatch)
        counters["sftlib"]["graphs"] += counters["stats"]["unique_graphs"] - graphs
        if plain.is_finite:
            _require_close(wrapper, "loss", plain.loss, compiled.loss)
            _require_close(wrapper, "grad_norm", plain.grad_norm, compiled.grad_norm)
    engine.gradients.drop()
    graphs_of_loss = 0 if engine.objective.user_loss else 1
    if counters["sftlib"]["graphs"] <= graphs_of_loss:  # in the whole process, as a later fit reuses them
        raise _CannotCompile(f"--compile can trace no part of the blocks of {wrapper.source.name}")
    note(f"Compiled in {time.monotonic() - started:.0f} s. It passed the check against the uncompiled model.")
    return compiled_plan


def _trial_step(engine: TrainEngine, plan: ExecutionPlan, microbatch: tree.MicroBatch) -> StepMetrics:
    """A forward and backward pass with no update. Every data rank runs the same micro-batch, and fails if one does."""
    wrapper, gradients = engine.wrapper, engine.gradients
    torch.manual_seed(0)  # so that both trials get the same dropout

    def accumulate() -> None:
        try:
            gradients.accumulate(plan, [microbatch], len(microbatch.target_ids) * wrapper.parallel.data_ranks)
        except RuntimeError as error:
            if is_machine_failure(error) or not plan.is_compiled:
                raise
            gradients.reduction.send_rest()  # or the first step's buckets would be added to another rank's trial
            needs = "a C++ compiler" if wrapper.parallel.device.type == "cpu" else "Triton and a C compiler"
            raise _CannotCompile(f"--compile, which needs {needs}, failed: {first_line(error)}") from error

    engine.ranks.run_on_all(accumulate)
    return gradients.reduce()


def _require_close(wrapper: ModelWrapper, metric: str, plain: float, compiled: float) -> None:
    if not math.isclose(compiled, plain, rel_tol=TOLERANCE[wrapper.precision]):
        raise _CannotCompile(f"--compile changes the model's {metric} from {plain:.4g} to {compiled:.4g}")


def _one_of_each_layout(packer: Packer, data: TokenizedDataset, on_gpu: bool) -> list[tree.MicroBatch]:
    """A lone sequence, and a micro-batch of several in each layout that the packer makes, in the order to compile."""
    text, longest = sample_text(data), data.longest
    length = min(longest, packer.micro_batch_tokens // 2)  # so that two fit
    if packer.alone_above:
        length = min(length, packer.alone_above)
    if not on_gpu:  # a CPU's micro-batches are seldom full, so a full one, uncompiled, would be the run's peak memory
        length = min(length, CPU_TRIAL_LENGTH)
    length = max(4, length)
    first = TokenSequence(np.resize(text, length), np.arange(length) >= length // 2)
    microbatches = [tree.alone(first)]
    if packer.alone_above == 0:
        return microbatches

    # One token shorter, and with only its first token in common: `a b c d e` gives `a e d c`.
    second = TokenSequence(np.append(first.input_ids[:1], first.input_ids[:1:-1]), first.loss_mask[:-1])
    several = [first, second]
    if on_gpu:  # as full as the run's micro-batches, whose kernels are not those of a short one
        for shift in range(2, packer.micro_batch_tokens // length):
            several.append(TokenSequence(np.roll(first.input_ids, shift), first.loss_mask))
    if packer.packing == "none":
        microbatches.append(tree.pad(several))
    else:
        microbatches.append(tree.merge(several, packer.packing))
    if packer.flat_below:
        microbatches.append(tree.merge(several, "flat"))
    has_long_trees = packer.packing == "tree" and min(longest, packer.alone_above or longest) > MOST_KEYS + 1
    if has_long_trees and not on_gpu:  # for which a CPU has another kernel
        long = TokenSequence(np.resize(text, MOST_KEYS + 2), np.arange(MOST_KEYS + 2) >= MOST_KEYS)
        microbatches.append(tree.merge([long, second], "tree"))
    if on_gpu:  # the compiled loss is tuned to the first sizes that it sees, so a full micro-batch goes first
        microbatches.reverse()
    return microbatches
