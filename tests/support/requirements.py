"""A suite whose engine is missing is skipped with the reason. In CI that is a failure."""

import importlib.util
import os
import shutil

import pytest


def require(condition, reason):
    if condition:
        return
    if os.environ.get("SANDLEASE_TEST_STRICT"):
        pytest.fail(f"CI must run every suite, but this one {reason}", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require_root():
    require(os.geteuid() == 0, "needs root")


def require_programs(*programs):
    for program in programs:
        require(shutil.which(program), f"needs the program {program}")


def require_modules(*modules):
    for module in modules:
        require(importlib.util.find_spec(module), f"needs the Python package {module}")
