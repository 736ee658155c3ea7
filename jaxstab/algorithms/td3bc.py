"""TD3+BC (Fujimoto and Gu, 2021), for continuous actions."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxstab.algorithms.descent import ADAM_STEP, Optimizer, get_evaluation_weights
from jaxstab.algorithms.targeted import SecondCritic, State, Targeted, as_minibatch, check_network
from jaxstab.data.experience import Experience
from jaxstab.models import get_model
from jaxstab.models.networks import MLP, Network
from jaxstab.numerics import checks
from jaxstab.numerics.overrides import inherits

_CRITICS, _ACTOR = ("value", "second_value"), ("actor",)


class TD3BC(Targeted):
    """TD3 with a behavior cloning term. With pi(s) = tanh(actor(s)), and a prime for a target:

        a' = clip(pi'(s') + clip(policy_noise z, -noise_clip, noise_clip), -1, 1),  z normal
        each critic:  (Q(s, a) - r - g min(Q1', Q2')(s', a'))^2
        after every K-th update, with the new critic:
            actor:  -alpha Q1(s, pi(s)) / mean|Q1(s, pi(s))| + |pi(s) - a|^2 / k
            and then all three targets move

    The weights are a dict with the keys value, second_value and actor. The critics share an
    optimizer, and the actor has another. The defaults are the paper's, but for the sizes: it makes
    a million updates of 256-256 networks, on minibatches of 256.

    >>> import jaxstab as js
    >>> row = js.Experience([[1.0]], [[0.5]], [1.0], [0.0], [[1.0]], action_bounds=(-2, 2))
    >>> sorted(js.fit(js.TD3BC(num_updates=2), row, key=jax.random.key(0)).weights)
    ['actor', 'second_value', 'value']
    """

    step_size: float | optax.Schedule = ADAM_STEP
    target_period: int = 2
    """K, the number of updates between moves of the actor and the targets."""
    target_rate: float = 0.005
    num_updates: int = 20_000
    batch_size: int = 64
    optimizer: Optimizer | None = optax.adam
    value: Network | MLP = MLP()
    """The network of each of the two critics."""
    actor: Network | MLP = MLP()
    """The policy before its tanh, with an output for each dimension of an action."""
    alpha: float = 2.5
    """The weight of the critic's values in TD3+BC's actor loss; 0 gives behavior cloning."""
    policy_noise: float = 0.2
    """The standard deviation of the noise on the target's actions, which range from -1 to 1."""
    noise_clip: float = 0.5
    """The largest size of that noise."""

    second_value: ClassVar[Any] = SecondCritic()
    networks: ClassVar[tuple[str, ...]] = *_CRITICS, *_ACTOR
    continuous_actions: ClassVar[bool] = True
    _default_step: ClassVar[float] = ADAM_STEP

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(self, value=check_network, actor=check_network)
        checks.fields(self, **dict.fromkeys(["alpha", "policy_noise", "noise_clip"], checks.number))

    def init(self, weights: Any) -> State:
        weights = jax.tree.map(lambda w: jnp.where(self._valid(), w, jnp.nan), weights)
        parts = (_select(weights, names) for names in (_CRITICS, _ACTOR))
        return weights, weights, *map(self._descent().init, parts)

    def step(
        self, state: State, row: Any, count: Int[Array, ""], key: PRNGKeyArray | None = None
    ) -> State:
        (weights, target, critic_state, actor_state), rows = state, as_minibatch(row)
        model: Any = get_model(self)
        key = jax.random.fold_in(jax.random.key(0), count) if key is None else key
        goal, inputs = (
            self._compute_goals(model, target, rows, key),
            model.get_inputs("value", rows),
        )

        def critic_loss(critics: Any) -> Array:
            values = (model.evaluate(name, critics, inputs, training=True) for name in _CRITICS)
            return sum(jnp.mean((x - goal) ** 2) for x in values) + self._penalize(critics)

        descend = self._descent().step
        critics, critic_state = descend(
            critic_loss, _select(weights, _CRITICS), critic_state, count
        )

        def actor_loss(actor: Any) -> Array:
            action = model.policy(actor, rows.observation, training=True)
            values = model.evaluate("value", critics, model.pair(rows.observation, action, rows))
            scale = jax.lax.stop_gradient(jnp.maximum(jnp.mean(jnp.abs(values)), 1e-8))
            cloning = jnp.mean((action - rows.action) ** 2)
            return cloning - self.alpha * jnp.mean(values) / scale + self._penalize(actor)

        def move_actor(actor: Any, target: Any, actor_state: Any) -> State:
            actor, actor_state = descend(actor_loss, actor, actor_state, count)
            return actor, optax.incremental_update(critics | actor, target, rate), actor_state

        rate, delayed = self.target_rate, (_select(weights, _ACTOR), target, actor_state)
        actor, target, actor_state = jax.lax.cond(
            self._is_epoch_end(count), move_actor, lambda *unchanged: unchanged, *delayed
        )
        return critics | actor, target, critic_state, actor_state

    def weights(self, state: State) -> Any:
        critics = get_evaluation_weights(_select(state[0], _CRITICS), state[2])
        return critics | get_evaluation_weights(_select(state[0], _ACTOR), state[3])

    def _compute_goals(
        self, model: Any, target: Any, rows: Experience, key: PRNGKeyArray
    ) -> Float[Array, " n"]:
        """r + g min(Q1', Q2')(s', a'). The noise is drawn in float32, whatever the precision."""
        noise = self.policy_noise * jax.random.normal(key, rows.action.shape, jnp.float32)
        action = model.policy(target, rows.next_observation)
        action += jnp.clip(noise, -self.noise_clip, self.noise_clip)
        inputs = model.pair(rows.next_observation, jnp.clip(action, -1, 1), rows)
        values = model.evaluate_minimum(target, inputs)
        return rows.reward + rows.discount * jnp.where(rows.discount > 0, values, 0)

    def _valid(self) -> Any:
        return super()._valid() & (self.alpha >= 0) & (self.noise_clip >= 0)

    def _has_known_state(self) -> bool:
        return inherits(self, TD3BC, "init")


def _select(weights: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: weights[name] for name in names}
