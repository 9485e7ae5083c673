"""Which connections a sandbox's rules allow."""

from ipaddress import IPv4Address, IPv6Address, ip_network
from socket import AF_INET, AF_INET6

import psutil

from sandlease.model.network import Address, parse_host, rules_of
from sandlease.model.spec import Network

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# `is_global` admits these: protocol assignments in older Pythons, and Azure's host agent.
_NOT_PUBLIC = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))


class Policy:
    def __init__(self, network: Network) -> None:
        self._rules = rules_of(network)
        self._blocks = [rule for rule in self._rules if not isinstance(rule.host, str)]

    def objection(self, host: str | Address, port: int, address: Address | None) -> str | None:
        """Why the guest may not connect, or None. `address` is what `host` resolved to."""
        if not self._rules:
            return "the network is off"
        listing = [rule for rule in self._rules if rule.covers(host, port)]
        if not listing:
            return "it isn't on the allow-list"
        if address is None or any(block.covers(address, port) for block in self._blocks):
            return None
        if address.is_loopback and any(rule.host == "localhost" for rule in listing):
            return None
        if kind := _restricted_kind(address):
            verb = "resolves to" if isinstance(host, str) else "is"
            return f"it {verb} the {kind} address {address}, which isn't on the allow-list"
        return None


def _restricted_kind(address: Address) -> str | None:
    """None for a public address of another machine."""
    if address.is_loopback or address.is_unspecified:
        return "loopback"
    if address.is_link_local:
        return "link-local"
    if isinstance(address, IPv6Address):
        inner = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.sixtofour
        if inner:
            return _restricted_kind(inner)
        if address not in _GLOBAL_UNICAST:
            return "private"
    if not address.is_global or address.is_multicast or any(address in n for n in _NOT_PUBLIC):
        return "private"
    return "host's own" if address in _own_addresses() else None


def _own_addresses() -> set[str | Address]:
    # Read afresh each time: a sandbox outlives a laptop's change of network.
    return {
        parse_host(entry.address.partition("%")[0])
        for interface in psutil.net_if_addrs().values()
        for entry in interface
        if entry.family in (AF_INET, AF_INET6)
    }
