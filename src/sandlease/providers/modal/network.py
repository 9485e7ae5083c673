"""An allow-list in Modal's terms."""

from sandlease.errors import Unsupported
from sandlease.model.network import rules_of
from sandlease.model.spec import Network


def routes_for(network: Network) -> tuple[list[str], list[str]]:
    """Return the names, which Modal admits for TLS on port 443, and the address blocks."""
    names: list[str] = []
    blocks: list[str] = []
    for rule in () if isinstance(network, str) else rules_of(network):
        if not isinstance(rule.host, str) and rule.port is None:
            blocks.append(str(rule.host))
        elif isinstance(rule.host, str) and rule.host != "*" and rule.port in (None, 443):
            names.append(rule.host)
        else:
            raise Unsupported(
                f"Modal can't enforce the network rule {rule}: "
                "it admits a name on port 443, or an address block on every port"
            )
    return names, blocks
