"""Inspect user code without evaluating its annotations.

Since Python 3.14 an annotation is evaluated only when it is read, and may name something that is
undefined at run time. By default `inspect` then raises `NameError`. So do `jax.jit`, `vmap` and
`eval_shape`, which read their argument's signature: pass them a wrapper, never a user's function.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

_SIGNATURE_OPTIONS: dict[str, Any] = {}
_ANNOTATION_OPTIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _SIGNATURE_OPTIONS["annotation_format"] = _ANNOTATION_OPTIONS["format"] = Format.FORWARDREF


def get_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters of `function`, in order."""
    return list(inspect.signature(function, **_SIGNATURE_OPTIONS).parameters.values())


def get_annotations(cls: type) -> dict[str, Any]:
    """A copy of the annotations in the body of `cls`. An undefined name gives a `ForwardRef`."""
    return inspect.get_annotations(cls, **_ANNOTATION_OPTIONS)
