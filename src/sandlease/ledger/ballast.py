"""Disk space that is set aside, because a sandbox that filled the disk must still be destroyed,
and that begins with a write to the ledger."""

import contextlib
import os
import shutil
from pathlib import Path

_SIZE = 2 << 20
# A little at a time, since a guest that is still writing takes whatever is left over.
_STEP = 128 << 10


def fill(home: Path) -> None:
    with contextlib.suppress(OSError):
        if shutil.disk_usage(home).free > 2 * _SIZE:
            with (home / "ballast").open("ab") as file:
                # Random, or a filesystem that compresses would set nothing aside.
                file.write(os.urandom(max(0, _SIZE - file.tell())))


def spend(home: Path) -> bool:
    """Free some of it. Say whether there was any."""
    try:
        size = (home / "ballast").stat().st_size
        os.truncate(home / "ballast", max(0, size - _STEP))
    except OSError:
        return False
    return size > 0
