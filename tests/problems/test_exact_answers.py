import importlib.util
from pathlib import Path

import numpy as np
import pytest
from optional import import_or_skip
from reference import chain_walk

import jaxstab as js


def test_boyan_values_and_density_ratios():
    np.testing.assert_allclose(js.BoyanChain().q_values()[0], [-24.08970962, -22.23588191], 1e-9)
    ratios = [js.BoyanChain(undersampling=u).rho_max() for u in (1, 0.3, 0.1, 0.03, 0)]
    np.testing.assert_allclose(ratios, [1, 2.517, 6.853, 22.03, np.inf], rtol=3e-4)


@pytest.mark.slow
def test_noiseless_boyan_is_linear_in_its_code():
    chain = js.BoyanChain(discount=1, state_noise=0, features=lambda x: x, action_values=False)
    assert chain.msve([-24, -16, -8, 0]) == pytest.approx(0, abs=1e-20)
    assert chain.msbe([-24, -16, -8, 0]) == pytest.approx(0, abs=1e-20)


@pytest.mark.parametrize(
    ("size", "marked", "known", "right"),
    [
        (4, [2, 3], {1: 8.1, 2: 9.1, 3: 9.1, 4: 8.1}, [1, 2]),
        (20, [1, 20], {1: 9.022624}, range(11, 21)),
        (50, [10, 41], {1: 1.533288, 10: 4.80019}, [*range(1, 10), *range(26, 42)]),
    ],
)
def test_chain_walks(size, marked, known, right):
    p, reward = chain_walk(size, marked)
    best = np.zeros(size)
    for _ in range(400):
        best = reward + 0.9 * (p @ best).max(1)
    chain = js.ChainWalk(num_states=size)
    values = chain.state_values(chain.optimal_policy())
    np.testing.assert_allclose(values, best, rtol=1e-12)
    np.testing.assert_allclose(values[np.array(list(known)) - 1], list(known.values()), atol=1e-6)
    published = np.eye(2)[np.isin(np.arange(1, size + 1), right).astype(int)]
    np.testing.assert_allclose(chain.state_values(published), best, atol=1e-5)


def test_replacement_against_its_closed_form():
    problem, wear, threshold = js.Replacement(), np.linspace(0, 10, 201), 4.866497
    below = -10 * wear + 30 * (np.exp(0.2 * (wear - threshold)) - 1)
    exact = np.where(wear < threshold, below, -10 * threshold)
    assert exact[0] == pytest.approx(-18.664969, abs=1e-5)
    policy = problem.optimal_policy()
    np.testing.assert_allclose(problem.state_values(policy), exact, atol=0.01)
    assert problem.threshold(policy.argmax(1)) == pytest.approx(threshold, abs=0.025)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "optimal", "uniform"),
    [("FrozenLake-v1", 0.54202593, 0.01235614), ("CliffWalking-v1", -12.24789770, -1072.236027)],
)
def test_gymnasium_tables(name, optimal, uniform):
    env = import_or_skip("gymnasium").make(name)
    mdp = js.FiniteMDP.from_gymnasium(env, discount=0.99)
    policy = np.full((env.observation_space.n, 4), 0.25)
    assert mdp.optimal_value() == pytest.approx(optimal, abs=1e-8)
    assert mdp.policy_value(policy) == pytest.approx(uniform, abs=1e-8, rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "optimal"), [("FrozenLake-v1", 14 / 17), ("CliffWalking-v1", -13)]
)
def test_no_discount_when_episodes_end(name, optimal):
    mdp = js.FiniteMDP.from_gymnasium(import_or_skip("gymnasium").make(name), discount=1)
    assert mdp.optimal_value() == pytest.approx(optimal, rel=1e-10)


@pytest.mark.slow
def test_icu_sepsis():
    package = importlib.util.find_spec("icu_sepsis")
    if package is None:
        pytest.skip("needs the icu-sepsis package")
    tables = np.load(Path(package.origin).parent / "envs/assets/dynamics.npz")
    ends = np.isin(np.arange(716), [713, 714])
    mdp = js.FiniteMDP(tables["tx_mat"], tables["r_mat"], 1, terminal=ends, start=tables["d_0"])
    values = mdp.policy_value(), mdp.policy_value(tables["expert_policy"]), mdp.optimal_value()
    np.testing.assert_allclose(values, [0.78007090, 0.78184489, 0.87514170], atol=1e-8)


@pytest.mark.slow
def test_errors_and_visits_of_a_random_mdp():
    random = np.random.default_rng(0)
    p, r = random.dirichlet(np.ones(6), (6, 3)), random.normal(size=(6, 3))
    policy, (mu, start) = random.dirichlet(np.ones(3), 6), random.dirichlet(np.ones(6), 2)
    phi, w = random.normal(size=(6, 2)), random.normal(size=2)
    given = {"start": start, "target_policy": policy, "sampling": mu, "features": phi}
    mdp = js.FiniteMDP(p, r, 0.8, action_values=False, **given)

    chain, reward = np.einsum("sa,sat->st", policy, p), (policy * r).sum(1)
    powers = sum(np.linalg.matrix_power(0.8 * chain, t) for t in range(200))
    error = phi @ w - reward - 0.8 * chain @ phi @ w
    projector = phi @ np.linalg.inv(phi.T * mu @ phi) @ phi.T * mu
    np.testing.assert_allclose(mdp.q_values(), r + 0.8 * p @ powers @ reward, rtol=1e-12)
    np.testing.assert_allclose(mdp.visit_distribution(), 0.2 * start @ powers, rtol=1e-12)
    assert mdp.msve(w) == pytest.approx(mu @ (phi @ w - powers @ reward) ** 2, rel=1e-12)
    assert mdp.msbe(w) == pytest.approx(mu @ error**2, rel=1e-12)
    assert mdp.mspbe(w) == pytest.approx(mu @ (projector @ error) ** 2, rel=1e-10)
    assert mdp.rho_max() == pytest.approx(np.max(0.2 * start @ powers / mu), rel=1e-12)


def test_garnets_have_their_branching_and_differ_by_instance():
    kernel = np.asarray(js.Garnet(num_states=9, branching=4, discount=0.5)._dynamics().kernel())
    assert ((kernel > 0).sum(-1) == 4).all()
    np.testing.assert_allclose(kernel.sum(-1), 0.5, rtol=1e-6)
    assert js.Garnet().policy_value() == js.Garnet().policy_value()
    assert js.Garnet().policy_value() != js.Garnet(instance=1).policy_value()


def test_exact_answers_follow_an_overridden_policy():
    class Rightward(js.ChainWalk):
        def action_probabilities(self, states):
            return np.tile([0.0, 1.0], (len(states), 1))

    p, reward = chain_walk(4, [2, 3])
    expected = np.linalg.solve(np.eye(4) - 0.9 * p[:, 1], reward)
    np.testing.assert_allclose(Rightward(4).state_values(), expected)
