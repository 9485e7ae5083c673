"""An MCP server that gives a model one sandbox.

No tool takes a spec option or a user, so the model has what the person set and no more.
"""

import base64
import codecs
import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Literal, Unpack

import anyio
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel, Field

from sandlease import (
    AsyncSandbox,
    CommandTimeout,
    Result,
    SandboxGone,
    SandleaseError,
    SpecOptions,
)
from sandlease.integrations._model_commands import SHELL, describe

# A reply lands in the model's context, so each one is kept small.
_MAX_BYTES = 64 * 1024
_MAX_ENTRIES = 1000
_FILE_TIMEOUT = 120

Encoding = Literal["utf-8", "base64"]
GuestPath = Annotated[str, Field(description="Absolute, or relative to the working folder.")]


class Ran(BaseModel):
    exit_code: int
    output: str = Field(description="stdout and stderr together.")
    truncated: bool = Field(description="Whether the start of the output was left out.")


class Read(BaseModel):
    content: str
    next_offset: int | None = Field(description="Where the rest starts. Null at the file's end.")


class Entry(BaseModel):
    name: str
    kind: str
    size: int


class Listed(BaseModel):
    entries: list[Entry]
    omitted: int = Field(description="How many more entries the folder has.")


class _Tools:
    """The docstrings of its tools are what the model reads."""

    def __init__(self, spec: SpecOptions) -> None:
        self._spec = spec
        self._sandbox: AsyncSandbox | None = None
        self._changing = anyio.Lock()

    async def run(
        self,
        command: str,
        cwd: GuestPath | None = None,
        timeout: Annotated[float, Field(gt=0, le=3600, description="Seconds.")] = 120,
    ) -> Ran:
        """Run a shell command in the sandbox, with bash if it has that.

        Files and background processes last from call to call. `cd` and variables don't.
        At its timeout the command is killed with all that it started, and the exit code is 124.
        """
        ending: Result | CommandTimeout
        async with self._using() as box:
            try:
                ending = await box.run(
                    SHELL, input=command, cwd=cwd, timeout=timeout, max_output=_MAX_BYTES
                )
            except CommandTimeout as error:
                ending = error
        exit_code, output, truncated = describe(ending)
        return Ran(exit_code=exit_code, output=output, truncated=truncated)

    async def read_file(
        self,
        path: GuestPath,
        offset: Annotated[int, Field(ge=0, le=1 << 30, description="In bytes.")] = 0,
        encoding: Encoding = "utf-8",
    ) -> Read:
        """Read up to 64 KiB of a file in the sandbox. Use base64 for one that isn't text."""
        data, skip = b"", offset
        async with (
            self._using(_FILE_TIMEOUT) as box,
            contextlib.aclosing(box.files.stream(path)) as chunks,
        ):
            async for chunk in chunks:
                data, skip = data + chunk[skip:], max(0, skip - len(chunk))
                if len(data) > _MAX_BYTES:
                    break
        page, is_last = data[:_MAX_BYTES], len(data) <= _MAX_BYTES
        if encoding == "base64":
            content, used = base64.b64encode(page).decode(), len(page)
        else:
            # A character that the page's end cuts in two is left for the next page.
            content, used = codecs.utf_8_decode(page, "replace", is_last)
        return Read(content=content, next_offset=None if is_last else offset + used)

    async def write_file(self, path: GuestPath, content: str, encoding: Encoding = "utf-8") -> str:
        """Create or replace a file in the sandbox, and make its parent folders."""
        try:
            data = base64.b64decode(content, validate=True) if encoding == "base64" else content
        except ValueError as error:
            raise ToolError(f"the content isn't base64: {error}") from error
        async with self._using(_FILE_TIMEOUT) as box:
            await box.files.write(path, data)
        return f"Wrote {path}."

    async def list_files(self, path: GuestPath = ".") -> Listed:
        """List a folder in the sandbox."""
        async with self._using(_FILE_TIMEOUT) as box:
            found = await box.files.list(path)
        shown = [
            Entry(name=_as_text(each.name), kind=each.kind, size=each.size)
            for each in found[:_MAX_ENTRIES]
        ]
        return Listed(entries=shown, omitted=len(found) - len(shown))

    async def reset(self) -> str:
        """Destroy the sandbox with its files and processes. The next call gets a new one."""
        async with self._changing:
            box, self._sandbox = self._sandbox, None
            if box:
                with _as_tool_errors():
                    await box.destroy()
        return "The sandbox is gone."

    @contextlib.asynccontextmanager
    async def _using(self, timeout: float | None = None) -> AsyncIterator[AsyncSandbox]:
        with _as_tool_errors():
            async with self._changing:
                box = self._sandbox = self._sandbox or await AsyncSandbox.create(**self._spec)
            with anyio.move_on_after(timeout) as scope:
                yield box
        if scope.cancelled_caught:
            raise ToolError(f"the file didn't answer within {timeout} s: is it a pipe?")


def build_server(**spec: Unpack[SpecOptions]) -> MCPServer[None]:
    """The sandbox is created by the first call that needs it, and ends with the server."""
    tools = _Tools(spec)

    @contextlib.asynccontextmanager
    async def lifespan(_: MCPServer[None]) -> AsyncIterator[None]:
        try:
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await tools.reset()

    network = spec.get("network") or "none"
    reach = network if isinstance(network, str) else f"only {', '.join(network)}"
    server = MCPServer(
        "sandlease",
        instructions=f"These tools work in one Linux sandbox. Its network access: {reach}.",
        lifespan=lifespan,
        log_level="WARNING",
    )
    for tool in (tools.read_file, tools.list_files):
        server.add_tool(tool, annotations=ToolAnnotations(read_only_hint=True))
    server.add_tool(tools.run)
    server.add_tool(tools.write_file, structured_output=False)
    server.add_tool(tools.reset, structured_output=False)
    return server


@contextlib.contextmanager
def _as_tool_errors() -> Iterator[None]:
    """The SDK shows the model only the text of a `ToolError`."""
    try:
        yield
    except SandboxGone as error:
        raise ToolError(f"{error.code}: {error}. Call reset to get a new sandbox.") from error
    except SandleaseError as error:
        raise ToolError(f"{error.code}: {error}") from error
    except OSError as error:
        raise ToolError(str(error)) from error


def _as_text(name: str) -> str:
    """JSON can't carry the surrogates that stand for a name's bytes outside UTF-8."""
    return name.encode(errors="replace").decode()
