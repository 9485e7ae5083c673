"""Sandboxes on a `sandlease serve` server."""

from sandlease.providers.remote.provider import RemoteProvider

__all__ = ["RemoteProvider"]
