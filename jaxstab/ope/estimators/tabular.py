"""Tabular features: one weight for each logged state-action pair."""

import numpy as np
from scipy import sparse

from jaxstab.numerics.linear import Factored
from jaxstab.ope.estimand import Estimand
from jaxstab.ope.policies.policy import Policy


class TabularDesign:
    """Transitions as indices, with the policy renormalized over each state's logged actions.

    Methods take a `weight` for each transition, which resamples the log or removes rows. The policy
    depends on which pairs remain, and the logged policy on their counts. `target` is the policy's
    probability of each pair, or None for the logged policy.
    """

    def __init__(self, estimand: Estimand, kept: np.ndarray, policy: Policy) -> None:
        log, num_actions = estimand.log, len(estimand.log.actions)
        self.kept, self.ended_by_clock = kept, estimand.ended_by_clock[kept]
        pairs, self.pair = np.unique(
            log.state[kept] * num_actions + log.action[kept], return_inverse=True
        )
        self.pair_state, self.pair_action = np.divmod(pairs, num_actions)
        self.size, self.num_states = len(pairs), len(log.states)
        self.state, self.next_state = log.state[kept], np.maximum(log.next_state[kept], 0)
        self.reward = log.reward[kept]
        self.discount = estimand.row_discount[kept]
        self.start, self.start_weight = estimand.starts.state, estimand.starts.weight
        self.target: np.ndarray | None = None
        if policy.table is not None:
            self.target = np.asarray(policy.table[self.pair_state, self.pair_action])

    def counts(self, weight: np.ndarray) -> np.ndarray:
        """The sum of `weight` over each pair's transitions."""
        return np.bincount(self.pair, weight, self.size)

    sums = counts  # With one-hot features, `BlockDesign.sums` is a sum over each pair's rows.

    def by_state(self, per_pair: np.ndarray) -> np.ndarray:
        """The sum over each state's pairs."""
        return np.bincount(self.pair_state, per_pair, self.num_states)

    def mass(self, counts: np.ndarray) -> np.ndarray:
        """Each pair's probability under the policy, before it is normalized within its state."""
        return counts if self.target is None else self.target * (counts > 0)

    def policy(self, counts: np.ndarray) -> np.ndarray:
        """Each pair's probability in its state. A state with no mass has zeros, so is worth 0."""
        mass = self.mass(counts)
        return ratio(mass, self.by_state(mass)[self.pair_state])

    def policy_matrix(self, counts: np.ndarray) -> sparse.csr_array:
        """The matrix [states, pairs] that turns action values into state values."""
        entries = self.policy(counts), (self.pair_state, np.arange(self.size))
        return sparse.csr_array(entries, shape=(self.num_states, self.size))

    def arrivals(self) -> sparse.csr_array:
        """The matrix [transitions, states] with each discount at its next state."""
        entries = self.discount, (np.arange(len(self.pair)), self.next_state)
        return sparse.csr_array(entries, shape=(len(self.pair), self.num_states))

    def start_distribution(self) -> np.ndarray:
        """The share of starts in each state."""
        return np.bincount(self.start, self.start_weight, self.num_states)

    def start_features(self) -> np.ndarray:
        """The vector whose product with the whole log's weights is the value."""
        policy = self.policy(np.bincount(self.pair))
        return policy * self.start_distribution()[self.pair_state]

    def start_values(self, theta: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """The value of each start."""
        return self.by_state(self.policy(self.counts(weight)) * theta)[self.start]

    def predictions(self, theta: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each transition's Q, NaN where its pair has no weight, and its next state's value."""
        counts = self.counts(weight)
        values = self.by_state(self.policy(counts) * theta)
        return np.where(counts > 0, theta, np.nan)[self.pair], values[self.next_state]

    def leverage(self) -> np.ndarray:
        """Each transition's leverage: the weight of its target in its pair's mean."""
        return 1 / np.bincount(self.pair)[self.pair]

    def factored(self, weight: np.ndarray, rows: np.ndarray) -> tuple[Factored, Factored]:
        """phi and psi of these transitions."""
        first = np.searchsorted(self.pair_state, np.arange(self.num_states + 1))
        width = np.diff(first)
        slot = np.arange(width.max())
        following = self.next_state[rows, None]
        index = np.minimum(first[following] + slot, self.size - 1)
        probability = self.policy(self.counts(weight))[index] * (slot < width[following])
        ones = np.ones((len(rows), 1))
        return (
            Factored(ones, self.pair[rows, None], ones, self.size),  # type: ignore[arg-type]
            Factored(ones, index, probability, self.size),  # type: ignore[arg-type]
        )

    def over_other_actions(self, mass: np.ndarray, per_pair: np.ndarray) -> np.ndarray:
        """For each pair, the sum of mass * `per_pair` over the other pairs of its state.

        The heaviest pair is summed apart, since subtracting it from the total would lose digits.
        """
        order = np.lexsort((mass, self.pair_state))
        heaviest = np.zeros(self.size, bool)
        heaviest[order[np.r_[np.diff(self.pair_state) > 0, True]]] = True
        terms = mass * per_pair
        light = self.by_state(terms * ~heaviest)[self.pair_state]
        heavy = self.by_state(terms * heaviest)[self.pair_state]
        return np.where(heaviest, light, light - terms + heavy)


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """top / bottom, and 0 where bottom is not positive."""
    return np.divide(top, bottom, out=np.zeros(np.shape(top)), where=bottom > 0)
