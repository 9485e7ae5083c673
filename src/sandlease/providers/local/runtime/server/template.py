"""The process that every init is a fork of.

After a fork, the parent faults on each page that it writes to. The server writes to hundreds and
would pay for them on every request, so it leaves forking to this copy of itself, which does nothing
else. The inits are still the server's children.
"""

from __future__ import annotations

import gc
import os
import resource
import socket
import struct

from .. import linux, wire
from ..guest import boot, oom

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .identity import Ids

_ORDER = struct.Struct("QQ")


class Template:
    """It exits with the server, and is replaced if it dies sooner."""

    def __init__(self, ids: Ids) -> None:
        self._ids = ids
        self._orders = _start(ids)

    def order(self, processes: int) -> socket.socket:
        """Return a channel to a new init. Its pid comes first, or the reason why there is none."""
        order = _ORDER.pack(processes, self._ids.next_namespace_owner())
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                wire.send_some(self._orders, order, [theirs.fileno()])
            except ConnectionError:
                self._orders.close()
                self._orders = _start(self._ids)
                wire.send_some(self._orders, order, [theirs.fileno()])
        return ours


def _start(ids: Ids) -> socket.socket:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs:
        if os.fork():
            return ours
        try:
            # Or a collection would copy the pages that all sandboxes share, and the server's
            # garbage would close descriptors whose numbers are in use again.
            gc.freeze()
            linux.close_all_but(theirs.fileno())
            linux.set_name("sandlease-spare")
            oom.rank_inits()
            _serve(theirs, ids)
        finally:
            os._exit(0)


def _serve(orders: socket.socket, ids: Ids) -> None:
    fds: list[int] = []
    while order := wire.receive_some(orders, _ORDER.size, fds):
        processes, owner = _ORDER.unpack(order)
        _, most = resource.getrlimit(resource.RLIMIT_NPROC)
        if most != resource.RLIM_INFINITY:
            processes = min(processes, most)
        with wire.adopt(fds.pop()) as channel:
            try:
                if _clone(ids, processes, owner) == 0:
                    boot.main(channel, ids.count, processes)
            except OSError as error:
                wire.send(channel, wire.failure(error))


def _clone(ids: Ids, processes: int, owner: int) -> int:
    """Fork into a user namespace whose users have at most this many processes between them.

    RLIMIT_NPROC counts each user apart, and a guest's root can become any of them. But a
    namespace also keeps the limit that its owner had when making it, for all its users together.
    """
    flags = linux.CLONE_NEWUSER | linux.CLONE_NEWPID
    if ids.count == 1:
        return linux.clone_sibling(flags)
    usual, most = resource.getrlimit(resource.RLIMIT_NPROC)
    os.setresuid(owner, owner, 0)
    resource.setrlimit(resource.RLIMIT_NPROC, (processes, most))
    if not ids.root:
        linux.prctl(linux.PR_SET_DUMPABLE, 1)  # or the child's maps can't be written
    pid = -1
    try:
        pid = linux.clone_sibling(flags)
    finally:
        if pid != 0:
            resource.setrlimit(resource.RLIMIT_NPROC, (usual, most))
            os.setresuid(0, 0, 0)
    return pid
