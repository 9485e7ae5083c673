"""Holds every process of the guest still, for a pause or a snapshot, without its noticing.

A signal won't do: a shell, tmux or gdb would see the stop and act on it. A cgroup of version 2
freezes silently. Without one, init attaches to each thread as a debugger does. Version 1's freezer
is no use, since what it holds can't be killed, and so would outlive init.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time

from .. import layout, linux
from . import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..loop import Task

_PATIENCE = 5.0
_HAS_NOT_EXECUTED = 0x40


class Freezer:
    """The guest is frozen for as long as anybody holds this."""

    def __init__(self) -> None:
        self.holders: set[object] = set()
        self.cgroup: list[int] = []
        """The folder of the guest's cgroup, if it has one of version 2."""
        self.missed: set[int] = set()
        """The threads that the guest's own debuggers hold, which only those can stop."""
        self._seized: set[int] = set()
        self._signalled: set[int] = set()

    def hold(self, holder: object) -> Task:
        self.holders.add(holder)
        deadline = time.monotonic() + _PATIENCE
        seen: set[int] = set()
        while holder in self.holders and time.monotonic() < deadline:
            if self._freeze_cgroup() if self.cgroup else self._seize_all(seen):
                return
            yield 0.001

    def release(self, holder: object) -> None:
        if self.holders == {holder}:
            if self.cgroup:
                self._set_frozen(b"0")
            for thread in self._seized:
                linux.detach(thread)
            for thread in self._signalled:
                processes.send_signal(thread, signal.SIGCONT)
            for threads in (self._seized, self._signalled, self.missed):
                threads.clear()
        self.holders.discard(holder)

    def release_all(self) -> None:
        for holder in list(self.holders):
            self.release(holder)

    def has_stopped(self, thread: int) -> None:
        """One that was deep in the kernel stops late, and can be let go only then."""
        if self.holders:
            self._seized.add(thread)
        else:
            linux.detach(thread)

    def _freeze_cgroup(self) -> bool:
        self._set_frozen(b"1")
        with open(os.open("cgroup.events", os.O_RDONLY, dir_fd=self.cgroup[0]), "rb") as events:
            return b"frozen 1" in events.read()

    def _set_frozen(self, value: bytes) -> None:
        with open(os.open("cgroup.freeze", os.O_WRONLY, dir_fd=self.cgroup[0]), "wb") as switch:
            switch.write(value)

    def _seize_all(self, seen: set[int]) -> bool:
        """Say whether all is still. A thread that is new may have made another, so it isn't."""
        threads = {thread: pid for pid in processes.pids() for thread in processes.threads(pid)}
        fresh = threads.keys() - seen
        seen.update(fresh)
        for thread in fresh - self._seized:
            self._seize(thread)
        if fresh:
            return False
        statuses = {
            thread: status
            for thread, pid in threads.items()
            if thread not in self.missed
            and (status := layout.process_status(f"{pid}/task/{thread}"))
        }
        # The caller of a vfork waits in the kernel for its child, which we hold.
        in_vfork = {
            int(status[processes.PARENT])
            for status in statuses.values()
            if int(status[processes.FLAGS]) & _HAS_NOT_EXECUTED
        }
        return all(
            status[processes.STATE] in ("TtZXD" if threads[thread] in in_vfork else "TtZX")
            for thread, status in statuses.items()
        )

    def _seize(self, thread: int) -> None:
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            try:
                linux.seize(thread)
                self._seized.add(thread)
            except PermissionError:
                fields = layout.read_text(f"/proc/{thread}/status").partition("\nTracerPid:")
                tracer = int(fields[2].split()[0])
                if tracer > 1:
                    self.missed.add(thread)
                elif not tracer and fields[0].partition("\nState:\t")[2][0] not in "TZX":
                    # A fork of ours, whose parent doesn't mind. Or the host forbids all tracing.
                    processes.send_signal(thread, signal.SIGSTOP)
                    self._signalled.add(thread)
