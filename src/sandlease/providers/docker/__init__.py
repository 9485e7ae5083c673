"""Sandboxes as containers of Docker or Podman, through the Engine API."""

from sandlease.providers.docker.provider import DockerProvider

__all__ = ["DockerProvider"]
