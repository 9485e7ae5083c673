"""A sandbox's handle, as the server holds it."""

from collections.abc import Sequence

from sandlease.api.sandbox import AsyncSandbox
from sandlease.core.guest.connection import Connection
from sandlease.model.network import parse_network
from sandlease.model.units import Duration, parse_optional_duration
from sandlease.server.policy import Policy


class Box(AsyncSandbox):
    """One for each sandbox, shared by all requests. The calls that could get around the policy
    obey it. `info` has the ledger's names and labels: see `Space.shown`."""

    def __init__(self, connection: Connection, policy: Policy) -> None:
        super().__init__(connection)
        self.connection = connection
        self._policy = policy

    @classmethod
    def of(cls, sandbox: AsyncSandbox, policy: Policy) -> "Box":
        return cls(sandbox._shared, policy)

    async def renew(self, ttl: Duration | None) -> None:
        """None asks for the longest that the policy allows."""
        if granted := self._policy.ttl(parse_optional_duration(ttl, "ttl")):
            await self.connection.renew(granted)
        else:
            await self.connection.hand_over(None, expires_at=None)

    async def set_network(self, network: str | Sequence[str]) -> None:
        self._policy.require_network(parse_network(network))
        await super().set_network(network)
