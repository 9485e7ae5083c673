"""A thread for the short blocking steps on a call's path.

A create takes several, and anyio's thread pool would triple what each costs. The standard
library's refuses work once the interpreter is exiting, which is when many programs clean up.
"""

import asyncio
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

T = TypeVar("T")


class OwnThread(threading.Thread):
    """One that every call needs, and that so must never wait for a call."""


class Worker:
    def __init__(self, name: str, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._jobs = queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]]()
        self._unfinished = 0
        OwnThread(target=self._serve, name=f"sandlease-{name}", daemon=True).start()

    async def run_in_turn(self, work: Callable[[], T]) -> T:
        """A cancellation arrives before the work or after its result, never between."""
        await checkpoint_if_cancelled()
        result: asyncio.Future[T] = self._loop.create_future()
        self._jobs.put((work, result))
        self._unfinished += 1
        try:
            with anyio.CancelScope(shield=True):
                await result
        finally:
            self._unfinished -= 1
        return result.result()

    async def run_at_once(self, work: Callable[[], T]) -> T:
        """For work that is slow now and then, and so must not wait behind its like."""
        if self._unfinished:
            return await anyio.to_thread.run_sync(work)
        return await self.run_in_turn(work)

    def _serve(self) -> None:
        while True:
            work, result = self._jobs.get()
            try:
                self._loop.call_soon_threadsafe(result.set_result, work())
            except BaseException as error:
                self._loop.call_soon_threadsafe(result.set_exception, error)


_workers = functools.cache(Worker)


def worker(name: str) -> Worker:
    """The running loop's worker of this name. A forked child has a new loop, and so new ones."""
    return _workers(name, asyncio.get_running_loop())
