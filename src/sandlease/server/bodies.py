"""Reads request bodies, up to a limit."""

from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request

from sandlease.errors import InvalidArgument
from sandlease.server.policy import MAX_JSON_BYTES


class TooLarge(InvalidArgument):
    def __init__(self, limit: int) -> None:
        super().__init__(f"the server takes at most {limit:,} bytes in this request: send less")


async def chunks_of(request: Request) -> AsyncIterator[bytes]:
    try:
        async for chunk in request.stream():
            if chunk:
                yield chunk
    except ClientDisconnect:
        # The core would record an exception that isn't ours as the provider's outage.
        raise InvalidArgument("the request broke off before its end") from None


def limited(request: Request, limit: int) -> AsyncIterator[bytes]:
    """A declared length is refused at once, before anything is read or overwritten."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise TooLarge(limit)

    async def chunks() -> AsyncIterator[bytes]:
        size = 0
        async for chunk in chunks_of(request):
            if (size := size + len(chunk)) > limit:
                raise TooLarge(limit)
            yield chunk

    return chunks()


async def read_whole(request: Request, limit: int = MAX_JSON_BYTES) -> bytes:
    return b"".join([chunk async for chunk in limited(request, limit)])
