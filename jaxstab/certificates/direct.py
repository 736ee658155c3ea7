"""Twins that are each fitted in full, with no shortcut. This works for any algorithm."""

import concurrent.futures
import dataclasses
import functools
import itertools
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxstab.certificates.certification_inputs import CertificationInputs, Changes, select
from jaxstab.engine.edits import Dataset, Edit
from jaxstab.engine.run import Outcome, Run, submit, submit_jitted
from jaxstab.engine.schedules import Schedule
from jaxstab.numerics import compiler, memory, trees
from jaxstab.numerics.solution import Status

# A batch of twins is sized to hold at most this many array elements.
_BATCH_ELEMENTS = 2**25


# How a twin differs from the fit: a unit is absent, one row is swapped for another, or the twin has
# a separate dataset, given by a `_Layout`. Each kind is a separate compiled program.
_Kind = Literal["absent", "swapped", "laid out"]


class _Layout(NamedTuple):
    """A twin's dataset: indices into the inputs' rows, which are absent, and the draws' order."""

    rows: np.ndarray
    absent: np.ndarray
    order: np.ndarray


class Reruns:
    """Fits a rule's twins by running all of its updates again, for a batch of twins at a time.

    A removal, or the replacement of one row, keeps the fit's order of draws. A twin whose dataset
    has another size draws its order from the same key, as `fit` would on that dataset.
    """

    def __init__(self, inputs: CertificationInputs) -> None:
        assert inputs.order is not None
        self.inputs, self.platform = inputs, jax.default_backend()
        self.units_are_rows = inputs.units.lengths.max() == 1
        self.num_weights = trees.flat(inputs.start).size
        # Every twin's dataset is padded to this size, so that one program serves them all.
        self.capacity = inputs.size + int(inputs.units.lengths.max())
        self._orders = {inputs.size: inputs.order}
        self._unedited: dict[_Kind, Outcome] = {}
        self._runs: dict[_Kind, Run] = {}

    def outcome(self, kind: _Kind | None = None) -> Outcome:
        """Return the fit to the unchanged data, as computed by the program for twins of this kind.

        A twin is compared with a run of the same program, so that both are rounded alike. The
        default kind is that of replacements if there are spare rows, and otherwise of removals.
        """
        kind = kind or self._select_kind(len(self.inputs.unit) > self.inputs.size)
        if kind not in self._unedited:
            no_unit = np.array([-1])  # Matches no row, so the data stay unchanged.
            added = np.array([0]) if kind == "swapped" else None
            self._unedited[kind] = select(self._submit(kind, no_unit, added, 0 * no_unit), 0)
        return self._unedited[kind]

    def changes(
        self, removed: np.ndarray, added: np.ndarray | None, slots: np.ndarray | None = None
    ) -> Changes:
        """Yield w' - w for batches of twins. Removals come in the order of `removed`."""
        kind = "laid out" if slots is not None else self._select_kind(added is not None)
        weights, indices = np.asarray(self.outcome(kind).path[-1], float), np.arange(len(removed))
        if added is not None and self.inputs.order_name is None:
            # An order that the user gave fits only a dataset of the same size.
            lengths = self.inputs.units.lengths
            other = lengths[removed] != lengths[added]
            yield indices[other], np.broadcast_to(np.nan, (other.sum(), len(weights)))
            indices = indices[~other]

        def run(batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            fitted = self._submit(kind, *select((removed, added, slots), batch))
            return batch, _get_final_weights(fitted, added is not None)[: len(batch)] - weights

        size = self._get_batch_size(kind)
        batches = [indices[begin : begin + size] for begin in range(0, len(indices), size)]
        threads = memory.num_cores() if self.platform == "cpu" else 1
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            # A few at a time, so that an interrupt is soon obeyed and few weights are held.
            for group in itertools.batched(batches, 8 * threads):
                yield from pool.map(run, group)

    def _select_kind(self, replacing: bool) -> _Kind:
        return "absent" if not replacing else "swapped" if self.units_are_rows else "laid out"

    def _get_batch_size(self, kind: _Kind) -> int:
        inputs, elements = self.inputs, self.num_weights
        if kind == "laid out":
            row = sum(x[0].size for x in jax.tree.leaves(inputs.rows))
            elements += self._orders[inputs.size].size + self.capacity * row
        limit = 1024 if self.platform != "cpu" else 4 if inputs.model.reads_experience else 16
        return int(np.clip(_BATCH_ELEMENTS // elements, 1, limit))

    def _submit(
        self, kind: _Kind, removed: np.ndarray, added: np.ndarray | None, slots: np.ndarray | None
    ) -> Outcome:
        """Fit these twins, repeated to fill a batch so that a short batch needs no compilation."""
        inputs, filled = self.inputs, np.arange(self._get_batch_size(kind)) % len(removed)
        units = removed[filled].astype(np.int32)
        twins: Edit | _Layout
        if kind == "absent":
            twins = Edit(units, absent=np.ones(len(units), bool))
        elif kind == "swapped":
            assert added is not None
            twins = Edit(units, select(inputs.rows, inputs.units.get_rows(added[filled])))
        else:
            each = [self._build_layout(*select((removed, added, slots), k)) for k in filled]
            twins = _Layout(*map(np.stack, zip(*each, strict=True)))
        with inputs.precision.activate():
            outcome = _get_program(self.platform)(self._get_run(kind), inputs.precision.cast(twins))
            return jax.device_get(outcome)

    def _get_run(self, kind: _Kind) -> Run:
        if kind not in self._runs:
            inputs = self.inputs
            unit = None if self.units_are_rows else inputs.unit[: inputs.size]
            dataset = Dataset(inputs.rows) if kind == "laid out" else Dataset(inputs.fitted, unit)
            self._runs[kind] = jax.device_put(inputs.precision.cast(inputs.run(dataset)))
        return self._runs[kind]

    def _build_layout(self, removed: int, added: int | None, slot: int | None) -> _Layout:
        inputs = self.inputs
        index = inputs.units.changed(removed, added, slot)
        if (size := len(index)) not in self._orders:
            assert inputs.order_name is not None
            schedule = Schedule(inputs.order_name, inputs.key)
            self._orders[size] = np.asarray(schedule.order(inputs.algorithm, size))  # type: ignore[arg-type]
        # Padding and absent rows are copies of rows that the twin has. The check for divergence
        # reads every row, so any other filler could change the twin's status.
        index = np.resize(index, self.capacity).astype(np.int32)
        return _Layout(np.where(index < 0, index.max(), index), index < 0, self._orders[size])


class Refits:
    """Fits a solver's twins, by calling its `solve` on each changed dataset in turn."""

    def __init__(self, inputs: CertificationInputs) -> None:
        self.inputs = inputs
        self._unedited = self._submit(inputs.algorithm, inputs.fitted)

    def outcome(self) -> Outcome:
        """Return the fit to the unchanged data."""
        return self._unedited

    def changes(
        self, removed: np.ndarray, added: np.ndarray | None, slots: np.ndarray | None = None
    ) -> Changes:
        """Yield w' - w for each twin. A solver gets no absent rows, so `slots` is ignored."""
        inputs = self.inputs
        for k, unit in enumerate(removed):
            index = inputs.units.changed(unit, None if added is None else added[k])
            if inputs.is_sum_over_units:
                fitted = self._fit_masked_rows(index)
            else:
                fitted = self._submit(inputs.algorithm, select(inputs.rows, index))
            change = _get_final_weights(fitted, added is not None) - np.asarray(self._unedited.path)
            yield np.array([k]), change.reshape(1, -1)

    def _fit_masked_rows(self, index: np.ndarray) -> Outcome:
        """Fit a closed form to the rows in `index`, by setting all other rows to zero.

        Zero rows add nothing to its sums, and keeping one shape avoids recompiling. The ridge is
        added to a mean over rows, so it is scaled down by as much as the zeros shrink that mean.
        """
        kept = np.isin(np.arange(len(self.inputs.unit)), index)
        algorithm: Any = self.inputs.algorithm
        rescaled = dataclasses.replace(algorithm, ridge=algorithm.ridge * float(kept.mean()))
        return self._submit(rescaled, jax.tree.map(lambda x: (x.T * kept).T, self.inputs.rows))

    def _submit(self, algorithm: Any, rows: Any) -> Outcome:
        run = dataclasses.replace(self.inputs.run(Dataset(rows)), algorithm=algorithm)
        with self.inputs.precision.activate():
            return jax.device_get(submit_jitted(self.inputs.precision.cast(run)))


def _get_final_weights(fitted: Outcome, replaced: bool) -> np.ndarray:
    """Return the final weights, or NaN for a replacement that diverged, since `fit` would fail."""
    weights = np.asarray(fitted.path, float)[..., -1, :]
    failed = replaced & (np.asarray(fitted.solution.status) == Status.DIVERGED)
    return np.where(failed[..., None], np.nan, weights)


def _run_twins(run: Run, twins: Edit | _Layout) -> Outcome:
    """Run a batch of twins under `vmap`: `run` with each edit, or on each layout of its rows."""

    def twin(change: Any) -> Outcome:
        if isinstance(change, Edit):
            return submit(dataclasses.replace(run, edit=change))
        # Absent rows are labeled as unit 1 and all others as unit 0, so one removal skips them.
        dataset = Dataset(select(run.dataset.rows, change.rows), change.absent.astype(np.int32))
        schedule = Schedule(given=change.order)
        return submit(
            dataclasses.replace(run, dataset=dataset, edit=Edit.removal(1), schedule=schedule)
        )

    return jax.vmap(twin)(twins)


@functools.cache
def _get_program(platform: str) -> Any:
    return jax.jit(_run_twins, compiler_options=compiler.options(platform))
