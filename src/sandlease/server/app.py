"""Puts the server's protocols together as one ASGI application."""

from starlette.types import ASGIApp

from sandlease.server.fleet import Fleet
from sandlease.server.routes import create_api


def create_app(fleet: Fleet) -> ASGIApp:
    return create_api(fleet)
