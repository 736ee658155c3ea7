"""The default stability sweep as one would write it without jaxstab: NumPy, Numba and plain JAX.

Each shares a seed's data between the periods and its held-out set between all grid points, works
in float32, uses every core, and returns an array [variable, period, undersampling, seed, step].
"""

import concurrent.futures
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numba
import numpy as np

import jaxstab as js
from benchmarks.harness import CORES
from jaxstab import sweep

PERIODS, UNDERSAMPLING = (1, 10, 100, 1000), (1.0, 0.3, 0.1, 0.03)
VARIABLES = "parameter_gap", "bellman_gap", "true_error", "true_error_gap", "generalization_gap"
SAMPLES, HELD_OUT, UPDATES, EVERY, WIDTH = 100, 500, 5000, 100, 140
STEP, RADIUS, GAMMA = np.float32(0.05), np.float32(100), np.float32(0.99)
RECORDS = UPDATES // EVERY


class Draws(NamedTuple):
    """One seed's randomness. Row SAMPLES of the data is the twin's version of row `changed`."""

    features: Any  # [undersampling, SAMPLES + 1, WIDTH]
    discounted: Any  # g psi, of the same shape
    reward: Any
    held_out: Any  # phi - g psi, [HELD_OUT, WIDTH]
    held_out_reward: Any
    order: Any
    changed: Any


def jaxstab_sweep(seeds: int, options: dict[str, Any] | None = None) -> np.ndarray:
    """The sweep that the baselines are held against."""
    over = {"target_period": PERIODS, "undersampling": UNDERSAMPLING}
    parts = js.Stability(), js.FittedSARSA(), js.BoyanChain()
    runs = sweep(*parts, seeds=seeds, over=over, progress=False, **options or {})
    return np.stack([runs[name].values for name in VARIABLES])


@jax.jit
def jaxstab_draws(seed: Any) -> Draws:
    """The very draws that jaxstab makes for this seed."""
    # Imported here, since this module must also load under commits with another layout.
    from jaxstab.numerics import keys

    key = keys.seed_key(0, seed)
    data = jax.vmap(lambda u: js.BoyanChain(u).sample(keys.stream(key, "data"), SAMPLES + 1))(
        jnp.array(UNDERSAMPLING)
    )
    held = js.BoyanChain().sample_target(keys.stream(key, "held out"), HELD_OUT)
    return Draws(
        data.features,
        data.discount[..., None] * data.next_features,
        data.reward,
        held.features - held.discount[:, None] * held.next_features,
        held.reward,
        keys.indices(keys.stream(key, "order"), UPDATES, SAMPLES),
        keys.indices(keys.stream(key, "changed row"), 1, SAMPLES)[0],
    )


_FACTORS = np.array(list(itertools.combinations_with_replacement(range(5), 4))).T
_CODE = np.maximum(0, 1 - abs(np.arange(13)[:, None] - 4 * np.arange(4)) / 4).astype("f")


def _monomials(code: np.ndarray) -> np.ndarray:
    padded = np.vstack([np.ones(len(code), "f"), code.T])
    return functools.reduce(np.multiply, (padded[factor] for factor in _FACTORS)).T


@functools.cache
def _chain() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The visit counts, and the noise-free pairs' features and values."""
    visits, values, q = np.eye(14)[0], np.zeros(14), np.zeros((12, 2))
    for s in range(12):
        visits[s + 1 : s + 3] += visits[s] / 2
        back = 11 - s
        q[back] = (-2 if back == 11 else -3) + 0.99 * values[back + 1 : back + 3]
        values[back] = q[back].mean()
    pairs = np.kron(np.eye(2, dtype="f")[None], _monomials(_CODE[:12])[:, None])
    return visits[:12], pairs.reshape(24, WIDTH), q.ravel().astype("f")


