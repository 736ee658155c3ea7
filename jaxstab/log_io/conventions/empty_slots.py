"""The slots of a buffer that hold no step."""

import numpy as np

from jaxstab.log_io.conventions.row_order import get_chain_rate
from jaxstab.log_io.ends import get_flagged_rows
from jaxstab.log_io.options import setting
from jaxstab.log_io.parser_state import OFF, ParserState
from jaxstab.log_io.source import Source
from jaxstab.log_io.states import States
from jaxstab.numerics.text import counted

_LONG, _MAX_PARTS = 10, 4096
_ROLES = ("action", "terminated", "truncated", "ended", "step", "state", "next_state")


def drop_invalid(parser: ParserState) -> None:
    """Drop the rows in which the `valid` column is false."""
    if "valid" in parser.roles:
        name = parser.roles["valid"][0]
        if not (valid := parser.source.flags(name, True)).any():
            raise ValueError(f"Column {name!r} of {parser.source.name} marks no row as valid.")
        if not valid.all():
            rows = counted(np.sum(~valid), "row")
            parser.notes.append(f"The reader dropped {rows} in which {name!r} is false.")
            _drop(parser, ~valid)


def find_zero_rows(parser: ParserState) -> np.ndarray:
    """The rows that hold nothing but zeros."""
    zero = parser.source.numbers(parser.roles["reward"][0], False) == 0
    for name in (name for role in _ROLES for name in parser.roles.get(role, [])):
        zero[zero] = _is_zero(parser, name, np.flatnonzero(zero))
    return zero


def _is_zero(parser: ParserState, name: str, rows: np.ndarray) -> np.ndarray:
    if not len(rows):
        return np.zeros(0, bool)
    part = Source(parser.source.name, {name: parser.source.columns[name].take(rows, axis=0)})
    is_vector = (
        part.holds_vectors(name) if parser.has_continuous_actions else not part.is_scalar(name)
    )
    if part.columns[name].dtype.kind in "biuf" or is_vector:
        return ~np.nan_to_num(part.matrix(name)).any(1)
    codes, labels = part.ids(name)
    return np.array([x.lower() in OFF for x in labels])[codes]


def drop_zeros(parser: ParserState, states: States, bandit: bool) -> bool:
    """Drop the stretches of zeros that were never filled, and say whether there were any.

    Zeros may also be real steps, in a state 0 that action 0 does not leave. But real stretches are
    short, follow on from the rows around them, and do not all stop at the end of a run.
    """
    stated, size = parser.options.empty_slots, len(parser.source)
    if stated == "none" or (stated is None and (bandit or "valid" in parser.roles)):
        return False
    if not (zero := find_zero_rows(parser)).any() or zero.all():
        return False
    closes = np.r_[np.diff(np.zeros(size) if parser.run is None else parser.run) != 0, True]
    ended = get_flagged_rows(parser)
    rows = np.flatnonzero(~(zero | np.roll(zero, -1) | ended | closes))
    in_order = get_chain_rate(states, rows, rows + 1) > 0.9
    if not (stated or in_order or ended.any() or parser.run is not None):
        return False

    def find_stretches() -> tuple[np.ndarray, ...]:
        """Return four arrays, with an entry for each stretch of zeros.

        They are its first row, its last row, whether its state does not fit the other rows
        (`apart`), and whether it is either apart or suspiciously long (`odd`).
        """
        opens = np.roll(closes, 1)
        first = np.flatnonzero(zero & (opens | ~np.roll(zero, 1)))
        last = np.flatnonzero(zero & (closes | ~np.roll(zero, -1)))
        state, apart = states.current[first], np.zeros(len(first), bool)
        if in_order and states.following is not None:
            reached = states.same(states.following[first - 1], state)
            left = states.same(state, states.current[(last + 1) % size])
            apart = ~(opens[first] | ended[first - 1] | reached) | ~(closes[last] | left)
        elif stated and states.values.ndim > 1:
            apart |= not states.same(states.current[~zero], state[:1]).any()
        long = (last - first + 1 >= _LONG) & (closes[last] | ended.any() | bool(stated))
        return first, last, apart, apart | long

    start, last, apart, odd = find_stretches()
    # A flat buffer of several environments has an equal part for each, which ends in zeros.
    for count in range(2, min(2 * odd.sum(), _MAX_PARTS) + 1) if parser.run is None else ():
        part = size // count
        if part * count == size and ((last[odd] + 1) // part > start[odd] // part).all():
            if part > (last - start).max() + 1:
                closes[part - 1 :: part] = True
                start, last, apart, odd = find_stretches()
            break
    length, tail, zeros = last - start + 1, closes[last], np.flatnonzero(zero)
    empty = odd | tail
    if not stated:
        outlasts = length[tail].max(initial=0) > 1.5 * length[~tail].max(initial=0)
        empty = tail & (odd & tail).any() & (outlasts or apart[tail].any())
        # A lost row may leave a few real stretches apart.
        suspect = (odd & tail).any() or 2 * apart.sum() > len(apart)
        if suspect and (rest := odd & ~empty).any():
            parser.ambiguities.append(
                f"{parser.describe_rows(zeros[np.repeat(rest, length)])} are all zeros. If they "
                f"are unfilled slots, set {setting('empty_slots', 'zeros')}; if steps, 'none'."
            )
    if not empty.any():
        return False
    zero[zeros] = np.repeat(empty, length)
    parser.notes.append(
        f"{parser.describe_rows(np.flatnonzero(zero))} are all zeros, and were dropped as never "
        "filled." + ("" if stated else f" If they are steps, set {setting('empty_slots', 'none')}.")
    )
    _drop(parser, zero)
    return True


def _drop(parser: ParserState, empty: np.ndarray) -> None:
    """Drop these rows, and start a new run after them unless only episode ids group the rows."""
    run = np.zeros(len(empty), int) if parser.run is None else parser.run
    if "episode" not in parser.roles or parser.run is not None:
        run = np.unique(run + np.cumsum(empty), return_inverse=True)[1]
    parser.run = run if np.ptp(run[~empty]) else None
    parser.keep_rows(np.flatnonzero(~empty))
