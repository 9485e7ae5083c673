"""A sandbox's files. Every path is the guest's, and a relative one starts at its workdir."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Annotated

from msgspec import Meta

from sandlease.model.records import FileInfo
from sandlease.server.fleet.box import StreamedFiles
from sandlease.server.routes.routing import Call, Routes
from sandlease.server.routes.streams import Stream
from sandlease.wire import codec
from sandlease.wire.events import Data, Ended, Event
from sandlease.wire.requests import Body

BYTES_OR_EVENTS = ((codec.BYTES, bytes), (codec.EVENTS, Event))

routes = Routes("files", "/v1/sandboxes/{sandbox}/files")


class Place(Body, frozen=True, kw_only=True):
    path: str
    user: Annotated[str, Meta(description="By default, the sandbox's own")] = ""


class Writing(Place, frozen=True, kw_only=True):
    mode: (
        Annotated[int, Meta(ge=0, le=0o7777, description="Permission bits, in decimal")] | None
    ) = None


class Looking(Place, frozen=True, kw_only=True):
    follow_symlinks: bool = False


class Removing(Place, frozen=True, kw_only=True):
    recursive: bool = False


class Renaming(Place, frozen=True, kw_only=True):
    new_path: str


@routes.on("GET", "/content", streams=BYTES_OR_EVENTS)
async def read_file(call: Call, sandbox: str, query: Place) -> Stream:
    """Accept events instead of bytes to learn why a transfer broke off."""
    files = await _files(call, sandbox, query)
    return download(call, lambda: files.read_chunks(query.path))


@routes.on("PUT", "/content", takes_bytes=True)
async def write_file(call: Call, sandbox: str, query: Writing) -> None:
    """Creates or replaces the file, and makes its missing parents."""
    files = await _files(call, sandbox, query)
    await files.write_chunks(query.path, call.uploaded(), query.mode)


@routes.on("GET", "/tree", streams=BYTES_OR_EVENTS)
async def pack_folder(call: Call, sandbox: str, query: Place) -> Stream:
    """A folder's contents as a plain tar."""
    files = await _files(call, sandbox, query)
    return download(call, lambda: files.pack(query.path))


@routes.on("PUT", "/tree", takes_bytes=True)
async def unpack_folder(call: Call, sandbox: str, query: Place) -> None:
    """Extracts a plain tar into a folder, making it if need be."""
    files = await _files(call, sandbox, query)
    await files.unpack(query.path, call.uploaded())


@routes.on("GET", "/info")
async def stat_file(call: Call, sandbox: str, query: Looking) -> FileInfo:
    files = await _files(call, sandbox, query)
    return await files.stat(query.path, follow_symlinks=query.follow_symlinks)


@routes.on("GET", "/folder")
async def list_folder(call: Call, sandbox: str, query: Place) -> list[FileInfo]:
    return await (await _files(call, sandbox, query)).list(query.path)


@routes.on("PUT", "/folder")
async def make_folder(call: Call, sandbox: str, query: Place) -> None:
    await (await _files(call, sandbox, query)).mkdir(query.path)


@routes.on("POST", "/rename")
async def rename_file(call: Call, sandbox: str, query: Renaming) -> None:
    await (await _files(call, sandbox, query)).rename(query.path, query.new_path)


@routes.on("DELETE", "")
async def remove_file(call: Call, sandbox: str, query: Removing) -> None:
    await (await _files(call, sandbox, query)).remove(query.path, recursive=query.recursive)


def download(call: Call, read: Callable[[], AsyncGenerator[bytes]]) -> Stream:
    as_events = codec.EVENTS in call.request.headers.get("accept", "")

    async def produce(stream: Stream) -> None:
        async with contextlib.aclosing(read()) as chunks:
            async for chunk in chunks:
                await (stream.emit(Data(chunk)) if as_events else stream.write(chunk))
        if as_events:
            await stream.emit(Ended())

    return Stream(call, codec.EVENTS if as_events else codec.BYTES, produce)


async def _files(call: Call, sandbox: str, place: Place) -> StreamedFiles:
    return (await call.tenant.connect(sandbox)).streamed_files(place.user or None)
