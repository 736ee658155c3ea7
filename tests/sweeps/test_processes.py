"""Real processes: killed, out of disk, on several devices, and two together on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import toy
import xarray as xr

import jaxstab as js

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and limits")

# A sweep whose chunks take long enough for it to be stopped halfway.
RUN = """
import time
from jaxstab.sweeps.plan import Plan
run = Plan.run
Plan.run = lambda *arguments: time.sleep(0.3) or run(*arguments)
toy.sweep(seeds=200, chunk_size=4, out='out')
"""


@pytest.fixture
def start(tmp_path):
    processes = []

    def start(code, **variables):
        search_path = os.pathsep.join(map(str, Path(__file__).parents[1:3]))
        environment = os.environ | {"PYTHONPATH": search_path, "JAX_PLATFORMS": "cpu"} | variables
        interruptible = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
        command = [sys.executable, "-c", f"{interruptible}\nimport jax, toy\n{code}"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def finish(process):
    output = process.communicate(timeout=240)[0]
    return process.returncode, output


def saved_chunks(process, directory, count=2):
    deadline = time.monotonic() + 120
    while len(saved := set(directory.glob("chunks/*.npz"))) < count:
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return saved


def assert_resumes(directory, saved):
    assert not (directory / "results.nc").exists()
    runs = toy.sweep(seeds=200, out=directory)
    np.testing.assert_allclose(runs["value"], toy.expected(200), rtol=1e-6)
    files = set(directory.glob("chunks/*.npz"))
    assert saved < files
    assert sorted(np.concatenate([np.load(file)["seeds"] for file in files])) == list(range(200))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_a_killed_run_resumes_and_a_second_run_is_kept_out(start, tmp_path, name):
    process = start(RUN)
    saved = saved_chunks(process, tmp_path / "out")
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(ValueError, match="Another sweep is running"):
        toy.sweep(seeds=200, out=tmp_path / "out", overwrite=True)
    process.send_signal(getattr(signal, name))
    process.send_signal(signal.SIGCONT)
    assert finish(process)[0] != 0
    assert_resumes(tmp_path / "out", saved)


@pytest.mark.slow
def test_a_full_disk_spoils_nothing(start, tmp_path):
    before = toy.sweep(seeds=2, out=tmp_path / "out")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))"
    code, output = finish(start(f"{limit}\ntoy.sweep(seeds=200, out='out')"))
    assert code != 0 and "Could not write out/results.nc" in output
    assert js.load(tmp_path / "out").equals(before)
    assert not list(tmp_path.rglob("*.partial"))
    runs = toy.sweep(seeds=200, out=tmp_path / "out")
    np.testing.assert_allclose(runs["value"], toy.expected(200), rtol=1e-6)


@pytest.mark.slow
def test_several_devices_equal_one(start, tmp_path):
    parts = "js.Stability(20, 30, 50), js.FittedSARSA(num_updates=100), js.BoyanChain(degree=1)"
    call = f"js.sweep({parts}, seeds=7, over={{'target_period': [1, 9]}}"
    script = f"""
import jaxstab as js
{call}, out='all')
{call}, out='mesh', mapping='vmap', mesh=jax.make_mesh((2, 2), ('a', 'b')))
"""
    code, output = finish(start(script, JAX_NUM_CPU_DEVICES="5"))
    assert code == 0, output
    alone = eval(call + ")")
    for name, devices in [("all", "5 x cpu"), ("mesh", "4 x cpu")]:
        runs = js.load(tmp_path / name)
        assert runs.attrs["device"] == devices
        xr.testing.assert_allclose(runs, alone, rtol=1e-3, atol=1e-5)


def two_processes(start, code):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    join = (
        f"jax.distributed.initialize({address!r}, 2, {{}}, coordinator_bind_address={address!r}, "
        "cluster_detection_method='deactivate', heartbeat_timeout_seconds=15, "
        "shutdown_timeout_seconds=15)\n"
    )
    return [start(join.format(index) + code, JAX_NUM_CPU_DEVICES="2") for index in (0, 1)]


@pytest.mark.slow
def test_two_hosts_share_a_sweep_and_its_errors(start, tmp_path):
    toy.sweep(seeds=5, out=tmp_path / "out0")
    # The kernel refuses float64, and only process 0 can read that from the finished directory.
    refused = (
        "js.sweep(js.Stability(5, 5), js.TD(num_updates=2, value=js.MLP((2,))), js.Garnet(3), "
        "seeds=1, dtype='float64', out={!r})"
    ).format(str(tmp_path / "refused"))
    reason = eval(refused).attrs["fallback"]
    script = f"""
import jaxstab as js
assert {refused}.attrs['fallback'] == {reason!r}
"""
    script += """
import numpy as np, pytest
out = f'out{jax.process_index()}'
runs = toy.sweep(seeds=101, out=out)
np.testing.assert_allclose(runs['value'], toy.expected(101), rtol=1e-6)
with pytest.raises((ValueError, RuntimeError), match='another sweep|Process 0'):
    toy.sweep(seeds=3, root_seed=1, out=out)
"""
    for process in two_processes(start, script):
        code, output = finish(process)
        assert code == 0, output
    assert js.load(tmp_path / "out0").attrs["device"] == "4 x cpu"
    assert not (tmp_path / "out1").exists()


@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.slow
def test_a_lost_host_ends_the_run_and_leaves_it_resumable(start, tmp_path, lost):
    processes = two_processes(start, RUN)
    saved = saved_chunks(processes[0], tmp_path / "out")
    processes[lost].kill()
    assert finish(processes[1 - lost])[0] != 0
    assert_resumes(tmp_path / "out", saved)
