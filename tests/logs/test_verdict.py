"""Each doubt fires where the value is wrong, and not where it is right."""

import logs_reference as ref
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxstab as js
from jaxstab.ope.verdict import intervals

MDP = ref.random_mdp(0)
LOG = ref.simulate(MDP, 300, seed=0)


def evaluate(log, **options):
    log = ref.CASES / f"{log}.csv" if isinstance(log, str) else log
    return js.evaluate(log, **{"discount": 1, "num_resamples": 40} | options)


def bandit(state, action, reward):
    return pd.DataFrame({"state": state, "action": action, "reward": reward, "done": 1})


def test_notes_are_no_doubts_and_come_after_them():
    log = ref.limited(LOG, 9).drop(columns="next_state")
    result = evaluate(log, policy="uniform")
    assert result.reliable and result.doubts == [] and "Left out" in " ".join(result.warnings)
    result = evaluate(log.assign(reward=0), policy="uniform")
    assert not result.reliable and len(result.warnings) > len(result.doubts)
    assert result.warnings[: len(result.doubts)] == result.doubts


def test_episodes_of_one_length_are_reported_without_a_range():
    report = str(evaluate(bandit(0, 0, np.arange(40) % 2), policy="logged"))
    assert "in 40 episodes of 1 step Policy" in " ".join(report.split())


def test_the_episodes_are_reported_as_they_were_logged():
    log = ref.limited(LOG, 5)
    groups = log.groupby("episode")
    returns = (0.9 ** groups.cumcount() * log.reward).groupby(log.episode).sum()
    result = evaluate(log, discount=0.9, policy="logged")
    assert result.observed == pytest.approx(
        {"episodes": 300, "cut": log.truncated.sum(), "shortest": 1, "longest": 5}
        | {"mean_length": len(log) / 300, "return": returns.mean()}
        | {"standard_error": returns.sem(), "mean_reward": log.reward.mean()}
    )
    assert f"return of {returns.mean():.6g}" in repr(result)


def test_a_logged_policy_must_earn_what_its_episodes_did():
    """The state hides that the reward always comes first."""
    step = np.concatenate([np.arange(n) for n in np.random.default_rng(0).geometric(0.2, 100)])
    log = pd.DataFrame({"s": 0, "a": 0, "r": 1 * (step == 0), "done": np.roll(step == 0, -1)})
    assert ref.doubted(evaluate(log, discount=0.5, policy="logged"), "themselves return 1,")
    cut = ref.limited(LOG.assign(reward=LOG.reward + 5), 4)
    assert evaluate(cut, discount=0.9, policy="logged").reliable


@pytest.mark.parametrize("features", [None, js.Polynomial(1)], ids=["table", "numeric"])
def test_a_task_that_ends_by_the_clock_gets_that_horizon(features):
    log, options = pd.read_csv(ref.CASES / "fixed_horizon.csv"), {"features": features}
    found, told = (evaluate(log, policy=lambda s: 1, horizon=x, **options) for x in (None, 3))
    assert (found.value, found.setup["horizon"]) == (told.value, 3)
    timed = log.assign(state=log.state + 2 * log.step, next_state=log.next_state + 2 * log.step + 2)
    assert evaluate(timed, policy=lambda s: 1, **options).setup["horizon"] is None


def test_overlap_of_numeric_states():
    result = evaluate("no_overlap", discount=0.9, policy=lambda s: [0, 1])
    assert ref.doubted(result, "never takes in or near that state")
    assert result.diagnostics["unsupported_share"] == pytest.approx(0.5, abs=0.1)
    assert evaluate("no_overlap", discount=0.9, policy=lambda s: s[0] > 0.5).reliable


def test_a_policy_that_rests_on_a_few_rows():
    log = bandit(0, np.arange(400) < 3, np.arange(400) % 2)
    result = evaluate(log, policy=lambda s: True)
    assert result.diagnostics["effective_episodes"] == pytest.approx(3)
    assert ref.doubted(result, "rests on a few rows")


