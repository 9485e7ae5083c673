"""What the operator allows every token."""

import fnmatch
from dataclasses import dataclass

from sandlease.errors import AccessDenied
from sandlease.images.reference import parse_reference
from sandlease.model.network import Rule, rules_of
from sandlease.model.spec import Network
from sandlease.network.proxy.policy import Policy as Egress

MAX_JSON_BYTES = 4 << 20
MAX_OF_A_KIND = 1000
"""Pools, snapshots or drives for each token."""


@dataclass(frozen=True)
class Policy:
    network: Network = "public"
    """The most that a sandbox may ask for."""
    images: tuple[str, ...] = ("*",)
    max_ttl: float | None = None
    max_upload: int = 16 << 30
    rate: int = 2000
    """Requests a second for each token."""

    def ttl(self, wanted: float | None) -> float | None:
        return min(filter(None, (wanted, self.max_ttl)), default=None)

    def require_image(self, name: str) -> None:
        reference = parse_reference(name)
        spellings = (str(reference), reference.familiar)
        if not any(fnmatch.fnmatchcase(each, glob) for each in spellings for glob in self.images):
            raise AccessDenied(
                f"the server doesn't allow the image {name!r}: use one of {', '.join(self.images)}"
            )

    def require_network(self, network: Network) -> None:
        allowed = rules_of(self.network)
        for rule in rules_of(network):
            if not (any(_includes(each, rule) for each in allowed) or self._admits_address(rule)):
                most = self.network if isinstance(self.network, str) else ", ".join(self.network)
                raise AccessDenied(
                    f"the server's network policy ({most}) doesn't include {str(rule)!r}: "
                    "ask for less, or have the server started with a wider --network"
                )

    def _admits_address(self, rule: Rule) -> bool:
        """Listing an address opens it even if it is private or the server's own, so "public"
        includes only those that it would reach anyway."""
        if isinstance(rule.host, str) or rule.host.num_addresses > 1:
            return False
        address = rule.host.network_address
        return Egress(self.network).objection(address, rule.port or 0, address) is None


def _includes(wide: Rule, narrow: Rule) -> bool:
    if wide.port not in (None, narrow.port):
        return False
    outer, inner = wide.host, narrow.host
    if isinstance(outer, str) and isinstance(inner, str):
        # "localhost" is the one name that opens the server's loopback.
        below = outer.startswith("*") and inner != "localhost" and inner.endswith(outer[1:])
        return outer == inner or below
    if isinstance(outer, str) or isinstance(inner, str):
        return False
    return inner.network_address in outer and inner.broadcast_address in outer
