"""Implicit Q-learning (Kostrikov et al., 2022), for either kind of action."""

import dataclasses
import math
from typing import Any, ClassVar

import jax.numpy as jnp
import optax
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from jaxstab.algorithms.descent import ADAM_STEP, DEFAULT_STEP
from jaxstab.algorithms.targeted import SecondCritic, Targeted, check_network
from jaxstab.data.action_spaces import count_actions
from jaxstab.data.actions import gather_actions, log_sum_exp, mask_illegal
from jaxstab.data.experience import Experience
from jaxstab.models import get_model
from jaxstab.models.networks import MLP, Network, has_dropout, outputs
from jaxstab.numerics import checks
from jaxstab.numerics.record import DERIVED, STATIC, optional

_MAX_WEIGHT, _LOG_STD_RANGE, _SOFT_RATE = 100, (-5, 2), 0.005
_CONTINUOUS_DEFAULTS = {
    "step_size": ADAM_STEP,
    "target_rate": None,  # It follows the period, which may yet be swept.
    "num_updates": 20_000,
    "batch_size": 64,
}


class _DefaultFloat(float):
    """A setting that the user left out, and whose default depends on the kind of action."""


class _DefaultInt(int):
    """Like `_DefaultFloat`."""


class IQL(Targeted):
    """Implicit Q-learning, which never evaluates an action outside the data.

    With the advantage u = Q(target; s, a) - V(s), all networks step at once, each on its own loss:

        V:      |expectile - [u < 0]| u^2
        Q:      (Q(s, a) - r - g V(s'))^2 / 2
        actor:  -min(exp(temperature u), 100) log actor(a | s)

    The weights are a dict keyed by the networks' field names. For discrete actions the policy is
    the actor's softmax over the legal actions.

    For continuous actions u takes the lower of two critics, value and second_value. The actor is
    Normal(tanh(actor(s)), exp(log_std)^2), and acts with its mean. The defaults are then Adam, a
    step size of 3e-4, 20,000 updates on minibatches of 64, and at a period of 1 a target rate of
    0.005.

    >>> import jaxstab as js
    >>> row = js.Experience([[1.0]], [0], [1.0], [0.0], [[1.0]], next_policy=[[0.5, 0.5]])
    >>> sorted(js.fit(js.IQL(num_updates=1), row, order=[0]).weights)
    ['actor', 'state_value', 'value']
    """

    step_size: float | optax.Schedule = _DefaultFloat(DEFAULT_STEP)
    target_rate: float = _DefaultFloat(1)
    num_updates: int = _DefaultInt(5000)
    batch_size: int = _DefaultInt(1)
    value: Network | MLP = MLP()
    """Q. The target follows the critics alone."""
    state_value: Network | MLP = MLP()
    """V, with one output."""
    actor: Network | MLP = MLP()
    """The policy, with a logit for each action, or an output for each dimension of one."""
    expectile: float = 0.7
    """Which expectile of the logged actions' values IQL's V fits: 0.5 is their mean, and near 1 it
    is their maximum."""
    temperature: float = 3.0
    """How strongly IQL's actor prefers the logged actions with an advantage; 0 copies them all."""
    continuous_actions: bool = optional(default=False, static=True)
    """Set from the data."""
    # The settings that were left out. Unlike their types, this survives `jit`.
    _omitted: tuple[str, ...] = dataclasses.field(
        init=False, default=(), repr=False, compare=False, metadata=DERIVED | STATIC
    )

    second_value: ClassVar[Any] = SecondCritic()
    log_std: ClassVar[Network] = Network(lambda key, x, a: jnp.zeros_like(a), lambda w, x, a: w)
    networks: ClassVar[tuple[str, ...]] = "value", "state_value", "actor"
    continuous_networks: ClassVar[tuple[str, ...]] = *networks, "second_value", "log_std"
    backup: ClassVar[str] = "max"

    def __post_init__(self) -> None:
        settings = {name: getattr(self, name) for name in _CONTINUOUS_DEFAULTS}
        omitted = {k: x for k, x in settings.items() if isinstance(x, _DefaultFloat | _DefaultInt)}
        super().__post_init__()
        vars(self).update(omitted, _omitted=tuple(omitted))
        checks.fields(self, **dict.fromkeys(self.networks, check_network))
        checks.fields(self, expectile=checks.open_fraction, temperature=checks.number)
        if isinstance(self.state_value, MLP) and self.state_value.num_actions is None:
            vars(self)["state_value"] = dataclasses.replace(self.state_value, num_actions=1)

    def _losses(self, weights: Any, target: Any, rows: Experience) -> Float[Array, " n"]:
        measure = self._measure_continuous if self.continuous_actions else self._measure_discrete
        goal, values, surprise = measure(weights, target, rows)

        def evaluate_state(weights: Any, observations: Any, training: bool = False) -> Array:
            return self._evaluate("state_value", weights, observations, 1, training)[:, 0]

        advantage = goal - evaluate_state(weights, rows.observation, training=True)
        v_loss = jnp.where(advantage < 0, 1 - self.expectile, self.expectile) * advantage**2

        next_value = evaluate_state(stop_gradient(weights), rows.next_observation)
        backup = rows.reward + rows.discount * jnp.where(rows.discount > 0, next_value, 0)
        q_loss = sum((x - backup) ** 2 / 2 for x in values)

        if has_dropout(self.state_value):
            advantage = goal - evaluate_state(weights, rows.observation)
        exponent = jnp.minimum(self.temperature * stop_gradient(advantage), math.log(_MAX_WEIGHT))
        return v_loss + q_loss + jnp.exp(exponent) * surprise

    def _measure_discrete(self, weights: Any, target: Any, rows: Experience) -> tuple[Any, ...]:
        """At the logged actions: the target's value, each critic's, and -log actor(a | s)."""
        now, action, count = rows.observation, rows.action, count_actions(rows)
        delayed = self._evaluate("value", {"value": target}, now, count)
        values = self._evaluate("value", weights, now, count, training=True)
        logits = mask_illegal(self._evaluate("actor", weights, now, count, True), rows.legal)
        if isinstance(self.value, Network):
            logits = mask_illegal(logits, delayed != -jnp.inf)
        surprise = log_sum_exp(logits) - gather_actions(logits, action)
        return gather_actions(delayed, action), [gather_actions(values, action)], surprise

    def _measure_continuous(self, weights: Any, target: Any, rows: Experience) -> tuple[Any, ...]:
        """As `_measure_discrete`. The density leaves out its constant factor."""
        model: Any = get_model(self)
        inputs = model.get_inputs("value", rows)
        values = [model.evaluate(name, weights, inputs, training=True) for name in model.critics]
        log_std = jnp.clip(weights["log_std"], *_LOG_STD_RANGE)[None]
        errors = model.policy(weights, rows.observation, training=True) - rows.action
        surprise = jnp.sum((errors * jnp.exp(-log_std)) ** 2 / 2 + log_std, 1)
        return model.evaluate_minimum(target, inputs), values, surprise

    def _evaluate(
        self, name: str, weights: Any, observations: Any, count: int, training: bool = False
    ) -> Float[Array, "n count"]:
        result = outputs(getattr(self, name), weights[name], observations, training=training)
        if math.prod(result.shape[1:]) != count:
            raise ValueError(
                f"IQL's {name} must give an array of shape ({count},), but gave {result.shape[1:]}."
            )
        return result.reshape(-1, count)

    def _select_target_source(self, weights: Any) -> Any:
        if self.continuous_actions:
            return {name: weights[name] for name in ("value", "second_value")}
        return weights["value"]

    def _get_rate(self) -> Any:
        if self.target_rate is None and self.continuous_actions:
            is_periodic = self.target_period > 1
            return is_periodic + (1 - is_periodic) * _SOFT_RATE
        return self.target_rate

    def _valid(self) -> Any:
        in_range = (self.expectile > 0) & (self.expectile < 1) & (self.temperature >= 0)
        return super()._valid() & in_range


def get_continuous_defaults(rule: IQL) -> dict[str, Any]:
    """For continuous actions, the values of the settings that the user left out."""
    omitted = set(vars(rule).get("_omitted", ()))
    if rule.optimizer is not None and not callable(rule.optimizer):
        omitted -= {"step_size"}
    defaults = {name: _CONTINUOUS_DEFAULTS[name] for name in omitted}
    return defaults | {"optimizer": rule.optimizer or optax.adam}
