"""Problems whose dynamics are known as tables: their samples and their exact answers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxstab.data.transitions import Transitions
from jaxstab.numerics import checks, keys
from jaxstab.numerics.linear import action_blocks, matmul
from jaxstab.numerics.reachability import reaches
from jaxstab.problems.behavior import TabulatedModel
from jaxstab.problems.dynamics import PolicyTable
from jaxstab.problems.generative import draw_within_memory, simulated
from jaxstab.problems.model import ExactModel


@contextlib.contextmanager
def exactly() -> Iterator[None]:
    """Compute in float64, whatever JAX's settings are, and on the CPU if JAX can use it."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        device = jax.default_device.value
    with jax.enable_x64(True), jax.default_device(device):
        yield


def in_float64[T](compute: Callable[[], T]) -> T:
    """What `compute` returns, computed in float64 and held as NumPy arrays."""
    with exactly():
        return jax.tree.map(np.asarray, compute())


class ModeledProblem(TabulatedModel):
    """Base of the problems with a known model. Write `_dynamics` and `state_features`.

    The exact answers, such as `state_values` and `rho_max`, are in float64 on the host, for use
    outside `jit`. `msve`, `msbe` and `mspbe` also work under `jit` and `grad`, in JAX's precision.
    A `policy` has shape [states, actions], and is the problem's target policy when left out.
    """

    # False where the tables only approximate continuous states, and the learner may not use them.
    _finite: ClassVar[bool] = True

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        super().__init_subclass__(kw_only)
        if "action_probabilities" in vars(cls) and "_policy" not in vars(cls):
            # The exact answers must be those of the policy that the samples follow.
            cls._policy = lambda self: self.action_probabilities(self.grid())  # type: ignore[method-assign]

    def _check_inherited_fields(self) -> None:
        """Check the base classes' fields. Call this last, since it builds the tables."""
        checks.fields(self, action_values=checks.flag)
        if self.time_limit is not None:
            checks.fields(self, time_limit=checks.integer)
        if self.behavior_policy is None or checks.is_traced(self) or checks.is_staging():
            return
        with exactly():
            vars(self)["behavior_policy"] = self._checked_behavior()
            if np.isnan(np.asarray(self._data_distribution())).any():
                raise ValueError(
                    "Under behavior_policy chance decides which states a trajectory stays among, "
                    "so it has no one distribution of visits: give a time_limit, or mark the "
                    "terminal states."
                )

    def _has_episodes(self) -> bool:
        return self._may_end() or self.time_limit is not None

    def _policy(self) -> PolicyTable:
        """The target policy."""
        return self._dynamics().uniform_policy()

    def _data_distribution(self) -> Float[Array, " S"]:
        if self._has_behavior():
            return self._behavior_visits()
        size = len(self._dynamics().start)
        return jnp.full(size, 1 / size, float)

    def _target_distribution(self) -> Float[Array, " S"]:
        return self._dynamics().visits(self._policy())

    def _observations(self) -> tuple[Float[Array, " Q"], Float[Array, "Q S p"]]:
        """Quadrature weights over the observation noise, and each state's features at each node."""
        return jnp.ones(1), self.state_features(self.grid())[None]

    def _extreme_features(self) -> Float[Array, "m p"]:
        """Observable feature vectors, among which is the one with the largest norm."""
        return self.state_features(self.grid())

    def _reward_noise(self) -> tuple[float, float]:
        """The largest magnitude and the variance of the noise added to the tables' rewards."""
        return 0.0, 0.0

    def _approximation(self) -> str | None:
        """A note on why the bounds' constants are only estimates here, or None if exact."""
        return None

    def _support_rows(self, key: PRNGKeyArray, count: int) -> Int[Array, " n"]:
        """Table indices, drawn uniformly from the states that the data or target policy visit."""
        possible = self._data_distribution() + self._target_distribution() > 0
        return keys.categorical(keys.stream(key, "states"), count, possible.astype(float))

    def _sample_support(self, key: PRNGKeyArray, count: int) -> Transitions:
        """Transitions that can occur, with rare states as likely as common ones."""
        states = self._states_at(keys.stream(key, "within"), self._support_rows(key, count))
        return simulated(self, key, states, double=False)(self.action_probabilities)

    def action_probabilities(self, states: Array) -> Float[Array, "n actions"]:
        return self._policy()[states]

    def sample_states(self, key: PRNGKeyArray, num_samples: int) -> Array:
        return keys.categorical(key, num_samples, self._data_distribution())

    def sample_target(self, key: PRNGKeyArray, num_samples: int, *, double: bool = False) -> Any:
        """Independent transitions, or double samples, from the target policy's distribution."""
        return draw_within_memory(
            functools.partial(self._sample_target, double=double), key, num_samples
        )

    def _sample_target(
        self, key: PRNGKeyArray, size: int, *, double: bool = False, experience: bool = False
    ) -> Any:
        policy = self.action_probabilities
        index = keys.categorical(keys.stream(key, "states"), size, self._target_distribution())
        states = self._states_at(keys.stream(key, "within"), index)
        under = simulated(self, key, states, double=double, behavior=policy, experience=experience)
        return under(policy)

    def true_values(self) -> tuple[Float[Array, "m d"], Float[Array, " m"]]:
        """The noise-free features of every state or pair, and the target policy's value there."""
        features = self._expand(self.state_features(self.grid()))
        return features, self._true_values(self._policy())

    def _true_values(self, policy: PolicyTable) -> Float[Array, " m"]:
        values = self._dynamics().values(policy)
        return self._dynamics().lookahead(values).ravel() if self.action_values else values

    def _expand(self, features: Float[Array, "n p"]) -> Float[Array, "m d"]:
        """Expand state features to one row for each pair, if the problem has action values."""
        if not self.action_values:
            return features
        rows = action_blocks(features[:, None, :], jnp.eye(self.action_count())[None])
        return rows.reshape(-1, rows.shape[-1])

    def _model(self, policy: PolicyTable | None = None) -> ExactModel:
        """Exact expectations under the data distribution, for a policy."""
        dynamics, policy = self._dynamics(), self._policy() if policy is None else policy
        nodes, observed = self._observations()
        mean = jnp.sum(nodes[:, None, None] * observed, 0)
        probability, reward = self._data_distribution(), dynamics.mean_reward()
        if self.action_values:
            probability = (probability[:, None] * self._behavior()).ravel()
            following = matmul(
                dynamics.kernel().reshape(-1, len(mean)), action_blocks(mean, policy)
            )
        else:
            reward, following = jnp.sum(policy * reward, 1), matmul(dynamics.chain(policy), mean)
        return ExactModel(
            probability=jnp.outer(nodes, probability).ravel(),
            features=self._expand(observed.reshape(-1, observed.shape[-1])),
            reward=jnp.tile(reward.ravel(), len(nodes)),
            next_features=jnp.tile(following, (len(nodes), 1)),
            values=jnp.tile(self._true_values(policy), len(nodes)),
        )

    @exactly()
    def state_values(self, policy: ArrayLike | None = None) -> np.ndarray:
        """V^pi."""
        return _bounded(self._dynamics().values(self._checked(policy)))

    @exactly()
    def q_values(self, policy: ArrayLike | None = None) -> np.ndarray:
        """Q^pi, of shape [states, actions]."""
        return np.asarray(self._dynamics().lookahead(jnp.asarray(self.state_values(policy))))

    @exactly()
    def policy_value(self, policy: ArrayLike | None = None) -> float:
        """The expected return from the start: V^pi, or up to the `time_limit` if there is one."""
        return float(_bounded(self._dynamics().start_value(self._checked(policy), self.time_limit)))

    @exactly()
    def optimal_policy(self) -> np.ndarray:
        """An optimal policy, so that `state_values(optimal_policy())` is V*."""
        policy = self._dynamics().optimal_policy()
        _bounded(self._dynamics().values(policy))
        return np.asarray(policy)

    @exactly()
    def optimal_value(self) -> float:
        """V* from the start distribution, which no time limit enters."""
        return float(self._dynamics().start_value(jnp.asarray(self.optimal_policy()), None))

    @exactly()
    def visit_distribution(self, policy: ArrayLike | None = None) -> np.ndarray:
        """The discounted share of time spent in each state, from the start distribution."""
        return _bounded(self._dynamics().visits(self._checked(policy)))

    def msve(self, weights: ArrayLike, policy: ArrayLike | None = None) -> Any:
        """The mean squared error against the true values, under the data distribution."""
        return self._error(ExactModel.msve, weights, policy)

    def msbe(self, weights: ArrayLike, policy: ArrayLike | None = None) -> Any:
        """The true Bellman residual B, under the data distribution."""
        return self._error(ExactModel.msbe, weights, policy)

    def mspbe(self, weights: ArrayLike, policy: ArrayLike | None = None) -> Any:
        """The projected Bellman residual, which LSTD brings to zero."""
        return self._error(ExactModel.mspbe, weights, policy)

    def rho_max(self) -> float:
        """The largest ratio of a transition's target probability to its data probability."""
        return float(self._density_ratios().max())

    @exactly()
    def _density_ratios(self) -> np.ndarray:
        """Target over data probability, wherever either is above zero."""
        target = np.asarray(self._target_distribution())
        data = np.asarray(self._data_distribution())
        if self.action_values:
            target = (target[:, None] * np.asarray(self._policy())).ravel()
            data = (data[:, None] * np.asarray(self._behavior())).ravel()
        ratios = np.divide(target, data, out=np.full(len(data), np.inf), where=data > 0)
        return ratios[(target > 0) | (data > 0)]

    def _error(self, measure: Any, weights: ArrayLike, policy: ArrayLike | None) -> Any:
        traced = checks.is_traced(self, weights, policy) or checks.is_staging()
        with contextlib.nullcontext() if traced else exactly():
            model = self._model(self._checked(policy))
            array = checks.floats("weights", weights, float)
            if array.shape != model.features.shape[1:]:
                raise ValueError(
                    f"weights must have shape {model.features.shape[1:]}, got {array.shape}."
                )
            return measure(model, array) if traced else float(_bounded(measure(model, array)))

    def _checked(self, policy: ArrayLike | None) -> PolicyTable:
        if policy is None:
            return self._policy()
        if checks.is_traced(self, policy) or checks.is_staging():
            shape = self._dynamics().probability.shape[:2]
            return jnp.asarray(checks.distribution("policy", policy, shape), float)
        return jnp.asarray(self._valid_policy(policy))

    @exactly()
    def _valid_policy(self, policy: ArrayLike) -> np.ndarray:
        """Validate a policy. A row of zeros becomes uniform where no reward can be reached."""
        dynamics, table = self._dynamics(), np.asarray(policy, float)
        uniform = dynamics.uniform_policy()
        if table.shape == uniform.shape:
            rewarding = reaches(dynamics.chain(uniform), jnp.any(dynamics.mean_reward() != 0, 1))
            table = np.where((~np.asarray(rewarding) & ~table.any(1))[:, None], uniform, table)
        return checks.distribution("policy", table, uniform.shape)


