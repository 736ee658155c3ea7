"""The twins of a log, against `evaluate` on the changed log."""

import jax
import logs_reference as ref
import numpy as np
import pandas as pd
import pytest
import reference

import jaxstab as js
from jaxstab.numerics import keys
from jaxstab.numerics.keys import HostStream
from jaxstab.ope.certificate.second_fit import Split

# Four spare episodes are enough at this level.
FEW = {"quantile": 0.5, "confidence": 0.9}
TABLE = ref.simulate(ref.random_mdp(0, states=4), 20, seed=1)
# Each time limit leaves a row with no next state, and so takes rows that terminate out of the fit.
CUT = ref.limited(ref.simulate(ref.random_mdp(0, 3), 20, seed=2), 5).drop(columns="next_state")


def numeric(seed=0, episodes=20):
    random, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        state, length = random.normal(), int(random.integers(2, 9))
        for step in range(length):
            action = int(random.integers(2))
            following = 0.7 * state + action - 0.5 + 0.3 * random.normal()
            reward = np.sin(state) + action + random.normal()
            rows.append((episode, state, action, reward, following, step == length - 1))
            state = following
    return pd.DataFrame(rows, columns=TABLE.columns)


def changed(log, removed, added=None):
    """With the rows `added` in place of an episode's."""
    parts = [added if name == removed else rows for name, rows in log.groupby("episode")]
    return pd.concat([x for x in parts if x is not None], ignore_index=True)


def value(log, **options):
    return js.evaluate(log, discount=0.9, num_resamples=40, **options).value


def replacements(log, **options):
    """The gap in the value of the second fit for each spare episode, by `evaluate` alone."""
    split = Split.drawn(20, 4, 0)
    places = HostStream.REMOVALS.generator(0).choice(split.fitted, 4)
    part = log[log.episode.isin(split.fitted)]
    twins = [changed(part, i, log[log.episode == j]) for i, j in zip(places, split.spare)]  # noqa: B905
    return np.abs([value(x, **options) for x in twins] - np.array(value(part, **options)))


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("log", "options"),
    [
        (TABLE, {"policy": "logged", "algorithm": js.LSTD(0.01)}),
        (CUT, {"policy": "uniform"}),
        (TABLE, {"policy": "logged", "algorithm": js.BRM(0.01)}),
        (numeric(), {"policy": "logged", "features": js.Polynomial(2)}),
        (numeric(), {"policy": "uniform", "features": js.Polynomial(8), "algorithm": js.LSTD(0.1)}),
        pytest.param(numeric(), {"policy": "uniform", "features": js.Fourier(2)}, marks=slow),
    ],
    ids=["ridge", "no next states", "brm", "polynomial", "scaled by a ridge", "fourier"],
)
def test_every_twin_is_what_evaluate_gives(log, options):
    found = js.certify_log(log, discount=0.9, **options, **FEW)
    whole = value(log, **options)
    for entry in found.influential[:6]:
        without = value(changed(log, int(entry["episode"])), **options)
        assert entry["value_change"] == pytest.approx(without - whole, abs=1e-9)
    expected = replacements(log, **options)
    np.testing.assert_allclose(found.value_gap.replacements, expected, atol=1e-9)


def test_a_twin_drops_the_redundant_features_that_evaluate_would():
    """Two columns agree to a ten-millionth, but in one episode, without which they are one."""
    log, random = numeric(), np.random.default_rng(1)
    noise = np.where(log.episode == 3, 1e-4, 1e-7) * random.normal(size=(2, len(log)))
    log = log.assign(copy=log.state + noise[0], next_copy=log.next_state + noise[1])
    columns = {"state": ["state", "copy"], "next_state": ["next_state", "next_copy"]}
    options = {"policy": "uniform", "features": js.Polynomial(1), "columns": columns}
    found = js.certify_log(log, discount=0.9, **options)
    without = [value(changed(log, episode), **options) for episode in (3, 4)]
    expected = np.abs(np.subtract(without, value(log, **options)))
    np.testing.assert_allclose(found.value_gap.removals[3:5], expected, atol=1e-7)


