"""The Connect protocol in its JSON form, which is the one that E2B's SDKs use.

A unary call is a plain JSON request. In a stream each message has a flag byte and a four-byte
length before it, and a last frame says how the call ended.
"""

import base64
import contextlib
import re
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

import anyio
import msgspec
from starlette.requests import Request
from starlette.responses import Response

from sandlease.errors import InvalidArgument
from sandlease.server.bodies import TooLarge, limited
from sandlease.server.connections import may_stall
from sandlease.server.e2b.envd.guest import Guest
from sandlease.server.e2b.exchange import Call, Handler, Streamed, Write, decode, json_response
from sandlease.server.e2b.failures import Failure, explain
from sandlease.server.fleet import Box
from sandlease.server.policy import MAX_JSON_BYTES

T = TypeVar("T")
Emit = Callable[[object], Awaitable[None]]

_STREAM = "application/connect+json"
_HEAD = struct.Struct(">BI")
_LAST = 2
_LONGEST_SILENCE = 50


@dataclass(frozen=True)
class Method:
    handler: Handler
    takes: type
    streams: Literal["in", "out"] | None
    keepalive: object


class Service:
    """A handler gets the guest and the request, and returns the reply.

    If it streams in, the request is an iterator. If it streams out, it gets an `Emit` as well.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.methods: dict[str, Method] = {}

    def on(
        self,
        name: str,
        takes: type,
        streams: Literal["in", "out"] | None = None,
        keepalive: object = None,
    ) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.methods[f"/{self._name}/{name}"] = Method(handler, takes, streams, keepalive)
            return handler

        return register


async def answer(call: Call, box: Box, method: Method) -> Response:
    headers = call.request.headers
    expected = _STREAM if method.streams else "application/json"
    if not headers.get("content-type", "").startswith(expected):
        raise InvalidArgument(f"this call takes {expected}")
    milliseconds = _number(call.request, "connect-timeout-ms")
    timeout = milliseconds / 1000 if milliseconds else None
    guest = Guest(box, _user(call.request), timeout)

    if method.streams is None:
        with _deadline(timeout):
            return json_response(await method.handler(guest, await call.body(method.takes)) or {})
    messages: AsyncIterator[object] = _messages(call, method.takes)
    if method.streams == "in":
        may_stall(call.request)
        with _deadline(timeout):
            await method.handler(guest, call.tenant.until_revoked(messages))
        return Response(_frame({}) + _frame({}, _LAST), media_type=_STREAM)

    request = await anext(messages, None)
    if request is None:
        raise InvalidArgument("the request holds no message")
    may_stall(call.request)
    silence = min(
        _number(call.request, "keepalive-ping-interval") or _LONGEST_SILENCE, _LONGEST_SILENCE
    )

    async def produce(write: Write) -> None:
        has_begun = anyio.Event()

        async def emit(message: object) -> None:
            await write(_frame(message))
            has_begun.set()

        async def keep_alive() -> None:
            await has_begun.wait()
            while True:
                await anyio.sleep(silence)
                await emit(method.keepalive)

        try:
            with _deadline(timeout):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(keep_alive)
                    await method.handler(guest, request, emit)
                    tasks.cancel_scope.cancel()
        except Exception as error:
            await write(_ending(explain(error, in_sandbox=True)))
        else:
            await write(_frame({}, _LAST))

    return Streamed(call.tenant, {"content-type": _STREAM}, produce)


def refusal(request: Request, failure: Failure) -> Response:
    if request.headers.get("content-type", "").startswith(_STREAM) and failure.status != 401:
        return Response(_ending(failure), media_type=_STREAM)
    return json_response({"code": failure.code, "message": failure.message}, failure.status)


def _frame(message: object, flags: int = 0) -> bytes:
    data = msgspec.json.encode(message)
    return _HEAD.pack(flags, len(data)) + data


def _ending(failure: Failure) -> bytes:
    return _frame({"error": {"code": failure.code, "message": failure.message}}, _LAST)


async def _messages(call: Call, kind: type[T]) -> AsyncIterator[T]:
    unread = bytearray()
    async for chunk in limited(call.request, call.tenant.fleet.policy.max_upload):
        unread += chunk
        while len(unread) >= _HEAD.size:
            flags, size = _HEAD.unpack_from(unread)
            if flags:
                raise InvalidArgument("send messages without compression")
            if size > MAX_JSON_BYTES:
                raise TooLarge(MAX_JSON_BYTES)
            if len(unread) < (end := _HEAD.size + size):
                break
            data = bytes(unread[_HEAD.size : end])
            del unread[:end]
            yield decode(data, kind)
    if unread:
        raise InvalidArgument("the request ends in the middle of a message")


@contextlib.contextmanager
def _deadline(seconds: float | None) -> Iterator[None]:
    """The async Python SDK leaves a stream's timeout to the server."""
    with anyio.move_on_after(seconds):
        yield
        return
    raise TimeoutError(f"the call's timeout of {seconds:g} s has passed")


def _number(request: Request, header: str) -> int:
    if not re.fullmatch("[0-9]{1,10}", text := request.headers.get(header, "0")):
        raise InvalidArgument(f"{header} must be a number of up to ten digits")
    return int(text)


def _user(request: Request) -> str | None:
    """Basic authentication only selects the guest's user. It proves nothing."""
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return None
    try:
        return base64.b64decode(encoded).decode().partition(":")[0] or None
    except ValueError:
        raise InvalidArgument("the user in the Authorization header isn't base64") from None
