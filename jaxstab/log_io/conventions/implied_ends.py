"""Ends of episodes that only an unused column shows.

A counter that starts again, an id that changes and a flag each propose ends. A proposal is taken
when a second, independent sign confirms it, and is ambiguous if it is likely but stands alone.
"""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxstab.log_io.columns import is_usual, none_option, option
from jaxstab.log_io.conventions.breaks import BOUNDARY_SIGNIFICANCE, RowBoundaries
from jaxstab.log_io.parser_state import CALENDAR, MASK_NAMES, ParserState, UnmappedColumn
from jaxstab.numerics.text import counted

_LAST_NAMES = ["episodeterminal", "episodeend", "endofepisode", "islast", "absorbing"]
_FIRST_NAMES = ["episodestart", "newepisode", "isfirst"]
_END_WORDS = r"end(s|ed)?|done|over|final|reset|timeouts?|(termina|finish|trunc)\w*"
_SIGNS = {"counter": "starts again at", "id": "changes at", "last": "marks", "first": "marks"}


@dataclasses.dataclass(frozen=True)
class Proposal:
    """The gaps at which a column would end episodes.

    Attributes:
        kind: "counter", "id", or a flag on each episode's "last" or "first" row.
        cuts: A mask of those gaps.
        named: Whether the column's name suits its kind.
        outermost: Whether a flag is also set on the whole log's last or first row, as it should be.
    """

    column: UnmappedColumn
    kind: str
    cuts: np.ndarray
    named: bool
    boundaries: RowBoundaries
    outermost: bool = False

    @functools.cached_property
    def new(self) -> np.ndarray:
        """The indices of the proposed gaps that are not known ends."""
        return np.flatnonzero(self.cuts & ~self.boundaries.known)

    @property
    def chained(self) -> bool:
        """Whether the next states run on across the new ends."""
        has_next_states = self.boundaries.states.following is not None
        return has_next_states and self.boundaries.broken[self.new].mean() < 0.1

    @property
    def explains_breaks(self) -> bool:
        """Whether the chain of next states breaks at the new ends, and hardly anywhere else."""
        if not (broken := self.boundaries.broken).any():
            return False
        hits = broken[self.new].sum()
        likely = self.cuts.mean() ** hits > BOUNDARY_SIGNIFICANCE
        return not likely and hits >= 0.5 * len(self.new) and hits >= 0.9 * broken.sum()

    @property
    def covers(self) -> bool:
        """Whether the cuts include every known end, and not by chance."""
        known = self.boundaries.known
        rate = len(self.new) / (~known).sum()
        return bool(self.cuts[known].all()) and rate ** known.sum() < BOUNDARY_SIGNIFICANCE

    @property
    def calendar(self) -> bool:
        """Whether the proposed episodes would be days, weeks, months or years."""
        lengths = np.diff(np.flatnonzero(self.cuts))
        return len(lengths) > 0 and bool(np.isin(lengths, CALENDAR).all())

    @property
    def is_limit(self) -> bool:
        """Whether the new ends all come after one number of steps, which no episode exceeds."""
        known = self.boundaries.known
        ends = np.flatnonzero(self.cuts | known)
        lengths = np.diff(ends, prepend=-1, append=len(self.cuts))
        at_limit = (lengths[:-1][~known[ends]] == lengths.max()).all()
        return bool(at_limit and lengths.max() > 1 and len(self.new) > 2 - known.any())

    @property
    def restarts(self) -> bool:
        """Whether first states follow the new ends."""
        return self.boundaries.restarts(self.new, self.outermost)


