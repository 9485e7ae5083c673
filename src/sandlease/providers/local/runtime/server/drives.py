"""Folders that outlive sandboxes. Guests have written them, so no link in one is followed."""

from __future__ import annotations

import os

from .. import wire
from . import jobs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .identity import Ids


def create(path: str, ids: Ids, check_wanted: Callable[[], None]) -> None:
    jobs.make_folder(path, check_wanted)
    os.chown(path, ids.base, ids.base)
    os.chmod(path, 0o777)


def open_folder(path: str, subpath: str, ids: Ids) -> int:
    """Open a folder of a drive, making it if need be."""
    try:
        folder = os.open(path, os.O_DIRECTORY)
    except FileNotFoundError:
        raise wire.Refusal("DriveNotFound", f"the drive's folder {path} is missing") from None
    for name in filter(None, subpath.split("/")):
        parent = folder
        try:
            folder = _enter(parent, name, ids)
        except NotADirectoryError:
            raise wire.Refusal(
                "InvalidArgument",
                f"the drive's sub-path {subpath!r} must be a folder, with no link or '..' in it",
            ) from None
        finally:
            os.close(parent)
    return folder


def _enter(parent: int, name: str, ids: Ids) -> int:
    if name == "..":
        raise NotADirectoryError
    try:
        os.mkdir(name, dir_fd=parent)
    except FileExistsError:
        return os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    folder = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    os.fchown(folder, ids.base, ids.base)
    os.fchmod(folder, 0o777)
    return folder
