"""Turns a typed function into a route. Its annotations both check requests and document them.

FastAPI would do that for pydantic models, but clients share our types and can't afford its import.
"""

import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, TypeVar, get_origin, get_type_hints
from urllib.parse import parse_qs

import msgspec
from msgspec import Meta, field, structs
from starlette.requests import Request
from starlette.responses import Response

from sandlease.errors import InvalidArgument
from sandlease.model.query import MAX_PAGE_SIZE, Query, parse_query
from sandlease.server.bodies import limited, read_whole
from sandlease.server.connections import may_stall
from sandlease.server.fleet import Tenant
from sandlease.wire import codec
from sandlease.wire.requests import Body

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])


@dataclass(frozen=True)
class Call:
    """A request whose token has been accepted."""

    request: Request
    tenant: Tenant

    @property
    def idempotency_key(self) -> str | None:
        return self.request.headers.get("idempotency-key")

    def uploaded(self) -> AsyncIterator[bytes]:
        return self.tenant.until_revoked(limited(self.request, self.tenant.fleet.policy.max_upload))


class Paging(Body, frozen=True, kw_only=True):
    label: Annotated[list[str], Meta(description="KEY=VALUE. All must match.")] = field(
        default_factory=list
    )
    page_size: Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE)] = 100
    cursor: Annotated[str, Meta(description="The next_cursor of the page before")] = ""

    def as_query(self, statuses: Iterable[str] = ()) -> Query:
        labels: dict[str, str] = {}
        for key, has_value, value in (each.partition("=") for each in self.label):
            if not has_value:
                raise InvalidArgument(f"a label filter is KEY=VALUE, not {key!r:.80}")
            if labels.setdefault(key, value) != value:
                raise InvalidArgument(f"the label {key!r:.80} can't have two values: give one")
        query = parse_query(labels, self.page_size, self.cursor or None)
        return structs.replace(query, statuses=tuple(dict.fromkeys(statuses)))


@dataclass(frozen=True)
class Route:
    """The handler takes a `Call`, the parts of its path, and perhaps a `query` and a `body`."""

    method: str
    path: str
    tag: str
    handler: Callable[..., Awaitable[Any]]
    status: int = 200
    takes_bytes: bool = False
    streams: tuple[tuple[str, Any], ...] = ()
    """The media types of a streamed answer, each with the type of its content."""
    idempotent: bool = False
    may_stall: bool = False
    """It carries a command's or a port's stream."""

    @cached_property
    def types(self) -> dict[str, Any]:
        return get_type_hints(self.handler, include_extras=True)

    @cached_property
    def path_parts(self) -> list[str]:
        return re.findall(r"{(\w+)}", self.path)

    @property
    def description(self) -> str:
        return inspect.getdoc(self.handler) or ""

    async def answer(self, call: Call) -> Response:
        if self.may_stall:
            may_stall(call.request)
        answer = await self.handler(call, **await self._arguments(call.request))
        if answer is None:
            return Response(status_code=204)
        if isinstance(answer, Response):
            return answer
        return Response(codec.encode(answer), self.status, media_type=codec.JSON)

    async def _arguments(self, request: Request) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        try:
            for part in self.path_parts:
                given = request.path_params[part]
                arguments[part] = msgspec.convert(given, self.types[part], strict=False)
            if "query" in self.types:
                given = self._query(request.scope["query_string"])
                arguments["query"] = msgspec.convert(given, self.types["query"], strict=False)
            if "body" in self.types:
                body = await read_whole(request) or b"{}"
                arguments["body"] = msgspec.json.decode(body, type=self.types["body"])
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidArgument(
                f"the request doesn't fit /openapi.json: {error!s:.300}"
            ) from None
        return arguments

    def _query(self, raw: bytes) -> dict[str, Any]:
        # A guest's file name needn't be UTF-8.
        given = parse_qs(raw.decode(), keep_blank_values=True, errors="surrogateescape")
        return {key: given[key] if key in self._repeatable else given[key][-1] for key in given}

    @cached_property
    def _repeatable(self) -> set[str]:
        fields = get_type_hints(self.types["query"])
        return {name for name, kind in fields.items() if get_origin(kind) is list}


class Routes(list[Route]):
    def __init__(self, tag: str, prefix: str = "") -> None:
        self._tag = tag
        self._prefix = prefix

    def on(self, method: str, path: str, **options: Any) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            self.append(Route(method, self._prefix + path, self._tag, handler, **options))
            return handler

        return add
