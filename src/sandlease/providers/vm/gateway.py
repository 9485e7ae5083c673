"""The way out of a guest that has a network: python -m sandlease.providers.vm.gateway FOLDER

It carries the guest's proxy port to the proxy's socket, for as long as the VM runs. The guest has
no network device, so not even its root has another way.
"""

import asyncio
import os
import sys
from pathlib import Path

from sandlease.errors import SandleaseError
from sandlease.network import GUEST_ADDRESS
from sandlease.providers.vm.egress import SOCKET
from sandlease.providers.vm.link import GATEWAY_LINE, Link
from sandlease.providers.vm.machine import Machine


async def serve(machine: Machine) -> None:
    try:
        connection = await Link(machine, [GATEWAY_LINE]).acquire()
        await connection.forward_remote_port_to_path(*GUEST_ADDRESS, SOCKET)
    except SandleaseError as error:
        sys.exit(str(error))
    os.open("alive", os.O_RDWR)  # so the machine isn't taken for gone before this process is
    os.dup2(1, 2)  # the launcher waits for stderr to close
    await connection.wait_closed()
    os._exit(0)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    if os.fork():
        os._exit(0)
    asyncio.run(serve(Machine(Path(sys.argv[1]))))
