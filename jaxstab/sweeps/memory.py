"""How much memory a device has, and how much a program needs."""

import collections
from typing import Any

import jax

from jaxstab.numerics.memory import ASSUMED_BYTES, host_bytes, nbytes
from jaxstab.numerics.programs import inner_programs


def device_bytes(device: Any) -> int:
    """The memory that JAX may use on a device. CPU devices share the machine's."""
    if device.platform == "cpu":
        return host_bytes() // jax.local_device_count(backend="cpu")
    return (device.memory_stats() or {}).get("bytes_limit", ASSUMED_BYTES)


def peak_bytes(jaxpr: Any) -> int:
    """Estimate a program's peak memory beyond its inputs, as if no operation were fused.

    This needs no compilation, so a chunk that is too large costs only a trace.
    """
    last_use = {id(v): index for index, eqn in enumerate(jaxpr.eqns) for v in eqn.invars}
    last_use |= {id(v): len(jaxpr.eqns) for v in jaxpr.outvars}
    freed: collections.Counter[int] = collections.Counter()
    live = peak = 0
    for index, eqn in enumerate(jaxpr.eqns):
        made = 0
        for variable in eqn.outvars:
            size = nbytes(variable.aval)
            made += size
            freed[last_use.get(id(variable), index)] += size
        peak = max(peak, live + max([made, *map(peak_bytes, inner_programs(eqn.params.values()))]))
        live += made - freed.pop(index, 0)
    return peak
