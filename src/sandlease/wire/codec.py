"""Answers as JSON."""

import json
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

JSON = "application/json"
EVENTS = "application/x-ndjson"
BYTES = "application/octet-stream"


# msgspec's own JSON refuses the surrogates that stand for a file name that isn't UTF-8.
def encode(value: Any) -> bytes:
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def decode(data: bytes | bytearray, kind: type[T]) -> T:
    return msgspec.convert(json.loads(data), kind)
