"""Which steps count as spikes of the loss."""

import numpy as np
import pytest

from sftlib.reporting.history import spiking_steps


def falling(seed, steps=200):
    noise = np.random.default_rng(seed).normal(1, 0.04, steps)
    return (1 + 5 * np.exp(-np.arange(steps) / 4)) * noise


@pytest.mark.parametrize("seed", range(10))
def test_a_planted_spike_is_found_and_a_noisy_fall_has_few_others(seed):
    losses = falling(seed)
    assert len(spiking_steps(list(enumerate(losses, 1)))) <= 2
    losses[[59, 199]] *= 1.6
    assert {60, 200} <= spiking_steps(list(enumerate(losses, 1))).keys()


def test_a_short_or_smooth_curve_has_none():
    for losses in ([], [2.0], [2.0, 9.0], [9.0, 4.0, 2.0, 1.0, 0.5, 0.2]):
        assert spiking_steps(list(enumerate(losses, 1))) == {}
