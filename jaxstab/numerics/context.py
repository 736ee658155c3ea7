"""Compilation settings of the sweep that is being traced, passed through JAX's context."""

import dataclasses
import re
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Tuning:
    """How to compile a sweep. Outside a sweep, `current()` gives these defaults.

    Attributes:
        sequential: Seeds run one after another, as suits a CPU.
        together: Seeds run as one `vmap` batch, on the accelerator's code path even on a CPU.
        unroll: How many updates are unrolled into each iteration of the scan.
        block_size: How many SARSA updates are made by one triangular solve; None for no blocks.
        backend: The name of the back end that is to make a rule's updates, or "auto".
        device: One of the devices that will run the program; None for JAX's default.
    """

    sequential: bool = False
    together: bool = False
    unroll: int = 1
    block_size: int | None = None
    backend: str = "auto"
    device: Any = None


# `with tuned(Tuning(...))` traces with that tuning, which is part of every `jit`'s cache key.
tuned = jax.make_user_context(Tuning())
# JAX caches traces by function identity, so it reuses one even after a helper or a global changes.
# Under `with trace_cache_key(x)` it reuses only the traces that were made under an equal `x`.
trace_cache_key = jax.make_user_context(None)


def current() -> Tuning:
    """The tuning of the sweep that is being traced."""
    return tuned.value


def get_cuda_architecture(device: Any) -> int | None:
    """An NVIDIA GPU's compute capability, as 90 for sm_90; None for any other device."""
    capability = str(getattr(device, "compute_capability", ""))
    return int(capability.replace(".", "")) if re.fullmatch(r"\d+\.\d+", capability) else None


def default_devices() -> list[Any]:
    """All of JAX's devices, or those that `jax.default_device` selects."""
    chosen = jax.default_device.value
    if chosen is None:
        return jax.devices()
    return jax.devices(chosen) if isinstance(chosen, str) else [chosen]
