"""Everything that only the output directories of earlier releases need."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxstab.numerics.description import ACTING, CODE, SEQUENCE, SWEPT
from jaxstab.numerics.protocols import ROLES
from jaxstab.numerics.solution import Status
from jaxstab.studies.study import Arrays
from jaxstab.sweeps.grid import Variant, are_numbers, is_leaf

# The values of the entries that chunks of release 0.2 and earlier lack.
CHUNK_DEFAULTS: Mapping[str, Any] = {"backends": ["unrecorded"], "fallbacks": []}
# The fields that a default directory's name hashes even at their defaults, as it did in format 1.
ALWAYS_HASHED = {
    "Stability": "num_samples num_held_out record_every changed",
    "BellmanResidual": "num_samples",
    "PolicyIteration": "num_samples num_iterations reuse_samples lookahead_samples",
    "FittedSARSA": "step_size target_period num_updates radius projection decay count_by optimizer",
    "LSTD": "ridge",
    "BRM": "ridge",
    "BiasedBRM": "ridge",
    "BoyanChain": "action_values undersampling discount state_noise reward_noise degree features",
    "Baird": "action_values discount",
    "ChainWalk": "action_values num_states discount success features",
    "Garnet": "action_values num_states num_actions branching instance discount features",
    "Replacement": "action_values discount features",
}
# The start of a PNG's resolution chunk at 200 dots per inch, which is 7,874 per meter.
_200_DPI = b"pHYs" + (7874).to_bytes(4)


def upgrade_manifest(manifest: dict[str, Any], variants: Sequence[Variant]) -> dict[str, Any]:
    """Return the contents of a `configuration.json` with the `programs` list that format 1 lacks.

    Whether an axis was traced depends on the class that has its field. Format 1 does not say, so
    the classes are taken from the `variants` of the sweep that resumes the directory.
    """
    if manifest["format_version"] > 1:
        return manifest
    config = manifest["configuration"]
    fixed, traced = {}, {}
    for key in config["axes"]:
        *given, field = key.split(".")
        (role,) = (r for r in given or ROLES if config[r].get(field) == SWEPT)
        parts = (variant.parts[list(ROLES).index(role)] for variant in variants)
        owners = [part for part in parts if type(part).__name__ == config[role]["class"]]
        values = config["over"][key]
        numbers = are_numbers(0 if value == "inf" else value for value in values)
        if numbers and all(is_leaf(part, field) for part in owners[:1]):
            traced[f"{role}.{field}"] = values
        else:
            fixed[role, field] = values
    programs = []
    for point in itertools.product(*fixed.values()):
        settings = json.loads(json.dumps(config))
        del settings["over"], settings["axes"]
        for (role, field), value in zip(fixed, point, strict=True):
            settings[role][field] = value
        programs.append({"settings": settings, "axes": traced})
    return manifest | {"programs": programs}


def upgrade_description(stored: dict[str, Any], requested: dict[str, Any]) -> dict[str, Any]:
    """Return an object's stored description, completed from `requested` if it is older."""
    # Release 0.2 hashed rows of a user's class with that class's bytecode, so the digests differ.
    if CODE not in stored and requested.keys() == {"sha256", CODE}:
        return requested
    # Its runs depend on neither a log's ratios nor the order of its rows. Up to release 0.3, the
    # observation transform was not recorded.
    return {key: requested[key] for key in (SEQUENCE, ACTING) if key in requested} | stored


def find_missing_results(names: Iterable[str], stored: Arrays) -> set[str]:
    """Return those of `names` that a stored chunk lacks, and that would not be blank anyway."""
    missing = set(names) - stored.keys()
    if "status" in stored and not (stored["status"] == Status.DIVERGED).any():
        return missing - {"diverged_at", "bad_data"}
    return missing


def get_unhashed_keys(config: Mapping[str, Any]) -> set[str]:
    """Return the keys to omit from a default directory's name, to match older releases.

    Independent rows use neither a log's ratios nor its order.
    """
    return {ACTING} if "sampling" in config["study"] else {ACTING, SEQUENCE}


def read_bytecode_descriptions(directory: Path) -> dict[str, Any]:
    """Return, by name, the functions that release 0.2 described and hashed by their bytecode."""
    functions = {}

    def collect_function(entry: dict[str, Any]) -> dict[str, Any]:
        if entry.keys() == {"function", "code", "bound"}:
            functions[str(entry["function"])] = entry
        return entry

    with contextlib.suppress(OSError, ValueError):
        json.loads((directory / "configuration.json").read_bytes(), object_hook=collect_function)
    return functions


def is_format_1_figure(png: bytes, directory: Path) -> bool:
    """Whether jaxstab drew this PNG in format 1, which left only matplotlib's own metadata."""
    try:
        version = json.loads((directory / "configuration.json").read_bytes())["format_version"]
    except (OSError, ValueError, LookupError, TypeError):
        return False
    return version == 1 and b"tEXtSoftware\0Matplotlib" in png and _200_DPI in png
