"""envd's plain HTTP routes: health, downloads and uploads."""

import posixpath
from collections.abc import AsyncIterator

from starlette.responses import Response

from sandlease.errors import InvalidArgument, Unsupported
from sandlease.server.e2b import transfers
from sandlease.server.e2b.envd.guest import Guest
from sandlease.server.e2b.exchange import Call, Message, Routes
from sandlease.server.fleet import Box

_MOST_FILES = 10_000


class Where(Message, frozen=True):
    path: str = ""
    username: str = ""


routes = Routes()


@routes.on("GET", "/health")
async def check_health(call: Call, box: Box) -> None:
    await box.refresh()
    async with box.connection.in_use():  # which refuses if it is paused or gone
        pass


@routes.on("GET", "/files")
async def download(call: Call, box: Box) -> Response:
    where = call.query(Where)
    return transfers.download(call, *await Guest(box, where.username or None).locate(where.path))


@routes.on("POST", "/files")
async def upload(call: Call, box: Box) -> object:
    where, headers = call.query(Where), call.request.headers
    if any(name.startswith("x-metadata-") for name in headers):
        raise Unsupported("Sandlease keeps no metadata on files: write the file without it")

    async def write(name: str, chunks: AsyncIterator[bytes]) -> object:
        if not name:
            raise InvalidArgument("an upload needs a path")
        files, path = await Guest(box, where.username or None).locate(name)
        await files.write_chunks(path, chunks, None)
        return {"name": posixpath.basename(path), "path": path, "type": "file"}

    body, content_type = transfers.uploaded(call), headers.get("content-type", "")
    if not content_type.lower().startswith("multipart/"):
        return [await write(where.path, body)]
    form, written = transfers.Form(body, content_type), list[object]()
    while (name := await form.next_file()) is not None:
        # A signature covers only the path in the query, so no part may choose another.
        if where.path and written:
            raise InvalidArgument("an upload to one path takes one file")
        if len(written) == _MOST_FILES:
            raise InvalidArgument(f"an upload is limited to {_MOST_FILES:,} files")
        written.append(await write(where.path or name, form.content()))
    if not written:
        raise InvalidArgument("the form has no field named 'file'")
    return written
