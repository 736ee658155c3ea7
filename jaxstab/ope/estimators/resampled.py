"""Weighted sums of outer products, for many resamples of a log at once.

A resample gives all the rows of an episode one weight. So each episode's outer products are summed
once, and a resample is a weighted sum over the episodes instead of the rows. That is one matrix
product for a whole batch of resamples.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jaxstab.ope.estimators.blocks import BlockDesign

# The most entries in a batch's sums or weights, and in the per-episode sums held at one time.
_BATCH_NUMBERS, _CHUNK_NUMBERS = 13_000_000, 8_000_000

# Gives each row's right-hand factor, from rows of one action and that action's slice of weights.
Right = Callable[[np.ndarray, slice], np.ndarray]


def weighted_sums(
    design: BlockDesign, right: Right, unit: np.ndarray, weights: Iterable[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each weighting with its weighted sum of phi right^T. `unit` is each row's episode."""
    columns = right(np.arange(1), design.block(0)).shape[1]
    count = max(1, _BATCH_NUMBERS // max(design.size * columns, int(unit.max()) + 1))
    pieces = [_pieces(np.flatnonzero(design.action == a), unit) for a in range(design.num_actions)]
    for batch in itertools.batched(weights, count):
        stacked = np.stack(batch)
        sums = np.zeros((design.num_actions, len(batch), design.width * columns))
        for action, rows in enumerate(pieces):
            block = design.block(action)
            step = max(1, _CHUNK_NUMBERS // (max(design.width, rows.shape[1]) * columns))
            for begin in range(0, len(rows), step):
                some = rows[begin : begin + step]
                left = design.state_features(some) * (some >= 0)[..., None]
                outer = left.mT @ right(some.ravel(), block).reshape(*some.shape, columns)
                episode = unit[some[:, 0]]
                sums[action] += stacked[:, episode] @ outer.reshape(len(some), -1)
        for k, weight in enumerate(batch):
            yield weight, sums[:, k].reshape(design.size, columns)


def _pieces(rows: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """The rows in pieces [pieces, length] that each lie in one episode, padded with -1."""
    rows = rows[np.argsort(unit[rows], kind="stable")]
    _, first, counts = np.unique(unit[rows], return_index=True, return_counts=True)
    length = int(np.quantile(counts, 0.9)) if len(rows) else 1
    offset = (np.arange(len(rows)) - first.repeat(counts)) % length
    piece = np.cumsum(offset == 0) - 1
    result = np.full((np.sum(offset == 0), length), -1)
    result[piece, offset] = rows
    return result
