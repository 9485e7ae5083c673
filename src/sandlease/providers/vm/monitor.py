"""QEMU's monitor. It serves one client at a time, so each use is a short connection."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Any

import anyio
import msgspec
from anyio.abc import UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from sandlease.errors import ProviderUnavailable
from sandlease.providers.vm.machine import Machine
from sandlease.providers.vm.qemu import MONITOR

_PATIENCE = 60
_MAX_REPLY = 1 << 20


class Monitor:
    def __init__(self, machine: Machine, stream: UNIXSocketStream) -> None:
        self._machine = machine
        self._stream = stream
        self._replies = BufferedByteReceiveStream(stream)

    async def call(self, command: str, fds: Sequence[int] = (), /, **arguments: Any) -> Any:
        """Underscores in the arguments' names stand for hyphens."""
        # Between replies come events, and perhaps the reply that a killed client left behind.
        token = secrets.token_hex(8)
        named = {name.replace("_", "-"): value for name, value in arguments.items()}
        message = msgspec.json.encode({"execute": command, "arguments": named, "id": token})
        try:
            await (self._stream.send_fds(message, fds) if fds else self._stream.send(message))
            while (reply := await self.receive()).get("id") != token:
                pass
        except (OSError, anyio.BrokenResourceError):
            raise await self._machine.gone("QEMU closed its monitor") from None
        if "error" in reply:
            raise ProviderUnavailable(f"QEMU refused {command}: {reply['error']['desc']}")
        return reply["return"]

    async def receive(self) -> Any:
        try:
            return msgspec.json.decode(await self._replies.receive_until(b"\n", _MAX_REPLY))
        except (anyio.BrokenResourceError, anyio.IncompleteRead):
            raise await self._machine.gone("QEMU closed its monitor") from None

    async def migrate(self, command: str, uri: str) -> None:
        """Save or load all state but the RAM, which is in a file of its own."""
        capabilities = [{"capability": "x-ignore-shared", "state": True}]
        await self.call("migrate-set-capabilities", capabilities=capabilities)
        await self.call(command, uri=uri)
        while (report := await self.call("query-migrate")).get("status") != "completed":
            if report.get("status") == "failed":
                raise ProviderUnavailable(f"QEMU's {command} failed: {report.get('error-desc')}")
            await anyio.sleep(0.003)


@contextlib.asynccontextmanager
async def monitor(machine: Machine) -> AsyncIterator[Monitor]:
    with anyio.move_on_after(_PATIENCE):
        async with await UNIXSocketStream.from_socket(await machine.connect(MONITOR)) as stream:
            session = Monitor(machine, stream)
            while "QMP" not in await session.receive():
                pass
            await session.call("qmp_capabilities")
            yield session
        return
    raise ProviderUnavailable(f"QEMU's monitor didn't answer within {_PATIENCE} s")
