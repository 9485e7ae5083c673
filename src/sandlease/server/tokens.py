"""The tokens that may use a server. Only their hashes are kept."""

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from sandlease.errors import InvalidArgument, InvalidSettings, NameTaken, NotFound
from sandlease.host.files import flush

DEFAULT_MAX_SANDBOXES = 256
SHARED = "shared"
"""No token has this name, which leaves its prefix free for shared pools."""
_FORMAT = 1


class Token(Struct, frozen=True, kw_only=True):
    """What a token makes belongs to its `name`, so a new token of that name takes over."""

    name: str
    admin: bool = False
    """It may also see and destroy the others' sandboxes and pools."""
    max_sandboxes: int = DEFAULT_MAX_SANDBOXES
    max_cpus: float | None = None
    """These three bound the sum of its limits. None follows from `max_sandboxes`."""
    max_memory: int | None = None
    max_disk: int | None = None
    created_at: datetime


class _Header(Struct):
    version: int


class _File(_Header):
    tokens: dict[str, Token]
    """By the SHA-256 of the secret, which is too random to need a slow hash."""
    signing_key: bytes


class Tokens:
    """One file, which `sandlease token` changes while the server runs."""

    def __init__(self, home: Path) -> None:
        self._path = home / "server" / "tokens.json"
        self._stamp: object = None
        self._file = _File(_FORMAT, {}, secrets.token_bytes(32))

    @property
    def is_new(self) -> bool:
        return not self._path.exists()

    def find(self, secret: str) -> Token | None:
        return self._current().get(_digest(secret))

    def named(self, name: str) -> Token | None:
        return next((token for token in self._current().values() if token.name == name), None)

    def signing_key(self) -> bytes:
        """For credentials that are derived, and must still hold after a restart."""
        self._current()
        return self._file.signing_key

    def all(self) -> list[Token]:
        return list(self._current().values())

    def create(self, name: str, **rights: Any) -> str:
        """Return the secret. It has the shape of an E2B key, which some of its SDKs insist on."""
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,30}", name) or name == SHARED:
            raise InvalidArgument(
                f"{name!r:.80} can't name a token: use up to 31 lowercase letters, digits, "
                f"'_' and '-', other than {SHARED!r}"
            )
        secret = f"e2b_{secrets.token_hex(20)}"
        with self._changing() as tokens:
            if any(token.name == name for token in tokens.values()):
                raise NameTaken(f"a token named {name!r} exists: revoke it or choose another name")
            tokens[_digest(secret)] = Token(name=name, created_at=datetime.now(UTC), **rights)
        return secret

    def revoke(self, name: str) -> None:
        with self._changing() as tokens:
            digest = next((digest for digest in tokens if tokens[digest].name == name), None)
            if digest is None:
                raise NotFound(f"no token is named {name!r:.80}: `sandlease token ls` shows them")
            del tokens[digest]

    def _current(self) -> dict[str, Token]:
        # One stat for each request makes a revocation count at once.
        try:
            file = self._path.stat()
            if (stamp := (file.st_ino, file.st_mtime_ns, file.st_size)) != self._stamp:
                self._stamp, self._file = stamp, self._parse(self._path.read_bytes())
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise InvalidSettings(f"can't read {self._path}: {error.strerror}") from error
        return self._file.tokens

    def _parse(self, data: bytes) -> _File:
        try:
            if msgspec.json.decode(data, type=_Header).version > _FORMAT:
                raise InvalidSettings(f"a newer Sandlease wrote {self._path}: upgrade Sandlease")
            return msgspec.json.decode(data, type=_File)
        except msgspec.DecodeError as error:
            raise InvalidSettings(
                f"{self._path} is damaged ({error}): restore it, or delete it to start afresh"
            ) from None

    @contextlib.contextmanager
    def _changing(self) -> Iterator[dict[str, Token]]:
        folder, draft = self._path.parent, self._path.with_suffix(".new")
        try:
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            with (folder / "tokens.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                self._stamp = None
                yield (tokens := dict(self._current()))
                with open(draft, "wb", opener=lambda at, flags: os.open(at, flags, 0o600)) as file:
                    file.write(msgspec.json.encode(_File(_FORMAT, tokens, self._file.signing_key)))
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self._path)
                # Else a power cut could undo a revocation. Both folders may be new as well.
                flush(folder, folder.parent)
                with contextlib.suppress(PermissionError):  # then the home wasn't made by us
                    flush(folder.parent.parent)
        except OSError as error:
            raise InvalidSettings(f"can't write {self._path}: {error.strerror}") from error


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
