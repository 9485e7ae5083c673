"""Requests made from inside a sandbox, and the proxy as the kernel sees it."""

import contextlib
import json
import os
import socket
import struct
from pathlib import Path

import psutil

from sandlease.host.sockets import socket_address
from sandlease.network.messages import CONTROL_SOCKET

# `--noproxy ""` sends even loopback to the proxy, where it means the host's.
CURL = ["curl", "--silent", "--show-error", "--globoff", "--max-time", "60", "--noproxy", ""]


def statuses(box, url):
    """What the guest hears for a plain request, and for one through a tunnel."""
    quiet = [*CURL, "--output", "/dev/null", "--write-out"]
    plain = box.run([*quiet, "%{http_code}", url])
    tunnelled = box.run([*quiet, "%{http_connect}", "--proxytunnel", url])
    return int(plain.stdout), int(tunnelled.stdout)


def reached(box, url):
    heard = statuses(box, url)
    assert heard in ((200, 200), (403, 403)), f"{url} was neither served nor refused: {heard}"
    return heard == (200, 200)


def echo(box, url, *options, **run_options):
    """What the server saw of a request to its /echo."""
    return json.loads(box.run([*CURL, "--fail", *options, url], check=True, **run_options).stdout)


def proxy_processes():
    """Whoever listens on a proxy's control socket in this state home, in the kernel's word."""
    processes = set()
    for path in Path(os.environ["SANDLEASE_HOME"]).rglob(CONTROL_SOCKET):
        with (
            contextlib.suppress(ConnectionError, FileNotFoundError),
            socket.socket(socket.AF_UNIX) as probe,
            socket_address(path) as address,
        ):
            probe.connect(address)
            credentials = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            processes.add(psutil.Process(struct.unpack("3i", credentials)[0]))
    return processes
