"""Which rows belong together, and in what order they come."""

import numpy as np
import pandas as pd

from jaxstab.log_io.columns import none_option, option
from jaxstab.log_io.conventions.clocks import (
    Pairs,
    falls,
    get_changes,
    is_clock,
    is_timestamp,
    list_clocks,
    parse_times,
)
from jaxstab.log_io.conventions.matching import StateMatcher
from jaxstab.log_io.parser_state import CALENDAR, ParserState, UnmappedColumn
from jaxstab.log_io.states import States
from jaxstab.numerics.text import counted

# Orders are judged on this many rows, or pairs of rows.
_SAMPLE = 20_000
_MIN_LINKS = 100


def _pair_neighbors(group: np.ndarray) -> Pairs:
    """Each row that has a next one in its group, and that next row."""
    order = np.argsort(group, kind="stable")
    together = group[order[:-1]] == group[order[1:]]
    return order[:-1][together], order[1:][together]


def get_chain_rate(states: States, before: np.ndarray, after: np.ndarray) -> float:
    """How often a row's next state is the state of the row after it; NaN if none is known."""
    if states.following is None or not (known := states.following[before] >= 0).any():
        return np.nan
    return float(states.same(states.following[before[known]], states.current[after[known]]).mean())


def find_interleaving(
    parser: ParserState, states: States, ended: np.ndarray
) -> tuple[UnmappedColumn | None, bool]:
    """Return a column that may identify interleaved runs, or None, and whether it is conclusive."""
    size = min(len(ended), _SAMPLE)
    rows = np.flatnonzero(~ended[: size - 1])
    if len(rows) < 4 or get_chain_rate(states, rows, rows + 1) > 0.9:
        return None, False
    counters = [
        x
        for x in parser.unmapped
        if x.kind == "whole" and (x.values[rows + 1] - x.values[rows] == 1).mean() < 0.6
    ]
    suspect = None
    for key in (x for x in parser.unmapped if x.kind in ("whole", "text") and not x.is_step):
        group, distinct = pd.factorize(key.values[:size])
        before, after = _pair_neighbors(group)
        inner = ~ended[before]
        before, after = before[inner], after[inner]
        if group.min() < 0 or len(before) < len(rows) / 3 or (after - before == 1).mean() > 0.9:
            continue
        counting = [x for x in counters if (x.values[after] - x.values[before] == 1).mean() > 0.95]
        chained = get_chain_rate(states, before, after)
        if chained > 0.95 or (np.isnan(chained) and any(x.is_step for x in counting)):
            return key, len(before) > 5
        closes = inner.all() and ended[:size].sum() > 4 and len(before) > 4
        turns = (group == np.arange(size) % len(distinct)).all()
        named = key.is_named_id or key.name_matches("env|worker|agent|actor")
        has_counter = counting and (named or len(distinct) not in CALENDAR)
        if np.isnan(chained) and (has_counter or closes or (named and (turns or not ended.any()))):
            suspect = suspect or key
    return suspect, False


def sort_rows(
    parser: ParserState, states: States, ended: np.ndarray, group: np.ndarray
) -> np.ndarray:
    """The rows group by group: by the time column, reversed if newest first, or as they stand."""
    if "time" in parser.roles:
        name, rows = parser.roles["time"][0], np.arange(len(group))
        orders = [np.lexsort((times, group)) for times in parse_times(parser, name, rows, True)]
        if not np.array_equal(orders[0], orders[-1]):
            raise ValueError(
                f"The dates in column {name!r} of {parser.source.name} may have the day or the "
                "month first, and the order depends on which: write them as 2024-01-31."
            )
        return orders[0]
    order = np.argsort(group, kind="stable")
    stamps = [column for column in parser.unmapped if is_timestamp(column)]
    if not stamps or parser.is_disabled("time"):
        return order
    before, after = _pair_neighbors(group)
    if _infer_direction(parser, states, ended, before, after) > 0:
        return order
    pairs = _sample(before[~ended[after]], after[~ended[after]])
    for column in stamps:
        if (changes := get_changes(parser, column, pairs)) and all(map(falls, changes)):
            parser.assign_role(column.name, "time")
            parser.notes.append(
                f"Column {column.name!r} runs backward, so the rows were read as newest first. If "
                f"that is wrong, set {none_option('time')}."
            )
            return len(group) - 1 - np.argsort(group[::-1], kind="stable")
    return order


