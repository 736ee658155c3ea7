"""`overwrite=True` keeps the old results until the new ones are complete."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import toy

import jaxstab as js
from jaxstab.sweeps import files, results


class Killed(BaseException):
    """Stands for SIGKILL: no code under test catches it."""


def fail(*arguments, **keywords):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize(
    "target", [(files.np, "savez"), (results, "save")], ids=["chunk", "results"]
)
def test_a_failed_write_leaves_the_old_sweep_whole(tmp_path, monkeypatch, chunks, target):
    old = toy.sweep(seeds=6, out=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="saved before is whole"):
        patch.setattr(*target, fail)
        toy.sweep(seeds=3, root_seed=1, out=tmp_path, overwrite=True)
    chunks.clear()
    assert js.load(tmp_path).equals(old) and toy.sweep(seeds=6, out=tmp_path).equals(old)
    assert not chunks and not (tmp_path / ".replacement").exists()


def test_a_kill_at_any_file_operation_leaves_the_old_results_or_the_new(tmp_path, monkeypatch):
    old = toy.sweep(seeds=6, chunk_size=3, out=tmp_path / "old")
    options = {"seeds": 6, "chunk_size": 3, "root_seed": 1}
    new, resumed = toy.sweep(**options), set()
    for limit in itertools.count():
        out, calls = shutil.copytree(tmp_path / "old", tmp_path / str(limit)), itertools.count()

        def guard(method, calls=calls, limit=limit):
            def call(*arguments, **keywords):
                if next(calls) >= limit:
                    raise Killed
                return method(*arguments, **keywords)

            return call

        try:
            with monkeypatch.context() as patch:
                for name in "replace", "unlink":
                    patch.setattr(Path, name, guard(getattr(Path, name)))
                toy.sweep(**options, out=out, overwrite=True)
            break
        except Killed:
            assert js.load(out).equals(old)
        try:
            assert toy.sweep(**options, out=out).equals(new) and js.load(out).equals(new)
            resumed.add("new")
        except ValueError:
            assert toy.sweep(seeds=6, out=out).equals(old)
            resumed.add("old")
        seeds = [np.load(file)["seeds"] for file in out.glob("chunks/*.npz")]
        assert sorted(np.concatenate(seeds)) == list(range(6))
    assert resumed == {"old", "new"} and js.load(out).equals(new)
    assert sorted(x.name for x in out.iterdir()) == sorted(x.name for x in tmp_path.glob("old/*"))
