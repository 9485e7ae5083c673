"""A sandbox's only way out: an HTTP proxy that listens inside it and runs outside it."""

from sandlease.network.control import Proxies
from sandlease.network.guest import (
    CERTIFICATE_VARIABLES,
    GUEST_ADDRESS,
    guest_environment,
    guest_files,
)
from sandlease.network.upstream import UPSTREAM_VARIABLES, check_upstream

# What a proxy takes from the process that starts it.
HOST_VARIABLES = (*UPSTREAM_VARIABLES, *CERTIFICATE_VARIABLES)

__all__ = [
    "GUEST_ADDRESS",
    "HOST_VARIABLES",
    "Proxies",
    "check_upstream",
    "guest_environment",
    "guest_files",
]
