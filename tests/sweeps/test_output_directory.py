"""An output directory resumes, grows, and loses nothing."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy
import xarray as xr

import jaxstab as js
from jaxstab.numerics.record import Record
from jaxstab.sweeps import files, output_directory, plan


def test_more_seeds_compute_only_the_new_ones(tmp_path, chunks):
    toy.sweep(seeds=10, out=tmp_path, max_memory=200)
    chunks.clear()
    runs = toy.sweep(seeds=25, out=tmp_path)
    assert sorted(np.concatenate([chunk.seeds for chunk in chunks])) == list(range(10, 25))
    np.testing.assert_allclose(runs["value"], toy.expected(25), rtol=1e-6)
    chunks.clear()
    xr.testing.assert_equal(toy.sweep(seeds=4, out=tmp_path), runs.isel(seed=slice(4)))
    assert not chunks


def test_a_finished_directory_is_not_traced(tmp_path, monkeypatch):
    first = toy.sweep(seeds=5, out=tmp_path)
    monkeypatch.setattr(plan, "run_chunk", None)
    xr.testing.assert_identical(toy.sweep(seeds=5, out=tmp_path), first)
    monkeypatch.setattr(output_directory, "__version__", "another release, with other results")
    with pytest.raises(AttributeError, match="trace"):
        toy.sweep(seeds=5, out=tmp_path)


def test_a_finished_directory_of_built_in_parts_traces_nothing(tmp_path, monkeypatch):
    parts = js.BellmanResidual(10), js.LSTD(0.1), js.Baird()
    first = js.sweep(*parts, seeds=1, out=tmp_path)
    monkeypatch.setattr(js.BellmanResidual, "experiment", lambda *_: pytest.fail("it was traced"))
    monkeypatch.setattr(plan, "run_chunk", None)
    xr.testing.assert_identical(js.sweep(*parts, seeds=1, out=tmp_path), first)


def test_another_configuration_is_refused_by_name(tmp_path):
    toy.sweep(seeds=3, out=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"study\.length is 3 there and 2 here.*overwrite"):
        toy.sweep(toy.Toy(length=2), seeds=3, out=tmp_path)
    assert js.load(tmp_path).sizes["step"] == 3
    toy.sweep(toy.Toy(length=2), seeds=3, out=tmp_path, overwrite=True)
    assert js.load(tmp_path).sizes["step"] == 2
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_refusal_lists_every_value_of_an_axis_of_shapes(tmp_path):
    def run(**over):
        rule = js.TD(value=js.MLP())
        js.sweep(toy.Toy(), rule, js.BoyanChain(degree=1), seeds=1, over=over, out=tmp_path)

    run(hidden=[(8, 8)])
    with pytest.raises(ValueError, match=r"\(study\.length is 3 there and 2 or 4 here\)"):
        run(hidden=[(8, 8), (4, 4)], length=[2, 4])
    with pytest.raises(ValueError, match=r"hidden is \[8, 8\] there and \[4, 4\] or \[16\] here\)"):
        run(hidden=[(4, 4), (16,)])


def test_functions_are_told_apart_by_what_they_close_over(tmp_path):
    def run(rate):
        algorithm = js.FittedSARSA(optax.linear_schedule(rate, 0, 9), optimizer=optax.adam)
        return js.sweep(Constant(), algorithm, js.Baird(), seeds=1, out=tmp_path)

    class Constant(toy.Toy):
        def experiment(self, algorithm, problem):
            return lambda key: {"value": jnp.ones(3) * algorithm.step_size(0)}

    xr.testing.assert_equal(run(0.1), run(0.1))
    with pytest.raises(ValueError, match=r"algorithm\.step_size"):
        run(0.2)


def test_a_directory_keeps_what_cannot_be_recomputed_from_it(tmp_path):
    (tmp_path / "configuration.json").write_text("{}")
    with pytest.raises(ValueError, match="overwrite"):
        toy.sweep(seeds=5, out=tmp_path)
    toy.sweep(seeds=5, out=tmp_path, overwrite=True)
    for chunk in tmp_path.glob("chunks/*"):
        chunk.unlink()
    with pytest.raises(ValueError, match="holds 5 seeds"):
        toy.sweep(seeds=2, out=tmp_path)


@pytest.mark.slow
def test_new_values_compute_only_the_new_points(tmp_path, chunks):
    grids = [
        {"scale": [2], "ridge": [0.5], "discount": [0.2]},
        {"discount": [0.2], "scale": [3, 2], "algorithm.ridge": [0.5, 0.0]},
        {"length": [2, 3]} | toy.OVER,
    ]
    for over, seeds, new in zip(grids, (4, 4, 6), (4, 12, 24 * 6 - 16), strict=True):
        chunks.clear()
        runs = toy.sweep(seeds=seeds, over=over, out=tmp_path, max_memory=300)
        assert sum(chunk.runs for chunk in chunks) == new
    np.testing.assert_allclose(runs["value"].sel(length=3), toy.expected(6), rtol=1e-6)
    chunks.clear()
    xr.testing.assert_equal(toy.sweep(seeds=6, over=grids[-1], out=tmp_path), runs)
    assert not chunks
    with pytest.raises(ValueError, match=r"study\.scale is .* there and \[1, 3\] here"):
        toy.sweep(seeds=6, over=grids[-1] | {"scale": [1, 3]}, out=tmp_path)


def test_a_fixed_field_becomes_an_axis_and_an_algorithm_joins(tmp_path, chunks):
    js.sweep(toy.Toy(2), js.LSTD(0.5), js.Baird(discount=0.2), seeds=3, out=tmp_path)
    chunks.clear()
    parts = toy.Toy(), {"brm": js.BRM(), "lstd": js.LSTD()}, js.Baird()
    runs = js.sweep(*parts, seeds=3, over=toy.OVER, out=tmp_path)
    assert sum(chunk.runs for chunk in chunks) == 23 * 3
    np.testing.assert_allclose(runs["value"], [toy.expected(3)] * 2, rtol=1e-6)


def test_a_new_field_at_its_default_changes_nothing(tmp_path, chunks):
    def lstd(**fields):
        own = [(name, float, dataclasses.field(default=0.0)) for name in ["ridge", *fields]]
        methods = {"solve": js.LSTD.solve}
        return dataclasses.make_dataclass("Mine", own, namespace=methods)(**fields)

    js.sweep(toy.Toy(), lstd(), js.Baird(), seeds=2, out=tmp_path)
    with pytest.raises(ValueError, match=r"algorithm\.extra is 0\.0 there and 1\.0 here"):
        js.sweep(toy.Toy(), lstd(extra=1.0), js.Baird(), seeds=2, out=tmp_path)
    chunks.clear()
    js.sweep(toy.Toy(), lstd(extra=0.0), js.Baird(), seeds=2, out=tmp_path)
    assert not chunks


@pytest.mark.slow
def test_every_changed_byte_of_a_chunk_is_noticed_or_harmless(tmp_path):
    toy.sweep(seeds=2, over=None, out=tmp_path)
    file = next(tmp_path.glob("chunks/*.npz"))
    whole, (chunk, arrays) = file.read_bytes(), files.read_chunk(file)
    random, noticed = np.random.default_rng(0), 0
    for index in range(len(whole)):
        for mask in (1, 128, random.integers(1, 256)):
            file.write_bytes(whole[:index] + bytes([whole[index] ^ mask]) + whole[index + 1 :])
            if (found := files.read_chunk(file)) is None:
                noticed += 1
            else:
                np.testing.assert_equal((vars(found[0]), found[1]), (vars(chunk), arrays))
    assert noticed > 2 * len(whole)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:8] + b"c" + b[9:]]
)
def test_a_damaged_chunk_is_recomputed(tmp_path, chunks, damage):
    whole = toy.sweep(seeds=40, out=tmp_path)
    victim = next(tmp_path.glob("chunks/*.npz"))
    victim.write_bytes(damage(victim.read_bytes()).replace(b"seeds", b"seedz", 1))
    chunks.clear()
    xr.testing.assert_equal(toy.sweep(seeds=40, out=tmp_path), whole)
    assert 0 < sum(len(chunk.seeds) for chunk in chunks) <= 16


def test_seeds_that_only_the_results_hold_are_not_replaced(tmp_path):
    toy.sweep(seeds=40, out=tmp_path, chunk_size=5)
    for file in tmp_path.glob("chunks/*.npz"):
        if 20 in np.load(file)["seeds"]:
            file.unlink()
    with pytest.raises(ValueError, match="holds 40 seeds, which 5 would replace"):
        toy.sweep(seeds=5, out=tmp_path)
    assert js.load(tmp_path).sizes["seed"] == 40


@pytest.mark.parametrize("record", [{}, {"configuration": {"lr": 1}}, {"configuration": 3}])
def test_a_foreign_configuration_is_kept(tmp_path, record):
    text = json.dumps({"format_version": 1} | record)
    (tmp_path / "configuration.json").write_text(text)
    with pytest.raises(ValueError, match=r"configuration\.json is missing, damaged or foreign"):
        toy.sweep(seeds=1, out=tmp_path)
    assert (tmp_path / "configuration.json").read_text() == text


def test_unreadable_results_are_set_aside(tmp_path):
    runs = toy.sweep(seeds=2, out=tmp_path)
    (tmp_path / "results.nc").write_text("mine")
    with pytest.warns(RuntimeWarning, match="It is kept as"):
        toy.sweep(seeds=2, out=tmp_path)
    assert [file.read_text() for file in tmp_path.glob("unreadable-*")] == ["mine"]
    xr.testing.assert_equal(js.load(tmp_path), runs)


def test_the_kind_of_random_bits_is_recorded(tmp_path):
    toy.sweep(seeds=2, out=tmp_path)
    with jax.threefry_partitionable(False), pytest.raises(ValueError, match="jax_threefry_part"):
        toy.sweep(seeds=2, out=tmp_path)


def test_names_in_any_script_survive_the_file(tmp_path):
    class Greek(Record):
        λ: float = 1.0
        größe: str = "klein"

        def coordinates(self, algorithm, problem):
            return {"误差": {"шаг": None}}

        def experiment(self, algorithm, problem):
            return lambda key: {"误差": self.λ * jnp.ones(2)}

    over = {"λ": [1, 2], "größe": ["小", "groß"]}
    runs = js.sweep(Greek(), {"тд": js.LSTD()}, js.Baird(), seeds=1, over=over, out=tmp_path)
    xr.testing.assert_identical(js.load(tmp_path), runs)
    assert runs["误差"].sel(λ=2, größe="小").values.ravel().tolist() == [2, 2]
