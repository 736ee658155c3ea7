"""One step of gradient descent on a loss, either plain or by an optax optimizer."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxstab.numerics import checks
from jaxstab.numerics.parameters import is_a, nodes
from jaxstab.numerics.trees import float_type, is_vector, keep_arrays, shaped_like

DEFAULT_STEP = 0.05
# Adam's step size in the papers on TD3+BC and IQL.
ADAM_STEP = 3e-4
# An optimizer, or a function from a step size to one.
type Optimizer = Callable[[Any], Any] | optax.GradientTransformation | optax.MultiSteps
Loss = Callable[[Any], Float[Array, ""]]

# Optimizers are recognized by the class of their state, which is visible inside a chain or wrapper.
_SAM, _SCHEDULE_FREE = "optax.SAMState", "optax.ScheduleFreeState"
_REFUSED = {
    "optax.LookaheadState": "optax.lookahead needs two sets of weights",
    "optax.DifferentiallyPrivateAggregateState": "dpsgd needs a gradient for each row",
}


def check_step_size(name: str, value: Any) -> Any:
    """`value` as a step size: a number, or a schedule."""
    return value if callable(value) else checks.number(name, value)


def check_optimizer(
    optimizer: Any, step_size: Any, default: float = DEFAULT_STEP, *, decays: bool = False
) -> None:
    """Raise unless `optimizer` is valid, and would not ignore a step size or decay that was set."""
    if optimizer is None or callable(optimizer):
        return
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise ValueError(f"optimizer must be an optax optimizer, got {optimizer!r}.")
    if decays or (not checks.is_traced(step_size) and step_size != default):
        raise ValueError(
            "step_size and decay would be ignored, since this optimizer has a step size of "
            "its own: pass it uncalled, as in optimizer=optax.adam."
        )


class Descent(NamedTuple):
    """An optimizer, or None for plain gradient steps, with its step sizes.

    `step_size` maps an update's count to its step size, and `constant` says that this never varies.
    """

    optimizer: Optimizer | None
    step_size: Callable[[Int[Array, ""]], Float[Array, ""]]
    constant: bool

    @staticmethod
    def create(optimizer: Optimizer | None, step_size: Any) -> "Descent":
        """The descent for a rule's `step_size`, which is a number or a schedule."""
        schedule = step_size if callable(step_size) else optax.constant_schedule(step_size)
        return Descent(optimizer, lambda t: jnp.asarray(schedule(t)), not callable(step_size))

    def init(self, weights: Any) -> Any:
        """The optimizer's initial state. Raise for an optimizer that a rule cannot use."""
        if self.optimizer is None:
            return None
        weights = keep_arrays(weights)
        try:
            state = self._build_optimizer(jnp.int32(0), weights).init(weights)
        except ValueError as error:
            raise ValueError(
                "The optimizer does not fit the weights. A tree of masks or labels must have their "
                f"structure: give a function that builds it from them. The error was: {error}"
            ) from error
        except (TypeError, AttributeError) as error:
            expected = "a step size" if self.constant else "a step size that changes"
            name = getattr(self.optimizer, "__name__", "this optimizer")
            raise ValueError(
                f"optimizer must make an optax optimizer from {expected}, and {name} does not: "
                "build it yourself, as in optimizer=optax.adam(0.01)."
            ) from error
        for kind, reason in _REFUSED.items():
            if nodes(state, kind):
                raise ValueError(f"{reason}: write it as a js.Iterative.")
        if is_a(state, "optax.ReduceLROnPlateauState"):
            raise ValueError(
                "reduce_on_plateau only scales another optimizer's step, and alone it would climb "
                "the loss: use optax.chain(optax.sgd(0.05), optax.contrib.reduce_on_plateau())."
            )
        return state

    def step(
        self, loss: Loss, weights: Any, state: Any, count: Array, gradient: Any = None
    ) -> tuple[Any, Any]:
        """Return the weights and the optimizer's state after one step.

        The step descends `gradient` if it is given, and otherwise the gradient of `loss`. Line
        searches and plateau rules see this update's loss.
        """
        structure: Any = jax.tree.structure(weights)
        if self.optimizer is not None and jax.tree.structure(keep_arrays(weights)) != structure:
            # The optimizer gets the tree of a plain Equinox loop, which a user's masks match.
            def restore(arrays: Any) -> Any:
                return structure.unflatten(jax.tree.leaves(arrays))

            weights, gradient = keep_arrays((weights, gradient))
            weights, state = self.step(lambda w: loss(restore(w)), weights, state, count, gradient)
            return restore(weights), state
        if gradient is None:
            value, gradient = jax.value_and_grad(loss)(weights)
        elif any(x.cache is None for x in nodes(state, _SAM)):
            raise ValueError(
                "sam with opaque_mode=True needs the gradient at other weights, and a trace holds "
                "only that at the current ones: use opaque_mode=False."
            )
        else:
            value = loss(weights)
        if self.optimizer is None:
            step_size = self.step_size(count).astype(float_type(weights))
            return jax.tree.map(lambda w, g: w - step_size * g, weights, gradient), None
        optimizer = optax.with_extra_args_support(self._build_optimizer(count, weights))
        extras: dict[str, Any] = {"value": value, "grad": gradient, "value_fn": loss}
        if nodes(state, "optax.HutchinsonState"):
            extras["obj_fn"] = loss
        if nodes(state, _SAM):
            # SAM's update accepts no other extra argument.
            extras = {"grad_fn": lambda w, _: jax.grad(loss)(w)}

        def update(state: Any) -> Any:
            return optimizer.update(gradient, state, weights, **extras)

        # Adam and similar optimizers take the square root of a sum of squares. Its derivative is
        # infinite while the sum is 0, as it is for a feature not yet seen. So the update's value
        # comes from the true state, and its derivative from a state with its zeros nudged up.
        beside = update(jax.tree.map(_nudge_zeros, state))
        change, state = jax.tree.map(_with_tangent_of, update(state), beside)
        return jax.tree.map(lambda w, x: w + x.astype(w.dtype), weights, change), state

    def _build_optimizer(self, count: Array, weights: Any) -> Any:
        if not callable(self.optimizer):
            given: Any = self.optimizer
            return given.gradient_transformation() if isinstance(given, optax.MultiSteps) else given
        if not self.constant and _stores_step_size(self.optimizer, weights):
            built = self.optimizer(self.step_size)
        else:
            built = self.optimizer(self.step_size(count).astype(float_type(weights)))
        return self._replace(optimizer=built)._build_optimizer(count, weights)


