"""The layouts of RL libraries, as flat arrays with one entry a step."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxstab.log_io.columns import STATE_KEYS, USUAL_NAMES, is_usual
from jaxstab.log_io.options import LogOptions, setting
from jaxstab.log_io.source import check_size

_JPEG = b"\xff\xd8\xff"


@dataclasses.dataclass
class ArrayTable:
    """Arrays by name, each row's location in the original, and what flattening found."""

    columns: Mapping[Any, Any]
    locate_row: Callable[[int], str] = "index {}".format
    notes: list[str] = dataclasses.field(default_factory=list)
    ambiguities: list[str] = dataclasses.field(default_factory=list)


def leaves(group: Any, prefix: str = "") -> dict[str, Any]:
    """Everything under a nest of dicts or HDF5 groups, by its path."""
    if not isinstance(group, Mapping):
        return {prefix: group}
    if hasattr(group, "visititems"):  # This does not follow links, which may be broken.
        found: dict[str, Any] = {}
        group.visititems(found.__setitem__)
        return {x: found[x] for x in sorted(found, key=_get_sort_key) if hasattr(found[x], "shape")}
    keys = sorted(group, key=_get_sort_key)
    paths = {f"{prefix}/{key}" if prefix else str(key): group[key] for key in keys}
    return {path: x for key, item in paths.items() for path, x in leaves(item, key).items()}


def _get_sort_key(path: Any) -> list[str]:
    """Order a Dict space's parts by name, and a Tuple's by index: Minari's _index_2, or 2."""
    names = str(path).split("/")
    return [re.sub(r"^(_index_)?(\d+)$", lambda match: match[2].zfill(20), x) for x in names]


def numbered(key: str, parts: Mapping[Any, Any]) -> dict[str, Any]:
    """The parts of a Dict space as obs_0, obs_1 and so on, in the order of their names.

    What TorchRL nests under "next" keeps its names.
    """
    if key == "next":
        return {f"next.{name}": x for name, x in from_arrays(dict(parts)).columns.items()}
    by_path = leaves(parts)
    columns = {f"{key}_{j}": x for j, x in enumerate(by_path.values())}
    return columns | (
        {STATE_KEYS: _join_keys(by_path)} if is_usual(key, USUAL_NAMES["state"]) else {}
    )


def _join_keys(paths: Iterable[str]) -> str:
    """The cell of the `STATE_KEYS` column for these parts."""
    return "|".join(paths).replace("_index_", "")


def _is_space(item: Any) -> bool:
    """Whether this is a nested dict of arrays, as from a Gymnasium Dict space."""
    return isinstance(item, dict) and all(np.ndim(x) for x in leaves(item).values())


def read_hdf5(name: str, file: Any, options: LogOptions) -> ArrayTable:
    """Minari's groups, d3rlpy 2's numbered arrays, or flat arrays as in D4RL and d3rlpy 1."""
    if numbers := sorted(int(key[8:]) for key in file if re.fullmatch(r"episode_\d+", key)):
        return read_minari(name, ((i, file[f"episode_{i}"]) for i in numbers), options)
    if "num_episodes" in file and "rewards_0" in file:
        return _concatenate_episodes(name, _read_d3rlpy(name, file))
    flat = from_arrays(leaves(file))
    if "discrete_action" in file and "version" not in file and options.reward_row is None:
        flat.ambiguities.append(
            f"{name} seems to come from d3rlpy before 1.0, which stored each reward in the row "
            f"after its action. If so, set {setting('reward_row', 'next')}; if not, 'same'."
        )
    return flat


def from_arrays(arrays: Mapping[Any, Any]) -> ArrayTable:
    """The arrays as they are, with those of a Dict space side by side."""
    if not isinstance(arrays, dict):
        return ArrayTable(arrays)
    parts = (numbered(str(key), x) if _is_space(x) else {key: x} for key, x in arrays.items())
    return ArrayTable({key: x for part in parts for key, x in part.items()})


def read_arrays(name: str, arrays: Mapping[Any, Any]) -> ArrayTable:
    """Flat arrays, or imitation's trajectories, each with one more observation than steps."""
    if not {"obs", "acts", "rews", "indices", "terminal"} <= set(arrays):
        return from_arrays(arrays)
    obs, acts, rews, indices, terminal = (
        np.asarray(arrays[key]) for key in ("obs", "acts", "rews", "indices", "terminal")
    )
    if not len(obs) - len(rews) == len(terminal) == len(indices) + 1:
        raise ValueError(
            f"By 'indices', {name} has {len(indices) + 1:,} episodes, but it has {len(terminal):,} "
            f"entries in 'terminal', and {len(obs):,} observations for {len(rews):,} rewards."
        )

    def iterate_episodes() -> Iterator[tuple[int, dict[str, Any]]]:
        for i, (start, stop) in enumerate(itertools.pairwise([0, *indices, len(rews)])):
            seen, is_last = obs[start + i : stop + i + 1], np.arange(start, stop) == stop - 1
            steps = {"obs": seen[:-1], "acts": acts[start:stop], "rewards": rews[start:stop]}
            yield i, steps | {"next_obs": seen[1:], "terminal": is_last & bool(terminal[i])}

    return _concatenate_episodes(name, iterate_episodes())


