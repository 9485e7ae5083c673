"""A `with` block that gets its sandbox only once it is entered."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import TypeVar

from sandlease.errors import InvalidArgument

Box = TypeVar("Box", bound=AbstractAsyncContextManager[object, None])


class ForOneBlock(AbstractAsyncContextManager[Box]):
    def __init__(self, get: Callable[[], Awaitable[Box]]) -> None:
        self._get = get
        self._entered: list[Box] = []

    async def __aenter__(self) -> Box:
        if self._entered:
            raise InvalidArgument("this block is already open: call for another sandbox")
        self._entered.append(await self._get())
        return self._entered[0]

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._entered.pop().__aexit__(kind, error, traceback)
