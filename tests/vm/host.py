"""What VMs have on this machine, in the kernel's word and the filesystem's."""

import contextlib
import os
import subprocess
import sys

import psutil

from sandlease.host.paths import state_home


def processes_of(text):
    """Those with this in an argument: a sandbox's key or a folder, so only the test's own."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(str(text) in argument for argument in process.cmdline()):
                found.append(process)
    return found


def qemus_of(text):
    found = []
    for process in processes_of(text):
        with contextlib.suppress(psutil.Error):
            if process.name().startswith("qemu-system"):
                found.append(process)
    return found


def key_of(box):
    return f"sl-{box.id.removeprefix('sb-')}-"


def qemu_of(box):
    (qemu,) = qemus_of(key_of(box))
    return qemu


def folders(key="*"):
    return list(state_home().glob(f"vm/v1/*/{key}"))


def boot_folder(box):
    (folder,) = folders(f"{key_of(box)}*/boot-*")
    return folder


@contextlib.contextmanager
def python(script, *arguments, env=None):
    """Another process, which is killed when the block ends."""
    with subprocess.Popen(
        [sys.executable, "-c", f"import sys, time\nfrom sandlease import *\n{script}", *arguments],
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, **(env or {})},
    ) as process:
        try:
            yield process
        finally:
            process.kill()