def check_order(
    parser: ParserState, states: States, ended: np.ndarray, group: np.ndarray, follower: np.ndarray
) -> None:
    """Report signs that rows are out of order, such as a clock that runs backward in an episode.

    `follower` has the next row of each row's episode, or -1.
    """
    before = np.flatnonzero(follower >= 0)
    after, step = follower[before], parser.step
    if step and step.kind in ("whole", "real") and "episode" in parser.roles:
        back = (follower >= 0) & (step.values[follower] < step.values)
        advice = f"sort by episode and step, or name it with {option('time')}"
        parser.source.refuse(step.name, back, f"but its episode's next step is lower: {advice}")
    if step and step.kind == "whole" and states.following is None:
        change = step.values[after] - step.values[before]
        if 0 < len(skips := before[change > 1]) < (change == 1).sum():
            parser.ambiguities.append(
                f"Column {step.name!r} skips steps in {counted(len(skips), 'place')}, the first "
                f"after {parser.locate_first(skips)}, so those rows have no next state. Add a "
                "column of next states, or to take each next row as the next step, set "
                f"{none_option('step')}."
            )
    if parser.is_specified("time"):
        return
    advice = f"If the rows are in order, set {none_option('time')}."
    direction = _infer_direction(parser, states, ended, *_pair_neighbors(group))
    pairs = _sample(before, after)
    for column in parser.unmapped if direction <= 0 and len(before) else ():
        if len(column.levels) == 2 and states.following is not None:
            continue
        changes = get_changes(parser, column, pairs)
        change = min(changes, key=lambda x: (x < 0).sum(), default=np.zeros(1))
        if (change < 0).any() and is_clock(parser, column, change):
            return parser.ambiguities.append(
                f"Column {column.name!r} runs backward within an episode, as after "
                f"{parser.locate_first(pairs[0][change < 0])}. If it gives the order of the rows, "
                f"name it with {option('time')}; if episodes end there, name them with "
                f"{option('episode')}. {advice}"
            )
    if direction < 0:
        parser.ambiguities.append(
            "By their end flags or next states the rows seem to run from newest to oldest: reverse "
            f"them, or name the column that orders them with {option('time')}. {advice}"
        )
    elif states.following is None and len(early := _find_early_ends(ended, group, follower)):
        parser.ambiguities.append(
            f"In {counted(len(early), 'episode')} the one end flag comes before the last row, "
            f"first at {parser.locate_first(early)}. If the rows are shuffled, name the column "
            f"that orders them with {option('time')}. {advice}"
        )


def check_unproved_order(
    parser: ParserState, states: States, ended: np.ndarray, action: np.ndarray, follower: np.ndarray
) -> None:
    """Report a log whose next states come from the following rows, if nothing shows their order.

    Episode ids, a clock, ends at regular intervals and states that depend on the row before each
    show it. A log that is too small for the last test passes.
    """
    if parser.is_specified("time") or "episode" in parser.roles or states.following is not None:
        return
    before = np.flatnonzero(follower >= 0)
    pairs, lengths = _sample(before, follower[before]), np.diff(np.flatnonzero(ended))
    clocks = list_clocks(parser)
    changes = (change for x in clocks for change in get_changes(parser, x, pairs))
    if len(before) < _MIN_LINKS or any(falls(-change, 0.9) for change in changes):
        return
    if len(lengths) > 2 and np.mean(lengths == lengths.max()) > 0.5:
        return
    if StateMatcher(states).are_independent_of_previous(np.where(ended, -1, action)):
        parser.ambiguities.append(
            "The log has no next states, and a row's state does not depend on the row before, as "
            "if the rows were shuffled. If so, name the column that orders them with "
            f"{option('time')}. If they are in order, set {none_option('time')}."
        )


