"""What a `~` at the start of a guest's path stands for. Only the guest knows."""

import os
import posixpath
import re
from typing import TypeVar

from msgspec import structs

from sandlease.core.guest import commands
from sandlease.core.guest.connection import Connection
from sandlease.errors import Unsupported
from sandlease.model.attachments import TILDE
from sandlease.model.spec import Spec

T = TypeVar("T")

_TIMEOUT = 120
_FOLDER = re.compile(r"/[^\0]*")


async def expand(connection: Connection, path: T, user: str | int | None = None) -> T | str:
    """As that user's shell would: `~name` is left as it is unless the guest has such a user."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not (tilde := TILDE.match(text)):
        return path
    ask = commands.build_command(connection, f"printf %s {tilde[0]}", cwd="/", user=user)
    answer = await commands.run(connection, ask, timeout=_TIMEOUT, max_output=4096)
    if _FOLDER.fullmatch(answer.stdout) and not answer.truncated:
        return answer.stdout.rstrip("/") + text[tilde.end() :] or "/"
    if tilde[0] != "~":
        return path
    raise Unsupported(
        f"the ~ in {text!r:.80} needs a guest with /bin/sh and $HOME: write the whole path"
        + commands.last_words(answer)
    )


def works_at_home(spec: Spec) -> bool:
    return (spec.workdir or "").startswith("~")


async def make_workdir(connection: Connection) -> None:
    """Make a new sandbox's workdir, which its provider couldn't, and record where that is."""
    spec = connection.record.row.spec
    folder = posixpath.normpath(await expand(connection, spec.workdir or ""))
    if not folder.startswith("/"):
        raise Unsupported(f"the workdir {folder} is in the home of a user that the guest lacks")
    async with connection.in_use():
        try:
            await connection.provider.files(connection.ref, spec.user).mkdir(folder)
        except OSError as error:
            raise Unsupported(f"the workdir {folder} can't be made: {error.strerror}") from error
    await connection.change(workdir=folder, spec=structs.replace(spec, workdir=folder))
