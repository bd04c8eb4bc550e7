"""Examples that start with the same long text meet in a step, whatever their format and order."""

import random
from collections import defaultdict

import numpy as np
import pytest

from sftlib.data.batching.sampler import BatchSampler, StepSource
from sftlib.settings.data import StepSettings
from tests import chats
from tests.functional.test_sharing import tree_size
from tests.prepared import prepared

rng = random.Random(0)


def text(length):
    return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=length))


def as_pair(start, question):
    return {"prompt": f"{start} {question}", "response": "yes"}


def as_chat(start, question):
    return {"messages": [{"role": "system", "content": start}, chats.user(question), chats.assistant("yes")]}


def after_history(start, question):
    return {"messages": [chats.user(start), chats.assistant("Read."), chats.user(question), chats.assistant("yes")]}


def as_tokens(start, question):
    ids = list(f"{start} {question}".encode())
    return {"input_ids": ids, "loss_mask": [0] * (len(ids) - 1) + [1]}


def train(rows, **settings):
    if "messages" in rows[0]:
        settings["chat_template"] = str(chats.TEMPLATES / "qwen3.jinja")
    return prepared(rows, max_length=4096, **settings).train


def parts(labels):
    members = defaultdict(set)
    for index, label in enumerate(labels):
        members[label].add(index)
    return sorted(members.values(), key=min)


def shuffled(starts, questions=5):
    labels = [start for start in starts for _ in range(questions)]
    rng.shuffle(labels)
    return labels


@pytest.mark.parametrize("opening", [0, 1000])
@pytest.mark.parametrize("layout", [as_pair, as_chat, after_history, as_tokens])
def test_each_passage_is_a_group_also_after_a_start_that_nearly_all_have(layout, opening):
    common = text(opening)
    starts = shuffled([common + text(rng.randrange(150, 300)) for _ in range(20)]) + shuffled([text(200)])
    dataset = train([layout(start, text(12)) for start in starts])
    assert parts(dataset.groups) == parts(starts)


@pytest.mark.parametrize("opening", [0, 15, 30, 1000])
def test_a_common_start_and_a_few_words_after_it_make_no_group(opening):
    common = text(opening)
    rows = [as_pair(common + start, text(20)) for start in shuffled([text(12) for _ in range(20)])]
    assert train(rows).groups.tolist() == list(range(len(rows)))


def test_questions_that_start_alike_stay_with_the_rest_of_their_passage():
    starts, opening = shuffled([text(200) for _ in range(20)]), text(40)
    rows = [as_pair(start, opening * (number % 2) + text(12)) for number, start in enumerate(starts)]
    assert parts(train(rows).groups) == parts(starts)


@pytest.mark.parametrize(("shots", "passage", "level"), [(600, 40, 0), (60, 400, 1)])
def test_of_few_shot_blocks_and_the_passages_after_them_the_one_that_saves_more_is_the_group(shots, passage, level):
    blocks = [text(shots) for _ in range(10)]
    starts = shuffled([(block, text(passage)) for block in blocks for _ in range(4)], questions=2)
    rows = [as_pair("".join(start), text(12)) for start in starts]
    assert parts(train(rows).groups) == parts([start[level] for start in starts])


def test_the_copies_of_a_repeated_row_are_in_different_groups():
    starts = shuffled([text(200) for _ in range(20)])
    rows = [as_pair(start, text(12)) for start in starts]
    assert parts(train(rows * 3).groups) == parts([(copy, start) for copy in range(3) for start in starts])


def test_a_weighted_source_with_a_long_start_of_its_own_is_grouped_by_its_passages():
    common = text(1000)
    starts = shuffled([common + text(100) for _ in range(10)], questions=2)
    others = [as_pair(text(30), text(12)) for _ in range(200)]
    data = [{"source": [as_pair(start, text(12)) for start in starts]}, {"source": others}]
    dataset = prepared(data, max_length=4096, data_weights=(1, 1)).train
    assert parts(dataset.groups[: len(starts)]) == parts(starts)


def test_steps_of_shuffled_chats_compute_each_passage_about_once_and_a_released_run_keeps_its_steps():
    starts = [start for _ in range(100) for start in [text(200)] * rng.randint(2, 7)]
    rng.shuffle(starts)
    rows, settings = [as_chat(start, text(12)) for start in starts], StepSettings()
    steps = StepSource(train(rows), settings)
    each = [steps.sequences(step) for step in range(steps.steps)]
    assert sorted(np.concatenate([steps.indices(step) for step in range(steps.steps)])) == list(range(len(rows)))
    assert sum(map(tree_size, each)) < 1.02 * tree_size([sequence for step in each for sequence in step])

    released = StepSource(train(rows, data_rules=1), settings)
    alone = BatchSampler(np.arange(len(rows)), settings.global_batch_size, "examples", settings.seed)
    assert all((released.indices(step) == alone.examples(step)).all() for step in range(steps.steps))
