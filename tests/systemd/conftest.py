"""One emulated machine serves the whole suite, since a boot costs a minute."""

import json
import re
import secrets
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest

from tests.support.images import busybox_archive
from tests.support.systemd import VENV, Machine

_PRELUDE = """import os, signal, subprocess, sys, time
from kernel import *
from sandlease import Drive, Pool, Sandbox, Snapshot
"""


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:  # emulated, and beside other suites
            item.add_marker(pytest.mark.timeout(1800))


@pytest.fixture(scope="package")
def machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machine")
    machine = Machine(folder)
    machine.install()
    shutil.copy(Path(__file__).with_name("kernel.py"), machine.files)
    shutil.copy(busybox_archive(), machine.files / "busybox.tar")
    try:
        machine.boot()
        yield machine
    finally:
        machine.cut_power()
        shutil.rmtree(folder)


class Home:
    """A new state home in the machine. `place` is a command that runs another, as `ssh` does."""

    def __init__(self, machine, path=None):
        self._machine = machine
        self.path = path or f"/var/tmp/homes/{secrets.token_hex(4)}"
        machine.run(f"mkdir -p -m 777 /var/tmp/homes {self.path}")

    def command(self, code):
        """Save the program, and return a command for it that needs no quoting."""
        file = f"{self.path}/{secrets.token_hex(4)}.py"
        self._machine.run(f"printf %s {shlex.quote(_PRELUDE + textwrap.dedent(code))} >{file}")
        variables = f"SANDLEASE_HOME={self.path}/state SANDLEASE_PROVIDER=local"
        return f"env {variables} PYTHONPATH=/opt/tests {VENV}/bin/python {file}"

    def start(self, place, code):
        """Start a service, with a `place` that doesn't wait for it. Return the unit's name."""
        self._machine.run(f"{place} {self.command(code)}")
        return re.search(r"--unit (\S+)", place)[1] + ".service"

    def wait_for_file(self, unit, name):
        file = f"{self.path}/{name}"
        self._machine.wait_until(f"test -s {file} || ! systemctl is-active --quiet {unit}")
        return self._machine.run(f"cat {file} || ! journalctl --no-pager --unit {unit}")

    def run(self, place, code):
        """Return what the program gave to `report`."""
        output = self._machine.run(f"{place} {self.command(code)} </dev/null")
        return json.loads(output.splitlines()[-1])


@pytest.fixture
def home(machine):
    yield Home(machine)
    # Whatever is left would take its share of the one processor from the next test.
    machine.run("""
        systemctl kill --signal KILL 'sandlease-*.scope' 'test-*.service' || true
        systemctl kill --signal KILL user-1000.slice || true
        systemctl stop user-1000.slice 'sandlease-*.scope' 'test-*.service'
    """)
