"""What the rules with a target share: descent on a loss, while the target follows the weights."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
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
from jaxstab.data.experience import Experience
from jaxstab.engine.networks import NetworkRule
from jaxstab.models.networks import MLP, Network
from jaxstab.numerics import checks
from jaxstab.numerics.overrides import inherits
from jaxstab.numerics.record import static

# The weights, the target, the optimizer's state, and whatever else a rule carries.
State = tuple[Any, ...]


class Targeted(NetworkRule):
    """Base of the rules that keep a target. A subclass writes `_losses`.

    w = w - alpha (grad mean(losses(w, target)) + ridge w)       or the optimizer's step
    after every K-th update:  target = target + tau (w - target)
    """

    step_size: float | optax.Schedule = DEFAULT_STEP
    """The step size alpha; in Python also an optax schedule."""
    target_period: int = 1
    """K, the number of updates between moves of the target."""
    target_rate: float = 1.0
    """Tau, the fraction of the distance to the weights that the target moves; 1 is a hard copy."""
    num_updates: int = static(default=5000)
    """T, the number of updates in all."""
    ridge: float = 0.0
    """The strength of the l2 penalty."""
    batch_size: int = static(default=1)
    """The number of transitions in each update."""
    optimizer: Optimizer | None = static(default=None)
    """An optax optimizer for the updates. Passed uncalled, as `optax.adam`, it gets `step_size`;
    `optax.adam(0.01)` keeps its own."""
    value: Network | MLP | None = None
    """A network, which needs `Experience`; by default the values are linear."""

    # The step size that goes with an optimizer that has its own.
    _default_step: ClassVar[float] = DEFAULT_STEP

    def __post_init__(self) -> None:
        whole = checks.integer
        checks.fields(self, target_period=whole, num_updates=whole, batch_size=whole)
        checks.fields(self, step_size=check_step_size, ridge=checks.number)
        checks.fraction("target_rate", self._get_rate())
        if self.target_rate is not None:
            checks.fields(self, target_rate=checks.fraction)
        check_optimizer(self.optimizer, self.step_size, self._default_step)
        if self.value is not None:
            checks.fields(self, value=check_network)

    def init(self, weights: Any) -> State:
        weights = jax.tree.map(lambda w: jnp.where(self._valid(), w, jnp.nan), weights)
        return weights, self._select_target_source(weights), self._descent().init(weights)

    def step(self, state: State, row: Any, count: Int[Array, ""]) -> State:
        return self._descend(state, row, count)

    def on_absent(self, state: State, count: Int[Array, ""]) -> State:
        """Skip the update, but still move the target if this ends an epoch of several updates."""
        if not self._has_known_state():
            return state
        return self._end_epoch(state, count, jnp.where(self.target_period > 1, self._get_rate(), 0))

    def weights(self, state: State) -> Any:
        return state[0] if self.optimizer is None else get_evaluation_weights(state[0], state[2:3])

    def _losses(self, weights: Any, target: Any, rows: Any) -> Float[Array, " n"]:
        """The loss of each row."""
        raise NotImplementedError

    def _select_target_source(self, weights: Any) -> Any:
        """The weights of which the target is a delayed copy."""
        return weights

    def _get_rate(self) -> Any:
        return self.target_rate

    def _valid(self) -> Any:
        """Whether the settings are in range. Traced settings cannot be checked on the host."""
        return (self.target_period > 0) & (self._get_rate() >= 0) & (self._get_rate() <= 1)

    def _has_known_state(self) -> bool:
        """False for a user's subclass that builds its state itself."""
        return inherits(self, Targeted, "init")

    def _descend(self, state: State, row: Any, count: Array, gradient: Any = None) -> State:
        """The state after one update, which descends `gradient` if given, and else the loss's."""
        (weights, target, optimizer_state, *rest), rows = state, as_minibatch(row)

        def loss(w: Any) -> Array:
            return jnp.mean(self._losses(w, target, rows)) + self._penalize(w)

        weights, optimizer_state = self._descent().step(
            loss, weights, optimizer_state, count, gradient
        )
        return self._end_epoch((weights, target, optimizer_state, *rest), count, self._get_rate())

    def _penalize(self, weights: Any) -> Any:
        return self.ridge * sum(jnp.sum(x**2) for x in jax.tree.leaves(weights)) / 2

    def _is_epoch_end(self, count: Int[Array, ""]) -> Array:
        return (count + 1) % jnp.asarray(self.target_period, count.dtype) == 0

    def _end_epoch(self, state: State, count: Int[Array, ""], rate: Any) -> State:
        """After an epoch's last update, move the target the fraction `rate` toward the weights."""
        weights, target, *rest = state
        rate = jnp.where(self._is_epoch_end(count), rate, 0)
        source = self._select_target_source(weights)
        target = jax.tree.map(lambda t, w: t + rate * (w - t), target, source)
        return weights, target, *rest

    def _descent(self) -> Descent:
        return Descent.create(self.optimizer, self.step_size)


class SecondCritic:
    """An attribute that gives the rule's `value` again, for a second set of its weights.

    Unlike a property it can be shadowed, which the engine does to bind a step's dropout key.
    """

    def __get__(self, rule: Any, owner: type) -> Any:
        return self if rule is None else rule.value


def as_minibatch(row: Any) -> Any:
    """Give a single row of `Experience` a leading batch axis. `Transitions` need none."""
    single = isinstance(row, Experience) and not row.reward.ndim
    return jax.tree.map(lambda x: x[None], row) if single else row


def check_network(name: str, value: Any) -> Any:
    """`value`, which must be a network."""
    if not isinstance(value, Network | MLP):
        raise TypeError(
            f"{name} must be an MLP, such as MLP((32, 32)), or Network(init, apply) around a "
            f"model of your own, got {value!r}."
        )
    return value
