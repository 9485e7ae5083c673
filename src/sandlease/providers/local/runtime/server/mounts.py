"""Opens the host's folders for an init, which has no right to reach them by their paths."""

from __future__ import annotations

import errno
import json
import os
import select

from .. import layout, linux, wire
from . import drives, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .identity import Ids

    Sources = dict[str, tuple[int, int]]
    """The device and inode that each path led to. A mount keeps its inode from being reused."""

_HARMLESS = linux.NO_SETUID | linux.NO_DEVICES


def open_system(
    folder: str, plan: wire.Message, layers: list[str], ids: Ids, fds: dict[str, list[int]]
) -> Sources:
    """Open the sandbox's folder, the overlay's lower ones from the top down, and host tools."""
    skeleton = plan["skeleton"]
    if not os.path.exists(skeleton["path"]):
        _build(skeleton["path"], json.loads(skeleton["entries"]), ids)
    saved = [f"{plan['snapshots']}/{key}/{layout.FILES}" for key in layers]
    lowers = [*saved, skeleton["path"], *plan["image_layers"]]
    for path in (folder, *lowers):
        fds["layers"].append(_copy(os.open(path, os.O_PATH), 0))
    for path in skeleton["binds"]:
        try:
            fds["mounts"].append(_copy(os.open(path, os.O_PATH), _HARMLESS | linux.READ_ONLY))
        except OSError as error:
            raise _refusal(path, error) from None
    opened = map(_identity, fds["layers"][1:] + fds["mounts"])
    return dict(zip(lowers + skeleton["binds"], opened, strict=True))


def open_chosen(plan: wire.Message, ids: Ids, init: int, opened: list[int]) -> None:
    """Open the folders and drives that the caller asked for."""
    for mount in plan["mounts"]:
        attributes = _HARMLESS | linux.READ_ONLY * mount["read_only"]
        try:
            if mount["kind"] == "drive":
                source = drives.open_folder(mount["source"], mount["subpath"], ids)
                opened.append(_copy(source, attributes))
            elif ids.root:
                opened.append(_copy_with_owners(mount, attributes, init))
            else:
                opened.append(_copy(os.open(mount["source"], os.O_PATH), attributes))
        except OSError as error:
            raise _refusal(mount["source"], error) from None


def differ(sources: Sources) -> bool:
    return any(_identity(path) != identity for path, identity in sources.items())


class Table:
    """The host's mounts, of which a copied tree holds those that were there at the time."""

    def __init__(self) -> None:
        self._file = os.open("/proc/self/mountinfo", os.O_RDONLY)

    def has_changed(self) -> bool:
        """Since this was last asked."""
        return wire.has_event(self._file, select.POLLPRI)


def _identity(file: str | int) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def _refusal(source: str, error: OSError) -> wire.Refusal:
    kind = "InvalidArgument" if error.errno == errno.ENOENT else "Unsupported"
    return wire.Refusal(kind, f"{source} can't be mounted: {error.strerror}")


def _copy(source: int, attributes: int, map_ids_as: int | None = None) -> int:
    try:
        return linux.copy_tree(source, attributes, map_ids_as)
    finally:
        os.close(source)


def _copy_with_owners(mount: wire.Message, attributes: int, init: int) -> int:
    """Show the files with the ids that they have on the host, so that the guest can use them."""
    namespace = os.open(f"/proc/{init}/ns/user", os.O_RDONLY)
    try:
        return _copy(os.open(mount["source"], os.O_PATH), attributes, namespace)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EPERM):
            raise
        if mount["read_only"]:
            return _copy(os.open(mount["source"], os.O_PATH), attributes)
        reason = "its filesystem has no id-mapped mounts, so mount it read-only or use a drive"
        raise OSError(error.errno, reason) from None
    finally:
        os.close(namespace)


def _build(path: str, entries: list[wire.Message], ids: Ids) -> None:
    """Make the layer that holds the made-up files and the mount points."""
    draft = f"{path}.{os.urandom(4).hex()}"
    try:
        os.makedirs(draft)
        for entry in entries:
            target = draft + entry["path"]
            if "link" in entry:
                os.symlink(entry["link"], target)
            elif "text" in entry:
                layout.write_text(target, entry["text"])
            elif "copy" in entry:
                with open(entry["copy"], "rb") as source, open(target, "wb") as copy:
                    copy.write(source.read())
            else:
                os.mkdir(target)
                os.chmod(target, entry.get("mode", 0o755))
            owner = ids.base + entry.get("owner", 0) % ids.count
            os.lchown(target, owner, owner)
        os.rename(draft, path)
    except OSError:
        trees.remove(draft)
        if not os.path.exists(path):  # else another process has won
            raise
