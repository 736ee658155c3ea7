"""Twins that differ in an episode, against `fit` on the changed data."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
import trace_reference

import jaxstab as js
from jaxstab.numerics import keys

KEY = jax.random.key(0)
LENGTHS, SPARE_LENGTHS = [1, 4, 4, 2, 9, 4], [4, 1, 12, 4, 3, 4]
# Four spare episodes are enough at this level.
FEW = {"quantile": 0.5, "confidence": 0.9}


def create_simulator(seed, lengths, make=ref.random_transitions):
    rows = jax.tree.map(np.asarray, make(seed, sum(lengths)))
    edges = np.cumsum([0, *lengths])
    return [jax.tree.map(lambda x, k=k: x[slice(*k)], rows) for k in itertools.pairwise(edges)]


def joined(episodes):
    return jax.tree.map(lambda *x: np.concatenate(x), *episodes)


def labels(episodes):
    return np.repeat(np.arange(len(episodes)), [len(x.reward) for x in episodes])


def constant(rewards, feature=1.0):
    """Rows whose fit is the mean reward."""
    ones = np.ones((len(rewards), 1))
    return js.Transitions((ones.T * feature).T, np.array(rewards, float), 0 * ones[:, 0], ones)


def flat(weights):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(weights)])


def certified(algorithm, data, spare=None, **options):
    if spare is not None:
        options |= {"spare": joined(spare), "spare_episodes": labels(spare)} | FEW
    return js.certify(algorithm, joined(data), episodes=labels(data), key=KEY, **options)


def replaced(data, spare):
    """Each dataset that has a spare episode in the place that the certificate draws for it."""
    places = keys.indices(keys.stream(KEY, "spare places"), len(spare), len(data)).tolist()
    return [[*data[:i], new, *data[i + 1 :]] for i, new in zip(places, spare, strict=True)]


def gaps(fit, data, twins):
    return [np.linalg.norm(flat(fit(joined(x))) - flat(fit(joined(data)))) for x in twins]


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (js.LSTD(0.1), {}),
        (js.FittedSARSA(0.1, 3, 40), {}),
        pytest.param(js.LSTD(0.1), {"backend": "scan"}, marks=pytest.mark.slow),
        pytest.param(js.TD(0.1, num_updates=40), {"order": "shuffled"}, marks=pytest.mark.slow),
        pytest.param(
            js.TD(0.01, num_updates=8, batch_size=3, optimizer=optax.adam),
            {"order": "sequential"},
            marks=pytest.mark.study,
        ),
    ],
)
def test_a_replacement_is_the_user_s_own_refit(x64, algorithm, options):
    data, spare = create_simulator(0, LENGTHS), create_simulator(1, SPARE_LENGTHS)
    found = certified(algorithm, data, spare, **options)
    fit = lambda rows: js.fit(algorithm, rows, key=KEY, **options).weights  # noqa: E731
    expected = gaps(fit, data, replaced(data, spare))
    np.testing.assert_allclose(found.parameter_gap.replacements, expected, atol=1e-11)


def test_a_spare_episode_keeps_the_order_of_its_rows():
    same, order = create_simulator(0, [5]) * 6, np.arange(60) % 30
    found = certified(js.TD(0.1, num_updates=60), same, same, order=order)
    assert found.parameter_gap.quantile == 0 < found.parameter_gap.expected < np.inf
    assert "has another length" in found.to_dict()["promises"]["expected"]


def test_the_bound_in_expectation_holds_where_lengths_are_tied_to_rewards():
    """Every dataset of five episodes, each of one row with reward 10 or of 12 rows with none."""
    kinds, rule = [[10.0], [0.0] * 12], js.FittedSARSA(0.1, num_updates=40)

    def fit(chosen):
        rows = constant(np.concatenate([kinds[k] for k in chosen]))
        return ref.algorithm_1(rows, np.arange(40) % len(rows.reward), 1, 0.1)[0]

    def without(chosen, i):
        """With as many absent rows in its place as most of the others have."""
        others = chosen[:i] + chosen[i + 1 :]
        slot = [np.nan] * (12 if sum(others) > 2 else 1)
        rewards = np.concatenate([slot if j == i else kinds[k] for j, k in enumerate(chosen)])
        order = np.arange(40) % len(rewards)
        order = order[~np.isnan(rewards[order])]
        return ref.algorithm_1(constant(np.nan_to_num(rewards)), order, 1, 0.1)[0]

    def bound(chosen):
        return 2 * np.mean([abs(fit(chosen) - without(chosen, i)) for i in range(5)])

    every = list(itertools.product([0, 1], repeat=5))
    truth = [
        abs(fit(x) - fit((*x[:i], new, *x[i + 1 :])))
        for x, i, new in itertools.product(every, range(5), [0, 1])
    ]
    assert np.mean([*map(bound, every)]) >= np.mean(truth)
    for chosen in (0, 1, 1, 0, 1), (1, 0, 0, 0, 1):
        found = certified(rule, [constant(kinds[k]) for k in chosen], order="sequential")
        assert found.parameter_gap.expected == pytest.approx(bound(chosen))
        assert found.parameter_gap.expected != pytest.approx(2 * found.removal_gaps.mean())


def trajectories(seed, lengths):
    def rows(seed, size):
        first = np.isin(np.arange(size), np.cumsum([0, *lengths]))
        ratio = np.random.default_rng(seed).choice([0.5, 1, 1.5], size)
        return dataclasses.replace(ref.random_transitions(seed, size), first=first, ratio=ratio)

    return create_simulator(seed, lengths, rows)


@pytest.mark.parametrize(
    ("algorithm", "kind", "settings"),
    [
        (js.LSTD(0.01, trace=0.8), "lstd", {"ridge": 0.01}),
        (js.TD(0.05, num_updates=50, trace=0.8, max_ratio=1.0), "td", {"cap": 1}),
        pytest.param(
            js.TDRC(0.05, num_updates=50, trace=0.8), "tdrc", {"beta": 1}, marks=pytest.mark.slow
        ),
        pytest.param(js.EmphaticTD(0.05, 0.8, 50), "emphatic", {}, marks=pytest.mark.slow),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_traces(algorithm, kind, settings):
    data, spare = trajectories(0, LENGTHS), trajectories(1, SPARE_LENGTHS)

    def fit(rows, skipped=()):
        order = np.arange(len(rows.reward) if kind == "lstd" else 50) % len(rows.reward)
        order = order[~np.isin(order, skipped)]
        return trace_reference.fitted(kind, rows, order, 0.05, 0.8, **settings)

    rows = joined(data)
    found = js.certify(algorithm, rows, spare=joined(spare), order="sequential", key=KEY, **FEW)
    removed = [fit(rows, np.flatnonzero(labels(data) == i)) - fit(rows) for i in range(6)]
    np.testing.assert_allclose(found.removal_gaps, np.linalg.norm(removed, axis=1), atol=1e-10)
    expected = gaps(fit, data, replaced(data, spare))
    np.testing.assert_allclose(found.parameter_gap.replacements, expected, atol=1e-10)
    assert found.setup["unit"] == "episode" and np.isfinite(found.parameter_gap.expected)


@pytest.mark.slow
def test_a_trace_on_fixed_data_whose_episodes_are_interleaved():
    episodes, algorithm = trajectories(0, [3] * 20), js.LSTD(trace=0.5)
    by_step = np.arange(60).reshape(20, 3).T.ravel()
    mixed = jax.tree.map(lambda x: x[by_step], dataclasses.replace(joined(episodes), first=None))
    found, plain = (
        js.certify(algorithm, js.FixedData(rows, episodes=names), key=KEY)
        for rows, names in ((mixed, by_step // 3), (joined(episodes), None))
    )
    fitted = np.flatnonzero(np.isfinite(found.removal_gaps))
    rows = joined([episodes[k] for k in fitted])
    weights = trace_reference.fitted("lstd", rows, range(48), decay=0.5)
    np.testing.assert_allclose(found.weights, weights)
    np.testing.assert_allclose(found.removal_gaps, plain.removal_gaps)
    slopes = found.reward_sensitivity(np.ones(5))
    assert slopes @ mixed.reward == pytest.approx(weights.sum())


@pytest.mark.slow
def test_several_networks(x64):
    small = js.MLP((3,), jnp.tanh)
    rule = js.IQL(0.05, value=small, state_value=small, actor=small, num_updates=12, batch_size=2)
    data = create_simulator(0, [2, 3, 3], ref.random_experience)
    spare = create_simulator(1, [3, 3, 3, 3], ref.random_experience)
    found = certified(rule, data, spare, test=ref.random_experience(2))
    expected = gaps(lambda x: js.fit(rule, x, key=KEY).weights, data, replaced(data, spare))
    np.testing.assert_allclose(found.parameter_gap.replacements, expected, atol=1e-11)
    assert 0 < found.policy_gap.expected < np.inf and 0 < found.policy_gap.quantile <= 1


def test_a_replacement_that_diverges_is_no_number_and_the_promise_says_so():
    rule, data = js.TD(0.05, num_updates=400), constant(np.arange(20) % 2)
    assert "makes the fit fail" in str(js.certify(rule, data, key=KEY).to_dict()["promises"])
    spare = constant([1] * 4, np.array([1, 1, 15, 1]))
    found = js.certify(rule, data, order="sequential", key=KEY, spare=spare, **FEW)
    assert np.isnan(found.parameter_gap.replacements).tolist() == [False, False, True, False]
    assert found.parameter_gap.expected == found.parameter_gap.quantile == np.inf
    assert "In 1 twin of 4 with one row replaced, the fit diverged" in found.warnings[0]


def test_a_spare_episode_has_no_say_in_the_status_of_the_other_fits():
    data, spare = [constant([0, 1])] * 4, [constant([1, 0])] * 3 + [constant([0], 1e4)]
    found = certified(js.TD(0.1, num_updates=40), data, spare)
    assert found.status is js.Status.OK
    assert np.isfinite(found.parameter_gap.replacements[:3]).all()


def test_a_row_without_which_there_is_no_answer_matters_most():
    rows = js.Transitions([[1.0]] * 3, [1, 2, 3], [1, 0, 1], [[1.0]] * 3)
    found = js.certify(js.LSTD(), rows)
    assert found.influential[0] == {"index": 1, "gap": np.inf} and "no answer" in str(found)
    assert js.plot(found).axes[0].texts and found.to_dict()["influential"][0]["gap"] is None


def one_run():
    return joined(trajectories(0, [24]))


@pytest.mark.parametrize(
    ("algorithm", "rows", "options", "reason"),
    [
        (js.LSTD(), one_run, {}, "one unbroken run"),
        (js.LSTD(trace=0.5), one_run, {"episodes": np.arange(24) // 4}, "not independent"),
        (
            js.FittedSARSA(0.1, 3, 40),
            lambda: joined(create_simulator(0, LENGTHS)),
            {"episodes": np.repeat(np.arange(6), LENGTHS), "order": np.arange(40) % 24},
            "use order='uniform'",
        ),
        (
            js.FittedSARSA(0.1, 3, 40),
            lambda: joined(create_simulator(0, LENGTHS)),
            {"episodes": np.arange(24) % 5},
            "sort the rows by episode",
        ),
    ],
    ids=["one run", "cut episodes", "given order", "interleaved"],
)
def test_without_a_proof_there_is_no_bound(algorithm, rows, options, reason):
    found = js.certify(algorithm, rows(), key=KEY, **options)
    assert found.parameter_gap.expected == np.inf and np.isfinite(found.removal_gaps).all()
    report = " ".join(str(found).split())
    assert reason in report and "Bounds on" not in report


def test_a_given_order_gives_no_quantile_for_spare_episodes_of_another_length():
    data, spare = create_simulator(0, [4] * 6), create_simulator(1, SPARE_LENGTHS)
    found = certified(js.FittedSARSA(0.1, 3, 40), data, spare, order=np.arange(40) % 24)
    assert found.parameter_gap.quantile == found.parameter_gap.mean == np.inf
    assert np.isfinite(found.parameter_gap.replacements).tolist() == [x == 4 for x in SPARE_LENGTHS]


def test_fixed_data_whose_labels_cut_an_episode_has_no_bounds():
    found = js.certify(js.LSTD(), js.FixedData(one_run(), episodes=np.arange(24) // 2), key=KEY)
    assert found.parameter_gap.expected == np.inf and "not independent" in str(found.warnings)


@pytest.mark.slow
def test_a_sample_of_resized_twins_follows_the_key():
    """Only the first episode is ever read, so a sample either holds it or gives 0."""
    data = [constant(np.ones(3 + k % 20)) for k in range(200)]
    rows, rule = joined([constant([1, 1]), *data]), js.TD(0.5, num_updates=2)
    options = {"episodes": labels([constant([1, 1]), *data]), "order": "sequential"}
    every = js.certify(rule, rows, **options).parameter_gap.expected
    assert every == pytest.approx(2 * 0.75 / 201)
    sampled = [
        js.certify(rule, rows, key=jax.random.key(k), **options).parameter_gap.expected
        for k in range(8)
    ]
    # All lengths are as common, so each of the 201 is resized, and 100 stand for them.
    assert np.unique(np.round(np.divide(sampled, every), 6)).tolist() == [0, 2.01]
