"""Stops a container that is eating the last of a disk that the engine shares with the state home.

A look at the free space is cheap, and a container's size isn't, so sizes are asked for only each
time that another eighth of the free space has gone.
"""

import contextlib
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from sandlease.errors import SandleaseError
from sandlease.providers.docker import names
from sandlease.providers.docker.engine import Engine, Json

_RESERVED_BYTES = 2 << 30
_HARMLESS_BYTES = 4 << 20
_FASTEST_WRITER = 8e9
_NEW_SECONDS = 60


def note_of_stop(folder: Path) -> anyio.Path:
    """In a container's folder. It names the boot that was stopped."""
    return anyio.Path(folder / "disk-full")


@dataclass
class _Size:
    while_there_was_room: int
    latest: int


class Reserve:
    def __init__(self, engine: Engine, root: Path, watched: Callable[[], list[str]]) -> None:
        self._engine = engine
        self._root = root
        self._watched = watched
        self._sizes: dict[str, _Size] = {}
        self._measured_at = time.time()

    async def guard(self) -> None:
        mark = 0
        while True:
            try:
                total, _, free = await run_sync(shutil.disk_usage, self._root.parent)
            except FileNotFoundError:  # the state home was deleted
                return
            mark = max(mark, free)
            if free < mark * 7 // 8:
                with contextlib.suppress(SandleaseError, OSError):
                    await self._judge(free, mark - free, min(total // 4, _RESERVED_BYTES))
                mark = free
            await anyio.sleep(min(max(free / _FASTEST_WRITER, 0.05), 1))

    async def _judge(self, free: int, fall: int, reserve: int) -> None:
        began, sizes, growth, suspects = time.time(), {}, 0, []
        for key in self._watched():
            path = f"/containers/{names.PREFIX}{key}/json"
            details = await self._engine.find(path, params={"size": 1})
            if not details or (now := details.get("SizeRw") or 0) < 0:
                continue
            size = sizes[key] = self._sizes.get(key) or self._first_size(details, now)
            growth += max(0, now - size.latest)
            if free >= reserve:
                size.while_there_was_room = now
            elif now > size.latest and now - size.while_there_was_room > max(free, _HARMLESS_BYTES):
                suspects.append((key, details))
            size.latest = now
        self._sizes, self._measured_at = sizes, began
        if growth > fall / 2:  # or else it is mostly something other than sandboxes
            for key, details in suspects:
                await self._stop(key, details)

    def _first_size(self, details: Json, now: int) -> _Size:
        """What an older container holds may have been there for long."""
        created = datetime.fromisoformat(details["Created"]).timestamp()
        before = 0 if created > self._measured_at - _NEW_SECONDS else now
        return _Size(before, before)

    async def _stop(self, key: str, details: Json) -> None:
        note = note_of_stop(self._root / key)
        with contextlib.suppress(OSError):
            await note.parent.mkdir(0o700, parents=True, exist_ok=True)
            await note.write_text(details["State"]["StartedAt"])
        await self._engine.call("POST", f"/containers/{details['Id']}/kill")
