"""An owner's line to its warden. If the warden dies with work left, this starts another."""

import asyncio
import contextlib
import itertools
import socket
import time

import anyio
import msgspec

from sandlease.core.chains.chain import Chain
from sandlease.core.chains.registry import Bound
from sandlease.core.context import Core, log
from sandlease.core.guarding import decisions, launch
from sandlease.core.guarding.launch import Answer, Ask
from sandlease.core.guarding.survey import take_survey
from sandlease.errors import OutOfDescriptors, SandleaseError, WardenUnavailable
from sandlease.host import descriptors
from sandlease.wire.problems import error_of

_PATIENCE = 60.0
_TRIES = 3
_NUDGE = b"\n"


class WardenLink:
    def __init__(self, core: Core, chain: Chain) -> None:
        self._core = core
        self._chain = chain
        self._socket: socket.socket | None = None
        self._connecting = anyio.Lock(fast_acquire=True)
        self._asking = anyio.Lock(fast_acquire=True)
        self._ids = itertools.count(1)
        self._asked: dict[int, asyncio.Future[Answer | None]] = {}
        self._refilled = anyio.Event()
        self._quick_deaths = 0

    async def ensure(self) -> None:
        if self._socket is None:
            await self._connect()

    async def start(self) -> None:
        await self._send(_NUDGE)

    def nudge(self) -> None:
        self._try_send(_NUDGE)

    async def confirm(self, bound: Bound) -> None:
        answer = await self._ask(Ask(next(self._ids), scope=bound.scope))
        if answer.problem:
            why = answer.problem.message
            raise self._unavailable(f"can't use the {bound.name} provider: {why}")

    async def publish(self, sandbox_id: str) -> None:
        answer = await self._ask(Ask(next(self._ids), publish=sandbox_id))
        if answer.problem:
            raise error_of(answer.problem)

    def refilled(self) -> anyio.Event:
        return self._refilled

    async def _ask(self, ask: Ask) -> Answer:
        with anyio.move_on_after(_PATIENCE):
            # One at a time, so that a burst can't overflow the socket in either direction.
            async with self._asking:
                for _ in range(_TRIES):
                    await self._send(msgspec.json.encode(ask) + b"\n")
                    self._asked[ask.id] = asyncio.get_running_loop().create_future()
                    try:
                        if answer := await self._asked[ask.id]:
                            return answer
                    finally:
                        del self._asked[ask.id]
            raise self._unavailable("keeps exiting")
        raise self._unavailable(f"didn't answer within {_PATIENCE:.0f} s")

    async def _send(self, line: bytes) -> None:
        connects = 0
        while not self._try_send(line):
            if self._socket:
                await anyio.sleep(0.01)  # it is full, and the warden is still starting
            elif (connects := connects + 1) > _TRIES:
                raise self._unavailable("keeps exiting")
            else:
                await self._connect()

    def _try_send(self, line: bytes) -> bool:
        if self._socket is None:
            return False
        try:
            self._socket.send(line, getattr(socket, "MSG_NOSIGNAL", 0))
        except BlockingIOError:
            return line == _NUDGE  # the lines that it has yet to read will wake it just as well
        except OSError:
            self._socket = None
            return False
        return True

    async def _connect(self) -> None:
        if not await anyio.to_thread.run_sync(self._core.ledger.is_in_place):
            raise self._unavailable("can't be started, since its ledger was deleted or replaced")
        deadline = time.monotonic() + _PATIENCE
        async with self._connecting:
            while self._socket is None:
                try:
                    self._socket = await anyio.to_thread.run_sync(
                        launch.connect, self._core.home, self._chain
                    )
                except OSError as error:
                    if descriptors.ran_out(error):
                        raise descriptors.refusal() from error
                    raise self._unavailable(f"can't be started: {error}") from error
                if self._socket:
                    self._core.in_background(self._keep(self._socket))
                elif time.monotonic() > deadline:
                    raise self._unavailable("holds its lock but doesn't listen")
                else:
                    await anyio.sleep(0.01)

    async def _keep(self, connection: socket.socket) -> None:
        began = time.monotonic()
        with connection, contextlib.suppress(OSError, msgspec.DecodeError):
            await self._listen(connection)
        if self._socket is connection:
            self._socket = None
        for asked in self._asked.values():
            if not asked.done():
                asked.set_result(None)

        self._quick_deaths = self._quick_deaths + 1 if time.monotonic() - began < 2 else 0
        await anyio.sleep(min(30, 0.1 * max(0, self._quick_deaths - 3) ** 2))
        try:
            survey = await self._core.ledger.read(take_survey)
            if decisions.has_work(survey, self._chain):
                await self._start_when_possible()
        except SandleaseError as error:
            log.debug("the warden wasn't replaced: %s", error)

    async def _start_when_possible(self) -> None:
        while True:
            with contextlib.suppress(OutOfDescriptors):
                return await self.start()
            await anyio.sleep(0.5)

    async def _listen(self, connection: socket.socket) -> None:
        unfinished = b""
        while received := await asyncio.get_running_loop().sock_recv(connection, 1 << 16):
            *lines, unfinished = (unfinished + received).split(b"\n")
            for line in lines:
                answer = msgspec.json.decode(line, type=Answer)
                if not answer.id:
                    self._refilled.set()
                    self._refilled = anyio.Event()
                elif (asked := self._asked.get(answer.id)) and not asked.done():
                    asked.set_result(answer)

    def _unavailable(self, problem: str) -> WardenUnavailable:
        log_file = launch.warden_file(self._core.home, self._chain.profile, "log")
        return WardenUnavailable(f"the warden {problem}. See {log_file}")
