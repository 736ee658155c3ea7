"""Rules with ratios and traces equal plain loops, and reach their known fixed points."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
from trace_reference import fitted, trajectory

import jaxstab as js

KEY, T = jax.random.key(0), {"num_updates": 30}
ORDER = np.arange(30) % 12
RULES = {
    "TD": (js.TD(0.2, ridge=0.1, trace=0.8, **T), "td", {"decay": 0.8, "ridge": 0.1}),
    "capped": (js.TD(0.2, trace=0.8, max_ratio=1, **T), "td", {"decay": 0.8, "cap": 1}),
    "one step": (js.TD(0.2, max_ratio=1.2, **T), "td", {"cap": 1.2}),
    "SARSA": (js.FittedSARSA(0.2, **T), "td", {}),
    "SARSA by optax": (js.FittedSARSA(0.2, optimizer=optax.sgd, **T), "td", {}),
    "TDRC": (js.TDRC(0.2, 0.5, 2, trace=0.8, **T), "tdrc", {"decay": 0.8, "beta": 0.5, "eta": 2}),
    "TDC": (js.TDRC(0.2, 0, **T), "tdrc", {}),
    "GTD2": (js.GTD2(0.2, 2, **T), "gtd2", {"eta": 2}),
    "emphatic": (js.EmphaticTD(0.2, 0.6, **T), "emphatic", {"decay": 0.6}),
    "LSTD": (js.LSTD(0.1, trace=0.8), "lstd", {"decay": 0.8, "ridge": 0.1}),
    "LSTD at 0": (js.LSTD(0.1), "lstd", {"ridge": 0.1}),
}
QUICK = {("TD", False), ("capped", True), ("TDRC", False), ("GTD2", False), ("emphatic", False)}


@pytest.mark.parametrize(
    ("name", "actions"),
    [
        pytest.param(name, actions, marks=[] if (name, actions) in QUICK else [pytest.mark.slow])
        for name in RULES
        for actions in [False, True][: 2 - (name == "emphatic")]
    ],
)
def test_a_rule_equals_its_float64_loop(x64, name, actions):
    (rule, kind, settings), rows = RULES[name], trajectory(1, actions)
    expected = fitted(kind, rows, ORDER[: 12 if kind == "lstd" else None], 0.2, **settings)
    result = js.fit(rule, rows, order="sequential")
    np.testing.assert_allclose(result.weights, expected, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["lanes", "kernel"])
@pytest.mark.parametrize("name", ["capped", "TDRC", "GTD2", "emphatic"])
def test_the_quick_back_ends_take_them(cxx, name, backend):
    (rule, kind, settings), rows = RULES[name], trajectory(1)
    result = js.fit(rule, rows, order="sequential", backend=backend).weights
    np.testing.assert_allclose(result, fitted(kind, rows, ORDER, 0.2, **settings), 1e-4, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("actions", [1, 2])
def test_a_network_s_trace_is_of_its_gradient(x64, actions):
    """A network that is linear in its weights must take the linear rule's steps."""
    seen, marks = ref.random_experience(0, 12), trajectory(1)
    seen = dataclasses.replace(seen, first=marks.first, ratio=marks.ratio)
    if actions == 1:
        seen = dataclasses.replace(seen, action=0 * seen.action, next_policy=np.ones((12, 1)))
    sides = (
        (seen.observation, np.eye(actions)[seen.action]),
        (seen.next_observation, seen.next_policy),
    )
    phi, psi = ((p[:, :, None] * x[:, None]).reshape(12, -1) for x, p in sides)
    rows = js.Transitions(
        phi,
        seen.reward,
        seen.discount,
        psi,
        first=seen.first,
        ratio=seen.ratio,
        action_values=actions > 1,
    )
    network = js.Network(lambda key, x: {"w": jnp.zeros((actions, 3))}, lambda w, x: w["w"] @ x)
    rule, expected = js.TD(0.05, trace=0.8, **T), fitted("td", rows, ORDER, 0.05, 0.8)
    result = js.fit(dataclasses.replace(rule, value=network), seen, order="sequential").weights["w"]
    for weights in result.ravel(), js.fit(rule, seen, order="sequential").weights:
        np.testing.assert_allclose(weights, expected, rtol=1e-9)


