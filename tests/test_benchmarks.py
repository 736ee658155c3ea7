"""Each benchmark checks that its versions agree, and exits with an error if they do not."""

import subprocess
import sys
from pathlib import Path

import pytest
from optional import import_or_skip


@pytest.mark.study
@pytest.mark.parametrize(
    "command",
    [
        "speed default BRM --scales 1 --repeats 1",
        "device --seeds 4 --mapping vmap --unroll 2 --chunk-size 3",
    ],
)
def test_the_baselines_agree_with_jaxstab(command):
    import_or_skip("numba")
    arguments = [sys.executable, "-m", *f"benchmarks.{command}".split()]
    done = subprocess.run(arguments, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.study
def test_each_version_of_the_default_sweep_agrees_with_float64_on_the_same_draws():
    import_or_skip("numba")
    baselines = import_or_skip("benchmarks.baselines")
    reference, draws = baselines.float64_reference(4), baselines.jaxstab_draws
    results = [baselines.jaxstab_sweep(4), baselines.plain_sweep(4)]
    results += [baselines.numba_sweep(4, draws), baselines.numpy_sweep(4, draws)]
    assert max(baselines.disagreement(x, reference) for x in results) < 1e-2


def test_the_device_benchmark_reports_a_failure_and_goes_on(monkeypatch, capsys):
    import_or_skip("numba")
    device = import_or_skip("benchmarks.device")

    def fail():
        raise RuntimeError("unsupported\nPTX version")

    rows = [("sweep", "kernel", 1, fail, None), ("sweep", "scan", 1, float, abs)]
    monkeypatch.setattr(device, "log_rows", lambda: rows)
    for name in "stability_rows", "network_rows", "closed_form_rows":
        monkeypatch.setattr(device, name, lambda flags: [])
    monkeypatch.setattr(sys, "argv", ["device"])
    with pytest.raises(SystemExit, match="failed on this device: sweep, kernel"):
        device.main()
    *_, failed, passed = capsys.readouterr().out.splitlines()
    assert "RuntimeError: unsupported PTX version" in failed and passed.startswith("| sweep | scan")