def _find_early_ends(ended: np.ndarray, group: np.ndarray, follower: np.ndarray) -> np.ndarray:
    """The rows that end an episode mid-group, if most groups have one and none has two flags."""
    before = _pair_neighbors(group)[0]
    early, flags = before[ended[before] & (follower[before] < 0)], np.bincount(group, ended)
    return early if flags.max() == 1 and len(early) > max(4, len(flags) / 2) else early[:0]


def _infer_direction(
    parser: ParserState, states: States, ended: np.ndarray, before: np.ndarray, after: np.ndarray
) -> int:
    """1 if next states, flags or a counter show the rows to be in order, -1 if reversed, or 0."""
    if not len(before):
        return 1
    ahead = _sample(before[~ended[before]], after[~ended[before]])
    back = _sample(after[~ended[after]], before[~ended[after]])
    forward, backward = get_chain_rate(states, *ahead), get_chain_rate(states, *back)
    if forward > 0.9 and not backward > 0.9:
        return 1
    if backward > 0.9 and not forward > 0.9 and len(back[0]) > 4:
        return -1
    clocks = list_clocks(parser)
    if any(falls(-change) for column in clocks for change in get_changes(parser, column, ahead)):
        return 1
    # A group's last row is among `after` alone, and its first among `before` alone.
    opening = np.zeros(len(ended), int)
    opening[before] += 1
    opening[after] -= 1
    at_first, at_last = ended[opening > 0], ended[opening < 0]
    if at_last.any() and not at_first.any() and ("episode" in parser.roles or not clocks):
        return 1
    return -1 if at_first.sum() > 2 and not ended[after].any() else 0


def _sample(before: np.ndarray, after: np.ndarray) -> Pairs:
    if len(before) <= _SAMPLE:
        return before, after
    chosen = np.random.default_rng(0).integers(len(before), size=_SAMPLE)
    return before[chosen], after[chosen]


def check_step_order(parser: ParserState, states: States, follower: np.ndarray) -> None:
    """Report a log whose step column counts several episodes, but not one after another."""
    step, before = parser.step, np.flatnonzero(follower >= 0)
    if step and step.kind == "whole" and len(before):
        values, counts = np.unique(step.values, return_counts=True)
        # Every episode that reaches a step has passed the one before.
        nested = (np.diff(values) == 1).all() and (np.diff(counts) <= 0).all()
        change = step.values[follower[before]] - step.values[before]
        misordered = change == 0 if states.following is None else change != 1
        if nested and len(values) > 2 and counts[1] > 1 and misordered.mean() >= 0.5:
            parser.ambiguities.append(
                f"Column {step.name!r} seems to count the steps of {counts[0]:,} episodes, but the "
                f"rows are not in that order. Sort them by episode and step, or "
                f"name the episode with {option('episode')}. If it counts something else, set "
                f"{none_option('step')}."
            )


def check_lockstep(parser: ParserState, ended: np.ndarray) -> None:
    """Report end flags that come in bursts of one size, as when parallel runs end together."""
    edges = np.flatnonzero(np.diff(np.r_[0, ended, 0]))
    sizes = edges[1::2] - edges[::2]
    if sizes.sum() > 9 and sizes.min() == sizes.max() > 1 and ended.mean() <= 0.5:
        parser.ambiguities.append(
            f"End flags come {sizes[0]:,} rows at a time, first at {parser.locate_first(edges)}, "
            f"as if the log had {sizes[0]:,} runs side by side. If so, name a column for the "
            f"run with {option('episode')}; if not, set {none_option('episode')}."
        )
