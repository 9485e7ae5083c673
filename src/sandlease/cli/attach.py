"""Joins this terminal or these pipes to a command in a sandbox, as `docker run` does."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sandlease

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_INTERRUPTS_TO_KILL = 3


def attach(
    box: sandlease.Sandbox,
    argv: Sequence[str],
    interactive: bool,
    terminal: bool,
    collect: bool,
    **options: Any,
) -> sandlease.Result:
    """With `collect`, the output stays in the result."""
    if terminal and "TERM" in os.environ:
        options["env"] = {"TERM": os.environ["TERM"]} | options.get("env", {})
    with (
        box.spawn(list(argv), stdin=interactive, pty=terminal and _size(), **options) as process,
        _signals_passed_to(process, terminal),
        _raw_terminal() if terminal and interactive else contextlib.nullcontext(),
    ):
        if interactive:
            # A daemon, since stdin may stay open long after the command has ended.
            threading.Thread(target=_pass_stdin, args=(process,), daemon=True).start()
        if not collect:
            for output in process.output():
                _write(1 if output.stream == "stdout" else 2, output.data)
        return process.wait()


def _write(descriptor: int, data: bytes) -> None:
    left = memoryview(data)
    while left:
        try:
            left = left[os.write(descriptor, left) :]
        except BlockingIOError:  # whoever shares this descriptor made it non-blocking
            select.select([], [descriptor], [])


def _pass_stdin(process: sandlease.Process) -> None:
    with contextlib.suppress(sandlease.SandleaseError):
        with contextlib.suppress(OSError):
            while select.select([0], [], []) and (data := os.read(0, 1 << 20)):
                process.write(data)
        process.close_stdin()


@contextlib.contextmanager
def _signals_passed_to(process: sandlease.Process, terminal: bool) -> Iterator[None]:
    interrupts = 0

    def forward(number: int, _: object) -> None:
        nonlocal interrupts
        interrupts += number == signal.SIGINT
        with contextlib.suppress(sandlease.SandleaseError):
            if number == signal.SIGWINCH:
                process.resize(*_size())
            elif interrupts >= _INTERRUPTS_TO_KILL:
                process.kill()
            else:
                process.signal(number)

    # One that is ignored stays so: that is how nohup works.
    wanted = [number for number in _FORWARDED if signal.getsignal(number) is not signal.SIG_IGN]
    previous: dict[int, Callable[..., Any] | int | None] = {
        number: signal.signal(number, forward) for number in wanted + [signal.SIGWINCH] * terminal
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    if not os.isatty(0):
        yield
        return
    before = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSANOW)
        yield
    finally:
        with contextlib.suppress(termios.error):  # the terminal has hung up
            termios.tcsetattr(0, termios.TCSADRAIN, before)


def _size() -> tuple[int, int]:
    for descriptor in filter(os.isatty, (1, 0)):
        columns, rows = os.get_terminal_size(descriptor)
        return rows or 24, columns or 80
    return 24, 80
