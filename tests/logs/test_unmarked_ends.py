"""With no flag for termination, the episodes' lengths show whether one reading fits every end."""

import numpy as np
import pandas as pd
import pytest
from logs_reference import get_refusal

import jaxstab as js
from jaxstab.log_io.reading import read_log

CHANCE, DISCOUNT = 0.1, 0.9
TRUE_VALUE = -1 / (1 - DISCOUNT * (1 - CHANCE))


def waiting(lengths, numeric):
    """Episodes that lose 1 a step, in states that say nothing of when they end."""
    random, episode = np.random.default_rng(0), np.repeat(np.arange(len(lengths)), lengths)
    size = len(episode) + len(lengths)
    states = random.random(size) if numeric else random.integers(3, size=size)
    own = np.arange(len(episode)) + episode
    return pd.DataFrame(
        {"episode": episode, "s": states[own], "a": 0, "r": -1, "sp": states[own + 1]}
    )


def evaluate(log, **options):
    return js.evaluate(log, discount=DISCOUNT, policy="uniform", num_resamples=40, **options)


@pytest.mark.parametrize("numeric", [False, True])
def test_ends_at_many_lengths_are_refused_as_time_limits(numeric):
    log = waiting(np.random.default_rng(1).geometric(CHANCE, 400), numeric)
    assert "--episode-end" in get_refusal(log)
    told = evaluate(log, episode_end="terminated")
    assert told.reliable and told.value == pytest.approx(TRUE_VALUE, rel=0.05)
    assert read_log(log, episode_end="truncated")


@pytest.mark.parametrize("numeric", [False, True])
def test_one_length_is_a_time_limit_though_the_log_stops_inside_an_episode(numeric):
    assert read_log(waiting([20] * 40 + [7], numeric))


@pytest.mark.parametrize("numeric", [False, True])
def test_a_time_limit_among_terminations_is_found(numeric):
    lengths = np.random.default_rng(1).geometric(CHANCE, 400).clip(max=10)
    result = evaluate(waiting(lengths, numeric).drop(columns="sp"))
    assert result.reliable and result.value == pytest.approx(TRUE_VALUE, rel=0.05)
