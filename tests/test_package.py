"""The promises that a release makes: its names and its layers."""

import ast
import dataclasses
import enum
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest
from optional import import_or_skip

import jaxstab as js
from jaxstab import cli
from jaxstab.bounds.loss import LossSplit
from jaxstab.certificates.certificate import Gap
from jaxstab.ope.results.evaluation import Estimate
from jaxstab.studies.metrics import Snapshot

HERE = Path(__file__).parent
SOURCE = HERE.parent / "jaxstab"


def signature(name, function):
    """A line for each parameter, so that adding one changes no other line."""
    yield name
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if p.kind is p.KEYWORD_ONLY else f"position {position}"
        default = (
            "" if p.default is p.empty or p.default is dataclasses.MISSING else f"={p.default!r}"
        )
        default = re.sub(r" at 0x\w+", "", default)
        if not p.name.startswith("_"):
            yield f"{name}({p.name}{default}) {place}"


def members(name, cls):
    fields = (
        {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else ()
    )
    for attribute in dir(cls):
        if attribute[0] != "_" and attribute not in fields and not hasattr(float, attribute):
            member, full = getattr(cls, attribute), f"{name}.{attribute}"
            yield from signature(full, member) if callable(member) else [full]


def names(module):
    own = (n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__)
    for short in getattr(module, "__all__", None) or [n for n in own if n[0] != "_"]:
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if inspect.ismodule(value):
            yield from names(value)
        elif isinstance(value, enum.EnumType):
            yield from (f"{name}.{member.name} = {member.value}" for member in value)
        else:
            yield from signature(name, value)
            yield from members(name, value) if inspect.isclass(value) else ()


def choices(kind):
    if typing.get_origin(kind) is typing.Literal:
        return typing.get_args(kind)
    return [choice for part in typing.get_args(kind) for choice in choices(part)]


def flags(name, command):
    settings = cli._setting_flags(command) if issubclass(command, cli.StudyCommand) else []
    for flag, kind, field in cli._own_flags(command) + settings:
        yield f"jaxstab {name} {flag}"
        yield from (f"jaxstab {name} {flag} takes {choice}" for choice in choices(kind))
        if field is not None and field.default is not dataclasses.MISSING:
            yield f"jaxstab {name} {flag} defaults to {field.default!r}"


def public_api():
    yield from names(js)
    # Users are handed these, and read their fields.
    for cls in Gap, Estimate, LossSplit, Snapshot:
        yield from signature(cls.__name__, cls)
    for name, command in cli._COMMANDS.items():
        yield from flags(name, command)


def test_the_public_names_and_signatures_are_pinned():
    pinned, present = set((HERE / "public_api.txt").read_text().splitlines()), set(public_api())
    assert sorted(pinned - present) == [], "a released name or signature has changed"
    assert sorted(present - pinned) == [], "add these lines to public_api.txt"


BASE = {"numerics", "data", "models"}
UP_TO_BOUNDS = BASE | {"engine", "algorithms", "problems", "bounds"}
BELOW_STUDIES = UP_TO_BOUNDS | {"metrics"}
MAY_IMPORT = {
    "numerics": set(),
    **dict.fromkeys(["data", "codegen", "log_io"], frozenset({"numerics"})),
    **dict.fromkeys(["models", "problems"], BASE),
    "engine": BASE | {"codegen"},
    "metrics": BASE | {"problems"},
    "report": {"numerics", "metrics"},
    "algorithms": BASE | {"engine"},
    "bounds": UP_TO_BOUNDS,
    "studies": BELOW_STUDIES,
    "sweeps": BELOW_STUDIES | {"studies"},
    "comparisons": BELOW_STUDIES | {"studies", "sweeps"},
    "certificates": BELOW_STUDIES,
    "ope": BELOW_STUDIES | {"studies", "certificates", "log_io"},
}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    wrong = []
    for file in SOURCE.glob("*/**/*.py"):
        layer = file.relative_to(SOURCE).parts[0]
        for name in imports(file):
            package, target, *_ = [*name.split("."), "everything"]
            upward = layer != "cli" and target not in {layer, *MAY_IMPORT[layer]}
            if (package == "tyro" and layer != "cli") or (package == "jaxstab" and upward):
                wrong.append(f"{layer}/{file.name} imports {name}")
    assert wrong == []


def test_no_module_uses_another_s_private_names():
    """A class may extend its base's private methods, through `self`, `cls` or `super()`."""
    wrong = []
    for file in SOURCE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
        own = {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
        own |= {n.id for n in nodes if isinstance(n, ast.Name)} | {"_replace", "_asdict"}
        attributes = [n for n in nodes if isinstance(n, ast.Attribute) and n.attr[0] == "_"]
        own |= {n.attr for n in attributes if ast.unparse(n.value) in ("self", "cls", "super()")}
        used = {n.attr for n in attributes} - own
        used |= {name.rpartition(".")[2] for name in imports(file)}
        wrong += [f"{file.name}: {name}" for name in used if re.match("_[^_]", name)]
    assert wrong == []


@pytest.mark.slow
def test_importing_changes_nothing():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxstab
assert not {"pandas", "xarray"} & set(sys.modules) and set(jaxstab.__all__) <= set(dir(jaxstab))
from jaxstab import *
assert all(jax.config.values[name] == value for name, value in before.items())
jax.config.update("jax_num_cpu_devices", 2)  # Raises if an array has been made.
assert not {"matplotlib", "tyro", "h5py", "gymnasium", "numba"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_only_a_package_that_is_not_installed_skips_a_test(tmp_path, monkeypatch):
    (tmp_path / "installed_package.py").write_text("import missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(pytest.skip.Exception, match="missing_package is not installed"):
        import_or_skip("missing_package.module")
    with pytest.raises((ModuleNotFoundError, pytest.skip.Exception)) as raised:
        import_or_skip("installed_package")
    assert raised.type is ModuleNotFoundError


def test_the_parser_of_logs_imports_no_inference():
    source = (HERE.parent / "jaxstab/log_io/parser.py").read_text()
    assert "def parse_log" in source and "log_io.conventions" not in source