def find_implied_ends(
    parser: ParserState, boundaries: RowBoundaries, mixed_by: UnmappedColumn | None
) -> np.ndarray:
    """The gaps at which episodes conclusively end, though no column with a role says so.

    `mixed_by` is a column by which runs may be interleaved, reported if nothing else is found.
    """
    # Flags that cannot matter are dropped at once, since each holds arrays as long as the log.
    proposals = [
        x
        for column in parser.unmapped
        for x in _propose_ends(parser, column, boundaries)
        if x.kind in ("counter", "id")
        or (len(x.new) and (_is_confirmed(parser, x, []) or _is_likely(parser, x)))
    ]
    # A counter that starts again at the known ends and nowhere else confirms the reading.
    if boundaries.known.any() and any(x.kind == "counter" and not len(x.new) for x in proposals):
        return np.empty(0, int)
    proposals = sorted((x for x in proposals if len(x.new)), key=lambda x: -len(x.new) * x.named)
    role = "step" if "episode" in parser.roles else "episode"
    for found in proposals:
        alike = [x for x in proposals if np.array_equal(x.new, found.new)]
        if _is_confirmed(parser, found, alike):
            ids = [x for x in alike if x.kind == "id"]
            if found.column.get_terminations() is None:
                parser.assign_role((ids or [found])[0].column.name, "episode")
            parser.notes.append(
                f"{_describe(parser, found)}, and episodes were ended there. If that is wrong, set "
                f"{none_option(role)}."
            )
            return found.new
    likely = [x for x in proposals if _is_likely(parser, x)]
    if likely:
        # Prefer an id, which the user can name as the episode without changing the log.
        found = min(likely, key=lambda x: (x.kind != "id", x.kind == "first"))
        advice = {
            "counter": f"name it with {option('step')}",
            "id": f"name it with {option('episode')}",
            "last": f"name a flag that is 1 there with {option('terminated')}, or for a time limit "
            f"with {option('truncated')}",
            "first": "rename the column to is_first",
        }[found.kind]
        if found.kind == "id" and "episode" in parser.roles:
            advice = "give each episode an id of its own"
        parser.ambiguities.append(
            f"{_describe(parser, found)}. If episodes end there, {advice}; if not, set "
            f"{none_option(role)}."
        )
    elif mixed_by is not None:
        parser.ambiguities.append(
            f"Column {mixed_by.name!r} may tell apart runs whose rows are interleaved. If it "
            f"does, name it with {option('episode')}; if each row leads to the next, set "
            f"{none_option('episode')}."
        )
    return np.empty(0, int)


def _describe(parser: ParserState, found: Proposal) -> str:
    return (
        f"Column {found.column.name!r} {_SIGNS[found.kind]} {counted(len(found.new), 'place')} "
        "where no episode was known to end, the first after "
        f"{parser.locate_first(found.boundaries.order[found.new])}"
    )


def _terminates(found: Proposal) -> bool:
    """Whether the ends are the zeros of a column that is named as a discount."""
    rows = found.column.get_terminations()
    return rows is not None and np.array_equal(rows[found.boundaries.order[:-1]], found.cuts)


def _is_confirmed(parser: ParserState, found: Proposal, alike: list[Proposal]) -> bool:
    """Whether to end episodes at the proposal. `alike` has the proposals with the same new ends."""
    if found.explains_breaks or (found.named and found.kind in ("last", "first")):
        return True
    if found.kind == "counter" and found.named:
        return "step" in parser.given or not found.chained or found.restarts
    if _terminates(found) and found.restarts and "episode" not in parser.roles:
        return True
    if found.chained or "episode" in parser.roles:
        return False
    if found.kind == "id":
        restarts = any(x.kind == "counter" and x.column is not found.column for x in alike)
        return (restarts and (found.named or not found.calendar)) or (found.named and found.covers)
    if found.kind == "counter":
        return found.covers and found.is_limit
    return found.covers and found.restarts


