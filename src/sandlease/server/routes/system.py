"""The server itself."""

from datetime import UTC, datetime
from importlib.metadata import version
from typing import get_args

from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest
from starlette.responses import Response

from sandlease.api.listing import AsyncListing
from sandlease.model.query import Query
from sandlease.model.spec import Isolation
from sandlease.server.fleet.limits import describe_limits
from sandlease.server.fleet.quota import allowances
from sandlease.server.routes.routing import Call, Routes
from sandlease.wire.answers import Server

VERSION = version("sandlease")
_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"

routes = Routes("server")

_traffic = CollectorRegistry()
request_seconds = Histogram(
    "sandlease_request_seconds",
    "Time until the answer began, over all tokens.",
    ["operation", "status"],
    registry=_traffic,
    buckets=(0.005, 0.025, 0.1, 0.5, 2.5, 10, 60),
)


@routes.on("GET", "/v1/server")
async def describe_server(call: Call) -> Server:
    """What at least one of its providers offers, and what this token may do."""
    fleet, token = call.tenant.fleet, call.tenant.token
    providers = [bound.provider for bound in fleet.chain.usable]
    offered = {str(each) for provider in providers for each in provider.capabilities}
    return Server(
        version=VERSION,
        time=datetime.now(UTC),
        token=token.name,
        admin=token.admin,
        providers=[bound.name for bound in fleet.chain.usable],
        capabilities=sorted(offered - {"mounts"}),
        isolation=max((each.isolation for each in providers), key=get_args(Isolation).index),
        network=fleet.policy.network,
        max_sandboxes=token.max_sandboxes,
        quota=await allowances(call.tenant),
        default_limits=await describe_limits(fleet.chain, fleet.policy, token),
        max_ttl=fleet.policy.max_ttl,
        counts=await call.tenant.census(),
    )


@routes.on("GET", "/metrics", streams=(("text/plain", str),))
async def get_metrics(call: Call) -> Response:
    """For Prometheus. The gauges cover what this token sees, so scrape with an admin's."""
    seen = CollectorRegistry()
    sandboxes = Gauge(
        "sandlease_sandboxes", "Undeleted sandboxes.", ["owner", "status"], registry=seen
    )
    members = Gauge("sandlease_pool_members", "Members of pools.", ["pool", "state"], registry=seen)
    waiting = Gauge("sandlease_pool_waiting", "Claims that wait in line.", ["pool"], registry=seen)
    for count in await call.tenant.census():
        sandboxes.labels(count.owner or "", count.status).set(count.sandboxes)
    async for pool in AsyncListing(call.tenant.pools.list, Query()):
        waiting.labels(pool.name).set(pool.waiting)
        for state in ("ready", "starting", "claimed", "deleting"):
            members.labels(pool.name, state).set(getattr(pool, state))
    return Response(generate_latest(seen) + generate_latest(_traffic), media_type=_EXPOSITION)
