"""The orders of draws, the learning curve, and the keys of a step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference as ref
from scipy import stats

import jaxstab as js
from jaxstab.engine.schedules import Schedule

DATA, KEY = ref.random_transitions(0), jax.random.key(0)
# Each row's reward is its index.
NUMBERED = js.Transitions(np.ones((7, 2)), np.arange(7.0), np.zeros(7), np.ones((7, 2)))


class Echo(js.Iterative):
    """The weights are the last row's reward, and a draw from the last step's key."""

    num_updates = 17

    def step(self, w, row, count, key):
        return jnp.stack([row.reward, jax.random.uniform(key)])


def path(order, key=KEY):
    return np.asarray(js.fit(Echo(), NUMBERED, key=key, order=order, record_every=1).path)


def test_the_named_orders():
    assert path("sequential")[:, 0].tolist() == [t % 7 for t in range(17)]
    first, second, rest = np.split(path("shuffled")[:, 0], [7, 14])
    assert sorted(first) == sorted(second) == [*range(7)] and len(set(rest)) == 3
    assert (first != second).any()
    assert (path("uniform") == path(None)).all()
    assert (path(None)[:, 0] == jax.random.bits(KEY, (17,), "uint32") % 7).all()


def test_every_shuffle_is_as_likely_and_minibatches_take_the_rows_in_turn():
    schedule = Schedule("shuffled", KEY)
    order = np.asarray(schedule.order(js.TD(num_updates=4800), 4))
    counts = np.unique(order.reshape(-1, 4), axis=0, return_counts=True)[1]
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > 1e-3
    assert (schedule.order(js.TD(num_updates=5, batch_size=3), 4).ravel() == order[:15]).all()


def test_each_update_gets_a_fresh_key_that_does_not_depend_on_the_order():
    draws = path("uniform")[:, 1]
    assert len(set(draws)) == 17 and (path("sequential")[:, 1] == draws).all()
    assert not set(draws) & set(path("uniform", jax.random.key(1))[:, 1])
    with pytest.raises(ValueError, match=r"Echo\.step takes a key: pass key="):
        path("sequential", None)


def test_a_step_whose_key_is_optional_runs_without_one():
    class Optional(js.Iterative):
        num_updates = 1

        def step(self, w, row, count, key=None):
            return w + (key is None)

    class WithItsOwn(Optional):
        def step(self, w, row, count, key=KEY):
            return w + (key is KEY)

    assert js.fit(Optional(), NUMBERED, order=[0]).weights.tolist() == [1, 1]
    assert js.fit(Optional(), NUMBERED, key=KEY).weights.tolist() == [0, 0]
    assert js.fit(WithItsOwn(), NUMBERED, key=jax.random.key(1)).weights.tolist() == [1, 1]


class Numbered:
    def sample(self, key, num_samples):
        ones = jnp.ones((num_samples, 2))
        return js.Transitions(ones, jnp.arange(float(num_samples)), 0 * ones[:, 0], ones)


@pytest.mark.parametrize(("changed", "order"), [("data", "sequential"), ("order", "shuffled")])
def test_twins_share_their_keys_and_follow_the_study_s_order(changed, order):
    study = js.Stability(7, 2, 1, changed, keep_weights=True, order=order)
    runs = js.sweep(study, Echo(), Numbered(), seeds=2)
    (rows, draws), (twin_rows, twin_draws) = (runs[x].values.T for x in ("weights", "twin_weights"))
    assert (draws == twin_draws).all() and len(np.unique(draws)) == 34
    assert (np.arange(7) == np.sort(rows[:7], 0).T).all() and (rows != twin_rows).any()
    if order == "sequential":
        assert (np.arange(17) % 7 == rows.T).all()
        assert set(twin_rows[rows != twin_rows]) == {7}
    else:
        assert (np.arange(7) == np.sort(twin_rows[:7], 0).T).all()


@pytest.mark.slow
def test_the_path_has_each_record_and_the_end(x64):
    rule, order = js.FittedSARSA(0.3, 4, 45, 0.5), np.arange(45) % 12
    result = js.fit(rule, DATA, order="sequential", record_every=20)
    expected = [ref.algorithm_1(DATA, order[:t], 4, 0.3, 0.5) for t in (20, 40, 45)]
    np.testing.assert_allclose(result.path, expected, rtol=1e-10)
    assert (result.path[-1] == result.weights).all() and result.backend == "scan"
    closed = js.fit(js.LSTD(), DATA, order="sequential", record_every=20)
    assert (closed.path == closed.weights[None]).all() and js.fit(js.LSTD(), DATA).path is None


class OwnSolve(js.TD):
    def solve(self, data, key, initial_weights):
        return super().solve(data, key, initial_weights)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: path("random"), "order must be one of 'uniform', 'shuffled', 'sequential'"),
        (lambda: js.Stability(order="epochs"), "order must be one of"),
        (lambda: js.fit(js.TD(), DATA, order="shuffled"), "TD draws its updates at random"),
        (lambda: js.fit(js.TD(), DATA, key=KEY, record_every=0), "record_every must be a whole"),
        (lambda: js.fit(OwnSolve(), DATA, order="sequential"), "cannot reach the updates"),
        (
            lambda: js.sweep(js.Stability(changed="order", order="sequential"), Echo(), Numbered()),
            "order='sequential' has only one",
        ),
        (
            lambda: js.compare_bounds(js.Stability(order="shuffled"), js.FittedSARSA(), js.Baird()),
            "proved for uniform draws",
        ),
    ],
)
def test_bad_input(ask, message):
    with pytest.raises(ValueError, match=message):
        ask()


@pytest.mark.optimized
def test_memory_does_not_grow_as_records_times_rows():
    """The divergence test evaluates every row at every record: 16 GB here, if done at once."""
    problem = js.RandomWalk(features="dependent")
    rows = jax.eval_shape(lambda key: problem.sample(key, 1_000_000), jax.random.key(0))
    rule = js.TD(num_updates=2000)
    fit = jax.jit(lambda rows: js.fit(rule, rows, order="sequential", record_every=1))
    assert fit.lower(rows).compile().memory_analysis().temp_size_in_bytes < 500e6
