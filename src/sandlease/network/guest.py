"""The variables and files that send a guest's unmodified tools through the proxy."""

import contextlib
import functools
import os
import re
from pathlib import Path

from sandlease.model.network import join_port, parse_host, rules_of
from sandlease.model.spec import Network

GUEST_ADDRESS = ("127.0.0.1", 13128)

_BUNDLE = "/run/sandlease/ca-certificates.crt"
_APT_CONFIG = "/run/sandlease/apt.conf"
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
)
CERTIFICATE_VARIABLES = (*_BUNDLE_VARIABLES, "SSL_CERT_DIR")

_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def guest_environment(network: Network) -> dict[str, str]:
    if network == "none":
        return {}
    # Loopback is the guest's own, except under a spelling that the rules give to the host.
    rules = [rule for rule in rules_of(network) if rule.host != "*"]
    own = [
        name
        for name in ("localhost", "127.0.0.1", "::1")
        if not any(rule.covers(parse_host(name), rule.port or 80) for rule in rules)
    ]
    url = f"http://{join_port(*GUEST_ADDRESS)}"
    proxy = {"http_proxy": url, "https_proxy": url, "no_proxy": ",".join([*own, "0.0.0.0"])}
    return {
        **proxy,
        **{name.upper(): value for name, value in proxy.items()},
        **dict.fromkeys(_BUNDLE_VARIABLES, _BUNDLE),
        "npm_config_cafile": _BUNDLE,  # or one in an npmrc would win
        "APT_CONFIG": _APT_CONFIG,
        "NODE_USE_ENV_PROXY": "1",
    }


def guest_files() -> dict[str, bytes]:
    """What `guest_environment` points to, by path. This reads the host's files."""
    return {
        _BUNDLE: _merge(tuple(_certificate_sources())),
        _APT_CONFIG: f'Acquire::https::CAInfo "{_BUNDLE}";\n'.encode(),
    }


def _certificate_sources() -> list[tuple[Path, int]]:
    """Each place where the host keeps trusted certificates, with its time of change."""
    places = [
        next(filter(os.path.exists, _SYSTEM_BUNDLES), None),
        *map(os.environ.get, _BUNDLE_VARIABLES),
        *os.environ.get("SSL_CERT_DIR", "").split(os.pathsep),
    ]
    sources = []
    for place in dict.fromkeys(filter(None, places)):
        with contextlib.suppress(OSError):
            sources.append((Path(place), os.stat(place).st_mtime_ns))
    return sources


@functools.lru_cache(maxsize=1)
def _merge(sources: tuple[tuple[Path, int], ...]) -> bytes:
    """Only certificates are taken, since such a file may also hold a private key."""
    certificates = []
    for source, _changed in sources:
        for file in sorted(source.glob("*.[0-9]")) if source.is_dir() else [source]:
            with contextlib.suppress(OSError):
                certificates += _CERTIFICATE.findall(file.read_bytes().replace(b"\r", b""))
    return b"".join(certificate + b"\n" for certificate in dict.fromkeys(certificates))
