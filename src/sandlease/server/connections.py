"""Drops the connections that have stalled. uvicorn only closes those that idle after an answer."""

import asyncio
from typing import Any

import h11
from starlette.requests import HTTPConnection
from uvicorn.protocols.http.h11_impl import H11Protocol

_TIME_FOR_A_HEAD = 20.0
_MAY_STALL = "sandlease.may_stall"


def may_stall(request: HTTPConnection) -> None:
    """For a command's or a port's stream, which rests for as long as its user does."""
    request.scope[_MAY_STALL] = True


class WatchedConnection(H11Protocol):
    """A head must be whole in time, however it trickles. Bodies must only keep moving."""

    def __init__(self, stall_timeout: float, **options: Any) -> None:
        super().__init__(**options)
        self._stall_timeout = stall_timeout
        self._head_timeout = min(_TIME_FOR_A_HEAD, stall_timeout)
        self._heard_at = self._drained_at = self.loop.time()
        self._head_began: float | None = self._heard_at
        self._unsent = 0
        self._timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._heard_at = self.loop.time()
        super().data_received(data)
        # What follows an early answer, such as a 401, gets no more time than a head.
        self._head_began = None if self._is_serving else self._head_began or self._heard_at

    def resume_writing(self) -> None:
        self._drained_at = self.loop.time()
        super().resume_writing()

    @property
    def _is_serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _check(self) -> None:
        if self.transport.get_protocol() is not self:  # a WebSocket, which has its pings
            return
        if self._has_stalled():
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self._head_timeout / 4, self._check)

    def _has_stalled(self) -> bool:
        now, unsent = self.loop.time(), self.transport.get_write_buffer_size()
        if self.conn.their_state is not h11.SEND_BODY or self.flow.read_paused:
            self._heard_at = now
        if not unsent or unsent != self._unsent:
            self._drained_at, self._unsent = now, unsent
        if self._head_began and now > self._head_began + self._head_timeout:
            return True
        is_late = now > min(self._heard_at, self._drained_at) + self._stall_timeout
        return is_late and not self.scope.get(_MAY_STALL)
