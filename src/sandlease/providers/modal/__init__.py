"""Sandboxes at Modal, through its own SDK."""

from sandlease.providers.modal.provider import ModalProvider

__all__ = ["ModalProvider"]
