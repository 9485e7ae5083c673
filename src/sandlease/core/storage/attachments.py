"""Decides which snapshots and drives a sandbox may use, and pins them while it does."""

import hashlib
from pathlib import PurePosixPath

import msgspec
from msgspec import structs

from sandlease.contract import Ref
from sandlease.core.chains.registry import Bound
from sandlease.errors import AccessDenied, Unsupported
from sandlease.ledger import storage
from sandlease.ledger.rows import RESOURCES, STORAGE, StorageKind, StorageRow
from sandlease.ledger.table import Db
from sandlease.model.records import DriveRule
from sandlease.model.spec import SETUP_TIMEOUT, DriveMount, Spec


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
    # On a server this label names the token, and what one token's setup made is its own.
    owner = {key: text for key, text in spec.labels.items() if key == "sandlease.owner"}
    relevant = structs.replace(
        spec, image=None, labels=owner, ports=(), restart="never", setup_timeout=SETUP_TIMEOUT
    )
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
