"""Importance sampling, against a plain loop."""

import logs_reference as ref
import numpy as np
import pandas as pd
import pytest

import jaxstab as js

POLICY = np.random.default_rng(0).dirichlet(np.ones(2), 6)
POLICY[3] = [0, 1]
LOG = ref.simulate(ref.random_mdp(0), 200, seed=1).assign(propensity=0.5)


def evaluate(log, **options):
    return js.evaluate(log, **{"discount": 1, "num_resamples": 40} | options)


def by_loop(log, discount, horizon):
    episodes = [list(rows.itertuples()) for _, rows in log.groupby("episode")]
    products, total = np.ones(len(episodes)), 0.0
    for step in range(min(horizon, max(map(len, episodes)))):
        rewards = np.zeros(len(episodes))
        for i, rows in enumerate(episodes):
            if step < len(rows):
                row = rows[step]
                products[i] *= POLICY[row.state, row.action] / row.propensity
                rewards[i] = row.reward
        total += discount**step * products @ rewards / products.sum()
    return total, products.sum() ** 2 / (products @ products)


def test_by_hand():
    log = {"s": [0, 1, 2], "a": [0, 0, 0], "r": [1, 0, 4], "done": [1, 0, 1]}
    log["propensity"] = [0.5, 1, 1 / 3]
    result = evaluate(log, discount=0.5, policy=[[1, 0], [0.5, 0.5], [1, 0]])
    assert result.estimates["importance"].value == pytest.approx(0.8 + 6 / 7)
    assert result.estimates["importance"].effective_sample_size == pytest.approx(49 / 25)


@pytest.mark.parametrize("horizon", [None, 3])
@pytest.mark.parametrize("features", [None, js.Polynomial(5)], ids=["table", "numeric"])
def test_against_a_loop(horizon, features):
    options = {"discount": 0.9, "horizon": horizon, "features": features}
    result = evaluate(LOG, policy=lambda s: POLICY[int(np.ravel(s)[0])], **options)
    found = result.estimates["importance"]
    assert (found.value, found.effective_sample_size) == pytest.approx(
        by_loop(LOG, 0.9, horizon or 999)
    )
    assert found.interval[0] < result.value < found.interval[1] and result.reliable


def test_long_episodes_do_not_overflow():
    """Each ratio is 10, so the products pass 1e2000."""
    episode = np.arange(6000) // 2000
    log = pd.DataFrame({"episode": episode, "s": 0, "a": 0, "r": episode, "propensity": 0.1})
    found = evaluate(log.assign(done=np.arange(6000) % 2000 == 1999), policy="uniform")
    assert found.estimates["importance"].value == pytest.approx(2000)
    assert found.estimates["importance"].effective_sample_size == pytest.approx(3)


def test_no_value_once_every_episode_has_strayed():
    log = pd.DataFrame({"s": 0, "a": [0, 1] * 40, "r": 1, "done": [0, 1] * 40, "propensity": 0.5})
    result = evaluate(log, discount=0.5, policy={0: 0})
    assert result.to_dict()["estimates"]["importance"] == {
        "value": None,
        "interval": [None, None],
        "effective_sample_size": 0,
    }
    assert "no episode follows the policy" in " ".join(result.warnings)


def test_a_hidden_cause_is_a_doubt():
    log = pd.read_csv(ref.CASES / "propensity.csv")
    result = evaluate(log, policy=lambda s: [0, 1])
    assert result.estimates["importance"].value == pytest.approx(0.5)
    assert ref.doubted(result, "Propensities differ within a state")
    larger = evaluate(pd.concat([log] * 5, ignore_index=True), policy=lambda s: [0, 1])
    assert ref.doubted(larger, "Importance sampling gives 0.5")


def test_time_limits_are_said_to_change_the_question():
    result = evaluate(ref.limited(LOG.assign(reward=1), 3), discount=0.9, policy="uniform")
    assert result.reliable and "past the time limit" in " ".join(result.warnings)


