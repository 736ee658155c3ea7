"""Branches that skip rarely needed work even under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

BRANCH = "jaxstab branch"


def mark_branch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """`flag`, marked so that the kernel computes only the chosen side of each `where` on it.

    XLA computes both sides, which on an accelerator is faster than a `lax.cond` at every update.
    """
    return checkpoint_name(flag, BRANCH)


@custom_vmap
def in_any_run(flags: Bool[Array, "..."]) -> Bool[Array, ""]:
    """Whether any flag is set in any run of a `vmap` batch. The result is not batched.

    `lax.cond` runs both sides for a batched flag, but stays a real branch for this one. The rare
    side must therefore also be correct for the runs that did not need it.
    """
    return flags.any()


@in_any_run.def_vmap
def _over_batch(size: int, is_batched: list[bool], flags: jax.Array) -> tuple[Array, bool]:
    return in_any_run(flags), False


def cond_if_any(needed: Bool[Array, ""], rare: Callable[[], Any], usual: Any) -> Any:
    """`rare()` for the runs that need it, and `usual` for the others."""

    def chosen() -> Any:
        return jax.tree.map(lambda new, old: jnp.where(needed, new, old), rare(), usual)

    return jax.lax.cond(in_any_run(needed), chosen, lambda: usual)
