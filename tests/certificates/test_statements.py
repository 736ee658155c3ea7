"""What a certificate states, against plain loops and against the truth."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import reference as ref
from scipy import stats

import jaxstab as js
from jaxstab.certificates.confidence import Level
from jaxstab.numerics import keys

DATA, SPARE, TEST = (ref.random_transitions(seed, n) for seed, n in enumerate((20, 59, 15)))
ORDER, KEY = np.random.default_rng(0).integers(20, size=100), jax.random.key(0)
RULE = js.FittedSARSA(0.1, 7, 100)


def loop(data, order=ORDER):
    return ref.algorithm_1(data, order, 7, 0.1)


def replaced(row, source, index):
    return jax.tree.map(
        lambda x, new: np.concatenate([x[:row], new[index : index + 1], x[row + 1 :]]), DATA, source
    )


def gaps(w, other):
    losses = (ref.td_errors(TEST, x) ** 2 for x in (w, other))
    return np.linalg.norm(w - other), np.abs(np.subtract(*losses)).mean()


def lstd(data):
    u = data.features - data.discount[:, None] * data.next_features
    return np.linalg.solve(data.features.T @ u, data.reward @ data.features)


@pytest.mark.parametrize(
    ("algorithm", "fit"), [(RULE, loop), (js.LSTD(), lstd)], ids=["sarsa", "lstd"]
)
def test_every_number_against_a_plain_loop(algorithm, fit):
    order = ORDER if algorithm is RULE else None
    found = js.certify(algorithm, DATA, order=order, key=KEY, spare=SPARE, test=TEST)
    w, zeros = fit(DATA), jax.tree.map(np.zeros_like, DATA)
    removed = [fit(replaced(i, zeros, 0)) for i in range(20)]
    places = keys.indices(keys.stream(KEY, "spare places"), 59, 20)
    swapped = [fit(replaced(i, SPARE, j)) for j, i in enumerate(places.tolist())]
    both = found.parameter_gap, found.bellman_gap
    assert [x.expected for x in both] == pytest.approx(
        2 * np.mean([gaps(w, x) for x in removed], 0)
    )
    assert [x.quantile for x in both] == pytest.approx(np.max([gaps(w, x) for x in swapped], 0))
    left_out = [ref.td_errors(DATA, x)[i] ** 2 for i, x in enumerate(removed)]
    assert found.generalization_estimate == pytest.approx(
        np.mean(left_out - ref.td_errors(DATA, w) ** 2)
    )
    assert "no confidence level" in found.to_dict()["promises"]["expected"]
    assert max(map(len, str(found).splitlines())) <= 100 and json.dumps(found.to_dict())
    assert [len(panel.lines) for panel in js.plot(found).axes] == [0, 4, 4]


def test_the_generalization_estimate_leaves_out_whole_episodes():
    episodes = np.array([0, 1, 2, 3, 4, 5, 6] * 2 + [0, 0, 1, 5, 5, 5])
    found = js.certify(js.LSTD(), DATA, episodes=episodes, key=KEY)
    others = [lstd(jax.tree.map(lambda x, k=k: x[episodes != k], DATA)) for k in range(7)]
    left_out = [ref.td_errors(DATA, others[k])[i] ** 2 for i, k in enumerate(episodes)]
    expected = np.mean(left_out - ref.td_errors(DATA, lstd(DATA)) ** 2)
    assert found.generalization_estimate == pytest.approx(expected)


def test_the_key_gives_the_order_of_fit(x64):
    np.testing.assert_allclose(
        js.certify(RULE, DATA, key=KEY).weights, js.fit(RULE, DATA, key=KEY).weights
    )


def test_the_worst_over_a_pool():
    pool = ref.random_transitions(5, 4)
    found = js.certify(RULE, DATA, key=KEY, pool=pool, quantile=0.5, confidence=0.9)
    worst = []
    for draw, row in enumerate(keys.indices(keys.stream(KEY, "pool places"), 4, 20).tolist()):
        order = keys.indices(keys.stream(KEY, f"pool order {draw}"), 100, 20)
        losses = [ref.td_errors(pool, loop(replaced(row, pool, j), order)) ** 2 for j in range(4)]
        worst += [np.abs(a - b).max() for a in losses for b in losses]
    assert found.worst_over_pool == pytest.approx(max(worst))


@pytest.mark.parametrize("rows", [[0], [0, 0, 0]])
def test_a_pool_with_no_two_rows_to_compare_is_refused(rows):
    pool = jax.tree.map(lambda x: x[np.array(rows)], TEST)
    with pytest.raises(ValueError, match="at least two different rows"):
        js.certify(RULE, DATA, key=KEY, pool=pool)


@pytest.mark.slow
def test_the_bound_on_rewards_is_attained_until_the_ball_could_act():
    readout, found = np.arange(5.0), js.certify(RULE, DATA, order=ORDER)

    def read(change):
        return readout @ (loop(dataclasses.replace(DATA, reward=DATA.reward + change)) - loop(DATA))

    slopes = np.array([read(unit) for unit in np.eye(20)])
    np.testing.assert_allclose(found.reward_sensitivity(readout), slopes, atol=1e-12)
    worst = np.sign(slopes) * (np.abs(slopes) >= np.sort(np.abs(slopes))[-3])
    assert found.reward_bound(readout, num_rewards=3, size=2) == pytest.approx(read(2 * worst))
    beyond = found.reward_bound(readout, num_rewards=3, size=1000)
    assert beyond.verdict == "inapplicable" and beyond.formula != pytest.approx(read(1000 * worst))


@pytest.mark.parametrize(("size", "quantile"), [(59, 0.95), (200, 0.95), (40, 0.5)])
def test_the_rank_of_the_quantile_is_the_least_that_has_the_confidence(size, quantile):
    rank = Level(quantile, 0.95).upper_quantile(np.arange(1.0, size + 1))
    # The k-th of uniform draws follows a beta law.
    chances = [stats.beta.sf(quantile, k, size + 1 - k) for k in (rank - 1, rank)]
    assert chances[0] < 0.95 <= chances[1]


def test_the_bound_on_a_mean_holds_for_rare_large_draws_and_closes_in():
    random, level = np.random.default_rng(0), Level(0.95, 0.95)
    bounds = [level.upper_mean(10.0 * (random.random(60) < 0.03), 10) for _ in range(300)]
    assert np.mean(np.less(bounds, 0.3)) < 0.05
    assert 1 < level.upper_mean(2 * random.random(5000), 10) < 1.06


@pytest.mark.slow
def test_fixed_data_brings_its_episodes_and_its_held_out_rows():
    data = js.FixedData(ref.random_transitions(0, 800), episodes=np.arange(800) // 2)
    setup = js.certify(js.LSTD(), data, key=KEY).setup
    assert [setup[x] for x in ("unit", "units", "spare", "test_rows")] == ["episode", 320, 59, 42]


def test_a_fit_that_diverged_has_no_bounds():
    found = js.certify(js.TD(20.0, num_updates=100), DATA, key=KEY, spare=SPARE, test=TEST)
    assert found.status is js.Status.DIVERGED and "no bounds" in str(found) and js.plot(found)
    assert np.isnan([found.parameter_gap.expected, found.bellman_gap.quantile]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spare": TEST}, "needs at least 59 spare rows, and there are 15"),
        ({"spare": SPARE, "quantile": 0.99}, "needs at least 299 spare rows"),
        ({"spare": SPARE, "key": None}, "pass key="),
        ({"spare": SPARE, "episodes": np.arange(20) // 2}, "both episodes and spare_episodes"),
        ({"test": ref.random_transitions(0, d=3)}, r"test must have features of shape \(5,\)"),
        ({"episodes": np.zeros(20)}, "at least two episodes"),
        ({"confidence": 1}, "confidence must be above 0 and below 1"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        js.certify(js.LSTD(), DATA, **{"key": KEY} | options)


@pytest.mark.slow
def test_the_empirical_bound_on_the_excess_residual(x64):
    chain = js.ChainWalk(4, discount=0.3, features=js.Polynomial(1))
    runs = js.sweep(js.BellmanResidual(20_000), js.BRM(), chain, seeds=100)
    truth = runs["excess_residual"].quantile(0.95).item()
    bound = js.bounds.empirical_excess_residual(chain.sample_pairs(KEY, 20_000), chain)
    assert truth < bound < 50 * truth < js.bounds.excess_residual(chain, num_samples=20_000)
    few = js.bounds.empirical_excess_residual(chain.sample_pairs(KEY, 20), chain)
    assert few.verdict == "inapplicable"


@pytest.mark.parametrize("labels", [None, np.char.add("e", (np.arange(200) // 2).astype(str))])
def test_fixed_data_is_reported_by_its_own_rows(labels):
    rows = ref.random_transitions(0, 200)
    rows = dataclasses.replace(rows, reward=rows.reward + 100 * (np.arange(200) == 150))
    found = js.certify(js.LSTD(), js.FixedData(rows, episodes=labels), key=KEY)
    top, (index, units) = found.influential[0], (150, 200) if labels is None else (75, 100)
    assert top["index"] == np.nanargmax(found.removal_gaps) == index
    assert top.get("episode") == (None if labels is None else "e75")
    assert np.isnan(found.removal_gaps).sum() == units // 5
    slopes = found.reward_sensitivity(rows.features[0])
    assert slopes @ rows.reward == pytest.approx(rows.features[0] @ found.weights)


def test_a_seed_is_no_key():
    with pytest.raises(TypeError, match=r"jax\.random\.key\(0\)"):
        js.certify(js.LSTD(), DATA, key=0, spare=SPARE)
    with pytest.raises(TypeError, match=r"jax\.random\.key\(0\)"):
        js.fit(js.TD(), DATA, key=0)
