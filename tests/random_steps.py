"""Random steps from the operations that the kernel takes.

Their numbers are small integers, NaN and infinities. So every order of a sum gives the same answer,
no comparison hangs on rounding, and two back ends must agree exactly.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SIZES = [1, 2, 3, 5, 7, 8, 15, 16, 17, 33]
MAX_SIZE = 3000


def array(random, shape, special=0.02):
    numbers = random.integers(-4, 5, shape).astype(np.float32)
    odd = random.choice(np.float32([np.nan, np.inf, -np.inf]), shape)
    return np.where(random.random(shape) < special, odd, numbers)


def _fitted(y, shape):
    """Some of `y`'s elements, in this shape."""
    if y.shape == shape or y.ndim == 0:
        return jnp.broadcast_to(y, shape)
    if y.shape == shape[::-1]:
        return y.T
    if y.ndim == 1 and len(y) in shape:
        return lax.broadcast_in_dim(y, shape, [shape.index(len(y))])
    size = int(np.prod(shape))
    return y.ravel()[np.arange(size) % y.size].reshape(shape)


def _whole(x):
    return x.astype(jnp.int32)


def elementwise(pick, x, y):
    y = _fitted(y, x.shape)
    i, j = _whole(x), _whole(y)
    u, v = (lax.bitcast_convert_type(k, jnp.uint32) for k in (i, j))
    return pick([
        lambda: x + y,
        lambda: x - y,
        lambda: lax.rem(x * y, 7.0),
        lambda: jnp.maximum(x, y) - jnp.abs(y),
        lambda: jnp.minimum(x, -y) + jnp.sign(x),
        lambda: jnp.where((x > y) ^ (y <= 1) | ~jnp.isfinite(x) & (x != y), x, 2.0),
        lambda: lax.clamp(-2.0, x, 3.0) ** 3,
        lambda: jnp.floor(x / 4) + jnp.ceil(y / 2) + jnp.round(x / 2) + lax.round(y / 2),
        lambda: lax.select_n(i % 3, x, y, -x),
        lambda: lax.cond(x.ravel()[0] > 0, lambda: x, lambda: y),
        lambda: (lax.div(i, j) + lax.rem(i, j) + abs(i) * j + i // 3) % 9,
        lambda: (((u << v % 40) ^ (u >> v % 40) ^ ~v) % 11) + ((i >> j % 40) % 5).astype(u.dtype),
        lambda: x.astype(jnp.uint32) % 5 + x.astype(bool),
    ])()  # fmt: skip


def reduction(pick, x, y):
    x = jnp.atleast_1d(x)
    axis = pick(range(x.ndim))
    axes = pick([axis, None, tuple(k for k in range(x.ndim) if k != axis)])
    return pick([
        lambda: x.sum(axes),
        lambda: (x * _fitted(y, x.shape)).sum(axes, keepdims=True),
        lambda: _whole(x).max(axes) % 7 - _whole(x).min(axes) % 5,
        lambda: x.max(axes) - x.min(axes),
        lambda: 2 * (x > 3).any(axes) + (x < 4).all(axes),
        lambda: jnp.sign(x).prod(axes),
        lambda: x.argmax(axis) - x.argmin(axis),
        lambda: lax.cumsum(x, axis, reverse=pick([False, True])),
    ])()  # fmt: skip


def product(pick, x, y):
    x, columns = jnp.atleast_1d(x), pick(SIZES)
    rows, depth, flat = x.shape[0], x.shape[-1], x.reshape(x.shape[0], -1)
    return pick([
        lambda: x @ _fitted(y, (depth, columns)),
        lambda: (x @ _fitted(y, (columns, depth)).T).T,
        lambda: jnp.tensordot(x, _fitted(y, (rows, columns)), (0, 0)),
        lambda: jnp.tensordot(_fitted(y, (columns, depth)), x, (1, x.ndim - 1)),
        lambda: x @ _fitted(y, (depth,)),
        lambda: jnp.tensordot(x, _fitted(y, x.shape), x.ndim),
        lambda: jnp.einsum("bk,bkn->bn", flat, _fitted(y, (*flat.shape, 3))),
        lambda: _fitted(x, (3, rows, depth)) @ _fitted(y, (3, depth, columns)),
        lambda: jnp.outer(flat[:, 0], y.ravel()[:9]).T,
    ])()  # fmt: skip


def layout(pick, x, y):
    x = jnp.atleast_1d(x)
    axis = pick(range(x.ndim))
    size, start = x.shape[axis], pick(range(x.shape[axis]))
    padding = [(pick([0, 2]), pick([0, 1]), pick([0, 1])) for _ in x.shape]
    return pick([
        lambda: jnp.moveaxis(x, axis, 0),
        lambda: x.ravel(),
        lambda: x.reshape(x.shape[::-1]),
        lambda: x.reshape(pick([k for k in range(1, 9) if x.size % k == 0]), -1),
        lambda: jnp.flip(x, axis),
        lambda: jnp.tile(x, 2),
        lambda: lax.slice_in_dim(x, start, size, pick([1, 2]), axis),
        lambda: jnp.concatenate([x, _fitted(y, x.shape), x], axis),
        lambda: jnp.stack([x, _fitted(y, x.shape)], axis).sum(-1),
        lambda: jnp.unstack(x, axis=axis)[start],
        lambda: jnp.split(x, [start or size], axis)[0] if start else x,
        lambda: lax.pad(x, y.ravel()[0], padding),
        lambda: jnp.roll(x, 1, axis) if size > 1 else x,
        lambda: x + lax.broadcasted_iota(x.dtype, x.shape, axis),
    ])()  # fmt: skip


def indexing(pick, x, y):
    x, index = jnp.atleast_1d(x), _whole(y).ravel()
    axis, one, some = pick(range(x.ndim)), index[0], index[:5]
    window = tuple(pick([size, -(-size // 2)]) for size in x.shape)
    each = _whole(_fitted(y, (*x.shape[:-1], 1)))
    mode, rows = pick(["clip", "fill"]), jnp.atleast_2d(x)
    return pick([
        lambda: x[one],
        lambda: jnp.take(x, some, axis, mode=mode),
        lambda: jnp.take_along_axis(x, each, -1, mode=mode),
        lambda: 1.0 * jnp.take(x > 0, some, axis, fill_value=2),
        lambda: jax.grad(lambda x: jnp.take_along_axis(x, each, -1).sum())(x),
        lambda: lax.dynamic_slice(x, [one] * x.ndim, window),
        lambda: lax.dynamic_update_slice(x, _fitted(y, window), [one] * x.ndim),
        lambda: x.at[one].set(_fitted(y, x.shape[1:]), mode=mode),
        lambda: x.at[some].add(_fitted(y, (len(some), *x.shape[1:])), mode=mode),
        lambda: x.at[(..., some)].add(1.0),
        lambda: jax.vmap(lambda row, k: row.at[k].add(2.0))(rows, _whole(_fitted(y, (len(rows),)))),
    ])()  # fmt: skip


def draw(pick, key, x):
    return pick([
        lambda: jax.random.randint(key, x.shape, -3, 4) + x,
        lambda: jnp.floor(8 * jax.random.uniform(jax.random.split(key, 3)[1], x.shape)),
        lambda: jax.vmap(lambda k: jax.random.bernoulli(k, 0.5, (3,)))(jax.random.split(key, 5)),
        lambda: jax.random.key_data(jax.random.fold_in(key, _whole(x).ravel()[0])) % 9,
    ])()  # fmt: skip


def case(seed, operations=14):
    """An update `(rows, key, state, count)`, its arguments, and the first state.

    The state has three arrays that each update reads, and then a place for some of its results.
    """
    random = np.random.default_rng(seed)
    a, b, c = map(int, random.choice(SIZES, 3))
    rows, carried = array(random, (4, a, b)), [array(random, x, 0) for x in [(b, c), (a,), ()]]

    def update(rows, key, state, count):
        random = np.random.default_rng([seed, 1])
        pick = lambda choices: choices[random.integers(len(choices))]  # noqa: E731
        pool, key = [*state[:3], rows[count % 4], rows[0].T], jax.random.fold_in(key, count)
        while len(pool) < 5 + operations:
            kind = pick([elementwise, elementwise, reduction, product, layout, indexing, draw])
            x, y = pick(pool[-6:]), pick(pool)
            result = jnp.asarray(draw(pick, key, x) if kind is draw else kind(pick, x, y), float)
            if kind in (product, reduction) or pick([False, False, True]):
                result = jnp.where(jnp.isfinite(result), lax.rem(result, 5.0), result)
            pool += [result] if result.size <= MAX_SIZE and result.ndim <= 3 else []
        new = [jnp.nan_to_num(_fitted(pick(pool), x.shape), False, 1, 2, 3) % 5 for x in state[:3]]
        return [*new, *(x for x in pool[5:-3] if pick([True, False])), *pool[-3:]]

    key = jax.random.key(seed)
    results = jax.eval_shape(update, rows, key, carried, 0)[3:]
    return update, (rows, key), [*carried, *(np.zeros(x.shape, x.dtype) for x in results)]
