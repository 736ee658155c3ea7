import gc
import os
import shutil
import tempfile

# Each worker has one core, and OpenBLAS's threads spin while they wait for another.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Small programs compile for longer than they run. This reaches the processes that tests start, too.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# Kernels are cached for one run of the tests, and not in the user's own folder.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["XDG_CACHE_HOME"] = _cache.name

import jax
import pytest

from jaxstab.sweeps import plan

jax.config.update("jax_numpy_rank_promotion", "raise")
# Tracing makes many objects, and each full collection walks all that JAX has cached.
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True)
def compiler(request, monkeypatch):
    """A test that is marked `optimized` or `study` compiles as a user's program does."""
    optimized = any(request.node.get_closest_marker(name) for name in ("optimized", "study"))
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(int(not optimized)))
    jax.config.update("jax_disable_most_optimizations", not optimized)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def cxx():
    """For a test of the kernel, which needs a C++ compiler."""
    if not shutil.which("c++"):
        pytest.skip("There is no C++ compiler.")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """The names of the programs that XLA compiles during a test."""
    names = []

    def listen(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def chunks(monkeypatch):
    """The chunks that sweeps compute during a test."""
    seen, run = [], plan.Plan.run
    monkeypatch.setattr(
        plan.Plan, "run", lambda self, chunk: seen.append(chunk) or run(self, chunk)
    )
    return seen
