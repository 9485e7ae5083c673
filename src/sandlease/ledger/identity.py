"""Tells a ledger that was moved or restored from a copy, which must never touch the original's."""

import secrets
import socket
from pathlib import Path

from msgspec import Struct, structs

from sandlease.host.processes import boot_id, machine_id
from sandlease.ledger import sandboxes
from sandlease.ledger.rows import RESOURCES
from sandlease.ledger.table import Db, Table


class _Place(Struct, frozen=True):
    """Where the ledger was last opened. What the system doesn't tell is empty."""

    id: str
    machine: str
    host: str
    boot: str
    path: str
    device: str
    inode: str


_IDENTITY = Table("identity", _Place)


def identify(db: Db, path: Path) -> str:
    file = path.stat()
    here = _Place(
        secrets.token_hex(6),
        machine_id(),
        socket.gethostname(),
        boot_id(),
        str(path),
        str(file.st_dev),
        str(file.st_ino),
    )
    if last := _IDENTITY.first(db, "TRUE"):
        if (last.boot, last.device, last.inode) == (here.boot, here.device, here.inode):
            return last.id  # the very same file, by whatever path and from whatever container
        if not _is_same_ledger(last, here):
            sandboxes.disown_all(db)
        elif last.host == here.host or RESOURCES.count(db, "TRUE"):
            here = structs.replace(here, id=last.id)
        # Otherwise it may be one of many replicas of a machine image, and a new id loses nothing.
    _IDENTITY.delete(db, "TRUE")
    _IDENTITY.insert(db, here)
    return here.id


def _is_same_ledger(last: _Place, here: _Place) -> bool:
    same_path, same_inode = last.path == here.path, last.inode == here.inode
    if last.machine and here.machine:
        return last.machine == here.machine and (same_path or same_inode)
    return same_inode and (same_path or last.device == here.device)
