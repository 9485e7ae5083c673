"""The API server pings the kubelet every five seconds. If the exec has ended by then, the answer is
a reset, which drops the output that is still on its way, and the exec is called a success."""

import contextlib

import anyio

from sandlease import Sandbox
from sandlease.contract import Command, Output
from sandlease.testing.inventory import Inventory
from tests.support.kubernetes import job_name


def test_a_reader_that_stalls_loses_nothing(provider):
    sizes = range(5_500_000, 26_000_000, 2_500_000)
    got = {}

    async def read_late(provider, size):
        command = Command(argv=("head", "-c", str(size), "/dev/zero"), cwd="/")
        async with contextlib.aclosing(await provider.start(ref, command)) as process:
            await anyio.sleep(
                13
            )  # two pings, while one of these sizes just fits the sockets' buffers
            received = 0
            while isinstance(event := await process.receive(), Output):
                received += len(event.data)
            got[size] = received, event.code

    async def read_all(provider):
        async with anyio.create_task_group() as readers:
            for size in sizes:
                readers.start_soon(read_late, provider, size)

    with Sandbox.ephemeral(provider=provider) as box, Inventory.open(provider, 0) as inventory:
        ref = inventory.listing()[job_name(box)]
        inventory.ask(read_all)
    assert got == {size: (size, 0) for size in sizes}
