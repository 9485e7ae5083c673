"""Volumes, which are our drives. One's name is also its id."""

from sandlease.model.query import Query
from sandlease.server.e2b import access
from sandlease.server.e2b.control import contents
from sandlease.server.e2b.exchange import Call, Message, Routes
from sandlease.server.policy import MAX_OF_A_KIND


class Create(Message, frozen=True):
    name: str


routes = Routes()


@routes.on("POST", "/volumes", 201)
async def create(call: Call) -> object:
    drive = await call.tenant.drives.create((await call.body(Create)).name, {})
    return await get(call, drive.name)


@routes.on("GET", "/volumes")
async def list_volumes(call: Call) -> object:
    page = await call.tenant.drives.list(Query(page_size=MAX_OF_A_KIND))
    return [{"volumeID": drive.name, "name": drive.name} for drive in page.items]


@routes.on("GET", "/volumes/{volume}")
async def get(call: Call, volume: str) -> object:
    name = (await call.tenant.drives.get(volume)).name
    return {"volumeID": name, "name": name, "token": access.volume_token(call.tenant, name)}


@routes.on("DELETE", "/volumes/{volume}")
async def delete(call: Call, volume: str) -> None:
    await contents.dismiss_porter(call.tenant, volume)
    await call.tenant.drives.delete(volume)