def robust_by_loop(log, discount):
    """Thomas and Brunskill's sum, with a dense Q from the episodes outside each one's fold."""
    tables = []
    for fold in range(5):
        phi, reward, gammas, psi, _ = ref.one_hot(
            log[log.episode % 5 != fold], POLICY, discount, [0]
        )
        q = np.linalg.solve(phi.T @ (phi - gammas[:, None] * psi), phi.T @ reward)
        tables.append(q.reshape(6, 2))
    episodes = [list(rows.itertuples()) for _, rows in log.groupby("episode")]
    products, total = np.ones(len(episodes)), 0.0
    for step in range(max(map(len, episodes))):
        before, (rewards, q, v) = products / products.sum(), np.zeros((3, len(episodes)))
        for i, rows in enumerate(episodes):
            for row in rows[step : step + 1]:
                products[i] *= POLICY[row.state, row.action] / row.propensity
                own = tables[i % 5][row.state]
                rewards[i], q[i], v[i] = row.reward, own[row.action], own @ POLICY[row.state]
        total += discount**step * (products @ (rewards - q) / products.sum() + before @ v)
    return total


@pytest.mark.parametrize("features", [None, js.Polynomial(5)], ids=["table", "numeric"])
def test_doubly_robust_against_a_loop(features):
    result = evaluate(
        LOG, discount=0.9, policy=lambda s: POLICY[int(np.ravel(s)[0])], features=features
    )
    assert result.estimates["doubly_robust"].value == pytest.approx(robust_by_loop(LOG, 0.9))


@pytest.mark.slow
@pytest.mark.parametrize("horizon", [None, 3])
@pytest.mark.parametrize("wrong", ["model", "propensities"])
def test_doubly_robust_is_right_if_either_part_is(wrong, horizon):
    mdp = ref.random_mdp(0, stop=0.4)
    log, policy = ref.simulate(mdp, 20_000, seed=2), 0.25 + 0.5 * np.eye(2)[mdp[1].argmax(1)]
    log["propensity"] = 0.5 if wrong == "model" else np.where(log.action, 0.35, 0.65)
    features = js.Polynomial(0) if wrong == "model" else None
    options = {"discount": 0.9, "horizon": horizon, "features": features}
    result = evaluate(log, policy=lambda s: policy[int(np.ravel(s)[0])], **options)
    truth, robust = (
        ref.finite_value(mdp, policy, 0.9, horizon or 200),
        result.estimates["doubly_robust"],
    )
    misled = result.estimates["fitted" if wrong == "model" else "importance"]
    assert abs(robust.value - truth) < 0.05 < 0.1 < abs(misled.value - truth)
    assert ref.doubted(result, "does not meet")


def test_doubly_robust_goes_on_past_a_time_limit():
    log = ref.limited(LOG, 3)
    result = evaluate(log.assign(reward=1 - 0.9 * ~log.done), discount=0.9, policy=POLICY)
    assert result.estimates["doubly_robust"].value == pytest.approx(1)
    assert result.estimates["importance"].value < 0.7


@pytest.mark.parametrize("bad", [0, 1.5, -0.2, np.nan])
def test_a_propensity_that_is_no_probability_names_its_line(bad, tmp_path):
    LOG.assign(propensity=LOG.propensity.mask(LOG.index == 7, bad)).to_csv(
        tmp_path / "log.csv", index=False
    )
    with pytest.raises(ValueError, match="line 9"):
        evaluate(tmp_path / "log.csv", policy="uniform")


def test_the_interval_allows_for_episodes_that_are_too_rare_to_be_logged():
    """The policy takes action 1, which in state 1 is all but never logged, and may not pay."""
    state, action = np.arange(800) % 2, (np.arange(800) % 4 == 0) * 1
    propensity = np.where(state, 1 - 1e-6, 0.5)
    log = pd.DataFrame({"s": state, "a": action, "r": action, "done": 1, "propensity": propensity})
    found = evaluate(log, policy={0: 1, 1: 1}).estimates["importance"]
    assert found.value == 1 and found.effective_sample_size == pytest.approx(200)
    assert found.interval[0] == pytest.approx(0.5, abs=0.07)
