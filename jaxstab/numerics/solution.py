"""What a fit returns."""

import dataclasses
import enum
from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt8

from jaxstab.numerics import checks, trees
from jaxstab.numerics.record import Record


class Status(enum.IntEnum):
    """How a run ended. Result files store these numbers."""

    OK = 0
    DIVERGED = 1
    SINGULAR = 2
    INDEFINITE = 3
    OUT_OF_RANGE = 4

    @property
    def message(self) -> str:
        """What this status means, and what to try."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "The fit succeeded.",
    Status.DIVERGED: (
        "The numbers overflowed, or the values left any range that the rewards allow. "
        "Try a smaller step size, a longer target period or a projection."
    ),
    Status.SINGULAR: (
        "The system is singular at this precision. Redundant features give the minimum-norm "
        "answer; otherwise there is none: use float64, rescale the features or add a ridge."
    ),
    Status.INDEFINITE: (
        "The empirical residual has no minimum, since its matrix has a negative eigenvalue. "
        "Use more samples or fewer features, or add a ridge."
    ),
    Status.OUT_OF_RANGE: (
        "The values are far outside the range that the rewards allow, so they are wrong. The "
        "numbers are kept. Try a smaller step size, a longer target period, more data or a ridge."
    ),
}


def is_complete(status: Any) -> Any:
    """Whether a fit with this code, or each of an array of them, ran to its end with an answer."""
    return (status == Status.OK) | (status == Status.OUT_OF_RANGE)


# The variables of a study's results that describe how a run ended, as opposed to measurements.
RUN_VARIABLES = "status", "diverged_at", "bad_data", "projected", "projection_radius"

# The length of `Solution._backend`: the back end's name and, on a second line, any fallback reason.
_NAME_BYTES = 128
_NOT_FINITE = (
    "The data hold NaN or infinity, or a row that the network's mask of legal actions rules out, "
    "so no setting of the algorithm can help: correct the data, or the problem that draws them."
)


def status_counts(
    status: ArrayLike, finite_data: ArrayLike | None
) -> list[tuple[int, Status, str]]:
    """A (count, status, message) for each way in which some of the fits ended.

    Fits that diverged because of bad data are counted separately, with a different message.
    """
    codes = np.asarray(status)
    unfit = (codes == Status.DIVERGED) & (finite_data is not None and ~np.asarray(finite_data))
    result = [(np.count_nonzero((codes == s) & ~unfit), s, s.message) for s in Status]
    result.append((np.count_nonzero(unfit), Status.DIVERGED, _NOT_FINITE))
    return [(int(count), status, message) for count, status, message in result if count]


def projection_note(projected: ArrayLike, radius: ArrayLike) -> str:
    """A note on how often the projection moved the weights in these fits; empty if it never did."""
    fractions, radii = np.broadcast_arrays(np.asarray(projected, float), np.asarray(radius, float))
    if not (acted := fractions > 0).any():
        return ""
    fits = f", in {acted.sum():,} of {acted.size:,} fits" if acted.size > 1 else ""
    named = " or ".join(f"{r:g}" for r in np.unique(radii[acted]))
    mean = percent(fractions[acted].mean())
    return (
        f"The projection onto radius {named} acted at the end of {mean} of the epochs{fits}. It "
        "shapes the result and can hide a blow-up: if that is not meant, raise the radius or lower "
        "the step size."
    )


def percent(fraction: float) -> str:
    """Format a share as a percentage, without rounding a small one to 0%."""
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


class Solution(Record):
    """The result of `fit`. A field is None if it does not apply to the algorithm.

    Attributes:
        weights: The fitted weights: a vector, or a network's pytree. NaN where a system has no
            answer that can be trusted.
        status: A `Status`, held as an integer array so that it passes through `jit` and `vmap`.
        min_eigenvalue: The least eigenvalue of a solver's matrix; for LSTD, the least singular
            value.
        max_eigenvalue: The greatest eigenvalue or singular value of that matrix.
        condition_number: That of the matrix as it is solved, with the features at unit scale.
        rank: The matrix's numerical rank: how many directions the data determine at this precision.
        projected: The share of epochs at whose end the projection moved the weights.
        radius: The radius of that projection.
        finite_data: False if the data held a NaN or an infinity, as only traced data can, or a
            row that the network rules out by giving its actions the value -inf.
        path: The weights after every `record_every` updates and after the last: [records, d].
            A network's parameters are flattened and concatenated, in the order of its leaves.
    """

    weights: Any
    status: Int[Array, ""]
    min_eigenvalue: Float[Array, ""] | None = None
    max_eigenvalue: Float[Array, ""] | None = None
    condition_number: Float[Array, ""] | None = None
    rank: Int[Array, ""] | None = None
    projected: Float[Array, ""] | None = None
    radius: Float[Array, ""] | None = None
    finite_data: Bool[Array, ""] | None = None
    _: dataclasses.KW_ONLY
    path: Float[Array, "records d"] | None = None
    # Stored as bytes: a string would be part of the pytree's structure, and then the branches of a
    # `lax.cond` could not return fits from different back ends.
    _backend: UInt8[ArrayLike, " characters"] | None = None

    @property
    def backend(self) -> str | None:
        """The name of the back end that `fit` ran. Read it outside `jit`."""
        return self._get_backend_line(0)

    @property
    def fallback(self) -> str | None:
        """Why the kernel back end declined the fit, if it was tried. Read it outside `jit`."""
        return self._get_backend_line(1)

    def _get_backend_line(self, line: int) -> str | None:
        if self._backend is None:
            return None
        text = np.asarray(self._backend, np.uint8).tobytes()[:_NAME_BYTES].decode(errors="ignore")
        return text.split("\n")[line].rstrip() or None

    @property
    def message(self) -> str:
        """What happened, and what to try. For a batch of fits, a count of each status."""
        ends = status_counts(self.status, self.finite_data)
        text = " ".join(f"{count} {status.name}: {message}" for count, status, message in ends)
        if not np.ndim(self.status):
            text = self._explain_status(*ends[0][1:])
        if self.projected is None or self.radius is None:
            return text
        return f"{text} {projection_note(self.projected, self.radius)}".rstrip()

    def _explain_status(self, status: Status, message: str) -> str:
        if self.rank is None:
            return message
        if status is Status.INDEFINITE:
            spectrum = f"{self.min_eigenvalue:.3g} to {self.max_eigenvalue:.3g}"
            return f"{message} The eigenvalues run from {spectrum}."
        if status is not Status.SINGULAR:
            return message
        rank = f"rank {self.rank} of {self.weights.size}"
        if np.isfinite(self.weights).all():
            return f"The features are redundant ({rank}), so this is the minimum-norm answer."
        remedy = "use float64, rescale" if self.weights.dtype == np.float32 else "rescale"
        return (
            f"The system has no answer that can be trusted in {self.weights.dtype} ({rank}, "
            f"condition number {self.condition_number:.3g}): {remedy} the features or add a ridge."
        )

    def __repr__(self) -> str:
        leaves = trees.parameters(self.weights)
        if checks.is_traced(self) or not all(hasattr(x, "shape") for x in leaves):
            return f"Solution(weights={self.weights!r}, status={self.status!r})"
        weights = f"{sum(x.size for x in leaves):,} numbers in {len(leaves)} arrays"
        if hasattr(self.weights, "shape"):
            weights = np.array2string(np.asarray(self.weights), precision=4, threshold=12)
        name = "" if np.ndim(self.status) else f"{Status(int(self.status)).name}: "
        return f"Solution({name}{self.message}\n  weights={weights})"


def attach_backend(solution: Solution, name: str, fallback: str | None) -> Solution:
    """The solution, with this `backend` and `fallback`."""
    text = f"{name}\n{fallback or ''}".encode().ljust(_NAME_BYTES)[:_NAME_BYTES]
    return dataclasses.replace(solution, _backend=np.frombuffer(text, np.uint8))
