"""Finds the engine as the Docker CLI does, from variables and files alone."""

import hashlib
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from sandlease.errors import InvalidSettings, ProviderUnavailable, Unsupported
from sandlease.host.paths import path_to_read


class Endpoint(Struct, frozen=True):
    url: str
    """`unix://PATH` or `tcp://HOST:PORT`."""
    certificates: str | None = None
    """With TLS, the folder that may hold ca.pem, cert.pem and key.pem."""
    verify: bool = True

    @property
    def socket(self) -> str | None:
        return self.url.removeprefix("unix://") if self.url.startswith("unix://") else None

    @property
    def base(self) -> str:
        """What the paths of requests follow."""
        if self.socket:
            return "http://engine"
        return self.url.replace("tcp", "https" if self.certificates else "http", 1)


def find_endpoint(host: str | None, context: str | None) -> Endpoint:
    if host and context:
        raise InvalidSettings("the docker provider takes a host or a context, not both")
    config = path_to_read(os.environ.get("DOCKER_CONFIG") or "~/.docker").absolute()
    if not (host or context or os.environ.get("DOCKER_HOST")):
        context = os.environ.get("DOCKER_CONTEXT") or _current_context(config)
    if context and context != "default":
        return _from_context(config, context)
    verify = bool(os.environ.get("DOCKER_TLS_VERIFY"))
    certificates = None
    if verify or os.environ.get("DOCKER_TLS"):
        certificates = _absolute(os.environ.get("DOCKER_CERT_PATH") or str(config))
    return _parse(host or os.environ.get("DOCKER_HOST") or _usual_socket(), certificates, verify)


def _current_context(config: Path) -> str:
    return str(_read_object(config / "config.json").get("currentContext") or "")


def _from_context(config: Path, name: str) -> Endpoint:
    folder = hashlib.sha256(name.encode()).hexdigest()
    meta = _read_object(config / "contexts" / "meta" / folder / "meta.json")
    try:
        described = meta["Endpoints"]["docker"]
        host, verify = str(described["Host"]), not described.get("SkipTLSVerify")
    except (KeyError, TypeError):
        raise ProviderUnavailable(
            f"there is no Docker context named {name!r}: see `docker context ls`"
        ) from None
    certificates = config / "contexts" / "tls" / folder / "docker"
    return _parse(host, str(certificates) if certificates.is_dir() or not verify else None, verify)


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig").strip() or "{}", type=dict[str, Any])
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise ProviderUnavailable(f"Docker's settings in {path} can't be read: {error}") from error


def _usual_socket() -> str:
    """Docker's socket. Unlike the CLI, go on to rootless Docker's and then to Podman's."""
    sockets = ["/var/run/docker.sock", "/run/podman/podman.sock"]
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        sockets[1:1] = [f"{runtime}/docker.sock", f"{runtime}/podman/podman.sock"]
    for socket in sockets:
        if os.path.exists(socket):
            return f"unix://{socket}"
    raise ProviderUnavailable(
        f"no Docker or Podman engine is running ({sockets[0]} doesn't exist): "
        "start one, or set DOCKER_HOST"
    )


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _parse(host: str, certificates: str | None, verify: bool) -> Endpoint:
    scheme, _, address = host.strip().rpartition("://")
    scheme = scheme.lower() or ("unix" if address.startswith(("/", "~")) else "tcp")
    if scheme == "unix":
        return Endpoint(f"unix://{_absolute(address or '/var/run/docker.sock')}")
    if scheme != "tcp":
        raise Unsupported(
            f"the Docker host must be unix:// or tcp://, not {scheme}://. For ssh, forward the "
            "socket (ssh -NL /tmp/docker.sock:/var/run/docker.sock HOST) and use that"
        )
    try:
        parts = urlsplit(f"//{address}")
        name, port = parts.hostname or "localhost", parts.port or (2376 if certificates else 2375)
    except ValueError as error:
        raise InvalidSettings(f"the Docker host isn't tcp://HOST:PORT: {error}") from None
    return Endpoint(f"tcp://{f'[{name}]' if ':' in name else name}:{port}", certificates, verify)
