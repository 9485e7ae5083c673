"""The proxy of one sandbox."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from sandlease.errors import InvalidArgument
from sandlease.model.spec import Network
from sandlease.network.messages import DONE, SetRules, Stop
from sandlease.network.proxy.conversation import Conversation, turn_away
from sandlease.network.proxy.dialer import Dialer
from sandlease.network.proxy.policy import Policy
from sandlease.network.proxy.wire import Wire
from sandlease.network.refusals import RefusalLog
from sandlease.network.upstream import Upstream

MAX_CONNECTIONS = 512


class Server:
    def __init__(self, folder: Path, network: Network, upstream: Upstream) -> None:
        self._dialer = Dialer(Policy(network), upstream, RefusalLog(folder))
        self._open: dict[asyncio.Task[None], Conversation] = {}

    async def serve(self, guests: socket.socket, control: socket.socket, lifeline: int) -> None:
        # A plain exit, since a thread may be stuck in the resolver and nothing needs saving.
        asyncio.get_running_loop().add_reader(lifeline, os._exit, 0)
        await asyncio.gather(self._serve_guests(guests), self._serve_control(control))

    async def _serve_guests(self, listener: socket.socket) -> None:
        async for guest in _accept(listener):
            if len(self._open) >= MAX_CONNECTIONS:
                turn_away(guest, f"this sandbox already has {MAX_CONNECTIONS} connections open")
                continue
            conversation = Conversation(guest, self._dialer)
            task = asyncio.create_task(conversation.run())
            self._open[task] = conversation
            task.add_done_callback(self._open.pop)

    async def _serve_control(self, listener: socket.socket) -> None:
        async with asyncio.TaskGroup() as orders:
            async for caller in _accept(listener):
                orders.create_task(self._obey(caller))

    async def _obey(self, caller: Wire) -> None:
        with contextlib.closing(caller), contextlib.suppress(OSError):
            message = bytearray()
            while data := await caller.receive():
                message += data
            try:
                order = msgspec.json.decode(message, type=SetRules | Stop)
                if isinstance(order, Stop):
                    os._exit(0)
                await self._set_rules(order.network)
            except (msgspec.DecodeError, InvalidArgument) as error:
                await caller.send(str(error).encode())
            else:
                await caller.send(DONE)

    async def _set_rules(self, network: Network) -> None:
        self._dialer.policy = Policy(network)
        forbidden = [
            task
            for task, conversation in self._open.items()
            if conversation.route and not self._dialer.still_allows(conversation.route)
        ]
        for task in forbidden:
            task.cancel()
        await asyncio.gather(*forbidden, return_exceptions=True)


async def _accept(listener: socket.socket) -> AsyncIterator[Wire]:
    listener.setblocking(False)
    while True:
        try:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:
            await asyncio.sleep(0.1)  # out of descriptors, until a connection ends
        else:
            yield Wire(connection)
            await asyncio.sleep(0)
