"""Makes snapshots and drives, and decides which of them a sandbox may use."""

import hashlib
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import PurePosixPath

import anyio
import msgspec
from msgspec import structs

from sandlease.contract import Ref
from sandlease.core.context import Core, Guard, protect
from sandlease.core.lifecycle.teardown import discard
from sandlease.core.providers.registry import Bound, as_ours
from sandlease.errors import AccessDenied, ProviderUnavailable, Unsupported
from sandlease.ledger import storage
from sandlease.ledger.rows import RESOURCES, STORAGE, Resource, StorageKind, StorageRow
from sandlease.ledger.table import Db, new_id
from sandlease.model.records import DriveRule
from sandlease.model.spec import DriveMount, Spec

# A snapshot of a large sandbox is slow, and a maker that dies frees its hold at once anyway.
_TIME_TO_MAKE = 6 * 3600


async def make(
    core: Core,
    guard: Guard,
    bound: Bound,
    kind: StorageKind,
    name: str | None,
    spec: Spec,
    ask: Callable[[Ref], Awaitable[str | None]],
    rules: Sequence[DriveRule] = (),
) -> StorageRow:
    """Record it, ask the provider, and leave it whole or absent. Without a name it is hidden."""
    key, now = new_id(f"sl-{kind}"), time.time()
    row = StorageRow(
        id=key,
        kind=kind,
        name=name or key,
        hidden=name is None,
        owner=core.me,
        provider=bound.name,
        spec=spec,
        rules=list(rules),
        created_at=now,
    )
    requested = request(core, bound, key, kind, parent=key, seconds=_TIME_TO_MAKE)
    await guard.ensure()
    await core.ledger.write_new(storage.add, row, requested)
    try:
        await protect(guard, bound)
        try:
            native = await ask(bound.ref(requested))
        except Exception as error:
            raise as_ours(error) from error.__cause__
        if not await core.ledger.write(storage.ready, row, requested, native):
            raise ProviderUnavailable(f"the {kind} was swept away while it was being made")
    except BaseException as error:
        with anyio.CancelScope(shield=True):
            await core.ledger.write(storage.end, key)
        await discard(core, bound, requested, error)
        raise
    finally:
        guard.nudge()
    return row


def request(
    core: Core, bound: Bound, key: str, kind: StorageKind | None, parent: str, seconds: float
) -> Resource:
    """The record of something about to be asked for, held by this process meanwhile."""
    return Resource(
        key=key,
        kind=kind or "sandbox",
        parent=parent,
        binding=bound.stored,
        scope=bound.scope,
        settling_time=bound.provider.settling_time,
        holder=core.me,
        held_until=time.time() + seconds,
    )


def needed_by(db: Db, bound: Bound, spec: Spec) -> list[StorageRow]:
    """The spec's snapshot and drives, once it is clear that it may use them at this provider."""
    # A provider with a catalog resolves names itself, but a fork's hidden snapshot is ours.
    by_name = bound.provider.catalog is not None
    needed = []
    if spec.snapshot and (not by_name or STORAGE.count(db, "id = ?", spec.snapshot)):
        needed.append(_find(db, bound, "snapshot", spec.snapshot))
    for mount in () if by_name else spec.drives:
        needed.append(drive := _find(db, bound, "drive", mount.drive))
        _require_access(drive, mount, spec.labels)
    return needed


def attach(db: Db, bound: Bound, sandbox_id: str, spec: Spec) -> Spec:
    """Pin the spec's snapshot and drives. Return it with the snapshot's workdir and user."""
    for row in needed_by(db, bound, spec):
        storage.use(db, sandbox_id, row.id)
        workdir, user = spec.workdir or row.spec.workdir, spec.user or row.spec.user
        spec = structs.replace(spec, workdir=workdir, user=user)
    return spec


def attached(db: Db, bound: Bound, sandbox_id: str) -> tuple[Ref | None, dict[str, Ref]]:
    """The snapshot and the drives that a sandbox has pinned at this provider."""
    snapshot, drives = None, {}
    for row in STORAGE.all(db, "id IN (SELECT storage_id FROM uses WHERE user_id = ?)", sandbox_id):
        for resource in RESOURCES.all(db, "key = ? AND scope = ?", row.id, bound.scope):
            if row.kind == "snapshot":
                snapshot = bound.ref(resource)
            else:
                drives[row.name] = bound.ref(resource)
    return snapshot, drives


def cached_setup_name(bound: Bound, image_id: str, spec: Spec) -> str:
    """The snapshot that holds this setup's result. The ledger's id salts the secrets in `env`."""
    relevant = structs.replace(spec, image=None, labels={}, ports=(), restart="never")
    inputs = (bound.ledger.id, bound.scope, bound.stored, image_id, relevant)
    return f"setup-{hashlib.sha256(msgspec.json.encode(inputs, order='sorted')).hexdigest()[:24]}"


def _find(db: Db, bound: Bound, kind: StorageKind, name: str) -> StorageRow:
    row, resource = storage.get(db, kind, name)
    if resource.scope != bound.scope:
        raise Unsupported(f"the {kind} {name!r} is kept by another provider, {row.provider}")
    return row


def _require_access(drive: StorageRow, mount: DriveMount, labels: dict[str, str]) -> None:
    def allows(rule: DriveRule) -> bool:
        return (
            rule.labels.items() <= labels.items()
            and PurePosixPath(mount.subpath).is_relative_to(rule.subpath)
            and (mount.read_only or not rule.read_only)
        )

    if drive.rules and not any(map(allows, drive.rules)):
        access = "read" if mount.read_only else "write"
        raise AccessDenied(
            f"no rule of the drive {drive.name!r} lets a sandbox with these labels {access} "
            f"/{mount.subpath}: see `sandlease drive inspect {drive.name}`"
        )
