import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from engine_runs import submitted
from reference import algorithm_1, random_transitions

import jaxstab as js
from jaxstab.engine.backends import coefficients
from jaxstab.engine.edits import Edit
from jaxstab.numerics import keys
from jaxstab.numerics.context import Tuning, tuned
from jaxstab.numerics.linear import Factored
from jaxstab.numerics.random_bits import fold_in, random_bits

KEY = jax.random.key(7)


def draws(count, size=12):
    return np.asarray(keys.indices(KEY, count, size))


@pytest.mark.parametrize("projection", ["l2", "box", "none"])
def test_both_schedules_follow_the_paper_on_random_problems(x64, projection):
    for seed in range(12):
        random, data = np.random.default_rng(seed), random_transitions(seed)
        period, w0 = int(random.choice([1, 6, 60])), random.normal(size=5)
        settings = {"step_size": random.uniform(0.01, 0.6), "radius": random.uniform(0.2, 3)}
        expected = algorithm_1(data, draws(60), period, *settings.values(), projection, w0)
        order = draws(60).reshape(-1, period)
        by_epoch = js.sarsa_epochs(w0, data, order, projection=projection, **settings)
        algorithm = js.FittedSARSA(
            target_period=period, num_updates=60, projection=projection, **settings
        )
        by_update = js.fit(algorithm, data, key=KEY, initial_weights=w0)
        np.testing.assert_allclose(by_epoch, expected, rtol=1e-10, atol=1e-13)
        np.testing.assert_allclose(by_update.weights, expected, rtol=1e-10, atol=1e-13)
        assert by_update.status == js.Status.OK


T = np.arange(50)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"step_size": 0.3}, 0.3),
        ({"step_size": 0.5, "decay": "inverse"}, 0.5 / (T + 1)),
        ({"step_size": 0.5, "decay": "inverse", "count_by": "epoch"}, 0.5 / (T // 7 + 1)),
        ({"step_size": optax.exponential_decay(0.5, 1, 0.9)}, 0.5 * 0.9**T),
        ({"step_size": lambda t: 0.5 / (1 + t) ** 2, "count_by": "epoch"}, 0.5 / (T // 7 + 1) ** 2),
        ({"step_size": 0.3, "optimizer": optax.sgd}, 0.3),
        ({"optimizer": optax.sgd(0.2)}, 0.2),
    ],
)
def test_step_sizes_with_a_period_that_does_not_divide(settings, steps):
    data = random_transitions(0)
    algorithm = js.FittedSARSA(target_period=7, num_updates=50, radius=0.7, **settings)
    weights = js.fit(algorithm, data, key=KEY).weights
    assert weights.dtype == jnp.float32
    np.testing.assert_allclose(weights, algorithm_1(data, draws(50), 7, steps, 0.7), atol=1e-5)


def test_momentum_carries_over_epochs(x64):
    data = random_transitions(1)
    w = target = velocity = np.zeros(5)
    for t, i in enumerate(draws(40)):
        target = w if t % 5 == 0 else target
        bootstrap = data.discount[i] * data.next_features[i] @ target
        error = data.features[i] @ w - data.reward[i] - bootstrap
        velocity = 0.9 * velocity + error * data.features[i]
        w = w - 0.1 * velocity
    algorithm = js.FittedSARSA(target_period=5, num_updates=40, optimizer=optax.sgd(0.1, 0.9))
    np.testing.assert_allclose(js.fit(algorithm, data, key=KEY).weights, w, rtol=1e-10)


def test_gradient_through_the_fit_matches_finite_differences(x64):
    data = random_transitions(2)

    def total(step_size, radius):
        algorithm = js.FittedSARSA(step_size, target_period=4, num_updates=30, radius=radius)
        return js.fit(algorithm, data, key=KEY).weights.sum()

    def reference(step_size, radius):
        return algorithm_1(data, draws(30), 4, step_size, radius).sum()

    by_step, by_radius = jax.jit(jax.grad(total, (0, 1)))(0.3, 0.5)
    assert by_step == pytest.approx((reference(0.300001, 0.5) - reference(0.299999, 0.5)) / 2e-6)
    assert by_radius == pytest.approx((reference(0.3, 0.500001) - reference(0.3, 0.499999)) / 2e-6)


@pytest.mark.parametrize("radius", [1.0, np.inf])
def test_gradient_is_finite_at_zero_weights(radius):
    data = random_transitions(2)

    def total(reward):
        changed = js.Transitions(data.features, reward, data.discount, data.next_features)
        return js.sarsa_epochs(np.zeros(5), changed, [[0], [1]], radius=radius).sum()

    gradient = jax.grad(total)(jnp.zeros(12))
    assert gradient[1] == pytest.approx(0.05 * data.features[1].sum(), rel=1e-5)


def test_vmap_over_datasets_and_periods():
    sets = [random_transitions(seed) for seed in range(3)]
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *sets)

    def run(period, data):
        return js.fit(js.FittedSARSA(0.2, period, 30), data, key=KEY).weights

    weights = jax.jit(jax.vmap(run))(jnp.array([1, 4, 9]), stacked)
    expected = [algorithm_1(d, draws(30), k, 0.2) for d, k in zip(sets, [1, 4, 9], strict=True)]
    np.testing.assert_allclose(weights, expected, atol=1e-5)


def test_float32_data_stay_float32_under_x64_and_strict_promotion(x64):
    data = jax.tree.map(lambda x: x.astype(np.float32), random_transitions(0))
    with jax.numpy_dtype_promotion("strict"):
        assert js.fit(js.FittedSARSA(num_updates=9), data, key=KEY).weights.dtype == jnp.float32
        assert js.fit(js.LSTD(), data).weights.dtype == jnp.float32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "lanes", "projection"),
    [
        (1, 1, "l2"),
        (140, 11, "l2"),
        (8, 6, "none"),
        (700, 3, "box"),
        (2048, 2, "l2"),
        (5000, 2, "box"),
    ],
)
def test_results_do_not_depend_on_the_cpu_tricks(width, lanes, projection):
    data = jax.tree.map(jnp.asarray, random_transitions(3, d=width))
    periods, radii = np.arange(lanes) * 3 + 1, np.geomspace(0.01, 50, lanes)

    def run(period, radius):
        algorithm = js.FittedSARSA(0.3, period, 45, radius, projection)
        return submitted(algorithm, data, keys.indices(KEY, 45, 12), jnp.zeros(width), 20).path

    with tuned(Tuning(sequential=True)):
        weights = jax.jit(jax.vmap(run))(periods, radii)
    for lane, period, radius in zip(weights, periods, radii, strict=True):
        expected = [
            algorithm_1(data, draws(45)[:t], period, 0.3, radius, projection) for t in (20, 40, 45)
        ]
        np.testing.assert_allclose(lane, expected, atol=2e-5)


