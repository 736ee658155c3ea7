"""Resamples against plain refits, and the room that an interval leaves for unseen rows."""

import itertools

import logs_reference as ref
import numpy as np
import pandas as pd
import pytest

import jaxstab as js
from jaxstab.numerics.keys import HostStream
from jaxstab.ope.estimators import fitting, resampled
from jaxstab.ope.inputs import read_inputs
from jaxstab.ope.verdict import intervals


def numeric_log(episodes):
    """Episodes of very unequal lengths, in one numeric state."""
    random = np.random.default_rng(0)
    episode = np.repeat(np.arange(episodes), np.r_[40, random.geometric(0.3, episodes - 1)])
    state, action = random.uniform(-1, 1, len(episode) + 1), random.integers(3, size=len(episode))
    columns = {"episode": episode, "state": state[:-1], "action": action, "next_state": state[1:]}
    reward = state[:-1] * action + random.normal(size=len(episode))
    return pd.DataFrame(columns | {"reward": reward, "done": np.diff(episode, append=-1) != 0})


@pytest.mark.parametrize(
    ("horizon", "ridge", "offset"), [(None, 0, 0), (None, 0.01, 0), (3, 0.01, 0), (None, 0, 300)]
)
def test_resamples_in_batches_equal_plain_refits(horizon, ridge, offset, monkeypatch):
    monkeypatch.setattr(resampled, "_BATCH_NUMBERS", 1500)
    monkeypatch.setattr(resampled, "_CHUNK_NUMBERS", 1000)
    log = numeric_log(80)
    result = js.evaluate(
        log,
        discount=0.9,
        policy="uniform",
        horizon=horizon,
        algorithm=js.LSTD(ridge),
        features=lambda x: [1, x[0] + offset],
        num_resamples=40,
    )

    def features(state, chances):
        own = np.c_[np.ones(len(state)), state + offset]
        return np.einsum("na,nf->naf", chances, own).reshape(len(state), -1)

    even = np.full((len(log), 3), 1 / 3)
    phi, mean = features(log.state, np.eye(3)[log.action]), features(log.state, even)
    psi = 0.9 * features(log.next_state, even) * ~log.done.to_numpy()[:, None]
    first, random = ~log.episode.duplicated().to_numpy(), HostStream.RESAMPLES.generator(0)
    for found in result.resamples:
        weight = random.exponential(size=80)[log.episode]
        left = phi.T * weight / weight.sum()
        gram, theta = left @ phi + ridge * np.eye(6), np.zeros(6)
        for _ in range(horizon or 0):
            theta = np.linalg.solve(gram, left @ (log.reward + psi @ theta))
        if horizon is None:
            theta = np.linalg.solve(gram - left @ psi, left @ log.reward)
        expected = np.average(mean[first] @ theta, weights=weight[first])
        assert found == pytest.approx(expected, abs=1e-7)


def looping_log():
    """The rare state 1 has one row of the action 1, which happens to lead back to it."""
    random = np.random.default_rng(0)
    rows = [(k, 0, k % 2, float(random.random() < 0.8), 2, True) for k in range(400)]
    rows += [(400, 0, 0, 0.0, 1, False), (400, 1, 1, 0.0, 1, False), (400, 1, 0, 0.0, 2, True)]
    return pd.DataFrame(
        rows, columns=["episode", "state", "action", "reward", "next_state", "done"]
    )


LOOPING = np.array([[0.5, 0.5], [0.02, 0.98]])


@pytest.mark.parametrize("numeric", [False, True])
def test_the_allowance_is_the_move_that_three_more_rows_make(numeric):
    log, starts = looping_log(), np.zeros(1, int)
    values = [
        ref.dense_value(ref.one_hot(pd.concat([log, *more]), LOOPING, 1, starts))
        for more in (
            [],
            *(
                [pd.DataFrame([(0, s, a, r, 2, True)] * 3, columns=log.columns)]
                for s, a, r in itertools.product((0, 1), (0, 1), (0.0, 1.0))
            ),
        )
    ]
    features = js.Polynomial(1) if numeric else None
    if numeric:
        log = log.assign(state=log.state + 0.5, next_state=log.next_state + 0.5)
    inputs = read_inputs(log, [lambda s: LOOPING[int(np.ravel(s)[0])]], 1, features=features)
    (policy,) = inputs.policies
    fitted = fitting.fit(inputs.estimand, inputs.kept(policy)[0], policy, js.LSTD(), features, 0)
    allowance = intervals.for_fit(fitted.reference, logged=True)
    moves = np.array(values[1:]) - values[0]
    assert allowance[:2] == pytest.approx((-moves.min(), moves.max()))


def test_a_loop_of_one_row_does_not_widen_the_interval():
    """One episode in 401 reaches the loop, so whatever happens there is worth under 0.003."""
    (low, high), (least, most) = (
        js.evaluate(looping_log(), discount=1, policy=policy).interval
        for policy in (LOOPING, [[0.5, 0.5], [1, 0]])
    )
    assert (low, high) == pytest.approx((least, most), abs=0.003)


@pytest.mark.parametrize("seed", [1, 2, 23])
def test_a_difference_is_consistent_with_its_two_values(seed):
    """In these sparse logs, resamples and allowances alone give a difference far too low."""
    log = ref.simulate(ref.random_mdp(seed, states=20, actions=3, stop=0.05), 12, seed)
    log["reward"] = np.exp(log.reward)
    greedy = log.groupby(["state", "action"]).reward.mean().unstack().idxmax(axis=1)
    policies = {"logged": "logged", "greedy": greedy}
    old, new = js.compare_policies(log, policies, discount=0.99, num_resamples=40).itertuples()
    slack = 1e-12
    assert new.value_low - old.value_high - slack <= new.low <= new.difference
    assert new.difference <= new.high <= new.value_high - old.value_low + slack
    for shift in (new.value_low - old.value_low, new.value_high - old.value_high):
        assert new.low - slack <= shift <= new.high + slack
