"""One connection through the API's port-forward."""

import math

import anyio
from anyio.abc import ByteStream

from sandlease.providers.kubernetes.channels import Channels

_DATA = 0
_LINGER_SECONDS = 10


class ForwardedPort(ByteStream):
    def __init__(self, channels: Channels) -> None:
        self._channels = channels
        self._announced: set[int] = set()
        self._received = b""
        self._patience = math.inf
        self._waiting = anyio.CancelScope()

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while not self._received:
            message = None
            with anyio.move_on_after(self._patience) as self._waiting:
                message = await self._channels.receive()
            if message is None:
                raise anyio.EndOfStream
            channel, data = message
            if channel not in self._announced:
                self._announced.add(channel)  # Each stream opens with the port's number.
            elif channel == _DATA:
                self._received = data
            else:
                raise anyio.BrokenResourceError(data.decode(errors="replace"))
        data, self._received = self._received[:max_bytes], self._received[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        try:
            await self._channels.send(_DATA, item)
        except BrokenPipeError as error:
            raise anyio.BrokenResourceError from error

    async def send_eof(self) -> None:
        # The protocol has no half-close, so the server only learns of it once it has gone quiet.
        self._patience = _LINGER_SECONDS
        self._waiting.deadline = anyio.current_time() + _LINGER_SECONDS

    async def aclose(self) -> None:
        await self._channels.aclose()