class KnownModel:
    """The rest of jaxstab's access to a problem that knows its model.

    The attributes forward to `ModeledProblem`'s private methods, which thereby stay out of the
    problems' public API.
    """

    def __init__(self, problem: ModeledProblem) -> None:
        self.problem = problem
        self.finite = problem._finite
        self.dynamics = problem._dynamics
        self.model = problem._model
        self.policy = problem._checked
        self.behavior = problem._behavior
        self.has_behavior = problem._has_behavior()
        self.has_episodes = problem._has_episodes()
        self.data_distribution = problem._data_distribution
        self.density_ratios = problem._density_ratios
        self.observations = problem._observations
        self.per_action = problem._expand
        self.extreme_features = problem._extreme_features
        self.reward_noise = problem._reward_noise
        self.approximation = problem._approximation
        self.sample_support = problem._sample_support
        self.sample_target = problem._sample_target


def known_model(problem: object) -> KnownModel | None:
    """The problem's model, or None if it can only be sampled."""
    return KnownModel(problem) if isinstance(problem, ModeledProblem) else None


def _bounded(values: Array) -> np.ndarray:
    """`values` as a NumPy array. Raise at a NaN, which marks a sum with no finite value."""
    if np.isnan(array := np.asarray(values)).any():
        raise ValueError(
            "With discount 1 this has no finite answer, since some episodes never end: "
            "use a discount below 1, or mark the terminal states."
        )
    return array
