"""Columns that decide the backup: a mask that stops it, or each row's own discount."""

import contextlib

import numpy as np

from jaxstab.log_io.columns import is_usual, none_option, option
from jaxstab.log_io.conventions.evidence import Evidence
from jaxstab.log_io.conventions.time_limits import truncate_rows
from jaxstab.log_io.ends import get_episode_codes
from jaxstab.log_io.parser import Episodes, Outcomes
from jaxstab.log_io.parser_state import BACKUP_NAMES, MASK_NAMES, ParserState
from jaxstab.log_io.source import Source

_ROLE = "row_discount"
_MAX_SPAN = 100


def spans_several_steps(row_discount: np.ndarray | None, discount: float | None) -> bool:
    """Whether some row's own discount is neither 0 nor the `discount` of one step."""
    return row_discount is not None and not np.isin(row_discount, (0, discount or 1)).all()


def resolve_discounts(
    evidence: Evidence, episodes: Episodes, outcomes: Outcomes, discount: float | None
) -> Outcomes:
    """Apply the column that the user named as the row discount, or that is proved to be it."""
    parser, late_row = evidence.parser, evidence.steps.reward_row
    if discount == 0 or parser.is_disabled(_ROLE):
        return outcomes
    if _ROLE in parser.roles:
        name = parser.roles[_ROLE][0]
        values = _read_values(parser.source, name)
        needed = np.isin(np.arange(len(values)), late_row[episodes.order])
        invalid = needed & ~((values >= 0) & (values <= 1))
        parser.source.refuse(name, invalid, "where a discount from 0 to 1 is needed")
        values = _stop_at_flags(values[late_row], outcomes.ends.terminated)
        return _apply(evidence, episodes, outcomes, values, discount)
    for name in _list_candidates(parser):
        values = _read_values(parser.source, name)[late_row]
        values = _stop_at_flags(values, outcomes.ends.terminated)
        if _is_proved(evidence, episodes, outcomes, name, values, discount):
            parser.assign_role(name, _ROLE)
            parser.roles[_ROLE] = [name]
            parser.notes.append(
                f"Column {name!r} was read as deciding each row's discount. If that is wrong, set "
                f"{none_option(_ROLE)}."
            )
            return _apply(evidence, episodes, outcomes, values, discount)
    return outcomes


def merge_overlapping_ends(parser: ParserState, discount: float | None) -> None:
    """In a buffer of overlapping n-step rows, flag only the last row of each episode as its end.

    The last n rows all reach the termination, and the others among them get a discount of 0.
    """
    names = parser.roles.get(_ROLE) or _list_candidates(parser)[:1]
    if not (names and discount and discount < 1 and "terminated" in parser.roles):
        return
    (name,), (flag,) = names, parser.roles["terminated"]
    values, flagged = _read_values(parser.source, name), parser.source.flags(flag, False)
    levels = np.unique(values[values != 0])
    if parser.is_disabled(_ROLE) or not len(levels) or not _are_powers(levels, discount, _MAX_SPAN):
        return
    span = round(np.log(levels.min()) / np.log(discount))
    repeated = flagged & np.r_[flagged[1:] & (np.diff(get_episode_codes(parser)) == 0), False]
    if span < 2 or 3 * repeated.sum() < flagged.sum():
        return
    rows = np.arange(len(flagged))
    position = rows - np.maximum.accumulate(np.where(np.roll(repeated, 1), 0, rows))
    parser.replace_column(name, np.where(flagged, 0, values))
    parser.replace_column(flag, flagged & ~(repeated & (position % span < span - 1)))
    parser.assign_role(name, _ROLE)
    parser.notes.append(
        f"By column {name!r} the rows span {span} steps and overlap, so each has its own discount. "
        f"If that is wrong, set {none_option(_ROLE)}."
    )


