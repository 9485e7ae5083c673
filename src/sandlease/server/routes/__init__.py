"""The server's own API."""

from fastapi import FastAPI
from starlette.types import ASGIApp

from sandlease.server.fleet import Fleet


def create_api(fleet: Fleet) -> ASGIApp:
    api = FastAPI(openapi_url=None)
    api.get("/health")(lambda: {"status": "ok"})
    return api
