"""Reaches a guest's ports from this machine."""

import contextlib
import errno
import os
from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import ByteStream, SocketAttribute, SocketStream

from sandlease.contract import Capability
from sandlease.core.context import Core, log
from sandlease.core.guest.background import Background
from sandlease.core.guest.commands import last_words
from sandlease.core.guest.connection import Connection
from sandlease.errors import InUse, InvalidArgument, NotReady
from sandlease.host.sockets import relay
from sandlease.model.spec import Port

Dial = Callable[[int], Awaitable[ByteStream]]


class Listener:
    """Relays each connection to a port of this machine into the guest."""

    def __init__(self, port: Port) -> None:
        self.port = port
        self._scope = anyio.CancelScope()
        self._closed = anyio.Event()
        self._pid = os.getpid()

    async def open(self, core: Core, dial: Dial) -> None:
        wanted = self.port
        try:
            sockets = await anyio.create_tcp_listener(
                local_host=wanted.bind, local_port=wanted.host
            )
        except OSError as error:
            kind = InUse if error.errno == errno.EADDRINUSE else InvalidArgument
            raise kind(
                f"can't listen on {wanted.bind}:{wanted.host} ({error.strerror}): "
                "choose another port, or leave it out for a free one"
            ) from error
        self.port = Port(wanted.guest, sockets.extra(SocketAttribute.local_port), wanted.bind)

        async def handle(client: SocketStream) -> None:
            try:
                async with client, await dial(wanted.guest) as guest:
                    await relay(client, guest)
            except Exception as error:
                log.debug("a connection to guest port %d failed: %r", wanted.guest, error)

        async def serve() -> None:
            try:
                with self._scope:
                    await sockets.serve(handle)
            finally:
                await sockets.aclose()
                self._closed.set()

        core.in_background(serve())

    def cancel(self) -> None:
        self._scope.cancel()

    async def aclose(self) -> None:
        if os.getpid() == self._pid:  # a forked child has no say, and would wait for ever
            self.cancel()
            await self._closed.wait()


async def forward(connection: Connection, port: Port) -> Listener:
    listener = Listener(port)
    async with connection.in_use(Capability.PORTS):
        await listener.open(
            connection.core, lambda at: connection.provider.dial(connection.ref, at)
        )
    connection.on_disconnect.add(listener.cancel)
    return listener


async def wait_for_port(
    connection: Connection, port: int, timeout: float, server: Background | None = None
) -> None:
    delay = 0.002
    with anyio.move_on_after(timeout):
        async with connection.in_use(Capability.PORTS):
            while server is None or server.is_running:
                with contextlib.suppress(ConnectionError):
                    await (await connection.provider.dial(connection.ref, port)).aclose()
                    return
                await anyio.sleep(delay := min(0.1, delay * 1.5))
        assert server
        result = await server.wait()
        raise NotReady(
            f"the process exited with {result.exit_code} before it opened port {port}"
            f"{last_words(result)}"
        )
    output = last_words(server.output_so_far()) if server else ""
    raise NotReady(f"nothing listened on the guest's port {port} within {timeout:g} s{output}")
