"""The noisy Boyan chain of the stability experiment."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxstab.data.features import Features, OneHot, check_features, encode, monomials
from jaxstab.data.transitions import Transitions
from jaxstab.numerics import checks, keys
from jaxstab.numerics.barrier import prevent_fusion_if_sequential
from jaxstab.numerics.linear import action_blocks
from jaxstab.numerics.record import static
from jaxstab.problems import walks
from jaxstab.problems.dynamics import Dynamics, PolicyTable
from jaxstab.problems.generative import Step
from jaxstab.problems.modeled import ModeledProblem

_TERMINAL = 12
_UNDERSAMPLED = 4
# The theory needs a bounded reward, so its noise is clipped at this many standard deviations.
NOISE_CLIP = 4.0


class BoyanChain(ModeledProblem):
    """Thirteen states in a row (Boyan, 2002), with noisy observations and rewards.

    Action 0 moves one state ahead and action 1 two, for a reward of -3, or -2 from state 11. State
    12 is terminal. The target policy is uniform. State s is coded as max(0, 1 - |s - 4j| / 4) for
    j = 0..3, and the features are the monomials of that code.

    >>> BoyanChain().q_values()[0].round(4).tolist()
    [-24.0897, -22.2359]
    >>> round(BoyanChain(undersampling=0.1).rho_max(), 3)
    6.853
    """

    undersampling: float = 1.0
    """The weight of states 0 to 3 in the data, relative to the policy's visits. In a trajectory
    it is the share of episodes that start at state 0, and the others start past state 3."""
    discount: float = 0.99
    """Gamma."""
    state_noise: float = 0.125
    """Half the width of the uniform noise on each coordinate of every observation."""
    reward_noise: float = 1.0
    """The standard deviation of the Gaussian reward noise, which is clipped at four times that."""
    degree: int = static(default=4)
    """The highest total degree of the monomials."""
    features: Features | None = static(default=None)
    """In place of the monomials: a basis, or in Python a function of the four coordinates."""

    def __post_init__(self) -> None:
        checks.fields(
            self,
            undersampling=checks.number,
            discount=checks.fraction,
            state_noise=checks.number,
            reward_noise=checks.number,
            degree=functools.partial(checks.integer, low=0, high=12),
        )
        if self.features is not None:
            checks.fields(self, features=check_features)
        self._check_inherited_fields()

    def _may_end(self) -> bool:
        return True

    def _dynamics(self) -> Dynamics:
        reward, discount, following = self._move(*np.indices((_TERMINAL + 1, 2, 1), np.int32)[:2])
        start = jnp.asarray(np.arange(_TERMINAL + 1) == 0, float)
        return Dynamics(jnp.ones(reward.shape), following, reward, discount, start)

    def _move(self, states: Any, actions: Any) -> Step:
        """`step` without the noise."""
        following = jnp.minimum(states + actions + 1, _TERMINAL).astype(jnp.int32)
        reward = jnp.where(states < _TERMINAL - 1, -3, jnp.where(states < _TERMINAL, -2, 0))
        discount = jnp.where(following == _TERMINAL, 0, jnp.asarray(self.discount, float))
        return reward.astype(float), discount, following

    def _true_values(self, policy: PolicyTable) -> Float[Array, " m"]:
        """Compute the values by backward induction, which compiles faster than a linear solve.

        The result is exact, since every move is forward.
        """
        dynamics = self._dynamics()

        def backup(_: Array, values: Array) -> Array:
            return jnp.sum(policy * dynamics.lookahead(values), 1)

        values = jax.lax.fori_loop(0, _TERMINAL, backup, jnp.zeros_like(dynamics.start))
        return dynamics.lookahead(values).ravel() if self.action_values else values

    def _target_distribution(self) -> Float[Array, " S"]:
        """Each nonterminal state's share of the target policy's visits, undiscounted."""
        visits = [1.0, 0.5]
        while len(visits) < _TERMINAL:
            visits.append((visits[-1] + visits[-2]) / 2)
        return jnp.asarray(np.append(visits, 0) / sum(visits), float)

    def _data_distribution(self) -> Float[Array, " S"]:
        weight = jnp.where(self.grid() < _UNDERSAMPLED, self.undersampling, 1)
        visits = self._behavior_visits() if self._has_behavior() else self._target_distribution()
        visits = visits * weight
        return visits / visits.sum()

    def sample_starts(self, key: PRNGKeyArray, num_samples: int) -> Array:
        """States in which episodes start: state 0, with probability `undersampling`.

        The other episodes skip states 0 to 3, and start where the behavior policy would first have
        landed beyond them.
        """
        behavior, arrivals = self._behavior(), jnp.asarray(self.grid() == 0, float)
        for state in range(_UNDERSAMPLED):
            arrivals = arrivals.at[state + 1 : state + 3].add(arrivals[state] * behavior[state])
        late = jnp.where(self.grid() < _UNDERSAMPLED, 0, arrivals) * (1 - self.undersampling)
        return keys.categorical(key, num_samples, late.at[0].set(self.undersampling))

    def sample_trajectory(
        self, key: PRNGKeyArray, num_samples: int, *, experience: bool = False
    ) -> Any:
        allowed = "at most 1 in a trajectory, where it is a share of the episodes"
        checks.every("undersampling", self.undersampling, allowed, lambda fraction: fraction <= 1)
        return super().sample_trajectory(key, num_samples, experience=experience)

    def _walk(self, key: PRNGKeyArray, starts: Array) -> walks.Walk:
        if type(self).step is not BoyanChain.step:
            return super()._walk(key, starts)
        steps = walks.walk_tables(self._dynamics(), self._behavior(), starts, key, self.time_limit)
        reward = self.step(keys.stream(key, "step"), steps.states, steps.actions)[0]
        # `sample_trajectory` cannot check a traced `undersampling`, so one above 1 gives NaN.
        return steps._replace(reward=jnp.where(self.undersampling <= 1, reward, jnp.nan))

    def step(self, key: PRNGKeyArray, states: Array, actions: Int[Array, " n"]) -> Step:
        reward, discount, following = self._move(states, actions)
        noise = _clipped_normal(keys.uniform(key, states.shape))
        return reward + self.reward_noise * noise, discount, following

    def state_features(self, states: Array) -> Float[Array, "n p"]:
        return self._features(states, jnp.zeros((1, 4)))

    def _observe(self, key: PRNGKeyArray, states: Array) -> Float[Array, "n p"]:
        return self._features(states, 2 * keys.uniform(key, (len(states), 4)) - 1)

    def _observations(self) -> tuple[Float[Array, " Q"], Float[Array, "Q S p"]]:
        """Gauss-Legendre weights over the noise, and each state's features at each node.

        The quadrature is exact for a product of two monomials.
        """
        nodes, weights = np.polynomial.legendre.leggauss(self.degree + 1)
        fractions = np.prod(list(itertools.product(weights / 2, repeat=4)), 1)
        return jnp.asarray(fractions, float), self._features_on_noise_grid(nodes)

    def _extreme_features(self) -> Float[Array, "m p"]:
        """Each state's features at the corners of the noise, where monomials have most norm.

        Other features may peak elsewhere, so they get a finer grid.
        """
        axis = np.linspace(-1, 1, 2 if self.features is None else 7)
        observed = self._features_on_noise_grid(axis)
        return observed.reshape(-1, observed.shape[-1])

    def _features_on_noise_grid(self, axis: np.ndarray) -> Float[Array, "Q S p"]:
        """Each state's features, for every noise whose four coordinates are values of `axis`."""
        points = jnp.array(list(itertools.product(axis, repeat=4)), float)
        return jax.vmap(lambda point: self._features(self.grid(), point[None]))(points)

    def _reward_noise(self) -> tuple[float, float]:
        tails = math.erfc(NOISE_CLIP / math.sqrt(2))
        density = math.exp(-(NOISE_CLIP**2) / 2) / math.sqrt(2 * math.pi)
        variance = 1 - 2 * NOISE_CLIP * density + (NOISE_CLIP**2 - 1) * tails
        return NOISE_CLIP * self.reward_noise, variance * self.reward_noise**2

    def _approximation(self) -> str | None:
        if self.features is None or isinstance(self.features, OneHot) or self.state_noise == 0:
            return None
        return "The constants are estimates, from a grid over the noise of the observations."

    def _sample_support(self, key: PRNGKeyArray, count: int) -> Transitions:
        """Draw transitions in which every noise term is at one end of its range."""
        dynamics, states = self._dynamics(), self._support_rows(key, count)
        actions = keys.indices(keys.stream(key, "actions"), count, 2)
        signs = 2.0 * keys.indices(keys.stream(key, "noise"), count * 9, 2).reshape(count, 9) - 1
        taken = states, actions, 0
        seen = self._features(states, signs[:, :4])
        following = self._features(dynamics.next_state[taken], signs[:, 4:8])
        if self.action_values:
            seen = action_blocks(seen, jax.nn.one_hot(actions, 2, dtype=seen.dtype))
            following = action_blocks(following, self._policy()[dynamics.next_state[taken]])
        reward = dynamics.reward[taken] + NOISE_CLIP * self.reward_noise * signs[:, 8]
        return Transitions(seen, reward, dynamics.discount[taken], following)

    def _features(self, states: Array, noise: Float[Array, "#n 4"]) -> Float[Array, "n p"]:
        """The features of states observed with this noise, given in units of `state_noise`."""
        if isinstance(self.features, OneHot):
            return encode(self.features, states, 0, _TERMINAL)
        distance = jnp.abs(states.astype(float)[:, None] - 4 * jnp.arange(4.0)[None, :])
        code = jnp.maximum(0, 1 - distance / 4) + self.state_noise * noise
        if self.features is None:
            return monomials(code, self.degree)
        return encode(self.features, code, 0, 1)

    def true_values(self) -> tuple[Float[Array, "m d"], Float[Array, " m"]]:
        features, values = super().true_values()
        live = len(values) // (_TERMINAL + 1) * _TERMINAL
        return features[:live], values[:live]


@prevent_fusion_if_sequential
def _clipped_normal(uniform: Array) -> Array:
    """The standard normal quantile of each draw, within `NOISE_CLIP` of 0."""
    return jnp.clip(math.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1), -NOISE_CLIP, NOISE_CLIP)
