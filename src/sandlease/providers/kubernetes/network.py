"""A sandbox's `network`, as the spec of a NetworkPolicy."""

from typing import Any

from sandlease.contract.common.refusals import enforceable_rules
from sandlease.model.network import Rule
from sandlease.model.spec import Network

# Private, shared, link-local, reserved and multicast blocks, where clusters and clouds keep their
# pods, nodes and metadata services. 168.63.129.16 is Azure's, although it looks public.
_NOT_PUBLIC = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "168.63.129.16/32",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "224.0.0.0/3",
]
_PUBLIC = [
    {"ipBlock": {"cidr": "0.0.0.0/0", "except": _NOT_PUBLIC}},
    {"ipBlock": {"cidr": "2000::/3", "except": ["2001::/23", "2002::/16"]}},
]
_LIMITS = (
    "it knows no host names. "
    "List addresses or blocks such as '192.0.2.0/24:443', or use network='public'"
)
_CLUSTER_DNS = {
    "to": [
        {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}},
            "podSelector": {"matchLabels": {"k8s-app": "kube-dns"}},
        }
    ],
    "ports": [{"protocol": "UDP", "port": 53}, {"protocol": "TCP", "port": 53}],
}


def traffic_rules(network: Network) -> dict[str, Any]:
    """Nothing comes in: exec and port-forward don't use the pod's network."""
    rules = enforceable_rules(network, "a NetworkPolicy", _can_enforce, _LIMITS)
    egress = [_egress(rule) for rule in rules]
    # A resolver can carry data to any host, so only a sandbox that may reach them all gets one.
    if any(rule.host == "*" for rule in rules):
        egress.append(_CLUSTER_DNS)
    return {"policyTypes": ["Ingress", "Egress"], "egress": egress}


def _can_enforce(rule: Rule) -> bool:
    return rule.host == "*" or not isinstance(rule.host, str)


def _egress(rule: Rule) -> dict[str, Any]:
    peers = _PUBLIC if rule.host == "*" else [{"ipBlock": {"cidr": str(rule.host)}}]
    if rule.port is None:
        return {"to": peers}
    return {"to": peers, "ports": [{"protocol": "TCP", "port": rule.port}]}
