"""One request and its answer: routing, bodies, queries and streams."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import anyio
import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from sandlease.errors import CredentialsRejected, InvalidArgument
from sandlease.server.bodies import read_whole
from sandlease.server.fleet import Box, Tenant

T = TypeVar("T")
Handler = Callable[..., Awaitable[Any]]
Write = Callable[[bytes], Awaitable[None]]

_TOKEN_CHECK_INTERVAL = 5.0


class Message(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """What an SDK sends. Later SDKs add fields, so unknown ones are passed over."""


@dataclass(frozen=True)
class Call:
    request: Request
    tenant: Tenant

    async def body(self, kind: type[T]) -> T:
        return decode(await read_whole(self.request), kind)

    def query(self, kind: type[T]) -> T:
        try:
            return msgspec.convert(dict(self.request.query_params), kind, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidArgument(f"the request's query is invalid: {error}") from None


def decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidArgument(f"the request's body is invalid: {error}") from None


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


async def watch_token(tenant: Tenant) -> None:
    """Runs beside a stream, and ends it once its token is revoked."""
    while not tenant.is_revoked:  # noqa: ASYNC110
        await anyio.sleep(_TOKEN_CHECK_INTERVAL)
    raise CredentialsRejected("the token was revoked")


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    pattern: re.Pattern[str]
    status: int
    handler: Handler


class Routes(list[Route]):
    """A handler gets the call and its path's parameters. It returns JSON, None or a response."""

    def on(self, method: str, path: str, status: int = 200) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.append(Route(method, path, compile_path(path)[0], status, handler))
            return handler

        return register

    async def answer(self, call: Call, *arguments: object) -> Response | None:
        method, path = call.request.method, call.request.scope["path"]
        for route in self:
            if route.method == method and (match := route.pattern.match(path)):
                result = await route.handler(call, *arguments, **match.groupdict())
                if isinstance(result, Response):
                    return result
                if result is None:
                    return Response(status_code=204)
                return json_response(result, route.status)
        return None


class Streamed(Response):
    """Nothing is sent before the first write, so an early failure still gets its own status.

    A slow reader slows the writer, and one that leaves cancels it.
    """

    def __init__(
        self,
        tenant: Tenant,
        headers: Mapping[str, str],
        produce: Callable[[Write], Awaitable[None]],
    ) -> None:
        self.status_code = 200
        # That header keeps nginx from holding output back.
        self.init_headers({**headers, "x-accel-buffering": "no"})
        self._tenant = tenant
        self._produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        head = [{"type": "http.response.start", "status": 200, "headers": self.raw_headers}]

        async def write(data: bytes, more: bool = True) -> None:
            if head:
                await send(head.pop())
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def watch_reader() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch_reader)
            tasks.start_soon(watch_token, self._tenant)
            await self._produce(write)
            await write(b"", more=False)
            tasks.cancel_scope.cancel()


class PerBox(Generic[T]):
    """A value for each sandbox, made on first use and dropped with the sandbox's handle."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[Box, T] = {}

    def __getitem__(self, box: Box) -> T:
        def drop() -> None:
            del self._values[box]

        if box not in self._values:
            self._values[box] = self._make()
            box.connection.on_disconnect.add(drop)
        return self._values[box]
