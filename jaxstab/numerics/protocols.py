"""Telling whether a user's object has the methods that a protocol asks for."""

import inspect
from collections.abc import Callable
from typing import Any, TypeGuard

# For each role in a sweep, the method that an object needs to fill it, and an example for errors.
ROLES = {
    "study": ("experiment", "Stability()"),
    "algorithm": ("solve", "FittedSARSA()"),
    "problem": ("sample", "BoyanChain()"),
}


def provides[T](value: object, protocol: Callable[..., T]) -> TypeGuard[T]:
    """Whether `value` has the protocol's methods.

    From Python 3.12 on, `isinstance` would miss those that a wrapper forwards with `__getattr__`.
    """
    methods = (name for name, _ in inspect.getmembers(protocol, inspect.isfunction))
    return all(callable(getattr(value, name, None)) for name in methods if name[0] != "_")


def check_part(role: str, part: Any) -> None:
    """Raise unless `part` can be the study, the algorithm or the problem."""
    method, example = ROLES[role]
    if isinstance(part, type) or not callable(getattr(part, method, None)):
        raise TypeError(
            f"{role} must be an object with {method}(), such as {example}, got {part!r}."
        )