def test_unlogged_actions_are_a_doubt_where_actions_differ():
    state, action = np.arange(20_000) % 25, np.arange(20_000) // 25 % 2
    noise = np.random.default_rng(0).normal(size=20_000)
    for effect in (0, 5):
        log = bandit(state, action * (state > 0), effect * action + noise)
        result = evaluate(log, policy="uniform")
        assert "2.0% of the policy's weight" in " ".join(result.warnings)
        assert result.reliable == (effect == 0)


def test_held_out_rows_choose_the_degree():
    def policy(state):
        return [0, 1] if abs(state[0]) > 0.5 else [1, 0]

    result = evaluate("default_degree", policy=policy)
    assert result.value == pytest.approx(0.296238, abs=1e-6) and result.reliable
    line = evaluate("default_degree", policy=policy, features=js.Polynomial(1))
    assert ref.doubted(line, "0.2962 with Polynomial(degree=2)")
    x, noise = np.random.default_rng(0).normal(size=(2, 90))
    assert "degree=1" in evaluate(bandit(x, 0, x + noise), policy="uniform").setup["features"]


@pytest.mark.slow
def test_features_that_beat_the_polynomials_are_not_doubted():
    x = np.random.default_rng(0).uniform(-1, 1, 600)
    log, options = bandit(x, 0, 1.0 * (x > 0)), {"policy": "uniform", "start": [[0.02]]}
    result = evaluate(log, features=lambda s: [1.0, 1.0 * (s[0] > 0)], **options)
    assert result.value == pytest.approx(1) and result.reliable


def test_features_that_cannot_be_checked_are_a_doubt():
    x = np.random.default_rng(0).normal(size=(100, 12))
    log = {"obs": x, "a": np.zeros(100), "r": x[:, 0], "done": np.ones(100)}
    assert ref.doubted(evaluate(log, policy="uniform"), "No richer features")


def test_a_rare_action_needs_no_ridge_and_a_ridge_that_matters_is_a_doubt():
    assert evaluate("rare_action_ridge", policy="logged").value == pytest.approx(1)
    result = evaluate("rare_action_ridge", policy="logged", algorithm=js.LSTD(ridge=0.01))
    assert ref.doubted(result, "moves with the ridge") and ref.doubted(result, "return 1,")
    for algorithm in (js.LSTD, js.BRM):
        for ridge in (1e-6, 0.05):
            result = evaluate(LOG, discount=0.9, policy="uniform", algorithm=algorithm(ridge))
            assert ref.doubted(result, "moves with the ridge") == (ridge == 0.05)


@pytest.mark.parametrize("wins", [1, 5, 99, 100])
def test_the_interval_of_a_rate_is_near_the_exact_one(wins):
    log = bandit(0, 0, 1 * (np.arange(100) < wins))
    result = evaluate(log, policy="uniform", num_resamples=1000)
    exact = stats.binomtest(wins, 100).proportion_ci()
    np.testing.assert_allclose(result.interval, exact, atol=0.15 * (exact.high - exact.low) + 0.002)


def test_no_reward_at_all_is_a_doubt():
    assert ref.doubted(evaluate(bandit(0, 0, np.zeros(100)), policy="uniform"), "Every reward is 0")


def test_pairs_that_are_logged_once_still_have_noise():
    state = np.r_[np.arange(400), np.full(400, 400)]
    log = bandit(state, 0, np.random.default_rng(0).normal(size=800))
    low, high = evaluate(log, policy="uniform", start="uniform").interval
    assert (high - low) / 2 == pytest.approx(1.96 / 20, rel=0.15)


def test_the_interval_holds_a_value_that_the_resamples_miss():
    resamples = np.linspace(1, 2, 200)
    assert intervals.interval(5.0, resamples, intervals.Allowance()) == pytest.approx(
        (1.02, 5), 0.01
    )


def test_two_policies_share_their_resamples():
    log = bandit(0, np.arange(200) % 2, np.random.default_rng(0).normal(size=200))
    first, second, even = (
        evaluate(log, policy=policy).resamples for policy in ({0: 0}, {0: 1}, "uniform")
    )
    np.testing.assert_allclose(even, (first + second) / 2)
