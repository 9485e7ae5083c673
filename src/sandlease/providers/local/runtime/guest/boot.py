"""From a fork of the server to an init that is shut in with its sandbox."""

from __future__ import annotations

import fcntl
import gc
import os
import resource
import signal
import socket
import struct
import sys

from .. import linux, wire
from . import rootfs, users
from .faults import Faults
from .init import Init

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_NAMESPACES = (
    linux.CLONE_NEWNS
    | linux.CLONE_NEWNET
    | linux.CLONE_NEWIPC
    | linux.CLONE_NEWUTS
    | linux.CLONE_NEWCGROUP
)
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def main(server: socket.socket, id_count: int, processes: int) -> NoReturn:
    listening = server
    try:
        gc.freeze()  # so that none of the server's garbage closes a number that is ours by then
        linux.close_all_but(server.fileno())
        if wire.wait_for(server, []) is not None:  # the ids are mapped
            _isolate(processes)
            wire.send(server, {})
            received: list[int] = []
            if plan := wire.wait_for(server, received):
                server.close()
                fds = {name: [received.pop(0) for _ in range(n)] for name, n in plan["fds"].items()}
                listening, listener = (socket.socket(fileno=each) for each in fds["sockets"])
                init = _settle(plan, fds, id_count)
                wire.send(listening, {})
                listening.close()
                init.serve(listener)
    except Exception as error:
        wire.send(listening, wire.failure(error))
    finally:
        os._exit(0)


def _isolate(processes: int) -> None:
    """All that is the same for every sandbox."""
    os.setsid()
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    linux.set_name("sandlease-spare")
    linux.unshare(_NAMESPACES)
    socket.sethostname("sandbox")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            fcntl.ioctl(probe, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        except OSError as error:
            raise OSError(error.errno, error.strerror, "raising the loopback interface") from None
    rootfs.stage()
    users.bound_capabilities()
    _, most = resource.getrlimit(resource.RLIMIT_NPROC)
    if most != resource.RLIM_INFINITY:
        processes = min(processes, most)
    resource.setrlimit(resource.RLIMIT_NPROC, (processes, processes))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _settle(plan: wire.Message, fds: dict[str, list[int]], id_count: int) -> Init:
    linux.set_name("sandlease-init")
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    # Whatever a later import found would be the guest's.
    sys.meta_path.clear()
    rootfs.enter(fds["layers"], plan["memory"])
    for tree, target in zip(fds["mounts"], plan["targets"], strict=True):
        rootfs.attach(tree, target)
    accounts = users.Accounts(plan["image_user"], id_count, plan["shares_host_folder"])
    rootfs.make_workdir(plan["workdir"], accounts.find(plan["user"]))
    for program in plan["seccomp"]:
        linux.load_seccomp(bytes.fromhex(program))
    faults = Faults(fds["oom"], plan["memory"])
    return Init(plan["env"], plan["network_env"], accounts, fds["joins"], faults, fds["owner"])
