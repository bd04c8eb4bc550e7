"""A tiny random model of any type that transformers knows, made by shrinking the type's default config."""

import contextlib
import dataclasses
import re
from itertools import product

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests import tiny

MOST_PARAMETERS = 30_000_000
LAYERS = r"(num_|n_)?(hidden_|decoder_|encoder_)?(layers?|blocks)|depth|num_layers_per_stack"

# By the name of a config's entry; the first match counts. A window is short, so that the examples outgrow it.
SIZES = {
    r".*(drop(out)?|pdrop|layerdrop|jitter_noise|jitter_eps|dropout_(prob|rate|p)|drop_path_rate)": 0.0,
    r"is_decoder|causal": True,
    r"is_encoder_decoder": False,
    r"(hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_(size|dim)|word_embed_proj_dim|lru_width)": 64,
    r"(num_key_value_heads|num_kv_heads|kv_n_heads|.*_num_key_value_heads|linear_num_key_heads)": 2,
    r"index(er)?_(kv_heads|num_heads)": 1,
    r".*vocab_size.*|encoder_hash_byte_group_vocab": 264,
    r"(attn|expert)_layer_period|indexer_compress_ratio": 2,
    r"(attn|expert)_layer_offset": 1,
    r"(mamba_n_heads|mamba_num_heads|n_mamba_heads)": 8,
    r".*(heads|n_head)": 4,
    r"(qk_rope_head_dim|qk_nope_head_dim|rotary_dim)": 8,
    r".*(head_dim|d_head|dim_head|head_size|kv_channels|headdim)": 16,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_inner|dff|dim_ff|feed_forward_size).*": 48,
    r".*(rank|state_size|d_state|per_layer_input)": 16,
    r".*(experts_per_tok|experts_per_token|top_k|top_k_experts|moe_topk|moe_k)": 2,
    r".*(n_groups?|topk_group|ngroups|shared_experts|k_dense_replace|num_dense_layers)": 1,
    r".*(experts|expert_num)": 4,
    r"(sliding_window(_size)?|attention_chunk_size|attention_window_size|window_size|local_attention)": 12,
    r".*(chunk_size|index_topk|index(er)?_budget)": 16,
    r"(max_position_embeddings|n_positions|max_target_positions|max_seq_len|context_length)": 512,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"base_channels|hidden_channels|codebook_size": 32,
    r"bos_token_id": 256,
    r"(eos|pad)_token_id": 257,
    r".*token_(id|index)": 258,
}
# What a default config may leave empty, and its model needs.
NEEDED = r"head_dim|num_key_value_heads|.*_experts|num_experts_per_tok|n_group|topk_group|moe_intermediate_size|index.*"
# Tried in turn, for types whose sizes must agree in some way. An entry is used only where the config has it.
VARIANTS = [
    {},
    {"num_key_value_heads": 4},
    {"head_dim": 8},
    {"num_heads": 8, "mamba_d_ssm": 128},
    {"mamba_n_heads": 4, "mamba_num_heads": 4, "mamba_d_head": 32, "mamba_head_dim": 32},
    {"layer_types": ["linear_attention", "linear_attention"]},
    {"num_experts_per_tok": 1},
    {"attention_types": [[["global", "local"], 1]]},
    {"layer_types": ["conv", "full_attention"]},
    {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    {"vocabulary_map": {"<image>": 258, "<|extra_200|>": 258}},
    {"default_language": "en_XX"},
    {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"], "n_mamba_heads": 2},
]


class CannotShrink(Exception):
    pass


def shrunk_model(model_type, **changes):
    """It has run a plain forward and backward pass. Every weight has noise added, so that none hides a fault as a 0."""
    failures = []
    is_multimodal = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES  # then published whole, vision and all
    for auto_class, variant in product(
        [AutoModelForImageTextToText] * is_multimodal + [AutoModelForCausalLM], VARIANTS
    ):
        try:
            config = _shrunk(AutoConfig.for_model(model_type), variant | changes)
            with torch.device("meta"):
                size = auto_class.from_config(config).num_parameters()
            if size > MOST_PARAMETERS:
                raise CannotShrink(f"{size:,} parameters are left")
            torch.manual_seed(0)
            model = auto_class.from_config(config, dtype=torch.float32)
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.add_(0.05 * torch.randn_like(parameter))
            ids = torch.arange(80).view(2, 40)
            logits = model(input_ids=ids, attention_mask=(ids < 70).long(), use_cache=False).logits
            logits[0].log_softmax(-1)[:, : tiny.VOCABULARY].sum().backward()
            with torch.no_grad():
                model(input_ids=ids[:1, :5], use_cache=False)
            return model
        except Exception as error:
            failures.append(error)
    raise CannotShrink(f"{type(failures[0]).__name__}: {' '.join(str(failures[0]).split())[:200]}") from failures[0]


def _shrunk(config, changes):
    """Built again from its fields, so that whatever a config derives from them is derived anew."""
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    values = {name: value for name, value in vars(config).items() if name in defaults}
    layers = next((value for name, value in values.items() if re.fullmatch(LAYERS, name)), None)
    with contextlib.suppress(AttributeError):
        layers = config.num_hidden_layers
    by_layer = {
        name: v for name, v in values.items() if isinstance(v, list | tuple) and len(v) == layers and layers > 1
    }
    kept = _layers_of_every_kind(by_layer)
    small = {}
    for name, value in values.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if name.endswith("num_key_value_heads") and "kv_lora_rank" in values:
            size = 4  # latent attention has a key for every head
        if name in changes:
            small[name] = changes[name]
        elif isinstance(value, PreTrainedConfig):
            small[name] = _shrunk(value, changes)
        elif name == "attn_layer_indices":
            small[name] = [1]
        elif name == "block_types":
            small[name] = list(dict.fromkeys(value))
        elif name in by_layer and set(map(str, value)) in ({"mamba"}, {"linear_attention"}):
            small[name] = [value[0], "full_attention"]  # a hybrid whose default has no attention
        elif name in by_layer:
            small[name] = [value[layer] if size is None else size for layer in kept]
        elif re.fullmatch(LAYERS, name) and isinstance(value, int):
            small[name] = len(kept)
        elif size is not None and (isinstance(value, int | float) or (value is None and re.fullmatch(NEEDED, name))):
            small[name] = size if value != 0 or isinstance(size, bool) or "token" in name else value
        elif size is not None and isinstance(value, list) and "token" in name:
            small[name] = [size]
    return type(config)(**small)


def _layers_of_every_kind(by_layer):
    kinds = [repr(kind) for kind in zip(*by_layer.values(), strict=True)]
    first = [kinds.index(kind) for kind in dict.fromkeys(kinds)][:5]
    return sorted({0, 1, *first})
