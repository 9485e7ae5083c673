"""What is said to a proxy. One that other code started understands nothing of ours but `Stop`."""

import zlib
from pathlib import Path

from msgspec import Struct

from sandlease.model.spec import Network
from sandlease.network.upstream import Upstream

CONTROL_SOCKET = "proxy.sock"
DONE = b"\x01"

_SOURCES = sorted(Path(__file__).parent.rglob("*.py"))
PROTOCOL = f"{zlib.crc32(b''.join(map(Path.read_bytes, _SOURCES))):08x}"
"""It follows this package's source, so that no change to a message can go unannounced."""


class Start(Struct, frozen=True, tag="start.v1"):
    folder: bytes
    network: Network
    upstream: Upstream


class SetRules(Struct, frozen=True, tag=f"set_rules.{PROTOCOL}"):
    network: Network


class Stop(Struct, frozen=True, tag="stop.v1"):
    """It never changes, and gets no answer: the connection closes because the process has ended."""
