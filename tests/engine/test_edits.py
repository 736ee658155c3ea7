"""A row that is removed is absent, whatever the rule: against plain loops that skip it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
from rules import Polyak

import jaxstab as js
from jaxstab.engine.edits import replace_masked_indices

DATA = ref.random_transitions(0, n=30)
ORDER = np.random.default_rng(1).integers(30, size=60)


def gaps_of(loop, order=ORDER):
    return [np.linalg.norm(loop(ref.without(order, order == i)) - loop(order)) for i in range(30)]


class Decaying(js.Iterative):
    """A step that would move the weights even on a row of zeros, and that reads the count."""

    divides: bool = js.static(default=False)
    num_updates = 60

    def step(self, w, row, count):
        after = 0.9 * w - row.features * (row.features @ w - row.reward) / (2 + count)
        return after + 0 * w / jnp.sum(row.features**2) if self.divides else after


@pytest.mark.parametrize("divides", [False, True])
def test_the_step_is_not_taken_and_the_count_goes_on(divides):
    def loop(order):
        w = np.zeros(5)
        for count, i in enumerate(order):
            if i != ref.ABSENT:
                w = 0.9 * w - DATA.features[i] * (DATA.features[i] @ w - DATA.reward[i]) / (
                    2 + count
                )
        return w

    result = js.certify(Decaying(divides), DATA, order=ORDER)
    np.testing.assert_allclose(result.removal_gaps, gaps_of(loop), rtol=0, atol=1e-12)


class Wrapper(js.Iterative):
    """Another rule, hidden from every shortcut."""

    inner: js.Iterative
    num_updates = 60

    def init(self, weights):
        return {"inner": self.inner.init(weights)}

    def step(self, state, row, count):
        return {"inner": self.inner.step(state["inner"], row, count)}

    def on_absent(self, state, count):
        return {"inner": self.inner.on_absent(state["inner"], count)}

    def weights(self, state):
        return self.inner.weights(state["inner"])


@pytest.mark.parametrize("radius", [100.0, 0.2])
def test_an_epoch_ends_although_its_last_row_is_absent(radius):
    rule = js.FittedSARSA(0.3, 4, 60, radius)
    expected = gaps_of(lambda order: ref.algorithm_1(DATA, order, 4, 0.3, radius))
    result = [js.certify(x, DATA, order=ORDER) for x in (rule, Wrapper(rule))]
    assert [x.setup["backend"] for x in result] == ["sarsa", "lanes"]
    assert ("fast method" in result[0].setup["twins"]) == (radius == 100)
    for certificate in result:
        np.testing.assert_allclose(certificate.removal_gaps, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("period", [1, 2])
def test_a_soft_target_moves_with_its_step_or_at_the_end_of_a_longer_epoch(period):
    order = np.r_[ORDER[:10], 7, 7, 7, ORDER[13:]]
    rule = js.TD(0.3, period, 0.2, 60, ridge=0.1)
    result = js.certify(rule, DATA, order=order, backend="scan")
    expected = gaps_of(lambda order: ref.td(DATA, order, 0.3, period, 0.2, 0.1), order)
    np.testing.assert_allclose(result.removal_gaps, expected, rtol=0, atol=1e-12)
    assert result.setup["twins"] == {"direct twins": 30} and result.setup["backend"] == "scan"


def test_a_rule_and_a_user_s_copy_of_it_have_the_same_gaps():
    rules = js.TD(0.3, 1, 0.2, 60), Polyak(0.3, 0.2, 60)
    np.testing.assert_allclose(*(js.certify(x, DATA, order=ORDER).removal_gaps for x in rules))


def test_the_other_rows_of_a_minibatch_stand_in_by_turns():
    index = jnp.arange(10, 15)
    absent = np.array([[1, 0, 1, 0, 1], [0, 0, 0, 1, 0], [0] * 5, [1] * 5], bool)
    filled = jax.vmap(replace_masked_indices, (None, 0))(index, absent).tolist()
    assert filled[:3] == [[11, 11, 13, 13, 11], [10, 11, 12, 10, 14], [10, 11, 12, 13, 14]]


def test_a_rule_that_builds_on_another_s_state_is_certified_as_it_is_fitted():
    class Restarting(js.TD):
        """It makes every other update, and now and then starts its target afresh."""

        def step(self, state, row, count):
            weights, target, _ = super().step(state, row, count)
            state = jax.lax.cond(count % 2, lambda: state, lambda: (weights, target, None))
            return jax.lax.cond(count % 10 == 9, lambda: self.init(state[0]), lambda: state)

    rule = Restarting(0.3, 4, num_updates=60)
    result = js.certify(rule, DATA, order=ORDER)
    np.testing.assert_allclose(result.weights, js.fit(rule, DATA, order=ORDER).weights, atol=1e-5)
    assert result.setup["precision"] == "float64"


def test_on_absent_must_keep_the_state_s_shape():
    class Wrong(Decaying):
        def on_absent(self, w, count):
            return w[:2]

    with pytest.raises(ValueError, match=r"Wrong\.on_absent must return a state like"):
        js.certify(Wrong(), DATA, order=ORDER)


@pytest.mark.parametrize("updates", [10, pytest.param(60, marks=pytest.mark.slow)])
def test_evaluate_removes_a_row_in_the_same_way(updates):
    """With fewer updates than rows, a run is given only the rows that it draws."""
    reward, rule = np.arange(20.0) ** 2 / 50, js.TD(0.1, num_updates=updates, optimizer=optax.adam)
    log = {"state": [0] * 20, "action": [0] * 20, "reward": reward, "done": [1] * 20}
    result = js.evaluate(log, discount=1, policy="logged", algorithm=rule, num_resamples=40)
    rows = js.Transitions(np.ones((20, 1)), reward, np.zeros(20), np.zeros((20, 1)))
    order = np.asarray(jax.random.bits(jax.random.key(0), (updates,), "uint32") % 20, int)
    whole, *twins = (
        ref.td(rows, ref.without(order, order == i), 0.1, descend=ref.adam())[0]
        for i in range(-1, 20)
    )
    np.testing.assert_allclose(result.influence, np.subtract(twins, whole), atol=1e-12)
    assert result.diagnostics["backend"] == "scan"


class OwnTarget(js.Iterative):
    """TD with a target that `follow` moves every 7 updates. It has no `on_absent`."""

    follow: object = js.static(default=None)
    num_updates = 60

    def init(self, w):
        return w, w

    def weights(self, state):
        return state[0]

    def step(self, state, row, count):
        w = js.sarsa_update(*state, row, step_size=0.05)
        return w, self.follow(w, state[1], count + 1)


@pytest.mark.parametrize(
    ("follow", "rate"),
    [
        (lambda w, target, t: jnp.where(t % 7 == 0, w, target), 1),
        (lambda w, target, t: optax.periodic_update(w, target, t, 7), 1),
        (lambda w, target, t: jnp.where(jnp.isin(t, 7 * jnp.arange(9)), w, target), 1),
        (jax.jit(lambda w, target, t: target + (t % 7 == 0) * 0.5 * (w - target)), 0.5),
    ],
)
def test_an_absent_row_does_not_skip_a_user_s_target_update(follow, rate):
    def loop(order):
        w = target = np.zeros(DATA.features.shape[1])
        for t, i in enumerate(order, 1):
            if i != ref.ABSENT:
                goal = DATA.reward[i] + DATA.discount[i] * DATA.next_features[i] @ target
                w = w - 0.05 * (DATA.features[i] @ w - goal) * DATA.features[i]
            target = target + (t % 7 == 0) * rate * (w - target)
        return w

    actual = js.certify(OwnTarget(follow), DATA, order=ORDER).removal_gaps
    np.testing.assert_allclose(actual, gaps_of(loop), atol=1e-9)


def test_an_absent_row_does_not_apply_stale_momentum_on_a_cyclic_schedule():
    class Cyclic(OwnTarget):
        def step(self, state, row, count):
            velocity = 0.5 * state[1] + row.features * row.reward
            return state[0] + velocity / (1 + count % 7), velocity

    def loop(order):
        w = velocity = np.zeros(DATA.features.shape[1])
        for t, i in enumerate(order):
            if i != ref.ABSENT:
                velocity = 0.5 * velocity + DATA.features[i] * DATA.reward[i]
                w = w + velocity / (1 + t % 7)
        return w

    actual = js.certify(Cyclic(), DATA, order=ORDER).removal_gaps
    np.testing.assert_allclose(actual, gaps_of(loop), atol=1e-6)
