"""Tiny random models, a byte-level tokenizer and small SQuAD files, made on the spot."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 259  # 256 bytes, then <s>, </s> and <unused>

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
}

# name: (model type, config). Each stands for a way in which packing, sharding or saving can go wrong.
MODELS = {
    "llama": ("llama", SIZES),
    "tied": ("llama", SIZES | {"tie_word_embeddings": True}),
    "dropout": ("llama", SIZES | {"tie_word_embeddings": True, "attention_dropout": 0.2}),
    "window": ("mistral", SIZES | {"sliding_window": 4}),
    "softcap": ("gemma2", SIZES | {"sliding_window": 4, "final_logit_softcapping": 0.5, "query_pre_attn_scalar": 8}),
    "scaled": ("granite", SIZES | {"logits_scaling": 0.25, "embedding_multiplier": 3.0}),
    "cohere": ("cohere", SIZES | {"logit_scale": 4.0}),
    "qwen3": ("qwen3", SIZES),
    "experts": ("mixtral", SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "conv": ("lfm2", SIZES | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "gpt2": (
        "gpt2",
        {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}
        | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    ),
    "neox": ("gpt_neox", {k: v for k, v in SIZES.items() if k not in ("head_dim", "num_key_value_heads")}),
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "alibi": ("falcon", {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "alibi": True}),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
}


def tokenizer(**options):
    """One token for each byte. Like many real tokenizers, it pads with its end-of-sequence token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<unused>"])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special | options)


def model(name="llama", seed=0, **changes):
    model_type, sizes = MODELS[name]
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **ids | sizes | changes))


def save_model(folder, name="llama", dtype=torch.float32, chat_template=None, **changes):
    model(name, **changes).to(dtype).save_pretrained(folder)
    tokenizer(chat_template=chat_template).save_pretrained(folder)
    return str(folder)


def squad_rows(passages=4, questions=3, seed=0):
    """Flat rows, as the hub serves them."""
    rng = random.Random(seed)
    words = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "ibis", "jay"]
    rows = []
    for passage in range(passages):
        context = f"{passage}: " + " ".join(rng.choices(words, k=rng.randint(5, 12)))
        for question in range(questions):
            answer = " ".join(context.split()[1 + question % 4 :][: rng.randint(1, 3)])
            answers = {"text": [answer], "answer_start": [context.index(answer)]}
            asked = f"{rng.choice(words)} {question}?"
            rows.append(
                {"id": f"{seed}-{passage}-{question}", "context": context, "question": asked, "answers": answers}
            )
    return rows


def save_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