def numpy_draws(seed: int) -> Draws:
    """Independent draws from NumPy's generator, of the same distribution."""
    random = np.random.default_rng(seed)

    def sample(size: int, undersampling: float) -> tuple[np.ndarray, ...]:
        weights = _chain()[0] * np.where(np.arange(12) < 4, undersampling, 1)
        state, action = (
            random.choice(12, size, p=weights / weights.sum()),
            random.integers(2, size=size),
        )
        following = np.minimum(state + action + 1, 12)
        noise = (random.random((2 * size, 4), "f") - 0.5) / 4
        seen = _monomials(_CODE[np.concatenate([state, following])] + noise)
        features = np.zeros((size, 2, WIDTH // 2), "f")
        features[np.arange(size), action] = seen[:size]
        discounted = np.tile(seen[size:] * (GAMMA / 2 * (following < 12))[:, None], 2)
        reward = np.where(state == 11, -2, -3) + random.standard_normal(size).clip(-4, 4)
        return features.reshape(size, WIDTH), discounted, reward.astype("f")

    data = map(np.stack, zip(*(sample(SAMPLES + 1, u) for u in UNDERSAMPLING), strict=True))
    features, discounted, reward = sample(HELD_OUT, 1)
    order = random.integers(SAMPLES, size=UPDATES)
    return Draws(*data, features - discounted, reward, order, random.integers(SAMPLES))


def metrics(xp: Any, weights: Any, draws: Draws) -> Any:
    """The variables, from one seed's weights [undersampling, twin, record, WIDTH]."""
    _, pairs, q = _chain()
    flat, shape = weights.reshape(-1, WIDTH), (*weights.shape[:-1], -1)
    loss = flat @ draws.held_out.T
    loss -= draws.held_out_reward
    loss *= loss
    loss = loss.reshape(shape)
    error = xp.linalg.norm(flat @ pairs.T - q, axis=1).reshape(shape[:-1])
    rows = (draws.features - draws.discounted)[:, :SAMPLES].swapaxes(1, 2)
    training = (weights[:, 0] @ rows - draws.reward[:, None, :SAMPLES]) ** 2
    return xp.stack(
        [
            xp.linalg.norm(weights[:, 0] - weights[:, 1], axis=-1),
            abs(loss[:, 0] - loss[:, 1]).mean(-1),
            error[:, 0],
            abs(error[:, 0] - error[:, 1]),
            loss[:, 0].mean(-1) - training.mean(-1),
        ]
    )


def _twin_orders(xp: Any, draws: Draws) -> Any:
    twin = xp.where(draws.order == draws.changed[..., None], SAMPLES, draws.order)
    return xp.stack([draws.order, twin], -2)


def _project(xp: Any, weights: Any) -> Any:
    length = xp.sqrt(xp.einsum("...d,...d", weights, weights))[..., None]
    return weights * (RADIUS / xp.maximum(length, RADIUS))


def _on_host(
    updates: Callable[..., np.ndarray], seeds: range, draw: Callable[..., Draws]
) -> list[Any]:
    """A batch of seeds. `updates` gives [seed, undersampling, twin, period, record, WIDTH]."""
    each = [Draws(*map(np.asarray, draw(seed))) for seed in seeds]
    batch = Draws(*map(np.stack, zip(*each, strict=True)))
    weights = updates(*batch[:3], _twin_orders(np, batch))
    merged = weights.reshape(*weights.shape[:3], -1, WIDTH)
    return [metrics(np, w, draws) for w, draws in zip(merged, each, strict=True)]


def _batches(seeds: int, size: int) -> list[range]:
    return [range(start, min(start + size, seeds)) for start in range(0, seeds, size)]


def _arranged(batches: Any) -> np.ndarray:
    results = np.concatenate(list(batches))
    return results.reshape(*results.shape[:3], len(PERIODS), RECORDS).transpose(1, 3, 2, 0, 4)


def _numpy_updates(features: Any, discounted: Any, reward: Any, orders: Any) -> np.ndarray:
    seeds, levels = features.shape[:2]
    weights = np.zeros((len(PERIODS), seeds, levels, 2, WIDTH), features.dtype)
    target, records = weights.copy(), []
    offsets = np.arange(seeds * levels).reshape(seeds, levels, 1) * (SAMPLES + 1)
    features, discounted = features.reshape(-1, WIDTH), discounted.reshape(-1, WIDTH)
    for t in range(1, UPDATES + 1):
        rows = offsets + orders[:, None, :, t - 1]
        phi = features.take(rows, 0)
        error = (
            np.vecdot(weights, phi)
            - reward.take(rows)
            - np.vecdot(target, discounted.take(rows, 0))
        )
        weights -= (STEP * error)[..., None] * phi
        for k, period in enumerate(PERIODS):
            if t % period == 0:
                weights[k] = target[k] = _project(np, weights[k])
        if t % EVERY == 0:
            records.append(_project(np, weights))
    return np.stack(records).transpose(2, 3, 4, 1, 0, 5)


def numpy_sweep(seeds: int, draw: Callable[..., Draws] = numpy_draws) -> np.ndarray:
    """Vectorized over cache-sized batches of seeds, with a thread for each core."""
    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
        return _arranged(pool.map(lambda s: _on_host(_numpy_updates, s, draw), _batches(seeds, 32)))


@numba.njit(fastmath=True, inline="always")
def _shrinkage(weights: Any) -> Any:
    square = np.float32(0)
    for j in range(WIDTH):
        square += weights[j] * weights[j]
    return RADIUS / max(np.sqrt(square), RADIUS)


@numba.njit(parallel=True, fastmath=True)
def _numba_updates(features: Any, discounted: Any, reward: Any, orders: Any) -> np.ndarray:
    seeds, levels = features.shape[:2]
    records = np.empty((seeds, levels, 2, len(PERIODS), RECORDS, WIDTH), np.float32)
    for job in numba.prange(seeds * levels * 2):
        seed, level, twin = job // (levels * 2), job // 2 % levels, job % 2
        phis, psis, order = features[seed, level], discounted[seed, level], orders[seed, twin]
        for k in range(len(PERIODS)):
            weights, target, left = (
                np.zeros(WIDTH, np.float32),
                np.zeros(WIDTH, np.float32),
                PERIODS[k],
            )
            for record in range(RECORDS):
                for i in order[record * EVERY : (record + 1) * EVERY]:
                    error = -reward[seed, level, i]
                    for j in range(WIDTH):
                        error += phis[i, j] * weights[j] - psis[i, j] * target[j]
                    for j in range(WIDTH):
                        weights[j] -= STEP * error * phis[i, j]
                    left -= 1
                    if left == 0:
                        scale, left = _shrinkage(weights), PERIODS[k]
                        for j in range(WIDTH):
                            weights[j] *= scale
                            target[j] = weights[j]
                scale = _shrinkage(weights)
                for j in range(WIDTH):
                    records[seed, level, twin, k, record, j] = scale * weights[j]
    return records


def numba_sweep(seeds: int, draw: Callable[..., Draws] = numpy_draws) -> np.ndarray:
    """Parallel fastmath updates, with NumPy's data and metrics."""
    return _arranged(_on_host(_numba_updates, batch, draw) for batch in _batches(seeds, 100))


@functools.partial(jax.jit, static_argnums=0)
def _plain_period(period: int, draws: Draws) -> Any:
    def train(features: Any, discounted: Any, reward: Any, order: Any) -> Any:
        def epoch(target: Any, rows: Any) -> Any:
            def update(w: Any, i: Any) -> Any:
                error = features[i] @ w - reward[i] - discounted[i] @ target
                return w - STEP * error * features[i], None

            def stretch(w: Any, rows: Any) -> Any:
                w = jax.lax.scan(update, w, rows)[0]
                return w, w

            weights, seen = jax.lax.scan(stretch, target, rows)
            return _project(jnp, weights), seen

        def block(weights: Any, rows: Any) -> Any:
            weights = jax.lax.scan(lambda w, rows: (epoch(w, rows)[0], None), weights, rows)[0]
            return weights, weights

        start = jnp.zeros(WIDTH, features.dtype)
        if period <= EVERY:
            return jax.lax.scan(block, start, order.reshape(RECORDS, -1, 1, period))[1]
        seen = jax.lax.scan(epoch, start, order.reshape(-1, period // EVERY, EVERY))[1]
        return _project(jnp, seen.reshape(RECORDS, WIDTH))

    def one_seed(draws: Draws) -> Any:
        twins = jax.vmap(train, (None, None, None, 0))
        weights = jax.vmap(twins, (0, 0, 0, None))(*draws[:3], _twin_orders(jnp, draws))
        return metrics(jnp, weights, draws)

    with jax.default_matmul_precision("highest"):
        return jax.vmap(one_seed)(draws)


_batch_draws = jax.jit(jax.vmap(jaxstab_draws))


def plain_sweep(seeds: int, batch: int = 500) -> np.ndarray:
    """`jit(vmap(scan))` over a batch of seeds at a time, with one loop for each period."""
    results = []
    for some in _batches(seeds, batch):
        draws = _batch_draws(jnp.array(some))
        results.append(np.stack([_plain_period(period, draws) for period in PERIODS], 3))
    return _arranged(results)


def float64_reference(seeds: int) -> np.ndarray:
    """NumPy in float64 on jaxstab's draws."""

    def draw(seed: int) -> Draws:
        arrays = map(np.asarray, jaxstab_draws(seed))
        return Draws(*(x.astype(float) if x.dtype.kind == "f" else x for x in arrays))

    return numpy_sweep(seeds, draw)


def disagreement(results: np.ndarray, reference: np.ndarray) -> float:
    """The largest difference on the reference's seeds, relative to the variable's mean size."""
    difference = abs(results[:, :, :, : reference.shape[3]] - reference).max((1, 2, 3, 4))
    return float((difference / abs(reference).mean((1, 2, 3, 4))).max())
