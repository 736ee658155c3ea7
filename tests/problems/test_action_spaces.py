"""The action spaces, against plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstab as js
from jaxstab.data.action_spaces import Box, Discrete, get_action_space

KEY = jax.random.key(0)
LOW, HIGH = np.array([-2.0, 0.1, 10.0]), np.array([2.0, 0.7, 40.0])
BOX = Box(LOW, HIGH)
ACTIONS = np.random.default_rng(0).uniform(LOW - 1, HIGH + 1, (20, 3)).astype(np.float32)


def test_a_box_clips_and_scales_like_numpy_under_jit():
    clip, scale, unscale = map(jax.jit, (Box.clip, Box.scale, Box.unscale))
    clipped, scaled = np.clip(ACTIONS, LOW, HIGH), 2 * (ACTIONS - LOW) / (HIGH - LOW) - 1
    np.testing.assert_allclose(clip(BOX, ACTIONS), clipped, 1e-6)
    np.testing.assert_allclose(scale(BOX, ACTIONS), scaled, 1e-5, 1e-6)
    np.testing.assert_allclose(unscale(BOX, scale(BOX, ACTIONS)), clipped, 1e-5, 1e-6)


def test_the_bounds_of_a_box_map_exactly_to_minus_one_and_one():
    corners, scaled = jnp.array([LOW, HIGH]), jnp.array([[-1.0] * 3, [1.0] * 3])
    np.testing.assert_array_equal(BOX.scale(corners), scaled)
    np.testing.assert_array_equal(BOX.unscale(scaled), corners)


def test_a_constant_dimension_scales_to_zero():
    box, actions = Box([3, 0], [3, 2]), jnp.array([[3.0, 2.0]])
    assert box.scale(actions).tolist() == [[0, 1]]
    assert box.unscale(jnp.array([[0.3, 0.0]])).tolist() == [[3, 1]]


def test_a_box_keeps_the_float_type_of_its_actions(x64):
    for method in BOX.clip, BOX.scale, BOX.unscale:
        assert method(ACTIONS).dtype == np.float32
        assert method(ACTIONS.astype(float)).dtype == np.float64


def test_draws_from_a_box_are_uniform_and_independent():
    fractions = (np.asarray(BOX.sample(KEY, 4000)) - LOW) / (HIGH - LOW)
    quantiles = np.linspace(0, 1, 11)
    np.testing.assert_allclose(np.quantile(fractions, quantiles, 0).T, [quantiles] * 3, atol=0.03)
    np.testing.assert_allclose(np.corrcoef(fractions.T), np.eye(3), atol=0.06)


def test_the_distance_in_a_box_is_the_mean_fraction_of_the_range():
    first, second = np.split(np.clip(ACTIONS, LOW, HIGH), 2)
    expected = np.mean(np.abs(first - second) / (HIGH - LOW))
    np.testing.assert_allclose(BOX.distance(BOX.scale(first), BOX.scale(second)), expected, 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Box([0], [1, 2]), r"shape \(k,\).* got \(1,\) and \(2,\)"),
        (lambda: Box([0], [np.inf]), "high must be finite"),
        (lambda: Box([0, 2], [1, 1]), "high - low must be at least 0"),
        (lambda: BOX.clip(ACTIONS[:, :1]), r"actions must have shape \(..., 3\), got \(20, 1\)"),
        (lambda: Discrete(0), "count must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_space_of_experience_is_discrete():
    space = get_action_space(js.CartPole().sample_experience(KEY, 1))
    assert space == Discrete(2)
    assert space.clip(jnp.array([-1, 1, 5])).tolist() == [0, 1, 1]
    np.testing.assert_allclose(np.bincount(space.sample(KEY, 4000)) / 4000, [0.5, 0.5], atol=0.03)


def test_the_discrete_distance_is_the_total_variation_of_the_rows_with_a_decision():
    first, second = jnp.array([[[1, 0], [0.5, 0.5], [0, 0]], [[0, 1], [0.75, 0.25], [0, 0]]])
    assert Discrete(2).distance(first, second) == (1 + 0.25) / 2
