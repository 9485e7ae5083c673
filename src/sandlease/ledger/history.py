"""Each sandbox's errors, oldest first."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime

from msgspec import Struct

from sandlease.contract import Fault
from sandlease.ledger.rows import LEASES
from sandlease.ledger.table import Db, Table
from sandlease.model.records import ErrorRecord

MAX_ENTRIES = 100
MAX_MESSAGE = 1000


class _Entry(Struct, kw_only=True):
    sandbox_id: str
    position: int
    code: str
    fatal: bool
    instance: int
    message: str
    time: float
    fault_id: str | None


_ERRORS = Table("errors", _Entry)


def add(db: Db, sandbox_id: str, faults: Iterable[Fault], fatal: bool = False) -> None:
    """Record faults, each id once. Only the first fatal one counts as fatal."""
    # A provider reports its whole list each time. What was evicted must not come back as new.
    for fault in list(faults)[-MAX_ENTRIES // 2 :]:
        lease = LEASES.first(db, "id = ?", sandbox_id)
        if lease is None:
            return
        is_fatal = fatal and not _ERRORS.count(db, "sandbox_id = ? AND fatal", sandbox_id)
        same = ("sandbox_id = ? AND fault_id = ?", sandbox_id, fault.id)
        if _ERRORS.count(db, *same):
            if is_fatal:
                _ERRORS.update(db, *same, fatal=True)
            continue
        last = _last(db, sandbox_id)
        entry = _Entry(
            sandbox_id=sandbox_id,
            position=last.position + 1 if last else 1,
            code=_one_line(fault.code)[:64],
            fatal=is_fatal,
            instance=fault.instance or lease.instance,
            message=_one_line(fault.message),
            time=fault.time or time.time(),
            fault_id=fault.id,
        )
        _ERRORS.insert(db, entry)
        if entry.position > MAX_ENTRIES:
            oldest = "SELECT min(position) FROM errors WHERE sandbox_id = ? AND NOT fatal"
            _ERRORS.delete(db, f"sandbox_id = ? AND position = ({oldest})", sandbox_id, sandbox_id)


def add_unless_repeated(db: Db, sandbox_id: str, fault: Fault) -> None:
    """For what is retried, so that one outage can't push out the rest of the history."""
    last = _last(db, sandbox_id)
    if not last or last.code != fault.code or time.time() - last.time > 600:
        add(db, sandbox_id, [fault])


def mark_survived(db: Db, sandbox_id: str) -> None:
    _ERRORS.update(db, "sandbox_id = ?", sandbox_id, fatal=False)


def read(db: Db, sandbox_id: str) -> list[ErrorRecord]:
    return [
        ErrorRecord(e.code, bool(e.fatal), e.instance, e.message, as_datetime(e.time))
        for e in _ERRORS.all(db, "sandbox_id = ? ORDER BY position", sandbox_id)
    ]


def count(db: Db, sandbox_id: str) -> int:
    return _ERRORS.count(db, "sandbox_id = ?", sandbox_id)


def as_datetime(unix_time: float) -> datetime:
    return datetime.fromtimestamp(unix_time, UTC)


def _last(db: Db, sandbox_id: str) -> _Entry | None:
    return _ERRORS.first(db, "sandbox_id = ? ORDER BY position DESC", sandbox_id)


def _one_line(text: str) -> str:
    """Messages quote guests and providers, and are shown on terminals."""
    printable = "".join(c if c.isprintable() else " " for c in text[:MAX_MESSAGE])
    return " ".join(printable.split())
