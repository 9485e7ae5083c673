"""E2B's control API, which takes the token as an API key."""

from starlette.responses import Response

from sandlease.errors import Unsupported
from sandlease.server.e2b.control import listing, metrics, sandboxes, snapshots, volumes
from sandlease.server.e2b.exchange import Call

TABLES = (sandboxes.routes, listing.routes, metrics.routes, snapshots.routes, volumes.routes)

_MISSING = {
    "templates": "Sandlease builds no templates: pass an image or a snapshot as the template",
    "secrets": "Sandlease stores no secrets: pass them in envs",
    "paused-retention": "set paused_retention in the lifecycle when you create the sandbox",
}


async def answer(call: Call) -> Response:
    for routes in TABLES:
        if response := await routes.answer(call):
            return response
    method, path = call.request.method, call.request.scope["path"]
    advice = [_MISSING[part] for part in path.split("/") if part in _MISSING]
    raise Unsupported(": ".join([f"{method} {path!r:.100} isn't supported", *advice[:1]]))
