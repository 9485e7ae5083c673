"""Locks between tasks and processes, which end with their holder however it dies.

These are POSIX record locks. With `flock`, a child forked during a pull would keep the lock after
its parent was killed.
"""

import contextlib
import fcntl
import os
import threading
from collections.abc import AsyncIterator
from pathlib import Path
from weakref import WeakValueDictionary

import anyio
from anyio import to_thread

_RETRY_SECONDS = 0.02

# The kernel doesn't tell one holder in a process from another, so they take turns here first.
_turns: dict[tuple[int, Path], "_FileLock"] = {}
# The tasks of one event loop queue up, so that only the first of them has to poll.
_queues: WeakValueDictionary[tuple[int, int, Path], anyio.Lock] = WeakValueDictionary()


class _FileLock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._key = (os.getpid(), path)
        self._file: int | None = None

    async def try_acquire(self) -> bool:
        return _turns.setdefault(self._key, self) is self and await to_thread.run_sync(self._lock)

    def _lock(self) -> bool:
        while self._file is None:
            file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(file).st_nlink:  # Otherwise its last holder has just removed it.
                    self._file = file
            except (BlockingIOError, PermissionError):
                return False
            finally:
                if self._file is None:
                    os.close(file)
        return True

    def release(self) -> None:
        try:
            if self._file is not None:
                self._path.unlink(missing_ok=True)
                os.close(self._file)
        finally:
            if _turns.get(self._key) is self:
                del _turns[self._key]


@contextlib.asynccontextmanager
async def locked(path: Path, *, wait: bool = True) -> AsyncIterator[bool]:
    """Yields whether the lock is held, which without `wait` it may not be."""
    lock = _FileLock(path)
    queue = _queues.setdefault((os.getpid(), threading.get_ident(), path), anyio.Lock())
    async with queue if wait else contextlib.nullcontext():
        try:
            # The kernel's own wait can't be cancelled.
            while not (held := await lock.try_acquire()) and wait:  # noqa: ASYNC110
                await anyio.sleep(_RETRY_SECONDS)
            yield held
        finally:
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(lock.release)
