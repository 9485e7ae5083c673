"""The proxy that the host itself must use, from the usual variables."""

import base64
import contextlib
import os
import re
from urllib.parse import unquote_to_bytes, urlsplit

from msgspec import Struct

from sandlease.errors import InvalidArgument, Unsupported
from sandlease.model.network import parse_rule

UPSTREAM_VARIABLES = tuple(
    spelling
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
    for spelling in (name, name.upper())
)


class Hop(Struct, frozen=True):
    host: str
    port: int
    authorization: str | None

    def __repr__(self) -> str:
        return f"Hop({self.host!r}, {self.port})"


class Upstream(Struct, frozen=True):
    """It holds credentials, so it travels only over a private socket."""

    requests: Hop | None
    tunnels: Hop | None
    bypass: tuple[str, ...]
    """`no_proxy`, as network rules."""


def read_upstream() -> Upstream:
    return Upstream(_read_hop("http_proxy"), _read_hop("https_proxy"), _read_bypass())


def check_upstream() -> None:
    """Raise `Unsupported` if the host's own proxy is of a kind that ours can't use."""
    read_upstream()


def _lookup(name: str) -> str:
    return os.environ.get(name, os.environ.get(name.upper(), "")).strip()


def _read_hop(name: str) -> Hop | None:
    if not _lookup(name):
        name = "all_proxy"
    if not (text := _lookup(name)):
        return None
    # No message quotes the value, which may hold a password.
    with contextlib.suppress(ValueError):
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme == "http" and url.hostname and "@" not in url.path + url.query + url.fragment:
            authorization = None
            if url.username is not None:
                login = unquote_to_bytes(f"{url.username}:{url.password or ''}")
                authorization = f"Basic {base64.b64encode(login).decode()}"
            return Hop(url.hostname, url.port or 80, authorization)
    raise Unsupported(
        f"a sandbox's traffic can't use the host's {name} (or {name.upper()}): set it to "
        "http://[USER:PASSWORD@]HOST:PORT, percent-encoded, or unset it. "
        "SOCKS and https:// proxies aren't supported"
    )


def _read_bypass() -> tuple[str, ...]:
    rules = []
    for entry in re.split(r"[,\s]+", _lookup("no_proxy")):
        # As for curl, a name also stands for all below it, and an unreadable entry for nothing.
        name = entry.removeprefix("*.").removeprefix(".")
        for spelling in (name, f"*.{name}"):
            with contextlib.suppress(InvalidArgument):
                rules.append(str(parse_rule(spelling)))
    return tuple(rules)
