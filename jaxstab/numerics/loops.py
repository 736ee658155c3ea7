"""`lax.scan` in segments, with a result after each."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


def scan_recording(
    update: Callable[..., Any],
    record: Callable[[Any], Array],
    state: Any,
    draws: Sequence[Array],
    every: int,
    unroll: int = 1,
) -> Array:
    """Run `update` over the draws, and `record` after each `every` of them and the last."""

    def run_segment(state: Any, draws: Any) -> tuple[Any, Array]:
        step = lambda state, draw: (update(state, *draw), None)  # noqa: E731
        state, _ = jax.lax.scan(step, state, draws, unroll=unroll)
        return state, record(state)

    return scan_chunks(run_segment, state, draws, every)[1]


def scan_chunks(
    step: Callable[[Any, Any], Any], state: Any, draws: Sequence[Array], size: int
) -> tuple[Any, Any]:
    """`lax.scan` over pieces of `size` draws, of which the last may be shorter."""
    size = min(size, len(draws[0]))
    whole = len(draws[0]) // size * size
    pieces = [x[:whole].reshape(-1, size, *x.shape[1:]) for x in draws]
    state, results = jax.lax.scan(step, state, pieces)
    if whole == len(draws[0]):
        return state, results
    state, last = step(state, [x[whole:] for x in draws])
    return state, jax.tree.map(lambda x, y: jnp.concatenate([x, y[None]]), results, last)
