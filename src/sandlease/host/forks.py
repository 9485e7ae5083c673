"""Keeps what must not be inherited away from a `fork` in the host program."""

import functools
import os
import threading
from collections.abc import Callable

no_fork = threading.RLock()
"""Once `before_fork` has been called, no thread forks while another holds this."""

_hooks: list[Callable[[], None]] = []


def before_fork(hook: Callable[[], None]) -> None:
    with no_fork:
        _register()
        _hooks.append(hook)


@functools.cache
def _register() -> None:
    def before() -> None:
        no_fork.acquire()
        for hook in _hooks:
            hook()

    def in_child() -> None:
        _hooks.clear()
        # Not release(): the lock remembers a thread id, which the child need not share.
        no_fork._at_fork_reinit()  # type: ignore[attr-defined]

    os.register_at_fork(before=before, after_in_parent=no_fork.release, after_in_child=in_child)
