"""The thread that runs a process's transactions.

A create makes several, and anyio's thread pool would double what each costs. The standard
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
_Job = tuple[Callable[[], Any], asyncio.Future[Any]]


async def run_in_turn(work: Callable[[], T]) -> T:
    """A cancellation arrives before the work or after its result, never between."""
    await checkpoint_if_cancelled()
    loop = asyncio.get_running_loop()
    result: asyncio.Future[T] = loop.create_future()
    _jobs_of(loop).put((work, result))
    with anyio.CancelScope(shield=True):
        await result
    return result.result()


@functools.cache
def _jobs_of(loop: asyncio.AbstractEventLoop) -> queue.SimpleQueue[_Job]:
    jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            work, result = jobs.get()
            try:
                loop.call_soon_threadsafe(result.set_result, work())
            except Exception as error:
                loop.call_soon_threadsafe(result.set_exception, error)

    threading.Thread(target=serve, name="sandlease-ledger", daemon=True).start()
    return jobs
