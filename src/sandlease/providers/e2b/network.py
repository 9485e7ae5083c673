"""Our network setting as E2B's rules."""

from sandlease.errors import Unsupported
from sandlease.model.network import rules_of
from sandlease.model.spec import Network


def allowed_hosts(network: Network) -> list[str] | None:
    """What to let through while all else is denied. None denies nothing."""
    if network == "public":
        return None
    for rule in rules_of(network):
        if rule.port is not None or rule.host == "*":
            raise Unsupported(
                f"E2B can't enforce the rule {str(rule)!r}: list names or addresses, without ports"
            )
    return [str(rule) for rule in rules_of(network)]
