"""Puts a sandbox, a snapshot or a drive on disk. Everything here blocks."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from sandlease.host.files import flush, flush_filesystem
from sandlease.providers.local.plans import Folders
from sandlease.providers.local.runtime import layout

_FEW = 64


def sync(folders: Folders, folder: str) -> None:
    """With the snapshots that it is laid over, which for a fork have been left in memory."""
    layers = map(folders.snapshot, (layout.read(folder) or {}).get("layers", []))
    marks = [mark for each in layers if not (mark := Path(each, layout.SYNCED)).exists()]
    trees = {Path(folder), *(mark.parent for mark in marks)}
    # Syncing the filesystem waits for all that other sandboxes have written, so few go one by one.
    try:
        steps = itertools.chain.from_iterable(map(_flushing, trees))
        is_done = len(list(itertools.islice(steps, _FEW))) < _FEW
    except OSError:  # another user's, or changing under us
        is_done = False
    if is_done:
        above_the_home = Path(folders.top).parents[1]
        parents = {parent for tree in trees for parent in tree.parents}
        flush(*(parent for parent in parents if above_the_home in parent.parents))
    else:
        flush_filesystem(Path(folders.top))
    for mark in marks:
        mark.touch()


def _flushing(
    name: Path | str, parent: int | None = None, kind: int = os.O_DIRECTORY
) -> Iterator[None]:
    """Yield for each entry. A guest may be at work in there, so no link is followed."""
    opened = os.open(name, kind | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    try:
        if kind == os.O_DIRECTORY:
            with os.scandir(opened) as entries:
                for entry in entries:
                    yield
                    if parent is None and entry.name == layout.WORK:
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        yield from _flushing(entry.name, opened)
                    elif entry.is_file(follow_symlinks=False):
                        yield from _flushing(entry.name, opened, os.O_RDONLY)
        os.fsync(opened)
    finally:
        os.close(opened)
