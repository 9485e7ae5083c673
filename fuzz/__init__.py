"""Fuzz targets for the parsers that read untrusted input. docs/fuzzing.md describes them.

A target is a module in `targets` with three names:

    PARSERS       the modules whose coverage guides the fuzzer
    seeds()       inputs to start from
    check(data)   raises if a property doesn't hold for these bytes
"""

import importlib
import pkgutil
from pathlib import Path

TARGETS = [each.name for each in pkgutil.iter_modules([str(Path(__file__).parent / "targets")])]


def load(name):
    return importlib.import_module(f"fuzz.targets.{name}")
