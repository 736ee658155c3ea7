"""Intervals, held-out errors, SARSA's stability and the warnings."""

import importlib.util
from pathlib import Path

import jax
import logs_reference as ref
import numpy as np
import pandas as pd
import pytest

import jaxstab as js
from jaxstab.numerics import keys
from jaxstab.ope.estimators import convergence, lstd

MDP = ref.random_mdp(0)
POLICY = np.tile([0.7, 0.3], (6, 1))


def warns(result, words):
    return any(words in sentence for sentence in result.warnings)


@pytest.mark.parametrize("algorithm", [js.LSTD(), js.BRM()])
def test_interval_of_a_mean_is_the_textbook_one(algorithm):
    reward = np.random.default_rng(0).normal(size=400)
    log = {"s": np.zeros(400), "a": np.zeros(400), "r": reward, "done": np.ones(400)}
    result = js.evaluate(log, discount=1, policy="logged", algorithm=algorithm, num_resamples=1000)
    error = reward.std() / 20
    expected = reward.mean() + np.array([-1.96, 1.96]) * error
    # The Monte Carlo error of each end is 0.085 standard errors.
    np.testing.assert_allclose(result.interval, expected, atol=0.3 * error)


def test_rows_of_an_episode_are_resampled_together():
    """Each episode repeats one reward ten times, so its rows say no more than one would."""
    reward = np.repeat(np.random.default_rng(1).normal(size=100), 10)
    log = pd.DataFrame({"s": 0, "a": 0, "r": reward, "sp": 0})
    by_row, by_episode = (
        np.std(js.evaluate(x, discount=0, policy="uniform").resamples)
        for x in (log, log.assign(episode=np.arange(1000) // 10))
    )
    assert by_episode / by_row == pytest.approx(10**0.5, rel=0.25)


def test_linearized_bootstrap_tracks_the_refitted_one(monkeypatch):
    log = ref.simulate(MDP, 300, seed=0)
    options = {"discount": 0.9, "policy": "uniform", "features": js.Polynomial(2)}
    refitted = js.evaluate(log, **options)
    monkeypatch.setattr(lstd, "_MAX_REFIT_COST", 0)
    linearized = js.evaluate(log, **options)
    assert "linearized" in repr(linearized) and "linearized" not in repr(refitted)
    assert np.std(linearized.resamples - refitted.resamples) < 0.15 * np.std(refitted.resamples)


def test_held_out_error_is_split_by_episode():
    """Each state belongs to one episode, so a split by row would see no unseen pair."""
    episode = np.arange(200) // 20
    log = {"episode": episode, "s": episode, "sp": episode, "a": 0 * episode, "r": episode}
    result = js.evaluate(log, discount=0.5, policy="logged", empty_slots="none")
    assert result.diagnostics["held_out_unseen"] == 1


def test_bellman_errors_are_the_noise_of_the_rewards():
    reward = np.random.default_rng(2).normal(scale=2, size=5000)
    log = {"s": np.arange(5000) % 3, "a": np.zeros(5000), "r": reward, "done": np.ones(5000)}
    found = js.evaluate(log, discount=0.9, policy="logged", num_resamples=40).diagnostics
    assert found["training_error"] == pytest.approx(4, rel=0.1)
    assert found["held_out_error"] == pytest.approx(4, rel=0.2)
    assert found["condition_number"] == 1


def test_two_states_exceed_what_rewards_allow():
    """Scherrer's example, whose LSTD weight is -4.25 at a discount of 0.9."""
    log = {"s": [1, 2], "a": [0, 0], "r": [0.3, 0.7], "sp": [2, 2]}
    result = js.evaluate(log, discount=0.9, policy="uniform", features=lambda x: x)
    assert result.value == pytest.approx(-4.25 * 1.5)
    assert warns(result, "exceeds the r_max/(1 - gamma) = 7")
    singular = js.evaluate(log, discount=5 / 6, policy="uniform", features=lambda x: x)
    assert singular.status is js.Status.SINGULAR


def test_one_outlier_leads_the_list():
    log = ref.simulate(MDP, 60, seed=3)
    log.loc[17, "reward"] = 500
    assert js.evaluate(log, discount=0.9, policy=POLICY).influential[0]["transition"] == 17


@pytest.mark.slow
def test_baird_gets_its_radius_and_a_stable_period():
    codes = np.zeros((7, 8))
    codes[:6, :6], codes[:6, 7], codes[6, 6:] = 2 * np.eye(6), 1, (1, 2)
    log = {"s": codes, "a": np.zeros(7), "r": np.ones(7), "sp": codes[[6] * 7]}
    options = {"discount": 0.99, "policy": "uniform", "features": lambda x: x, "num_resamples": 40}
    result = js.evaluate(log, algorithm=js.FittedSARSA(0.01, 10), **options)
    assert result.diagnostics["spectral_radius"] == pytest.approx(1.018918, abs=1e-6)
    assert result.diagnostics["stable_settings"] == pytest.approx(
        {"step_size": 0.01, "target_period": 100, "spectral_radius": 0.979797}, abs=1e-6
    )
    assert warns(result, "a target period of 100 with a step size of 0.01 would be stable")
    assert warns(result, "edge of the radius")
    free = js.evaluate(log, algorithm=js.FittedSARSA(0.01, 10, 50_000, np.inf), **options)
    assert free.status is js.Status.DIVERGED and np.isnan(free.value)


@pytest.mark.parametrize("dense_pairs", [500, 0])
def test_sarsa_on_a_table(monkeypatch, dense_pairs):
    monkeypatch.setattr(convergence, "_DENSE_PAIRS", dense_pairs)
    log = ref.simulate(MDP, 20, seed=4)
    algorithm = js.FittedSARSA(step_size=0.1, target_period=5, num_updates=60)
    result = js.evaluate(log, discount=0.9, policy="logged", algorithm=algorithm, num_resamples=40)
    phi, _, gammas, psi, _ = ref.one_hot(log, "logged", 0.9, [0])
    gram, matrix = phi.T @ phi / len(log), phi.T @ (phi - gammas[:, None] * psi) / len(log)
    unit = np.eye(len(gram))
    gain = 0.1 * sum(np.linalg.matrix_power(unit - 0.1 * gram, j) for j in range(5))
    expected = np.abs(np.linalg.eigvals(unit - gain @ matrix)).max()
    assert result.diagnostics["spectral_radius"] == pytest.approx(expected, abs=1e-7)
    assert warns(result, "has not reached its fixed point")


@pytest.mark.slow
def test_sarsa_influence_is_a_run_on_the_log_without_the_row():
    log = ref.simulate(MDP, 20, seed=4)
    algorithm = js.FittedSARSA(step_size=0.1, target_period=5, num_updates=500)
    result = js.evaluate(log, discount=0.9, policy="logged", algorithm=algorithm, num_resamples=40)
    assert np.isfinite(result.influence).sum() == 32
    shared = np.asarray(keys.indices(jax.random.key(0), 500, len(log)))
    for top in result.influential[:3]:
        row = top["transition"]
        phi, reward, gammas, psi, start = ref.one_hot(
            log.drop(row), "logged", 0.9, ref.first_states(log)
        )
        weights = np.zeros(len(start))
        for epoch in shared.reshape(-1, 5):
            target, made = weights.copy(), epoch[epoch != row]
            for i in made - (made > row):
                weights -= (
                    0.1 * phi[i] * (phi[i] @ weights - reward[i] - gammas[i] * psi[i] @ target)
                )
        assert top["change"] == pytest.approx(start @ weights - result.value, abs=1e-10)


@pytest.mark.study
@pytest.mark.parametrize(
    "options",
    [{}, {"algorithm": js.BRM()}, {"features": js.Polynomial(5)}],
    ids=["lstd", "brm", "polynomial"],
)
def test_interval_coverage(options):
    truth, covered = ref.true_value(MDP, POLICY, 0.9), []
    for seed in range(400):
        log = ref.simulate(MDP, 100, seed)
        result = js.evaluate(log, discount=0.9, policy=lambda s: POLICY[0], seed=seed, **options)
        covered.append(result.interval[0] <= truth <= result.interval[1])
    print(f"Covered {sum(covered)} of {len(covered)}.")
    assert 0.90 <= np.mean(covered) <= 0.98


@pytest.fixture(scope="module")
def model():
    package = importlib.util.find_spec("icu_sepsis")
    if package is None:
        pytest.skip("icu-sepsis is not installed")
    return dict(np.load(Path(package.origin).parent / "envs" / "assets" / "dynamics.npz"))


def sepsis_log(model, episodes, seed):
    random = np.random.default_rng(seed)
    policy, moves = model["expert_policy"].cumsum(1), model["tx_mat"].cumsum(2)

    def draw(cumulative):
        return (random.random(len(cumulative))[:, None] * cumulative[:, -1:] >= cumulative).sum(1)

    episode, parts = np.arange(episodes), []
    state = random.choice(716, episodes, p=model["d_0"])
    while len(episode):
        action = draw(policy[state])
        following = draw(moves[state, action])
        done = following >= 713
        step = {"episode": episode, "s": state, "a": action, "sp": following, "done": done}
        parts.append(pd.DataFrame(step | {"r": following == 714}))
        episode, state = episode[~done], following[~done]
    return pd.concat(parts, ignore_index=True)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(i, marks=pytest.mark.study) for i in range(1, 10))]
)
def test_icu_sepsis_expert(model, seed):
    log = sepsis_log(model, 20_000, seed)
    result = js.evaluate(log, discount=1, policy=model["expert_policy"], num_resamples=40)
    print(f"Estimated {result.value:.4f}.")
    assert result.value == pytest.approx(0.78184489, abs=0.01)


def test_icu_sepsis_takes_deterministic_policies(model):
    log, loops = sepsis_log(model, 3000, 0), 0
    for policy in [
        model["expert_policy"].argmax(1),
        *np.arange(0, 25, 5).repeat(716).reshape(5, -1),
    ]:
        result = js.evaluate(log, discount=1, policy=policy, num_resamples=40)
        assert 0 <= result.value <= 1
        loops += result.diagnostics["endless_share"] > 0
    assert loops
