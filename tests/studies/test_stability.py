import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import algorithm_1, td_errors

import jaxstab as js
from jaxstab.numerics import keys

GAPS = ["parameter_gap", "bellman_gap", "true_error_gap", "generalization_gap"]
SMALL = js.Stability(20, 30, 50), js.FittedSARSA(num_updates=120), js.BoyanChain(degree=2)


@pytest.mark.slow
@pytest.mark.parametrize("mapping", ["map", pytest.param("vmap", marks=pytest.mark.slow)])
def test_every_variable_against_a_plain_loop(x64, mapping):
    over = {"target_period": [1, 7], "undersampling": [1, 0.1], "radius": [3, 100]}
    runs = js.sweep(*SMALL, seeds=3, root_seed=5, over=over, mapping=mapping)
    key = keys.seed_key(5, 2)
    for period, undersampling, radius in [(1, 0.1, 3), (7, 1, 3), (7, 0.1, 100)]:
        chain = js.BoyanChain(undersampling, degree=2)
        drawn = jax.device_get(chain.sample(keys.stream(key, "data"), 21))
        held_out = js.BoyanChain(degree=2).sample_target(keys.stream(key, "held out"), 30)
        order = np.asarray(keys.indices(keys.stream(key, "order"), 120, 20))
        changed = keys.indices(keys.stream(key, "changed row"), 1, 20).item()
        run = runs.sel(target_period=period, undersampling=undersampling, radius=radius, seed=2)
        assert run["step"].values.tolist() == [50, 100, 120]
        for step in (50, 100, 120):
            twins = order[:step], np.where(order == changed, 20, order)[:step]
            w, other = (algorithm_1(drawn, draws, period, 0.05, radius) for draws in twins)
            features = np.kron(np.eye(2)[None], chain.state_features(jnp.arange(12))[:, None])
            errors = [np.linalg.norm(features @ x - chain.q_values()[:12]) for x in (w, other)]
            loss, other_loss = td_errors(held_out, w) ** 2, td_errors(held_out, other) ** 2
            expected = {
                "parameter_gap": np.linalg.norm(w - other),
                "prediction_gap": np.mean(abs(np.asarray(held_out.features) @ (w - other))),
                "bellman_gap": np.mean(abs(loss - other_loss)),
                "true_error": errors[0],
                "true_error_gap": abs(errors[0] - errors[1]),
                "generalization_gap": loss.mean() - np.mean(td_errors(drawn, w)[:20] ** 2),
            }
            assert {name: run[name].sel(step=step).item() for name in expected} == pytest.approx(
                expected
            )


@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize(("mapping", "updates"), [("map", 300), ("map", 1500), ("vmap", 300)])
def test_an_unchanged_twin_has_a_gap_of_exactly_zero(mapping, updates):
    """The longer run is on coefficients, and its ten lanes part one pair of twins."""
    parts = js.Stability(changed="none"), js.FittedSARSA(num_updates=updates), js.BoyanChain()
    runs = js.sweep(*parts, seeds=3, over={"target_period": [1, 3, 10, 30, 100]}, mapping=mapping)
    assert all((runs[name] == 0).all() for name in GAPS[:3])
    assert (runs["true_error"] > 0).all()


@pytest.mark.slow
def test_baird_diverges_at_a_period_of_50_and_converges_at_100():
    parts = (
        js.Stability(7000, 10, 50_000),
        js.FittedSARSA(0.01, 1, 200_000, projection="none"),
        js.Baird(),
    )
    with pytest.warns(RuntimeWarning, match="8 of 12 fits ended DIVERGED"):
        runs = js.sweep(*parts, seeds=4, over={"target_period": [1, 50, 100]})
    assert runs["parameter_gap"].sel(target_period=[1, 50], step=200_000).isnull().all()
    assert (runs["true_error"].sel(target_period=100, step=200_000) < 1e-2).all()
    assert js.summarize(runs).loc["true_error", "failed"].tolist() == [4, 4, 0]


