"""What can be shown of macOS and Windows from here."""

import os
import subprocess
import sys
import types

import psutil
import pytest

from sandlease.host import processes


@pytest.mark.skipif(sys.platform != "linux", reason="moves the boot time of psutil for Linux")
def test_a_corrected_clock_leaves_an_owner_alive_where_psutil_is_asked(monkeypatch):
    """psutil shifts `create_time` by the change of the boot time, on Linux as on macOS."""
    monkeypatch.setattr(processes, "sys", types.SimpleNamespace(platform="darwin"))
    owner, created = processes.identify(os.getpid()), psutil.Process().create_time()
    corrected = psutil.boot_time() + 5
    monkeypatch.setattr("psutil._pslinux.boot_time", lambda: corrected)
    assert psutil.Process().create_time() != created

    assert processes.is_alive(owner)
    pid, _, space = owner.split("/", 2)
    assert processes.is_alive(f"{pid}/1.5/{space}") is False, "a pid that was used again"


def as_on_windows(source):
    """The standard library is loaded first, since it would look for Windows' own modules."""
    prelude = """if True:
        import asyncio, pkgutil, ssl, sys
        import anyio, click, platformdirs, pytest
        sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios", "tty"]))
        sys.platform = "win32"
    """
    program = [sys.executable, "-c", f"{prelude}\n{source}"]
    return subprocess.run(program, capture_output=True, text=True)


@pytest.mark.parametrize(
    "source",
    [
        "from sandlease import Sandbox",
        "from sandlease.providers.docker import DockerProvider",
        "from sandlease.providers.local import LocalProvider",
        "from sandlease.testing import ProviderConformance",
    ],
)
def test_an_import_on_windows_names_wsl(source):
    assert "WSL 2" in as_on_windows(source).stderr.splitlines()[-1]


def test_the_command_on_windows_names_wsl():
    done = as_on_windows("from sandlease.cli import main; sys.argv[1:] = ['run', 'true']; main()")
    assert (done.returncode, len(done.stderr.splitlines())) == (125, 1)
    assert "WSL 2" in done.stderr


def test_the_pytest_plugin_breaks_no_other_suite_on_windows():
    assert as_on_windows("import sandlease.integrations.pytest_plugin").returncode == 0
