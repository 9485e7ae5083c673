"""Opens the ledger and runs its transactions, off the event loop."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import msgspec

from sandlease.errors import LedgerError
from sandlease.host.forks import before_fork, no_fork
from sandlease.host.worker import worker
from sandlease.ledger import ballast
from sandlease.ledger.identity import identify
from sandlease.ledger.schema import MIGRATIONS
from sandlease.ledger.table import Db

P = ParamSpec("P")
T = TypeVar("T")

_LOCK_TIMEOUT = 30.0
_FIXES = {
    sqlite3.SQLITE_FULL: "its disk is full. Free some space",
    sqlite3.SQLITE_IOERR: "its disk is full or failing. Free some space",
    sqlite3.SQLITE_CANTOPEN: "it can't be opened. Check its permissions and the free space",
    sqlite3.SQLITE_READONLY: "it is read-only. Check its permissions",
    sqlite3.SQLITE_BUSY: "another process keeps it locked. Resume or end that process",
}
_CORRUPT = "it is corrupt, and was left as it is. Restore it or move it away"


class Ledger:
    id: str
    """Marks this ledger's resources at providers."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.path = home / "ledger.db"
        self._db: Db | None = None
        before_fork(self._close)
        self._transact("BEGIN", lambda db: None)
        self._inode = self.path.stat().st_ino

    def is_in_place(self) -> bool:
        """False once its home has been deleted, whatever stands there now."""
        try:
            return os.stat(self.path).st_ino == self._inode
        except OSError:
            return False

    async def read(
        self, query: Callable[Concatenate[Db, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._run("BEGIN", lambda db: query(db, *args, **kwargs))

    async def write(
        self, query: Callable[Concatenate[Db, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """A cancellation arrives before the transaction or after its result, never between."""
        return await self._run("BEGIN IMMEDIATE", lambda db: query(db, *args, **kwargs))

    async def write_new(
        self, query: Callable[Concatenate[Db, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """For the record of something new, which a full disk refuses: the ballast isn't for it."""
        return await worker("ledger").run_in_turn(
            lambda: self._transact("BEGIN IMMEDIATE", lambda db: query(db, *args, **kwargs), False)
        )

    async def scrub(self) -> None:
        """Empty the write-ahead log, which still holds the values that deletions erased."""

        def checkpoint(db: Db) -> None:
            db.execute("PRAGMA busy_timeout = 50")
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            db.execute(f"PRAGMA busy_timeout = {_LOCK_TIMEOUT * 1000:.0f}")
            ballast.fill(self.home)

        await self._run("", checkpoint)

    async def _run(self, begin: str, query: Callable[[Db], T]) -> T:
        return await worker("ledger").run_in_turn(lambda: self._transact(begin, query))

    def _transact(self, begin: str, query: Callable[[Db], T], use_ballast: bool = True) -> T:
        with no_fork:
            while True:
                try:
                    db = self._db = self._db or self._open()
                    with db:
                        db.execute(begin)
                        return query(db)
                except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
                    raise
                except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
                    is_full = _code(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
                    if not (is_full and use_ballast and ballast.spend(self.home)):
                        fix = _FIXES.get(_code(error), _CORRUPT)
                        raise self._error(f"{error}; {fix}") from error

    def _close(self) -> None:
        # SQLite's locks belong to a process, so a connection that crosses a fork loses commits.
        if self._db:
            self._db.close()
            self._db = None

    def _open(self) -> Db:
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
                ballast.fill(self.home)
            file = self.path.stat()
        except OSError as error:
            raise self._error(f"{error.strerror}. Mend that") from error
        if file.st_uid != os.geteuid():
            raise self._error(f"it belongs to user {file.st_uid}. Run as that user")

        db = sqlite3.connect(
            self.path, timeout=_LOCK_TIMEOUT, isolation_level=None, check_same_thread=False
        )
        try:
            self._version(db)  # before anything writes
            _use_write_ahead_log(db)
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA secure_delete = ON")
            with db:
                db.execute("BEGIN IMMEDIATE")
                self._migrate(db)
                self.id = identify(db, self.path)
        except BaseException:
            db.close()
            raise
        return db

    def _version(self, db: Db) -> int:
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if version > len(MIGRATIONS):
            raise self._error(
                f"a newer Sandlease wrote it (format {version}; this one reads up to "
                f"{len(MIGRATIONS)}), and it was left as it is. Upgrade Sandlease"
            )
        return version

    def _migrate(self, db: Db) -> None:
        for version in range(self._version(db), len(MIGRATIONS)):
            for statement in MIGRATIONS[version].split(";"):
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {version + 1}")

    def _error(self, problem: str) -> LedgerError:
        return LedgerError(
            f"can't use the ledger {self.path}: {problem}, or set SANDLEASE_HOME to another folder"
        )


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _use_write_ahead_log(db: Db) -> None:
    # This one statement ignores the busy timeout when two processes open a new ledger at once.
    deadline = time.monotonic() + _LOCK_TIMEOUT
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)
        else:
            return
