"""The host's half of a supervised command. `scripts` describes the guest's."""

import asyncio
import collections
import contextlib
from collections.abc import Awaitable, Callable
from typing import Literal

import anyio

from sandlease.contract.common.refusals import one_line
from sandlease.contract.process import Exit, Output, Process, Terminal
from sandlease.contract.shell import scripts
from sandlease.contract.shell.exec import Exec
from sandlease.contract.shell.marks import MarkedStream
from sandlease.contract.values import Fault
from sandlease.errors import ProviderUnavailable, SandboxGone, SandleaseError

_KILLED = 137
_REST_OF_MARK_SECONDS = 0.25
_MAX_BEFORE_START = 64 << 20
_NO_SPACE = b"No space left on device"
_DISK_CHECK_SECONDS = 10


def out_of_memory(boot: str | None, kills: int) -> Fault:
    message = "a process went over the sandbox's memory limit and was killed"
    return Fault("OUT_OF_MEMORY", message, id=boot and f"oom-{boot}-{kills}")


def _disk_full(boot: str | None) -> Fault:
    message = "the disk that holds the sandbox's files is full"
    return Fault("DISK_FULL", message, id=boot and f"disk-{boot}")


class SupervisedProcess(Process):
    """Reads the marks in an exec's output.

    `run_script(script, *arguments)` runs shell text beside the command, and says whether it ran.
    """

    def __init__(
        self,
        raw: Exec,
        tag: scripts.Tag,
        run_script: Callable[..., Awaitable[bool]],
        *,
        on_terminal: bool,
        boot: str | None,
    ) -> None:
        self._boot = boot
        self._raw = raw
        self._tag = tag
        self._on_terminal = on_terminal
        self._run_script = run_script
        self._streams: dict[Literal["stdout", "stderr"], MarkedStream] = {
            "stdout": MarkedStream(tag.mark),
            "stderr": MarkedStream(tag.mark),
        }
        self._ready: collections.deque[Output] = collections.deque()
        self._awaited: asyncio.Task[Output | Exit] | None = None
        self._sending: set[anyio.CancelScope] = set()
        self._stderr_tail = b""
        self._said_no_space = False
        self._pid = 0
        self._exit: Exit | None = None

    async def wait_until_started(self) -> int:
        """Return its pid. From here on the command carries its tag, so `kill` can't miss it."""
        header, said = MarkedStream(self._tag.mark), bytearray()
        while header.number is None:
            event = await self._raw.receive()
            if isinstance(event, Exit) or len(said) > _MAX_BEFORE_START:
                reason = one_line(said[:300].decode(errors="replace"))
                raise ProviderUnavailable(
                    f"the sandbox couldn't start a command: {reason or 'it has no room for one'}"
                )
            said += event.data
            if event.stream == "stdout":
                header.feed(event.data)
            else:
                self._take(event)  # a quick command's stderr can overtake the mark
        self._pid = header.number
        self._take(Output("stdout", header.rest))
        return self._pid

    async def receive(self) -> Output | Exit:
        while not self._ready:
            if self._exit:
                return await self._explained(self._exit)
            await self._advance()
        return self._ready.popleft()

    async def _explained(self, ending: Exit) -> Exit:
        """A look at the disk costs an exec, so it is made only when a failed command blames it."""
        if ending.code and self._said_no_space:
            with anyio.move_on_after(_DISK_CHECK_SECONDS), contextlib.suppress(SandleaseError):
                if await self._run_script(scripts.DISK_IS_FULL):
                    ending = Exit(ending.code, (*ending.faults, _disk_full(self._boot)))
            self._exit, self._said_no_space = ending, False
        return ending

    async def _advance(self) -> None:
        if not self._awaited and any(stream.holding for stream in self._streams.values()):
            # The rest of a mark follows at once. If nothing does, these bytes were output.
            self._awaited = asyncio.create_task(self._raw.receive())
            await asyncio.wait([self._awaited], timeout=_REST_OF_MARK_SECONDS)
            if not self._awaited.done():
                self._release()
                return
        if self._awaited:
            await asyncio.wait([self._awaited])
            event, self._awaited = self._awaited.result(), None
        else:
            event = await self._raw.receive()
        if isinstance(event, Output):
            self._take(event)
        else:
            await self._end_without_mark(event)

    def _take(self, output: Output) -> None:
        if data := self._streams[output.stream].feed(output.data):
            self._ready.append(Output(output.stream, data))
            if output.stream == "stderr":
                recent = self._stderr_tail + data
                self._said_no_space |= _NO_SPACE in recent
                self._stderr_tail = recent[-len(_NO_SPACE) :]
        code, kills = self._streams["stdout"].number, self._streams["stdout"].memory_kills
        if code is not None and (self._on_terminal or self._streams["stderr"].number is not None):
            faults = (out_of_memory(self._boot, kills),) if code and kills else ()
            self._end(Exit(code, faults))

    def _release(self) -> None:
        for name, stream in self._streams.items():
            if data := stream.release():
                self._ready.append(Output(name, data))

    async def _end_without_mark(self, ending: Exit) -> None:
        """A terminal has no supervisor. Any other was killed, perhaps with its whole sandbox."""
        code = ending.code if self._on_terminal else _KILLED
        if code == _KILLED and not await self._run_script(":"):
            raise SandboxGone("the sandbox died under the command")
        self._release()
        self._end(Exit(code, ending.faults))

    def _end(self, ending: Exit) -> None:
        self._exit = ending
        for sending in self._sending:
            sending.cancel()

    async def send(self, data: bytes) -> None:
        """As with a pipe, a write that the command's end cuts short is no error, and the next is.

        The engine's word that it has delivered the bytes can come after the exit that they caused.
        """
        if self._exit:
            raise BrokenPipeError("the command has ended")
        with anyio.CancelScope() as sending:
            self._sending.add(sending)
            try:
                await self._raw.send(data)
            finally:
                self._sending.remove(sending)

    async def close_stdin(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            if self._on_terminal:
                await self.send(b"\x04")
            elif not self._exit:
                await self._raw.close_stdin()

    async def signal(self, number: int) -> None:
        if not self._exit:
            await self._run_script(scripts.SIGNAL, str(int(number)), str(self._pid))

    async def kill(self) -> None:
        # Once the command has ended, its pid may be another's.
        leader = "none" if self._exit else str(self._pid)
        if not await self._run_script(scripts.KILL, str(self._tag.number), leader):
            raise ProviderUnavailable(
                "the sandbox has no room for the process that kills a command"
            )

    async def resize(self, terminal: Terminal) -> None:
        if not self._exit:
            await self._raw.resize(terminal)

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            if self._awaited:
                self._awaited.cancel()
                await asyncio.gather(self._awaited, return_exceptions=True)
            await self._raw.aclose()
