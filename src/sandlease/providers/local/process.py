"""A command, as its caller sees it: pipes that lead straight to it, and a channel to its init."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import functools
import os
import struct
import termios
from typing import Literal

from sandlease.contract import Command, Exit, Fault, Output, Process, Terminal
from sandlease.errors import SandleaseError
from sandlease.providers.local.channel import Channel, Message, gone, wake

_USUAL_PIPE, _LARGEST_PIPE = 1 << 16, 1 << 20
_TERMINAL_BUFFER = 1 << 17
_END_OF_FILE = b"\x04"


async def start(folder: str, command: Command) -> Process:
    size = command.terminal
    request = {
        "op": "run",
        "argv": command.argv,
        "cwd": command.cwd,
        "env": command.env,
        "user": command.user,
        "stdin": command.stdin,
        "terminal": size and (size.rows, size.columns),
    }
    channel = await Channel.to_init(folder)
    try:
        await channel.ask(request)
        process = LocalProcess(channel, on_terminal=size is not None)
    except BaseException:
        # Nobody will ever hold the command, if it has started.
        await channel.send({"op": "kill"})
        channel.close()
        raise
    if size and not command.stdin:
        await process.close_stdin()
    return process


class _Stream:
    def __init__(self, name: Literal["stdout", "stderr"], descriptor: int) -> None:
        self.name = name
        self.descriptor = descriptor
        self.capacity = _USUAL_PIPE
        self.left: int | None = None
        """How much is still the command's own, once it or the stream has ended."""

    def read(self) -> bytes:
        size = self.capacity if self.left is None else min(self.capacity, self.left)
        try:
            data = os.read(self.descriptor, size)
        except BlockingIOError:
            if self.left is None:
                return b""
            data = b""
        except OSError:  # a terminal's way to end
            data = b""
        if not data:
            self.left = 0
        elif self.left is not None:
            self.left -= len(data)
        elif len(data) > _USUAL_PIPE // 2 and self.capacity == _USUAL_PIPE:
            # Only for a busy stream, since a user's pipes share one allowance.
            self.capacity = _LARGEST_PIPE
            with contextlib.suppress(OSError):
                fcntl.fcntl(self.descriptor, fcntl.F_SETPIPE_SZ, _LARGEST_PIPE)
        return data

    def unread(self) -> int:
        (count,) = struct.unpack("i", fcntl.ioctl(self.descriptor, termios.FIONREAD, bytes(4)))
        return int(count)


class LocalProcess(Process):
    def __init__(self, channel: Channel, on_terminal: bool) -> None:
        self._channel = channel
        self._on_terminal = on_terminal
        self._loop = asyncio.get_running_loop()
        fds = channel.fds
        self._streams = [_Stream("stdout", fds[0])]
        if on_terminal:
            self._stdin: int | None = os.dup(fds[0])
        else:
            self._streams.append(_Stream("stderr", fds[1]))
            self._stdin = fds.pop() if len(fds) > 2 else None
        if self._stdin is not None:
            _closed_in_forks().add(self._stdin)
        self._mid_line = False
        self._exit: Exit | None = None
        self._lost = False
        self._kills_sent = self._kills_done = 0
        self._waiters: set[asyncio.Future[None]] = set()
        self._listening = self._loop.create_task(self._listen())

    async def _listen(self) -> None:
        try:
            with contextlib.suppress(SandleaseError):
                while isinstance(message := await self._channel.receive(), dict):
                    self._take(message)
                    self._wake_all()
        finally:
            self._lost = True
            self._wake_all()

    def _take(self, message: Message) -> None:
        if "exit" not in message:
            self._kills_done += 1
            return
        self._exit = Exit(message["exit"], tuple(Fault(**fault) for fault in message["faults"]))
        for stream in self._streams:
            if stream.left is None:  # what comes after this is a background job's
                stream.left = _TERMINAL_BUFFER if self._on_terminal else stream.unread()

    def _wake_all(self) -> None:
        for waiter in self._waiters:
            wake(waiter)

    async def _change(self, reading: tuple[int, ...] = (), writing: int | None = None) -> None:
        """Wait for word from init, or for a descriptor."""
        waiter = self._loop.create_future()
        self._waiters.add(waiter)
        for descriptor in reading:
            self._loop.add_reader(descriptor, wake, waiter)
        if writing is not None:
            self._loop.add_writer(writing, wake, waiter)
        try:
            await waiter
        finally:
            self._waiters.discard(waiter)
            # Whoever closes a descriptor has removed it, and its number may be another's by now.
            if self._streams:
                for descriptor in reading:
                    self._loop.remove_reader(descriptor)
            if writing is not None and writing == self._stdin:
                self._loop.remove_writer(writing)

    async def receive(self) -> Output | Exit:
        await asyncio.sleep(0)  # a command that always has output must not hold the loop
        while True:
            for stream in self._streams:
                if stream.left != 0 and (data := stream.read()):
                    if len(data) >= _USUAL_PIPE // 2:
                        self._streams.reverse()  # nor may one stream starve the other
                    return Output(stream.name, data)
            if self._exit:
                return self._exit
            if self._lost:
                raise gone()
            await self._change(tuple(each.descriptor for each in self._streams if each.left != 0))

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if self._stdin is None or self._exit or self._lost:
                raise BrokenPipeError("the command doesn't read its input")
            try:
                rest = rest[os.write(self._stdin, rest) :]
            except BlockingIOError:
                with contextlib.suppress(OSError):
                    fcntl.fcntl(self._stdin, fcntl.F_SETPIPE_SZ, _LARGEST_PIPE)
                await self._change(writing=self._stdin)
            except OSError:
                self._drop_stdin()
        if data:
            self._mid_line = not data.endswith((b"\n", b"\r"))

    async def close_stdin(self) -> None:
        if self._on_terminal:
            with contextlib.suppress(BrokenPipeError):
                await self.send(_END_OF_FILE * (1 + self._mid_line))
        self._drop_stdin()

    def _drop_stdin(self) -> None:
        stdin, self._stdin = self._stdin, None
        if stdin is not None:
            self._loop.remove_writer(stdin)
            _closed_in_forks().discard(stdin)
            os.close(stdin)
            self._wake_all()

    async def signal(self, number: int) -> None:
        if not (self._exit or self._lost):
            await self._channel.send({"op": "signal", "number": number})

    async def kill(self) -> None:
        if self._lost:
            return
        self._kills_sent += 1
        ours = self._kills_sent
        await self._channel.send({"op": "kill"})
        while self._kills_done < ours and not self._lost:
            await self._change()

    async def resize(self, terminal: Terminal) -> None:
        if self._on_terminal and self._streams:
            size = struct.pack("HH4x", terminal.rows, terminal.columns)
            fcntl.ioctl(self._streams[0].descriptor, termios.TIOCSWINSZ, size)

    async def aclose(self) -> None:
        if not self._streams:
            return
        for stream in self._streams:
            self._loop.remove_reader(stream.descriptor)
        self._streams = []
        self._drop_stdin()
        self._lost = True
        self._wake_all()
        # The socket closes only once the listener has stopped waiting on it.
        self._listening.cancel()
        self._listening.add_done_callback(lambda _: self._channel.close())


@functools.cache
def _closed_in_forks() -> set[int]:
    """Write ends of stdin. A fork that kept one would keep its command from seeing the end."""
    descriptors: set[int] = set()

    def close() -> None:
        while descriptors:
            os.close(descriptors.pop())

    os.register_at_fork(after_in_child=close)
    return descriptors
