"""Options for XLA's compiler."""

from typing import Any

import jax


def options(platform: str, *, light: bool = False) -> dict[str, Any]:
    """The compiler options for this platform.

    A CPU uses full AVX-512 registers if it has them. `light` lowers LLVM to optimization level 1,
    which compiles faster. That does not slow the back ends that run in lanes, but can slow a
    network.

    A GPU sends matrix products to the vendor's library, instead of compiling a kernel for each.
    It does no autotuning, which compiles several candidates for a kernel and so doubles the time.
    """
    if platform == "gpu":
        return {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
    if platform != "cpu":
        return {}
    chosen: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if light and not jax.config.read("jax_disable_most_optimizations"):
        chosen["xla_backend_optimization_level"] = 1
    return chosen
