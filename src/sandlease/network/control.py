"""Starts, steers and stops the proxies of a provider's sandboxes."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import anyio.to_thread
import msgspec

from sandlease.errors import ProviderUnavailable, Unsupported
from sandlease.host.sockets import socket_address
from sandlease.model.records import NetworkRefusal
from sandlease.model.spec import Network
from sandlease.network.messages import CONTROL_SOCKET, DONE, PROTOCOL, SetRules, Start, Stop
from sandlease.network.refusals import read_refusals
from sandlease.network.upstream import read_upstream

_PATIENCE = 30.0
# A proxy inherits what the interpreter and the resolver need, and none of its creator's secrets.
_INHERITED = ("LD_LIBRARY_PATH", "PYTHONHOME", "HOSTALIASES", "LOCALDOMAIN", "RES_OPTIONS")
# Or glibc hands the buffers of each chunk back to the kernel, and faults them in for the next.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20), "MALLOC_TRIM_THRESHOLD_": str(4 << 20)}


class Proxies:
    """Each sandbox gets a process of its own, so none can starve or crash another's network.

    `folder` is a sandbox's private folder on the host. Any process may steer its proxy.
    """

    def __init__(self) -> None:
        self._spawner: socket.socket | None = None
        self._lock = threading.Lock()

    async def start(self, folder: Path, network: Network, listener: int, lifeline: int) -> None:
        """Serve a socket that listens inside a guest, until `lifeline` becomes readable.

        The caller keeps both descriptors, and closes them afterwards.
        """
        start = Start(os.fsencode(folder), network, read_upstream())
        await anyio.to_thread.run_sync(self._start, start, listener, lifeline)

    async def set_rules(self, folder: Path, network: Network) -> bool:
        """Return once what the new rules forbid has been cut, or False if no proxy runs.

        One that other code started is stopped, for the caller to start another.
        """
        return await anyio.to_thread.run_sync(_tell, folder, SetRules(network))

    async def stop(self, folder: Path) -> None:
        await anyio.to_thread.run_sync(_tell, folder, Stop())

    async def refusals(self, folder: Path) -> list[NetworkRefusal]:
        return await anyio.to_thread.run_sync(read_refusals, folder)

    def close(self) -> None:
        """Let the spawner go. The proxies stay with their sandboxes."""
        spawner, self._spawner = self._spawner, None
        if spawner:
            spawner.close()

    def _start(self, start: Start, listener: int, lifeline: int) -> None:
        ours, theirs = socket.socketpair()
        try:
            with ours:
                with theirs:
                    self._hand_over([theirs.fileno(), listener, lifeline])
                answer = _exchange(ours, start)
        except OSError as error:
            answer = str(error).encode()
        if answer != DONE:
            raise ProviderUnavailable(
                "the sandbox's network proxy didn't start: "
                + (answer.decode(errors="replace") or "its process ended")
            )

    def _hand_over(self, descriptors: list[int]) -> None:
        with self._lock:
            if self._spawner:
                with contextlib.suppress(ConnectionError):
                    socket.send_fds(self._spawner, [b"\0"], descriptors)
                    return
                self.close()
            self._spawner = _launch_spawner()
            socket.send_fds(self._spawner, [b"\0"], descriptors)


def _launch_spawner() -> socket.socket:
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(filter(os.path.isabs, sys.path))
    ours, theirs = socket.socketpair()
    with theirs:
        launch = subprocess.run(
            [sys.executable, "-P", "-m", "sandlease.network.proxy"],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd="/",
            env=environment | _ALLOCATOR,
            start_new_session=True,
        )
    if launch.returncode:
        ours.close()
        raise OSError(launch.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return ours


def _tell(folder: Path, message: SetRules | Stop) -> bool:
    try:
        with socket.socket(socket.AF_UNIX) as channel:
            channel.settimeout(_PATIENCE)
            with socket_address(folder / CONTROL_SOCKET) as address:
                channel.connect(address)
            answer = _exchange(channel, message)
    except (FileNotFoundError, ConnectionError):
        return False
    except OSError as error:
        raise ProviderUnavailable(f"the sandbox's network proxy doesn't answer: {error}") from error
    if PROTOCOL.encode() in answer:  # it names the tag that it doesn't know
        return _tell(folder, Stop())
    if answer not in (DONE, b""):
        raise Unsupported(f"the sandbox's network proxy keeps its old rules: {answer.decode()}")
    return answer == DONE


def _exchange(channel: socket.socket, message: Start | SetRules | Stop) -> bytes:
    channel.settimeout(_PATIENCE)
    channel.sendall(msgspec.json.encode(message))
    channel.shutdown(socket.SHUT_WR)
    return channel.recv(4096)
