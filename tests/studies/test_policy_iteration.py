import jax
import jax.numpy as jnp
import numpy as np
import pytest
from optional import import_or_skip
from reference import chain_walk

import jaxstab as js
from jaxstab.problems.modeled import known_model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "action_values", "options"),
    [
        (js.BRM(), False, {}),
        (js.LSTD(), True, {"reuse_samples": True}),
        (js.BRM(), False, {"reuse_samples": True}),
        (js.BRM(), False, {"lookahead_samples": 64}),
        (js.FittedSARSA(num_updates=3000), False, {}),
    ],
    ids=["brm", "lspi-reused", "model-reused", "sampled", "sarsa"],
)
def test_the_four_state_chain_is_solved(algorithm, action_values, options):
    study, chain = (
        js.PolicyIteration(2000, 8, **options),
        js.ChainWalk(4, action_values=action_values),
    )
    runs = js.sweep(study, algorithm, chain, seeds=20)
    assert runs["suboptimality"].dims == ("seed", "iteration")
    assert (runs["policy"].sel(iteration=8) == [1, 1, 0, 0]).all()
    assert (runs["suboptimality"].sel(iteration=8) == 0).all()
    assert runs["converged"].all()
    # Every action ties at first, and the tie goes left.
    assert (runs["policy"].sel(iteration=1) == 0).all()
    p, reward = chain_walk(4, [2, 3])
    loss = [8.1, 9.1, 9.1, 8.1] - np.linalg.solve(np.eye(4) - 0.9 * p[:, 0], reward)
    np.testing.assert_allclose(runs["suboptimality"][:, 0], np.sqrt(np.mean(loss**2)), rtol=1e-5)
    if options.get("reuse_samples"):
        np.testing.assert_array_equal(runs["weights"][:, -1], runs["weights"][:, -2])
    else:
        assert (runs["weights"][:, -1] != runs["weights"][:, -2]).any("feature").all()


@pytest.mark.slow
def test_brm_on_action_values_cycles_on_four_states_as_it_does_with_exact_expectations():
    p, reward = chain_walk(4, [2, 3])
    phi = np.kron(np.eye(2)[None], np.vander(np.arange(4.0), 3)[:, None])
    policies = [np.zeros(4, int)]
    for _ in range(5):
        rows = phi - 0.9 * p @ phi[np.arange(4), policies[-1]]
        policies.append((phi @ np.linalg.lstsq(rows.reshape(8, 6), reward.repeat(2))[0]).argmax(1))
    chain = js.ChainWalk(4, action_values=True)
    runs = js.sweep(js.PolicyIteration(50_000, 6), js.BRM(), chain, seeds=1)
    np.testing.assert_array_equal(runs["policy"][0], policies)
    assert runs["cycle_length"] == 2


def unlimited(problem, key, states, *, double, **_):
    """Each state and action once, with its expected outcome: the limit of large n."""

    def data(policy):
        model = known_model(problem).model(policy(problem.grid()))
        outcome = model.reward, jnp.ones_like(model.reward), model.next_features
        if double:
            return js.DoubleSample(model.features, *(jnp.stack([x, x], 1) for x in outcome))
        return js.Transitions(model.features, *outcome)

    return data


@pytest.mark.slow
def test_fifty_states_with_unlimited_data(monkeypatch):
    monkeypatch.setattr("jaxstab.studies.policy_iteration.simulated", unlimited)

    def run(algorithm, **features):
        study, chain = js.PolicyIteration(1, 40), js.ChainWalk(50, action_values=True, **features)
        return js.sweep(study, algorithm, chain, seeds=1, dtype="float64").isel(
            seed=0, iteration=-1
        )

    chain = js.ChainWalk(50)
    q = chain.q_values(chain.optimal_policy())

    def wrong(result):
        return np.sum(q.max(1) - q[np.arange(50), result["policy"]] > 1e-4)

    assert wrong(run(js.LSTD())) == 0
    assert wrong(run(js.BRM())) == 10
    cycling = run(js.BRM(), features=js.Polynomial(4))
    assert (cycling["cycle_length"], cycling["converged"]) == (6, False)


@pytest.mark.optimized
@pytest.mark.parametrize("action_values", [True, False])
@pytest.mark.slow
def test_the_replacement_threshold_is_recovered(action_values):
    problem = js.Replacement(action_values=action_values)
    runs = js.sweep(js.PolicyIteration(5000, 8), js.BRM(), problem, seeds=21)
    thresholds = problem.threshold(runs["policy"].sel(iteration=8))
    assert np.median(thresholds) == pytest.approx(4.866497, abs=0.2)


@pytest.mark.slow
def test_a_fit_without_a_minimizer_keeps_the_policy():
    with pytest.warns(RuntimeWarning, match="INDEFINITE|SINGULAR"):
        runs = js.sweep(
            js.PolicyIteration(100, 5), js.BRM(), js.ChainWalk(action_values=True), seeds=10
        )
    kept, policy = runs["kept_policy"].values, runs["policy"].values
    assert kept[runs["status"] == js.Status.INDEFINITE].all() and not kept.all()
    np.testing.assert_array_equal(policy[:, 1:][kept[:, :-1]], policy[:, :-1][kept[:, :-1]])
    assert np.isnan(runs["weights"].values[kept]).all()
    assert not runs["converged"].values[kept[:, -1]].any()


@pytest.mark.slow
def test_a_users_own_simulator():
    class Threshold(js.GenerativeModel):
        """Action 1 earns x - level and action 0 nothing."""

        level: float = 0.5

        def action_count(self):
            return 2

        def sample_states(self, key, num_samples):
            return jax.random.uniform(key, (num_samples,))

        def step(self, key, states, actions):
            following = self.sample_states(key, len(states))
            return actions * (states - self.level), jnp.full(len(states), 0.5), following

        def state_features(self, states):
            return jnp.stack([jnp.ones_like(states), states], 1)

        def grid(self):
            return jnp.array([0.1, 0.5, 0.9])

    over = {"level": [0.3, 0.7]}
    runs = js.sweep(js.PolicyIteration(3000, 3), js.LSTD(), Threshold(), seeds=1, over=over)
    assert runs["policy"].sel(seed=0, iteration=3).values.tolist() == [[0, 1, 1], [0, 0, 1]]
    assert "suboptimality" not in runs


@pytest.mark.slow
def test_a_gymnasium_table_can_be_swept_and_an_endless_policy_is_infinitely_bad():
    env = import_or_skip("gymnasium").make("CliffWalking-v1")
    mdp = js.FiniteMDP.from_gymnasium(env, discount=0.9)
    over = {"discount": [0.9, 1.0]}
    with pytest.warns(RuntimeWarning, match="SINGULAR"):
        runs = js.sweep(js.PolicyIteration(5000, 20), js.LSTD(), mdp, seeds=1, over=over)
    assert runs["suboptimality"].sel(discount=0.9, iteration=20) == 0
    assert np.isinf(runs["suboptimality"].sel(discount=1, iteration=1))
