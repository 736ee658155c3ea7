"""A model's policy at a set of rows, and raw observations in the form of those rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxstab.data.experience import Experience
from jaxstab.data.observations import unflattened
from jaxstab.models import Model


def policy_at_rows(model: Model, weights: Any, rows: Experience) -> Array:
    """The policy at each row's state, or at its next state if the rows have only `next_legal`.

    No decision follows a termination, so at such a next state the probabilities are all 0.
    """
    if rows.legal is not None or rows.next_legal is None:
        return model.policy(weights, rows.observation, rows.legal)
    probabilities = model.policy(weights, rows.next_observation, rows.next_legal)
    return jnp.where(rows.discount[:, None] > 0, probabilities, 0)


def match_observations(observations: Any, training: Any) -> Any:
    """Reshape and cast a batch of observations to match the `training` observations."""

    def leaf(given: Any, like: Any) -> Array:
        given = jnp.asarray(given)
        if given[0].size != like.size // len(like):
            raise ValueError(
                f"An observation has shape {given.shape[1:]}, and those that the policy was "
                f"trained on have {like.shape[1:]}."
            )
        floats = jnp.issubdtype(like.dtype, jnp.floating)
        return given.reshape(-1, *like.shape[1:]).astype(like.dtype if floats else given.dtype)

    if hasattr(observations, "shape") and not hasattr(training, "shape"):
        return unflattened(jnp.asarray(observations), training)
    return jax.tree.map(leaf, observations, training)
