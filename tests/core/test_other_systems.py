"""What can be shown of macOS and Windows from here."""

import os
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
