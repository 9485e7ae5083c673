"""One HTTP/1.1 connection, on h11.

httpx costs more for each request than a whole local command, and reads no answer until it has sent
the last byte of an upload.
"""

import asyncio
import socket
import ssl
import time
from typing import cast

import h11

_READ_AHEAD = 1 << 20
# A server that vanishes under a long, silent request is noticed within a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Link(asyncio.Protocol):
    """Its methods raise `OSError` or `h11.ProtocolError` when the connection breaks."""

    def __init__(self) -> None:
        self.is_answered = False
        self.idle_since = 0.0
        self._http = h11.Connection(h11.CLIENT)
        self._transport: asyncio.Transport
        self._unread = 0
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._is_lost = False

    @classmethod
    async def open(cls, host: str, port: int, tls: ssl.SSLContext | None) -> "Link":
        _, link = await asyncio.get_running_loop().create_connection(cls, host, port, ssl=tls)
        return link

    @property
    def is_fresh(self) -> bool:
        return not (self._is_lost or self.is_answered)

    async def send(self, *events: h11.Event) -> None:
        if self._is_lost:
            raise ConnectionResetError("the connection was closed")
        self._transport.write(b"".join(self._http.send(event) or b"" for event in events))
        await self._writable.wait()

    async def receive(self, patience: float | None) -> h11.Event:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._unread = 0
            self._readable.clear()
            self._transport.resume_reading()
            async with asyncio.timeout(patience):
                await self._readable.wait()
        return cast(h11.Event, event)

    def recycle(self) -> bool:
        """Ready it for another request, if this one is over in both directions."""
        try:
            self._http.start_next_cycle()
        except h11.ProtocolError:
            return False
        self.is_answered, self.idle_since = False, time.monotonic()
        self._transport.resume_reading()
        return True

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._writable.set()
        raw = transport.get_extra_info("socket")
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def data_received(self, data: bytes) -> None:
        self.is_answered = True
        self._http.receive_data(data)
        self._readable.set()
        self._writable.set()  # an upload that has had its answer waits no longer
        self._unread += len(data)
        if self._unread > _READ_AHEAD:
            self._transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_lost = True
        self._http.receive_data(b"")
        self._readable.set()
        self._writable.set()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()
