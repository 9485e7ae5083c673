"""What is said to a proxy. A persistent sandbox's proxy may be of an older release."""

from msgspec import Struct

from sandlease.model.spec import Network
from sandlease.network.upstream import Upstream

CONTROL_SOCKET = "proxy.sock"
DONE = b"\x01"


class Start(Struct, frozen=True, tag="start.v1"):
    folder: bytes
    network: Network
    upstream: Upstream


class SetRules(Struct, frozen=True, tag="set_rules.v1"):
    network: Network


class Stop(Struct, frozen=True, tag="stop.v1"):
    """It gets no answer: the connection closes because the process has ended."""
