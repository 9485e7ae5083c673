"""Puts the server's protocols together as one ASGI application."""

from starlette.types import ASGIApp

from sandlease.server.e2b import Gateway
from sandlease.server.fleet import Fleet
from sandlease.server.routes import create_api


def create_app(fleet: Fleet) -> ASGIApp:
    return Gateway(fleet, fallback=create_api(fleet))
