"""The smallest event loop that will do. asyncio would triple the memory of every sandbox."""

from __future__ import annotations

import select
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator

    Task = Generator[int | float, None, None]

_LONGEST_POLL = 86400


class Loop:
    """Runs generators, which yield a descriptor to wait for or a float of seconds to sleep."""

    def __init__(self) -> None:
        self._poller = select.poll()
        self._reading: dict[int, Task] = {}
        self._sleeping: dict[Task, float] = {}

    def start(self, task: Task) -> None:
        wait = next(task, None)
        if isinstance(wait, float):
            self._sleeping[task] = time.monotonic() + wait
        elif wait is not None:
            self._reading[wait] = task
            self._poller.register(wait, select.POLLIN)

    def cancel(self, task: Task) -> None:
        self._sleeping.pop(task, None)
        for descriptor in [fd for fd, waiting in self._reading.items() if waiting is task]:
            del self._reading[descriptor]
            self._poller.unregister(descriptor)
        task.close()

    def run(self) -> None:
        """Return when no task is left."""
        while self._reading or self._sleeping:
            timeout = None
            if self._sleeping:
                due = min(self._sleeping.values())
                timeout = min(max(0, due - time.monotonic()), _LONGEST_POLL) * 1000
            ready = [(fd, self._reading[fd]) for fd, _ in self._poller.poll(timeout)]
            for descriptor, task in ready:
                if self._reading.get(descriptor) is task:
                    del self._reading[descriptor]
                    self._poller.unregister(descriptor)
                    self.start(task)
            for task, due in list(self._sleeping.items()):
                if due <= time.monotonic() and task in self._sleeping:
                    del self._sleeping[task]
                    self.start(task)
