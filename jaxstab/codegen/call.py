"""A traced loop as a graph, and its kernel as a primitive with batching and JVP rules."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from jaxstab.codegen import graph
from jaxstab.codegen.infinities import check_products
from jaxstab.codegen.primitives import Words, evaluate, types_of
from jaxstab.codegen.source import FitGraph, Launch
from jaxstab.codegen.stages import sort_nodes
from jaxstab.numerics.loops import scan_recording


class Loop:
    """A run's loop, both as two jaxprs and as the graph, `fit`, from which a kernel is written.

    Args:
        update: The jaxpr from the fixed arguments, the state and the count to the next state.
        record: The jaxpr from the fixed arguments and the state to float32 arrays, which are
            concatenated into one record.
        updates: The number of updates.
        every: The number of updates between records.
    """

    def __init__(self, update: Any, record: Any, updates: int, every: int) -> None:
        self.update, self.record, self.constants = update, record, list[Any]()
        self._types: list[tuple[str, int]] = []
        self._infinite: list[graph.Node] = []
        given = [self._argument(aval) for aval in record.in_avals]
        self._fixed = len(given) - len(update.out_avals)
        fixed, first, numbers = given[: self._fixed], given[self._fixed :], itertools.count()
        state = [
            [graph.value("state", x.shape, x.node.type, detail=next(numbers)) for x in words]
            for words in first
        ]
        count = [graph.value("count", (), "int")]
        after = evaluate(update, [*fixed, *state, count], self._constant)
        recorded = [x.node for (x,) in evaluate(record, [*fixed, *state], self._constant)]
        *offsets, width = itertools.accumulate((x.size for x in recorded), initial=0)
        stores = (
            _stores(first, state),
            _stores(after, state),
            [*map(graph.store, recorded, offsets)],
        )
        check_products(sort_nodes(stores[1]), self._infinite)
        self.fit = FitGraph(self._types, stores, updates, min(every, updates), width)

    def scan(self, *arguments: Array) -> Float[Array, "records width"]:
        """Compute the records with `lax.scan`, in place of the kernel."""
        fixed, state = arguments[: self._fixed], list(arguments[self._fixed :])

        def update(state: Any, count: Array) -> Any:
            return list(jaxpr_as_fun(self.update)(*fixed, *state, count))

        def record(state: Any) -> Array:
            return jnp.concatenate([*map(jnp.ravel, jaxpr_as_fun(self.record)(*fixed, *state))])

        counts = jnp.arange(self.fit.updates, dtype=jnp.int32)
        return scan_recording(update, record, state, [counts], self.fit.every)

    def _argument(self, aval: Any) -> Words:
        first, types = len(self._types), types_of(aval)
        self._types += [(type, aval.size) for type in types]
        return [graph.argument(n, aval.shape, type) for n, type in enumerate(types, first)]

    def _constant(self, array: Any) -> Words:
        self.constants.append(array)
        words = self._argument(jax.typeof(array))
        if words[0].node.type == "float" and np.isinf(np.asarray(array)).any():
            self._infinite.append(words[0].node)
        return words


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A loop compiled for one platform.

    On another platform or in an export, the scan runs instead, or a `required` kernel raises.
    """

    loop: Loop
    platform: str
    launch: Launch
    required: bool
    source: str = ""

    def __call__(self, *arguments: Array) -> Float[Array, "records width"]:
        return _fit_p.bind(*arguments, kernel=self, rank=0)


def _stores(values: Sequence[Words], state: Sequence[Words]) -> list[graph.Node]:
    pairs = zip(itertools.chain(*values), itertools.chain(*state), strict=True)
    return [graph.store(new.node, old.node) for new, old in pairs if new.node is not old.node]


# The kernel's primitive. Its arguments have `rank` leading batch axes, one for each `vmap`. An
# argument that the runs share along an axis has size 1 there, so it is never copied.
_fit_p = Primitive("jaxstab_kernel")


def _runs(arguments: Sequence[Any], rank: int) -> tuple[int, ...]:
    return jax.lax.broadcast_shapes(*(x.shape[:rank] for x in arguments))


def _by_scan(*arguments: Array, kernel: Kernel, rank: int) -> Array:
    if not rank:
        return kernel.loop.scan(*arguments)
    (size,) = _runs(arguments, 1)
    axes = [0 if x.shape[0] == size else None for x in arguments]
    arguments = tuple(x if axis == 0 else x[0] for x, axis in zip(arguments, axes, strict=True))
    return jax.vmap(functools.partial(_by_scan, kernel=kernel, rank=rank - 1), axes)(*arguments)


