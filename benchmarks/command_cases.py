"""The cases of `benchmarks.speed` that are whole processes of the command line.

A cold call has empty caches. A warm one is a new process with a new output directory.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jaxstab
from benchmarks.harness import Case
from benchmarks.log_cases import write_cart_pole


def run_python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(jaxstab.__file__).parents[1])}
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, *arguments]
        subprocess.run(command, cwd=directory, env=environment, capture_output=True, check=True)


def run_command(command, argument):
    run_python("-m", "jaxstab", *(word.format(argument) for word in command.split()))


def create_case(size, unit, command, prepare=None):
    floor = {"`import jax`": lambda _: run_python("-c", "import jax")}
    return Case(size, unit, partial(run_command, command), floor, prepare=prepare)


def create_log_case(command):
    return create_case(10_000, "rows", f"{command} --discount 0.99", write_cart_pole)


CASES = {
    "`jaxstab sweep`": create_case(50, "seeds", "sweep --seeds {}"),
    "`jaxstab residual`": create_case(50, "seeds", "residual --seeds {}"),
    "`jaxstab policy-iteration`": create_case(50, "seeds", "policy-iteration --seeds {}"),
    "`jaxstab bounds`": create_case(20, "seeds", "bounds --seeds {}"),
    "`jaxstab evaluate`": create_log_case("evaluate {} --policy uniform"),
    "`jaxstab compare`": create_log_case("compare {} --policy logged uniform"),
    "`jaxstab improve`": create_log_case("improve {}"),
    "`jaxstab certify`": create_log_case("certify {} --policy uniform"),
}
