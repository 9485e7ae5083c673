"""A cancellation at any moment, once or twice, leaks nothing and still propagates."""

import asyncio
import random
import signal

import anyio
import pytest

from sandlease import AsyncSandbox
from tests.support.machine import Program, running, sandbox_folders, sleeper
from tests.support.waiting import wait_until


async def until(condition):
    await anyio.to_thread.run_sync(wait_until, condition, "the awaited step")


async def cancel(task, times):
    for _ in range(times):
        task.cancel()
        await asyncio.sleep(0)
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.anyio
@pytest.mark.parametrize("times", [1, 2, 50])
async def test_a_create_whose_reply_is_late(vendor, times):
    vendor.inject("create", "late_reply")
    task = asyncio.create_task(AsyncSandbox.create(persistent=True))
    await until(vendor.inventory)
    await cancel(task, times)
    assert vendor.inventory() == {}


@pytest.mark.anyio
async def test_at_random_moments(home):
    marker, chance = sleeper(), random.Random(3)

    async def work():
        while True:
            async with AsyncSandbox.ephemeral(setup=" ".join(marker) + " &") as box:
                await box.files.write("note", "text")
                await box.run("cat note")

    for _ in range(100):
        task = asyncio.create_task(work())
        await asyncio.sleep(chance.uniform(0, 0.05))  # the moment itself is what varies
        await cancel(task, chance.randint(1, 3))
        assert sandbox_folders(home) == []
    assert running(marker) == []


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_cancel_scope_around_the_block(home, backend):
    marker = sleeper()

    async def main():
        async def work():
            async with AsyncSandbox.ephemeral() as box:
                await box.run(marker)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(work)
            await until(lambda: running(marker))
            tasks.cancel_scope.cancel()

    anyio.run(main, backend=backend)
    assert (running(marker), sandbox_folders(home)) == ([], [])


@pytest.mark.anyio
async def test_a_cancelled_command_is_killed_and_the_sandbox_works_on():
    marker = sleeper()
    async with AsyncSandbox.ephemeral() as box:
        task = asyncio.create_task(box.run(marker))
        await until(lambda: running(marker))
        await cancel(task, 2)
        await until(lambda: not running(marker))
        assert (await box.run("echo alive")).stdout == "alive\n"


def test_a_handle_works_from_one_loop_after_another():
    box = asyncio.run(AsyncSandbox.create())
    assert asyncio.run(box.run("echo alive")).stdout == "alive\n"
    asyncio.run(box.destroy())


def test_ctrl_c_cleans_up_before_it_is_raised(vendor):
    vendor.inject("create", "late_reply")
    source = """
        try:
            Sandbox.create()
        except KeyboardInterrupt:
            print("interrupted")
            input()
    """
    with Program(source) as owner:
        wait_until(vendor.inventory, "the create")
        owner.send_signal(signal.SIGINT)
        assert owner.line() == "interrupted"
        assert vendor.inventory() == {}
