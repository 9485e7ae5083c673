"""The latest refused connections of one sandbox, in a file that any process can read."""

import collections
import contextlib
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from sandlease.model.records import NetworkRefusal

KEPT = 200

_FILE = "refusals.v1.jsonl"


def read_refusals(folder: Path) -> list[NetworkRefusal]:
    try:
        lines = (folder / _FILE).read_bytes().splitlines()
    except FileNotFoundError:
        return []
    refusals = []
    for line in lines[-KEPT:]:
        with contextlib.suppress(msgspec.DecodeError):  # a line that is still being written
            refusals.append(msgspec.json.decode(line, type=NetworkRefusal))
    return refusals


class RefusalLog:
    """Appends, and rewrites the file now and then so that it stays small."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / _FILE
        self._latest = collections.deque(read_refusals(folder), maxlen=KEPT)
        self._appends_left = 0

    def add(self, host: str, port: int, reason: str) -> None:
        refusal = NetworkRefusal(host=host, port=port, reason=reason, time=datetime.now(UTC))
        self._latest.append(refusal)
        encode = msgspec.json.Encoder().encode_lines
        with contextlib.suppress(OSError):  # a full disk costs the log, not the network
            if self._appends_left:
                self._appends_left -= 1
                with self._file.open("ab") as file:
                    file.write(encode([refusal]))
            else:
                draft = self._file.with_suffix(".new")
                draft.write_bytes(encode(self._latest))
                draft.replace(self._file)
                self._appends_left = KEPT
