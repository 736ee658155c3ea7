"""The sets of rows, and the tests on them, with which `invariants` checks a reading."""

import math

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from jaxstab.log_io.actions import Actions
from jaxstab.log_io.conventions.matching import CRITICAL_Z, SIGNIFICANCE, StateMatcher
from jaxstab.log_io.parser import Steps, find_rows_after_ends, get_next_states, logged_next
from jaxstab.log_io.parser_state import ParserState
from jaxstab.log_io.states import States

# A buffer that has wrapped around, or lost rows, breaks a few links.
_NEARLY_ALL = 0.9


class Evidence:
    """A log's steps under one set of conventions.

    Attributes:
        state, ahead: Each row's state, and its next state or -1.
        action, reward: Each row's `Actions.code`, counted from 1 with 0 for none, and its reward.
        previous: The row before in the same episode, or -1.
        first, later: The indices of the steps that start an episode, and of the other steps.
        ended: The indices of the steps with an end flag.
        restarts: The indices of the rows that were logged straight after an end flag.
        openers: The first steps that are not restarts, such as each environment's first row.
    """

    def __init__(
        self,
        parser: ParserState,
        states: States,
        steps: Steps,
        actions: Actions,
        reward: np.ndarray,
    ) -> None:
        self.parser, self.options, self.states, self.steps = parser, parser.options, states, steps
        self.matcher, self.state, follower = StateMatcher(states), states.current, steps.follower
        self.action, self.reward = actions.code[steps.action_row] + 1, reward[steps.reward_row]
        self._is_zero = actions.is_zero[steps.action_row]
        self.ahead = get_next_states(states, steps)
        self.previous = np.full(len(reward), -1)
        followed = np.flatnonzero(follower >= 0)
        self.previous[follower[followed]] = followed
        is_step, flagged = ~steps.ends.final, steps.ends.ended & ~steps.ends.final
        self.first = np.flatnonzero(is_step & (self.previous < 0))
        self.later = np.flatnonzero(is_step & (self.previous >= 0))
        self.ended = np.flatnonzero(flagged)
        self.restarts = find_rows_after_ends(parser, flagged, steps.group, steps.order)
        self.openers = self.first[~np.isin(self.first, self.restarts)]
        self._going = is_step & (follower >= 0) & (self.ahead >= 0) & ~flagged

    def continuing(self, but: np.ndarray) -> np.ndarray:
        """The steps that lead to another of their episode, except the rows in `but`."""
        going = self._going.copy()
        going[but] = False
        return np.flatnonzero(going)

    def _logged_next(self, last: np.ndarray) -> np.ndarray | None:
        """The row after each of these last rows, or -1; None if episodes are interleaved."""
        steps = self.steps
        later = logged_next(self.parser, steps.follower < 0, steps.group, steps.order)[last]
        return later if 2 * np.sum(later >= 0) >= len(last) else None

    def lead_to_next_episode(self, last: np.ndarray) -> bool:
        """Whether nearly all these last rows lead to the next episode's first state.

        If episodes are interleaved, the next one is unknown, and any first state counts.
        """
        if self.states.following is None or not len(last):
            return False
        if (later := self._logged_next(last)) is None:
            key = self.matcher.key
            met = np.isin(key(self.ahead[last]), key(self.state[self.first]))
            return bool(len(last) > 9 and met.mean() >= _NEARLY_ALL)
        met = self.states.same(self.ahead[last[later >= 0]], self.state[later[later >= 0]])
        return bool(met.mean() >= _NEARLY_ALL)

    def may_lead_by_chance(self, last: np.ndarray) -> bool:
        """Whether as many ordinary steps would `lead_to_next_episode` by chance."""
        shares = pd.Series(self.matcher.key(self.state[self.first])).value_counts(normalize=True)
        met = shares.reindex(self.matcher.key(self.ahead[self.continuing(last)]), fill_value=0)
        probability = (met > 0 if self._logged_next(last) is None else met).mean()
        return bool(
            bdtrc(math.ceil(_NEARLY_ALL * len(last)) - 1, len(last), probability) > SIGNIFICANCE
        )

    def find_openers_among(self, these: np.ndarray, those: np.ndarray) -> np.ndarray:
        """For each opener, whether its state is among `these` states and not among `those`."""
        opening, among = self.state[self.openers], self.matcher.among
        if not (len(opening) and len(these) and len(those)):
            return np.zeros(len(opening), bool)
        return among(opening, these, those) & ~among(opening, those, these)

    def most_open_among(self, these: np.ndarray, those: np.ndarray) -> bool:
        """Whether most openers have a state that is among `these` and not among `those`."""
        return bool(2 * self.find_openers_among(these, those).sum() > len(self.openers))

    def jump(self, rows: np.ndarray) -> bool:
        """Whether these rows lead elsewhere than other steps from similar states do."""
        return self.matcher.jump(rows, self.continuing(rows), self.action, self.ahead)

    def lack_reward(self, rows: np.ndarray) -> bool:
        """Whether these rows have no reward where other steps from similar states have one."""
        others = np.r_[self.continuing(rows), self.ended[~np.isin(self.ended, rows)]]
        return self.matcher.are_outliers(rows, others, self.action, self.reward)

    def have_filler_action(self, rows: np.ndarray) -> bool:
        """Whether these rows all have the action that zero filler would give, beyond chance."""
        rest = self._is_zero[self.continuing(rows)]
        return bool(
            len(rest) and self._is_zero[rows].all() and rest.mean() ** len(rows) < SIGNIFICANCE
        )

    def outweighs(self, dependence: float, other: tuple[np.ndarray, ...]) -> bool:
        """Whether a z-score is beyond chance, and over twice `StateMatcher.dependence(*other)`."""
        return dependence > CRITICAL_Z and dependence > 2 * self.matcher.dependence(*other)
