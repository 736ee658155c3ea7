"""Flatten arrays that have a time axis and an environment axis."""

from typing import Any, NamedTuple

import numpy as np

from jaxstab.log_io.columns import Roles
from jaxstab.log_io.layouts import ArrayTable
from jaxstab.log_io.source import check_size

AXIS_ORDERS = "[time, environment]", "[environment, time]"


class Grid(NamedTuple):
    """Arrays whose first two axes, of this `shape`, were merged.

    `from_baselines` says that they look like a Stable-Baselines3 buffer, whose first axis is time.
    """

    flat: ArrayTable
    shape: tuple[int, int]
    from_baselines: bool


def _get_shape(table: Any, name: Any) -> tuple[int, ...]:
    try:
        return getattr(table.columns[name], "shape", ()) if isinstance(table, ArrayTable) else ()
    except (KeyError, ValueError):  # What cannot be loaded is refused later, if it is needed.
        return ()


def merge_axes(name: str, table: Any, roles: Roles) -> Grid | None:
    """Merge the time and environment axes of the arrays, or return None if they lack them."""
    shape, action = (_get_shape(table, roles[role][0]) for role in ("reward", "action"))
    if len(shape) < 2 or shape[1] < 2 or not shape[0] or np.prod(shape[2:]) != 1:
        return None
    shape, size = (shape[0], shape[1]), shape[0] * shape[1]
    keys = set(table.columns)
    baselines = {"actions", "rewards"} <= keys and bool({"dones", "episode_starts"} & keys)
    if action[:2] != shape and not (baselines and action[:1] == (size,)):
        return None
    check_size(name, size)
    flat = {}
    for key in table.columns:
        if (dims := _get_shape(table, key))[:2] == shape:
            flat[key] = np.asarray(table.columns[key]).reshape(size, *dims[2:])
        elif baselines and dims[:1] == (size,):
            # A RolloutBuffer's get() lays some arrays out one environment after another.
            transposed = np.asarray(table.columns[key]).reshape(*shape[::-1], *dims[1:])
            flat[key] = transposed.swapaxes(0, 1).reshape(dims)
        elif any(str(key) in names for names in roles.values()):
            raise ValueError(
                f"{key!r} in {name} must be an array whose first two axes are {shape}, like the "
                f"rewards', got shape {dims}."
            )
    merged = ArrayTable(flat, lambda row: f"index {[*divmod(int(row), shape[1])]}")
    return Grid(merged, shape, baselines and action != shape)


def check_one_axis(name: str, table: Any, roles: Roles, time_axis: int) -> None:
    """Refuse `time_axis` for a log with no `Grid`, except 0 for arrays shaped like [time, 1]."""
    if time_axis or len(_get_shape(table, roles["reward"][0])) < 2:
        raise ValueError(
            f"time_axis (--time-axis) is for arrays of rewards and actions that are "
            f"{AXIS_ORDERS[time_axis]}, and those of {name} are not. If its rows mix several "
            "environments, name the column that tells them apart as the episode."
        )
