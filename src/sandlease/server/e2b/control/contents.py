"""A volume's files. Only a sandbox can reach a drive, so a small one, the porter, mounts it."""

import contextlib
import errno
import hashlib
import os
import posixpath
from typing import Annotated
from weakref import WeakValueDictionary

import anyio
from msgspec import Meta
from starlette.responses import Response

from sandlease.errors import InvalidArgument, SandboxGone, SandboxNotFound, Unsupported
from sandlease.model.records import FileInfo
from sandlease.server.e2b import labels, transfers
from sandlease.server.e2b.envd.entries import as_text, walk
from sandlease.server.e2b.exchange import Call, Message, Routes
from sandlease.server.fleet import Box, Tenant
from sandlease.wire.requests import NewMount, NewSandbox

Id = Annotated[int, Meta(ge=0, lt=1 << 32)]

_MOUNT = "/volume"
_PORTER_IDLE_TIMEOUT = 15
# That of `user`, so that a sandbox can change what was put there.
_DEFAULT_OWNER = "1000:1000"


class Rights(Message, frozen=True):
    uid: Id | None = None
    gid: Id | None = None
    mode: Annotated[int, Meta(ge=0, le=0o7777)] | None = None


class Where(Rights, frozen=True):
    path: str = "/"
    depth: int = 1
    force: bool | None = None

    @property
    def in_porter(self) -> str:
        return _MOUNT + posixpath.normpath("/" + self.path.lstrip("/")).rstrip("/")


routes = Routes()
_hiring = WeakValueDictionary[tuple[str, str], anyio.Lock]()


async def answer(call: Call) -> Response:
    if response := await routes.answer(call, call.query(Where)):
        return response
    raise Unsupported("a volume's contents have no such route")


@routes.on("GET", "/volumecontent/{volume}/file")
async def read_file(call: Call, where: Where, volume: str) -> Response:
    porter = await _porter(call.tenant, volume)
    return transfers.download(call, porter.streamed_files(), where.in_porter)


@routes.on("PUT", "/volumecontent/{volume}/file", 201)
async def write_file(call: Call, where: Where, volume: str) -> object:
    porter = await _porter(call.tenant, volume)
    new = await _missing(porter, where.in_porter)
    if where.force is False and not new:
        raise _error(errno.EEXIST, where)
    await porter.streamed_files().write_chunks(where.in_porter, transfers.uploaded(call), None)
    return await _set_rights(porter, where.in_porter, where, new)


@routes.on("GET", "/volumecontent/{volume}/dir")
async def list_dir(call: Call, where: Where, volume: str) -> object:
    porter = await _porter(call.tenant, volume)
    return [_describe(info) for info in await walk(porter.files, where.in_porter, where.depth)]


@routes.on("POST", "/volumecontent/{volume}/dir", 201)
async def make_dir(call: Call, where: Where, volume: str) -> object:
    porter = await _porter(call.tenant, volume)
    new = await _missing(porter, where.in_porter)
    if len(new) != 1 and not where.force:
        raise _error(errno.ENOENT if new else errno.EEXIST, where)
    await porter.files.mkdir(where.in_porter)
    return await _set_rights(porter, where.in_porter, where, new)


@routes.on("GET", "/volumecontent/{volume}/path")
async def stat(call: Call, where: Where, volume: str) -> object:
    return _describe(await (await _porter(call.tenant, volume)).files.stat(where.in_porter))


@routes.on("PATCH", "/volumecontent/{volume}/path")
async def change(call: Call, where: Where, volume: str) -> object:
    rights, porter = await call.body(Rights), await _porter(call.tenant, volume)
    await porter.files.stat(where.in_porter)
    return await _set_rights(porter, where.in_porter, rights, [])


@routes.on("DELETE", "/volumecontent/{volume}/path")
async def remove(call: Call, where: Where, volume: str) -> None:
    if where.in_porter == _MOUNT:
        raise InvalidArgument("a volume's root can't be removed: destroy the volume")
    await (await _porter(call.tenant, volume)).files.remove(where.in_porter, recursive=True)


async def dismiss_porter(tenant: Tenant, volume: str) -> None:
    with contextlib.suppress(SandboxNotFound):
        await tenant.destroy(_porter_name(volume))


async def _porter(tenant: Tenant, volume: str) -> Box:
    """It counts toward the token's quota, and ends by itself once it is idle."""
    name = _porter_name(volume)
    async with _hiring.setdefault((tenant.token.name, volume), anyio.Lock()):
        with contextlib.suppress(SandboxNotFound, SandboxGone):
            porter = await tenant.connect(name)
            await porter.renew(None)  # which counts as activity, or tells that it has ended
            return porter
        await dismiss_porter(tenant, volume)
        wanted = NewSandbox(
            name=name,
            labels={labels.VOLUME: volume},
            drives=[NewMount(volume, _MOUNT)],
            ttl=None,
            idle_timeout=_PORTER_IDLE_TIMEOUT,
        )
        return await tenant.create(wanted)


def _porter_name(volume: str) -> str:
    return f"e2b-volume-{hashlib.sha256(volume.encode()).hexdigest()[:16]}"


async def _missing(porter: Box, path: str) -> list[str]:
    """The path and those of its parents that don't exist."""
    missing = []
    while path != _MOUNT:
        with contextlib.suppress(FileNotFoundError):
            await porter.files.stat(path)
            break
        missing.append(path)
        path = posixpath.dirname(path)
    return missing


async def _set_rights(porter: Box, path: str, rights: Rights, new: list[str]) -> object:
    if new:  # which fails, and isn't needed, where a sandbox has only one user
        await porter.run(["chown", _DEFAULT_OWNER, *new])
    changes = [("chown", rights.uid, "d"), ("chgrp", rights.gid, "d"), ("chmod", rights.mode, "o")]
    for program, number, base in changes:
        if number is not None:
            result = await porter.run([program, format(number, base), path], max_output=1000)
            if result.exit_code:
                raise PermissionError(result.stderr.strip())
    return _describe(await porter.files.stat(path))


def _error(number: int, where: Where) -> OSError:
    return OSError(number, os.strerror(number), where.path)


def _describe(info: FileInfo) -> object:
    path = as_text(info.path).removeprefix(_MOUNT)
    entry = {
        "name": posixpath.basename(path) or "/",
        "path": path or "/",
        "type": "unknown" if info.kind == "other" else info.kind,
        "size": info.size,
        "mode": info.mode,
        "uid": info.uid,
        "gid": info.gid,
        **dict.fromkeys(("atime", "mtime", "ctime"), info.modified),
    }
    return entry | ({"target": as_text(info.target)} if info.target else {})
