"""Connects to a profile's warden, starting it if there is none."""

import contextlib
import fcntl
import itertools
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import msgspec
from msgspec import Struct

from sandlease.core.chains.chain import Chain
from sandlease.host.forks import no_fork
from sandlease.host.processes import ProcessId
from sandlease.host.sockets import socket_address
from sandlease.ledger.rows import Binding
from sandlease.wire.problems import Problem


class Predecessor(Struct):
    """A warden whose code has been replaced, and the scopes that it guards."""

    process: ProcessId
    scopes: list[str]
    ports: dict[str, list[int]]
    """The descriptors that listen for each published port, so that no client is refused."""


class Orders(Struct):
    """What a new warden reads from its stdin, so that no credential is on disk or in argv."""

    profile: str
    chain: list[Binding]
    lock: int
    listener: int
    predecessor: Predecessor | None = None


class Ask(Struct, omit_defaults=True):
    """A line to the warden. An empty line asks only that it look at the ledger."""

    id: int
    scope: str | None = None
    publish: str | None = None


class Answer(Struct, omit_defaults=True):
    """A line from the warden. One without an `id` says that a pool has a new member."""

    id: int = 0
    problem: Problem | None = None


def warden_file(home: Path, profile: str, suffix: str) -> Path:
    return home / "wardens" / f"{profile}.{suffix}"


def listen(path: Path) -> socket.socket:
    """Only the holder of the profile's lock may call this."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with socket_address(path) as address:
        listener.bind(address)
    listener.listen(socket.SOMAXCONN)
    return listener


def connect(home: Path, chain: Chain) -> socket.socket | None:
    """Return None while another process is starting a warden, or the last one is leaving.

    We bind the socket here and hand it over, so the connection is good from this moment and
    whatever we send waits for the warden to come up.
    """
    path = warden_file(home, chain.profile, "sock")
    with contextlib.suppress(FileNotFoundError, ConnectionError, BlockingIOError):
        return _dial(path)

    path.parent.mkdir(mode=0o700, exist_ok=True)
    # A forked child that inherited the lock would keep every later warden from starting.
    with no_fork, warden_file(home, chain.profile, "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        with listen(path) as listener:
            spawn(home, Orders(chain.profile, chain.bindings, lock.fileno(), listener.fileno()))
            return _dial(path)


def _dial(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        with socket_address(path) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def spawn(
    home: Path, orders: Orders, folder: str | None = None, stdout: int = subprocess.DEVNULL
) -> None:
    # It starts in our folder, so it reads relative entries here and in settings as we do.
    search_path = os.pathsep.join(str(entry) or "." for entry in sys.path)
    # Its threads come and go, and glibc would keep each one's freed memory in an arena of its own.
    ours = {"SANDLEASE_HOME": str(home), "PYTHONPATH": search_path, "MALLOC_ARENA_MAX": "1"}
    ports = orders.predecessor.ports.values() if orders.predecessor else ()
    with warden_file(home, orders.profile, "log").open("ab") as log:
        # Its first act is to fork and let this child exit.
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "sandlease.warden"],
            env=os.environ | ours,
            stdin=subprocess.PIPE,
            cwd=folder,
            stdout=stdout,
            stderr=log,
            pass_fds=(orders.lock, orders.listener, *itertools.chain(*ports)),
            start_new_session=True,
        )
    assert child.stdin
    with contextlib.suppress(BrokenPipeError), child.stdin:
        child.stdin.write(msgspec.json.encode(orders))
    threading.Thread(target=child.wait, name="sandlease-reap", daemon=True).start()
