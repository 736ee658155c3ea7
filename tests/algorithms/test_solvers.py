import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import chain_walk, random_pairs, random_transitions

import jaxstab as js


def lstd_system(data):
    phi = np.asarray(data.features, float)
    differences = phi - np.asarray(data.discount)[:, None] * np.asarray(data.next_features, float)
    return phi.T @ differences / len(phi), phi.T @ np.asarray(data.reward) / len(phi)


def with_columns(data, transform):
    return dataclasses.replace(
        data, features=transform(data.features), next_features=transform(data.next_features)
    )


def two_states(gamma):
    return js.Transitions([[1.0], [2.0]], [0.3, 0.7], [gamma] * 2, [[2.0], [2.0]])


def doubled(data):
    outcomes = data.reward, data.discount, data.next_features
    return js.DoubleSample(data.features, *(np.stack([x, x], 1) for x in outcomes))


def test_system_is_the_empirical_residual(x64):
    pairs, w = random_pairs(0), np.array([0.5, -1, 2, 0.1])
    products = [
        np.prod([phi @ w - g[j] * psi[j] @ w - r[j] for j in (0, 1)])
        for phi, r, g, psi in zip(*vars(pairs).values(), strict=True)
    ]
    a, b, c = js.brm_system(pairs)
    assert w @ a @ w / 2 - b @ w + c == pytest.approx(np.mean(products), rel=1e-12)
    assert js.empirical_residual(w, pairs) == pytest.approx(np.mean(products), rel=1e-12)


@pytest.mark.parametrize("ridge", [0.0, 0.3])
def test_answers_and_spectra_match_numpy(x64, ridge):
    for seed in range(10):
        pairs, data = random_pairs(seed), random_transitions(seed, n=100)
        a, b, _ = js.brm_system(pairs)
        solution = js.fit(js.BRM(ridge), pairs)
        assert solution.status == js.Status.OK
        np.testing.assert_allclose(solution.weights, np.linalg.solve(a + ridge * np.eye(4), b))
        extremes = np.linalg.eigvalsh(a)[[0, -1]] + ridge
        np.testing.assert_allclose([solution.min_eigenvalue, solution.max_eigenvalue], extremes)
        a, b = lstd_system(data)
        expected = np.linalg.solve(a + ridge * np.eye(5), b)
        np.testing.assert_allclose(js.fit(js.LSTD(ridge), data).weights, expected)


@pytest.mark.slow
def test_two_states_of_scherrer(x64):
    data = two_states(0.9)
    assert js.fit(js.LSTD(), data).weights[0] == pytest.approx(-4.25)
    assert js.fit(js.BRM(), doubled(data)).weights[0] == pytest.approx(-0.147059, abs=1e-6)
    assert js.fit(js.BiasedBRM(), data).weights[0] == pytest.approx(-0.147059, abs=1e-6)
    mdp = js.FiniteMDP([[[0, 1]], [[0, 1]]], [[0.3], [0.7]], 0.9, features=[[1], [2]])
    assert np.linalg.lstsq([[1], [2]], mdp.state_values())[0][0] == pytest.approx(4.12)
    assert mdp.msve([4.12]) < min(mdp.msve([4.11]), mdp.msve([4.13]))
    assert mdp.mspbe([-4.25]) == pytest.approx(0, abs=1e-20)


@pytest.mark.parametrize("wide", [False, True])
def test_lstd_is_singular_at_five_sixths(wide):
    with jax.enable_x64(wide):
        solution = js.fit(js.LSTD(), two_states(5 / 6))
    assert solution.status == js.Status.SINGULAR
    assert np.isnan(solution.weights).all()


def test_an_indefinite_system_has_no_answer_until_a_ridge_is_added():
    pairs = js.DoubleSample([[1.0]], [[1.0, 1.0]], [[0.9, 0.9]], [[[0.0], [2.0]]])
    solution = js.fit(js.BRM(), pairs)
    assert solution.status == js.Status.INDEFINITE
    assert np.isnan(solution.weights).all()
    assert "-1.6" in solution.message
    assert js.fit(js.BRM(ridge=2.0), pairs).weights[0] == pytest.approx(0.2 / 0.4, rel=1e-5)


