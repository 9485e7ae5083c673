"""Tells a command's own output from what its supervisor adds. `scripts` gives the format."""

import re


class MarkedStream:
    """Finds the mark in a stream, however the engine has cut it into chunks."""

    def __init__(self, mark: bytes) -> None:
        self._mark = mark
        self._line = re.compile(re.escape(mark) + rb" (\d{1,9}) (\d{1,9})\r?\n")
        self._tail = b""
        self._released = 0
        self.number: int | None = None
        self.memory_kills = 0
        self.rest = b""

    @property
    def holding(self) -> bool:
        return len(self._tail) > self._released

    def feed(self, chunk: bytes) -> bytes:
        """Return what is surely the command's own output."""
        if self.number is not None:
            return b""
        data, start = self._tail + chunk, self._released
        end = data.find(self._mark)
        if end >= 0 and (line := self._line.search(data, end)):
            self.number, self.memory_kills = int(line[1]), int(line[2])
            self.rest, self._tail = data[line.end() :], b""
            return data[start : line.start()]
        end = data.rfind(self._mark[:1], -len(self._mark) - 22)
        if end < 0 or not self._mark.startswith(data[end : end + len(self._mark)]):
            end = len(data)
        self._tail, self._released = data[end:], max(0, start - end)
        return data[start:end]

    def release(self) -> bytes:
        held, self._released = self._tail[self._released :], len(self._tail)
        return held
