"""Calls the server's API, and raises its errors as their own classes."""

import contextlib
import random
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import SplitResult, quote, urlencode

import anyio
import h11
import msgspec

from sandlease.errors import (
    ProviderUnavailable,
    SandboxGone,
    SandboxNotFound,
    SandleaseError,
    Throttled,
)
from sandlease.host import descriptors
from sandlease.providers.remote.link import Link
from sandlease.wire import codec, events
from sandlease.wire.problems import Problem, error_of

T = TypeVar("T")
Content = msgspec.Struct | bytes | AsyncIterable[bytes] | None

QUICK = 30.0
"""How long to wait for an answer that takes the server no real work."""
_CONNECT_TIMEOUT = 10.0
_IDLE_TIME = 30.0
_MAX_IDLE = 256
_MAX_ANSWER = 256 << 20
_RETRY_DELAYS = (0, 0.2, 1.0)
_THROTTLED_FOR = 30.0


class Client:
    def __init__(self, url: SplitResult, token: str, tls: ssl.SSLContext | None) -> None:
        self.url = url.geturl()
        self._address = (url.hostname or "", url.port or (443 if tls else 80), tls)
        self._prefix = f"{url.path}/v1"
        self._headers = [("Host", url.netloc), ("Authorization", f"Bearer {token}")]
        self._idle: list[Link] = []

    async def get(self, path: str, kind: type[T], **query: Any) -> T:
        return await self.ask("GET", path, kind, query=query, patience=QUICK)

    async def ask(self, method: str, path: str, kind: type[T], **options: Any) -> T:
        with await self.open(method, path, **options) as answer:
            return self.parse(await answer.read(), kind)

    async def tell(self, method: str, path: str, **options: Any) -> None:
        with await self.open(method, path, **options) as answer:
            await answer.read()

    async def open(
        self,
        method: str,
        path: str,
        *,
        body: Content = None,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        patience: float | None = None,
        starts_command: bool = False,
    ) -> "Answer":
        """Return a successful answer, with its body still unread."""
        given = {key: value for key, value in (query or {}).items() if value is not None}
        target = quote(self._prefix + path)
        if given:
            target += "?" + urlencode(given, doseq=True, errors="surrogateescape")
        head = [*self._headers, *(headers or {}).items()]
        if body is not None:
            is_json = isinstance(body, msgspec.Struct)
            head.append(("Content-Type", codec.JSON if is_json else codec.BYTES))
        content = codec.encode(body) if isinstance(body, msgspec.Struct) else body or b""
        is_replayable = isinstance(content, bytes)
        is_idempotent = method == "GET" or "Idempotency-Key" in (headers or {})
        delays = list(_RETRY_DELAYS) if is_replayable and is_idempotent else []
        give_up_at = time.monotonic() + _THROTTLED_FOR
        while True:
            try:
                answer = Answer(self, await self._connect(), patience)
            except SandleaseError as error:
                error.never_ran = starts_command
                raise
            try:
                response = await answer.exchange(method, target, head, content)
                if 200 <= response.status_code < 300:
                    return answer
                problem = _problem_in(await answer.read())
            except BaseException as error:
                answer.close()
                if not (delays and isinstance(error, ProviderUnavailable) and answer.was_cut):
                    raise
                await anyio.sleep(delays.pop(0))
                continue
            answer.close()
            # A proxy may ask for a retry of a request that it has already passed on.
            was_turned_away = (
                is_idempotent or (problem and problem.code == Throttled.code)
            ) and any(name == b"retry-after" for name, _ in response.headers)
            if not (was_turned_away and is_replayable and time.monotonic() < give_up_at):
                refusal = error_of(problem or self._not_ours(response))
                if problem and isinstance(refusal, SandleaseError):
                    # That a kill or a write was turned away says nothing of its command.
                    refusal.never_ran = starts_command and (problem.never_ran or problem.retryable)
                raise refusal
            await anyio.sleep(random.uniform(0.05, 1))

    def parse(self, data: bytes | bytearray, kind: type[T]) -> T:
        try:
            return codec.decode(data, kind)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ProviderUnavailable(
                f"{self.url} gave an answer that isn't Sandlease's ({error!s:.200}): check the URL"
            ) from None

    def put_back(self, link: Link) -> None:
        if len(self._idle) < _MAX_IDLE and link.recycle():
            self._idle.append(link)
        else:
            link.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _connect(self) -> Link:
        while self._idle:
            link = self._idle.pop()
            if link.is_fresh and time.monotonic() < link.idle_since + _IDLE_TIME:
                return link
            link.close()
        try:
            with anyio.fail_after(_CONNECT_TIMEOUT):
                return await Link.open(*self._address)
        except ssl.SSLCertVerificationError as error:
            raise ProviderUnavailable(
                f"the certificate of {self.url} isn't trusted ({error.verify_message}): "
                "name its authority in the remote provider's ca_file"
            ) from error
        except OSError as error:
            if descriptors.ran_out(error):
                raise descriptors.refusal() from error
            raise ProviderUnavailable(
                f"can't reach {self.url} ({str(error) or 'no answer'}): "
                "check the URL, and that `sandlease serve` runs there"
            ) from error

    def _not_ours(self, response: h11.Response) -> Problem:
        """From a proxy or another program, so that even a 404 proves nothing."""
        message = f"{self.url} answered {response.status_code}, but not as Sandlease does"
        return Problem(code=ProviderUnavailable.code, message=message, retryable=True)


