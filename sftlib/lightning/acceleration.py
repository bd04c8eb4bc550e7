"""Apply the settings that change how a training pass is computed, or refuse them before the model is loaded."""

from dataclasses import replace
from typing import Any

from sftlib.console import say
from sftlib.distributed.hardware import missing_compiler
from sftlib.engine import auto_settings, compiling
from sftlib.errors import InputError
from sftlib.lightning.strategies import SFTStrategy
from sftlib.lightning.transformer_engine import require_transformer_engine, use_transformer_engine
from sftlib.model import linear_layers, torch_versions
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.module import ModuleSettings


def require_possible(settings: ModuleSettings, strategy: SFTStrategy) -> None:
    flag = settings.linear_layers_flag
    others = {
        "--qat4": settings.qat4,
        "--load-in-4bit": settings.load_in_4bit,
        "--tensor-parallel": strategy.settings.tensor_parallel > 1,
    }
    for other, is_given in others.items():
        if flag and is_given:
            raise InputError(f"{flag} and {other} both take over the linear layers; drop one")
    if settings.model_accelerator:
        require_transformer_engine(strategy.root_device, settings.fp8_autocast)
    elif settings.fp8_autocast:
        linear_layers.require_torchao()


def apply(wrapper: ModelWrapper, settings: ModuleSettings) -> None:
    if settings.activation_checkpointing:
        wrapper.enable_activation_checkpointing()
    if settings.model_accelerator:
        use_transformer_engine(wrapper, settings.fp8_autocast)
    elif settings.fp8_autocast:
        linear_layers.use_torchao_fp8(wrapper)


def compile_if_due(module: Any, recorded: bool | None) -> None:
    """As the settings ask, else as the checkpoint has `recorded`, else where it pays. Only the first must succeed."""
    wrapper, asked = module.wrapper, module.settings.compile
    wrapper.is_compiled = False
    if asked is not None:
        if asked:
            _compile(module)
        return
    if not (_would_pay(module) if recorded is None else recorded):
        return
    lacking = module.strategy.ranks.gather(missing_compiler(wrapper.parallel.device))
    if any(lacking):
        say(f"Not compiling, which would be faster, as that needs {next(filter(None, lacking))}.")
        return
    with_forks = module.packer
    module.packer = replace(with_forks, forks=False)
    try:
        _compile(module)
    except InputError as error:
        wrapper.is_compiled, module.packer = False, with_forks
        module.gradients.drop()
        if wrapper.parallel.sharded:
            torch_versions.reset_fsdp(wrapper)
        say(f"Not compiling: {str(error).removesuffix('; leave it out')}.")


def _compile(module: Any) -> None:
    train = module.data.prepared.train
    compiling.compile_blocks(module.wrapper)
    text = auto_settings.sample_text(train)
    compiling.warm_up(module.gradients, module.packer, text, train.longest, module.strategy.ranks)


def _would_pay(module: Any) -> bool:
    """Never at the price of forks, which save more. Nor for layers that another library or the user has changed."""
    data, packer, parallel = module.data, module.packer, module.wrapper.parallel
    needs_forks = packer.name == "fork" or data.prepared.train.longest > packer.micro_batch_tokens
    is_changed = module.holder.loaded is not None or module.settings.load_in_4bit or parallel.tensor_ranks > 1
    if needs_forks or is_changed:
        return False
    first_step = packer.microbatches(data.prepared.train.numbered_sequences(data.step_source.indices(0)))
    tokens = sum(microbatch.computed_tokens for microbatch in first_step) * data.steps
    return compiling.is_repaid(
        module.model, tokens / parallel.data_ranks, parallel.device.type, bool(module.wrapper.adapter)
    )
