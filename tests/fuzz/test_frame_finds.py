"""Answers to a file call on `local` that the host once took badly."""

import asyncio
import tempfile

import pytest

from sandlease.errors import ProviderUnavailable
from sandlease.providers.local.files import LocalFiles
from sandlease.providers.local.runtime import layout, wire


def listing(*frames):
    async def answer(_reader, writer):
        writer.writelines(wire.HEADER.pack(each[:1], len(each) - 1) + each[1:] for each in frames)
        writer.close()

    async def ask(folder):
        async with await asyncio.start_unix_server(answer, f"{folder}/{layout.OUR_CONTROL}"):
            return await LocalFiles(folder, None).list("/folder")

    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(ask(folder))


MALFORMED = {
    "data for entries": b"Dbytes",
    "no JSON": b"J\xff",
    "no object": b"J7",
    "deep JSON": b"J" + b"[" * 100_000,
    "a short entry": b'J{"entries": [["a"]]}',
    "a negative mode": b'J{"entries": [["a", -1, 0, 0, 0, 0, null]]}',
    "a name outside the folder": b'J{"entries": [["/etc", 0, 0, 0, 0, 0, null]]}',
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_frame_is_an_outage(name):
    with pytest.raises(ProviderUnavailable, match="malformed frame"):
        listing(MALFORMED[name], b'J{"done": true}')


def test_an_odd_name_and_time_are_listed():
    (info,) = listing(b'J{"entries": [["\\udce9", 0, 0, 0, 0, NaN, "\\udce9"]]}', b'J{"done": 1}')
    assert (info.name, info.target, info.modified.year) == ("\udce9", "\udce9", 1970)
