"""Makes the next sandbox's namespaces before anybody asks for them."""

from __future__ import annotations

import contextlib
import os

from .. import linux, wire
from .template import Template

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Generator

    from ..loop import Task
    from .identity import Ids

DEFAULT_PIDS = 2048


class Blank:
    """An init that waits to be told more. It exits if the channel closes before it is started."""

    def __init__(self, channel: socket.socket, pids: int) -> None:
        self.channel = channel
        self.pids = pids
        self.pid = 0

    def tell(self, message: wire.Message, fds: dict[str, list[int]]) -> None:
        together = [descriptor for group in fds.values() for descriptor in group]
        if len(together) > wire.MAX_DESCRIPTORS:
            raise wire.Refusal("Unsupported", "a sandbox takes at most 240 layers and mounts")
        counts = {name: len(group) for name, group in fds.items()}
        # If it has died, `hear` says why.
        wire.send(self.channel, {**message, "fds": counts}, together)

    def hear(self) -> Generator[int, None, wire.Message]:
        yield self.channel.fileno()
        reply = wire.wait_for(self.channel, [])
        if reply is None:
            raise OSError("its init died as it started")
        if "error" in reply:
            raise wire.Refusal(reply["error"], reply["message"])
        return reply


class Nursery:
    def __init__(self, ids: Ids) -> None:
        self._ids = ids
        self._template = Template(ids)
        self._blank: Blank | None = None
        self._is_refilling = False

    def prove(self) -> Task:
        """Go through all that needs a privilege, and raise what goes wrong."""
        self._blank = yield from self._make(DEFAULT_PIDS, report=True)
        os.close(linux.copy_tree(os.devnull, linux.READ_ONLY))
        yield from self._blank.hear()

    def take(self, pids: int | None) -> Generator[int, None, Blank]:
        blank, self._blank = self._blank, None
        pids = pids or DEFAULT_PIDS
        if blank and blank.pids == pids and not wire.is_readable(blank.channel.fileno()):
            return blank
        if blank:
            blank.channel.close()
        return (yield from self._make(pids))

    def refill(self, pids: int | None) -> Task:
        if self._blank or self._is_refilling:
            return
        self._is_refilling = True
        with contextlib.suppress(OSError, wire.Refusal):  # the next create will report it
            self._blank = yield from self._make(pids or DEFAULT_PIDS)
        self._is_refilling = False

    def _make(self, pids: int, report: bool = False) -> Generator[int, None, Blank]:
        blank = Blank(self._template.order(pids + 1), pids)
        try:
            blank.pid = (yield from blank.hear())["pid"]
            self._ids.write_maps(blank.pid)
        except BaseException:
            blank.channel.close()
            raise
        blank.tell({"report": report}, {})
        return blank
