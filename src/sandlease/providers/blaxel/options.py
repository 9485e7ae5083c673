"""A spec in Blaxel's terms, or the reason why it has none."""

from datetime import UTC, datetime
from typing import Any

from sandlease.contract import Network
from sandlease.errors import Unsupported
from sandlease.model.network import rules_of

CREDENTIALS_FIX = "Set BL_API_KEY to an API key, and BL_WORKSPACE to the workspace that it is for"
# Blaxel has no switch for "none", and an empty list may count as no list. This name can't exist.
_NOWHERE = "nowhere.invalid"


def network_config(network: Network) -> dict[str, Any]:
    """The proxy filters, and the firewall leaves no way around the proxy."""
    if network == "public":
        return {}
    domains = []
    for rule in rules_of(network):
        if rule.port is not None or not isinstance(rule.host, str) or rule.host == "*":
            raise Unsupported(
                f"Blaxel can't enforce the rule {rule}: it takes domains, without ports"
            )
        domains.append(rule.host)
    return {"proxy": {"allowedDomains": domains or [_NOWHERE]}, "firewall": {"rulesets": ["proxy"]}}


def lifecycle_until(deadline: float | None) -> dict[str, Any]:
    """A date, because Blaxel's `ttl` counts from creation and so can't be renewed."""
    if deadline is None:
        return {"expirationPolicies": []}
    date = datetime.fromtimestamp(deadline, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {"expirationPolicies": [{"type": "date", "value": date, "action": "delete"}]}
