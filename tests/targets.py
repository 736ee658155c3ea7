"""The kernel's targets on this machine: a GPU, or else the CPU and the CUDA emulator."""

import jax
import pytest

from jaxstab.codegen import cpu_compiler
from jaxstab.codegen.call import Kernel
from jaxstab.codegen.cpu import CPUWriter
from jaxstab.engine.backends import kernel as backend

HAS_GPU = jax.default_backend() == "gpu"
cpu_only = pytest.mark.skipif(HAS_GPU, reason="It tests what happens on a CPU.")


def compile_for_cpu(loop, width=None):
    """For this processor, or as for one with shorter vectors and 16 registers."""
    writer = CPUWriter(loop.fit, width, 16) if width else cpu_compiler.writer(loop.fit)
    return Kernel(loop, "cpu", cpu_compiler.build(writer.text), required=True)


def compile_for_gpu(loop):
    return backend._for_gpu(loop, jax.devices()[0])
