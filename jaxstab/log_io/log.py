"""A log as transitions, whatever file it came from."""

import dataclasses

import numpy as np

from jaxstab.log_io.states import Cells


@dataclasses.dataclass(frozen=True)
class Log:
    """The n transitions of a log, in the order of its rows.

    Attributes:
        states: The text of each distinct id, or a matrix of numeric states. That is float64,
            except that float32 keeps its type in a log with continuous actions.
        state, next_state: Indices into `states`. The next state is -1 where it is not known.
        actions: The text of each distinct action, in order, or a matrix of continuous actions.
        action: Indices into `actions`.
        successor: The episode's next transition, if it starts in this one's next state, or -1.
        episode: Numbered from 0; None in a log without episodes.
        starts: The transitions over whose states the value is averaged.
        row: Each transition's row in the source.
        propensity: The logging policy's probability of each logged action, if the log has it.
        cells: Maps a state's index to its original cells, with which a user's policy is called.
            Set only for states of several columns with text or missing cells, which `states`
            holds encoded.
        discount: Each transition's own discount, if a column gives it.
        ended_by_clock: Marks the terminations that the step caused, and not the state, if any.
    """

    states: np.ndarray
    state: np.ndarray
    next_state: np.ndarray
    actions: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    successor: np.ndarray
    episode: np.ndarray | None
    starts: np.ndarray
    row: np.ndarray
    propensity: np.ndarray | None = None
    cells: Cells | None = None
    discount: np.ndarray | None = None
    ended_by_clock: np.ndarray | None = None

    @property
    def has_continuous_actions(self) -> bool:
        """Whether `actions` is a matrix of numbers, and not labels."""
        return self.actions.ndim == 2
