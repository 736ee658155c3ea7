"""Values and influences, against dense refits and against `js.fit`."""

import jax
import logs_reference as ref
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxstab as js
from jaxstab.ope.estimators import inverse

ALGORITHMS = {"lstd": js.LSTD, "brm": js.BRM}
TABLE = np.random.default_rng(0).dirichlet(np.ones(3), 9)
TABLE[2], TABLE[3] = [0, 1, 0], [1 - 2e-13, 1e-13, 1e-13]


def ragged_log():
    """Common pairs, pairs logged once, a state left once and a state never left."""
    log = ref.simulate(ref.random_mdp(1, states=4, actions=2, stop=0.3), 45, seed=2)
    rare = [(0, 2, 1.5, 7), (7, 0, -2.0, 1), (1, 2, 0.5, 8), (3, 2, 1.0, 3), (3, 2, 2.0, 0)]
    rows = [(100 + i, *row, False) for i, row in enumerate(rare)]
    return pd.concat([log, pd.DataFrame(rows, columns=log.columns)], ignore_index=True)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["uniform", "logged", TABLE], ids=["uniform", "logged", "table"])
@pytest.mark.parametrize(
    ("method", "ridge", "discount"),
    [("lstd", 0, 0.9), ("lstd", 0, 1), ("lstd", 0.01, 0.9), ("brm", 0, 0.6), ("brm", 0.01, 0.9)],
)
def test_tabular_influence_is_a_refit(policy, method, ridge, discount):
    log = ragged_log()
    starts = ref.first_states(log)
    result = js.evaluate(
        log, discount=discount, policy=policy, algorithm=ALGORITHMS[method](ridge), num_resamples=40
    )
    whole, *without = (
        ref.dense_value(ref.one_hot(part, policy, discount, starts), method, ridge)
        for part in [log, *(log.drop(i) for i in log.index)]
    )
    assert result.value == pytest.approx(whole, abs=1e-10)
    np.testing.assert_allclose(result.influence, np.subtract(without, whole), atol=1e-8)
    listed = [row["transition"] for row in result.influential]
    assert listed == list(np.argsort(-np.abs(result.influence), kind="stable")[:10])


def numeric_log(size=150):
    random = np.random.default_rng(3)
    grid = random.normal(size=(7, 2)) * [1, 100]
    states = grid[random.integers(7, size=size + 1)]
    return {
        "obs": states[:-1],
        "action": random.integers(2, size=size),
        "reward": random.normal(size=size),
        "next_obs": states[1:],
        "done": random.random(size) < 0.2,
    }


def leaning(state):
    return [0.8, 0.2] if state[0] > 0 else [0.3, 0.7]


def dense_numeric(log, discount):
    def blocks(states, chances):
        raw = np.column_stack([np.ones(len(states)), states])
        return np.array([np.kron(p, x) for p, x in zip(chances, raw, strict=True)])

    starts = log["obs"][np.r_[True, log["done"][:-1]]]
    return (
        blocks(log["obs"], np.eye(2)[log["action"]]),
        log["reward"],
        discount * ~log["done"],
        blocks(log["next_obs"], map(leaning, log["next_obs"])),
        blocks(starts, map(leaning, starts)).mean(0),
    )


def affine(state):
    return jax.numpy.concatenate([jax.numpy.ones(1), state])


