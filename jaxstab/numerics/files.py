"""Atomic writes, and where jaxstab keeps what it has compiled."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

PARTIAL = ".partial"


def write_atomically(
    path: Path, write: Callable[[Path], Any], *, keep_suffix: bool = False
) -> None:
    """Have `write` fill a temporary file, which then replaces `path`.

    `keep_suffix` is for a writer that takes the format from the name. Without it, no pattern for
    finished files matches the temporary one.
    """
    if path.exists() and not path.is_file():  # Such as /dev/stdout.
        write(path)
        return
    path = path.resolve() if path.is_symlink() else path
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}{path.suffix * keep_suffix}")
    try:
        write(partial)
        with partial.open("rb+") as stream:
            os.fsync(stream.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(
            f"Could not write {path} ({error.strerror or error}). What was saved before is whole: "
            "fix the cause, and run the same command again."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def get_cache_directory(name: str = "") -> Path:
    """Create and return a cache directory. Raise OSError or RuntimeError on failure."""
    home = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    cache = Path(home or Path.home() / ".cache", "jaxstab")
    for directory in cache, cache / name:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return cache / name
