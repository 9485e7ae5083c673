"""The body of an E2B upload, as a multipart form and as gzip."""

import gzip

import httpx

from fuzz.tools import chunks, stream, synchronous
from sandlease.errors import InvalidArgument
from sandlease.server.e2b import transfers

PARSERS = [transfers]

_TYPE = "multipart/form-data; boundary=edge"


def seeds():
    yield _form([('a"b.txt', b"one\r\n--edg"), ("é/c", b"")])
    yield _form([("a", b"1")]).replace(b'filename="a"', b"filename*0*=utf-8''%41; filename*1=b")
    yield gzip.compress(b"one", mtime=0) + gzip.compress(bytes(5000), mtime=0)


@synchronous
async def check(data):
    assert await _files(chunks(data)) == await _files([data])
    if b"--edge" not in data:
        files = [("first", data), ("second", data[::2].replace(b"-", b""))]
        assert await _files(chunks(_form(files))) == files

    plain = await _gunzip([data])
    assert await _gunzip(chunks(data)) == plain
    assert plain is None or plain == gzip.decompress(data)
    assert await _gunzip(chunks(gzip.compress(data, mtime=0))) == data


def _form(files):
    parts = [("file", each) for each in files]
    return httpx.Request("POST", "/", files=parts, headers={"Content-Type": _TYPE}).read()


async def _files(pieces):
    form, files = transfers.Form(stream(pieces), _TYPE), []
    try:
        while (name := await form.next_file()) is not None:
            files.append((name, b"".join([piece async for piece in form.content()])))
    except InvalidArgument:
        return None
    return files


async def _gunzip(pieces):
    try:
        return b"".join([piece async for piece in transfers._gunzipped(stream(pieces), 1 << 16)])
    except InvalidArgument:
        return None
