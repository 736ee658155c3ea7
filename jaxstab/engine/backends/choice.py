"""The list of back ends, the choice among them, and how to tell from a program which ones ran."""

from typing import Any

from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from jaxstab.engine.backends import blocks, kernel, lanes, sarsa, scan
from jaxstab.engine.backends.job import Backend, Job
from jaxstab.engine.rule import get_rule_name
from jaxstab.numerics import checks
from jaxstab.numerics.context import Tuning
from jaxstab.numerics.programs import operations

# "auto" takes the first that suits a run and does not refuse it.
BACKENDS = (
    blocks.BACKEND,
    sarsa.BACKEND,
    scan.FACTORED,
    lanes.BACKEND,
    kernel.BACKEND,
    scan.SERIAL,
    scan.BACKEND,
)
# The back ends that put runs side by side in SIMD lanes, in a loop that XLA emits as one kernel.
IN_LANES = {sarsa.BACKEND.name, lanes.BACKEND.name}
# The name that results give as a solver's back end.
SOLVE = "solve"
_BACKEND, _FALLBACK = "jaxstab back end: ", "jaxstab fallback: "


def backend_name(value: Any) -> str:
    """`value`, which must be "auto" or the name of a back end."""
    return checks.choice("backend", value, ("auto", *(backend.name for backend in BACKENDS)))


def choose(job: Job) -> Backend:
    """The requested back end, or for "auto" the first that suits the job and can take it."""
    if (name := job.tuning.backend) == "auto":
        return next(x for x in BACKENDS if x.suits(job) and x.refusal(job) is None)
    (backend,) = (x for x in BACKENDS if x.name == name)
    if reason := backend.refusal(job):
        raise _create_refusal_error(name, get_rule_name(job.rule), reason)
    return backend


def fallback(job: Job, chosen: Backend) -> str | None:
    """Why the kernel did not take a job that "auto" offered it."""
    offered = job.tuning.backend == "auto" and kernel.BACKEND.suits(job)
    passed = BACKENDS.index(chosen) > BACKENDS.index(kernel.BACKEND)
    return kernel.BACKEND.refusal(job) if offered and passed else None


def check_solver_backend(algorithm: str, tuning: Tuning) -> None:
    """Raise unless the back end is "auto" or "scan", since a solver makes no updates."""
    if tuning.backend not in ("auto", scan.BACKEND.name):
        raise _create_refusal_error(
            tuning.backend, algorithm, "it has a solve() of its own, and takes no steps"
        )


def attach_labels(value: Array, name: str, fallback: str | None = None) -> Array:
    """`value`, labeled for `backends_in` and `fallbacks_in`. The labels compile to nothing."""
    value = checkpoint_name(value, _BACKEND + name)
    return value if fallback is None else checkpoint_name(value, _FALLBACK + fallback)


def backends_in(jaxpr: Any) -> tuple[str, ...]:
    """The back ends that a traced program runs, wherever a study has called them."""
    return _find_labels(jaxpr, _BACKEND)


def fallbacks_in(jaxpr: Any) -> tuple[str, ...]:
    """The reasons for which the kernel refused runs in a traced program."""
    return _find_labels(jaxpr, _FALLBACK)


def _find_labels(jaxpr: Any, kind: str) -> tuple[str, ...]:
    labels = {eqn.params["name"] for eqn in operations(jaxpr) if eqn.primitive.name == "name"}
    return tuple(sorted(label.removeprefix(kind) for label in labels if label.startswith(kind)))


def _create_refusal_error(backend: str, algorithm: str, reason: str) -> ValueError:
    return ValueError(
        f"backend={backend!r} cannot take this run of {algorithm}: {reason}. Use backend='auto' "
        "or 'scan'."
    )
