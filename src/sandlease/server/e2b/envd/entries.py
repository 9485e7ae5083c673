"""Describes files as envd does."""

import contextlib
import posixpath
import stat
from collections.abc import Sequence

from sandlease.api.files import AsyncFiles
from sandlease.errors import InvalidArgument
from sandlease.model.records import FileInfo
from sandlease.server.e2b.exchange import PerBox
from sandlease.server.fleet import Box

MOST_ENTRIES = 100_000

_TYPES = {"directory": "FILE_TYPE_DIRECTORY", "symlink": "FILE_TYPE_SYMLINK"}
_MODE_BITS = {"directory": stat.S_IFDIR, "symlink": stat.S_IFLNK}
_LARGEST_ACCOUNT_FILE = 1 << 20

_names = PerBox[dict[str, dict[str, str]]](dict)


async def walk(files: AsyncFiles, path: str, depth: int) -> list[FileInfo]:
    """A folder's entries down to that depth, each folder before what it holds."""
    found: list[FileInfo] = []
    ahead = [(info, 1) for info in reversed(await files.list(path))]
    while ahead:
        info, level = ahead.pop()
        found.append(info)
        if info.kind == "directory" and level < depth:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                ahead += [(each, level + 1) for each in reversed(await files.list(info.path))]
        if len(found) + len(ahead) > MOST_ENTRIES:
            raise InvalidArgument(f"a listing is limited to {MOST_ENTRIES:,} entries: list less")
    return found


async def describe(box: Box, files: AsyncFiles, infos: Sequence[FileInfo]) -> list[object]:
    owners = await _names_in(box, "/etc/passwd", {str(info.uid) for info in infos})
    groups = await _names_in(box, "/etc/group", {str(info.gid) for info in infos})
    entries: list[object] = []
    for info in infos:
        kind, link = info.kind, {}
        if info.target is not None:
            target = posixpath.normpath(posixpath.join(posixpath.dirname(info.path), info.target))
            link = {"isSymlink": True, "symlinkTarget": as_text(target)}
            with contextlib.suppress(OSError):
                kind = (await files.stat(info.path, follow_symlinks=True)).kind
        entry = {
            "name": as_text(info.name or "/"),
            "path": as_text(info.path),
            "type": _TYPES.get(kind, "FILE_TYPE_FILE"),
            "size": str(info.size),
            "mode": info.mode,
            "permissions": stat.filemode(_MODE_BITS.get(info.kind, stat.S_IFREG) | info.mode),
            "owner": owners.get(str(info.uid), str(info.uid)),
            "group": groups.get(str(info.gid), str(info.gid)),
            "modifiedTime": info.modified,
        }
        entries.append(entry | link)
    return entries


def as_text(name: str) -> str:
    """JSON can't carry a name that isn't UTF-8."""
    return name.encode(errors="replace").decode()


async def _names_in(box: Box, path: str, ids: set[str]) -> dict[str, str]:
    """Names by id. The file is read again only for an id that it didn't have."""
    known = _names[box]
    if not ids <= known.setdefault(path, {}).keys():
        result = await box.run(["cat", path], cwd="/", timeout=30, max_output=_LARGEST_ACCOUNT_FILE)
        rows = [line.split(":") for line in result.stdout.splitlines()]
        known[path] = {row[2]: row[0] for row in reversed(rows) if len(row) > 2}
    return known[path]
