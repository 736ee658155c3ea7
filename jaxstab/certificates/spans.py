"""Every removal twin of linear SARSA at once, in O(T d^2 log T) for T updates and d features.

A span is a stretch of consecutive updates. While no projection acts, a span multiplies a twin's
difference from the certified run by one matrix, unless it draws that twin's unit. So the order is
halved recursively. A twin descends only into the halves that draw its unit, and crosses any other
by one matrix product. The leaves of the recursion are the blocks of `engine/backends/blocks.py`.

A state is the weights and the target, concatenated. Between epochs the two are equal, so there the
state is the weights alone. docs/proofs.md has the derivation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from jaxstab.algorithms.sarsa import FittedSARSA
from jaxstab.algorithms.td import TD
from jaxstab.certificates.certification_inputs import CertificationInputs, select
from jaxstab.engine.backends.blocks import Block
from jaxstab.models import get_model
from jaxstab.numerics.overrides import behaves_as
from jaxstab.numerics.progress import no_progress

# The most updates in one block.
_BLOCK = 128


class Span(NamedTuple):
    """What a span does to a twin whose unit it does not draw.

    A difference y between the twin's state and the certified run's ends as y @ step. On the way,
    the squared difference in the weights never exceeds y @ gram @ y.
    """

    step: np.ndarray
    gram: np.ndarray


class SpanSolution(NamedTuple):
    """How each twin differs from the certified run, if no projection acts in either.

    Attributes:
        final: w' - w.
        max_distance: A bound on |w' - w| at every update.
        margin: The certified run's least distance from the edge of the ball or box. If a twin's
            `max_distance` is at most this, no projection acts in it, and its `final` is exact.
    """

    final: np.ndarray
    max_distance: np.ndarray
    margin: float


def get_equivalent_sarsa(algorithm: Any) -> FittedSARSA | None:
    """Return the `FittedSARSA` without an optimizer that equals this algorithm, or None.

    Linear `TD` has one if it takes single rows, with a hard target and no optimizer, ridge or
    trace.
    """
    if behaves_as(algorithm, FittedSARSA) and algorithm.optimizer is None:
        return algorithm
    if not behaves_as(algorithm, TD) or algorithm.optimizer or algorithm.ridge:
        return None
    if algorithm.needs_trajectory or get_model(algorithm).reads_experience:
        return None
    if (algorithm.batch_size, algorithm.target_rate) != (1, 1):
        return None
    settings = algorithm.step_size, algorithm.target_period, algorithm.num_updates
    return FittedSARSA(*settings, projection="none")


def is_cost_effective(num_twins: int, width: int) -> bool:
    """Whether `solve_twins`, for `width` features, is cheaper than reruns and fits in memory."""
    return width <= 256 or (4 * width < num_twins and width <= 1500)


def solve_twins(
    inputs: CertificationInputs,
    rule: FittedSARSA,
    *,
    rewards: bool = False,
    tick: Callable[[float], Any] = no_progress,
) -> SpanSolution:
    """Return how the twin without each unit differs from the certified run.

    With `rewards` there is a twin for each row instead, with 1 added to that row's reward. After
    each block, `tick` is called with that block's share of the updates.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        walk = _OrderPass(inputs, rule, rewards, tick)
        final = np.zeros((len(walk.max_distance), len(walk.state)))
        drawn = np.unique(walk.drawn_unit)
        edges = _get_block_edges(len(walk.order), rule.target_period)
        final[drawn] = walk.advance_span(edges, drawn, final[drawn])[0]
        radius = np.inf if rule.projection == "none" else rule.radius
        return SpanSolution(final, walk.max_distance, radius - walk.largest)


