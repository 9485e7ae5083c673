"""The plugin, as the entry point of this environment's own pytest."""

import subprocess
import sys

import pytest

from tests.integrations.frameworks import documented
from tests.local.kernel import folders
from tests.support.images import busybox_archive

UNRELATED = """
import sys, threading, psutil

def test_nothing_was_loaded_or_started(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("sandlease")
    assert {name for name in sys.modules if name.startswith("sandlease")} == {
        "sandlease", "sandlease.integrations", "sandlease.integrations.pytest_plugin"
    }
    assert threading.active_count() == 1
    assert not psutil.Process().children()
"""
LAYERED = """
import pytest

pytestmark = pytest.mark.sandbox(workdir="/module", setup="echo module > /tmp/by")

@pytest.fixture
def sandbox_options():
    return {"workdir": "/fixture", "env": {"FROM": "fixture"}}

@pytest.mark.sandbox(workdir="/test")
def test_the_closest_wins(sandbox):
    sandbox.files.write("/tmp/x", "")
    assert sandbox.run("echo $FROM $(cat /tmp/by) $PWD").stdout == "fixture module /test\\n"

def test_that_fails(sandbox):
    assert sandbox.run("test -e /tmp/x").exit_code == 0

@pytest.mark.sandbox("an-image")
def test_with_a_bad_marker(sandbox):
    pass
"""


@pytest.fixture
def run_pytest(tmp_path, monkeypatch):
    # Only our entry point is loaded. The other plugins of this environment are slow to start.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p sandlease")

    def run(source):
        (tmp_path / "test_it.py").write_text(source)
        argv = [sys.executable, "-m", "pytest", "--strict-markers", "--basetemp", "temporary"]
        return subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True).stdout

    return run


def test_a_suite_that_doesnt_use_it_pays_nothing(run_pytest, home):
    assert " 1 passed in " in run_pytest(UNRELATED)
    assert not home.exists()


def test_the_docs_example(run_pytest):
    assert " 2 passed in " in run_pytest(documented("import pytest", busybox_archive()))


def test_each_test_gets_a_new_sandbox_that_goes_however_it_ends(run_pytest, home):
    output = run_pytest(LAYERED)
    assert " 1 failed, 1 passed, 1 error in " in output
    assert "FAILED test_it.py::test_that_fails" in output
    assert "takes keywords only" in output
    assert not folders(home)
