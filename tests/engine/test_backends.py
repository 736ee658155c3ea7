"""Every back end equals the scan, which runs a rule's readable definition.

If you have edited Algorithm 1 and a test here fails, the tuned loops in engine/backends still
compute the old algorithm.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
import xarray as xr
from engine_runs import submitted
from rules import Polyak

import jaxstab as js
from jaxstab.engine.backends import coefficients
from jaxstab.engine.backends.choice import BACKENDS
from jaxstab.engine.edits import Edit
from jaxstab.models import get_model_for_data
from jaxstab.numerics.context import Tuning, tuned
from jaxstab.numerics.linear import Factored

KEY = jax.random.key(0)
NARROW, WIDE, SEEN = (
    ref.random_transitions(3),
    ref.random_transitions(3, d=30),
    ref.random_experience(0, 12),
)
BLOCKS = [
    Factored(x, np.arange(12)[:, None] % k, np.ones((12, 1)), 3)
    for x, k in [(NARROW.features, 3), (NARROW.next_features, 2)]
]
FACTORED = dataclasses.replace(NARROW, features=BLOCKS[0], next_features=BLOCKS[1])
SARSA = js.FittedSARSA(0.9, num_updates=40, radius=0.4, decay="inverse")
NETWORK = js.TD(0.05, 1, 0.5, 40, 0.1, 2, optax.adam, js.MLP((3,)))
# A back end, a rule, its rows, and whether episodes are removed.
CASES = {
    "coefficients": ("sarsa", SARSA, WIDE, False),
    "weights": ("sarsa", SARSA, NARROW, False),
    "box": ("sarsa", dataclasses.replace(SARSA, projection="box"), NARROW, True),
    "blocks": ("blocks", SARSA, NARROW, False),
    "factored": ("factored", SARSA, FACTORED, True),
    "lanes": ("lanes", js.TD(0.2, 1, 0.5, 40, 0.1), NARROW, False),
    "lanes by episode": ("lanes", SARSA, NARROW, True),
    "serial": ("serial", dataclasses.replace(NETWORK, batch_size=1, optimizer=None), SEEN, False),
    "serial on minibatches": ("serial", NETWORK, SEEN, True),
}


def test_each_back_end_has_a_case():
    """The kernel computes in float32, and so has a test of its own."""
    assert {case[0] for case in CASES.values()} | {"scan", "kernel"} == {x.name for x in BACKENDS}
    assert coefficients.is_cost_effective(12, 30, 40, 20) and not coefficients.is_cost_effective(
        12, 5, 40, 20
    )


@pytest.mark.parametrize("case", CASES)
def test_a_back_end_equals_the_scan(x64, case):
    hold_to_the_scan(*CASES[case], rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("case", ["weights", "serial on minibatches"])
def test_the_kernel_equals_the_scan(cxx, case):
    hold_to_the_scan("kernel", *CASES[case][1:], rtol=1e-4, atol=1e-6)


def hold_to_the_scan(backend, rule, rows, episodes, **tolerance):
    """On twins that are unchanged, have a row replaced, and have a unit removed."""
    rows, shape = (
        jax.tree.map(jnp.asarray, rows),
        (40, rule.batch_size)[: 1 + (rule.batch_size > 1)],
    )
    order, unit = np.random.default_rng(0).integers(12, size=shape), np.arange(12) // 3
    start = jax.tree.map(lambda x: x + 0.01, get_model_for_data(rule, rows).initialize(KEY, rows))
    # The unit that is removed is drawn at the end of an epoch.
    edited = np.array([-1, order.flat[1], order[3].flat[0]]) // (3 if episodes else 1)
    row = None if episodes else jax.tree.map(lambda x: x[np.array([0, 5, 5])], rows)
    edits = Edit(edited, row, np.array([False, episodes, True]))

    def twin(period, edit):
        changed = dataclasses.replace(rule, target_period=period)
        return submitted(changed, rows, order, start, 20, edit, unit if episodes else None)

    def twins(name):
        with tuned(Tuning(block_size=10, backend=name)):
            return jax.jit(jax.vmap(jax.vmap(twin, (None, 0)), (0, None)))(np.array([1, 4]), edits)

    result, expected = twins(backend), twins("scan")
    assert (result.backend, expected.backend) == (backend, "scan")
    assert np.abs(expected.path[:, 1:] - expected.path[:, :1]).max((2, 3)).min() > 1e-3
    np.testing.assert_allclose(result.path, expected.path, **tolerance)
    assert (result.solution.status == js.Status.OK).all()
    if expected.solution.projected is not None:
        np.testing.assert_allclose(
            result.solution.projected[:, 0], expected.solution.projected[:, 0]
        )


def test_the_default_sweep_runs_the_tuned_loop_and_equals_the_scan():
    parts = js.Stability(12, 8, 20), js.FittedSARSA(num_updates=40), js.Garnet(8)
    auto, scan = (js.sweep(*parts, seeds=2, backend=name) for name in ("auto", "scan"))
    assert (auto.attrs["backend"], scan.attrs["backend"]) == ("sarsa", "scan")
    xr.testing.assert_allclose(auto, scan, rtol=1e-3, atol=1e-6)


class Sorting(js.Iterative):
    num_updates = 5

    def step(self, w, row, count):
        return w + jnp.sort(row.features)


class Stepped(js.FittedSARSA):
    def step(self, state, row, count):
        return super().step(state, row, count)


@pytest.mark.parametrize(
    ("rule", "rows", "name"),
    [
        (SARSA, NARROW, "sarsa"),
        (SARSA, FACTORED, "factored"),
        (Stepped(), NARROW, "lanes"),
        (js.FittedSARSA(optimizer=optax.adam), NARROW, "lanes"),
        (Polyak(), NARROW, "lanes"),
        (Sorting(), NARROW, "scan"),
        (NETWORK, SEEN, "kernel"),
        (dataclasses.replace(NETWORK, value=js.MLP((3,), jnp.sort)), SEEN, "serial"),
        (js.LSTD(), NARROW, "solve"),
    ],
)
def test_the_choice_in_a_sweep_on_a_cpu(cxx, rule, rows, name):
    result = []
    with tuned(Tuning(sequential=True)):
        jax.eval_shape(lambda: result.append(js.fit(rule, rows, key=KEY).backend))
    assert result == [name]


@pytest.mark.parametrize(
    ("rule", "backend", "reason"),
    [
        (js.TD(), "sarsa", "'sarsa' cannot take this run of TD: it is not FittedSARSA"),
        (Stepped(), "blocks", "it is not FittedSARSA"),
        (SARSA, "factored", "its features are not factored"),
        (Sorting(), "lanes", "its step has the operation sort"),
        (js.LSTD(), "lanes", r"it has a solve\(\) of its own"),
        (SARSA, "fast", "backend must be one of 'auto', .*'scan', got 'fast'"),
    ],
)
def test_a_back_end_that_cannot_take_a_run_says_why(rule, backend, reason):
    for call in js.fit, js.certify:
        with pytest.raises(ValueError, match=reason):
            call(rule, NARROW, key=KEY, backend=backend)


class Fitting:
    """A user's study, which calls `fit` itself."""

    def coordinates(self, algorithm, problem):
        return {}

    def experiment(self, algorithm, problem):
        return lambda key: {"first": js.fit(algorithm, NARROW, key=key).weights[0]}


