"""The pace at which a platform is asked whether something has happened yet."""

import anyio

_FIRST_SECONDS = 0.05


class Backoff:
    """Short pauses first, for what is nearly done, and then ones that spare the API."""

    def __init__(self, longest: float = 1.0) -> None:
        self._longest = longest
        self._next = _FIRST_SECONDS

    async def pause(self) -> None:
        await anyio.sleep(self._next)
        self._next = min(self._next * 1.5, self._longest)
