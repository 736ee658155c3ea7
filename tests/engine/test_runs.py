"""What the engine does for every rule, and that no algorithm is taken for another."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import xarray as xr
from rules import Polyak

import jaxstab as js

KEY = jax.random.key(0)
STUDY, CHAIN = js.Stability(20, 30, 40), js.BoyanChain(degree=1)


class Stepped(js.FittedSARSA):
    """SARSA's own step, which as an override gets no tuned loop of SARSA's."""

    def step(self, state, row, count):
        return super().step(state, row, count)


@pytest.mark.slow
def test_sarsa_s_step_equals_its_tuned_loop_on_shared_draws(x64):
    rules = {"tuned": js.FittedSARSA(num_updates=100), "stepped": Stepped(num_updates=100)}
    rules |= {"td": js.TD(num_updates=100), "own": Polyak(rate=1, num_updates=100)}
    runs = js.sweep(STUDY, rules, CHAIN, seeds=3, over={"target_period": [1, 7], "radius": [2, 99]})
    assert runs["bellman_gap"].dims == ("algorithm", "target_period", "radius", "seed", "step")
    kernel, stepped, td, own = (runs.sel(algorithm=name, drop=True) for name in rules)
    xr.testing.assert_allclose(stepped, kernel, rtol=1e-8)
    assert (kernel["projected"].sel(radius=2) > 0).all() and td["projected"].isnull().all()
    gaps = ["parameter_gap", "bellman_gap", "true_error"]
    xr.testing.assert_allclose(td[gaps].sel(radius=99), kernel[gaps].sel(radius=99), rtol=1e-8)
    own, kernel = (x[gaps].sel(radius=99, target_period=1) for x in (own, kernel))
    xr.testing.assert_allclose(own, kernel, rtol=1e-8)


@pytest.mark.slow
def test_a_linear_rule_runs_in_lanes_and_gives_what_a_plain_loop_does():
    parts, over = (
        (STUDY, Polyak(num_updates=101), CHAIN),
        {"rate": [0.1, 1], "discount": [0.5, 0.9]},
    )
    tuned = js.sweep(*parts, seeds=3, over=over, mapping="map")
    assert tuned.attrs["backend"] == "lanes"
    plain = js.sweep(*parts, seeds=3, over=over, mapping="vmap")
    xr.testing.assert_allclose(tuned, plain, rtol=2e-3, atol=1e-5)


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="only older jax gets our own kernel")
@pytest.mark.parametrize(
    "steps",
    [
        pytest.param(["arithmetic", "layout", "scatter"], marks=pytest.mark.slow, id="some"),
        pytest.param([], marks=pytest.mark.study, id="all"),
    ],
)
def test_no_step_aborts_the_process(steps):
    command = [sys.executable, Path(__file__).parents[1] / "odd_steps.py", *steps]
    done = subprocess.run(command, capture_output=True, text=True, timeout=850)
    assert done.returncode == 0, done.stdout[-200:] + done.stderr[-2000:]


def rule(**methods):
    return type("Mine", (js.Iterative,), {"num_updates": 5} | methods)()


@pytest.mark.parametrize(
    ("methods", "sentence"),
    [
        ({"step": lambda self, w, row, count: w[:2]}, r"Mine\.step must return a state like"),
        ({"step": lambda self, w, row, count: (w, w)}, r"Mine\.step must return a state like"),
        ({"init": lambda self, w: (w, w)}, r"Mine\.weights\(init\(w\)\) must give one weight"),
        ({"step": lambda self, w, row, count: w * (w[1:] @ row.features)}, "shapes do not fit"),
        ({"step": lambda self, w, row, count: w if count else -w}, "in place of `if`"),
    ],
)
def test_a_wrong_rule_gets_a_sentence(methods, sentence):
    with pytest.raises(ValueError, match=sentence):
        js.fit(rule(**methods), reference.random_transitions(0), key=KEY)


@pytest.mark.parametrize(
    ("order", "cause"), [([0] * 4, r"shape \(5,\)"), ([0, 0, 0, 0, 12], "12"), ([0.5] * 5, "order")]
)
def test_a_wrong_order_is_refused(order, cause):
    with pytest.raises(ValueError, match=cause):
        js.fit(Polyak(num_updates=5), reference.random_transitions(0), order=order)


@pytest.mark.slow
def test_one_rule_decides_divergence_and_earlier_records_stay():
    rules = {"own": Polyak(0.01, 1), "sarsa": js.FittedSARSA(0.01, 1, projection="none")}
    with pytest.warns(RuntimeWarning, match="6 of 12 fits ended DIVERGED"):
        runs = js.sweep(
            js.Stability(), rules, js.Baird(), seeds=3, over={"num_updates": [500, 5000]}
        )
    assert runs["diverged_at"].dims == ("algorithm", "num_updates", "seed")
    short, long = (runs.sel(num_updates=steps, drop=True) for steps in (500, 5000))
    early = {"step": slice(500)}
    xr.testing.assert_allclose(long["true_error"].sel(early), short["true_error"].sel(early))
    assert short["diverged_at"].isnull().all()
    assert (long["true_error"].isnull() == (long["step"] >= long["diverged_at"])).all()
    np.testing.assert_array_equal(*long["diverged_at"])
    assert js.summarize(runs).loc["true_error", "failed"].tolist() == [0, 3, 0, 3]


@pytest.mark.slow
def test_nan_in_the_data_is_named():
    class Holed:
        def sample(self, key, num_samples):
            ones = jnp.ones((num_samples, 1))
            reward = jnp.log(jax.random.normal(key, (num_samples,)))
            return js.Transitions(ones, reward, jnp.zeros(num_samples), ones)

    rules = {"own": Polyak(num_updates=9), "lstd": js.LSTD()}
    with pytest.warns(RuntimeWarning, match="4 of 4 fits ended DIVERGED. The data hold NaN"):
        runs = js.sweep(STUDY, rules, Holed(), seeds=2)
    assert runs["bad_data"].all() and runs["diverged_at"].isnull().all()


@pytest.mark.slow
def test_a_subclass_with_its_own_solve_is_not_taken_for_its_base():
    class Halved(js.FittedSARSA):
        def solve(self, data, key, initial_weights):
            solution = super().solve(data, key, initial_weights)
            return dataclasses.replace(solution, weights=solution.weights / 2)

    rules = {"base": js.FittedSARSA(num_updates=40), "halved": Halved(num_updates=40)}
    base, halved = js.sweep(STUDY, rules, CHAIN, seeds=3)["parameter_gap"]
    np.testing.assert_allclose(halved, base / 2, rtol=1e-3)


def test_a_lookalike_gets_no_guarantee():
    class Lookalike(js.Iterative):
        target_period, radius, num_updates = 1, 3.0, 500

        def step_sizes(self):
            return np.full(500, 0.01)

    chain = js.ChainWalk(4, 0.5, features=js.OneHot())
    algorithms = js.FittedSARSA(0.01, 1, 500, 3), Stepped(0.01, 1, 500, 3), Lookalike()
    bounds = [js.bounds.parameter_gap(chain, a, num_samples=10_000) for a in algorithms]
    assert [bound.verdict == "inapplicable" for bound in bounds] == [False, True, True]


def test_a_ball_that_hides_a_blow_up_is_named():
    data = reference.random_transitions(0)
    wild, calm = (js.fit(js.FittedSARSA(step, 1, 200, 7), data, key=KEY) for step in (1e6, 0.01))
    assert wild.status == js.Status.OK and wild.projected == 1
    assert "projection onto radius 7 acted at the end of 100% of the epochs" in wild.message
    assert calm.projected == 0 and "projection" not in calm.message


@pytest.mark.slow
def test_metrics_and_kept_weights(x64):
    chain = js.ChainWalk(4, features=js.Polynomial(1))
    metrics = {name: name for name in ("msve", "msbe", "mspbe")}
    metrics["first"] = lambda run: run.weights[0] - run.twin_weights[0]
    study = js.Stability(20, 30, 40, metrics=metrics, keep_weights=True)
    runs = js.sweep(study, js.TDRC(num_updates=80), chain, seeds=2)
    assert runs["weights"].dims == ("seed", "step", "feature")
    np.testing.assert_allclose(runs["first"], (runs["weights"] - runs["twin_weights"])[..., 0])

    run, (p, r) = runs.isel(seed=1, step=0), reference.chain_walk(4, [2, 3])
    phi, p = np.column_stack([np.ones(4), np.linspace(-1, 1, 4)]), p.mean(1)
    values = phi @ run["weights"].values
    residual = r + 0.9 * p @ values - values
    errors = values - np.linalg.solve(np.eye(4) - 0.9 * p, r), residual
    errors += (phi @ np.linalg.lstsq(phi, residual)[0],)
    for name, error in zip(metrics, errors, strict=False):
        assert run[name].item() == pytest.approx(np.mean(error**2))
        assert jax.jit(getattr(chain, name))(run["weights"].values) == pytest.approx(
            run[name].item()
        )
    slope = jax.jit(jax.grad(chain.msve))(run["weights"].values)
    np.testing.assert_allclose(slope, phi.T @ errors[0] / 2)


@pytest.mark.slow
def test_a_rule_works_in_the_other_studies(x64):
    rules = {"own": Polyak(0.1, 1, 300), "sarsa": js.FittedSARSA(0.1, 1, 300, projection="none")}
    for study in js.BellmanResidual(50), js.PolicyIteration(50, 2):
        np.testing.assert_allclose(*js.sweep(study, rules, js.ChainWalk(4), seeds=2)["residual"])


@pytest.mark.parametrize("problem", [CHAIN, js.ChainWalk(4), js.Replacement()], ids=type)
def test_rules_on_double_samples_share_the_first_outcome(problem):
    single, double = problem.sample(KEY, 30), problem.sample_pairs(KEY, 30)
    np.testing.assert_allclose(single.reward, double.reward[:, 0], rtol=1e-6)
    np.testing.assert_allclose(single.next_features, double.next_features[:, 0], atol=1e-6)
