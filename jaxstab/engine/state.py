"""Check that a rule's state and weights keep their shapes and types, with helpful errors."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxstab.data.observations import shapes
from jaxstab.engine.periodic import apply_periodic_changes
from jaxstab.engine.rule import Rule, get_rule_name, leaves_absence_to_engine
from jaxstab.numerics.parameters import nodes
from jaxstab.numerics.trees import is_vector


def create_initial_state(rule: Rule, start: Any) -> Any:
    """`rule.init(start)`, checked to be a state from which `rule.weights` can read the weights."""
    name = get_rule_name(rule)
    with _explain_errors(f"{name}.init", f"weights of shape {shapes(start)}"):
        state = jax.tree.map(jnp.asarray, rule.init(start))
    with _explain_errors(f"{name}.weights", f"a state of shapes {shapes(state)}"):
        weights = jax.eval_shape(lambda state: rule.weights(state), state)
    check_weights(f"{name}.weights(init(w))", weights, start)
    return state


def check_state(rule: Rule, state: Any, row: Any, key: PRNGKeyArray | None, absent: bool) -> Any:
    """Check that updates keep the shapes of `state`, and return it in types wide enough for them.

    An entry that starts as the integer 0 may become a float only after several steps, when another
    entry's value reaches it. So the types are widened until no update changes one. If `absent`, the
    run may have absent rows, and `on_absent` is checked as well as `step`.
    """
    name, seen = get_rule_name(rule), "features" if hasattr(row, "features") else "observation"
    given = f"a state of shapes {shapes(state)} and a row with {seen} of shape"
    updates = {"step": lambda state, row, count, key: call_step(rule, state, row, count, key)}
    if absent:
        updates["on_absent"] = lambda state, row, count, key: rule.on_absent(state, count)
    tried = []
    while (types := [x.dtype for x in jax.tree.leaves(state)]) not in tried:
        tried.append(types)
        for method, update in updates.items():
            with _explain_errors(f"{name}.{method}", f"{given} {shapes(getattr(row, seen))}"):
                after = _trace_update(update, state, row, jnp.int32(0), key)
            structure: Any = jax.tree.structure(state)
            if structure != jax.tree.structure(after) or shapes(after) != shapes(state):
                raise ValueError(
                    f"{name}.{method} must return a state like the one that it is given, of shapes "
                    f"{shapes(state)}, but returned {shapes(after)}."
                )
            state = jax.tree.map(_widen_dtype, state, after)
    return state


def next_state(rule: Rule, state: Any, row: Any, count: Array, key: PRNGKeyArray | None) -> Any:
    """`call_step`, cast to the state's types."""
    return jax.tree.map(_cast_like, call_step(rule, state, row, count, key), state)


def skip_update(rule: Rule, state: Any, row: Any, count: Array, key: PRNGKeyArray | None) -> Any:
    """The state after an update whose `row` is absent, cast to the state's types.

    That is `rule.on_absent`. A user's rule that leaves it to us still makes its periodic changes.
    """
    skipped = rule.on_absent(state, count)
    leaves = zip(jax.tree.leaves(skipped), jax.tree.leaves(state), strict=True)
    if leaves_absence_to_engine(rule) and all(new is old for new, old in leaves):
        step = functools.partial(next_state, rule)
        skipped = apply_periodic_changes(step, rule.weights, state, row, count, key)
    return jax.tree.map(_cast_like, skipped, state)


def check_weights(source: str, weights: Any, start: Any) -> None:
    """Raise unless the weights have the structure and shapes of the initial weights, `start`."""
    if shapes(weights) != shapes(start):
        expected = "one weight for each feature, an array of shape"
        expected = expected if is_vector(start) else "the network's weights, of shapes"
        raise ValueError(
            f"{source} must give {expected} {shapes(start)}, but gave {shapes(weights)}."
        )


def call_step(rule: Any, state: Any, row: Any, count: Array, key: PRNGKeyArray | None) -> Any:
    """`rule.step`. Unless `key` is None, it gets a key for `count`."""
    if key is None:
        return rule.step(state, row, count)
    return rule.step(state, row, count, key=jax.random.fold_in(key, count))


def _trace_update(update: Any, state: Any, *arguments: Any) -> Any:
    try:
        return jax.eval_shape(update, state, *arguments)
    except ValueError as error:
        if not nodes(state, "jaxstab._Graph"):
            raise
        raise ValueError(
            "The model shares parameters, so a step gets it as a pytree with one copy of each: use "
            f"jax.grad and jax.tree.map on it, and not nnx.grad or nnx.split. It raised: {error}"
        ) from error


def _widen_dtype(first: Array, later: jax.ShapeDtypeStruct) -> Array:
    """`first`, cast to the type of `later` unless that is narrower. Floats keep their precision."""

    def rank(dtype: Any) -> tuple[int, int]:
        if jnp.issubdtype(dtype, jnp.inexact):
            return 2 + jnp.issubdtype(dtype, jnp.complexfloating), 0
        return int(dtype != jnp.bool_), dtype.itemsize

    old, new = rank(first.dtype), rank(later.dtype)
    wider = new > old or (new == old and jnp.issubdtype(first.dtype, jnp.integer))
    return _cast_like(first, later) if wider else first


def _cast_like(new: Any, old: Any) -> Array:
    new = jnp.asarray(new)
    return new if new.dtype == old.dtype else new.astype(old.dtype)


@contextlib.contextmanager
def _explain_errors(method: str, given: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            f"{method} uses a traced value where Python needs a plain one. Use jax.numpy, and "
            "jnp.where in place of `if`; or declare the field as js.static(default=...)."
        ) from error
    except TypeError as error:
        if "shape" not in str(error):
            raise
        raise ValueError(
            f"{method} combines arrays whose shapes do not fit: it got {given}."
        ) from error
