"""A command inside a sandbox, as a provider runs it."""

from abc import ABC, abstractmethod
from typing import Literal, TypeVar

from msgspec import Struct

from sandlease.contract.values import Fault
from sandlease.errors import SandleaseError, Unsupported

E = TypeVar("E", bound=SandleaseError)


class Terminal(Struct, frozen=True):
    rows: int = 24
    columns: int = 80


class Command(Struct, frozen=True, kw_only=True):
    """A program to start.

    A program that is missing exits with 127. One that can't be executed, or whose `cwd` is
    missing, exits with 126. Either way stderr names what was wrong. One that the sandbox has no
    room to start has no exit: that is `LimitReached`.
    """

    argv: tuple[str, ...]
    cwd: str
    """An absolute path."""
    env: dict[str, str] = {}
    """Added to the image's own variables."""
    user: str | None = None
    """A name, a uid or "user:group". None is the image's user. An unknown one is `Unsupported`."""
    stdin: bool = False
    """When false, the command reads end-of-file at once."""
    terminal: Terminal | None = None
    """Run on a PTY, whose output all counts as stdout."""
    timeout: float | None = None
    """The core kills it after this many seconds. So does a provider that can, since the caller
    may be dead by then."""


class Output(Struct, frozen=True):
    stream: Literal["stdout", "stderr"]
    data: bytes


class Exit(Struct, frozen=True):
    code: int
    """128 + N after signal N."""
    faults: tuple[Fault, ...] = ()
    """What the sandbox did to the command, such as OUT_OF_MEMORY or DISK_FULL."""
    timed_out: bool = False
    """The provider killed it at `Command.timeout`."""
    truncated: bool = False
    """Its children were still writing when the provider stopped reading."""


def never_ran(error: E) -> E:
    """Mark an error as having come before the command began. No other is `retryable`."""
    error.never_ran = True
    return error


class Process(ABC):
    """A started command. One task receives while others send, signal or kill."""

    keeps_timeout = False
    """Its provider alone acts on `Command.timeout`, as a server with a core of its own does."""

    @property
    def has_exited(self) -> bool:
        """The command is known to have ended, so its timeout no longer applies."""
        return False

    @abstractmethod
    async def receive(self) -> Output | Exit:
        """Return the next output, and last of all the exit.

        The exit comes once the command has ended and its outputs have closed. Children that hold
        them open delay it by 2 s at most, and by far less if they are idle. They live on, and
        their later output is thrown away. Buffer only a bounded amount, so that a slow caller
        slows the command. If the sandbox dies under the command, raise `SandboxGone` and never
        make up an exit code.
        """

    @abstractmethod
    async def send(self, data: bytes) -> None:
        """Write to stdin. Raise `BrokenPipeError` once nobody reads it."""

    @abstractmethod
    async def close_stdin(self) -> None: ...

    @abstractmethod
    async def signal(self, number: int) -> None:
        """Signal the command's process group. Do nothing if it has ended."""

    @abstractmethod
    async def kill(self) -> None:
        """Kill the command and every descendant, even one in a session of its own."""

    async def resize(self, terminal: Terminal) -> None:
        raise Unsupported("this provider can't resize a terminal")

    @abstractmethod
    async def aclose(self) -> None:
        """Free what this process holds. A command that still runs is left running."""
