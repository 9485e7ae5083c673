"""E2B's protocol, as its 2.x SDKs speak it.

`control` is the API that takes a key. `envd` stands in for the daemon that E2B runs in each guest.
`previews` carries HTTP to a guest's own ports.
"""

from sandlease.server.e2b.gateway import Gateway

__all__ = ["Gateway"]
