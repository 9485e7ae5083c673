"""The progress bars that a command shows while it waits for an image."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

    from sandlease.images.progress import Step


@contextlib.contextmanager
def progress_bars() -> Iterator[None]:
    """Show the block's pulls, loads and builds, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from sandlease.images.progress import listening

    with contextlib.closing(_Bars()) as bars, listening(bars.update):
        yield


class _Bars:
    """On screen only while a step runs, so that they never mix with a command's output."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._display: Progress | None = None
        self._running: dict[Step, TaskID] = {}

    def update(self, step: Step) -> None:
        from rich.filesize import decimal

        with self._lock:
            self._display = self._display or _start_display()
            if step not in self._running:
                self._running[step] = self._display.add_task(step.title, total=step.total, size="")
            size = f"{decimal(step.done)} of {decimal(step.total)}" if step.total else ""
            self._display.update(self._running[step], completed=step.done, size=size)
            if step.finished:
                del self._running[step]
                if not self._running:
                    self.close()

    def close(self) -> None:
        if display := self._display:
            self._display = None
            display.stop()


def _start_display() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[size]}"),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    display.start()
    return display
