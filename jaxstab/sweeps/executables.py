"""Compiled programs of built-in parts, which a later process loads without tracing anything.

JAX's own cache is keyed by the lowered program, so it saves only the compilation. This one is keyed
by the settings, the libraries and jaxstab's source files. That misses code that a process patches
in memory, so only the command line uses it.
"""

import contextlib
import os
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable

from jaxstab.engine.backends import kernel
from jaxstab.numerics import cache
from jaxstab.numerics.description import code_in, describe
from jaxstab.numerics.programs import LAPACK, calls_host, operations
from jaxstab.sweeps.trace import hash_libraries

enabled = False


def get_name(parts: Any, arguments: Any, options: Any, devices: list[Any]) -> str | None:
    """The name under which the program is cached, or None if it is not."""
    if not enabled or len(devices) > 1 or devices[0].platform != "cpu":
        return None
    if code_in(settings := describe(parts)):
        return None
    types = jax.tree.structure(arguments), [*map(jax.typeof, jax.tree.leaves(arguments))]
    files = sorted(Path(__file__).parents[1].rglob("*.*[yh]"))
    source = [(x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in files]
    return "sweep_" + _hash_with_setup(settings, types, options, source)


def _hash_with_setup(*items: Any) -> str:
    setup = jax.config.values, jax.enable_x64.value, os.environ.get("XLA_FLAGS")
    texts = (re.sub(r" at 0x\w+", "", repr(x)) for x in (*items, setup))
    return cache.digest(*texts, hash_libraries(), kernel.describe_compiler())


def compile_and_save(name: str, design: Any, traced: Any, options: Any, device: Any) -> Any:
    """Compile a traced program, and store it and the `design` of its chunks under `name`.

    The code is in a file of its own, which settings that give the same program share.
    """
    lowered = traced.lower()
    if calls_host(traced.jaxpr):  # A callback is an address in this process.
        return lowered.compile(options)
    code_name = "program_" + _hash_with_setup(lowered.as_text(), options)
    calls_lapack = any(x.primitive.name in LAPACK for x in operations(traced.jaxpr))
    entry = design, code_name, kernel.find_sources(traced.jaxpr), calls_lapack
    cache.write(name, pickle.dumps(entry))
    if compiled := _load_code(code_name, lowered.in_tree, device):
        return compiled
    with _record_events() as events:
        compiled = lowered.compile(options)
    # A program that JAX took from one of its own caches is serialized without its machine code.
    if "backend_compile_duration" in events and "cache_retrieval_time_sec" not in events:
        with contextlib.suppress(ValueError, NotImplementedError, pickle.PicklingError):
            code, _, out_tree = serialize_executable.serialize(compiled)
            cache.write(code_name, pickle.dumps((code, out_tree)))
    return compiled


def load(name: str, arguments: Any, device: Any) -> tuple[Any, Any] | None:
    """The design and the compiled program that were saved under `name`, or None."""
    if (stored := cache.read(name)) is None:
        return None
    design, code_name, sources, calls_lapack = pickle.loads(stored)
    kernel.register_sources(sources)
    if calls_lapack:  # JAX loads LAPACK when it first lowers a call to it.
        jax.jit(jnp.linalg.eigh).lower(jax.ShapeDtypeStruct((2, 2), jnp.float32))
    compiled = _load_code(code_name, jax.tree.structure((arguments, {})), device)
    return compiled and (design, compiled)


def _load_code(name: str, in_tree: Any, device: Any) -> Any:
    if (stored := cache.read(name)) is None:
        return None
    code, out_tree = pickle.loads(stored)
    return serialize_executable.deserialize_and_load(
        code, in_tree, out_tree, device.client, [device]
    )


@contextlib.contextmanager
def _record_events() -> Iterator[list[str]]:
    """Collect the names of the events that JAX times within the block."""
    events: list[str] = []

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        events.append(event.rpartition("/")[2])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
