"""A fresh trace of one run, which identifies user-defined code by what it computes."""

import functools
import importlib.metadata
import platform
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxstab.numerics.context import Tuning, trace_cache_key, tuned
from jaxstab.numerics.description import digest
from jaxstab.numerics.version import __version__
from jaxstab.studies.study import Arrays
from jaxstab.sweeps.dataflow import array_digest, is_opaque, program_digest
from jaxstab.sweeps.devices import as_arrays
from jaxstab.sweeps.grid import Variant, checked_values, full_name
from jaxstab.sweeps.probes import digest_networks
from jaxstab.sweeps.program import as_argument, run_one

# Another version of one of these may trace the same code to another program.
_LIBRARIES = ("jax", "jaxlib", "numpy", "scipy", "optax", "flax", "equinox")
_run_one = jax.jit(run_one, static_argnums=0)


class TracedRun:
    """The traced program of one seed at one grid point, with the scan as its back end.

    `code_paths` are the settings that hold user-defined code. If only networks do, the run is
    traced only when it is needed, and again only after an edit.
    """

    def __init__(self, variant: Variant, root_seed: int, code_paths: Sequence[str] = ()) -> None:
        self.variant = variant
        self._values = [checked_values(variant.parts, axis) for axis in variant.axes]
        self._fixed = as_arrays((tuple(map(as_argument, variant.parts)), np.uint32(root_seed)))
        self._networks = digest_networks(variant.parts, code_paths) if code_paths else None

    @functools.cached_property
    def _traced(self) -> Any:
        fields = tuple(axis.field for axis in self.variant.axes)
        # A unique key bypasses JAX's trace caches, which may hold code from before an edit.
        # Warnings are silenced because the sweep repeats them when it traces its chunks.
        with (
            trace_cache_key(self._networks or object()),
            tuned(Tuning(backend="scan")),
            warnings.catch_warnings(action="ignore"),
        ):
            return _run_one.trace(fields, *self._get_arguments((0,) * len(fields), 0))

    @functools.cached_property
    def _jaxpr(self) -> Any:
        return self._traced.lojax.jaxpr

    @functools.cached_property
    def _function(self) -> Any:
        return jax.jit(jaxpr_as_fun(self._jaxpr))

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each result, by name, in the order of the program's outputs."""
        return {name: x.shape for name, x in sorted(self._traced.out_info.items())}

    def _get_arguments(self, point: tuple[int, ...], seed: int) -> tuple[Any, ...]:
        values = [x[index] for x, index in zip(self._values, point, strict=True)]
        return *self._fixed, *as_arrays((values, np.int32(seed)))

    def compute_run(self, point: tuple[int, ...], seed: int) -> Arrays:
        """Return the results of one seed at the grid point with these indices."""
        outputs = self._function(*jax.tree.leaves(self._get_arguments(point, seed)))
        return dict(zip(self.shapes, map(np.asarray, outputs), strict=True))

    @functools.cached_property
    def cache_key(self) -> str:
        """A digest of the program, which the sweep adds to the keys of JAX's trace caches.

        It leaves out the values of the inputs, so new values reuse a compiled program.
        """
        if self._networks:
            return self._networks
        inputs = [str(index) for index in range(len(self._jaxpr.invars))]
        return program_digest(self._jaxpr, inputs, list(self.shapes))

    @functools.cached_property
    def digests(self) -> dict[str, Any]:
        """The two digests that an output directory stores to identify the code of its runs.

        `program` covers the traced program and its fixed inputs. `libraries` covers library
        versions and the processor, and is None for an opaque program. If `libraries` is unchanged
        and `program` is not, the code has changed.
        """
        inputs = [array_digest(leaf) for leaf in jax.tree.leaves(self._fixed)]
        inputs += [*(full_name(axis.field) for axis in self.variant.axes), "seed"]
        return {
            "program": program_digest(self._jaxpr, inputs, list(self.shapes)),
            "libraries": None if is_opaque(self._jaxpr) else hash_libraries(),
        }


@functools.cache
def hash_libraries() -> str:
    """Return a digest of the libraries' versions and of the kind of processor.

    The processor counts because it affects the last bits of a program's constants.
    """
    versions = [
        x.version for name in _LIBRARIES for x in importlib.metadata.distributions(name=name)
    ]
    machine = platform.machine(), np.show_config("dicts"), jax.devices()[0].device_kind
    return digest([__version__, versions, machine])[:16]
