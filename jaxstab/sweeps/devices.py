"""Where a sweep runs: one device, several, or those of several hosts."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxstab.numerics import checks
from jaxstab.numerics.context import default_devices
from jaxstab.numerics.memory import num_cores


class Devices:
    """A mesh over which seeds are sharded, and the collective operations of its processes.

    The `leader` is the one process that reads and writes the output directory.
    """

    def __init__(self, mesh: Mesh | None) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, got {mesh!r}.")
        devices = np.ravel(default_devices() if mesh is None else mesh.devices)
        # Seeds are independent, so a mesh of any shape can be flattened to one axis.
        self.mesh = Mesh(devices, ("seed",))
        self.count = len(devices)
        self.distributed = self.mesh.is_multi_process
        if self.distributed and len({d.process_index for d in devices}) < jax.process_count():
            raise ValueError("mesh must hold devices of this process alone, or of every process.")
        self.local = self.mesh.local_devices[0]
        self.leader = not self.distributed or jax.process_index() == 0

    def alone(self) -> "Devices":
        """Return only this process's devices, for work in which other processes take no part."""
        return Devices(self.mesh.local_mesh) if self.distributed else self

    def threads(self) -> int:
        """How many chunks to run at once. One CPU device runs a loop on a single core."""
        if self.count > 1 or self.local.platform != "cpu":
            return 1
        return num_cores()

    def sharding(self, *, split: bool) -> NamedSharding:
        """Return a sharding along the first axis if `split`, and otherwise a replicated one."""
        return NamedSharding(self.mesh, PartitionSpec("seed") if split else PartitionSpec())

    def put(self, tree: Any, *, split: bool = False) -> Any:
        """Place host values, which must be the same in every process, on the mesh."""

        def put(array: np.ndarray) -> jax.Array:
            sharding = self.sharding(split=split)
            return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

        return jax.tree.map(put, as_arrays(tree))

    def get(self, tree: Any) -> Any:
        """Gather sharded arrays into whole NumPy arrays, in every process."""
        if not self.distributed:
            return jax.device_get(tree)
        with _peers():
            return multihost_utils.process_allgather(tree, tiled=True)

    def share(self, tree: Any) -> Any:
        """Broadcast the leader's NumPy arrays to every process."""
        if not self.distributed:
            return tree
        with _peers():
            shared = multihost_utils.broadcast_one_to_all(tree)
        return jax.tree.map(lambda new, old: np.array(new, old.dtype), shared, tree)

    def share_texts(self, texts: set[str]) -> set[str]:
        """Broadcast the leader's strings. Their length goes first, since shapes must agree."""
        encoded = np.frombuffer(json.dumps([*texts]).encode(), np.uint8)
        size = int(self.share(np.array(len(encoded))))
        return set(json.loads(self.share(np.resize(encoded, size)).tobytes()))

    def least(self, size: int) -> int:
        """Return the minimum of `size` over the processes, so that all plan the same chunks."""
        if not self.distributed:
            return size
        with _peers():
            return int(multihost_utils.process_allgather(np.float32(size)).min())

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails in the leader it fails in every process, and none is left waiting."""
        try:
            yield
        except Exception:
            if self.leader:
                self.share(np.array(False))
            raise
        if not self.share(np.array(True)):
            raise RuntimeError(
                "Process 0 could not use the output directory; its own error says why."
            )


def as_arrays(tree: Any) -> Any:
    """Convert a pytree's leaves to NumPy arrays of the dtypes that JAX would compute with."""

    def array(leaf: Any) -> np.ndarray:
        return np.asarray(leaf, jax.dtypes.canonicalize_dtype(np.asarray(leaf).dtype))

    return jax.tree.map(array, checks.wide_ints_as_floats(tree))


@contextlib.contextmanager
def _peers() -> Iterator[None]:
    """Turn the failure of a collective operation into an error that says how to resume."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise ConnectionError(
            f"Another process of this sweep stopped answering ({str(error).splitlines()[0]}). "
            "With an output directory, the same command resumes from the finished chunks."
        ) from error
