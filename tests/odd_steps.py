"""Steps with unusual operations, in lanes and in a plain loop. A fault here aborts the process."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import jaxstab as js

TABLE = np.linspace(0.5, 1, 6, dtype=np.float32)


def arithmetic(w, x, t):
    a = jnp.abs(x) + 1
    parts = [jnp.ceil(x), jnp.floor(x), jnp.round(x), jnp.sign(x), jnp.cos(x), jnp.sin(x), a**1.5]
    parts += [jnp.exp(-a), jnp.expm1(-a), jnp.log(a), jnp.log1p(a), jax.nn.sigmoid(x), a**3]
    parts += [jax.lax.rsqrt(a), jnp.sqrt(a), jnp.square(x), jnp.tanh(w), a % 0.75]
    flags = ((x > 0) ^ (x <= 1)) | ~jnp.isfinite(x) & (x != 2)
    return sum(parts) / 99 + jax.lax.clamp(-1.0, x, 1.0) * (flags.any() + 1.0 * flags.all())


def layout(w, x, t):
    square = jnp.outer(x, jnp.tanh(w)).T
    first, second = jnp.split(x, 2)
    window = jax.lax.dynamic_slice(jnp.pad(x, 2), (t % 4,), (len(x),))
    mixed = jnp.stack(jnp.unstack(square)).max(0) + square.min(1) + jnp.arange(len(x))
    return jnp.concatenate([second, first]) + window + mixed / 9


CHANGES = {
    "arithmetic": arithmetic,
    "layout": layout,
    "constant": lambda w, x, t: x * TABLE,
    "unread row": lambda w, x, t: jnp.ones_like(w),
    "branch": lambda w, x, t: jax.lax.cond(x[1] > w[1], lambda: x, lambda: -x),
    "index": lambda w, x, t: x * x[t % 3],
    "scatter": lambda w, x, t: x.at[jnp.argmax(x)].add(1),
    "sort": lambda w, x, t: jnp.sort(x),
    "running sum": lambda w, x, t: jnp.cumsum(x),
    "random": lambda w, x, t: jax.random.normal(jax.random.fold_in(jax.random.key(0), t), x.shape),
    "matrix": lambda w, x, t: jnp.outer(x, x) @ jnp.tanh(w) + x,
    "solve": lambda w, x, t: jnp.linalg.solve(jnp.eye(len(x)) + jnp.outer(x, x), x),
    "loop": lambda w, x, t: jax.lax.fori_loop(0, t % 3, lambda _, y: y / 2, x),
}


class Odd(js.Iterative):
    change: str = "sort"
    step_size: float = 0.01
    num_updates = 30

    def step(self, w, row, count):
        return w + self.step_size * CHANGES[self.change](w, row.features, count)


if __name__ == "__main__":
    for name in sys.argv[1:] or CHANGES:
        print(name, flush=True)
        parts = js.Stability(10, 5, 20), Odd(name), js.ChainWalk(4, action_values=True)
        over = {"step_size": [0.01, 0.02, 0.03]}
        runs = [js.sweep(*parts, seeds=2, over=over, mapping=way) for way in ("map", "vmap")]
        xr.testing.assert_allclose(*runs, rtol=1e-3, atol=1e-4)
