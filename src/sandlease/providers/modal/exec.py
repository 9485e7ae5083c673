"""One exec through Modal's command router."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Literal, NoReturn

import anyio
from modal.container_process import ContainerProcess
from modal.exception import InvalidError, NotFoundError
from modal.io_streams import StreamReader

from sandlease.contract import Exit, Output
from sandlease.contract.shell import Exec
from sandlease.providers.modal.failures import SDK_ERRORS

_CHUNK = 1 << 20
_STALLED_SECONDS = 1
_WAIT_SECONDS = 10


async def hang_up(reader: StreamReader[bytes]) -> None:
    await reader.aclose()  # type: ignore[no-untyped-call]


class ModalExec(Exec):
    def __init__(
        self,
        process: ContainerProcess[bytes],
        ensure_alive: Callable[[], Awaitable[None]],
        explain: Callable[[Exception], Awaitable[NoReturn]],
    ) -> None:
        self._process = process
        self._ensure_alive = ensure_alive
        self._explain = explain
        self._events: asyncio.Queue[Output | Exception | None] = asyncio.Queue(2)
        self._pumps = [
            asyncio.create_task(self._pump("stdout", process.stdout)),
            asyncio.create_task(self._pump("stderr", process.stderr)),
        ]
        self._open_streams = len(self._pumps)
        self._failure: Exception | None = None
        self._writing = asyncio.Lock()
        self._stdin_closed = False

    async def receive(self) -> Output | Exit:
        while self._open_streams and not self._failure:
            event = await self._events.get()
            if isinstance(event, Output):
                return event
            self._open_streams -= 1
            self._failure = event
        if self._failure:
            await self._explain(self._failure)
        while True:
            # The SDK would wait for ever on a host that is gone.
            try:
                with anyio.move_on_after(_WAIT_SECONDS):
                    return Exit(await self._process.wait.aio())
            except SDK_ERRORS as error:
                await self._explain(error)
            await self._ensure_alive()

    async def send(self, data: bytes) -> None:
        async with self._writing:
            if self._stdin_closed:
                raise BrokenPipeError("the command's stdin is closed")
            for start in range(0, len(data), _CHUNK):
                self._process.stdin.write(data[start : start + _CHUNK])
                await self._drain()

    async def close_stdin(self) -> None:
        async with self._writing:
            if not self._stdin_closed:
                self._stdin_closed = True
                self._process.stdin.write_eof()
                await self._drain()

    async def aclose(self) -> None:
        for pump in self._pumps:
            pump.cancel()
        with anyio.move_on_after(_WAIT_SECONDS, shield=True):
            await asyncio.wait(self._pumps)

    async def _drain(self) -> None:
        try:
            await self._process.stdin.drain.aio()
        except (InvalidError, NotFoundError) as error:
            self._stdin_closed = True
            raise BrokenPipeError("the command no longer reads its stdin") from error
        except SDK_ERRORS as error:
            await self._explain(error)

    async def _pump(self, name: Literal["stdout", "stderr"], reader: StreamReader[bytes]) -> None:
        failure = None
        try:
            while data := await anext(reader, b""):
                try:
                    async with asyncio.timeout(_STALLED_SECONDS):
                        await self._events.put(Output(name, data))
                except TimeoutError:
                    # Unread output fills the window that all of a sandbox's commands share, and
                    # would hold up even a kill. So hang up: the next read resumes at its offset.
                    await hang_up(reader)
                    await self._events.put(Output(name, data))
        except Exception as error:
            failure = error
        finally:
            with contextlib.suppress(Exception):
                await hang_up(reader)
        await self._events.put(failure)