def test_an_episode_takes_its_start_with_it():
    state = np.arange(200) % 2
    log = {"state": state, "action": 0 * state, "reward": 100.0 * state, "done": 1 + 0 * state}
    found = js.certify_log(log, discount=1, policy="logged")
    np.testing.assert_allclose(found.value_gap.removals, 50 / 199)
    # A fresh episode is of the other state half of the time, and then moves the mean by 100 / 200.
    assert found.value_gap.expected >= 0.25 and found.value_gap.quantile >= 0.5


def test_the_parameter_gap_does_not_count_a_change_in_the_basis_s_scale():
    log = numeric().assign(done=True, episode=lambda x: np.arange(len(x)))
    log["reward"] = 3 * log.state
    found = js.certify_log(log, discount=1, policy="uniform", features=js.Polynomial(2))
    assert found.removal_gaps.max() < 1e-9
    log = log.assign(action=0, reward=lambda x: x.reward + np.arange(len(x)) % 3)
    found = js.certify_log(log, discount=1, policy="uniform", features=js.Fourier(1))
    assert found.removal_gaps[log.state.argmax()] > 0 and "range of the states" in str(found.setup)


@slow
@pytest.mark.parametrize(
    ("log", "options"),
    [
        (TABLE, {"policy": "logged"}),
        (numeric(), {"policy": "uniform", "features": js.Polynomial(2)}),
    ],
    ids=["table", "numeric"],
)
def test_a_rule_s_replacements_are_what_evaluate_gives(log, options):
    options = options | {"algorithm": js.TD(0.1, num_updates=40)}
    found = js.certify_log(log, discount=0.9, **options, **FEW)
    expected = replacements(log, **options)
    np.testing.assert_allclose(found.value_gap.replacements, expected, atol=1e-9)
    assert "noise of that order" in str(found.warnings)


@slow
def test_a_rule_finds_a_removed_episode_absent_and_the_policy_without_it():
    rule = js.FittedSARSA(0.1, num_updates=300)
    found = js.certify_log(TABLE, discount=0.9, policy="logged", algorithm=rule)

    def fit(kept, size=None, place=0):
        """With `size` absent rows at this place among the others."""
        phi, reward, gammas, psi, start = ref.one_hot(kept, "logged", 0.9, ref.first_states(kept))
        index = np.insert(np.arange(len(kept)), place, [-1] * (size or 0)).astype(int)
        order = index[keys.indices(jax.random.key(0), 300, len(index))]
        rows = js.Transitions(phi, reward, gammas, psi)
        return start @ reference.algorithm_1(rows, order[order >= 0], 1, 0.1)

    lengths, plain, neutral = TABLE.groupby("episode").size(), [], []
    for episode, length in lengths.items():
        others, place = TABLE[TABLE.episode != episode], np.argmax(TABLE.episode == episode)
        plain.append(fit(others, length, place) - fit(TABLE))
        neutral.append(fit(others, lengths.drop(episode).mode()[0], place) - fit(TABLE))
    np.testing.assert_allclose(found.value_gap.removals, np.abs(plain), atol=1e-10)
    assert found.value_gap.expected == pytest.approx(2 * np.abs(neutral).mean())


def test_episodes_without_which_there_is_no_answer_are_found_and_listed_first():
    """Each of two episodes holds all the rows of one action, but for a single row of each."""
    log = numeric(episodes=300).assign(action=0)
    rare = log.episode.isin([40, 200])
    log.loc[rare, "action"] = log.episode[rare]
    log.loc[[0, 1], "action"] = 40, 200
    options = {"policy": "uniform", "features": js.Polynomial(1), "num_removals": 30}
    found = js.certify_log(log, discount=0.9, **options)
    assert [(int(x["episode"]), x["gap"]) for x in found.influential[:2]] == [
        (40, np.inf),
        (200, np.inf),
    ]
    assert found.parameter_gap.expected == np.inf and "In 2 twins of 30" in str(found.warnings)


