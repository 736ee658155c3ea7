"""The command line: flags from the commands' dataclasses, and errors as single sentences."""

import ast
import atexit
import contextlib
import dataclasses
import functools
import gc
import inspect
import io
import itertools
import sys
import textwrap
import types
import typing
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import tyro

import jaxstab
from jaxstab.cli.algorithms import PRESETS
from jaxstab.cli.bounds import Bounds
from jaxstab.cli.brm import PolicyIteration, Residual
from jaxstab.cli.common import StudyCommand
from jaxstab.cli.log_flags import LogFlags
from jaxstab.cli.logs import Certify, Compare, Evaluate, Improve
from jaxstab.cli.sweep import Sweep
from jaxstab.numerics.files import get_cache_directory
from jaxstab.sweeps import executables

_COMMANDS: dict[str, Any] = {
    "sweep": Sweep,
    "residual": Residual,
    "policy-iteration": PolicyIteration,
    "bounds": Bounds,
    "evaluate": Evaluate,
    "compare": Compare,
    "improve": Improve,
    "certify": Certify,
}
# The flag's type for each field whose Python type is too general to parse.
_FLAG_TYPES = {"step_size": float, "features": str, "lookahead_samples": int, "metrics": str}
_FLAG_TYPES |= {"max_ratio": float, "behavior_policy": str, "time_limit": int}
_FLAG_TYPES |= {"changed_fraction": float}
_PYTHON_ONLY = {"optimizer", "value", "state_value", "actor", "continuous_actions"}
_BASIS_HELP = (
    "one-hot, polynomial:DEGREE, fourier:ORDER or radial:CENTERS:WIDTH. For random-walk also "
    "tabular, inverted or dependent."
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    # Escape any character that the terminal cannot encode, so that the report still prints.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    name, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(jaxstab.__version__ if name == "--version" else _overview())
        return 0
    try:
        if name not in _COMMANDS:
            raise ValueError(f"The command must be one of {', '.join(_COMMANDS)}, got {name!r}.")
        command = _parse(name, flags)
        _use_compilation_cache()
        if arguments is None:
            _configure_process()
        command.run()
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"jaxstab: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("jaxstab: Interrupted. A sweep resumes with the same command.", file=sys.stderr)
        return 130
    return 0


def _overview() -> str:
    lines = [f"  {name:18}{cls.__doc__.split('.')[0]}." for name, cls in _COMMANDS.items()]
    usage = "usage: jaxstab COMMAND [flags]; jaxstab COMMAND --help lists the flags."
    return "\n".join([usage, "", *lines, "", "Example: jaxstab sweep"])


def _parse(name: str, flags: Sequence[str]) -> Any:
    cls = _COMMANDS[name]
    declared = _own_flags(cls)
    settings = _setting_flags(cls) if issubclass(cls, StudyCommand) else []
    # A log's conventions and columns are seldom needed, so --help lists them last.
    listed = sorted(declared + settings, key=lambda flag: hasattr(LogFlags, flag[0]))
    schema = dataclasses.make_dataclass("Flags", listed, kw_only=True)
    description = inspect.getdoc(cls)
    parsed: Any = tyro.cli(schema, args=flags, prog=f"jaxstab {name}", description=description)
    values = dict(vars(parsed))
    given = {key: value for key, *_ in settings if (value := values.pop(key)) is not None}
    return cls(**values, **({"settings": given} if settings else {}))


def _own_flags(cls: Any) -> list[Any]:
    """Return a flag for each field of the command's class, as (name, type, default) triples."""
    helps, kinds, flags = field_docs(cls), typing.get_type_hints(cls), []
    for field in dataclasses.fields(cls):
        if field.name == "settings":
            continue
        marks = [tyro.conf.Positional] if field.metadata.get("positional") else []
        meaning = field.metadata.get("help") or helps.get(field.name)
        kind = _marked(kinds[field.name], tyro.conf.arg(help=meaning), *marks)
        default = dataclasses.field(default=field.default, default_factory=field.default_factory)
        flags.append((field.name, kind, default))
    return flags


def _setting_flags(cls: Any) -> list[Any]:
    """A flag of one or more values for each field of the study, the algorithms and the problems."""
    owners: dict[str, dict[str, Any]] = {}
    for label, part in {"": cls.study, **cls.offered}.items():
        for field in dataclasses.fields(part):
            if field.init and field.name not in _PYTHON_ONLY:
                owners.setdefault(field.name, {})[label] = part
    flags = []
    for name, parts in owners.items():
        first = next(iter(parts.values()))
        item = _FLAG_TYPES.get(name) or typing.get_type_hints(first)[name]
        swept = " ".join(map(str, cls.grid.get(name, ())))
        defaults = (
            f"{label} {swept or PRESETS.get(label, {}).get(name, getattr(part, name))}".strip()
            for label, part in parts.items()
        )
        unset = "none" if name in ("max_ratio", "time_limit", "changed_fraction") else "automatic"
        mark = tyro.conf.arg(
            help=_BASIS_HELP if name == "features" else field_docs(first)[name],
            help_behavior_hint=f"(default: {', '.join(defaults)})".replace("None", unset),
            metavar=_metavar(item),
        )
        flags.append((name, _marked(types.GenericAlias(tuple, (item, ...)) | None, mark), None))
    return flags


def _marked(kind: Any, *marks: Any) -> Any:
    return Annotated[kind, *marks]


def _metavar(item: Any) -> str:
    options = (True, False) if item is bool else typing.get_args(item)
    return f"{{{','.join(map(str, options))}}} ..." if options else f"{item.__name__.upper()} ..."


@functools.cache
def field_docs(cls: type) -> dict[str, str]:
    """The docstring under each field, inherited fields included."""
    helps = {}
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        for field, below in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                helps[ast.unparse(field.target)] = " ".join(ast.literal_eval(below.value).split())
    return helps


def _configure_process() -> None:
    """Settings for a process that only runs one command, and so has patched no code."""
    executables.enabled = True
    # The garbage collector is slow to scan the libraries' objects, during imports and at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def _use_compilation_cache() -> None:
    """Keep compiled programs between runs, unless the user has set a directory or has no home."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    with contextlib.suppress(OSError, RuntimeError):
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory()))
