"""Wrap a rule so that it trains only its networks' parameters, and give their dropout a key.

A network's weights may hold other arrays too, such as batch statistics. A `NetworkRule` sees only
the parameters. Any other rule may read its weights directly, so it sees every float array, and
those that are not parameters are restored after each update (but see `statistics.py`). An array
that is hidden from a rule is None in its weights, and the network's `apply` fills it in.
"""

import copy
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from jaxstab.data.observations import StateAction, get_first_observation
from jaxstab.engine.rule import Iterative, Rule, RuleWrapper, get_key_parameter
from jaxstab.models import Model, dropout
from jaxstab.models.networks import Network, StepApply
from jaxstab.numerics.parameters import is_float, trained, unmark_collections
from jaxstab.numerics.record import static


class NetworkRule(Iterative):
    """Base of a rule that reads its weights only through its networks' `apply`."""


class NetworkGuard(RuleWrapper):
    """A wrapper that the engine steps in place of `rule`.

    Attributes:
        hidden: For each field of the rule that holds a `Network`, the leaves of its weights that
            are hidden from the rule, with None for the others.
        structures: For the same fields, the pytree structure of the complete weights.
        pinned: The pytree structures of weights in which the rule sees more than parameters, each
            with a flag for its parameters. In any part of the state with such a structure, only
            the parameters may change.
        random: The fields whose networks have dropout, which takes its key from the step's.
        marked: The pytree structure of the weights with their `Variables`, which the rule sees as
            plain dicts; None if they have none.
        critics: The fields whose networks read an action.
    """

    hidden: dict[str, list[Array | None]]
    structures: tuple[tuple[str, Any], ...] = static()
    pinned: tuple[Any, ...] = static()
    random: tuple[str, ...] = static()
    marked: Any = static()
    critics: tuple[str, ...] = static(default=())

    def init(self, weights: Any) -> Any:
        return self._bind_networks().init(unmark_collections(weights))

    def step(self, state: Any, row: Any, count: Array, key: PRNGKeyArray | None = None) -> Any:
        given = {"key": key} if key is not None and get_key_parameter(self.rule) else {}
        updated = self._bind_networks(key).step(state, row, count, **given)
        return self._restore_frozen_leaves(updated, state)

    def on_absent(self, state: Any, count: Array) -> Any:
        return self._restore_frozen_leaves(self._bind_networks().on_absent(state, count), state)

    def weights(self, state: Any) -> Any:
        weights = self._bind_networks().weights(state)
        if self.marked is None or len(leaves := jax.tree.leaves(weights)) != self.marked.num_leaves:
            return weights
        return self.marked.unflatten(leaves)

    def _bind_networks(self, key: PRNGKeyArray | None = None) -> Any:
        """A copy of the rule whose networks' `apply` fills in hidden arrays and dropout's key."""
        rule = copy.copy(self.rule)
        for index, (field, structure) in enumerate(self.structures):
            network = vars(rule)[field] = copy.copy(getattr(self.rule, field))
            drawn = None
            if key is not None and field in self.random:
                drawn = jax.random.fold_in(key, index)
            vars(network)["apply"] = StepApply(
                network.apply, structure, self.hidden[field], drawn, field in self.critics
            )
        return rule

    def _restore_frozen_leaves(self, new: Any, old: Any) -> Any:
        """The `new` state, with the non-parameters in each copy of the weights taken from `old`."""
        structure: Any = jax.tree.structure
        if not self.pinned or structure(new) != structure(old):
            return new

        def keep(new: Any, old: Any) -> Any:
            if (flags := dict(self.pinned).get(structure(new))) is None:
                return new
            leaves = zip(flags, jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
            return structure(new).unflatten(x if flag else y for flag, x, y in leaves)

        return jax.tree.map(keep, new, old, is_leaf=lambda x: structure(x) in dict(self.pinned))


def guard_networks(rule: Rule, model: Model, start: Any, rows: Any) -> tuple[Any, Any]:
    """The rule, wrapped if it needs that, and the initial weights without their hidden arrays."""
    if not model.functions:
        pinned, marked = _get_pinned_structures([start]), _get_marked_structure(start)
        return NetworkGuard(rule, {}, (), pinned, (), marked) if pinned or marked else rule, start
    seen = dict(start) if model.by_name else dict.fromkeys(model.functions, start)
    hidden, structures, random = {}, [], []
    for name, network in model.functions.items():
        if not isinstance(network, Network):
            continue
        field, (leaves, structure) = _find_network_field(rule, name), jax.tree.flatten(seen[name])
        if isinstance(rule, NetworkRule):
            shown = trained(seen[name])
            observation = get_first_observation(model.get_inputs(name, rows))
            if dropout.is_random(network.apply, seen[name], observation):
                random.append(field)
        else:
            shown = [is_float(x) for x in leaves]
        pairs = list(zip(leaves, shown, strict=True))
        hidden[field] = [None if show else x for x, show in pairs]
        seen[name] = jax.tree.unflatten(structure, [x if show else None for x, show in pairs])
        structures.append((field, structure))
    if not structures:
        return rule, start
    pinned = _get_pinned_structures(list(seen.values()))
    start = seen if model.by_name else next(iter(seen.values()))
    marked = _get_marked_structure(start)
    critics = tuple(x for x in model.functions if type(model.get_inputs(x, rows)) is StateAction)
    guard = NetworkGuard(rule, hidden, tuple(structures), pinned, tuple(random), marked, critics)
    return guard, start


def _get_pinned_structures(weights: list[Any]) -> tuple[Any, ...]:
    flagged = ((jax.tree.structure(unmark_collections(x)), tuple(trained(x))) for x in weights)
    return tuple(x for x in flagged if not all(x[1]))


def _get_marked_structure(weights: Any) -> Any:
    return None if unmark_collections(weights) is weights else jax.tree.structure(weights)


def _find_network_field(rule: Rule, name: str) -> str:
    """The rule's field that holds the named network. A single network may be in any field."""
    return next(x for x in (name, *vars(rule)) if isinstance(getattr(rule, x, None), Network))
