"""Statistical tests that compare rows with matched rows, in the same or the nearest state.

`rows` and `others` are row indices, and `index` is indices into `States.values`. `action`, `kind`,
`factor`, `given` and `outcome` have an entry for every row of the log. An outcome is a reward or,
if its dtype is integer, a state's index.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from scipy.special import bdtrc

from jaxstab.log_io.states import States

# Each test's significance level.
SIGNIFICANCE = 1e-4
# The z-score whose one-sided p-value is about `SIGNIFICANCE`.
CRITICAL_Z = 3.75
_STRATUM_SIZE, _MAX_STRATA, _PERMUTATIONS = 12, 300, 32
_TESTED, _SEARCHED, _DIMENSIONS, _NEAREST = 2_000, 20_000, 16, 10


def _subsample(rows: np.ndarray, most: int = _SEARCHED) -> np.ndarray:
    """A random sample of at most `most` rows, in random order."""
    return np.random.default_rng(0).choice(rows, min(most, len(rows)), replace=False)


class StateMatcher:
    """Distances between a log's states. Ids, and vectors that often recur, are `discrete`."""

    def __init__(self, states: States) -> None:
        self.states, self.random = states, np.random.default_rng(0)
        sample = _subsample(states.current)
        self.discrete = states.values.ndim == 1 or 4 * len(set(self.key(sample))) <= len(sample)
        if not self.discrete:
            scale = states.values[sample].std(0)
            axes = np.eye(len(scale))
            if len(scale) > _DIMENSIONS:
                axes = self.random.normal(size=(len(scale), _DIMENSIONS))
            self._axes = axes / np.where(scale > 0, scale, 1)[:, None]

    def key(self, index: np.ndarray) -> np.ndarray:
        """An integer for each of these states, equal for equal states."""
        if self.states.values.ndim == 1:
            return index
        rows = pd.DataFrame(self.states.values[index] + 0.0)
        return pd.util.hash_pandas_object(rows, index=False).to_numpy()

    def _points(self, index: np.ndarray) -> np.ndarray:
        """These states in standard deviations, randomly projected if they have many dimensions."""
        return self.states.values[index] @ self._axes

    def distance(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The distance of each pair of states: 0 or 1 if discrete, else in standard deviations."""
        if self.discrete:
            return 1.0 * (self.key(first) != self.key(second))
        return np.linalg.norm(self._points(first) - self._points(second), axis=1)

    def spread(self, index: np.ndarray) -> float:
        """The mean distance between two of these states; infinite if they are too few to tell."""
        index = _subsample(index)
        if len(index) < _NEAREST:
            return np.inf
        return float(self.distance(index, np.roll(index, 1)).mean())

    def matches(
        self, rows: np.ndarray, requested: np.ndarray, among: np.ndarray, kind: np.ndarray
    ) -> np.ndarray:
        """For each row, a row of `among` whose `kind` is that row's entry in `requested`, or -1.

        The match has the nearest state or, if states are discrete, is drawn from the same state.
        """
        current, among, found = self.states.current, _subsample(among), np.full(len(rows), -1)
        if self.discrete:
            state = pd.factorize(self.key(current[np.r_[rows, among]]))[0]
            code = np.r_[requested, kind[among]] * len(state) + state
            asked, order = code[: len(rows)], np.argsort(code[len(rows) :], kind="stable")
            low, high = (
                np.searchsorted(code[len(rows) :][order], asked, side) for side in ("left", "right")
            )
            matched = high > low
            drawn = self.random.integers(low[matched], high[matched])
            found[matched] = among[order[drawn]]
            return found
        for value in np.intersect1d(requested, kind[among]):
            asked, held = requested == value, among[kind[among] == value]
            tree = KDTree(self._points(current[held]))
            _, nearest = tree.query(self._points(current[rows[asked]]))
            found[asked] = held[nearest]
        return found

    def prefers(
        self, rows: np.ndarray, favorite: np.ndarray, rival: np.ndarray, outcome: np.ndarray
    ) -> bool:
        """Whether each row's outcome is nearer its favorite's than its rival's, beyond chance.

        This is a sign test, in which no row is the favorite twice or the rival twice. A favorite
        whose state is nearer than the rival's would win for that alone, and is left out.
        """
        current, trio = self.states.current, np.stack([rows, favorite, rival])
        trio = trio[:, (trio >= 0).all(0)]
        state, of_favorite, of_rival = current[trio]
        trio = trio[:, self.distance(state, of_favorite) >= self.distance(state, of_rival)]
        for side in (1, 2):
            trio = trio[:, np.unique(trio[side], return_index=True)[1]]
        first, *others = outcome[trio]
        near, far = (
            self.distance(first, other) if outcome.dtype.kind == "i" else abs(first - other)
            for other in others
        )
        wins, losses = np.sum(near < far), np.sum(near > far)
        return bool(wins > losses and bdtrc(wins - 1, wins + losses, 0.5) < SIGNIFICANCE)

    def are_outliers(
        self, rows: np.ndarray, others: np.ndarray, action: np.ndarray, outcome: np.ndarray
    ) -> bool:
        """Whether the outcomes of `rows` are more like each other than like their matches'.

        Matches come from `others`. Each row is also paired with a random one of `rows`, since a
        reset forgets where it came from, or for rewards in continuous states with the nearest.
        """
        rows = _subsample(rows, _TESTED)
        peers = np.roll(rows, 1)
        if outcome.dtype.kind != "i" and not self.discrete:
            rows, spare = np.array_split(rows, 2)
            peers = self.matches(rows, action[rows], spare, action)
        return self.prefers(rows, peers, self.matches(rows, action[rows], others, action), outcome)

    def jump(
        self, rows: np.ndarray, others: np.ndarray, action: np.ndarray, ahead: np.ndarray
    ) -> bool:
        """Whether the next states (`ahead`) of `rows` differ from their matches', as resets' would.

        If first states vary widely, resets do not resemble each other. So a second test asks
        whether two matches of a row agree better with each other than with the row.
        """
        if self.are_outliers(rows, others, action, ahead):
            return True
        rows = _subsample(rows, _TESTED)
        halves = np.array_split(_subsample(others, 2 * _SEARCHED), 2)
        first, second = (self.matches(rows, action[rows], x, action) for x in halves)
        return self.prefers(first, second, rows, ahead)

    def resemble_matches(
        self, rows: np.ndarray, others: np.ndarray, action: np.ndarray, outcome: np.ndarray
    ) -> bool:
        """Whether the next states of `rows` are nearer their matches' than each other."""
        rows = _subsample(rows, _TESTED)
        matches = self.matches(rows, action[rows], others, action)
        rows, matches = rows[matches >= 0], matches[matches >= 0]
        near, far = (self.distance(outcome[rows], outcome[x]) for x in (matches, np.roll(rows, 1)))
        return bool(len(rows) and near.mean() <= 0.8 * far.mean())

    def dependence(
        self, rows: np.ndarray, factor: np.ndarray, given: np.ndarray, outcome: np.ndarray
    ) -> float:
        """A z-score for the outcome's dependence on `factor`, conditional on state and `given`.

        This is a stratified permutation test. In each stratum, the score is how alike the outcome's
        residuals are among rows with equal `factor`, and it is ranked among those of permutations.
        """
        strata = self._strata(_subsample(rows, _MAX_STRATA * _STRATUM_SIZE), given)
        total, variance = 0.0, 0.0
        for count, stratum in enumerate(itertools.islice(strata, _MAX_STRATA)):
            if count >= _MAX_STRATA // 6 and total < variance**0.5:
                break  # Most logs show nothing, and more strata would only take time.
            basis = np.ones((len(stratum), 1))
            if not self.discrete:
                basis = np.c_[basis, self._points(self.states.current[stratum])]
            if np.ptp(factor[stratum]) == 0 or len(stratum) < basis.shape[1] + 3:
                continue
            seen = outcome[stratum, None]
            if outcome.dtype.kind == "i" and self.discrete:
                keys = self.key(outcome[stratum])
                seen = keys[:, None] == keys
            elif outcome.dtype.kind == "i":
                seen = self._points(outcome[stratum])
            rest = (seen - basis @ np.linalg.lstsq(basis, seen, rcond=None)[0]).round(9)
            row_order = self.random.permuted(np.tile(factor[stratum], (_PERMUTATIONS, 1)), axis=1)
            row_order[0] = factor[stratum]
            alike = row_order[:, :, None] == row_order[:, None, :]
            scores = np.tensordot(alike, rest @ rest.T).round(9)
            ranks = np.sign(scores[:, None] - scores).mean(1)
            total, variance = total + ranks[0], variance + ranks.var()
        return total / variance**0.5 if variance else 0.0

    def _strata(self, rows: np.ndarray, given: np.ndarray) -> Iterator[np.ndarray]:
        """Small sets of rows with equal `given`, and equal or nearby states."""
        index = self.states.current[rows]
        keys = [given[rows], self.key(index)] if self.discrete else given[rows]
        groups = pd.Series(rows).groupby(keys).indices.values()
        for group in sorted(groups, key=len, reverse=True):
            if self.discrete:
                yield from np.array_split(rows[group], max(1, len(group) // _STRATUM_SIZE))
                continue
            size = 2 * max(_STRATUM_SIZE, 3 * self._axes.shape[1])
            nodes = [KDTree(self._points(index[group]), size).tree]
            while nodes:
                if isinstance(node := nodes.pop(), KDTree.leafnode):
                    yield rows[group[node.idx[:size]]]
                else:
                    nodes += [node.less, node.greater]

    def among(self, index: np.ndarray, these: np.ndarray, those: np.ndarray) -> np.ndarray:
        """For each state, whether it is one of `these` states or, if continuous, near one.

        Near means no farther than its tenth nearest neighbor in an equal sample of `those`.
        """
        if self.discrete:
            return np.isin(self.key(index), self.key(these))
        most, points = min(len(these), len(those), _SEARCHED), self._points(index)
        trees = (KDTree(self._points(_subsample(x, most))) for x in (these, those))
        return next(trees).query(points)[0] <= next(trees).query(points, [_NEAREST])[0][:, 0]

    def are_interspersed(self, these: np.ndarray, those: np.ndarray) -> np.ndarray:
        """For a sample of `these` continuous states, whether each lies among `those`.

        It must be in their range, and nearer to one of them than to any other of `these`.
        """
        these, those = _subsample(these, _TESTED), _subsample(those)
        values, others = self.states.values[these], self.states.values[those]
        in_range = ((values >= others.min(0)) & (values <= others.max(0))).all(1)
        points = self._points(these)
        to_peer = KDTree(points).query(points, [2])[0][:, 0]
        return in_range & (KDTree(self._points(those)).query(points)[0] <= to_peer)

    def are_independent_of_previous(self, action: np.ndarray) -> bool:
        """Whether a permutation test finds no dependence of states on the row before them.

        The statistic is Pearson's chi-squared. Continuous states are grouped by quantiles. The
        result is False if too few states recur for the test to have any power.
        """
        index = self.states.current[:_SEARCHED]
        if self.discrete:
            cell = pd.factorize(self.key(index))[0]
        else:
            points = self._points(index)[:, :4]
            levels = np.linspace(0, 1, round(16 ** (1 / points.shape[1])) + 1)[1:-1]
            bins = [np.searchsorted(np.quantile(x, levels), x) for x in points.T]
            cell = np.ravel_multi_index(bins, [len(levels) + 1] * len(bins))
        after = cell[1:]
        if np.ptp(cell) == 0 or len(after) < 4 * len(np.unique(cell)):
            return False

        def get_statistic(before: np.ndarray) -> float:
            _, first, counts = np.unique(before * len(cell) + after, True, return_counts=True)
            expected = np.bincount(before)[before[first]] * np.bincount(after)[after[first]]
            return np.sum(counts**2 / expected)

        pair = pd.factorize(action[: len(after)] * len(cell) + cell[:-1])[0]
        for before in (cell[:-1], pair):
            null = [get_statistic(self.random.permutation(before)) for _ in range(_PERMUTATIONS)]
            if get_statistic(before) > np.mean(null) + CRITICAL_Z * np.std(null):
                return False
        return True
