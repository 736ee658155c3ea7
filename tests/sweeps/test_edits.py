"""A directory knows a user's code by what it computes, and so does a sweep without one."""

import json
import sys
import threading
import types

import jax
import numpy as np
import pytest
import toy
import xarray as xr
from jax.extend.core import Primitive

import jaxstab as js
from jaxstab.sweeps import trace
from jaxstab.sweeps.dataflow import program_digest
from jaxstab.sweeps.tolerance import find_mismatch

# A study that compiles in no time. Its one result is 4 numbers from `compute`.
STUDY = """
import dataclasses, jax, jax.numpy as jnp, numpy as np
class Study:
    def coordinates(self, algorithm, problem):
        return {"value": {"step": None}}
    def experiment(self, algorithm, problem):
        return lambda key: {"value": compute(jax.random.uniform(key, (4,)), algorithm.ridge)}
"""
EQUINOX = """
import equinox as eqx
class Net(eqx.Module):
    weights: jax.Array
    def __init__(self):
        self.weights = jnp.ones(8)
def compute(x, ridge): return x * Net().weights.sum()
"""
FLAX = """
import flax.linen as nn
class Inner(nn.Module):
    slope: float = 2.0
    def __call__(self, x): return self.slope * x
class Outer(nn.Module):
    @nn.compact
    def __call__(self, x): return Inner()(x)
def compute(x, ridge): return Outer().apply({}, x)
"""
DATACLASS = """
@dataclasses.dataclass
class Options:
    rate: float = 0.5
def compute(x, ridge): return Options().rate * x
"""
OPERATOR = """
class Scale:
    def __mul__(self, x): return 2 * x
def compute(x, ridge): return Scale() * x
"""
CUSTOM_VJP = """
same = jax.custom_vjp(lambda x: x)
same.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))
def compute(x, ridge): return x * jax.grad(lambda x: same(x).sum())(x)
"""
TABLE = """
TABLE = np.arange(5000.0)
def compute(x, ridge): return x * jnp.asarray(TABLE)[2500]
"""
CALLBACK = """
def compute(x, ridge): return jax.pure_callback(lambda x: 2 * x, x, x, vmap_method="sequential")
"""
LOOP = """
def compute(x, ridge):
    a = jnp.sin(x)
    b = jnp.cos(x)
    def step(w, _):
        u = a * w
        v = b + w
        return u - v, None
    return jax.lax.scan(step, x, length=3)[0]
"""
# The last bit decides all of a run but its first record.
CHAOS = """
def compute(x, ridge):
    def record(w, _):
        return jax.lax.fori_loop(0, 100, lambda _, w: FORMULA, w), w / 2
    return jax.lax.scan(record, x[0], length=4)[1]
"""
EDITS = {
    "equinox": (EQUINOX, "ones(8)", "ones(9)"),
    "flax": (FLAX, "2.0", "3.0"),
    "dataclass": (DATACLASS, "0.5", "0.5000001"),
    "operator": (OPERATOR, "2 * x", "2 / x"),
    "custom_vjp": (CUSTOM_VJP, "2 * g", "3 * g"),
    "table": (TABLE, "5000.0)", "5000.0); TABLE[2500] = 1"),
    "callback": (CALLBACK, "2 * x", "3 * x"),
    "operands": (LOOP, "a * w\n        v = b", "b * w\n        v = a"),
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Sweeps a script, which it loads anew, into the test's directory."""

    def run(source, study="Study", **options):
        monkeypatch.setitem(sys.modules, "mine", mine := types.ModuleType("mine"))
        exec(STUDY.replace("Study", study) + source, vars(mine))
        parts = vars(mine)[study](), js.LSTD(), js.Baird()
        return js.sweep(*parts, **{"seeds": 2, "out": tmp_path} | options)

    return run


@pytest.fixture
def upgrade(monkeypatch):
    """Makes it seem that the libraries have changed."""
    return lambda: monkeypatch.setattr(trace, "hash_libraries", lambda: "newer")


def contents(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_refused_and_loses_nothing(run, tmp_path, name):
    source, *edit = EDITS[name]
    first, stored = run(source), contents(tmp_path)
    with pytest.raises(ValueError, match=r"code of study.*seed \d's value is .* there.*overwrite"):
        run(source.replace(*edit))
    assert contents(tmp_path) == stored
    xr.testing.assert_identical(run(source), first)


def test_comments_names_and_moved_lines_compute_nothing(run, compilations):
    first = run(LOOP)
    moved = LOOP.replace("u = a * w\n        v = b + w", "v = b + w  # First.\n        u = a * w")
    compilations.clear()
    xr.testing.assert_equal(run(moved.replace("step", "update"), study="Renamed"), first)
    assert not compilations


@pytest.mark.slow
def test_other_code_for_the_same_numbers_is_checked_once(run, chunks):
    first = run(OPERATOR)
    for checked in 2, 0:
        chunks.clear()
        xr.testing.assert_equal(run(OPERATOR.replace("2 * x", "x + x")), first)
        assert sum(chunk.runs for chunk in chunks) == checked


@pytest.mark.slow
def test_an_edit_that_shows_in_one_run_of_an_unfinished_sweep_is_refused(run, tmp_path):
    source, options = "def compute(x, ridge): return x + ridge", {"seeds": 90}
    draws = run(source, over={"ridge": [0.0, 1.0]}, **options)["value"][0].values
    (tmp_path / "results.nc").unlink()
    rare = f"{source} + (ridge == 1) * (x == {draws[89, 3].item()})"
    with pytest.raises(ValueError, match="seed 89's value"):
        run(rare, seeds=100, over={"ridge": [2.0, 1.0, 0.0]})


def test_under_other_libraries_rounding_passes_and_an_edit_does_not(run, upgrade):
    """The result is a small difference, which rounding moves by a large share of itself."""
    source = "def compute(x, ridge): return (x + 100) / 3 - 100 / 3"
    first, other = run(source), source.replace("(x + 100) / 3", "x / 3 + 100 / 3")
    assert (run(other, out=None)["value"] != first["value"]).any()
    upgrade()
    with pytest.raises(ValueError, match="seed 0's value"):
        run(source.replace("(x +", "(1.01 * x +"))
    xr.testing.assert_equal(run(other), first)


@pytest.mark.slow
def test_under_other_libraries_a_chaotic_run_that_differs_is_refused(run, upgrade, tmp_path):
    source = CHAOS.replace("FORMULA", "3.9 * w * (1 - w)")
    first, other = run(source), CHAOS.replace("FORMULA", "3.9 * (w - w * w)")
    upgrade()
    with pytest.raises(ValueError, match="seed 0's value"):
        run(other.replace("w / 2", "w / 2.01"))
    with pytest.raises(ValueError, match="a chaotic fit can also cause this"):
        run(other)
    xr.testing.assert_equal(js.load(tmp_path), first)


@pytest.mark.slow
def test_under_other_libraries_a_run_that_diverged_is_known_by_its_start(run, upgrade):
    source = CHAOS.replace("FORMULA", "1.7 * w")
    first = run(source)
    assert np.isinf(first["value"][:, -1]).all()
    upgrade()
    with pytest.raises(ValueError, match="seed 0's value"):
        run(source.replace("w / 2", "w / jnp.where(w < 1, 3, 2)"))
    xr.testing.assert_equal(run(source.replace("1.7 * w", "w + 0.7 * w")), first)


@pytest.mark.parametrize(
    ("stored", "current", "is_refused"),
    [
        ({"x": [1.0, 2.0]}, {"x": [1.0005, 2.0]}, False),
        ({"x": [1.0, 2.0]}, {"x": [1.002, 2.0]}, True),
        ({"x": [1.0, 1e20]}, {"x": [1.1, 1e20]}, True),
        ({"x": 1e-8}, {"x": 2e-8}, True),
        ({"x": [[1.0, 1e-4]]}, {"x": [[1.0, 2e-4]]}, False),
        ({"x": 10.0, "x_gap": 1e-4}, {"x": 10.0, "x_gap": 2e-4}, False),
        ({"x": 10.0, "y_gap": 1e-4}, {"x": 10.0, "y_gap": 2e-4}, True),
        ({"x": [np.nan, np.inf]}, {"x": [np.inf, np.inf]}, False),
        ({"x": np.nan}, {"x": 1.0}, True),
        ({"x": 1.0}, {"x": np.nan}, True),
        ({"count": 10_000}, {"count": 10_001}, True),
        ({"flag": True, "x": 1.0}, {"flag": True, "x": 1.0}, False),
    ],
)
def test_the_tolerance_follows_the_magnitude_of_each_result(stored, current, is_refused):
    runs = ({name: np.array(x) for name, x in run.items()} for run in (stored, current))
    assert (find_mismatch(*runs, exact=False) is not None) == is_refused


@pytest.mark.slow
def test_one_sweep_after_an_upgrade_restores_the_exact_check(run, upgrade):
    run(DATACLASS)
    upgrade()
    run(DATACLASS)
    with pytest.raises(ValueError, match="code of study"):
        run(DATACLASS.replace("0.5", "0.5000001"))


def test_an_operation_that_holds_its_code_as_an_object_equals_no_other():
    """The kernel is such an operation."""
    hidden = Primitive("hidden")
    hidden.def_abstract_eval(lambda x, work: x)
    program = jax.make_jaxpr(lambda x: hidden.bind(x, work=object()))(1.0)
    assert program_digest(program, ["x"], ["y"]) != program_digest(program, ["x"], ["y"])


@pytest.mark.slow
def test_results_without_chunks_are_not_replaced_by_other_code(run, tmp_path, upgrade):
    first, edited = run(OPERATOR), OPERATOR.replace("2 * x", "3 * x")
    for chunk in tmp_path.glob("chunks/*"):
        chunk.unlink()
    with pytest.raises(ValueError, match="no chunk is left"):
        run(edited)
    upgrade()
    with pytest.warns(RuntimeWarning, match="earlier results are kept"):
        np.testing.assert_allclose(run(edited)["value"], 1.5 * first["value"], rtol=1e-6)
    xr.testing.assert_equal(js.load(next(tmp_path.glob("earlier-*.nc"))), first)


class Rate(toy.Toy):
    def experiment(self, algorithm, problem):
        return lambda key: {"value": jax.numpy.ones(3) * algorithm.step_size(2.0)}


@pytest.mark.slow
def test_functions_of_one_name_keep_their_own_runs(tmp_path, chunks):
    def values(*schedules):
        parts = Rate(), js.FittedSARSA(), js.Baird()
        runs = js.sweep(*parts, seeds=1, over={"step_size": schedules}, out=tmp_path)
        return runs["value"][:, 0, 0].values.tolist()

    double, triple, square = (lambda t: 2 * t), (lambda t: 3 * t), (lambda t: t * t + 1)
    assert values(double, triple) == [4, 6]
    chunks.clear()
    assert values(square, triple, double) == [5, 6, 4]
    assert len(chunks) == 1
    with pytest.raises(ValueError, match=r"algorithm\.step_size"):
        values(square, double)


def test_a_redefined_helper_is_traced_again_and_no_cache_is_cleared(compilations):
    def value():
        return js.sweep(Rate(), rule, js.Baird(), seeds=1)["value"].values.max()

    notebook, unrelated = {"rate": 2}, jax.jit(lambda x: x + 1)
    rule = js.FittedSARSA(jax.jit(lambda t: notebook["rate"] * t))
    assert (value(), unrelated(1)) == (4, 2)
    notebook["rate"] = 3
    assert value() == 6
    compilations.clear()
    assert (value(), unrelated(1)) == (6, 2)
    assert not compilations


def test_an_object_that_cannot_be_looked_into_resumes(tmp_path, chunks):
    class Locked:
        discount = 0.5

        def __init__(self):
            self.lock = threading.Lock()

        def sample(self, key, num_samples):
            raise NotImplementedError

    for _ in range(2):
        runs = js.sweep(toy.Toy(), js.LSTD(), Locked(), seeds=1, out=tmp_path)
    assert len(chunks) == 1
    assert json.loads(runs.attrs["configuration"])["problem"]["lock"]["class"] == "lock"
