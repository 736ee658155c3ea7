import dataclasses

import jax
import numpy as np
import optax
import pytest
from reference import random_transitions

import jaxstab as js

DATA = random_transitions(0)
LOOP = [[[1.0]]]


def sweep(**options):
    return js.sweep(js.Stability(), js.FittedSARSA(), js.BoyanChain(), **options)


def fit(**changes):
    return js.fit(js.LSTD(), dataclasses.replace(DATA, **changes))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.FittedSARSA(target_period=0), "target_period must be a whole number.*got 0"),
        (lambda: js.FittedSARSA(target_period=2.5), "target_period must be a whole number"),
        (lambda: js.FittedSARSA(step_size=-1), "step_size must be .* at least 0, got -1"),
        (lambda: js.FittedSARSA(step_size=np.nan), "step_size must be a finite"),
        (lambda: js.FittedSARSA(radius=0), "radius must be a number above 0"),
        (lambda: js.FittedSARSA(projection="l1"), "projection must be one of"),
        (lambda: js.FittedSARSA(0.1, optimizer=optax.adam(0.2)), "would be ignored"),
        (lambda: js.BRM(ridge=-1), "ridge must be"),
        (lambda: js.BoyanChain(discount=1.1), "discount must be a number from 0 to 1, got 1.1"),
        (lambda: js.ChainWalk(features="radial"), "features must be a basis"),
        (lambda: js.ChainWalk(discount=1), "episodes never end"),
        (lambda: js.Garnet(num_states=2), "branching must be a whole number from 1 to 2"),
        (lambda: js.Stability(changed="both"), "changed must be one of"),
        (lambda: js.fit(js.FittedSARSA(), DATA), "pass key="),
        (lambda: js.fit(js.BRM(), DATA), "BRM needs a DoubleSample"),
        (lambda: js.fit(js.LSTD, DATA), "algorithm must be an object"),
        (lambda: fit(reward=np.append(np.zeros(11), np.nan)), r"reward\[11\] is nan"),
        (lambda: fit(discount=np.full(12, 1.5)), r"discount\[0\] is 1.5"),
        (lambda: fit(reward=np.zeros((12, 1))), r"reward must have shape \(12,\)"),
        (lambda: jax.jit(lambda r: fit(reward=r))(np.zeros(3)), "reward must have shape"),
        (lambda: js.sarsa_epochs(np.zeros(5), DATA, [[12]]), r"order\[0, 0\] is 12"),
        (lambda: js.sarsa_epochs(np.zeros(5), DATA, [0, 1]), "order must be integers of shape"),
        (lambda: js.sarsa_epochs(np.zeros(4), DATA, [[0]]), "initial_weights must have shape"),
        (lambda: sweep(seeds=0), "seeds must be a whole number"),
        (lambda: sweep(root_seed=-1), "root_seed must be"),
        (lambda: sweep(root_seed=2**32), "root_seed must be"),
        (lambda: sweep(dtype="float16"), "dtype must be one of"),
        (lambda: sweep(over={"target_period": []}), "is empty"),
        (lambda: sweep(over={"target_period": 5}), "must be a list"),
        (lambda: sweep(over={"target_period": [1, 0]}), "target_period must be"),
        (lambda: sweep(over={"target_period": [1, 1]}), "more than once"),
        (lambda: sweep(over={"target_perod": [1]}), "did you mean 'target_period'"),
        (lambda: js.sweep(js.FittedSARSA(), js.Stability(), js.Baird()), "study must be"),
        (lambda: js.FiniteMDP([[[0.5]]], [[0]], 0.9), r"sum of transitions\[0, 0\] is 0.5"),
        (lambda: js.FiniteMDP(LOOP, [0, 1], 0.9), "rewards must have shape"),
        (lambda: js.FiniteMDP(LOOP, [[np.inf]], 0.9), "rewards must be finite"),
        (lambda: js.FiniteMDP(LOOP, [[1]], 0.9, next_states=[[[1]]]), "a state from 0 to 0"),
        (lambda: js.FiniteMDP(LOOP, [[1]], 1.0).optimal_value(), "some episodes never end"),
        (lambda: js.FiniteMDP(LOOP, [[1]], 0.9).policy_value([[0]]), "sum of policy"),
        (lambda: js.FiniteMDP.from_gymnasium("FrozenLake-v1", 0.9), "toy-text environment"),
    ],
)
def test_the_message_names_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