def test_a_flat_direction_with_a_slope_has_no_minimizer():
    pairs = js.DoubleSample([[1.0]], [[1.0, 1.0]], [[0.5, 0.5]], [[[0.0], [2.0]]])
    solution = js.fit(js.BRM(), pairs)
    assert solution.status == js.Status.SINGULAR
    assert np.isnan(solution.weights).all()


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("extra", [[1, 0, 0, 0], [0, 0, 0, 0], [3, -2, 0, 0.5]])
def test_redundant_features_give_the_minimum_norm_answer(wide, extra):
    for seed in range(10):
        pairs = with_columns(random_pairs(seed), lambda x: x @ np.column_stack([np.eye(4), extra]))
        with jax.enable_x64(True):
            brm = js.brm_system(pairs)[:2]
        first = js.Transitions(pairs.features, *(x[:, 0] for x in list(vars(pairs).values())[1:]))
        for algorithm, (a, b) in [(js.BRM(), brm), (js.LSTD(), lstd_system(first))]:
            with jax.enable_x64(wide):
                solution = js.fit(algorithm, pairs)
            assert (solution.status, solution.rank) == (js.Status.SINGULAR, 4)
            assert "minimum-norm" in solution.message
            expected = np.linalg.pinv(a, 1e-10) @ np.asarray(b)
            np.testing.assert_allclose(solution.weights, expected, atol=1e-10 if wide else 1e-5)


def test_an_action_never_taken_gives_the_minimum_norm_answer():
    data = random_transitions(0, n=100, d=6)
    data = dataclasses.replace(data, features=data.features * [1, 1, 1, 0, 0, 0])
    solution = js.fit(js.LSTD(), data)
    a, b = lstd_system(data)
    assert solution.status == js.Status.SINGULAR
    np.testing.assert_allclose(solution.weights, np.linalg.pinv(a) @ b, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [js.LSTD(), js.BiasedBRM()], ids=str)
@pytest.mark.parametrize("degree", [4, 5, 6, 7])
def test_raw_powers_are_solved_or_refused_but_never_wrong(algorithm, degree):
    p, reward = chain_walk(20, [1, 20])
    raw = np.arange(1.0, 21)[:, None] ** np.arange(degree + 1)
    scaled = np.linspace(-1, 1, 20)[:, None] ** np.arange(degree + 1)
    rows = scaled - 0.9 * p[:, 0] @ scaled
    left = scaled if algorithm == js.LSTD() else rows
    values = scaled @ np.linalg.solve(left.T @ rows, left.T @ reward)

    def fit(x):
        return js.fit(algorithm, js.Transitions(x, reward, np.full(20, 0.9), p[:, 0] @ x))

    narrow = fit(raw)
    if degree == 4:
        np.testing.assert_allclose(raw @ narrow.weights, values, atol=0.01 * values.max())
    else:
        assert narrow.status == js.Status.SINGULAR
        assert np.isnan(narrow.weights).all()
        assert "use float64, rescale" in narrow.message
    np.testing.assert_allclose(scaled @ fit(scaled).weights, values, atol=0.01 * values.max())
    with jax.enable_x64(True):
        np.testing.assert_allclose(raw @ fit(raw).weights, values, atol=1e-5)


def test_the_units_of_a_feature_do_not_matter():
    data, units = random_transitions(0, n=100), np.array([1e-6, 1, 1e6, 1, 1])
    solution = js.fit(js.LSTD(), with_columns(data, lambda x: x * units))
    np.testing.assert_allclose(solution.weights * units, np.linalg.solve(*lstd_system(data)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [js.BRM, js.LSTD, js.BiasedBRM])
def test_gradients_under_jit_and_vmap(x64, algorithm):
    pairs = random_pairs(0)

    def total(ridge):
        scaled = dataclasses.replace(pairs, features=pairs.features * (1 + ridge))
        return js.fit(algorithm(ridge), scaled).weights.sum()

    ridges = jnp.array([0.1, 0.5])
    expected = [(total(r + 1e-6) - total(r - 1e-6)) / 2e-6 for r in ridges]
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(total)))(ridges), expected, rtol=1e-6)


def test_traced_nan_is_a_status():
    data = random_transitions(0)
    solution = jax.jit(js.fit)(js.LSTD(), dataclasses.replace(data, reward=data.reward * np.nan))
    assert solution.status == js.Status.DIVERGED
    assert np.isnan(solution.weights).all()
