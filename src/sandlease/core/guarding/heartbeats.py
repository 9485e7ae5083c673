"""How a warden vouches for the owners of its pid namespace, whom no process elsewhere can see.

It records a heartbeat now and then, and holds a lock for as long as it lives. The lock speaks for
it when it can't beat: its container is frozen, or the machine has only just woken.
"""

import fcntl
import hashlib
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from sandlease.host import descriptors
from sandlease.host.processes import own_space
from sandlease.ledger.table import Db

INTERVAL = 30.0
_KEPT_FOR = 86400.0


def take_lock(home: Path, scope: str = "") -> IO[bytes]:
    """The wardens of one namespace share it, or with a scope those that guard that scope."""
    lock = _lock_file(home, scope or own_space()).open("ab")
    fcntl.flock(lock, fcntl.LOCK_SH)
    return lock


def beat(db: Db) -> None:
    db.execute("DELETE FROM heartbeats WHERE time < ?", (time.time() - _KEPT_FOR,))
    _record(db, own_space())


def beat_for_the_living(db: Db, home: Path, spaces: Iterable[str]) -> None:
    for space in spaces:
        if has_warden(home, space):
            _record(db, space)


def latest(db: Db) -> dict[str, float]:
    return dict(db.execute("SELECT space, time FROM heartbeats"))


def _record(db: Db, space: str) -> None:
    db.execute("DELETE FROM heartbeats WHERE space = ?", (space,))
    db.execute("INSERT INTO heartbeats VALUES (?, ?)", (space, time.time()))


def has_warden(home: Path, space_or_scope: str) -> bool:
    try:
        with _lock_file(home, space_or_scope).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing it wouldn't do, had we forked meanwhile
    except OSError as error:
        return isinstance(error, BlockingIOError) or descriptors.ran_out(error)  # or may have
    return False


def _lock_file(home: Path, space: str) -> Path:
    return home / "wardens" / f"{hashlib.sha256(space.encode()).hexdigest()[:16]}.space"
