"""Read what a rule declares about its model: its networks and its backup."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, Literal

from jaxstab.models.networks import ValueFunction

Backup = Literal["expected", "max"]
# What the values of each backup converge to, and so what they are scored against.
AIMS = {"expected": "the target policy's values", "max": "the optimal values"}
# The field names of the network whose values are scored, and of the one that gives the policy.
SCORED, ACTOR = "value", "actor"
# For continuous actions: the critic whose minimum with `SCORED` is backed up, and V.
SECOND_CRITIC, STATE_VALUE = "second_value", "state_value"


def takes_continuous_actions(algorithm: object) -> bool:
    """Whether the algorithm declares that it is for continuous actions."""
    return getattr(algorithm, "continuous_actions", False) is True


def takes_either_action(algorithm: object) -> bool:
    """Whether `continuous_actions` is a field of the algorithm, which is then set from the data."""
    fields = dataclasses.fields(algorithm) if dataclasses.is_dataclass(algorithm) else ()
    return any(field.name == "continuous_actions" for field in fields)


def get_declared_networks(algorithm: object) -> dict[str, ValueFunction]:
    """The networks that the rule lists in its `networks` attribute, by field name.

    The result is empty if that attribute is not a list of names: a user's rule may have an
    unrelated setting called `networks`.
    """
    names, rule = getattr(algorithm, "networks", ()), type(algorithm).__name__
    if takes_continuous_actions(algorithm):
        names = getattr(algorithm, "continuous_networks", names)
    names = (names,) if isinstance(names, str) and hasattr(algorithm, names) else names
    if not isinstance(names, tuple | list) or not all(isinstance(x, str) for x in names):
        return {}
    for name in names:
        if not isinstance(network := getattr(algorithm, name, None), ValueFunction):
            raise ValueError(
                f"{rule}.networks names {name!r}, which must be a field that holds an MLP or a "
                f"Network, got {network!r}."
            )
    if names and SCORED not in names and tuple(names) != (ACTOR,):
        raise ValueError(
            f"{rule}.networks must include {SCORED!r}, the network whose action values are "
            f"scored, got {tuple(names)}: give that field this name."
        )
    return {name: getattr(algorithm, name) for name in names}


def get_single_network(algorithm: object) -> ValueFunction | None:
    """The network of a rule that lists no `networks`, or None if it has no network.

    This is `value`, or else the only field that holds a network. Any further network would go
    untrained, so it causes a warning, or an error if no field is called `value`.
    """
    rule, fields = type(algorithm).__name__, getattr(algorithm, "__dict__", {})
    networks = _filter_networks({SCORED: getattr(algorithm, SCORED, None), **fields})
    if len(networks) > 1 and SCORED not in networks:
        raise ValueError(
            f"{rule} has the networks {' and '.join(networks)}, and does not say which one is "
            f"scored. Call that field {SCORED!r}, and list all that are trained in the class, as "
            f"in networks = {SCORED!r}, {next(iter(networks))!r}."
        )
    in_class = {name for base in type(algorithm).__mro__ for name in _filter_networks(vars(base))}
    if left_out := [*list(networks)[1:], *sorted(in_class - {SCORED, *fields})]:
        # Python shows a warning once for each source line, so stacklevel=1 stops repeats.
        warnings.warn(
            f"{rule} gets no weights for its network {' or '.join(left_out)}. List all that are "
            f"trained in the class, as in networks = {SCORED!r}, {left_out[0]!r}.",
            RuntimeWarning,
            stacklevel=1,
        )
    return next(iter(networks.values()), None)


def _filter_networks(members: Mapping[str, Any]) -> dict[str, ValueFunction]:
    return {name: x for name, x in members.items() if isinstance(x, ValueFunction)}


def get_declared_backup(algorithm: object) -> Backup:
    """The backup that the rule is scored against. "double" has the same fixed point as "max"."""
    backup = getattr(algorithm, "backup", None)
    backup = "max" if backup == "double" else backup
    if isinstance(backup, str) and backup not in AIMS:
        raise ValueError(
            f"{type(algorithm).__name__}.backup must be 'expected', to be scored against "
            f"{AIMS['expected']}, or 'max' for {AIMS['max']}, got {backup!r}. Give any other "
            "setting another name."
        )
    return "max" if backup == "max" else "expected"
