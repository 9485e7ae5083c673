"""Lets a second run take only the tests that a first one skipped. `.ci/tests` says why."""

import json
import re
from pathlib import Path

_KEY = "sandlease/ran"
_ran = set()


def pytest_addoption(parser):
    parser.addoption(
        "--left-by",
        type=Path,
        metavar="CHECKOUT",
        help="leave out the tests that the last run in that checkout passed or failed",
    )


def pytest_runtest_logreport(report):
    if report.failed or (report.when == "call" and report.passed):
        _ran.add(_without_group(report.nodeid))


def pytest_sessionfinish(session):
    config = session.config
    if hasattr(config, "cache") and not hasattr(config, "workerinput"):
        config.cache.set(_KEY, sorted(_ran))


def pytest_collection_modifyitems(config, items):
    if checkout := config.getoption("--left-by"):
        ran = set(json.loads((checkout / ".pytest_cache/v" / _KEY).read_text()))
        done = {item for item in items if _without_group(item.nodeid) in ran}
        config.hook.pytest_deselected(items=list(done))
        items[:] = [item for item in items if item not in done]


def _without_group(test):
    """pytest-xdist adds to a test's id the group that `scheduling` gave it."""
    return re.sub(r"@tests/[\w./]*$", "", test)