def _by_kernel(*arguments: Array, kernel: Kernel, rank: int) -> Array:
    """Launch the kernel, with a table that tells each run where its arguments and records lie.

    The table starts with the number of runs and the number of batch axes. For each axis it then has
    the size, and the stride of each argument and of the records. A stride counts whole per-run
    arrays, and is 0 for an argument that is shared along the axis.
    """
    fit, runs = kernel.loop.fit, _runs(arguments, rank)
    result = jax.ShapeDtypeStruct((*runs, fit.records, fit.width), jnp.float32)
    if not math.prod(runs):
        return jnp.zeros_like(result)
    constants = (jnp.expand_dims(x, range(rank)) for x in kernel.loop.constants)
    words: list[Any] = [word for x in (*arguments, *constants) for word in _words(x)]
    axes = [
        [size, *(math.prod(x.shape[k + 1 : rank]) * (x.shape[k] > 1) for x in (*words, result))]
        for k, size in enumerate(runs)
    ]
    # The first axis varies fastest. Consecutive runs share the most data, to keep it in cache.
    axes.sort(key=lambda axis: np.dot(np.sign(axis[1:-1]), [size for _, size in fit.arguments]))
    table = np.array([math.prod(runs), rank, *itertools.chain(*axes)], np.int32)
    return kernel.launch(result, math.prod(runs), [table, *words])


def _words(array: Array) -> Sequence[Array]:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jnp.unstack(jax.random.key_data(array), axis=-1)
    return [-array.astype(jnp.int32) if array.dtype == bool else array]


@_fit_p.def_abstract_eval
def _result(*avals: Any, kernel: Kernel, rank: int) -> Any:
    shape = *_runs(avals, rank), kernel.loop.fit.records, kernel.loop.fit.width
    if all(aval.sharding.mesh.empty for aval in avals):
        return jax.core.ShapedArray(shape, jnp.float32)

    # On a mesh, the records must be sharded as a sum over each run's arguments would be. Tracing
    # such a sum lets JAX work that type out.
    def alike(*arguments: Array) -> Array:
        words = (word.astype(jnp.float32) for x in arguments for word in _words(x))
        total = sum(x.sum(range(rank, x.ndim)) for x in words)
        return jnp.expand_dims(total, (-2, -1)) + jnp.zeros((1,) * rank + shape[-2:], jnp.float32)

    return jax.make_jaxpr(alike)(*avals).out_avals[0]


@_fit_p.def_impl
def _eagerly(*arguments: Array, **params: Any) -> Array:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_fit_p.bind, **params))(*arguments)


def _lowered(context: Any, *arguments: Any, kernel: Kernel, rank: int) -> Any:
    module = context.module_context
    here = (
        tuple(module.platforms) == (kernel.platform,) and not module.lowering_parameters.for_export
    )
    if kernel.required and not here:
        raise ValueError(
            f"backend='kernel' has compiled this run for this process's {kernel.platform} device, "
            "so it cannot be exported or run on another kind. Use backend='auto' or 'scan'."
        )
    # XLA can partition the scan's runs among devices, but not the kernel's, so a sharded result
    # takes the scan unless the kernel is required. `shard_map` can partition either.
    here &= kernel.required or not any(context.avals_out[0].sharding.spec)
    lower = mlir.lower_fun(_by_kernel if here else _by_scan, multiple_results=False)
    return lower(context, *arguments, kernel=kernel, rank=rank)


def _batch(
    _: Any, arguments: Any, axes: Any, *, kernel: Kernel, rank: int
) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return _fit_p.bind(*arguments, kernel=kernel, rank=rank), None
    pairs = zip(arguments, axes, strict=True)
    stacked = (jnp.expand_dims(x, 0) if k is None else jnp.moveaxis(x, k, 0) for x, k in pairs)
    return _fit_p.bind(*stacked, kernel=kernel, rank=rank + 1), 0


def _differentiated(primals: Any, tangents: Any, **params: Any) -> tuple[Array, Array]:
    moving = {n: x for n, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def scan(some: dict[int, Array]) -> Array:
        return _by_scan(*(some.get(n, x) for n, x in enumerate(primals)), **params)

    return jax.jvp(scan, [{n: primals[n] for n in moving}], [moving])


mlir.register_lowering(_fit_p, _lowered)
batching.fancy_primitive_batchers[_fit_p] = _batch
ad.primitive_jvps[_fit_p] = _differentiated
