"""Socket plumbing that the warden and several providers share."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import anyio
from anyio.abc import ByteStream

_BROKEN = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


@contextlib.contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """An address for `bind` or `connect` that fits in 104 bytes, however deep the home is."""
    if len(os.fsencode(path)) < 100:
        yield str(path)
    elif sys.platform == "linux":
        folder = os.open(path.parent, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/{path.name}"
        finally:
            os.close(folder)
    else:
        with tempfile.TemporaryDirectory(dir="/tmp") as short:
            os.symlink(path.parent, f"{short}/to")
            yield f"{short}/to/{path.name}"


async def relay(one: ByteStream, other: ByteStream) -> None:
    """Copy both ways until both directions have ended, or either breaks."""

    async def copy(source: ByteStream, sink: ByteStream) -> None:
        try:
            with contextlib.suppress(anyio.EndOfStream):
                while True:
                    await sink.send(await source.receive(1 << 20))
            await sink.send_eof()
        except _BROKEN:
            both.cancel_scope.cancel()

    async with anyio.create_task_group() as both:
        both.start_soon(copy, one, other)
        both.start_soon(copy, other, one)
