"""Every kind of model answers the same calls."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstab as js
from jaxstab.engine.rule import get_reward_shift
from jaxstab.models import get_model, get_model_for_data

KEY = jax.random.key(0)
PROBLEM = js.ChainWalk(num_states=4, features=js.Polynomial(1), action_values=True)
ROWS = PROBLEM.sample_experience(KEY, 6)
PATHS = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
LINEAR = get_model(js.TD())
MODELS = pytest.mark.parametrize("model", [LINEAR, LINEAR.policy_model()], ids=["linear", "q"])


def compute_values_and_errors(vectors):
    """Q(s, a) and the TD errors in NumPy, for weights with a block for each action."""
    rows, blocks = jax.device_get(ROWS), vectors.reshape(*vectors.shape[:-1], 2, 2)
    values = np.einsum("...np,np->...n", blocks[..., rows.action, :], rows.observation)
    next_values = np.einsum("...ap,np,na->...n", blocks, rows.next_observation, rows.next_policy)
    return values, values - rows.reward - rows.discount * next_values


@MODELS
def test_twins_are_compared_as_in_numpy(model):
    rows, (features, truth) = model.convert_rows(ROWS), jax.device_get(PROBLEM.true_values())
    values, errors = compute_values_and_errors(PATHS)
    true_errors = PATHS @ features.T - truth
    expected = [values[0] - values[1], errors[0], errors[0] - errors[1]]
    expected += [true_errors[0], true_errors[0] - true_errors[1]]
    template, paths = model.initialize(KEY, rows), jnp.asarray(PATHS)
    actual = model.compare_twins(template, paths, rows, (features, truth))
    for actual_field, expected_field in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_field, expected_field, atol=1e-5)
    np.testing.assert_allclose(
        model.td_errors_along(template, paths[0], rows), errors[0], atol=1e-5
    )


@MODELS
def test_each_twin_s_loss_grows_on_its_own_rows(model):
    rows, vector, changes = jax.device_get(model.convert_rows(ROWS)), PATHS[0, 0], PATHS[1, :2]
    growth = compute_values_and_errors(vector + changes)[1] ** 2
    growth -= compute_values_and_errors(vector)[1] ** 2
    actual = model.loss_growth_on_host(vector, vector, changes, rows, np.array([1, 5]))
    np.testing.assert_allclose(actual, [growth[0, :1].sum(), growth[1, 1:].sum()], 1e-4)


def test_an_actor_samples_its_actions_and_a_critic_alone_is_greedy():
    observations = jnp.ones((200, 2))
    for rule, expected_count in (js.CQL(value=js.MLP((3,))), 1), (js.IQL(), 2):
        model = get_model(rule)
        actions = model.select_actions(KEY, model.initialize(KEY, ROWS), observations)
        assert model.learns_policy and len(np.unique(actions)) == expected_count


def test_a_model_without_a_critic_names_what_is_missing():
    model = get_model_for_data(js.Iterative(), ROWS)
    weights = model.initialize(None, ROWS, {"w": jnp.ones(2)})
    assert not model.has_critic and model.max_abs_value(weights, ROWS) == 0
    with pytest.raises(ValueError, match="no critic: give the rule a field"):
        model.td_errors(weights, weights, ROWS)


def test_only_the_penalty_of_cql_shifts_the_divergence_limit():
    class Strict(js.CQL):
        penalty: float = 3.0

    class Unrelated(js.TD):
        penalty: float = 3.0

    rules = dataclasses.replace(js.CQL(), penalty=2.0), Strict(), Unrelated()
    assert [get_reward_shift(rule) for rule in rules] == [2, 3, 0]
