"""Sandboxes at E2B, through its own SDK."""

from sandlease.providers.e2b.provider import E2bProvider

__all__ = ["E2bProvider"]
