"""Shared, batched decoding gives what stock greedy `generate` gives for each prompt alone."""

import random

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from sftlib.generation import decoders
from sftlib.generation.decoders import Streamer, TreeDecoder
from sftlib.generation.generator import Generator
from sftlib.inference import load_model
from tests import tiny

STOPS = list(range(0, 256, 9))  # so that a random model's replies end at different lengths
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 24, "factor": 4.0}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}


def prompts():
    """Passages with several questions, a repeat, one that starts another, a lone token, and one over a micro-batch."""
    rng = random.Random(0)
    some = lambda low, high: rng.choices(range(256), k=rng.randint(low, high))  # noqa: E731
    made = [passage + some(1, 6) for passage in [some(5, 20) for _ in range(6)] for _ in range(3)]
    return [*made, made[0], made[1][:-1], [7], some(50, 50)]


def saved(folder, name, **changes):
    path = tiny.save_model(folder, name, initializer_range=0.3, **changes)
    GenerationConfig(eos_token_id=STOPS, repetition_penalty=5.0, do_sample=True, min_new_tokens=3).save_pretrained(path)
    return path


def stock_replies(path, prompts, limits):
    model = AutoModelForCausalLM.from_pretrained(path)
    model.generation_config = GenerationConfig(eos_token_id=[*STOPS, 257], pad_token_id=0)
    return [
        model.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids), dtype=int), max_new_tokens=limit)[
            0, len(ids) :
        ].tolist()
        for ids, limit in zip(prompts, limits, strict=True)
    ]


def tokens(replies):
    return [reply and reply.tokens for reply in replies]


def generator(path, **settings):
    model = load_model(path, accelerator="cpu", precision="fp32", micro_batch_tokens=40, threads=1, **settings)
    return model.generator_for(prompts())


@pytest.mark.parametrize("name", tiny.MODELS)
def test_replies_equal_stock_greedy_generate(tmp_path, name):
    path = saved(tmp_path, name)
    ours, expected = generator(path), stock_replies(path, prompts(), [8] * len(prompts()))
    assert tokens(ours.replies(prompts(), 8)) == expected
    assert len(set(map(len, expected))) > 1
    assert ours.method == {"conv": "fork", "bloom": "fork", "alibi": "fork", "mamba": "padded"}.get(name, "tree")
    assert ours.wrapper.model.generation_config.repetition_penalty == 5.0


def test_a_rotary_embedding_that_changes_with_length_is_not_moved_by_neighbours(tmp_path):
    path = saved(tmp_path, "llama", rope_parameters=LONGROPE)
    assert tokens(generator(path).replies(prompts(), 6)) == stock_replies(path, prompts(), [6] * len(prompts()))


@pytest.mark.parametrize("packing", ["tree", "none"])
def test_a_reply_ends_at_the_last_position_and_a_longer_prompt_is_not_run(tmp_path, packing):
    path, asked = saved(tmp_path, "gpt2", n_positions=56), [[1] * 54, [2, 3], [4] * 56]
    replies = generator(path, packing=packing).answers([[prompt] for prompt in asked], 30)
    assert tokens(replies) == [*stock_replies(path, asked[:2], [2, 30]), None]


def test_a_passage_is_computed_once(tmp_path):
    ours, computed = generator(saved(tmp_path, "llama")), []
    ours.replies([[1]], 1)
    embedding = ours.wrapper.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].numel()))
    replies = ours.replies([[*range(20), question] for question in (1, 2, 3)], 4)
    assert computed[0] == 20 + 3
    assert sum(computed[1:]) == sum(len(reply.tokens) - 1 for reply in replies)


@pytest.mark.parametrize("name", ["llama", "window"])
def test_a_passage_longer_than_a_micro_batch_is_computed_once_for_any_number_of_questions(tmp_path, name):
    path, passage = saved(tmp_path, name), random.Random(0).choices(range(256), k=150)
    asked = [[*passage, question, 3, 4, 5] for question in range(30)]
    ours = load_model(path, accelerator="cpu", precision="fp32", micro_batch_tokens=40, threads=1).generator_for(asked)
    ours.replies([[1]], 1)
    computed, embedding = [], ours.wrapper.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].numel()))
    replies = tokens(ours.replies(asked, 6))
    assert replies == stock_replies(path, asked, [6] * 30)
    assert sum(computed) == 150 + 30 * 4 + sum(len(reply) - 1 for reply in replies)


@pytest.mark.parametrize("name", ["llama", "conv"])
def test_a_reply_has_the_stock_models_log_probabilities(tmp_path, name):
    path = saved(tmp_path, name)
    stock = AutoModelForCausalLM.from_pretrained(path)
    for prompt, reply in zip(prompts(), generator(path).replies(prompts(), 5), strict=True):
        logits = stock(torch.tensor([prompt + reply.tokens])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(logits)), reply.tokens]
        assert reply.log_probabilities == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_way_of_decoding_that_goes_wrong_is_passed_over_aloud(tmp_path, monkeypatch, capsys):
    path, decode_step, generate = saved(tmp_path, "llama"), TreeDecoder.decode_step, decoders.generate
    monkeypatch.setattr(TreeDecoder, "decode_step", lambda self, tokens: decode_step(self, tokens).roll(1, 0))

    def attending_to_padding(wrapper, prompts, padding=0, **options):
        width = max(map(len, prompts))
        return generate(wrapper, [[padding] * (width - len(ids)) + list(ids) for ids in prompts], padding, **options)

    monkeypatch.setattr(decoders, "generate", attending_to_padding)
    ours = generator(path)
    assert tokens(ours.replies(prompts(), 4)) == stock_replies(path, prompts(), [4] * len(prompts()))
    out = capsys.readouterr().out
    assert "cannot use prefix trees" in out and "padding changes the model's output" in out


@pytest.mark.parametrize("name", ["llama", "window", "conv"])
def test_bf16_keeps_the_fast_ways(tmp_path, name):
    model = load_model(tiny.save_model(tmp_path, name), accelerator="cpu", precision="bf16", threads=1)
    ours = model.generator_for(prompts())
    ours.replies(prompts(), 2)
    assert ours.method == ("fork" if name == "conv" else "tree")


def test_a_generator_can_be_made_for_a_model_with_no_generation_config(tmp_path):
    ours = generator(saved(tmp_path, "llama"))
    ours.wrapper.model.generation_config = None
    assert Generator(ours.wrapper, ours.encoder, ours.plan, ours.ranks).plan is ours.plan


def test_streaming_never_writes_half_a_character():
    tokenizer, pieces = tiny.tokenizer(), []
    streamer = Streamer(tokenizer, [257], pieces.append)
    streamer.put(np.array([tokenizer.encode("prompt")]))
    for token in [*tokenizer.encode(" né 日本"), 257]:
        streamer.put(np.array([token]))
    streamer.end()
    assert pieces == ["n", "é", " 日", "本"]
