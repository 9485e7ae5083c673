"""The spawner: it pays for the imports once, then forks a proxy for each sandbox.

Its standard input is a socket from the process that launched it, and it leaves with that process.
"""

import asyncio
import contextlib
import gc
import os
import resource
import signal
import socket
from pathlib import Path
from typing import NoReturn

import msgspec

from sandlease.host import scopes
from sandlease.host.sockets import socket_address
from sandlease.network.messages import CONTROL_SOCKET, DONE, Start
from sandlease.network.proxy.server import Server


def main() -> None:
    if os.fork():
        os._exit(0)  # the launcher is left with no child to reap
    with contextlib.suppress(scopes.NoScope):  # a proxy must last as long as its sandbox
        scopes.enter(os.getpid())
    requests = socket.socket(fileno=os.dup(0))
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(nowhere, standard)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # The launcher's are inherited, and a proxy that ignored SIGTERM would hold up a shutdown.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.freeze()  # so that a proxy's collector doesn't copy the pages that they all share

    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        with contextlib.suppress(OSError):  # the launcher sees its channel close
            if os.fork() == 0:
                requests.close()
                _become_proxy(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _become_proxy(channel: int, listener: int, lifeline: int) -> NoReturn:
    try:
        os.setsid()
        with socket.socket(fileno=channel) as launcher, launcher.makefile("rb") as reader:
            try:
                start = msgspec.json.decode(reader.read(), type=Start)
                folder = Path(os.fsdecode(start.folder))
                control = _listen(folder / CONTROL_SOCKET)
                server = Server(folder, start.network, start.upstream)
            except Exception as error:
                launcher.sendall(str(error).encode(errors="replace"))
                raise
            launcher.sendall(DONE)
        asyncio.run(server.serve(socket.socket(fileno=listener), control, lifeline))
    finally:
        os._exit(1)


def _listen(path: Path) -> socket.socket:
    path.unlink(missing_ok=True)
    control = socket.socket(socket.AF_UNIX)
    with socket_address(path) as address:
        control.bind(address)
    path.chmod(0o600)
    control.listen()
    return control


if __name__ == "__main__":
    main()
