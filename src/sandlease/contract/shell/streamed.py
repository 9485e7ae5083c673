"""An exec whose output is an async generator."""

import asyncio
import contextlib
from abc import abstractmethod
from collections.abc import AsyncGenerator

from sandlease.contract.process import Exit, Output
from sandlease.contract.shell.exec import Exec


class StreamedExec(Exec):
    """Runs `events` in one task, since an SDK's stream can't pass from one task to another."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[Output | Exit | Exception] = asyncio.Queue(4)
        self._last: Exit | Exception | None = None
        self._pump = asyncio.create_task(self._fill_queue())

    @abstractmethod
    def events(self) -> AsyncGenerator[Output | Exit]:
        """Yield the output and then the exit, or raise."""

    async def receive(self) -> Output | Exit:
        event = self._last or await self._queue.get()
        if not isinstance(event, Output):
            self._last = event
        if isinstance(event, Exception):
            raise event
        return event

    async def aclose(self) -> None:
        self._pump.cancel()
        await asyncio.wait([self._pump])

    async def _fill_queue(self) -> None:
        try:
            async with contextlib.aclosing(self.events()) as events:
                async for event in events:
                    await self._queue.put(event)
        except Exception as error:
            await self._queue.put(error)
