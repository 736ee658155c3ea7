"""From a run's graph to a call that XLA can make, through the C++ compiler on the path."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib

from jaxstab.codegen.cpu import CPUWriter
from jaxstab.codegen.graph import UnsupportedError
from jaxstab.codegen.source import FitGraph, Launch
from jaxstab.numerics import cache

_FLAGS = """-std=gnu++17 -march=native -ftree-vectorize -fno-fast-math -ffp-contract=fast
    -fno-math-errno -fno-trapping-math -fno-strict-aliasing -fwrapv -fno-exceptions -fPIC -w -x c++
"""
_SECONDS = 120

Command = tuple[str, ...]


def writer(fit: FitGraph) -> CPUWriter:
    """The writer for this machine's processor."""
    macros = _macros(_compiler())
    width = 16 if "__AVX512F__" in macros else 8 if "__AVX2__" in macros else 4
    registers = 32 if width == 16 or "__aarch64__" in macros else 16
    return CPUWriter(fit, width, registers)


def build(source: str) -> Launch:
    """Compile and load this source, and return the function that calls it from a JAX program."""
    quickly = jax.config.read("jax_disable_most_optimizations")
    target = _registered(_compiler(), source, "-O0" if quickly else "-O2")

    def launch(result: jax.ShapeDtypeStruct, runs: int, arguments: Sequence[Any]) -> Any:
        return jax.ffi.ffi_call(target, result)(*arguments)

    return launch


def describe_compiler() -> str:
    """Text that identifies the compiler and the processor. Raise if there is no compiler."""
    return _macros(_compiler())


def _compiler() -> Command:
    """The command in `CXX`, as in "ccache g++", or the first compiler on the path."""
    named = os.environ.get("CXX", "").split()
    for name in named[:1] or ("g++", "clang++", "c++"):
        if path := shutil.which(name):
            return path, *named[1:]
    raise UnsupportedError("no C++ compiler was found")


@functools.cache
def _macros(compiler: Command) -> str:
    """The compiler's predefined macros, which identify it and this processor's features."""
    return _run(compiler, ["-dM", "-E"], "")


@functools.cache
def _registered(compiler: Command, source: str, level: str) -> str:
    macros = _macros(compiler)
    name = "jaxstab_" + cache.digest(
        source, macros, _FLAGS, level, *compiler[1:], jaxlib.__version__
    )
    options = [level, "-shared", "-I", jax.ffi.include_dir()]
    options += ["-mprefer-vector-width=512"] if "__AVX512F__" in macros else []
    try:
        with tempfile.TemporaryDirectory() as directory:
            library = Path(directory, f"{name}.so")

            def compile() -> bytes:
                _run(compiler, [*options, "-o", str(library)], source)
                return library.read_bytes()

            library.write_bytes(cache.cached(name, compile))
            handler = _loaded.setdefault(name, ctypes.CDLL(str(library)).handler)
    except (OSError, AttributeError) as error:
        raise UnsupportedError(f"the compiled code could not be loaded ({error})") from error
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name


# The first handler loaded under each name, since XLA refuses to register a different one.
_loaded: dict[str, Any] = {}


def _run(compiler: Command, options: list[str], source: str) -> str:
    command = [*compiler, *_FLAGS.split(), *options, "-"]
    try:
        done = subprocess.run(
            command, input=source, capture_output=True, errors="replace", timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnsupportedError(f"the C++ compiler failed ({type(error).__name__})") from error
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        first = next((line for line in lines if "error" in line), lines[0])
        raise UnsupportedError(f"the C++ compiler failed ({first[:200]})")
    return done.stdout
