"""Sandboxes, from `creating` to `deleted`."""

import time
from dataclasses import dataclass
from functools import cached_property

from msgspec import structs

from sandlease.contract import Fault
from sandlease.errors import NameTaken, SandboxNotFound
from sandlease.host.processes import ProcessId, pid_of
from sandlease.ledger import history, listing
from sandlease.ledger.history import as_datetime
from sandlease.ledger.rows import (
    LEASES,
    POOLS,
    PRESENCE,
    RESOURCES,
    SANDBOXES,
    STORAGE,
    Lease,
    Private,
    Resource,
    SandboxRow,
)
from sandlease.ledger.table import Db, new_id
from sandlease.model.query import Query
from sandlease.model.records import EndReason, ErrorRecord, Page, SandboxInfo
from sandlease.model.spec import Spec

RETENTION = 7 * 86400
UNENDED = "status NOT IN ('deleting', 'deleted')"


@dataclass(frozen=True)
class Record:
    """A sandbox, what serves it, and what went wrong in it, all as of one instant."""

    row: SandboxRow
    resource: Resource | None
    errors: list[ErrorRecord]

    @cached_property
    def info(self) -> SandboxInfo:
        return _describe(self.row, self.resource, len(self.errors), self.errors)


def draft(spec: Spec, owner: ProcessId, name: str | None = None) -> SandboxRow:
    now = time.time()
    return SandboxRow(
        id=new_id("sb"),
        name=name,
        spec=structs.replace(spec, env={}, setup=None),
        private=Private(spec.env, spec.setup),
        owner=owner,
        active_at=now,
        created_at=now,
    )


def add(db: Db, row: SandboxRow) -> None:
    require_free_name(db, row.name)
    SANDBOXES.insert(db, row)
    if row.spec.labels:
        listing.set_labels(db, row.id, row.spec.labels)


def require_free_name(db: Db, name: str | None) -> None:
    if name and (other := LEASES.first(db, "name = ? AND status <> 'deleted'", name)):
        raise NameTaken(
            f"the name {name!r} belongs to sandbox {other.id}, which is {other.status}: "
            "connect to it, destroy it, or choose another name"
        )


def lease(db: Db, sandbox_id: str) -> Lease | None:
    return LEASES.first(db, "id = ?", sandbox_id)


def find(db: Db, name_or_id: str) -> Record | None:
    """A name means its latest bearer, which is the undeleted one if there is one."""
    row = SANDBOXES.first(db, "id = ?", name_or_id) or SANDBOXES.first(
        db, "name = ? ORDER BY status = 'deleted', created_at DESC", name_or_id
    )
    return record_of(db, row) if row else None


def get(db: Db, name_or_id: str) -> Record:
    if record := find(db, name_or_id):
        return record
    raise SandboxNotFound(
        f"no sandbox has the name or id {name_or_id!r:.140}: `sandlease ls` shows those here"
    )


def record_of(db: Db, row: SandboxRow) -> Record:
    return Record(row, _resource_of(db, row), history.read(db, row.id))


def page(db: Db, query: Query) -> Page[SandboxInfo]:
    statuses = query.statuses
    # Spelled out so that the partial indexes apply.
    where = "status <> 'deleted'" if "deleted" not in statuses else "TRUE"
    if statuses == ("deleted",):
        where = "status = 'deleted'"
    if statuses:
        where += f" AND status IN ({', '.join('?' * len(statuses))})"
    values = list(statuses)
    if query.provider:
        where += " AND provider = ?"
        values.append(query.provider)

    def describe(row: SandboxRow) -> SandboxInfo:
        return _describe(row, _resource_of(db, row), history.count(db, row.id), [])

    return listing.page(db, SANDBOXES, query, describe, where, *values)


def change(
    db: Db, /, sandbox_id: str, condition: str = UNENDED, **changes: object
) -> Record | None:
    """Update a sandbox, or return None if it doesn't meet the condition."""
    changed = SANDBOXES.update(db, f"id = ? AND {condition}", sandbox_id, **changes)
    return get(db, sandbox_id) if changed else None


def end(db: Db, sandbox_id: str, reason: EndReason, cause: Fault | None = None) -> None:
    """End the lease, once, and doom everything that was made for it."""
    if SANDBOXES.update(
        db,
        f"id = ? AND {UNENDED}",
        sandbox_id,
        status="deleting",
        end_reason=reason,
        ended_at=time.time(),
    ):
        history.add(db, sandbox_id, [cause] if cause else [], fatal=True)
        wanted = "parent = ? AND state <> 'doomed'"
        if not RESOURCES.update(db, wanted, sandbox_id, state="doomed", retry_at=0):
            finish(db, sandbox_id)


def finish(db: Db, sandbox_id: str) -> None:
    """Move from `deleting` to `deleted` if nothing is left at any provider."""
    if SANDBOXES.update(
        db,
        "id = ? AND status = 'deleting' AND NOT EXISTS (SELECT 1 FROM resources WHERE parent = id)",
        sandbox_id,
        status="deleted",
        private=None,
        pool_id=None,
    ):
        db.execute("DELETE FROM uses WHERE user_id = ?", (sandbox_id,))
        PRESENCE.delete(db, "subject = ?", sandbox_id)


def disown_all(db: Db) -> None:
    """In a copied home, forget whatever a warden would delete: it is still the original's."""
    leased = "hidden OR status <> 'ready'"
    RESOURCES.delete(db, f"kind = 'sandbox' OR key IN (SELECT id FROM storage WHERE {leased})")
    STORAGE.delete(db, leased)
    for pool in POOLS.all(db):
        db.execute("DELETE FROM uses WHERE user_id = ?", (pool.id,))
    POOLS.delete(db, "TRUE")
    for copied in LEASES.all(db, "status <> 'deleted'"):
        end(db, copied.id, "home_copied")
        finish(db, copied.id)


def prune(db: Db, now: float) -> None:
    """Forget sandboxes that ended more than `RETENTION` ago, a bounded batch at a time."""
    old = db.execute(
        "SELECT id FROM sandboxes WHERE status = 'deleted' AND created_at < ? AND ended_at < ? "
        "LIMIT 5000",
        (now - RETENTION, now - RETENTION),
    ).fetchall()
    db.executemany("DELETE FROM errors WHERE sandbox_id = ?", old)
    db.executemany("DELETE FROM labels WHERE subject = ?", old)
    db.executemany("DELETE FROM sandboxes WHERE id = ?", old)


def _resource_of(db: Db, row: SandboxRow) -> Resource | None:
    return None if row.status == "deleted" else RESOURCES.first(db, "key = ?", row.resource)


def _describe(
    row: SandboxRow, resource: Resource | None, error_count: int, errors: list[ErrorRecord]
) -> SandboxInfo:
    deadlines = [at for at in (row.expires_at, resource and resource.deadline) if at]
    return SandboxInfo(
        id=row.id,
        name=row.name,
        status=row.status,
        provider=row.provider,
        image=str(row.spec.image) if row.spec.image else None,
        labels=row.spec.labels,
        owner_pid=pid_of(row.owner) if row.owner else None,
        persistent=row.is_persistent,
        pool=row.pool,
        instance=row.instance,
        workdir=row.workdir,
        network=row.spec.network,
        ports=row.ports,
        created_at=as_datetime(row.created_at),
        expires_at=as_datetime(min(deadlines)) if deadlines else None,
        idle_timeout=row.idle_timeout,
        ended_at=as_datetime(row.ended_at) if row.ended_at else None,
        end_reason=row.end_reason,
        error_count=error_count,
        errors=errors,
    )
