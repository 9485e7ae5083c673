"""What the kernel and the disk say about a local sandbox."""

import contextlib
import json
import os
import secrets
import signal
from pathlib import Path

import psutil

from sandlease.host.paths import state_home
from tests.support.waiting import wait_until


def folders(home=None):
    return set((home or state_home()).glob("local/sandboxes/*/*"))


def folder_of(sandbox_id, home=None):
    (folder,) = (each for each in folders(home) if sandbox_id.removeprefix("sb-") in each.name)
    return folder


def record_of(sandbox_id, home=None):
    return json.loads((folder_of(sandbox_id, home) / "record.json").read_text())


def init_of(sandbox_id, home=None):
    return psutil.Process(record_of(sandbox_id, home)["pid"])


def fork_server_of(sandbox_id, home=None):
    server = init_of(sandbox_id, home).parent()
    assert server.name() == "sandlease-forks", "its fork server has left"
    return server


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_and_wait(process):
    process.send_signal(signal.SIGKILL)
    wait_until(lambda: has_ended(process), f"the end of {process}")


def marker():
    """A duration for `sleep` that no other process on the machine has."""
    return f"600.{secrets.randbelow(10**9):09d}"


def sleeping(duration):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cmdline() == ["sleep", duration]:
                found.append(process)
    return found


def cgroups_of(sandbox_id):
    paths = [Path(path) for path in record_of(sandbox_id)["cgroups"]]
    assert all(map(os.path.isdir, paths))
    return paths
