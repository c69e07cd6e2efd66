"""Imports of the libraries that orbigrad itself does not require."""

import importlib
import importlib.util
import os

import pytest


def import_optional(module_name):
    """Skip if the package is absent and ORBIGRAD_REQUIRE_EXTRAS is unset. A broken import fails."""
    package = module_name.partition(".")[0]
    if importlib.util.find_spec(package) is None and not os.environ.get("ORBIGRAD_REQUIRE_EXTRAS"):
        pytest.skip(f"{package} is not installed", allow_module_level=True)
    return importlib.import_module(module_name)
