"""Opens the host's folders for an init, which has no right to reach them by their paths."""

from __future__ import annotations

import errno
import os

from .. import layout, linux, wire
from . import drives, snapshots, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .identity import Ids


def open_layers(plan: wire.Message, layers: list[str], ids: Ids, opened: list[int]) -> None:
    """The sandbox's own folder, then the overlay's lower folders from the top down."""
    skeleton = plan["skeleton"]
    if not os.path.exists(skeleton["path"]):
        _build(skeleton["path"], skeleton["entries"], ids)
    store = snapshots.store_beside(plan["folder"])
    saved = [f"{store}/{key}/{layout.FILES}" for key in layers]
    for path in (plan["folder"], *saved, skeleton["path"], *plan["image_layers"]):
        opened.append(_copy(os.open(path, os.O_PATH), 0))


def open_mounts(plan: wire.Message, ids: Ids, init: int, opened: list[int]) -> None:
    for mount in plan["mounts"]:
        attributes = linux.NO_SETUID | linux.NO_DEVICES | linux.READ_ONLY * mount["read_only"]
        try:
            if mount["kind"] == "drive":
                source = drives.open_folder(mount["source"], mount["subpath"], ids)
                opened.append(_copy(source, attributes))
            elif mount["kind"] == "shared" and ids.root:
                opened.append(_copy_with_owners(mount, attributes, init))
            else:
                opened.append(_copy(os.open(mount["source"], os.O_PATH), attributes))
        except OSError as error:
            raise wire.Refusal(
                "InvalidArgument" if error.errno == errno.ENOENT else "Unsupported",
                f"{mount['source']} can't be mounted: {error.strerror}",
            ) from None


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
