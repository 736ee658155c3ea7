"""Compiled code in the user's cache directory, named by a digest of everything that affects it."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from jaxstab.numerics.files import get_cache_directory


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """The code stored under `name`, or else `build()`, which is stored if that is possible."""
    if (code := read(name)) is None:
        write(name, code := build())
    return code


def read(name: str) -> bytes | None:
    """The code stored under `name`. A file starts with a checksum, so a damaged one gives None."""
    with contextlib.suppress(OSError, RuntimeError):
        stored = (get_cache_directory("kernels") / name).read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def write(name: str, code: bytes) -> None:
    """Store the code if that is possible. The write is atomic, so processes can write at once."""
    with contextlib.suppress(OSError, RuntimeError):
        directory = get_cache_directory("kernels")
        with tempfile.TemporaryDirectory(dir=directory) as private:
            Path(private, name).write_bytes(hashlib.sha256(code).digest() + code)
            os.replace(Path(private, name), directory / name)


def digest(*texts: str) -> str:
    """A hash of these texts, for use as a file name."""
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:32]
