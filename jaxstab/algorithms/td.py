"""Temporal-difference learning with a hard or a soft target, and TD(lambda)."""

import dataclasses
import functools
import typing
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxstab.algorithms import traces
from jaxstab.algorithms.targeted import State, Targeted, as_minibatch
from jaxstab.data.transitions import importance, weighted
from jaxstab.models import get_model
from jaxstab.numerics import checks
from jaxstab.numerics.overrides import inherits
from jaxstab.numerics.record import optional, static

Backup = Literal["expected", "max", "double"]


class TD(Targeted):
    """Semi-gradient TD against a target that follows the weights, without a projection.

        delta = v(w; s, a) - r - g backup(v(target; s', .))
        w = w - alpha (mean(delta grad v(w; s, a)) + ridge w)       or the optimizer's step
        after every K-th update:  target = target + tau (w - target)

    v is phi.w, or a network's output. With the maximum this is DQN, or for a large K fitted
    Q-iteration. Double DQN (van Hasselt et al., 2016) backs up v(target; s', argmax v(w; s', .)).
    For state values, each row is weighted by its ratio. With a `trace`, the eligibility trace
    takes the place of grad v.

    >>> import jaxstab as js
    >>> loop = js.Transitions(features=[[1.0]], reward=[1.0], discount=[0.5], next_features=[[1.0]])
    >>> js.fit(js.TD(step_size=0.5, target_rate=0.5, num_updates=2), loop, order=[0, 0])
    Solution(OK: The fit succeeded. weights=[0.8125])
    """

    backup: Backup = static(default="expected")
    """How the next state's action values become one number: their mean under the target policy,
    their maximum as in DQN, or as in Double DQN the value of the current weights' greedy action."""
    trace: float = optional(default=0.0)
    """Lambda, the decay of the eligibility trace. Above 0 it needs a trajectory, taken in order."""
    max_ratio: float | None = optional(default=None)
    """A cap on the importance ratio. At 1 it gives V-trace, or for action values Retrace."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(self, trace=checks.fraction)
        if self.max_ratio is not None:
            checks.fields(self, max_ratio=functools.partial(checks.positive, infinite=True))
        checks.choice("backup", self.backup, typing.get_args(Backup))
        if self.needs_trajectory and (self.batch_size != 1 or self.backup != "expected"):
            raise ValueError(
                "A trace follows the target policy one row at a time, so it needs batch_size=1 and "
                f"backup='expected', got {self.batch_size} and {self.backup!r}."
            )

    @property
    def needs_trajectory(self) -> bool:
        """Whether there is a trace."""
        return traces.is_enabled(self.trace)

    def init(self, weights: Any) -> State:
        state = super().init(weights)
        return (*state, traces.EligibilityTrace.empty(state[0])) if self.needs_trajectory else state

    def step(self, state: State, row: Any, count: Int[Array, ""]) -> State:
        if self.max_ratio is not None and row.ratio is not None:
            row = dataclasses.replace(row, ratio=jnp.minimum(row.ratio, self.max_ratio))
        weights, target, optimizer_state, *traced = state
        if not traced:
            return self._descend(state, row, count)
        rows = as_minibatch(row)
        error, slope = jax.value_and_grad(lambda w: self._errors(w, target, rows).sum())(weights)
        trace = traced[0].after(row, slope, self.trace, traces.get_ratio(row))
        gradient = jax.tree.map(lambda z, w: error * z + self.ridge * w, trace.vector, weights)
        return self._descend((weights, target, optimizer_state, trace), row, count, gradient)

    def _losses(self, weights: Any, target: Any, rows: Any) -> Array:
        return weighted(self._errors(weights, target, rows) ** 2, importance(rows)) / 2

    def _errors(self, weights: Any, target: Any, rows: Any) -> Array:
        chooser = weights if self.backup == "double" else None
        return get_model(self).td_errors(weights, target, rows, chooser=chooser, training=True)

    def _has_known_state(self) -> bool:
        return inherits(self, TD, "init")
