"""Twins that differ in a share of their rows or episodes."""

import jax
import numpy as np
import pytest

import jaxstab as js
from jaxstab.models import LinearModel
from jaxstab.studies.episodes import draw_episode_twins

LENGTHS = np.random.default_rng(0).integers(1, 9, 200)
EPISODE = np.repeat(np.arange(200), LENGTHS)
SIZE = len(EPISODE)
# A row's reward is its index, and its feature its episode.
ROWS = js.Transitions(EPISODE[:, None] + 1.0, np.arange(SIZE), np.zeros(SIZE), np.ones((SIZE, 1)))


@pytest.mark.parametrize(("changed", "expected"), [("data", 10), ("none", 0)])
def test_a_share_of_the_rows_is_replaced_by_fresh_ones(changed, expected):
    """On a table of one row for each state, LSTD's weights say which rows a twin has."""
    rows = js.Transitions(np.eye(80), np.ones(80), np.zeros(80), np.eye(80))
    study = js.Stability(40, changed=changed, changed_fraction=0.25, keep_weights=True)
    runs = js.sweep(study, js.LSTD(ridge=1e-3), js.FixedData(rows), seeds=3)
    first, second = (runs[x].values[:, 0] > 0.5 for x in ("weights", "twin_weights"))
    assert (first.sum(1) == 40).all() and (second.sum(1) == 40).all()
    assert ((first & ~second).sum(1) == expected).all()


@pytest.mark.slow
def test_the_gap_of_a_mean_grows_as_the_root_of_the_share():
    class Noise:
        def sample(self, key, count):
            ones = np.ones((count, 1))
            return js.Transitions(ones, jax.random.normal(key, (count,)), np.zeros(count), ones)

    runs = js.sweep(js.Stability(), js.LSTD(), Noise(), over={"changed_fraction": [0.04, 1]})
    squares = (runs["parameter_gap"] ** 2).mean(["seed", "step"])
    np.testing.assert_allclose(squares, [2 * 4 / 100**2, 2 * 100 / 100**2], 0.2)


@pytest.mark.parametrize(("size", "fraction"), [(300, 0.2), (60, 0.01), (340, 1)])
def test_a_share_of_the_episodes_is_replaced_and_the_rest_stay_aligned(size, fraction):
    problem = js.FixedData(ROWS, episodes=EPISODE)
    rows, present = draw_episode_twins(problem, jax.random.key(1), size, LinearModel(), fraction)
    index, present = np.asarray(rows.reward, int), np.asarray(present)
    first, second = (EPISODE[x[kept]] for x, kept in zip(index, present, strict=True))
    count = len(set(first))
    assert len(set(first) - set(second)) == len(set(second) - set(first))
    assert len(set(first) - set(second)) == np.ceil(count * fraction - 1e-9)
    shared = np.isin(EPISODE[index[0]], second)
    assert (index[0] == index[1])[shared].all() and present[:, shared].all()
    for taken, episodes in zip(
        (index[0][present[0]], index[1][present[1]]), (first, second), strict=True
    ):
        whole = list(dict.fromkeys(episodes))[:-1]
        expected = np.concatenate([np.flatnonzero(x == EPISODE) for x in whole])
        np.testing.assert_array_equal(taken[: len(expected)], expected)


@pytest.mark.slow
def test_more_changed_episodes_move_a_rule_farther():
    study = js.Stability(600, changed="episode", sampling="trajectory", record_every=2000)
    over = {"changed_fraction": [0.01, 0.5]}
    runs = js.sweep(study, js.TD(0.02, num_updates=2000), js.RandomWalk(), seeds=30, over=over)
    few, many = runs["parameter_gap"].mean(["seed", "step"]).values
    assert (runs["status"] == 0).all() and 0 < 3 * few < many


def test_a_share_that_the_data_cannot_supply_is_refused():
    problem = js.FixedData(ROWS, episodes=EPISODE)
    for settings in {}, {"changed": "episode", "sampling": "trajectory"}:
        with pytest.raises(ValueError, match="lower num_samples or changed_fraction"):
            js.sweep(js.Stability(600, changed_fraction=0.5, **settings), js.LSTD(), problem)
    for fraction in 0, 1.5:
        with pytest.raises(ValueError, match="changed_fraction must be"):
            js.Stability(changed_fraction=fraction)
