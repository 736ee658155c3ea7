"""A network for a policy over discrete actions, with or without a critic."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxstab.data import actions
from jaxstab.models.declarations import ACTOR
from jaxstab.models.discrete_q import DiscreteQModel
from jaxstab.models.networks import outputs
from jaxstab.numerics import keys


class ActorCriticModel(DiscreteQModel):
    """The model of a rule that declares an `actor`, whose outputs are the policy's logits."""

    learns_policy: ClassVar[bool] = True

    def policy(self, weights: Any, observations: Any, legal: Array | None = None) -> Array:
        """The actor's softmax over the actions that both `legal` and the critic allow."""
        logits = outputs(self.functions[ACTOR], weights[ACTOR], observations)
        if self.has_critic:
            values = self.action_values(weights, observations)
            if logits.shape != values.shape:
                raise ValueError(
                    f"The policy is the softmax of the network {ACTOR!r}, which must give a logit "
                    f"for each action, an array of shape {values.shape[1:]}, but gave "
                    f"{logits.shape[1:]}."
                )
            if self._may_mask:
                logits = actions.mask_illegal(logits, values != -jnp.inf)
        return jax.nn.softmax(actions.mask_illegal(logits, legal))

    def select_actions(self, key: PRNGKeyArray, weights: Any, observations: Any) -> Array:
        return keys.from_each_row(key, self.policy(weights, observations))
