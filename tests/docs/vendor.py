"""Serves a vendor's stand-in from this folder until it is killed, and prints its URL and key."""

import importlib
import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    name = sys.argv[1]
    stand_in = getattr(importlib.import_module(f"tests.hosted.standins.{name}"), name.title())
    with stand_in(Path.cwd()) as vendor:
        print(vendor.url, vendor.secret, flush=True)
        signal.pause()
