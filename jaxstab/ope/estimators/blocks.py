"""Features of numeric states: a basis, with one block of weights for each action.

Throughout the estimators, phi is a transition's features, g its discount, and psi the policy's mean
of the features at its next state.
"""

import copy
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from jaxstab.certificates.dense import get_unit_scale
from jaxstab.data.features import Basis, Features, Polynomial
from jaxstab.numerics.description import digest
from jaxstab.numerics.linear import Factored
from jaxstab.ope.estimand import Estimand
from jaxstab.ope.estimators.encoding import conditioning, encoded, legendre, rotated

# A chunk should fit in the processor's cache, and still be worth a matrix product.
_CHUNK_NUMBERS, _LEAST_ROWS = 100_000, 400
_CACHED_NUMBERS = 4_000_000
# An eigenvalue of a Gram matrix at unit scale that is below this is taken for 0.
_NULL = 1e-12

# One chunk: its transitions, their action's slice of the weights, phi^T, and phi - g psi.
_Factors = tuple[np.ndarray, slice, np.ndarray, np.ndarray]
# The designs in use. Those of several policies on the same states share their features.
_designs: "weakref.WeakValueDictionary[object, BlockDesign]" = weakref.WeakValueDictionary()


class Frame(NamedTuple):
    """The range of states that a basis is scaled to, and the rotation of its features, if any."""

    low: np.ndarray
    high: np.ndarray
    rotation: np.ndarray | None = None


