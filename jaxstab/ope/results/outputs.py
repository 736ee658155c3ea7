"""Check that no output file would overwrite an input or another output, even through a link."""

import os
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

# The files that make up a log in a directory.
_PARTS = (".parquet", ".pq", ".arrow", ".json", ".jsonl", ".ndjson", ".hdf5")


def check(outputs: Mapping[str, Path | None], inputs: Iterable[tuple[str, Any]]) -> None:
    """Raise if an output cannot be written, or would overwrite an input or another output.

    Each path comes with the name of its flag or argument, for the error message.
    """
    taken, directories = {}, {}
    for name, given in ((name, Path(x).expanduser()) for name, x in inputs if x):
        taken[_identity(given)] = f"the {name} itself"
        if given.is_dir():
            directories[_identity(given)] = name
            parts = (x for x in given.rglob("*") if x.suffix.lower() in _PARTS)
            taken |= dict.fromkeys(map(_identity, parts), f"a part of the {name}")
    for flag, path in ((flag, x.expanduser()) for flag, x in outputs.items() if x is not None):
        if not path.parent.is_dir():
            raise ValueError(f"{flag} names a directory that does not exist: {path.parent}.")
        if path.is_dir():
            raise ValueError(f"{flag} must name a file, and {path} is a directory.")
        if (identity := _identity(path)) in taken:
            raise ValueError(f"{flag} names {taken[identity]}, which it would overwrite.")
        inside = [
            directories[x] for x in map(_identity, path.resolve().parents) if x in directories
        ]
        if inside and path.suffix.lower() in _PARTS:
            raise ValueError(f"{flag} names a file that would become a part of the {inside[0]}.")
        taken[identity] = f"the file of {flag}"


def _identity(path: Path) -> Hashable:
    """Return a key that is equal for all paths to one file, links included."""
    if path.exists() and (found := path.stat()).st_ino:
        return found.st_dev, found.st_ino
    # The file system may ignore case, and a file that does not exist yet cannot show that.
    return os.path.realpath(path).casefold()