@pytest.mark.parametrize("method", ["lstd", "brm"])
@pytest.mark.parametrize(("features", "ridge"), [(js.Polynomial(1), 0), (affine, 0.1)])
def test_linear_influence_is_a_refit(method, features, ridge):
    log = numeric_log()
    algorithm = ALGORITHMS[method](ridge)
    result = js.evaluate(log, discount=0.7, policy=leaning, features=features, algorithm=algorithm)
    *rows, start = dense_numeric(log, 0.7)
    whole = ref.dense_value([*rows, start], method, ridge)
    without = [
        ref.dense_value([*(np.delete(x, i, 0) for x in rows), start], method, ridge)
        for i in range(len(rows[0]))
    ]
    assert result.value == pytest.approx(whole, abs=1e-9)
    np.testing.assert_allclose(result.influence, np.subtract(without, whole), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("tabular", [True, False])
@pytest.mark.parametrize(
    "algorithm", [js.LSTD(), js.BRM(), js.FittedSARSA(1e-5, 5, 100), js.FittedSARSA(1e-5, 5, 400)]
)
def test_value_is_that_of_fit(tabular, algorithm):
    if tabular:
        log, options = ragged_log(), {"policy": TABLE}
        *rows, start = ref.one_hot(log, TABLE, 0.6, ref.first_states(log))
    else:
        log, options = numeric_log(), {"policy": leaning, "features": affine}
        *rows, start = dense_numeric(log, 0.6)
    second = ref.second_samples(rows[0])
    pairs = js.DoubleSample(rows[0], *(np.stack([x, x[second]], 1) for x in rows[1:]))
    with jax.enable_x64(True):
        weights = np.asarray(js.fit(algorithm, pairs, key=jax.random.key(4)).weights)
    result = js.evaluate(
        log, discount=0.6, algorithm=algorithm, seed=4, num_resamples=40, **options
    )
    assert result.value == pytest.approx(start @ weights, rel=1e-8)


def test_logged_value_at_discount_one_is_the_mean_return():
    log = ref.simulate(ref.random_mdp(5, states=12, actions=3), 80, seed=6)
    expected = log.groupby("episode").reward.sum().mean()
    for kept in (log, log.drop(columns="next_state"), log.drop(columns=["episode", "next_state"])):
        assert js.evaluate(kept, discount=1, policy="logged").value == pytest.approx(expected)


def wide_log(states, rows, local):
    random = np.random.default_rng(7)
    state = random.integers(states, size=rows)
    step = random.integers(-2, 3, size=rows) if local else random.integers(states, size=rows)
    columns = {"action": random.integers(2, size=rows), "reward": random.normal(size=rows)}
    return pd.DataFrame({"state": state, "next_state": (state + step) % states} | columns)


def refit_change(log, row, discount):
    """For the logged policy, over all rows' states."""

    def fitted(part):
        size = log.state.max() + 1
        counts = np.zeros((size, size))
        np.add.at(counts, (part.state, part.next_state), 1)
        total = np.maximum(counts.sum(1), 1)
        matrix = np.diag(total) - discount * counts
        return np.linalg.solve(matrix, np.bincount(part.state, part.reward, size))[log.state].mean()

    return fitted(log.drop(row)) - fitted(log)


@pytest.mark.parametrize(("local", "discount"), [(False, 0.95), (True, 0.9999)])
def test_sparse_solves_match_dense_refits(local, discount):
    log = wide_log(600, 6000 if local else 2400, local)
    result = js.evaluate(log, discount=discount, policy="logged", num_resamples=40)
    for row in [0, 1, 2, *(x["transition"] for x in result.influential[:3])]:
        assert result.influence[row] == pytest.approx(refit_change(log, row, discount), abs=1e-7)


@pytest.mark.parametrize("discount", [0.5, 0.999])
def test_a_large_core_in_float32_keeps_five_digits(monkeypatch, discount):
    log, options = wide_log(600, 2400, local=False), {"policy": "logged", "num_resamples": 40}
    exact = js.evaluate(log, discount=discount, **options).influence
    monkeypatch.setattr(inverse, "_FLOAT64_CORE", 0)
    rounded = js.evaluate(log, discount=discount, **options).influence
    assert (rounded != exact).any()
    np.testing.assert_allclose(rounded, exact, rtol=1e-5)


def test_past_the_dense_limit_only_candidates_are_refitted(monkeypatch):
    monkeypatch.setattr(inverse, "MAX_CORE", 10)
    log = wide_log(300, 1500, local=False)
    result = js.evaluate(log, discount=0.9, policy="logged", num_resamples=40)
    assert np.isfinite(result.influence).sum() == 32
    assert "32 leading candidates" in repr(result)
    top = result.influential[0]
    assert top["change"] == pytest.approx(refit_change(log, top["transition"], 0.9), abs=1e-9)


@pytest.mark.parametrize("degree", [1, 2, 6])
def test_selected_entries_of_the_inverse(degree):
    random, size = np.random.default_rng(degree), 700
    origin, end = np.repeat(np.arange(size), degree), random.integers(size, size=size * degree)
    chain = sparse.csr_array((np.full(len(end), 0.99 / degree), (origin, end)), (size, size))
    expected = np.linalg.inv(np.eye(size) - chain.toarray())[end, origin]
    np.testing.assert_allclose(inverse.inverse_on_edges(chain, origin, end), expected, atol=1e-10)


def steps(*rows):
    return pd.DataFrame(rows, columns=["state", "action", "reward", "next_state", "done"])


def test_discount_one_needs_an_end():
    loop = steps(("a", 0, 1, "b", 0), ("b", 0, 1, "a", 0))
    with pytest.raises(ValueError, match="never ends once it reaches the state 'a'"):
        js.evaluate(loop, discount=1, policy="uniform")
    cut = steps(("a", 0, 1, "b", 0), ("b", 0, 1, "c", 0)).assign(truncated=[0, 1])
    for log in (cut, numeric_log() | {"done": np.zeros(150)}):
        with pytest.raises(ValueError, match="no transition of this log terminates"):
            js.evaluate(log, discount=1, policy="uniform")


def test_a_loop_that_the_policy_never_reaches_is_no_obstacle():
    log = steps(("a", 0, 3, "", 1), ("a", 1, 0, "b", 0), ("b", 0, 1, "b", 0))
    assert js.evaluate(log, discount=1, policy=lambda state: [1, 0]).value == 3


def test_the_only_way_out_has_no_influence_to_give():
    result = js.evaluate(
        steps(("a", 0, 1, "a", 0), ("a", 0, 1, "", 1)), discount=1, policy="logged"
    )
    np.testing.assert_allclose(result.influence, [-1, np.nan])
    assert any("such as transition 1, the fit has no answer" in x for x in result.warnings)


def test_redundant_features_change_nothing():
    log = numeric_log()
    doubled = log | {k: np.c_[log[k], 3 * log[k][:, 0], np.ones(150)] for k in ("obs", "next_obs")}
    plain, wide = (
        js.evaluate(x, discount=0.9, policy="uniform", features=js.Polynomial(1))
        for x in (log, doubled)
    )
    assert wide.value == pytest.approx(plain.value)
    np.testing.assert_allclose(wide.influence, plain.influence, atol=1e-9)


def test_a_rare_action_is_a_status_and_a_ridge_cures_it():
    log = numeric_log()
    log["action"][0] = 2
    result = js.evaluate(log, discount=0.9, policy="uniform")
    assert result.status is js.Status.SINGULAR
    assert np.isnan(result.value) and result.to_dict()["value"] is None
    assert "the action '2' has 1 transition for 3 features" in result.warnings[0]
    cured = js.evaluate(log, discount=0.9, policy="uniform", algorithm=js.LSTD(ridge=0.01))
    assert np.isfinite(cured.value)


def test_brm_reports_a_residual_with_no_minimum():
    log = steps(("a", 0, 1, "b", 0), ("a", 0, 1, "c", 0), ("b", 0, 0, "b", 0), ("c", 0, 0, "c", 0))
    result = js.evaluate(log, discount=0.9, policy="uniform", algorithm=js.BRM())
    assert np.isnan(
        ref.dense_value(ref.one_hot(log.assign(done=False), "uniform", 0.9, ["a"]), "brm")
    )
    assert result.status is js.Status.INDEFINITE and np.isnan(result.value)


def test_brm_needs_repeated_pairs():
    states = np.random.default_rng(0).normal(size=(151, 2))
    log = numeric_log() | {"obs": states[:-1], "next_obs": states[1:]}
    with pytest.raises(ValueError, match="BRM needs a second outcome"):
        js.evaluate(log, discount=0.9, policy="uniform", algorithm=js.BRM())
