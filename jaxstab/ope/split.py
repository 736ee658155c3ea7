"""A log in two parts: one to learn from, and one that the learner never sees."""

import dataclasses

import numpy as np

from jaxstab.log_io.log import Log
from jaxstab.ope.estimand import Estimand
from jaxstab.problems.fixed import get_held_out_mask


def held_out_rows(estimand: Estimand, share: float, seed: int) -> np.ndarray:
    """Return a mask of the rows to hold out: random units, or the end of one unbroken run."""
    log, held = estimand.log, get_held_out_mask(estimand.unit, share, seed)
    if not estimand.is_one_run:
        return held
    time = estimand.unit if log.episode is None else estimand.step
    return time >= np.sum(~held)


def part(log: Log, chosen: np.ndarray) -> Log:
    """The `chosen` transitions, with the whole log's states and actions."""
    position = np.where(chosen, np.cumsum(chosen) - 1, -1)
    by_row = {x.name for x in dataclasses.fields(log)} - {"states", "actions", "starts", "cells"}
    fields = {name: x[chosen] for name in by_row if (x := getattr(log, name)) is not None}
    fields["successor"] = np.where(log.successor >= 0, position[log.successor], -1)[chosen]
    starts = log.starts[chosen[log.starts]]
    if not len(starts):
        starts = np.setdiff1d(np.flatnonzero(chosen), log.successor[chosen])[:1]
    fields["starts"] = position[starts]
    if log.episode is not None:
        fields["episode"] = np.unique(log.episode[chosen], return_inverse=True)[1]
    return dataclasses.replace(log, **fields)