def test_a_sample_of_removals_has_the_mean_of_all():
    log = ref.simulate(ref.random_mdp(0), 60, seed=1)
    options = {"discount": 0.9, "policy": "uniform"}
    every = js.certify_log(log, **options).value_gap.expected
    sampled = [
        js.certify_log(log, num_removals=20, seed=seed, **options).value_gap.expected
        for seed in range(25)
    ]
    assert np.mean(sampled) == pytest.approx(every, abs=3 * np.std(sampled) / 5)


@pytest.mark.parametrize("as_rows", [False, pytest.param(True, marks=slow)])
def test_one_unbroken_run_has_no_bounds(as_rows):
    random = np.random.default_rng(0)
    state = random.integers(4, size=401)
    log = {"s": state[:-1], "a": state[1:] % 2, "r": random.normal(size=400), "sp": state[1:]}
    options = {"discount": 0.9, "policy": "uniform"}
    if as_rows:
        found = js.certify(js.LSTD(), js.FixedData.from_log(log, **options), key=jax.random.key(0))
    else:
        found = js.certify_log(log, **options)
    assert found.parameter_gap.expected == found.parameter_gap.quantile == np.inf
    assert "not independent" in str(found.warnings) and "Bounds on" not in str(found)


@pytest.mark.parametrize("verb", [js.certify_log, js.FixedData.from_log])
@pytest.mark.parametrize("option", [{"horizon": 3}, {"start": "uniform"}])
def test_what_only_evaluate_can_be_asked_is_refused(verb, option):
    with pytest.raises(TypeError, match=f"unexpected keyword argument {next(iter(option))!r}"):
        verb(TABLE, discount=0.9, policy="uniform", **option)


def test_a_twin_without_an_action_of_the_policy_has_no_answer_even_with_a_ridge():
    log, spare = numeric(), Split.drawn(20, 4, 0).spare[0]
    log.loc[log.episode == spare, "action"] = 2
    options = {"policy": "uniform", "features": js.Polynomial(1), "algorithm": js.LSTD(0.01)}
    found = js.certify_log(log, discount=0.9, **options, **FEW)
    assert np.flatnonzero(np.isnan(found.removal_gaps)).tolist() == [spare]
    assert np.isnan(found.value_gap.quantile) and "the action '2'" in str(found.warnings)


@slow
def test_an_own_solve_gets_only_the_pairs_that_the_changed_log_holds():
    class Inverse(js.LSTD):
        def solve(self, data, key, initial_weights):
            differences = data.features - data.discount[:, None] * data.next_features
            weights = jax.numpy.linalg.solve(
                data.features.T @ differences, data.reward @ data.features
            )
            return js.Solution(weights, js.Status.OK)

    state = np.r_[np.arange(19) % 2, 2]
    log = {"state": state, "action": 0 * state, "reward": np.arange(20.0), "done": 1 + 0 * state}
    found = js.certify_log(log, discount=0.9, policy="logged", algorithm=Inverse())
    np.testing.assert_allclose(found.value_gap.removals, np.abs(np.arange(20) - 9.5) / 19)


@slow
def test_a_rule_s_removal_keeps_the_order_where_rows_lack_a_next_state():
    """An episode that the rule never draws, and that shares no state's policy, moves nothing."""
    log = ref.simulate(ref.random_mdp(0, 3), 40, seed=2)
    log = pd.concat([ref.limited(rows, 2 + k % 5) for k, rows in log.groupby("episode")])
    options = {"policy": "uniform", "algorithm": js.TD(0.1, num_updates=10)}
    found = js.certify_log(log.drop(columns="next_state"), discount=0.9, **options)
    assert 0 < np.count_nonzero(found.removal_gaps) <= 10