# From the fixed-point equations of the five-state walk with dependent features.
PLAIN = {0: (-0.187546, 0.324983, 0.719203), 0.5: (-0.190666, 0.351089, 0.755695)}
EMPHATIC = {0: (-0.163626, 0.310502, 0.787247), 0.5: (-0.168087, 0.323808, 0.802616)}


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("kind", "decay"),
    [
        (js.GTD2, 0),
        (js.EmphaticTD, 0),
        *((x, 0.5) for x in (js.TD, js.TDRC, js.LSTD, js.EmphaticTD)),
    ],
)
def test_a_rule_reaches_its_fixed_point(kind, decay):
    """The two kinds of fixed point are 0.05 apart. The first half of the iterates is left out."""
    size = 2_000_000
    rows = js.RandomWalk(features="dependent").sample_trajectory(KEY, size)
    settings = {} if kind is js.LSTD else {"step_size": 3e-4, "num_updates": size}
    rule = kind(**settings, **({"trace": decay} if decay else {}))
    path = js.fit(rule, rows, order="sequential", record_every=1000).path
    expected = (EMPHATIC if kind is js.EmphaticTD else PLAIN)[decay]
    np.testing.assert_allclose(path[len(path) // 2 :].mean(0), expected, atol=0.006)


def test_weighted_rows_count_as_repeated_ones(x64):
    rows = ref.random_transitions(2)
    ratio = np.arange(12) % 3
    repeated = jax.tree.map(lambda x: np.repeat(x, ratio, 0), rows)
    weighted = dataclasses.replace(rows, ratio=ratio)
    result, expected = (js.fit(js.BiasedBRM(), x).weights for x in (weighted, repeated))
    np.testing.assert_allclose(result, expected, rtol=1e-9)
    radii = [js.spectral_radius(x, step_size=0.1, target_period=3) for x in (weighted, repeated)]
    assert radii[0] == pytest.approx(radii[1], 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [js.LSTD(), js.FittedSARSA(0.2, **T)], ids=["LSTD", "SARSA"])
def test_the_certificate_s_shortcuts_heed_ratios(rule):
    quick, plain = (js.certify(rule, trajectory(1), key=KEY, backend=x) for x in ("auto", "scan"))
    np.testing.assert_allclose(quick.removal_gaps, plain.removal_gaps, rtol=1e-6, atol=1e-12)


class Interested(js.Transitions):
    interest: np.ndarray


class Weighted(js.Iterative):
    num_updates = 30

    def step(self, w, row, count):
        return js.sarsa_update(w, w, row, step_size=0.2 * row.interest)


def test_a_field_of_a_user_s_own_reaches_the_step():
    rows = trajectory(1)
    own = Interested(*dataclasses.astuple(rows)[:4], interest=rows.ratio)
    result = js.fit(Weighted(), own, order="sequential").weights
    np.testing.assert_allclose(result, fitted("td", rows, ORDER, 0.2), 1e-4, 1e-6)


def test_an_own_field_of_experience_reaches_a_linear_step():
    class Seen(js.Experience):
        interest: np.ndarray

    ones = np.ones((2, 1))
    rows = Seen(ones, [0, 0], [9.0, 4.0], [0.0, 0.0], ones, ones, interest=[0, 1])
    result = js.fit(Weighted(), rows, order="sequential").weights
    np.testing.assert_allclose(result, [4 * (1 - 0.8**15)], 1e-5)


@pytest.mark.parametrize("interest", [1.0, [1, 2, 3]])
def test_an_own_field_needs_an_entry_for_each_row(interest):
    rows = Interested(*jax.tree.leaves(ref.random_transitions(0)), interest=interest)
    for use in js.FixedData, lambda rows: js.fit(Weighted(), rows, order="sequential"):
        with pytest.raises(ValueError, match="interest must have an entry for each"):
            use(rows)


def test_rows_and_rules_without_the_new_fields_are_the_pytrees_that_they_were():
    rows = ref.random_transitions(0)
    assert len(jax.tree.leaves(rows)) == 4 and jax.tree.map(abs, rows).first is None
    assert len(jax.tree.leaves(js.TD(trace=0))) == 4 and len(js.TD().init(jnp.ones(2))) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.fit(js.TD(trace=0.5), trajectory(0), key=KEY), "use order='sequential'"),
        (lambda: js.fit(js.TDRC(trace=0.5, **T), trajectory(0), order=ORDER[::-1]), r"order\[1\]"),
        (lambda: js.fit(js.LSTD(trace=0.5), ref.random_transitions(0)), "sample_trajectory"),
        (lambda: js.fit(js.EmphaticTD(), trajectory(0, True), order="sequential"), "state values"),
        (lambda: js.TD(trace=0.5, batch_size=2), "batch_size=1"),
        (lambda: js.TD(trace=0.5, backup="max"), "backup='expected'"),
        (lambda: js.TD(trace=1.5), "trace must be a number from 0 to 1"),
        (lambda: js.TD(max_ratio=0), "max_ratio must be a number above 0"),
        (lambda: js.certify(js.TD(trace=0.5), trajectory(0), key=KEY), "order='sequential'"),
        (
            lambda: js.evaluate({}, discount=1, policy="uniform", algorithm=js.LSTD(trace=1)),
            "trace",
        ),
        (
            lambda: js.fit(js.LSTD(), dataclasses.replace(trajectory(0), ratio=-np.ones(12))),
            "ratio must be at least 0",
        ),
        (
            lambda: js.fit(js.LSTD(), dataclasses.replace(trajectory(0), first=np.arange(12))),
            "first must be true or false",
        ),
        (
            lambda: js.fit(js.LSTD(), dataclasses.replace(trajectory(0), first=[True])),
            "first must have shape",
        ),
    ],
)
def test_misuse_is_an_error_that_says_what_to_do(call, message):
    with pytest.raises(ValueError, match=message):
        call()
