"""What a `~` at the start of a guest's path stands for. Only the guest knows."""

import os
import re
from typing import TypeVar

from sandlease.core.guest import commands
from sandlease.core.guest.connection import Connection
from sandlease.errors import Unsupported
from sandlease.model.attachments import TILDE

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