def _stop_at_flags(values: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """Discounts that are never 0 leave termination to the flags. A mask of ones does not."""
    return values if (values == 0).any() or (values == 1).all() else values * ~terminated


def _list_candidates(parser: ParserState) -> list[str]:
    """The scalar columns with a name that suits, except those that the user gave another role."""
    given = {name for role in parser.given for name in parser.roles.get(role, [])}
    names = [*parser.roles.get("terminated", []), *parser.unused]
    return [
        name
        for name in names
        if is_usual(name, [*BACKUP_NAMES, "mask"])
        and name in parser.source.columns.keys() - given
        and parser.source.is_scalar(name)
    ]


def _read_values(source: Source, name: str) -> np.ndarray:
    """A column of numbers or of true and false, with NaN for any other cell."""
    values = source.matrix(name)[:, 0]
    if np.isnan(values).all():
        with contextlib.suppress(ValueError):
            return 1.0 * source.flags(name, False)
    return values


def _is_proved(
    evidence: Evidence,
    episodes: Episodes,
    outcomes: Outcomes,
    name: str,
    values: np.ndarray,
    discount: float | None,
) -> bool:
    """Whether a column decides the backup, and says more than the flags do.

    If it may, that is an ambiguity. Any other column that says more than the flags gets a note.
    """
    parser, order = evidence.parser, episodes.order
    zero, terminated, inner = values[order] == 0, outcomes.ends.terminated[order], episodes.inner
    levels = np.unique(values[order][~zero])
    is_gamma = discount is not None and discount < 1 and _are_powers(levels, discount, 1)
    one_step = is_gamma or bool((levels == 1).all())
    if one_step and np.array_equal(zero, terminated):
        return False
    is_mask, at_ends = is_usual(name, MASK_NAMES), not (zero & inner[order]).any()
    # A flag that the user named, or that comes with one for time limits, is not overruled.
    stated = "truncated" in parser.roles or parser.given.get("terminated")
    overrules = bool(stated and "terminated" in parser.roles and (terminated != zero).any())
    if not one_step:
        plausible = at_ends and bool(((levels > 0) & (levels < 1)).all())
        proved = plausible and _are_powers(levels, discount, _MAX_SPAN)
        # One round number is the gamma that the log was written with.
        is_round = len(levels) == 1 and (levels[0] > 0.99 or np.isclose(*levels, *levels.round(2)))
        has_gamma = np.isclose(levels, discount or np.nan, 1e-5).any()
        ambiguous = plausible and (has_gamma or levels.min() > 0.5) and not is_round
    elif not zero.any():
        proved, ambiguous = False, is_mask
    elif at_ends:
        proved, ambiguous = is_mask or not is_usual(name, ["mask"]), True
    elif np.isin(order[zero], episodes.first).all() and zero.sum() >= len(episodes.first) - 1:
        proved = ambiguous = False  # The mask of the step before, as for a recurrent state.
    else:
        # Padding comes after an episode's last step, and earns nothing.
        resumes = (zero[:-1] & ~zero[1:] & inner[order[:-1]]).any()
        is_padding = not resumes and not evidence.reward[order[zero]].any()
        if is_padding and evidence.states.following is not None:
            entering = np.flatnonzero(~zero[:-1] & zero[1:] & inner[order[:-1]])
            reached = evidence.ahead[order[entering]], evidence.state[order[entering + 1]]
            is_padding = not (len(entering) and evidence.states.same(*reached).all())
        proved = (is_mask or is_gamma) and not is_padding
        ambiguous = is_mask or is_padding or (terminated.sum() > 1 and zero[terminated].all())
    if proved and not overrules:
        return True
    advice = (
        "If it gives each row's discount, or is 0 where the backup stops, name it with "
        f"{option(_ROLE)}"
    )
    if proved or ambiguous:
        parser.ambiguities.append(
            f"Column {name!r} disagrees with the end flags or with the discount. {advice}; if it "
            f"marks padding, with {option('valid')}; if neither, set {none_option(_ROLE)}."
        )
    elif name in parser.unused:
        parser.notes.append(f"Column {name!r} was not used. {advice}.")
    return False


def _are_powers(levels: np.ndarray, discount: float | None, max_exponent: int) -> bool:
    """Whether each level is a power of `discount`, to float32's precision."""
    powers = (discount or np.nan) ** np.arange(1.0, max_exponent + 1)
    return len(levels) <= max_exponent and all(np.isclose(x, powers, 1e-5).any() for x in levels)


def _apply(
    evidence: Evidence,
    episodes: Episodes,
    outcomes: Outcomes,
    values: np.ndarray,
    discount: float | None,
) -> Outcomes:
    """Terminate the episodes that end at a zero of `values`, and truncate the others that end."""
    last, order = episodes.last, episodes.order
    zero = values[last] == 0
    outcomes = truncate_rows(evidence, outcomes, last[~zero & outcomes.ends.terminated[last]])
    ends = outcomes.ends
    if evidence.steps.episodic:
        limited = np.isin(np.arange(len(values)), last[~zero])
        ends = ends._replace(truncated=ends.truncated | limited, ended=ends.ended | limited)
        ends = ends.with_terminations(last[zero])
    one_step = discount or 1
    if np.isin(values[order], (0, 1)).all():
        values = one_step * values
    values = np.where(np.isclose(values, one_step, 1e-5), one_step, values)
    is_uniform = (values == one_step)[order[~ends.terminated[order]]].all()
    return outcomes._replace(ends=ends, discount=None if is_uniform else values)
