"""Makes the next sandbox's namespaces before anybody asks for them."""

from __future__ import annotations

import os
import resource
import socket

from .. import linux, wire
from ..guest import boot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .identity import Ids

DEFAULT_PIDS = 2048


class Blank:
    """An init that waits for its plan. It exits if the channel closes first."""

    def __init__(self, ids: Ids, pids: int) -> None:
        self.pids = pids
        self.channel, theirs = socket.socketpair()
        with theirs:
            self.pid = _clone(ids, pids + 1)
            if self.pid == 0:
                boot.main(theirs, ids.count, pids + 1)
        try:
            ids.write_maps(self.pid)
        except OSError:
            self.channel.close()
            raise
        wire.send(self.channel, {})

    def become(self, plan: wire.Message, fds: dict[str, list[int]]) -> None:
        together = [descriptor for group in fds.values() for descriptor in group]
        if len(together) > wire.MAX_DESCRIPTORS:
            raise wire.Refusal("Unsupported", "a sandbox takes at most 240 layers and mounts")
        counts = {name: len(group) for name, group in fds.items()}
        if not wire.send(self.channel, {**plan, "fds": counts}, together):
            reply = wire.wait_for(self.channel, []) or {}
            raise OSError(reply.get("message", "its init died as it started"))


class Nursery:
    def __init__(self, ids: Ids) -> None:
        self._ids = ids
        self._spare: Blank | None = None

    def prove(self) -> str | None:
        """Go through all that needs a privilege. Return what went wrong, if anything did."""
        try:
            self._spare = Blank(self._ids, DEFAULT_PIDS)
            with open(os.devnull, "rb") as anything:
                os.close(linux.copy_tree(anything.fileno(), linux.READ_ONLY))
            reply = wire.wait_for(self._spare.channel, [])
        except OSError as error:
            reply = wire.failure(error)
        return "the first sandbox's init died" if reply is None else reply.get("message")

    def take(self, pids: int | None) -> Blank:
        spare, self._spare = self._spare, None
        pids = pids or DEFAULT_PIDS
        if spare and spare.pids == pids and not wire.has_hung_up(spare.channel):
            return spare
        if spare:
            spare.channel.close()
        return Blank(self._ids, pids)

    def refill(self, pids: int) -> None:
        try:
            self._spare = self._spare or Blank(self._ids, pids)
        except OSError:
            self._spare = None  # the next create meets the same error, and reports it


def _clone(ids: Ids, processes: int) -> int:
    """Fork into a user namespace whose users have at most this many processes between them.

    RLIMIT_NPROC counts each user apart, and a guest's root can become any of them. But a
    namespace also keeps the limit that its owner had when making it, for all its users together.
    """
    flags = linux.CLONE_NEWUSER | linux.CLONE_NEWPID
    if ids.count == 1:
        return linux.clone(flags)
    usual, most = resource.getrlimit(resource.RLIMIT_NPROC)
    if most != resource.RLIM_INFINITY:
        processes = min(processes, most)
    owner = ids.next_namespace_owner()
    os.setresuid(owner, owner, 0)
    resource.setrlimit(resource.RLIMIT_NPROC, (processes, most))
    if not ids.root:
        linux.prctl(linux.PR_SET_DUMPABLE, 1)  # or the child's maps can't be written
    pid = -1
    try:
        pid = linux.clone(flags)
    finally:
        if pid != 0:
            resource.setrlimit(resource.RLIMIT_NPROC, (usual, most))
            os.setresuid(0, 0, 0)
    return pid
