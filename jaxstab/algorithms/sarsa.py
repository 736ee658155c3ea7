"""Partially fitted Expected SARSA ("Stability and Generalisation in Batch RL", Algorithm 1).

The loop is over updates rather than epochs, so that the target period is a traced value and one
compiled program serves every period.

This file and `sarsa_step` define the algorithm, and `backend="scan"` runs them. By default a sweep
runs tuned loops in their place: `sarsa.py`, `coefficients.py` and `blocks.py` in engine/backends.
To try a variant, override `step` in a subclass, which gets no tuned loop. If you edit the algorithm
here, edit those loops too: tests/engine/test_backends.py fails until they agree.
"""

import functools
import typing
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jaxstab.algorithms.descent import (
    DEFAULT_STEP,
    Descent,
    Optimizer,
    check_optimizer,
    check_step_size,
    get_evaluation_weights,
)
from jaxstab.algorithms.sarsa_steps import sarsa_step
from jaxstab.data.transitions import Transitions, importance, td_error, weighted
from jaxstab.engine.rule import Iterative
from jaxstab.numerics import checks
from jaxstab.numerics.branch import mark_branch
from jaxstab.numerics.overrides import inherits
from jaxstab.numerics.projections import Projection, project, size
from jaxstab.numerics.record import static
from jaxstab.numerics.rows import take


class SARSAState(NamedTuple):
    """The state of `FittedSARSA`. `projections` counts the projections that moved the weights."""

    weights: Float[Array, " d"]
    target: Float[Array, " d"]
    optimizer_state: Any
    projections: Float[Array, ""]


class FittedSARSA(Iterative):
    """Expected SARSA with a target that is frozen for `target_period` updates at a time.

    Each update reads one transition, by default drawn with replacement. Each epoch ends with a
    projection, and so does a last epoch that `num_updates` cuts short.

    >>> import jaxstab as js
    >>> loop = js.Transitions(features=[[1.0]], reward=[1.0], discount=[0.5], next_features=[[1.0]])
    >>> js.fit(js.FittedSARSA(target_period=10), loop, key=jax.random.key(0))
    Solution(OK: The fit succeeded. weights=[2.])
    """

    step_size: float | optax.Schedule = DEFAULT_STEP
    """The step size alpha, or with inverse decay the c of c/t; in Python also an optax schedule."""
    target_period: int = 1
    """K, the number of updates in an epoch."""
    num_updates: int = static(default=5000)
    """T, the number of updates in all."""
    radius: float = 100.0
    """The radius W of the ball or box."""
    projection: Projection = static(default="l2")
    """The set onto which the weights are projected after each epoch."""
    decay: Literal["constant", "inverse"] = static(default="constant")
    """With "inverse" the step size is divided by t = 1, 2, ..."""
    count_by: Literal["update", "epoch"] = static(default="update")
    """Whether the t of inverse decay, and a schedule's argument, count updates or epochs."""
    optimizer: Optimizer | None = static(default=None)
    """An optax optimizer for the updates. Passed uncalled, as `optax.adam`, it gets `step_size`;
    `optax.adam(0.01)` keeps its own."""

    def __post_init__(self) -> None:
        checks.fields(
            self,
            step_size=check_step_size,
            target_period=checks.integer,
            num_updates=checks.integer,
            radius=functools.partial(checks.positive, infinite=True),
        )
        checks.choice("projection", self.projection, typing.get_args(Projection))
        checks.choice("decay", self.decay, ("constant", "inverse"))
        checks.choice("count_by", self.count_by, ("update", "epoch"))
        check_optimizer(self.optimizer, self.step_size, decays=self.decay != "constant")

    def step_sizes(self) -> Float[Array, " updates"]:
        """The step size of each update."""
        steps = jax.vmap(self._scheduled)(jnp.arange(self.num_updates, dtype=jnp.int32))
        # A schedule that ends at 0 can round to just below it.
        rounding = 4 * np.finfo(np.float32).eps.item() * jnp.max(steps)
        return jnp.where((steps < 0) & (steps >= -rounding), 0, steps)

    def init(self, weights: Float[Array, " d"]) -> SARSAState:
        # Traced settings cannot be checked on the host, so invalid ones give NaN weights.
        valid = (self.target_period > 0) & (self.radius > 0) & jnp.all(self.step_sizes() >= 0)
        weights = jnp.where(valid, weights, jnp.nan)
        optimizer_state = self._descent().init(weights)
        return SARSAState(weights, weights, optimizer_state, jnp.zeros((), weights.dtype))

    def step(self, state: SARSAState, row: Transitions, count: Int[Array, ""]) -> SARSAState:
        (weights, target, optimizer_state, projections), descent = state, self._descent()
        if self.optimizer is None:
            step_size = descent.step_size(count).astype(weights.dtype)
            weights = sarsa_step(weights, target, row, step_size)
        else:
            ratio = importance(row)
            loss = lambda w: weighted(td_error(w, target, row) ** 2, ratio) / 2  # noqa: E731
            weights, optimizer_state = descent.step(loss, weights, optimizer_state, count)
        return self._end_epoch(SARSAState(weights, target, optimizer_state, projections), count)

    def on_absent(self, state: SARSAState, count: Int[Array, ""]) -> SARSAState:
        """Skip the update, but still end the epoch if this was its last update."""
        # A user's subclass may keep a different type of state.
        return self._end_epoch(state, count) if isinstance(state, SARSAState) else state

    def weights(self, state: SARSAState) -> Float[Array, " d"]:
        weights = get_evaluation_weights(state.weights, getattr(state, "optimizer_state", None))
        return project(weights, self.radius, self.projection)

    def _end_epoch(self, state: SARSAState, count: Int[Array, ""]) -> SARSAState:
        """After an epoch's last update, project the weights and copy them to the target."""
        weights, target, optimizer_state, projections = state
        ends = mark_branch((count + 1) % jnp.asarray(self.target_period, count.dtype) == 0)
        acts = jnp.where(ends, size(weights, self.projection) > self.radius, False)
        projected = project(weights, self.radius, self.projection)
        weights, target = (jnp.where(ends, projected, x) for x in (weights, target))
        projections = jnp.where(acts, projections + 1, projections)
        return SARSAState(weights, target, optimizer_state, projections)

    def _scheduled(self, count: Int[Array, ""]) -> Float[Array, ""]:
        if self.count_by == "epoch":
            count = count // jnp.asarray(self.target_period, count.dtype)
        step = self.step_size(count) if callable(self.step_size) else self.step_size
        step = jnp.asarray(step, float)
        return step / (count + 1).astype(float) if self.decay == "inverse" else step

    def _descent(self) -> Descent:
        if not inherits(self, FittedSARSA, "step_sizes"):
            return Descent(self.optimizer, functools.partial(take, self.step_sizes()), False)
        constant = self.decay == "constant" and not callable(self.step_size)
        return Descent(self.optimizer, self._scheduled, constant)
