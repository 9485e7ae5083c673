"""Looking at files and moving them about."""

import contextlib
import errno
import os
import posixpath

from sandlease.errors import InvalidArgument
from sandlease.server.e2b.envd import entries
from sandlease.server.e2b.envd.connect import Service
from sandlease.server.e2b.envd.guest import Guest
from sandlease.server.e2b.exchange import Message


class Path(Message, frozen=True):
    path: str = ""


class ListDir(Path, frozen=True):
    depth: int = 1


class Move(Message, frozen=True):
    source: str
    destination: str


service = Service("filesystem.Filesystem")


@service.on("Stat", Path)
async def stat(guest: Guest, wanted: Path) -> object:
    files, path = await guest.locate(wanted.path)
    try:
        info = await files.stat(path)
    except NotADirectoryError:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path) from None
    return {"entry": (await entries.describe(guest.box, files, [info]))[0]}


@service.on("ListDir", ListDir)
async def list_dir(guest: Guest, wanted: ListDir) -> object:
    files, path = await guest.locate(wanted.path)
    infos = await entries.walk(files, path, wanted.depth)
    return {"entries": await entries.describe(guest.box, files, infos)}


@service.on("MakeDir", Path)
async def make_dir(guest: Guest, wanted: Path) -> object:
    files, path = await guest.locate(wanted.path)
    try:
        existing = await files.stat(path, follow_symlinks=True)
    except FileNotFoundError:
        await files.mkdir(path)
        return await stat(guest, wanted)
    if existing.kind == "directory":
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
    raise InvalidArgument(f"{path!r} exists, and is no folder")


@service.on("Move", Move)
async def move(guest: Guest, wanted: Move) -> object:
    files, source = await guest.locate(wanted.source)
    _, destination = await guest.locate(wanted.destination)
    await files.stat(source)
    await files.mkdir(posixpath.dirname(destination))
    await files.rename(source, destination)
    return await stat(guest, Path(path=destination))


@service.on("Remove", Path)
async def remove(guest: Guest, wanted: Path) -> None:
    if not wanted.path:
        raise InvalidArgument("name the file or folder to remove")
    files, path = await guest.locate(wanted.path)
    with contextlib.suppress(FileNotFoundError):
        await files.remove(path, recursive=True)