@pytest.mark.slow
def test_baird_overflows_float32_without_a_target_network():
    problem, key = js.Baird(), jax.random.key(0)
    algorithm = js.FittedSARSA(0.01, 1, 50_000, projection="none")
    data, start = problem.sample(key, 7000), problem.initial_weights()
    assert not np.isfinite(js.fit(algorithm, data, key=key, initial_weights=start).weights).all()
    for solver in (js.LSTD(), js.BRM()):
        solution = js.fit(solver, problem.sample_pairs(key, 7000))
        assert (solution.status, solution.rank) == (js.Status.SINGULAR, 7)
        np.testing.assert_array_equal(solution.weights, 0)


@pytest.mark.parametrize("algorithm", [js.LSTD(), js.BRM()], ids=str)
@pytest.mark.slow
def test_closed_form_gaps_fall_as_one_over_n(algorithm):
    over = {"num_samples": [500, 5000]}
    runs = js.sweep(js.Stability(), algorithm, js.ChainWalk(4), seeds=200, over=over)
    small, large = runs["parameter_gap"].sel(step=0).mean("seed").values
    assert small / large == pytest.approx(10, rel=0.35)


@pytest.mark.slow
def test_a_users_own_problem_needs_only_sample():
    @dataclasses.dataclass
    class Bandit:
        noise: float = 1.0

        def sample(self, key, num_samples):
            reward = self.noise * jax.random.normal(key, (num_samples,))
            ones = jnp.ones((num_samples, 1))
            return js.Transitions(ones, reward, jnp.zeros(num_samples), ones)

    runs = js.sweep(js.Stability(10), js.LSTD(), Bandit(), seeds=2000, over={"noise": [1, 2]})
    # The fit is the mean reward, so the gap is |r - r'| / n, and overfitting is 2 noise^2 / n.
    means = runs.sel(step=0).mean("seed")
    np.testing.assert_allclose(means["parameter_gap"], np.array([1, 2]) / 5 / np.pi**0.5, rtol=0.06)
    np.testing.assert_allclose(means["generalization_gap"], [0.2, 0.8], rtol=0.2)
    assert "true_error" not in runs


# Means over 8,000 seeds, and their standard errors, from an independent implementation.
TABLE = {
    (1, 1): [(1.103, 0.008), (0.288, 0.003), (0.465, 0.007), (1.607, 0.009)],
    (100, 1): [(1.077, 0.008), (0.286, 0.003), (0.437, 0.007), (1.598, 0.010)],
    (1000, 1): [(0.725, 0.005), (0.245, 0.002), (0.231, 0.003), (0.888, 0.009)],
    (1, 0.1): [(0.946, 0.010), (0.435, 0.011), (0.452, 0.015), (5.355, 0.041)],
    (1, 0.03): [(0.852, 0.009), (0.514, 0.010), (0.374, 0.011), (10.13, 0.05)],
}


@pytest.mark.optimized
@pytest.mark.parametrize(
    "seeds",
    [pytest.param(500, marks=pytest.mark.slow), pytest.param(8000, marks=pytest.mark.study)],
)
def test_the_default_experiment_matches_the_reference_table(seeds):
    over = {"target_period": [1, 100, 1000], "undersampling": [1, 0.1, 0.03]}
    runs = js.sweep(js.Stability(), js.FittedSARSA(), js.BoyanChain(), seeds=seeds, over=over)
    summary = js.summarize(runs)
    for point, row in TABLE.items():
        for name, (mean, error) in zip(GAPS, row, strict=True):
            measured = summary.loc[(name, *point), "mean"]
            assert measured == pytest.approx(mean, abs=4 * error * np.sqrt(1 + 8000 / seeds))
    verdicts = js.findings(runs)["verdict"]
    assert verdicts["gaps grow with T"].tolist() == ["holds"] + ["does not hold"] * 3
    assert verdicts["larger K, larger gaps", "parameter_gap"] == "does not hold"
    assert verdicts["more off-policy, larger gaps", "generalization_gap"] == "holds"


@pytest.mark.study
def test_changing_a_target_transition_makes_off_policy_gaps_larger():
    parts = js.Stability(changed="target"), js.FittedSARSA(), js.BoyanChain()
    runs = js.sweep(*parts, seeds=4000, over={"undersampling": [1, 0.03]})
    means = runs.sel(step=5000).mean("seed")
    ratios = [(means[name][1] / means[name][0]).item() for name in GAPS[:3]]
    assert ratios == pytest.approx([2.2, 9, 5], rel=0.2)
