"""Importing a package that some tests need, and that may not be installed."""

import importlib
import importlib.util

import pytest


def import_or_skip(module_name):
    """Import a module, or skip the test if its top-level package is not installed.

    Any other failure is an error. `pytest.importorskip` would also skip an installed package that
    lacks a dependency or a submodule.
    """
    package_name = module_name.partition(".")[0]
    if importlib.util.find_spec(package_name) is None:
        pytest.skip(f"{package_name} is not installed", allow_module_level=True)
    return importlib.import_module(module_name)