def read_minari(name: str, episodes: Iterable[tuple[int, Any]], options: LogOptions) -> ArrayTable:
    """Minari's episodes, each with one more observation than it has steps."""
    left_out: dict[str, set[Any]] = {}
    paths: dict[str, Any] = {}

    def parts() -> Iterator[tuple[int, dict[str, Any]]]:
        fields = ("actions", "rewards", "terminations", "truncations")
        for number, group in episodes:
            if missing := [key for key in ("observations", *fields) if key not in group]:
                raise ValueError(f"episode_{number} of {name} has no {missing[0]!r}.")
            check_size(name, steps := len(group["rewards"]))
            paths.update(observations := leaves(group["observations"]))
            seen = _read_observations(name, observations, left_out)
            if len(seen) != steps + 1:
                raise ValueError(
                    f"episode_{number} of {name} has {len(seen)} observations for {steps} steps, "
                    "where Minari writes one more."
                )
            arrays = {key: _join_arrays(leaves(group[key]).values()) for key in fields}
            yield number, {"observations": seen[:-1]} | arrays | {"next_observations": seen[1:]}

    flat = _concatenate_episodes(name, parts())
    if any(paths):
        flat.columns = {
            **flat.columns,
            STATE_KEYS: _join_keys(x for x in paths if x not in left_out),
        }
    for key, values in left_out.items():
        found = f"The observations' part {key!r} holds text or images"
        if len(values) == 1 or "state" in (options.columns or {}):
            flat.notes.append(f"{found}, and was left out.")
        else:
            flat.ambiguities.append(
                f"{found}, which cannot be read, and it changes. If the other parts are the whole "
                "state, set columns={'state': 'observations'} (--state observations)."
            )
    return flat


def _read_observations(
    name: str, item: dict[str, Any], left_out: dict[str, set[Any]]
) -> np.ndarray:
    """The numeric parts of an episode's observations, side by side.

    Text and image parts are dropped, and `left_out` collects enough values to show if they vary.
    """
    parts = {key: np.asarray(x) for key, x in item.items()}
    images = {key for key, x in parts.items() if len(x) and _is_jpeg(x[0])}
    others = images | {key for key, x in parts.items() if x.dtype.kind in "OSU"}
    if len(others) == len(parts) and (images or len(parts) > 1):
        raise ValueError(
            f"The observations of {name} are {'JPEG images' if images else 'several texts'}: turn "
            "them into a few numbers or ids, and pass those."
        )
    for key in sorted(others) if len(parts) > 1 else ():
        if len(values := left_out.setdefault(key, set())) < 2:
            values.update(x.tobytes() if isinstance(x, np.ndarray) else x for x in parts[key])
        del parts[key]
    return _join_arrays(parts.values())


def _is_jpeg(cell: Any) -> bool:
    if isinstance(cell, np.ndarray) and cell.ndim == 1 and cell.dtype == np.uint8:
        cell = cell.tobytes()
    return isinstance(cell, bytes) and cell.startswith(_JPEG) and cell.endswith(b"\xff\xd9")


def _read_d3rlpy(name: str, file: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each d3rlpy 2 episode's number and arrays. One that did not terminate is truncated."""
    for i in range(int(file["num_episodes"][()])):
        pieces = (f"observations_{i}_{j}" for j in itertools.count())
        seen = list(itertools.takewhile(file.__contains__, pieces)) or [f"observations_{i}"]
        expected = [*seen, *(f"{key}_{i}" for key in ("actions", "rewards", "terminated"))]
        if missing := [key for key in expected if key not in file]:
            raise ValueError(f"{name} has no {missing[0]!r}.")
        check_size(name, steps := len(file[f"rewards_{i}"]))
        last, ended = np.arange(steps) == steps - 1, bool(file[f"terminated_{i}"][()])
        arrays = {"observations": _join_arrays(file[key] for key in seen)}
        arrays |= {key: file[f"{key}_{i}"][()] for key in ("actions", "rewards")}
        yield i, arrays | {"terminated": last & ended, "truncated": last & (not ended)}


def _concatenate_episodes(name: str, episodes: Iterable[tuple[int, dict[str, Any]]]) -> ArrayTable:
    parts, total = [], 0
    for number, arrays in episodes:
        total += (steps := len(arrays["rewards"]))
        check_size(name, total)
        if short := [key for key, x in arrays.items() if len(x) != steps]:
            raise ValueError(
                f"Episode {number} of {name} has {steps} rewards, but not as many {short[0]}."
            )
        parts.append({"episode": np.full(steps, number), "step": np.arange(steps)} | arrays)
    if not parts:
        raise ValueError(f"{name} has no episodes.")
    flat = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    return ArrayTable(flat, lambda row: f"episode {flat['episode'][row]}, step {flat['step'][row]}")


def _join_arrays(parts: Iterable[Any]) -> np.ndarray:
    """One array as it is, or several side by side."""
    arrays = [np.asarray(x) for x in parts]
    return arrays[0] if len(arrays) == 1 else np.hstack([x.reshape(len(x), -1) for x in arrays])
