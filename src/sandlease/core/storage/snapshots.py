"""Snapshots of a running sandbox."""

from sandlease.contract import Capability, Ref
from sandlease.core.guest.connection import Connection
from sandlease.core.storage import making
from sandlease.ledger.rows import StorageRow
from sandlease.ledger.storage import describe_snapshot
from sandlease.model.records import SnapshotInfo
from sandlease.model.spec import Spec


async def take_snapshot(source: Connection, name: str, labels: dict[str, str]) -> SnapshotInfo:
    if catalog := source.provider.catalog:
        async with source.in_use(Capability.SNAPSHOTS, paused_too=True):
            return await catalog.take_snapshot(source.ref, name, labels)
    return describe_snapshot(await save(source, name, labels))


async def save(source: Connection, name: str | None, labels: dict[str, str]) -> StorageRow:
    source.bound.require(Capability.SNAPSHOTS)
    row = source.record.row
    spec = Spec(image=row.spec.image, workdir=row.workdir, user=row.spec.user, labels=labels)

    async def ask(snapshot: Ref) -> str | None:
        async with source.in_use(paused_too=True):
            return await source.provider.snapshot(source.ref, snapshot)

    return await making.make(source.core, source.guard, source.bound, "snapshot", name, spec, ask)
