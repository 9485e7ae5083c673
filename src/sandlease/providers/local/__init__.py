"""Sandboxes on this machine's own kernel, with no daemon and no need for root."""

from sandlease.providers.local.provider import LocalProvider

__all__ = ["LocalProvider"]
