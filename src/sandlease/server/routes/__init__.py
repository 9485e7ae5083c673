"""The server's own API. Only `/` and `/health` answer without a token."""

import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandlease.errors import CredentialsRejected, Throttled
from sandlease.server.dashboard import dashboard
from sandlease.server.fleet import Fleet
from sandlease.server.routes import files, pools, ports, processes, sandboxes, storage, system
from sandlease.server.routes.document import Schemas, status_of
from sandlease.server.routes.failures import explain, refusal
from sandlease.server.routes.routing import Call, Route
from sandlease.wire.problems import Problem, problem_of

# Matched in this order, so the busiest come first.
ROUTES = [
    route
    for module in (processes, sandboxes, files, ports, pools, storage, system)
    for route in module.routes
]


class _DirectRoute(APIRoute):
    """Our endpoints check their own arguments, so FastAPI's dependency solver can be skipped."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        return self.endpoint


class _Timed(Response):
    """A stream does its work, and learns its status, only after its endpoint has returned."""

    def __init__(self, response: Response, operation: str, began: float) -> None:
        self._response = response
        self._operation = operation
        self._began = began

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def time_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                timer = system.request_seconds.labels(self._operation, message["status"])
                timer.observe(time.perf_counter() - self._began)
            await send(message)

        await self._response(scope, receive, time_and_send)


def create_api(fleet: Fleet) -> ASGIApp:
    api = FastAPI(
        title="Sandlease",
        version=system.VERSION,
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_such_route},
    )
    api.router.route_class = _DirectRoute
    schemas = Schemas()
    for route in ROUTES:
        api.add_api_route(
            route.path,
            _endpoint(fleet, route),
            methods=[route.method],
            name=route.handler.__name__,
            operation_id=route.handler.__name__,
            description=route.description,
            tags=[route.tag],
            status_code=status_of(route),
            response_class=Response,
            openapi_extra=schemas.operation(route),
        )

    @api.get("/health", operation_id="check_health", tags=["server"], status_code=200)
    async def check_health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    @functools.cache
    def document() -> dict[str, Any]:
        bearer = {"token": {"type": "http", "scheme": "bearer"}}
        components = {"schemas": schemas.components, "securitySchemes": bearer}
        return api.openapi() | {"components": components}

    async def get_document(call: Call) -> Response:
        return JSONResponse(document())

    api.add_route("/openapi.json", _endpoint(fleet, Route("GET", "", "server", get_document)))
    api.add_route("/", dashboard())
    return api


def _endpoint(fleet: Fleet, route: Route) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else ""
        try:
            tenant = fleet.tenant(secret)
        except CredentialsRejected as error:
            return refusal(401, problem_of(error), {"WWW-Authenticate": "Bearer"})
        except Throttled as error:
            # The header tells a client that nothing was done, so that any request may be repeated.
            return refusal(429, problem_of(error), {"Retry-After": "1"})
        return await route.answer(Call(request, tenant))

    async def endpoint(request: Request) -> Response:
        began = time.perf_counter()
        try:
            response = await answer(request)
        except Exception as error:
            response = refusal(*explain(error))
        return _Timed(response, route.handler.__name__, began)

    return endpoint


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = "this server has no such route or method: /openapi.json lists them"
    problem = Problem(code="UNSUPPORTED", message=message)
    return refusal(error.status_code, problem, dict(error.headers or {}))
