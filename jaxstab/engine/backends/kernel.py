"""The kernel as a back end, which traces the scan's update and compiles it."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxstab.codegen import cpu_compiler, cuda_compiler, trial
from jaxstab.codegen.call import Kernel, Loop
from jaxstab.codegen.graph import UnsupportedError
from jaxstab.codegen.primitives import types_of
from jaxstab.engine.backends import scan
from jaxstab.engine.backends.batching import CLOSURE
from jaxstab.engine.backends.job import Backend, Job, Records
from jaxstab.engine.rule import count_projections
from jaxstab.numerics import checks, trees
from jaxstab.numerics.context import default_devices
from jaxstab.numerics.programs import inner_programs, operations
from jaxstab.numerics.rows import take

# Above this much work per update, XLA's matrix multiplication is as fast as the kernel. The limit
# is higher when seeds run sequentially, as in a sweep, where other seeds keep the cores busy.
# Elsewhere XLA can spread one product over the cores.
_MAX_WORK_SEQUENTIAL, _MAX_WORK = 2**29, 2**24
# XLA's fixed cost for each operation, in units of the work on one element.
_OVERHEAD = 100

# Each job's kernel, or why it has none.
_kernels: weakref.WeakKeyDictionary[Job, Kernel | str] = weakref.WeakKeyDictionary()


def _suits(job: Job) -> bool:
    return _device(job).platform == "cpu" and not job.tuning.together


def _refusal(job: Job) -> str | None:
    """Why the kernel cannot take the job. Only compiling it can tell, so this compiles it."""
    if job not in _kernels:
        try:
            _kernels[job] = _kernel(job)
        except UnsupportedError as error:
            _kernels[job] = str(error)
    return result if isinstance(result := _kernels[job], str) else None


def _records(job: Job) -> Records:
    kernel = _kernels[job]
    assert isinstance(kernel, Kernel)
    return job.split(kernel(*jax.tree.leaves(_arguments(job))))


def _kernel(job: Job) -> Kernel:
    for leaf in jax.tree.leaves(job.start):
        types_of(jax.typeof(leaf))
    loop, device, required = _loop(job), _device(job), job.tuning.backend != "auto"
    if device.platform != "cpu":
        kernel = _for_gpu(loop, device)
        trial.check(device, _for_gpu)
        return kernel
    writer = cpu_compiler.writer(loop.fit)
    most = _MAX_WORK_SEQUENTIAL if job.tuning.sequential else _MAX_WORK
    if not required and writer.work > min(most, 3 * _work_of_xla(loop.update.jaxpr)):
        raise UnsupportedError("XLA is faster on arrays of these sizes")
    return Kernel(loop, "cpu", cpu_compiler.build(writer.text), required, writer.text)


def _for_gpu(loop: Loop, device: Any) -> Kernel:
    return Kernel(loop, "cuda", cuda_compiler.build(loop.fit, device), required=True)


def _loop(job: Job) -> Loop:
    def update(fixed: Any, state: Any, count: Array) -> Any:
        (dataset, order), lane = fixed
        return scan.update(dataset, lane, state, take(order, count), count)

    def record(fixed: Any, state: Any) -> list[Array]:
        rule = fixed[1].rule
        parts = trees.parameters((rule.weights(state), count_projections(rule, state)))
        return [jnp.asarray(x, trees.float_type(job.start)) for x in parts]

    given = _arguments(job)
    return Loop(
        _traced(update, *given, jnp.int32(0)), _traced(record, *given), len(job.order), job.every
    )


def _traced(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's jaxpr in JAX's low-level primitives. It must not close over a tracer.

    Such a tracer shows up as an extra input, or as a traced constant.
    """
    program = jax.jit(function).trace(*arguments).lojax.jaxpr
    if len(program.in_avals) > len(jax.tree.leaves(arguments)) or checks.is_traced(program.consts):
        raise UnsupportedError(CLOSURE)
    return program


def _arguments(job: Job) -> tuple[Any, Any]:
    """The kernel's arguments: the part that no update changes, and the initial state."""
    return jax.tree.map(jnp.asarray, ((job.shared, job.lane._replace(state=None)), job.lane.state))


def _device(job: Job) -> Any:
    return job.tuning.device or default_devices()[0]


def _work_of_xla(jaxpr: Any) -> int:
    """Estimate XLA's work on a jaxpr, in elements and multiply-adds.

    XLA updates part of an array in place, so such an update costs only the size of that part.
    """
    work = 0
    for equation in operations(jaxpr):
        name, sizes = equation.primitive.name, [x.aval.size for x in equation.outvars]
        given = [x.aval.size for x in equation.invars]
        if name == "dot_general":
            contracted = equation.params["dimension_numbers"][0][0]
            sizes[0] *= math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        elif name.startswith(("scatter", "dynamic_update", "reduce", "arg")):
            sizes = given[1:] or given
        elif any(inner_programs(equation.params.values())):
            continue
        work += _OVERHEAD + sum(sizes)
    return work


def describe_compiler() -> str:
    """Text that changes whenever the CPU's kernels might, or that says why there are none."""
    try:
        return cpu_compiler.describe_compiler()
    except UnsupportedError as error:
        return str(error)


def find_sources(jaxpr: Any) -> set[str]:
    """The C++ of the kernels that a traced program calls."""
    kernels = (x.params.get("kernel") for x in operations(jaxpr))
    return {x.source for x in kernels if isinstance(x, Kernel)}


def register_sources(sources: set[str]) -> None:
    """Make these kernels callable by a program that another process compiled."""
    for source in sources:
        cpu_compiler.build(source)


BACKEND = Backend("kernel", _refusal, _suits, _records)
