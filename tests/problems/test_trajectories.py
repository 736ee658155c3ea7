"""Trajectories follow the behavior policy, and fixed data give whole episodes."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxstab as js
from jaxstab.problems.modeled import known_model
from jaxstab.sweeps.configuration import configuration, fingerprint

KEY = jax.random.key(0)
TABULAR = {"features": js.OneHot(), "action_values": False, "behavior_policy": [0.3, 0.7]}


@pytest.mark.slow
def test_the_random_walk_is_the_published_one():
    dependent = np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 1, 1], [0, 0, 1]])
    for name, table in {"inverted": 1 - np.eye(5), "dependent": dependent}.items():
        result = js.RandomWalk(features=name).state_features(np.arange(5))
        np.testing.assert_allclose(result, table / np.sqrt(table.sum(1))[:, None], 1e-6)
    walk = js.RandomWalk()
    assert walk.msve(np.zeros(5)) == pytest.approx(walk.state_values() ** 2 @ [1, 2, 3, 2, 1] / 9)

    rows = jax.device_get(walk.sample_trajectory(KEY, 300))
    state, following = rows.features.argmax(1), rows.next_features.argmax(1)
    assert (rows.first == np.r_[True, rows.discount[:-1] == 0]).all()
    assert (state == np.where(rows.first, 2, np.roll(following, 1))).all()
    moves = following - state + rows.reward
    assert set(moves) == {-1, 1} and ((rows.reward != 0) == (rows.discount == 0)).all()
    np.testing.assert_allclose(rows.ratio, np.where(moves > 0, 1.2, 0.8), 1e-6)


class Stepping(js.ChainWalk):
    """A `step` of its own keeps it from the tables."""

    def step(self, key, states, actions):
        return super().step(key, states, actions)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    "make",
    [
        lambda: js.ChainWalk(4, **TABULAR),
        lambda: Stepping(4, time_limit=3, **TABULAR),
        lambda: js.Garnet(5, **TABULAR | {"action_values": True}),
        lambda: js.BoyanChain(0.3, **TABULAR),
        lambda: js.FiniteMDP(
            [[[0.5, 0.5, 0], [0, 0.2, 0.8]]] * 3,
            np.ones((3, 2)),
            0.5,
            terminal=[0, 0, 1],
            start=[1, 0, 0],
            **TABULAR,
        ),
    ],
)
def test_rows_visit_what_the_exact_errors_weigh_and_give_the_target_s_values(make):
    problem = make()
    model = known_model(problem).model()
    features, values = problem.true_values()
    trajectory, independent = problem.sample_trajectory(KEY, 200_000), problem.sample(KEY, 200_000)
    for rows, rule in (trajectory, js.LSTD(trace=0.5)), (independent, js.LSTD()):
        visits = model.probability @ model.features
        np.testing.assert_allclose(rows.features.mean(0), visits, atol=0.006)
        result = features @ js.fit(rule, rows).weights
        np.testing.assert_allclose(result, values, atol=0.02 * np.abs(values).max())
    if problem.time_limit:
        assert (
            trajectory.first == (np.arange(200_000) % 3 == 0)
        ).all() and trajectory.discount.all()


@pytest.mark.slow
def test_noisy_and_continuous_states_are_observed_once_within_an_episode():
    for problem in (
        js.BoyanChain(degree=1),
        js.Replacement(behavior_policy=[0.8, 0.2], time_limit=9),
    ):
        rows = jax.device_get(problem.sample_trajectory(KEY, 2000, experience=True))
        within = ~rows.first[1:]
        assert (rows.observation[1:][within] == rows.next_observation[:-1][within]).all()
        assert 0.5 < within.mean() < 0.95
    assert rows.action.mean() == pytest.approx(0.2, abs=0.04)
    np.testing.assert_allclose(rows.ratio, np.where(rows.action, 2.5, 0.625), 1e-6)


@pytest.mark.slow
def test_baird_under_the_textbook_s_behavior():
    baird = js.Baird(behavior_policy="textbook")
    np.testing.assert_allclose(known_model(baird).data_distribution(), 1 / 7, 1e-5)
    rows = baird.sample_trajectory(KEY, 5000)
    assert set(np.round(rows.ratio, 4).tolist()) == {0, 7}
    start = {"order": "sequential", "initial_weights": baird.initial_weights()}
    statuses = [js.fit(kind(0.01), rows, **start).status for kind in (js.TD, js.GTD2)]
    assert statuses == [js.Status.DIVERGED, js.Status.OK]


class Lopsided(js.GenerativeModel):
    def action_count(self):
        return 2

    def sample_states(self, key, num_samples):
        return jnp.zeros(num_samples)

    def step(self, key, states, actions):
        return states, states + 0.5, states

    def state_features(self, states):
        return states[:, None]

    def behavior_probabilities(self, states):
        return jnp.tile(jnp.array([1.0, 0.0]), (len(states), 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.RandomWalk(behavior_policy=[1, 0]), "action 1 in state 0, .* never does"),
        (lambda: js.RandomWalk(behavior_policy=[0.5, 0.6]), "the sum of behavior_policy"),
        (lambda: js.RandomWalk(behavior_policy=[1.0]), r"must have shape \(5, 2\) or \(2,\)"),
        (lambda: js.RandomWalk(behavior_policy="textbook"), "must be one of 'uniform'"),
        (lambda: js.RandomWalk(4), "must be odd"),
        (lambda: js.RandomWalk(time_limit=0), "time_limit must be a whole number"),
        (lambda: js.BoyanChain(2).sample_trajectory(KEY, 5), "undersampling must be at most 1"),
        (lambda: Lopsided().sample_trajectory(KEY, 5), "never does"),
        (
            lambda: js.FiniteMDP(np.eye(2)[:, None], [[1], [2]], 0.5, behavior_policy=[1]),
            "time_limit",
        ),
        (lambda: js.FixedData(numbered(9)).sample_trajectory(KEY, 3), "give FixedData episodes="),
    ],
)
def test_misuse_is_an_error_that_says_what_to_do(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def numbered(size):
    return js.Transitions(np.ones((size, 1)), np.arange(size), np.ones(size), np.ones((size, 1)))


def test_fixed_data_give_distinct_episodes_whole_and_in_their_order():
    labels = np.random.default_rng(0).integers(12, size=60)
    problem = js.FixedData(numbered(60), episodes=labels)
    draw = jax.jit(lambda key: problem.sample_trajectory(key, problem.num_training))
    rows = draw(KEY)
    episodes = np.split(np.asarray(rows.reward, int), np.flatnonzero(rows.first)[1:])
    assert len(episodes) == len({labels[x[0]] for x in episodes}) == 10
    assert all(np.array_equal(x, np.flatnonzero(labels == labels[x[0]])) for x in episodes)
    assert not np.array_equal(rows.reward, draw(jax.random.key(1)).reward)


def log_of_episodes(interleaved=False):
    """Each reward names its episode and step. Action 1 has the propensity 0.8."""
    episode, step = np.indices((10, 4)).reshape(2, -1)
    action = (episode + step) % 2
    log = {
        "episode": episode,
        "step": step,
        "state": step,
        "next_state": step + 1,
        "action": action,
    }
    log |= {
        "reward": 10 * episode + step,
        "terminated": step == 3,
        "propensity": 0.2 + 0.6 * action,
    }
    return pd.DataFrame(log).sort_values("step" if interleaved else "reward", kind="stable")


def uniform_on(log):
    return js.FixedData.from_log(log, discount=0.9, policy="uniform")


def test_only_a_trajectory_s_default_folder_is_named_by_the_ratios():
    logs = log_of_episodes(), log_of_episodes().drop(columns="propensity")
    for sampling, count in ("independent", 1), ("trajectory", 2):
        each = [(js.Stability(sampling=sampling), js.TD(), uniform_on(log)) for log in logs]
        assert len({fingerprint(configuration(parts, [], {})) for parts in each}) == count


@pytest.mark.parametrize("scale", [1, 0.5], ids=["ids", "numeric"])
def test_a_certain_logged_action_must_be_the_target_s(scale):
    log = log_of_episodes()
    log = log.assign(action=log.step % 2, propensity=1.0)
    log[["state", "next_state"]] *= scale
    with pytest.raises(ValueError, match="At 40 rows the propensity is 1"):
        uniform_on(log).sample_trajectory(KEY, 8)
    same = js.FixedData.from_log(
        log, discount=0.9, policy=lambda state: int(np.squeeze(state) / scale) % 2
    )
    assert (same.sample_trajectory(KEY, 8).ratio == 1).all()


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_log_keeps_its_propensities_as_ratios(interleaved):
    problem = js.FixedData.from_log(log_of_episodes(interleaved), discount=0.9, policy="uniform")
    rows = jax.jit(lambda: problem.sample_trajectory(KEY, 32))()
    assert (rows.reward % 10 == np.arange(32) % 4).all() and (
        rows.first == (rows.reward % 10 == 0)
    ).all()
    np.testing.assert_allclose(rows.ratio, np.where(rows.action, 0.625, 2.5), 1e-6)
    assert (problem.data.first is None) == interleaved


@pytest.mark.slow
def test_propensities_change_no_fit_without_a_trace_and_a_folder_knows_them(tmp_path):
    log, rule = log_of_episodes(), js.TD(num_updates=40)
    bare, whole, other = map(
        uniform_on, (log.drop(columns="propensity"), log, log.assign(propensity=0.5))
    )
    before = js.sweep(js.Stability(9), rule, bare, seeds=2, out=tmp_path / "old")
    assert before.equals(js.sweep(js.Stability(9), rule, whole, seeds=2, out=tmp_path / "new"))
    for problem, folder in (other, "new"), (bare, "new"), (whole, "old"):
        with pytest.raises(ValueError, match="ratios"):
            js.sweep(js.Stability(9), rule, problem, seeds=2, out=tmp_path / folder)
    # Release 0.2 kept no record of the ratios, which none of its runs used.
    record = tmp_path / "old" / "configuration.json"
    record.write_text(re.sub(r',\s*"@ratios and order": "\w+"', "", record.read_text()))
    assert before.equals(js.sweep(js.Stability(9), rule, whole, seeds=2, out=tmp_path / "old"))
    study = js.Stability(9, sampling="trajectory", order="sequential")
    with pytest.raises(ValueError, match="no propensities"):
        study.experiment(dataclasses.replace(rule, trace=0.5), bare)
