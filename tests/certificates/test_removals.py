"""Every method's removal gaps, against refits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
from rules import Polyak

import jaxstab as js
from jaxstab.certificates import inputs, spans

DATA = ref.random_transitions(0, n=30)
ORDER = np.random.default_rng(1).integers(30, size=700)
EPISODES = np.random.default_rng(2).permutation(np.repeat(np.arange(7), [1, 1, 2, 3, 5, 7, 11]))
KEY = jax.random.key(0)


def without(data, rows):
    return jax.tree.map(lambda x: (np.asarray(x, float).T * ~rows).T, data)


def refits(data, fit, episodes=None):
    units = np.arange(len(data.reward)) if episodes is None else episodes
    whole = fit(data)
    return [np.linalg.norm(fit(without(data, units == x)) - whole) for x in dict.fromkeys(units)]


@pytest.mark.parametrize("episodes", [None, EPISODES], ids=["rows", "episodes"])
@pytest.mark.parametrize("period", [1, 7, 200, 1000])
def test_the_fast_method(period, episodes):
    rule = js.FittedSARSA(0.3, period, 700, 1e4, decay="inverse", count_by="epoch")
    start, steps = np.arange(5.0), 0.3 / (1 + np.arange(700) // period)
    found = js.certify(rule, DATA, order=ORDER, initial_weights=start, episodes=episodes)
    expected = refits(
        DATA, lambda x: ref.algorithm_1(x, ORDER, period, steps, 1e4, w0=start), episodes
    )
    np.testing.assert_allclose(found.removal_gaps, expected, rtol=0, atol=1e-11)
    assert found.setup["twins"] == {"fast method": len(expected)}
    assert found.influential[0]["index"] == np.argmax(expected)


@pytest.mark.slow
@pytest.mark.parametrize("projection", ["l2", "box"])
def test_twins_that_meet_a_ball_which_the_fit_does_not(projection):
    path = [ref.algorithm_1(DATA, ORDER[:t], 1, 0.05) for t in range(1, 301)]
    radius = 1.02 * np.linalg.norm(path, 2 if projection == "l2" else np.inf, 1).max()
    found = js.certify(js.FittedSARSA(0.05, 1, 300, radius, projection), DATA, order=ORDER[:300])
    expected, free = (
        refits(DATA, lambda x, r=r: ref.algorithm_1(x, ORDER[:300], 1, 0.05, r, projection))
        for r in (radius, np.inf)
    )
    assert np.abs(np.subtract(expected, free)).max() > 1e-3 and found.warnings == []
    np.testing.assert_allclose(found.removal_gaps, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("period", [1, 5, 150])
def test_the_bound_on_a_twin_s_distance_holds_at_every_update(x64, period):
    order = np.r_[ORDER[:20], ORDER[20:400] % 3]  # Most twins cross the later blocks undrawn.
    data, rule = (
        dataclasses.replace(DATA, next_features=2 * DATA.features),
        js.FittedSARSA(0.1, period, 400),
    )
    given = inputs.RowArguments(data, None, None, None, None)
    bounds = spans.solve_twins(
        inputs.build_certification_inputs(rule, given, None, order, None), rule
    ).max_distance
    for row in set(order[:20]):
        paths = [
            [ref.algorithm_1(x, order[:t], period, 0.1, np.inf) for t in range(10, 401, 30)]
            for x in (data, without(data, np.arange(30) == row))
        ]
        assert 0 < np.linalg.norm(np.subtract(*paths), axis=1).max() <= bounds[row]


@pytest.mark.parametrize("period", [1, 100])
def test_baird(period):
    problem = js.Baird()
    data, start = problem.sample(KEY, 30), np.asarray(problem.initial_weights(), float)
    order = np.random.default_rng(0).integers(30, size=3000)
    found = js.certify(js.FittedSARSA(0.01, period, 3000), data, order=order, initial_weights=start)
    expected = refits(data, lambda x: ref.algorithm_1(x, order, period, 0.01, w0=start))
    np.testing.assert_allclose(found.removal_gaps, expected, rtol=0, atol=1e-8)
    assert period > 1 or "The projection onto radius 100 acted" in found.warnings[0]


MINIBATCHES = ORDER[:120].reshape(60, 2)
RULES = {
    "td": (js.TD(0.1, 5, num_updates=60), lambda order: ref.td(DATA, order, 0.1, 5)),
    "adam": (
        js.TD(0.01, 3, 0.5, 60, 0.1, 2, optax.adam),
        lambda order: ref.td(DATA, order, 0.01, 3, 0.5, 0.1, descend=ref.adam()),
    ),
    "tdrc": (js.TDRC(0.1, num_updates=60), lambda order: ref.tdrc(DATA, order, 0.1, 1, 1)),
    "own": (Polyak(0.1, 0.2, 60), lambda order: ref.td(DATA, order, 0.1, 1, 0.2)),
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "episodes"), [*((x, None) for x in RULES), ("adam", EPISODES)])
def test_other_rules(name, episodes):
    rule, loop = RULES[name]
    order = MINIBATCHES if rule.batch_size > 1 else ORDER[:60]
    units = np.arange(30) if episodes is None else episodes
    twins = [loop(ref.without(order, units[order] == x)) for x in dict.fromkeys(units)]
    expected = np.linalg.norm(np.subtract(twins, loop(order)), axis=1)
    found = js.certify(rule, DATA, order=order, episodes=episodes)
    np.testing.assert_allclose(found.removal_gaps, expected, rtol=0, atol=1e-10)


def test_a_rule_that_cannot_step_on_zeros_skips_the_update():
    class Normalized(js.Iterative):
        num_updates: int = js.static(default=60)

        def step(self, w, row, count):
            return w - row.features * (row.features @ w - row.reward) / jnp.sum(row.features**2) / 2

    def loop(order):
        w = np.zeros(5)
        for phi, reward in zip(DATA.features[order], DATA.reward[order], strict=True):
            w = w - phi * (phi @ w - reward) / (phi @ phi) / 2
        return w

    order = ORDER[:60]
    expected = [np.linalg.norm(loop(order[order != i]) - loop(order)) for i in range(30)]
    np.testing.assert_allclose(
        js.certify(Normalized(), DATA, order=order).removal_gaps, expected, atol=1e-12
    )


@pytest.mark.slow
def test_a_network(x64):
    data, test = ref.random_experience(0, 6), ref.random_experience(1)
    network, order = js.MLP((4,), jnp.tanh), np.arange(30) % 6
    found = js.certify(js.TD(0.1, num_updates=30, value=network), data, order=order, test=test)
    for row in range(6):
        other = js.fit(js.TD(0.1, num_updates=25, value=network), data, order=order[order != row])
        fits = found.weights, other.weights
        flat = [np.concatenate([np.ravel(x) for x in jax.tree.leaves(w)]) for w in fits]
        values = [jax.vmap(network.apply, (None, 0))(w, test.observation) for w in fits]
        moved = np.abs(values[0] - values[1])[np.arange(20), test.action].mean()
        assert found.removal_gaps[row] == pytest.approx(
            np.linalg.norm(flat[0] - flat[1]), abs=1e-12
        )
        assert found.prediction_gap.removals[row] == pytest.approx(moved, abs=1e-12)


def closed_form(algorithm, data, ridge):
    """NaN where BRM has no minimum, and otherwise the least-norm solution."""
    if isinstance(algorithm, js.BRM):
        u, v = (
            data.features - data.discount[:, k, None] * data.next_features[:, k] for k in (0, 1)
        )
        matrix, vector = u.T @ v + v.T @ u, data.reward[:, 1] @ u + data.reward[:, 0] @ v
    else:
        u = data.features - data.discount[:, None] * data.next_features
        left = data.features if isinstance(algorithm, js.LSTD) else 2 * u
        matrix, vector = left.T @ u, data.reward @ left
    matrix = matrix + ridge * np.eye(len(vector))
    lost = isinstance(algorithm, js.BRM) and np.linalg.eigvalsh(matrix)[0] < -1e-9
    return vector * np.nan if lost else np.linalg.pinv(matrix, 1e-11) @ vector


def doubled(data):
    """Each feature twice."""
    sides = "features", "next_features"
    return dataclasses.replace(data, **{x: np.repeat(getattr(data, x), 2, -1) for x in sides})


@pytest.mark.parametrize("episodes", [None, EPISODES], ids=["rows", "episodes"])
@pytest.mark.parametrize(
    ("algorithm", "data"),
    [
        (js.LSTD(), DATA),
        (js.LSTD(0.1), DATA),
        (js.LSTD(), doubled(DATA)),
        (js.BiasedBRM(0.1), DATA),
        (js.BRM(0.1), ref.random_pairs(0, 30)),
    ],
    ids=["lstd", "ridge", "redundant", "biased", "brm"],
)
def test_closed_forms(algorithm, data, episodes):
    found = js.certify(algorithm, data, episodes=episodes)

    def fit(rows):
        return closed_form(algorithm, rows, rows.features.any(1).sum() * algorithm.ridge)

    expected = refits(data, fit, episodes)
    np.testing.assert_allclose(found.removal_gaps, expected, rtol=0, atol=1e-10)
    assert found.setup["twins"] == {"closed form": len(expected)}


def test_a_removal_that_leaves_no_minimum_is_no_number():
    pairs = js.DoubleSample(
        [[1.0]] * 3, np.ones((3, 2)), np.ones((3, 2)), [[[0], [0]], [[0], [0.5]], [[0], [1.7]]]
    )
    found = js.certify(js.BRM(), pairs)
    assert np.isnan(found.removal_gaps).tolist() == [True, False, False]
    assert found.parameter_gap.expected == np.inf and "In 1 twin of 3" in found.warnings[0]


def test_a_row_that_alone_determines_a_weight():
    data = js.Transitions(np.eye(2)[[0, 0, 1]], [1, 3, 5], np.zeros(3), np.zeros((3, 2)))
    np.testing.assert_allclose(js.certify(js.LSTD(), data).removal_gaps, [1, 1, 5])


def test_an_own_solve_is_refitted_without_the_row():
    class Median:
        double_sampling = False

        def solve(self, data, key, initial_weights):
            return js.Solution(jnp.median(data.reward)[None], js.Status.OK)

    jax.tree_util.register_static(Median)
    data = js.Transitions(np.ones((3, 1)), [1, 2, 6], np.zeros(3), np.ones((3, 1)))
    np.testing.assert_allclose(js.certify(Median(), data).removal_gaps, [2, 1.5, 0.5])
