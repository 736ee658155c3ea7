"""From a run's graph to a call that XLA can make on an NVIDIA GPU, through NVRTC."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxstab.codegen.cuda import CUDAWriter
from jaxstab.codegen.graph import UnsupportedError
from jaxstab.codegen.source import FitGraph, Launch
from jaxstab.numerics import cache
from jaxstab.numerics.context import get_cuda_architecture

# Division and square roots are approximate, to 2 ulp, which is faster.
_OPTIONS = "--std=c++17", "--prec-div=false", "--prec-sqrt=false", "-w"
# The shared memory that every GPU allows a block.
_MIN_SHARED_BYTES = 48 * 1024


def build(fit: FitGraph, device: Any) -> Launch:
    """Compile a run for this GPU, and return the function that calls it from a JAX program.

    The code is embedded in XLA's program as PTX, through an undocumented custom-call target.
    """
    if (architecture := get_cuda_architecture(device)) is None:
        raise UnsupportedError(f"there is no kernel for a {device.device_kind}")
    _check_driver()
    writer = CUDAWriter(fit, getattr(device, "shared_memory_per_block_optin", _MIN_SHARED_BYTES))
    ptx = compile_ptx(writer.text, f"compute_{_choose_architecture(architecture)}")
    code = "".join(f"\\{byte:02X}" for byte in ptx)

    def launch(result: jax.ShapeDtypeStruct, runs: int, arguments: Sequence[Any]) -> Any:
        config = (
            f'{{name = "fit", kernel_type = "ptx", kernel_data = "{code}", '
            f"grid_x = {-(-runs // writer.together)}, grid_y = 1, grid_z = 1, "
            f"block_x = {writer.lanes * writer.together}, block_y = 1, block_z = 1, "
            f"shared_mem_bytes = {writer.shared_bytes}, output_indices = [{len(arguments)}]}}"
        )
        options: Any = {"custom_call_api_version": 1, "legacy_backend_config": config}
        return jax.ffi.ffi_call("__gpu$xla.gpu.ptx", result, **options)(*arguments)

    return launch


def compile_ptx(source: str, target: str) -> bytes:
    """Compile the source to PTX. For a `target` such as "sm_90" NVRTC also assembles it."""
    nvrtc, options = _load_nvrtc(), [*_OPTIONS, f"--gpu-architecture={target}"]

    def read_text(get_size: Any, get_text: Any, program: Any) -> bytes:
        buffer = bytearray(get_size(program)[1])
        get_text(program, buffer)
        return bytes(buffer).rstrip(b"\0")

    def compile() -> bytes:
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"fit.cu", 0, [], [])
        try:
            if nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])[0]:
                log = read_text(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
                raise UnsupportedError(
                    f"NVRTC failed ({log.decode(errors='replace')[:200].strip()})"
                )
            return read_text(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return cache.cached(cache.digest(source, *options, str(nvrtc.nvrtcVersion()[1:])), compile)


def _choose_architecture(card: int) -> int:
    """The newest architecture that NVRTC knows and the `card` can run. PTX runs on later cards."""
    known = _load_nvrtc().nvrtcGetSupportedArchs()[1]
    if card < min(known):
        raise UnsupportedError(
            f"this NVRTC cannot compile for sm_{card}: "
            "pip install 'cuda-bindings==12.*' 'cuda-toolkit[nvrtc]==12.*'"
        )
    return max(x for x in known if x <= card)


def _check_driver() -> None:
    """Raise if NVRTC is newer than the driver, which would then reject its PTX."""
    nvrtc_version, driver_version = _load_nvrtc().nvrtcVersion()[1:], _get_driver_version()
    if driver_version is not None and nvrtc_version > driver_version:
        (major, minor), installed = driver_version, ".".join(map(str, nvrtc_version))
        raise UnsupportedError(
            f"the driver is for CUDA {major}.{minor} and cannot load the PTX of NVRTC {installed}: "
            f"update the driver, or pip install 'cuda-bindings=={major}.*' "
            f"'cuda-toolkit[nvrtc]=={major}.{minor}.*'"
        )


def _get_driver_version() -> tuple[int, int] | None:
    """The CUDA version of the driver; None without a driver, as when compiling ahead of time."""
    from cuda.bindings import driver

    try:
        version = driver.cuDriverGetVersion()[1]
    except RuntimeError:
        return None
    return version // 1000, version % 1000 // 10


@functools.cache
def _load_nvrtc() -> Any:
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc

        # JAX's plugin loads NVRTC without this library, which NVRTC then cannot find.
        directory = Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path or "").parent
        for library in directory.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(library))
    except (ImportError, OSError, RuntimeError) as error:
        raise UnsupportedError("NVRTC was not found: install jaxstab's `cuda` extra") from error
    return nvrtc