def _problem_in(body: bytes) -> Problem | None:
    with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
        return codec.decode(body, Problem)
    return None


class Answer(contextlib.AbstractContextManager["Answer"]):
    """One request's use of a connection."""

    def __init__(self, client: Client, link: Link, patience: float | None) -> None:
        self.was_cut = False
        self._client = client
        self._link = link
        self._patience = patience
        self._is_complete = self._is_closed = False
        self._lines = bytearray()

    async def exchange(
        self,
        method: str,
        target: str,
        head: list[tuple[str, str]],
        content: bytes | AsyncIterable[bytes],
    ) -> h11.Response:
        if isinstance(content, bytes):
            headers = [*head, ("Content-Length", str(len(content)))]
            request = h11.Request(method=method, target=target, headers=headers)
            await self._send(request, h11.Data(content), h11.EndOfMessage())
        else:
            headers = [*head, ("Transfer-Encoding", "chunked")]
            await self._send(h11.Request(method=method, target=target, headers=headers))
            async for chunk in content:
                if self._link.is_answered:
                    break
                if chunk:
                    await self._send(h11.Data(chunk))
            else:
                await self._send(h11.EndOfMessage())
        while not isinstance(event := await self._receive(), h11.Response):
            pass
        return event

    async def chunk(self) -> bytes:
        """The next piece of the body, and b"" after the last."""
        if not self._is_complete and isinstance(event := await self._receive(), h11.Data):
            return bytes(event.data)
        self._is_complete = True
        return b""

    async def read(self) -> bytes:
        whole = bytearray()
        while chunk := await self.chunk():
            whole += self._bounded(whole, chunk)
        return bytes(whole)

    async def event(self) -> events.Event:
        """The next that isn't a heartbeat. A failure is raised."""
        self._patience = 6 * events.HEARTBEAT_INTERVAL
        while True:
            searched = 0
            while (end := self._lines.find(b"\n", searched)) < 0:
                searched = len(self._lines)
                if not (chunk := await self.chunk()):
                    raise ProviderUnavailable(f"{self._client.url} ended a stream too early")
                self._lines += self._bounded(self._lines, chunk)
            event: events.Event = self._client.parse(self._lines[:end], events.Event)  # type: ignore[arg-type]
            del self._lines[: end + 1]
            if isinstance(event, events.Failed):
                raise error_of(event.error)
            if not isinstance(event, events.Heartbeat):
                return event

    async def data(self) -> AsyncGenerator[bytes]:
        """The bytes in a stream of events."""
        while isinstance(event := await self.event(), events.Data):
            yield event.data
        await self.read()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._client.put_back(self._link) if self._is_complete else self._link.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _send(self, *parts: h11.Event) -> None:
        with self._as_outage():
            if not self._link.is_answered:
                await self._link.send(*parts)

    async def _receive(self) -> h11.Event:
        with self._as_outage():
            event = await self._link.receive(self._patience)
            if isinstance(event, h11.ConnectionClosed):
                raise ConnectionResetError
            return event

    def _bounded(self, held: bytearray, chunk: bytes) -> bytes:
        if len(held) > _MAX_ANSWER:
            raise ProviderUnavailable(f"{self._client.url} sent an answer of over 256 MiB")
        return chunk

    @contextlib.contextmanager
    def _as_outage(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise ProviderUnavailable(
                f"{self._client.url} was silent for {self._patience:g} s"
            ) from None
        except (OSError, h11.RemoteProtocolError) as error:
            self.was_cut = True
            raise ProviderUnavailable(f"the connection to {self._client.url} broke") from error


@contextlib.contextmanager
def missing_is_gone() -> Iterator[None]:
    """For calls to a sandbox that once existed."""
    try:
        yield
    except SandboxNotFound as error:
        raise SandboxGone(str(error)) from None
