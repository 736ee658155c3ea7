"""LSTD on a log, with exact leave-one-out.

`LSTD` adds its ridge to a mean over the rows, so the sums here get the ridge times the number of
rows, called `shrink`. Leave-one-out therefore starts from the system with the ridge of n - 1 rows.
"""

import functools
from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse

from jaxstab.certificates.dense import get_unit_scale, invert_scaled, solve_capacitance
from jaxstab.numerics.reachability import reached
from jaxstab.numerics.solution import Status
from jaxstab.ope.estimators.blocks import BlockDesign
from jaxstab.ope.estimators.estimator import (
    NUM_CANDIDATES,
    VANISHED,
    Fit,
    Influence,
    Reference,
    failed,
    largest_changes,
)
from jaxstab.ope.estimators.inverse import Solver, inverse_on_edges
from jaxstab.ope.estimators.resampled import weighted_sums
from jaxstab.ope.estimators.tabular import TabularDesign, ratio

# Multiply-adds in one fit, past which the bootstrap no longer fits each resample.
_MAX_REFIT_COST = 1e9
# Below this condition number, no resample comes near enough to singular to need a check.
_SAFE_CONDITION = 1e8


class TabularLSTD(Reference):
    """LSTD with one-hot features, solved as V = r + P V over the states rather than the pairs.

    Attributes:
        never_ending: At discount 1, a mask of the states that never end, and earn either nothing or
            forever. They count as 0.
        endless: The indices of those that earn forever and that a start can reach. If there are
            any, the fit has no answer.
        visits: The expected discounted visits to each state, from the starts.
    """

    design: TabularDesign

    def __init__(self, table: TabularDesign, ridge: float) -> None:
        self.design, self.ridge, self.solve = table, ridge, Solver()
        size = table.num_states
        edges, self.edge = np.unique(table.state * size + table.next_state, return_inverse=True)
        self.origin, self.end = np.divmod(edges, size)
        self.pointers = np.searchsorted(self.origin, np.arange(size + 1))
        self.never_ending, self.endless = self._loops(self.ones)
        self.whole, self.condition_number = failed(table.size, Status.SINGULAR), np.inf
        if not len(self.endless):
            self.whole = self.fit(self.ones)
            self.chain, _ = self._system(self.ones, ridge * len(self.ones), self.never_ending)
            self.visits = self.solve(self.chain.T, table.start_distribution())
            norm = (1 + self.chain.sum(1) - 2 * self.chain.diagonal()).max()
            self.condition_number = float(norm * self.solve(self.chain, np.ones(size)).max())

    def fit(self, weight: np.ndarray) -> Fit:
        table, shrink = self.design, self.ridge * weight.sum()
        if np.isnan(values := self.state_values(weight)).all():
            return failed(table.size, Status.SINGULAR)
        targets = table.reward + table.discount * values[table.next_state]
        theta = ratio(table.counts(weight * targets), table.counts(weight) + shrink)
        return Fit(theta) if np.isfinite(theta).all() else failed(table.size, Status.DIVERGED)

    def resample_starts(
        self, unit: np.ndarray, weights: Iterable[np.ndarray]
    ) -> Iterator[np.ndarray]:
        return (self.state_values(weight[unit])[self.design.start] for weight in weights)

    def state_values(self, weight: np.ndarray) -> np.ndarray:
        """V alone, which is all that a resample needs; NaN if the rewards never end."""
        never_ending, endless = (
            (self.never_ending, self.endless) if weight.all() else self._loops(weight)
        )
        if len(endless):
            return np.full(self.design.num_states, np.nan)
        return self.solve(*self._system(weight, self.ridge * weight.sum(), never_ending))

    def influence(self) -> Influence:
        """Each transition's influence by Sherman-Morrison: a removal changes one row of P and r."""
        if self._revisits is None:
            return self._refit_rows(largest_changes(self.first_order()))
        change = self._changes(self._revisits)
        # The formula fails on a loop's only exit. A refit has an answer if the loop earns nothing.
        lost = np.flatnonzero(np.isnan(change))[:NUM_CANDIDATES]
        change[lost] = self._refit_rows(lost).change[lost]
        return Influence(change, self.ones > 0)

    def reward_slopes(self) -> np.ndarray:
        share = self._shares(self.ones, self.ridge * len(self.ones), self.never_ending)
        return self.visits[self.design.state] * share

    @functools.cached_property
    def feedback(self) -> np.ndarray:
        """The discounted visits to each transition's pair, starting there, over the pair's rows."""
        table, counts = self.design, self.design.counts(self.ones)
        revisits = 0 if self._revisits is None else self._revisits[self.edge]
        again = table.policy(counts) * table.counts(table.discount * revisits) / counts
        return ((1 + again) / counts)[table.pair]

    @functools.cached_property
    def _revisits(self) -> np.ndarray | None:
        """The discounted visits to each edge's origin from its end; None if too costly."""
        chain = self._system(self.ones, self.ridge * (len(self.ones) - 1), self.never_ending)[0]
        return inverse_on_edges(chain, self.origin, self.end)

    def first_order(self) -> np.ndarray:
        """Each transition's influence, if its state were never returned to."""
        return self._changes(np.zeros(len(self.end)))

    def _changes(self, revisits: np.ndarray) -> np.ndarray:
        table, pair = self.design, self.design.pair
        shrink, counts = self.ridge * (len(pair) - 1), table.counts(self.ones)
        chain, reward = self._system(self.ones, shrink, self.never_ending)
        values, start = self.solve(chain, reward), table.start_distribution()
        mass = table.mass(counts) * ~self.never_ending[table.pair_state]
        remaining = (table.mass(counts - 1) * (mass > 0))[pair]
        total = table.over_other_actions(mass, np.ones(table.size))[pair] + remaining

        def shift(per_row: np.ndarray) -> np.ndarray:
            """How the policy's mean of `per_row` in a row's state moves without that row."""
            sums = table.counts(per_row)
            means = sums / (counts + shrink)
            pair_mean = ratio(sums[pair] - per_row, (counts - 1 + shrink)[pair])
            before = ratio(table.by_state(mass * means), table.by_state(mass))[table.state]
            others = table.over_other_actions(mass, means)[pair]
            after = ratio(others + remaining * pair_mean, total)
            return np.where(mass[pair] > 0, after - before, 0)

        residual = shift(table.reward + table.discount * values[table.next_state])
        pivot = 1 - shift(table.discount * revisits[self.edge])
        visits = self.solve(chain.T, start)[table.state]
        change = np.where(pivot > VANISHED, ratio(visits * residual, pivot), np.nan)
        change[np.isnan(change) & (visits < 1e-12)] = 0
        return change + (start @ values - self.value if shrink else 0)

    def _shares(self, weight: np.ndarray, shrink: float, never_ending: np.ndarray) -> np.ndarray:
        """The probability of each transition from its state."""
        table = self.design
        counts = table.counts(weight)
        policy = table.policy(counts) * ~never_ending[table.pair_state]
        return ratio(policy, counts + shrink)[table.pair] * weight

    def _system(
        self, weight: np.ndarray, shrink: float, never_ending: np.ndarray
    ) -> tuple[sparse.csr_array, np.ndarray]:
        table, size = self.design, self.design.num_states
        share = self._shares(weight, shrink, never_ending)
        entries = np.bincount(self.edge, share * table.discount, len(self.end))
        chain = sparse.csr_array((entries, self.end, self.pointers), shape=(size, size))
        return chain, np.bincount(table.state, share * table.reward, size)

    def _loops(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `never_ending` and `endless` for these weights.

        A state that never ends is worth 0 if no reward can follow it. One that leads neither to an
        end nor to such a state has no value, which matters only if a start reaches it.
        """
        table = self.design
        nowhere = np.zeros(table.num_states, bool)
        if table.discount.max() < 1:
            return nowhere, np.empty(0, int)
        taken = self._shares(weight, 0, nowhere) > 0
        going = taken & (table.discount > 0)
        ends = np.bincount(table.state[going], minlength=table.num_states) == 0
        paid = nowhere.copy()
        ends[table.state[taken & ~going]] = paid[table.state[taken & (table.reward != 0)]] = True
        origin, end = table.state[going], table.next_state[going]
        idle = ~reached(end, origin, ends | paid)
        trapped = ~reached(end, origin, ends | idle)
        visited = reached(origin, end, table.start_distribution() > 0)
        return idle | trapped, np.flatnonzero(trapped & visited)


class LinearLSTD(Reference):
    """LSTD with a block of features for each action.

    Attributes:
        matrix: The sum of phi (phi - g psi)^T.
    """

    design: BlockDesign

    def __init__(self, blocks: BlockDesign, ridge: float) -> None:
        self.design, self.ridge = blocks, ridge
        self.null_penalty = 0.0 if ridge else blocks.null_penalty(blocks.whole_gram)
        self.matrix, self.vector = blocks.system(self.ones)
        inverse, status, self.condition_number = self._invert(self.matrix, len(self.ones))
        self.whole = Fit(inverse @ self.vector, status)
        self.dual = blocks.start_features() @ inverse
        cost = len(self.ones) * blocks.size * (blocks.width + 20) + 10 * blocks.size**3
        self.refits = cost <= _MAX_REFIT_COST

    def fit(self, weight: np.ndarray) -> Fit:
        matrix, vector = self.design.system(weight)
        inverse, status, _ = self._invert(matrix, weight.sum())
        return Fit(inverse @ vector, status)

    def _fit_resamples(self, unit: np.ndarray, weights: Iterable[np.ndarray]) -> Iterator[Fit]:
        blocks, lengths = self.design, np.bincount(unit)
        # Each equation is divided by the norm of its feature, so that pivots can be compared.
        scale = get_unit_scale(blocks.whole_gram.diagonal() + self.ridge * len(unit))

        def right(rows: np.ndarray, block: slice) -> np.ndarray:
            return np.column_stack([blocks.differences(rows, block), blocks.reward[rows]])

        for weight, sums in weighted_sums(blocks, right, unit, weights):
            matrix, vector, count = sums[:, :-1], sums[:, -1], weight[: len(lengths)] @ lengths
            if self.condition_number < _SAFE_CONDITION:
                system = self._penalized(matrix, count) * scale[:, None]
                yield Fit(np.linalg.solve(system, vector * scale))
            else:
                inverse, status, _ = self._invert(matrix, count)
                yield Fit(inverse @ vector, status)

    def influence(self) -> Influence:
        """Each transition's influence by Sherman-Morrison: a removal is a rank-one change to A."""
        blocks, change = self.design, np.empty(len(self.ones))
        inverse = self._invert(self.matrix, len(self.ones) - 1)[0]
        theta, start = inverse @ self.vector, blocks.start_features()
        tolerance = max(VANISHED, 1e-14 * self.condition_number)
        for rows, block in blocks.chunks(np.arange(len(change))):
            differences, phi = blocks.differences(rows, block), blocks.state_features(rows)
            product = np.vecdot(differences @ inverse[:, block], phi)[:, None, None]
            errors = (differences @ theta - blocks.reward[rows])[:, None]
            steps = solve_capacitance(product, errors, tolerance, minimize=False)[:, 0]
            change[rows] = phi @ (start @ inverse[:, block]) * steps
        return Influence(change + start @ (theta - self.whole.theta), self.ones > 0)

    def first_order(self) -> np.ndarray:
        """Each transition's exact influence, since an approximation would cost as much."""
        return self.influence().change

    def reward_slopes(self) -> np.ndarray:
        return self.design.predictions(self.dual, self.ones)[0]

    @functools.cached_property
    def feedback(self) -> np.ndarray:
        """phi^T A^-1 phi for each transition."""
        return self.design.quadratic(self._invert(self.matrix, len(self.ones))[0])

    def _invert(self, matrix: np.ndarray, count: float) -> tuple[np.ndarray, Status, float]:
        scale = self.design.whole_gram.diagonal() + self.ridge * count
        return invert_scaled(self._penalized(matrix, count), scale, minimize=False)

    def _penalized(self, matrix: np.ndarray, count: float) -> np.ndarray:
        return matrix + self.null_penalty + self.ridge * count * np.eye(len(matrix))
