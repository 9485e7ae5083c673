"""Tells whether the code on disk is still the code that this process has loaded."""

import contextlib
import os
from collections.abc import Iterable, Iterator

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def stamp(paths: Iterable[str]) -> int:
    """Changes when a file at or under these paths is written, replaced, added or removed."""
    return hash(frozenset(entry for path in paths for entry in _entries(path, os.path.isdir(path))))


def _entries(path: str, is_folder: bool) -> Iterator[tuple[str, int, int, int]]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if not is_folder:
            file = os.stat(path)
            yield path, file.st_ino, file.st_size, file.st_mtime_ns
            return
        for entry in list(os.scandir(path)):
            if entry.name != "__pycache__" and not entry.name.startswith("."):
                yield from _entries(entry.path, entry.is_dir())
