"""Test whether a subclass still behaves as the built-in algorithm that it extends."""

from typing import TypeGuard

# The members that decide what an algorithm computes.
_BEHAVIOR = ("solve", "init", "step", "on_absent", "weights", "double_sampling", "batch_size")


def inherits(algorithm: object, kind: type, *names: str) -> bool:
    """Whether `algorithm` is a `kind` that overrides none of these members."""
    return isinstance(algorithm, kind) and all(
        getattr(type(algorithm), name, None) is getattr(kind, name, None)
        and name not in vars(algorithm)
        for name in names
    )


def behaves_as[Kind](algorithm: object, kind: type[Kind]) -> TypeGuard[Kind]:
    """Whether `algorithm` is a `kind` that overrides nothing that decides what it computes.

    Only then do `kind`'s fast paths and theorems apply to it.
    """
    fields = getattr(kind, "__dataclass_fields__", {})
    members = (name for name in _BEHAVIOR if name not in fields or name == "double_sampling")
    return inherits(algorithm, kind, *members)