def _is_likely(parser: ParserState, found: Proposal) -> bool:
    """Whether an unconfirmed proposal makes the log ambiguous."""
    known, order = found.boundaries.known, found.boundaries.order
    if found.kind == "counter" and found.named:
        return True
    if known.any() and is_usual(found.column.name, MASK_NAMES):  # `discounts` resolves a mask.
        return False
    if "episode" in parser.roles:
        # An episode's number may come up again in another run, further down the file.
        jumps = np.abs(np.diff(order)) > 1
        in_blocks = jumps[~known].mean() < 0.5 and jumps[found.new].all()
        return found.kind == "id" and in_blocks and not found.chained
    if found.kind == "last" and found.column.name_matches(_END_WORDS) and found.cuts.mean() <= 0.5:
        return True
    if found.calendar and not found.named:
        return False
    if found.chained:
        return not known.any() and found.restarts
    if found.kind == "counter":
        return True
    if found.kind == "id":
        # Unlike a date or an epoch, the id of an episode or a user tends to change at known ends.
        hits, expected = (found.cuts & known).sum(), found.cuts.sum() * known.mean()
        often = hits > expected + 4 * expected**0.5 or found.cuts[known].all()
        return found.named or (often and found.cuts.sum() > 1)
    if found.restarts or found.is_limit or (_terminates(found) and found.cuts[known].all()):
        return True
    isolated = (found.cuts[1:] & found.cuts[:-1]).sum() <= 0.2 * found.cuts.sum()
    return found.covers and isolated


def _propose_ends(
    parser: ParserState, column: UnmappedColumn, boundaries: RowBoundaries
) -> Iterator[Proposal]:
    """Yield the ends that a column implies as a counter (up or down), as an id, and as a flag."""
    if column.kind == "date":
        return
    named, order = column.is_step, boundaries.order
    given = named and "step" in parser.given
    for sign in () if column.kind == "text" else (1,) if named else (1, -1):
        values = sign * column.values[order]
        change, least = np.diff(values), np.nanmin(values)
        cuts = (change < 0) | (values[1:] == least)
        if not (given or _is_counter(values, ~(change > 0))):
            # A column named as the step may skip or repeat a step, or lack an episode's first.
            loose = named and "episode" not in parser.roles and (change < 0).any()
            if (
                not loose
                or (values[1:][cuts] == least).mean() < 0.6
                or (change <= 0)[~cuts].sum() > cuts.sum()
            ):
                continue
        # An hour of the day also starts again, but not whenever an episode ends.
        if given or not boundaries.known.any() or cuts[boundaries.known].mean() > 0.9:
            yield Proposal(column, "counter", cuts, named, boundaries)
    if named:
        return
    if column.kind != "real" and _is_id(column.values):
        changes = np.diff(column.values[order]) != 0
        yield Proposal(column, "id", changes, column.is_named_id, boundaries)
    # The name `last` counts only beside `absorbing`, as in MushroomRL.
    lasts = _LAST_NAMES + ["last"] * ("absorbing" in parser.source.columns)
    for zero, rows in column.get_flag_masks():
        rows, binary, known = rows[order], len(column.levels) <= 2 and not zero, boundaries.known
        last, first = (
            binary
            and is_usual(column.name, names)
            and (column.name_matches("episode|absorbing") or 2 * cuts[known].sum() >= known.sum())
            for names, cuts in ((lasts, rows[:-1]), (_FIRST_NAMES, rows[1:]))
        )
        if last or (rows.mean() < 0.6 and not first):
            yield Proposal(column, "last", rows[:-1], last, boundaries, rows[-1])
        if first or (rows[0] and rows.mean() < 0.6):
            yield Proposal(column, "first", rows[1:], first, boundaries, rows[0])


def _is_counter(values: np.ndarray, cuts: np.ndarray) -> bool:
    """Whether a column rises from its least value, and only ever goes back to that."""
    starts = np.r_[values[0], values[1:][cuts]]
    return len(starts) > 2 and cuts.mean() < 0.6 and (starts == values.min()).all()


def _is_id(values: np.ndarray) -> bool:
    """Whether each value has one stretch of rows, mostly of more than one."""
    changes = values[1:] != values[:-1]
    opening = values[np.r_[True, changes]]
    return len(opening) <= 0.75 * len(values) and pd.Index(opening).is_unique
