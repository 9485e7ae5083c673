"""The multiplexed output of a Docker exec."""

import struct
from types import SimpleNamespace

from fuzz.tools import chunks, stream, synchronous
from sandlease.contract import Exit
from sandlease.providers.docker import exec as docker_exec

PARSERS = [docker_exec]


def seeds():
    return [_frame(1, b"out") * 2 + _frame(2, b"err") + _frame(1, b""), _frame(2, bytes(300))]


@synchronous
async def check(data):
    assert await _read(chunks(data)) == await _read([data])
    # Output that looks like frames is still only output.
    pieces = [(1 + piece[0] % 2, piece) for piece in chunks(data)]
    expected = [(stream, byte) for stream, piece in pieces for byte in piece]
    assert await _read(chunks(b"".join(_frame(*each) for each in pieces))) == expected


def _frame(stream, data):
    return struct.pack(">BxxxI", stream, len(data)) + data


class _Engine:
    """An engine, its response and its connection in one."""

    def __init__(self, pieces):
        self._pieces = stream(pieces)
        self.extensions = {"network_stream": SimpleNamespace(read=self._read)}

    async def _read(self, _size):
        return await anext(self._pieces, b"")

    async def find(self, _path):
        return {"Running": False, "ExitCode": 0}


async def _read(pieces):
    """Each byte, with the number of its stream."""
    engine, output = _Engine(pieces), []
    running = docker_exec._EngineExec(engine, "box", "/exec/1", engine, False, None)
    while not isinstance(event := await running.receive(), Exit):
        output += [(1 if event.stream == "stdout" else 2, byte) for byte in event.data]
    return output
