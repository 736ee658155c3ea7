"""Maxima, means and policies over the legal actions.

An illegal action has the value -inf. It is masked with `where`, because multiplying it by a
probability of 0 would give NaN.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Values = Float[Array, "*n actions"]


def mask_illegal(values: Values, legal: Bool[Array, "*n actions"] | None) -> Values:
    """The values, with -inf for each illegal action. If `legal` is None, all actions are legal."""
    return values if legal is None else jnp.where(legal, values, -jnp.inf)


def gather_actions(values: Values, actions: Int[Array, "*n"]) -> Float[Array, "*n"]:
    """The value of one action in each row."""
    return jnp.sum(jnp.where(jax.nn.one_hot(actions, values.shape[-1], dtype=bool), values, 0), -1)


def average_under_policy(policy: Values, values: Values) -> Float[Array, "*n"]:
    """The policy's mean of the values, given that it takes a legal action."""
    legal = values != -jnp.inf
    probabilities = restrict_to_legal(policy, legal)
    return jnp.sum(probabilities * jnp.where(legal, values, 0), -1)


def restrict_to_legal(policy: Values, legal: Bool[Array, "*n actions"]) -> Values:
    """The policy, with the probability of illegal actions shared out among the legal ones."""
    kept = jnp.where(legal, policy, 0)
    whole, left = policy.sum(-1, keepdims=True), kept.sum(-1, keepdims=True)
    return kept * (whole / jnp.where(left > 0, left, 1))


def log_sum_exp(values: Values) -> Float[Array, "*n"]:
    """log(sum(exp(values))), the soft maximum of each row."""
    top = jax.lax.stop_gradient(values.max(-1))
    return top + jnp.log(jnp.sum(jnp.exp(values - top[..., None]), -1))


def greedy(values: Values) -> Values:
    """The greedy policy, as one-hot rows. Ties go to the first action, and NaN values give NaN."""
    chosen = jax.nn.one_hot(values.argmax(-1), values.shape[-1], dtype=values.dtype)
    return jnp.where(jnp.isnan(values).any(-1, keepdims=True), jnp.nan, chosen)
