import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sftlib.data.batching.sampler import BatchSampler, dropout_seed
from sftlib.hashing import hashed

seeded = settings(derandomize=True, deadline=None, database=None)


def epoch(sampler, number):
    return [
        sampler.examples(number * sampler.steps_per_epoch + step).tolist() for step in range(sampler.steps_per_epoch)
    ]


@seeded
@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=60),
    st.integers(1, 20),
    st.sampled_from(["groups", "examples", "none"]),
    st.integers(0, 2**63 - 1),
    st.booleans(),
)
def test_each_example_comes_once_an_epoch_and_only_the_last_step_is_short(groups, batch, shuffle, seed, fits):
    sampler = BatchSampler(np.array(groups), batch, shuffle, seed, fits_runs=fits)
    for number in (2, 0, 1):
        steps = epoch(sampler, number)
        assert sorted(example for step in steps for example in step) == list(range(len(groups)))
        assert all(len(step) == batch for step in steps[:-1]) and steps[-1]
        assert steps == epoch(BatchSampler(np.array(groups), batch, shuffle, seed, fits_runs=fits), number)


def test_small_groups_stay_together_even_when_scattered_through_the_file():
    groups = np.tile(np.arange(50), 5)
    order = groups[BatchSampler(groups, 250, "groups", 1).examples(0)]
    assert (order.reshape(50, 5) == order[::5, None]).all()
    assert order[::5].tolist() != sorted(order[::5])


def test_a_large_group_is_cut_into_runs_and_spread():
    groups = np.concatenate([np.zeros(80, int), np.arange(1, 2001)])
    order = groups[BatchSampler(groups, len(groups), "groups", 3).examples(0)]
    edges = np.flatnonzero(np.diff(np.concatenate([[0], order == 0, [0]])))
    assert (edges[1::2] - edges[::2]).tolist() == [8] * 10


def test_a_group_does_not_come_earlier_for_being_larger():
    groups = np.concatenate([np.repeat(np.arange(500), 8), np.arange(500, 1000)])
    runs = list(dict.fromkeys(groups[BatchSampler(groups, len(groups), "groups", 0).examples(0)]))
    assert 200 < sum(run < 500 for run in runs[:500]) < 300


def test_epochs_and_seeds_differ_and_none_is_file_order():
    groups = np.arange(40)
    sampler = BatchSampler(groups, 40, "examples", 0)
    assert (
        epoch(sampler, 0) != epoch(sampler, 1) != epoch(BatchSampler(groups, 40, "examples", 1), 0) != epoch(sampler, 0)
    )
    assert epoch(BatchSampler(groups, 40, "none", 0), 1) == [list(range(40))]


def test_the_hash_is_splitmix64():
    assert hashed(np.array([0]), 0).tolist() == [0xE220A8397B1DCDAF]  # its published first output


def test_dropout_seeds_differ_by_seed_step_and_rank():
    assert len({dropout_seed(seed, step, rank) for seed in range(9) for step in range(9) for rank in range(9)}) == 729


@pytest.mark.parametrize(("epochs", "steps"), [(1, 10), (0.3, 3), (0.25, 3), (2.5, 25), (1e-9, 1)])
def test_a_fraction_of_an_epoch_rounds_up(epochs, steps):
    assert BatchSampler(np.arange(37), 4, "none", 0).steps_in(epochs) == steps
