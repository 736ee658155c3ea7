"""Write reference.md from the docstrings: python docs/make_reference.py"""

import dataclasses
import enum
import inspect
import re
from pathlib import Path

import jaxstab as js
from jaxstab.cli import field_docs

OPENING = """# Reference

Every public name, from its docstring. In Python, `help(js.sweep)` shows the same. This page is
made by `python docs/make_reference.py`."""


def signature(name, function):
    own = inspect.signature(function)
    kept = [p for p in own.parameters.values() if p.name != "self" and p.name[0] != "_"]
    plain = [p.replace(annotation=p.empty) for p in kept]
    shown = str(own.replace(parameters=plain, return_annotation=own.empty))
    shown = re.sub(r"<function (\w+) at \w+>", r"\1", shown)
    return name + shown.replace(repr(dataclasses.MISSING), "...")


def public_names(module):
    own = (n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__)
    for name in sorted(getattr(module, "__all__", None) or own, key=str.lower):
        value = getattr(module, name)
        if name[0] != "_" and not inspect.ismodule(value):
            yield f"{module.__name__}.{name}".replace("jaxstab", "js"), value
    for name in getattr(module, "__all__", ()):
        if inspect.ismodule(value := getattr(module, name)):
            yield from public_names(value)


def members(name, cls, described):
    """Fields and methods. One that was `described` under an earlier class is only named."""
    if isinstance(cls, enum.EnumType):
        yield from (f"- `{member.name}`: {member.message}" for member in cls)
        return
    yield from (f"- `{field}`: {text}" for field, text in field_docs(cls).items())
    fields = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else ()
    earlier = {}
    for attribute in dir(cls):
        member = getattr(cls, attribute)
        if attribute[0] == "_" or attribute in fields or hasattr(float, attribute):
            continue
        if not (callable(member) or isinstance(member, property)) or not inspect.getdoc(member):
            continue
        owner = next(base for base in cls.__mro__ if attribute in vars(base))
        if (first := described.setdefault((owner, attribute), name)) != name:
            earlier.setdefault(first, []).append(f"`{attribute}`")
            continue
        call = signature(attribute, member) if callable(member) else attribute
        yield f"- `{call}`: {' '.join(inspect.getdoc(member).split('>>>')[0].split())}"
    yield from (f"- As for `{first}`: {', '.join(names)}." for first, names in earlier.items())


def reference():
    names, described = dict(public_names(js)), {}
    index = ", ".join(f"[`{name}`](#{name.replace('.', '').lower()})" for name in names)
    parts = [OPENING, index]
    for name, value in names.items():
        parts.append(f"## {name}")
        if not isinstance(value, enum.EnumType):
            parts.append(f"`{signature(name.rpartition('.')[2], value)}`")
        parts.append(f"```text\n{inspect.getdoc(value)}\n```")
        if inspect.isclass(value):
            parts.append("\n".join(members(name, value, described)))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), "utf-8")
