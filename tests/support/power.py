"""Cuts the power to a state home, which lies on a small ext4 of the test's own."""

import fcntl
import os
import struct
import subprocess
import sys

from tests.support.requirements import require, require_programs, require_root
from tests.support.users import REPOSITORY

_SHUTDOWN, _WITHOUT_FLUSHING_THE_JOURNAL = 0x8004587D, 2

# The loop device is held open between the two mounts, or the home would look like a copy.
# Each script has a pid namespace, so all that it started ends with it.
_TWO_BOOTS = """
boot() { unshare --pid --fork --kill-child --mount-proc sh -c '"$@"; exit $?' sh "$0" -c "$1"; }
mount -o loop "$1.ext4" "$1"
device=$(findmnt -no SOURCE "$1")
exec 9<"$device"
boot "$2" 9<&-
umount "$1"
until [ ! -e "/sys/fs/ext4/${device##*/}" ]; do sleep 0.05; done
mount "$device" "$1"
boot "$3" 9<&-
"""
_IMPORTS = "import os, sys\nfrom sandlease import *\nfrom tests.support.power import cut\n"


def cut(names_first=True):
    """With `names_first`, as seconds after a write: its name is on disk, and not its bytes."""
    disk = os.path.dirname(os.environ["SANDLEASE_HOME"])
    with open(f"{disk}/bystander", "w") as file:
        if names_first:
            os.fsync(file.fileno())
        sys.stdout.flush()
        fcntl.ioctl(file, _SHUTDOWN, struct.pack("I", _WITHOUT_FLUSHING_THE_JOURNAL))
    os._exit(0)


def across_a_cut(folder, before, after, env=None):
    """Run the script `before`, which ends in `cut()`, and then `after`. Return what they print."""
    require_root()
    require_programs("unshare", "mkfs.ext4", "findmnt")
    require(os.path.exists("/dev/loop-control"), "needs loop devices")
    (disk := folder / "disk").mkdir()
    subprocess.run(["mkfs.ext4", "-q", f"{disk}.ext4", "2G"], check=True, capture_output=True)
    scripts = (_IMPORTS + before, _IMPORTS + after)
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-ec", _TWO_BOOTS, sys.executable, disk, *scripts],
        env={**os.environ, **(env or {}), "SANDLEASE_HOME": f"{disk}/home"},
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
        timeout=900,
    )
    os.unlink(f"{disk}.ext4")
    assert done.returncode == 0, done.stderr
    return done.stdout
