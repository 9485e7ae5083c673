"""TCP connections to a guest's ports, as one request for each direction."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

import anyio
from anyio.abc import ByteStream
from msgspec import Meta

from sandlease.contract import Capability
from sandlease.errors import InUse
from sandlease.server.bodies import chunks_of
from sandlease.server.routes.routing import Call, Routes
from sandlease.server.routes.streams import Stream, Streaming
from sandlease.wire import codec
from sandlease.wire.events import Data, Ended, Event, Started

Port = Annotated[int, Meta(ge=1, le=65535)]

routes = Routes("ports", "/v1/sandboxes/{sandbox}")


@dataclass
class _Tunnel:
    guest: ByteStream
    is_fed: bool = False
    input_ended: anyio.Event = field(default_factory=anyio.Event)


_tunnels = Streaming[_Tunnel]("connection")


@routes.on("POST", "/ports/{port}/connections", streams=((codec.EVENTS, Event),), may_stall=True)
async def open_connection(call: Call, sandbox: str, port: Port) -> Stream:
    """Streams `started`, then what the guest sends, then `ended`. Hanging up closes it."""
    box = await call.tenant.connect(sandbox)

    async def produce(stream: Stream) -> None:
        async with box.connection.in_use(Capability.PORTS):
            tunnel = _Tunnel(await box.connection.dial(port))
        try:
            with _tunnels.add(box, tunnel) as key, _as_reset():
                await stream.emit(Started(key))
                async for chunk in tunnel.guest:
                    await stream.emit(Data(chunk))
                await stream.emit(Ended())
                await tunnel.input_ended.wait()
        finally:
            with anyio.CancelScope(shield=True):
                await tunnel.guest.aclose()

    return Stream(call, codec.EVENTS, produce)


@routes.on("PUT", "/connections/{connection}", takes_bytes=True, may_stall=True)
async def feed_connection(call: Call, sandbox: str, connection: str) -> None:
    """The body goes to the guest as it comes, and its end is the guest's end-of-file."""
    tunnel = await _tunnels.find(call, sandbox, connection)
    if tunnel.is_fed:
        raise InUse("a connection takes all its input in one request")
    tunnel.is_fed = True
    try:
        with _as_reset():
            async for chunk in chunks_of(call.request):
                await tunnel.guest.send(chunk)
            await tunnel.guest.send_eof()
    finally:
        tunnel.input_ended.set()


@contextlib.contextmanager
def _as_reset() -> Iterator[None]:
    try:
        yield
    except (anyio.BrokenResourceError, anyio.ClosedResourceError):
        raise ConnectionResetError("the guest dropped the connection") from None
