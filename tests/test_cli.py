import contextlib
import dataclasses
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxstab as js
from jaxstab import cli

LOG = Path(__file__).parent / "format_1/log.csv"
TINY = ["--seeds", "3", "--num-updates", "200", "--degree", "1"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "_use_compilation_cache", lambda: None)
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)


@pytest.mark.slow
@pytest.mark.optimized
def test_the_main_job_as_a_process(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, "-m", "jaxstab", "sweep", *TINY, "--out", "out"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert done.stderr == ""
    assert all(text in done.stdout for text in ("parameter_gap", "larger K", "more off-policy"))
    lines = done.stdout.splitlines()
    assert len(lines) <= 45 and max(map(len, lines)) <= 100 and "Next, " in done.stdout
    sizes = {"target_period": 4, "undersampling": 4, "seed": 3, "step": 2}
    assert dict(js.load("out/results.nc")["bellman_gap"].sizes) == sizes
    assert (tmp_path / "out/figure.png").read_bytes().startswith(b"\x89PNG")
    assert list(tmp_path.glob("cache/jaxstab/*run_chunk*"))


def heavy_imports(*flags):
    """What the command prints in a new process, and which slow libraries it loads."""
    script = f"""
import contextlib, sys
from jaxstab import cli
with contextlib.suppress(SystemExit):
    cli.main({list(flags)})
print(*sorted({{"pandas", "xarray", "matplotlib"}} & set(sys.modules)), file=sys.stderr)
"""
    environment = os.environ | {"XDG_CACHE_HOME": "cache"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    return done.stdout, done.stderr.split()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["sweep", "evaluate"])
def test_help_needs_no_tables(command):
    text, loaded = heavy_imports(command, "--help")
    assert "--algorithm" in text and loaded == []


@pytest.mark.parametrize("command", ["", *cli._COMMANDS])
def test_help_has_an_example_that_parses(command, capsys):
    with contextlib.suppress(SystemExit):
        cli.main([*command.split(), "--help"])
    assert max(map(len, capsys.readouterr().out.splitlines())) <= 100
    if command:
        own = cli._COMMANDS[command]
        example = re.search(r"Example: jaxstab (.*)", own.__doc__)[1].split()
        assert isinstance(cli._parse(example[0], example[1:]), own)


@pytest.mark.slow
def test_a_finished_directory_repeats_its_report_and_computes_nothing(tmp_path, capsys, chunks):
    flags = ["sweep", *TINY, "--out", "out"]
    cli.main(flags)
    first = capsys.readouterr().out
    chunks.clear()
    assert cli.main(flags) == 0 and capsys.readouterr().out == first
    assert not chunks
    for file in ("chunks/chunk-*", "results.nc", "figure.png"):
        next(tmp_path.glob(f"out/{file}")).unlink()
        assert cli.main(flags) == 0 and capsys.readouterr().out == first
    cli.main([*flags, "--seeds", "2"])
    assert "over 2 seeds" in capsys.readouterr().out


@pytest.mark.slow
def test_each_configuration_gets_a_directory_and_a_named_one_is_guarded(tmp_path, capsys):
    for flags in ([], ["--radius", "5"], ["--seeds", "4"]):
        assert cli.main(["sweep", *TINY, *flags]) == 0
    directories = list(tmp_path.glob("results/*"))
    assert sorted(js.load(directory).sizes["seed"] for directory in directories) == [3, 4]
    changed = ["sweep", *TINY, "--discount", "0.5", "--out", str(directories[0])]
    assert cli.main(changed) == 2
    assert "problem.discount is 0.99 there and 0.5 here" in capsys.readouterr().err
    assert cli.main([*changed, "--overwrite"]) == 0


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("residual --problem garnet --features polynomial:2 --num-samples 300 900", "slope"),
        ("policy-iteration --num-states 4 --algorithm lstd --num-iterations 3", "converged"),
        ("sweep --problem baird --algorithm lstd", "3 of 3 fits ended SINGULAR"),
    ],
)
@pytest.mark.slow
def test_the_other_studies_and_problems(flags, text, tmp_path, capsys):
    assert cli.main([*flags.split(), "--seeds", "3", "--out", "out"]) == 0
    assert text in capsys.readouterr().out
    assert (tmp_path / "out/figure.png").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("sweep --target-period 0", "target_period"),
        ("sweep --step-size -0.1", "step_size"),
        ("sweep --step-size nan", "step_size"),
        ("sweep --seeds -1", "seeds"),
        ("sweep --root-seed -1", "root_seed"),
        ("sweep --discount 1.5", "discount"),
        ("sweep --undersampling", "--undersampling"),
        ("sweep --ridge 1", "--ridge does not apply"),
        ("residual --features cubic", "--features must be"),
        ("swep", "'swep'"),
    ],
)
def test_bad_input_gets_one_line(flags, cause, tmp_path, capsys):
    assert cli.main(flags.split()) == 2
    error = capsys.readouterr().err
    assert cause in error and error.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_every_field_is_a_flag(capsys):
    with pytest.raises(SystemExit):
        cli.main(["sweep", "--help"])
    text = capsys.readouterr().out
    names = {
        f.name
        for cls in (js.Stability, js.FittedSARSA, js.BoyanChain)
        for f in dataclasses.fields(cls)
    }
    assert {name for name in names if f"--{name.replace('_', '-')}" not in text} == set()


