"""The `Algorithm` protocol."""

from typing import Any, ClassVar, Protocol

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxstab.numerics.solution import Solution


class Algorithm(Protocol):
    """A pytree of settings that turns data into a `Solution`.

    `double_sampling` says whether `solve` takes a `DoubleSample` or `Transitions`.
    """

    double_sampling: ClassVar[bool]

    def solve(self, data: Any, key: PRNGKeyArray | None, initial_weights: Any) -> Solution: ...


def describe_algorithm(algorithm: object) -> str:
    """The algorithm's name, with the settings that differ from its defaults."""
    settings = [
        f"{name}={setting!r}" if isinstance(setting, str | int | float) else f"{name}=..."
        for name, setting in getattr(algorithm, "__dict__", {}).items()
        if np.any(setting != getattr(type(algorithm), name, None))
    ]
    return type(algorithm).__name__ + (f"({', '.join(settings)})" if settings else "")
