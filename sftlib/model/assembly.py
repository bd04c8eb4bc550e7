"""Put a network together: the base model, then its adapter and its rounding, as the settings ask."""

import importlib.util
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from sftlib.console import say, warn
from sftlib.data.encoding import Encoder
from sftlib.errors import InputError
from sftlib.model import rounding
from sftlib.model.loading import load_network
from sftlib.model.network import Network
from sftlib.model.placement import Placement
from sftlib.model.source import ModelSource
from sftlib.model.stop_rows import untrained_stop_tokens
from sftlib.model.text_model import other_modalities
from sftlib.ranks import Ranks
from sftlib.settings.execution import Precision
from sftlib.settings.fields import as_flag
from sftlib.settings.lora import ALL_LINEAR, LoraSettings


def for_training(
    source: ModelSource,
    settings: LoraSettings,
    encoder: Encoder,
    placement: Placement,
    precision: Precision,
    seed: int,
    ranks: Ranks,
) -> Network:
    """All that trains is fp32. A frozen base is in the precision that it computes in."""
    vocabulary = len(encoder.tokenizer)
    if not (settings.lora_r or source.adapter):
        for name in ("lora_alpha", "lora_dropout", "lora_targets", "load_in_4bit"):
            if getattr(settings, name):
                raise InputError(f"{as_flag(name)} applies only to LoRA; add --lora-r 16")
        if getattr(source.config, "quantization_config", None):
            raise InputError(f"{source.name} is quantized, so its weights cannot train; choose an unquantized model")
        network = load_network(source, placement, precision, vocabulary=vocabulary)
        if unused := other_modalities(network.model):
            say(f"Text does not pass through {', '.join(unused)}, so these stay frozen.")
            for module in unused.values():
                module.requires_grad_(False)
    else:
        if vocabulary > source.config.get_text_config().vocab_size:
            raise InputError(
                f"the chat template adds tokens to {source.name}, whose embeddings LoRA leaves frozen and unsaved; "
                "tune the whole model, or choose a template whose tokens it has"
            )
        network = _adapted(source, settings, placement, precision, seed, ranks)
        _warn_if_it_cannot_stop(network, encoder)
    if network.model.config.model_type != source.config.model_type:
        say(f"transformers loads only the text model of {source.name}, so the tuned model will take only text.")
    if not settings.qat4 and (source.is_for_rounding or (source.adapter and source.adapter.note.qat4)):
        warn("these weights were trained for 4-bit rounding, and this run does not round them; add --qat4 to go on so")
    network.rounds = settings.qat4
    return network


def for_inference(
    source: ModelSource, vocabulary: int, placement: Placement, precision: Precision, round4: bool, ranks: Ranks
) -> Network:
    """The model as it was trained: with its adapter, and rounded if it was trained to be, or if `round4` asks."""
    rounds = round4 or source.is_for_rounding
    if source.adapter:
        in_4bit = source.adapter.note.load_in_4bit and not rounds and placement.tensor_ranks == 1
        network = _adapted(source, LoraSettings(qat4=rounds, load_in_4bit=in_4bit), placement, precision, 0, ranks)
    else:
        dtype = torch.bfloat16 if precision == "bf16" and not rounds else torch.float32
        network = load_network(source, placement, precision, dtype=dtype, vocabulary=vocabulary)
    if rounds:
        rounding.round_in_place(network.model)
    return network.eval()


def _adapted(
    source: ModelSource, settings: LoraSettings, placement: Placement, precision: Precision, seed: int, ranks: Ranks
) -> Network:
    from sftlib.model.lora import add_adapter  # peft is slow to import

    # Rounding must start from the published values, as the export's does, so only a bf16 base is held in bf16 for it.
    is_narrow = precision == "bf16" and not (settings.qat4 and source.dtype != torch.bfloat16)
    dtype = torch.bfloat16 if is_narrow else torch.float32
    quantization = _four_bits(placement, dtype) if settings.load_in_4bit else None
    network = load_network(source, placement, precision, dtype=dtype, quantization=quantization)
    for layer in network.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # Or bitsandbytes repacks the weights at the first validation, for a CPU kernel that has no backward pass.
            layer.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
    add_adapter(network, settings, source.adapter, seed, ranks)
    if settings.qat4:
        rounded = rounding.rounded_parameters(network.model)
        for name in network.adapter.layers:
            if f"{name}.base_layer.weight" not in rounded:
                raise InputError(
                    f"4-bit rounding cannot take an adapter on {name}, a tied head or a router; leave it out"
                )
        rounding.pass_adapters_straight_through(list(network.adapter.layers.values()))
    return network


def _four_bits(placement: Placement, dtype: torch.dtype) -> Any:
    if placement.sharded:
        raise InputError("--load-in-4bit cannot be sharded; use --strategy single or ddp")
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("--load-in-4bit needs bitsandbytes; install it with `pip install bitsandbytes`")
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def _warn_if_it_cannot_stop(network: Network, encoder: Encoder) -> None:
    head = network.model.get_output_embeddings()
    if head is None or any(parameter.requires_grad for parameter in head.parameters()):
        return
    if untrained := untrained_stop_tokens(network, encoder.stop_token_ids[:1]):
        name = next(name for name, module in network.model.named_modules() if module is head)
        warn(
            f"{network.source.name} was never trained on the stop token {encoder.tokenizer.decode(untrained)}, and "
            "LoRA leaves its row frozen, so the model may never stop. Train the row with "
            f"--lora-targets {ALL_LINEAR},{name}, or start from an instruction-tuned model"
        )
