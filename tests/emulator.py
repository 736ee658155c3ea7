"""The CUDA target's source on a CPU, with its threads, barriers and shuffles."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np

from jaxstab.codegen.call import Kernel
from jaxstab.codegen.cuda import CUDAWriter

H100_SHARED_BYTES = 232_448


def emulated(loop, device=None, *, edit=lambda text: text):
    """The kernel of a loop. It runs in both orders of the threads, and gives NaN if they differ."""
    writer = CUDAWriter(loop.fit, H100_SHARED_BYTES)
    types = "int", *(type for type, _ in loop.fit.arguments), "float"
    call = ", ".join(f"({type}*)given[{n}]" for n, type in enumerate(types))
    source = f'#include "emulator.h"\n{edit(writer.text)}\nstatic void call() {{ fit({call}); }}'
    with tempfile.TemporaryDirectory() as folder:
        library, here = str(Path(folder, "fit.so")), str(Path(__file__).parent)
        command = ["c++", "-std=c++17", "-w", "-shared", "-fPIC", "-I", here, "-o", library]
        subprocess.run([*command, "-x", "c++", "-"], input=source.encode(), check=True)
        start = ctypes.CDLL(library).launch

    def launch(result, runs, arguments):
        def run(*inputs):
            outputs = [np.full(result.shape, np.nan, result.dtype) for _ in range(2)]
            sizes = -(-runs // writer.together), writer.lanes * writer.together, writer.shared_bytes
            for backward, output in enumerate(outputs):
                arrays = [*(np.array(x, order="C") for x in inputs), output]
                pointers = (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))
                assert start(pointers, *sizes, backward) == 0
            return outputs[0] if np.array_equal(*outputs, equal_nan=True) else outputs[0] * np.nan

        return jax.pure_callback(run, result, *arguments)

    return Kernel(loop, "cpu", launch, required=True)
