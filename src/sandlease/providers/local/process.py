"""A command, as its caller sees it: pipes that lead straight to it, and a channel to its init."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import functools
import os
import select
import struct
import termios
import time
from typing import Literal

from msgspec import structs

from sandlease.contract import Command, Exit, Fault, Output, Process, Terminal, never_ran
from sandlease.errors import ProviderUnavailable, SandleaseError
from sandlease.host.descriptors import refusal
from sandlease.providers.local.channel import Channel, Message, gone, readable, wake
from sandlease.providers.local.runtime import wire

_USUAL_PIPE, _LARGEST_PIPE = 1 << 16, 1 << 20
_TERMINAL_BUFFER = 1 << 17
_END_OF_FILE = b"\x04"
_LEFT_TO_THE_PROGRAM = 32

GRACE = 2.0
_LOOK_EVERY = 0.04
_QUIET_AFTER_OUTPUT = 0.5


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
        "timeout": command.timeout,
    }
    try:
        channel = await Channel.to_init(folder)
    except SandleaseError as error:
        raise never_ran(error) from None
    try:
        await _ask_to_run(channel, request, pipes=2 + command.stdin)
        if len(channel.fds) < (1 if size else 2 + command.stdin):
            raise ProviderUnavailable(
                "the command was killed, since another thread took the file descriptors for its "
                "output: raise `ulimit -n`"
            )
        process = LocalProcess(channel, on_terminal=size is not None)
    except BaseException:
        # Nobody will ever hold the command, if it has started.
        await channel.send({"op": "kill"})
        channel.close()
        raise
    if size and not command.stdin:
        await process.close_stdin()
    return process


async def _ask_to_run(channel: Channel, request: Message, pipes: int) -> None:
    # The kernel drops descriptors that we have no room for, so their places are kept until then.
    places: list[int] = []
    try:
        try:
            places.extend(os.dup(channel.fileno()) for _ in range(pipes))
            wire.require_descriptors(_LEFT_TO_THE_PROGRAM)
        except OSError:
            raise never_ran(refusal()) from None
        if not await channel.send(request):
            raise never_ran(gone())
        await readable(channel.fileno())
    finally:
        wire.close_all(places)
    try:
        reply = await channel.receive()
    except SandleaseError as error:
        raise never_ran(error) from None
    if reply is None:
        raise gone()


class _Stream:
    def __init__(self, name: Literal["stdout", "stderr"], descriptor: int) -> None:
        self.name = name
        self.descriptor = descriptor
        self.capacity = _USUAL_PIPE
        self.is_open = True
        self.left = 0
        """How much of what it held when the command ended is still to be read."""

    def read(self) -> bytes:
        try:
            data = os.read(self.descriptor, min(self.left or self.capacity, self.capacity))
        except BlockingIOError:
            self.left = 0
            return b""
        except OSError:  # a terminal's way to end
            data = b""
        self.is_open = bool(data)
        self.left = max(0, self.left - len(data)) if data else 0
        if len(data) > _USUAL_PIPE // 2 and self.capacity == _USUAL_PIPE:
            # Only for a busy stream, since a user's pipes share one allowance.
            self.capacity = _LARGEST_PIPE
            with contextlib.suppress(OSError):
                fcntl.fcntl(self.descriptor, fcntl.F_SETPIPE_SZ, _LARGEST_PIPE)
        return data

    def has_writers(self) -> bool:
        return not wire.has_event(self.descriptor, select.POLLHUP)


class _Grace:
    """The wait for outputs that a command's children hold open after its end.

    A quiet pipe proves nothing on a busy machine, so init is asked what those children are doing.
    """

    def __init__(self) -> None:
        self._ends_at = time.monotonic() + GRACE
        self._quiet_at = 0.0
        self._idle_looks = 0
        self._is_filtering = False

    def note_output(self) -> None:
        self._quiet_at, self._idle_looks = time.monotonic() + _QUIET_AFTER_OUTPUT, 0

    def note_activity(self, activity: str) -> None:
        self._idle_looks = self._idle_looks + 1 if activity == "idle" else 0
        self._is_filtering = activity == "filtering"
        if activity == "frozen":
            self._ends_at = time.monotonic() + GRACE

    @property
    def is_over(self) -> bool:
        return time.monotonic() > self._ends_at

    @property
    def is_idle(self) -> bool:
        # Twice, since one look can miss work that passes from one process to another.
        return self._idle_looks >= 2 and not self.is_output_coming

    @property
    def is_output_coming(self) -> bool:
        return self._is_filtering or time.monotonic() < self._quiet_at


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
        self._grace: _Grace | None = None
        self._lost = self._ended_in_time = False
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
        if "killed" in message:
            self._kills_done += 1
        elif "in_time" in message:
            self._ended_in_time = True
        elif "exit" in message:
            faults = tuple(Fault(**fault) for fault in message["faults"])
            self._exit = Exit(message["exit"], faults, message["timed_out"])
            self._ended_in_time = not self._exit.timed_out
            for stream in self._open_streams():
                stream.left = (
                    _TERMINAL_BUFFER if self._on_terminal else wire.unread(stream.descriptor)
                )
        elif self._grace:
            self._grace.note_activity(message["activity"])

    @property
    def has_exited(self) -> bool:
        return self._ended_in_time

    def _open_streams(self) -> list[_Stream]:
        return [stream for stream in self._streams if stream.is_open]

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
            is_over = self._grace is not None and self._grace.is_over
            if output := self._read(only_closed=is_over):
                return output
            streams = self._open_streams()
            descriptors = tuple(stream.descriptor for stream in streams)
            if self._exit is None:
                if self._lost:
                    raise gone()
                await self._change(descriptors)
                continue
            grace = self._grace = self._grace or _Grace()
            if not streams or grace.is_idle:
                return self._exit
            if is_over or self._lost:
                is_cut = grace.is_output_coming or any(map(wire.unread, descriptors))
                return structs.replace(self._exit, truncated=is_cut)
            try:
                async with asyncio.timeout(_LOOK_EVERY):
                    await self._change(descriptors)
            except TimeoutError:
                await self._channel.send({"op": "activity"})

    def _read(self, only_closed: bool) -> Output | None:
        # What the command itself wrote comes first, so a slow reader isn't charged for that.
        own = [stream for stream in self._streams if stream.left]
        for stream in (*own, *self._open_streams()):
            is_late = self._exit is not None and not stream.left
            if not (only_closed and stream.has_writers()) and (data := stream.read()):
                if is_late:
                    self._grace = self._grace or _Grace()
                    self._grace.note_output()
                if len(data) >= _USUAL_PIPE // 2:
                    self._streams.reverse()  # one stream must not starve the other
                return Output(stream.name, data)
        return None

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