def test_a_sweep_s_back_end_reaches_a_user_s_study_and_stays_in_the_folder(tmp_path):
    rules = {"own": Polyak(num_updates=5), "sorting": Sorting()}
    parts, expected = (Fitting(), rules, js.Baird()), "own: lanes; sorting: scan"
    with pytest.raises(ValueError, match="'lanes' cannot take this run of Sorting"):
        js.sweep(*parts, backend="lanes")
    assert js.sweep(*parts, seeds=2, out=tmp_path).attrs["backend"] == expected
    # Stored runs keep the name of what computed them.
    assert js.sweep(*parts, seeds=2, out=tmp_path, backend="scan").attrs["backend"] == expected
    js.sweep(*parts, seeds=3, out=tmp_path, backend="scan")
    assert js.load(tmp_path).attrs["backend"] == "own: lanes, scan; sorting: scan"


def test_fits_of_two_back_ends_can_meet_in_one_branch():
    def fit(backend):
        return lambda: js.fit(Polyak(num_updates=5), NARROW, key=KEY, backend=backend)

    chosen = jax.vmap(lambda flag: jax.lax.cond(flag, fit("lanes"), fit("scan")))(np.arange(2) > 0)
    assert [jax.tree.map(lambda x, k=k: x[k], chosen).backend for k in (0, 1)] == ["scan", "lanes"]
