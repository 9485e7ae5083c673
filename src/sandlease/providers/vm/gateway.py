"""The way out of a guest that has a network: python -m sandlease.providers.vm.gateway FOLDER

It carries the guest's proxy port to the proxy's socket, for as long as the VM runs. The guest has
no network device, so not even its root has another way.
"""

import asyncio
import os
import sys
from pathlib import Path

from sandlease.errors import SandleaseError
from sandlease.host import gateways
from sandlease.network import GUEST_ADDRESS
from sandlease.providers.vm.link import GATEWAY_LINE, Link
from sandlease.providers.vm.machine import Machine
from sandlease.providers.vm.network import PROXY_SOCKET


async def serve(machine: Machine) -> None:
    try:
        connection = await Link(machine, [GATEWAY_LINE]).acquire()
        await connection.forward_remote_port_to_path(*GUEST_ADDRESS, PROXY_SOCKET)
    except SandleaseError as error:
        sys.exit(str(error))
    os.open("alive", os.O_RDWR)  # so the machine isn't taken for gone before this process is
    gateways.report_ready()
    await connection.wait_closed()
    os._exit(0)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    gateways.detach()
    asyncio.run(serve(Machine(Path(sys.argv[1]))))
