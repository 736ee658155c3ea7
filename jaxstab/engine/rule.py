"""`Iterative`: a learning rule, which the engine knows by its public methods alone."""

import inspect
import typing
from typing import Any, ClassVar, TypeGuard

from jaxtyping import Array, Int, PRNGKeyArray

from jaxstab.numerics.annotations import get_parameters
from jaxstab.numerics.overrides import inherits
from jaxstab.numerics.parameters import is_a
from jaxstab.numerics.record import Record
from jaxstab.numerics.solution import Solution

# Metadata for a field that the loss in effect adds to a reward, as CQL's penalty is. The divergence
# test allows for values that are larger by that much.
SHIFTS_REWARD = {"shifts reward": True}


class Iterative(Record):
    """Base of a learning rule. A subclass is a frozen dataclass, and its numbers can be swept.

    Write `step`, and also `init` and `weights` if the state is more than the weights. jaxstab then
    draws the rows, runs the twins, keeps the records and decides the status. A `step` with a fourth
    parameter named `key` gets a fresh random key at each update, which twins share.

    A rule with a field that holds a `Network` or an `MLP` gets that network's weights, and rows of
    `Experience`. Any other gets one weight for each feature, and rows of `Transitions`.

    Attributes:
        num_updates: How many steps a run takes. Declare it as a field to change it from 5000.
        batch_size: How many rows a step gets. Above 1, each field of `row` has a leading axis.
        double_sampling: Set it to True, in the class, for rows of a `DoubleSample`.
        needs_trajectory: Set it to True, in the class, if a step carries a trace from the row
            before. Rows that are drawn at random are then an error.
        networks: To train several networks, name their fields in the class, as in
            `networks = "value", "actor"`. The weights are then a dict, and `value` is scored. The
            rule's policy is the softmax of `actor` if there is one, and else greedy in `value`.
        backup: Set it to "max", in the class, if the rule learns the optimal values, as Q-learning
            does. It is then scored against the optimal values, and gets rows of `Experience`.
        continuous_actions: Set it to True, in the class, for continuous actions, which the rows
            then hold scaled to [-1, 1]. The policy is tanh(`actor`). Every other network but
            `state_value` also takes the action. If there is a `second_value`, the TD errors back
            up the lower of the two critics.

    >>> import jax
    >>> import jaxstab as js
    >>> class Plain(js.Iterative):
    ...     step_size: float = 0.5
    ...     num_updates: int = js.static(default=100)
    ...
    ...     def step(self, w, row, count):
    ...         return js.sarsa_update(w, w, row, step_size=self.step_size)
    >>> loop = js.Transitions(features=[[1.0]], reward=[1.0], discount=[0.5], next_features=[[1.0]])
    >>> js.fit(Plain(), loop, key=jax.random.key(0))
    Solution(OK: The fit succeeded. weights=[2.])
    """

    double_sampling: ClassVar[bool] = False
    _always_static: ClassVar[tuple[str, ...]] = ("num_updates", "batch_size", "double_sampling")

    # These two are not dataclass fields here, so that a subclass's fields come first in `__init__`.
    if typing.TYPE_CHECKING:

        @property
        def num_updates(self) -> int: ...

        @property
        def batch_size(self) -> int: ...

    else:
        num_updates = 5000
        batch_size = 1

    def init(self, weights: Any) -> Any:
        """The state before the first step: any pytree of arrays. By default, the weights."""
        return weights

    def step(self, state: Any, row: Any, count: Int[Array, ""]) -> Any:
        """The state after one update on `row`. `count` is the number of updates before it."""
        raise NotImplementedError(f"{type(self).__name__} must define step(state, row, count).")

    def on_absent(self, state: Any, count: Int[Array, ""]) -> Any:
        """The state after an update that is not made, because a twin lacks its rows.

        By default the weights stay, and any part of the state that `step` refreshes on a period of
        `count`, such as a target, is refreshed from them. Override this to say otherwise.
        """
        return state

    def weights(self, state: Any) -> Any:
        """What the rule would return if it stopped in this state. By default, the state."""
        return state

    def solve(self, data: Any, key: PRNGKeyArray | None, initial_weights: Any) -> Solution:
        """Called by `fit`."""
        # Imported here because the rest of the engine imports this module.
        from jaxstab.engine.run import solve_by_steps

        return solve_by_steps(self, data, key, initial_weights)


# What the engine calls an `Iterative`.
Rule = Iterative


class RuleWrapper(Record):
    """Base of an object that the engine steps in place of `rule`."""

    rule: Any


def is_rule(algorithm: object) -> TypeGuard[Rule]:
    """Whether this is an `Iterative`."""
    return issubclass(type(algorithm), Iterative)


def takes_steps(algorithm: object) -> TypeGuard[Rule]:
    """Whether this is a rule that the engine steps, which it is unless it overrides `solve`."""
    return is_rule(algorithm) and inherits(algorithm, Iterative, "solve")


def needs_trajectory(algorithm: object) -> bool:
    """Whether the algorithm declares that it needs consecutive rows, as a trace does."""
    return bool(getattr(algorithm, "needs_trajectory", False))


def get_key_parameter(rule: Rule) -> inspect.Parameter | None:
    """The `key` parameter of `step`, after the state, row and count; None if there is none.

    A `key` with a default other than None does not count: the user has supplied that key.
    """
    named = (x for x in get_parameters(rule.step)[3:] if x.name == "key")
    return next((x for x in named if x.default is x.empty or x.default is None), None)


def leaves_absence_to_engine(rule: Rule) -> bool:
    """Whether the rule has an `init` and a `step` of the user's, but no `on_absent`."""
    methods = (getattr(type(_unwrap(rule)), name) for name in ("init", "step", "on_absent"))
    built_in = [getattr(x, "__module__", "").startswith("jaxstab.") for x in methods]
    return built_in == [False, False, True]


def get_reward_shift(rule: Rule) -> Any:
    """The sum of the fields that the rule's class, or a base, marks with `SHIFTS_REWARD`."""
    fields = (getattr(base, "__dataclass_fields__", {}).values() for base in type(rule).__mro__)
    names = {field.name for each in fields for field in each if field.metadata == SHIFTS_REWARD}
    return sum(getattr(rule, name) for name in sorted(names))


def get_rule_name(rule: Any) -> str:
    """The rule's class name for messages, even inside a `RuleWrapper`."""
    return type(_unwrap(rule)).__name__


def count_projections(rule: Rule, state: Any) -> Array | None:
    """How many projections have moved the weights; None unless the rule is a `FittedSARSA`."""
    # A user's subclass may keep a different type of state.
    projects = is_a(_unwrap(rule), "jaxstab.FittedSARSA") and is_a(state, "jaxstab.SARSAState")
    return state.projections if projects else None


def _unwrap(rule: Any) -> Any:
    return rule.rule if isinstance(rule, RuleWrapper) else rule
