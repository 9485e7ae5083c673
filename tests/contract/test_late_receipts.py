"""The shell toolkit on this machine's own shell, over an engine that is slow to confirm a write."""

import asyncio
import contextlib
from subprocess import PIPE

import anyio
import pytest

from sandlease.contract import Command, Exit, Output
from sandlease.contract.common.exec import StreamedExec
from sandlease.contract.shell import Shell
from sandlease.contract.shell.helpers import collect

pytestmark = pytest.mark.anyio


class NeverConfirming(StreamedExec):
    def __init__(self, process):
        self.process = process
        super().__init__()

    async def follow(self):
        await asyncio.gather(self.relay("stdout"), self.relay("stderr"))
        return Exit(await self.process.wait())

    async def relay(self, name):
        while data := await getattr(self.process, name).read(4096):
            await self.emit(Output(name, data))

    async def send(self, data):
        self.process.stdin.write(data)
        await asyncio.Event().wait()

    async def close_stdin(self):
        self.process.stdin.close()

    async def release(self):
        await self.process.communicate()


async def open_exec(command):
    pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
    return NeverConfirming(await asyncio.create_subprocess_exec(*command.argv, **pipes))


async def test_a_write_that_makes_the_command_exit_is_no_broken_pipe_but_the_next_is():
    command = Command(argv=("sh", "-c", 'read line; echo "got $line"'), cwd="/", stdin=True)
    process = await Shell(open_exec, passes_env=False).start(command)
    async with contextlib.aclosing(process):
        result, _ = await asyncio.gather(collect(process), process.send(b"it\n"))
        assert (result.exit_code, result.stdout) == (0, "got it\n")
        with pytest.raises(BrokenPipeError):
            await process.send(b"more\n")


async def test_a_close_wakes_whoever_waits_for_output_and_releases_though_cancelled():
    raw = await open_exec(Command(argv=("cat",), cwd="/"))
    waiting = asyncio.create_task(raw.receive())
    await asyncio.sleep(0)
    raw.process.stdin.close()
    with anyio.CancelScope() as scope:
        scope.cancel()
        await raw.aclose()
    assert raw.process.returncode == 0
    with pytest.raises(anyio.ClosedResourceError):
        await waiting
