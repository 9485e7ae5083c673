"""The read side of the OCI distribution protocol, for one repository."""

import base64
import contextlib
import hashlib
import ssl
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import anyio
import httpx
import msgspec
from anyio import to_thread

from sandlease.errors import CredentialsRejected, ImageRefused, ProviderUnavailable, Throttled
from sandlease.images.credentials import Credentials, docker_folder, find_credentials
from sandlease.images.limits import MAX_DOCUMENT_BYTES
from sandlease.images.manifests import MANIFEST_TYPES, Descriptor, decode, digest_of, verify
from sandlease.images.reference import DOCKER_HUB, Reference, is_loopback

_RETRY_DELAYS = (0.1, 0.4, 1.5)
_LONGEST_RETRY_AFTER = 10
_MAX_REDIRECTS = 10
_TIMEOUT = httpx.Timeout(60, connect=10)
_BAD_URL = (httpx.InvalidURL, UnicodeError)  # the second for a host that is no valid punycode

_Result = TypeVar("_Result")


class _Token(msgspec.Struct):
    token: str = ""
    access_token: str = ""


class _Failure(msgspec.Struct):
    message: str


class _Failures(msgspec.Struct):
    errors: list[_Failure]


class Repository:
    def __init__(self, reference: Reference) -> None:
        """This blocks, to load certificates."""
        self._reference = reference
        self._name = reference.registry
        host = "registry-1.docker.io" if self._name == DOCKER_HUB else self._name
        try:
            self._base = httpx.URL(f"https://{host}/v2/{reference.repository}/")
            self._is_local = is_loopback(self._base.host)
        except _BAD_URL as error:
            raise ImageRefused(f"{host} is no registry address: {error}") from None
        try:
            self._client = httpx.AsyncClient(
                verify=_trusted_authorities(self._name),
                trust_env=not self._is_local,  # A proxy can't reach our loopback.
                timeout=_TIMEOUT,
                headers={"User-Agent": "sandlease", "Accept-Encoding": "identity"},
            )
        except (ImportError, ValueError, OSError, httpx.InvalidURL) as error:
            raise ProviderUnavailable(
                f"a proxy variable, SSL_CERT_FILE or a file in certs.d is unusable: {error}"
            ) from None
        self._answered = False
        self._authorization: dict[str, str] = {}
        self._logging_in = anyio.Lock()
        self._login_advice = f"run `docker login {self._name}`"

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._client.aclose()

    async def manifest(self, version: str) -> bytes:
        digest = version if version.startswith("sha256:") else None
        return await self._retrying(lambda: self._document(f"manifests/{version}", digest))

    async def config(self, blob: Descriptor) -> bytes:
        return await self._retrying(lambda: self._document(f"blobs/{blob.digest}", blob.digest))

    async def download(self, blob: Descriptor, path: Path, report: Callable[[int], None]) -> None:
        """Fetch and verify a blob, resuming it where a connection broke."""
        digest, size = hashlib.sha256(), 0

        async def fetch_the_rest() -> None:
            nonlocal digest, size
            headers = {"Range": f"bytes={size}-"} if 0 < size < blob.size else {}
            async with self._get(f"blobs/{blob.digest}", headers) as response:
                if response.status_code != httpx.codes.PARTIAL_CONTENT:
                    digest, size = hashlib.sha256(), 0
                async with await anyio.open_file(path, "ab" if size else "wb") as file:
                    async for chunk in response.aiter_raw(1 << 20):
                        size += len(chunk)
                        if size > blob.size:
                            raise ImageRefused(f"the layer {blob.digest} is larger than declared")
                        digest.update(chunk)
                        await file.write(chunk)
                        report(size)

        await self._retrying(fetch_the_rest)
        verify("a downloaded layer", f"sha256:{digest.hexdigest()}", blob.digest)

    async def _document(self, path: str, digest: str | None) -> bytes:
        async with self._get(path, {"Accept": ", ".join(MANIFEST_TYPES)}) as response:
            data = await _body(response)
        if not digest and b'"fsLayers"' not in data:  # Schema 1 hashes otherwise.
            digest = response.headers.get("Docker-Content-Digest")
        if digest and digest.startswith("sha256:"):
            verify("a downloaded manifest or config", digest_of(data), digest)
        return data

    async def _retrying(self, attempt: Callable[[], Awaitable[_Result]]) -> _Result:
        delays = list(_RETRY_DELAYS)
        while True:
            pause = 0
            try:
                return await attempt()
            except httpx.HTTPStatusError as error:
                status = error.response.status_code
                kind = Throttled if status == httpx.codes.TOO_MANY_REQUESTS else ProviderUnavailable
                failure = kind(f"the registry {self._name} answered {status}: {error}")
                asked = error.response.headers.get("Retry-After", "")
                pause = int(asked[:9]) if asked.isdecimal() else 0
            except (httpx.TransportError, *_BAD_URL) as error:
                reason = str(error) or type(error).__name__
                if "CERTIFICATE_VERIFY_FAILED" in reason:
                    reason += f"; put its CA's .crt in {docker_folder()}/certs.d/{self._name}/"
                failure = ProviderUnavailable(f"can't reach the registry {self._name}: {reason}")
                if not self._answered:
                    del delays[1:]  # Offline, most likely. Let the chain move on soon.
            if not delays or pause > _LONGEST_RETRY_AFTER:
                raise failure
            await anyio.sleep(max(delays.pop(0), pause))

    @contextlib.asynccontextmanager
    async def _get(self, path: str, headers: dict[str, str]) -> AsyncIterator[httpx.Response]:
        used = self._authorization
        response = await self._ask_registry(path, headers | used)
        try:
            challenged = response.status_code == httpx.codes.UNAUTHORIZED
            if challenged and _origin(response.url) == _origin(self._base):
                await response.aclose()
                async with self._logging_in:
                    if self._authorization is used:
                        self._authorization = await self._log_in(response)
                response = await self._ask_registry(path, headers | self._authorization)
            if not response.is_success:
                reason = await _reason(response)
                if response.status_code in (401, 403):
                    raise self._denied(reason)
                raise ImageRefused(f"{self._name} doesn't serve it ({reason}); check name and tag")
            yield response
        finally:
            with anyio.CancelScope(shield=True):
                await response.aclose()

    async def _ask_registry(self, path: str, headers: dict[str, str]) -> httpx.Response:
        try:
            response = await self._send("GET", self._base.join(path), headers)
        except httpx.ConnectError as error:
            untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
            if self._answered or untrusted or not self._is_local:
                raise
            self._base = self._base.copy_with(scheme="http")
            response = await self._send("GET", self._base.join(path), headers)
        return response

    async def _send(
        self,
        method: str,
        url: httpx.URL,
        headers: dict[str, str],
        form: dict[str, str] | None = None,
    ) -> httpx.Response:
        """Follow redirects, leaving credentials behind at the first change of origin."""
        for _ in range(_MAX_REDIRECTS):
            if url.scheme != "https" and not (self._is_local and is_loopback(url.host)):
                raise ImageRefused(f"{self._name} sent us to {url.host!r}, and not by HTTPS")
            if not 0 <= (url.port or 0) < 65536:
                raise httpx.InvalidURL(f"it sent us to the port {url.port}")
            request = self._client.build_request(method, url, headers=headers, data=form)
            response = await self._client.send(request, stream=True)
            self._answered = True
            if not response.next_request:
                return response
            await response.aclose()
            url, previous = response.next_request.url, url
            if _origin(url) != _origin(previous):
                headers = {name: headers[name] for name in headers if name != "Authorization"}
                form = None
        raise ProviderUnavailable(f"the registry {self._name} redirects without end")

    async def _log_in(self, challenge: httpx.Response) -> dict[str, str]:
        try:
            login = await to_thread.run_sync(find_credentials, self._name, abandon_on_cancel=True)
        except CredentialsRejected as error:
            # A public image needs no login, so a broken one matters only if access is denied.
            login, self._login_advice = None, f"mend your login: {error}"
        basic = {}
        if login and login.password:
            pair = base64.b64encode(f"{login.username}:{login.password}".encode())
            basic["Authorization"] = f"Basic {pair.decode()}"
        for offer in challenge.headers.get_list("WWW-Authenticate"):
            scheme, _, rest = offer.partition(" ")
            if scheme.lower() == "bearer":
                fields = (each.partition("=") for each in urllib.request.parse_http_list(rest))
                offered = {name.strip().lower(): value.strip('"') for name, _, value in fields}
                return {"Authorization": f"Bearer {await self._token(offered, login, basic)}"}
        return basic

    async def _token(
        self, offered: dict[str, str], login: Credentials | None, basic: dict[str, str]
    ) -> str:
        realm = self._base.join(offered.get("realm", ""))
        query = {"scope": f"repository:{self._reference.repository}:pull"}
        if "service" in offered:
            query["service"] = offered["service"]
        if login and login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": login.identity_token}
            response = await self._send(
                "POST", realm, {}, query | grant | {"client_id": "sandlease"}
            )
        else:
            response = await self._send("GET", realm.copy_merge_params(query), basic)
        async with contextlib.aclosing(response):
            if not response.is_success:
                reason = await _reason(response)
                if login and response.status_code != httpx.codes.FORBIDDEN:
                    raise CredentialsRejected(
                        f"{self._name} rejected your saved login ({reason}); {self._login_advice}"
                    )
                raise self._denied(reason)
            with contextlib.suppress(ImageRefused):
                reply = decode("the token", await _body(response), _Token)
                token = reply.token or reply.access_token
                if token and token.isascii() and token.isprintable():
                    return token
        raise ProviderUnavailable(f"the token server of {self._name} sent no token")

    def _denied(self, reason: str) -> ImageRefused:
        return ImageRefused(
            f"{self._name} denied access ({reason}); "
            f"check the name, and if the image is private, {self._login_advice}"
        )


def _trusted_authorities(registry: str) -> ssl.SSLContext:
    context = httpx.create_ssl_context()
    context.load_default_certs()
    for folder in (Path("/etc/docker"), docker_folder()):
        for certificate in (folder / "certs.d" / registry).glob("*.crt"):
            context.load_verify_locations(certificate)
    return context


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


async def _body(response: httpx.Response) -> bytes:
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        if len(data) > MAX_DOCUMENT_BYTES:
            raise ImageRefused(f"a manifest or config is over {MAX_DOCUMENT_BYTES >> 20} MiB")
    return bytes(data)


async def _reason(response: httpx.Response) -> str:
    """What a failed response says. Raises instead if the failure is worth another try."""
    reason = response.reason_phrase
    with contextlib.suppress(ImageRefused, IndexError):
        reason = decode("the reason", await _body(response), _Failures).errors[0].message
    reason = f"{reason!r:.200}"
    if response.is_server_error or response.status_code in (408, 429):
        raise httpx.HTTPStatusError(reason, request=response.request, response=response)
    return reason