@pytest.mark.slow
def test_algorithms_run_side_by_side_in_a_directory_that_python_began(capsys, chunks):
    parts = js.Stability(), js.TDRC(num_updates=200), js.BoyanChain(degree=1)
    js.sweep(*parts, seeds=3, out="out")
    chunks.clear()
    flags = ["sweep", *TINY, "--undersampling", "1", "--out", "out", "--algorithm", "tdrc"]
    assert cli.main(flags) == 0 and not chunks
    capsys.readouterr()
    assert cli.main([*flags, "td", "--target-period", "1", "9"]) == 0
    assert sum(chunk.runs for chunk in chunks) == 2 * 3
    text = capsys.readouterr().out
    assert text.index("--algorithm tdrc td\n  --target-period 1 9") < text.index(
        "Differences from tdrc"
    )


@pytest.mark.slow
def test_a_hidden_blow_up_is_named_and_a_users_figure_is_kept(tmp_path, capsys):
    (tmp_path / "figure.png").write_bytes(b"mine")
    flags = "--target-period 1 --undersampling 1 --step-size 1e6 --out . --overwrite"
    for _ in range(2):
        assert cli.main(["sweep", *TINY, *flags.split()]) == 0
    assert "projection onto radius 100 acted" in capsys.readouterr().out
    assert (tmp_path / "figure.png").read_bytes() == b"mine"
    assert sorted(file.name for file in tmp_path.glob("*.png")) == ["figure-2.png", "figure.png"]


@pytest.mark.slow
def test_a_network_with_a_trace_on_a_log_s_episodes_needs_no_sizes(capsys):
    rows = [f"{k // 4},{k % 4},{k % 3 % 2},{k},{int(k % 4 == 3)},0.5" for k in range(40)]
    Path("log.csv").write_text("\n".join(["episode,state,action,reward,done,propensity", *rows]))
    flags = "--log log.csv --discount 0.9 --policy uniform --network 2 --trace 0.5 --seeds 2"
    flags += " --sampling trajectory --order sequential --changed episode --num-updates 28"
    assert cli.main(["sweep", *flags.split(), "--out", "out"]) == 0
    assert "Each seed draws 28 rows" in capsys.readouterr().out
    assert (js.load("out")["parameter_gap"] > 0).all()


def test_a_report_survives_a_narrow_encoding(tmp_path, monkeypatch):
    rows = "state,action,reward,done\n" + "甲,治,1,1\n甲,治,0,1\n" * 3
    (tmp_path / "日志.csv").write_text(rows, "utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert cli.main(["evaluate", "日志.csv", "--discount", "1", "--policy", "logged"]) == 0
    assert rb"\u65e5\u5fd7.csv" in sys.stdout.buffer.getvalue()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps the memory of a process")
@pytest.mark.parametrize(
    "flags",
    [
        "residual --num-samples 1000000000",
        "residual --features fourier:1000000",
        "residual --features fourier:500000",
        "residual --features radial:1000000000:1",
        "sweep --problem garnet --num-states 100000",
        "sweep --problem chain-walk --num-states 1000000000",
        "sweep --num-updates 2000000000",
        "sweep --num-held-out 1000000000",
        "sweep --seeds 2000000000",
        "policy-iteration --num-iterations 1000000000",
        "bounds --setting brm --num-states 100000",
        f"evaluate {LOG} --discount .9 --policy uniform --algorithm sarsa --num-updates 2000000000",
    ],
)
def test_a_size_beyond_the_limit_is_refused(flags):
    cap = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (6 * 10**9,) * 2)"
    script = f"{cap}\nimport sys\nfrom jaxstab import cli\nsys.exit(cli.main(sys.argv[1:]))"
    command = [sys.executable, "-c", script, *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr[-1500:]
    assert re.search(r"(limit|over half|from 1 to).* [\d,.]{3}", done.stderr), done.stderr


@pytest.mark.slow
def test_one_command_compares_the_control_rules_on_a_log(capsys):
    js.collect("CartPole-v1", num_steps=300).to_csv("log.csv", index=False)
    flags = "sweep --log log.csv --discount 0.9 --simulator cart-pole --time-limit 20 --seeds 3"
    flags += (
        " --algorithm dqn cql --penalty 2 --network 4 --num-updates 20 --changed data --out out"
    )
    assert cli.main([*flags.split(), "--backend", "scan"]) == 0
    runs = js.load("out")
    rules = json.loads(runs.attrs["configuration"])["over"]["algorithm"]
    assert (rules["dqn"]["backup"], rules["cql"]["penalty"]) == ("max", 2)
    assert runs.sizes["step"] == 10 and 8 <= runs["return"].min() < runs["return"].max() <= 20
    assert "Final decisions" in capsys.readouterr().out
    labels = [panel.get_ylabel() for panel in js.plot(runs).axes]
    assert labels == ["Return", "Policy gap", "Return gap"]


def test_the_control_rules_start_from_networks_and_measure_decisions():
    flags = "--problem mountain-car --algorithm double-dqn iql --expectile 0.9 --network 8"
    (study, rules, problem), over, _ = cli._parse("sweep", flags.split()).plan()
    assert (rules["double-dqn"].backup, rules["iql"].expectile) == ("double", 0.9)
    assert [getattr(rules["iql"], x).hidden for x in js.IQL.networks] == [(8,)] * 3
    assert list(dict(study.metrics)) == ["policy_gap", "return", "return_gap"]
    assert (problem, over) == (js.MountainCar(), {"changed": ("data", "order", "rounding")})
    for flags, cause in {
        "--algorithm dqn --backup double": "dqn sets --backup itself",
        "--algorithm cql --simulator cart-pole": "--simulator applies only with --log",
        "--log . --out .": "would join the log",
        "--algorithm dqn --penalty 1": "--penalty does not apply",
    }.items():
        with pytest.raises(ValueError, match=cause):
            cli._parse("sweep", flags.split()).plan()
