"""States that are arrays of bytes, such as images, which as floats would be eight times as large.

The conventions are resolved on a short fingerprint of each state, and the bytes are restored after.
"""

import dataclasses

import numpy as np

from jaxstab.log_io.parser_state import ParserState

_ROW = "\0row"
_FINGERPRINT_SIZE, _BATCH_BYTES = 16, 2**19


def replace_by_fingerprints(parser: ParserState) -> dict[str, np.ndarray]:
    """Replace byte states by random projections, and return the original columns by name."""
    names = [name for role in ("state", "next_state") for name in parser.roles.get(role, [])]
    frames = {name: parser.source.columns[name] for name in names}
    if len(parser.roles.get("state", [])) != 1 or not len(parser.source):
        return {}
    if not all(x.ndim > 1 and x.dtype == np.uint8 for x in frames.values()):
        return {}
    if len(shapes := {x.shape[1:] for x in frames.values()}) > 1:
        return {}
    if (size := int(np.prod(*shapes))) > _FINGERPRINT_SIZE:
        # Whole weights make the sums exact, so that equal states have equal fingerprints.
        weights = np.random.default_rng(0).integers(-9, 10, (size, _FINGERPRINT_SIZE)).astype(float)
        for name, array in frames.items():
            batches = np.array_split(array, min(len(array), 1 + array.size // _BATCH_BYTES))
            parser.replace_column(name, np.vstack([x.reshape(-1, size) @ weights for x in batches]))
    parser.replace_column(_ROW, np.arange(len(parser.source)))
    return frames


def restore_frames(parser: ParserState, frames: dict[str, np.ndarray]) -> np.ndarray:
    """Put the original columns back, and return the states as flat arrays of bytes."""
    columns = dict(parser.source.columns)
    rows = columns.pop(_ROW)
    in_order = np.array_equal(rows, np.arange(len(next(iter(frames.values())))))
    columns |= {name: x if in_order else x[rows] for name, x in frames.items()}
    parser.source = dataclasses.replace(parser.source, columns=columns)
    parts = [columns[name].reshape(len(rows), -1) for name in frames]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
