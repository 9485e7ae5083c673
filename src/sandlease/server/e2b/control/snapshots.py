"""Snapshots. One's name is also its id, and the template to create from."""

import secrets

from msgspec import field
from starlette.responses import Response

from sandlease.errors import InvalidArgument, SnapshotNotFound, Unsupported
from sandlease.model.query import parse_query
from sandlease.model.records import SnapshotInfo
from sandlease.server.e2b import labels
from sandlease.server.e2b.control.listing import Paging, paged
from sandlease.server.e2b.exchange import Call, Message, Routes
from sandlease.server.fleet.space import filtered_page


class Take(Message, frozen=True):
    name: str | None = None
    memory: bool | None = None


class Filters(Paging, frozen=True):
    sandbox_id: str | None = field(default=None, name="sandboxID")
    name: str | None = None


routes = Routes()


@routes.on("POST", "/sandboxes/{sandbox}/snapshots", 201)
async def take(call: Call, sandbox: str) -> object:
    wanted = await call.body(Take)
    if wanted.memory:
        raise Unsupported("Sandlease has no memory snapshots: use mode='filesystem'")
    box = await call.tenant.connect(sandbox)
    name = wanted.name or f"snapshot-{secrets.token_hex(6)}"
    return _describe(await call.tenant.snapshots.take(box, name, {labels.SOURCE: box.id}))


@routes.on("GET", "/snapshots")
async def list_snapshots(call: Call) -> Response:
    filters = call.query(Filters)
    source = {labels.SOURCE: filters.sandbox_id} if filters.sandbox_id else {}
    page = await filtered_page(
        call.tenant.snapshots.list,
        parse_query(source, filters.limit, filters.next_token),
        lambda info: filters.name in (None, info.name),
    )
    return paged([_describe(info) for info in page.items], page.next_cursor)


@routes.on("DELETE", "/templates/{name:path}")
async def delete(call: Call, name: str) -> None:
    try:
        await call.tenant.snapshots.delete(name)
    except InvalidArgument:
        raise SnapshotNotFound(f"no snapshot can be named {name!r:.140}") from None


def _describe(info: SnapshotInfo) -> object:
    return {"snapshotID": info.name, "names": [info.name]}
