"""SSH channels, as the contract's raw commands and streams."""

import asyncio
import collections
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import asyncssh
from anyio.abc import ByteStream

from sandlease.contract.process import Exit, Output, Terminal
from sandlease.contract.shell import Exec
from sandlease.errors import ProviderUnavailable, SandboxGone
from sandlease.providers.vm.link import PATIENCE, Link

_BUFFER_BYTES = 1 << 20
_ATTEMPTS = 100


class _Channel(asyncssh.SSHClientSession[bytes], asyncssh.SSHTCPSession[bytes]):
    """Turns asyncssh's callbacks into calls that wait, with a bounded buffer each way."""

    channel: Any = None

    def __init__(self, link: Link) -> None:
        self.link = link
        self.code: int | None = None
        self.closed = False
        self.broken = False
        self._received: collections.deque[Output] = collections.deque()
        self._buffered = 0
        self._eof = False
        self._full = False
        self._held = False
        self._changed = asyncio.Event()

    async def open(self, how: Callable[[asyncssh.SSHClientConnection], Awaitable[object]]) -> None:
        connection = await self.link.acquire()
        self._held = True
        # asyncssh would keep a channel whose opening was cancelled, so that runs to its end.
        opening = asyncio.ensure_future(how(connection))
        try:
            with anyio.fail_after(PATIENCE):
                await asyncio.shield(opening)
        except BaseException as error:
            opening.add_done_callback(lambda _: opening.cancelled() or opening.exception())
            opening.add_done_callback(lambda _: self.close())
            self.close()
            if isinstance(error, TimeoutError):
                raise SandboxGone(f"the guest didn't answer within {PATIENCE:.0f} s") from None
            if isinstance(error, OSError | asyncssh.Error) and connection.is_closed():
                raise await self.link.machine.gone("the guest broke the connection") from None
            raise

    async def receive(self, until_closed: bool) -> Output | None:
        while not self._received:
            if self.closed or (self._eof and not until_closed):
                return None
            await self._change()
        output = self._received.popleft()
        self._buffered -= len(output.data)
        if self._buffered < _BUFFER_BYTES // 2 and not self.closed:
            self.channel.resume_reading()
        return output

    async def send(self, data: bytes) -> None:
        for start in range(0, len(data), _BUFFER_BYTES):
            while self._full and not self.closed:
                await self._change()
            if self.closed:
                raise BrokenPipeError("the guest has stopped reading")
            self.channel.write(data[start : start + _BUFFER_BYTES])

    def send_eof(self) -> None:
        with contextlib.suppress(OSError):
            self.channel.write_eof()

    def close(self) -> None:
        if self.channel:
            self.channel.close()
        if self._held:
            self.link.release()
        self._held, self.closed = False, True
        self._changed.set()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def connection_made(self, chan: Any) -> None:
        self.channel = chan

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self._received.append(Output("stdout" if datatype is None else "stderr", data))
        self._buffered += len(data)
        if self._buffered > _BUFFER_BYTES:
            self.channel.pause_reading()
        self._changed.set()

    def eof_received(self) -> bool:
        self._eof = True
        self._changed.set()
        return True

    def exit_status_received(self, status: int) -> None:
        self.code = status

    def exit_signal_received(self, *details: object) -> None:
        self.code = 137

    def pause_writing(self) -> None:
        self._full = True

    def resume_writing(self) -> None:
        self._full = False
        self._changed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed, self.broken = True, exc is not None
        self._changed.set()


class GuestExec(Exec):
    """Shell text that runs as root beside the image, among our own programs."""

    def __init__(self, channel: _Channel) -> None:
        self._channel = channel

    @classmethod
    async def open(cls, link: Link, script: bytes, terminal: Terminal | None = None) -> "GuestExec":
        options: dict[str, Any] = {"encoding": None, "command": b"read -r _ || exit\n" + script}
        if terminal:
            options |= {"term_type": "xterm", "term_size": (terminal.columns, terminal.rows)}

        async def attempt() -> "GuestExec":
            channel = _Channel(link)
            await channel.open(lambda ssh: ssh.create_session(lambda: channel, **options))
            with contextlib.suppress(BrokenPipeError):
                await channel.send(b"\n")
            return cls(channel)

        # Dropbear 2022.83 closes a new session when another one's program exits at that moment,
        # and may start its script all the same. Waiting for a line makes it safe to try again.
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(asyncssh.Error):
                return await attempt()
        raise ProviderUnavailable("the guest has no room for another command")

    async def receive(self) -> Output | Exit:
        if output := await self._channel.receive(until_closed=True):
            return output
        if self._channel.code is None:
            raise await self._channel.link.machine.gone("the connection to the guest was closed")
        return Exit(self._channel.code)

    async def send(self, data: bytes) -> None:
        await self._channel.send(data)

    async def close_stdin(self) -> None:
        self._channel.send_eof()

    async def resize(self, terminal: Terminal) -> None:
        with contextlib.suppress(OSError):
            self._channel.channel.change_terminal_size(terminal.columns, terminal.rows)

    async def aclose(self) -> None:
        self._channel.close()


class GuestStream(ByteStream):
    """A connection to the guest's loopback."""

    def __init__(self, channel: _Channel) -> None:
        self._channel = channel
        self._rest = b""

    @classmethod
    async def open(cls, link: Link, port: int) -> "GuestStream":
        channel = _Channel(link)
        try:
            await channel.open(
                lambda ssh: ssh.create_connection(lambda: channel, "localhost", port)
            )
        except asyncssh.Error:
            raise ConnectionRefusedError(f"nothing listens on the guest's port {port}") from None
        return cls(channel)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while not self._rest:
            if not (output := await self._channel.receive(until_closed=False)):
                raise anyio.BrokenResourceError if self._channel.broken else anyio.EndOfStream
            self._rest = output.data
        data, self._rest = self._rest[:max_bytes], self._rest[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        try:
            await self._channel.send(item)
        except BrokenPipeError as error:
            raise anyio.BrokenResourceError from error

    async def send_eof(self) -> None:
        self._channel.send_eof()

    async def aclose(self) -> None:
        self._channel.close()
