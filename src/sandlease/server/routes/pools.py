"""Pools and claims."""

from typing import Literal

from msgspec import field

from sandlease.model.records import Page, PoolInfo
from sandlease.server.routes.routing import Call, Paging, Routes
from sandlease.wire.answers import MadeSandbox, PoolSample
from sandlease.wire.requests import Body, NewClaim, PoolSettings

routes = Routes("pools", "/v1/pools")


class PoolFilter(Paging, frozen=True, kw_only=True):
    status: list[Literal["active", "draining"]] = field(default_factory=list)


class Force(Body, frozen=True, kw_only=True):
    force: bool = False


@routes.on("PUT", "/{pool}")
async def apply_pool(call: Call, pool: str, body: PoolSettings) -> PoolInfo:
    """Creates it or brings it in line. Any token may claim from one named `shared.NAME`."""
    return await call.tenant.pools.apply(pool, body)


@routes.on("GET", "")
async def list_pools(call: Call, query: PoolFilter) -> Page[PoolInfo]:
    return await call.tenant.pools.list(query.as_query(query.status))


@routes.on("GET", "/{pool}")
async def get_pool(call: Call, pool: str) -> PoolInfo:
    return await call.tenant.pools.get(pool)


@routes.on("GET", "/{pool}/history")
async def get_pool_history(call: Call, pool: str) -> list[PoolSample]:
    """Its counts over the last ten minutes, or since the server started."""
    return await call.tenant.pools.history(pool)


@routes.on("DELETE", "/{pool}")
async def delete_pool(call: Call, pool: str, query: Force) -> None:
    """With claims out, this needs `force`, and destroys them."""
    await call.tenant.pools.delete(pool, query.force)


@routes.on("POST", "/{pool}/claims", status=201, idempotent=True)
async def claim_member(call: Call, pool: str, body: NewClaim) -> MadeSandbox:
    """Waits in line for a never-used member. Destroying that sandbox releases the claim."""
    return call.tenant.describe_new(await call.tenant.claim(pool, body, call.idempotency_key))
