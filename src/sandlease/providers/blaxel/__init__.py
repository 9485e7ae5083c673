"""Blaxel's hosted microVMs, through the generated clients in its SDK."""

from sandlease.providers.blaxel.provider import BlaxelProvider

__all__ = ["BlaxelProvider"]
