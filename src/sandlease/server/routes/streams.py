"""Answers that are written as they come."""

import contextlib
import secrets
from collections.abc import Awaitable, Callable, Iterator
from typing import Generic, TypeVar

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sandlease.errors import CredentialsRejected, NotFound
from sandlease.server.fleet import Box
from sandlease.server.routes.failures import explain, refusal
from sandlease.server.routes.routing import Call
from sandlease.wire import codec
from sandlease.wire.events import HEARTBEAT_INTERVAL, Event, Failed, Heartbeat

T = TypeVar("T")


class Stream(Response):
    """Nothing is sent before the first write, so an early failure gets a status of its own.

    A slow reader slows the writer. `linger` seconds after the reader has left, it is cancelled.
    """

    def __init__(
        self,
        call: Call,
        media_type: str,
        produce: Callable[["Stream"], Awaitable[None]],
        linger: float = 0,
    ) -> None:
        self._call = call
        self._media_type = media_type
        self._produce = produce
        self._linger = linger
        self._has_begun = self._is_heard = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._is_heard = send, True
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._mind_the_reader, receive, tasks.cancel_scope)
                await self._produce(self)
                await self._write(b"", last=True)
                tasks.cancel_scope.cancel()
        except Exception as error:
            status, problem = explain(error)
            if not self._has_begun:
                await refusal(status, problem)(scope, receive, send)
            elif self._media_type == codec.EVENTS:
                await self.emit(Failed(problem), last=True)
            # Plain bytes have no room for an error. Their missing end tells the reader.

    async def write(self, data: bytes) -> None:
        await self._write(data, last=False)

    async def emit(self, event: Event, last: bool = False) -> None:
        await self._write(codec.encode(event) + b"\n", last)

    async def _write(self, data: bytes, last: bool) -> None:
        if not self._is_heard:
            return
        self._is_heard = not last
        if not self._has_begun:
            self._has_begun = True
            # The second header keeps nginx from holding output back.
            headers = [(b"content-type", self._media_type.encode()), (b"x-accel-buffering", b"no")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _mind_the_reader(self, receive: Receive, producing: anyio.CancelScope) -> None:
        while True:
            with anyio.move_on_after(HEARTBEAT_INTERVAL):
                while (await receive())["type"] != "http.disconnect":
                    pass
                break
            if self._call.tenant.is_revoked:
                raise CredentialsRejected("the token was revoked")
            if self._has_begun and self._media_type == codec.EVENTS:
                await self.emit(Heartbeat())
        self._is_heard = False
        producing.deadline = anyio.current_time() + self._linger


class Streaming(Generic[T]):
    """The processes or connections whose output is being streamed, for other requests to find."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._open: dict[tuple[str, str], T] = {}

    @contextlib.contextmanager
    def add(self, box: Box, value: T) -> Iterator[str]:
        key = (box.id, secrets.token_hex(8))
        self._open[key] = value
        try:
            yield key[1]
        finally:
            del self._open[key]

    async def find(self, call: Call, sandbox: str, key: str) -> T:
        box = await call.tenant.connect(sandbox)
        if (box.id, key) not in self._open:
            raise NotFound(f"the {self._kind} {key!r:.40} has ended, or never existed")
        return self._open[box.id, key]
