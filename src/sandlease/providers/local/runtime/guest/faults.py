"""Notices what the sandbox does to its commands: a kill for memory, or a full disk."""

from __future__ import annotations

import os
import socket
import time

from .. import wire

_KEPT = 50
_FULL_BELOW = 1 << 20


class Faults:
    def __init__(self, memory: int | None) -> None:
        self.history: list[wire.Message] = []
        self.watchers: set[socket.socket] = set()
        self.oom_counter: list[int] = []
        self.kills = 0
        self._blamed_kills = 0
        self._memory = memory or 0
        self._last_kill: wire.Message = {}
        self._full_disk: wire.Message | None = None
        self._boot = os.urandom(4).hex()
        self._count = 0

    def notify(self) -> None:
        for watcher in self.watchers:
            wire.send(watcher, {})

    def look(self) -> None:
        self.look_at_memory()
        self.look_at_disk()

    def look_at_memory(self) -> None:
        for counter in self.oom_counter:
            words = os.pread(counter, 4096, 0).split()
            kills = int(words[words.index(b"oom_kill") + 1])
            if kills > self.kills:
                self.kills = kills
                self._last_kill = self._record(
                    "OUT_OF_MEMORY",
                    "a process was killed because the sandbox reached its memory limit of "
                    f"{self._memory / 2**20:g} MiB",
                )

    def look_at_disk(self) -> None:
        room = os.statvfs("/")
        no_inodes = room.f_files and not room.f_favail
        if room.f_bavail * room.f_frsize >= _FULL_BELOW and not no_inodes:
            self._full_disk = None
        elif self._full_disk is None:
            message = "the disk that holds the sandbox's files is full"
            self._full_disk = self._record("DISK_FULL", message)

    def explain_failure(self, kills_before: int) -> list[wire.Message]:
        """What befell a command that has just failed. A kill is put down to one command only."""
        self.look()
        faults = [self._full_disk] if self._full_disk else []
        blamed = max(kills_before, self._blamed_kills)
        if self.kills > blamed:
            self._blamed_kills = blamed + 1
            faults.append(self._last_kill)
        return faults

    def _record(self, code: str, message: str) -> wire.Message:
        self._count += 1
        name = f"{self._boot}-{self._count}"
        fault = {"code": code, "message": message, "id": name, "time": time.time()}
        self.history = [*self.history[-_KEPT:], fault]
        self.notify()
        return fault
