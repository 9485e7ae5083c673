"""A spec in Daytona's terms, or the reason why it has none."""

from ipaddress import IPv4Network
from typing import Any

from sandlease.contract import Network, Ref, Spec
from sandlease.errors import Unsupported
from sandlease.model.network import rules_of

CREDENTIALS_FIX = "Set DAYTONA_API_KEY to a key that may write and delete sandboxes and images"


def name_of(ref: Ref) -> str:
    """Images and volumes take no labels, so their names say whose they are."""
    return f"{ref.key}-{ref.ledger}"


def network_policy(network: Network) -> Any:
    if isinstance(network, str):
        return {"block_all": network == "none"}
    domains, blocks = [], []
    for rule in rules_of(network):
        if rule.port is None and isinstance(rule.host, IPv4Network):
            blocks.append(str(rule.host))
        elif rule.port is None and isinstance(rule.host, str) and "." in rule.host:
            domains.append(rule.host)
        else:
            raise Unsupported(
                f"Daytona can't enforce the rule {rule}: it takes domains and IPv4 blocks, "
                "without ports"
            )
    if domains and blocks:
        raise Unsupported(
            f"Daytona closes ports 80 and 443 of {blocks[0]} once a domain is listed: "
            "list only domains or only addresses"
        )
    return {"block_all": True, "allow_cidrs": blocks, "allow_domains": domains or None}


def resources(spec: Spec) -> dict[str, Any]:
    """Each limit equals its request, so that the VM can't grow past it."""
    sizes: dict[str, Any] = {}
    if spec.cpus:
        if spec.cpus % 1:
            raise Unsupported(f"Daytona gives whole cpus, not {spec.cpus:g}")
        sizes["cpu"] = sizes["cpu_max"] = spec.cpus / 2  # one of its cores is two vCPUs
    if spec.memory:
        sizes["memory_mib"] = sizes["memory_max_mib"] = max(1, spec.memory >> 20)
    return sizes
