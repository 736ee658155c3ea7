"""Behavior cloning, for either kind of action."""

from typing import Any, ClassVar

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxstab.algorithms.descent import (
    ADAM_STEP,
    Descent,
    Optimizer,
    check_optimizer,
    check_step_size,
    get_evaluation_weights,
)
from jaxstab.algorithms.targeted import State, as_minibatch, check_network
from jaxstab.data.actions import gather_actions, log_sum_exp, mask_illegal
from jaxstab.data.experience import Experience
from jaxstab.engine.networks import NetworkRule
from jaxstab.models import get_model
from jaxstab.models.networks import MLP, Network, outputs
from jaxstab.numerics import checks
from jaxstab.numerics.record import optional, static


class BC(NetworkRule):
    """Behavior cloning, which fits a policy to the logged actions and ignores the rewards.

        continuous actions:  |tanh(actor(s)) - a|^2 / k
        discrete actions:    -log softmax(actor(s))[a], over the legal actions

    The weights are a dict with the key actor. There are no values, so there is no prediction gap
    or Bellman gap: measure `policy_gap` and `return`.

    >>> import jaxstab as js
    >>> row = js.Experience([[1.0]], [[0.5]], [1.0], [0.0], [[1.0]], action_bounds=(-2, 2))
    >>> rule = js.BC(step_size=0.01, num_updates=500, batch_size=1)
    >>> fitted = js.fit(rule, row, order="sequential")
    >>> round(js.FittedPolicy(rule, fitted, row)([1.0]).item(), 3)
    0.5
    """

    step_size: float | optax.Schedule = ADAM_STEP
    """The step size; in Python also an optax schedule."""
    actor: Network | MLP = MLP()
    """The policy: a logit for each action, or before its tanh an output for each dimension."""
    num_updates: int = static(default=20_000)
    """The number of updates in all."""
    batch_size: int = static(default=64)
    """The number of transitions in each update."""
    optimizer: Optimizer | None = static(default=optax.adam)
    """An optax optimizer, or None for plain steps. Passed uncalled, it gets `step_size`."""
    continuous_actions: bool = optional(default=False, static=True)
    """Set from the data."""

    networks: ClassVar[tuple[str, ...]] = ("actor",)

    def __post_init__(self) -> None:
        checks.fields(self, step_size=check_step_size, actor=check_network)
        checks.fields(self, num_updates=checks.integer, batch_size=checks.integer)
        check_optimizer(self.optimizer, self.step_size, ADAM_STEP)

    def init(self, weights: Any) -> State:
        return weights, Descent.create(self.optimizer, self.step_size).init(weights)

    def step(self, state: State, row: Any, count: Int[Array, ""]) -> State:
        descent, rows = Descent.create(self.optimizer, self.step_size), as_minibatch(row)
        return descent.step(lambda w: jnp.mean(self._losses(w, rows)), state[0], state[1], count)

    def weights(self, state: State) -> Any:
        return get_evaluation_weights(state[0], state[1])

    def _losses(self, weights: Any, rows: Experience) -> Float[Array, "n *k"]:
        if self.continuous_actions:
            model: Any = get_model(self)
            return (model.policy(weights, rows.observation, training=True) - rows.action) ** 2
        logits = outputs(self.actor, weights["actor"], rows.observation, training=True)
        logits = mask_illegal(logits, rows.legal)
        return log_sum_exp(logits) - gather_actions(logits, rows.action)
