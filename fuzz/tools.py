"""What the targets share."""

import asyncio
import contextlib
import functools
import os
import random
import stat
import tempfile
import zlib
from pathlib import Path


class Choices:
    """Reads an input as a series of decisions. Past its end, each takes the first option."""

    def __init__(self, data):
        self._left = list(reversed(data))

    def __bool__(self):
        return bool(self._left)

    def below(self, limit):
        return self._left.pop() % limit if self._left else 0

    def pick(self, options):
        return options[self.below(len(options))]


def random_seeds(count, size):
    return [random.Random(number).randbytes(size) for number in range(count)]


def chunks(data):
    """`data` cut at places that depend only on itself, so that a failure repeats."""
    sizes, pieces, start = random.Random(zlib.crc32(data)), [], 0
    while start < len(data):
        size = sizes.choice((1, 1, 2, 3, 7, 40, 600))
        pieces.append(data[start : start + size])
        start += size
    return pieces


async def stream(pieces):
    for piece in pieces:
        yield piece


@functools.cache
def _loop():
    return asyncio.new_event_loop()


def synchronous(function):
    """All inputs share one event loop, since a new one costs more than most of them do."""

    @functools.wraps(function)
    def call(*arguments):
        return _loop().run_until_complete(function(*arguments))

    return call


def contents(root):
    """Each path below `root`, with its type, mode and data or target."""
    found, pending = {}, [""]
    while pending:
        prefix = pending.pop()
        for name in os.listdir(f"{root}/{prefix}"):
            path = f"{root}/{prefix}{name}"
            mode, content = os.lstat(path).st_mode, None
            if stat.S_ISDIR(mode):
                pending.append(f"{prefix}{name}/")
            elif stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read()
            found[prefix + name] = (mode, content)
    return found


@contextlib.contextmanager
def fenced():
    """Yields a folder to write in and one beside it, and fails if all but the first changes.

    Both lie deep in a temporary folder, so that a name with a few `..` too many stays in that.
    """
    with tempfile.TemporaryDirectory() as top:
        parent = Path(top, *"1234")
        inside, outside = parent / "inside", parent / "outside"
        inside.mkdir(parents=True)
        outside.mkdir()
        (outside / "a").write_text("untouched")

        def state():
            watched = (outside / "a", outside, *inside.parents[:5])
            return [
                (s.st_mode, s.st_nlink, s.st_size, s.st_ctime_ns) for s in map(os.lstat, watched)
            ]

        def names():
            return [os.listdir(folder) for folder in (outside, *inside.parents[:5])]

        before = state(), names()
        yield inside, outside
        assert (state(), names()) == before, "something outside the root has changed"
        assert (outside / "a").read_text() == "untouched"
