"""Snapshots, drives and images."""

from typing import Annotated

from msgspec import Meta

from sandlease.model.records import DriveInfo, Page, SnapshotInfo
from sandlease.server.routes.files import BYTES_OR_EVENTS, download
from sandlease.server.routes.routing import Call, Paging, Routes
from sandlease.server.routes.streams import Stream
from sandlease.wire.answers import PreparedImage
from sandlease.wire.requests import Body, ImageName, NewDrive, NewForkPoint, NewSnapshot

routes = Routes("storage", "/v1")


class Tagging(Body, frozen=True, kw_only=True):
    tag: Annotated[str, Meta(description="The image's name in the archive")] = ""


@routes.on("POST", "/sandboxes/{sandbox}/snapshots", status=201)
async def take_snapshot(call: Call, sandbox: str, body: NewSnapshot) -> SnapshotInfo:
    box = await call.tenant.connect(sandbox)
    return await call.tenant.snapshots.take(box, body.name, body.labels)


@routes.on("POST", "/sandboxes/{sandbox}/fork-points", status=201)
async def take_fork_point(call: Call, sandbox: str, body: NewForkPoint) -> SnapshotInfo:
    """An unlisted snapshot to create forks from. After `ttl` it goes with the last of them."""
    box = await call.tenant.connect(sandbox)
    return await call.tenant.snapshots.take_fork_point(box, body.ttl)


@routes.on("GET", "/snapshots")
async def list_snapshots(call: Call, query: Paging) -> Page[SnapshotInfo]:
    return await call.tenant.snapshots.list(query.as_query())


@routes.on("GET", "/snapshots/{snapshot}")
async def get_snapshot(call: Call, snapshot: str) -> SnapshotInfo:
    return await call.tenant.snapshots.get(snapshot)


@routes.on("GET", "/snapshots/{snapshot}/archive", streams=BYTES_OR_EVENTS)
async def export_snapshot(call: Call, snapshot: str, query: Tagging) -> Stream:
    """An archive that `docker load` reads."""
    return download(call, lambda: call.tenant.snapshots.export(snapshot, query.tag))


@routes.on("DELETE", "/snapshots/{snapshot}")
async def delete_snapshot(call: Call, snapshot: str) -> None:
    await call.tenant.snapshots.delete(snapshot)


@routes.on("POST", "/drives", status=201)
async def create_drive(call: Call, body: NewDrive) -> DriveInfo:
    return await call.tenant.drives.create(body.name, body.labels, body.rules)


@routes.on("GET", "/drives")
async def list_drives(call: Call, query: Paging) -> Page[DriveInfo]:
    return await call.tenant.drives.list(query.as_query())


@routes.on("GET", "/drives/{drive}")
async def get_drive(call: Call, drive: str) -> DriveInfo:
    return await call.tenant.drives.get(drive)


@routes.on("DELETE", "/drives/{drive}")
async def delete_drive(call: Call, drive: str) -> None:
    await call.tenant.drives.delete(drive)


@routes.on("POST", "/images")
async def prepare_image(call: Call, body: ImageName) -> PreparedImage:
    """Pulls an image ahead of the creates that need it."""
    return PreparedImage(await call.tenant.fleet.prepare(body.name))
