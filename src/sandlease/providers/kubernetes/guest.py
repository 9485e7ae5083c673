"""Commands and connections into one pod."""

import collections
import contextlib
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec
from anyio.abc import ByteStream

from sandlease.contract import Command, Exit, Output, Process, Spec, Terminal
from sandlease.contract.shell import Exec, Shell
from sandlease.contract.shell.scripts import SH
from sandlease.errors import ProviderUnavailable, SandboxGone, SandleaseError, Unsupported
from sandlease.model.records import Metrics
from sandlease.providers.kubernetes import scripts
from sandlease.providers.kubernetes.channels import Channels
from sandlease.providers.kubernetes.client import Client, Query
from sandlease.providers.kubernetes.objects import Pod, Status
from sandlease.providers.kubernetes.ports import ForwardedPort

_STDIN, _STDOUT, _STDERR, _STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_GREETING = re.compile(rb"\+\r?\n")
_MAX_ANSWER = 1 << 16
_STATUS_LAG = 5.0  # The kubelet reports a death a second or two after it.


@dataclass(frozen=True)
class Guest:
    client: Client
    pod_name: Callable[[], Awaitable[str]]
    dies_within: Callable[[float], Awaitable[bool]]

    async def start(self, command: Command) -> Process:
        return await Shell(self._open, boot="pod").start(command)

    async def furnish(self, spec: Spec) -> str:
        """Make the workdir and the drives writable, and return the workdir."""
        drives = [mount.target for mount in spec.drives if not mount.read_only]
        code, said = await self._run(scripts.FURNISH, spec.user or "", spec.workdir or "", *drives)
        if code == scripts.REFUSED:
            raise Unsupported(said.strip())
        if code or not said.startswith("/"):
            raise ProviderUnavailable(f"the pod's first command exited with {code}: {said:.300}")
        return said

    async def dial(self, port: int) -> ByteStream:
        # A port-forward never says that it has connected, so the guest's kernel is asked first.
        code, _ = await self._run(scripts.LISTENS, f"{port:04X}")
        if code:
            raise ConnectionRefusedError(f"nothing listens on port {port} in the sandbox")
        query = [("ports", str(port))]
        return ForwardedPort(await self._connect("portforward", query, "v4.channel.k8s.io"))

    async def metrics(self) -> Metrics:
        _, said = await self._run(scripts.USAGE)
        found = {name: int(n) for name, n in re.findall(r"^(\w+) (\d{1,20})$", said, re.MULTILINE)}
        cpu = found["usage_nsec"] / 1e9 if "usage_nsec" in found else None
        cpu = found["usage_usec"] / 1e6 if "usage_usec" in found else cpu
        return Metrics(cpu_seconds=cpu, memory_bytes=found.get("memory"))

    async def explain(self, error: SandleaseError) -> SandleaseError:
        """A broken exec doesn't say whether the pod or the way to it has failed."""
        if error.retryable and await self.dies_within(_STATUS_LAG):
            return SandboxGone("the sandbox's pod has ended")
        return error

    async def _connect(self, action: str, query: Query, protocol: str) -> Channels:
        path = f"{await self.pod_name()}/{action}"
        try:
            socket = await self.client.websocket(Pod, path, query, protocol)
        except ProviderUnavailable as error:
            if error.__cause__:  # The API server itself is out of reach.
                raise
            raise await self.explain(error) from None
        return Channels(socket, self.dies_within)

    async def _open(self, command: Command) -> "_PodExec":
        query = [("command", word) for word in scripts.launcher(command)]
        query += [("container", Pod.CONTAINER), ("stdin", "true"), ("stdout", "true")]
        query.append(("tty" if command.terminal else "stderr", "true"))
        raw = _PodExec(await self._connect("exec", query, "v5.channel.k8s.io"), self.explain)
        try:
            await raw.launch(command)
        except BaseException:
            await raw.aclose()
            raise
        return raw

    async def _run(self, script: str, *arguments: str) -> tuple[int, str]:
        """Run a script of ours. Return its code, and its stdout or after a failure its stderr."""
        argv = (SH, "-c", script, "sh", *arguments)
        said = {"stdout": b"", "stderr": b""}
        async with contextlib.aclosing(await self._open(Command(argv=argv, cwd="/"))) as raw:
            while isinstance(event := await raw.receive(), Output):
                said[event.stream] = (said[event.stream] + event.data)[:_MAX_ANSWER]
        return event.code, said["stderr" if event.code else "stdout"].decode(errors="replace")


class _PodExec(Exec):
    def __init__(
        self, channels: Channels, explain: Callable[[SandleaseError], Awaitable[SandleaseError]]
    ) -> None:
        self._channels = channels
        self._explain = explain
        self._early: collections.deque[Output] = collections.deque()
        self._exit: Exit | None = None

    async def launch(self, command: Command) -> None:
        """Play the host's part of `scripts.launcher`."""
        # A terminal takes the variables only once it has stopped echoing.
        if command.env and not command.terminal:
            with contextlib.suppress(BrokenPipeError):
                await self.send(scripts.variables(command))
        await self._await_greeting()
        if command.env and command.terminal:
            with contextlib.suppress(BrokenPipeError):
                await self.send(scripts.variables(command))

    async def _await_greeting(self) -> None:
        stdout = stderr = b""
        while not (greeting := _GREETING.search(stdout)):
            event = await self._next()
            if isinstance(event, Exit) or len(stdout) > _MAX_ANSWER or len(stderr) > 1 << 24:
                said = " ".join((stdout + stderr)[:500].decode(errors="replace").split())
                if event == Exit(scripts.REFUSED):
                    raise Unsupported(said)
                problem = f"the pod couldn't start a command: {said or 'it gave no reason'}"
                raise await self._explain(ProviderUnavailable(problem))
            if event.stream == "stdout":
                stdout += event.data
            else:
                stderr += event.data  # The command's own can overtake the greeting.
        early = Output("stdout", stdout[greeting.end() :]), Output("stderr", stderr)
        self._early.extend(output for output in early if output.data)

    async def receive(self) -> Output | Exit:
        return self._early.popleft() if self._early else await self._next()

    async def _next(self) -> Output | Exit:
        while not self._exit:
            match await self._channels.receive():
                case None:
                    lost = ProviderUnavailable("the connection to the pod broke under the command")
                    raise await self._explain(lost)
                case channel, data if channel in (_STDOUT, _STDERR):
                    return Output("stdout" if channel == _STDOUT else "stderr", data)
                case channel, data if channel == _STATUS:
                    self._exit = await self._read_status(data)
        return self._exit

    async def _read_status(self, data: bytes) -> Exit:
        try:
            status = msgspec.json.decode(data, type=Status)
        except msgspec.DecodeError:
            status = Status(message=data.decode(errors="replace"))
        if status.status == "Success":
            return Exit(0)
        for cause in status.details.causes:
            if cause.reason == "ExitCode" and cause.message.isdecimal():
                return Exit(int(cause.message))
        failure = ProviderUnavailable(f"the pod couldn't run a command: {status.message:.500}")
        raise await self._explain(failure)

    async def send(self, data: bytes) -> None:
        await self._channels.send(_STDIN, data)

    async def close_stdin(self) -> None:
        await self._channels.send(_CLOSE, bytes([_STDIN]))

    async def resize(self, terminal: Terminal) -> None:
        size = {"Width": terminal.columns, "Height": terminal.rows}
        with contextlib.suppress(BrokenPipeError):
            await self._channels.send(_RESIZE, msgspec.json.encode(size))

    async def aclose(self) -> None:
        await self._channels.aclose()