def on_a_cpu(data, order, every, projection, start, swap=None, step_size=0.3):
    """A function from periods and radii to their runs, side by side."""

    def run(period, radius):
        algorithm = js.FittedSARSA(step_size, period, len(order), radius, projection)
        with tuned(Tuning(sequential=True)):
            return submitted(algorithm, data, order, start, every, swap and Edit(*swap))

    return jax.jit(jax.vmap(run))


@pytest.mark.parametrize("projection", ["l2", "none"])
def test_coefficients_follow_a_twin_from_any_start(x64, projection):
    data, new = (jax.tree.map(jnp.asarray, random_transitions(seed, d=30)) for seed in (3, 4))
    order, start = draws(45), jnp.linspace(-0.2, 0.3, 30)
    swap = order[1], jax.tree.map(lambda x: x[0], new)
    twin = jax.tree.map(lambda x, row: x.at[swap[0]].set(row), data, swap[1])
    periods, radii = np.repeat([1, 2, 20, 2**31 - 1], 3), np.tile([0.3, 1.5, np.inf], 4)
    assert coefficients.is_cost_effective(12, 30, 45, 20)
    result = on_a_cpu(data, order, 20, projection, start, swap)(periods, radii)
    for lane, (period, radius) in enumerate(zip(periods, radii, strict=True)):
        expected = [
            algorithm_1(twin, order[:t], period, 0.3, radius, projection, start)
            for t in (20, 40, 45)
        ]
        np.testing.assert_allclose(result.path[lane], expected, rtol=1e-9)
        rule = js.FittedSARSA(0.3, period, 45, radius, projection)
        plain = js.fit(rule, twin, order=order, initial_weights=start)
        assert projection == "none" or result.solution.projected[lane] == plain.projected


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(("step_size", "radius"), [(0.3, 100), (0.3, 0.5), (1e-4, 0.02), (1e5, 3)])
def test_coefficients_keep_their_digits_to_their_limit(step_size, radius):
    """Rows come in pairs that differ only in their reward, so the coefficients grow for ever."""
    data = jax.tree.map(lambda x: jnp.concatenate([x, x]), random_transitions(5, n=6, d=30))
    data, order = dataclasses.replace(data, reward=jnp.arange(12.0) / 6), draws(12_000)
    assert coefficients.is_cost_effective(
        12, 30, 12_000, 12_000
    ) and not coefficients.is_cost_effective(12, 30, 12_001, 99)
    periods = np.array([1, 5])
    run = on_a_cpu(data, order, 12_000, "l2", jnp.zeros(30), step_size=step_size)
    for result, period in zip(run(periods, np.full(2, 1.0 * radius)).path, periods, strict=True):
        expected = algorithm_1(data, order, period, step_size, radius)
        assert np.linalg.norm(result[-1] - expected) < 2e-4 * np.linalg.norm(expected)


