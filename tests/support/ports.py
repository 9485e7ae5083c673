"""A server for a guest with Python, and its client."""

import contextlib
import socket

_SOURCE = """
import socketserver
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(4096):
            self.request.sendall(data)
class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address, request_queue_size = True, 1024
Server(("127.0.0.1", 8000), Echo).serve_forever()
"""
SERVE = ["python3", "-c", _SOURCE]
"""Echoes on port 8000."""


def fetch(port):
    """What comes back for "hello", or None if nothing answers."""
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 30) as client:
        client.sendall(b"hello")
        return client.recv(100)
    return None
