"""Set a rule that takes either kind of action for the kind that its data have."""

import dataclasses
from typing import Any

from jaxstab.algorithms.iql import IQL, get_continuous_defaults
from jaxstab.models.declarations import takes_either_action


def match_actions(algorithm: Any, continuous: bool) -> Any:
    """The algorithm, set for continuous actions if they are and it takes either kind."""
    if not (continuous and takes_either_action(algorithm)):
        return algorithm
    defaults = get_continuous_defaults(algorithm) if isinstance(algorithm, IQL) else {}
    return dataclasses.replace(algorithm, continuous_actions=True, **defaults)