def _get_block_edges(updates: int, period: int) -> np.ndarray:
    """The edges of the blocks, which fall between epochs wherever they can."""
    stride = period * max(1, _BLOCK // period)
    pieces = -(-min(stride, updates) // _BLOCK)
    cuts = (
        np.arange(0, updates, stride)[:, None] + np.arange(pieces) * min(stride, updates) // pieces
    )
    return np.append(cuts[cuts < updates], updates)


class _OrderPass:
    """One pass through the order of updates, which advances the certified run and all its twins.

    Attributes:
        drawn_unit: The unit that each update draws; with `rewards`, the row.
        state: The certified run's current state.
        largest: The greatest norm of that run's weights so far.
        max_distance: For each twin, a bound on the greatest |w' - w| so far.
    """

    def __init__(
        self,
        inputs: CertificationInputs,
        rule: FittedSARSA,
        rewards: bool,
        tick: Callable[[float], Any],
    ) -> None:
        assert inputs.order is not None
        self.rows, self.order, self.rewards, self.tick = inputs.rows, inputs.order, rewards, tick
        self.drawn_unit = self.order if rewards else inputs.unit[self.order]
        self.step_sizes, self.period = np.asarray(rule.step_sizes()), rule.target_period
        self.norm = np.inf if rule.projection == "box" else 2
        self.state, self.largest = np.asarray(inputs.start), 0.0
        self.max_distance = np.zeros(inputs.size if rewards else inputs.num_units)

    def advance_span(
        self, cuts: np.ndarray, twins: np.ndarray, y: np.ndarray
    ) -> tuple[np.ndarray, Span]:
        """Advance the state differences `y` of `twins` through the blocks whose edges are `cuts`.

        `twins` are those whose units this span draws. Return their differences at its end, and the
        `Span` that advances any other twin.
        """
        if len(cuts) == 2:
            return self._advance_block(np.arange(*cuts), twins, y)
        middle, halves = len(cuts) // 2, []
        for half_cuts in (cuts[: middle + 1], cuts[middle:]):
            begin, end = int(half_cuts[0]), int(half_cuts[-1])
            drawn = np.isin(twins, self.drawn_unit[begin:end])
            moved, half = self.advance_span(half_cuts, twins[drawn], y[drawn])
            idle = y[~drawn]
            squared = np.vecdot(idle @ half.gram, idle)
            self._record_distance(twins[~drawn], np.sqrt(np.abs(squared)))
            y = np.empty((len(twins), moved.shape[1]))
            y[drawn], y[~drawn] = moved, idle @ half.step
            halves.append(half)
        first, second = halves
        gram = first.gram + first.step @ second.gram @ first.step.T
        return y, Span(first.step @ second.step, gram)

    def _advance_block(
        self, counts: np.ndarray, twins: np.ndarray, y: np.ndarray
    ) -> tuple[np.ndarray, Span]:
        """Do the work of `advance_span` for one block, whose updates have the indices `counts`."""
        rows, drawn_unit = select(self.rows, self.order[counts]), self.drawn_unit[counts]
        block = Block(rows, self.step_sizes[counts], counts, self.period)  # type: ignore[arg-type]
        pushes, width = self.step_sizes[counts, None] * rows.features, rows.features.shape[1]
        # The TD errors are state @ reads.T less a constant, and the next state is
        # state @ keep - errors @ writes.
        inverse, readers = _invert_unit_triangular(block.coupling()), block.readers()
        reads = inverse @ (np.hstack(readers) if len(self.state) > width else np.add(*readers))
        pick_weights = np.eye(len(self.state), width)
        keep, writes = pick_weights, pushes
        held = (counts[-1] + 1) // self.period * self.period
        # If the block ends inside an epoch and more updates follow, the next state has a target
        # too: the weights after `held` updates.
        if held <= counts[-1] < len(self.order) - 1:
            pick_target = np.eye(len(self.state), width, width - len(self.state))
            target = pick_weights if held > counts[0] else pick_target
            keep = np.hstack([pick_weights, target])
            writes = np.hstack([pushes, (counts < held)[:, None] * pushes])

        errors = reads @ self.state - inverse @ rows.reward
        path = self.state[:width] - np.cumsum(errors[:, None] * pushes, 0)
        self.largest = np.maximum(self.largest, np.linalg.norm(path, self.norm, 1).max())
        self.state = self.state @ keep - errors @ writes

        # A twin's TD errors shift with its state. Where its unit is drawn, a removal also forces
        # the error to 0, or the extra reward lowers it by 1, and `inverse` carries that change to
        # the later updates.
        shifts, index = y @ reads.T, (np.searchsorted(twins, drawn_unit), np.arange(len(counts)))
        forced = np.zeros_like(shifts)
        forced[index] = 1
        if not self.rewards:
            within_unit = inverse * (drawn_unit[:, None] == drawn_unit)
            forced[index] = lapack.dtrtrs(within_unit.T, errors + shifts[index], trans=1)[0]
        shifts -= forced @ inverse.T
        lengths = np.linalg.norm(pushes, axis=1)
        self._record_distance(
            twins, np.linalg.norm(y[:, :width], axis=1) + np.abs(shifts) @ lengths
        )
        # The Cauchy-Schwarz bound that the proof calls Q.
        gram = 2 * (lengths @ lengths) * (reads.T @ reads)
        gram[range(width), range(width)] += 2
        self.tick(len(counts) / len(self.order))
        return y @ keep - shifts @ writes, Span(keep - reads.T @ writes, gram)

    def _record_distance(self, twins: np.ndarray, distance: np.ndarray) -> None:
        self.max_distance[twins] = np.maximum(self.max_distance[twins], distance)


def _invert_unit_triangular(strictly_lower: Any) -> np.ndarray:
    """Return (I + L)^-1 for a strictly lower triangular L."""
    return lapack.dtrtri((strictly_lower + np.eye(len(strictly_lower))).T, unitdiag=1)[0].T
