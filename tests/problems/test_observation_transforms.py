"""One transform gives the inputs of training, of rollouts and of a fitted policy."""

import json

import jax
import numpy as np
import pytest

import jaxstab as js
from jaxstab.problems.acting import get_observation_transform
from jaxstab.problems.fixed import split_rows

NUMBERS = np.random.default_rng(0).normal(5, 3, (41, 2))
STATES = {
    "standardized": (NUMBERS, {}),
    "unscaled": (NUMBERS, {"scale": False}),
    "basis": (NUMBERS, {"features": js.Polynomial(2)}),
    "function": (NUMBERS, {"features": lambda state: state[::-1]}),
    "images": (np.random.default_rng(1).normal(size=(41, 2, 3)), {}),
    "ids": (np.arange(41) % 3 * 10, {}),
    "text": (np.array(["a", "b", "c"])[np.arange(41) % 3], {}),
}


def read_problem(states, **options):
    """A log of 40 one-step episodes, whose rewards are the rows' indices."""
    log = {"state": states[:-1], "next_state": states[1:], "action": np.arange(40) % 2}
    log |= {"reward": np.arange(40.0), "terminated": np.ones(40, bool), "episode": np.arange(40)}
    return js.FixedData.from_log(log, discount=0.9, policy="uniform", **options)


@pytest.mark.parametrize("kind", STATES)
def test_raw_states_get_the_inputs_of_their_training_rows(kind):
    states, options = STATES[kind]
    problem = read_problem(states, **options)
    transform = get_observation_transform(problem)
    for linear in False, True:
        rows = split_rows(problem, linear=linear, in_sequence=False)[0][0]
        actual = transform.apply(states[np.asarray(rows.reward, int)], linear=linear)
        np.testing.assert_allclose(actual, rows.observation, 1e-5, 1e-5, strict=True)


def test_transforms_and_their_descriptions_differ_only_if_their_inputs_do():
    def fit_all():
        variants = [*STATES.values(), (NUMBERS + 1, {}), (NUMBERS, {"seed": 1})]
        problems = [read_problem(states, **options) for states, options in variants]
        problems += [js.CartPole(), js.CartPole(features=js.Fourier(1)), None]
        return [get_observation_transform(problem) for problem in problems]

    first, second = fit_all(), fit_all()
    expected = np.eye(len(first), dtype=bool).tolist()
    assert [[x == y for y in second] for x in first] == expected
    stored = [json.loads(json.dumps(x.to_dict())) for x in first]
    assert [[x == y.to_dict() for y in second] for x in stored] == expected


def test_the_scaling_is_fitted_to_the_training_rows_alone():
    problem = read_problem(NUMBERS)
    rows = problem.sample(jax.random.key(0), problem.num_training)
    training = NUMBERS[np.asarray(rows.reward, int)]
    encoder = get_observation_transform(problem).to_dict()["encoder"]
    np.testing.assert_allclose(encoder["mean"], [training.mean(0)])
    np.testing.assert_allclose(encoder["spread"], [training.std(0)])