def get_evaluation_weights(weights: Any, state: Any) -> Any:
    """The weights to report, given the weights that the optimizer steps and its state.

    The two differ for a schedule-free optimizer, which reports an average of its iterates, and for
    sharpness-aware minimization (SAM), which reports the weights from before its ascent steps.
    """

    def averaged(y: Any, z: Any, state: Any) -> Any:
        if is_a(z, "optax.MaskedNode"):
            return y
        return optax.contrib.schedule_free_eval_params(state._replace(z=z), y).astype(y.dtype)

    def synchronized(w: Any, cached: Any, state: Any) -> Any:
        at_rest = state.steps_since_sync == 0
        return w if is_a(cached, "optax.MaskedNode") else jnp.where(at_rest, w, cached)

    for node in nodes(state, _SAM, _SCHEDULE_FREE):
        move, other = (synchronized, node.cache) if is_a(node, _SAM) else (averaged, node.z)
        if other is not None:
            # Under `optax.flatten`, the state holds the weights as one vector.
            arrays = keep_arrays(weights)
            other = shaped_like(arrays, other) if is_vector(other) else other
            moved = jax.tree.map(functools.partial(move, state=node), arrays, other)
            weights = jax.tree.unflatten(jax.tree.structure(weights), jax.tree.leaves(moved))
    return weights


def _stores_step_size(make: Callable[[Any], Any], weights: Any) -> bool:
    """Whether the optimizer copies its step size into its state, and so needs it as a schedule."""
    first_state = jax.vmap(lambda step_size: make(step_size).init(weights), out_axes=None)
    try:
        jax.eval_shape(first_state, jnp.ones(2, float_type(weights)))
    except ValueError:
        return True
    return False


def _nudge_zeros(x: Array) -> Array:
    if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
        return x
    return x + jnp.where(x == 0, 1e-30, 0).astype(jnp.result_type(x))


@jax.custom_jvp
def _with_tangent_of(value: Array, other: Array) -> Array:
    return value


_with_tangent_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
