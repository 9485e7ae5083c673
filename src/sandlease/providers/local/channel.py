"""The caller's end of one request to an init or to the fork server."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Sequence
from typing import Any, Self

from sandlease import errors
from sandlease.host import descriptors
from sandlease.providers.local.runtime import layout, wire

Message = dict[str, Any]


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.fds: list[int] = []
        """Those received and not yet taken. They close with the channel."""
        self._socket = connection
        self._buffer = bytearray()

    @classmethod
    async def to_init(cls, folder: str) -> Self:
        try:
            channel = cls(socket.socket(socket.AF_UNIX))
            try:
                while not channel._connect(folder):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            except BaseException:
                channel.close()
                raise
        except (FileNotFoundError, ConnectionRefusedError):
            raise gone() from None
        except OSError as error:
            if descriptors.ran_out(error):
                raise descriptors.refusal() from None
            raise
        return channel

    def _connect(self, folder: str) -> bool:
        opened = os.open(folder, os.O_PATH)
        try:
            self._socket.connect(layout.address(opened, layout.OUR_CONTROL))
        except BlockingIOError:
            return False
        finally:
            os.close(opened)
        return True

    async def send(self, message: Message, fds: Sequence[int] = ()) -> bool:
        return await self.send_bytes(wire.encode({**message, "protocol": wire.PROTOCOL}), fds)

    async def send_bytes(self, data: bytes, fds: Sequence[int] = ()) -> bool:
        """False if the peer has stopped reading. What it last said can still be received."""
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[wire.send_some(self._socket, rest, fds) :]
                fds = ()
            except BlockingIOError:
                await writable(self._socket.fileno())
            except ConnectionError:
                return False
        return True

    def fileno(self) -> int:
        return self._socket.fileno()

    def expect_bulk(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)

    def end_sending(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    async def receive(self) -> Message | bytes | None:
        """The next frame, or None once the peer has gone. A reported error is raised."""
        if not await self._fill(wire.HEADER.size):
            return None
        kind, size = wire.HEADER.unpack_from(self._buffer)
        if size > wire.MAX_FRAME:
            raise errors.ProviderUnavailable("the sandbox sent a frame that is too large")
        end = wire.HEADER.size + size
        if not await self._fill(end):
            return None
        body = bytes(memoryview(self._buffer)[wire.HEADER.size : end])
        del self._buffer[:end]
        if kind == wire.DATA:
            return body
        try:
            message = json.loads(body.decode())
        except (ValueError, RecursionError):
            raise malformed() from None
        if not isinstance(message, dict):
            raise malformed()
        if "error" in message:
            failure = _ERRORS.get(str(message["error"]), errors.ProviderUnavailable)
            raise failure(str(message.get("message")))
        return message

    async def _fill(self, size: int) -> bool:
        while len(self._buffer) < size:
            wanted = max(size - len(self._buffer), 4096)
            try:
                chunk = wire.receive_some(self._socket, wanted, self.fds)
            except BlockingIOError:
                await readable(self._socket.fileno())
                continue
            if not chunk:
                return False
            self._buffer += chunk
        return True

    async def ask(self, request: Message, fds: Sequence[int] = ()) -> Message:
        """Send a request to an init, and return the reply."""
        await self.send(request, fds)
        reply = await self.receive()
        if not isinstance(reply, dict):
            raise gone()
        return reply

    def close(self) -> None:
        wire.close_all(self.fds)
        with contextlib.suppress(OSError):  # a fork of this process may hold the socket too
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_ERRORS: dict[str, type[errors.SandleaseError]] = {
    kind.__name__: kind
    for kind in (
        errors.DriveNotFound,
        errors.InvalidArgument,
        errors.LimitReached,
        errors.OutOfDescriptors,
        errors.SandboxGone,
        errors.SandboxPaused,
        errors.SnapshotNotFound,
        errors.Unsupported,
    )
}


async def ask_init(folder: str, request: Message, fds: Sequence[int] = ()) -> Message:
    with await Channel.to_init(folder) as channel:
        return await channel.ask(request, fds)


def malformed() -> errors.ProviderUnavailable:
    return errors.ProviderUnavailable("the sandbox sent a malformed frame")


def gone() -> errors.SandboxGone:
    return errors.SandboxGone("the sandbox's init has ended")


# asyncio's own callbacks, since anyio's waits cost several times as much on a command's path.


def wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


async def readable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()
    loop.add_reader(descriptor, wake, waiter)
    try:
        await waiter
    finally:
        loop.remove_reader(descriptor)


async def writable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()
    loop.add_writer(descriptor, wake, waiter)
    try:
        await waiter
    finally:
        loop.remove_writer(descriptor)