class BlockDesign:
    """Transitions as state features and actions. The full feature matrix is built only in chunks.

    Methods shared with `TabularDesign` take its `weight`, though the policy here ignores it.

    Attributes:
        basis: None for a user's function, which would keep a result from being pickled.
        name: What the report calls the basis.
        states: The log's states that occur in these transitions or the starts.
        state, next_state, start: Indices into `states`.
        frame: By default, computed from `states`.
        features: The basis at each of `states`, rotated if it is ill-conditioned.
    """

    features: np.ndarray
    _given: Any

    def __init__(
        self,
        estimand: Estimand,
        kept: np.ndarray,
        basis: Features,
        next_policy: np.ndarray,
        start_policy: np.ndarray,
        frame: Frame | None = None,
    ) -> None:
        log, self.kept, self.ended_by_clock = estimand.log, kept, estimand.ended_by_clock[kept]
        self.action, self.num_actions = log.action[kept], len(log.actions)
        self.reward = log.reward[kept]
        self.discount = estimand.row_discount[kept]
        last = log.terminated | (log.next_state < 0)
        following = np.where(last, log.state, log.next_state)
        every = np.concatenate([log.state[kept], following[kept], estimand.starts.state])
        seen, index = np.unique(every, return_inverse=True)
        self.state, self.next_state, self.start = np.split(index, [len(kept), 2 * len(kept)])
        self.states, self.start_weight = log.states[seen], estimand.starts.weight
        self.next_policy, self.start_policy = next_policy, start_policy
        self.basis = basis if isinstance(basis, Basis) else None
        self.name = "a function" if self.basis is None else repr(basis)
        self.frame = frame or Frame(self.states.min(0), self.states.max(0))
        key = self.basis, self.num_actions, self.states.shape, digest(self.states.tobytes())
        is_default = frame is None and self.basis is not None
        if is_default and (other := _designs.get(key)):
            self.frame, self._given, self.features = other.frame, None, other.features
            return
        given = self._encoded(basis)
        if frame is None:
            self.frame = self.frame._replace(rotation=conditioning(given))
        # A built-in basis is computed again on request, which halves the memory.
        self._given = None if self.basis else given
        self.features = rotated(given, self.frame.rotation, overwrite=self._given is None)
        if is_default:
            _designs[key] = self

    def _encoded(self, basis: Features) -> np.ndarray:
        states, (low, high, _) = self.states, self.frame
        if type(basis) is Polynomial:
            states, low, high = (np.asarray(x, float) for x in (states, low, high))
            return legendre(basis, states, self.num_actions, low, high)
        return encoded(basis, states, np.arange(len(states)), self.num_actions, low, high)

    def states_of(self, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """A mask of the `states` that occur in these transitions and starts."""
        used = np.zeros(len(self.states), bool)
        used[self.state[rows]] = used[self.next_state[rows]] = used[self.start[starts]] = True
        return used

    def other_range(self, used: np.ndarray) -> Frame | None:
        """The range of the `used` states; None if it is unchanged, or the basis is a function."""
        if self.basis is None:
            return None
        limits = np.array([(x.min(), x.max()) for x in self.states.T.compress(used, 1)]).T
        return None if np.array_equal(limits, self.frame[:2]) else Frame(*limits)

    @property
    def width(self) -> int:
        """The number of features for each action."""
        return self.features.shape[1]

    @property
    def size(self) -> int:
        """The number of weights."""
        return self.width * self.num_actions

    def as_given(self) -> Self:
        """A copy with unrotated features, since a rule's updates may depend on the coordinates."""
        given = self._given if self.basis is None else self._encoded(self.basis)
        stale = "_all_factors", "whole_gram", "_leverage"
        return self._changed(stale, features=given, frame=self.frame._replace(rotation=None))

    def with_policy(self, next_policy: np.ndarray, start_policy: np.ndarray) -> Self:
        """The same rows and features, for another policy."""
        return self._changed(("_all_factors",), next_policy=next_policy, start_policy=start_policy)

    def with_discount(self, discount: np.ndarray) -> Self:
        """The same rows and features, with another discount for each row."""
        return self._changed(("_all_factors",), discount=discount)

    def _changed(self, stale: tuple[str, ...], **attributes: object) -> Self:
        """A copy with these attributes, and without the cached properties that they outdate."""
        result = copy.copy(self)
        vars(result).update(attributes)
        for name in stale:
            vars(result).pop(name, None)
        return result

    def block(self, action: int) -> slice:
        """The slice of the weights that belongs to this action."""
        return slice(action * self.width, (action + 1) * self.width)

    def chunks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, slice]]:
        """`rows` in pieces that share an action, each with that action's block of the weights."""
        step = max(_LEAST_ROWS, _CHUNK_NUMBERS // self.size)
        for action in range(self.num_actions):
            matching = rows[self.action[rows] == action]
            for begin in range(0, len(matching), step):
                yield matching[begin : begin + step], self.block(action)

    def state_features(self, rows: np.ndarray) -> np.ndarray:
        """The features of these transitions' states."""
        return self.features.take(self.state[rows], 0)

    def next_features(self, rows: np.ndarray) -> np.ndarray:
        """The features of these transitions' next states."""
        return self.features.take(self.next_state[rows], 0)

    def differences(self, rows: np.ndarray, block: slice) -> np.ndarray:
        """phi - g psi for one chunk."""
        probability = -self.discount[rows, None] * self.next_policy[rows]
        result = np.einsum("na,nf->naf", probability, self.next_features(rows))
        result = result.reshape(len(rows), self.size)
        result[:, block] += self.state_features(rows)
        return result

    def gram(self, weight: np.ndarray) -> np.ndarray:
        """The weighted sum of phi phi^T."""
        result = np.zeros((self.size, self.size))
        for rows, block in self.chunks(np.flatnonzero(weight)):
            phi = self.state_features(rows)
            phi *= np.sqrt(weight[rows])[:, None]
            result[block, block] += phi.T @ phi
        return result

    @functools.cached_property
    def whole_gram(self) -> np.ndarray:
        """The sum of phi phi^T over all the transitions."""
        return self.gram(np.ones(len(self.reward)))

    def sums(self, per_row: np.ndarray) -> np.ndarray:
        """The sum of phi times `per_row`."""
        result = np.zeros(self.size)
        for rows, block in self.chunks(np.flatnonzero(per_row)):
            result[block] += per_row[rows] @ self.state_features(rows)
        return result

    def system(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """LSTD's matrix and vector: the weighted sums of phi (phi - g psi)^T and of phi r."""
        return self._system(weight, self._all_factors or self._factors(np.arange(len(weight))))

    def partial_system(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Like `system`, but faster when most of the weights are 0."""
        return self._system(weight, self._factors(np.flatnonzero(weight != 0)))

    def _system(
        self, weight: np.ndarray, factors: Iterable[_Factors]
    ) -> tuple[np.ndarray, np.ndarray]:
        matrix, vector = np.zeros((self.size, self.size)), np.zeros(self.size)
        for rows, block, phi, differences in factors:
            phi = phi * weight[rows]
            matrix[block] += phi @ differences
            vector[block] += phi @ self.reward[rows]
        return matrix, vector

    def _factors(self, transitions: np.ndarray) -> Iterator[_Factors]:
        for rows, block in self.chunks(transitions):
            yield rows, block, self.state_features(rows).T, self.differences(rows, block)

    @functools.cached_property
    def _all_factors(self) -> list[_Factors]:
        """Every chunk's factors, cached for refits; empty if the log is too large for that."""
        every = np.arange(len(self.reward))
        return list(self._factors(every)) if len(every) * self.size <= _CACHED_NUMBERS else []

    def null_penalty(self, gram: np.ndarray) -> np.ndarray:
        """A penalty matrix on the null space of `gram`, which makes the system solvable.

        An action's block gets one only if no value of the policy depends on those directions. That
        is so for an action with too few rows for its features, if the policy takes it only at the
        states where the log does.
        """
        result = np.zeros_like(gram)
        states = np.r_[self.start, self.next_state]
        for action in range(self.num_actions):
            block = self.block(action)
            unit = _unit(gram[block, block])
            values, vectors = np.linalg.eigh(gram[block, block] * unit)
            if (null := vectors[:, values < _NULL]).size:
                probability = np.r_[self.start_policy[:, action], self.next_policy[:, action]]
                taken = states[probability > 0]
                asked = self.features[taken] * np.sqrt(unit.diagonal())
                if np.abs(asked @ null).max(initial=0) < 10 * _NULL**0.5:
                    result[block, block] = null @ null.T / unit
        return result

    def quadratic(self, matrix: np.ndarray) -> np.ndarray:
        """phi^T `matrix` phi for each transition."""
        result = np.empty(len(self.reward))
        for rows, block in self.chunks(np.arange(len(result))):
            phi = self.state_features(rows)
            result[rows] = np.vecdot(phi @ matrix[block, block], phi)
        return result

    def leverage(self) -> np.ndarray:
        """Each transition's leverage: the weight of its target in its least-squares Q."""
        return self._leverage[1]

    @functools.cached_property
    def _leverage(self) -> tuple[np.ndarray, np.ndarray]:
        """The pseudo-inverse of the Gram matrix, and each transition's leverage."""
        inverse = np.zeros((self.size, self.size))
        for block in map(self.block, range(self.num_actions)):
            inverse[block, block] = pseudo_inverse(self.whole_gram[block, block])
        return inverse, self.quadratic(inverse)

    def regression(self, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least-squares fit to `target` at each transition, and each one's leverage."""
        inverse, leverage = self._leverage
        return self.predictions(inverse @ self.sums(target), target)[0], leverage

    def start_features(self) -> np.ndarray:
        """The vector whose product with the weights is the value."""
        return ((self.start_policy.T * self.start_weight) @ self.features[self.start]).ravel()

    def start_values(self, theta: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """The value of each start."""
        values = self.features[self.start] @ theta.reshape(self.num_actions, -1).T
        return np.sum(values * self.start_policy, 1)

    def predictions(
        self, theta: np.ndarray, weight: np.ndarray, rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The Q of each transition, or of these `rows`, and the value of its next state."""
        blocks = theta.reshape(self.num_actions, -1)
        if rows is not None:
            weights, probabilities = blocks[self.action[rows]], self.next_policy[rows]
            following = self.next_features(rows) @ blocks.T
            return np.vecdot(self.state_features(rows), weights), np.vecdot(
                following, probabilities
            )
        values = self.features @ blocks.T
        following = np.sum(values[self.next_state] * self.next_policy, 1)
        return values[self.state, self.action], following

    def factored(self, weight: np.ndarray, rows: np.ndarray) -> tuple[Factored, Factored]:
        """phi and psi of these transitions."""
        every = np.broadcast_to(np.arange(self.num_actions), (len(rows), self.num_actions))
        phi = self.state_features(rows), self.action[rows, None], np.ones((len(rows), 1))
        psi = self.next_features(rows), every, self.next_policy[rows]
        return Factored(*phi, self.num_actions), Factored(*psi, self.num_actions)  # type: ignore[arg-type]


def pseudo_inverse(gram: np.ndarray) -> np.ndarray:
    """A pseudo-inverse of a Gram matrix, with its rank judged at unit scale."""
    unit = _unit(gram)
    return unit * np.linalg.pinv(gram * unit, _NULL, hermitian=True)


def _unit(gram: np.ndarray) -> np.ndarray:
    """The elementwise factors that scale a Gram matrix to a unit diagonal."""
    scale = get_unit_scale(gram.diagonal())
    return np.outer(scale, scale)
