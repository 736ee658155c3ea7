"""A grid and a batch of seeds as one JAX program."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, ArrayLike

from jaxstab.algorithms.protocol import Algorithm
from jaxstab.engine.backends.choice import backend_name
from jaxstab.numerics import checks, keys
from jaxstab.numerics.context import Tuning, tuned
from jaxstab.problems.protocols import Problem
from jaxstab.studies.study import Results, Study
from jaxstab.sweeps.grid import Field, Parts, assign, checked_values, make_axes, variants

SeedMapping = Literal["auto", "vmap", "map"]
# The seed that pads a batch to the size for which the program was compiled.
NO_SEED = -1


def sweep_arrays(
    study: Study,
    algorithm: Algorithm,
    problem: Problem,
    *,
    seeds: int = 500,
    root_seed: ArrayLike = 0,
    over: Mapping[str, Iterable[Any]] | None = None,
    mapping: SeedMapping = "auto",
    backend: str = "auto",
) -> Results:
    """`sweep` as a pure function, for use inside your own `jit`, `vmap` or `grad`.

    It returns a dict of arrays whose axes are those of `over`, then the seeds, then any that the
    study adds. `over` may hold traced values, but may name only fields that set no shape. This
    function does not chunk, shard or start threads, so on a CPU its seeds run one after another.

    >>> import jaxstab as js
    >>> def gaps(step_sizes):
    ...     parts = js.Stability(), js.FittedSARSA(num_updates=200), js.BoyanChain(degree=1)
    ...     return js.sweep_arrays(*parts, seeds=3, over={"step_size": step_sizes})
    >>> jax.jit(gaps)(jnp.array([0.01, 0.1]))["parameter_gap"].shape
    (2, 3, 2)
    """
    parts: Parts = study, algorithm, problem
    axes = make_axes(parts, over)
    for axis in axes:
        if not axis.traced:
            raise ValueError(
                f"{axis.name!r} sets a shape or picks code, so it cannot vary within one program: "
                "use sweep, or call sweep_arrays for each value."
            )
    checks.choice("mapping", mapping, ("auto", "vmap", "map"))
    parts = variants(parts, axes)[0].parts

    def run(sequential: bool) -> Results:
        return run_grid(
            tuple(axis.field for axis in axes),
            Tuning(sequential, together=not sequential, backend=backend_name(backend)),
            checks.wide_ints_as_floats(parts),
            [jnp.asarray(checks.wide_ints_as_floats(checked_values(parts, axis))) for axis in axes],
            check_root_seed(root_seed),
            jnp.arange(checks.integer("seeds", seeds), dtype=jnp.int32),
        )

    if mapping == "auto":
        return jax.lax.platform_dependent(cpu=lambda: run(True), default=lambda: run(False))
    return run(mapping == "map")


def check_root_seed(root_seed: ArrayLike) -> Any:
    """Return the seed, or raise if it is not a uint32: JAX would silently wrap it around."""
    return checks.integer("root_seed", root_seed, 0, 2**32 - 1)


def run_grid(
    fields: Sequence[Field],
    tuning: Tuning,
    parts: Parts,
    values: Sequence[Array],
    root_seed: Array,
    seeds: Array,
) -> Results:
    """Run every seed at every grid point. Results have the grid's axes first, then the seeds.

    Each axis has a separate `vmap`, so whatever does not depend on an axis is computed once for all
    of its values: a seed's data for every target period, its held-out set for the whole grid.
    """

    def point(*settings: Array) -> Results:
        one = jax.jit(_of_seed(assign(parts, fields, settings), root_seed))
        return _in_turn(one, seeds) if tuning.sequential else jax.vmap(one)(seeds)

    # The problem's axes are outermost, so that the runs on one dataset are contiguous in memory.
    run, nest = point, sorted(range(len(fields)), key=lambda axis: -fields[axis][0])
    for axis in reversed(nest):
        run = jax.vmap(run, tuple(0 if other == axis else None for other in range(len(fields))))
    with tuned(tuning):
        return jax.tree.map(lambda x: jnp.moveaxis(x, range(len(nest)), nest), run(*values))


def run_one(
    fields: Sequence[Field], parts: Parts, root_seed: Array, values: Sequence[Array], seed: Array
) -> Results:
    """Run one seed at one grid point. Each of `parts` must have gone through `as_argument`."""
    results = _of_seed(assign(_unwrapped(parts), fields, values), root_seed)(seed)
    return {name: _storable(jnp.asarray(x)) for name, x in results.items()}


def _of_seed(parts: Parts, root_seed: Array) -> Callable[[Array], Results]:
    study, algorithm, problem = parts
    experiment = study.experiment(algorithm, problem)
    return lambda seed: experiment(keys.seed_key(root_seed, seed))


def _in_turn(one: Callable[[Array], Results], seeds: Array) -> Results:
    """Run the seeds one at a time, so that each one's data stay in cache. Padding is skipped."""
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, seeds[0]))
    return jax.lax.map(
        lambda seed: jax.lax.cond(seed == NO_SEED, lambda _: blank, one, seed), seeds
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def run_chunk(
    fields: Sequence[Field],
    tuning: Tuning,
    mesh: Mesh,
    parts: Parts,
    values: Any,
    root: Array,
    seeds: Array,
) -> Results:
    """`run_grid` with the seeds sharded over a mesh, for parts that went through `as_argument`."""

    def local(parts: Parts, *rest: Any) -> Results:
        return jax.tree.map(_storable, run_grid(fields, tuning, _unwrapped(parts), *rest))

    if mesh.size == 1:
        return local(parts, values, root, seeds)
    whole, names = PartitionSpec(), mesh.axis_names
    return jax.shard_map(
        local,
        mesh=mesh,
        in_specs=(whole, whole, whole, PartitionSpec(names)),
        out_specs=PartitionSpec(*[None] * len(fields), names),
        check_vma=False,
    )(parts, values, root, seeds)


def _storable(x: Array) -> Array:
    """Widen narrow floats to float32: NumPy has no bfloat16, and netCDF no float under 32 bits."""
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if narrow else x


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Opaque:
    """A static wrapper for a user's object that is not a pytree.

    Wrappers compare by identity, so each sweep compiles again: the object may have been mutated.
    """

    value: Any


def as_argument(part: Any) -> Any:
    """Return a part in a form that `jit` accepts, by wrapping it if it is not a pytree."""
    return _Opaque(part) if jax.tree_util.all_leaves([part]) else part


def _unwrapped(parts: Parts) -> Parts:
    return tuple(part.value if isinstance(part, _Opaque) else part for part in parts)
