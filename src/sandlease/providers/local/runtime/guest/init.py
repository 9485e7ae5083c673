"""Process 1 of a sandbox. When it exits, the kernel kills all the others."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import socket

from .. import linux, wire
from ..loop import Loop
from . import commands, files, processes
from .faults import Faults

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..loop import Task
    from .users import Accounts

_PAUSE = "pause"


class Init:
    def __init__(self, listener: socket.socket, plan: wire.Message, accounts: Accounts) -> None:
        self._env: dict[str, str] = plan["env"]
        self._network_env: dict[str, str] = plan["network_env"]
        self._accounts = accounts
        self._joins: list[int] = []
        self._faults = Faults(plan["memory"])
        self._following_owner: Task | None = None
        self._running: dict[int, commands.Command] = {}
        self._freezer = processes.Freezer()
        self._loop = Loop()
        self._loop.start(self._reap())
        self._loop.start(self._accept(listener))

    def serve(self, joins: list[int], oom_counter: list[int], owner: list[int]) -> None:
        self._joins = joins
        self._set_owner(owner)
        if oom_counter:
            self._faults.oom_counter = oom_counter
            self._loop.start(self._watch_memory())
        self._loop.run()

    def _set_owner(self, pidfds: list[int]) -> None:
        def exit_after(owner: int) -> Task:
            try:
                yield owner
                os._exit(0)
            finally:
                os.close(owner)

        if self._following_owner:
            self._loop.cancel(self._following_owner)
        self._following_owner = exit_after(pidfds.pop()) if pidfds else None
        if self._following_owner:
            self._loop.start(self._following_owner)

    def _reap(self) -> Task:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        signals = linux.signal_descriptor(signal.SIGCHLD)
        while True:
            yield signals
            os.read(signals, 128)
            with contextlib.suppress(ChildProcessError):
                for _ in range(256):  # then the others get a turn, whatever a fork bomb does
                    pid, status = os.waitpid(-1, os.WNOHANG)
                    if not pid:
                        break
                    self._ended(pid, os.waitstatus_to_exitcode(status))
                else:
                    os.kill(1, signal.SIGCHLD)

    def _ended(self, pid: int, code: int) -> None:
        if command := self._running.pop(pid, None):
            command.pid = None
            faults = self._faults.explain_failure(command.kills_before) if code else []
            wire.send(command.client, {"exit": code if code >= 0 else 128 - code, "faults": faults})
        elif code:
            self._faults.look()

    def _watch_memory(self) -> Task:
        # A process that the kernel kills may be reaped by a parent that says nothing.
        while True:
            yield 2.0
            self._faults.look_at_memory()

    def _accept(self, listener: socket.socket) -> Task:
        listener.setblocking(False)
        while True:
            yield listener.fileno()
            try:
                client, _ = listener.accept()
            except OSError:
                yield 0.01
            else:
                self._loop.start(wire.answer(client, self._dispatch))

    def _dispatch(self, client: socket.socket, request: wire.Message, fds: list[int]) -> Task:
        reply: wire.Message = {}
        match request["op"]:
            case "run":
                return (yield from self._run(client, request))
            case "files":
                return (yield from self._call_files(client, request))
            case "watch":
                return (yield from self._keep_posted(client))
            case "freeze":
                return (yield from self._freeze_while_connected(client))
            case "state":
                self._faults.look()
                reply = {"paused": _PAUSE in self._freezer.holders, "faults": self._faults.history}
            case "owner":
                self._set_owner(fds)
            case "network_env":
                self._network_env = request["env"]
            case "socket":  # in the guest's network, for the caller to connect or listen with
                self._refuse_if_paused()
                fds += [socket.socket(request["family"]).detach(), linux.open_pidfd(1)]
            case "usage":
                reply = processes.usage()
            case "pause":
                yield from self._freezer.hold(_PAUSE)
                self._faults.notify()
            case "resume":
                self._freezer.release(_PAUSE)
                self._faults.notify()
            case "exit":
                wire.send(client, {}, [linux.open_pidfd(1)])
                os._exit(0)
            case unknown:
                message = f"the sandbox was started by an older Sandlease, which has no {unknown}"
                raise wire.Refusal("Unsupported", message)
        wire.send(client, reply, fds)
        return None

    def _refuse_if_paused(self) -> None:
        if _PAUSE in self._freezer.holders:
            raise wire.Refusal("SandboxPaused", "the sandbox is paused: resume it first")

    def _thawed(self) -> Task:
        while self._freezer.holders:
            self._refuse_if_paused()
            yield 0.002

    def _run(self, client: socket.socket, request: wire.Message) -> Task:
        yield from self._thawed()
        self._faults.look_at_memory()
        command = commands.Command(client, self._faults.kills)
        try:
            command.start(request, self._env | self._network_env, self._accounts, self._joins)
            if command.pid:
                self._running[command.pid] = command
            while order := (yield from wire.receive(client, [])):
                if order["op"] == "signal":
                    with contextlib.suppress(OSError):
                        command.signal(order["number"])
                else:
                    command.signal(signal.SIGKILL)
                    yield from processes.kill_tagged(command.tag)
                    wire.send(client, {"killed": True})
        finally:
            os.close(command.tag)
            for output in command.outputs:
                self._loop.start(commands.drain(output))

    def _call_files(self, client: socket.socket, request: wire.Message) -> Task:
        yield from self._thawed()
        user = self._accounts.find(request["user"])
        try:
            if processes.fork(self._joins):
                return
        except BlockingIOError:
            reason = "the sandbox is at its limit of processes"
            wire.send(client, {"errno": errno.EAGAIN, "reason": reason})
            return
        done = False
        try:
            linux.close_all_but(client.fileno())
            self._accounts.become(user)
            self._accounts.shed_init_powers(user)
            done = files.perform(client, request)
        finally:
            os._exit(0 if done else 1)

    def _keep_posted(self, client: socket.socket) -> Task:
        self._faults.watchers.add(client)
        try:
            wire.send(client, {})
            yield client.fileno()
        finally:
            self._faults.watchers.discard(client)

    def _freeze_while_connected(self, client: socket.socket) -> Task:
        try:
            yield from self._freezer.hold(client)
            wire.send(client, {})
            yield client.fileno()
        finally:
            self._freezer.release(client)
