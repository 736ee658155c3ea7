"""Compile two sweeps for an H100, without a GPU: python -m benchmarks.gpu_compiler

It needs the `cuda` extra. XLA's own GPU compiler shows what it accepts, how long a user would wait
for it, and how many kernels a sweep launches. Nothing runs.
"""

import argparse
import functools
import itertools
import os
import re
from typing import Any
from unittest import mock

import jax
import optax
from jax.experimental import topologies

import jaxstab as js
from benchmarks import harness
from jaxstab.engine.backends.choice import kernel as kernel_backend
from jaxstab.sweeps import plan, program

# NVIDIA's figures for the H100 SXM, in the form in which XLA describes a card.
_H100 = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3350 * 10**9,
    **{f"block_dim_limit_{x}": n for x, n in {"x": 2**31 - 1, "y": 65535, "z": 65535}.items()},
    **{f"thread_dim_limit_{x}": n for x, n in {"x": 1024, "y": 1024, "z": 64}.items()},
    "cuda_compute_capability": "{ major: 9 }",
}
SWEEPS = {
    "the default sweep": (
        js.FittedSARSA(),
        {"target_period": [1, 10, 100, 1000], "undersampling": [1, 0.3, 0.1, 0.03]},
    ),
    "a 32-32 network": (js.TD(1e-3, 100, batch_size=32, optimizer=optax.adam, value=js.MLP()), {}),
}


@functools.cache
def compiled(name: str, backend: str) -> tuple[int, int, float]:
    """A sweep's launches, its distinct kernels, and the GB that it needs."""
    fields = " ".join(f"{key}: {value}" for key, value in _H100.items())
    card = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "H100"'
    card += " dnn_version_info { major: 9 minor: 10 }"
    (device,) = topologies.get_topology_desc(
        "", "cuda", target_config=card, topology="1x1x1"
    ).devices
    rule, over = SWEEPS[name]

    def sweep(root: Any) -> Any:
        parts = js.Stability(), rule, js.BoyanChain()
        return js.sweep_arrays(*parts, root_seed=root, over=over, mapping="vmap", backend=backend)

    # `sweep` tells the program its device in this way. The kernel's trial would need a real one.
    mock.patch.object(program, "Tuning", functools.partial(program.Tuning, device=device)).start()
    mock.patch.object(kernel_backend.trial, "check").start()
    place = jax.sharding.NamedSharding(jax.sharding.Mesh([device], "seed"), jax.P())
    root = jax.ShapeDtypeStruct((), "uint32", sharding=place)
    executable = jax.jit(sweep).lower(root).compile(plan.compiler.options("gpu"))
    text = executable.as_text()
    return (
        launches(text),
        launches(text, once=True),
        executable.memory_analysis().temp_size_in_bytes / 1e9,
    )


def launches(module: str, *, once: bool = False) -> int:
    """The kernels that an optimized HLO module starts, if each branch takes its cheapest side."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", module, re.M | re.S))

    def count(name: str) -> int:
        total = 0
        for line in bodies[name].splitlines():
            if body := re.search(r" while\(.*body=%([\w.-]+)", line):
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                total += count(body[1]) * (1 if once or not trips else int(trips[1]))
            elif " conditional(" in line:
                sides = re.findall(
                    r"%([\w.-]+)", line.partition("_computation")[2].partition("metadata")[0]
                )
                total += (sum if once else min)(map(count, sides))
            elif called := re.search(r" call\(.*to_apply=%([\w.-]+)", line):
                total += count(called[1])
            else:
                total += bool(re.search(r" (fusion|custom-call|copy|sort)\(", line))
        return total

    return count(re.search(r"^ENTRY %(\S+)", module, re.M)[1])


def main() -> None:
    """Print a row for each sweep and back end."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="REVISION", help="compile that commit's sweeps too")
    against = parser.parse_args().against
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
    harness.print_machine()

    def rows() -> Any:
        for name, backend in itertools.product(SWEEPS, ("kernel", "scan")):
            jobs = {"jaxstab": (compiled, name, backend)}
            for version, timing in harness.race(jobs, 1, against).items():
                yield name, backend, version, timing.cold, *timing.result

    header = "sweep", "back end", "version", "tracing and compiling, s", "launches", "kernels", "GB"
    harness.print_table(header, rows())


if __name__ == "__main__":
    main()