def test_coefficients_fail_as_weights_do():
    data = jax.tree.map(jnp.asarray, random_transitions(0, d=30))
    run = on_a_cpu(data, draws(300), 300, "l2", jnp.zeros(30), step_size=1e3)
    status = run(np.array([0, 1, 300, 1]), np.array([1, 1, 1, -1.0])).solution.status
    assert status.tolist() == [js.Status.DIVERGED, js.Status.OK, *[js.Status.DIVERGED] * 2]


def test_fused_random_words_are_jax_s_own():
    for key in (KEY, jax.random.PRNGKey(2**31 - 1), jax.random.key(1, impl="rbg")):
        expected = jax.random.bits(key, (33, 3), jnp.uint32)
        np.testing.assert_array_equal(random_bits(key, (33, 3)), expected)
        for number in (0, np.uint32(2**32 - 1)):
            assert jnp.all(fold_in(key, number) == jax.random.fold_in(key, number))


def test_factored_features_equal_plain_ones():
    random = np.random.default_rng(0)
    values, actions = random.normal(size=(2, 12, 3)).astype("f"), random.integers(2, size=(12, 1))
    policy = random.dirichlet([1, 1], 12).astype("f")
    rest = random.normal(size=12), np.full(12, 0.9)
    now = Factored(values[0], actions, np.ones((12, 1), "f"), 2)
    then = Factored(values[1], np.tile([0, 1], (12, 1)), policy, 2)
    blocks = [
        (p[:, :, None] * v[:, None]).reshape(12, 6)
        for p, v in zip([np.eye(2)[actions[:, 0]], policy], values, strict=True)
    ]
    weights = js.fit(js.FittedSARSA(0.1, 3, 30), js.Transitions(now, *rest, then), key=KEY).weights
    expected = algorithm_1(js.Transitions(blocks[0], *rest, blocks[1]), draws(30), 3, 0.1)
    np.testing.assert_allclose(weights, expected, atol=1e-5)


@pytest.mark.parametrize("projection", ["l2", "box", "none"])
def test_overflow_is_diverged_whatever_the_projection(projection):
    algorithm = js.FittedSARSA(50.0, 500, 1000, projection=projection)
    solution = js.fit(algorithm, random_transitions(0), key=KEY)
    assert solution.status == js.Status.DIVERGED
    assert "smaller step size" in solution.message


def test_huge_weights_are_projected_to_the_sphere():
    weights = js.sarsa_epochs(np.full(5, 1e25), random_transitions(0), [[0]], step_size=0, radius=2)
    np.testing.assert_allclose(weights, 2 / np.sqrt(5), rtol=1e-6)


def test_traced_mistakes_are_not_plausible_numbers():
    data = random_transitions(0)
    assert np.isnan(jax.jit(js.sarsa_epochs)(np.zeros(5), data, jnp.array([[0, 12]]))).all()
    run = jax.jit(lambda k: js.fit(js.FittedSARSA(target_period=k, num_updates=5), data, key=KEY))
    assert run(0).status == js.Status.DIVERGED


def test_a_schedule_that_ends_at_zero_is_valid():
    data, algorithm = random_transitions(0), js.FittedSARSA(optax.linear_schedule(0.05, 0, 1000))
    expected = algorithm_1(data, draws(5000), 1, 0.05 * np.clip(1 - np.arange(5000) / 1000, 0, 1))
    np.testing.assert_allclose(js.fit(algorithm, data, key=KEY).weights, expected, atol=1e-4)
